"""The order of the rows in time, and terms such as ``x.shift(1)`` that rely on it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, permutations
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError
from orthoreg.formula import diagnose
from orthoreg.formula.arrays import align, factor
from orthoreg.formula.columns import CleanFrame, cross
from orthoreg.formula.dates import as_days
from orthoreg.formula.evaluate import reads_neighbours
from orthoreg.formula.rows import BoundFormula
from orthoreg.notes import Note, listing

_CONVERT = "Convert it to numbers, or to dates with pd.to_datetime and its format=."
_STANDING, _INDEX = "np.arange(len(data))", "data.index"
_AS_THEY_STAND = f'For the rows as they stand, pass {{"time": {_STANDING}}}.'


def time_order(data: pd.DataFrame | None, design: Design, given: Any) -> Factor | None:
    """Give each row's period for HAC errors, or None to take the rows as they stand.

    It is the time that was `given`, a date index, or the column of dates
    in `data`, which the design was built from. Several must agree on the order.
    """
    if given is not None:
        return _given_time(data, design, given)
    if data is None:
        dates = _dates(pd.DataFrame(index=design.index), np.arange(design.nobs))
    else:
        dates = _dates(data, design.positions)
    if not dates:
        return None
    name = max(dates, key=lambda x: pd.Series(dates[x][0]).nunique())
    time, ways = dates[name][0], [way for ways in dates.values() for way in ways]
    if np.isnan(time).any():
        if pd.Index(time).dropna().is_unique and all(map(_rises, ways)):
            return None
        cause = f"{name} is missing in {diagnose.rows(np.isnan(time).sum())}"
        remedy = "Drop those rows, or name another column"
    elif all(_rises(way[np.lexsort((way, time))]) for way in ways):
        return factor(time, name)
    elif len(dates) > 1:
        cause = f"{listing(list(dates))} put the rows in different orders"
        remedy = "Name one of them, or another column,"
    else:
        cause = f"the day and the month of {name} can be read either way"
        remedy = (
            "Convert it with pd.to_datetime and its format=, or name another column"
        )
    raise DataError(
        f"HAC errors need the order in time, but {cause}. {remedy} as "
        f'in cov_kwds={{"time": "{name}"}}. {_AS_THEY_STAND}'
    )


def disorder_notes(
    data: pd.DataFrame | None, design: Design, time: Factor | None
) -> list[Note]:
    """Warn if the rows are far more autocorrelated in an order other than that taken.

    That is the `time` that was found, or else the order in which they stand.
    """
    rows, first = np.unique(design.positions, return_index=True)
    targets, count = design.targets[first], len(rows)
    if data is None:
        data, rows = pd.DataFrame(index=design.index), first
    taken = np.arange(count) if time is None else time.codes[first].astype(np.int64)
    most = _persistence(targets[np.argsort(taken, kind="stable")]) + 5 / count**0.5
    best = None
    for keys in _possible_times(data, rows):
        orders = {
            names: np.lexsort([keys[name] for name in names[::-1]])
            for names in permutations(keys)
        }
        # A series in order is seasonal in another order of its year and month.
        if any(_follows(taken[order]) for order in orders.values()):
            continue
        for names, order in orders.items():
            ordered = targets[order]
            if (found := _persistence(ordered)) > most and not _is_sorted(ordered):
                most, best = found, names
    if best is None:
        return []
    used = "in which they stand" if time is None else f"of {time.name}"
    value = best[0] if len(best) == 1 else f"[{', '.join(best)}]"
    other = {_STANDING: "in which they stand", _INDEX: "of the index"}.get(
        value, "of " + " and ".join(best).replace('"', "")
    )
    how = ", with the longest period first" if len(best) > 1 else ""
    kept = _STANDING if time is None else f'"{time.name}"'
    if time is not None and time.name not in [*data.columns, *data.index.names]:
        kept = _INDEX
    text = (
        f"HAC errors take the rows in the order {used}, but they are far more "
        f"autocorrelated in the order {other}. If that is the time, pass "
        f'cov_kwds={{"time": {value}}}{how}. '
        f'If not, pass cov_kwds={{"time": {kept}}}.'
    )
    return [Note(text, warning=True)]


def _possible_times(data: pd.DataFrame, rows: Ints) -> Iterator[dict[str, Floats]]:
    """Give what could number the periods, by the code that would pass it as the time.

    That is one evenly spaced column, or a few that form a grid, as year and month do.
    """
    levels = map(data.index.get_level_values, range(data.index.nlevels))
    index = [(x.name, x) for x in levels if x.name or data.index.nlevels == 1]
    parts = {}
    for name, column in [*data.items(), *index]:
        if column.dtype.kind not in "iuf":
            continue
        x = column.to_numpy(float, na_value=np.nan)[rows]
        code = _INDEX if name is None else f'"{name}"'
        if not (np.isfinite(x).all() and isinstance(name, str | None)):
            continue
        if (count := len(values := pd.unique(x))) < len(x):
            if count > 1 and name is not None:
                parts[code] = x, count
        elif count > 2 and np.median(gaps := np.diff(np.sort(values))) < 4 * gaps.min():
            yield {code: x}
    for size in (2, 3) if len(parts) <= 20 else (2,):
        for codes in combinations(parts, size):
            if len(rows) <= math.prod(parts[x][1] for x in codes) <= 4 * len(rows):
                keys = {x: parts[x][0] for x in codes}
                head = zip(*(x[:1000].tolist() for x in keys.values()), strict=True)
                if len(set(head)) == min(len(rows), 1000):
                    yield keys
    yield {_STANDING: 1.0 * rows}


def _follows(periods: Ints) -> bool:
    """Tell whether rows mostly go from period to period, if only unit by unit."""
    steps = np.diff(periods)
    if periods.max() == len(steps):  # a row to each period
        return bool((np.abs(steps) == 1).sum() >= 0.75 * len(steps))
    return bool(max((steps >= 0).sum(), (steps <= 0).sum()) >= 0.75 * len(steps))


def _is_sorted(columns: Floats) -> bool:
    """Tell whether rows are sorted by a column, other than a few steps or a count."""
    steps = np.diff(columns, axis=0)
    one_way = (steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)
    uneven = np.ptp(steps, axis=0) > 1e-6 * np.abs(steps).max(axis=0)
    return bool((one_way & uneven & (np.count_nonzero(steps, axis=0) > 10)).any())


def _persistence(columns: Floats) -> float:
    """Give the columns' largest autocorrelation at one lag."""
    x = columns - columns.mean(axis=0)
    x /= np.maximum(np.abs(x).max(axis=0), 1e-300)
    return float(((x[1:] * x[:-1]).sum(0) / np.maximum((x**2).sum(0), 1)).max())


