"""Values that come without a formula: arrays, lists and Series, lined up by row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg._typing import Ints
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError, FormulaError, OrthoregError
from orthoreg.formula import diagnose
from orthoreg.formula.columns import (
    CleanFrame,
    Column,
    as_frame,
    check_frame,
    clean,
    clean_all,
    read_columns,
    sorted_factor,
)
from orthoreg.formula.rows import GAP
from orthoreg.notes import listing

_LETTERS = {"endog": "y", "exog": "d", "controls": "x", "instrument": "z"}
_ROLES = {
    "endog": "the outcome",
    "exog": "a treatment",
    "controls": "a control",
    "instrument": "an instrument",
}
_REMEDY = "Give it the data's index, or pass .to_numpy() to match rows by position."


@dataclass(frozen=True)
class ArrayNames:
    """The columns of the arrays that a model was built from."""

    endog: tuple[str, ...]
    exog: tuple[str, ...]
    controls: tuple[str, ...] = ()
    instrument: tuple[str, ...] = ()
    sparse: bool = False  # the controls are
    labelled: tuple[str, ...] = ()  # the arguments that brought their own names
    marked: tuple[int, ...] = ()  # the sparse controls whose gaps have a column

    @property
    def sparse_columns(self) -> tuple[str, ...]:
        """The columns of the sparse controls."""
        marks = (f"{self.controls[j]}[{GAP}]" for j in self.marked)
        return (*self.controls, *marks) if self.sparse else ()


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


def first_table(
    missing: str | None, **arguments: Any
) -> tuple[CleanFrame, sparse.csr_array | None, ArrayNames]:
    """Name the columns of endog, exog, controls and instrument, and line them up."""
    parts = {
        what: _take_apart(values, what)
        for what, values in arguments.items()
        if values is not None or what in ("endog", "exog")
    }
    owners: dict[str, tuple[str, Any]] = {}
    for what, part in parts.items():
        too_many = what == "endog" and part.width > 1
        if too_many or not (part.width or what == "controls"):
            needs = "one column" if what == "endog" else "at least one column"
            raise DataError(f"{what} must have {needs}, and has {part.width}.")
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
    known = ArrayNames(**names, marked=(), sparse=matrix is not None, labelled=labelled)
    if matrix is not None and missing == "indicate":
        marked = np.unique(matrix.indices[np.isnan(matrix.data)])
        known = replace(known, marked=tuple(marked.tolist()))
        matrix = _mark_gaps(matrix, known.marked)
    return table, matrix, known


def _mark_gaps(matrix: sparse.csr_array, marked: tuple[int, ...]) -> sparse.csr_array:
    """Put zeros in the gaps of sparse controls, and append columns that mark them."""
    marks = matrix[:, list(marked)]
    marks.data = 1.0 * np.isnan(marks.data)
    both = sparse.csr_array(sparse.hstack([matrix, marks], format="csr"))
    both.data[np.isnan(both.data)] = 0.0
    both.eliminate_zeros()
    return both


def new_table(
    known: ArrayNames, exog: Any, controls: Any, missing: str | None
) -> tuple[CleanFrame, sparse.csr_array | None]:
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
    table, matrix = _line_up(parts, names)
    if matrix is not None and missing == "indicate":
        matrix = _mark_gaps(matrix, known.marked)
    return table, matrix


def align(values: Any, data: pd.DataFrame | None, design: Design, what: str) -> Any:
    """Give the argument `what` as a complete array, on the rows that a design kept.

    The values are a column's name in `data`, a Series or frame to match by index, or
    have one entry per row of the data or per row kept.
    """
    rows: Ints | None = design.positions
    if isinstance(values, str):
        if data is None:
            raise DataError(
                f"{what} is the name {values!r}, but this model has no frame to look "
                "it up in. Pass one value per row."
            )
        if len(data) != design.n_given or not data.index[rows].equals(design.index):
            raise DataError(
                f"The data's rows have changed since the model was made, so {what} "
                "cannot be read from them. Make the model again."
            )
        column = read_columns(data, [values])[values]
        return np.array(_complete(column.take(rows), what).values)
    if isinstance(values, list | tuple) and values and isinstance(values[0], pd.Series):
        raise DataError(f"Pass several Series for {what} as one DataFrame.")
    part = _take_apart(values, what)
    if part.index is not None:
        rows = _match(part.index, data, design, what)
    elif part.n == design.nobs != design.n_given:
        rows = None
    elif part.n != design.n_given:
        kept = "" if design.nobs == design.n_given else f" ({design.nobs:,} kept)"
        raise DataError(
            f"{what} has {part.n:,} entries, and the data have {design.n_given:,} "
            f"rows{kept}. Give one per row."
        )
    columns = [_complete(clean(x, what).take(rows), what) for x in part.columns]
    arrays = [np.array(column.values) for column in columns]
    if len(arrays) == 1 and np.ndim(values) == 1:
        return arrays[0]
    mixed = len({array.dtype for array in arrays}) > 1
    return np.column_stack([pd.Series(x, dtype=object) if mixed else x for x in arrays])


def factor(values: Any, name: str) -> Factor:
    """Code labels by their rank among the sorted distinct ones."""
    return sorted_factor(_complete(clean(values, name), name), name)


def column_for(values: Any, index: pd.Index, what: str) -> Column:
    """Give per-row values as one more column of the data with this index."""
    part, rows = _take_apart(values, what), None
    if part.index is not None and not part.index.equals(index):
        rows = _by_label(part.index, index, what)
    if part.width != 1 or (rows is None and part.n != len(index)):
        raise DataError(
            f"{what} must be a column name or have one entry for each of the "
            f"{len(index):,} rows, and has the shape {np.shape(values)}."
        )
    return clean(part.columns[0], what).take(rows)


def subset_rows(subset: Any, index: pd.Index) -> Ints | None:
    """Give the positions that a mask or index labels select, in the data's order."""
    if subset is None:
        return None
    if isinstance(subset, slice):
        span = index.slice_indexer(subset.start, subset.stop, subset.step)
        return np.sort(np.arange(len(index))[span])
    if not pd.api.types.is_list_like(subset) or getattr(subset, "ndim", 1) != 1:
        raise OrthoregError(
            "subset must be a boolean mask, such as data.price > 0, or a list of index "
            f"labels; got {type(subset).__name__}."
        )
    if not hasattr(getattr(subset, "dtype", None), "kind"):
        subset = np.asarray(subset) if hasattr(subset, "to_numpy") else list(subset)
    if clean(subset, "subset").kind == "boolean":
        mask = column_for(subset, index, "subset")
        return np.flatnonzero(mask.values)  # a missing entry is False, as in pandas
    wanted = pd.Index(subset)
    if not wanted.is_unique and index.is_unique:
        raise OrthoregError(
            "subset repeats index labels. For a mask of zeros and ones, pass "
            "subset.astype(bool); to repeat rows, pass data.loc[labels] as the data."
        )
    try:
        found = pd.Series(np.arange(len(index)), index).loc[list(wanted.unique())]
    except (KeyError, TypeError) as error:
        raise DataError(
            f"subset has labels that are not in the data's index: {str(error)[:200]}"
        ) from None
    return np.unique(found.to_numpy())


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
    # As objects, numbers in a list do not turn into text beside a label.
    if not isinstance(values, np.ma.MaskedArray):
        dtype = object if isinstance(values, list | tuple) else None
        values = np.asarray(values, dtype)
    if names := list(values.dtype.names or ()):
        return _Part([values[name] for name in names], len(values), names)
    if values.ndim not in (1, 2):
        hint = " For a formula, use orthoreg.plr(formula, data)."
        raise DataError(
            f"{what} must be an array, list, Series or DataFrame with a row per "
            f"observation, and has {values.ndim} dimensions."
            + (hint if what in _ROLES else "")
        )
    return _Part([values] if values.ndim == 1 else list(values.T), len(values))


