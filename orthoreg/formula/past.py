"""Recognise a column that holds another's earlier values, from the numbers alone."""

from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats, Ints

LONGEST_LAG = 12  # periods
_FEWEST = 10  # pairs of rows, among which a match is no chance
_ROUNDING = 0.005  # a lag's squared error, over that of the outcome's change


class Lag(NamedTuple):
    """A regressor that is an earlier outcome of the same level."""

    column: int  # of the regressors
    periods: int | None  # None if nothing puts the rows in order
    slope: float | None  # on that outcome; None if it is not linear in it
    summed: bool = False  # its change is that outcome, as a level's is of its growth
    time: int = 0  # which of several possible times put the rows in order


def lags_in_order(
    level: Ints, period: Ints, y: Floats, x: Floats, longest: int = LONGEST_LAG
) -> list[Lag]:
    """Find the columns of x that are an earlier y, or a rising function of one.

    The rows are sorted by level and then by period. Such a column follows the earlier y
    far more closely than the present one: along a line, or else in rank. Rows in which
    x is NaN only lend their y.
    """
    found: dict[int, Lag] = {}
    for lag in range(1, longest + 1):
        apart = (level[lag:] == level[:-lag]) & (period[lag:] - period[:-lag] == lag)
        later = lag + np.flatnonzero(apart)
        later = later[~np.isnan(x[later]).any(axis=1)]
        if len(later) < _FEWEST:
            continue
        before, now = y[later - lag], y[later]
        slopes = _slopes(x[later], before, now)
        for j in np.flatnonzero(slopes).tolist():
            found.setdefault(j, Lag(j, lag, slopes[j]))
        if (past := _discordant(x[later], before)).min() < len(later) / 4:
            # A rare dummy follows most steps of a rare outcome, at any lag.
            usual = _discordant(x[later], now)
            for j in np.flatnonzero(past < usual / 4 - np.sqrt(usual)).tolist():
                found.setdefault(j, Lag(j, lag, None))
        if lag == 1:  # growth on the earlier level is as the level on it
            slopes = np.nan_to_num(_slopes(x[later] - x[later - 1], before, now))
            for j in np.flatnonzero(slopes).tolist():
                found.setdefault(j, Lag(j, 1, slopes[j], summed=True))
    return list(found.values())


def lags_in_any_order(level: Ints, y: Floats, x: Floats) -> list[Lag]:
    """Find the columns of x that hold the distinct y of a level's other rows."""
    outcomes, at, counts = np.unique(y, return_index=True, return_counts=True)
    owners = np.where(counts == 1, level[at], -1)
    place = np.minimum(np.searchsorted(outcomes, x), len(outcomes) - 1)
    copies = (outcomes[place] == x) & (owners[place] == level[:, None])
    copies &= x != y[:, None]
    enough = max(len(x) / 4, _FEWEST)
    return [
        Lag(j, None, None)
        for j in np.flatnonzero(copies.sum(axis=0) > enough).tolist()
        if len(np.unique(x[copies[:, j], j])) > enough
    ]


def _slopes(x: Floats, before: Floats, now: Floats) -> Floats:
    """Give each column's slope if it is a line in `before` and not `now`, else 0."""
    x, y = x - x.mean(axis=0), np.array([before - before.mean(), now - now.mean()])
    products, total = y @ x, np.einsum("np,np->p", x, x)
    slopes = products / np.maximum((y**2).sum(axis=1), np.finfo(float).tiny)[:, None]
    left = total - slopes * products
    return slopes[0] * (left[0] + 1e-9 * total < _ROUNDING * left[1])


def _discordant(x: Floats, y: Floats) -> Ints:
    """Count, with the rows sorted by y, the steps that each column does not follow."""
    order = np.argsort(y, kind="stable")
    steps = np.sign(np.diff(x[order], axis=0))
    return (steps != np.sign(np.diff(y[order]))[:, None]).sum(axis=0)
