"""Controls that name groups, and groups that share their shocks."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import structures
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import EFFECT, LAYOUTS, STORAGES, careers, grid, model, stored
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeRegressor

from orthoreg import IdentificationError, OrthoregWarning, irm, plr

ALL = "y ~ treat(d) + nuisance(...)"


def drawn(layout, seed=0):
    return LAYOUTS[layout](np.random.default_rng(seed))


def said(res):
    return " ".join(res.notes)


def least_squares(formula, frame, **options):
    fit = smf.ols(formula, frame).fit(**options)
    return fit.params["d"], fit.bse["d"]


@pytest.fixture(scope="module")
def products():
    """Quality raises a product's price and its sales, and has no order."""
    rng, frame = np.random.default_rng(0), grid(sku=100, week=8)[["sku"]]
    quality, x = rng.normal(size=100)[frame.sku], rng.normal(size=800)
    d = quality + x / 2 + rng.normal(size=800)
    y = EFFECT * d + 2 * quality + x + rng.normal(size=800)
    return frame.assign(x=x, d=d, y=y)


@pytest.fixture(scope="module")
def absorbed(products):
    return plr(ALL, products).fit()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_ordinary_layout_gets_one_right_answer_however_it_is_stored(layout):
    fits = [model(stored(drawn(layout, 1), x)).fit() for x in ("text", "floats")]
    for res in fits:
        assert res.params["d"] == pytest.approx(EFFECT, abs=2.5 * res.bse["d"])
        assert not res.warnings
    assert fits[0].params["d"] == pytest.approx(res.params["d"], abs=res.bse["d"])


@pytest.mark.parametrize("storage", STORAGES)
def test_a_code_is_a_fixed_effect(products, storage):
    res = plr(ALL, stored(products, storage)).fit()
    estimate, error = least_squares("y ~ d + x + C(sku)", products)
    assert res.params["d"] == pytest.approx(estimate, abs=0.01)
    assert res.bse["d"] == pytest.approx(error, rel=0.1)
    assert "absorbed" in said(res) and "sku" in str(res.summary())


def test_the_summary_gives_the_smooth_estimate_and_the_term_for_it(products, absorbed):
    smooth = plr("y ~ treat(d) + nuisance(I(sku), x)", products).fit()
    assert "absorbed" not in said(smooth) and smooth.params["d"] > EFFECT + 0.5
    assert f"d would be about {smooth.params['d']:.3g}" in said(absorbed)
    assert "write I(sku)" in said(absorbed)


def test_groups_that_are_weak_in_the_treatment_and_strong_in_the_outcome():
    rng, frame = np.random.default_rng(0), grid(home=500, member=4)[["home"]]
    level = rng.normal(size=500)[frame.home]
    frame["d"] = 0.15 * level + rng.normal(size=2000)
    frame["y"] = frame.d + 3 * level + rng.normal(size=2000)
    assert plr(ALL, frame).fit().params["d"] == pytest.approx(1, abs=0.06)


def test_a_measurement_of_a_unit_stays_smooth_and_marks_its_cluster(products):
    area = np.random.default_rng(1).lognormal(size=100)[products.sku]
    frame = products.assign(area=area)
    with pytest.warns(OrthoregWarning, match="they may confound it"):
        res = plr("y ~ treat(d) + nuisance(area, x)", frame).fit()
    groups = {"cov_type": "cluster", "cov_kwds": {"groups": frame.sku}}
    estimate, error = least_squares("y ~ d + x + area", frame, **groups)
    assert res.params["d"] == pytest.approx(estimate, abs=error)
    assert res.bse["d"] == pytest.approx(error, rel=0.2) and res.cov_type == "cluster"


DAYS = pd.date_range("2021", periods=560)
MONTHS = pd.date_range("1990", periods=360, freq="MS")
SLOTS = pd.date_range("2021", periods=960, freq="30min")
WEEKEND, PEAK = DAYS.day_of_week >= 5, MONTHS.month.isin([4, 12])
CALENDARS = {
    "dates": (DAYS, WEEKEND),
    "a time zone": (DAYS.tz_localize("Asia/Tokyo"), WEEKEND),
    "yyyymmdd": (DAYS.strftime("%Y%m%d").astype(int), WEEKEND),
    "numbered days": (np.arange(560), WEEKEND),
    "working days": (np.arange(560), np.arange(560) % 5 == 4),
    "Unix time": (
        DAYS.as_unit("s").astype("int64") + np.arange(560) ** 3 % 9999,
        WEEKEND,
    ),
    "yyyymm": (MONTHS.year * 100 + MONTHS.month, PEAK),
    "rounded years": (np.round(MONTHS.year + (MONTHS.month - 1) / 12, 3), PEAK),
    "half hours": (SLOTS, (SLOTS.minute == 30) & (SLOTS.hour % 2 == 0)),
}


