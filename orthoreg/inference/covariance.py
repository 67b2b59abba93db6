"""The middle of the sandwich: the covariance of a sum of scores."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy import sparse
from statsmodels.stats import sandwich_covariance

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.saved import record

Scores = Callable[[Any], Floats]  # from a model's own kind of `SampledRows` to (n, d)
KERNELS = {
    "bartlett": sandwich_covariance.weights_bartlett,
    "uniform": sandwich_covariance.weights_uniform,
}
# Independent rows give 1/2; see two_way.
TWO_WAY_FLOOR = 0.25
UNIFORM_FLOOR = 0.1  # as a share of the Bartlett kernel's variance


class SampledRows(Protocol):
    """What covariances and linear moments need of a block of any model's rows."""

    @property
    def weights(self) -> Floats | None:
        """Each row's weight, times its frequency."""

    @property
    def clusters(self) -> tuple[Ints, ...]:
        """The codes of each way of clustering, the same in every block."""

    @property
    def frequencies(self) -> Floats | None:
        """How many independent rows each row stands for."""

    def weighted(self, values: Floats) -> Floats:
        """Multiply each row of an (n, d) array by its weight."""


@record("covariance")
@dataclass(frozen=True)
class Covariance:
    """How rows depend on each other, and the small-sample correction."""

    kind: str = "HC0"  # or "HC1", "cluster", "HAC"
    correction: float = 1.0  # multiplies every covariance
    n_clusters: tuple[int, ...] = ()
    maxlags: int = 0
    kernel: str = "bartlett"
    jackknife: bool = False  # estimates get CR3 errors; tests keep the sandwich

    @property
    def independent(self) -> bool:
        """Whether rows are taken to be independent."""
        return self.kind in ("HC0", "HC1")

    @property
    def unit(self) -> str:
        """What the scores are summed by, for a message."""
        return {"cluster": "cluster", "HAC": "period"}.get(self.kind, "row")

    @property
    def label(self) -> str:
        """The name of the errors, as results show it."""
        if not self.jackknife or self.kind == "HAC":
            return self.kind
        return ("HC3", "CR3", self.kind)[len(self.n_clusters)]

    @property
    def additive(self) -> bool:
        """Whether an estimate's covariance is a block of the joint one with others."""
        repaired = len(self.n_clusters) == 2 or self.kernel != "bartlett"
        return not (repaired or self.jackknife)


def meat(blocks: Blocks, scores: Scores, covariance: Covariance) -> Floats:
    """Estimate the covariance of the sum over rows of mean-zero `scores`."""
    if covariance.kind == "cluster":
        return sandwich(cluster_sums(blocks, scores), covariance)
    if covariance.kind == "HAC":
        return sandwich([period_sums(blocks, scores)], covariance)
    total = blocks.reduce(lambda rows: _gram(scores(rows), rows), operator.add)
    return covariance.correction * total


def sandwich(sums: Sequence[Any], covariance: Covariance) -> Floats:
    """Give the covariance of a total, from its sums by cluster or by period.

    `sums` holds a dense or sparse array, with a row per cluster or, for HAC, per period
    in order. Two ways of clustering have three: each way's, and their intersections'
    (Cameron, Gelbach and Miller 2011).
    """
    if covariance.kind == "HAC":
        return covariance.correction * _long_run(sums[0], covariance)
    grams = [(x.T @ x).toarray() if sparse.issparse(x) else x.T @ x for x in sums]
    return covariance.correction * (grams[0] if len(grams) == 1 else two_way(*grams))


def cluster_sums(blocks: Blocks, scores: Scores) -> list[Floats]:
    """Sum `scores` in each cluster that has rows.

    Two-way clusters give three arrays: each way's, and their intersections'.
    """

    def codes(rows: SampledRows) -> list[Ints]:
        ways = list(rows.clusters)
        return [*ways, pair(*ways)] if len(ways) == 2 else ways

    return [sums for _, sums in sums_by(blocks, scores, codes)]


def period_sums(blocks: Blocks, scores: Scores) -> Floats:
    """Sum `scores` by period, for HAC errors (Driscoll and Kraay 1998).

    The clusters are the periods. Without any, the rows are one block in time order.
    """

    def of_block(rows: SampledRows) -> Any:
        values = scores(rows)
        return sum_by(rows.clusters[0], values) if rows.clusters else (None, values)

    def merge(left: Any, right: Any) -> Any:
        return sum_by(*map(np.concatenate, zip(left, right, strict=True)))

    return blocks.reduce(of_block, merge)[1]


def pair(first: Ints, second: Ints) -> Ints:
    """Give one code for each pair of codes; ``divmod(code, 2**32)`` undoes it."""
    return first.astype(np.int64) * 2**32 + second


def sums_by(
    blocks: Blocks, scores: Scores, codes: Callable[[Any], list[Ints]]
) -> list[tuple[Ints, Floats]]:
    """For each grouping in `codes`, give its sorted codes and their sums of scores."""

    def of_block(rows: SampledRows) -> list[tuple[Ints, Floats]]:
        values = scores(rows)
        return [sum_by(way, values) for way in codes(rows)]

    def merge(left: Any, right: Any) -> list[tuple[Ints, Floats]]:
        ways = zip(left, right, strict=True)
        return [sum_by(*map(np.concatenate, zip(*way, strict=True))) for way in ways]

    return blocks.reduce(of_block, merge)


