import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import orthoreg
from orthoreg import DataError, OrthoregError
from orthoreg.simulation import scanner_data

BY_BRAND = (
    "logmove ~ treat(np.log(price)):C(brand) + nuisance(feat) + absorb(store, week)"
)


@pytest.fixture(scope="module")
def sales():
    return scanner_data(20, 30)


@pytest.fixture(scope="module")
def res(sales):
    return orthoreg.plr(BY_BRAND, sales, cluster="week").fit(learner="lasso")


def test_prediction_averages_the_fold_models_and_keeps_transforms(frame):
    controls = "bs(x1, df=5) + center(x2) + standardize(x3)"
    frame.loc[:9, "x1"] = [-5] * 5 + [5] * 5
    res = orthoreg.plr(f"y ~ treat(d) + nuisance({controls})", frame).fit(learner="ols")
    new = frame[20:25].drop(columns="y").assign(d=3.0)
    import patsy

    x = patsy.dmatrix(controls, frame, return_type="dataframe")
    expected = 0
    for fold in range(5):
        train = res.folds != fold
        slopes = np.linalg.lstsq(x[train], frame.loc[train, ["y", "d"]], rcond=None)[0]
        q, g = (x.loc[new.index].to_numpy() @ slopes).T
        expected += (q + res.params["d"] * (3.0 - g)) / 5
    pd.testing.assert_series_equal(res.predict(new), pd.Series(expected, new.index))


def test_prediction_with_absorbed_effects_is_that_of_dummies(sales, res):
    dummies = "logmove ~ np.log(price):C(brand) + C(brand) + feat + C(store) + C(week)"
    new = sales.sample(50, random_state=0).assign(price=2.5)
    peer = smf.ols(dummies, sales).fit(learner="lasso").predict(new)
    np.testing.assert_allclose(res.predict(new), peer, atol=0.03)


def test_one_row_may_be_a_dict_or_a_series(sales, res):
    expected = res.predict(sales).iloc[7]
    assert res.predict(sales.iloc[7]).item() == pytest.approx(expected)
    assert res.predict(sales.iloc[7].to_dict()).item() == pytest.approx(expected)


def test_row_with_a_missing_value_is_predicted_as_missing(sales, res):
    new = sales[:3].assign(price=[2.0, np.nan, 2.0])
    assert list(res.predict(new).isna()) == [False, True, False]


@pytest.mark.parametrize("change", [{"store": 999}, {"brand": "organic"}])
def test_unseen_level_is_named(sales, res, change):
    ((column, level),) = change.items()
    with pytest.raises(DataError, match=f"(?s)(?=.*{column})(?=.*{level})"):
        res.predict(sales[:3].assign(**change))


@pytest.mark.parametrize(
    "left", ["np.log(q)", "np.log10(q)", "np.log1p(q - 1)", "logq"]
)
def test_levels_recover_the_lognormal_mean(left):
    x, v, e = np.random.default_rng(0).normal(size=(3, 20_000))
    frame = pd.DataFrame({"x": x, "d": x + v, "logq": 5 + 0.3 * x - 0.2 * (x + v) + e})
    res = orthoreg.plr(
        f"{left} ~ treat(d) + nuisance(x)", frame.eval("q = exp(logq)")
    ).fit(learner="lasso")
    shift = left.startswith("np.log1p")
    found = res.predict({"x": 0.0, "d": 1.0}, levels=True).item() + shift
    assert found == pytest.approx(np.exp(5 - 0.2 + 0.5), rel=0.03)


@pytest.mark.parametrize("left", ["np.sqrt(q)", "q"])
def test_levels_are_refused_for_an_outcome_that_is_no_log(frame, left):
    frame["q"] = frame.pop("y") + 500
    res = orthoreg.plr(f"{left} ~ treat(d) + nuisance(...)", frame).fit(learner="lasso")
    with pytest.raises(OrthoregError, match="cannot undo a log"):
        res.predict(frame, levels=True)


def test_effect_is_the_change_in_prediction_with_the_interval_of_t_test(sales, res):
    dearer = sales.assign(price=1.1 * sales["price"])
    each = res.effect(sales[["price", "brand"]], dearer[["price", "brand"]])
    np.testing.assert_allclose(each["effect"], res.predict(dearer) - res.predict(sales))
    peer = res.t_test(np.full(3, np.log(1.1) / 3))
    expected = [peer.effect.item(), peer.sd.item(), *peer.conf_int(0.1)[0]]
    found = res.effect(sales, dearer, average=True, alpha=0.1)
    np.testing.assert_allclose(found.loc["average"], expected)


def test_weights_in_a_series_are_matched_by_name(res):
    weights = pd.Series([1.0, 2.0], res.params.index[[2, 0]])
    for given in (weights, weights.to_frame().T):
        assert res.t_test(given).effect.item() == pytest.approx(res.params @ [2, 0, 1])


@pytest.mark.parametrize("change", [{"feat": 1}, {"store": 1}, {"brand": "budget"}])
def test_effect_of_anything_but_a_treatment_is_refused(sales, res, change):
    with pytest.raises(DataError, match=next(iter(change))):
        res.effect(sales, sales.assign(**change))
