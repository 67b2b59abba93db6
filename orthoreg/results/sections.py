"""The tables that a model adds to its results. Each has a `frame` and a `table`."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from orthoreg.inference import normality
from orthoreg.results.tables import Table, number, statistic
from orthoreg.saved import record


@record("section")
@dataclass(frozen=True)
class Section:
    """A frame that the results keep, and that the summary prints if it has a title."""

    frame: pd.DataFrame
    title: str = ""
    headings: dict[str, str] = field(
        default_factory=dict
    )  # where not the column's name
    statistics: tuple[str, ...] = ()  # the columns that have no units

    def table(self) -> Table | None:
        """Lay the frame out."""
        if not self.title or self.frame.empty:
            return None
        columns = [
            [_cell(value, name in self.statistics) for value in column]
            for name, column in self.frame.items()
        ]
        header = [self.title, *(self.headings.get(x, x) for x in self.frame.columns)]
        return Table([header, *zip(map(str, self.frame.index), *columns, strict=True)])


def _cell(value: object, is_statistic: bool) -> str:
    if isinstance(value, int | np.integer):
        return f"{value}"
    if not isinstance(value, float | np.floating):
        return str(value)[:30]
    return (
        "" if np.isnan(value) else (statistic if is_statistic else number)(float(value))
    )


def first_stage(frame: pd.DataFrame) -> Section:
    """Show each target's ``learner``, and out-of-sample ``r2`` and ``rmse``."""
    headings = {"r2": "R-squared", "rmse": "RMSE"}
    return Section(frame, "First stage, out of sample", headings, ("r2",))


def instruments(frame: pd.DataFrame) -> Section:
    """Show each treatment's ``effective_f`` and ``partial_r2``."""
    headings = {"effective_f": "effective F", "partial_r2": "partial R-squared"}
    return Section(frame, "Instrument strength", headings, tuple(headings))


@record("moment_comparison")
@dataclass(frozen=True)
class MomentComparison:
    """First order beside the moment used, or beside the best higher-order one."""

    frame: pd.DataFrame
    used: str
    alternative: str | None

    def table(self) -> Table | None:
        """Lay the two moments out."""
        other = self.alternative if self.used == "first" else self.used
        if other is None:
            return None
        rows = [["Moment", "coef", "std err", "se ratio", "P(Hausman)"]]
        for row in self.frame.itertuples():
            moment, *name = row.Index if isinstance(row.Index, tuple) else [row.Index]
            if moment in ("first", other):
                label = ": ".join([moment + " (used)" * (moment == self.used), *name])
                cells = [
                    statistic(x) if moment != "first" and np.isfinite(x) else ""
                    for x in (row.se_ratio, row.hausman_pvalue)
                ]
                rows.append([label, number(row.coef), number(row.std_err), *cells])
        return Table(rows)


@record("gaussianity")
@dataclass(frozen=True)
class Gaussianity:
    """The shapes of the residuals, and tests of them."""

    shapes: tuple[normality.Shape, ...]

    @property
    def frame(self) -> pd.DataFrame:
        """Every test."""
        return normality.table(self.shapes) if self.shapes else pd.DataFrame()

    def table(self) -> Table | None:
        """Lay each residual's overall test out."""
        if not self.shapes:
            return None
        rows = [
            [x.name, *map(statistic, (x.skewness, x.kurtosis, *x.overall[1:]))]
            for x in self.shapes
        ]
        test = self.shapes[0].overall[0]
        return Table(
            [["Gaussianity of residuals", "skew", "kurtosis", test, "Prob"], *rows]
        )