def combination_cov(matrix: Floats, cov: Floats) -> Floats:
    """Give the covariance of Rθ; NaN only for the rows of R that read a NaN."""
    unknown = np.isnan(np.diag(cov))
    result = matrix @ np.where(np.isnan(cov), 0.0, cov) @ matrix.T
    return with_unknown(result, (matrix[:, unknown] != 0).any(axis=1))


def with_unknown(cov: Floats, unknown: Bools) -> Floats:
    """Put NaN in the rows and columns of the effects that have no standard error."""
    return np.where(unknown[:, None] | unknown, np.nan, cov)


def sum_by(codes: Ints, values: Floats) -> tuple[Ints, Floats]:
    """Give the sorted codes that occur, and the sums of their rows."""
    n = len(codes)
    if 0 < values.shape[1] < 16 and 0 < codes.max(initial=0) < n:  # a faster way
        present = np.flatnonzero(np.bincount(codes))
        return present, np.transpose([np.bincount(codes, x)[present] for x in values.T])
    position, present = pd.factorize(codes, sort=True)
    members = sparse.csc_array(
        (np.ones(n), position, np.arange(n + 1)), shape=(len(present), n)
    )
    return present, members @ values


def _gram(values: Floats, rows: SampledRows) -> Floats:
    if rows.frequencies is not None:
        values = values / np.sqrt(rows.frequencies)[:, None]
    return values.T @ values


def _long_run(values: Floats, covariance: Covariance) -> Floats:
    total = hac(values, covariance.maxlags, covariance.kernel)
    if covariance.kernel == "bartlett":
        return total
    # Only Bartlett's sum is sure to be positive, so it stands in where this is not.
    shares, axes = _relative_eigen(total, hac(values, covariance.maxlags, "bartlett"))
    return (axes * np.where(shares < UNIFORM_FLOOR, 1.0, shares)) @ axes.T


def hac(values: Floats, maxlags: int, kernel: str) -> Floats:
    """Give the kernel-weighted sum of the rows' autocovariances."""
    return sandwich_covariance.S_hac_simple(values, maxlags, KERNELS[kernel])


def two_way(first: Floats, second: Floats, both: Floats) -> Floats:
    """Give first + second − both, kept above a share of first + second.

    The difference can be negative by chance. The usual repair, an eigenvalue of
    zero, would report a standard error of zero.
    """
    shares, axes = _relative_eigen(first + second - both, first + second)
    return (axes * np.maximum(shares, TWO_WAY_FLOOR)) @ axes.T


def _relative_eigen(matrix: Floats, base: Floats) -> tuple[Floats, Floats]:
    """Give λ and A such that `matrix` is A diag(λ) A′ and `base` is AA′."""
    scale = np.sqrt(np.diag(base))
    scale[scale == 0] = 1.0
    values, vectors = np.linalg.eigh(base / np.outer(scale, scale))
    keep = values > 1e-12 * values[-1]
    root = np.sqrt(values[keep])
    whiten = vectors[:, keep] / root / scale[:, None]
    shares, axes = np.linalg.eigh(whiten.T @ matrix @ whiten)
    return shares, (vectors[:, keep] * root * scale[:, None]) @ axes


def bartlett_lags(scores: Floats) -> int:
    """Choose the lags by the AR(1) rule of Andrews (1991), from a row per period.

    The most persistent score decides, and Newey and West's rule of thumb is the
    least that is used.
    """
    centred, n = scores - scores.mean(axis=0), len(scores)
    lagged = (centred[1:] * centred[:-1]).sum(axis=0)
    squares = np.maximum((centred**2).sum(axis=0), np.finfo(float).tiny)
    rho = min(np.abs(lagged / squares).max(), 0.97)
    andrews = 1.1447 * (4 * rho**2 / (1 - rho**2) ** 2 * n) ** (1 / 3)
    return int(min(max(andrews, 4 * (n / 100) ** (2 / 9)), n / 4))


def fixed_bandwidth(covariance: Covariance, periods: int) -> tuple[Covariance, float]:
    """Allow for the bias and the noise of Bartlett's estimate; give its t's freedom.

    Its bandwidth is at least 1.3·√T, which is for tests (Lazarus, Lewis, Stock and
    Watson 2018). With b that over T, its mean is 1 − b + b²/3 of the true variance.
    """
    lags = max(covariance.maxlags, int(1.3 * periods**0.5))
    b = (lags + 1) / periods
    corrected = replace(covariance, maxlags=lags, correction=1 / (1 - b + b * b / 3))
    return corrected, bartlett_df(lags, periods)


def bartlett_df(lags: int, periods: int) -> float:
    """Give the freedom of Bartlett's estimate (Kiefer and Vogelsang 2005)."""
    return float(round(1.5 * periods / (lags + 1)))
