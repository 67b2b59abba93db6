"""The units that each cell compares. A cell is one cohort in one period."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.design import Design, Factor
from orthoreg.errors import IdentificationError
from orthoreg.formula.diagnose import some
from orthoreg.models.did.cohorts import Cohorts
from orthoreg.models.did.regression import labels_of
from orthoreg.notes import Note, listing


@dataclass(frozen=True)
class Comparison:
    """The cells of one cohort that compare the same two sets of units."""

    cohort: int  # the period of adoption
    base: int  # the period from which changes are taken
    periods: Ints
    treated: Ints  # those that have a counterpart
    unmatched: Ints  # the other treated units

    @property
    def after(self) -> Bools:
        """Which cells lie from adoption on."""
        return self.periods >= self.cohort


@dataclass(frozen=True)
class Cells:
    """Every cell that has treated units, and untreated ones in at least two clusters.

    They are in the order of `comparisons`, and so by cohort.
    """

    cohorts: Cohorts
    comparisons: list[Comparison]
    # The treated rows whose group has no untreated unit, and those groups by control.
    n_unmatched: int
    lone_levels: dict[str, dict[Any, None]]

    @classmethod
    def of(cls, cohorts: Cohorts) -> "Cells":
        """Find the comparisons; refuse a panel in which too little can be compared."""
        cohorts.check_clusters()
        found: list[Comparison] = []
        lone: dict[str, dict[Any, None]] = {}
        n_unmatched = 0
        for g in np.unique(cohorts.adopts[cohorts.dated]).tolist():
            own = list(_comparisons(cohorts, g, lone))
            n_unmatched += sum(_rows_after(cohorts, x, x.unmatched) for x in own)
            own = [one for one in own if len(one.treated)]
            if any(one.after.any() for one in own):
                found += own
        cells = cls(cohorts, found, n_unmatched, lone)
        cells._check()
        return cells

    def _check(self) -> None:
        cohorts = self.cohorts
        name, ever = cohorts.rows.names.treatments[0], cohorts.ever
        if not ever.any():
            raise cohorts.unidentified(f"{name} is 0 in every row, so no unit adopts.")
        if self.n_unmatched > sum(map(self.rows_after, self.comparisons)):
            raise IdentificationError(
                f"{self._unmatched_text} That is most of them. Leave that control "
                "out, and pass it as cluster= if adoption is mostly set by it; or keep "
                "its other levels with subset=."
            )
        if self.comparisons:
            return
        why = (
            "did needs other units, in at least two clusters, that are still untreated "
            "when these adopt"
        )
        if cohorts.rules.control == "never" and ever.all():
            why = 'every unit adopts. With control="not_yet", later adopters serve'
        raise cohorts.unidentified(
            f"There is no comparison group for {cohorts.named(ever)}: {why}."
        )

    def untreated(self, one: Comparison) -> Ints:
        """List a comparison's untreated units. To hold them all would take too much."""
        seen = self.cohorts.seen[one.base] & self.cohorts.seen[one.periods[0]]
        last = max(one.periods[0], one.base)
        return np.flatnonzero(seen & self.cohorts.untreated(last, one.cohort))

    def rows_after(self, one: Comparison) -> int:
        """Count a comparison's treated rows from adoption on."""
        return _rows_after(self.cohorts, one, one.treated)

    @cached_property
    def estimated(self) -> list[int]:
        """The cohorts that have an effect."""
        return sorted({one.cohort for one in self.comparisons})

    @cached_property
    def lack_base(self) -> Bools:
        """Which units have a cohort, and no row in its base period."""
        cohorts, found = self.cohorts, np.zeros(len(self.cohorts.adopts), dtype=bool)
        for g, base in {one.cohort: one.base for one in self.comparisons}.items():
            found |= cohorts.members(g) & ~cohorts.seen[base]
        return found

    @cached_property
    def period(self) -> Ints:
        """Each cell's period."""
        return np.concatenate([one.periods for one in self.comparisons])

    @cached_property
    def cohort(self) -> Ints:
        """Each cell's period of adoption."""
        return self.by_cell([one.cohort for one in self.comparisons])

    @cached_property
    def base(self) -> Ints:
        """Each cell's base period."""
        return self.by_cell([one.base for one in self.comparisons])

    def by_cell(self, values: list[Any]) -> np.ndarray:
        """Repeat each comparison's value for its cells."""
        return np.repeat(values, [len(one.periods) for one in self.comparisons])

    @cached_property
    def mass(self) -> sparse.csr_array:
        """The weight that each unit gives to each cell in a mean of cells.

        A unit whose date of adoption lies in a gap is spread over the cohorts that it
        could belong to. Otherwise gaps would tilt the means towards short exposures.
        """
        cohorts = self.cohorts
        adopts, weights = cohorts.adopts, cohorts.units.row_weights
        if cohorts.rules.poisson:  # a total is over the units that are compared
            each = ((x.treated, len(x.periods)) for x in self.comparisons)
            own = [(at, np.tile(weights[at], (count, 1))) for at, count in each]
            return stacked(own, len(adopts))
        sizes = np.bincount(adopts, weights * cohorts.dated)
        reached = np.cumsum(sizes)
        possible = reached[adopts] - reached[cohorts.last_untreated]
        placed, candidates = cohorts.ever & (possible > 0), {}
        for g in self.estimated:
            could = placed & (cohorts.last_untreated < g) & (g <= adopts)
            candidates[g] = np.flatnonzero(could)
        parts = []
        for one in self.comparisons:
            units = np.setdiff1d(candidates[one.cohort], one.unmatched, True)
            mass = weights[units] * sizes[one.cohort] / possible[units]
            parts.append((units, cohorts.seen[np.ix_(one.periods, units)] * mass))
        return stacked(parts, len(adopts))

    @property
    def _unmatched_text(self) -> str:
        where = [f"{name} is {some(list(x))}" for name, x in self.lone_levels.items()]
        return (
            f"{self.n_unmatched:,} treated rows have no untreated counterpart: there "
            f"is none where {', or where '.join(where[:3])}."
        )

    def notes(self) -> list[Note]:
        """Say which base periods moved, and which treated rows are in no cell."""
        cohorts, labels, notes = self.cohorts, self.cohorts.labels, []
        for g, base in {one.cohort: one.base for one in self.comparisons}.items():
            if base < (usual := cohorts.onset[g] - 1):
                text = (
                    f"Rows are lacking in {labels[usual]}, so for the units first seen "
                    f"treated in {labels[g]}, changes are from {labels[base]}."
                )
                notes.append(Note(text))
        left = cohorts.seen & cohorts.dated
        left &= np.arange(len(labels))[:, None] >= cohorts.adopts
        total = cohorts.count(left)
        left &= ~self.lack_base
        for one in self.comparisons:
            left[np.ix_(one.periods, one.treated)] = False
        if (count := cohorts.count(left)) > self.n_unmatched:
            when = [labels[t] for t in np.flatnonzero(left.any(axis=1))]
            text = (
                f"{count:,} of the {total:,} treated rows, in {listing(when, 4)}, have "
                "too few untreated units to be compared with. They are left out of the "
                "effect."
            )
            notes.append(Note(text))
        if self.n_unmatched:
            text = "The effect is that on the other treated rows."
            notes.append(Note(f"{self._unmatched_text} {text}", warning=True))
        return notes


