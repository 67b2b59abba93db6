"""Running a factor's code on some rows, and checking what it gives."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.errors import DataError, FormulaError, OrthoregError
from orthoreg.formula import diagnose, transforms
from orthoreg.formula.columns import CleanFrame, Column, clean, refuse_misread
from orthoreg.formula.expressions import Categorical, Expression


def pending_arguments(expression: Expression, table: CleanFrame) -> tuple[Any, Any]:
    """Evaluate (args, kwargs) of the first stateful call that has no state yet."""
    return _run(expression, expression.calls[len(expression.states)][1], table)[0]


def learn_states(
    expression: Expression, table: CleanFrame, counts: Floats | None
) -> Expression:
    """Learn the stateful calls from the inside out; a row stands for `counts` rows."""
    expression = replace(expression, states=()) if expression.states else expression
    for function, _ in expression.calls:
        args, kwargs = pending_arguments(expression, table)
        try:
            with np.errstate(all="ignore"):
                state = transforms.learn(function, counts, *args, **kwargs)
        except Exception as error:
            raise _failure(expression, table, error) from error
        expression = expression.with_state(state)
    return expression


def evaluate(expression: Expression, table: CleanFrame, clip: bool = False) -> Column:
    """Run a factor's code, and refuse values that are undefined or infinite."""
    result, invalid = _run(expression, str(expression.code), table, clip)
    column = _as_column(result, expression.name, table)
    if not column.finite:
        infinite = np.isinf(column.values).reshape(len(table), -1).any(axis=1)
        refuse_rows(expression, table, infinite, "infinite")
    if column.missing is not None and column.kind == "number":
        own_function = any(word in expression.objects for word in expression.words)
        meant = expression.makes_missing or own_function
        if not meant or (invalid and "nan" not in expression.words):
            undefined = column.missing & ~table.any_gaps(expression.variables)
            refuse_rows(expression, table, undefined, "undefined (NaN)")
    return column


def is_rowwise(expression: Expression, table: CleanFrame, column: Column) -> bool:
    """Tell whether a few rows on their own give what they gave among all."""
    n = len(table)
    # A categorical's codes depend on which levels its block of rows happens to have.
    if expression.lagged or "codes" in expression.words:
        return False
    # In a file per year, yr - yr.min() is zero whichever rows are tried.
    sources = (pd.Series(table.column(name).values) for name in expression.variables)
    if expression.pools and any(source.nunique() < 2 for source in sources):
        return False
    if expression.elementwise or n < 2:
        return True
    trials = [np.unique(np.linspace(0, n - 1, min(n - 1, 24)).astype(int))[::-1]]
    # An extreme row on its own moves any mean or quantile.
    if column.values.ndim == 1 and column.kind in ("number", "boolean"):
        trials += list(np.array([[column.values.argmin()], [column.values.argmax()]]))
    return all(_reproduces(expression, table, column, rows) for rows in trials)


def reads_neighbours(expression: Expression, table: CleanFrame) -> bool:
    """Tell whether a factor's values depend on the order of the rows."""
    table = replace(table, rows=table.positions[:500])
    shuffled = np.random.default_rng(0).permutation(len(table))
    try:
        column = evaluate(expression, table)
    except OrthoregError:
        return expression.lagged
    return not _reproduces(expression, table, column, shuffled)


def _reproduces(
    expression: Expression, table: CleanFrame, column: Column, rows: Ints
) -> bool:
    """Tell whether the code, run on `rows` alone, gives their values in `column`."""
    try:
        again = evaluate(expression, replace(table, rows=table.positions[rows]))
    except OrthoregError:
        return False
    first = column.take(rows)
    if not np.array_equal(first.missing, again.missing):  # type: ignore[arg-type]
        return False
    present = slice(None) if first.missing is None else ~first.missing
    a, b = np.asarray(first.values)[present], np.asarray(again.values)[present]
    if a.shape == b.shape and first.kind == again.kind == "number":
        return bool(np.allclose(a, b, rtol=1e-9, atol=1e-12 * np.abs(a).max(initial=0)))
    return a.tolist() == b.tolist()


def beyond_bounds(expression: Expression, table: CleanFrame) -> int:
    """Count the values that lie outside the boundary of a factor's ``bs()``."""
    count, states = 0, expression.states
    for (function, code), state in zip(expression.calls, states, strict=True):
        if function == "bs":
            x = transforms.first_argument(*_run(expression, code, table, True)[0])[0]
            count += int(transforms.outside(transforms.as_numbers(x), state).sum())
    return count


def refuse_rows(
    expression: Expression, table: CleanFrame, bad: Bools, what: str
) -> None:
    """Raise if a factor is unusable in some rows, and show the first."""
    if not bad.any():
        return
    count, first = int(bad.sum()), table.positions[bad.argmax()]
    where = f"such as the row labelled {table.index[first]}"
    if expression.code is not None:
        where = "such as where " + " and ".join(
            f"{name} is {diagnose.show(table.columns[name].values[first])}"
            for name in expression.variables[:3]
        )
    remedy = "Correct them, or drop them from the frame or with plr's subset=."
    source = table.columns[expression.variables[0]]
    if expression.logarithm and source.kind == "number" and source.values[first] == 0:
        remedy = (
            "If this is the outcome, keep its zeros: write it without the log, and use "
            'plr(..., family="poisson"). Otherwise drop them from the frame or with '
            "plr's subset=."
        )
    raise DataError(
        f"{expression.name} is {what} in {diagnose.rows(count)}, {where}. {remedy}"
    )


