"""The one view of the residuals that moments and tests have.

They never hold all rows at once. They pass a function of a block and get back a
sum, so the same code runs in memory and on Dask, where each call is one pass
over the residuals.
"""

import operator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.design import Names
from orthoreg.inference.covariance import (
    Covariance,
    SampledRows,
    Scores,
    cluster_sums,
    meat,
)
from orthoreg.inference.score import Score
from orthoreg.notes import listing
from orthoreg.saved import record


@record("rows", "residuals")
@dataclass(frozen=True)
class Residuals:
    """One block of cross-fitted residuals. It may be empty."""

    outcome: Floats  # v, shape (n,)
    treatment: Floats  # u, shape (n, k)
    instrument: Floats  # shape (n, m); m may be 0
    weights: Floats | None = None
    clusters: tuple[Ints, ...] = ()  # codes, the same in every block
    # Per-row values that the moment asked for, by the key of its request.
    columns: dict[str, Floats] = field(default_factory=dict)
    controls: Floats | None = None  # the strongest, in a diagnostic subsample only
    absorbed: tuple[Ints, ...] = ()  # codes, for that subsample and the jackknife
    # How many independent rows each stands for; `weights` already include it.
    frequencies: Floats | None = None
    # If any, first order solves it in place of `scores`.
    corrected: tuple[Score, ...] = ()

    @property
    def counts(self) -> Floats:
        """The frequencies, or ones."""
        return (
            np.ones(len(self.outcome)) if self.frequencies is None else self.frequencies
        )

    @property
    def scores(self) -> tuple[Score]:
        """The first-order score, z (v − u′θ). Without instruments, z is u."""
        z = self.instrument if self.instrument.shape[1] else self.treatment
        return (Score(a=self.treatment, b=self.outcome, h=z, riesz=1.0),)

    def take(self, which: slice | Ints) -> "Residuals":
        """Keep some rows."""

        def some(part: Any) -> Any:
            if isinstance(part, dict):
                return {key: values[which] for key, values in part.items()}
            if isinstance(part, tuple):
                return tuple(codes[which] for codes in part)
            return None if part is None else part[which]

        return Residuals(*map(some, vars(self).values()))

    def error(self, params: Floats) -> Floats:
        """Give the structural residual e = v − θ′u."""
        return self.outcome - self.treatment.dot(params)

    def weighted(self, values: Floats) -> Floats:
        """Multiply each row of an (n, d) array by its weight."""
        return values if self.weights is None else values * self.weights[:, None]


@record("sample")
@dataclass(frozen=True)
class Sample:
    """One repeat of cross-fitting, in blocks that follow the `SampledRows` protocol."""

    blocks: Blocks
    names: Names
    nobs: int  # the number of rows, or the total of their frequencies
    weight: float  # the sum of the weights; nobs without weights
    covariance: Covariance
    # Some of the rows, with some of the controls, to test the noise against.
    # They are one block.
    diagnostic_subsample: "Sample | None" = None

    @property
    def max_df(self) -> float:
        """The most degrees of freedom that a variance can have."""
        return min(self.covariance.n_clusters, default=self.nobs) - 1.0

    @property
    def uncorrected(self) -> "Sample":
        """The same rows, with their out-of-fold scores alone."""
        return replace(self, blocks=self.blocks.map(partial(replace, corrected=())))

    def named(self, which: Bools) -> str:
        """List the effects for which `which` holds, for a message."""
        return listing(np.array(self.names.treatments)[which].tolist(), 3)

    def total(self, function: Scores) -> Floats:
        """Add up an array per block. Weights are the function's business."""
        return self.blocks.reduce(function, operator.add)

    def mean(self, values: Scores) -> Floats:
        """Give the weighted mean over rows of an (n, d) array."""
        return self.total(lambda rows: _weighted_sum(rows, values(rows))) / self.weight

    def cov(self, scores: Scores) -> Floats:
        """Estimate the covariance of the weighted mean of mean-zero (n, d) scores."""
        weighted = lambda rows: rows.weighted(scores(rows))  # noqa: E731
        return meat(self.blocks, weighted, self.covariance) / self.weight**2

    def cluster_sums(self, scores: Scores) -> list[Floats]:
        """Sum weighted scores by cluster; see `covariance.cluster_sums`."""
        return cluster_sums(self.blocks, lambda rows: rows.weighted(scores(rows)))


def _weighted_sum(rows: SampledRows, values: Floats) -> Floats:
    # A product is many times faster than sum(axis=0) on a narrow array.
    weights = np.ones(len(values)) if rows.weights is None else rows.weights
    return weights.dot(values)
