"""The register of steps, and the plain nodes that they read and write."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Node: TypeAlias = dict[str, Any]
Step: TypeAlias = Callable[[Node], Any]
_STEPS: dict[tuple[int, str], Step] = {}


def upgrade(version: int, state: Any) -> Any:
    """Turn plain data of format `version` into that of the next."""
    if isinstance(state, list):
        return [upgrade(version, item) for item in state]
    if not isinstance(state, dict):
        return state
    node = {key: upgrade(version, part) for key, part in state.items()}
    found = _STEPS.get((version, node["$"]))
    return found(node) if found else node


def step(version: int, kind: str) -> Callable[[Step], Step]:
    """Register the step that takes the record `kind` out of format `version`."""
    return lambda function: _STEPS.setdefault((version, kind), function)


def as_dict(node: Node) -> dict[Any, Any]:
    """Read the node of a dict."""
    return dict(zip(node["keys"], node["values"], strict=True))


def dict_node(**items: Any) -> Node:
    """Make the node of a dict."""
    return {"$": "dict", "keys": list(items), "values": list(items.values())}


def tuple_node(*items: Any) -> Node:
    """Make the node of a tuple."""
    return {"$": "tuple", "items": list(items)}


def read_array(node: Node) -> Any:
    """Read the node of an array."""
    return np.frombuffer(node["data"], node["dtype"]).reshape(node["shape"]["items"])


def array_node(values: Any) -> Node:
    """Make the node of an array."""
    layout = {"dtype": values.dtype.str, "shape": tuple_node(*values.shape)}
    return {"$": "array", "data": values.tobytes(), **layout}
