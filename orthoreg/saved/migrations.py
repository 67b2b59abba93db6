"""From each saved format to the next, on plain data.

A step takes one record's node, a dict of its keys with its kind under "$", and gives
the node of the next format, which may be of another kind. The nodes inside it have
been migrated already. Steps name no class, so they never need to change.

A renamed field needs no step (see `schema`), and nor does a new key with a default.
"""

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
    step = _STEPS.get((version, node["$"]))
    return step(node) if step else node


def _step(version: int, kind: str) -> Callable[[Step], Step]:
    """Register the step that takes the record `kind` out of format `version`."""
    return lambda step: _STEPS.setdefault((version, kind), step)


def _as_dict(node: Node) -> dict[Any, Any]:
    return dict(zip(node["keys"], node["values"], strict=True))


def _dict(**items: Any) -> Node:
    return {"$": "dict", "keys": list(items), "values": list(items.values())}


def _tuple(*items: Any) -> Node:
    return {"$": "tuple", "items": list(items)}


def _read(node: Node) -> Any:
    return np.frombuffer(node["data"], node["dtype"]).reshape(node["shape"]["items"])


def _array(values: Any) -> Node:
    layout = {"dtype": values.dtype.str, "shape": _tuple(*values.shape)}
    return {"$": "array", "data": values.tobytes(), **layout}


@_step(1, "fit")
def _fit(node: Node) -> Node:
    """Format 1 had a key for each of the partially linear model's tables."""

    def section(key: str, title: str = "", *unitless: str, **headings: str) -> Any:
        layout = {
            "title": title,
            "headings": _dict(**headings),
            "statistics": _tuple(*unitless),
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
        predictor["names"] = _tuple(node["names"]["outcome"], *d, *z)
    return node | {
        "sections": _dict(**{name: one for name, one in sections.items() if one}),
        "predictors": _dict(variables=predictor) if predictor else _dict(),
    }


@_step(1, "absorbed_effects")
def _absorbed_effects(node: Node) -> Node:
    """Format 1 had no centre, and no projected controls."""
    c = len(_read(node["values"]))
    empty = {
        "centre": np.zeros(c),
        "projected": np.zeros(0, int),
        "origin": np.zeros(0),
    }
    empty["slopes"] = np.zeros((c, 0))
    return node | {key: _array(values) for key, values in empty.items()}


@_step(1, "predictor")
def _predictor(node: Node) -> Node:
    """Format 1 kept the linear learners' mean over folds, which becomes one fold."""
    line = node["linear"]
    view: Node = {"$": "learner_view"}
    folds: Node = {key: _array(_read(line[key])[None]) for key in ("coef", "intercept")}
    folds |= {
        "$": "linear_folds",
        "centre": line["centre"],
        "used": _array(np.zeros(1, int)),
    }
    identity = _array(np.eye(len(_read(line["coef"]))))
    parts = [{"$": "predictor_part", "models": folds, "loadings": identity}]
    if features := node["features"]:
        centre = _array(_read(features["centre"])[_read(features["varying"])])
        view |= {key: features[key] for key in ("columns", "varying")}
        view["effects"] = features["effects"] | {"centre": centre}
    for old in node["estimators"]["items"]:
        loadings = _array(_read(old.pop("loadings"))[None])
        models = old | {"$": "fold_estimators", "varying": view.get("varying")}
        parts.append(
            {
                "$": "predictor_part",
                "models": models,
                "loadings": loadings,
                "view": view,
            }
        )
    return {"$": "predictor", "parts": _tuple(*parts), "effects": node["effects"]}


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
