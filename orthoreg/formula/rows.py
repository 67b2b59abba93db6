"""One row mask for everything, and every factor's values on the rows kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orthoreg._typing import Bools, Floats
from orthoreg.design import Factor
from orthoreg.errors import DataError
from orthoreg.formula import diagnose
from orthoreg.formula.columns import Column, distinct, sorted_factor
from orthoreg.formula.evaluate import (
    Table,
    Values,
    counts,
    evaluate,
    is_rowwise,
    learn_states,
    refuse_rows,
)
from orthoreg.formula.expressions import Expression
from orthoreg.notes import listing


@dataclass(frozen=True)
class Rows:
    """The rows kept, and the factors that had to be computed on them."""

    table: Table
    expressions: Mapping[str, Expression]
    computed: dict[str, Values]
    missing: dict[Any, int]  # rows lacking each column or factor
    n_missing: int
    n_weightless: int
    weights: Floats | None
    clusters: tuple[Factor, ...]
    frequencies: Floats | None = None

    def values(self, name: str) -> Values:
        """Give a factor's values on the rows kept."""
        if name in self.computed:
            return self.computed[name]
        return Values(self.table.column(self.expressions[name].variables[0]))

    def source(self, name: str) -> Column | None:
        """Give the whole column behind a plain factor, uncopied."""
        expression = self.expressions[name]
        return None if expression.code else self.table.columns[expression.variables[0]]


def select_rows(
    given: Table,
    expressions: Mapping[str, Expression],
    *,
    clusters: Sequence[Any] = (),
    weights: Any = None,
    missing: str = "drop",
    learn: bool = False,
    clip: bool = False,
    freq_weights: Any = None,
    rows_per_copy: int = 1,
) -> Rows:
    """Drop incomplete and weightless rows, and evaluate the factors on the others.

    With `learn`, the transforms' states are taken from the rows kept. A row of
    frequency f is first repeated f times, or f / `rows_per_copy` times if f is large.
    """
    n_absent = 0
    if freq_weights is not None:
        copies = np.ceil(frequencies(given, freq_weights) / rows_per_copy).astype(int)
        n_absent = int((copies == 0).sum())
        given = replace(given, rows=np.repeat(given.positions, copies))
    table, lacking = complete_rows(given, expressions)
    n_complete = len(table)
    _check_missing(lacking, missing)
    if weights is not None:
        table = table.without(_weights(table, weights) == 0)
    n_weightless = n_complete - len(table)

    expressions = dict(expressions)
    for expression in expressions.values():
        name = expression.variables[0]
        if expression.code is None and not table.columns[name].finite:
            infinite = np.isinf(table.column(name).values)
            refuse_rows(expression, table, infinite, "infinite")
    while True:
        computed, drop = {}, np.zeros(len(table), dtype=bool)
        for name in [name for name, e in expressions.items() if e.code and len(table)]:
            expressions[name], computed[name] = _compute(
                expressions[name], given, table, learn, clip
            )
            if (gaps := computed[name].column.missing) is not None:
                lacking[name] = lacking.get(name, 0) + int(gaps.sum())
                drop |= gaps
        if not drop.any():
            break
        _check_missing(lacking, missing)
        table = table.without(drop)
    return Rows(
        table=table,
        expressions=expressions,
        computed=computed,
        missing=lacking,
        n_missing=len(given) - len(table) - n_weightless,
        n_weightless=n_weightless + n_absent,
        weights=None if weights is None else _weights(table, weights),
        clusters=tuple(sorted_factor(table.column(name), name) for name in clusters),
        frequencies=_shares(table, freq_weights) if rows_per_copy > 1 else None,
    )


def frequencies(table: Table, name: Any) -> Floats:
    """Read frequency weights. A missing one counts as 1, until its row is dropped."""
    gaps = table.column(name).missing
    gaps = np.zeros(len(table), bool) if gaps is None else gaps
    found = np.ones(len(table))
    found[~gaps] = _weights(table.without(gaps), name)
    if (bad := (found % 1 != 0) | (found >= 2**53)).any():
        raise DataError(
            f"Frequency weights count rows, and {name} holds {found[bad][0]:g}. For "
            "weights that are not whole numbers, pass weights= instead."
        )
    return found


def _shares(table: Table, name: Any) -> Floats:
    """Share each row's frequency among its copies, in whole numbers."""
    _, first, row, copies = np.unique(table.positions, True, True, True)
    share, rest = np.divmod(_weights(table, name), copies[row])
    return share + (np.arange(len(table)) - first[row] < rest)


def complete_rows(
    table: Table, expressions: Mapping[str, Expression]
) -> tuple[Table, dict[Any, int]]:
    """Drop the rows that lack a column, and count them by column."""
    tolerant = {v for e in expressions.values() if e.reads_missing for v in e.variables}
    if tolerant:
        strict = [e for e in expressions.values() if not e.reads_missing]
        tolerant -= {name for expression in strict for name in expression.variables}
    drop: Bools = np.zeros(len(table), dtype=bool)
    lacking = {}
    for name, column in table.columns.items():
        if column.missing is not None and name not in tolerant:
            gaps = column.missing if table.rows is None else column.missing[table.rows]
            if gaps.any():
                lacking[name] = int(gaps.sum())
                drop |= gaps
    return table.without(drop), lacking


def _compute(
    expression: Expression, given: Table, table: Table, learn: bool, clip: bool
) -> tuple[Expression, Values]:
    if learn:
        expression = learn_states(expression, table)
    if expression.rowwise:
        values = evaluate(expression, table, clip)
        if not learn or is_rowwise(expression, table, values):
            return expression, values
        expression = replace(expression, rowwise=False)
        if len(table) == len(given):
            return expression, values
    elif not learn:
        raise DataError(
            f"{expression.name} depends on other rows than its own, so it would mean "
            "something else in further data. Compute it as a column before fitting, "
            "or use center() or standardize(), which remember the first data."
        )
    # A lag must see the incomplete rows too, or it would skip over them.
    kept = np.searchsorted(given.positions, table.positions)
    return expression, evaluate(expression, given, clip=True).take(kept)


def by_column(lacking: Mapping[Any, int]) -> str:
    """List columns with their counts of missing values, the worst first."""
    worst = sorted(lacking, key=lambda name: -lacking[name])
    return listing([f"{name} ({lacking[name]:,})" for name in worst])


def _check_missing(lacking: Mapping[Any, int], missing: str) -> None:
    if lacking and missing == "raise":
        raise DataError(
            f"Values are missing in {by_column(lacking)}. Fill them in, or pass "
            'missing="drop" to leave those rows out.'
        )


def _weights(table: Table, name: Any) -> Floats:
    if not len(table):
        return np.empty(0)
    column = table.column(name)
    if column.kind not in ("number", "boolean"):
        found = distinct(column, name)
        diagnose.check_value_labels(name, found.levels, refuse=True)
        diagnose.check_text(name, found.levels, counts(found), labels_allowed=False)
        raise DataError(
            f"Weights must be numbers, and {name} holds "
            f"{diagnose.show(found.levels[0])}."
        )
    weights = column.values.astype(float)
    bad = ~(np.isfinite(weights) & (weights >= 0))
    if bad.any():
        raise DataError(
            f"Weights must be finite and zero or positive, and {name} is negative or "
            f"infinite in {diagnose.rows(int(bad.sum()))}, such as {weights[bad][0]:g}."
        )
    return weights
