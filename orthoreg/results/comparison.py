"""Several fits side by side: the table that goes into a paper."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from orthoreg.errors import OrthoregError
from orthoreg.notes import listing
from orthoreg.results.base import EffectResults
from orthoreg.results.tables import latex

_LEVELS = 0.1, 0.05, 0.01
_FACTS = (
    "Outcome",
    "Estimand",
    "Fixed effects",
    "Controls",
    "Learner",
    "Weights",
    "Standard errors",
    "Clustered by",
    "Clusters",
    "Observations",
)
_REASON = re.compile(r" \((?:as asked|from panel=|see notes)\)")
_DUMMY = re.compile(r"(?:C\(([^,()]+).*\)|([^\[\]():]+))\[[^\]]*\]")


@dataclass(frozen=True, repr=False)
class ResultsTable:
    """What `table` gives. It prints as text, and shows as HTML in a notebook."""

    _estimates: pd.DataFrame
    _facts: pd.DataFrame
    _note: str

    def as_frame(self) -> pd.DataFrame:
        """Give the cells as text, with a column per fit.

        Returns
        -------
        DataFrame
            Each term's row is followed by its errors', whose label is empty.
        """
        return pd.concat([self._estimates, self._facts])

    def as_text(self) -> str:
        """Give the table as plain text."""
        header, *parts = self._rows()
        columns = zip(*header, *parts[0], *parts[1], strict=True)
        first, *widths = (max(map(len, column)) for column in columns)

        def line(row: list[str]) -> str:
            cells = (x.center(n + 3) for x, n in zip(row[1:], widths, strict=True))
            return (row[0].ljust(first) + " " + "".join(cells)).rstrip()

        width = first + 1 + sum(widths) + 3 * len(widths)
        blocks = ("\n".join(map(line, rows)) for rows in (header, *parts))
        body = f"\n{'-' * width}\n".join(blocks)
        return "\n".join(["=" * width, body, "=" * width, self._note])

    def as_html(self) -> str:
        """Give the table as HTML."""
        cells = self.as_frame().to_html(border=0, justify="center")
        return f"{cells}\n<p>{self._note.replace('<', '&lt;')}</p>"

    def as_latex(self) -> str:
        """Give a LaTeX tabular, which needs booktabs. Put it in a table of your own."""
        header, estimates, facts = self._rows()

        def line(row: list[str], numbers: bool = False) -> str:
            cells = [latex(row[0]), *map(_latex_number if numbers else latex, row[1:])]
            # Without the braces, a leading [ or * would belong to the line before.
            guard = "{}" * cells[0].lstrip().startswith(("[", "*"))
            return guard + " & ".join(cells) + r" \\"

        count = self._facts.shape[1]
        note = rf"\footnotesize {latex(self._note)}"
        return "\n".join(
            [
                rf"\begin{{tabular}}{{l{'c' * count}}}",
                r"\toprule",
                line(header[0]),
                r"\midrule",
                *(line(row, numbers=True) for row in estimates),
                r"\midrule",
                *map(line, facts),
                r"\bottomrule",
                rf"\multicolumn{{{count + 1}}}{{l}}{{{note}}} \\",
                r"\end{tabular}",
            ]
        )

    def _rows(self) -> list[list[list[str]]]:
        """Give the header, the estimates and the facts, with labels in front."""
        frames = self._estimates, self._facts
        parts = [[list(row) for row in frame.itertuples()] for frame in frames]
        return [[["", *self._facts.columns]], *parts]

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()


def table(
    fits: Any,
    *,
    terms: Any = None,
    labels: Mapping[str, str] | None = None,
    digits: int = 3,
    stars: bool | Sequence[float] = True,
) -> ResultsTable:
    """Set fits side by side, with their errors and what each was fitted with.

    Parameters
    ----------
    fits : list or dict
        Our results or statsmodels'. A dict's keys head the columns.
    terms : list or dict, optional
        The terms to show, in order; a dict also gives each its label. Terms with the
        same label share a row. By default all are shown, with our effects first.
    labels : dict, optional
        Labels for terms, and for the columns that the lower rows name.
    digits : int
        Decimals. A number that would show as zero gets two significant digits.
    stars : bool or list of float
        The p-values below which an estimate gains a star; by default .1, .05 and .01.

    Returns
    -------
    ResultsTable
        Print it, or call ``as_latex()``, ``as_html()`` or ``as_frame()``.

    Examples
    --------
    >>> import orthoreg
    >>> from orthoreg.simulation import pricing_data
    >>> formula = "demand ~ treat(price) + nuisance(...)"
    >>> fit = orthoreg.plr(formula, pricing_data()).fit()
    >>> table([fit], terms={"price": "Price"}, digits=1).as_frame().iloc[0].tolist()
    ['-2.0***']
    """
    if not isinstance(digits, Integral) or isinstance(digits, bool) or digits < 0:
        raise OrthoregError(f"digits must be a whole number from 0, not {digits!r}.")
    if not isinstance(labels, Mapping | None):
        raise OrthoregError('labels must be a dict, as in {"d": "Treated"}.')
    levels, fits = _star_levels(stars), _by_heading(fits)
    numbers = {heading: _numbers(heading, fit) for heading, fit in fits.items()}
    ordered = sorted(fits, key=lambda heading: not _is_ours(fits[heading]))
    every = list(
        dict.fromkeys(x for heading in ordered for x in numbers[heading].index)
    )
    chosen, names = _chosen(terms, every), dict(labels or {})
    unused = set(names).difference(every)
    rows: dict[str, list[str]] = {}
    for term, label in chosen.items():
        rows.setdefault(_text(label or names.get(term, term)), []).append(term)

    def rename(name: str) -> str:
        unused.discard(name)
        return _text(names.get(name, name))

    estimates, facts = {}, {}
    for heading, fit in fits.items():
        own = numbers[heading]
        estimates[heading] = [
            cell for same in rows.values() for cell in _cells(own, same, digits, levels)
        ]
        hidden = [x for x in own.index if x not in chosen]
        found = _our_facts(fit) if _is_ours(fit) else _other_facts(fit, hidden, chosen)
        facts[heading] = {
            key: ", ".join(map(rename, np.atleast_1d(found.get(key) or []).tolist()))
            for key in _FACTS
        }
    if unused:
        raise OrthoregError(
            f"labels names {listing(sorted(map(str, unused)))}, which the table does "
            f"not have. Its terms are {listing(every)}."
        )
    lower = pd.DataFrame(facts)
    index = [x for label in rows for x in (label, "")]
    marks = [f"{'*' * j} p < {level:g}" for j, level in enumerate(levels, 1)]
    note = " ".join(["Standard errors in parentheses.", ", ".join(marks)]).strip()
    upper = pd.DataFrame(estimates, index)
    return ResultsTable(upper, lower[(lower != "").any(axis=1)], note)


def _text(label: object) -> str:
    return " ".join(str(label).splitlines())


def _is_ours(fit: Any) -> bool:
    return isinstance(fit, EffectResults)


def _unwrapped(fit: Any) -> Any:
    """Give the results within our wrapper, or within our marginal effects."""
    return inner if _is_ours(inner := getattr(fit, "_results", None)) else fit


def _by_heading(fits: Any) -> dict[str, Any]:
    if not isinstance(fits, Mapping):
        listed = fits if isinstance(fits, list | tuple) else [fits]
        fits = {f"({i})": fit for i, fit in enumerate(listed, 1)}
    found = {_text(heading): _unwrapped(fit) for heading, fit in fits.items()}
    if not fits or len(found) < len(fits):
        raise OrthoregError("table needs one or more fits, under different headings.")
    return found


def _star_levels(stars: Any) -> list[float]:
    if isinstance(stars, bool | np.bool_ | None):
        return list(_LEVELS) if stars else []
    listed = isinstance(stars, list | tuple | np.ndarray)
    if not (listed and all(isinstance(x, Real) and 0 < float(x) < 1 for x in stars)):
        raise OrthoregError(
            f"stars must be True, False or p-values, as in [0.05, 0.01], not {stars!r}."
        )
    return sorted(set(stars), reverse=True)


def _chosen(terms: Any, every: list[str]) -> dict[str, Any]:
    """Give the terms to show, each with its label or None."""
    terms = every if terms is None else terms
    terms = terms if pd.api.types.is_list_like(terms) else [terms]
    chosen = dict(terms) if isinstance(terms, Mapping) else dict.fromkeys(terms)
    known = set(every)
    if (absent := [repr(x) for x in chosen if x not in known]) or not chosen:
        raise OrthoregError(
            f"No fit has the term {listing(absent) or 'asked for'}. They have "
            f"{listing(every, 20)}."
        )
    return chosen


def _numbers(heading: str, fit: Any) -> pd.DataFrame:
    """Give a row per term, with its estimate, error and p-value."""
    if hasattr(fit, "margeff_se"):  # statsmodels' marginal effects
        numbers = fit.summary_frame().iloc[:, [0, 1, 3]]
        return numbers.set_axis([_text(name) for name in numbers.index])
    if not all(hasattr(fit, x) for x in ("params", "bse", "pvalues", "model")):
        raise OrthoregError(
            f"{heading} is a {type(fit).__name__}, and table takes results that have "
            "params, bse and pvalues. Call fit() on a model, and groups() on learnt "
            "effects."
        )
    names = getattr(fit.params, "index", None)
    names = fit._fit.names.treatments if _is_ours(fit) else names
    names = list(fit.model.data.param_names if names is None else names)
    names += [f"parameter {j}" for j in range(len(names), len(fit.params))]
    if np.ndim(fit.params) == 2:  # an equation per outcome, as in a multinomial logit
        equations = getattr(fit.params, "columns", range(fit.params.shape[1]))
        levels = getattr(fit.model, "_ynames_map", {})
        equations = [levels.get(j + 1, x) for j, x in enumerate(equations)]
        names = [f"{name} ({x})" for name in names for x in equations]
    values = np.transpose([np.ravel(x) for x in (fit.params, fit.bse, fit.pvalues)])
    return pd.DataFrame(values, list(map(str, names)))


def _cells(
    numbers: pd.DataFrame, same: list[str], digits: int, levels: list[float]
) -> tuple[str, str]:
    """Write one fit's estimate and error, for the terms that share a row."""
    if len(own := [term for term in same if term in numbers.index]) > 1:
        raise OrthoregError(
            f"{listing(own)} are in one fit, and need different labels."
        )
    if not own:
        return "", ""
    estimate, error, pvalue = numbers.loc[own[0]]
    marks = "*" * sum(pvalue < level for level in levels)
    return _number(estimate, digits) + marks, f"({_number(error, digits)})"


