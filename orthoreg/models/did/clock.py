"""The place of a panel's periods in time."""

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints

MAX_SKIP = 5  # periods; a longer jump may be a code's, as from 201912 to 202001
_MAX_WAVE, _CODES = 40, 10_000  # months, or numbers below those of such codes


def clock(times: pd.Index) -> Ints:
    """Count the periods from the first, with the absent ones if that is clear."""
    if len(times) < 2:
        return np.zeros(len(times), dtype=int)
    if (whole := _waves(times)) is None:
        whole = (found := gaps(times)).round()
        if np.abs(found - whole).max() >= 0.2 or whole.max() > MAX_SKIP:
            whole = np.ones_like(whole)
    return np.cumsum([0, *whole]).astype(int)


def gaps(times: pd.Index) -> Floats:
    """Give the distances between the times, in periods; a weekend counts for none."""
    if (whole := _waves(times)) is not None:
        return whole
    if isinstance(times, pd.DatetimeIndex) and times.day_of_week.max() < 5:
        days = times.tz_localize(None).to_numpy("datetime64[D]")
        if (found := np.busday_count(days[:-1], days[1:])).min() == 1:
            return 1.0 * found
    found = np.diff(times if times.dtype.kind in "iuf" else times.astype(np.int64))
    return found / found[found < 1.2 * found.min()].mean()  # months differ in length


def _waves(times: pd.Index) -> Floats | None:
    """Give whole years or months between waves, in their greatest common divisor."""
    if isinstance(times, pd.DatetimeIndex):
        monthly = times.day.nunique() == 1 or times.is_month_end.all()
        steps = np.diff(12 * times.year + times.month) * monthly
    elif isinstance(times, pd.PeriodIndex):
        steps = np.diff(times.astype(np.int64))
    elif times.dtype.kind in "iuf" and np.abs(times).max() < _CODES:
        steps = np.diff(times)
    else:
        return None
    if (steps % 1).any() or steps.min() < 1:
        return None
    steps = steps / np.gcd.reduce(steps.astype(int))
    return steps if steps.max() <= _MAX_WAVE else None
