"""From format 2 to format 3: results, their tables and their rows."""

import numpy as np

from orthoreg.saved.migrations.nodes import Node, plain, read, step


@step(2, "first_conditions")
def _first_conditions(node: Node) -> Node:
    zv, zu, zz = (read(node[key]) for key in ("zv", "zu", "zz"))
    unit = np.outer(size := np.sqrt(np.diag(zz)), size)
    return {
        "$": "conditions/first",
        "parts": plain([(np.arange(zu.shape[1]), zv, zu, None)]),
        "weights": plain(np.linalg.pinv(zz / unit, 1e-12, True) / unit),
    }


@step(2, "score_columns")
def _score_columns(node: Node) -> Node:
    return node | {"$": "score_rows"}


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


@step(2, "results")
def _results(node: Node) -> Node:
    return node | {"$": "results/plr"}
