"""Blocks of residuals: one in memory, or one per Dask partition."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.saved import record


class Block(Protocol):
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


@record("rows")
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

    @property
    def counts(self) -> Floats:
        """The frequencies, or ones."""
        return (
            np.ones(len(self.outcome)) if self.frequencies is None else self.frequencies
        )

    def take(self, which: slice | Ints) -> "Residuals":
        """Keep some rows, with all that a moment reads of them."""
        return Residuals(
            self.outcome[which],
            self.treatment[which],
            self.instrument[which],
            None if self.weights is None else self.weights[which],
            columns={key: values[which] for key, values in self.columns.items()},
            frequencies=None if self.frequencies is None else self.frequencies[which],
        )

    def error(self, params: Floats) -> Floats:
        """Give the structural residual e = v − θ′u."""
        return self.outcome - self.treatment.dot(params)

    def weighted(self, values: Floats) -> Floats:
        """Multiply each row of an (n, d) array by its weight."""
        return values if self.weights is None else values * self.weights[:, None]
