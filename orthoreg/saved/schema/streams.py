"""The keys of the saved records: streams."""

KEYS: dict[str, str] = {
    "checkpoint": "options scope stream",
    "stream_basis": "center scale linear groups sizes terms waves",
    "stream_predictor": "controls basis intercepts coefficients models",
}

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
