"""Each arm's own balance on the fitted means."""

import numpy as np
import pytest
from scipy import special

from orthoreg.blocks import InMemory
from orthoreg.inference.score import ScoreRows
from orthoreg.models.irm.calibration import calibration


def imbalances(growth, unit=1.0):
    """Give the treated rows' mean of h less the population's, before and after."""
    rng, n = np.random.default_rng(0), 800
    h, noise = rng.normal(size=(2, n))
    arm, w = 1 * (rng.random(n) < special.expit(h)), rng.uniform(1, 3, n)
    means = unit * np.c_[50 + h, 51 + (1 + growth) * h]
    columns = {"arm": arm, "means": means[:, None], "residuals": unit * noise[:, None]}
    gamma = arm * w.sum() / (w @ arm)  # with no regard for the propensity
    loads = np.zeros((n, 2, 1))
    loads[:, 1, 0] = w * (1 - gamma)
    added = calibration(InMemory(ScoreRows(columns, w)), InMemory(loads), n).rows[:, 0]
    assert not added[arm == 0].any() and w @ added == pytest.approx(0, abs=1e-6)
    return [np.average((x - 1) * h, weights=w) for x in (gamma, gamma + added)]


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_an_effect_that_grows_with_the_outcome_balances_the_arm(unit):
    before, after = imbalances(1.0, unit)
    assert before > 0.3 and abs(after) < 0.02 * before


def test_a_constant_effect_costs_nothing():
    before, after = imbalances(0.0)
    assert after == pytest.approx(before)
