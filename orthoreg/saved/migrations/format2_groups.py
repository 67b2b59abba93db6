"""From format 2 to format 3: groups."""

from orthoreg.saved.migrations.nodes import Node, dict_node, step


@step(2, "group_key")
def _variable(node: Node) -> Node:
    return dict_node(**{key: part for key, part in node.items() if key != "$"})


@step(2, "group")
def _group(node: Node) -> Node:
    return {"$": "group", "variables": node["keys"], "slope": node.get("slope")}
