"""irm in experiments: known propensities, the arms' means, contrasts and ratios."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special
from sklearn.dummy import DummyRegressor

import orthoreg
from orthoreg import DataError, FormulaError, OrthoregError, OrthoregWarning, irm

TEXTBOOK = {"learner": "ols", "folds": 1, "cov_type": "HC0"}
DATA = Path(__file__).parents[3] / "shared" / "data"


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(3)
    n = 1500
    frame = pd.DataFrame({"x": rng.normal(size=n), "g": rng.choice(list("abc"), n)})
    frame["d"] = 1 * (rng.random(n) < 0.4)
    frame["arm"] = rng.choice(["A", "B", "C"], n, p=[0.5, 0.3, 0.2])
    frame["y"] = 5 + frame["x"] + frame["d"] * (1 + frame["x"]) + rng.normal(size=n)
    frame["buys"] = 1 * (rng.random(n) < special.expit(frame["x"] + frame["d"] - 1))
    frame["visits"] = rng.poisson(np.exp(1 + 0.3 * frame["x"]))
    frame["orders"] = rng.binomial(frame["visits"], 0.2 + 0.1 * frame["d"])
    return frame.assign(w=rng.uniform(0.5, 2, n), town=rng.integers(60, size=n))


@pytest.fixture(scope="module")
def observed():
    rng = np.random.default_rng(4)
    x = rng.normal(size=3000)
    m = special.expit(x - 0.5)
    d = 1 * (rng.random(3000) < m)
    y = 4 + x + d * (1 + x) + rng.normal(size=3000)
    return pd.DataFrame({"x": x, "m": m, "d": d, "y": y})


def lin(frame, outcome):
    """Give the arms' adjusted means and each row's influence on them."""
    means, influence = [], []
    for arm in (0, 1):
        own = frame["d"] == arm
        mu = smf.ols(f"{outcome} ~ x", frame[own]).fit().predict(frame)
        means.append(mu.mean())
        influence.append(mu - mu.mean() + own * (frame[outcome] - mu) / own.mean())
    return np.array(means), np.array(influence) / len(frame)


@pytest.mark.parametrize("weights", [None, "w"])
def test_means_without_controls_are_a_regression_on_the_arms(trial, weights):
    chances = {"C": 0.2, "A": 0.5, "B": 0.3}
    fit = irm("y ~ treat(arm)", trial, propensity=chances, weights=weights)
    means = fit.fit(**TEXTBOOK).means()
    plain = smf.wls("y ~ 0 + arm", trial, weights=trial["w"] if weights else 1)
    plain = plain.fit(cov_type="HC0")
    assert list(means.params.index) == ["arm = A", "arm = B", "arm = C"]
    np.testing.assert_allclose(means.params, plain.params, rtol=1e-9)
    np.testing.assert_allclose(means.cov_params(), plain.cov_params(), atol=1e-12)


@pytest.mark.parametrize("cluster", [False, True])
@pytest.mark.parametrize(
    ("kind", "family"),
    [("ratio", sm.families.Poisson()), ("odds", sm.families.Binomial())],
)
def test_ratios_match_a_glm(trial, kind, family, cluster):
    errors = {"cov_type": "HC0"}
    if cluster:
        options = {"groups": trial["town"], "use_correction": False}
        errors = {"cov_type": "cluster", "cov_kwds": options, "use_t": False}
    fit = irm("buys ~ treat(d)", trial, propensity=0.4).fit(**TEXTBOOK | errors)
    glm = smf.glm("buys ~ d", trial, family=family).fit(tol=1e-13, **errors)
    found = fit.contrast(kind)
    np.testing.assert_allclose(found.params, np.exp(glm.params["d"]), rtol=1e-7)
    np.testing.assert_allclose(found.conf_int(), np.exp(glm.conf_int()[1:]), rtol=1e-6)
    np.testing.assert_allclose(found.pvalues, glm.pvalues["d"], rtol=1e-4)


def test_the_textbook_is_lins_regression_and_the_delta_method(trial):
    fit = irm("y ~ treat(d) + nuisance(x)", trial, propensity=0.4).fit(**TEXTBOOK)
    means, influence = lin(trial, "y")
    np.testing.assert_allclose(fit.means().params, means)
    np.testing.assert_allclose(fit.means().cov_params(), influence @ influence.T)
    lift, log_error = fit.contrast("Lift"), np.linalg.norm([-1, 1] / means @ influence)
    ends = means[1] / means[0] * np.exp(1.959963985 * log_error * np.array([-1, 1]))
    np.testing.assert_allclose(lift.params, means[1] / means[0] - 1)
    np.testing.assert_allclose(lift.conf_int().iloc[0], ends - 1, rtol=1e-7)
    np.testing.assert_allclose(lift.bse, means[1] / means[0] * log_error)


def test_a_ratio_outcome_is_the_delta_method(trial):
    formula = "ratio(orders, visits) ~ treat(d) + nuisance(x)"
    fit = irm(formula, trial, propensity=0.4).fit(**TEXTBOOK)
    (above, on_above), (below, on_below) = lin(trial, "orders"), lin(trial, "visits")
    influence = (on_above - (above / below)[:, None] * on_below) / below[:, None]
    np.testing.assert_allclose(fit.means().params, above / below)
    np.testing.assert_allclose(fit.params, np.diff(above / below))
    np.testing.assert_allclose(fit.bse, np.linalg.norm(np.diff(influence, axis=0)))
    assert fit.model.endog_names == "ratio(orders, visits)"
    with pytest.raises(OrthoregError, match="no value for one row"):
        fit.predict(trial)
    with pytest.raises(OrthoregError, match="no value for one row"):
        fit.heterogeneity()


@pytest.mark.parametrize("terms", ["treat(arm):C(g)", "treat(arm) * C(g)"])
def test_ratios_by_arm_and_group_with_weights(trial, terms):
    chances = {"A": 0.5, "B": 0.3, "C": 0.2}
    model = irm(
        f"ratio(orders, visits) ~ {terms}", trial, propensity=chances, weights="w"
    )
    fit = model.fit(**TEXTBOOK)
    sums = trial[["orders", "visits"]].mul(trial["w"], axis=0)
    sums = sums.groupby([trial["arm"], trial["g"]]).sum()
    expected = (sums["orders"] / sums["visits"]).unstack()
    np.testing.assert_allclose(fit.means().params, expected.to_numpy().ravel())
    assert fit.means().params.index[1] == "arm = A, g = b"
    ratios = (expected[1:] / expected.iloc[0]).to_numpy().ravel()
    np.testing.assert_allclose(sorted(fit.contrast("ratio").params), sorted(ratios))


@pytest.mark.parametrize(
    ("formula", "error", "text"),
    [
        ("ratio(orders) ~ treat(d)", FormulaError, "numerator and a denominator"),
        ("ratio(orders, x) ~ treat(d)", DataError, "x, the denominator"),
        ("ratio(orders, visits * d) ~ treat(d)", DataError, "where d = 0"),
        ("ratio(orders, visits) ~ treat(d) * x", OrthoregError, "into groups"),
        ("ratio(y, visits) ~ treat(buys) + instrument(d)", OrthoregError, "instrument"),
    ],
)
def test_ratios_that_are_refused(trial, formula, error, text):
    with pytest.raises(error, match=text):
        irm(formula, trial).fit(learner="lasso")


def test_a_ratio_is_for_irm_unless_it_is_the_callers_function(trial):
    with pytest.raises(FormulaError, match=r"I\(orders / visits\)"):
        orthoreg.plr("ratio(orders, visits) ~ treat(d)", trial, family="poisson")

    def ratio(a, b):
        return a / b

    own = orthoreg.plr("ratio(y, w) ~ treat(d)", trial)
    np.testing.assert_allclose(own.endog, ratio(trial["y"], trial["w"]))


def test_dots_leave_out_the_denominator_and_the_propensity(trial):
    frame = trial[["orders", "visits", "d", "x"]].assign(chance=0.4)
    frame.loc[:9, "visits"] = np.nan
    formula = "ratio(orders, visits) ~ treat(d) + nuisance(...)"
    fit = irm(formula, frame, propensity="chance").fit()
    assert fit.control_names == ["x"] and fit.nobs == len(trial) - 10
    np.testing.assert_allclose(
        fit.params,
        irm(formula, frame.drop(columns="chance"), propensity=0.4).fit().params,
    )


@pytest.mark.parametrize("estimand", ["ate", "att", "atu", "overlap"])
def test_means_differ_by_the_effect_also_with_repeats(observed, estimand):
    frame = observed.assign(y=observed["y"] + np.sin(2 * observed["x"]))[:800]
    fit = irm("y ~ treat(d) + nuisance(x)", frame, estimand=estimand).fit(n_rep=2)
    test = fit.means().t_test([-1, 1])
    np.testing.assert_allclose(test.effect, fit.params)
    np.testing.assert_allclose(np.ravel(test.sd), fit.bse)
    if arm := {"att": "d = 1", "atu": "d = 0"}.get(estimand):
        own = frame.query(arm.replace("=", "=="))["y"].mean()
        assert fit.means().params[arm] == pytest.approx(own, abs=0.005)


def test_the_effect_on_the_untreated_is_that_on_the_treated_reversed(observed):
    formula = "y ~ treat(d) + nuisance(x)"
    atu = irm(formula, observed, estimand="atu").fit(**TEXTBOOK)
    swapped = observed.assign(d=1 - observed["d"])
    att = irm(formula, swapped, estimand="att").fit(**TEXTBOOK)
    np.testing.assert_allclose([atu.params, atu.bse], [-att.params, att.bse], 1e-6)


@pytest.mark.parametrize("known", [False, True])
def test_overlap_weights_by_hand(observed, known):
    d, y = observed["d"], observed["y"]
    m = observed["m"] if known else smf.logit("d ~ x", observed).fit(disp=0).predict()
    mu = [smf.ols("y ~ x", observed[d == a]).fit().predict(observed) for a in (0, 1)]
    expected = np.average(mu[1] - mu[0], weights=m * (1 - m) if known else (d - m) ** 2)
    expected += np.average(y - mu[1], weights=d * (1 - m))
    expected -= np.average(y - mu[0], weights=(1 - d) * m)
    options = {"estimand": "overlap", "propensity": "m" if known else None}
    fit = irm("y ~ treat(d) + nuisance(x)", observed, **options).fit(**TEXTBOOK)
    assert fit.params["d"] == pytest.approx(expected, rel=1e-6)
    assert fit.sensitivity().summary()


def test_poor_overlap_names_the_estimands_that_can_be_had():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    d = 1 * (rng.random(3000) < np.where(x > 0.5, 1, 0.4))
    frame = pd.DataFrame({"x": x, "d": d, "y": x + d + rng.normal(size=3000)})
    with pytest.warns(OrthoregWarning, match='"atu".*"overlap"') as caught:
        irm("y ~ treat(d) + nuisance(x)", frame).fit()
    assert '"att"' not in str(caught[0].message)
    for estimand in ("atu", "overlap"):
        fit = irm("y ~ treat(d) + nuisance(x)", frame, estimand=estimand).fit()
        assert abs(fit.params["d"] - 1) < 3 * fit.bse["d"] < 0.2


def test_each_arm_on_the_treated_has_its_own_reference(trial):
    formula = "y ~ treat(C(arm, Treatment('A'))) + nuisance(x)"
    fit = irm(formula, trial, estimand="att").fit(**TEXTBOOK)
    means = fit.means().params
    assert list(means.index[:2]) == ["arm = A | arm = B", "arm = A | arm = C"]
    np.testing.assert_allclose(means[2:], trial.groupby("arm")["y"].mean()[1:])
    np.testing.assert_allclose(
        means[2:] / means[:2].values, fit.contrast("ratio").params
    )


def test_a_numeric_modifier_gives_coefficients_and_no_contrast(trial):
    fit = irm("y ~ treat(d) * x", trial, propensity=0.4).fit(**TEXTBOOK)
    lines = [smf.ols("y ~ x", trial[trial["d"] == a]).fit().params for a in (0, 1)]
    assert list(fit.means().params.index) == ["d = 0", "d = 0:x", "d = 1", "d = 1:x"]
    np.testing.assert_allclose(fit.means().params, np.ravel(lines))
    with pytest.raises(OrthoregError, match="into groups"):
        fit.contrast("lift")


def test_a_useless_learner_leaves_a_known_design_unbiased(observed):
    useless = DummyRegressor(strategy="constant", constant=-20.0)
    fit = irm("y ~ treat(d) + nuisance(x)", observed, propensity="m")
    fit, (d, m, y) = fit.fit(learner=useless), observed[["d", "m", "y"]].T.to_numpy()
    expected = np.average(y, weights=d / m) - np.average(y, weights=(1 - d) / (1 - m))
    assert fit.params["d"] == pytest.approx(expected)
    np.testing.assert_allclose(fit.propensity, m)


@pytest.mark.parametrize(
    ("treatment", "propensity", "text"),
    [
        *(("d", x, "strictly between") for x in (0, 1, 40, np.nan, True, [0.4, 0.6])),
        ("d", "town", "propensity .town. is"),
        ("d", "absent", "absent"),
        ("d", {0: 0.5, 1: 0.4}, "add up to 0.9"),
        ("d", {0: 0.6, 2: 0.4}, "the arms in the rows are d = 0, d = 1"),
        ("arm", {"A": 0.5, "B": 0.5}, "one for each arm"),
        ("arm", 0.5, "With 3 arms"),
    ],
)
def test_propensities_that_are_refused(trial, treatment, propensity, text):
    with pytest.raises(OrthoregError, match=text):
        irm(f"y ~ treat({treatment})", trial, propensity=propensity).fit()


@pytest.mark.parametrize("kind", [int, float, bool, str])
def test_a_dict_names_the_arms_however_they_are_stored(trial, kind):
    frame, chances = trial.astype({"d": kind}), {kind(1): 0.4, kind(0): 0.6}
    fit = irm("y ~ treat(C(d))", frame, propensity=chances).fit()
    assert (fit.propensity == 0.4).all()


def test_a_learner_for_a_known_propensity_is_refused(trial):
    model = irm("y ~ treat(d) + nuisance(x)", trial, propensity=0.4)
    with pytest.raises(OrthoregError, match="would be ignored"):
        model.fit(learner={"outcome": "ols", "treatment": "forest"})


def test_a_broken_experiment_is_called_so(trial, observed):
    formula = "y ~ treat(d) + nuisance(x)"
    with pytest.warns(OrthoregWarning, match="sample ratio mismatch"):
        irm(formula, trial, propensity=0.5).fit()
    share = observed["d"].mean()
    with pytest.warns(OrthoregWarning, match="what their controls predict"):
        irm(formula, observed, propensity=share).fit()
    mirrored = observed.assign(m=share - 0.3 * (observed["m"] - share))
    with pytest.warns(OrthoregWarning, match="high or low"):
        irm(formula, mirrored, propensity="m").fit()


def test_clusters_that_are_assigned_whole_raise_no_false_alarm(trial):
    frame = trial.assign(d=1 * (trial["town"] < 36))
    fit = irm("y ~ treat(d)", frame, propensity=0.5, cluster="town").fit()
    assert frame["d"].mean() > 0.58 and not fit.warnings


def test_a_lift_over_a_mean_that_may_be_zero(trial):
    frame = trial.assign(y=trial["y"] - trial.query("d == 0")["y"].mean() + 0.01)
    with pytest.raises(OrthoregError, match=r"may be zero.*d = 0"):
        irm("y ~ treat(d)", frame, propensity=0.4).fit().contrast("lift")
    frame["y"] += 5 * (frame["g"] != "a")
    fit = irm("y ~ treat(d):C(g)", frame, propensity=0.4).fit()
    with pytest.warns(OrthoregWarning, match="g = a"):
        assert fit.contrast("lift").params.isna().tolist() == [True, False, False]
    with pytest.raises(OrthoregError, match="yes/no"):
        fit.contrast("odds")
    with pytest.raises(OrthoregError, match="has a log"):
        irm("np.log(w) ~ treat(d)", frame).fit().contrast("ratio")


def test_the_summary_leads_with_the_arms_and_all_of_it_is_saved(trial):
    chances = {"A": 0.5, "B": 0.3, "C": 0.2}
    fit = irm("y ~ treat(arm) + nuisance(x)", trial, propensity=chances).fit()
    text = " ".join(str(fit.summary()).split())
    assert text.index("by design") < text.index("coef")
    plain = smf.ols("y ~ arm", trial).fit(cov_type="HC1").bse[1:]
    assert f"removed {1 - np.mean((fit.bse / plain) ** 2):.0%} of the variance" in text
    assert list(fit.summary2().tables[1].columns[2:4]) == ["z", "P>|z|"]
    lift = fit.contrast("lift")
    fit.remove_data()
    for loaded in (
        pickle.loads(pickle.dumps(fit)).contrast("lift"),
        pickle.loads(pickle.dumps(lift)),
    ):
        assert str(loaded.summary()) == str(lift.summary())
    wide, single = lift.simultaneous_conf_int().to_numpy(), lift.conf_int().to_numpy()
    assert (np.sign(wide - single) == [-1, 1]).all()
    assert fit.predict(trial[:3]).notna().all()


def test_the_plot_draws_the_intervals(trial):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    lift = irm("y ~ treat(arm)", trial).fit().contrast("ratio")
    (axes,) = lift.plot(simultaneous=True).axes
    ends = np.array(axes.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends, lift.simultaneous_conf_int())
    assert [x.get_text() for x in axes.get_yticklabels()] == ["arm = B", "arm = C"]
    pyplot.close("all")


def test_blocks_keep_a_designs_odds_and_lower_the_error():
    rng = np.random.default_rng(1)
    block = np.repeat(np.arange(150), 8)
    d = rng.permuted(np.tile([0, 1], (150, 4)), axis=1).ravel()
    y = d + 3 * rng.normal(size=150)[block] + rng.normal(size=1200)
    frame = pd.DataFrame({"block": block, "d": d, "y": y})
    fit = irm("y ~ treat(d) + nuisance(C(block))", frame, propensity=0.5).fit()
    within = smf.ols("y ~ d + C(block)", frame).fit()
    assert fit.params["d"] == pytest.approx(within.params["d"], abs=1e-6)
    assert fit.bse["d"] == pytest.approx(within.bse["d"], rel=0.1)


def test_a_large_experiment_learns_on_some_rows_and_reads_runs(trial, monkeypatch):
    model = irm("y ~ treat(d) + nuisance(x)", trial, propensity=0.4, cluster="town")
    whole = model.fit(learner="lasso")
    monkeypatch.setattr("orthoreg.models.irm.estimand.RUN", 100)
    runs = model.fit(learner="lasso")
    assert str(runs.summary()) == str(whole.summary())
    np.testing.assert_allclose(runs.means().cov_params(), whole.means().cov_params())
    monkeypatch.setattr("orthoreg.models.irm.nuisances._ENOUGH", 300)
    some = model.fit(learner="lasso")
    assert 0 < abs(some.params["d"] - whole.params["d"]) < 0.2 * whole.bse["d"]
    fold = some.folds == 2
    own = some.first_stage_models["y | d = 1"][2].predict(trial[["x"]][fold])
    treated = trial["d"][fold] == 1
    np.testing.assert_allclose(some.fittedvalues[fold][treated], own[treated])


def test_dask_gives_the_same(trial):
    dd = pytest.importorskip("dask.dataframe")
    frame = trial.assign(chance=0.4)
    formula = "ratio(orders, visits) ~ treat(d):C(g) + nuisance(x)"
    one, other = (
        irm(formula, x, propensity="chance").fit(learner="lasso").contrast("lift")
        for x in (frame, dd.from_pandas(frame, 3))
    )
    pd.testing.assert_frame_equal(one.summary_frame(), other.summary_frame())


@pytest.mark.slow
@pytest.mark.skipif(not DATA.exists(), reason="needs the shared data")
def test_real_experiments_agree_with_their_plain_differences():
    schools = pd.read_csv(DATA / "school_finance.csv.gz")
    formula = 'Q("outcome.test.score") ~ treat(treatment) + nuisance(...)'
    options = {"cluster": "school", "missing": "indicate", "propensity": 0.5}
    fit = irm(formula, schools, **options).fit()
    assert abs(fit.params.iloc[0] - 4.33) < fit.bse.iloc[0] < 0.58
    voters = pd.read_csv(DATA / "social_pressure.csv.gz")
    chances = dict.fromkeys(voters["messages"], 1 / 8) | {"Control": 5 / 8}
    formula = "primary2006 ~ treat(messages) + nuisance(...)"
    means = irm(formula, voters, propensity=chances).fit().means().params
    found = means[["messages = Control", "messages = Neighbors"]]
    np.testing.assert_allclose(found, [0.297, 0.378], atol=0.0025)


def test_small_blocks_that_lack_an_arm_leave_no_bias():
    rng = np.random.default_rng(0)
    block = np.r_[np.arange(2000) // 2, 1000 + np.arange(2000) // 40]
    d = rng.binomial(1, 0.5, 4000)
    y = rng.normal(size=1050)[block] + d * np.where(block < 1000, 3, 1)
    frame = pd.DataFrame({"block": block, "d": d, "y": y + rng.normal(size=4000)})
    fit = irm("y ~ treat(d) + nuisance(C(block))", frame, propensity=0.5).fit()
    plain = smf.ols("y ~ d", frame).fit(cov_type="HC0")
    assert abs(fit.params["d"] - 2) < 2 * fit.bse["d"] < 2 * plain.bse["d"]
    assert f"would be {plain.params['d']:.4g}" in " ".join(fit.notes)
    assert fit.predict(frame[::50]).notna().all()


def test_an_arm_with_no_events_has_no_ratio(trial):
    frame = trial.assign(
        buys=trial["buys"] * ~((trial["g"] == "a") & (trial["d"] == 1))
    )
    fit = irm("buys ~ treat(d):C(g) + nuisance(x)", frame, propensity=0.4).fit()
    with pytest.warns(OrthoregWarning, match="d = 1, g = a"):
        ratios = fit.contrast("ratio")
    assert ratios.params.isna().tolist() == [True, False, False]
    whole = irm("buys ~ treat(d)", frame).fit().contrast("ratio")
    np.testing.assert_allclose(whole.wald_test_terms().table["pvalue"], whole.pvalues)


def test_a_known_propensity_has_no_benchmark(observed):
    fit = irm("y ~ treat(d) + nuisance(x)", observed, propensity="m").fit()
    with pytest.raises(OrthoregError, match="look harmless"):
        fit.sensitivity(benchmark="x")


@pytest.mark.parametrize("seed", [0, 2, 3])
def test_clusters_that_are_assigned_by_their_own_control(seed):
    """The propensity must not learn them by heart, nor shift the overlap's estimate."""
    rng, g = np.random.default_rng(seed), np.arange(2000) // 10
    x, z = rng.normal(size=200)[g], rng.normal(size=2000)
    m = special.expit(0.8 * x)
    d = 1 * (rng.random(200)[g] < m)
    y = 4 + x + np.sin(2 * z) + 5 * d + rng.normal(size=2000)
    frame = pd.DataFrame({"x": x, "z": z, "d": d, "y": y, "g": g})
    model = irm("y ~ treat(d) + nuisance(x, z)", frame, estimand="overlap", cluster="g")
    fit = model.fit()
    assert np.sqrt(np.mean((fit.propensity - m) ** 2)) < 0.09
    assert abs(fit.params["d"] - 5) < 3 * fit.bse["d"] < 0.2


def test_one_large_order_does_not_make_a_mean_zero(trial):
    frame = trial.assign(y=trial["orders"].astype(float))
    frame.loc[frame["d"].idxmin(), "y"] = 1e4
    with pytest.warns(OrthoregWarning):
        fit = irm("y ~ treat(d)", frame, propensity=0.4).fit()
    low, high = fit.contrast("ratio").conf_int().iloc[0]
    assert fit.means().conf_int().iloc[0, 0] < 0 < low < high < np.inf
