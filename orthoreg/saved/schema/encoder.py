"""The keys of the records that turn rows into a design.

Nothing of patsy's is saved. A formula holds its terms and its options, a factor its
code and what its transforms learnt, and an encoder is a formula with the coding of each
factor. Their smaller parts are plain dicts:

roles    outcome treatments instruments controls absorbed modifiers nests offsets slopes
panel    unit time clock step
states   for a spline, patsy's keywords; for center and standardize, count mean squares;
         for a caller's transform, its attributes
codings  of numbers: width time zone fill indicator
         of labels: levels reference contrasts closed fill chosen
arrays   endog exog controls instrument sparse labelled marked
"""

_FORMULA = (
    "text=formula roles factors=expressions clusters crossed weights freq_weights "
    "rows_per_copy panel missing date_formats=formats dots passed_over notes"
)
KEYS: dict[str, str] = {
    "formula": _FORMULA,
    "factor": (
        "name variables code modules objects calls states words logarithm rowwise lags"
    ),
    "encoder": (
        f"{_FORMULA} codings cells discrete arrays weight_exponent centres by_level"
    ),
}
