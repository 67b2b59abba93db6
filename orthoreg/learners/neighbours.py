"""What a row's nearest neighbours say of the detail that a fit has missed."""

import numpy as np
from scipy import spatial

from orthoreg._typing import Floats, Ints

_NEIGHBOURS = 8


def distinct(points: Floats) -> tuple[Floats, Ints]:
    """Give a row for each distinct column of `points`, and each column's row.

    Dimensions in which they hardly spread are left out.
    """
    spread = points.std(axis=1)
    points = points[spread >= 0.15 * spread.max()].T
    along = (points @ np.sqrt(np.arange(points.shape[1]) + np.pi)).round(9)
    _, first, codes = np.unique(along, return_index=True, return_inverse=True)
    return points[first], codes


def nearby(points: Floats, values: Floats, weights: Floats) -> Floats:
    """Give each row the weighted mean of (n, c) values at the points nearest its own.

    `points` has a column per row. Rows at one point come in any order, so they count
    as one neighbour, and none is another's.
    """
    points, codes = distinct(points)
    if len(points) <= 2 * _NEIGHBOURS:
        return np.zeros_like(values)
    # A shift far below any gap settles ties of distance, whatever the rounding.
    points = points + 1e-6 * np.sin(np.arange(len(points)) ** 1.5)[:, None]
    near = spatial.KDTree(points).query(points, _NEIGHBOURS + 1)[1][:, 1:]
    sums = [np.bincount(codes, x * weights)[near].sum(axis=1) for x in (1, *values.T)]
    return (np.array(sums[1:]) / sums[0]).T[codes]
