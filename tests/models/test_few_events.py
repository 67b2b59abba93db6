"""Poisson effects by level, where most products sell in few weeks."""

import io

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import orthoreg
from orthoreg import OrthoregWarning

FORMULA = "y ~ treat(p):C(u) + nuisance(x) + absorb(u, week)"

# Those of products that never sell, or are never discounted.
pytestmark = pytest.mark.filterwarnings("ignore:.* rows( are left out|, p is well)")


def sales(products, base, seed=0):
    """Draw a year of sales at an elasticity of −1, with a discount in some weeks."""
    rng = np.random.default_rng(seed)
    u, week = np.indices((products, 52)).reshape(2, -1)
    x, p = rng.normal(size=len(u)), -0.3 * (rng.random(len(u)) < 0.15)
    mean = np.exp(rng.normal(base, 0.7, products)[u] + 0.3 * x - p)
    columns = {"y": rng.poisson(mean), "p": p, "x": x, "u": u, "week": week}
    return pd.DataFrame(columns)


def fit(data, formula=FORMULA, **options):
    return orthoreg.plr(formula, data, family="poisson", **options).fit(learner="ols")


@pytest.mark.parametrize("base", [-2.5, -1.5])
def test_averages_and_totals_are_right(base):
    data = sales(2000, base)
    results = orthoreg.plr(FORMULA, data, family="poisson").fit(learner="lasso")
    sold = data.groupby("u").y.sum().to_numpy() > 0
    assert results.params[sold].isna().mean() < 0.005
    assert results.shrink().shrunk.mean() == pytest.approx(-1, abs=0.15)
    total = results.scenario(data.assign(p=0.0), data.assign(p=-0.3)).iloc[0]
    assert total.ci_lower < np.expm1(0.3) < total.ci_upper < total.ci_lower + 0.15
    lower, upper = np.asarray(results.get_margeff().conf_int())[0]
    assert lower < -data.y.mean() < upper < 0.7 * lower
    ends = results.conf_int().dropna()
    assert 0.94 < np.mean((ends[0] < -1) & (ends[1] > -1)) < 0.995
    assert any("few outcomes are above zero, so" in x for x in results.notes)


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
def test_small_shared_cells_do_not_stop_the_fit():
    data = sales(200, -2.0).eval("week = u // 5 * 52 + week")
    assert fit(data).shrink().shrunk.mean() == pytest.approx(-1, abs=0.7)


def test_maximum_likelihood_warns_that_its_levels_are_selected():
    model = orthoreg.plr(FORMULA, sales(40, -2.5), family="poisson")
    with pytest.warns(OrthoregWarning) as caught:
        model.fit(learner="ols", folds=1)
    assert any("no fair sample" in str(x.message) for x in caught)


def test_with_many_events_the_estimate_is_the_maximum_despite_a_zero():
    data = sales(8, 5.0)
    data.loc[data.week == 3, "y"] = 0
    data = data.assign(p=-0.3 * (data.week % 26 == 0))
    data.loc[data.p < 0, "y"] *= 1 + data.u
    model = orthoreg.plr("y ~ treat(p):C(u)", data, family="poisson")
    means = data.groupby(["p", "u"]).y.mean()
    expected = np.log(means[-0.3] / means[0.0]) / -0.3
    np.testing.assert_allclose(model.fit().params, expected, atol=1e-6)


def test_a_category_s_totals_are_its_own_and_the_products_add_up():
    data = sales(500, -2.0).assign(kind=lambda x: x.u < 100)
    more = np.random.default_rng(1).poisson(0.4, len(data))
    data["y"] += more * (data.kind & (data.p < 0))
    results, rows = fit(data), data[data.p < 0]
    totals = results.scenario(rows, rows.assign(p=0.0), by="kind")
    np.testing.assert_allclose(totals.before, rows.groupby("kind").y.sum(), rtol=0.02)
    back = results.scenario(rows.assign(p=0.0), rows, by="kind")
    np.testing.assert_allclose(back.after, totals.before, rtol=0.01)
    each = results.scenario(rows.assign(p=0.0), rows, by="u")
    assert each.after.sum() == pytest.approx(rows.y.sum(), rel=0.1)


def test_a_level_unlike_the_rest_is_found():
    data = sales(60, -1.0)
    own = data.u == 0
    data.loc[own, "y"] = 3 * (data.p[own] < 0)
    results = fit(data)
    assert results.conf_int().iloc[0, 1] < -3


@pytest.mark.slow
def test_units_weights_partitions_and_saving_change_nothing():
    data = sales(30, -1.5).assign(n=lambda x: 1 + x.week % 2)
    repeated = data.loc[data.index.repeat(data.n)].reset_index(drop=True)
    formula = "y ~ treat(p):C(u) + absorb(u, week)"  # so that folds play no part
    results, file = fit(repeated, formula), io.BytesIO()
    results.save(file, remove_data=True)
    file.seek(0)
    others = [
        sm.load(file),
        fit(repeated.assign(y=repeated.y * 2.99), formula),
        fit(data, formula, freq_weights="n"),
        fit(dd.from_pandas(repeated, npartitions=3), formula),
    ]
    rows = data.drop(columns="n")

    def numbers(one):
        total = one.scenario(rows.assign(p=0.0), rows.assign(p=-0.3))
        return np.r_[one.params, one.bse, total.iloc[0, 2:]]

    for other in others:
        np.testing.assert_allclose(numbers(other), numbers(results), 1e-3, 1e-3)


def test_predictions_add_up_to_each_level_s_sales():
    data = sales(30, -1.5)
    results = orthoreg.plr("y ~ treat(p):C(u)", data, family="poisson").fit()
    rows = data.loc[results.fittedvalues.index]
    np.testing.assert_allclose(results.predict(rows), results.fittedvalues, rtol=0.01)
    totals = results.fittedvalues.groupby(rows.u).sum()
    np.testing.assert_allclose(totals, rows.groupby("u").y.sum(), rtol=1e-4)
