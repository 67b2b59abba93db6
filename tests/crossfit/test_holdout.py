"""Folds that hold out a range, an extreme value or a cell of the controls."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.tree import DecisionTreeRegressor

import orthoreg
from orthoreg import OrthoregWarning
from orthoreg.simulation.holdout import DESIGNS, trial

TREES = HistGradientBoostingRegressor(max_iter=30, max_leaf_nodes=4)
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*few clusters", "ignore:.*can decide the estimate"
)


@pytest.mark.parametrize("learner", ["auto", "lasso", "ridge", "ols"])
@pytest.mark.parametrize("design", [name for name in DESIGNS if "per cell" not in name])
def test_the_estimate_is_near_that_of_least_squares(design, learner):
    ours, ols = (trial(3, design, name) for name in (learner, "OLS"))
    assert ours["error"] == pytest.approx(ols["error"], abs=0.03)
    assert ours["warns"] == (design == "one wild value")


@pytest.mark.parametrize("seed", [1, 7, 9, 59])
def test_the_stack_does_not_extrapolate_into_given_folds(seed):
    design = "given folds on a sorted file"
    ours, ols = (trial(seed, design, name) for name in ("stack", "OLS"))
    assert ours["error"] == pytest.approx(ols["error"], abs=0.03) and not ours["warns"]


@pytest.mark.parametrize(
    ("design", "learner"),
    [
        ("spline trend, HAC", "boosting"),
        ("spline of clustered years", "boosting"),
        ("one wild value", "stack"),
        ("plain trend, HAC", TREES),
        ("amount set per cell", TREES),
    ],
)
def test_flexible_learners_find_the_effect(design, learner):
    assert abs(trial(3, design, learner)["error"]) < 0.12


@pytest.mark.parametrize("size", [1e3, 1e6, -1e12])
def test_a_wild_value_of_any_size_gives_the_clean_answer(frame, size):
    formula = "y ~ treat(d) + nuisance(x1, x2, x3, other)"
    clean = frame.assign(other=np.random.default_rng(1).normal(size=1000))
    wild = clean.assign(other=np.r_[size, clean.other[1:]])
    found, expected = (
        orthoreg.plr(formula, x).fit(learner="ols") for x in (wild, clean)
    )
    assert found.params["d"] == pytest.approx(expected.params["d"], abs=0.01)
    assert found.bse["d"] == pytest.approx(expected.bse["d"], rel=0.03)
    ols = smf.ols("y ~ d + x1 + x2 + x3 + other", wild).fit()
    np.testing.assert_allclose(
        found.predict(wild[:5]), ols.predict(wild[:5]), atol=0.05
    )


def test_folds_of_a_series_without_a_trend_stay_contiguous(frame):
    model = orthoreg.plr("y ~ treat(d) + nuisance(x1, x2, x3)", frame)
    assert model.fit(cov_type="HAC").folds.is_monotonic_increasing


@pytest.fixture
def cells():
    rng, cell = np.random.default_rng(0), np.repeat(np.arange(200), 5)
    data = pd.DataFrame({"region": cell // 10, "year": cell % 10, "cell": cell})
    data["sex"], data["x"] = rng.integers(2, size=1000), rng.normal(size=1000)
    data["d"] = rng.normal(size=200)[cell]
    return data.assign(y=data.d + data.x + rng.normal(size=1000)).sample(
        frac=1, random_state=0
    )


@pytest.mark.parametrize("treatment", ["d", "I(d > 0)"])
@pytest.mark.parametrize("controls", ["C(region), C(year)", "region, year"])
def test_cells_that_fix_the_treatment_stay_whole(cells, treatment, controls):
    formula = f"y ~ treat({treatment}) + nuisance(x, sex, {controls})"
    res = orthoreg.plr(formula, cells).fit()
    assert (res.folds.groupby(cells.cell).nunique() == 1).all()
    assert res.cov_type == "cluster" and "is set for all rows" in " ".join(res.notes)


def test_a_rounded_treatment_is_not_taken_for_one_set_per_cell(cells):
    data = cells.assign(d=np.round(cells.x + cells.region / 5 + cells.y / 3, 1))
    res = orthoreg.plr("y ~ treat(d) + nuisance(x, sex, region, year)", data).fit()
    assert res.cov_type == "HC1"


def test_given_folds_that_split_the_cells_warn(cells):
    model = orthoreg.plr("y ~ treat(d) + nuisance(x, region, year)", cells)
    with pytest.warns(OrthoregWarning) as caught:
        model.fit(learner=TREES, folds=np.arange(1000) % 3)
    assert any("by heart" in str(w.message) for w in caught)


def test_a_first_stage_worse_than_the_mean_warns_and_keeps_first_order(frame):
    data = frame.assign(d=np.random.default_rng(1).exponential(size=1000))
    model = orthoreg.plr("y ~ treat(d) + nuisance(x1, x2, x3)", data)
    with pytest.warns(OrthoregWarning) as caught:
        res = model.fit(learner=DecisionTreeRegressor())
    assert res.moment == "first"
    assert any("d worse than the mean" in str(w.message) for w in caught)


def series(seed=0):
    rng, t = np.random.default_rng(seed), np.arange(520)
    data = pd.DataFrame(rng.normal(size=(520, 50))).add_prefix("q")
    trend = 0.01 * t + np.sin(t / 60)
    d = trend + rng.normal(size=520)
    return data.assign(
        t=t, year=t // 52, d=d, y=-2 * d + 3 * trend + rng.normal(size=520)
    )


@pytest.mark.parametrize("learner", ["auto", "lasso"])
@pytest.mark.parametrize("controls", ["bs(t, df=8), ... - year", "C(year) * t"])
def test_a_trend_is_not_shrunk_beside_other_terms(learner, controls):
    model = orthoreg.plr(f"y ~ treat(d) + nuisance({controls})", series())
    ours = model.fit(learner=learner, cov_type="HAC").params["d"]
    assert ours == pytest.approx(
        model.fit(learner="ols", folds=1).params["d"], abs=0.05
    )


def test_a_row_that_is_wild_in_several_controls(frame):
    other = np.random.default_rng(1).normal(size=(1000, 3))
    other[0] = 99999
    data = frame.join(pd.DataFrame(other).add_prefix("q"))
    res = orthoreg.plr("y ~ treat(d) + nuisance(...)", data).fit(learner="ridge")
    assert res.params["d"] == pytest.approx(-1.5, abs=2.5 * res.bse["d"])
    assert res.bse["d"] == pytest.approx(1000**-0.5, rel=0.15)


def test_cells_are_found_though_the_first_rows_are_untreated(cells, monkeypatch):
    monkeypatch.setattr("orthoreg.crossfit.dataset._HEAD_ROWS", 450)
    data = cells.assign(d=cells.d * (cells.year > 4)).sort_values(["year", "cell"])
    res = orthoreg.plr("y ~ treat(d) + nuisance(x, region, year)", data).fit()
    assert res.cov_type == "cluster"


@pytest.mark.filterwarnings("ignore:.*worse than the mean")
def test_trees_find_the_effect_of_a_treatment_that_is_nearly_set_per_cell(cells):
    jitter = 0.1 * np.random.default_rng(1).normal(size=1000)
    data = cells.assign(d=cells.d + jitter, y=cells.y + jitter)
    model = orthoreg.plr("y ~ treat(d) + nuisance(x, region, year)", data)
    res = model.fit(learner=HistGradientBoostingRegressor(min_samples_leaf=5), folds=3)
    assert res.params["d"] == pytest.approx(1, abs=0.15)
