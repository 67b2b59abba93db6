"""A panel's units and periods, and the columns that ``lag()`` takes from them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.design import Factor
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import diagnose
from orthoreg.formula.columns import (
    CleanFrame,
    Column,
    cross,
    crossed_names,
    days,
    refuse_misread,
    sorted_factor,
)


@dataclass(frozen=True)
class Panel:
    """The columns of ``panel=``, and the length of a period."""

    unit: tuple[Any, ...]
    time: Any
    clock: str = "days"  # what dates are counted in; also "months" or "weekdays"
    step: float = 1.0

    @classmethod
    def from_option(cls, panel: Any, columns: pd.Index) -> "Panel":
        """Read ``panel=(unit, time)``; the unit may cross columns, as "a:b" does."""
        pair = isinstance(panel, tuple | list) and len(panel) == 2
        if not (pair and all(isinstance(name, str | int) for name in panel)):
            raise OrthoregError(
                'panel must be two column names, as in panel=("store", "week") or '
                'panel=("store:brand", "week").'
            )
        unit, time = panel
        if time in (names := crossed_names(unit, columns)):
            raise OrthoregError(f"panel names {time!r} as both the unit and the time.")
        return cls(names, time)

    def factors(self, table: CleanFrame) -> tuple[Factor, Factor]:
        """Code the units and the sorted times of rows that have both."""
        unit = cross([sorted_factor(table.column(name), name) for name in self.unit])
        time = sorted_factor(table.column(self.time), self.time)
        dtype = time.levels.dtype
        if len(table) and not (dtype.kind in "iufMm" or dtype.type is pd.Period):
            example = refuse_misread(table.column(self.time), self.time)[0]
            raise DataError(
                f"The panel's time {self.time} holds {diagnose.show(example)}. Convert "
                "it to numbers, dates or periods."
            )
        return unit, time

    def check(self, table: CleanFrame) -> tuple[Ints, Factor, Factor]:
        """Refuse a repeated unit and period; give the rows with both, and factors."""
        table = table.without(table.any_gaps((*self.unit, self.time)))
        unit, time = self.factors(table)
        if _repeated(unit, time).any():
            raise repeats_error(unit, time)
        return table.positions, unit, time

    def with_spacing(self, column: Column) -> "Panel":
        """Take the length of a period from the two closest times."""
        times, clock = sorted_factor(column.present(), self.time).levels, "days"
        if len(times) < 2 or times.dtype == object:
            return self
        if isinstance(times, pd.DatetimeIndex):
            gaps = np.diff(_count(times, "days"))
            if gaps.min() > 20 and np.diff(_count(times, "months")).min() > 0:
                # Periods of four weeks fall on no set day, and are equally long.
                calendar = times.day.nunique() == 1 or times.is_month_end.all()
                clock = "months" if calendar or (gaps % gaps.min()).any() else "days"
            elif gaps.min() == 1 and times.day_of_week.max() < 5:
                clock = "weekdays"
        return replace(self, clock=clock, step=np.diff(_count(times, clock)).min())

    def with_lags(
        self, table: CleanFrame, wanted: Mapping[str, tuple[Any, int]]
    ) -> CleanFrame:
        """Add columns as they were some periods earlier, looking in all rows."""
        rows, unit, time = self.check(replace(table, rows=None))
        counts = _count(time.levels, self.clock)
        steps = (counts - counts[:1]) / self.step
        periods = pd.Index(steps.round().astype(np.int64))
        if (np.abs(steps - periods.to_numpy()) > 0.01).any() or periods.has_duplicates:
            raise DataError(
                f"lag() needs evenly spaced times, and {self.time} has "
                f"{diagnose.some(time.levels)}. Number the periods, as with "
                f'data[{self.time!r}].rank(method="dense") if none is absent.'
            )
        first, found, unlagged = unit.codes * len(periods), {}, {}
        cells = pd.Index(first + time.codes)
        for name, (source, k) in wanted.items():
            earlier = periods.get_indexer(periods - k)[time.codes]
            at = cells.get_indexer(np.where(earlier < 0, -1, first + earlier))
            origin = np.full(len(table.index), -1)
            origin[rows[at >= 0]] = rows[at[at >= 0]]
            unlagged[name] = origin < 0
            column = table.columns[source].take(origin.clip(0)).masked(origin < 0)
            if column.kind in ("time", "category") and column.missing is not None:
                # Code sees these types' own missing value.
                values = pd.Series(column.values).mask(column.missing).array
                column = replace(column, values=values)
            found[name] = column
        return replace(table, columns=table.columns | found, unlagged=unlagged)


def _repeated(unit: Factor, time: Factor) -> Bools:
    return pd.Index(unit.codes * len(time.levels) + time.codes).duplicated()


def repeats_error(unit: Factor, time: Factor, remark: str = "") -> DataError:
    """Make the error for a unit that has several rows in a period."""
    repeated = _repeated(unit, time)
    units = unit.levels[np.unique(unit.codes[repeated])]
    when = time.levels[time.codes[repeated.argmax()]]
    return DataError(
        f"A panel has one row for each unit and period, but {unit.name} "
        f"{diagnose.some(units)} has several, as where {time.name} is "
        f"{diagnose.show(when)}.{remark} Drop the repeats, or name a finer unit, as in "
        'panel=("store:brand", "week").'
    )


def _count(times: pd.Index, clock: str) -> Floats:
    """Put times on a scale on which periods are equally long."""
    if isinstance(times, pd.PeriodIndex):
        return times.astype(np.int64).to_numpy()
    if isinstance(times, pd.DatetimeIndex):
        local = times.tz_localize(None)
        if clock == "months":
            return np.asarray(12 * local.year + local.month)
        if clock == "weekdays":
            return np.busday_count("1970-01-01", local.to_numpy("datetime64[D]"))
        # Daylight saving changes the length of a day, and not that of an hour.
        return days(local if len(set(local.time)) == 1 else times)
    return days(times) if times.dtype.kind == "m" else times.to_numpy()
