"""The diagonal of a sandwich, for totals that each have rows of their own.

With a row per observation and a column per level, such scores would be almost all
zeros. Here they are one column, and each row names its level.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks, InMemory
from orthoreg.inference.covariance import (
    KERNELS,
    TWO_WAY_FLOOR,
    UNIFORM_FLOOR,
    Covariance,
    pair,
    sums_by,
)
from orthoreg.inference.leverage import ALONE, Concentration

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


def over_time(
    shares: Blocks[LevelSums], count: int, covariance: Covariance
) -> Concentration:
    """Give the bias and the noise of HAC errors, from each row's share of a variance.

    With the shares s by period, S = diag(s) and the kernel's matrix K, the estimate is
    a quadratic form in K(S − ss′), whose mean is 1 − s′Ks of the truth. So it is far
    too small for an effect that rests on no more periods than the kernel spans.
    """
    weights = KERNELS[covariance.kernel](covariance.maxlags)
    times, sums = _by_period(shares)
    total = partial(sums.total, count=count)
    s = sums.values / np.maximum(total(sums.values[:, 0]), 1e-300)[sums.levels, None]
    near, close = (_smoothed(times, s, k)[:, 0] for k in (weights, weights**2))
    lost = total(s[:, 0] * near)
    squares = total(s[:, 0] * (close - 2 * near**2)) + lost**2
    noise, zeros = squares / np.maximum(1 - lost, 1e-9) ** 2, np.zeros(count)
    deciding = total(s[:, 0] > ALONE)
    return Concentration(noise, zeros[:, None, None], lost, zeros, deciding)


def _long_run(rows: Blocks[LevelSums], count: int, covariance: Covariance) -> Floats:
    """Sum each level's autocovariances, with the kernel's weights."""
    times, sums = _by_period(rows)

    def total(kernel: str) -> Floats:
        near = _smoothed(times, sums.values, KERNELS[kernel](covariance.maxlags))
        return np.array([sums.total(x, count) for x in (sums.values * near).T])

    bartlett = total("bartlett")
    if covariance.kernel == "bartlett":
        return bartlett
    asked = total(covariance.kernel)
    return np.where(asked < UNIFORM_FLOOR * bartlett, bartlett, asked)


def _by_period(rows: Blocks[LevelSums]) -> tuple[Ints, LevelSums]:
    """Sum the rows by period, on a line with levels further apart than any lag."""

    def moments(x: LevelSums) -> list[Ints]:
        return [pair(x.levels, periods_of(x.clusters, len(x.levels)))]

    ((times, values),) = sums_by(rows, lambda x: x.values, moments)
    return times, LevelSums(times >> 32, values)


def _smoothed(times: Ints, values: Floats, weights: Floats) -> Floats:
    """Add to each row those before and after it, with the `weights` of their lags."""
    near, beyond = values.copy(), len(weights)
    places = np.minimum(np.diff(times, prepend=times[0]), beyond).cumsum()
    if places[-1] < 8 * len(places):  # with few gaps, a filter is quicker
        line = np.zeros((places[-1] + 1, values.shape[1]))
        line[places] = values
        kernel = np.r_[weights[:0:-1], weights]
        return ndimage.convolve1d(line, kernel, axis=0, mode="constant")[places]
    for step in range(1, beyond):
        gaps = np.minimum(times[step:] - times[:-step], beyond)
        if (gaps == beyond).all():
            break
        kernel = np.append(weights, 0.0)[gaps][:, None]
        near[step:] += kernel * values[:-step]
        near[:-step] += kernel * values[step:]
    return near
