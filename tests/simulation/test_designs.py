import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special

from orthoreg import OrthoregError
from orthoreg.simulation import grid_data, sparse_data
from orthoreg.simulation.designs import DISCOUNT_MOMENTS, EFFECT, NOISES, sparse_draw


def linear(data):
    return data.loc[:, "x1":"x6"].sum(axis=1) / 2


@pytest.mark.parametrize("name", NOISES)
def test_noises_have_mean_zero_and_variance_one(name):
    noise = NOISES[name](np.random.default_rng(0), 200_000)
    assert noise.mean() == pytest.approx(0, abs=0.01)
    assert noise.var() == pytest.approx(1, abs=0.03)


def test_the_discount_has_the_moments_that_are_called_known():
    noise = NOISES["discount"](np.random.default_rng(0), 200_000)
    for power, moment in DISCOUNT_MOMENTS.items():
        assert np.mean(noise**power) == pytest.approx(moment, rel=0.03)


@pytest.mark.parametrize(
    "draw", [grid_data, lambda seed: sparse_data(50, 9, 3, seed=seed)]
)
def test_the_seed_decides_the_draw(draw):
    pd.testing.assert_frame_equal(draw(seed=1), draw(seed=1))
    assert not draw(seed=1).equals(draw(seed=2))


def test_sparse_treatment_and_outcome_share_their_support():
    data, noise = sparse_draw(4000, 20, 5, 0)
    x = data.drop(columns=["y", "d"])
    on_treatment = sm.OLS(data.d - noise, x).fit().params
    support = on_treatment.abs() > 1e-9
    assert support.sum() == 5
    assert on_treatment[support].between(0, 5).all()
    outcome = sm.OLS(data.y - EFFECT * data.d, x).fit()
    assert outcome.params[~support].abs().max() < 0.04
    assert outcome.resid.var() == pytest.approx(1 / 3, rel=0.05)


def test_binary_controls_are_rare_and_standardised():
    x = sparse_data(5000, 10, 2, prevalence=0.05).drop(columns=["y", "d"]).to_numpy()
    assert len(np.unique(x)) == 2
    assert (x > 0).mean() == pytest.approx(0.05, abs=0.005)
    assert (x.mean(), x.var()) == pytest.approx((0, 1), abs=0.05)


@pytest.mark.parametrize(
    ("name", "confounding"),
    [
        ("linear", linear),
        (
            "wiggly",
            lambda f: np.sin(2 * f.loc[:, "x1":"x6"]).sum(axis=1) + f.x1 * f.x2 / 2,
        ),
        ("skewed", lambda f: np.exp(0.8 * f.x1) + f.x2),
    ],
)
def test_grid_follows_its_equations(name, confounding):
    data = grid_data(name, "discount")
    h = confounding(data)
    assert set((data.d - 0.8 * h).round(9)) == {0.5, 0, -1.5, -3.5}
    assert 0.99 < (data.y - EFFECT * data.d - 2 * h).abs().max() <= 1


def test_varying_noise_is_the_same_noise_scaled():
    plain, varying = grid_data(), grid_data(varying=True)
    mean = 0.8 * linear(plain)
    expected = (plain.d - mean) * np.exp(plain.x1 / 2)
    np.testing.assert_allclose(varying.d - mean, expected, atol=1e-12)


def test_binary_treatment_has_a_logistic_chance():
    data = grid_data(noise="binary", n=20_000)
    index = sm.add_constant(linear(data))
    fitted = sm.Logit(data.d, index).fit(disp=False).predict(index)
    assert (fitted - special.expit(linear(data) - 1)).abs().max() < 0.02


def test_clusters_hold_their_share_of_the_variance():
    data = grid_data(noise="gaussian", n=40_000, clusters=1000)
    assert (data.cluster.value_counts() == 40).all()
    for values in (data.x1, data.d - 0.8 * linear(data)):
        within = values.groupby(data.cluster).var().mean()
        assert (within, values.var()) == pytest.approx((0.7, 1), abs=0.05)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: grid_data("smooth"), "linear, wiggly, skewed"),
        (lambda: grid_data(noise="cauchy"), "noise is one of"),
        (lambda: grid_data(p=5), "p=5"),
        (lambda: grid_data(n=10, clusters=11), "clusters=11"),
        (lambda: grid_data(noise="binary", varying=True), "binary"),
        (lambda: sparse_data(p=10), "sparsity=100"),
        (lambda: sparse_data(prevalence=1), "prevalence"),
    ],
)
def test_impossible_designs_are_refused(draw, message):
    with pytest.raises(OrthoregError, match=message):
        draw()
