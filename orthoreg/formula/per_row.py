"""Values given beside the data, one per row: labels, weights and subsets."""

from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Ints
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import diagnose
from orthoreg.formula.columns import Column, clean, read_columns, sorted_factor


def align(values: Any, data: pd.DataFrame | None, design: Design, what: str) -> Any:
    """Give per-row values for the rows that a design kept.

    Parameters
    ----------
    values : str, Series or array_like
        A column of `data`; a Series, matched by index; or one entry per row of the
        data or per row kept. A frame or matrix gives a matrix.
    data : DataFrame or None
        What the design was built from; None for arrays.
    design : Design
    what : str
        The argument's name, for messages.

    Returns
    -------
    ndarray
        A new array with no missing value.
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
        columns = list(read_columns(data, [values]).values())
    elif isinstance(values, pd.Series | pd.DataFrame):
        rows = _match(values.index, data, design, what)
        columns = [clean(x, what) for _, x in pd.DataFrame(values).items()]
    else:
        values, columns = _positional(values, what)
        if len(values) == design.nobs != design.n_given:
            rows = None
        elif len(values) != design.n_given:
            kept = f" ({design.nobs:,} kept)" if design.nobs != design.n_given else ""
            raise DataError(
                f"{what} has {len(values):,} entries, and the data have "
                f"{design.n_given:,} rows{kept}. Give one per row."
            )
    arrays = [np.array(_complete(column.take(rows), what).values) for column in columns]
    if isinstance(values, str) or values.ndim == 1:
        return arrays[0]
    mixed = len({array.dtype for array in arrays}) > 1
    return np.column_stack(
        [pd.Series(x).astype(object) if mixed else x for x in arrays]
    )


def factor(values: Any, name: str) -> Factor:
    """Code labels by their rank among the sorted distinct ones."""
    return sorted_factor(_complete(clean(values, name), name), name)


def column_for(values: Any, index: pd.Index, what: str) -> Column:
    """Give per-row values as one more column of the data with this index."""
    if isinstance(values, pd.Series):
        same = values.index.equals(index)
        return clean(values, what).take(
            None if same else _by_label(values.index, index, what)
        )
    values, columns = _positional(values, what)
    if len(values) != len(index) or len(columns) != 1:
        raise DataError(
            f"{what} must be a column name or have one entry for each of the "
            f"{len(index):,} rows, and has the shape {values.shape}."
        )
    return columns[0]


def subset_rows(subset: Any, index: pd.Index) -> Ints | None:
    """Give the positions that a mask or index labels select, in the data's order."""
    if subset is None:
        return None
    if isinstance(subset, slice):
        return np.sort(
            np.arange(len(index))[
                index.slice_indexer(subset.start, subset.stop, subset.step)
            ]
        )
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


def _positional(values: Any, what: str) -> tuple[Any, list[Column]]:
    if isinstance(values, list | tuple | range):
        if any(isinstance(item, pd.Series) for item in values[:1]):
            raise DataError(f"Pass several Series for {what} as one DataFrame.")
        values = np.array(values, dtype=object)
    elif not isinstance(values, pd.api.extensions.ExtensionArray | pd.Index):
        values = np.asanyarray(values)
    if values.ndim not in (1, 2):
        raise DataError(f"{what} must be a column name or have one entry per row.")
    return values, [
        clean(x, what) for x in ([values] if values.ndim == 1 else values.T)
    ]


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
    remedy = "Give it the data's index, or pass .to_numpy() to match rows by position."
    if not (labels.is_unique and index.is_unique):
        raise DataError(
            f"{what} has another index than the data, and repeated labels make the "
            f"match ambiguous. {remedy}"
        )
    at = np.full(len(index), -1)
    if labels.nlevels == index.nlevels:
        if labels.nlevels > 1 and set(labels.names) == set(index.names) - {None}:
            labels = labels.reorder_levels(index.names)
        at = labels.get_indexer(index)
    if (at < 0).any():
        raise DataError(
            f"The index of {what} lacks {diagnose.rows(int((at < 0).sum()))} of the "
            f"data, such as {diagnose.show(index[(at < 0).argmax()])}. {remedy}"
        )
    return at


def _complete(column: Column, what: str) -> Column:
    if column.missing is not None:
        raise DataError(
            f"{what} is missing in {diagnose.rows(int(column.missing.sum()))} that the "
            "model uses. Fill them in, or leave those rows out with subset=."
        )
    return column
