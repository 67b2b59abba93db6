"""The tables that a model adds to its results."""

from collections.abc import Sequence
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
    # The columns' headings, where they are not their names.
    headings: dict[str, str] = field(default_factory=dict)
    statistics: tuple[str, ...] = ()  # the columns that have no units
    shown: pd.DataFrame | None = None  # a digest, to print in place of the frame
    leads: bool = False  # it is printed before the effects

    def table(self) -> Table | None:
        """Lay the frame out."""
        frame = self.frame if self.shown is None else self.shown
        if not self.title or frame.empty:
            return None
        columns = [
            [_text(value, name in self.statistics) for value in column]
            for name, column in frame.items()
        ]
        header = [self.title, *(self.headings.get(x, x) for x in frame.columns)]
        return Table([header, *zip(map(str, frame.index), *columns, strict=True)])


def _text(value: object, is_statistic: bool) -> str:
    if isinstance(value, int | np.integer):
        return f"{value}"
    if not isinstance(value, float | np.floating):
        return str(value)[:36]
    if np.isnan(value):
        return ""
    return statistic(float(value)) if is_statistic else number(float(value))


def first_stage(frame: pd.DataFrame) -> Section:
    """Show each target's ``learner``, and out-of-sample ``r2`` and ``rmse``."""
    headings = {"r2": "R-squared", "rmse": "RMSE"}
    return Section(frame, "First stage, out of sample", headings, ("r2",))


def instruments(frame: pd.DataFrame) -> Section:
    """Show each treatment's ``effective_f`` and ``partial_r2``."""
    headings = {"effective_f": "effective F", "partial_r2": "partial R-squared"}
    return Section(frame, "Instrument strength", headings, tuple(headings))


def moments(frame: pd.DataFrame, used: str, alternative: str | None) -> Section:
    """Show first order beside the moment `used`, or else beside an `alternative`."""
    if (other := alternative if used == "first" else used) is None:
        return Section(frame)
    tests = {"se_ratio": "se ratio", "hausman_pvalue": "P(Hausman)"}
    # pandas' own indexing would take a tenth of a small fit's time.
    columns, shown = ["coef", "std_err", *tests], {}
    keys = [key if isinstance(key, tuple) else (key,) for key in frame.index]
    values = np.transpose([frame[name].to_numpy() for name in columns])
    values[[key[0] == "first" for key in keys], 2:] = np.nan
    for moment in ("first", other):
        label = f"{moment} (used)" if moment == used else moment
        for (name, *rest), row in zip(keys, values, strict=True):
            if name == moment:
                shown[": ".join([label, *rest])] = row
    digest = pd.DataFrame(np.array([*shown.values()]), list(shown), columns)
    headings = {"std_err": "std err", **tests}
    return Section(frame, "Moment", headings, tuple(tests), digest)


def gaussianity(shapes: Sequence[normality.Shape]) -> Section:
    """Keep every test of Gaussianity, and show each residual's overall one."""
    if not shapes:
        return Section(pd.DataFrame())
    columns = "skew", "kurtosis", shapes[0].overall[0], "Prob"
    rows = [(x.skewness, x.kurtosis, *x.overall[1:]) for x in shapes]
    shown = pd.DataFrame(rows, [x.name for x in shapes], list(columns))
    title = "Gaussianity of residuals"
    return Section(normality.table(shapes), title, {}, columns, shown)