@pytest.mark.parametrize("spelling", CALENDARS)
def test_the_calendar_is_found_in_a_time(spelling):
    time, busy = CALENDARS[spelling]
    u, e = np.random.default_rng(0).normal(size=(2, len(time)))
    frame = pd.DataFrame({"time": time, "d": 2 * busy + u, "y": 5 * busy + e})
    assert plr(ALL, frame).fit().params["d"] == pytest.approx(0, abs=0.12)


def test_weekdays_are_found_where_the_price_is_set_by_day():
    rng, frame = np.random.default_rng(0), grid(day=280, store=4)[["day"]]
    weekend = frame.day % 7 >= 5
    frame["d"] = 2 * weekend + rng.normal(size=280)[frame.day]
    frame["y"] = 5 * weekend + rng.normal(size=1120)
    assert plr(ALL, frame).fit().params["d"] == pytest.approx(0, abs=0.1)


def test_matched_pairs_under_a_number():
    rng, frame = np.random.default_rng(0), grid(pair=50, member=2)[["pair"]]
    level, (u, e) = 2 * rng.normal(size=50)[frame.pair], rng.normal(size=(2, 100))
    res = plr(ALL, frame.assign(d=level + u, y=2 * level + e)).fit(n_rep=1)
    assert res.params["d"] == pytest.approx(0, abs=0.3)


@pytest.mark.parametrize("worker", ["worker", "C(worker)"])
def test_a_few_switchers_keep_their_fixed_effects(worker):
    rng, frame = np.random.default_rng(0), grid(worker=2000, year=3)
    level = rng.normal(size=2000)[frame.worker]
    frame["d"] = 1 * ((level > 0) ^ ((frame.worker < 40) & (frame.year == 2)))
    frame["y"] = frame.d + level + rng.normal(size=6000) / 3
    res = plr(f"y ~ treat(d) + nuisance({worker})", frame).fit()
    assert res.params["d"] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("sku", ["sku", "C(sku)"])
def test_a_group_cannot_both_fix_one_treatment_and_confound_another(products, sku):
    frame = products.assign(organic=products.sku % 3 % 2)
    with pytest.raises(IdentificationError, match="take organic out of treat"):
        plr(f"y ~ treat(d, organic) + nuisance({sku}, x)", frame).fit()


def test_a_threshold_in_a_label_is_refused_too(products):
    frame = products.assign(d=1 * (products.sku > 60))
    with pytest.raises(IdentificationError, match="Write it without C"):
        plr("y ~ treat(d) + nuisance(C(sku), x)", frame).fit()


@pytest.mark.parametrize("cov_type", [None, "CR3"])
@pytest.mark.parametrize("school", ["school", "C(school)"])
def test_a_trial_of_few_schools_gets_their_degrees_of_freedom(school, cov_type):
    frame = drawn("schools assigned whole")
    frame = frame[frame.school < (16 if school == "school" else 24)]
    found = plr(f"y ~ treat(d) + nuisance({school}, x)", frame)
    asked = plr("y ~ treat(d) + nuisance(x)", frame, cluster="school").fit(
        cov_type=cov_type
    )
    res = found.fit(cov_type=cov_type, n_rep=1)
    assert res.cov_type == (cov_type or "cluster")
    assert res.df["d"] < frame.school.nunique() - 1
    assert res.bse["d"] == pytest.approx(asked.bse["d"], rel=0.3)
    with pytest.warns(OrthoregWarning, match="far too small"):
        found.fit(cov_type="HC1", n_rep=1)


@pytest.mark.parametrize("panel", [None, ("school", "pupil")])
def test_few_clusters_keep_the_robust_set_and_nonlinear_moments(panel):
    frame = drawn("schools assigned whole").query("school < 25")
    frame = frame.assign(z=frame.d, pupil=np.arange(375) % 15)
    with warnings.catch_warnings(action="ignore"):
        formula = "y ~ treat(d) + nuisance(x, school)"
        local = plr(f"{formula} + instrument(z)", frame, panel=panel).fit(learner="ols")
        bounded = plr(formula, frame, panel=panel).fit(
            learner="ols", moment=lambda b, v, u: np.tanh(v - u @ b)[:, None] * u
        )
    low, high = local.robust_conf_int().iloc[0]
    assert low < bounded.params["d"] < high and bounded.cov_type == "cluster"


