"""From format 2 to format 3: predictors.

A record that has no step here, such as "auto_features" or "curve", is read by the step
of the record that holds it.
"""

from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.saved.migrations.nodes import (
    Node,
    array_node,
    read_array,
    step,
    tuple_node,
)

_TAILS = 4  # a spline's last functions, which the stack's curves did not have


@step(2, "predictor_part")
def _predictor_part(node: Node) -> Node:
    """The view was a record of its own."""
    view = node.pop("view", {})
    return view | node


@step(2, "side_by_side")
def _side_by_side(node: Node) -> Node:
    return {"$": "blend", "members": node["columns"]}


# The default learner


@step(2, "auto_folds")
def _auto_folds(node: Node) -> Node:
    """Write the shares as a blend of net targets, and one that restores the first."""
    shares, slopes, limits = (
        read_array(node["blend"][key]) for key in ("shares", "slopes", "limits")
    )
    (t, n_arms), every = shares.shape, np.eye(shares.size)
    others = np.kron(np.outer(slopes, np.eye(t)[0]), np.eye(n_arms))
    flexible = np.diag(shares.ravel())[np.repeat(shares.any(axis=1), n_arms)]
    weights = np.vstack([(every - others) * (1 - shares.ravel()), flexible])
    net = {
        "$": "blend",
        "members": tuple_node(node["lasso"], *node["members"]["items"]),
        "weights": array_node(weights),
        "bounds": array_node(np.repeat(limits, n_arms, axis=1)),
    }
    restoring = array_node(every + others)
    return {"$": "blend", "members": tuple_node(net), "weights": restoring}


@step(2, "auto_member")
def _auto_member(node: Node) -> Node:
    return node["adaptive"] | {"$": "basis_regression", "offset": node["base"]}


@step(2, "auto_basis")
def _auto_basis(node: Node) -> Node:
    features = node.pop("features")
    return features | node | {"$": "term_basis"}


@step(2, "auto_spline")
def _auto_spline(node: Node) -> Node:
    reach = float(np.ptp(read_array(node["knots"]))) / 6
    return tuple_node(*(node[k] for k in ("warp", "knots", "weights", "sizes")), reach)


@step(2, "auto_trees")
def _auto_trees(node: Node) -> Node:
    return tuple_node(node["features"], node["cuts"], node["leaves"])


# One fold's model


def _sum(members: list[Any], weights: list[float], intercept: float = 0.0) -> Node:
    return {
        "$": "estimator_sum",
        "members": tuple_node(*members),
        "weights": tuple_node(*weights),
        "intercept": intercept,
    }


@step(2, "constant")
def _constant(node: Node) -> Node:
    return _sum([], [], node["value"])


@step(2, "probability")
def _probability(node: Node) -> Node:
    low, high = node["low"], node["high"]
    return _sum([node["classifier"]], [high - low], low) | {"probability": True}


@step(2, "by_name")
def _by_name(node: Node) -> Node:
    return _sum([node["estimator"]], [1.0]) | {"columns": node["columns"]}


@step(2, "trees")
def _trees(node: Node) -> Node:
    members = node["ensembles"]["items"]
    weights = [node["scale"]] * len(members)
    return _sum(members, weights, node["mean"]) | {"edges": node["edges"]}


@step(2, "stack")
def _stack(node: Node) -> Node:
    pairs = [pair["items"] for pair in node["members"]["items"]]
    weights = [node["scale"] * weight for weight, _ in pairs]
    return _sum([model for _, model in pairs], weights, node["mean"])


@step(2, "line")
def _line(node: Node) -> Node:
    return {
        "$": "linear_folds",
        "centre": node["centre"],
        "coef": array_node(read_array(node["coef"])[None, None]),
        "intercept": array_node(np.array([[node["intercept"]]])),
        "used": array_node(np.zeros(1, int)),
    }


@step(2, "smooth")
def _smooth(node: Node) -> Node:
    """The stack had splines of its own, of some controls and of the lasso's line.

    Each curve's standardised input becomes an index of the centred controls and of a
    constant, which is a feature that is clipped to 1 from both sides.
    """
    line, splines = node["line"], node["splines"]
    centre, curves = read_array(line["centre"]), splines["curves"]["items"]
    p = len(centre)
    inputs = np.column_stack([np.eye(p), centre])[read_array(node["columns"])]
    lasso = np.append(read_array(line["coef"]), read_array(line["intercept"]))
    inputs, constant = np.vstack([inputs, lasso]), np.eye(p + 1)[p]
    indices = [
        (inputs[c["column"]] - c["mean"] * constant) / c["scale"] for c in curves
    ]
    factors = [
        [
            tuple_node(p + 1 + i, kind, 0.0)
            for kind in range(len(read_array(c["sizes"])))
        ]
        for i, c in enumerate(curves)
    ]
    terms = [(), *((factor,) for own in factors for factor in own)]
    for a, b in (pair["items"] for pair in splines["pairs"]["items"]):
        terms += [(x, y) for x in factors[a][:3] for y in factors[b][:3]]
    basis = {
        "$": "term_basis",
        "columns": array_node(np.append(np.arange(p), 0)),
        "low": array_node(np.append(np.full(p, -np.inf), 1.0)),
        "high": array_node(np.append(np.full(p, np.inf), 1.0)),
        "centre": array_node(np.append(centre, 0.0)),
        "scale": array_node(np.ones(p + 1)),
        "n_arms": 1,
        "indices": array_node(np.reshape(indices, (-1, p + 1))),
        "splines": tuple_node(*[None] * (p + 1), *map(_curve, curves)),
        "terms": tuple_node(*(tuple_node(*term) for term in terms)),
    }
    return {
        "$": "basis_regression",
        "basis": basis,
        "coef": array_node(read_array(splines["coef"])[None]),
        "trees": tuple_node(),
        "bounds": tuple_node(-np.inf, np.inf),
        "logit": False,
        "centre": 0.0,
        "scale": 1.0,
    }


def _curve(node: Node) -> Node | None:
    """Give the spline of a curve, which went on as a line for one unit."""
    if node["spline"] is None:
        return None
    pieces, knots = map(read_array, node["spline"]["items"])
    weights = array_node(_radial_weights(pieces, knots))
    sizes = array_node(read_array(node["sizes"])[1:])
    reach = min(1.0, 100 * float(np.ptp(knots)))  # or the unused tails would overflow
    return tuple_node(None, array_node(knots), weights, sizes, reach)


def _radial_weights(pieces: Floats, knots: Floats) -> Floats:
    """Restate natural splines' cubic pieces as a + b·u + Σ w·|u − knot|³.

    Each w is half the jump in the cubic coefficient. The first knot gives a and b.
    """
    w = np.diff(pieces[0], axis=0, prepend=0, append=0) / 2
    distance = knots - knots[0]
    b = pieces[2, 0] + 3 * distance**2 @ w
    a = pieces[3, 0] - distance**3 @ w - b * knots[0]
    return np.vstack([a, b, w, np.zeros((_TAILS, len(a)))]).T
