import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit

from orthoreg.models import doubly_robust as dr


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    index = rng.normal(size=4000) - 1
    return index, rng.random(4000) < expit(index), rng


def test_calibration_is_a_logit_on_the_log_odds(rows):
    index, treated, rng = rows
    weights = rng.uniform(1, 3, len(index))
    logistic = sm.GLM(
        treated, sm.add_constant(index), sm.families.Binomial(), var_weights=weights
    )
    found = dr.calibrated(expit(1.5 * index + 1), treated, weights)
    np.testing.assert_allclose(found, logistic.fit().predict(), atol=2e-3)


def test_calibration_flattens_noise_and_survives_separation(rows):
    index, treated, _ = rows
    for useless in (expit(-index), np.full(len(index), 0.9)):
        found = dr.calibrated(useless, treated)
        np.testing.assert_allclose(found, treated.mean(), atol=1e-3)
    found = dr.calibrated(1.0 * treated, treated)
    assert np.isfinite(logit(found)).all()
    assert np.abs(found - treated).max() < 0.01


def test_influence_rows_are_the_derivative_in_each_weight(rows):
    index, treated, rng = rows
    residual, weights = 3 + index + treated, rng.uniform(1, 3, len(index))
    propensity = dr.clipped_for_treated(expit(index / 2), treated)
    estimate, influence = dr.effect_on_treated(residual, treated, propensity, weights)
    for row in (treated.argmax(), treated.argmin()):
        moved = weights + 1e-3 * (np.arange(len(index)) == row)
        change = (
            dr.effect_on_treated(residual, treated, propensity, moved)[0] - estimate
        )
        assert change / 1e-3 == pytest.approx(influence[row] / weights.sum(), rel=1e-4)
