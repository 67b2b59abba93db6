"""What a row's nearest neighbours say of the detail that a fit has missed."""

import numpy as np
from scipy import spatial

from orthoreg._typing import Floats, Ints

_NEIGHBOURS = 8
_SEEN_NEARBY = 0.5  # the part of a row's misfit that its neighbours have too


def distinct(points: Floats) -> tuple[Floats, Ints]:
    """Give a row for each distinct column of `points`, and each column's row.

    Dimensions in which they hardly spread are left out.
    """
    spread = points.std(axis=1)
    points = points[spread >= 0.15 * spread.max()].T
    along = (points @ np.sqrt(np.arange(points.shape[1]) + np.pi)).round(9)
    _, first, codes = np.unique(along, return_index=True, return_inverse=True)
    return points[first], codes


def witnesses(
    points: Floats, residuals: Floats, fitted: Floats, weights: Floats
) -> Floats:
    """Give two stand-ins for a fit's errors in each target, (n, 2, targets).

    A sum of either, by any weights that ignore the noise, estimates that of the errors.
    One is the neighbours' residuals, which show detail that is wider than the gaps
    between rows. What is finer lies where the `fitted` values are steep, as at an edge.
    So the other is the residuals, less those of the rows where they are flat.
    """
    points, codes = distinct(points)
    if len(points) <= 2 * _NEIGHBOURS:
        return np.zeros((len(fitted), 2, residuals.shape[1]))
    means = _nearby(points, codes, np.c_[fitted, fitted**2, residuals], weights)
    steep = (means[:, 1] - 2 * fitted * means[:, 0] + fitted**2).clip(0)
    flat = np.exp(-2 * steep / max(np.average(steep, weights=weights), 1e-300))
    contrast = 1 - flat / np.average(flat, weights=weights)
    return np.stack([means[:, 2:] / _SEEN_NEARBY, residuals * contrast[:, None]], 1)


def _nearby(points: Floats, codes: Ints, values: Floats, weights: Floats) -> Floats:
    """Give each row the weighted mean of (n, c) values at the points nearest its own.

    `points` and `codes` are those of `distinct`. Rows at one point come in any order,
    so they count as one neighbour, and none is another's.
    """
    # A shift far below any gap settles ties of distance, whatever the rounding.
    points = points + 1e-6 * np.sin(np.arange(len(points)) ** 1.5)[:, None]
    near = spatial.KDTree(points).query(points, _NEIGHBOURS + 1)[1][:, 1:]
    sums = [np.bincount(codes, x * weights)[near].sum(axis=1) for x in (1, *values.T)]
    return (np.array(sums[1:]) / sums[0]).T[codes]
