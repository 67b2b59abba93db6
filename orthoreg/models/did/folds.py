"""The folds of `did`, which hold out whole units.

To hold out all the copies of a unit with a frequency weight would bias what is learnt
about it, however many they are. So it is cut into a piece for each fold, and no more.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Ints
from orthoreg.crossfit.checks import MIN_ROWS
from orthoreg.crossfit.folds import is_count
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError
from orthoreg.models.did.cohorts import Cohorts

_CLUSTERS = 5  # a way with fewer than the default's folds does not shape them


def units_to_split(cohorts: Cohorts) -> Design:
    """Give a row per unit, with the clusters that the folds keep whole."""
    units = cohorts.units
    if units.nobs < MIN_ROWS:
        raise DataError(
            f"There are {units.nobs} usable units, and did needs {MIN_ROWS}, as it "
            "learns the noise from how units differ. Add untreated units."
        )
    ways = tuple(way for way in units.clusters if len(way.levels) >= _CLUSTERS)
    return replace(units, clusters=ways or (cohorts.rows.panel[0].take(cohorts.first),))


def folds_of_units(cohorts: Cohorts, folds: Any, unit: Ints) -> tuple[Cohorts, Any]:
    """Turn ``fit``'s `folds` into those of units, which may have to be cut up.

    Labels come by row, as does each row's `unit`.
    """
    rows = cohorts.rows
    if isinstance(folds, np.ndarray):
        labels = pd.factorize(folds, sort=True)[0]
        folds = labels[np.unique(unit, return_index=True)[1]]
        if (split := np.bincount(unit, labels != folds[unit]) > 0).any():
            raise DataError(
                f"The folds split the rows of {cohorts.named(split)}. did holds out "
                "whole units: give all of a unit's rows the same label."
            )
    if rows.frequencies is None:
        return cohorts, folds
    independent = all(way.name == rows.panel[0].name for way in rows.clusters)
    deals = independent and bool(rows.names.controls) and is_count(folds) and folds > 1
    pieces = folds if deals else 1
    if np.minimum(cohorts.counts, pieces).sum() < MIN_ROWS:  # few, but each is many
        pieces *= MIN_ROWS
    cohorts, origin = _in_pieces(cohorts, pieces)
    if isinstance(folds, np.ndarray):
        return cohorts, folds[origin]
    return cohorts, Dealer(origin, folds) if deals else folds


def _in_pieces(cohorts: Cohorts, most: int) -> tuple[Cohorts, Ints]:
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
    return Cohorts.of(rows, cohorts.rules, cohorts.left_out), origin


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
        places = rng.permutation(self.origin[-1] + 1)[self.origin]
        folds = np.argsort(np.argsort(places, kind="stable")) % self.n_splits
        for fold in range(self.n_splits):
            yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
