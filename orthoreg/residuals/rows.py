"""Blocks of residuals: one in memory, or one per Dask partition."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from orthoreg._typing import Floats, Ints
from orthoreg.saved import record

T = TypeVar("T")


@record("rows")
@dataclass(frozen=True)
class Rows:
    """One block of cross-fitted residuals. It may be empty."""

    outcome: Floats  # v, shape (n,)
    treatment: Floats  # u, shape (n, k)
    instrument: Floats  # shape (n, m); m may be 0
    weights: Floats | None = None
    clusters: tuple[Ints, ...] = ()  # codes, the same in every block
    # Per-row values that the moment asked for, by the key of its request.
    columns: dict[str, Floats] = field(default_factory=dict)
    # In a probe only: the strongest controls, and the absorbed effects' codes.
    controls: Floats | None = None
    absorbed: tuple[Ints, ...] = ()

    def error(self, params: Floats) -> Floats:
        """Give the structural residual e = v − θ′u."""
        return self.outcome - self.treatment.dot(params)

    def weighted(self, values: Floats) -> Floats:
        """Multiply each row of an (n, d) array by its weight."""
        return values if self.weights is None else values * self.weights[:, None]


class Blocks(Protocol):
    """All the rows of a sample, wherever they are."""

    def reduce(self, function: Callable[[Rows], T], merge: Callable[[T, T], T]) -> T:
        """Apply `function` to every block, and merge the results."""


@record("in_memory")
@dataclass(frozen=True)
class InMemory:
    """A sample that is one block."""

    rows: Rows

    def reduce(self, function: Callable[[Rows], T], merge: Callable[[T, T], T]) -> T:
        """Apply `function` to the block."""
        return function(self.rows)
