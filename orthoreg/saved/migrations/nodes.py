"""The register of steps, and the plain nodes that they read and write."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from orthoreg.saved import values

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


def rename(version: int, **kinds: str) -> None:
    """Register steps for records that leave format `version` with only a new kind."""
    for old, new in kinds.items():
        step(version, old)(partial(lambda new, node: node | {"$": new}, new))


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


def array_node(array: Any) -> Node:
    """Make the node of an array."""
    layout = {"dtype": array.dtype.str, "shape": tuple_node(*array.shape)}
    return {"$": "array", "data": array.tobytes(), **layout}


def read(node: Any) -> Any:
    """Read a node of arrays, frames and containers. A record stays a node."""
    if isinstance(node, list):
        return [read(item) for item in node]
    if not isinstance(node, dict) or node["$"] not in values.BUILDERS:
        return node
    parts = {key: read(part) for key, part in node.items() if key != "$"}
    return values.BUILDERS[node["$"]](**parts)


def plain(value: Any) -> Any:
    """Invert `read`."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if (isinstance(value, dict) and "$" in value) or not (
        found := values.take_apart(value)
    ):
        return value
    return {"$": found[0], **{key: plain(part) for key, part in found[1].items()}}
