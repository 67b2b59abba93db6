"""From format 2 to format 3: families."""

import re

import numpy as np
import pandas as pd

from orthoreg.saved.migrations.nodes import (
    Node,
    array_node,
    as_dict,
    dict_node,
    plain,
    read,
    read_array,
    step,
    tuple_node,
)


@step(2, "index_predictor")
def _index_predictor(node: Node) -> Node:
    """A family's index had a record of its own, and becomes a sum of predictors."""
    *earlier, (last, own) = (pair["items"] for pair in node["steps"]["items"])
    loadings = np.eye(len(read_array(own)))
    first, loadings[:, 0] = loadings[0].copy(), read_array(own)
    summands = [(last, loadings)]
    summands += [(one, np.outer(read_array(x), first)) for one, x in earlier]
    effects = node["shift"]
    for key in ("values", "centre", "slopes"):
        wider = np.multiply.outer(first, read_array(effects[key])[0])
        effects[key] = array_node(wider)
    return {
        "$": "predictor",
        "parts": tuple_node(),
        "effects": effects,
        "names": last["names"],
        "summands": tuple_node(*(tuple_node(x, array_node(y)) for x, y in summands)),
    }


@step(2, "support")
def _support(node: Node) -> Node:
    keys = "ranges", "means", "central", "centres"
    return dict_node(**{key: node.get(key) for key in keys})


@step(2, "irm_results")
def _irm_results(node: Node) -> Node:
    """One record held the arms and three tables, and each becomes a section."""
    sections = as_dict(node["fit"]["sections"])
    old = sections.pop("overlap")
    headings = {"min": "propensity min", "effective": "effective size"}
    layout = {"headings": plain(headings), "statistics": tuple_node("min", "max")}
    histogram = pd.DataFrame(read(old["histogram"]), read(old["frame"]).index)
    sections = dict_node(
        overlap={"$": "section", "frame": old["frame"], "title": "Overlap", **layout},
        histogram={"$": "section", "frame": plain(histogram)},
        balance={"$": "section", "frame": old["balance"]},
        arms=dict_node(**{k: x for k, x in old["treatment"].items() if k != "$"}),
        **sections,
    )
    return node | {"$": "results/irm", "fit": node["fit"] | {"sections": sections}}


@step(2, "family_results")
def _family_results(node: Node) -> Node:
    """Each margin was a table, with the effects above their covariance."""
    fit = node["fit"]
    sections, treatments = as_dict(fit["sections"]), read(fit["names"]["treatments"])
    old, most = sections["margins"], fit["estimates"]["max_df"]
    names = read(old.get("names"))

    def effects(names: tuple[str, ...], table: Node) -> Node:
        rows = read_array(table)
        df = np.full(len(names), most if fit["use_t"] else np.inf)
        parts = {"names": names, "params": rows[0], "cov": rows[1:], "df": df}
        keys = {key: plain(part) for key, part in parts.items()}
        return {"$": "effects", "max_df": float(df[0]), **keys}

    found = as_dict(old["found"])
    methods: Node = {key: effects(names or treatments, x) for key, x in found.items()}
    if found and not names and _move_together(fit["names"]):
        text = (
            "This file is from an older version, which moved each column of a "
            "treatment alone. Fit the model again, or use scenario()."
        )
        methods = dict.fromkeys(found, text)
    sections["margins"] = dict_node(
        methods=dict_node(**methods, **read(old.get("refused", dict_node()))),
        shortfall=old.get("shortfall", 0.0),
        inflated=old.get("inflated") and effects(treatments, old["inflated"]),
    )
    fit = fit | {"sections": dict_node(**sections)}
    return node | {"$": "results/family", "fit": fit}


def _move_together(names: Node) -> bool:
    """Tell whether the treatments have more columns of numbers than variables."""
    written = " ".join(read(names["treatments"]))
    variables = set(re.findall(r"\b[^\W\d]\w*\b(?![(.=])", written))
    return names["varying"] or read(names["discrete"]).count(False) > len(variables)