def _given_time(data: pd.DataFrame | None, design: Design, given: Any) -> Factor:
    """Rank the rows by one value each, or by columns such as a year and its month."""
    few = isinstance(given, list | tuple) and 0 < len(given) < design.nobs
    parts = given if few and all(isinstance(x, str) for x in given) else [given]
    found = []
    for part in parts:
        name = part if isinstance(part, str) else getattr(part, "name", None) or "time"
        if isinstance(part, str) and data is not None:
            if part in data.columns:
                part = data[part] if _is_ordered(data[part]) else part
            elif part in data.index.names:
                part = data.index.get_level_values(part)
        if _is_ordered(part):
            part = pd.Series(part).cat.codes.where(lambda x: x >= 0).to_numpy()
        values = align(part, data, design, 'cov_kwds["time"]')
        own = factor(values, str(name))
        if pd.api.types.is_string_dtype(own.levels):
            ways = _orders(pd.Series(values))
            if len(ways) != 1 or np.isnan(ways[0]).any():
                raise DataError(
                    f"The time {name} holds text such as "
                    f"{diagnose.show(own.levels[0])}, whose order is not clear. "
                    f"{_CONVERT}"
                )
            own = factor(ways[0], own.name)
        found.append(own)
    return factor(cross(found).codes, " and ".join(own.name for own in found))


def _is_ordered(values: Any) -> bool:
    return bool(getattr(getattr(values, "dtype", None), "ordered", False))


def neighbour_notes(
    bound: BoundFormula, table: CleanFrame, data: pd.DataFrame
) -> list[Note]:
    """Warn of terms such as ``x.shift(1)``, unless the rows are one series in order."""
    units = {*bound.clusters, *bound.reads(bound.roles.absorbed)}
    terms = [
        name
        for name, e in bound.expressions.items()
        if not (e.rowwise or "groupby" in e.words or units & set(e.variables[1:]))
        and reads_neighbours(e, table)
    ]
    if not terms:
        return []
    rows = np.unique(table.positions)
    times = {name: ways[0] for name, ways in _dates(data, rows).items()}
    if bound.panel:
        time = bound.panel.factors(replace(table, rows=rows))[1]
        times = {time.name: 1.0 * time.codes}
    series = [name for name in times if pd.Index(times[name]).dropna().is_unique]
    if series and not any(_rises(times[name]) for name in series):
        cause = f"the rows are not in the order of {series[0]}"
    elif not series and (times or units or data.index.nlevels > 1):
        cause = "the data seem to hold several units, whose rows it would mix"
    else:
        return []
    text = (
        f"{listing(terms)} reads the neighbouring rows, but {cause}. Pass "
        "panel=(unit, time) and write lag(x, 1), or sort by time and work within "
        "units, as in x.groupby(unit).cumsum(). If it is as you mean it, compute it as "
        "a column first."
    )
    return [Note(text, warning=True)]


def _rises(values: Floats) -> bool:
    return bool(pd.Index(values).dropna().is_monotonic_increasing)


def _dates(data: pd.DataFrame, rows: Ints) -> dict[str, list[Floats]]:
    """Give the readings of the index's dates or else of the columns', if they vary."""
    levels = map(data.index.get_level_values, range(data.index.nlevels))
    index = [(level.name or "the index", level) for level in levels]
    columns = [
        (name, data.iloc[:, i])
        for i, (name, dtype) in enumerate(data.dtypes.items())
        if dtype.kind in "MOU"
    ]
    found = {}
    for named in (index, columns):
        for name, values in named:
            values = pd.Series(values.array[rows])
            if values.dtype == "category":
                values = values.astype(object)
            ways = _orders(values)
            if ways and pd.Series(ways[0]).nunique() > 1:
                found[str(name)] = ways
        if found:
            break
    return found


def _orders(values: pd.Series) -> list[Floats]:
    """Give the readings of dates: one, if all agree on the order or it is the rows'."""
    ways = as_days(values)
    if all(_rises(way[np.argsort(ways[0])]) for way in ways):
        return ways[:1]
    return [way for way in ways if _rises(way)][:1] or ways
