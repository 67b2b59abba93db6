"""Where data enter: any column becomes numbers, booleans, times or labels."""

import numbers
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.design import Factor
from orthoreg.errors import DataError
from orthoreg.formula.diagnose import check_text, check_value_labels, no_such_column

Kind = Literal["number", "boolean", "time", "text", "category"]
_NUMERIC = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
_BLOCK = 4096  # rows


@dataclass(frozen=True)
class Column:
    """A column in one of a few plain forms. It may be a view of the caller's data."""

    values: Any  # a numpy array; for times and labels also a pandas array
    kind: Kind
    missing: Bools | None = None  # None if nothing is
    finite: bool = True  # False if it may hold an infinite number
    objects: Any = None  # the Decimals, dates or text that `values` were made from
    marked: Any = None  # the options of C(), if the formula made it a category

    def take(self, rows: Ints | None) -> "Column":
        """Keep some rows, or all."""
        if rows is None:
            return self
        missing = None if self.missing is None else _any(self.missing[rows])
        objects = None if self.objects is None else self.objects[rows]
        return replace(self, values=self.values[rows], missing=missing, objects=objects)

    def present(self) -> "Column":
        """Keep the rows that have a value."""
        gaps = self.missing
        return self if gaps is None else self.take(np.flatnonzero(~gaps))

    def masked(self, gaps: Bools) -> "Column":
        """Mark further rows as missing."""
        gaps = gaps if self.missing is None else gaps | self.missing
        return replace(self, missing=_any(gaps))

    def numbers(self) -> Floats:
        """Give the values as numbers, times as days. Not for labels."""
        return days(self.values) if self.kind == "time" else self.values

    def series(self, index: pd.Index, integers: Any) -> pd.Series:
        """Copy it for a formula's code, with whole numbers in the dtype `integers`.

        If that is float, all numbers are float64. If not, others keep their type.
        """
        values, dtype = self.values, self.values.dtype
        if self.kind == "text" or (self.objects is not None and integers is not float):
            values = np.array(values if self.objects is None else self.objects, object)
            if self.missing is not None:
                values[self.missing] = np.nan
            return pd.Series(values, index, dtype=object, copy=False)
        if self.kind in ("time", "category"):
            return pd.Series(values, index, copy=True)
        if self.missing is not None:
            values = np.where(self.missing, np.nan, values.astype(float))
        elif self.kind == "boolean" or (
            integers is not float and dtype in (np.uint64, np.float32)
        ):
            values = values.copy()
        else:
            values = values.astype(integers if dtype.kind in "iu" else float)
        return pd.Series(values, index, copy=False)


@dataclass(frozen=True)
class CleanFrame:
    """Cleaned columns, and the positions of the rows in play (None for all)."""

    columns: dict[Any, Column]
    index: pd.Index  # of all rows
    rows: Ints | None = None
    # By variable of lag(): among all rows, those whose earlier row does not exist.
    unlagged: dict[Any, Bools] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.index if self.rows is None else self.rows)

    @property
    def positions(self) -> Ints:
        """The rows in play."""
        return np.arange(len(self.index)) if self.rows is None else self.rows

    @property
    def labels(self) -> pd.Index:
        """The index of the rows in play."""
        return self.index if self.rows is None else self.index[self.rows]

    def column(self, name: Any) -> Column:
        """Give one column on the rows in play."""
        return self.columns[name].take(self.rows)

    def gaps(self, name: Any) -> Bools | None:
        """Mark the rows in play that lack a column; None if there are none."""
        gaps = self.columns[name].missing
        return gaps if gaps is None or self.rows is None else _any(gaps[self.rows])

    def any_gaps(self, names: Iterable[Any]) -> Bools:
        """Mark the rows in play that lack any of some columns."""
        found = np.zeros(len(self), dtype=bool)
        for name in names:
            if (gaps := self.gaps(name)) is not None:
                found |= gaps
        return found

    def without(self, drop: Bools) -> "CleanFrame":
        """Leave out some of the rows in play."""
        return replace(self, rows=self.positions[~drop]) if drop.any() else self


