"""The built-in nonlinear learners."""

from typing import Any


def fit_flexible(name: str, x: Any, y: Any, weights: Any, inner: Any, seed: int) -> Any:
    """Fit a forest or boosted trees."""
    from sklearn import ensemble

    if name == "forest":
        model = ensemble.RandomForestRegressor(min_samples_leaf=5, random_state=seed)
    else:
        model = ensemble.HistGradientBoostingRegressor(random_state=seed)
    return model.fit(x, y, sample_weight=weights)
