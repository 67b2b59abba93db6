"""Groups of rows with the same value of a column, a label or a part of a date.

These are the fixed effects and clusters that a fit adds to the formula's own. A group
can code new rows too, so it is saved with the fit.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import UTC
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design, Factor
from orthoreg.formula.columns import positions
from orthoreg.learners.shuffle import mix
from orthoreg.saved import record
from orthoreg.saved.values import find_zone

# In place of a time zone, for dates that are stored as numbers: 20240131, or Unix time.
DIGITS, TICKS = "yyyymmdd", {"seconds": 86_400, "milliseconds": 86_400_000}
CALENDAR: dict[str, Callable[[pd.DatetimeIndex], Any]] = {
    "weekday": lambda t: t.day_of_week,
    "month": lambda t: t.month,
    "week of the year": lambda t: t.isocalendar().week.astype(float),
    "day of the month": lambda t: t.day,
    "day of the year": lambda t: 31 * t.month + t.day,
}
CLOCK: dict[str, Callable[[pd.DatetimeIndex], Any]] = {
    "hour": lambda t: t.hour,
    "time of day": lambda t: 60 * t.hour + t.minute,
    "hour of the week": lambda t: 24 * t.day_of_week + t.hour,
    "day": lambda t: 366 * t.year + t.day_of_year,
}
_SPANS = "run", "month", "week of the year", "day"  # parts that join a time to the next
_PARTS = CALENDAR | CLOCK
_PARTS |= {"year": lambda t: t.year, "Julian day": lambda t: t.to_julian_date()}


@dataclass(frozen=True)
class GroupingVariable:
    """A number for each row, which is the same in any block and for new rows."""

    name: str
    # A dense control, the name of a factor, or controls that are one factor's dummies.
    source: int | str | tuple[int, ...]
    level: int | None = None  # of a crossed factor, the one of its parts to read
    part: str = ""  # of a date's calendar, "cycle", "run" or "band"; else the value
    zone: str | None = None
    origin: float = 0.0
    step: float = 1.0  # the length of a period
    length: int = 1  # of a cycle or a run, in periods
    cuts: tuple[float, ...] = ()  # between the bands of a measurement

    def values(self, block: Design) -> Floats:
        """Give each row's number."""
        values = self._source_values(block)
        if not self.part:
            return values
        if self.part == "band":
            return np.searchsorted(self.cuts, values).astype(float)
        if self.part not in ("cycle", "run"):
            return date_part(values, str(self.zone), self.part)
        if self.zone in (DIGITS, *TICKS):
            values = date_part(values, self.zone, "Julian day")
        periods = np.round((values - self.origin) / self.step)
        return periods % self.length if self.part == "cycle" else periods // self.length

    def _source_values(self, block: Design) -> Floats:
        if isinstance(self.source, int):
            return block.dense[:, self.source] + 0.0  # -0.0 is 0.0
        if isinstance(self.source, tuple):
            numbers, p = np.zeros(len(block.names.controls)), block.dense.shape[1]
            numbers[list(self.source)] = np.arange(1, 1 + len(self.source))
            values = block.dense @ numbers[:p]
            return values + (0 if block.sparse is None else block.sparse @ numbers[p:])
        factors = *block.categories, *block.absorbed, *block.panel, *block.clusters
        factor = next((f for f in factors if f.name == self.source), None)
        if factor is None:
            return np.full(block.nobs, -1.0)  # new rows have no clusters
        if self.level is None:
            return factor.codes.astype(float)
        return factor.levels.codes[self.level][factor.codes].astype(float)


def date_part(values: Floats, zone: str, part: str) -> Floats:
    """Give the weekday or another `part` of dates, by default in days since 1970."""
    codes, days = pd.factorize(values)
    if zone == DIGITS:
        digits = days.astype(np.int64).astype(str)
        times = pd.to_datetime(digits, format="%Y%m%d", errors="coerce")
    else:
        seconds = np.round(days * (86_400 / TICKS.get(zone, 1))).astype("int64")
        times = pd.DatetimeIndex(seconds.view("datetime64[s]"), tz=UTC)
        times = times if zone in TICKS else times.tz_convert(find_zone(zone, UTC))
    return np.asarray(_PARTS[part](times), dtype=float)[codes]


