"""The keys of the saved records: families."""

KEYS: dict[str, str] = {
    "support": ("ranges means central centres"),
    "index_predictor": ("last steps shift params"),
    "margins": ("found names refused shortfall inflated"),
    "family_results": ("model fit detail removed"),
}
