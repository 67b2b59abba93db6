"""A panel as units by periods, and the units that each cell compares."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError, IdentificationError, OrthoregError
from orthoreg.formula.diagnose import show, some
from orthoreg.notes import Note, listing

_MAX_SIZE = 2e8  # units times periods, and units times cells
_MAX_SKIP = 5  # periods; a longer jump may be a code's, as from 201912 to 202001


@dataclass(frozen=True)
class Comparison:
    """The cells of one cohort that compare the same two sets of units."""

    cohort: int  # the period of adoption; changes are from the one before it
    periods: Ints
    treated: Ints
    untreated: Ints


@dataclass(frozen=True)
class Cohorts:
    """The units that are seen before adoption. Periods are counted from 0."""

    rows: Design  # a row per unit and period, as given
    control: str
    at: Ints  # (periods, units): the row, or -1
    adopts: Ints  # the first period seen treated; the number of periods if never
    last_untreated: Ints

    @classmethod
    def of(cls, rows: Design, control: str) -> "Cohorts":
        """Check a design with a panel, and lay it out."""
        if len(rows.clusters) > 1:
            raise OrthoregError(
                "did clusters one way, by the unit or by something coarser, and not by "
                f"both {' and '.join(way.name for way in rows.clusters)}."
            )
        unit, time = panel = tuple(map(_compact, rows.panel))
        clusters = tuple(map(_compact, rows.clusters)) or (unit,)
        rows = replace(rows, panel=panel, clusters=clusters)
        name, values = rows.names.treatments[0], rows.treatment[:, 0]
        if len(other := values[(values != 0) & (values != 1)]):
            raise DataError(
                f"did needs a treatment that is 0 before adoption and 1 from then on, "
                f"and {name} also has {some(np.unique(other), 3)}. If it is the date "
                f"of adoption, make a column that is 1 once {time.name} reaches it."
            )
        shape = len(time.levels), len(unit.levels)
        _check_size(shape[1], shape[0], "periods")
        at = np.full(shape, -1)
        at[time.codes, unit.codes] = np.arange(rows.nobs)
        on, off = ((at >= 0) & (values[at] == x) for x in (1, 0))
        period = np.arange(shape[0])[:, None]
        adopts = np.where(on, period, shape[0]).min(axis=0)
        last = np.where(off, period, -1).max(axis=0)
        self = cls(rows, control, at, adopts, last)
        if (last > adopts).any() and not (on[1:] & np.cumsum(off, 0, bool)[:-1]).any():
            raise DataError(
                f"{name} goes from 1 to 0 for {self.named(last > adopts)}, and never "
                "from 0 to 1. did needs a treatment that is 1 from adoption on, and of "
                "two labels it takes the later in order as 1. If it is the wrong way "
                "round, say which is treated, as in treat(status == 'after')."
            )
        if (last > adopts).any():
            raise DataError(
                f"{name} switches off again for {self.named(last > adopts)}. did needs "
                "a treatment that is 1 from adoption on. Drop those units, or their "
                "rows from the switch on, or estimate the effect of ever adopting."
            )
        if not (always := last < 0).any():
            self._check_comparisons()
            return self
        if not (adopts[~always] < shape[0]).any():
            raise IdentificationError(
                f"No unit is seen both before and after adoption: {name} is always 1 "
                f"for {self.named(always)}. It must be 0 until a unit adopts."
                + self._dropped()
            )
        text = (
            f"{name} is 1 in every row of {self.named(always)}. With no period "
            "before adoption, such units are left out."
        )
        if suspect := bool(always.mean() > 0.25 and (adopts < shape[0]).all()):
            text += (
                " No unit is 0 in every row. If a date of adoption such as 0 stands "
                f"for never, make {name} 0 for those units."
            )
        kept, note = rows.take(np.flatnonzero(~always[unit.codes])), Note(text, suspect)
        return cls.of(replace(kept, notes=(*rows.notes, note)), control)

    def _dropped(self) -> str:
        """Recall the incomplete rows, whose loss may be why nothing can be compared."""
        texts = [x.text for x in self.rows.notes if "missing values" in x.text]
        remedy = "A control is needed in every row: repeat a unit's earlier value."
        return f" {texts[0]} {remedy}" if texts else ""

    def _check_comparisons(self) -> None:
        name, ever = self.rows.names.treatments[0], self.adopts < len(self.periods)
        (cluster,) = self.rows.clusters
        moves = (cluster.codes[self.at] != cluster.codes[self.first]) & self.seen
        if moves.any():
            raise DataError(
                f"did compares each unit with its own past, so a unit must stay in one "
                f"cluster, and {cluster.name} changes for {self.named(moves.any(0))}. "
                "Cluster by the unit, or by something coarser."
            )
        if not ever.any():
            raise IdentificationError(
                f"{name} is 0 in every row, so no unit adopts.{self._dropped()}"
            )
        if self.comparisons:
            return
        why = (
            "did needs other units, in at least two clusters, that are still untreated "
            "when these adopt"
        )
        if self.control == "never" and ever.all():
            why = 'every unit adopts. With control="not_yet", later adopters serve'
        elif not self.dated.any():
            why = "none of them has a row in the period just before it adopts"
        raise IdentificationError(
            f"There is no comparison group for {self.named(ever)}: {why}."
            + self._dropped()
        )

    def named(self, units: Bools) -> str:
        """List some units, for a message."""
        unit = self.rows.panel[0]
        return f"{unit.name} {some(unit.levels[units])}"

    @property
    def periods(self) -> pd.Index:
        """The times in the data, in order."""
        return self.rows.panel[1].levels

    @cached_property
    def labels(self) -> list[str]:
        """The periods as text. Dates at midnight show no time."""
        numeric = self.periods.dtype.kind == "f"
        return list(map(show, self.periods) if numeric else self.periods.astype(str))

    @cached_property
    def _gaps(self) -> Floats:
        """The distances between the times, in periods; a weekend counts for none."""
        times = self.periods
        if isinstance(times, pd.DatetimeIndex) and times.day_of_week.max() < 5:
            days = times.tz_localize(None).to_numpy("datetime64[D]")
            if (gaps := np.busday_count(days[:-1], days[1:])).min() == 1:
                return 1.0 * gaps
        gaps = np.diff(times if times.dtype.kind in "iuf" else times.astype(np.int64))
        return gaps / gaps[gaps < 1.2 * gaps.min()].mean()  # months differ in length

    @cached_property
    def clock(self) -> Ints:
        """Each period's place in time, which counts absent periods if it is clear."""
        whole = self._gaps.round()
        clear = np.abs(self._gaps - whole).max() < 0.2 and whole.max() <= _MAX_SKIP
        return np.cumsum([0, *(whole if clear else np.ones_like(whole))]).astype(int)

    @cached_property
    def seen(self) -> Bools:
        """Which periods and units have a row."""
        return self.at >= 0

    @cached_property
    def first(self) -> Ints:
        """Each unit's first row."""
        return self.at[self.seen.argmax(axis=0), np.arange(len(self.adopts))]

    @cached_property
    def outcomes(self) -> Floats:
        """The outcome by period and unit; NaN without a row."""
        return np.where(self.seen, self.rows.outcome[self.at], np.nan)

    @cached_property
    def dated(self) -> Bools:
        """Which units adopt at a known date, as no gap comes just before it."""
        ever = self.adopts < len(self.periods)
        return ever & (self.adopts == self.last_untreated + 1)

    def members(self, cohort: int) -> Bools:
        """Mark the units that adopt in a period."""
        return self.dated & (self.adopts == cohort)

    def untreated(self, period: int) -> Bools:
        """Mark the units that can be compared with, up to a period."""
        still = self.last_untreated >= period
        never = self.adopts == len(self.periods)
        return still & never if self.control == "never" else still

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The cells that have treated units, and others in at least two clusters."""
        clusters, found = self.rows.clusters[0].codes[self.first], []
        cohorts = np.unique(self.adopts[self.dated]).tolist()
        _check_size(len(clusters), len(cohorts) * (len(self.periods) - 1), "cells")
        for g in cohorts:
            members = self.members(g)
            alike: dict[bytes, tuple[Bools, list[int]]] = {}
            for t in np.delete(np.arange(len(self.periods)), g - 1).tolist():
                both = self.seen[t] & self.seen[g - 1]
                used = both & (members | self.untreated(max(t, g)))
                alike.setdefault(used.tobytes(), (used, []))[1].append(t)
            own = []
            for used, periods in alike.values():
                arms = np.flatnonzero(used & members), np.flatnonzero(used & ~members)
                if all(map(len, arms)) and np.ptp(clusters[arms[1]]):
                    own.append(Comparison(g, np.array(periods), *arms))
            if any(one.periods.max() >= g for one in own):
                found += own
        return found

    @cached_property
    def estimated(self) -> list[int]:
        """The cohorts that have an effect."""
        return sorted({one.cohort for one in self.comparisons})

    @cached_property
    def varying(self) -> bool:
        """Whether some unit's controls change before it adopts."""
        rows, first = self.rows, self.first[self.rows.panel[0].codes]
        before = rows.treatment[:, 0] == 0
        if any(((x != x[first]) & before).any() for x in rows.dense.T):
            return True
        if rows.sparse is None:
            return False
        return bool((rows.sparse[before] != rows.sparse[first[before]]).nnz)

    @cached_property
    def units(self) -> Design:
        """A row per unit, for the folds and the checks on the controls.

        Its outcome is the unit's whole change, and its treatment marks the units that
        adopt before the last group.
        """
        n, design = len(self.adopts), self.rows.take(self.first)
        change = self.rows.outcome[self._latest(len(self.periods))] - design.outcome
        targets = np.array([change, self.adopts < self.adopts.max()]).T
        design = replace(design, positions=np.arange(n), n_given=n)
        return replace(design, targets=targets, panel=())

    def before(self, cohort: int) -> Design:
        """Give `units` with the controls of the period before a cohort adopts."""
        if not self.varying:
            return self.units
        then = self.rows.take(self._latest(cohort))
        return replace(self.units, dense=then.dense, sparse=then.sparse)

    def _latest(self, period: int) -> Ints:
        """Give each unit's last row before a period, or else its first."""
        back = self.seen[period - 1 :: -1].argmax(axis=0)
        rows = self.at[period - 1 - back, np.arange(len(back))]
        return np.where(rows < 0, self.first, rows)

    def notes(self) -> list[Note]:
        """Say what was left out, and how the rows were read."""
        rows, texts = self.rows, []
        ever = self.adopts < len(self.periods)
        if (undated := ever & ~self.dated).any():
            texts.append(
                "A gap in the rows hides the date of adoption for "
                f"{self.named(undated)}. Their later changes are not used."
            )
        if self._gaps[t := self._gaps.argmax()] > 1.2:
            counted = self.clock[-1] >= len(self.periods)
            what = "the absent periods too" if counted else "only the times in the data"
            texts.append(
                f"{rows.panel[1].name} skips from {self.labels[t]} to "
                f"{self.labels[t + 1]}. Event time counts {what}, and a unit is taken "
                "to adopt when it is first seen treated."
            )
        left = self.seen & self.dated
        left &= np.arange(len(self.periods))[:, None] >= self.adopts
        total = left.sum()
        for one in self.comparisons:
            left[np.ix_(one.periods, one.treated)] = False
        if left.any():
            when = [self.labels[t] for t in np.flatnonzero(left.any(axis=1))]
            texts.append(
                f"{left.sum():,} of the {total:,} treated rows, in {listing(when, 4)}, "
                "have fewer than two untreated clusters to be compared with. They are "
                "left out of the effect."
            )
        first = self.first[rows.panel[0].codes]
        if rows.weights is not None and (rows.weights != rows.weights[first]).any():
            texts.append(
                f"{rows.names.weights} changes over time. Each unit has the weight of "
                "its first period."
            )
        if self.varying:
            texts.append("Controls are taken from the period before a cohort adopts.")
        return [Note(text) for text in texts]


def _compact(factor: Factor) -> Factor:
    """Drop the levels that have no rows."""
    used = np.bincount(factor.codes, minlength=len(factor.levels)) > 0
    if used.all():
        return factor
    return Factor(factor.name, (np.cumsum(used) - 1)[factor.codes], factor.levels[used])


def _check_size(units: int, count: int, what: str) -> None:
    if units * count > _MAX_SIZE:
        raise DataError(
            f"{units:,} units by {count:,} {what} are more than the "
            f"{_MAX_SIZE / 1e6:.0f} million that did can hold. Use longer periods, "
            "such as months for days, or a sample of the units."
        )
