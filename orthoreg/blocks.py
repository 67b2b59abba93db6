"""Rows as a sequence of blocks: one in memory, or one per Dask partition.

Every step of a fit is a function of a block, or a sum over blocks. So the two
backends run the same code, and give the same numbers and notes.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from orthoreg.saved import record

T = TypeVar("T", covariant=True)
U = TypeVar("U")


class Blocks(Protocol[T]):
    """All the rows, wherever they are. A block may be empty.

    On Dask the functions run on the workers, so they must not close over the rows.
    """

    def map(self, function: Callable[..., U], *others: "Blocks[Any]") -> "Blocks[U]":
        """Apply `function` to each block, and to the same rows of `others`."""

    def reduce(
        self, function: Callable[[T], U], merge: Callable[[U, U], U] = operator.add
    ) -> U:
        """Apply `function` to each block, and merge the results in order."""

    def keep(self) -> "Blocks[T]":
        """Hold the blocks, which Dask would otherwise compute again in each pass."""


@record("in_memory")
@dataclass(frozen=True)
class InMemory(Generic[T]):
    """Rows that are one block."""

    rows: T

    def map(self, function: Callable[..., U], *others: Any) -> "InMemory[U]":
        """Apply `function` now."""
        return InMemory(function(self.rows, *(other.rows for other in others)))

    def reduce(
        self, function: Callable[[T], U], merge: Callable[[U, U], U] = operator.add
    ) -> U:
        """Apply `function` to the block."""
        return function(self.rows)

    def keep(self) -> "InMemory[T]":
        """Give the same block."""
        return self


def add_each(left: Any, right: Any) -> Any:
    """Merge two tuples or lists of sums."""
    return type(left)(a + b for a, b in zip(left, right, strict=True))
