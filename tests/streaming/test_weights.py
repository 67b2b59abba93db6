"""Weights and offsets, against statsmodels."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit

import orthoreg
from orthoreg import OrthoregError, OrthoSGD

ORACLE = "y ~ d + np.sin(2 * a) + b + store"


def assert_close_to(results, other):
    error = other.bse["d"]
    assert results.params["d"] == pytest.approx(other.params["d"], abs=error / 2)
    assert results.bse["d"] == pytest.approx(error, rel=0.1)


def test_weights_give_weighted_least_squares(draw, new_model):
    frame = draw(9000)
    frame["w"] = np.random.default_rng(1).choice([0, 1, 6], 9000, p=[0.01, 0.69, 0.3])
    frame["y"] += 0.3 * (frame.w == 6) * (frame.d - 0.6 * np.sin(2 * frame.a))
    kept = frame[frame.w > 0]
    results = new_model(weights="w").fit([frame])
    assert_close_to(results, smf.wls(ORACLE, kept, weights=kept.w).fit(cov_type="HC1"))
    assert f"Dropped {9000 - len(kept)} rows with zero weight." in results.notes

    model = new_model(weights="w")
    for start in range(0, 9000, 3100):
        chunk = frame[start : start + 3100].assign(w=lambda rows: 1000 * rows.w)
        model = pickle.loads(pickle.dumps(model.partial_fit(chunk)))
    assert model.results().params["d"] == pytest.approx(results.params["d"], rel=1e-5)
    assert model.results().notes == results.notes


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson"])
def test_an_offset_is_added_to_the_index(draw, loss):
    frame, rng = draw(9000), np.random.default_rng(1)
    frame["t"] = 0.4 * frame.d.clip(-2, 2) + rng.normal(0, 0.3, 9000)
    index = 0.3 * frame.d + 0.3 * np.sin(2 * frame.a) + frame.t
    family, frame["y"] = {
        "squared": (sm.families.Gaussian(), index + rng.normal(size=9000)),
        "logistic": (sm.families.Binomial(), rng.binomial(1, expit(index))),
        "poisson": (sm.families.Poisson(), rng.poisson(np.exp(index))),
    }[loss]
    oracle = smf.glm(ORACLE, frame, family=family, offset=frame.t).fit(cov_type="HC0")
    results = OrthoSGD("y ~ treat(d) + nuisance(...) + offset(t)", loss=loss).fit(frame)
    assert_close_to(results, oracle)
    new = frame[:5]
    moved = family.link(results.predict(new.assign(t=new.t + 1)))
    np.testing.assert_allclose(moved - family.link(results.predict(new)), 1)


@pytest.mark.parametrize("column", ["t", "w"])
def test_a_wild_offset_or_weight_is_refused_with_its_chunk(draw, column):
    frame = draw(4300).assign(t=0.0, w=1.0)
    model = OrthoSGD("y ~ treat(d) + nuisance(a) + offset(t)", weights="w")
    wild = frame[:10].assign(**{column: 1e200})
    for chunk in frame[:100], frame[100:]:
        with pytest.raises(OrthoregError, match="diverge"):
            model.partial_fit(chunk).partial_fit(wild)
    assert model.results().nobs == 4300


def test_the_first_stage_and_the_tests_of_shape_allow_for_weights(draw, new_model):
    frame, rng = draw(9000), np.random.default_rng(1)
    frame["w"] = rng.choice([0.2, 5], 9000)
    frame["y"] = frame.d + frame.b + rng.normal(size=9000) / np.sqrt(frame.w)
    results = new_model(weights="w").fit(frame)
    batch = orthoreg.plr(results.model.formula, frame, weights="w").fit()
    rmse = [x.first_stage["rmse"] for x in (results, batch)]
    np.testing.assert_allclose(*rmse, rtol=0.05)
    assert results.first_stage["r2"].isna().all()
    assert results.test_normality().loc["structural", "pvalue"].min() > 0.001
