"""From format 2 to format 3: results, their tables and their rows."""

from typing import Any

import numpy as np
import pandas as pd

from orthoreg.saved.migrations.nodes import Node, plain, read, rename, step

rename(
    2,
    model="model/plr",
    cross_fit_model="model/cross_fit",
    names_only="model/names",
    rows="rows/residuals",
    score_columns="rows/scores",
    custom_conditions="conditions/custom",
    known_conditions="conditions/known",
    smooth_conditions="conditions/smooth",
    stacked_conditions="conditions/stacked",
)


@step(2, "fit")
def _fit(node: Node) -> Node:
    """The estimates get a record of their own. All had the same degrees of freedom."""
    most = float(node.pop("df_inference", None) or node["df_resid"])
    params, cov = node.pop("params"), node.pop("cov")
    parts = {"names": node["names"]["treatments"], "params": params, "cov": cov}
    df = plain(np.full(len(read(params)), most))
    return node | {"estimates": {"$": "effects", "df": df, "max_df": most, **parts}}


@step(2, "first_conditions")
def _first_conditions(node: Node) -> Node:
    zv, zu, zz = (read(node[key]) for key in ("zv", "zu", "zz"))
    unit = np.outer(size := np.sqrt(np.diag(zz)), size)
    return {
        "$": "conditions/first",
        "parts": plain([(np.arange(zu.shape[1]), zv, zu, None)]),
        "weights": plain(np.linalg.pinv(zz / unit, 1e-12, True) / unit),
    }


@step(2, "moment_comparison")
def _moment_comparison(node: Node) -> Node:
    frame, used = read(node["frame"]), node["used"]
    if (other := node["alternative"] if used == "first" else used) is None:
        return {"$": "section", "frame": node["frame"]}
    tests = {"se_ratio": "se ratio", "hausman_pvalue": "P(Hausman)"}
    shown = frame.loc[["first", other], ["coef", "std_err", *tests]]
    shown.loc["first", list(tests)] = np.nan
    keys = shown.index.to_frame().to_numpy()
    labels = [
        ": ".join([f"{x} (used)" if x == used else x, *rest]) for x, *rest in keys
    ]
    headings = {"std_err": "std err", **tests}
    return _section(frame, "Moment", headings, tests, shown.set_axis(labels))


@step(2, "gaussianity")
def _gaussianity(node: Node) -> Node:
    if not (shapes := read(node["shapes"])):
        return {"$": "section", "frame": plain(pd.DataFrame())}
    keys, tests, rows = [], [], []
    for shape in shapes:
        own = read(shape["tests"])
        keys += [(shape["name"], test) for test in own]
        tests += own.values()
        rows.append((shape["skewness"], shape["kurtosis"], *next(iter(own.values()))))
    index = pd.MultiIndex.from_tuples(keys, names=["residual", "test"])
    frame = pd.DataFrame(tests, index, ["statistic", "pvalue"])
    columns = ["skew", "kurtosis", keys[0][1], "Prob"]
    shown = pd.DataFrame(rows, [shape["name"] for shape in shapes], columns)
    return _section(frame, "Gaussianity of residuals", {}, columns, shown)


def _section(frame: Any, title: str, headings: Any, unitless: Any, shown: Any) -> Node:
    layout = {"title": title, "headings": headings, "statistics": tuple(unitless)}
    parts = {"frame": frame, "shown": shown, **layout}
    return {"$": "section", **{key: plain(part) for key, part in parts.items()}}


@step(2, "detail")
def _detail(node: Node) -> Node:
    """Format 2 made the doubly robust scores from the rows' columns at each use."""
    if node["conditions"]["$"] != "doubly_robust_conditions":
        return node
    old, rows = node["conditions"], node["sample"]["blocks"]["rows"]
    moment, columns = old["moment"], read(rows["columns"])
    inverses, level, slope = (read(old[key]) for key in ("inverses", "level", "slope"))
    arms, parts, rows["scores"] = read(moment["arms"]), [], plain(())
    m, observed, r = (columns[key] for key in ("propensity", "arm", "residuals"))
    kept, compared = columns["kept"], columns.get("compared", 1.0)
    for arm in np.unique(arms):
        at = np.flatnonzero(arms == arm)
        t = 1.0 * kept * (observed == arm if moment["on_treated"] else 1)
        q = kept * compared * (m[:, arm] if moment["on_treated"] else 1)
        gap = columns["means"][..., arm] - columns["means"][..., 0]
        scores = [
            {"a": t * gap[:, -1] ** (r.shape[1] - 1), "b": t * gap[:, 0], "norm": t}
        ]
        for sign, own in ((1, arm), (-1, 0)):
            riesz = sign * (observed == own) * q / m[:, own]
            scores.append(
                {
                    "a": riesz * r[:, 1] if r.shape[1] > 1 else 0.0,
                    "b": riesz * r[:, 0],
                    "riesz": riesz,
                    "residual": r[:, 0],
                    "norm": abs(riesz) if moment["normalize"] else t * compared,
                    "potential": q / m[:, own],
                }
            )
        for p, score in enumerate(scores):
            score |= {"h": columns["basis"][:, at], "effects": at}
            keys = {key: plain(value) for key, value in score.items()}
            rows["scores"]["items"].append({"$": "score", **keys})
            own = np.ix_(at, at)
            parts.append((at, level[p, at], slope[p][own], inverses[p][own]))
    return node | {"conditions": {"$": "conditions/score", "parts": plain(parts)}}
