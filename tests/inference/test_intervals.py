import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

import orthoreg
from orthoreg import OrthoregError, OrthoregWarning
from orthoreg.inference.simultaneous import familywise_level, step_down
from orthoreg.simulation import scanner_data


def test_independent_effects_get_the_sidak_critical_value():
    found = familywise_level(np.diag([1, 4, 1e-20]), 0.05, 200_000, 0)
    assert found == pytest.approx(1 - 0.95 ** (1 / 3), rel=0.03)


def test_simultaneous_intervals_match_a_bootstrap_of_the_clusters():
    sales = scanner_data(10, 60)
    formula = "logmove ~ treat(np.log(price)):C(brand) + nuisance(feat, deal)"
    res = orthoreg.plr(formula, sales, cluster="week").fit(learner="lasso", use_t=False)
    u = res.resid_treatment
    sums = u.mul(res.resid, axis=0).groupby(sales["week"]).sum() @ np.linalg.inv(
        u.T @ u
    )
    draws = np.random.default_rng(1).normal(size=(50_000, 60)) @ sums.to_numpy()
    critical = np.quantile(np.abs(draws / draws.std(axis=0)).max(axis=1), 0.95)
    half = res.simultaneous_conf_int()["upper"] - res.params
    np.testing.assert_allclose(half / res.bse, critical, rtol=0.015)


def test_one_effect_keeps_its_usual_interval(frame):
    res = orthoreg.plr("y ~ treat(d) + nuisance(...)", frame).fit(learner="lasso")
    np.testing.assert_allclose(res.simultaneous_conf_int(), res.conf_int())
    with pytest.raises(OrthoregError, match="between 0 and 1"):
        res.conf_int(95)


def test_unidentified_moment_has_an_unbounded_robust_set(frame):
    with pytest.warns(OrthoregWarning):
        res = orthoreg.plr("y ~ treat(d) + nuisance(...)", frame).fit(
            learner="lasso", moment="kurtosis"
        )
    assert np.isinf(res.robust_conf_int().to_numpy()).any()


def test_effect_that_one_cluster_decides_warns(frame):
    frame["g"] = np.arange(len(frame)) % 50
    frame["law"] = 1.0 * ((frame["g"] == 7) & (frame.index > 500))
    model = orthoreg.plr(
        "y ~ treat(law) + nuisance(x1) + absorb(g)", frame, cluster="g"
    )
    with pytest.warns(OrthoregWarning, match="law rests on a single cluster"):
        model.fit(learner="lasso")


def test_treatment_of_two_rows_gets_a_wide_interval_or_a_warning(frame):
    frame["rare"] = frame.index.isin([5, 600])
    model = orthoreg.plr("y ~ treat(rare) + nuisance(x1)", frame)
    res = model.fit(learner="lasso")
    assert res.use_t and res.df["rare[T.True]"] < 1.1
    with pytest.warns(OrthoregWarning, match="very few rows"):
        model.fit(learner="lasso", cov_type="HC1")


def test_romano_wolf_is_holm_sidak_for_independent_effects_and_free_for_copies():
    t = np.array([2.6, -1.0, 2.0, 0.3])
    raw = 2 * stats.norm.sf(abs(t))
    independent = step_down(raw, np.diag([1.0, 4, 9, 16]), 100_000, 0)
    expected = multipletests(raw, method="holm-sidak")[1]
    np.testing.assert_allclose(independent, expected, atol=0.005)
    copies = step_down(raw, np.ones((4, 4)), 100_000, 0)
    np.testing.assert_allclose(copies, raw, atol=0.005)


def test_p_adjust_agrees_with_the_joint_intervals_and_with_statsmodels(frame):
    frame["noise"] = np.random.default_rng(3).normal(size=len(frame))
    frame["y"] += 1.5 * frame["d"]
    model = orthoreg.plr("y ~ treat(d, noise) + nuisance(x1, x2, x3)", frame)
    res = model.fit(learner="ols", use_t=True)
    least = res.p_adjust().min()
    assert res.pvalues.min() < least < 2 * res.pvalues.min()
    # At that level, the joint interval of the strongest effect ends at zero.
    ends = res.simultaneous_conf_int(float(least)).loc[res.pvalues.idxmin()]
    assert ends.abs().min() == pytest.approx(0, abs=1e-4)
    expected = multipletests(res.pvalues, method="fdr_bh")[1]
    np.testing.assert_allclose(res.p_adjust("fdr_bh"), expected)
    with pytest.raises(orthoreg.OrthoregError, match="romano-wolf"):
        res.p_adjust("tukey")