@pytest.mark.parametrize("cluster", ["sku", "other"])
def test_clusters_change_the_error_and_not_what_is_controlled(
    products, absorbed, cluster
):
    frame = products.assign(other=np.arange(800) % 50)
    res = plr("y ~ treat(d) + nuisance(sku, x)", frame, cluster=cluster).fit()
    assert res.params["d"] == pytest.approx(absorbed.params["d"], abs=0.01)


@pytest.mark.parametrize("option", [{"cluster": "sku"}, {"panel": ("sku", "week")}])
def test_a_column_that_dots_pass_over_is_absorbed_if_it_confounds(
    products, absorbed, option
):
    frame = products.assign(week=np.arange(800) % 8)
    res = pickle.loads(pickle.dumps(plr(ALL, frame, **option).fit()))
    assert res.params["d"] == pytest.approx(absorbed.params["d"], abs=0.01)
    assert res.predict(frame).mean() == pytest.approx(frame.y.mean(), abs=0.05)
    without = plr("y ~ treat(d) + nuisance(... - sku)", frame, **option).fit()
    assert without.params["d"] > EFFECT + 0.5


def test_a_slope_that_differs_by_absorbed_level_is_absorbed(products):
    trend = np.arange(800) % 8 * np.random.default_rng(1).normal(size=100)[products.sku]
    frame = products.assign(week=np.arange(800) % 8, d=products.d + trend / 2)
    frame["y"] = products.y + EFFECT * trend / 2 + trend
    res = plr("y ~ treat(d) + nuisance(x, week) + absorb(sku)", frame).fit()
    estimate = least_squares("y ~ d + x + C(sku) * week", frame)[0]
    assert res.params["d"] == pytest.approx(estimate, abs=0.02)


def test_prices_set_for_a_chain_get_clustered_errors():
    frame = drawn("store by product by week")
    formula = "y ~ treat(d) + nuisance(x) + absorb(store:product, week)"
    found, asked = (plr(formula, frame, cluster=x).fit() for x in (None, "week"))
    assert found.bse["d"] == pytest.approx(asked.bse["d"], rel=0.08)
    with pytest.warns(OrthoregWarning, match="far too small. Leave out cluster="):
        plain = plr(formula, frame).fit(cov_type="HC1")
    assert plain.bse["d"] < 0.7 * found.bse["d"]


def test_effects_that_differ_by_region_do_not_widen_a_trial():
    rng, region = np.random.default_rng(0), np.arange(2000) % 10
    d = rng.integers(2, size=2000)
    frame = pd.DataFrame({"region": region, "d": d})
    frame["y"] = d * (region - 4.5) / 2 + rng.normal(size=2000)
    for res in (plr(ALL, frame).fit(), irm(ALL, frame).fit()):
        assert res.cov_type == "HC1" and res.bse["d"] < 0.07


def test_clean_data_with_integer_controls_are_left_alone():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame({"age": rng.integers(18, 70, 1000)})
        frame["kids"], frame["day"] = rng.poisson(2, 1000), np.arange(1000)
        frame["d"] = frame.age / 15 + frame.kids / 2 + rng.normal(size=1000)
        frame["y"] = frame.d + frame.age / 10 + frame.kids + rng.normal(size=1000)
        res = plr(ALL, frame).fit()
        assert "absorbed" not in said(res) and res.cov_type == "HC1"


@pytest.mark.parametrize("unit", [1, 1000])
def test_a_mass_point_does_not_make_groups_of_the_other_values(unit):
    rng = np.random.default_rng(0)
    none, (u, e) = rng.random(2000) < 0.15, rng.normal(size=(2, 2000))
    pay = rng.integers(1, 500, 2000) * ~none
    frame = pd.DataFrame({"pay": pay**2 / unit, "d": u + none, "y": e + none})
    for learner in ("auto", DecisionTreeRegressor(max_depth=1, min_samples_leaf=600)):
        with warnings.catch_warnings(action="ignore"):
            res = plr(ALL, frame).fit(learner=learner)
        assert "absorbed" not in said(res) and res.cov_type == "HC1"


