"""Effects by level whose records the other files lack."""

import orthoreg


def cases(rows):
    data = rows(720)
    # The levels' columns share a first stage.
    formula = "units ~ treat(price) * C(store) + nuisance(x, w)"
    yield "level_columns", orthoreg.plr(formula, data).fit()
    formula = "units ~ treat(price):C(store) + nuisance(x, w)"
    yield "poisson_levels", orthoreg.plr(formula, data, family="poisson").fit()
    formula = "units ~ treat(price):C(brand) + nuisance(x, w)"
    yield "few_levels", orthoreg.plr(formula, data).fit()
    data["year"] = data.index // 40
    formula = "units ~ treat(price):C(store) + nuisance(x, w)"
    yield "levels_in_time", orthoreg.plr(formula, data, panel=("store", "year")).fit()
