"""From format 2 to format 3: streams."""

from typing import Any

import numpy as np

from orthoreg.saved.migrations.nodes import (
    Node,
    array_node,
    as_dict,
    dict_node,
    read_array,
    step,
    tuple_node,
)

_WAVES = "curved stepped knots widths products warp frequencies phases"


@step(2, "results")
def _results(node: Node) -> Node:
    """Streams had the results of `plr`, with the estimate's path as a section."""
    streamed = "trace" in as_dict(node["fit"].get("sections", dict_node()))
    return node | {"$": "results/stream" if streamed else "results/plr"}


@step(2, "stream_basis")
def _basis(node: Node) -> Node:
    """Format 2's nonlinear features were steps, products and waves, which stay."""
    linear, stepped, products, phases = (
        read_array(node[key]) for key in ("linear", "stepped", "products", "phases")
    )
    # The constant, lines, products and waves were groups 0 to 3; then each one's steps.
    rest = np.repeat([2, 3, 1], [products.shape[1], len(phases), len(linear)])
    groups = np.concatenate([[0], 4 + stepped, rest]).astype(int)
    curved = len(groups) > 1 + len(linear)
    return {
        "$": "stream_basis",
        **_take(node, "center scale linear"),
        "groups": array_node(groups),
        "sizes": array_node(np.ones(len(groups))),
        "terms": None,
        "waves": dict_node(**_take(node, _WAVES)) if curved else None,
    }


@step(2, "stream_predictor")
def _predictor(node: Node) -> Node:
    """Format 2 fitted (γ, profile) in standard units, or (γ, g) with a learner."""
    fitted, intercepts = node["fitted"], read_array(node["center"])
    units = np.roll(np.diag(read_array(node["scale"])), -1, axis=0)
    if fitted["$"] == "tuple":
        (basis, coefficients), models = fitted["items"], None
        coefficients = read_array(coefficients) @ units
    else:
        basis, models = fitted["basis"], fitted["models"]
        units[:-1, 0] = read_array(fitted["theta"])
        intercepts = intercepts + read_array(fitted["center"]) @ units
        coefficients = read_array(fitted["scale"])[:, None] * units
    return {
        "$": "stream_predictor",
        "controls": node["controls"],
        "basis": basis,
        "intercepts": array_node(intercepts),
        "coefficients": array_node(coefficients),
        "models": models,
    }


@step(2, "ortho_sgd")
def _checkpoint(node: Node) -> Node:
    """Format 2 nested twelve kinds of record, and had no weights or offsets."""
    added = dict.fromkeys(["weights", "cov_type"])
    options = {"cluster": tuple_node(), **added} | as_dict(node["options"])
    stream = node["stream"]
    if stream is not None:
        phase = stream["phase"]
        stream = dict_node(
            **_take(stream, "dropped lacking"),
            weightless=0,
            controls_only=stream.get("controls_only", 0),
            unshuffled_neighbours=stream.get("neighbours", 0.0),
            **(_warm_up(phase) if "frame" in phase else _running(phase)),
        )
    return {
        "$": "checkpoint",
        "options": dict_node(**options),
        "scope": node["scope"],
        "stream": stream,
    }


def _warm_up(node: Node) -> Node:
    frame = node["frame"]
    # Format 1 kept the categories, which decide the reference level, apart.
    for name, pair in as_dict(node.get("categories", dict_node())).items():
        (levels, ordered), j = pair["items"], _labels(frame["columns"]).index(name)
        known = _labels(levels)
        codes = [
            known.index(x) if x in known else -1 for x in _labels(frame["data"][j])
        ]
        frame["data"][j] = {
            "$": "categorical",
            "codes": array_node(np.array(codes, dtype=int)),
            "categories": levels,
            "ordered": ordered,
        }
    return {"plan": node["plan"], "held": frame, "start_at": node["target"]}


def _labels(node: Node) -> list[Any]:
    """List the entries of an index or an array, as plain data that can be compared."""
    match node["$"]:
        case "index":
            return _labels(node["data"])
        case "range":
            return list(range(node["start"], node["stop"], node["step"]))
        case "objects":
            return list(node["items"])
        case "zoned":
            return _labels(node["utc"])
    return list(read_array(node))


def _running(node: Node) -> Node:
    state, pending = node["state"], node.get("pending")
    totals, nuisance = state["totals"], state["nuisance"]
    ways = totals.get("by_cluster", tuple_node())["items"]
    flat = {
        **_take(node, "encoder controls notes"),
        "clipped": node.get("clipped", dict_node()),
        "pending": pending and _rows(pending),
        **_take(state, "center scale theta trace cap warm_up grow_at"),
        **_take(state, "variance_share=own learner_gap=gap"),
        "unit_weight": 1.0,
        "window": tuple_node(*map(_rows, state["window"]["items"])),
        "between_df": state.get("between_df", tuple_node()),
        **_take(totals, "hessian meat spread powers weight"),
        **_information(totals),
        "neighbours": totals.get("neighbours", 0.0),
        "by_cluster": tuple_node(*(way["parts"] for way in ways)),
        **_take(state["columns"], "nobs column_means=mean"),
        **_take(state["columns"], "column_squares=squares column_shifts=worst"),
        **_take(state["scores"], "score_means=mean"),
        **_take(state["scores"], "score_squares=squares score_shifts=worst"),
        **_take(state["extremes"], "usual_value=center usual_width=width furthest"),
        **_take(nuisance, "basis fitted_at=theta"),
    }
    if "models" in nuisance:
        return flat | _take(nuisance, "models target_center=center target_scale=scale")
    groups = read_array(nuisance["basis"]["groups"])
    return flat | {
        "penalty": array_node(read_array(nuisance["penalties"])[groups]),
        **_take(nuisance, "intercept=offset coefficients projection=probes solved_at"),
        **_take(nuisance["sums"], "gram cross treatment_cross=own"),
        **_take(nuisance["sums"], "residual_squares=squares summed=nobs"),
    }


def _information(totals: Node) -> Node:
    """Format 2 summed the scores' fourth powers, whose shares stand in for the rows'.

    The errors' own kurtosis is in them, so the degrees of freedom err on the low side.
    """
    hessian, meat = (np.diag(read_array(totals[key])) for key in ("hessian", "meat"))
    largest, fourth = (read_array(totals[key]) for key in ("leverage", "fourth"))
    squares = hessian**2 * fourth / np.maximum(meat**2, 1e-300)
    squares = squares.clip(max=largest * hessian)
    return {
        "information": array_node(np.array([hessian, squares])),
        "largest_information": totals["leverage"],
    }


def _rows(node: Node) -> Node:
    nobs = len(read_array(node["outcome"]))
    return dict_node(
        **_take(node, "outcome treatment controls"),
        weights=array_node(np.ones(nobs)),
        offset=array_node(np.zeros(nobs)),
        clusters=node.get("clusters", tuple_node()),
    )


def _take(node: Node, keys: str) -> Node:
    """Pick some keys; ``new=old`` renames one."""
    words = (word.split("=") for word in keys.split())
    return {word[0]: node[word[-1]] for word in words}
