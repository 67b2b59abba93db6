"""The keys of the saved records: results."""

KEYS: dict[str, str] = {
    "foreign": ("label pickled"),
    "note": ("text warning"),
    "fit": (
        "names params cov nobs df_resid moment left right sections notes title "
        "cov_type cov_kwds use_t df_inference j_statistic j_df encoder predictors "
        "link retransformation df"
    ),
    "section": ("frame title headings statistics"),
    "moment_comparison": ("frame used alternative"),
    "gaussianity": ("shapes"),
    "detail": (
        "sample conditions weight_matrix first_params first_cov repeat index "
        "targets folds"
    ),
    "names_only": ("names formula"),
    "results": ("model fit detail removed"),
    "wrapper": ("results"),
    "model": ("formula names nobs nmoms"),
    "cross_fit_model": ("formula names nobs nmoms"),
    "control_term": ("name variables start stop modifier zone"),
    "names": (
        "outcome treatments instruments controls control_terms absorbed weights "
        "discrete varying"
    ),
    "in_memory": ("rows"),
    "rows": (
        "outcome treatment instrument weights clusters columns controls absorbed "
        "frequencies"
    ),
    "score_rows": "columns weights clusters frequencies scores",
    "score": "a b h riesz residual norm potential effects",
    "effects": "names params cov df max_df",
    "conditions/score": "parts",
    "conditions/first": "parts weights",
    "covariance": ("kind correction n_clusters maxlags kernel jackknife"),
    "sample": ("blocks names nobs weight covariance probe=diagnostic_subsample"),
    "custom_conditions": ("function name size begin mean"),
    "stacked_conditions": ("members"),
    "basis": ("degree waves frequency by centre scale"),
    "known_conditions": ("r top lower level slope on_value on_slope mean"),
    "smooth_conditions": ("basis phi correction mean freedom"),
    "arms": ("role labels low high"),
    "overlap": ("treatment frame histogram balance"),
    "irm_results": ("model fit detail removed"),
    "shape": ("name skewness kurtosis tests"),
}
