"""Results with a family whose records the other files lack."""

import numpy as np

import orthoreg


def cases(rows):
    data = rows(240)
    noise = 3 * np.sin(7.7 * np.arange(240) ** 1.5)
    data["high"] = 1 * (data["x"] - data["price"] + noise > -4)
    # A conditional logit has an inflated index, and refuses the log of the chance.
    formula = "high ~ treat(price) + nuisance(x) + absorb(store)"
    yield "conditional_logit", orthoreg.plr(formula, data, family="binomial").fit()
    # A step has no marginal effect.
    formula = "units ~ treat(price, price > 4) + nuisance(x, w)"
    model = orthoreg.plr(formula, data, family="poisson")
    yield "no_margins", model.fit(learner="lasso")
