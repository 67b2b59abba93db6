"""The fixed coding of a formula, which turns any rows into a design."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg import saved
from orthoreg._typing import Floats, Ints
from orthoreg.design import ControlTerm, Design, Factor, Names
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import diagnose
from orthoreg.formula.arrays import ArrayNames, new_table
from orthoreg.formula.by_level import LevelTerm, check_dense, find_level_term
from orthoreg.formula.coding import (
    Levels,
    Numeric,
    Observed,
    absorbed_key,
    check_factors,
    coding_keys,
    learn_coding,
    with_fill,
)
from orthoreg.formula.matrices import (
    CodedTerm,
    CodedTerms,
    MatrixBuilder,
    column_names,
    lay_out,
    width,
)
from orthoreg.formula.roles import Term, factors_of
from orthoreg.formula.rows import GAP, BoundFormula, KeptRows, field_values
from orthoreg.notes import Note


@saved.record("encoder")
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Encoder(BoundFormula):
    """Turns further rows into the same columns as the first ones."""

    codings: dict[str, Numeric | Levels]
    # The combinations of levels seen, a row each, for terms that cross factors. The
    # keys are tuples of keys of `codings`.
    cells: dict[Term, Ints] = field(default_factory=dict)
    discrete: tuple[bool, ...] = ()
    arrays: ArrayNames | None = None
    weight_exponent: int = 0  # weights are divided by this power of 2
    centres: dict[str, float] = field(default_factory=dict)  # of the absorbed slopes
    # Designs hold `level_term` as one column, before the other treatments.
    by_level: bool = False

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return saved.reduce(self)

    def _to_state(self) -> dict[str, Any]:
        codings = {key: field_values(x) for key, x in self.codings.items()}
        arrays = self.arrays and vars(self.arrays)
        return super()._to_state() | {"codings": codings, "arrays": arrays}

    @classmethod
    def _from_state(cls, **state: Any) -> Self:
        state["arrays"] = state["arrays"] and ArrayNames(**state["arrays"])
        state["codings"] = {
            key: Levels(**x) if "levels" in x else Numeric(**x)
            for key, x in state["codings"].items()
        }
        return super()._from_state(**state)

    def __repr__(self) -> str:
        return f"Encoder({self.formula!r})"

    @cached_property
    def layout(self) -> CodedTerms:
        """Each term's columns."""
        return lay_out(self.roles, self.codings)

    @cached_property
    def level_term(self) -> LevelTerm | None:
        """The treatment term that has an effect per level, if there is just one."""
        return find_level_term(self.layout, self.codings, self.roles.absorbed)

    @property
    def _treatments(self) -> tuple[CodedTerm, ...]:
        """The treatment columns of a design."""
        if self.by_level and (term := self.level_term):
            return (term.treatment, *term.pooled)
        return self.layout.treatments

    @cached_property
    def design_names(self) -> Names:
        """What the columns of a design are called."""
        if not self.by_level:
            return self.names
        treatments = column_names(self._treatments, self.codings)
        return replace(self.names, treatments=treatments, discrete=self.discrete)

    def treatment_matrix(self, design: Design) -> Floats | sparse.csr_array:
        """Give a column per effect, for the rows of one of this encoder's designs."""
        if not (self.by_level and (term := self.level_term)):
            return design.treatment
        (n, c), k = design.treatment.shape, len(self.names.treatments)
        pooled = np.broadcast_to(np.delete(np.arange(k), term.effects), (n, c - 1))
        where = np.column_stack([term.effects.start + term.codes(design), pooled])
        parts = design.treatment.flatten(), where.ravel(), np.arange(n + 1) * c
        return sparse.csr_array(parts, shape=(n, k))

    @cached_property
    def names(self) -> Names:
        """What the effects and the other columns are called."""
        layout, terms, at = self.layout, [], 0
        lagged = {name for name, e in self.expressions.items() if e.lagged}
        targets = factors_of(self.roles.treatments, self.roles.instruments)
        shared = set(self.reads((name,) for name in targets if name not in lagged))
        for coded in layout.dense + layout.sparse:
            variables, stop = self.reads([coded.term]), at + coded.width
            modifier = shared.issuperset(variables) and lagged.isdisjoint(coded.term)
            coding, zone, end = self.codings[coded.term[0]], None, stop
            if len(coded.term) == 1 and isinstance(coding, Numeric):
                zone = coding.zone if coding.time else None
                # The gaps' indicator is a term apart, so that a date stays one column.
                end = at + coding.width
            terms.append(ControlTerm(coded.name, variables, at, end, modifier, zone))
            if end < stop:
                terms.append(ControlTerm(f"{coded.name}[{GAP}]", variables, end, stop))
            at = stop
        given = self.arrays.sparse_columns if self.arrays else ()
        terms += [ControlTerm(x, (x,), i, i + 1) for i, x in enumerate(given)]
        modifiers = set(factors_of(self.roles.modifiers))
        return Names(
            outcome=self.roles.outcome_name,
            treatments=column_names(layout.treatments, self.codings),
            instruments=column_names(layout.instruments, self.codings),
            controls=column_names(layout.dense + layout.sparse, self.codings) + given,
            control_terms=tuple(terms),
            absorbed=(
                *map(":".join, self.roles.absorbed),
                *(f"{':'.join(term)}[{x}]" for term, x in self.roles.slopes),
            ),
            weights=None if self.weights is None else str(self.weights),
            discrete=() if self.by_level else self.discrete,
            varying=not modifiers.isdisjoint(factors_of(self.roles.treatments)),
        )

    @property
    def outcome_transform(self) -> str | None:
        """Either "identity", the name of a numpy logarithm, or None for any other."""
        outcome = self.expressions[self.roles.outcome]
        return "identity" if outcome.code is None else outcome.logarithm

    def encode(self, frame: pd.DataFrame, *, clip: bool = False) -> Design:
        """Encode further training rows, given the columns in `variables`."""
        return self.assemble(self.select(frame, clip=clip))

    def encode_new(self, frame: pd.DataFrame, *, controls: bool = True) -> Design:
        """Encode usable rows to predict, or without `controls` their treatments."""
        if controls and self.arrays and self.arrays.sparse:
            raise OrthoregError("With sparse controls, pass new rows as arrays.")
        roles = self.roles
        others = (roles.controls, roles.absorbed, roles.numeric) if controls else ()
        rows = self.only(factors_of(roles.treatments, *others)).select(frame)
        return self.assemble(rows, training=False, controls=controls)

    def encode_arrays(self, exog: Any, controls: Any = None) -> Design:
        """Encode rows to predict for a model that was built from arrays."""
        if self.arrays is None:
            raise OrthoregError("With a formula, pass new rows as a DataFrame.")
        table, matrix = new_table(self.arrays, exog, controls, self.missing)
        bound = self.only([x for x in self.expressions if x in table.columns])
        rows = bound.select(self.dated(table))
        with_controls = controls is not None or not self.arrays.controls
        return self.assemble(rows, training=False, controls=with_controls, given=matrix)

    def with_levels_of(self, frame: pd.DataFrame) -> "Encoder":
        """Append the controls' levels and gaps that are first seen in `frame`.

        The reference levels and the names of all existing columns stay.
        """
        if not (self._categorical or self.filled):
            return self
        rows = self.select(frame, clip=True)
        if not len(rows.table):
            return self
        fixed = dict.fromkeys(factors_of(self.roles.instruments), "an instrument")
        fixed |= dict.fromkeys(factors_of(self.roles.treatments), "a treatment")
        grown: dict[str, Numeric | Levels] = {}
        for name in self.filled:
            plain, gaps = self.codings[name], rows.values(name).missing
            if isinstance(plain, Numeric) and not plain.indicator and gaps is not None:
                grown[name] = replace(plain, indicator=True)
        for key, (name, coding) in self._categorical.items():
            extended = coding.extended(rows.labels(name), fixed.get(key))
            if extended is not coding:
                grown[key] = extended
        encoder = replace(self, codings=self.codings | grown) if grown else self
        return encoder.with_cells(encoder.cells_of(rows))

    def cells_of(self, rows: KeptRows) -> dict[Term, Ints]:
        """Give the combinations of levels that occur in terms which cross factors."""
        builder, cells = MatrixBuilder(rows, self.codings), {}
        crossed = [b.categorical for b in self.layout.dense + self.layout.sparse]
        crossed += [tuple(map(absorbed_key, term)) for term in self.roles.absorbed]
        for keys in dict.fromkeys(keys for keys in crossed if len(keys) > 1):
            numbers = np.sort(pd.unique(self._cell_numbers(builder, keys)))
            cells[keys] = np.column_stack(np.unravel_index(numbers, self._shape(keys)))
        return cells

    def with_cells(self, cells: dict[Term, Ints]) -> "Encoder":
        """Append the combinations that are new; give self if there are none."""
        grown = {}
        for keys, found in cells.items():
            known, shape = self.cells.get(keys, found[:0]), self._shape(keys)
            numbers = [np.ravel_multi_index(tuple(x.T), shape) for x in (found, known)]
            old = np.isin(numbers[0], numbers[1])
            if not old.all():
                grown[keys] = np.vstack([known, found[~old]])
        return replace(self, cells=self.cells | grown) if grown else self

    def with_discrete(self, values: Sequence[Floats]) -> "Encoder":
        """Mark the treatments that take two values, given their `few_values`."""
        terms = self._treatments
        dummies = [b.categorical == b.term for b in terms for _ in range(b.width)]
        discrete = tuple(
            len(found) == 2 or (dummy and len(found) < 2)
            for found, dummy in zip(values, dummies, strict=True)
        )
        encoder = replace(self, discrete=discrete)
        # Thousands of terms are slow to lay out again.
        names = replace(self.names, discrete=() if self.by_level else discrete)
        vars(encoder).update(layout=self.layout, names=names)
        return encoder

    def assemble(
        self,
        rows: KeptRows,
        *,
        training: bool = True,
        controls: bool = True,
        given: sparse.csr_array | None = None,
    ) -> Design:
        """Build the design of some rows; `given` are sparse controls on all rows."""
        layout, table = self.layout, rows.table
        builder = MatrixBuilder(rows, self.codings)
        if training:
            targets = builder.dense(self._treatments + layout.instruments, before=1)
            targets[:, 0] = self.numbers(rows, self.roles.outcome)
        else:
            targets = builder.dense(self._treatments, 1, width(layout.instruments))
        terms = layout.dense + layout.sparse if controls else ()
        matrix = builder.sparse(layout.sparse) if controls and layout.sparse else None
        weights = rows.frequencies
        if rows.weights is not None:
            scaled = np.ldexp(rows.weights, -self.weight_exponent)
            weights = scaled if weights is None else scaled * weights
        crossed = self.names.varying or any(len(t) > 1 for t in self.roles.treatments)
        offsets = [self.numbers(rows, x) for (x,) in self.roles.offsets if controls]
        return Design(
            names=self.design_names,
            targets=targets,
            dense=builder.dense(layout.dense if controls else ()),
            sparse=matrix if given is None else given[table.positions],
            index=table.labels,
            positions=table.positions,
            n_given=len(table.index),
            n_missing=rows.dropped.missing,
            variables=builder.variables(factors_of(self.roles.treatments)),
            weights=weights,
            frequencies=rows.frequencies,
            clusters=rows.clusters,
            offset=np.sum(offsets, axis=0) if offsets else None,
            panel=self.panel.factors(table) if self.panel and training else (),
            factors=self._factors(builder, training) if crossed else {},
            absorbed=self._absorbed(builder) if controls else (),
            categories=tuple(
                self._factor(builder, coded.term, coded.categorical, strict=False)
                for coded in terms
                if coded.categorical
            ),
            absorbable=frozenset(b.name for b in terms if b.categorical == b.term),
        )

    def only(self, factors: Sequence[str]) -> BoundFormula:
        """Give a formula that reads just some factors, and no clusters or weights."""
        expressions = {name: self.expressions[name] for name in factors}
        panel = self.panel if any(e.lags for e in expressions.values()) else None
        return BoundFormula(
            formula=self.formula,
            roles=self.roles,
            expressions=expressions,
            missing="indicate" if self.missing == "indicate" else "drop",
            panel=panel,
            formats=self.formats,
        )

    def numbers(self, rows: KeptRows, name: str) -> Floats:
        """Give a factor that is one column of numbers, booleans or dates as floats."""
        if not len(rows.table):
            return np.empty(0)
        coding = Numeric(time=getattr(self.codings.get(name), "time", False))
        return np.asarray(coding.numbers(rows.values(name), name), float)

    def _factors(self, builder: MatrixBuilder, training: bool) -> dict[str, Any]:
        """Give the treatments' and instruments' factors one by one."""
        terms = self.roles.treatments + (self.roles.instruments if training else ())
        return {name: builder.factor(name) for name in factors_of(terms)}

    def _absorbed(self, builder: MatrixBuilder) -> tuple[Factor, ...]:
        """Code the fixed effects, and then those of them that have a slope."""
        roles, found = self.roles, []
        terms = [*((term, None) for term in roles.absorbed), *roles.slopes]
        for name, (term, x) in zip(self.names.absorbed, terms, strict=True):
            factor = self._factor(builder, term, tuple(map(absorbed_key, term)), True)
            if x is not None:
                slope = self.numbers(builder.rows, x) - self.centres.get(x, 0.0)
                factor = replace(factor, name=name, slope=slope)
            found.append(factor)
        return tuple(found)

    @cached_property
    def _categorical(self) -> dict[str, tuple[str, Levels]]:
        """For each categorical coding, its factor and itself."""
        names, codings = coding_keys(self.roles), self.codings.items()
        return {key: (names[key], x) for key, x in codings if isinstance(x, Levels)}

    def _shape(self, keys: Term) -> tuple[int, ...]:
        shape = tuple(len(self._categorical[key][1].levels) for key in keys)
        if math.prod(shape) >= 2**63 or len(shape) > 30:
            raise DataError(
                f"{':'.join(keys)} crosses too many levels. Make one column of the "
                "cells with data.groupby([...]).ngroup()."
            )
        return shape

    def _cell_numbers(self, builder: MatrixBuilder, keys: Term) -> Any:
        codes = [builder.codes(self._categorical[key][0], key) for key in keys]
        return np.ravel_multi_index(codes, self._shape(keys))

    def _factor(
        self, builder: MatrixBuilder, term: Term, keys: Term, strict: bool
    ) -> Factor:
        """Code a term's cells. Unseen ones are refused if `strict`, or else go last."""
        name = ":".join(term)
        if len(keys) == 1:
            factor, coding = self._categorical[keys[0]]
            return Factor(name, builder.codes(factor, keys[0]), coding.levels)
        shape, numbers = self._shape(keys), self._cell_numbers(builder, keys)
        known = np.ravel_multi_index(tuple(self.cells[keys].T), shape)
        codes, cells = pd.factorize(np.concatenate([known, numbers]))
        levels = pd.MultiIndex(
            levels=[self._categorical[key][1].levels for key in keys],
            codes=np.unravel_index(cells, shape),
            verify_integrity=False,
        )
        if strict and len(cells) > len(known):
            raise DataError(
                f"{name} has the unseen level {diagnose.some(levels[len(known) :])} in "
                f"{diagnose.rows(int((codes >= len(known)).sum()))}, so its fixed "
                "effect is unknown. Drop those rows, or fit on data that have it."
            )
        return Factor(name, codes[len(known) :], levels)