def test_a_group_is_not_absorbed_for_the_treatment_alone_beside_a_lagged_outcome():
    rng = np.random.default_rng(0)
    d, y = rng.normal(size=300) + rng.normal(size=(6, 300)), np.zeros((6, 300))
    for t in range(1, 6):
        y[t] = 0.6 * y[t - 1] + d[t] + 2 * rng.normal(size=300)
    frame = grid(t=4, unit=300).assign(d=d[2:].ravel(), y=y[2:].ravel())
    frame["before"] = y[1:-1].ravel()
    res = plr("y ~ treat(d, before) + nuisance(unit)", frame).fit()
    assert res.params["before"] == pytest.approx(0.6, abs=0.07)


def test_new_values_get_the_smooth_part_and_saved_fits_predict(products):
    frame = products.assign(y=products.y + products.sku / 5)
    res = pickle.loads(pickle.dumps(plr(ALL, frame).fit()))
    exact = smf.ols("y ~ d + x + C(sku)", frame).fit().fittedvalues
    np.testing.assert_allclose(res.predict(frame), exact, atol=0.15)
    new = res.predict(pd.DataFrame({"sku": [-1, 100], "x": 0.0, "d": 0.0}))
    np.testing.assert_allclose(new, [0, 20], atol=1.5)
    change = res.scenario(frame.assign(sku=100), frame.assign(sku=100, d=frame.d + 1))
    total = change.after - change.before
    assert total.iloc[0] == pytest.approx(800 * res.params["d"])


@pytest.mark.parametrize("storage", ["text", "integers"])
def test_a_blocked_trial_gives_the_mean_of_the_blocks_differences(storage):
    frame = drawn("blocked trial").eval("y = y - x").drop(columns="x")
    means = frame.groupby(["block", "d"]).y.mean().unstack()
    res = model(stored(frame, storage)).fit()
    assert res.params["d"] == pytest.approx((means[1] - means[0]).mean(), abs=0.01)
    shares = frame.groupby("block").d.transform("mean")
    np.testing.assert_allclose(np.ravel(res.propensity), shares, atol=0.03)


def test_a_block_of_one_arm_has_no_overlap():
    frame = drawn("blocked trial")
    alone = frame.block < 20
    frame = frame.assign(d=frame.d.mask(alone, 1), y=frame.y + 10 * alone)
    with pytest.warns(OrthoregWarning, match="160 of the 640 rows .* lack an arm"):
        res = model(frame).fit()
    assert np.min(res.propensity) > 0.1 and np.max(res.propensity) < 0.9
    assert res.params["d"] == pytest.approx(EFFECT, abs=0.3)


def test_sampling_weights_that_make_an_arm_rare():
    rng = np.random.default_rng(0)
    x, e = rng.normal(size=(2, 200_000))
    d = rng.binomial(1, expit(0.7 * x - 5.5))
    frame = pd.DataFrame({"x": x, "d": d, "y": x + d * (1 + x) + e, "w": 200 - 199 * d})
    frame = frame[(d == 1) | (rng.random(len(d)) < 1 / 200)]
    res = irm("y ~ treat(d) + nuisance(x)", frame, weights="w").fit()
    assert res.params["d"] == pytest.approx(1, abs=0.15)
    assert res.overlap["clipped"].sum() < 0.1 * len(frame)


@pytest.mark.parametrize("rest", ["", " + absorb(week)"])
def test_many_levels_share_the_flexible_learner(rest):
    rng, frame = np.random.default_rng(0), grid(sku=24, week=80)
    x, u, e = rng.normal(size=(3, len(frame)))
    slopes = np.linspace(-3, -1, 24)
    frame = frame.assign(x=x, d=np.sin(2 * x) + u + frame.sku % 5)
    frame["y"] = slopes[frame.sku] * frame.d + 3 * np.sin(2 * x) + e / 2
    res = plr(f"y ~ treat(d) * C(sku) + nuisance(x){rest}", frame).fit()
    errors = (res.params - np.r_[slopes[0], slopes[1:] - slopes[0]]) / res.bse
    assert abs(errors).max() < 3 and res.bse.max() < 0.12
    left = frame.y - pickle.loads(pickle.dumps(res)).predict(frame)
    assert left.std() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("layout", ["weighted survey", "blocked trial"])
@pytest.mark.slow
def test_dask_finds_the_same_groups(layout):
    frames = pytest.importorskip("dask.dataframe")
    frame = stored(drawn(layout), "integers")
    kind, weights = (irm if "block" in frame else plr), "w" if "w" in frame else None
    whole, parts = (
        kind(ALL, rows, weights=weights).fit()
        for rows in (frame, frames.from_pandas(frame, npartitions=3))
    )
    np.testing.assert_allclose([parts.params, parts.bse], [whole.params, whole.bse])
    assert "absorbed" in said(parts)


