"""How each factor becomes columns: as numbers, or by its levels and a contrast."""

import math
from dataclasses import dataclass, field, replace
from datetime import UTC
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy.linalg import block_diag

from orthoreg._typing import Floats, Ints
from orthoreg.design import Factor
from orthoreg.errors import DataError, FormulaError
from orthoreg.formula import diagnose
from orthoreg.formula.columns import (
    Column,
    Kind,
    append,
    distinct,
    locate,
    refuse_misread,
    sort_order,
)
from orthoreg.formula.expressions import Categorical, Expression
from orthoreg.formula.roles import Roles, factors_of
from orthoreg.formula.rows import GAP, BoundFormula, KeptRows
from orthoreg.notes import Note, listing
from orthoreg.saved.values import zone_name

MAX_CONTRAST_LEVELS = 2_000  # for contrasts other than Treatment, which are dense


@dataclass(frozen=True)
class Numeric:
    """A factor that is taken as it is; times count in days."""

    width: int = 1
    time: bool = False
    zone: str = "UTC"  # whose clock gives a date's weekday and hour
    fill: Floats | None = None  # what stands in for a gap, if rows with gaps are kept
    indicator: bool = False  # a last column marks the gaps

    def columns(self, column: Column, name: str) -> Floats:
        """Give the factor's columns, with any gaps filled in and marked."""
        n, gaps = len(column.values), column.missing
        if gaps is None and not self.indicator:
            return np.asarray(self.numbers(column, name), float).reshape(n, -1)
        gaps = np.zeros(n, dtype=bool) if gaps is None else gaps
        values = np.empty((n, self.width))
        values[:] = self.fill
        if not gaps.all():
            found = self.numbers(column.present(), name)
            values[~gaps] = found.reshape(-1, self.width)
        return np.column_stack([values, gaps]) if self.indicator else values

    def numbers(self, column: Column, name: str) -> Floats:
        """Give the values, if they are still of this kind."""
        if column.kind in ("text", "category"):
            found = distinct(column, name)
            if found.levels.dtype.kind in "fiub" and not self.time:
                return found.levels.to_numpy(float)[found.codes]
            refuse_misread(column, name)
        elif (column.kind == "time") == self.time:
            values = column.numbers()
            if values.shape[1:] in ((self.width,), () if self.width == 1 else None):
                return values
            raise DataError(f"{name} no longer gives {self.width} columns.")
        raise DataError(
            f"{name} held {'dates' if self.time else 'numbers'} at first, and now "
            f"holds {diagnose.show(column.values[0])}. Convert it to the same type."
        )


@dataclass(frozen=True)
class Levels:
    """A categorical factor: dummies against `reference`, or the given contrasts."""

    levels: pd.Index
    reference: int = 0
    # patsy's matrix, with a row per level, and suffixes: of reduced rank, then of full.
    contrasts: tuple[tuple[Floats, tuple[str, ...]], ...] = ()
    closed: bool = False  # the formula lists the levels
    fill: int | None = None  # the level of a gap, if rows with gaps are kept
    chosen: bool = False  # the formula or the column's type says which is the reference

    def suffixes(self, full: bool) -> tuple[str, ...]:
        """Name the columns as patsy does."""
        if self.contrasts:
            return self.contrasts[full][1]
        if full:
            return tuple(f"[{name}]" for name in self._names)
        names = enumerate(self._names)
        return tuple(f"[T.{name}]" for i, name in names if i != self.reference)

    def width(self, full: bool) -> int:
        """Count the columns."""
        if self.contrasts:
            return self.matrix(full).shape[1]
        return len(self.levels) - (not full)

    def matrix(self, full: bool) -> Floats:
        """Give the columns' values, in a dense row for each level."""
        if self.contrasts:
            return self.contrasts[full][0]
        dummies = np.eye(len(self.levels))
        return dummies if full else np.delete(dummies, self.reference, axis=1)

    @cached_property
    def _names(self) -> list[str]:
        names = [x if isinstance(x, str) else repr(x) for x in _plain(self.levels)]
        if len(set(names)) < len(names):  # 1 beside "1"
            return [repr(level) for level in _plain(self.levels)]
        return names

    def codes(self, found: Factor) -> Ints:
        """Give each row's position among the levels."""
        at = locate(found.levels, self.levels)
        if self.fill is not None and GAP in found.levels[-1:] and at[-1] < 0:
            at[-1] = self.fill
        if (at < 0).any():
            raise DataError(
                f"{_unseen(found, at)} Correct or drop those rows, or fit on data "
                f"that have it. The levels are {diagnose.some(self.levels)}."
            )
        return at[found.codes]

    def with_gap(self) -> "Levels":
        """Append a level for gaps, unless the data have one of that name."""
        if GAP in self.levels:
            return replace(self, fill=self.levels.get_loc(GAP))
        contrasts = tuple(
            (block_diag(matrix, 1.0), (*suffixes, f"[{GAP}]"))
            for matrix, suffixes in self.contrasts
        )
        levels = append(self.levels, pd.Index([GAP]))
        return replace(self, levels=levels, contrasts=contrasts, fill=len(self.levels))

    def extended(self, found: Factor, fixed_role: str | None) -> "Levels":
        """Append the labels that are new, unless the factor's role forbids it."""
        if GAP in found.levels[-1:] and GAP not in self.levels:
            return self.with_gap().extended(found, fixed_role)
        at = locate(found.levels, self.levels)
        if (at >= 0).all():
            return self
        new = found.levels[at < 0]
        diagnose.check_late_levels(found.name, self.levels, new)
        if fixed_role or self.contrasts or self.closed:
            why = f"it is part of {fixed_role}" if fixed_role else "its coding is set"
            raise DataError(
                f"{_unseen(found, at)} It cannot be added now, since {why}. "
                "List every level from the start, as in C(x, levels=[...])."
            )
        return replace(self, levels=append(self.levels, new.take(sort_order(new))))


