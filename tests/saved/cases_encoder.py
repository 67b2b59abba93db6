"""Formulas whose saved records the other cases lack: options, gaps, lags and arrays."""

import numpy as np

import orthoreg

OLS = {"learner": "ols", "folds": 1, "moment": "first"}


def cases(rows):
    data = rows(240)
    gaps = data.assign(
        x=data.x.mask(data.index % 7 == 3), brand=data.brand.mask(data.index % 9 == 4)
    )
    terms = "bs(x, 4, degree=2), x, C(brand, Helmert), day, scale(w, ddof=1)"
    formula = f"units ~ treat(price) + nuisance({terms})"
    model = orthoreg.plr(formula, gaps, missing="indicate", cluster="store:cheap")
    yield "encoder_gaps", model.fit(**OLS)

    formula = (
        "units ~ treat(center(price)) + offset(z / 9) + absorb(brand:cheap, store[w])"
        " + nuisance(C(day, Treatment(2)) / x, bs(center(x), df=3))"
    )
    counts = data.assign(count=1 + np.arange(240) % 3)
    yield (
        "encoder_terms",
        orthoreg.plr(formula, counts, freq_weights="count").fit(**OLS),
    )

    # The rows to predict have no other column that could name a unit.
    panel = data.assign(cheap=data.index // 5)
    formula = "units ~ treat(price) + nuisance(lag(x), np.exp(lag(w, 1)))"
    model = orthoreg.plr(formula, panel, panel=("cheap", "day"))
    yield "encoder_lags", model.fit(**OLS)
