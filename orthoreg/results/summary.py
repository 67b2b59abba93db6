"""What the summary shows."""

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg.errors import OrthoregError
from orthoreg.results.fit import Fit
from orthoreg.results.sections import Section
from orthoreg.results.tables import (
    Facts,
    Summary,
    Table,
    interval_headings,
    number,
    statistic,
)

_MANY = 25  # effects of one term, beyond which only the extremes are listed
_EXTREMES = 3  # at each end


def summarise(
    fit: Fit,
    coefficients: pd.DataFrame,
    terms: dict[str, list[int]],
    yname: str | None,
    xname: list[str] | None,
    title: str | None,
    alpha: float,
) -> Summary:
    """Build the summary around `coefficients`, which is ``summary_frame(alpha)``.

    `terms` gives the positions of each term's effects.
    """
    treatments = fit.names.treatments
    if xname is not None and (isinstance(xname, str) or len(xname) != len(treatments)):
        raise OrthoregError(f"xname must be a list of {len(treatments)} names.")
    outcome = fit.names.outcome if yname is None else str(yname)
    shown = dict(zip(treatments, map(str, xname or treatments), strict=True))
    shown[fit.names.outcome] = outcome
    many = {name: at for name, at in terms.items() if len(at) > _MANY}
    if not many and len(terms) > 4 * _MANY:
        many = {"All effects": list(range(len(treatments)))}
    listed = _extremes(coefficients, many)
    own = [x for x in fit.sections.values() if isinstance(x, Section)]
    tables = [
        Facts.of(
            [("Dep. Variable", outcome), *fit.left, *_formula(fit)],
            [("No. Observations", str(fit.nobs)), *fit.right, *_hansen(fit)],
            fit.title if title is None else str(title),
        ),
        *(x.table() for x in own if x.leads),
        _coefficients(listed, "t" if fit.use_t else "z", alpha),
        *(_spread(name, coefficients.iloc[at]) for name, at in many.items()),
        *(_abridged(x.table(), bool(many)) for x in own if not x.leads),
    ]
    notes = [note.shown for note in fit.notes]
    if many:
        notes.append(
            f"Only the lowest and highest of {sum(map(len, many.values())):,} effects "
            "are listed; summary_frame() has them all. Noise exaggerates the extremes "
            "and the spread, which shrink() corrects."
        )
    return Summary([_relabel(table, shown) for table in tables if table], notes)


def _extremes(frame: pd.DataFrame, many: dict[str, list[int]]) -> pd.DataFrame:
    """Keep the other effects, and then the lowest and highest of each large term."""
    shown = [np.setdiff1d(np.arange(len(frame)), [j for x in many.values() for j in x])]
    for at in many.values():
        coef = frame["coef"].iloc[at].set_axis(at).dropna()
        order = coef.sort_values(kind="stable").index
        shown += [order[:_EXTREMES], order[_EXTREMES:][-_EXTREMES:]]
    return frame.iloc[np.concatenate(shown).astype(int)]


def _spread(name: str, frame: pd.DataFrame) -> Table:
    quantiles = [0.05, 0.25, 0.5, 0.75, 0.95]
    rows = [
        [label, str(x.count()), *map(number, [x.mean(), *x.quantile(quantiles)])]
        for label, x in (("coef", frame["coef"]), ("std err", frame["std_err"]))
    ]
    return Table([[name, "count", "mean", "5%", "25%", "median", "75%", "95%"], *rows])


def _abridged(table: Table | None, wanted: bool) -> Table | None:
    """Cut a table that has a row per effect."""
    if table is None or not wanted or len(table) <= _MANY:
        return table
    header, first, *rest, last = table.data
    gap = [f"({len(rest):,} more rows)", *[""] * (len(header) - 1)]
    return Table([header, first, gap, last])


def _formula(fit: Fit) -> list[tuple[str, str]]:
    if not (fit.encoder and fit.encoder.formula):
        return []
    return [("Formula", " ".join(map(str.strip, fit.encoder.formula.splitlines())))]


def _hansen(fit: Fit) -> list[tuple[str, str]]:
    if not fit.j_df:
        return []
    pvalue = stats.chi2.sf(fit.j_statistic, fit.j_df)
    return [
        ("Hansen J", statistic(fit.j_statistic)),
        ("Prob (Hansen J)", statistic(pvalue)),
    ]


def _relabel(table: Table, shown: dict[str, str]) -> Table:
    for row in table[1:]:
        row[0].data = shown.get(row[0].data, row[0].data)
    return table


def _coefficients(frame: pd.DataFrame, letter: str, alpha: float) -> Table:
    ends = interval_headings(alpha).values()
    formats = [number, number, statistic, statistic, number, number]
    rows = [
        [name, *(show(value) for show, value in zip(formats, values, strict=True))]
        for name, *values in frame.itertuples()
    ]
    return Table([["", "coef", "std err", letter, f"P>|{letter}|", *ends], *rows])