def as_frame(data: Any) -> Any:
    """Convert a polars frame, lazy or not, or an Arrow table; pass all else through."""
    library = type(data).__module__.partition(".")[0]
    if library == "polars" and hasattr(data, "lazy"):
        data = data.lazy().collect()
        # Arrow has no such integers. As Python's, they stay exact.
        wide = [x for x, dtype in data.schema.items() if "Int128" in str(dtype)]
        frame = as_frame(data.drop(wide).to_arrow())
        objects = {x: pd.Series(data[x].to_list(), dtype=object) for x in wide}
        return frame.assign(**objects)[data.columns] if wide else frame
    if library == "pyarrow" and hasattr(data, "schema"):
        frame = data.to_pandas(integer_object_nulls=True)
        # A pandas frame's categories were chosen, and come back as they were.
        if not data.schema.pandas_metadata:
            for name, column in frame.select_dtypes("category").items():
                frame[name] = _without_arrival_order(column.array)
        return frame
    return data


def _without_arrival_order(labels: pd.Categorical) -> pd.Categorical:
    """Sort an unordered Arrow dictionary, which lists its labels as they came."""
    if labels.ordered:
        return labels
    return labels.set_categories(labels.categories.take(sort_order(labels.categories)))


def read_columns(frame: pd.DataFrame, names: Sequence[Any]) -> dict[Any, Column]:
    """Clean the named columns of a frame."""
    check_frame(frame)
    have = frame.columns
    repeated = set() if have.is_unique else set(have[have.duplicated()])
    for name in names:
        if name in repeated:
            raise DataError(
                f"The data have {(have == name).sum()} columns named {name!r}. Rename "
                "them, or keep the first: data.loc[:, ~data.columns.duplicated()]."
            )
        if name not in have:
            raise no_such_column(name, frame)
    if len(names) > 200 and len(frame) < 20_000 and (frame.dtypes == "float64").all():
        # Here a Series per column would cost more than a copy of them all.
        columns = frame.to_numpy().T
        return clean_all((name, columns[have.get_loc(name)]) for name in names)
    return clean_all((name, frame[name]) for name in names)


def check_frame(frame: Any) -> None:
    """Refuse what is not a pandas frame with one row of names."""
    if not isinstance(frame, pd.DataFrame):
        remedy = ".to_pandas()" if hasattr(frame, "to_pandas") else "pd.DataFrame(data)"
        raise DataError(
            f"The data must be a pandas DataFrame, not {type(frame).__name__}. "
            f"Convert them with {remedy}."
        )
    if isinstance(frame.columns, pd.MultiIndex):
        raise DataError(
            "The data's columns have several levels of names. Flatten them: "
            'data.columns = ["_".join(map(str, name)) for name in data.columns].'
        )


def clean_all(named: Iterable[tuple[Any, Any]]) -> dict[Any, Column]:
    """Clean many columns, with one pass over those that are finite floats."""
    arrays = {name: _array(values) for name, values in named}
    floats = [
        name
        for name, array in arrays.items()
        if type(array) is np.ndarray and array.dtype.kind == "f"
    ]
    sums = np.zeros(len(floats))
    with np.errstate(all="ignore"):
        for rows in row_blocks([arrays[name] for name in floats]):
            # A sum of squares is the fastest way to find a NaN or an infinity.
            sums += [(part := arrays[name][rows]).dot(part) for name in floats]
    finite = {name for name, ok in zip(floats, np.isfinite(sums), strict=True) if ok}
    return {
        name: Column(array, "number") if name in finite else clean(array, name)
        for name, array in arrays.items()
    }


def row_blocks(arrays: Sequence[Floats]) -> list[slice]:
    """Cut the rows, if these are columns of a row-major table, to suit the cache."""
    if sum(not array.flags.c_contiguous for array in arrays) < 4:
        return [slice(None)]
    return [slice(i, i + _BLOCK) for i in range(0, len(arrays[0]), _BLOCK)]


