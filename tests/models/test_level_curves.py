"""Slopes and curves that differ by an absorbed level, and some that only seem to."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import structures
from layouts import grid
from scipy.signal import lfilter
from scipy.special import expit

from orthoreg import OrthoregWarning, irm, plr

ALL = structures.FORMULA


def drawn(design, seed=0):
    return structures.STRUCTURES[design](np.random.default_rng(seed), "plr")[0]


def said(res):
    return " ".join(res.notes)


def errors(res):
    return abs(res.params["d"] - 1) / res.bse["d"]


@pytest.mark.parametrize(("design", "x"), [("sizes", "size"), ("limits", "income")])
def test_a_curve_that_differs_by_level_is_absorbed_in_bands(design, x):
    frame = drawn(design)
    res = plr(ALL, frame).fit()
    assert f"The curve in {x} differed by level" in said(res)
    assert errors(res) < 2.5 and res.bse["d"] < 0.04
    assert "none of the interval is for bias" not in said(res)


@pytest.mark.parametrize("design", ["limits", "norms"])
def test_a_saved_fit_predicts_new_rows_as_the_fit_does(design):
    frame = drawn(design)
    old, new = frame[500:], frame[:500]
    res = plr(ALL, old).fit()
    assert np.std(new.y - res.predict(new)) < 1.25  # the noise's is 1
    loaded = pickle.loads(pickle.dumps(res))
    np.testing.assert_array_equal(loaded.predict(new), res.predict(new))


@pytest.mark.slow
@pytest.mark.parametrize("design", ["limits", "norms"])
def test_dask_finds_the_same(design):
    frame = drawn(design)
    whole, parts = (plr(ALL, x).fit() for x in (frame, dd.from_pandas(frame, 3)))
    assert parts.params["d"] == pytest.approx(whole.params["d"], abs=1e-3)
    assert parts.bse["d"] == pytest.approx(whole.bse["d"], rel=0.01)


def test_a_curve_in_the_distance_from_a_levels_mean_needs_no_bands():
    res = plr(ALL, drawn("norms")).fit()
    assert errors(res) < 2.5 and res.bse["d"] < 0.03
    assert "band" not in said(res) and "slope" not in said(res)


def test_one_level_with_a_far_steeper_slope_does_not_hide_the_others():
    rng, frame = np.random.default_rng(0), grid(zip=60, house=50)[["zip"]]
    frame["area"] = rng.lognormal(7.3, 0.4, len(frame)).round()
    h = np.r_[8, rng.lognormal(0, 0.5, 59)][frame.zip] * frame.area
    frame = structures.confounded(rng, "plr", frame, h)
    res = plr("y ~ treat(d) + nuisance(area) + absorb(zip)", frame).fit()
    by_hand = smf.ols("y ~ d + C(zip) * area", frame).fit()
    assert res.params["d"] == pytest.approx(by_hand.params["d"], abs=0.005)


def test_the_bands_of_a_slow_control_are_spans_of_time_and_are_not_absorbed():
    rng, frame = np.random.default_rng(0), grid(sku=50, week=64)
    u, e = lfilter([0.6], [1, -0.8], rng.normal(size=(2, 50, 65)))
    frame["cpi"] = np.exp(rng.uniform(0, 0.01, 64).cumsum())[frame.week]
    frame["d"] = (u[:, 1:] + rng.normal(size=(50, 64))).ravel()
    frame["y"] = frame.d + (e[:, 1:] + 0.3 * u[:, :-1]).ravel()
    formula = "y ~ treat(d) + nuisance(cpi, week) + absorb(sku)"
    with pytest.warns(OrthoregWarning, match="If the effect lasts"):
        assert "band" not in said(plr(formula, frame).fit())


@pytest.mark.parametrize("model", [plr, irm])
def test_a_long_tail_of_labels_with_their_own_effects_makes_no_cells(model):
    rng, rank = np.random.default_rng(0), np.arange(1, 2001)
    own = rng.choice(rank, 4000, p=1 / rank / np.sum(1 / rank))
    frame = pd.DataFrame(rng.integers(18, 66, (4000, 2)), columns=["age", "hours"])
    level = np.log(own) / 2.5
    d = 1.0 * (rng.random(4000) < expit(level - 2))
    frame = frame.assign(
        g=pd.Categorical(own), d=d, y=level * (1 + d) + rng.normal(size=4000)
    )
    assert "confounder" not in said(model(ALL, frame).fit())
