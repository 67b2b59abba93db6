from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import orthoreg
from orthoreg import OrthoregError, OrthoregWarning


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, v, e, age = rng.normal(size=(4, 1500))
    income, log_price = rng.uniform(20, 80, 1500), 0.1 * x + 0.3 * v
    columns = {"x": x, "age": age, "income": income, "price": np.exp(log_price)}
    columns["brand"] = rng.choice(["a", "b", "c"], 1500)
    columns["arm"] = rng.choice(["none", "coupon", "poster"], 1500)
    columns["day"] = pd.Timestamp("2024") + pd.to_timedelta(np.arange(1500), "D")
    units = np.exp(3 + (income / 50 - 3) * log_price + 0.3 * x + 0.3 * e)
    return pd.DataFrame(columns).assign(units=units)


def fit(data, treatment, outcome="np.log(units)", **options):
    model = orthoreg.plr(f"{outcome} ~ {treatment} + nuisance(x)", data, **options)
    return model.fit(learner="ols", moment="first")


def test_curve_along_a_modifier_is_t_test_with_a_wider_band(data):
    res = fit(data, "treat(np.log(price)) * income")
    curve = res.effect_curve("income")
    peer = res.t_test(np.column_stack([np.ones(50), curve.index]))
    assert list(curve) == ["effect", "std_err", "ci_lower", "ci_upper"]
    assert curve.columns.name == "Elasticity to price"
    np.testing.assert_allclose(curve["effect"], peer.effect)
    np.testing.assert_allclose(curve["std_err"], peer.sd)
    ends = data["income"].quantile([0.01, 0.99])
    np.testing.assert_allclose(curve.index[[0, -1]], ends, rtol=0.01)
    # For a line, the tube formula gives the chance that the band misses.
    critical = ((curve["ci_upper"] - curve["effect"]) / curve["std_err"]).iloc[0]
    cov = res.t_test([[1, x] for x in curve.index[[0, -1]]])
    ends = np.array([[1, x] for x in curve.index[[0, -1]]])
    angle = np.arccos(ends[0] @ res.cov_params() @ ends[1] / cov.sd.prod())
    chance = 2 * stats.norm.sf(critical) + angle / np.pi * np.exp(-(critical**2) / 2)
    assert chance == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize(
    ("treatment", "name", "slopes"),
    [
        (
            "np.log(price), I(np.log(price)**2)",
            "Elasticity to price",
            lambda p: 2 * np.log(p),
        ),
        ("price, I(price**2)", "Slope in price", lambda p: 2 * p),
    ],
)
def test_slope_along_the_treatment_is_the_derivative(data, treatment, name, slopes):
    res = fit(data, f"treat({treatment})")
    curve = res.effect_curve("price")
    expected = res.params.iloc[0] + res.params.iloc[1] * slopes(curve.index)
    np.testing.assert_allclose(curve["effect"], expected, rtol=1e-6)
    assert curve.columns.name == name


@pytest.mark.filterwarnings("ignore:.*very few rows")
def test_slope_of_a_spline_adds_up_to_the_effect_between_its_bounds(data):
    res = fit(data, "treat(bs(np.log(price), df=4))")
    prices = np.geomspace(data["price"].min(), data["price"].max(), 401)
    slope = res.effect_curve("price", prices)["effect"].to_numpy()
    total = (slope[1:] + slope[:-1]) / 2 @ np.diff(np.log(prices))
    peer = res.effect({"price": prices[0]}, {"price": prices[-1]})
    assert total == pytest.approx(peer["effect"].item(), rel=1e-4)


def test_other_modifiers_are_held_where_the_table_says(data):
    res = fit(data, "treat(np.log(price)) * (income + age + C(brand))")
    usual = res.effect_curve("income", [30])
    age = data["age"].mean()
    assert usual.columns.name.endswith(f"at age = {age:.4g}, brand = a")
    assert usual["effect"].item() == pytest.approx(res.params @ [1, 30, age, 0, 0])
    chosen = res.effect_curve("income", [30], at={"age": 1, "brand": "c"})
    assert chosen["effect"].item() == pytest.approx(res.params @ [1, 30, 1, 0, 1])


def test_curve_along_a_category_has_its_levels(data):
    res = fit(data, "treat(np.log(price)):C(brand)")
    curve = res.effect_curve("brand")
    assert list(curve.index) == ["a", "b", "c"]
    np.testing.assert_allclose(
        curve[["ci_lower", "ci_upper"]], res.simultaneous_conf_int()
    )


def test_categorical_treatment_is_set_against_its_reference(data):
    res = fit(data, "treat(C(arm)) * income")
    curve = res.effect_curve("income", [40], at={"arm": "poster"})
    peer = res.effect({"arm": "coupon", "income": 40}, {"arm": "poster", "income": 40})
    assert curve.columns.name == "Effect of arm = poster against coupon"
    np.testing.assert_allclose(curve, peer)


def test_dates_need_values(data):
    res = fit(data, "treat(np.log(price)) * day")
    with pytest.raises(OrthoregError, match="values="):
        res.effect_curve("day")
    days = data["day"][[0, 1000]]
    expected = res.params.iloc[0] + res.params.iloc[1] * (19723 + days.index)
    np.testing.assert_allclose(res.effect_curve("day", days)["effect"], expected)


@pytest.mark.parametrize(
    ("over", "options", "words"),
    [
        ("x", {}, r"treat\(price\) \* income"),
        ("income", {}, "treatment="),
        ("income", {"treatment": "age", "at": {"price": 1}}, "does not depend"),
        ("price", {"values": [1, np.nan]}, "missing"),
        ("price", {"values": []}, "list of values"),
    ],
)
def test_unclear_requests_are_refused(data, over, options, words):
    with pytest.raises(OrthoregError, match=words):
        fit(data, "treat(price, age) * income").effect_curve(over, **options)


def test_saved_fit_without_rows_keeps_the_curve_and_the_range(data, tmp_path):
    res = fit(data, "treat(np.log(price)) * income")
    res.save(tmp_path / "fit", remove_data=True)
    loaded = sm.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(
        loaded.effect_curve("income"), res.effect_curve("income")
    )
    with pytest.warns(OrthoregWarning, match="income is well outside"):
        loaded.effect_curve("income", [500])


def test_dask_gives_the_same_curve(data):
    dd = pytest.importorskip("dask.dataframe")
    treatment = "treat(np.log(price)):C(brand) + treat(np.log(price)):income"
    results = [fit(x, treatment) for x in (data, dd.from_pandas(data, npartitions=3))]
    pd.testing.assert_frame_equal(*(res.effect_curve("income") for res in results))
    highest = data.query("brand == 'b'")["price"].max()
    with pytest.warns(OrthoregWarning, match=f"to {highest:.5g}"):
        results[1].predict(data[:1].assign(brand="b", price=50))


def test_file_in_the_first_format_needs_values():
    res = sm.load(Path(__file__).parents[1] / "saved" / "format-1" / "panel.pickle")
    with pytest.raises(OrthoregError, match=r"older files.*values="):
        res.effect_curve("price")
    found = res.effect_curve("price", [2.0])["effect"].item()
    assert found == pytest.approx(res.params.iloc[0])


def test_average_effect_of_irm_has_a_curve(data):
    data = data.assign(d=np.where(data["price"] > 1, 5, 2))
    formula = "np.log(units) ~ treat(d) * income + nuisance(x)"
    res = orthoreg.irm(formula, data).fit(learner="ols")
    peer = res.effect({"d": 2, "income": 40}, {"d": 5, "income": 40})
    np.testing.assert_allclose(res.effect_curve("income", [40]), peer)
