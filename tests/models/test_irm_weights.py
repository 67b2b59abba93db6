import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit

from orthoreg.blocks import InMemory
from orthoreg.models import doubly_robust as dr


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    index = rng.normal(size=4000) - 1
    return index, rng.random(4000) < expit(index), rng


def calibrated(propensity, treated, weights=None):
    weights = np.ones(len(treated)) if weights is None else weights
    block = InMemory((propensity, 1.0 * treated, weights))
    return dr.Calibration.fit(block, len(treated))(propensity)


def test_calibration_is_a_logit_on_the_log_odds(rows):
    index, treated, rng = rows
    weights = rng.uniform(1, 3, len(index))
    logistic = sm.GLM(
        treated, sm.add_constant(index), sm.families.Binomial(), var_weights=weights
    )
    found = calibrated(expit(1.5 * index + 1), treated, weights)
    np.testing.assert_allclose(found, logistic.fit().predict(), atol=2e-3)


def test_calibration_flattens_noise_and_survives_separation(rows):
    index, treated, _ = rows
    for useless in (expit(-index), np.full(len(index), 0.9)):
        found = calibrated(useless, treated)
        np.testing.assert_allclose(found, treated.mean(), atol=1e-3)
    found = calibrated(1.0 * treated, treated)
    assert np.isfinite(logit(found)).all()
    assert np.abs(found - treated).max() < 0.01


def test_a_lone_row_stands_in_for_no_more_rows_than_lie_beyond_it():
    # The learner is sure that the first 20 rows are untreated, and the tenth is not.
    propensity = np.r_[np.geomspace(1e-5, 1e-3, 20), np.full(980, 0.5)]
    treated = np.r_[np.arange(20) == 9, np.arange(980) % 2]
    floor = dr.tail_floor(InMemory((propensity, treated, np.ones(1000))))
    assert floor == pytest.approx(1 / 20)