def _unseen(found: Factor, at: Ints) -> str:
    labels, count = diagnose.some(found.levels[at < 0]), (at[found.codes] < 0).sum()
    return f"{found.name} has the unseen level {labels} in {diagnose.rows(count)}."


@dataclass(frozen=True)
class ObservedFactor:
    """What some rows show of one factor."""

    kind: Kind
    width: int = 1  # columns, of a numeric factor
    levels: pd.Index | None = None  # of a categorical one, in no set order
    counts: Any = None  # of the rows at each level
    order: pd.Index | None = None  # the categories of a pandas categorical
    marked: Categorical | None = None
    zone: str = "UTC"
    ordered: bool = False  # a pandas categorical is
    gaps: int = 0  # rows that are kept without a value
    empty: bool = False  # no row has a value, so the kind is unknown
    total: Any = 0.0  # the sum of a numeric factor whose gaps are filled in
    whole: bool = True  # and whether it holds whole numbers

    def merge(self, other: "ObservedFactor", name: str) -> "ObservedFactor":
        """Give what the rows of both show."""
        kinds, gaps = {self.kind, other.kind}, self.gaps + other.gaps
        if self.empty or other.empty:
            return replace(other if self.empty else self, gaps=gaps)
        if self.levels is None and other.levels is None and len(kinds) == 1:
            total, whole = self.total + other.total, self.whole and other.whole
            return replace(self, gaps=gaps, total=total, whole=whole)
        if self.levels is None or other.levels is None or len(kinds - {"category"}) > 1:
            raise DataError(
                f"{name} is of the kind {self.kind} in some rows and {other.kind} in "
                "others. Give it one dtype throughout."
            )
        at, counts = locate(other.levels, self.levels), self.counts.copy()
        counts[at[at >= 0]] += other.counts[at >= 0]
        same = self.order is not None and self.order.equals(other.order)
        return replace(
            self,
            levels=append(self.levels, other.levels[at < 0]),
            counts=np.concatenate([counts, other.counts[at < 0]]),
            order=self.order if same else None,
            gaps=gaps,
        )


@dataclass(frozen=True)
class Observed:
    """All that the coding depends on, in a form that merges across partitions."""

    nobs: int
    factors: dict[str, ObservedFactor]
    largest_weight: float = 0.0
    centres: dict[str, float] = field(default_factory=dict)  # of absorbed slopes

    def merge(self, other: "Observed") -> "Observed":
        """Give what the rows of both show."""
        if not (self.nobs and other.nobs):
            return self if self.nobs else other
        factors = {x: f.merge(other.factors[x], x) for x, f in self.factors.items()}
        largest = max(self.largest_weight, other.largest_weight)
        return Observed(self.nobs + other.nobs, factors, largest, self.centres)


def observe(rows: KeptRows, bound: BoundFormula) -> Observed:
    """Record each factor's kind, and the levels of the categorical ones."""
    if not len(rows.table):
        return Observed(0, {})
    factors, number, roles = {}, ObservedFactor("number"), bound.roles
    for key, name in coding_keys(roles).items():
        filled = name in bound.filled
        if key == name and not filled and rows.plain_numbers(name) is not None:
            factors[key] = number
        else:
            factors[key] = _observe(rows.values(name), name, key != name, filled)
    nobs = len(rows.table) if rows.frequencies is None else int(rows.frequencies.sum())
    largest = 0.0 if rows.weights is None else rows.weights.max()
    slopes = [name for _, name in roles.slopes if factors[name].levels is None]
    centres = {x: float(np.mean(rows.values(x).numbers(), dtype=float)) for x in slopes}
    return Observed(nobs, factors, largest, centres)


