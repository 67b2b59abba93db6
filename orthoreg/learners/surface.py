"""A Gaussian process in several features, for what splines and products do not fit.

Its covariance is Matérn's, (1 + r)·exp(−r), where r is a distance with a scale for each
feature. It is spanned by that function of the distance to each of some points, its
centres (Nyström's method), so time grows with the rows as for any other terms.
"""

from dataclasses import dataclass, replace

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.saved import record

_JITTER = 1e-7  # of a centre's variance, so that two may coincide


def matern(left: Floats, right: Floats) -> tuple[Floats, Floats]:
    """Give the covariances of two sets of points, a column each, and exp(−r)."""
    ones = np.ones((1, left.shape[1])), np.ones((1, right.shape[1]))
    r = np.vstack([-2 * left, (left**2).sum(axis=0), ones[0]]).T @ np.vstack(
        [right, ones[1], (right**2).sum(axis=0)]
    )
    np.sqrt(np.abs(r, out=r), out=r)
    decay = np.negative(r)
    np.exp(decay, out=decay)
    r += 1
    r *= decay
    return r, decay


def with_jitter(covariance: Floats) -> Floats:
    """Make the centres' own covariance safe to invert."""
    return covariance + _JITTER * np.eye(len(covariance))


@record("surface")
@dataclass(frozen=True)
class Surface:
    """The functions that span it. A point is `scales` times some features."""

    features: Ints
    scales: Floats  # (dimensions, features)
    centres: Floats  # (dimensions, centres)

    def __len__(self) -> int:
        return self.centres.shape[1]

    def __call__(self, coordinates: Floats) -> Floats:
        """Give a row per centre, for a row of coordinates per feature."""
        return matern(self.centres, self.scales @ coordinates)[0]

    def take(self, some: slice) -> "Surface":
        """Give some of the functions."""
        return replace(self, centres=self.centres[:, some])

    def precision(self) -> Floats:
        """Give the coefficients' prior precision, if the process has variance one."""
        return with_jitter(matern(self.centres, self.centres)[0])
