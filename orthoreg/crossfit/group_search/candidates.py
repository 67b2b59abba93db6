"""The columns and labels of a formula that could name groups of rows.

A label, a date, a whole number or an evenly spaced value can name a group, and so can a
date's calendar parts. A measurement that repeats, such as the log of a store's floor
area, marks a cluster of rows but stays a smooth control.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.blocks import concatenate
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.groups import (
    CALENDAR,
    CLOCK,
    DIGITS,
    TICKS,
    Group,
    GroupFactor,
    GroupingVariable,
    date_part,
)
from orthoreg.design import ControlTerm, Design
from orthoreg.learners.shuffle import permute

# The calendar of a series whose periods are numbered: quarters, weekdays, and so on.
_CYCLES = (4, 5, 7, 12, 24, 48, 52, 168)
_ORDERED = ("integer", "floating", "datetime64", "datetime", "date", "period")
_UNIX_1980 = 3e8  # seconds


@dataclass(frozen=True)
class SearchOptions:
    """What a fit's model, learners and options leave to the search."""

    absorbs: bool  # numbers and dates; otherwise the controls are as they are written
    slopes: bool  # and slopes by absorbed level
    takes_absorb: bool  # the model does, and C() then asks for such effects too
    assignment: bool  # it looks for groups for which the treatment is set
    dependence: bool  # and for groups that share their shocks
    flexible: bool  # the learner could memorise a group's treatment
    memorises: bool  # and also one that varies a little within the groups
    passed_over: tuple[str, ...]  # by ``...``, which without options would take them
    smooth: tuple[str, ...] = ()  # numbers that are not to be taken for codes


@dataclass(frozen=True)
class Candidate:
    """A variable that could name groups, and what may be done with it."""

    variable: GroupingVariable
    control: bool  # it is of a control, and not of absorb() or panel=
    nominal: bool  # its values can name a group, and are not just measurements
    periods: int = 0  # from its first value to its last, if it may be a time
    # For a cycle in a number that repeats: that number, which shows any sharing too.
    within: "Candidate | None" = None

    @property
    def name(self) -> str:
        """The variable's name."""
        return self.variable.name

    @property
    def group(self) -> Group:
        """The rows with the same value."""
        return Group((self.variable,))

    def runs(self, length: int) -> GroupingVariable:
        """Group neighbouring periods."""
        name = f"runs of {length} in {self.name}"
        return replace(self.variable, name=name, part="run", length=length)


def crossed(members: Sequence[Candidate]) -> Group:
    """Give the rows that agree on all of some candidates."""
    return Group(tuple(one.variable for one in members))


def random_rows(nobs: int, block: Design) -> Design:
    """Keep about 5√n of all rows: enough to hold a dozen pairs, if all are in pairs."""
    count = min(max(5 * int(nobs**0.5), 200), nobs)
    ranks = np.sort(permute(np.arange(count), nobs, 0)) if block.nobs else block.ranks
    ranks = ranks - block.ranks[:1].sum()
    return block.take(ranks[(ranks >= 0) & (ranks < block.nobs)])


def find_candidates(
    data: Dataset, drawn: Dataset, passed: Sequence[str]
) -> list[Candidate]:
    """List a dataset's candidates. The blocks of `drawn` hold only its `random_rows`.

    Clusters count only if ``...`` has `passed` them over.
    """
    rows = drawn.blocks.reduce(lambda block: block, concatenate)
    found = *_of_factors(rows, passed), *_of_columns(rows, data)
    # Where a store and its floor area mark the same rows, the store names them.
    return sorted(found, key=lambda one: not one.nominal)


def _of_factors(rows: Design, passed: Sequence[str]) -> Iterator[Candidate]:
    """Yield each label, and each part of an absorbed crossing."""
    others = [f for f in (*rows.absorbed, *rows.panel) if f.slope is None]
    clusters = [f for f in rows.clusters if f.name in passed]
    known: set[str] = set()
    for factor in (*rows.labels, *others, *clusters):
        if factor.name in known or isinstance(factor, GroupFactor):
            continue
        known.add(factor.name)
        control, levels = factor.name in rows.absorbable, factor.levels
        periods = len(levels) if levels.inferred_type in _ORDERED else 0
        yield Candidate(
            GroupingVariable(factor.name, factor.name), control, True, periods
        )
    for factor in others:
        parts = factor.name.split(":") if factor.levels.nlevels > 1 else []
        for level, name in enumerate(parts[: factor.levels.nlevels]):
            if name not in known and not isinstance(factor, GroupFactor):
                known.add(name)
                yield Candidate(GroupingVariable(name, factor.name, level), False, True)


