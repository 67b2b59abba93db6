"""Fits whose predictors hold what the other frozen files lack."""

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import orthoreg


def cases(rows):
    data = rows(500)
    wave = np.sin(np.outer(np.arange(500) ** 1.5, np.sqrt(np.arange(2, 6)) + 7))
    shape = np.sin(4 * data.x) + 2 * data.x * data.w + np.abs(data.x + data.w)
    data["price"] = shape + wave[:, 0] / 2
    data["y"] = data.price + shape + wave[:, 1] / 2
    data["cheap"] = shape + 2 * wave[:, 2] > 1
    formula = "y ~ treat(price) + nuisance(x, w)"
    # Only trees can follow a patchwork.
    patches = 3 * np.sin(7 * np.floor(4 * data.x) * np.floor(4 * data.w) ** 2)
    model = orthoreg.plr(formula, data.assign(y=data.y + patches))
    yield "default_curved", model.fit(folds=2, n_rep=1)

    # With this many controls for the rows, the basis is fitted on top of a lasso.
    waves = ", ".join(f"np.sin({k} * w)" for k in range(20, 95))
    model = orthoreg.irm(f"y ~ treat(cheap) + nuisance(x, w, {waves})", data[:280])
    yield "default_wide", model.fit(folds=2, n_rep=1)

    # Columns by name, and probabilities.
    picked = make_column_transformer(("passthrough", ["x"]))
    learner = {
        "outcome": "stack",
        "treatment": make_pipeline(picked, LogisticRegression()),
    }
    steps = data.assign(y=data.y + 3 * (data.x > 0.3) * (data.w > 0) * (data.z < 0))
    model = orthoreg.plr("y ~ treat(cheap) + nuisance(x, w, z)", steps)
    yield "stack_products", model.fit(learner=learner, folds=2)
