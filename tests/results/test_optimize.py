"""Profit and the best prices, against algebra and simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import orthoreg
from orthoreg import OrthoregError

POOLED = "np.log(units) ~ treat(np.log(price)) + nuisance(x) + absorb(sku)"
BY_PRODUCT = POOLED.replace("price))", "price)):C(sku)")


def sales(slopes, seed=0, weeks=40, noise=0.3):
    rng = np.random.default_rng(seed)
    sku = np.repeat(np.arange(len(slopes)), weeks)
    x, price = rng.normal(size=len(sku)), 4 * rng.lognormal(0, 0.2, len(sku))
    mean = 50 * np.exp(x / 3) * (price / 4) ** np.array(slopes)[sku]
    units = mean * rng.lognormal(0, noise, len(sku))
    return pd.DataFrame({"sku": sku, "x": x, "price": price, "units": units})


def shelf(count):
    rows = pd.DataFrame({"sku": range(count), "x": 0.0, "price": 4.0})
    return rows.set_axis([f"row {j}" for j in range(count)])


@pytest.fixture(scope="module")
def pooled():
    return orthoreg.plr(POOLED, sales([-2.5] * 5)).fit(learner="ols")


def test_profit_is_revenue_less_cost(pooled):
    rows = shelf(5).assign(cost=[1, 2, 2, 3, 5.0])
    after = rows.assign(price=4.4)
    table = pooled.scenario(rows, after, price="price", cost="cost")
    for side, frame in {"before": rows, "after": after}.items():
        profit = pooled.predict(frame, levels=True) @ (frame.price - frame.cost)
        assert table.loc["profit", side] == pytest.approx(profit, rel=2e-3)
    same = pooled.scenario(rows, after, price="price", cost=2)
    ends = (1 + same.loc["outcome", "change":]) * 2.4 / 2 - 1
    np.testing.assert_allclose(same.loc["profit", "change":], ends, atol=1e-6)
    loss = pooled.scenario(rows, rows.assign(price=3.5), price="price", cost=3.8)
    change, lower, upper = loss.loc["profit", "change":]
    assert loss.after["profit"] < 0 and lower < change < upper < -1


def test_a_pooled_elasticity_gives_lerners_markup(pooled):
    rows = shelf(5).assign(cost=[1.0, 2.2, 2.4, 3.5, np.nan])
    with pytest.warns(orthoreg.OrthoregWarning, match="cost is missing"):
        plan = pooled.optimize(rows, price="price", cost="cost")
    slope = pooled.params.iloc[0]
    expected = (rows.cost * slope / (1 + slope)).clip(3.2, 4.8).fillna(4.0)
    np.testing.assert_allclose(plan.prices, expected, rtol=2e-4)
    assert plan.prices.index.equals(rows.index) and (rows.price == 4).all()
    assert list(plan.table.limit) == [
        "lower bound",
        "none",
        "none",
        "upper bound",
        "kept",
    ]
    np.testing.assert_allclose(plan.table.elasticity[:4], slope, rtol=1e-4)
    assert "At the upper bound, 1 of 5 rows (row 3)" in " ".join(plan.notes)
    assert list(plan.profit.index) == ["change", "ci_lower", "ci_upper"]
    assert len(plan.plot().axes) == 2 and "profit" in str(plan.summary())


@pytest.mark.parametrize(
    "formula", ["units ~ treat(price)", "np.log(units) ~ treat(cr(price, df=3))"]
)
def test_lines_and_curves_reach_the_top_of_their_own_profit(formula):
    fit = orthoreg.plr(f"{formula} + nuisance(x)", sales([-2.5] * 8)).fit(learner="ols")
    logged, rows = "log" in formula, shelf(1)

    def loss(price):
        return (2.2 - price) * fit.predict(
            rows.assign(price=price), levels=logged
        ).item()

    best = optimize.minimize_scalar(loss, bounds=(3.2, 4.8)).x
    plan = fit.optimize(rows, price="price", cost=2.2, levels=logged)
    assert 3.25 < best < 4.75 and plan.prices.item() == pytest.approx(best, rel=1e-3)


def test_products_are_priced_by_shrunk_slopes_within_their_own_prices():
    frame = sales([-0.3, *np.linspace(-3, -1.6, 19)], noise=0.2)
    frame.loc[frame.sku == 1, "price"] = 4.0
    fit = orthoreg.plr(BY_PRODUCT, frame).fit(learner="ols")
    plan = fit.optimize(shelf(20), price="price", cost=2, bounds=(0.1, 10))
    slopes, seen = fit.shrink().shrunk.to_numpy(), frame.groupby("sku").price
    expected = np.where(slopes < -1, 2 * slopes / (1 + slopes), np.inf)
    np.testing.assert_allclose(plan.prices, expected.clip(seen.min(), seen.max()), 1e-3)
    assert list(plan.table.limit[:2]) == ["highest seen", "kept"]
    assert list(np.flatnonzero(plan.table.inelastic)) == [0]


def test_the_gain_allows_for_choosing_on_noise():
    slopes = np.random.default_rng(1).normal(-2, 0.4, 600)
    fit = orthoreg.plr(BY_PRODUCT, sales(slopes, noise=0.5)).fit(learner="ols")
    plan = fit.optimize(shelf(600), price="price", cost=2)
    truth = np.mean((plan.prices - 2) * (plan.prices / 4) ** slopes) / 2 - 1
    assert plan.totals.loc["profit", "ci_lower"] > 1.3 * truth
    assert 0 < plan.profit.ci_lower < truth < plan.profit.ci_upper < 2 * truth


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": 9}, "at or above price in every row"),
        ({"cost": "margin"}, "margin"),
        ({"cost": None}, "a number or a column"),
        ({"price": "x"}, "that treat"),
        ({"bounds": (1.2, 0.8)}, "two rising multiples"),
        ({"bounds": (-0.2, 0.2)}, "two rising multiples"),
        ({"bounds": 0.2}, "two rising multiples"),
    ],
)
def test_bad_options(pooled, options, message):
    with pytest.raises(OrthoregError, match=message):
        pooled.optimize(shelf(5), **{"price": "price", "cost": 2} | options)


def test_models_without_a_demand_curve_are_refused(pooled):
    frame = sales([-2] * 5).assign(price=lambda f: 4 + (f.price > 4))
    fit = orthoreg.irm("units ~ treat(price) + nuisance(x)", frame).fit(learner="ols")
    with pytest.raises(OrthoregError, match="policy"):
        fit.optimize(shelf(5), price="price", cost=2)
    with pytest.raises(OrthoregError, match="Pass price="):
        pooled.scenario(shelf(5), shelf(5).assign(price=4.1), cost=2)


def test_the_gain_allows_for_prices_that_jump_from_bound_to_bound():
    slopes = np.random.default_rng(2).normal(-1, 0.3, 400)
    fit = orthoreg.plr(BY_PRODUCT, sales(slopes, noise=0.5)).fit(learner="ols")
    plan = fit.optimize(shelf(400), price="price", cost=0)
    truth = np.mean((plan.prices / 4) ** (1 + slopes)) - 1
    assert plan.totals.loc["profit", "ci_lower"] > 1.3 * truth
    assert 0 < plan.profit.ci_lower < truth < plan.profit.ci_upper


def test_a_pooled_slope_speaks_only_for_changes_like_those_seen():
    frame, usual = sales([-2.0] * 10, noise=0.01), 2.0 ** np.arange(10)
    frame["price"] = usual[frame.sku] * (frame.price / 4) ** 0.1
    fit = orthoreg.plr(POOLED, frame).fit(learner="ols")
    rows = shelf(10).assign(price=usual, cost=usual / 2)
    plan = fit.optimize(rows, price="price", cost="cost")
    lowest = (frame.price / usual[frame.sku]).min()
    np.testing.assert_allclose((plan.prices / usual)[1:], lowest, atol=0.01)
    assert set(plan.table.limit) == {"lowest seen"}
    with pytest.warns(orthoreg.OrthoregWarning, match="keep a price outside"):
        assert fit.optimize(
            rows, price="price", cost=0, bounds=(1.2, 1.3)
        ).prices.equals(rows.price)


def test_a_loss_is_cut(pooled):
    plan = pooled.optimize(
        shelf(5).assign(cost=[3.9, 5, 5, 5, 5]), price="price", cost="cost"
    )
    assert (plan.prices == 4.8).all()
    assert plan.profit.change == pytest.approx(1 + 0.1 * 1.2**-2.5 / 3.9, abs=0.01)