def _observe(given: Column, name: str, absorbed: bool, filled: bool) -> ObservedFactor:
    column = given.present()
    gaps = len(given.values) - len(column.values)
    if not len(column.values):
        return ObservedFactor("number", gaps=gaps, empty=True)
    seen = ObservedFactor(column.kind, marked=column.marked, gaps=gaps)
    if column.kind in ("number", "time") and not (absorbed or column.marked):
        zone = zone_name(getattr(column.values, "tz", None) or UTC)
        seen = replace(seen, width=math.prod(column.values.shape[1:]), zone=zone)
        if not filled:
            return seen
        x = np.asarray(column.numbers(), float)
        return replace(seen, total=x.sum(axis=0), whole=bool((x == x.round()).all()))
    found = distinct(column, name)
    seen = replace(seen, levels=found.levels, counts=np.bincount(found.codes))
    if column.kind != "category":
        return seen
    return replace(seen, order=column.values.categories, ordered=column.values.ordered)


def absorbed_key(name: str) -> str:
    """Name a factor's use as a fixed effect, where even a number is a label."""
    return f"absorb({name})"


def coding_keys(roles: Roles) -> dict[str, str]:
    """Map the name of each coding to its factor."""
    keys = {name: name for name in replace(roles, absorbed=()).factors}
    return keys | {absorbed_key(name): name for name in factors_of(roles.absorbed)}


def with_fill(
    coding: Numeric | Levels, seen: ObservedFactor, nobs: int
) -> Numeric | Levels:
    """Give a control's gaps a value of their own, or a typical one if none was seen."""
    if isinstance(coding, Numeric):
        mean = np.atleast_1d(seen.total) / max(nobs - seen.gaps, 1)
        # Whole numbers can name groups, and must still look as if they do.
        fill = mean.round() if seen.gaps and seen.whole else mean
        return replace(coding, fill=fill, indicator=seen.gaps > 0)
    if seen.gaps:
        return coding.with_gap()
    commonest = locate(seen.levels, coding.levels)[seen.counts == seen.counts.max()]
    return replace(coding, fill=int(commonest.min()))


def learn_coding(name: str, seen: ObservedFactor) -> Numeric | Levels:
    """Fix a factor's levels and contrasts."""
    if seen.levels is None:
        return Numeric(seen.width, seen.kind == "time", seen.zone)
    marked = seen.marked or Categorical(None)
    try:
        if marked.levels is not None:
            levels = pd.Index(list(marked.levels), tupleize_cols=False)
            if levels.empty or not levels.is_unique:
                raise ValueError("levels= must list each level once")
        elif seen.kind == "boolean":
            levels = pd.Index([False, True])
        elif seen.order is not None:
            levels = seen.levels.take(np.argsort(locate(seen.levels, seen.order)))
        else:
            levels = seen.levels.take(sort_order(seen.levels))
        closed = marked.levels is not None
        arranged = seen.order is not None and not levels.is_monotonic_increasing
        chosen = closed or arranged or seen.ordered
        coding = Levels(levels, closed=closed, chosen=chosen)
        return _contrasted(coding, marked.contrast)
    except Exception as error:
        raise FormulaError(f"Cannot code {name}: {error}.") from error


def _contrasted(coding: Levels, contrast: Any) -> Levels:
    """Give Treatment's reference level, or else have patsy code the levels."""
    if contrast is None:
        return coding
    contrast = contrast() if callable(contrast) else contrast
    levels = _plain(coding.levels)
    if type(contrast) is patsy.Treatment:
        if (reference := contrast.reference) is not None:
            coding = replace(coding, chosen=True)
        if reference in levels:
            return replace(coding, reference=levels.index(reference))
        if reference is None or reference in range(-len(levels), len(levels)):
            return replace(coding, reference=int(reference or 0) % len(levels))
        known = listing(list(map(repr, levels)))
        raise ValueError(f"the rows kept have no level {reference!r}, only {known}")
    if len(levels) > MAX_CONTRAST_LEVELS:
        raise ValueError(
            f"it has {len(levels):,} levels, and contrasts other than Treatment are "
            f"limited to {MAX_CONTRAST_LEVELS:,}. Use plain C() or absorb()"
        )
    if hasattr(contrast, "code_with_intercept"):
        both = [contrast.code_without_intercept(levels)]
        both.append(contrast.code_with_intercept(levels))
    elif isinstance(contrast, patsy.ContrastMatrix):
        both = [contrast] * 2
    else:
        suffixes = [f"[custom{i}]" for i in range(np.shape(contrast)[1])]
        both = [patsy.ContrastMatrix(np.asarray(contrast, float), suffixes)] * 2
    if len(both[0].matrix) != len(levels) or not np.isfinite(both[0].matrix).all():
        raise ValueError(f"its contrast needs {len(levels)} finite rows, one per level")
    contrasts = tuple((1.0 * x.matrix, tuple(x.column_suffixes)) for x in both)
    return replace(coding, contrasts=contrasts)