def _array(values: Any) -> Any:
    if isinstance(values, pd.Series | pd.Index):
        plain = isinstance(values.dtype, np.dtype)
        values = values.values if plain else values.array
    if type(values) is np.ndarray and not values.dtype.isnative:
        return values.astype(values.dtype.newbyteorder("="))
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.nan, values.data.astype(object))
    if isinstance(values, list | tuple):
        return np.fromiter(values, dtype=object, count=len(values))
    return values


def clean(values: Any, name: Any) -> Column:
    """Bring a one-dimensional array of any dtype to a plain form."""
    array = _array(values)
    dtype = array.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return Column(array, "category", _any(array.codes < 0))
    if isinstance(dtype, pd.ArrowDtype) and hasattr(dtype.pyarrow_dtype, "ordered"):
        labels = array.__arrow_array__().to_pandas().array
        return clean(_without_arrival_order(labels), name)
    if isinstance(dtype, pd.SparseDtype):
        return clean(np.asarray(array), name)
    if isinstance(dtype, pd.StringDtype):
        return Column(array, "text", _any(array.isna()))
    if dtype.kind == "c":
        raise DataError(f"{name} holds complex numbers. Use its real part or modulus.")
    if dtype.kind in "Mm" or isinstance(dtype, pd.PeriodDtype):
        if isinstance(dtype, pd.ArrowDtype):
            array = array.to_numpy(object, na_value=None)
        if isinstance(array, np.ndarray):
            index = pd.TimedeltaIndex if dtype.kind == "m" else pd.DatetimeIndex
            array = index(array).array
        return Column(array, "time", _any(array.isna()))
    if dtype.kind == "f":
        if not isinstance(dtype, np.dtype):
            array = array.to_numpy(float, na_value=np.nan)
        return Column(array, "number", _any(np.isnan(array)), not np.isinf(array).any())
    if dtype.kind in "iub":
        kind: Kind = "boolean" if dtype.kind == "b" else "number"
        if isinstance(dtype, np.dtype):
            return Column(array, kind)
        # Whole numbers stay whole: as floats, long identifiers would merge.
        filled = array.fillna(False if dtype.kind == "b" else 0)
        return Column(filled.to_numpy(dtype.numpy_dtype), kind, _any(array.isna()))
    return _clean_objects(np.asarray(array, dtype=object), name)


def _clean_objects(array: Any, name: Any) -> Column:
    missing = _any(pd.isna(array))
    present = array if missing is None else array[~missing]
    inferred = pd.api.types.infer_dtype(present, skipna=False)
    if inferred in ("mixed", "mixed-integer", "complex") and all(
        isinstance(value, numbers.Number | np.bool_) for value in present
    ):
        if any(isinstance(value, complex) for value in present):
            return clean(present.astype(complex), name)
        inferred = "floating"
    if inferred in (*_NUMERIC, "boolean"):
        dtype = {"boolean": bool, "integer": np.int64}.get(inferred, float)
        try:
            present = present.astype(dtype)
        except OverflowError:
            return Column(array, "text", missing)
        values = np.zeros(len(array), dtype)
        values[slice(None) if missing is None else ~missing] = present
        kind: Kind = "boolean" if inferred == "boolean" else "number"
        objects = array if inferred == "decimal" else None
        return Column(values, kind, missing, not np.isinf(values).any(), objects)
    if inferred in ("date", "datetime", "datetime64", "timedelta", "period"):
        index = {"timedelta": pd.TimedeltaIndex, "period": pd.PeriodIndex}
        try:
            given = array if missing is None else np.where(missing, None, array)
            column = clean(index.get(inferred, pd.DatetimeIndex)(given), name)
            return replace(column, objects=array) if inferred == "date" else column
        except (ValueError, TypeError) as error:
            raise DataError(
                f"The dates in {name} cannot be put on one scale ({error}). "
                "Convert them with pd.to_datetime(column, utc=True)."
            ) from None
    return Column(array, "text", missing)


def _any(mask: Any) -> Bools | None:
    return np.asarray(mask) if mask.any() else None


