"""From each saved format to the next, on plain data.

A step takes one record's node, a dict of its keys with its kind under "$", and gives
the node of the next format, which may be of another kind. The nodes inside it have
been migrated already. Steps name no class, so they never need to change.

A renamed field needs no step (see `schema`), and nor does a new key with a default.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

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
    step = _STEPS.get((version, node["$"]))
    return step(node) if step else node


def _step(version: int, kind: str) -> Callable[[Step], Step]:
    """Register the step that takes the record `kind` out of format `version`."""
    return lambda step: _STEPS.setdefault((version, kind), step)


def _as_dict(node: Node) -> dict[Any, Any]:
    return dict(zip(node["keys"], node["values"], strict=True))


@_step(1, "memorized")
def _memorized(node: Node) -> Node:
    """Format 1 kept the private attributes of patsy's ``cr``, ``cc`` and ``te``."""
    if not isinstance(node["function"], str):  # a caller's own transform
        return node
    attributes = _as_dict(node["attributes"])
    constraints = attributes["_constraints"]
    if node["function"] == "te":
        return {"$": "tensor_product", "constraints": constraints}
    spline = {"knots": attributes["_all_knots"], "cyclic": attributes["_cyclic"]}
    return {"$": "cubic_spline", "constraints": constraints, **spline}


@_step(1, "stream_warm_up")
def _stream_warm_up(node: Node) -> Node:
    """Format 1 kept the plan as a dict."""
    return node | {"plan": {"$": "plan", **_as_dict(node["plan"])}}
