"""The keys of the saved records: levels."""

KEYS: dict[str, str] = {
    "conditions/levels": "params vif",
    "factored_covariance": "own factor unit overlap",
    "absorbed_effects": "names seen values centre projected origin slopes groups",
}
