"""Which rows a fit keeps, and the values of a formula's factors on them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.design import Factor
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import dates, diagnose
from orthoreg.formula.columns import (
    CleanFrame,
    Column,
    append,
    cross,
    distinct,
    read_columns,
    refuse_misread,
    sort_order,
    sorted_factor,
)
from orthoreg.formula.diagnose import by_column
from orthoreg.formula.evaluate import evaluate, is_rowwise, learn_states, refuse_rows
from orthoreg.formula.expressions import LAGS, Expression
from orthoreg.formula.panel import Panel
from orthoreg.formula.roles import Roles, Term, factors_of
from orthoreg.notes import Note, listing
from orthoreg.saved import record

GAP = "(missing)"  # the level of a control's gaps
MAX_FREQUENCY = 2**53  # beyond it, floats do not count exactly
_HANDLES_TEXT = {"C", "str", "map", "replace", "isin", "to_numeric", "to_datetime"}
_FIRST = 2_000  # rows looked at for signs of misread numbers


@dataclass(frozen=True)
class Dropped:
    """Counts of the rows left out, which add across partitions and chunks."""

    missing: int
    by_column: Counter[Any]  # rows lacking each column or factor
    weightless: int = 0
    controls_only: int = 0  # of the missing, those that lack only controls or modifiers

    def __add__(self, other: "Dropped") -> "Dropped":
        return Dropped(*(x + vars(other)[name] for name, x in vars(self).items()))


@dataclass(frozen=True)
class KeptRows:
    """The usable rows of positive weight, and the factors computed on them."""

    table: CleanFrame
    expressions: dict[str, Expression]
    computed: dict[str, Column]
    dropped: Dropped
    weights: Floats | None
    clusters: tuple[Factor, ...]
    frequencies: Floats | None

    def values(self, name: str) -> Column:
        """Give a factor's values."""
        if name in self.computed:
            return self.computed[name]
        return self.table.column(self.expressions[name].variables[0])

    def labels(self, name: str) -> Factor:
        """Give a factor's values as labels; a gap that was kept has the label GAP."""
        column = self.values(name)
        found = distinct(column.present(), name)
        if column.missing is None:
            return found
        codes = np.full(len(column.missing), len(found.levels))
        codes[~column.missing] = found.codes
        return Factor(found.name, codes, append(found.levels, pd.Index([GAP])))

    def plain_numbers(self, name: str) -> Floats | None:
        """Give all rows of a factor that is just a full numeric column, uncopied."""
        expression = self.expressions[name]
        column = self.table.columns[expression.variables[0]]
        if expression.code or column.kind != "number":
            return None
        full = self.table.gaps(expression.variables[0]) is None
        return column.values if full else None