def _plain(levels: pd.Index) -> list[Any]:
    return [x.item() if isinstance(x, np.generic) else x for x in levels]


def check_factors(bound: BoundFormula, observed: Observed) -> list[Note]:
    """Refuse labels that were not meant as categories, and warn of doubtful ones."""
    roles, factors, notes = bound.roles, observed.factors, []
    _check_outcome(bound.expressions[roles.outcome], factors[roles.outcome])
    for name, text in roles.nests:
        if name in factors and factors[name].levels is None:
            raise FormulaError(
                f"In a formula, / nests one term within another, and {name} is not "
                f"categorical. For a ratio write I({text}); to nest, write a + a:b."
            )
    for (name,) in roles.numeric:
        seen, is_offset = factors[name], (name,) in roles.offsets
        if seen.kind == "text" and seen.levels is not None:
            diagnose.check_text(name, seen.levels, seen.counts, labels_allowed=False)
        kinds = ("number", "boolean") + ("time",) * (roles.running or not is_offset)
        if seen.kind not in kinds or seen.marked or seen.width != 1:
            role = roles.offset_role if is_offset else "a slope in absorb()"
            raise DataError(f"{name} is {role}, and must be one column of numbers.")
    targets = factors_of(roles.treatments, roles.instruments)
    for key, seen in factors.items():
        if (levels := seen.levels) is None:
            continue
        if key in bound.expressions and not seen.marked:
            name = bound.expressions[key].source
            if seen.kind == "text":
                diagnose.check_text(name, levels, seen.counts)
            if seen.order is not None:
                refuse = key in targets or len(levels) > 15
                notes += diagnose.check_value_labels(name, seen.order, refuse)
            if len(levels) > max(0.9 * (observed.nobs - seen.gaps), 15):
                raise DataError(
                    f"{name} has {len(levels):,} different labels in "
                    f"{diagnose.rows(observed.nobs)}, such as "
                    f"{diagnose.show(levels[0])}, so it looks like an identifier. "
                    f"Leave it out, as in nuisance(... - {diagnose.quoted(name)})."
                )
        notes += diagnose.label_notes(key, levels)
    if gaps := {name: seen.gaps for name, seen in factors.items() if seen.gaps}:
        listed = diagnose.by_column(gaps)
        notes.append(Note(f"A gap is a value of its own in {listed}."))
    return notes + _uncontrolled(bound, observed)


def _check_outcome(outcome: Expression, seen: ObservedFactor) -> None:
    name, column = outcome.name, outcome.source
    if seen.width != 1:
        raise DataError(f"There must be one outcome, and {name} has {seen.width}.")
    if seen.kind == "boolean" or (seen.kind == "number" and not seen.marked):
        return
    holds, remedy = "dates or durations", "as with (x - x.min()).dt.days"
    if seen.levels is not None:
        if seen.kind == "text":
            diagnose.check_text(column, seen.levels, seen.counts, labels_allowed=False)
        diagnose.check_value_labels(column, seen.levels, refuse=True)
        last = diagnose.show(max(seen.levels, key=str))
        holds = f"the labels {diagnose.some(seen.levels)}"
        remedy = f"or model one label as in I({diagnose.quoted(column)} == {last})"
    raise DataError(
        f"The outcome must be numbers or booleans, and {name} holds {holds}. "
        f"Convert it, {remedy}."
    )


def _uncontrolled(bound: BoundFormula, observed: Observed) -> list[Note]:
    """Warn of treat(price:C(brand)) where nothing allows for the brands' levels."""
    roles, notes = bound.roles, []
    alone = [term for term in roles.treatments if len(term) == 1]
    for term in roles.unmodified(roles.treatments):
        groups = [name for name in term if observed.factors[name].levels is not None]
        for name in groups if len(groups) < len(term) else ():
            covered = bound.reads(roles.controls, roles.absorbed, alone)
            if set(covered).isdisjoint(bound.expressions[name].variables):
                rest = ":".join(other for other in term if other != name)
                text = (
                    f"{name} multiplies a treatment but is not a control, so "
                    "differences between its levels are put down to the treatment. "
                    f"For an effect that varies, write treat({rest}):{name}."
                )
                notes.append(Note(text, warning=True))
    return notes
