"""The saved format: versioned plain data.

A pickle of ours names one global, ``orthoreg.saved.restore``, which must never
move. All else is lists, dicts, numbers, text and bytes. Each dict is a node, whose
kind is under the key "$": a record, or one of the plain kinds in `values`.

schema      each record's keys, so that classes and fields are free to change name
migrations  from each format to the next
values      arrays, frames, indexes and labels
rows        whether an object that is not ours holds rows
"""

import dataclasses
import importlib
import io
import os
import pickle
import secrets
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import cloudpickle
import numpy as np

from orthoreg.errors import OrthoregError, OrthoregWarning
from orthoreg.saved import migrations, rows, schema, values

FORMAT_VERSION = 3
RECORDS: dict[str, Any] = {}
_NAMES: dict[type, str] = {}
_Class = TypeVar("_Class", bound=type)
_PUBLIC = [
    f"orthoreg{part}"
    for part in ("", ".moments", ".streaming", ".results", ".simulation")
]
_LEFT_OUT = (
    "The {} may hold rows of the data, so after remove_data it is not saved, and the "
    "file cannot predict with it. To keep it, save the whole fit. Or let it hold no "
    "frame and no long array: compute what it needs, such as a quantile, beforehand."
)


def record(name: str, form: str = "") -> Callable[[_Class], _Class]:
    """Register a class under its permanent name in saved files.

    A dataclass is saved field by field. Any other class has ``_to_state()``,
    giving a dict, and a classmethod ``_from_state(**state)``. What a file lacks
    takes its default. The package's own records are also listed in `schema`.
    Classes that do one job share a name, and each has its own `form`.
    """
    name = f"{name}/{form}" if form else name

    def register(cls: _Class) -> _Class:
        if name in values.BUILDERS or RECORDS.get(name, cls).__name__ != cls.__name__:
            raise OrthoregError(f"The record name {name!r} is taken. Choose another.")
        RECORDS[name], _NAMES[cls] = cls, name
        return cls

    return register


@record("foreign")
class Foreign:
    """An object that is not ours, such as a fitted forest or a caller's function.

    It is unpickled on first use, so a summary opens even where it cannot. A list is
    one of fitted estimators. An empty pickle stands for an object that was left out.
    """

    def __init__(self, value: Any, label: str, pickled: bytes | None = None) -> None:
        self._value, self._label, self._pickled = value, label, pickled

    @property
    def value(self) -> Any:
        """The object itself."""
        if self._pickled == b"":
            raise OrthoregError(_LEFT_OUT.format(self._label))
        if self._pickled is not None:
            try:
                self._value = _loads(self._pickled)
            except Exception as error:
                raise OrthoregError(
                    f"The saved {self._label} cannot be loaded here ({error}). "
                    "Install the packages that it was saved with, or fit again."
                ) from error
            self._pickled = None
        return self._value

    def left_out(self) -> "Foreign":
        """Give a stand-in that refuses to be used, and say so now."""
        warnings.warn(_LEFT_OUT.format(self._label), OrthoregWarning, stacklevel=2)
        return Foreign(None, self._label, b"")

    def _less_rows(self, nobs: int) -> "Foreign":
        if self._pickled == b"":
            return self
        search = rows.in_estimators if isinstance(self.value, list) else rows.in_object
        return self.left_out() if search(self.value, nobs) else self

    def _to_state(self) -> dict[str, Any]:
        pickled = _dumps(self._value) if self._pickled is None else self._pickled
        return {"label": self._label, "pickled": pickled}

    @classmethod
    def _from_state(cls, label: str, pickled: bytes) -> "Foreign":
        return cls(None, label, pickled)


@dataclasses.dataclass(frozen=True)
class WithoutRows:
    """A value to save without those foreign objects in it that hold rows.

    A record that can hold any has ``_less_rows(nobs)``, which gives one that does not.
    """

    value: Any
    nobs: int


