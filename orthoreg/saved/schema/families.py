"""The keys of the saved records: families."""

KEYS: dict[str, str] = {
    "support": ("ranges means central centres"),
    "margins": ("found names refused shortfall inflated"),
    "family_results": ("model fit detail removed"),
}
