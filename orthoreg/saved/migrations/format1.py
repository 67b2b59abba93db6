"""From format 1 to format 2."""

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


@step(1, "fit")
def _fit(node: Node) -> Node:
    """Format 1 had a key for each of the partially linear model's tables."""

    def section(key: str, title: str = "", *unitless: str, **headings: str) -> Any:
        layout = {
            "title": title,
            "headings": dict_node(**headings),
            "statistics": tuple_node(*unitless),
        }
        return (frame := node.pop(key)) and {"$": "section", "frame": frame, **layout}

    moments = {"used": node["moment"], "alternative": node.pop("alternative")}
    frame, predictor = node.pop("comparison"), node.pop("predictor")
    strength = {"effective_f": "effective F", "partial_r2": "partial R-squared"}
    sections = {
        "moments": frame and {"$": "moment_comparison", "frame": frame, **moments},
        "first_stage": section(
            "first_stage",
            "First stage, out of sample",
            "r2",
            r2="R-squared",
            rmse="RMSE",
        ),
        "instruments": section(
            "instrument_strength", "Instrument strength", *strength, **strength
        ),
        "gaussianity": {"$": "gaussianity", "shapes": node.pop("normality")},
        "dependence": section("dependence"),
        "trace": section("trace"),
    }
    if predictor and predictor["$"] == "predictor":
        d, z = (node["names"][key]["items"] for key in ("treatments", "instruments"))
        predictor["names"] = tuple_node(node["names"]["outcome"], *d, *z)
    return node | {
        "sections": dict_node(**{name: one for name, one in sections.items() if one}),
        "predictors": dict_node(variables=predictor) if predictor else dict_node(),
    }


@step(1, "absorbed_effects")
def _absorbed_effects(node: Node) -> Node:
    """Format 1 had no centre, and no projected controls."""
    c = len(read_array(node["values"]))
    empty = {
        "centre": np.zeros(c),
        "projected": np.zeros(0, int),
        "origin": np.zeros(0),
    }
    empty["slopes"] = np.zeros((c, 0))
    return node | {key: array_node(values) for key, values in empty.items()}


@step(1, "predictor")
def _predictor(node: Node) -> Node:
    """Format 1 kept the linear learners' mean over folds, which becomes one fold."""
    line = node["linear"]
    view: Node = {"$": "learner_view"}
    folds: Node = {
        key: array_node(read_array(line[key])[None]) for key in ("coef", "intercept")
    }
    folds |= {
        "$": "linear_folds",
        "centre": line["centre"],
        "used": array_node(np.zeros(1, int)),
    }
    identity = array_node(np.eye(len(read_array(line["coef"]))))
    parts = [{"$": "predictor_part", "models": folds, "loadings": identity}]
    if features := node["features"]:
        centre = array_node(
            read_array(features["centre"])[read_array(features["varying"])]
        )
        view |= {key: features[key] for key in ("columns", "varying")}
        view["effects"] = features["effects"] | {"centre": centre}
    for old in node["estimators"]["items"]:
        loadings = array_node(read_array(old.pop("loadings"))[None])
        models = old | {"$": "fold_estimators", "varying": view.get("varying")}
        parts.append(
            {
                "$": "predictor_part",
                "models": models,
                "loadings": loadings,
                "view": view,
            }
        )
    return {"$": "predictor", "parts": tuple_node(*parts), "effects": node["effects"]}


@step(1, "memorized")
def _memorized(node: Node) -> Node:
    """Format 1 kept the private attributes of patsy's ``cr``, ``cc`` and ``te``."""
    if not isinstance(node["function"], str):  # a caller's own transform
        return node
    attributes = as_dict(node["attributes"])
    constraints = attributes["_constraints"]
    if node["function"] == "te":
        return {"$": "tensor_product", "constraints": constraints}
    spline = {"knots": attributes["_all_knots"], "cyclic": attributes["_cyclic"]}
    return {"$": "cubic_spline", "constraints": constraints, **spline}


@step(1, "stream_warm_up")
def _stream_warm_up(node: Node) -> Node:
    """Format 1 kept the plan as a dict."""
    return node | {"plan": {"$": "plan", **as_dict(node["plan"])}}
