import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.linear_model import LinearRegression

import orthoreg
from orthoreg import OrthoregError, OrthoregWarning

ONE = "y ~ treat(d) + instrument(z1) + nuisance(x)"
MANY = "y ~ treat(d) + instrument(z1, z2, z3) + nuisance(x)"
TWO_TREATMENTS = "y ~ treat(d, d2) + instrument(z1, z2, z3) + nuisance(x)"
weak = pytest.mark.filterwarnings("ignore:The instruments are weak")


def data(strength=0.6, seed=0, n=1500):
    x, z1, z2, z3, hidden, a, b, e = np.random.default_rng(seed).normal(size=(8, n))
    d = strength * (z1 + z2 / 2) + x + hidden + a
    d2 = 0.6 * z3 + 0.3 * z1 + hidden + b
    y = d + x + 2 * hidden + e * (1 + z1**2 / 2)
    columns = {"y": y, "d": d, "d2": d2, "x": x, "z1": z1 + x, "z2": z2, "z3": z3}
    return pd.DataFrame(columns).assign(g=np.arange(n) % 60)


def residuals(res, frame, names):
    out = frame[names].copy()
    for fold in set(res.folds):
        test = res.folds == fold
        fitted = LinearRegression().fit(
            frame.loc[~test, ["x"]], frame.loc[~test, names]
        )
        out[test] -= fitted.predict(frame.loc[test, ["x"]])
    return out


def test_just_identified_matches_doubleml():
    dml = pytest.importorskip("doubleml")
    frame = data()
    res = orthoreg.plr(ONE, frame).fit(learner="ols", cov_type="HC0")
    rows = dml.DoubleMLData(frame, "y", "d", ["x"], "z1")
    peer = dml.DoubleMLPLIV(
        rows, *[LinearRegression()] * 3, draw_sample_splitting=False
    )
    held = [(res.folds == k).to_numpy() for k in range(5)]
    peer.set_sample_splitting([(np.flatnonzero(~h), np.flatnonzero(h)) for h in held])
    peer.fit()
    np.testing.assert_allclose([res.params, res.bse], [peer.coef, peer.se], rtol=1e-9)
    assert res.jtest() == (0.0, 1.0, 0)


@pytest.mark.parametrize("cluster", [None, "g"])
def test_overidentified_matches_linearmodels(cluster):
    iv = pytest.importorskip("linearmodels.iv")
    frame = data()
    plain = {"cov_kwds": {"use_correction": False}} if cluster else {"cov_type": "HC0"}
    res = orthoreg.plr(TWO_TREATMENTS, frame, cluster=cluster).fit(
        learner="ols", **plain
    )
    r = residuals(res, frame, ["y", "d", "d2", "z1", "z2", "z3"])
    kind, extra = ("clustered", {"clusters": frame["g"]}) if cluster else ("robust", {})
    roles = r["y"], None, r[["d", "d2"]], r[["z1", "z2", "z3"]]
    peer = iv.IVGMM(*roles, weight_type=kind, **extra).fit(cov_type=kind, **extra)
    np.testing.assert_allclose(res.params, peer.params, rtol=1e-8)
    np.testing.assert_allclose(res.bse, peer.std_errors, rtol=1e-6)
    assert res.jtest() == pytest.approx((peer.j_stat.stat, peer.j_stat.pval, 1))
    assert "Hansen J" in str(res.summary())


def test_invalid_instrument_fails_the_j_test_and_warns():
    frame = data()
    frame["y"] += frame["z3"]
    with pytest.warns(OrthoregWarning, match="J test"):
        assert orthoreg.plr(MANY, frame).fit(learner="lasso").jtest()[1] < 1e-6


def test_strength_of_one_instrument_is_its_robust_first_stage_f():
    frame = data()
    res = orthoreg.plr(ONE, frame).fit(learner="ols")
    r = residuals(res, frame, ["d", "z1"])
    peer = sm.OLS(r["d"], r["z1"]).fit(cov_type="HC1")
    expected = [peer.tvalues.iloc[0] ** 2, peer.rsquared]
    np.testing.assert_allclose(res.test_instruments().loc["d"], expected, rtol=1e-8)


