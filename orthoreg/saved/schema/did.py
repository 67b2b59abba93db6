"""The keys of the saved records: did."""

KEYS: dict[str, str] = {
    "did_model": ("formula names nobs nmoms"),
    "did_results": ("model fit detail removed"),
    "did_effects": ("frame cov"),
    "did_scores": ("columns weights clusters frequencies scores tables unmatched"),
    "did_conditions": ("mean"),
}