@settings(max_examples=6)
@given(
    st.sampled_from(["store by week", "pupils in schools", "weighted survey"]),
    st.integers(0, 2**16),
    st.permutations(["t", "id", "year", "logins", "Unnamed: 0"]),
)
@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
def test_names_orders_and_labels_move_no_estimate(layout, seed, names):
    frame = stored(drawn(layout, seed), "text").drop(columns="w", errors="ignore")
    rng, folds = np.random.default_rng(seed), np.arange(len(frame)) % 5
    group, controls = frame.columns[0], frame.columns.difference(["y", "d"])
    labels = frame[group].unique()
    other = frame.replace(
        {group: dict(zip(labels, rng.permutation(labels), strict=True))}
    )
    other = other[rng.permutation(frame.columns)]
    other = other.rename(columns=dict(zip(controls, names, strict=False)))
    first, second = (model(x).fit(folds=folds) for x in (frame, other))
    np.testing.assert_allclose(second.params, first.params, rtol=1e-7)
    np.testing.assert_allclose(second.bse, first.bse, rtol=1e-7)


@pytest.mark.parametrize("of_store", [0.0, 1.0])
def test_a_count_stays_a_measurement_if_absorbing_it_spoils_the_fit(of_store):
    rng = np.random.default_rng(0)
    age, x = rng.integers(20, 80, 3000), rng.normal(size=3000)
    stairs = (age // 6 % 2) * 2.0
    d = stairs + rng.normal(size=3000)
    y = EFFECT * d + 5 * stairs + 2 * x * np.sin(age / 6) + rng.normal(size=3000)
    store = rng.integers(300, size=3000)
    quality = of_store * rng.normal(size=300)[store]
    frame = pd.DataFrame({"age": age, "x": x, "store": store, "d": d + quality})
    res = plr(ALL, frame.assign(y=y + (EFFECT + 0.2) * quality)).fit()
    assert "60 groups were absorbed" not in said(res)
    assert ("300 groups were absorbed" in said(res)) == bool(of_store)
    assert res.bse["d"] < 1.3 / np.sqrt(3000)
    assert res.params["d"] == pytest.approx(EFFECT, abs=2.5 * res.bse["d"])


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
def test_irm_absorbs_slopes_and_predicts_with_them(tmp_path):
    frame, _ = structures.slopes(np.random.default_rng(0), "irm")
    res = irm(ALL, frame).fit()
    assert "The slope in x0 differed by store" in said(res)
    assert res.params["d"] == pytest.approx(1, abs=0.15)
    res.save(tmp_path / "fit")
    assert np.std(frame.y - type(res).load(tmp_path / "fit").predict(frame)) < 1.1


def test_the_cells_of_three_labels_are_absorbed():
    frame, _ = structures.cells(np.random.default_rng(0), "plr", 1000)
    res = plr(ALL, frame).fit()
    assert "x2:x1:x0 shared a confounder" in said(res)
    assert res.params["d"] == pytest.approx(1, abs=0.08)
    assert np.std(frame.y - res.predict(frame)) < 1.1


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
def test_three_arms_in_blocks_agree_with_least_squares():
    rng, n = np.random.default_rng(0), 3000
    block, x = rng.integers(50, size=n), rng.normal(size=n)
    level = rng.normal(size=50)[block]
    d = (rng.random(n) < expit(0.7 * level + 0.5)) * rng.integers(1, 3, n)
    frame = pd.DataFrame({"block": [f"b{j}" for j in block], "x": x, "d": d})
    frame["y"] = d + 2 * level + x + rng.normal(size=n)
    res = irm("y ~ treat(C(d)) + nuisance(x, block)", frame).fit()
    expected = smf.ols("y ~ C(d) + x + block", frame).fit().params.filter(like="C(d)")
    np.testing.assert_allclose(res.params, expected, atol=0.05)
    gain = res.predict(frame.assign(d=2)) - res.predict(frame.assign(d=0))
    assert gain.mean() == pytest.approx(2, abs=0.15)
    chances = res.first_stage["rmse"].iloc[:3]
    own = pd.get_dummies(d).groupby(block).transform(lambda x: x - x.mean()).std()
    np.testing.assert_allclose(chances, own, rtol=0.01)


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
@pytest.mark.parametrize("model", [plr, irm])
def test_slopes_that_raise_one_arm_and_lower_another_are_absorbed(model):
    rng, n = np.random.default_rng(0), 3000
    store, (x, z) = rng.integers(70, size=n), rng.normal(size=(2, n))
    h = z + rng.normal(size=70)[store] * x
    pull = [0, 0.6, -0.6] if model is plr else [0, 0.9, -0.45]
    d = np.argmax(np.outer(h.clip(-2, 2), pull) + rng.gumbel(size=(n, 3)), axis=1)
    frame = pd.DataFrame({"store": [f"s{j}" for j in store], "x": x, "z": z, "d": d})
    frame["y"] = d + 2 * h + rng.normal(size=n)
    res = model("y ~ treat(C(d)) + nuisance(x, z, store)", frame).fit()
    np.testing.assert_allclose(res.params, [1, 2], atol=0.2)


@pytest.mark.parametrize("sign", [1, -1])
def test_slopes_are_absorbed_whichever_way_they_move_two_treatments(sign):
    rng, n = np.random.default_rng(0), 3000
    store, (x, z, u, v, e) = rng.integers(70, size=n), rng.normal(size=(5, n))
    h = rng.normal(size=70)[store] * x
    frame = pd.DataFrame({"store": [f"s{j}" for j in store], "x": x, "z": z})
    frame = frame.assign(a=h + z + u, b=sign * (h - z) + v)
    frame["y"] = frame.a + frame.b + h + 2 * z + e
    res = plr("y ~ treat(a, b) + nuisance(x, z, store)", frame).fit()
    np.testing.assert_allclose(res.params, [1, 1], atol=0.06)


@pytest.fixture(scope="module")
def confounded_blocks():
    rng = np.random.default_rng(0)
    block, x = rng.integers(50, size=1500), rng.normal(size=1500)
    frame = pd.DataFrame({"block": [f"b{j}" for j in block], "x": x})
    return structures.confounded(rng, "irm", frame, rng.normal(size=50)[block] + x / 2)


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
def test_irm_absorbs_a_label_for_the_users_own_trees(confounded_blocks):
    trees = HistGradientBoostingRegressor(max_iter=40, max_depth=3)
    res = irm(ALL, confounded_blocks).fit(learner=trees)
    assert res.params["d"] == pytest.approx(1, abs=0.25)


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
def test_a_classifier_learns_a_treatment_beside_absorbed_effects(confounded_blocks):
    learners = {"outcome": "ols", "treatment": LogisticRegression()}
    formula = "y ~ treat(d) + nuisance(x) + absorb(block)"
    res = plr(formula, confounded_blocks).fit(learner=learners)
    estimate, error = least_squares("y ~ d + x + block", confounded_blocks)
    assert res.params["d"] == pytest.approx(estimate, abs=error / 2)
    assert res.bse["d"] == pytest.approx(error, rel=0.15)


def test_a_code_is_absorbed_though_its_effects_on_eight_treatments_cancel():
    rng, n = np.random.default_rng(0), 3000
    code, (z, e) = rng.integers(300, size=n), rng.normal(size=(2, n))
    h = rng.normal(size=300)[code]
    d = np.outer(h + z, [1, -1] * 4) + rng.normal(size=(n, 8))
    frame = pd.DataFrame(d).add_prefix("d")
    formula = f"y ~ treat({', '.join(frame)}) + nuisance(...)"
    res = plr(formula, frame.assign(y=d.sum(axis=1) + h + 2 * z + e, z=z, code=code))
    assert res.fit().params @ np.tile([1, -1], 4) / 8 == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize(
    ("moving", "workers", "cluster"),
    [(0.2, 2000, None), (0.2, 2000, "firm"), (0.02, 20_000, None)],
)
def test_a_code_that_absorbed_levels_mostly_keep_to_is_found(moving, workers, cluster):
    frame = careers(moving, workers=workers)
    res = plr(f"{ALL} + absorb(worker)", frame, cluster=cluster).fit()
    both = plr("y ~ treat(d) + nuisance(x) + absorb(worker, firm)", frame)
    exact = both.fit(learner="ols", folds=1)
    assert res.params["d"] == pytest.approx(exact.params["d"], abs=res.bse["d"] / 4)


def test_such_a_code_is_left_alone_if_the_movers_share_nothing():
    res = plr(f"{ALL} + absorb(worker)", careers(0.2, spread=0.0)).fit()
    assert "same firm" not in said(res)