def _number(value: float, digits: int) -> str:
    if np.isnan(value):
        return "n/a"
    text = f"{value + 0.0:.{digits}f}"
    return f"{value:#.2g}" if value and not float(text) else text


def _latex_number(cell: str) -> str:
    number = cell.rstrip("*")
    marks = f"$^{{{cell[len(number) :]}}}$" * (number != cell)
    return re.sub("^-", "$-$", number) + marks


def _our_facts(results: Any) -> dict[str, Any]:
    fit = results._fit
    said = dict(fit.left + fit.right)

    def named(key: str) -> list[str]:
        return re.split("[,;] ", _REASON.sub("", said[key])) if key in said else []

    estimand, differenced = [said.get("Estimand", "Slope")], []
    if "Comparison" in said:  # of a difference in differences
        panel = fit.encoder.panel
        estimand, differenced = ["ATT"], [":".join(map(str, panel.unit)), panel.time]
    elif "Estimand" not in said and fit.names.instruments:
        estimand.append("IV")
    estimand += [said[x] for x in ("Family", "Loss", "Reported") if x in said]
    controls, terms = said.get("No. Controls"), fit.names.control_terms
    # A label that the fit absorbed is among the fixed effects, and not counted twice.
    within = sum(x.stop - x.start for x in terms if x.name in named("Absorbed"))
    within *= controls == str(len(fit.names.controls))
    return {
        "Outcome": fit.names.outcome,
        "Estimand": estimand,
        "Fixed effects": [*map(str, differenced), *named("Absorbed")],
        "Controls": controls and str(max(int(controls) - within, 0)),
        "Learner": said.get("Learner"),
        "Weights": fit.names.weights,
        "Standard errors": fit.cov_type,
        "Clustered by": named("Clustered By"),
        "Clusters": said.get("No. Clusters"),
        "Observations": f"{fit.nobs:,}",
    }