def _run(
    expression: Expression, code: str, table: CleanFrame, clip: bool = False
) -> tuple[Any, bool]:
    """Give the code's result, and whether numpy met an invalid operation.

    Code sees the columns' own types, unless these overflow or only lose precision.
    """
    columns = [table.column(name) for name in expression.variables]
    errors: list[Exception] = []
    # Code that may be written for the text of dates, as date.str[:4] is, sees it first.
    quotes = "'" in code and "<" not in expression.words
    if "dt" in expression.words or (expression.elementwise and not quotes):
        columns = [replace(c, objects=None) if _was_text(c) else c for c in columns]

    def attempt(integers: Any) -> tuple[Any, bool] | None:
        met: list[str] = []
        series = [column.series(table.labels, integers) for column in columns]
        try:
            with np.errstate(all="call", call=lambda kind, _: met.append(kind)):
                result = expression.run(code, series, clip)
        except Exception as error:
            errors.append(error)
            return None
        overflowed = narrow and integers is not float and "overflow" in met
        return None if overflowed else (result, "invalid value" in met)

    whole = [c.values for c in columns if c.values.dtype.kind in "iu"]
    narrow = any(c.objects is not None or c.values.dtype == "float32" for c in columns)
    exact = all(np.abs(x).max(initial=0) < 2**53 for x in whole)
    compares = narrow and re.search("[=!]=|[<>]", code)
    if expression.elementwise and code.startswith("C(") and not narrow:
        found = attempt(np.int64) or attempt(float)
    elif not (whole or narrow) or (expression.elementwise and exact and not compares):
        found = attempt(float) or attempt(np.int64)
    else:
        own, wide = attempt(np.int64), attempt(float)
        found = own or wide
        if own and wide and _agree(own[0], wide[0], 1e-3 if narrow else 1e-12):
            found = wide if narrow else own
        elif own and wide:
            # Integers wrap around in silence, and then their width matters.
            other = attempt(object) or attempt(np.int32) or own
            found = own if _agree(own[0], other[0], 1e-9) is not False else wide
    if found:
        return found
    if isinstance(errors[0], OrthoregError):
        raise errors[0]
    raise _failure(expression, table, errors[0]) from errors[0]


def _was_text(column: Column) -> bool:
    first = () if column.objects is None else column.present().objects[:1]
    return any(isinstance(value, str) for value in first)


def _agree(first: Any, second: Any, tolerance: float) -> bool | None:
    """Compare two results of code as numbers; None if they are not numbers."""
    arrays = []
    for result in (first, second):
        if isinstance(result, tuple):  # a transform's arguments
            result = [*result[0], *result[1].values()][0]
        result = result.data if isinstance(result, Categorical) else result
        try:
            arrays.append(np.asarray(result, dtype=float))
        except (TypeError, ValueError, OverflowError):
            return None
    a, b = arrays
    slack = tolerance * np.abs(b[np.isfinite(b)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, 0, slack, equal_nan=True)


def _failure(
    expression: Expression, table: CleanFrame, error: Exception
) -> OrthoregError:
    hint = ""
    for name in expression.variables:
        column = table.column(name)
        if column.kind in ("text", "category") and column.missing is None:
            example = diagnose.show(refuse_misread(column, name)[0])
            hint = f" {name} holds labels, such as {example}: convert it first."
        elif column.kind == "number" and not column.finite:
            plain = Expression(str(name), (name,))
            refuse_rows(plain, table, np.isinf(column.values), "infinite")
    return FormulaError(
        f"Cannot evaluate {expression.name}: {type(error).__name__}: {error}.{hint}"
    )


def _as_column(result: Any, name: str, table: CleanFrame) -> Column:
    marked = None
    while isinstance(result, Categorical):  # the outer C() has the last word
        given = {k: v for k, v in vars(marked or result).items() if v is not None}
        marked, result = replace(result, **given | {"data": None}), result.data
    if isinstance(result, list):
        result = pd.Series(result).to_numpy()
    shape = getattr(result, "shape", None)
    if not isinstance(shape, tuple) or shape[:1] != (len(table),) or len(shape) > 2:
        raise FormulaError(
            f"{name} must give one value per row, {len(table):,} in all, and gives "
            f"{f'the shape {shape}' if shape else f'one {type(result).__name__}'}."
        )
    if isinstance(result, pd.Series | pd.DataFrame) and not any(
        map(result.index.equals, (table.labels, pd.RangeIndex(len(table))))
    ):
        raise FormulaError(f"{name} gives its rows in another order than the data's.")
    if shape[1:] in ((), (1,)):
        values = np.asarray(result)[:, 0] if shape[1:] else result
        return replace(clean(values, name), marked=marked)
    try:
        matrix = np.asarray(result, dtype=float)
    except (TypeError, ValueError):
        matrix = None
    if matrix is None or marked:
        raise FormulaError(f"{name} gives several columns, which must then be numbers.")
    column = Column(matrix, "number", finite=not np.isinf(matrix).any())
    return column.masked(np.isnan(matrix).any(axis=1))
