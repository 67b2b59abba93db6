"""Whether a caller's function, object or fitted estimator would carry rows into a file.

Each is searched as pickle would write it: through closures, globals, default arguments,
the owners of bound methods and the attributes of classes.
"""

import io
import math
import types
from collections.abc import Callable, Collection
from functools import partial
from numbers import Number
from typing import Any

import cloudpickle
import numpy as np

# Rows cannot be told from a table of constants by their values, so only this many pass.
_MOST_CONSTANTS = 64
_LONGEST_TEXT = 10_000
_MOST_BINS = 255  # the longest array of a usual estimator, but for its trees
_SOME_ROWS = {"support_vectors_", "component_indices_"}  # attributes of kernel methods
_NO_ROWS = {"Tree", "TreePredictor", "RandomState", "Generator"}
_CODE = types.FunctionType | partial | type


def in_object(value: Any, nobs: int) -> bool:
    """Tell whether an object holds a frame, or more values than a few constants."""
    most, numbers = min(_MOST_CONSTANTS, nobs // 2), 0
    for part in _parts(value, lambda x: isinstance(x, types.CodeType)):
        if _is_frame(part):
            return True
        if isinstance(part, str | bytes | bytearray):
            size = len(part) * (len(part) > _LONGEST_TEXT)
        elif shape := _shape(part):
            size = numbers = numbers + math.prod(shape)
        elif isinstance(part, Number) and not isinstance(part, bool):
            size = numbers = numbers + 1
        else:  # labels, dates and the like
            size = _length(part)
        if size > most:
            return True
    return False


def in_estimators(models: list[Any], nobs: int) -> bool:
    """Tell whether fitted estimators keep their rows, or call functions that do.

    Their own parameters may be many, so an array counts only if it is as long as the
    rows that they were fitted to, or as all the rows.
    """
    parts = _parts(models, lambda x: isinstance(x, _CODE) or _is_parameters(x))
    states = [getattr(x, "__dict__", {}) for x in parts if hasattr(type(x), "fit")]
    fitted, widths = (
        {state[key] for state in states if key in state}
        for key in ("n_samples_fit_", "n_features_in_")
    )
    lengths = {n for x in parts for n in _shape(x) or [_length(x)]} - widths
    return (
        any(_SOME_ROWS & state.keys() for state in states)
        or any(n in {nobs, *fitted} or n > max(nobs, _MOST_BINS) for n in lengths)
        or any(map(_is_frame, parts))
        or any(in_object(x, nobs) for x in parts if isinstance(x, _CODE))
    )


def _parts(value: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    """List all that a pickle of `value` holds, down to arrays and other leaves."""
    found = []

    class Search(cloudpickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            found.append(part)
            boxes = isinstance(part, np.ndarray) and part.dtype == object
            whole = _is_frame(part) or (_shape(part) and not boxes) or is_leaf(part)
            return 0 if whole else None

    Search(io.BytesIO()).dump(value)
    return found


def _is_parameters(value: Any) -> bool:
    """Tell a tree, a random state, or one of our own learners."""
    kind = type(value)
    ours = hasattr(kind, "holds_no_rows") and value.holds_no_rows
    return ours or kind.__name__ in _NO_ROWS


def _is_frame(value: Any) -> bool:
    """Tell a table of pandas, polars or Arrow, and any of Dask's collections."""
    kind = type(value)
    table = hasattr(kind, "columns") and hasattr(kind, "shape")
    return table or hasattr(kind, "__dask_graph__")


def _shape(value: Any) -> tuple[int, ...]:
    known = hasattr(type(value), "shape") and not _is_frame(value)
    return shape if known and isinstance(shape := value.shape, tuple) else ()


def _length(value: Any) -> int:
    """Count the items of a container, unless they are estimators or text's letters."""
    if not isinstance(value, Collection) or isinstance(value, str | bytes | np.ndarray):
        return 0
    return sum(not hasattr(item, "predict") for item in value)
