"""The one driver of Newton's method."""

import numpy as np
import pytest
import statsmodels.api as sm

from orthoreg.newton import NewtonStep, linearise, newton


@pytest.mark.parametrize("family", [sm.families.Poisson(), sm.families.Binomial()])
def test_reweighted_least_squares_is_maximum_likelihood(family):
    rng = np.random.default_rng(0)
    x = sm.add_constant(rng.normal(size=(200, 2)))
    y = 1.0 * (x[:, 1] + rng.logistic(size=200) > 0)

    def propose(coef):
        residual, weight = linearise(family, y, x @ coef)
        step = sm.WLS(residual, x, weight).fit().params
        return NewtonStep(lambda t: coef + t * step, last=abs(step).max() < 1e-7)

    coef, converged = newton(np.zeros(3), propose, 20)
    assert converged
    np.testing.assert_allclose(coef, sm.GLM(y, x, family).fit().params, atol=1e-7)


@pytest.mark.parametrize("guard", ["loss", "slope", None])
def test_halving_saves_steps_that_overshoot(guard):
    """On √(1 + x²), a whole step leads from x to −x³."""

    def propose(x):
        step = -x * (1 + x * x)

        def slope(t):
            return step * (x + t * step) / np.hypot(1, x + t * step)

        by_slope = slope if guard == "slope" else None
        return NewtonStep(lambda t: x + t * step, abs(step) < 1e-4, by_slope)

    loss = (lambda x: np.hypot(1, x)) if guard == "loss" else None
    x, converged = newton(1.01, propose, 8, loss)
    assert converged == (abs(x) < 1e-9) == (guard is not None)