def write(value: Any, fname: str | os.PathLike[str] | IO[bytes]) -> None:
    """Pickle to a path or an open file. A file is replaced whole, or not at all."""
    content = pickle.dumps(value)
    pickle.loads(content)  # what cannot be opened must not replace what can
    if not isinstance(fname, str | os.PathLike):
        fname.write(content)
    elif Path(fname).exists() and not Path(fname).is_file():  # a pipe or a device
        Path(fname).write_bytes(content)
    else:
        try:
            _replace(Path(os.path.realpath(fname)), content)
        except OSError as error:
            if error.errno:  # name the file that was asked for, not the temporary one
                error.filename = os.fspath(fname)
            raise


def _replace(target: Path, content: bytes) -> None:
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            alike = not target.exists() or _copy_access(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if alike:
            os.replace(draft, target)
        else:  # only the file itself can have its group; the draft showed there is room
            draft.unlink()
            target.write_bytes(content)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(target: Path, draft: Path) -> bool:
    """Give `draft` the mode, group and, if allowed, owner; False if not the group."""
    open(target, "ab").close()  # refuses a read-only file
    old = target.stat()
    draft.chmod(0o600)
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError, AttributeError):  # Windows has no chown
            os.chown(draft, owner, group)
    if alike := draft.stat().st_gid == old.st_gid:
        draft.chmod(old.st_mode & 0o777)
    return alike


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
    for older in range(version, FORMAT_VERSION):
        state = migrations.upgrade(older, state)
    return decode(state)


def encode(value: Any, nobs: int | None = None) -> Any:
    """Turn a value into plain data. `nobs` is given within a `WithoutRows`."""
    if isinstance(value, WithoutRows):
        return encode(value.value, value.nobs)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if type(value) is list:
        return [encode(item, nobs) for item in value]
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return float(value) if isinstance(value, np.floating) else value.item()
    if type(value) in _NAMES:
        kind = _NAMES[type(value)]
        if nobs is not None and hasattr(value, "_less_rows"):
            value = value._less_rows(nobs)
        parts = schema.to_keys(kind, _state(value))
    else:
        # Labels may be of any type, and a record may hold a fitted estimator.
        kind, parts = values.take_apart(value) or ("pickle", {"data": _dumps(value)})
    return {"$": kind, **{key: encode(part, nobs) for key, part in parts.items()}}


def decode(state: Any) -> Any:
    """Invert `encode`."""
    if isinstance(state, list):
        return [decode(item) for item in state]
    if not isinstance(state, dict):
        return state
    kind = state["$"]
    parts = {key: decode(part) for key, part in state.items() if key != "$"}
    if kind == "pickle":
        return _loads(parts["data"])
    if kind in values.BUILDERS:
        return values.BUILDERS[kind](**parts)
    if kind not in RECORDS:
        raise OrthoregError(
            f"This file holds a record {kind!r}, which is not known here. Import the "
            "module that defines it before opening the file, or upgrade orthoreg."
        )
    build = getattr(RECORDS[kind], "_from_state", RECORDS[kind])
    return build(**schema.to_attributes(kind, parts))


def _state(value: Any) -> dict[str, Any]:
    if hasattr(value, "_to_state"):
        return dict(value._to_state())
    fields = [field.name for field in dataclasses.fields(value) if field.init]
    return {name: getattr(value, name) for name in fields}


class _Pickler(cloudpickle.Pickler):
    """Keeps our records free to move when they lie among foreign objects."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _NAMES:
            return reduce(value)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Finds our public names in foreign pickles, wherever they are defined now.

    A caller's loss that inherits from ``Loss`` names the module that defined it.
    """

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _import
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            for public in _PUBLIC if module.startswith("orthoreg.") else ():
                if name.split(".")[0] in _import(public).__all__:
                    return super().find_class(public, name)
            raise


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        if not module.startswith("orthoreg."):
            raise
        # cloudpickle imports each submodule whose name a function happens to use.
        return None


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _loads(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()
