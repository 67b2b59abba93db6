"""A formula's fixed coding, applied to any frame."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg import saved
from orthoreg._typing import Floats, Ints
from orthoreg.design import ControlTerm, Design, Factor, Names
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import diagnose
from orthoreg.formula.arrays import ArrayNames, new_table
from orthoreg.formula.coding import Levels, Numeric
from orthoreg.formula.columns import read_columns
from orthoreg.formula.evaluate import Table
from orthoreg.formula.expressions import Expression
from orthoreg.formula.layout import Layout, column_names, lay_out, width
from orthoreg.formula.matrices import Filler
from orthoreg.formula.roles import Roles, factors_of
from orthoreg.formula.rows import Rows, select_rows
from orthoreg.formula.summary import absorbed_key, labels
from orthoreg.formula.terms import Term


@saved.record("encoder")
@dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """Turns further rows into the same columns as the first ones."""

    formula: str | None  # None for arrays
    roles: Roles
    expressions: dict[str, Expression]
    codings: dict[str, Numeric | Levels]
    # The combinations of levels seen, a row each, for terms that cross factors. The
    # keys are tuples of keys of `codings`.
    cells: dict[Term, Ints] = field(default_factory=dict)
    discrete: tuple[bool, ...] = ()
    clusters: tuple[Any, ...] = ()
    weights: Any = None
    missing: str = "drop"
    detached: bool = False  # clusters or weights were values, and not columns
    arrays: ArrayNames | None = None
    freq_weights: Any = None
    rows_per_copy: int = 1  # above 1 if repeating each row in full would be too large
    weight_exponent: int = 0  # weights are divided by this power of 2

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return saved.reduce(self)

    def __repr__(self) -> str:
        return f"Encoder({self.formula!r})"

    @cached_property
    def layout(self) -> Layout:
        """Each term's columns."""
        return lay_out(self.roles, self.codings)

    @cached_property
    def names(self) -> Names:
        """What the columns are called."""
        layout, terms, at = self.layout, [], 0
        targets = factors_of(self.roles.treatments, self.roles.instruments)
        shared = {
            column
            for name in targets
            if not self.expressions[name].lagged
            for column in self.expressions[name].variables
        }
        for block in layout.dense + layout.sparse:
            variables, stop = self._reads(block.term), at + block.width
            modifier = shared.issuperset(variables) and not any(
                self.expressions[name].lagged for name in block.term
            )
            terms.append(ControlTerm(block.name, variables, at, stop, modifier))
            at = stop
        given = self.arrays.controls if self.arrays and self.arrays.sparse else ()
        terms += [ControlTerm(x, (x,), i, i + 1) for i, x in enumerate(given)]
        modifiers = set(factors_of(self.roles.modifiers))
        return Names(
            outcome=self.roles.outcome,
            treatments=column_names(layout.treatments, self.codings),
            instruments=column_names(layout.instruments, self.codings),
            controls=column_names(layout.dense + layout.sparse, self.codings) + given,
            control_terms=tuple(terms),
            absorbed=tuple(":".join(term) for term in self.roles.absorbed),
            weights=None if self.weights is None else str(self.weights),
            discrete=self.discrete,
            varying=not modifiers.isdisjoint(factors_of(self.roles.treatments)),
        )

    @cached_property
    def variables(self) -> tuple[Any, ...]:
        """The frame's columns that a fit uses."""
        extra = [*self.clusters, self.weights, self.freq_weights]
        extra = [name for name in extra if name is not None]
        used = self._reads(self.roles.factors)
        return used if self.detached else tuple(dict.fromkeys([*used, *extra]))

    @property
    def outcome_transform(self) -> str | None:
        """Either "identity", the name of a numpy logarithm, or None for any other."""
        outcome = self.expressions[self.roles.outcome]
        return "identity" if outcome.code is None else outcome.logarithm

    def encode(self, frame: pd.DataFrame, *, clip: bool = False) -> Design:
        """Encode further training rows.

        Parameters
        ----------
        frame : DataFrame
            Any number of rows, with the columns in `variables`.
        clip : bool
            Move values outside a ``bs()`` boundary onto it, and raise no error.
        """
        return self.assemble(self.select(frame, clip=clip))

    def encode_new(self, frame: pd.DataFrame, *, controls: bool = True) -> Design:
        """Encode rows to predict, dropping the incomplete ones.

        Parameters
        ----------
        frame : DataFrame
            It needs no outcome, instruments, clusters or weights.
        controls : bool
            If false, read the treatments and their modifiers only.
        """
        roles = self.roles
        others = (roles.controls, roles.absorbed) if controls else ()
        factors = factors_of(roles.treatments, *others)
        if controls and self.arrays and self.arrays.sparse:
            raise OrthoregError(
                "This model has sparse controls: pass new rows as arrays."
            )
        table = Table(read_columns(frame, self._reads(factors)), frame.index)
        rows = select_rows(table, {name: self.expressions[name] for name in factors})
        return self.assemble(rows, training=False, controls=controls)

    def encode_arrays(self, exog: Any, controls: Any = None) -> Design:
        """Encode rows to predict for a model that was built from arrays.

        Without `controls`, the design has the treatments only.
        """
        if self.arrays is None:
            raise OrthoregError(
                "This model has a formula: pass new rows as a DataFrame."
            )
        table, matrix = new_table(self.arrays, exog, controls)
        expressions = {n: e for n, e in self.expressions.items() if n in table.columns}
        rows = select_rows(table, expressions)
        with_controls = controls is not None or not self.arrays.controls
        return self.assemble(rows, training=False, controls=with_controls, given=matrix)

    def with_levels_of(self, frame: pd.DataFrame) -> "Encoder":
        """Append the control levels first seen in `frame`; give self if there are none.

        The reference levels and the names of all existing columns stay.
        """
        if not self._categorical:
            return self
        rows = self.select(frame, clip=True)
        if not len(rows.table):
            return self
        fixed = dict.fromkeys(factors_of(self.roles.instruments), "an instrument")
        fixed |= dict.fromkeys(factors_of(self.roles.treatments), "a treatment")
        grown = {}
        for key, (name, coding) in self._categorical.items():
            extended = coding.extended(labels(rows, name), fixed.get(key))
            if extended is not coding:
                grown[key] = extended
        encoder = replace(self, codings=self.codings | grown) if grown else self
        return encoder.with_cells(encoder.cells_of(rows))

    def select(self, frame: pd.DataFrame, *, clip: bool = False) -> Rows:
        """Mask a frame's training rows and evaluate the factors on them."""
        if self.detached or (self.arrays and self.arrays.sparse):
            raise OrthoregError(
                "Further training rows need a formula, with cluster and weights given "
                "as column names."
            )
        return select_rows(
            Table(read_columns(frame, self.variables), frame.index),
            self.expressions,
            clusters=self.clusters,
            weights=self.weights,
            missing=self.missing,
            clip=clip,
            freq_weights=self.freq_weights,
            rows_per_copy=self.rows_per_copy,
        )

    def cells_of(self, rows: Rows) -> dict[Term, Ints]:
        """Give the combinations of levels that occur in terms which cross factors."""
        filler, cells = Filler(rows, self.codings), {}
        crossed = [b.categorical for b in self.layout.dense + self.layout.sparse]
        crossed += [tuple(map(absorbed_key, term)) for term in self.roles.absorbed]
        for keys in dict.fromkeys(keys for keys in crossed if len(keys) > 1):
            numbers = np.sort(pd.unique(self._cell_numbers(filler, keys)))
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
        dummies = [
            b.categorical == b.term
            for b in self.layout.treatments
            for _ in range(b.width)
        ]
        discrete = tuple(
            len(found) == 2 or (dummy and len(found) < 2)
            for found, dummy in zip(values, dummies, strict=True)
        )
        encoder = replace(self, discrete=discrete)
        # Thousands of terms are slow to lay out again.
        names = replace(self.names, discrete=discrete)
        vars(encoder).update(layout=self.layout, names=names)
        return encoder

    def assemble(
        self,
        rows: Rows,
        *,
        training: bool = True,
        controls: bool = True,
        given: sparse.csr_array | None = None,
    ) -> Design:
        """Build the design of some rows; `given` are sparse controls on all rows."""
        layout, filler, table = self.layout, Filler(rows, self.codings), rows.table
        if training:
            targets = filler.dense(layout.treatments + layout.instruments, before=1)
            if len(table):
                outcome = rows.values(self.roles.outcome).column
                targets[:, 0] = Numeric().numbers(outcome, self.roles.outcome)
        else:
            targets = filler.dense(layout.treatments, 1, width(layout.instruments))
        blocks = layout.dense + layout.sparse if controls else ()
        matrix = filler.sparse(layout.sparse) if controls and layout.sparse else None
        weights = rows.frequencies
        if rows.weights is not None:
            scaled = np.ldexp(rows.weights, -self.weight_exponent)
            weights = scaled if weights is None else scaled * weights
        return Design(
            names=self.names,
            targets=targets,
            dense=filler.dense(layout.dense if controls else ()),
            sparse=matrix if given is None else given[table.positions],
            index=table.labels,
            positions=table.positions,
            n_given=len(table.index),
            n_missing=rows.n_missing,
            weights=weights,
            frequencies=rows.frequencies,
            clusters=rows.clusters,
            absorbed=tuple(
                self._factor(filler, term, tuple(map(absorbed_key, term)), strict=True)
                for term in (self.roles.absorbed if controls else ())
            ),
            categories=tuple(
                self._factor(filler, block.term, block.categorical, strict=False)
                for block in blocks
                if block.categorical
            ),
            absorbable=frozenset(b.name for b in blocks if b.categorical == b.term),
        )

    @cached_property
    def _categorical(self) -> dict[str, tuple[str, Levels]]:
        """For each categorical coding, its factor and itself."""
        names = {absorbed_key(name): name for name in factors_of(self.roles.absorbed)}
        return {
            key: (names.get(key, key), coding)
            for key, coding in self.codings.items()
            if isinstance(coding, Levels)
        }

    def _reads(self, factors: Sequence[str]) -> tuple[Any, ...]:
        reads = (self.expressions[name].variables for name in factors)
        return tuple(dict.fromkeys(column for columns in reads for column in columns))

    def _shape(self, keys: Term) -> tuple[int, ...]:
        shape = tuple(len(self._categorical[key][1].levels) for key in keys)
        if math.prod(shape) >= 2**63 or len(shape) > 30:
            raise DataError(
                f"{':'.join(keys)} crosses too many levels. Make one column of the "
                "cells with data.groupby([...]).ngroup()."
            )
        return shape

    def _cell_numbers(self, filler: Filler, keys: Term) -> Any:
        codes = [filler.codes(self._categorical[key][0], key) for key in keys]
        return np.ravel_multi_index(codes, self._shape(keys))

    def _factor(self, filler: Filler, term: Term, keys: Term, strict: bool) -> Factor:
        """Code a term's cells. Unseen ones are refused if `strict`, or else go last."""
        name = ":".join(term)
        if len(keys) == 1:
            factor, coding = self._categorical[keys[0]]
            return Factor(name, filler.codes(factor, keys[0]), coding.levels)
        shape, numbers = self._shape(keys), self._cell_numbers(filler, keys)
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