def _of_columns(rows: Design, data: Dataset) -> Iterator[Candidate]:
    """Yield the numbers that repeat, are evenly spaced, or are dates."""
    if rows.nobs < 10:
        return
    ordered = np.sort(rows.dense.T)
    gaps = np.diff(ordered)
    ties = np.count_nonzero(gaps == 0, axis=1)
    steps = np.where(gaps > 0, gaps, np.inf).min(axis=1)
    # Most columns are continuous, which their first few gaps show.
    possible = (ties > 2) | _is_whole(gaps[:, :8] / steps[:, None], 0.2).all(axis=1)
    possible |= (ordered[:, 0] > _UNIX_1980) & _is_whole(gaps[:, :8], 1e-9).all(axis=1)
    labelled = {factor.name for factor in rows.categories}
    for term in rows.names.control_terms:
        j = term.start
        if term.stop - j != 1 or j >= len(ordered) or term.name in labelled:
            continue
        if (possible[j] or term.zone) and rows.nobs - ties[j] > 2:
            yield from _of_column(term, ordered[j], data)


def _is_whole(values: Floats, rounding: float) -> Any:
    return np.abs(values - np.round(values)) < rounding


def _step(values: Floats) -> tuple[float, bool]:
    """Give the step of distinct values, and tell whether they all keep to it."""
    gaps = np.diff(values)
    step = gaps.min()
    for most in (3, np.inf):
        counts = np.round(gaps / step)
        step = gaps[counts <= most].sum() / counts[counts <= most].sum()
    rounding = 0.05 if len(values) > 10 else 1e-3
    return float(step), bool(_is_whole((values - values[0]) / step, rounding).all())


def _as_dates(values: Floats) -> str | None:
    """Name the way in which whole numbers could be dates. A test tells if they are."""
    low, high = values[0], values[-1]
    if 19e6 < low < high < 22e6 and np.isfinite(date_part(values, DIGITS, "day")).all():
        return DIGITS
    ways = (x for x, day in TICKS.items() if 3650 * day < low < high - 7 * day)
    return next((x for x in ways if high < 47_500 * TICKS[x]), None)  # 1980 to 2100


def _count_values(data: Dataset, column: int) -> int:
    """Count a dense control's values in all the rows."""
    each = data.blocks.map(lambda block: pd.unique(block.dense[:, column]))
    return len(each.reduce(np.sort, lambda *both: np.union1d(*both)))


def _of_column(
    term: ControlTerm, ordered: Floats, data: Dataset
) -> Iterator[Candidate]:
    """Yield a number, and then the parts of its calendar if it may be a time."""
    nobs, (distinct, counts) = data.nobs, np.unique(ordered, return_counts=True)
    # The rows with each value, from the chance that two rows have the same.
    size = 1 + (nobs - 1) * (counts @ (counts - 1)) / len(ordered) / (len(ordered) - 1)
    whole, zone, values = bool((np.diff(distinct) % 1 == 0).all()), term.zone, distinct
    if whole and zone is None and (zone := _as_dates(distinct)):
        values = date_part(distinct, zone, "Julian day")
    if len(values := np.unique(values)) < 2:
        return
    step, even = _step(values)
    periods = (values[-1] - values[0]) / step + 1
    if even and periods >= 3 * max(len(values), nobs / float(size)):
        # Rare values may fill the steps, and which of them were drawn is chance.
        even = not (whole or zone) and periods < 3 * _count_values(data, term.start)
    # I(x) asks for x as it is.
    smooth = len(term.variables) == 1 and term.name in (
        f"I({term.variables[0]})",
        f'I(Q("{term.variables[0]}"))',
    )
    origin = float(values[0])
    number = GroupingVariable(
        term.name, term.start, zone=zone, origin=origin, step=step
    )
    nominal = (whole or even or zone is not None) and not smooth
    year, rest = np.divmod(distinct, 100)
    yearly = whole and 1800 < year[0] < year[-1] < 2200 and rest.max() <= 53  # 202401
    timed = bool(even or zone or yearly)
    yield (
        own := Candidate(number, True, nominal, int(min(periods, nobs)) if timed else 0)
    )
    if not nominal:
        return

    def part(name: str, **fields: Any) -> Candidate:
        variable = replace(number, name=f"{name} of {term.name}", **fields)
        return Candidate(variable, control=True, nominal=True)

    if zone is not None:
        names = [*(CLOCK if step < 0.9 else ()), *CALENDAR]
        # A part that hardly joins any dates would only stand in for them.
        most = np.inf if size < 2 else nobs / size / 3
        for name in names:
            if 1 < len(set(date_part(distinct, zone, name))) <= most:
                yield part(name, part=name)
    elif yearly:
        yield part("last two digits", part="cycle", origin=0.0, step=1.0, length=100)
    elif even:
        # Most rows must span the repeats, or a cycle only stands in for the number.
        spanned = min(periods, 1.5 * np.ptp(np.quantile(ordered, [0.1, 0.9])) / step)
        for n in (n for n in _CYCLES if (2 if size < 2 else 3) * n < spanned):
            cycle = part(f"cycle of {n}", part="cycle", length=n)
            yield cycle if size < 2 else replace(cycle, within=own)