def days(times: Any) -> Floats:
    """Count days, since 1970 for dates."""
    index = pd.Index(times)
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex):
        naive = index if index.tz is None else index.tz_convert(None)
        return (naive.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    return index.to_numpy() / np.timedelta64(1, "D")


def distinct(column: Column, name: Any) -> Factor:
    """Give the labels that occur, in no set order."""
    if column.values.ndim > 1:
        raise DataError(f"{name} gives several columns, so it is not a category.")
    try:
        codes, found = pd.factorize(column.values)
    except TypeError:
        raise DataError(
            f"{name} holds lists or other objects that are neither numbers nor labels. "
            "Spread them over columns, or leave it out."
        ) from None
    if column.kind == "category":
        levels = found.categories.take(found.codes)
        if not isinstance(levels.dtype, np.dtype | pd.IntervalDtype):
            plain = clean(levels, name)
            levels = _index(plain.values, plain.kind)
        return Factor(str(name), codes, levels)
    return Factor(str(name), codes, _index(found, column.kind))


def _index(values: Any, kind: Kind) -> pd.Index:
    if kind == "text":
        return pd.Index(np.asarray(values, object), dtype=object, tupleize_cols=False)
    wide = kind == "number" and values.dtype.kind == "f"
    return pd.Index(values.astype(float) if wide else values)


def sort_order(levels: pd.Index) -> Ints:
    """Order labels; those of mixed types go numbers first, then by type and text."""
    try:
        return np.asarray(levels.argsort())
    except TypeError:
        keys = [
            ("", level)
            if isinstance(level, numbers.Real)
            else (str(type(level)), str(level))
            for level in levels
        ]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=np.intp)


def sorted_factor(column: Column, name: Any) -> Factor:
    """Code a column with no missing value by its sorted labels."""
    found = distinct(column, name)
    order = sort_order(found.levels)
    return Factor(found.name, np.argsort(order)[found.codes], found.levels.take(order))


def crossed_names(name: Any, columns: Container[Any]) -> tuple[Any, ...]:
    """Read "a:b" as two columns, unless it is the name of one."""
    crossed = isinstance(name, str) and name not in columns and ":" in name
    return tuple(map(str.strip, name.split(":"))) if crossed else (name,)


def cross(parts: Sequence[Factor]) -> Factor:
    """Code the combinations that occur of some factors, in their levels' order."""
    if len(parts) == 1:
        return parts[0]
    codes = parts[0].codes
    for part in parts[1:]:
        cells = codes * len(part.levels) + part.codes
        _, first, codes = np.unique(cells, return_index=True, return_inverse=True)
    levels = pd.MultiIndex([x.levels for x in parts], [x.codes[first] for x in parts])
    return Factor(":".join(part.name for part in parts), codes, levels)


def positions(values: Any, levels: pd.Index) -> Ints:
    """Find values among levels that several threads may be searching; -1 if absent."""
    # pandas 2 fills an index's hash table on first use, and others read it half full.
    return levels.copy(deep=True).get_indexer(values)


def locate(labels: pd.Index, levels: pd.Index) -> Ints:
    """Find labels among levels by value, so that 1 is 1.0 and True; -1 if absent."""
    at = positions(labels, levels)
    if (at < 0).any():
        position = {level: i for i, level in enumerate(levels)}
        at = np.array([position.get(label, -1) for label in labels], dtype=np.intp)
    return at


def append(levels: pd.Index, new: pd.Index) -> pd.Index:
    """Add levels, and leave the old ones as they are: 1 does not become 1.0."""
    if not len(new):
        return levels
    if new.dtype == levels.dtype != object:
        return levels.append(new)
    if levels.dtype.kind == "i" and new.dtype.kind == "f" and (new % 1 == 0).all():
        return levels.append(new.astype(np.int64))
    return pd.Index([*levels, *new], dtype=object, tupleize_cols=False)


def refuse_misread(column: Column, name: Any) -> pd.Index:
    """Refuse labels that are numbers or dates which were misread, or else give them."""
    found = distinct(column, name)
    if column.kind == "category":
        check_value_labels(name, found.levels, refuse=True)
    check_text(name, found.levels, np.bincount(found.codes), labels_allowed=False)
    return found.levels
