"""Arrays, lists, Series and frames, named and lined up as one table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg.errors import DataError, FormulaError
from orthoreg.formula import diagnose
from orthoreg.formula.columns import Column, as_frame, check_frame, clean_all
from orthoreg.formula.evaluate import Table
from orthoreg.notes import listing
from orthoreg.saved import record

_LETTERS = {"endog": "y", "exog": "d", "controls": "x", "instrument": "z"}
_ROLES = {
    "endog": "the outcome",
    "exog": "a treatment",
    "controls": "a control",
    "instrument": "an instrument",
}


@record("array_names")
@dataclass(frozen=True)
class ArrayNames:
    """The columns of the arrays that a model was built from."""

    endog: tuple[str, ...]
    exog: tuple[str, ...]
    controls: tuple[str, ...] = ()
    instrument: tuple[str, ...] = ()
    sparse: bool = False  # the controls are
    labelled: tuple[str, ...] = ()  # the arguments that brought their own names


@dataclass(frozen=True)
class _Part:
    """One argument, taken apart."""

    columns: list[Any]
    n: int
    names: list[str] | None = None
    index: pd.Index | None = None
    matrix: sparse.csr_array | None = None

    @property
    def width(self) -> int:
        return len(self.columns) if self.matrix is None else self.matrix.shape[1]


def first_table(**arguments: Any) -> tuple[Table, sparse.csr_array | None, ArrayNames]:
    """Name the columns of endog, exog, controls and instrument, and line them up."""
    parts = {
        what: _take_apart(values, what)
        for what, values in arguments.items()
        if values is not None or what in ("endog", "exog")
    }
    for what, part in parts.items():
        if (
            (part.width != 1)
            if what == "endog"
            else (not part.width and what != "controls")
        ):
            needs = "one column" if what == "endog" else "at least one column"
            raise DataError(f"{what} must have {needs}, and has {part.width}.")
    owners: dict[str, tuple[str, Any]] = {}
    for what, part in parts.items():
        for name, column in zip(part.names or (), part.columns, strict=False):
            if name in owners:
                _check_shared(name, *owners[name], what, column)
            owners[name] = (what, column)
    names = {
        what: tuple(part.names or _default_names(what, part.width, owners))
        for what, part in parts.items()
    }
    table, matrix = _line_up(parts, names)
    labelled = tuple(what for what, part in parts.items() if part.names)
    return (
        table,
        matrix,
        ArrayNames(**names, sparse=matrix is not None, labelled=labelled),
    )


def new_table(
    known: ArrayNames, exog: Any, controls: Any
) -> tuple[Table, sparse.csr_array | None]:
    """Line up rows to predict: by name where both have names, or else by position."""
    parts, names = {}, {}
    for what, values in (("exog", exog), ("controls", controls)):
        if values is None and what == "controls":
            continue
        expected = getattr(known, what)
        if what == "controls" and known.sparse and not sparse.issparse(values):
            values = sparse.csr_array(np.asarray(values, dtype=float))
        elif sparse.issparse(values) and not known.sparse:
            values = values.toarray()
        part = parts[what] = _take_apart(values, what)
        by_name = what in known.labelled and isinstance(values, pd.DataFrame)
        names[what] = tuple(part.names) if part.names and by_name else expected
        if part.width != len(expected) or set(names[what]) != set(expected):
            raise DataError(
                f"{what} must have the {len(expected)} columns {listing(expected)}, "
                f"and has {listing(part.names) if part.names else part.width}."
            )
    return _line_up(parts, names)


def _take_apart(values: Any, what: str) -> _Part:
    if (frame := as_frame(values)) is not values:
        return replace(_take_apart(frame, what), index=None)
    if sparse.issparse(values):
        if what != "controls" or values.ndim != 2:
            return _take_apart(values.toarray(), what)
        if values.dtype.kind == "c":
            raise DataError(f"{what} holds complex numbers.")
        matrix = sparse.csr_array(values, dtype=float, copy=True)
        matrix.sum_duplicates()
        return _Part([], matrix.shape[0], matrix=matrix)
    if isinstance(values, pd.Series):
        names = [values.name] if isinstance(values.name, str) else None
        return _Part([values], len(values), names, values.index)
    if isinstance(values, pd.DataFrame):
        check_frame(values)
        named = any(isinstance(name, str) for name in values.columns)
        names = [str(name) for name in values.columns] if named else None
        return _Part([x for _, x in values.items()], len(values), names, values.index)
    if isinstance(values, pd.api.extensions.ExtensionArray | pd.Index):
        return _Part([values], len(values))
    if not isinstance(values, np.ma.MaskedArray):
        # As objects, numbers in a list do not turn into text beside a label.
        values = np.asarray(
            values, object if isinstance(values, list | tuple) else None
        )
    if values.dtype.names:
        return _Part(
            [values[x] for x in values.dtype.names],
            len(values),
            list(values.dtype.names),
        )
    if values.ndim not in (1, 2):
        raise DataError(
            f"{what} must be an array, list, Series or DataFrame with a row per "
            f"observation, and has {values.ndim} dimensions. For a formula, use "
            "orthoreg.plr(formula, data)."
        )
    return _Part([values] if values.ndim == 1 else list(values.T), len(values))


def _check_shared(name: str, first: str, column: Any, second: str, other: Any) -> None:
    if first == second:
        raise DataError(f"{first} has several columns named {name!r}. Rename them.")
    # An exogenous treatment is its own instrument.
    if (first, second) != ("exog", "instrument") or not pd.Series(column).equals(
        pd.Series(other)
    ):
        raise FormulaError(
            f"{name} is both {_ROLES[first]} and {_ROLES[second]}. Give it one role, "
            "or rename one if they are different variables."
        )


def _default_names(what: str, count: int, taken: dict[str, Any]) -> Sequence[str]:
    alone = count == 1 and what in ("endog", "exog")
    names = [_LETTERS[what] + ("" if alone else str(i + 1)) for i in range(count)]
    while any(name in taken for name in names):
        names = [name + "_" for name in names]
    return names


def _line_up(
    parts: dict[str, _Part], names: dict[str, tuple[str, ...]]
) -> tuple[Table, sparse.csr_array | None]:
    if len({part.n for part in parts.values()}) > 1:
        lengths = ", ".join(f"{what} has {part.n:,}" for what, part in parts.items())
        raise DataError(f"The numbers of rows differ: {lengths}.")
    indexed = {what: p.index for what, p in parts.items() if p.index is not None}
    first = next(iter(indexed), None)
    index = indexed[first] if first else pd.RangeIndex(parts["exog"].n)
    columns: dict[Any, Column] = {}
    for what, part in parts.items():
        order = None
        if part.index is not None and not part.index.equals(index):
            # Beside a plain array, nothing says which of the two orders it has.
            if len(indexed) == len(parts) and index.is_unique and part.index.is_unique:
                order = part.index.get_indexer(index)
            if order is None or (order < 0).any():
                raise DataError(
                    f"The indexes of {first} and {what} differ, and the rows cannot be "
                    "matched. Give them one index, or pass .to_numpy() to match rows "
                    "by position."
                )
        cleaned = clean_all(zip(names[what], part.columns, strict=False))
        columns |= {name: column.take(order) for name, column in cleaned.items()}
    matrix = parts["controls"].matrix if "controls" in parts else None
    if matrix is not None and not np.isfinite(matrix.data).all():
        row = np.repeat(np.arange(len(index)), np.diff(matrix.indptr))
        if infinite := len(np.unique(row[np.isinf(matrix.data)])):
            raise DataError(
                f"The controls are infinite in {diagnose.rows(infinite)}. Correct or "
                "drop them."
            )
        gaps = np.bincount(row[np.isnan(matrix.data)], minlength=len(index)) > 0
        columns["the controls"] = Column(np.zeros(len(index)), "number", gaps)
    return Table(columns, index), matrix
