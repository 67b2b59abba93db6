"""The keys of the saved records: streams."""

KEYS: dict[str, str] = {
    "stream_rows": ("outcome treatment controls clusters"),
    "stream_basis": (
        "center scale linear curved stepped knots widths products warp frequencies "
        "phases"
    ),
    "stream_sums": ("gram cross own=treatment_cross squares nobs"),
    "stream_sieve": (
        "basis sums penalties offset coefficients theta probes=projection solved_at"
    ),
    "stream_learners": ("basis models theta center scale"),
    "stream_drift": ("nobs mean squares worst=shifts"),
    "stream_extremes": ("center width furthest"),
    "stream_cluster_sums": ("parts"),
    "stream_totals": (
        "hessian meat fourth=score_fourth_moment leverage spread powers weight "
        "neighbours by_cluster"
    ),
    "stream_state": (
        "center scale own=variance_share theta nuisance totals columns extremes "
        "scores trace cap warm_up grow_at gap=learner_gap window between_df"
    ),
    "stream_warm_up": ("plan frame target"),
    "stream_running": ("encoder controls notes state pending clipped"),
    "stream": ("phase dropped lacking neighbours controls_only"),
    "stream_predictor": ("controls fitted center scale"),
    "ortho_sgd": ("options scope stream"),
}
