"""How the default learner's search treats unequal weights, and few rows."""

import numpy as np
import pandas as pd
import pytest

import orthoreg
from orthoreg.learners.precision import precisions

FORMULA = "y ~ treat(d) + nuisance(x0, x1, x2, x3)"


def draw(shape, n, seed, k=4):
    rng = np.random.default_rng(seed)
    x, (u, e) = rng.normal(size=(k, n)), rng.normal(size=(2, n))
    frame = pd.DataFrame(x.T).add_prefix("x")
    frame = frame.assign(h=shape(x), u=u, e=e, w=rng.lognormal(0, 1.5, n))
    return frame.eval("d = h + u").eval("y = d + 2 * h + e")


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_the_power_that_sets_the_variance_is_found(power):
    rng = np.random.default_rng(0)
    weights, x = rng.lognormal(size=5000), rng.normal(size=(2, 5000))
    target = 1 + 9 * x[0] + rng.normal(size=5000) / weights ** (power / 2)
    found = precisions(weights, target, x)
    slope = np.polyfit(np.log(weights), np.log(found), 1)[0]
    assert slope == pytest.approx(power, abs=0.06)
    assert found.mean() == pytest.approx(weights.mean())


@pytest.mark.slow
def test_a_few_heavy_rows_do_not_hide_a_jump():
    def jumps(x):
        return 2.0 * (x[0] + x[1] - x[2] > 0.3) + 1.5 * (x[0] - x[1] > 0.5)

    frames = [draw(jumps, 600, seed) for seed in range(6)]
    fits = [orthoreg.plr(FORMULA, frame, weights="w").fit() for frame in frames]
    assert abs(np.median([fit.params.d for fit in fits]) - 1) < 0.15


@pytest.mark.slow
def test_curves_are_found_in_a_hundred_rows():
    def waves(x):
        return 0.7 * np.sin(2 * x[:3]).sum(axis=0)

    formula = "y ~ treat(d) + nuisance(x0, x1, x2, x3, x4, x5, x6, x7)"
    fits = [orthoreg.plr(formula, draw(waves, 100, seed, 8)).fit() for seed in range(6)]
    assert max(fit.params.d for fit in fits) < 1.5  # lines alone give about 2
