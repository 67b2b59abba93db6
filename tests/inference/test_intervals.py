import numpy as np
import pytest
from scipy import stats

import orthoreg
from orthoreg import OrthoregError, OrthoregWarning
from orthoreg.inference.intervals import simultaneous_critical_value
from orthoreg.simulation import scanner_data


def test_independent_effects_get_the_sidak_critical_value():
    found = simultaneous_critical_value(np.diag([1, 4, 1e-20]), 0.05, None, 200_000, 0)
    assert found == pytest.approx(stats.norm.isf((1 - 0.95 ** (1 / 3)) / 2), rel=0.005)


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


def test_treatment_of_two_rows_warns(frame):
    frame["rare"] = frame.index.isin([5, 600])
    with pytest.warns(OrthoregWarning, match="very few rows"):
        orthoreg.plr("y ~ treat(rare) + nuisance(x1)", frame).fit(learner="lasso")
