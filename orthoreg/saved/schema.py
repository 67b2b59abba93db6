"""The keys of every record in the current saved format.

Each word is a key in the file. ``key=attribute`` names the field of the class (or the
entry of its ``_to_state``) that holds it, where the two differ. So to rename a field,
change only what follows the "=". To add a key, give its field a default, which older
files then take. To drop a key or change its meaning, raise ``FORMAT_VERSION`` and
write a step in `migrations`.

A record or a field that is not listed, such as one defined outside the package, is
saved under its own names.
"""

from typing import Any

_RESULTS = {
    "wrapper": "results",
    "results": "model fit detail removed",
    "model": "formula names nobs nmoms",
    "model/names": "names formula",
    "fit": (
        "names estimates nobs df_resid moment left right sections notes title cov_type "
        "cov_kwds use_t j_statistic j_df encoder predictors link retransformation"
    ),
    "effects": "names params cov df max_df separate",
    "factored_covariance": "own factor unit overlap",
    "section": "frame title headings statistics shown leads",
    "note": "text warning kind",
    "names": (
        "outcome treatments instruments controls control_terms absorbed weights "
        "discrete varying"
    ),
    "control_term": "name variables start stop modifier zone",
    "foreign": "label pickled",
}
# The rows' scores and their moment, which a file may be saved without.
_ROWS = {
    "detail": (
        "sample conditions weight_matrix first_params first_cov repeat index targets "
        "folds"
    ),
    "sample": "blocks names nobs weight covariance probe=diagnostic_subsample",
    "covariance": "kind correction n_clusters maxlags kernel jackknife",
    "in_memory": "rows",
    "rows/residuals": (
        "outcome treatment instrument weights clusters columns controls absorbed "
        "frequencies corrected"
    ),
    "rows/scores": "columns weights clusters frequencies scores corrected",
    "score": "a b h riesz residual norm potential effects",
    "conditions/score": "parts",
    "conditions/first": "parts weights",
    "conditions/levels": "params vif",
    "conditions/custom": "function name size begin mean",
    "conditions/stacked": "members",
    "conditions/known": "r top lower level slope on_value on_slope mean",
    "conditions/smooth": "basis phi correction mean freedom",
    "basis": "degree waves frequency by centre scale",
}
# Nothing of patsy's is saved. A formula holds its terms and its options, a factor its
# code and what its transforms learnt, and an encoder is a formula with the coding of
# each factor. Their smaller parts are plain dicts:
#
# roles    outcome treatments instruments controls absorbed modifiers nests offsets
#          slopes ratio running
# panel    unit time clock step
# states   for a spline, patsy's keywords; for center and standardize, count mean
#          squares; for a caller's transform, its attributes
# codings  of numbers: width time zone fill indicator
#          of labels: levels reference contrasts closed fill chosen
# arrays   endog exog controls instrument sparse labelled marked
_FORMULA = (
    "text=formula roles factors=expressions clusters crossed weights freq_weights "
    "rows_per_copy panel missing date_formats=formats dots passed_over notes"
)
_ENCODER = {
    "formula": _FORMULA,
    "factor": (
        "name variables code modules objects calls states words logarithm rowwise lags"
    ),
    "encoder": (
        f"{_FORMULA} codings cells discrete arrays weight_exponent centres by_level"
    ),
}
_PREDICTORS = {
    # A function of new rows: fixed effects, plus models times their loadings.
    "predictor": "parts effects common names summands within",
    "predictor_part": "models loadings columns varying effects bounds",
    # The four kinds of model. Each holds every fold's.
    "linear_folds": "centre coef intercept used link",
    "basis_regression": "basis coef trees bounds logit centre scale offset",
    "fold_estimators": "models dense what varying bounds",
    "blend": "members weights bounds",
    # A spline is (warp, knots, weights, sizes, reach), and a term is a tuple of factors
    # (feature, kind, cut).
    "term_basis": (
        "columns low high centre scale n_arms indices splines terms surface bends "
        "network departures"
    ),
    "network": "features centre scale layers places",
    "surface": "features scales centres",
    # One fold's model, within the pickle of "fold_estimators".
    "estimator_sum": "members weights intercept edges columns probability",
    "absorbed_effects": "names seen values centre projected origin slopes groups",
    # A variable, and any slope, is a dict of: name source level part zone origin step
    # length.
    "group": "variables slope",
}
# Learnt effects and rules. A tree is nested tuples; see `results.targeting.tree`.
_TARGETING = {
    "heterogeneity": "controls model earlier factors floor tests fifths tables remarks",
    "effect_controls": "encoder terms durations",
    "effect_model": "outcome rests slopes centre share level",
    "rule": "controls decision arms cost budget depth gains parts outcome remarks",
    "decision/score": "model step ties tiny least",
    "decision/tree": "factors tree",
}
_STREAMS = {
    "checkpoint": "options scope stream",
    "stream_basis": "center scale linear groups sizes terms waves",
    "stream_predictor": "controls basis intercepts coefficients models",
}
KEYS = _RESULTS | _ROWS | _ENCODER | _PREDICTORS | _TARGETING | _STREAMS

# A checkpoint's "stream" is None before any row, and then one flat dict. These are its
# keys, by subject and written as in KEYS. A key may move to another subject freely.
STREAM: dict[str, str] = {
    "stream": "unshuffled_neighbours=neighbours",
    "dropped": "dropped=missing lacking=by_column weightless controls_only",
    # During the warm-up.
    "warm_up": "plan held=frame start_at=target",
    # After it.
    "running": "encoder controls notes clipped pending",
    "estimate": (
        "center scale unit_weight variance_share theta trace cap warm_up grow_at "
        "learner_gap window between_df"
    ),
    "totals": (
        "hessian meat information largest_information=largest spread powers weight "
        "neighbours by_cluster"
    ),
    "columns": "nobs column_means=mean column_squares=squares column_shifts=shifts",
    "scores": "nobs score_means=mean score_squares=squares score_shifts=shifts",
    "extremes": "usual_value=center usual_width=width furthest",
    # With the default learner.
    "sieve": (
        "basis penalty intercept coefficients fitted_at=theta projection solved_at"
    ),
    "ridge": "gram cross treatment_cross residual_squares=squares summed=nobs",
    # With a learner of one's own.
    "learners": "basis models fitted_at=theta target_center=center target_scale=scale",
    # "pending" is None or a dict with these keys, and "window" is a tuple of such.
    "rows": "outcome treatment controls weights offset clusters",
}


def attributes(kind: str) -> dict[str, str]:
    """Map a record's keys to the attributes that hold them."""
    words = (
        word.split("=")
        for word in KEYS.get(kind, KEYS.get(kind.split("/")[0], "")).split()
    )
    return {word[0]: word[-1] for word in words}


def to_keys(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    """Name an object's state as the file does."""
    keys = {attribute: key for key, attribute in attributes(kind).items()}
    return {keys.get(name, name): part for name, part in state.items()}


def to_attributes(kind: str, parts: dict[str, Any]) -> dict[str, Any]:
    """Name a file's parts as the class does."""
    names = attributes(kind)
    return {names.get(key, key): part for key, part in parts.items()}