def test_weak_instrument_warns_and_its_robust_set_is_unbounded():
    with pytest.warns(OrthoregWarning, match="weak for d.*robust_conf_int"):
        res = orthoreg.plr(ONE, data(strength=0)).fit(learner="lasso")
    assert np.isinf(res.robust_conf_int().to_numpy()).sum() == 2


def test_instruments_that_move_two_treatments_alike_are_weak():
    frame = data()
    frame["d2"] = frame["d"] + np.random.default_rng(5).normal(size=len(frame))
    with pytest.warns(OrthoregWarning, match="weak for d, d2"):
        orthoreg.plr(TWO_TREATMENTS, frame).fit(learner="lasso")


@weak
def test_robust_set_ends_where_the_reduced_form_test_rejects():
    frame = data(strength=0.13)
    res = orthoreg.plr(ONE, frame).fit(learner="ols", cov_type="HC0")
    r = residuals(res, frame, ["y", "d", "z1"])
    for end in res.robust_conf_int(0.1).loc["d"]:
        score = (r["y"] - end * r["d"]) * r["z1"]
        z = score.mean() / score.std(ddof=0) * np.sqrt(len(r))
        assert abs(z) == pytest.approx(stats.norm.isf(0.05), rel=1e-6)


@weak
@pytest.mark.slow
def test_robust_set_covers_with_weak_instruments():
    covered = []
    for seed in range(100):
        frame = data(strength=0.05, seed=seed, n=400)
        ends = orthoreg.plr(ONE, frame).fit(learner="ols").robust_conf_int()
        covered.append(((ends["lower"] <= 1) & (ends["upper"] >= 1)).any())
    assert np.mean(covered) >= 0.9


def test_robust_sets_of_strong_instruments_are_near_the_usual_intervals():
    formula = "y ~ treat(d, d2) + instrument(z1, z3) + nuisance(x)"
    res = orthoreg.plr(formula, data(n=20_000)).fit(learner="lasso")
    gap = (res.robust_conf_int().to_numpy() - res.conf_int()).div(res.bse, axis=0)
    assert np.abs(gap.to_numpy()).max() < 0.15


def test_instruments_keep_first_order_and_refuse_the_rest():
    model = orthoreg.plr(ONE, data())
    res = model.fit(learner="lasso")
    assert res.moment == "first"
    with pytest.raises(OrthoregError, match="instrument"):
        model.fit(learner="lasso", moment="stein")
    with pytest.raises(OrthoregError, match="instruments"):
        res.sensitivity()


def test_treatment_that_is_its_own_instrument_has_one_first_stage_row(frame):
    formula = "y ~ treat(d, x3) + instrument(x2, x3) + nuisance(x1)"
    res = orthoreg.plr(formula, frame).fit(learner="lasso")
    assert list(res.first_stage.index) == ["y", "d", "x3", "x2"]


def test_a_hundred_judges_get_a_warning_with_the_estimate_that_leaves_one_out():
    rng = np.random.default_rng(0)
    judge, (hidden, x, e) = rng.integers(100, size=5000), rng.normal(size=(3, 5000))
    d = 0.6 * rng.normal(size=100)[judge] + hidden
    frame = pd.DataFrame({"y": d + 2 * hidden + e / 2, "d": d, "x": x, "judge": judge})
    by_judge = frame.groupby("judge").d
    frame["z1"] = (by_judge.transform("sum") - d) / (by_judge.transform("size") - 1)
    left_out = orthoreg.plr(ONE, frame).fit(learner="ols")
    model = orthoreg.plr("y ~ treat(d) + instrument(C(judge)) + nuisance(x)", frame)
    with pytest.warns(OrthoregWarning, match="99 instruments") as caught:
        model.fit(learner="ols")
    told = float(str(caught[0].message).split("about ")[1].split(". ")[0])
    assert told == pytest.approx(left_out.params["d"], abs=left_out.bse["d"] / 4)
