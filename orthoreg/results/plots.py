"""Figures. matplotlib is imported on first use."""

import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.extras import require
from orthoreg.inference.sample import Residuals
from orthoreg.inference.simultaneous import check_alpha
from orthoreg.notes import listing
from orthoreg.results.fit import Fit
from orthoreg.results.tables import number

_MAX_POINTS = 3000  # more only make the file large
_MAX_PANELS = 8
_MAX_ROWS = 120  # beyond which labels cannot be read
_ENDS = ["coef", "ci_lower", "ci_upper"]
ZERO = {"color": "0.3", "linewidth": 0.8, "zorder": 1}
# A name's term, up to the first [ outside parentheses, its levels, and the rest.
_LEVEL = re.compile(r"((?:[^\[(]|\((?:[^()]|\([^()]*\))*\))+)\[(.*)\]([^\]]*)", re.S)
_BASIS = re.compile(r"\b(bs|cr|cc|te)\(|,\s*Poly\b")
_ORDERED = r"[-+]?\d[-+\d\s.,:/TQ]*"  # a level that is a number, a date or a period

Tables = Mapping[Any, pd.DataFrame]  # by label, each with the columns in _ENDS


def subplots(*shape: int, **options: Any) -> tuple[Any, Any]:
    """Give a new figure and its axes."""
    pyplot = require("matplotlib.pyplot", "plot")
    return pyplot.subplots(*shape, layout="constrained", **options)


def plain(text: object) -> str:
    """Make a user's text safe to draw."""
    return str(text).replace("$", r"\$")  # or matplotlib reads mathematics


def position(names: Sequence[str], name: str | None) -> int:
    """Find an effect by name; None is the first."""
    if name is not None and name not in names:
        raise OrthoregError(f"{name!r} is not an effect. They are {listing(names)}.")
    return 0 if name is None else list(names).index(name)


