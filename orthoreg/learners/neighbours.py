"""What a row's nearest neighbours say of the detail that a fit has missed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import spatial

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Block
from orthoreg.learners.basis import TermBasis

_NEIGHBOURS = 8
_SEEN_NEARBY = 0.5  # the part of a row's misfit that its neighbours have too


class Metric(NamedTuple):
    """The features that act jointly in a fit, and their scales."""

    basis: TermBasis
    features: Ints
    scales: Floats  # (dimensions, features)

    def points(self, z: Floats) -> Floats:
        """Give a column per row, from the basis's features."""
        return self.scales @ self.basis.coordinates(self.features, z)

    def locate(self, block: Block) -> Floats:
        """Give the points of any rows, (n, dimensions)."""
        return self.points(self.basis.read(block)).T


@dataclass(frozen=True)
class Neighbours:
    """Some rows' distinct points, and those nearest each.

    Rows at one point come in any order, so they count as one neighbour, and none is
    another's.
    """

    codes: Ints  # each row's point
    near: Ints  # (points, neighbours); there are none among very few points

    @classmethod
    def of(cls, points: Floats) -> "Neighbours":
        """Take a column per row, and leave out dimensions of hardly any spread."""
        spread = points.std(axis=1)
        points = points[spread >= 0.15 * spread.max()].T
        along = (points @ np.sqrt(np.arange(points.shape[1]) + np.pi)).round(9)
        _, first, codes = np.unique(along, return_index=True, return_inverse=True)
        if len(first) <= 2 * _NEIGHBOURS:
            return cls(codes, np.empty((len(first), 0), dtype=int))
        # A shift far below any gap settles ties of distance, whatever the rounding.
        points = points[first] + 1e-6 * np.sin(np.arange(len(first)) ** 1.5)[:, None]
        near = spatial.KDTree(points).query(points, _NEIGHBOURS + 1)[1][:, 1:]
        return cls(codes, near)

    def witnesses(self, residuals: Floats, fitted: Floats, weights: Floats) -> Floats:
        """Give two stand-ins for a fit's errors in each target, (n, 2, targets).

        A sum of either, by any weights that ignore the noise, estimates that of the
        errors. One is the neighbours' residuals, which show detail that is wider than
        the gaps between rows. What is finer lies where the `fitted` values are steep,
        as at an edge. So the other is the residuals, less those where they are flat.
        """
        if not self.near.size:
            return np.zeros((len(fitted), 2, residuals.shape[1]))
        # The first mean is 1, or 0 for a row whose neighbours have no weight.
        means = self._means(np.c_[fitted**0, fitted, fitted**2, residuals], weights)
        steep = (means[:, 2] - 2 * fitted * means[:, 1] + fitted**2 * means[:, 0]).clip(
            0
        )
        flat = np.exp(-2 * steep / max(np.average(steep, weights=weights), 1e-300))
        contrast = 1 - flat / np.average(flat, weights=weights)
        return np.stack([means[:, 3:] / _SEEN_NEARBY, residuals * contrast[:, None]], 1)

    def likeness(self, residuals: Floats, weights: Floats) -> float:
        """Give the t statistic of weighted residuals times their neighbours' means."""
        products = (
            residuals * self._means((residuals / weights)[:, None], weights)[:, 0]
        )
        # Most pairs are each other's neighbours, and so come twice.
        return float(products.sum() / np.sqrt(2 * products @ products + 1e-300))

    def _means(self, values: Floats, weights: Floats) -> Floats:
        """Give each row its neighbours' means of (n, c) values, or 0 for no weight."""
        each = (np.bincount(self.codes, x * weights) for x in (1, *values.T))
        total, *sums = (x[self.near].sum(axis=1) for x in each)
        return (np.array(sums) / np.where(total > 0, total, 1.0)).T[self.codes]
