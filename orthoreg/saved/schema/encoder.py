"""The keys of the saved records: encoder."""

KEYS: dict[str, str] = {
    "roles": (
        "outcome treatments instruments controls absorbed modifiers nests offsets "
        "slopes"
    ),
    "panel": ("unit time clock step"),
    "plan": (
        "formula roles expressions clusters weights missing dots notes freq_weights "
        "rows_per_copy panel crossed formats passed_over"
    ),
    "center": ("mean"),
    "standardize": ("count mean squares"),
    "spline": ("lower upper knots degree include_intercept"),
    "cubic_spline": ("knots cyclic constraints"),
    "tensor_product": ("constraints"),
    "memorized": ("function attributes"),
    "expression": (
        "name variables code modules objects calls states words logarithm rowwise lags"
    ),
    "array_names": ("endog exog controls instrument sparse labelled marked"),
    "numeric_coding": ("width time zone fill indicator"),
    "contrast": ("matrix suffixes"),
    "levels_coding": ("levels reference contrasts closed fill chosen"),
    "encoder": (
        "formula roles expressions codings cells discrete clusters weights missing "
        "detached arrays freq_weights rows_per_copy weight_exponent dots notes "
        "panel centres by_level crossed formats passed_over"
    ),
}
