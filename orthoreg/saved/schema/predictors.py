"""The keys of the saved records: predictors."""

KEYS: dict[str, str] = {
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
    "term_basis": "columns low high centre scale n_arms indices splines terms",
    # One fold's model, within the pickle of "fold_estimators".
    "estimator_sum": "members weights intercept edges columns probability",
}
