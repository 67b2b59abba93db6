"""Figures. matplotlib is imported on first use."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.extras import require
from orthoreg.inference.sample import Residuals
from orthoreg.notes import listing
from orthoreg.results.fit import Fit
from orthoreg.results.tables import number

_MAX_POINTS = 3000  # more only make the file large
_MAX_PANELS = 8


def _subplots(*shape: int, **options: Any) -> tuple[Any, Any]:
    pyplot = require("matplotlib.pyplot", "plot")
    return pyplot.subplots(*shape, layout="constrained", **options)


def _plain(text: object) -> str:
    return str(text).replace("$", r"\$")  # or matplotlib reads mathematics


def position(names: Sequence[str], name: str | None) -> int:
    """Find an effect by name; None is the first."""
    if name is not None and name not in names:
        raise OrthoregError(f"{name!r} is not an effect. They are {listing(names)}.")
    return 0 if name is None else list(names).index(name)


def diagnostics(
    fit: Fit, rows: Residuals, treatment: str | None, critical: float
) -> Any:
    """Draw the four panels of ``plot_diagnostics``."""
    j = position(fit.names.treatments, treatment)
    name, u = fit.names.treatments[j], rows.treatment[:, j]
    label = f"Residual of {_plain(name)}"
    figure, ((histogram, quantiles), (slope, moments)) = _subplots(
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
    outcome = f"Residual of {_plain(fit.names.outcome)}"
    slope.set(title="Residual against residual", xlabel=label, ylabel=outcome)
    slope.legend()

    _by_moment(moments, fit, name, critical)
    return figure


def _by_moment(axes: Any, fit: Fit, name: str, critical: float) -> None:
    table: Any = fit.comparison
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
        labels.append(_plain(row.Index) + remark)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(
        title="Estimates by moment, with 95% intervals", ylim=(len(labels) - 0.5, -0.5)
    )
    axes.set_xlabel(f"Effect of {_plain(name)}")


def convergence(trace: pd.DataFrame, critical: float) -> Any:
    """Draw a stream's path, a panel for each of the first effects."""
    names = list(trace["coef"].columns)[:_MAX_PANELS]
    size = (7, 1 + 2.4 * len(names))
    figure, panels = _subplots(len(names), 1, figsize=size, sharex=True, squeeze=False)
    for axes, name in zip(panels[:, 0], names, strict=True):
        coef, half = trace["coef"][name], critical * trace["std_err"][name]
        axes.plot(trace.index, coef, ".-", markersize=3, label="Estimate")
        axes.fill_between(
            trace.index, coef - half, coef + half, alpha=0.25, label="95% interval"
        )
        axes.set(ylabel=_plain(name), xscale="log")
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
    figure, axes = _subplots(figsize=(7, 5.5))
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
            *np.minimum(point, edge), "D", clip_on=False, label=_plain(label) + beyond
        )
    axes.set_xlabel("Share of the treatment's residual variance explained, cf_d")
    axes.set_ylabel("Share of the outcome's residual variance explained, cf_y")
    axes.set_title(_plain(title))
    axes.legend()
    return figure


def plot_coefficients(
    results: Mapping[str, Any] | Sequence[Any],
    params: Sequence[str] | None = None,
    *,
    alpha: float = 0.05,
) -> Any:
    """Plot estimates and confidence intervals across fits.

    Parameters
    ----------
    results : dict or list
        Our results or statsmodels' own, by label or in a list.
    params : list of str, optional
        The parameters to show. By default, the effects in any orthoreg fit.
    alpha : float
        One less the confidence level.

    Returns
    -------
    matplotlib.figure.Figure
    """
    if not isinstance(results, Mapping):
        listed = [results] if hasattr(results, "params") else results
        results = {f"({i})": fit for i, fit in enumerate(listed, 1)}
    fits = list(results.values())
    if not fits or not all(
        isinstance(getattr(f, "params", None), pd.Series) for f in fits
    ):
        raise OrthoregError(
            "results must hold fitted models whose parameters have names."
        )
    if params is None:
        ours = [fit for fit in fits if hasattr(fit, "moment")] or fits
        params = list(dict.fromkeys(name for fit in ours for name in fit.params.index))
    params = [params] if isinstance(params, str) else list(params)
    for name in params:
        position(list(dict.fromkeys(n for fit in fits for n in fit.params.index)), name)
    height = 1.6 + len(params) * (0.25 + 0.15 * len(fits))
    figure, axes = _subplots(figsize=(7.5, height))
    for i, (label, fit) in enumerate(results.items()):
        estimate = fit.params.reindex(params).to_numpy()
        ends = fit.conf_int(alpha).reindex(params).to_numpy().T
        y = np.arange(len(params)) + 0.7 * ((i + 0.5) / len(fits) - 0.5)
        axes.errorbar(
            estimate, y, xerr=np.abs(ends - estimate), fmt="o", label=_plain(label)
        )
    axes.set_yticks(range(len(params)), map(_plain, params))
    axes.set_ylim(len(params) - 0.5, -0.5)
    axes.set_xlabel(f"Estimate and {100 * (1 - alpha):g}% interval")
    figure.legend(loc="outside upper center", ncols=min(len(fits), 3), frameon=False)
    return figure