def _comparisons(
    cohorts: Cohorts, cohort: int, lone: dict[str, dict[Any, None]]
) -> Iterator[Comparison]:
    """Yield a cohort's comparisons, and add groups with no untreated unit to `lone`."""
    members, base = cohorts.members(cohort), cohorts.base(cohort)
    alike: dict[bytes, tuple[Bools, list[int]]] = {}
    for t in (*range(base), *range(cohorts.onset[cohort], len(cohorts.periods))):
        both = cohorts.seen[t] & cohorts.seen[base]
        used = both & (members | cohorts.untreated(max(t, base), cohort))
        alike.setdefault(used.tobytes(), (used, []))[1].append(t)
    groups = _groups_of(cohorts.before(cohort))
    for used, periods in alike.values():
        treated, others = (np.flatnonzero(used & x) for x in (members, ~members))
        if not cohorts.span_clusters(others):
            continue
        unmatched = np.zeros(len(treated), dtype=bool)
        for group in groups:
            codes = group.codes[treated]
            alone = ~np.isin(codes, group.codes[others])
            if periods[-1] >= cohort and alone.any():
                levels = dict.fromkeys(group.levels[np.unique(codes[alone])])
                lone.setdefault(group.name, {}).update(levels)
            unmatched |= alone
        arms = treated[~unmatched], treated[unmatched]
        yield Comparison(cohort, base, np.array(periods), *arms)


def _groups_of(design: Design) -> list[Factor]:
    """List the labels, and the controls that have two values, as a dummy does."""
    found, coded = labels_of(design), {x.name for x in design.categories}
    for term in design.names.control_terms:
        if term.name not in coded and term.start + 1 == term.stop:
            x = design.control_columns(np.array([term.start]))[:, 0]
            if np.isin(x, ends := pd.Index([x.min(), x.max()])).all():
                found.append(Factor(term.name, 1 * (x > ends[0]), ends))
    return found


def _rows_after(cohorts: Cohorts, one: Comparison, units: Ints) -> int:
    return int(cohorts.sizes[np.ix_(one.periods[one.after], units)].sum())


def stacked(parts: list[tuple[Ints, Floats]], width: int) -> sparse.csr_array:
    """Stack blocks of rows, each given as its columns and their values."""
    columns = np.concatenate([np.tile(at, len(rows)) for at, rows in parts])
    values = np.concatenate([rows.ravel() for _, rows in parts])
    lengths = np.repeat([len(at) for at, _ in parts], [len(rows) for _, rows in parts])
    ends = np.r_[0, lengths.cumsum()]
    return sparse.csr_array((values, columns, ends), (len(lengths), width))
