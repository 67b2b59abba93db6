"""The middle of the sandwich: the covariance of a sum of scores."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from statsmodels.stats import sandwich_covariance

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.inference.residuals import Block
from orthoreg.saved import record

Scores = Callable[[Any], Floats]  # from a model's own kind of `Block` to (n, d)
KERNELS = {
    "bartlett": sandwich_covariance.weights_bartlett,
    "uniform": sandwich_covariance.weights_uniform,
}
# Independent rows give 1/2; see _two_way.
_TWO_WAY_FLOOR = 0.25
_UNIFORM_FLOOR = 0.1  # as a share of the Bartlett kernel's variance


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
    def label(self) -> str:
        """The ``cov_type`` that asks for it."""
        return "CR3" if self.jackknife else self.kind

    @property
    def independent(self) -> bool:
        """Whether rows are taken to be independent."""
        return self.kind in ("HC0", "HC1")

    @property
    def additive(self) -> bool:
        """Whether an estimate's covariance is a block of the joint one with others."""
        repaired = len(self.n_clusters) == 2 or self.kernel != "bartlett"
        return not (repaired or self.jackknife)


def meat(blocks: Blocks, scores: Scores, covariance: Covariance) -> Floats:
    """Estimate the covariance of the sum over rows of mean-zero `scores`."""
    if covariance.kind == "cluster":
        grams = [s.T @ s for s in cluster_sums(blocks, scores)]
        total = grams[0] if len(grams) == 1 else _two_way(*grams)
    else:
        total = blocks.reduce(
            lambda rows: _gram(scores(rows), rows, covariance), operator.add
        )
    return covariance.correction * total


def cluster_sums(blocks: Blocks, scores: Scores) -> list[Floats]:
    """Sum `scores` in each cluster that has rows.

    Two-way clusters give three arrays: each way's, and their intersections'.
    """

    def codes(rows: Block) -> list[Ints]:
        ways = list(rows.clusters)
        return [*ways, pair(*ways)] if len(ways) == 2 else ways

    return [sums for _, sums in sums_by(blocks, scores, codes)]


def pair(first: Ints, second: Ints) -> Ints:
    """Give one code for each pair of codes; ``divmod(code, 2**32)`` undoes it."""
    return first.astype(np.int64) * 2**32 + second


def sums_by(
    blocks: Blocks, scores: Scores, codes: Callable[[Any], list[Ints]]
) -> list[tuple[Ints, Floats]]:
    """For each grouping in `codes`, give its sorted codes and their sums of scores."""

    def of_block(rows: Block) -> list[tuple[Ints, Floats]]:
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
    position, present = pd.factorize(codes, sort=True)
    n = len(codes)
    members = sparse.csc_array(
        (np.ones(n), position, np.arange(n + 1)), shape=(len(present), n)
    )
    return present, members @ values


def _gram(values: Floats, rows: Block, covariance: Covariance) -> Floats:
    if covariance.independent:
        if rows.frequencies is not None:
            values = values / np.sqrt(rows.frequencies)[:, None]
        return values.T @ values
    # HAC is for samples in one block, so no lag crosses a boundary.
    total = hac(values, covariance.maxlags, covariance.kernel)
    if covariance.kernel == "bartlett":
        return total
    # Only Bartlett's sum is sure to be positive, so it stands in where this is not.
    shares, axes = _relative_eigen(total, hac(values, covariance.maxlags, "bartlett"))
    return (axes * np.where(shares < _UNIFORM_FLOOR, 1.0, shares)) @ axes.T


def hac(values: Floats, maxlags: int, kernel: str) -> Floats:
    """Give the kernel-weighted sum of the rows' autocovariances."""
    return sandwich_covariance.S_hac_simple(values, maxlags, KERNELS[kernel])


def _two_way(first: Floats, second: Floats, both: Floats) -> Floats:
    """Give first + second − both, kept above a share of first + second.

    The difference can be negative by chance. The usual repair, an eigenvalue of
    zero, would report a standard error of zero.
    """
    shares, axes = _relative_eigen(first + second - both, first + second)
    return (axes * np.maximum(shares, _TWO_WAY_FLOOR)) @ axes.T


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
