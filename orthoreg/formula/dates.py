"""Dates stored as text, which are read as dates if they have only one reading."""

import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from orthoreg._typing import Floats
from orthoreg.errors import DataError
from orthoreg.formula import diagnose
from orthoreg.formula.columns import Column, clean, days, distinct

ANY = ""  # the format of a column that held real dates
_ISO = re.compile(r"\d{4}-\d\d")
# pandas guesses no year of two digits, no month without a day, and not every clock.
_FORMATS = [
    *(x.join(f"%{c}" for c in order) for x in "/.-" for order in ("dmy", "mdy", "ymd")),
    *("%d-%b-%y", "%d %b %y", "%b %Y", "%b-%Y"),
]
_CLOCKS = (" %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
# By format that reads every label, a checksum of the dates that it gives.
Readings = dict[str, int]


def readings(columns: Mapping[Any, Column]) -> dict[Any, Readings]:
    """List the ways to read each column of text as dates; a number has none."""
    found: dict[Any, Readings] = {}
    for name, column in columns.items():
        if column.kind == "time" and column.values.dtype.kind == "M":
            found[name] = {ANY: 0}
        elif column.kind == "text" and len((column := column.present()).values):
            found[name] = _readings(column, name)
    return found


def merge_readings(
    first: dict[Any, Readings], second: dict[Any, Readings]
) -> dict[Any, Readings]:
    """Give the `readings` of two frames together."""
    merged = first | second
    for name in first.keys() & second.keys():
        a, b = first[name], second[name]
        merged[name] = {form: hash((a[form], b[form])) for form in a if form in b}
    return merged


def formats(found: Mapping[Any, Readings]) -> dict[Any, str]:
    """Give the format of each column whose readings all agree."""
    agreed = (x for x, ways in found.items() if len(set(ways.values())) == 1)
    return {name: next(iter(found[name])) for name in agreed}


def as_dates(column: Column, name: Any, form: str) -> Column:
    """Read text in the format that the column first had, or in its only one."""
    if column.kind != "text" or not len((present := column.present()).values):
        return column
    found = distinct(present, name)
    dates = _parse(found.levels, form)
    if dates.hasnans and (own := formats({name: _readings(present, name)})):
        # 13/01 after a column of 01/13 would leave the earlier rows in doubt.
        rival = form and "%b" not in own[name].lower() and own[name] != "ISO8601"
        dates = dates if rival else _parse(found.levels, own[name])
    if dates.hasnans:
        odd = diagnose.show(found.levels[dates.isna().argmax()])
        raise DataError(
            f"{name} held dates at first, and now holds {odd}, which cannot be read as "
            f"they were. Convert it with pd.to_datetime(data[{name!r}], format=...)."
        )
    codes = pd.factorize(column.values)[0]
    parsed = clean(dates.array.take(codes, allow_fill=True), name)
    return replace(parsed, objects=column.values)


def as_days(values: pd.Series) -> list[Floats]:
    """Give dates of any type as days, with NaN for a gap; nothing for other values.

    Text has an array for each format that reads the most of it, as 01/02/2024 has two.
    """
    head = values.dropna().iloc[:20].tolist()
    if not (
        head and all(isinstance(x, pd.Period) or diagnose.is_date(x) for x in head)
    ):
        return []
    if isinstance(head[0], pd.Period):
        return [days(pd.PeriodIndex(values))]
    if not isinstance(head[0], str):
        return [days(pd.to_datetime(values, utc=True, errors="coerce"))]
    codes, labels = pd.factorize(values)
    ways = [np.r_[days(x), np.nan][codes] for x in _by_format(labels).values()]
    ways = ways or [np.full(len(values), np.nan)]
    least = min(np.isnan(way).sum() for way in ways)
    return [way for way in ways if np.isnan(way).sum() == least]


def _readings(column: Column, name: Any) -> Readings:
    first = column.values[0]
    if not (isinstance(first, str) and diagnose.is_date(first)):
        return {}
    return {
        form: hash(tuple(days(dates).tolist()))
        for form, dates in _by_format(distinct(column, name).levels).items()
        if not dates.hasnans
        # Two digits leave the century open, if the years are far apart.
        and ("%y" not in form or dates.year.max() - dates.year.min() < 50)
    }


def _by_format(labels: pd.Index) -> dict[str, pd.DatetimeIndex]:
    """Read labels in each format that reads the first."""
    forms = _possible_formats(labels[0].strip())
    return {x: _parse(labels, x) for x in forms if not _parse(labels[:1], x).hasnans}


def _possible_formats(label: str) -> Iterable[str]:
    """List the formats in which a date could have been written as `label`."""
    if _ISO.match(label):
        return ["ISO8601"]
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(label, first) for first in (False, True)]
    # Nobody writes the year, then the day, then the month.
    forms = [x for x in guesses if x and not re.match("%Y.%d", x) and "%Y" in x]
    dates = _FORMATS + [x.replace("%y", "%Y") for x in _FORMATS]
    forms += [x + clock for x in dates for clock in _CLOCKS if ":" in label]
    forms += [] if ":" in label else dates
    # May is both a month's name and its abbreviation.
    return dict.fromkeys(re.sub("%[bB]", b, x) for x in forms for b in ("%b", "%B"))


def _parse(labels: pd.Index, form: str) -> pd.DatetimeIndex:
    """Read labels in one format, or as NaT; offsets that differ give times in UTC."""
    text = pd.Index([x.strip() if isinstance(x, str) else "" for x in labels], object)
    for utc in (False, True) if form else ():
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            dates = pd.to_datetime(text, format=form, utc=utc, errors="coerce")
            if isinstance(dates, pd.DatetimeIndex):
                return dates
    return pd.DatetimeIndex([pd.NaT] * len(labels))
