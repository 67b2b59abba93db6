"""Weights, counts and offsets, against statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit

from orthoreg import DataError, OrthoregError, OrthoSGD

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


def test_counts_give_the_fit_of_the_repeated_rows():
    rng = np.random.default_rng(0)
    x = rng.integers(5, size=70_000)
    d = rng.binomial(1, 0.2 + x / 10)
    rows = pd.DataFrame({"x": x, "d": d, "y": rng.binomial(1, expit(d / 2 - x / 3))})
    cells = rows.groupby(["x", "d", "y"]).size().reset_index(name="n")
    cells.loc[20], cells.loc[21] = [1, 1, 1, 0], [1, 1, 1, np.nan]
    before = cells.copy()
    model = OrthoSGD("y ~ treat(d) + nuisance(...)", loss="logistic", freq_weights="n")
    results = model.fit(cells)
    assert_close_to(results, smf.logit("y ~ d + C(x)", rows).fit(disp=False))
    assert (results.nobs, results.control_names) == (70_000, ["x"])
    assert "Dropped 1 row with zero weight." in results.notes
    assert "Dropped 1 row with missing values in n (1)." in results.notes
    pd.testing.assert_frame_equal(cells, before)
    with pytest.raises(DataError, match="count rows"):
        model.partial_fit(cells.assign(n=1.5))
    with pytest.raises(OrthoregError, match="n is the stream's freq_weights"):
        OrthoSGD("y ~ treat(d) + nuisance(np.log(n))", freq_weights="n").fit(cells)
