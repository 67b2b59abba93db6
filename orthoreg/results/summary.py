"""What the summary shows."""

import numpy as np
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
        _moments(fit),
        _first_stage(fit.first_stage),
        _instruments(fit.instrument_strength),
        _gaussianity(fit),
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


def _moments(fit: Fit) -> Table | None:
    """Show first order beside the moment used, or the best higher-order one."""
    other = fit.alternative if fit.moment == "first" else fit.moment
    if fit.comparison is None or other is None:
        return None
    rows = [["Moment", "coef", "std err", "se ratio", "P(Hausman)"]]
    for row in fit.comparison.itertuples():
        moment, *name = row.Index if isinstance(row.Index, tuple) else [row.Index]
        if moment in ("first", other):
            label = ": ".join([moment + " (used)" * (moment == fit.moment), *name])
            against = [row.se_ratio, row.hausman_pvalue]
            cells = [
                statistic(x) if moment != "first" and np.isfinite(x) else ""
                for x in against
            ]
            rows.append([label, number(row.coef), number(row.std_err), *cells])
    return Table(rows)


def _first_stage(frame: pd.DataFrame) -> Table | None:
    rows = [
        [str(name), learner[:30], _optional(r2), number(rmse)]
        for name, learner, r2, rmse in frame[["learner", "r2", "rmse"]].itertuples()
    ]
    header = ["First stage, out of sample", "learner", "R-squared", "RMSE"]
    return Table([header, *rows]) if rows else None


def _optional(value: float) -> str:
    return statistic(value) if np.isfinite(value) else ""


def _instruments(frame: pd.DataFrame | None) -> Table | None:
    if frame is None:
        return None
    rows = [[name, *map(statistic, values)] for name, *values in frame.itertuples()]
    return Table([["Instrument strength", "effective F", "partial R-squared"], *rows])


def _gaussianity(fit: Fit) -> Table | None:
    if not fit.normality:
        return None
    test = fit.normality[0].overall[0]
    rows = [
        [
            shape.name,
            *map(statistic, (shape.skewness, shape.kurtosis, *shape.overall[1:])),
        ]
        for shape in fit.normality
    ]
    header = ["Gaussianity of residuals", "skew", "kurtosis", test, "Prob"]
    return Table([header, *rows])
