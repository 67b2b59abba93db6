"""Running summaries: drift, outliers, the estimate's path and dependent neighbours."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.inference.covariance import pair, sum_by
from orthoreg.streaming.batch import padded

# Shuffled rows pass this about once in a billion comparisons.
DRIFT_Z = 6.0
_TRACE_POINTS = 200
_BLOCKS = (4, 32, 256, 2048)  # lengths of the blocks of neighbouring rows
_LEVEL = 1e-5  # of the test of each length


@dataclass(frozen=True)
class Drift:
    """Each column's mean and sum of squares, and its largest shift so far."""

    nobs: int
    mean: Floats
    squares: Floats
    shifts: Floats  # the largest that was beyond chance, in standard errors

    @classmethod
    def start(cls, values: Floats, share: float = 1.0) -> "Drift":
        """Begin with rows in their order of arrival, comparing each quarter."""
        drift = cls(0, *np.zeros((3, values.shape[1])))
        for part in np.array_split(values, 4):
            drift = drift.plus(part, share)[0]
        return drift

    def plus(self, values: Floats, share: float = 1.0) -> tuple["Drift", bool]:
        """Add rows, and say whether their means differ from the past's.

        Clustered rows count as a `share` of their number in the `shifts` kept.
        """
        size, width = values.shape
        mean, squares = padded(self.mean, width), padded(self.squares, width)
        new_mean = values.mean(axis=0)
        centred = values - new_mean
        new_squares = np.einsum("ij,ij->j", centred, centred)
        shift, total = new_mean - mean, self.nobs + size
        z, fewer = np.zeros(width), min(size, self.nobs)
        if fewer:
            # With the larger variance, rare levels and long tails raise no alarm.
            variance = np.maximum(squares / self.nobs, new_squares / size)
            error = np.sqrt(variance * (1 / size + 1 / self.nobs))
            z = np.abs(shift) / (error + 1e-12 * np.abs(mean) + 1e-150)
        deflated = z * np.sqrt(share)
        deflated *= _is_drift(deflated, fewer * share)
        updated = Drift(
            total,
            mean + shift * size / total,
            squares + new_squares + shift**2 * self.nobs * size / total,
            np.maximum(padded(self.shifts, width), deflated),
        )
        return updated, bool(_is_drift(z, fewer).any())


def _is_drift(z: Floats, units: float) -> Bools:
    """Test shifts by t, at the level of `DRIFT_Z`, on so many independent units."""
    return z > -special.stdtrit(units - 1, special.ndtr(-DRIFT_Z))


@dataclass(frozen=True)
class Extremes:
    """Each column's usual values in the warm-up, and its furthest value since."""

    center: Floats
    width: Floats
    furthest: Floats

    @classmethod
    def start(cls, values: Floats) -> "Extremes":
        """Begin with the warm-up's rows, in which no column is constant."""
        # Of the distinct values, since most of a count may be zeros.
        low, high = np.transpose(
            [np.quantile(np.unique(x), [0.1, 0.9], method="lower") for x in values.T]
        )
        width = np.where(high > low, high - low, np.ptp(values, axis=0))
        return cls(low, width, low).plus(values)

    def plus(self, values: Floats) -> "Extremes":
        """Add rows."""
        ends = np.array([self.furthest, values.min(axis=0), values.max(axis=0)])
        furthest = np.choose(np.abs(ends - self.center).argmax(axis=0), ends)
        return Extremes(self.center, self.width, furthest)

    def outlying(self, squares: Floats) -> Bools:
        """Mark the columns with a value like a typo, given their sums of squares."""
        distance = np.abs(self.furthest - self.center)
        dominant = (distance > 50 * self.width) & (distance**2 > 0.5 * squares)
        return dominant | (distance > 1000 * self.width)


def power_sums(values: Floats, weights: Floats) -> Floats:
    """Sum the powers 0 to 4 of each column, whose mean must be near zero."""
    values = np.where(weights[:, None] > 1e-12, values, 0.0)  # may have overflowed
    square = values * values
    powers = np.ones_like(values), values, square, square * values, square * square
    return np.array([weights @ power for power in powers])


def shape(sums: Floats) -> tuple[float, float, float]:
    """Give a column's variance, skewness and kurtosis from its `power_sums`."""
    m1, m2, m3, m4 = sums[1:] / sums[0]
    variance = m2 - m1**2
    if not variance > 0:
        return 0.0, np.nan, np.nan
    third = m3 - 3 * m1 * m2 + 2 * m1**3
    fourth = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4
    return variance, third / variance**1.5, fourth / variance**2


def is_due(trace: Floats, nobs: int) -> bool:
    """Say whether a point at `nobs` rows is 3% past the path's last."""
    return not len(trace) or nobs >= 1.03 * trace[-1, 0]


def traced(trace: Floats, point: Floats) -> Floats:
    """Append a point, whose first entry is the rows seen, to a path of bounded size."""
    # The last point is always the newest; it stays once it is 3% past the one before.
    if len(trace) and not is_due(trace[:-1], trace[-1, 0]):
        trace = trace[:-1]
    if len(trace) >= _TRACE_POINTS:
        trace = trace[::2]
    return np.vstack([trace, point])


def independent_share(clusters: tuple[Ints, ...]) -> float:
    """Give Kish's effective number of clusters in these rows, per row."""
    sizes = [np.unique(keys, return_counts=True)[1] for keys in clusters]
    return min((float(n.sum() / (n @ n)) for n in sizes), default=1.0)


def neighbour_sums(scores: Floats, clusters: tuple[Ints, ...]) -> Floats:
    """Sum over blocks of consecutive rows, for a variance-ratio test.

    A unit is a row, or a cluster's rows within a block. For each length of block and
    each treatment, this gives the sum of products of different units' scores, its
    variance under independence, the sum of the units' squares, and that of the rows'.
    """
    sums = np.zeros((4, len(_BLOCKS), scores.shape[1]))
    if len(clusters) > 1:  # nothing further could be allowed for
        return sums
    sums[3] = (scores**2).sum(axis=0)
    codes = pd.factorize(clusters[0])[0] if clusters else None
    for i, length in enumerate(_BLOCKS):
        units, starts = scores, np.arange(0, len(scores), length)
        if codes is not None:
            cells, units = sum_by(pair(np.arange(len(codes)) // length, codes), scores)
            starts = np.unique(cells // 2**32, return_index=True)[1]
        total, square, fourth = (
            np.add.reduceat(x, starts) for x in (units, units**2, (units**2) ** 2)
        )
        by_block = total**2 - square, 2 * (square**2 - fourth), square
        sums[:3, i] = np.sum(by_block, axis=1)
    return sums


def missed_variance(sums: Any) -> Floats:
    """Give the variance that dependence between neighbours adds, where it is plain.

    It is a multiple of the variance for independent rows, from `neighbour_sums`. The
    test takes the variance ratio to be a scaled chi-square, after Satterthwaite.
    """
    products, variance, squares, by_row = sums
    with np.errstate(all="ignore"):
        df = 2 * squares**2 / variance
        plain = stats.chi2.sf(df * (1 + products / squares), df) < _LEVEL
        return np.where(plain, products / by_row, 0.0).max(axis=0)
