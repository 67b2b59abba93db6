"""The keys of the saved records: results."""

KEYS: dict[str, str] = {
    "foreign": ("label pickled"),
    "note": ("text warning kind"),
    "fit": (
        "names params cov nobs df_resid moment left right sections notes title "
        "cov_type cov_kwds use_t df_inference j_statistic j_df encoder predictors "
        "link retransformation df"
    ),
    "section": ("frame title headings statistics shown"),
    "detail": (
        "sample conditions weight_matrix first_params first_cov repeat index "
        "targets folds"
    ),
    "model/names": ("names formula"),
    "results": ("model fit detail removed"),
    "wrapper": ("results"),
    "model": ("formula names nobs nmoms"),
    "control_term": ("name variables start stop modifier zone"),
    "names": (
        "outcome treatments instruments controls control_terms absorbed weights "
        "discrete varying"
    ),
    "in_memory": ("rows"),
    "rows/residuals": (
        "outcome treatment instrument weights clusters columns controls absorbed "
        "frequencies"
    ),
    "rows/scores": "columns weights clusters frequencies scores",
    "score": "a b h riesz residual norm potential effects",
    "effects": "names params cov df max_df separate",
    "conditions/score": "parts",
    "conditions/first": "parts weights",
    "covariance": ("kind correction n_clusters maxlags kernel jackknife"),
    "sample": ("blocks names nobs weight covariance probe=diagnostic_subsample"),
    "conditions/custom": ("function name size begin mean"),
    "conditions/stacked": ("members"),
    "basis": ("degree waves frequency by centre scale"),
    "conditions/known": ("r top lower level slope on_value on_slope mean"),
    "conditions/smooth": ("basis phi correction mean freedom"),
}