@record("formula")
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BoundFormula:
    """A formula and its options, tied to a frame's columns before any row is read."""

    formula: str | None  # None for arrays
    roles: Roles
    expressions: dict[str, Expression]
    clusters: tuple[Any, ...] = ()
    weights: Any = None
    missing: str | None = None
    dots: tuple[Any, ...] = ()  # the columns that ``...`` took
    passed_over: tuple[str, ...] = ()  # by it, for being clusters or a panel's
    notes: tuple[Note, ...] = ()
    freq_weights: Any = None
    rows_per_copy: int = 1  # above 1 if repeating each row in full would be too large
    panel: Panel | None = None
    # The clusters that are written "a:b", with their columns.
    crossed: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # The columns of dates, with the format in which to read them if they are text.
    formats: dict[Any, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_missing_option(self.missing)

    def _to_state(self) -> dict[str, Any]:
        panel = self.panel and vars(self.panel)
        return field_values(self) | {"roles": vars(self.roles), "panel": panel}

    @classmethod
    def _from_state(cls, **state: Any) -> Self:
        state["panel"] = state["panel"] and Panel(**state["panel"])
        return cls(roles=Roles(**state.pop("roles")), **state)

    @cached_property
    def fillable(self) -> frozenset[str]:
        """The factors whose gaps can be a value: those that are only controls."""
        return self._other_than(replace(self.roles, controls=()))

    @cached_property
    def modifying(self) -> frozenset[str]:
        """The factors that are modifiers, and no more than controls otherwise."""
        roles = self.roles
        d, z = map(roles.unmodified, (roles.treatments, roles.instruments))
        bare = replace(roles, controls=(), treatments=d, instruments=z)
        return self._other_than(bare) - self.fillable

    def _other_than(self, roles: Roles) -> frozenset[str]:
        """Give the factors that are not in `roles`, and read no neighbouring row."""
        own = (x for x, e in self.expressions.items() if LAGS.isdisjoint(e.words))
        return frozenset(own).difference(roles.factors)

    @property
    def filled(self) -> frozenset[str]:
        """The factors whose gaps are a value."""
        return self.fillable if self.missing == "indicate" else frozenset()

    @property
    def option_columns(self) -> list[Any]:
        """The columns of the clusters, the weights and the panel."""
        names = [x for way in self.clusters for x in self.crossed.get(way, (way,))]
        names += [self.weights, self.freq_weights]
        names += [*self.panel.unit, self.panel.time] if self.panel else []
        return [name for name in names if name is not None]

    @property
    def lags(self) -> dict[str, tuple[Any, int]]:
        """The variables that ``lag()`` makes, with their columns and periods."""
        return {x: lag for e in self.expressions.values() for x, lag in e.lags.items()}

    @property
    def variables(self) -> tuple[Any, ...]:
        """The frame's columns that a fit uses."""
        lags = self.lags
        return tuple(dict.fromkeys(lags.get(x, (x,))[0] for x in self._used()))

    def _used(self) -> list[Any]:
        used = [name for e in self.expressions.values() for name in e.variables]
        return used + self.option_columns

    def reads(self, *groups: Iterable[Term]) -> tuple[Any, ...]:
        """List the columns that some terms read."""
        return factors_of(self.expressions[f].variables for f in factors_of(*groups))

    def read(self, frame: pd.DataFrame, given: Mapping[Any, Column] = {}) -> CleanFrame:
        """Clean the columns that a fit uses, beside those `given`, and take lags."""
        names = [name for name in self.variables if name not in given]
        columns = {**read_columns(frame, names), **given}
        table = self.dated(CleanFrame(columns, frame.index))
        if not (self.panel and self.lags):
            return table
        table = self.panel.with_lags(table, self.lags)
        return replace(table, columns={x: table.columns[x] for x in self._used()})

    def date_readings(self, frame: pd.DataFrame) -> dict[Any, dates.Readings]:
        """List the ways to read the columns that a fit uses as dates."""
        used = set(self.variables)
        names = [x for x, t in frame.dtypes.items() if t.kind in "OUM" and x in used]
        return dates.readings(read_columns(frame, names))

    def with_dates(self, readings: Mapping[Any, dates.Readings]) -> Self:
        """Remember the columns that have one reading as dates."""
        return replace(self, formats=dates.formats(readings))

    def dated(self, table: CleanFrame) -> CleanFrame:
        """Read the dates that are stored as text."""
        read = {
            name: dates.as_dates(table.columns[name], name, form)
            for name, form in self.formats.items()
            if name in table.columns
        }
        return replace(table, columns=table.columns | read)

    def select(
        self,
        data: pd.DataFrame | CleanFrame,
        *,
        learn: bool = False,
        clip: bool = False,
    ) -> KeptRows:
        """Repeat rows by frequency, drop the unusable ones, and evaluate the factors.

        With `learn`, transforms such as ``center()`` learn from the rows kept. With
        `clip`, values beyond the boundary of a ``bs()`` are moved onto it.
        """
        given, n_absent = data if isinstance(data, CleanFrame) else self.read(data), 0
        if self.freq_weights is not None:
            copies = np.ceil(frequencies(given, self.freq_weights) / self.rows_per_copy)
            if self.rows_per_copy > 1:  # a multiple of ten fills five folds alike
                copies -= np.where(copies > 10, copies % 10, 0)
            n_absent = int((copies == 0).sum())
            given = replace(given, rows=given.positions.repeat(copies.astype(int)))
        table, lacking, controls_only = self.complete_rows(given)
        n_complete = len(table)
        self._check_missing(lacking)
        if self.weights is not None:
            table = table.without(_weights(table, self.weights) == 0)
        n_weightless = n_complete - len(table)

        expressions = dict(self.expressions)
        for e in expressions.values():
            if e.code is None and not table.columns[e.variables[0]].finite:
                infinite = np.isinf(table.column(e.variables[0]).values)
                refuse_rows(e, table, infinite, "infinite")
        while True:
            computed, (drop, needed) = {}, np.zeros((2, len(table)), dtype=bool)
            for name, e in expressions.items():
                if not (e.code and len(table)):
                    continue
                expressions[name], column = self._compute(e, given, table, learn, clip)
                computed[name], gaps = column, column.missing
                if gaps is not None and name not in self.filled:
                    lacking[name] += int(gaps.sum())
                    drop |= gaps
                    needed |= gaps & (name not in self.fillable | self.modifying)
            if not drop.any():
                break
            self._check_missing(lacking)
            table = table.without(drop)
            controls_only += int((drop & ~needed).sum())
        n_missing = len(given) - len(table) - n_weightless
        return KeptRows(
            table,
            expressions,
            computed,
            Dropped(n_missing, lacking, n_weightless + n_absent, controls_only),
            None if self.weights is None else _weights(table, self.weights),
            tuple(_cluster(table, x, self.crossed.get(x, (x,))) for x in self.clusters),
            self.counts(table),
        )

    def counts(self, table: CleanFrame) -> Floats | None:
        """Share each row's frequency among its copies; None if each stands for one."""
        if self.rows_per_copy == 1:
            return None
        _, first, row, copies = np.unique(table.positions, True, True, True)
        share, rest = np.divmod(_weights(table, self.freq_weights), copies[row])
        return share + (np.arange(len(table)) - first[row] < rest)

    def complete_rows(self, table: CleanFrame) -> tuple[CleanFrame, Counter[Any], int]:
        """Drop the rows that lack a column that they need.

        Also count them by column, and count those that lack only controls or modifiers.
        """
        lacking: Counter[Any] = Counter()
        found = {x: gaps for x in table.columns if (gaps := table.gaps(x)) is not None}
        if not found:
            return table, lacking, 0

        def needed_by(factors: Iterable[str]) -> set[Any]:
            return {x for name in factors for x in self.expressions[name].needed}

        factors, options = set(self.expressions), set(self.option_columns)
        needed = needed_by(factors - self.fillable - self.modifying) | options
        modifiers = needed_by(factors & self.modifying)
        # Only code such as x.fillna(0) reads these.
        handled = set(self._used()) - needed_by(factors) - options
        drop, lost = np.zeros((2, len(table)), dtype=bool)
        for name, gaps in found.items():
            if name in handled:
                continue
            certain = gaps & (name in needed)
            if name in table.unlagged:
                certain |= table.unlagged[name][table.positions]
            if self.missing == "indicate" and name not in modifiers:
                gaps = certain
            lacking[name] = int(gaps.sum())
            drop |= gaps
            lost |= certain
        return table.without(drop), +lacking, int((drop & ~lost).sum())

    def _compute(
        self,
        e: Expression,
        given: CleanFrame,
        kept: CleanFrame,
        learn: bool,
        clip: bool,
    ) -> tuple[Expression, Column]:
        """Evaluate a factor on the rows `kept`; one that reads others sees `given`."""
        if e.name in self.filled and (gaps := kept.any_gaps(e.needed)).any():
            if gaps.all():
                return e, Column(np.zeros(len(kept)), "number", gaps)
            e, column = self._compute(e, given, kept.without(gaps), learn, clip)
            return e, column.take(np.maximum(np.cumsum(~gaps) - 1, 0)).masked(gaps)
        if learn and e.calls:
            e = learn_states(e, kept, self.counts(kept))
        if e.rowwise:
            column = evaluate(e, kept, clip)
            if learn and not is_rowwise(e, kept, column):
                e = replace(e, rowwise=False)
            if e.rowwise or len(kept) == len(given):
                return e, column
        elif not learn:
            raise DataError(
                f"{e.name} depends on other rows than its own, so it would mean "
                "something else in further data. Compute it as a column before "
                "fitting, or use center() or standardize(), which remember the first "
                "data."
            )
        # A lag must see the incomplete rows too, or it would skip over them.
        at = np.searchsorted(given.positions, kept.positions)
        return e, evaluate(e, given, clip=True).take(at)

    def _check_missing(self, lacking: Mapping[Any, int]) -> None:
        if lacking and self.missing == "raise":
            raise DataError(
                f"Values are missing in {by_column(lacking)}. Fill them in, or pass "
                'missing="drop" to leave those rows out.'
            )


def field_values(value: Any) -> dict[str, Any]:
    """Give a dataclass's fields by name, without what its properties have cached."""
    return {x.name: getattr(value, x.name) for x in fields(value)}


def check_missing_option(missing: Any) -> None:
    """Refuse an unknown value of ``missing=``."""
    if str(missing) not in ("None", "drop", "indicate", "raise"):
        raise OrthoregError(
            f'missing must be "indicate", "drop" or "raise", not {missing!r}.'
        )


def _cluster(table: CleanFrame, name: Any, columns: tuple[Any, ...]) -> Factor:
    """Code a column, or the combinations of several, by their sorted labels."""
    found = cross([sorted_factor(table.column(x), x) for x in columns])
    if len(columns) == 1:
        return found
    levels = pd.Index(list(found.levels), dtype=object, tupleize_cols=False)
    order = sort_order(levels)  # as partitions' labels are merged
    return Factor(name, np.argsort(order)[found.codes], levels.take(order))


def frequencies(table: CleanFrame, name: Any) -> Floats:
    """Read frequency weights. A missing one counts as 1, until its row is dropped."""
    gaps, found = table.any_gaps([name]), np.ones(len(table))
    found[~gaps] = _weights(table.without(gaps), name)
    if (bad := (found % 1 != 0) | (found >= MAX_FREQUENCY)).any():
        raise DataError(
            f"Frequency weights count rows, and {name} holds {found[bad][0]:g}. For "
            "weights that are not whole numbers, pass weights= instead."
        )
    return found


def _weights(table: CleanFrame, name: Any) -> Floats:
    if not len(table):
        return np.empty(0)
    column = table.column(name)
    if column.kind not in ("number", "boolean"):
        example = diagnose.show(refuse_misread(column, name)[0])
        raise DataError(f"Weights must be numbers, and {name} holds {example}.")
    weights = column.values.astype(float)
    bad = ~(np.isfinite(weights) & (weights >= 0))
    if bad.any():
        raise DataError(
            f"Weights must be finite and zero or positive, and {name} is negative or "
            f"infinite in {diagnose.rows(int(bad.sum()))}, such as {weights[bad][0]:g}."
        )
    return weights


def check_dropped(bound: BoundFormula, nobs: int, dropped: Dropped) -> None:
    """Say why no row is left, and ask what to do if controls cost over a fifth."""
    lacking, lost = dropped.by_column, dropped.controls_only
    given = nobs + dropped.missing + dropped.weightless
    if not given:
        raise DataError("The data are empty: they have 0 rows.")
    if empty := [name for name, count in lacking.items() if count == given]:
        taken = [x for x in empty[:8] if x in bound.dots]
        left_out = "".join(f" - {diagnose.quoted(x)}" for x in taken)
        remedy = f"nuisance(...{left_out})" if left_out else "another formula"
        raise DataError(
            f"{listing(empty)} is missing in all {diagnose.rows(given)}, so 0 are "
            f"left. Check how the data were read, or leave it out with {remedy}."
        )
    # With "indicate", only a modifier's gaps can have cost rows.
    allowed = {None: (nobs + lost) / 5, "indicate": 0}.get(bound.missing, lost)
    if lost > allowed:
        raise _gaps_error(bound, nobs, dropped)
    if not nobs:
        causes = [f"values are missing in {by_column(lacking)}"] if lacking else []
        if dropped.weightless:
            causes.append(f"{dropped.weightless:,} have zero weight")
        raise DataError(
            f"0 of {diagnose.rows(given)} are left: {', and '.join(causes)}."
        )


def _gaps_error(bound: BoundFormula, nobs: int, dropped: Dropped) -> DataError:
    """Name the choices that there are for gaps in these controls or modifiers."""
    lacking, lost = dropped.by_column, dropped.controls_only
    modifiers = [
        column
        for name in sorted(bound.modifying)
        for column in bound.expressions[name].variables
        if lacking[name] or lacking[column]
    ]
    choices = (
        'Pass missing="indicate" to keep those rows, with a gap as a value of its own, '
        'or missing="drop" for the effect in the complete rows. For a lag, which a '
        'unit\'s first rows lack, the choice is "drop".'
    )
    if modifiers:
        x = diagnose.quoted(max(modifiers, key=lacking.__getitem__))
        choices = (
            f'{x} modifies the effect, so missing="indicate" cannot keep its gaps. '
            f"Give them an effect of their own, as in treat(...) * ({x}.fillna(0) + "
            f'{x}.isna()), or a label of their own. Or pass missing="drop" for the '
            "effect in the complete rows, or drop those rows first."
        )
    if taken := [name for name in lacking if name in bound.dots]:
        worst = diagnose.quoted(max(taken, key=lacking.__getitem__))
        choices += f" Or leave it out: nuisance(... - {worst})."
    return DataError(
        f"Gaps in the controls would cost {lost:,} of {diagnose.rows(nobs + lost)}, "
        "and the effect in the rest may differ. Values are missing in "
        f"{by_column(lacking)}. {choices}"
    )


def dropped_notes(nobs: int, dropped: Dropped) -> list[Note]:
    """Count the rows dropped, and warn if most were."""
    notes = []
    if count := dropped.missing:
        most = count > nobs
        share = f", {count / (count + nobs):.0%} of all," if most else ""
        text = (
            f"Dropped {diagnose.rows(count)}{share} with missing values in "
            f"{by_column(dropped.by_column)}."
        )
        notes.append(Note(text, warning=most))
    if count := dropped.weightless:
        notes.append(Note(f"Dropped {diagnose.rows(count)} with zero weight."))
    return notes


def source_notes(rows: KeptRows) -> list[Note]:
    """Look for misread columns behind the factors, which code such as x == 1 hides."""
    table, notes = rows.table, []
    numeric: dict[Any, None] = {}
    for e in rows.expressions.values():
        if e.elementwise and {"C", "<"}.isdisjoint(e.words):
            numeric |= dict.fromkeys(e.variables)
        for name in e.variables if e.code and _HANDLES_TEXT.isdisjoint(e.words) else ():
            column = table.columns[name]
            if column.kind == "category" and "'" not in str(e.code):
                levels = column.values.categories
                notes += diagnose.check_value_labels(name, levels, refuse=False)
            if column.kind == "text":
                column = table.column(name).present()
                if e.needs_numbers:
                    refuse_misread(column, name)
                if not e.objects:
                    notes += diagnose.label_notes(name, distinct(column, name).levels)
    first = slice(_FIRST) if table.rows is None else table.rows[:_FIRST]
    for name in numeric:
        if table.columns[name].kind == "number":
            notes += diagnose.thousands_notes(name, table.columns[name].values[first])
    return notes
