"""From format 2 to format 3: did, which has no records of its own."""

from typing import Any

import numpy as np

from orthoreg.saved.migrations.nodes import (
    Node,
    as_dict,
    dict_node,
    plain,
    read,
    rename,
    step,
)

rename(2, did_model="model/cross_fit")


@step(2, "did_scores")
def _scores(node: Node) -> Node:
    score = {"$": "score", "a": 1.0, "b": as_dict(node["columns"])["score"]}
    sampling = {key: node[key] for key in ("weights", "clusters", "frequencies")}
    return {"$": "rows/scores", "scores": plain((score,)), **sampling}


@step(2, "did_conditions")
def _conditions(node: Node) -> Node:
    equations = np.arange(1), np.array([node["mean"]]), np.ones((1, 1)), None
    return {"$": "conditions/score", "parts": plain([equations])}


@step(2, "did_results")
def _results(node: Node) -> Node:
    """Format 2 had a section for each aggregate, and tested pre-trends from events."""
    sections = as_dict(node["fit"]["sections"])
    tables = {
        by: (read(table["frame"]), read(table["cov"]))
        for by, table in sections.items()
        if table["$"] == "did_effects"
    }
    others = {name: x for name, x in sections.items() if name not in tables}
    df = tables.pop("own")[0]["df"].to_numpy()
    aggregates = {
        by: _effects(frame.index, frame["coef"], cov, frame["df"])
        for by, (frame, cov) in tables.items()
        if by != "overall"
    }
    aggregates["pretrends"] = _pretrends(*tables["event"])
    fit = node["fit"] | {
        "sections": dict_node(**others, aggregates=dict_node(**aggregates)),
    }
    fit["estimates"] |= {"df": plain(df), "max_df": float(df.max())}
    return node | {"$": "results/did", "fit": fit}


def _effects(names: Any, params: Any, cov: Any, df: Any) -> Node:
    parts = {"params": np.array(params), "cov": cov, "df": np.array(df)}
    parts |= {"names": tuple(names), "max_df": float(np.max(df))}
    return {"$": "effects", **{key: plain(part) for key, part in parts.items()}}


def _pretrends(events: Any, cov: Any) -> Any:
    """Add up the leads in the runs that format 2 tested."""
    leads = np.flatnonzero(events["key"] < 0)
    if not (np.sqrt(np.diag(cov)[leads]) > 1e-10 * events["coef"].abs().max()).any():
        return None
    coef, df, size = events[["coef", "df", "treated"]].to_numpy()[leads].T
    df, runs = np.average(df, weights=size), np.arange(len(leads))
    if (most := max(df // 6, 1)) < len(leads):
        runs = (size.cumsum() - size / 2) / size.sum() * most // 1
    mix = (runs == np.unique(runs)[:, None]) * size
    names = [f"leads {j}" for j in range(len(mix))]
    cov = mix @ cov[leads][:, leads] @ mix.T
    return _effects(names, mix @ coef, cov, np.full(len(mix), df))
