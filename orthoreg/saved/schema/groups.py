"""The keys of the saved records: groups."""

KEYS: dict[str, str] = {
    "group": ("keys slope"),
    "group_key": ("name source level part zone origin step length"),
}