def learn_encoder(
    bound: BoundFormula, observed: Observed, has_level_path: bool = False, **fields: Any
) -> tuple[Encoder, list[Note]]:
    """Fix the coding, given what all rows show and the transforms' states.

    Only a model that `has_level_path` can do without a column per effect.
    """
    notes, keys = check_factors(bound, observed), coding_keys(bound.roles)
    del keys[bound.roles.outcome]
    codings = {key: learn_coding(key, observed.factors[key]) for key in keys}
    for name in bound.filled:
        codings[name] = with_fill(codings[name], observed.factors[name], observed.nobs)
    # Scaling by a power of 2 is exact, and keeps sums of squared weights finite.
    exponent = math.frexp(observed.largest_weight)[1]
    fields["weight_exponent"] = exponent if abs(exponent) > 40 else 0
    fields |= {"codings": codings, "centres": observed.centres}
    encoder = Encoder(**field_values(replace(bound, dots=(), notes=())), **fields)
    term = encoder.level_term
    if has_level_path and term:
        return replace(encoder, by_level=True), notes
    check_dense(encoder.layout, observed.nobs, has_level_path)
    return encoder, notes


def few_values(columns: Floats) -> list[Floats]:
    """Give up to three distinct values of each column."""
    found = [np.unique(column[:64]) for column in columns.T]
    for j, column in enumerate(columns.T):
        if len(found[j]) < 3:
            found[j] = np.union1d(found[j], column[~np.isin(column, found[j])])
    return [values[:3] for values in found]
