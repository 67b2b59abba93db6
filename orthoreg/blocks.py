"""Rows as a sequence of blocks: one in memory, or one per Dask partition.

Every step of a fit is a function of a block, or a sum over blocks. So the two
backends run the same code, and give the same numbers and notes.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import reduce
from typing import Any, Protocol, TypeVar

import numpy as np
from scipy import sparse

from orthoreg.saved import record

T = TypeVar("T", covariant=True)
U = TypeVar("U")
RUN = 2**16  # rows, whose columns are worked on within the cache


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

    def total(self) -> Any:
        """Add up blocks that are arrays of one shape."""
        return self.reduce(np.array)

    def gather(self) -> T:
        """Bring the rows together as one block; see `concatenate`."""
        return self.reduce(lambda block: block, concatenate)

    def keep(self) -> "Blocks[T]":
        """Hold the blocks, which Dask would otherwise compute again in each pass."""

    def beside(self, values: Sequence[U]) -> "Blocks[U]":
        """Give one value to each block, to pass to `map`."""

    def first(self, count: int) -> "Blocks[T]":
        """Give the first blocks only."""


@record("in_memory")
@dataclass(frozen=True)
class InMemory(Blocks[T]):
    """Rows that are one block."""

    rows: T

    def map(self, function: Callable[..., U], *others: Any) -> Blocks[U]:
        """Apply `function` now."""
        return InMemory(function(self.rows, *(other.rows for other in others)))

    def reduce(
        self, function: Callable[[T], U], merge: Callable[[U, U], U] = operator.add
    ) -> U:
        """Apply `function` to the block."""
        return function(self.rows)

    def keep(self) -> Blocks[T]:
        """Give the same block."""
        return self

    def beside(self, values: Sequence[U]) -> Blocks[U]:
        """Give the one value."""
        return InMemory(values[0])

    def first(self, count: int) -> Blocks[T]:
        """Give the same block."""
        return self


@dataclass(frozen=True)
class Runs(Blocks[T]):
    """Rows in memory as short runs, which each pass computes anew, as Dask does."""

    run: Callable[[int], T]
    count: int

    def map(self, function: Callable[..., U], *others: Any) -> Blocks[U]:
        """Apply `function` when a run is read."""
        every = self, *others
        return Runs(lambda i: function(*(x.run(i) for x in every)), self.count)

    def reduce(
        self, function: Callable[[T], U], merge: Callable[[U, U], U] = operator.add
    ) -> U:
        """Apply `function` to one run at a time."""
        return reduce(merge, (function(self.run(i)) for i in range(self.count)))

    def keep(self) -> Blocks[T]:
        """Keep nothing, since memory is what runs are to save."""
        return self

    def beside(self, values: Sequence[U]) -> Blocks[U]:
        """Give one value to each run."""
        return Runs(values.__getitem__, self.count)

    def first(self, count: int) -> Blocks[T]:
        """Give the first runs."""
        return Runs(self.run, min(count, self.count))


def as_runs(blocks: Blocks[Any], nobs: int, size: int) -> Blocks[Any]:
    """Read `nobs` rows in memory as runs of a `size`, so that passes need no copies."""
    if not isinstance(blocks, InMemory) or nobs <= 4 * size:
        return blocks
    rows = blocks.rows
    return Runs(lambda i: rows.take(slice(i * size, (i + 1) * size)), -(-nobs // size))


def add_each(left: Any, right: Any) -> Any:
    """Merge two tuples or lists of sums."""
    return type(left)(a + b for a, b in zip(left, right, strict=True))


def concatenate(top: Any, bottom: Any) -> Any:
    """Merge two blocks by appending the rows of every array in them."""
    if isinstance(top, np.ndarray):
        return np.asfortranarray(np.concatenate([top, bottom]))
    if sparse.issparse(top):
        return sparse.vstack([top, bottom], "csr")
    if isinstance(top, tuple) and len(top) == len(bottom):
        return tuple(map(concatenate, top, bottom))
    if isinstance(top, dict):
        return {key: concatenate(top[key], bottom[key]) for key in top}
    if is_dataclass(top) and not isinstance(top, type):
        names = [field.name for field in fields(top)]
        joined = {x: concatenate(getattr(top, x), getattr(bottom, x)) for x in names}
        return replace(top, **joined)
    return top
