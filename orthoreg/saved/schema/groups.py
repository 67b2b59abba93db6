"""The keys of the saved records: groups."""

KEYS: dict[str, str] = {
    # A variable, and any slope, is a dict of: name source level part zone origin step
    # length.
    "group": "variables slope",
}
