"""What the summary shows."""

import pandas as pd
from scipy import stats

from orthoreg.errors import OrthoregError
from orthoreg.results.fit import Fit
from orthoreg.results.tables import Facts, Summary, Table, number, statistic


def summarise(
    fit: Fit,
    coefficients: pd.DataFrame,
    yname: str | None,
    xname: list[str] | None,
    title: str | None,
    alpha: float,
) -> Summary:
    """Build the summary around `coefficients`, which is ``summary_frame(alpha)``."""
    treatments = fit.names.treatments
    if xname is not None and (isinstance(xname, str) or len(xname) != len(treatments)):
        raise OrthoregError(f"xname must be a list of {len(treatments)} names.")
    outcome = fit.names.outcome if yname is None else str(yname)
    shown = dict(zip(treatments, map(str, xname or treatments), strict=True))
    shown[fit.names.outcome] = outcome
    tables = [
        Facts.of(
            [("Dep. Variable", outcome), *fit.left],
            [("No. Observations", str(fit.nobs)), *fit.right, *_hansen(fit)],
            fit.title if title is None else str(title),
        ),
        _coefficients(coefficients, "t" if fit.use_t else "z", alpha),
        *(section.table() for section in fit.sections.values()),
    ]
    notes = [("Warning: " if note.warning else "") + note.text for note in fit.notes]
    return Summary([_relabel(table, shown) for table in tables if table], notes)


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
    ends = [f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
    formats = [number, number, statistic, statistic, number, number]
    rows = [
        [name, *(show(value) for show, value in zip(formats, values, strict=True))]
        for name, *values in frame.itertuples()
    ]
    return Table([["", "coef", "std err", letter, f"P>|{letter}|", *ends], *rows])
