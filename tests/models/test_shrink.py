"""Empirical Bayes estimates, against the true prior and a linear program."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import orthoreg
from orthoreg import DataError, OrthoregError
from orthoreg.inference.shrinkage import critical_value
from orthoreg.simulation.catalogue import draw

FORMULA = "log_units ~ treat(np.log(price)):C(sku) + nuisance(x1, x2) + absorb(week)"


@pytest.fixture(scope="module")
def catalogue():
    data, truth, means = draw("categories", np.random.default_rng(0), 1500, 40)
    data["category"] = "c" + data.category.astype(str)
    return data, truth, means, orthoreg.plr(FORMULA, data).fit(learner="lasso")


def rmse(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize(("ratio", "kurtosis"), [(0, 3), (0.3, 3), (4, 3), (4, 30)])
def test_no_distribution_of_the_bias_misses_more_than_alpha(ratio, kurtosis):
    (value,) = critical_value(np.array([float(ratio)]), kurtosis, 0.05)
    bias = np.linspace(0, 15, 1501)
    misses = stats.norm.cdf(bias - value) + stats.norm.cdf(-bias - value)
    worst = optimize.linprog(
        -misses, [bias**4], [kurtosis * ratio**2], [bias**0, bias**2], [1, ratio]
    )
    assert -worst.fun == pytest.approx(0.05, abs=2e-4)


def test_shrinking_is_near_the_true_prior_and_covers(catalogue):
    _, truth, means, results = catalogue
    table = results.shrink("category")
    assert list(table) == ["coef", "std_err", "shrunk", "ci_lower", "ci_upper"]
    oracle = means + (table.coef - means) * 0.16 / (0.16 + table.std_err**2)
    assert rmse(table.shrunk - truth) < 1.02 * rmse(oracle - truth)
    overall = results.shrink()
    errors = [rmse(x - truth) for x in (table.shrunk, overall.shrunk, table.coef)]
    assert errors == sorted(errors)
    for one in (table, overall):
        assert 0.92 < np.mean((one.ci_lower < truth) & (truth < one.ci_upper)) < 0.98


@pytest.mark.filterwarnings("ignore:.*rests on very few")
def test_categories_may_be_given_in_any_form(catalogue):
    data, *_, whole = catalogue
    data = data[data.sku < 30]
    results = orthoreg.plr(whole.model.formula, data).fit(learner="ols", folds=1)
    by_level = data.groupby("sku").category.first()
    results.save(file := io.BytesIO())
    file.seek(0)
    loaded, expected = sm.load(file), results.shrink("category")
    for by in (
        by_level[::-1],
        by_level.to_dict(),
        by_level.astype("category"),
        data.set_index("sku").category,
        by_level.set_axis(results.params.index),
    ):
        pd.testing.assert_frame_equal(loaded.shrink(by), expected)
    for column in (data.category, data.category[::-1]):
        pd.testing.assert_frame_equal(results.shrink(column), expected)
    for by in (data.category, by_level.reset_index(drop=True), data.category[::2]):
        with pytest.raises(OrthoregError, match=r"set_index\('sku'\)"):
            loaded.shrink(by)
    with pytest.raises(OrthoregError, match="Pass a dict or Series"):
        loaded.shrink("category")
    with pytest.raises(
        DataError, match=r"no category for np.log\(price\):C\(sku\)\[0\]"
    ):
        results.shrink(by_level[1:])
    with pytest.raises(DataError, match="week has several values within"):
        results.shrink("week")
    with pytest.raises(DataError, match="no column 'kind'"):
        results.shrink("kind")


def test_a_level_alone_in_its_category_stays_as_it_is(catalogue):
    results = catalogue[3]
    first = results.shrink({sku: sku == 0 for sku in range(1500)}).iloc[0]
    assert first.shrunk == pytest.approx(first.coef)
    assert first.ci_upper == pytest.approx(results.conf_int().iloc[0, 1], abs=1e-4)


def test_other_treatments_and_unknown_levels_are_left_alone():
    data = draw("linear controls", np.random.default_rng(0), 12, 60)[0]
    data.loc[data.sku == 2, "price"] = 3.0
    formula = "log_units ~ treat(x2) + treat(np.log(price)):C(sku) + nuisance(x1)"
    results = orthoreg.plr(formula, data).fit(learner="lasso")
    table = results.shrink()
    assert table.shrunk["x2"] == table.coef["x2"]
    assert np.flatnonzero(table.shrunk.isna()).tolist() == [3]
    assert table.shrunk[1:].std() < table.coef[1:].std()


def test_an_error_that_all_arms_share_is_not_shrunk_away():
    rng = np.random.default_rng(0)
    arm = np.repeat(np.arange(21), [12, *[300] * 20])
    data = pd.DataFrame({"arm": arm, "y": rng.normal(size=len(arm))})
    results = orthoreg.plr("y ~ treat(C(arm))", data).fit(learner="ols", folds=1)
    table = results.shrink()
    # The small control group's mean is in every difference.
    control = data.y[:12].std(ddof=0) / np.sqrt(12)
    assert ((table.ci_upper - table.ci_lower) > 2 * 1.96 * control).all()
    assert table.shrunk.std() < table.coef.std() / 2


def test_a_single_effect_cannot_be_shrunk():
    data = draw("linear controls", np.random.default_rng(0), 3, 60)[0]
    results = orthoreg.plr("log_units ~ treat(price)", data).fit(learner="lasso")
    with pytest.raises(OrthoregError, match="at least 3 effects of one kind"):
        results.shrink()