@record("group")
@dataclass(frozen=True)
class Group:
    """The rows that agree on some variables. Each level may have a slope."""

    variables: tuple[GroupingVariable, ...]
    slope: GroupingVariable | None = None

    @property
    def name(self) -> str:
        """The group as ``absorb()`` would have it."""
        name = ":".join(variable.name for variable in self.variables)
        return name if self.slope is None else f"{name}[{self.slope.name}]"

    @property
    def columns(self) -> list[int]:
        """The dense controls whose own values, and no part of them, name the groups."""
        whole = (variable.source for variable in self.variables if not variable.part)
        return [source for source in whole if isinstance(source, int)]

    @property
    def spans_time(self) -> bool:
        """Whether a group holds periods that follow each other."""
        return any(variable.part in _SPANS for variable in self.variables)

    @property
    def has_bands(self) -> bool:
        """Whether a group holds neighbouring values of a measurement."""
        return any(variable.cuts for variable in self.variables)

    def values(self, block: Design) -> Floats:
        """Give the variable's value or, for several, a hash of all."""
        first, *rest = (variable.values(block) for variable in self.variables)
        for other in rest:
            hashed = mix(mix(first.view(np.uint64)) + other.view(np.uint64))
            first = (hashed >> np.uint64(11)).astype(float)
        return first

    def factor(self, levels: pd.Index, block: Design) -> "GroupFactor":
        """Code a block's rows by their `levels`; -1 is for a value that is new."""
        codes, slope = positions(self.values(block), levels), None
        if self.slope is not None:
            slope = self.slope.values(block) - self.slope.origin
        return GroupFactor(self.name, codes, levels, slope, self)

    def _to_state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def _from_state(cls, variables: Any, slope: Any) -> "Group":
        return cls(
            tuple(GroupingVariable(**fields) for fields in variables),
            slope and GroupingVariable(**slope),
        )


@dataclass(frozen=True)
class GroupFactor(Factor):
    """A factor that the formula lacks, with the group that codes new rows for it."""

    group: Group = Group(())


def is_crossing(factor: Factor) -> bool:
    """Tell whether a factor is of cells that the fit found; its levels are hashes."""
    return isinstance(factor, GroupFactor) and len(factor.group.variables) > 1


def most_levels(nobs: int) -> float:
    """Give the most values that the default's splines can fit one by one."""
    return nobs ** (1 / 3) + 4


def levels_of(group: Group, data: Dataset) -> pd.Index:
    """List a group's values as they first occur, which no spelling of them changes."""
    return pd.Index(
        data.blocks.reduce(
            lambda block: pd.unique(group.values(block)),
            lambda *both: pd.unique(np.concatenate(both)),
        )
    )


def absorbing(group: Group, data: Dataset) -> Dataset:
    """Add a group to the absorbed effects."""
    levels = levels_of(group, data).sort_values()
    return data.map(lambda block: block.with_absorbed(group.factor(levels, block)))


def clustering(group: Group, data: Dataset, alone: bool) -> Dataset:
    """Add a group to the clusters or, if it stands `alone`, put it in their place."""
    levels = levels_of(group, data)

    def added(block: Design) -> Design:
        way = Factor(group.name, group.factor(levels, block).codes, levels)
        return replace(block, clusters=(way,) if alone else (*block.clusters, way))

    return data.map(added)


def cells(block: Design) -> Ints | None:
    """Give `Block.cells`, whose codes are the same in any block."""
    ways = []
    for way in block.clusters:
        codes = way.codes.astype(np.uint64)
        for factor in block.absorbed if way.name in block.names.absorbed else ():
            codes = mix(codes) + factor.codes.astype(np.uint64)
        ways.append(codes)
    return np.column_stack(ways) if ways else None


def level_values(codes: Ints, values: Any) -> Any:
    """Give for each code the value of one of its rows."""
    found = np.zeros(codes.max() + 1, dtype=values.dtype)
    found[codes] = values
    return found


def is_nested(inner: Ints, outer: Ints) -> bool:
    """Tell whether the rows with one `inner` code all have one `outer` code."""
    return bool((level_values(inner, outer)[inner] == outer).all())


def sets_a_treatment(way: Factor, rows: Design) -> bool:
    """Tell whether some treatment is constant within each level of a factor."""
    return any(is_nested(way.codes, values) for values in rows.treatment.T)
