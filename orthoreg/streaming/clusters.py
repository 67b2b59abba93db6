"""The running sums of a stream's scores, by cluster."""

import datetime
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.design import Factor
from orthoreg.errors import DataError
from orthoreg.inference.covariance import sum_by
from orthoreg.inference.leverage import inflation

_MOST_SUMS = 2**26  # half a gigabyte


def keys_of(cluster: Factor) -> Ints:
    """Give each row a 64-bit hash of its label, so that no labels need be kept."""
    texts = np.array([_text(label) for label in cluster.levels], dtype=object)
    return pd.util.hash_array(texts, categorize=False).view(np.int64)[cluster.codes]


def _text(label: Any) -> str:
    """Spell a label one way, since a reader may give each chunk another dtype."""
    if isinstance(label, tuple):
        return repr(tuple(map(_text, label)))
    if isinstance(label, str):
        return label.lstrip("0") or "0" if label.isdecimal() else label
    if isinstance(label, datetime.date):
        time = pd.Timestamp(label)
        time = time.tz_convert(None) if time.tz else time
        return str(time).removesuffix(" 00:00:00")
    whole = isinstance(label, bool | float | np.number) and float(label) % 1 == 0
    return str(int(label) if whole else label)


@dataclass(frozen=True)
class ClusterSums:
    """Each cluster's score as a linear function of θ: a + Hθ.

    A cluster may recur while θ moves, so its score at the last θ needs its Hessian H.
    A last, further treatment is the constant 1, which gives the clusters' means.
    """

    # Keys, and their rows of [a, H]. Batches wait as further parts until they are as
    # long as the first, so that a step does not cost more as the clusters grow.
    parts: tuple[tuple[Ints, Floats], ...]

    @classmethod
    def of(
        cls, keys: Ints, u: Floats, curvature: Floats, derivative: Floats, theta: Floats
    ) -> "ClusterSums":
        """Sum rows with the treatment residuals `u`, and ℓ″ and ℓ′ at `theta`."""
        at_zero = derivative - curvature * (u @ theta)
        u = np.column_stack([u, np.ones(len(u))])
        weighted = u * curvature[:, None]
        present, constant = sum_by(keys, u * at_zero[:, None])
        hessians = [sum_by(keys, weighted * column[:, None])[1] for column in u.T]
        return cls(((present, np.hstack([constant, *hessians])),))

    def plus(self, other: "ClusterSums") -> "ClusterSums":
        """Add other rows."""
        both = ClusterSums(self.parts + other.parts)
        sizes = [len(keys) for keys, _ in both.parts]
        if sum(sizes[1:]) < sizes[0]:
            return both
        keys, sums = both._merged
        if sums.size > _MOST_SUMS:
            raise DataError(
                f"{len(keys):,} clusters of {sums.shape[1]:,} sums each are more than "
                "a stream keeps. Cluster at a coarser level, or use fewer treatments."
            )
        return ClusterSums(((keys, sums),))

    @property
    def hessians(self) -> Floats:
        """Each cluster's H, for the treatments."""
        return self._split()[1][:, :-1, :-1]

    def scores(self, theta: Floats, df: float) -> Floats:
        """Give the clusters' scores at `theta`.

        The nuisances are fitted to a cluster's other rows. With `df` features that
        are constant within clusters, they absorb a share h = df / G of the variance
        of the clusters' shocks. As HC2 does for rows, we divide the part of a score
        that comes from its cluster's means by √(1 − h).
        """
        constant, hessian = self._split()
        scores = constant + hessian[:, :, :-1] @ theta
        mean_residual = hessian[:, -1, :-1] / (hessian[:, -1, -1:] + 1e-300)
        leverage = np.full(1, max(df, 0) / len(scores))
        lost = (inflation(leverage, "CR2") - 1) * mean_residual * scores[:, -1:]
        return scores[:, :-1] + lost

    @cached_property
    def _merged(self) -> tuple[Ints, Floats]:
        return sum_by(*map(np.concatenate, zip(*self.parts, strict=True)))

    def _split(self) -> tuple[Floats, Floats]:
        sums = self._merged[1]
        size = math.isqrt(sums.shape[1])
        return sums[:, :size], sums[:, size:].reshape(-1, size, size)


def between_df(whitened: Floats, keys: Ints) -> float:
    """Count the directions that are constant within clusters, in orthonormal features.

    This sums each cluster's leverage on itself, without a row's leverage on itself.
    """
    ones = np.ones(len(keys))
    sums = sum_by(keys, np.column_stack([ones, (whitened**2).sum(axis=1), whitened]))[1]
    several = sums[sums[:, 0] > 1]
    leverage = ((several[:, 2:] ** 2).sum(axis=1) - several[:, 1]) / (several[:, 0] - 1)
    return float(leverage.mean() * len(sums)) if len(several) else 0.0
