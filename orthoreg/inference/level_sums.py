"""The diagonal of a sandwich, for totals that each have rows of their own.

With a row per observation and a column per level, such scores would be almost all
zeros. Here they are one column, and each row names its level.
"""

from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks, InMemory
from orthoreg.inference.covariance import (
    KERNELS,
    TWO_WAY_FLOOR,
    UNIFORM_FLOOR,
    Covariance,
    sums_by,
)
from orthoreg.inference.leverage import Concentration

Way = tuple[int, ...]  # positions among the ways of clustering; two are crossed


@dataclass(frozen=True)
class LevelSums:
    """Weighted scores by level and unit. A unit is a row, a cluster or a period."""

    levels: Ints
    values: Floats  # (n, c)
    clusters: tuple[Ints, ...] = ()
    frequencies: Floats | None = None  # each unit stands for so many alike ones

    def total(self, values: Floats, count: int) -> Floats:
        """Add up a value per unit within each of `count` levels."""
        return np.bincount(self.levels, values, count)

    def squares(self, values: Floats, count: int) -> Floats:
        """Add up the squares of independent units' `values`."""
        counts = 1.0 if self.frequencies is None else self.frequencies
        return self.total(values**2 / counts, count)

    def concentration(
        self, shares: Floats, leverages: Floats, count: int
    ) -> Concentration:
        """Give Bell and McCaffrey's sums by level; the arguments are of one unit."""
        counts = 1.0 if self.frequencies is None else self.frequencies
        each = Concentration.of(shares[None, None], leverages[None, None])
        diagonal, cross, *rest = (
            self.total(counts * x.ravel(), count) for x in vars(each).values()
        )
        return Concentration(diagonal, cross[:, None, None], *rest)


def ways_of(covariance: Covariance) -> list[Way]:
    """List the units of a sandwich: two ways of clustering have their crossing too."""
    ways: list[list[Way]] = [[()], [(0,)], [(0,), (1,), (0, 1)]]
    return ways[len(covariance.n_clusters)]


def unit_codes(clusters: tuple[Ints, ...], covariance: Covariance, way: Way) -> Ints:
    """Give each row's cluster, in one way of clustering or in two that are crossed."""
    sizes = [covariance.n_clusters[j] for j in way]
    return np.ravel_multi_index([clusters[j] for j in way], sizes)


def by_cluster(
    rows: Blocks[LevelSums], count: int, covariance: Covariance, way: Way
) -> Blocks[LevelSums]:
    """Sum the rows of each level in each cluster. Independent rows stay as they are."""
    if not way:
        return rows
    ((codes, values),) = sums_by(
        rows,
        lambda x: x.values,
        lambda x: [unit_codes(x.clusters, covariance, way) * count + x.levels],
    )
    clusters, levels = np.divmod(codes, count)
    return InMemory(LevelSums(levels, values, (clusters,)))


def variances(rows: Blocks[LevelSums], count: int, covariance: Covariance) -> Floats:
    """Give the variance of each level's total of each column, shape (c, count)."""
    if covariance.kind == "HAC":
        return covariance.correction * _long_run(rows, count, covariance)
    each = [
        by_cluster(rows, count, covariance, way).reduce(
            lambda x: np.array([x.squares(column, count) for column in x.values.T])
        )
        for way in ways_of(covariance)
    ]
    return covariance.correction * combined(*each)


def combined(first: Floats, *others: Floats) -> Floats:
    """Combine the variances of `ways_of`, as `covariance.two_way` does for one."""
    if not others:
        return first
    total = first + others[0]
    return np.maximum(total - others[1], TWO_WAY_FLOOR * total)


def periods_of(clusters: tuple[Ints, ...], nobs: int) -> Ints:
    """Give each row's period for HAC errors; see `covariance.period_sums`."""
    return clusters[0] if clusters else np.arange(nobs)


def _long_run(rows: Blocks[LevelSums], count: int, covariance: Covariance) -> Floats:
    """Sum each level's autocovariances, with the kernel's weights."""
    lags = covariance.maxlags

    def moments(x: LevelSums) -> list[Ints]:  # levels lie further apart than any lag
        return [x.levels * np.int64(2**32) + periods_of(x.clusters, len(x.levels))]

    ((times, values),) = sums_by(rows, lambda x: x.values, moments)
    sums = LevelSums(times >> 32, values)

    def total(kernel: str) -> Floats:
        weights, earlier = np.append(KERNELS[kernel](lags), 0.0), values.copy()
        for step in range(1, lags + 1):
            gaps = np.minimum(times[step:] - times[:-step], lags + 1)
            if (gaps > lags).all():
                break
            earlier[step:] += 2 * weights[gaps][:, None] * values[:-step]
        return np.array([sums.total(x, count) for x in (values * earlier).T])

    bartlett = total("bartlett")
    if covariance.kernel == "bartlett":
        return bartlett
    asked = total(covariance.kernel)
    return np.where(asked < UNIFORM_FLOOR * bartlett, bartlett, asked)
