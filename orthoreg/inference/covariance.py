"""The middle of the sandwich: the covariance of a sum of scores."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from statsmodels.stats import sandwich_covariance

from orthoreg._typing import Floats, Ints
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


@record("covariance")
@dataclass(frozen=True)
class Covariance:
    """How rows depend on each other, and the small-sample correction."""

    kind: str = "HC0"  # or "HC1", "cluster", "HAC"
    correction: float = 1.0  # multiplies every covariance
    n_clusters: tuple[int, ...] = ()
    maxlags: int = 0
    kernel: str = "bartlett"

    @property
    def independent(self) -> bool:
        """Whether rows are taken to be independent."""
        return self.kind in ("HC0", "HC1")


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

    def of_block(rows: Block) -> list[tuple[Ints, Floats]]:
        values, ways = scores(rows), list(rows.clusters)
        if len(ways) == 2:
            ways.append(ways[0].astype(np.int64) * 2**32 + ways[1])
        return [_sum_by(codes, values) for codes in ways]

    def merge(
        left: list[tuple[Ints, Floats]], right: list[tuple[Ints, Floats]]
    ) -> list[tuple[Ints, Floats]]:
        return [
            _sum_by(np.concatenate([a[0], b[0]]), np.concatenate([a[1], b[1]]))
            for a, b in zip(left, right, strict=True)
        ]

    return [sums for _, sums in blocks.reduce(of_block, merge)]


def _sum_by(codes: Ints, values: Floats) -> tuple[Ints, Floats]:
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
    return sandwich_covariance.S_hac_simple(
        values, nlags=covariance.maxlags, weights_func=KERNELS[covariance.kernel]
    )


def _two_way(first: Floats, second: Floats, both: Floats) -> Floats:
    """Give first + second − both, kept above a share of first + second.

    The difference can be negative by chance. The usual repair, an eigenvalue of
    zero, would report a standard error of zero.
    """
    total = first + second
    scale = np.sqrt(np.diag(total))
    scale[scale == 0] = 1.0
    values, vectors = np.linalg.eigh(total / np.outer(scale, scale))
    keep = values > 1e-12 * values[-1]
    root = np.sqrt(values[keep])
    whiten = vectors[:, keep] / root / scale[:, None]
    shares, axes = np.linalg.eigh(whiten.T @ (total - both) @ whiten)
    colour = (vectors[:, keep] * root * scale[:, None]) @ axes
    return (colour * np.maximum(shares, _TWO_WAY_FLOOR)) @ colour.T
