"""Units with frequency weights, dealt over the folds.

To hold out all the copies of a history at once would bias what is learnt about it,
however many they are. So a unit is cut into a piece for each fold, and no more.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orthoreg._typing import Ints
from orthoreg.design import Factor
from orthoreg.models.did.cohorts import Cohorts


def in_pieces(cohorts: Cohorts, most: int) -> tuple[Cohorts, Ints]:
    """Share each unit's count among at most so many units; also give their origins."""
    rows, counts = cohorts.rows, cohorts.counts.astype(np.int64)
    unit, time = rows.panel
    sizes = np.minimum(counts, most)
    origin, place = _repeated(sizes)
    share, rest = np.divmod(counts[origin], sizes[origin])
    at, piece = _repeated(sizes[unit.codes])
    codes = (sizes.cumsum() - sizes)[unit.codes[at]] + piece
    pieces, rows = Factor(unit.name, codes, unit.levels[origin]), rows.take(at)
    frequencies = 1.0 * (share + (place < rest))[codes]
    rows = replace(
        rows,
        frequencies=frequencies,
        weights=rows.row_weights / rows.counts * frequencies,
        panel=(pieces, time.take(at)),
        clusters=tuple(pieces if x.name == unit.name else x for x in rows.clusters),
    )
    return Cohorts.of(rows, cohorts.control, cohorts.left_out), origin


def _repeated(times: Ints) -> tuple[Ints, Ints]:
    """Repeat each position so many `times`, and number its repeats from zero."""
    at = np.repeat(np.arange(len(times)), times)
    return at, np.arange(len(at)) - (times.cumsum() - times)[at]


@dataclass
class Dealer:
    """A splitter that puts the pieces of one unit in different folds."""

    origin: Ints  # of each piece, in rising order
    n_splits: int
    random_state: int | None = None

    def get_n_splits(self, *data: Any) -> int:
        """Give the number of folds."""
        return self.n_splits

    def split(self, *data: Any) -> Iterator[tuple[Ints, Ints]]:
        """Shuffle the units, and deal their pieces to the folds in turn."""
        rng = np.random.default_rng(self.random_state)
        order = np.argsort(
            rng.permutation(self.origin[-1] + 1)[self.origin], kind="stable"
        )
        folds = np.argsort(order) % self.n_splits
        for fold in range(self.n_splits):
            yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
