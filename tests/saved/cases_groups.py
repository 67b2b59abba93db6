"""Results with groups that the fit found: a code, and a slope by absorbed level."""

import numpy as np

import orthoreg


def cases(rows):
    data = rows(480)
    shock = 2 * np.sin(np.round(20 * data["w"]) ** 3)
    coded = data.assign(price=data["price"] + shock, units=data["units"] + shock)
    formula = "units ~ treat(price) + nuisance(x, np.round(20 * w))"
    yield "found_code", orthoreg.plr(formula, coded).fit(n_rep=1)

    trend = 2 * np.sin((np.arange(480) % 40) ** 3) * data["w"]
    sloped = data.assign(price=data["price"] + trend, units=data["units"] + trend)
    formula = "units ~ treat(price) + nuisance(x, w) + absorb(store)"
    yield "found_slope", orthoreg.plr(formula, sloped).fit(n_rep=1)