def _check_shared(name: str, first: str, column: Any, second: str, other: Any) -> None:
    if first == second:
        raise DataError(f"{first} has several columns named {name!r}. Rename them.")
    # An exogenous treatment is its own instrument.
    exogenous = (first, second) == ("exog", "instrument")
    if not (exogenous and pd.Series(column).equals(pd.Series(other))):
        roles = f"{_ROLES[first]} and {_ROLES[second]}"
        raise FormulaError(f"{name} is both {roles}. Give it one role, or rename one.")


def _default_names(what: str, count: int, taken: dict[str, Any]) -> Sequence[str]:
    alone = count == 1 and what in ("endog", "exog")
    names = [_LETTERS[what] + ("" if alone else str(i + 1)) for i in range(count)]
    while any(name in taken for name in names):
        names = [name + "_" for name in names]
    return names


def _line_up(
    parts: dict[str, _Part], names: dict[str, tuple[str, ...]]
) -> tuple[CleanFrame, sparse.csr_array | None]:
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
    return CleanFrame(columns, index), matrix


def _match(
    labels: pd.Index, data: pd.DataFrame | None, design: Design, what: str
) -> Ints | None:
    """Find the design's rows in a Series."""
    if len(labels) == design.n_given and labels[design.positions].equals(design.index):
        return design.positions
    if labels.equals(design.index):
        return None
    if data is None and design.index.equals(pd.Index(design.positions)):
        raise DataError(
            f"{what} has an index of its own, and the model's arrays have none to "
            "match it with. Pass .to_numpy() to match rows by position."
        )
    # Frequency weights repeat rows.
    _, first, copies = np.unique(design.positions, True, True)
    return _by_label(labels, design.index[first], what)[copies]


def _by_label(labels: pd.Index, index: pd.Index, what: str) -> Ints:
    if not (labels.is_unique and index.is_unique):
        raise DataError(
            f"{what} has another index than the data, and repeated labels make the "
            f"match ambiguous. {_REMEDY}"
        )
    at = np.full(len(index), -1)
    if labels.nlevels == index.nlevels:
        if labels.nlevels > 1 and set(labels.names) == set(index.names) - {None}:
            labels = labels.reorder_levels(index.names)
        at = labels.get_indexer(index)
    if (at < 0).any():
        raise DataError(
            f"The index of {what} lacks {diagnose.rows(int((at < 0).sum()))} of the "
            f"data, such as {diagnose.show(index[(at < 0).argmax()])}. {_REMEDY}"
        )
    return at


def _complete(column: Column, what: str) -> Column:
    if column.missing is not None:
        raise DataError(
            f"{what} is missing in {diagnose.rows(int(column.missing.sum()))} that the "
            "model uses. Fill them in, or leave those rows out with subset=."
        )
    return column
