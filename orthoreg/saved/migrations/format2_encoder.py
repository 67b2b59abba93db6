"""From format 2 to format 3: a formula, its factors and its encoder.

Format 2 had a kind of record for each part that is now a dict.
"""

from typing import Any

from orthoreg.saved.migrations.nodes import (
    Node,
    array_node,
    dict_node,
    read_array,
    step,
    tuple_node,
)

_RENAMED = {"formula": "text", "expressions": "factors", "formats": "date_formats"}


def _as_dict_node(node: Node | None) -> Node | None:
    return node and dict_node(**{key: x for key, x in node.items() if key != "$"})


@step(2, "plan")
def _formula(node: Node) -> Node:
    parts = {key: _as_dict_node(node.get(key)) for key in ("roles", "panel")}
    return (
        {_RENAMED.get(key, key): x for key, x in node.items()}
        | parts
        | {"$": "formula"}
    )


@step(2, "encoder")
def _encoder(node: Node) -> Node:
    codings = node["codings"]
    codings["values"] = list(map(_as_dict_node, codings["values"]))
    node.pop("detached", None)
    arrays = _as_dict_node(node.get("arrays"))
    return _formula(node) | {"$": "encoder", "arrays": arrays}


@step(2, "contrast")
def _contrast(node: Node) -> Node:
    return tuple_node(node["matrix"], node["suffixes"])


@step(2, "expression")
def _factor(node: Node) -> Node:
    calls, states = node["calls"]["items"], node["states"]["items"]
    for call, state in zip(calls, states, strict=False):
        # A caller's transform was named twice, and left out only in its state.
        call["items"][0] = state.get("function", call["items"][0])
    return node | {"$": "factor", "states": tuple_node(*map(_state, states))}


def _state(node: Node) -> Any:
    if node["$"] == "memorized":
        return node["attributes"]
    if node["$"] == "spline":
        node["lower_bound"], node["upper_bound"] = node.pop("lower"), node.pop("upper")
    elif node["$"] == "cubic_spline":
        knots = read_array(node["knots"])
        return dict_node(
            knots=array_node(knots[1:-1]),
            lower_bound=float(knots[0]),
            upper_bound=float(knots[-1]),
            constraints=node["constraints"],
        )
    return _as_dict_node(node)
