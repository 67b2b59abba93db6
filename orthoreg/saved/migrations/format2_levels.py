"""From format 2 to format 3: effects by level."""

from typing import Any

import numpy as np

from orthoreg.saved.migrations.nodes import Node, plain, read, step


def _predictor(effects: Node | None, names: Any, *summands: Any, **more: Any) -> Node:
    keys = {"parts": (), "effects": effects, "names": names, "summands": summands}
    return {"$": "predictor", **{key: plain(x) for key, x in (keys | more).items()}}


def _combined(effects: Node, matrix: Any) -> Node:
    keys = ("values", "centre", "slopes")
    return effects | {key: plain(matrix @ read(effects[key])) for key in keys}


@step(2, "level_predictor")
def _level_predictor(node: Node) -> Node:
    """The index by level had a record of its own, and becomes a sum of predictors."""
    loadings, names = read(node["loadings"]), read(node["names"])
    learnt = _predictor(None, names, parts=node["parts"], common=node["common"])
    effects = _combined(node["effects"], loadings[None])
    return _predictor(effects, names[:1], (learnt, loadings[:, None]))


@step(2, "level_columns_predictor")
def _level_columns_predictor(node: Node) -> Node:
    """So does the first stage that the columns of the levels shared."""
    pooled, old = node["pooled"], {key: read(x) for key, x in node["levels"].items()}
    columns, spreading = old["columns"], old["spreading"]
    eye, placing = np.eye(len(spreading)), np.eye(len(old["pooling"]))[columns]
    placing[:, 0] = -old["pooling"][columns, 0]
    both = _predictor(
        None,
        (),
        (pooled | {"effects": None}, np.c_[eye, eye[:, old["bases"]]]),
        within=(old["factor"], np.r_[np.full(len(eye), -1), old["levels"]]),
    )
    summands = [(both, np.vstack([spreading, placing]))]
    if pooled["effects"] is not None:
        summands.append((_predictor(pooled["effects"], ()), spreading))
    return _predictor(_combined(node["effects"], placing.T), node["names"], *summands)


@step(2, "level_results")
def _level_results(node: Node) -> Node:
    """Each level's degrees of freedom move to the fit, and the rows get a moment."""
    fit, detail = node["fit"], node["detail"]
    estimates = fit["estimates"]
    estimates["separate"] = True
    if not fit["use_t"]:  # with t, single intervals would change
        estimates["df"] = estimates["cov"]["df"]
    for cov in (estimates["cov"], detail and detail["first_cov"]):
        while cov:
            del cov["df"]
            cov = cov["overlap"]
    if detail:
        vif = plain(np.ones(len(read(params := detail["first_params"]))))
        detail["conditions"] = {"$": "conditions/levels", "params": params, "vif": vif}
    if fit["link"] == "identity":
        return node | {"$": "results/levels"}
    why = "The version that saved this had no marginal effects by level. Fit again."
    methods = dict.fromkeys(("dydx", "eyex", "dyex", "eydx"), why)
    fit["sections"]["keys"].append("margins")
    fit["sections"]["values"].append(plain({"methods": methods, "shortfall": 0.0}))
    return node | {"$": "results/poisson_levels"}
