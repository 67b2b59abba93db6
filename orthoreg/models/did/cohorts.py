"""A panel as periods by units, with each unit's date of adoption."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.crossfit.groups import is_nested
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError, IdentificationError
from orthoreg.formula.diagnose import show, some
from orthoreg.models.did.clock import MAX_SKIP, clock, gaps
from orthoreg.notes import Note

MAX_NUMBERS = 2e8  # in one array
ROWS = "rows"  # in Design.columns, how many people a survey's mean is of


class Rules(NamedTuple):
    """The options of `did`."""

    control: str = "not_yet"
    anticipation: int = 0
    poisson: bool = False


class LeftOut(NamedTuple):
    """Something that the fit does not use, and why."""

    text: str
    reason: str = ""  # in the summary's table, if it is rows
    rows: int = 0
    units: int = 0


@dataclass(frozen=True)
class Cohorts:
    """The units that are seen before adoption. Periods are counted from 0."""

    rows: Design  # a row per unit and period, as given
    rules: Rules
    at: Ints  # (periods, units): the row, or -1
    adopts: Ints  # the period; the number of periods if never
    dated: Bools  # it adopts, and has a cohort; see `_dates`
    last_untreated: Ints
    left_out: tuple[LeftOut, ...] = ()

    @classmethod
    def of(
        cls, rows: Design, rules: Rules, left_out: Sequence[LeftOut] = ()
    ) -> "Cohorts":
        """Check a design with a panel, and lay it out."""
        unit, time = panel = tuple(map(_compact, rows.panel))
        clusters = tuple(map(_compact, rows.clusters)) or (unit,)
        rows = replace(rows, panel=panel, clusters=clusters)
        if (stray := _stray(time, rows.counts)).any():
            text = (
                f"Hardly any unit has a row where {time.name} is "
                f"{some(time.levels[stray])}, so those rows are left out."
            )
            reason = "a time that hardly any unit has"
            rows, lost = _keep(rows, ~stray[time.codes], Note(text), reason)
            return cls.of(rows, rules, (*left_out, lost))
        name, values = rows.names.treatments[0], rows.treatment[:, 0]
        if len(other := values[(values != 0) & (values != 1)]):
            raise DataError(
                f"did needs a treatment that is 0 before adoption and 1 from then on, "
                f"and {name} also has {some(np.unique(other), 3)}. If it is the date "
                f"of adoption, make a column that is 1 once {time.name} reaches it."
            )
        at = _layout(unit, time)
        on, off = ((at >= 0) & (values[at] == x) for x in (1, 0))
        period = np.arange(len(at))[:, None]
        adopts = np.where(on, period, len(at)).min(axis=0)
        last = np.where(off, period, -1).max(axis=0)
        self = cls(
            rows, rules, at, *_dates(adopts, last, len(at)), last, tuple(left_out)
        )
        self._check_lasting(on, off, last > adopts)
        self._check_counts()
        return self._without_always_treated()

    def _check_lasting(self, on: Bools, off: Bools, ends: Bools) -> None:
        """Refuse a treatment that is `on` in a period and `off` in a later one."""
        name = self.rows.names.treatments[0]
        if not ends.any():
            return
        if not (on[1:] & np.cumsum(off, 0, bool)[:-1]).any():
            raise DataError(
                f"{name} goes from 1 to 0 for {self.named(ends)}, and never "
                "from 0 to 1. did needs a treatment that is 1 from adoption on, and of "
                "two labels it takes the later in order as 1. If it is the wrong way "
                "round, say which is treated, as in treat(status == 'after')."
            )
        raise DataError(
            f"{name} switches off again for {self.named(ends)}. did needs "
            "a treatment that is 1 from adoption on. Drop those units, or their "
            "rows from the switch on, or estimate the effect of ever adopting."
        )

    def _check_counts(self) -> None:
        """Refuse frequency weights that do not count whole histories."""
        counts = self.rows.frequencies
        if counts is not None and (moves := self.changing(counts)).any():
            raise DataError(
                "In did, freq_weights count the units that share a whole history, and "
                f"they change over time for {self.named(moves)}. Such counts do not "
                "say which rows are of the same unit. For sizes such as population, "
                "use weights=."
            )

    def _without_always_treated(self) -> "Cohorts":
        name, always = self.rows.names.treatments[0], self.clean.sum(axis=0) == 0
        if not always.any():
            return self
        early = (self.last_untreated >= 0) & always
        ahead = f"anticipation={self.rules.anticipation}"
        if early.any() and not self.ever[~always].any():
            raise self.unidentified(
                f"With {ahead}, no unit that adopts is seen before it may react. Allow "
                "for fewer periods, or add earlier ones."
            )
        if not self.ever[~always].any():
            raise self.unidentified(
                f"No unit is seen both before and after adoption: {name} is always 1 "
                f"for {self.named(always)}. It must be 0 until a unit adopts."
            )
        text = (
            f"{name} is 1 in every row of {self.named(always)}. With no period "
            "before adoption, such units are left out."
        )
        if early.any():
            text = (
                f"With {ahead}, {self.named(always)} has no period before it may react "
                "to adoption. Such units are left out."
            )
        many = np.average(always, weights=self.counts) > 0.25
        if suspect := bool(many and self.ever.all()):
            text += (
                " No unit is 0 in every row. If a date of adoption such as 0 stands "
                f"for never, make {name} 0 for those units."
            )
        kept = ~always[self.rows.panel[0].codes]
        reason = f"no period before {'anticipation' if early.any() else 'adoption'}"
        rows, lost = _keep(self.rows, kept, Note(text, suspect), reason)
        return Cohorts.of(rows, self.rules, (*self.left_out, lost))

    def unidentified(self, text: str) -> IdentificationError:
        """Make an error that recalls what was left out, which may be its cause."""
        return IdentificationError(" ".join([text, *(x.text for x in self.left_out)]))

    def check_clusters(self) -> None:
        """Refuse clusters that cut across units."""
        for way in self.rows.clusters:
            if not (moves := self.changing(way.codes)).any():
                continue
            text = (
                "did compares each unit with its own past, so a unit must stay in one "
                f"cluster, and {way.name} changes for {self.named(moves)}. Cluster by "
                "the unit, or by something coarser."
            )
            if is_nested(self.rows.panel[1].codes, way.codes):
                text += (
                    " Periods cannot be clusters: a shock to all units cancels in each "
                    "comparison, and one to a cohort cannot be told from its effect."
                )
            raise DataError(text)

    def changing(self, values: np.ndarray) -> Bools:
        """Mark the units whose rows differ in some `values`."""
        unit = self.rows.panel[0].codes
        return np.bincount(unit, values != values[self.first][unit]) > 0

    def copies(self, way: Factor) -> Floats:
        """Count the clusters that each stands for. A unit's copies are independent."""
        own = way.name == self.rows.panel[0].name
        return self.counts if own else np.ones(len(way.levels))

    def span_clusters(self, units: Ints) -> bool:
        """Tell whether some units lie in at least two clusters of each way."""
        return len(units) > 0 and all(
            np.ptp(codes := way.codes[units]) or self.copies(way)[codes[0]] > 1
            for way in self.units.clusters
        )

    def count(self, marked: Bools) -> int:
        """Count some units, or some of their periods, with their copies."""
        return int((self.counts if marked.ndim == 1 else self.sizes)[marked].sum())

    def named(self, units: Bools) -> str:
        """List some units, for a message."""
        unit = self.rows.panel[0]
        return f"{unit.name} {some(unit.levels[units].unique())}"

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
    def clock(self) -> Ints:
        """Each period's place in time."""
        return clock(self.periods)

    @cached_property
    def onset(self) -> Ints:
        """For adoption in each period or never, the first period of any reaction."""
        first = self.clock.searchsorted(self.clock - self.rules.anticipation)
        return np.r_[first, len(first)]

    @cached_property
    def last_clean(self) -> Ints:
        """Each unit's last period that is untreated, and before any anticipation."""
        earliest = np.where(
            self.dated | ~self.ever, self.adopts, self.last_untreated + 1
        )
        return np.minimum(self.last_untreated, self.onset[earliest] - 1)

    @cached_property
    def clean(self) -> Bools:
        """Which periods and units have such a row."""
        return self.seen & (np.arange(len(self.at))[:, None] <= self.last_clean)

    @cached_property
    def sizes(self) -> Floats:
        """How many of the caller's rows each period and unit stands for."""
        if ROWS in self.rows.columns:
            return self.rows.columns[ROWS][self.at]
        return np.broadcast_to(self.counts, self.at.shape)

    @cached_property
    def ever(self) -> Bools:
        """Which units adopt."""
        return self.adopts < len(self.periods)

    @cached_property
    def counts(self) -> Floats:
        """How many alike units each stands for."""
        return self.rows.counts[self.first]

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

    def members(self, cohort: int) -> Bools:
        """Mark the units that adopt in a period."""
        return self.dated & (self.adopts == cohort)

    def untreated(self, period: int, cohort: int) -> Bools:
        """Mark the units that a cohort can be compared with, up to a period."""
        still = (self.last_clean >= period) & ~self.members(cohort)
        return still & ~self.ever if self.rules.control == "never" else still

    def arms(self, cohort: int) -> tuple[Bools, Bools]:
        """Mark a cohort, and the units that it is compared with as it first reacts."""
        return self.members(cohort), self.untreated(self.onset[cohort], cohort)

    def base(self, cohort: int) -> int:
        """Choose the last period before any reaction, unless an earlier loses less."""
        members, after = self.members(cohort), range(cohort, len(self.periods))
        if self.seen[last := int(self.onset[cohort]) - 1].all():
            return last
        treated = self.seen[cohort:] & members
        others = self.seen[cohort:] & [self.untreated(t, cohort) for t in after]

        def cells(period: int) -> int:
            sizes = [(x & self.seen[period]) @ self.counts for x in (treated, others)]
            return int(np.count_nonzero((sizes[0] > 0) & (sizes[1] > 1)))

        return max(range(last, -1, -1)[:MAX_SKIP], key=cells)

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

        Its outcome is the unit's `drift`, and its treatment marks the units that adopt
        before the last group.
        """
        n, design = len(self.adopts), self.rows.take(self.first)
        targets = np.array([self.drift, self.adopts < self.adopts.max()]).T
        design = replace(design, positions=np.arange(n), index=pd.RangeIndex(n))
        return replace(design, targets=targets, n_given=n, panel=())

    @property
    def drift(self) -> Floats:
        """A sum of each unit's changes, with weights under which none cancel."""
        changes = np.nan_to_num(self.outcomes - self.rows.outcome[self.first])
        return np.sqrt(np.pi + np.arange(len(changes))) @ changes

    @cached_property
    def slopes(self) -> tuple[Floats, Floats]:
        """Each unit's untreated trend, less the last group's, and its precision."""
        last = self.adopts == self.adopts.max()
        steps, counts = np.diff(self.outcomes[:, last], axis=0), self.counts[last]
        common = np.nan_to_num(steps) @ counts
        common /= np.maximum(np.isfinite(steps) @ counts, 1)
        y = np.nan_to_num(self.outcomes - np.r_[0, common.cumsum()][:, None])
        t, used = self.clock[:, None], self.clean
        t = used * (t - (t * used).sum(axis=0) / used.sum(axis=0))
        squares = (t**2).sum(axis=0)
        return (t * y).sum(axis=0) / np.maximum(squares, 0.5), squares

    def grouped(
        self, absorbed: Sequence[Factor], clusters: Sequence[Factor]
    ) -> "Cohorts":
        """Compare units within these groups of them, and cluster them by others."""
        unit = self.rows.panel[0].codes
        rows = replace(
            self.rows,
            names=replace(self.rows.names, absorbed=tuple(x.name for x in absorbed)),
            absorbed=tuple(x.take(unit) for x in absorbed),
            clusters=tuple(x.take(unit) for x in clusters),
        )
        return replace(self, rows=rows)

    def before(self, cohort: int) -> Design:
        """Give `units` with the controls of a cohort's base period."""
        if not self.varying:
            return self.units
        then = self.rows.take(self._latest(self.base(cohort) + 1))
        return replace(
            self.units, dense=then.dense, sparse=then.sparse, categories=then.categories
        )

    def _latest(self, period: int) -> Ints:
        """Give each unit's last row before a period, or else its first."""
        back = self.seen[period - 1 :: -1].argmax(axis=0)
        rows = self.at[period - 1 - back, np.arange(len(back))]
        return np.where(rows < 0, self.first, rows)

    def notes(self) -> list[Note]:
        """Say how the rows were read."""
        rows, texts = self.rows, []
        if (undated := self.ever & ~self.dated).any():
            texts.append(
                "A gap in the rows hides the date of adoption for "
                f"{self.named(undated)}. Their later changes are not used."
            )
        if (steps := gaps(self.periods))[t := steps.argmax()] > 1.2:
            counted = self.clock[-1] >= len(self.periods)
            what = "the absent periods too" if counted else "only the times in the data"
            texts.append(
                f"{rows.panel[1].name} skips from {self.labels[t]} to "
                f"{self.labels[t + 1]}. Event time counts {what}, and a unit is taken "
                "to adopt when it is first seen treated."
            )
        if rows.weights is not None and self.changing(rows.weights).any():
            texts.append(
                f"{rows.names.weights} changes over time. Each unit has the weight of "
                "its first period."
            )
        adoptions = np.unique(self.adopts[self.dated])
        if self.rules.anticipation and (self.onset[adoptions] == adoptions).all():
            texts.append(
                f"anticipation={self.rules.anticipation} changes nothing: it counts in "
                "event time, and no wave lies so near before an adoption."
            )
        return [Note(text) for text in texts]


