"""The saved format: versioned plain data.

A pickle of ours names one global, ``orthoreg.saved.restore``, which must never
move. All else is lists, dicts, numbers, text and bytes. Classes are found by the
name given to `record`, so they are free to move. Their fields are the format:
to change one, raise `FORMAT_VERSION` and migrate older states in `restore`.
"""

import dataclasses
import datetime
import decimal
import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg.errors import OrthoregError

FORMAT_VERSION = 1
RECORDS: dict[str, Any] = {}
_NAMES: dict[type, str] = {}
_Class = TypeVar("_Class", bound=type)


def record(name: str) -> Callable[[_Class], _Class]:
    """Register a class under its permanent name in saved files.

    A dataclass is saved field by field. Any other class has ``_to_state()``,
    giving a dict, and a classmethod ``_from_state(**state)``.
    """

    def register(cls: _Class) -> _Class:
        RECORDS[name], _NAMES[cls] = cls, name
        return cls

    return register


@record("foreign")
class Foreign:
    """An object that is not ours, such as a fitted forest or a caller's function.

    It is unpickled on first use, so a summary opens even where it cannot.
    """

    def __init__(self, value: Any, label: str, pickled: bytes | None = None) -> None:
        self._value, self._label, self._pickled = value, label, pickled

    @property
    def value(self) -> Any:
        """The object itself."""
        if self._pickled is not None:
            try:
                self._value = pickle.loads(self._pickled)
            except Exception as error:
                raise OrthoregError(
                    f"The saved {self._label} cannot be loaded here ({error}). "
                    "Install the packages that it was saved with, or fit again."
                ) from error
            self._pickled = None
        return self._value

    def _to_state(self) -> dict[str, Any]:
        pickled = self._pickled or _dumps(self._value)
        return {"label": self._label, "pickled": pickled}

    @classmethod
    def _from_state(cls, label: str, pickled: bytes) -> "Foreign":
        return cls(None, label, pickled)


class _Pickler(cloudpickle.Pickler):
    """Keeps our classes free to move when they lie among foreign objects."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _NAMES:
            return reduce(value)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def frozen(value: Any) -> Any:
    """Copy a caller's function with the variables that it reads, as saving would."""
    try:
        return pickle.loads(_dumps(value))
    except Exception:  # it can still be used, though never saved
        return value


def reduce(value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Give what ``__reduce__`` returns for a registered object."""
    return restore, (FORMAT_VERSION, encode(value))


def restore(version: int, state: Any) -> Any:
    """Rebuild a saved object."""
    if version > FORMAT_VERSION:
        raise OrthoregError(
            f"This file has saved format {version}, and this orthoreg reads formats "
            f"up to {FORMAT_VERSION}. Upgrade orthoreg to open it."
        )
    return decode(state)


def encode(value: Any) -> Any:
    """Turn a value into plain data. Every dict in the result is a tagged node."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if type(value) is list:
        return [encode(item) for item in value]
    if isinstance(value, np.number | np.bool_ | np.str_):
        return float(value) if isinstance(value, np.floating) else value.item()
    kind, parts = _take_apart(value)
    return {"$": kind, **{key: encode(part) for key, part in parts.items()}}


def decode(state: Any) -> Any:
    """Invert `encode`."""
    if isinstance(state, list):
        return [decode(item) for item in state]
    if not isinstance(state, dict):
        return state
    parts = {key: decode(part) for key, part in state.items() if key != "$"}
    if state["$"] in _BUILDERS:
        return _BUILDERS[state["$"]](**parts)
    cls = RECORDS[state["$"]]
    return getattr(cls, "_from_state", cls)(**parts)


def _take_apart(value: Any) -> tuple[str, dict[str, Any]]:
    if type(value) in _NAMES:
        if hasattr(value, "_to_state"):
            return _NAMES[type(value)], value._to_state()
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return _NAMES[type(value)], {name: getattr(value, name) for name in fields}
    match value:
        case tuple():
            return "tuple", {"items": list(value)}
        case dict():
            return "dict", {"keys": list(value), "values": list(value.values())}
        case np.ndarray() if value.dtype.kind in "OT":
            return "objects", {"items": value.ravel().tolist(), "shape": value.shape}
        case np.ndarray():
            layout = {"dtype": value.dtype.str, "shape": value.shape}
            return "array", {"data": value.tobytes(), **layout}
        case sparse.sparray() | sparse.spmatrix():
            csr = sparse.csr_array(value)
            parts = (csr.data, csr.indices, csr.indptr)
            return "sparse", {"parts": parts, "shape": csr.shape}
        case pd.DataFrame():
            data = [column.to_numpy() for _, column in value.items()]
            axes = {"index": value.index, "columns": value.columns}
            return "frame", {"data": data, **axes}
        case pd.Index():
            return _index_apart(value)
        case datetime.datetime():
            zone = str(value.tzinfo) if value.tzinfo else None
            return "timestamp", {"text": value.isoformat(), "zone": zone}
        case datetime.date():
            return "date", {"text": value.isoformat()}
        case pd.Period():
            return "period", {"ordinal": value.ordinal, "freq": value.freqstr}
        case pd.Interval():
            ends = {"left": value.left, "right": value.right}
            return "interval", {"closed": value.closed, **ends}
        case decimal.Decimal():
            return "decimal", {"text": str(value)}
    # Labels may be of any type, and a record may hold a fitted estimator.
    return "pickle", {"data": _dumps(value)}


def _index_apart(index: pd.Index) -> tuple[str, dict[str, Any]]:
    if isinstance(index, pd.RangeIndex):
        span = {"start": index.start, "stop": index.stop, "step": index.step}
        return "range", {"name": index.name, **span}
    if isinstance(index, pd.MultiIndex):
        parts = {
            "levels": list(index.levels),
            "codes": list(map(np.array, index.codes)),
        }
        return "multiindex", {"names": list(index.names), **parts}
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        return "zoned", {"utc": index.tz_convert(None), "zone": str(index.tz)}
    return "index", {"data": index.to_numpy(), "name": index.name}


def _objects(items: list[Any], shape: tuple[int, ...]) -> Any:
    return np.fromiter(items, dtype=object, count=len(items)).reshape(shape)


def _frame(data: list[Any], index: pd.Index, columns: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(data)), index=index).set_axis(columns, axis=1)


def _timestamp(text: str, zone: str | None) -> pd.Timestamp:
    return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda items: tuple(items),
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "objects": _objects,
    "array": lambda data, dtype, shape: (
        np.frombuffer(data, dtype).reshape(shape).copy()
    ),
    "sparse": lambda parts, shape: sparse.csr_array(parts, shape=shape),
    "frame": _frame,
    "range": pd.RangeIndex,
    "multiindex": pd.MultiIndex,
    "zoned": lambda utc, zone: utc.tz_localize("UTC").tz_convert(zone),
    "index": lambda data, name: pd.Index(data, name=name, tupleize_cols=False),
    "timestamp": _timestamp,
    "date": lambda text: datetime.date.fromisoformat(text),
    "period": pd.Period,
    "interval": pd.Interval,
    "decimal": lambda text: decimal.Decimal(text),
    "pickle": lambda data: pickle.loads(data),
}
