"""From format 2 to format 3: families."""

import numpy as np

from orthoreg.saved.migrations.nodes import (
    Node,
    array_node,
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