def _stray(time: Factor, counts: Floats) -> Bools:
    """Mark the times that are no period of the panel, such as a mistyped date.

    Such a time would hide when everyone else adopts, and shift event time. A cell needs
    three units, and a period has a tenth of those seen before and after it.
    """
    counts = np.bincount(time.codes, counts)
    peaks = (np.maximum.accumulate(counts[::way])[::way] for way in (1, -1))
    stray = (counts < 3) | (10 * counts < np.minimum(*peaks))
    return stray & (np.count_nonzero(~stray) > 1)


def _dates(adopts: Ints, last: Ints, never: int) -> tuple[Ints, Bools]:
    """Give the periods of adoption, from the `last` untreated and the first treated.

    After a gap in its rows, a unit belongs to the one cohort that adopts within it. If
    there are several it has no cohort, and if there is none it starts its own.
    """
    known = np.unique(adopts[(adopts == last + 1) & (adopts < never)])
    low, high = known.searchsorted(last + 1), known.searchsorted(adopts, "right")
    joins = (high - low == 1) & (adopts < never) & (last >= 0)
    found = np.where(joins, np.r_[known, never][low], adopts)
    return found, (adopts < never) & (high - low <= 1)


def _keep(rows: Design, kept: Bools, note: Note, reason: str) -> tuple[Design, LeftOut]:
    unit, counts = rows.panel[0].codes, rows.columns.get(ROWS, rows.counts)
    gone = ~kept & ~np.isin(unit, unit[kept])
    units = rows.counts[gone][np.unique(unit[gone], return_index=True)[1]].sum()
    lost = LeftOut(note.text, reason, int(counts[~kept].sum()), int(units))
    return replace(rows.take(np.flatnonzero(kept)), notes=(*rows.notes, note)), lost


def _compact(factor: Factor) -> Factor:
    """Drop the levels that have no rows."""
    used = np.bincount(factor.codes, minlength=len(factor.levels)) > 0
    if used.all():
        return factor
    return Factor(factor.name, (np.cumsum(used) - 1)[factor.codes], factor.levels[used])


def _layout(unit: Factor, time: Factor) -> Ints:
    """Give the row of each period and unit, or -1."""
    periods, units = len(time.levels), len(unit.levels)
    if periods * units > MAX_NUMBERS:
        raise DataError(
            f"{units:,} units by {periods:,} periods are more than the "
            f"{MAX_NUMBERS / 1e6:.0f} million that did can hold. Use longer periods, "
            "such as months for days, or a sample of the units."
        )
    at = np.full((periods, units), -1)
    at[time.codes, unit.codes] = np.arange(len(unit.codes))
    return at