def _other_facts(fit: Any, hidden: list[str], shown: Iterable[str]) -> dict[str, Any]:
    """Read statsmodels' results. The terms that are not shown count as controls."""
    marginal = ["marginal effect"] * hasattr(fit, "margeff_se")
    fit, stems = fit.results if marginal else fit, {x.partition("[")[0] for x in shown}
    hidden = [x for x in hidden if x.partition("[")[0] not in stems]  # other arms
    dummies = [_DUMMY.fullmatch(name) for name in hidden]
    others = [x for x, match in zip(hidden, dummies, strict=True) if not match]
    groups = getattr(fit, "cov_kwds", {}).get("groups")
    groups = np.transpose(groups) if isinstance(groups, tuple) else groups
    ways = pd.DataFrame(groups if getattr(fit, "cov_type", "") == "cluster" else None)
    kinds = fit.model, getattr(fit.model, "family", None)
    counts: Any = getattr(fit.model, "freq_weights", None)
    nobs = np.sum(counts) if np.ndim(counts) else getattr(fit, "nobs", None)
    return {
        "Outcome": fit.model.endog_names,
        "Estimand": [type(x).__name__ for x in kinds if x is not None] + marginal,
        "Fixed effects": list(dict.fromkeys(x[1] or x[2] for x in dummies if x)),
        "Controls": str(len(set(others) - {"Intercept", "const"}) or ""),
        "Standard errors": getattr(fit, "cov_type", None),
        "Clustered by": [x if isinstance(x, str) else "groups" for x in ways],
        "Clusters": list(map(str, ways.nunique())),
        "Observations": f"{len(fit.model.endog) if nobs is None else nobs:,.0f}",
    }
