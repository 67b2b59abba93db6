"""The keys of the saved records: levels."""

KEYS: dict[str, str] = {
    "level_results": ("model fit detail removed"),
    "factored_covariance": ("own factor unit df overlap"),
    "level_predictor": ("parts effects common names summands loadings held"),
    "absorbed_effects": ("names seen values centre projected origin slopes groups"),
    "level_columns": ("factor columns levels pooling bases spreading"),
    "level_columns_predictor": ("parts effects common names summands pooled levels"),
}