def diagnostics(fit: Fit, rows: Residuals, treatment: str | None) -> Any:
    """Draw the four panels of ``plot_diagnostics``."""
    j = position(fit.names.treatments, treatment)
    name, u = fit.names.treatments[j], rows.treatment[:, j]
    label = f"Residual of {plain(name)}"
    figure, ((histogram, quantiles), (slope, moments)) = subplots(
        2, 2, figsize=(10, 7.5)
    )

    histogram.hist(u, bins=min(60, max(10, len(u) // 20)), density=True, alpha=0.7)
    grid = np.linspace(u.min(), u.max(), 200)
    histogram.plot(grid, stats.norm.pdf(grid, u.mean(), u.std()), "k", label="Gaussian")
    histogram.set(title="Treatment residual", xlabel=label, ylabel="Density")
    histogram.legend()

    shown = np.linspace(0, len(u) - 1, min(len(u), _MAX_POINTS)).round().astype(int)
    expected = stats.norm.ppf((shown + 0.5) / len(u))
    quantiles.plot(expected, np.sort(u)[shown], ".", markersize=3)
    quantiles.plot(expected[[0, -1]], u.mean() + u.std() * expected[[0, -1]], "k")
    quantiles.set(title="Normal Q-Q plot", xlabel="Gaussian quantile", ylabel=label)

    # Net of the other treatments, so that the slope is this one's effect.
    partial = rows.error(fit.params) + fit.params[j] * u
    slope.plot(u[shown], partial[shown], ".", markersize=3, alpha=0.25)
    bins = np.array_split(np.argsort(u), min(20, max(2, len(u) // 10)))
    means = np.array([(u[b].mean(), partial[b].mean()) for b in bins])
    slope.plot(*means.T, "o", color="C1", label="Binned means")
    slope.plot(grid, fit.params[j] * grid, "k", label=f"Slope {number(fit.params[j])}")
    outcome = f"Residual of {plain(fit.names.outcome)}"
    slope.set(title="Residual against residual", xlabel=label, ylabel=outcome)
    slope.legend()

    _by_moment(moments, fit, name, fit.effects.critical(0.05)[j])
    return figure


def _by_moment(axes: Any, fit: Fit, name: str, critical: float) -> None:
    table: Any = fit.sections["moments"].frame
    if table.index.nlevels > 1:
        table = table.xs(name, level=1)
    labels = []
    for y, row in enumerate(table.itertuples()):
        used = row.Index == fit.moment
        if row.identified or used:
            colour = "C1" if used else "C0"
            axes.errorbar(
                row.coef, y, xerr=critical * row.std_err, fmt="o", color=colour
            )
        remark = " (used)" if used else "" if row.identified else " (not identified)"
        labels.append(plain(row.Index) + remark)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(
        title="Estimates by moment, with 95% intervals", ylim=(len(labels) - 0.5, -0.5)
    )
    axes.set_xlabel(f"Effect of {plain(name)}")


def convergence(trace: pd.DataFrame, critical: Floats) -> Any:
    """Draw a stream's path, a panel for each of the first effects."""
    names = list(trace["coef"].columns)[:_MAX_PANELS]
    size = (7, 1 + 2.4 * len(names))
    figure, panels = subplots(len(names), 1, figsize=size, sharex=True, squeeze=False)
    halves = trace["std_err"] * critical
    for axes, name in zip(panels[:, 0], names, strict=True):
        coef, half = trace["coef"][name], halves[name]
        axes.plot(trace.index, coef, ".-", markersize=3, label="Estimate")
        axes.fill_between(
            trace.index, coef - half, coef + half, alpha=0.25, label="95% interval"
        )
        axes.set(ylabel=plain(name), xscale="log")
    panels[0, 0].set_title("Convergence")
    panels[0, 0].legend()
    panels[-1, 0].set_xlabel("Rows seen")
    return figure


def contours(
    bound: Callable[[Floats, Floats], Floats],
    null: float,
    points: Mapping[str, tuple[float, float]],
    title: str,
) -> Any:
    """Draw the contours of a bound over (cf_d, cf_y), and mark `points`."""
    figure, axes = subplots(figsize=(7, 5.5))
    edge = min(max(1.25 * np.max(list(points.values())), 0.05), 0.95)
    x, y = np.meshgrid(*[np.linspace(0, edge, 80)] * 2)
    values = bound(x, y)
    # The bound runs off to infinity in one corner, which would take all the levels.
    ticker = require("matplotlib.ticker", "plot")
    levels = ticker.MaxNLocator(9).tick_values(*np.quantile(values, [0.05, 0.95]))
    style = {"colors": "0.5", "linewidths": 0.8, "linestyles": "solid"}
    axes.clabel(axes.contour(x, y, values, levels[levels != null], **style))
    if values.min() < null < values.max():
        axes.clabel(axes.contour(x, y, values, [null], colors="C3", linestyles="solid"))
    for label, point in points.items():
        beyond = " (off the chart)" * bool(max(point) > edge)
        axes.plot(
            *np.minimum(point, edge), "D", clip_on=False, label=plain(label) + beyond
        )
    axes.set_xlabel("Share of the treatment's residual variance explained, cf_d")
    axes.set_ylabel("Share of the outcome's residual variance explained, cf_y")
    axes.set_title(plain(title))
    axes.legend()
    return figure


def plot_coefficients(
    results: Any,
    params: Sequence[str] | None = None,
    *,
    alpha: float = 0.05,
    sort: bool | None = None,
) -> Any:
    """Plot estimates and confidence intervals, of one fit or across fits.

    Effects by level take the levels' own labels. Beyond 120 of them, the figure shows
    their distribution.

    Parameters
    ----------
    results : results, DataFrame, dict or list
        Our results or statsmodels' own, or a table from ``shrink()``. Give several by
        label or in a list.
    params : list of str, optional
        The parameters to show. By default, the effects in any orthoreg fit.
    alpha : float
        One less the confidence level. A table brings its own.
    sort : bool, optional
        Whether to order the effects by size. By default the levels of a term are,
        unless they are numbers or dates, or `params` gives an order.

    Returns
    -------
    matplotlib.figure.Figure
    """
    if not isinstance(results, Mapping):
        one = isinstance(results, pd.DataFrame) or not np.iterable(results)
        listed = [results] if one else results
        results = {f"({i})": fit for i, fit in enumerate(listed, 1)}
    tables, ours, level = {}, [], f"{100 * (1 - check_alpha(alpha)):g}% "
    for label, fit in (results or {"": None}).items():
        if isinstance(fit, pd.DataFrame) and {*_ENDS} <= {*fit}:
            if alpha != 0.05:
                raise OrthoregError(
                    "A table has its intervals. Pass alpha to shrink()."
                )
            table, level = fit, ""
        elif isinstance(getattr(fit, "params", None), pd.Series):
            table = pd.concat([fit.params, fit.conf_int(alpha)], axis=1, keys=range(2))
            table = table.set_axis(_ENDS, axis=1)
        else:
            raise OrthoregError(
                "results must hold fitted models whose parameters have names, or "
                "tables from shrink()."
            )
        ours += (
            list(table.index) if table is fit or hasattr(fit, "summary_frame") else []
        )
        if "shrunk" in table:
            prefix = f"{label}: " * (len(results) > 1)
            tables[f"{prefix}Shrunk"] = table[_ENDS].assign(coef=table["shrunk"])
            table, label = table[["coef"]].reindex(columns=_ENDS), f"{prefix}Unshrunk"
        tables[label] = table[_ENDS]
    every = dict.fromkeys(name for table in tables.values() for name in table.index)
    names = [params] if isinstance(params, str) else params
    names = list(dict.fromkeys((ours or every) if names is None else names))
    for name in (name for name in names if name not in every):
        position(list(every), name)
    rows = _labelled(names)
    if len(rows) > _MAX_ROWS:  # a pooled effect does not belong among the levels'
        rows = rows[rows["term"] == rows["term"].mode()[0]]
    tables = {label: table.reindex(rows.index) for label, table in tables.items()}
    size = next(iter(tables.values()))["coef"]
    if sort:
        rows = rows.iloc[np.argsort(size.to_numpy(), kind="stable")]
    elif sort is None and params is None:
        term = rows["term"]
        ordered = rows["level"].astype(str).str.fullmatch(_ORDERED)
        kept = ((term == "") & (len(rows) <= 30)) | ordered.groupby(term).transform(
            "all"
        )
        rows = rows.iloc[np.lexsort([size.mask(kept, 0), pd.factorize(term)[0]])]
    terms = [term for term in rows["term"].unique() if term]
    labels = rows["level"] if len(terms) == 1 else rows.index
    title = terms[0].replace("np.", "") if len(terms) == 1 else ""
    title += "; and the other terms" * bool(title and (rows["term"] == "").any())
    if others := len(names) - len(rows):
        title += f" ({others:,} other effects are not shown)"
    tables = {label: table.loc[rows.index] for label, table in tables.items()}
    null = min(getattr(fit, "_null", 0.0) for fit in results.values())  # 1 for ratios
    return _draw(tables, list(labels), title, f"Estimate and {level}interval", null)


def _labelled(names: list[Any]) -> pd.DataFrame:
    """Split patsy's names into a term in words and a level; other names stay whole."""
    rows = []
    for name in names:
        parts = _LEVEL.fullmatch(str(name))
        if parts is None or _BASIS.search(str(name)):
            rows.append(("", name))
            continue
        pieces = re.split(r"\]:([^\[]*)\[", parts[2])
        *before, factor = parts[1].split(":")
        by = [re.sub(r"^C\(([^,()]*).*", r"\1", x) for x in (factor, *pieces[1::2])]
        treatment = ":".join(before) + parts[3] if before else parts[3][1:]
        term = f"Effect{f' of {treatment}' * bool(treatment)} by {' and '.join(by)}"
        level = ", ".join(piece.removeprefix("T.") for piece in pieces[::2])
        if any(piece.startswith("T.") for piece in pieces[::2]):
            term += ", less that of the reference level"
        rows.append((term, level))
    table = pd.DataFrame(rows, names, ["term", "level"])
    if table["term"].nunique() == len(table) > 1:  # no text is repeated
        return table.assign(term="", level=names)
    return table


def estimates(
    table: pd.DataFrame, label: str, null: float | None, percent: bool = False
) -> Any:
    """Draw a ``summary_frame`` in its own order, with a line at any `null`."""
    figure = _draw({"": table[_ENDS]}, list(table.index), "", plain(label), null)
    if percent:
        ticker = require("matplotlib.ticker", "plot")
        figure.axes[-1].xaxis.set_major_formatter(ticker.PercentFormatter(1))
    return figure


def _draw(
    tables: Tables, labels: list[Any], title: str, xlabel: str, null: float | None = 0
) -> Any:
    draw = _distribution if len(labels) > _MAX_ROWS else _dots
    figure, axes = draw(tables, labels)
    if null is not None:
        axes.axvline(null, **ZERO)
    axes.set_xlabel(xlabel)
    figure.suptitle(textwrap.fill(plain(title), 70))
    if len(tables) > 1:
        entries = axes.get_legend_handles_labels()
        figure.legend(*entries, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _dots(tables: Tables, labels: list[Any]) -> tuple[Any, Any]:
    count = len(labels)
    pitch = min(0.15 + 0.15 * len(tables), 10.5 / max(count, 1))  # inches a row
    figure, axes = subplots(figsize=(7.5, 1.6 + count * pitch))
    whole = [
        label for label, table in tables.items() if table["ci_lower"].notna().any()
    ]
    for label, table in tables.items():
        estimate, *ends = table.to_numpy(float).T
        y: Any = np.arange(count)
        style = {"markersize": min(6, 30 * pitch), "fmt": "o"}
        if label in whole:
            y = y + 0.7 * ((whole.index(label) + 0.5) / len(whole) - 0.5)
        else:
            style |= {"color": "0.55", "fillstyle": "none", "zorder": 1.5}
        reach = np.abs(ends - estimate)
        axes.errorbar(estimate, y, xerr=reach, lw=1, label=plain(label), **style)
    absent = pd.concat(tables.values(), axis=1).isna().all(axis=1)
    texts = [
        plain(x if len(str(x)) <= 50 else f"{str(x)[:24]}…{str(x)[-24:]}")
        + " (no estimate)" * lacking
        for x, lacking in zip(labels, absent, strict=True)
    ]
    axes.set_yticks(range(count), texts, fontsize=min(10, 60 * pitch))
    axes.set_ylim(count - 0.5, -0.5)
    axes.grid(color="0.92", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.tick_params(labeltop=count > 30)
    return figure, axes


def _distribution(tables: Tables, labels: list[Any]) -> tuple[Any, Any]:
    figure, (counts, ranks) = subplots(2, 1, figsize=(7.5, 6.5))
    values = np.concatenate([table["coef"].dropna() for table in tables.values()])
    # A few wild estimates would leave the rest in one bar.
    low, high = np.quantile(values, [0.02, 0.98]) if len(values) else (0, 1)
    margin = (high - low) / 3 or 1.0
    edges = np.linspace(low - margin, high + margin, 41 if len(labels) < 2000 else 81)
    for i, (label, table) in enumerate(tables.items()):
        table = table.dropna(subset="coef").sort_values("coef")
        share = 100 * (np.arange(len(table)) + 0.5) / max(len(table), 1)
        colour = f"C{i}" if table["ci_lower"].notna().any() else "0.55"
        kind = "step" if i else "stepfilled"
        counts.hist(table["coef"], edges, histtype=kind, color=colour, alpha=0.8)
        ranks.plot(table["coef"], share, color=colour, label=plain(label))
        some = slice(None, None, 1 + len(table) // 300)
        ends = table["ci_lower"].iloc[some], table["ci_upper"].iloc[some]
        ranks.hlines(share[some], *ends, color=colour, alpha=0.3, linewidth=0.6)
    first = next(iter(tables.values()))["coef"]
    text = "{:,} effects: median {:.3g}, and 80% from {:.3g} to {:.3g}".format(
        first.count(), *first.quantile([0.5, 0.1, 0.9])
    )
    hidden = first.count() - first.between(*edges[[0, -1]]).sum()
    left = {"without an estimate": first.isna().sum(), "off the bars": hidden}
    if rest := ", ".join(f"{n:,} {why}" for why, n in left.items() if n):
        text += f"\n({rest})"
    counts.axvline(0, **ZERO)
    counts.set_title(text, fontsize=10)
    counts.set_ylabel("Number of effects")
    ranks.set(ylim=(0, 100), ylabel="Percent of effects below")
    return figure, ranks


def curve(table: pd.DataFrame, alpha: float) -> Any:
    """Draw the table of ``effect_curve``."""
    over, title = table.index.name, str(table.columns.name)
    band = f"{100 * (1 - alpha):g}% band, for all values at once"
    if isinstance(table.index, pd.CategoricalIndex):
        table = table.rename(columns={"effect": "coef"}).sort_values("coef")[_ENDS]
        title = f"{title}, by {over}"
        return _draw({"": table}, list(table.index), title, f"Estimate and {band}")
    figure, axes = subplots(figsize=(7.5, 4.5))
    table = table.sort_index()
    axes.plot(table.index, table["effect"], label="Estimate")
    ends = table["ci_lower"], table["ci_upper"]
    axes.fill_between(table.index, *ends, alpha=0.25, label=band)
    axes.axhline(0, **ZERO)
    axes.set(xlabel=plain(over), ylabel=title.split()[0], xmargin=0)
    axes.set_title(textwrap.fill(plain(title), 70))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure
