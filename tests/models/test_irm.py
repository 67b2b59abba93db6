"""irm's estimates and errors, against DoubleML, algebra and known effects."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

import orthoreg

X = "nuisance(x1, x2)"
PLAIN = f"y ~ treat(d) + {X}"
LOCAL = f"y ~ treat(d) + instrument(z) + {X}"
AS_DOUBLEML = {"clip": 0.01, "calibrate": False, "normalize": False}


def draw(n=1500, slope=0.8):
    rng = np.random.default_rng(0)
    x1, x2, u = rng.normal(size=(3, n))
    z = 1 * (rng.random(n) < expit(slope * x1))
    d = 1 * (2 * z + slope * x1 + u > 1)
    y = x1 + x2**2 / 2 + (1 + x1) * d + rng.normal(size=n)
    labels = {"g": rng.choice(list("abc"), n), "c": rng.integers(40, size=n)}
    labels |= {"w": rng.integers(1, 4, n), "fold": np.arange(n) % 3}
    return pd.DataFrame({"y": y, "d": d, "z": z, "x1": x1, "x2": x2, **labels})


@pytest.fixture(scope="module")
def data():
    return draw()


def fit(formula, data, learner="ols", fitting=None, **options):
    return orthoreg.irm(formula, data, **options).fit(learner=learner, **fitting or {})


def same(left, right, rtol=1e-7):
    assert_allclose(left.params, right.params, rtol=rtol)
    assert_allclose(left.bse, right.bse, rtol=rtol)


def beside_doubleml(data, formula, peer, **options):
    learners = {"outcome": LinearRegression(), "treatment": LogisticRegression()}
    if "instrument" in formula:
        learners["instrument"] = LogisticRegression()
    fitting = {"folds": "fold", "cov_type": "HC0"}
    ours = fit(formula, data, learners, fitting, **AS_DOUBLEML, **options)
    folds = data["fold"].to_numpy()
    splits = [
        (np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(3)
    ]
    return ours, peer.set_sample_splitting(splits).fit()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("estimand", "score"), [("ate", "ATE"), ("att", "ATTE")])
@pytest.mark.parametrize("yes_no", [False, True])
def test_doubleml_irm_and_its_sensitivity(estimand, score, yes_no):
    dml, data = pytest.importorskip("doubleml"), draw(slope=1.5)
    data["y"] = 1 * (data["y"] > 0) if yes_no else data["y"]
    rows = dml.DoubleMLData(data, "y", "d", ["x1", "x2"])
    peer = dml.DoubleMLIRM(rows, LinearRegression(), LogisticRegression(), score=score)
    ours, peer = beside_doubleml(data, PLAIN, peer, estimand=estimand)
    assert ours.overlap["clipped"].sum() > 0
    assert_allclose([ours.params, ours.bse], [peer.coef, peer.se], rtol=1e-8)
    theirs = peer.sensitivity_analysis().sensitivity_params
    bounds, ends = (np.ravel(list(theirs[x].values())) for x in ("theta", "ci"))
    found = ours.sensitivity().bounds.iloc[0].to_numpy()
    assert_allclose(found[1:3], bounds, rtol=1e-6)
    # DoubleML divides its score by a negative slope, which swaps the two margins.
    assert_allclose(found[3:] - found[1:3], (bounds - ends)[::-1], rtol=1e-6)


@pytest.mark.parametrize("one_sided", [False, True])
def test_doubleml_iivm_and_its_robust_set(data, one_sided):
    dml = pytest.importorskip("doubleml")
    data = data.assign(d=data["d"] * data["z"]) if one_sided else data
    peer = dml.DoubleMLIIVM(
        dml.DoubleMLData(data, "y", "d", ["x1", "x2"], "z"),
        LinearRegression(),
        LogisticRegression(),
        LogisticRegression(),
        subgroups={"always_takers": not one_sided, "never_takers": True},
    )
    ours, peer = beside_doubleml(data, LOCAL, peer)
    assert_allclose([ours.params, ours.bse], [peer.coef, peer.se], rtol=1e-8)
    assert_allclose(ours.robust_conf_int(), peer.robust_confset(), rtol=1e-3)
    assert any("one-sided" in note for note in ours.notes) == one_sided


@pytest.mark.filterwarnings("ignore:.*rests on very few")
def test_doubleml_effects_along_a_modifier(data):
    dml = pytest.importorskip("doubleml")
    rows = dml.DoubleMLData(data, "y", "d", ["x1", "x2"])
    peer = dml.DoubleMLIRM(rows, LinearRegression(), LogisticRegression())
    ours, peer = beside_doubleml(data, f"y ~ treat(d) * x1 + {X}", peer)
    line = peer.cate(data[["x1"]].assign(one=1.0)[["one", "x1"]]).summary
    assert_allclose(ours.params, line["coef"], rtol=1e-8)
    assert_allclose(ours.bse, line["std err"], rtol=1e-8)


def by_hand(data, controls, arm="d"):
    """Give a logit's propensities and each arm's OLS, as columns."""
    columns = {"m": smf.logit(f"{arm} ~ {controls}", data).fit(disp=0).predict()}
    for a in (0, 1):
        own = smf.ols(f"y ~ {controls}", data[data[arm] == a]).fit()
        columns[f"mu{a}"] = own.predict(data)
    return data.assign(**columns)


def hajek(rows, on_treated, weights=1.0):
    d, m = rows["d"], rows["m"]
    target, q = (d, m) if on_treated else (d * 0 + 1, 1)
    return (
        np.average(rows["mu1"] - rows["mu0"], weights=weights * target)
        + np.average(rows["y"] - rows["mu1"], weights=weights * d * q / m)
        - np.average(rows["y"] - rows["mu0"], weights=weights * (1 - d) * q / (1 - m))
    )


@pytest.mark.filterwarnings("ignore:.*very few clusters")
@pytest.mark.parametrize("estimand", ["ate", "att"])
def test_groups_and_their_errors_follow_the_normalised_estimator(data, estimand):
    rows = by_hand(data, "x1 + x2 + g")
    options = {"estimand": estimand, "clip": 0, "cluster": "c"}

    def by_group(weights):
        parts = rows.assign(w=weights).groupby("g")
        return np.array([hajek(x, estimand == "att", x["w"]) for _, x in parts])

    # The sandwich sums each cluster's derivative, and the jackknife its absence.
    whole = by_group(1.0)
    for cov_type, step in (("cluster", 1e-6), ("CR3", 1.0)):
        moved = [by_group(1 - step * (rows["c"] == c)) - whole for c in range(40)]
        fitting = {"folds": 1, "cov_type": cov_type}
        fitting["cov_kwds"] = {"use_correction": False}
        res = fit(f"y ~ treat(d):C(g) + {X}", data, "ols", fitting, **options)
        assert_allclose(res.params, whole, rtol=1e-6)
        assert_allclose(res.bse, np.linalg.norm(moved, axis=0) / step, rtol=1e-4)
    assert (res.p_adjust() >= res.pvalues).all()
    assert (res.simultaneous_conf_int()["lower"] < res.conf_int()[0]).all()


def test_trimming_balance_and_the_overlap_table(data):
    rows = by_hand(data, "x1 + x2")
    kept = rows[rows["m"].between(0.1, 0.9)]
    res = fit(PLAIN, data, "ols", {"folds": 1}, trim=0.1)
    assert res.params["d"] == pytest.approx(hajek(kept, False))
    assert res.overlap["trimmed"].sum() == len(rows) - len(kept) > 0
    assert f"other {len(kept):,} only" in " ".join(res.notes)
    assert_allclose(res.propensity[kept.index], kept["m"], rtol=1e-6)
    weights = 1 / np.where(kept["d"], kept["m"], 1 - kept["m"])
    arms = kept.assign(w=weights).groupby("d")
    kish = [x["w"].sum() ** 2 / (x["w"] ** 2).sum() for _, x in arms]
    assert_allclose(res.overlap["effective"], kish, atol=0.51)
    spread = np.sqrt(data.groupby("d")["x1"].var(ddof=0).mean())
    before = np.diff(data.groupby("d")["x1"].mean())[0]
    after = np.diff([np.average(x["x1"], weights=x["w"]) for _, x in arms])[0]
    assert_allclose(res.balance().loc["x1"] * spread, [before, after], rtol=1e-5)


def test_local_effects_by_group_are_each_group_s_wald_ratio(data):
    res = fit("y ~ treat(d):C(g) + instrument(z):C(g)", data, "ols", {"folds": 1})
    gaps = data.groupby(["z", "g"])[["y", "d"]].mean()
    gaps = gaps.loc[1] - gaps.loc[0]
    assert_allclose(res.params, gaps["y"] / gaps["d"], rtol=1e-6)
    assert_allclose(res.test_instruments()["compliers"], gaps["d"], rtol=1e-6)
    first = smf.ols("d ~ 0 + g + z:g", data).fit(cov_type="HC0").tvalues.iloc[3:]
    assert_allclose(res.test_instruments()["effective_f"], first**2, rtol=0.01)


def test_a_weak_instrument_warns_and_its_robust_set_is_unbounded(data):
    with pytest.warns(orthoreg.OrthoregWarning, match="robust_conf_int"):
        res = fit(LOCAL, data.assign(z=data.index % 2))
    assert np.isinf(res.robust_conf_int().to_numpy()).any()


@pytest.mark.parametrize("estimand", ["ate", "att"])
def test_several_arms_are_each_set_against_the_reference(estimand):
    rng = np.random.default_rng(1)
    x1, x2, noise = rng.normal(size=(3, 6000))
    arm = (np.outer(x1, [0, 0.6, -0.6]) + rng.gumbel(size=(6000, 3))).argmax(axis=1)
    effects = np.array([0 * x1, 1 + x1, -2 + 2 * x1])
    y = x1 + x1**2 / 2 + effects[arm, np.arange(6000)] + noise
    data = pd.DataFrame({"y": y, "arm": arm, "x1": x1, "x2": x2})
    res = fit(f"y ~ treat(C(arm)) + {X}", data, estimand=estimand)
    truth = [effects[a][(arm == a) | (estimand == "ate")].mean() for a in (1, 2)]
    assert (abs(res.params - truth) < 2.5 * res.bse).all() and (res.bse < 0.1).all()
    assert_allclose(res.propensity.sum(axis=1), 1, atol=0.02)
    assert res.balance()["after"].abs().max() < 0.1
    dummies = data.assign(a=arm == 1, b=1 * (arm == 2))
    same(fit(f"y ~ treat(a, b) + {X}", dummies, estimand=estimand), res)
    lines = fit(f"y ~ treat(C(arm)) * x1 + {X}", data, "auto", estimand=estimand)
    assert_allclose(lines.params, [1, -2, 1, 2], atol=0.15)


@pytest.mark.parametrize(
    "values", [(False, True), ("control", "treated"), (1, 2), (-1.0, 1.0)], ids=str
)
@pytest.mark.parametrize("terms", ["treat(d)", "treat(d):C(g)", "treat(d) * x2"])
def test_any_coding_of_two_arms_gives_the_same(data, values, terms):
    formula, coded = f"y ~ {terms} + {X}", data.assign(d=np.take(values, data["d"]))
    if isinstance(values[0], str):
        coded["d"] = pd.Categorical(coded["d"], values, ordered=True)
    res, plain = (fit(formula, x, estimand="att") for x in (coded, data))
    same(res, plain)
    assert_allclose(res.predict(coded), plain.predict(data))
    moves = (x.assign(d=value) for x in [coded] for value in values)
    expected = plain.effect(data.assign(d=0), data.assign(d=1))
    assert_allclose(res.effect(*moves), expected)


def test_a_yes_no_outcome_is_predicted_by_probabilities(data):
    res = fit(PLAIN, data.assign(y=data["y"] > 0), "auto")
    assert res.fittedvalues.between(0, 1).all()
    assert 0.1 < res.params["d"] < 0.3


def test_weights_change_the_population_and_frequencies_repeat_rows(data):
    repeated = data.loc[data.index.repeat(data["w"])]
    same(fit(PLAIN, data, freq_weights="w"), fit(PLAIN, repeated))
    options = {"fitting": {"folds": 1}, "clip": 0}
    weighted = fit(PLAIN, data, weights="w", **options)
    assert_allclose(weighted.params, fit(PLAIN, repeated, **options).params)
    same(weighted, fit(PLAIN, data.assign(w=data["w"] / 7), weights="w", **options))


def test_hac_errors_are_those_of_the_score_s_mean(data):
    res = fit(PLAIN, data, "ols", {"cov_type": "HAC"})
    score = pd.DataFrame({"score": res.model.momcond([0.0])[:, 0]})
    lags = {"maxlags": res.cov_kwds["maxlags"]}
    same(res, smf.ols("score ~ 1", score).fit(cov_type="HAC", cov_kwds=lags))


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("treat(d):C(g)", {"estimand": "att", "cluster": "c", "weights": "w"}),
        ("treat(d) + instrument(z)", {"trim": 0.15}),
    ],
)
def test_dask_gives_the_same(data, terms, options):
    dask, dd = pytest.importorskip("dask"), pytest.importorskip("dask.dataframe")
    formula, data = f"y ~ {terms} + {X}", data.sort_values("d", ignore_index=True)
    with dask.config.set(scheduler="sync"):
        there = fit(formula, dd.from_pandas(data, 3), "lasso", {"folds": 2}, **options)
    here = fit(formula, data, "lasso", {"folds": 2}, **options)
    same(there, here)
    assert str(there.summary()) == str(here.summary())
    assert_allclose(there.balance(), here.balance(), atol=1e-9)
    if "instrument" not in terms:
        totals = (
            x.scenario(data, data.assign(d=0), levels=False) for x in (there, here)
        )
        assert_allclose(*totals, rtol=1e-6)
