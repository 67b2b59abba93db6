"""Covariances, against statsmodels on our residuals and pyfixest on the rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import orthoreg
from orthoreg import OrthoregError
from orthoreg.blocks import InMemory
from orthoreg.inference.covariance import Covariance, meat
from orthoreg.inference.sample import Residuals

FORMULA = "y ~ treat(d, x2) + nuisance(x1, x3)"


@pytest.fixture
def panel(frame):
    rng = np.random.default_rng(1)
    frame["g"], frame["h"] = rng.integers(40, size=(2, len(frame)))
    frame["w"] = rng.uniform(0.5, 3, len(frame))
    shocks = rng.normal(size=(4, 40))
    frame["d"] += shocks[0, frame["g"]] + shocks[1, frame["h"]]
    frame["y"] += shocks[2, frame["g"]] + shocks[3, frame["h"]]
    return frame


def second_stage(res, weights=1.0, **options):
    return sm.WLS(res.resid_outcome, res.resid_treatment, weights).fit(**options)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    ("cov_type", "keywords"),
    [
        ("HC0", {}),
        ("HC1", {}),
        ("HAC", {"maxlags": 4}),
        ("HAC", {"maxlags": 3, "kernel": "uniform", "use_correction": True}),
        ("cluster", {}),
        ("cluster", {"use_correction": False, "df_correction": False}),
    ],
)
@pytest.mark.parametrize("use_t", [False, True])
def test_inference_matches_statsmodels(panel, weights, cov_type, keywords, use_t):
    if cov_type == "cluster":
        keywords = {**keywords, "groups": panel["g"]}
    options = {"cov_type": cov_type, "cov_kwds": keywords, "use_t": use_t}
    model = orthoreg.plr(FORMULA, panel, weights=weights)
    res = model.fit(learner="ols", moment="first", **options)
    peer = second_stage(res, panel["w"] if weights else 1.0, **options)
    np.testing.assert_allclose(res.cov_params(), peer.cov_params(), rtol=1e-8)
    np.testing.assert_allclose(res.conf_int(0.1), peer.conf_int(0.1), rtol=1e-8)
    np.testing.assert_allclose(res.pvalues, peer.pvalues, rtol=1e-6)
    for name in ("f_test", "wald_test"):
        extra = {"scalar": True} if name == "wald_test" else {}
        ours, theirs = (
            getattr(r, name)("d = -1, x2 = 0", **extra) for r in (res, peer)
        )
        assert ours.pvalue == pytest.approx(theirs.pvalue, rel=1e-6)


def test_two_way_clusters_match_statsmodels(panel):
    res = orthoreg.plr(
        "y ~ treat(d) + nuisance(x1, x2)", panel, cluster=["g", "h"]
    ).fit(learner="lasso", moment="first", cov_kwds={"use_correction": False})
    keywords = {"groups": panel[["g", "h"]].to_numpy(), "use_correction": False}
    peer = second_stage(res, cov_type="cluster", cov_kwds=keywords)
    np.testing.assert_allclose(res.bse, peer.bse, rtol=1e-8)
    assert 10 < res.df_resid_inference < 39


def test_negative_two_way_variance_never_becomes_zero():
    first, second = np.divmod(np.arange(16), 4)
    scores = np.where((first + second) % 2, 1.0, -1.0) + 0.1 * (first - 1.5)
    rows = Residuals(
        scores, scores[:, None], np.empty((16, 0)), clusters=(first, second)
    )
    found = meat(InMemory(rows), lambda r: r.treatment, Covariance("cluster"))
    one_way = sum((np.bincount(way, scores) ** 2).sum() for way in (first, second))
    assert one_way < (scores**2).sum()
    assert found[0, 0] == pytest.approx(one_way / 4)


@pytest.mark.parametrize("cluster", [None, "g", "h", ["g", "h"]])
def test_absorbed_degrees_of_freedom_match_pyfixest(panel, cluster):
    pf = pytest.importorskip("pyfixest")
    panel["unit"] = panel["g"] * 100 + np.arange(len(panel)) % 9
    vcov = {"CRV1": "+".join(np.atleast_1d(cluster))} if cluster else "HC1"
    with pytest.warns(UserWarning, match="singleton"):
        peer = pf.feols("y ~ d | unit + h", panel, vcov=vcov, weights="w")
    model = orthoreg.plr(
        "y ~ treat(d) + absorb(unit, h)", panel, cluster=cluster, weights="w"
    )
    res = model.fit(learner="ols", moment="first")
    assert res.nobs == len(peer.resid())
    np.testing.assert_allclose(res.params, peer.coef(), rtol=2e-3)
    np.testing.assert_allclose(res.bse, peer.se(), rtol=1e-2)


@pytest.mark.parametrize(
    "groups",
    [
        lambda f: (["g"], f["g"].sample(frac=1, random_state=0)),
        lambda f: (["g"], f["g"].to_numpy()),
        lambda f: (["g"], "g"),
        lambda f: (["g", "h"], f[["g", "h"]]),
        lambda f: (["g", "h"], f[["g", "h"]].to_numpy()),
        lambda f: (["g", "h"], ["g", "h"]),
    ],
)
def test_groups_keyword_gives_the_fit_of_cluster(panel, groups):
    panel.loc[[3, 500], "x1"] = np.nan
    names, values = groups(panel)
    model = orthoreg.plr(FORMULA, panel)
    habit = model.fit(learner="lasso", cov_type="cluster", cov_kwds={"groups": values})
    ours = orthoreg.plr(FORMULA, panel, cluster=names).fit(learner="lasso")
    pd.testing.assert_frame_equal(habit.summary_frame(), ours.summary_frame())


def test_hac_folds_are_blocks_and_lags_grow_with_persistence(frame):
    model = orthoreg.plr("y ~ treat(d) + nuisance(x1)", frame)
    smooth = orthoreg.plr("y ~ treat(d) + nuisance(x1)", frame.ewm(alpha=0.2).mean())
    res = model.fit(learner="lasso", cov_type="HAC")
    assert res.folds.is_monotonic_increasing
    assert (
        smooth.fit(learner="lasso", cov_type="HAC").cov_kwds["maxlags"]
        > 2 * res.cov_kwds["maxlags"]
    )


def test_hac_puts_dated_rows_in_order(frame):
    frame.index = pd.date_range("2020", periods=len(frame))
    ordered, shuffled = (
        orthoreg.plr(FORMULA, rows).fit(learner="lasso", cov_type="HAC")
        for rows in (frame, frame.sample(frac=1, random_state=0))
    )
    np.testing.assert_allclose(shuffled.bse, ordered.bse)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "HC3"}, "Use one of"),
        ({"cov_type": "cluster"}, "needs clusters"),
        ({"cov_kwds": {"groups": "g"}}, "does not use"),
        ({"cov_type": "HAC", "cov_kwds": {"maxlag": 2}}, "It takes maxlags"),
        ({"cov_type": "HAC", "cov_kwds": {"maxlags": -1}}, "0 or more"),
        ({"cov_type": "HAC", "cov_kwds": {"maxlags": 900}}, "fewer lags"),
        ({"use_t": "yes"}, "True or False"),
    ],
)
def test_options_that_cannot_apply_are_refused(panel, options, message):
    with pytest.raises(OrthoregError, match=message):
        orthoreg.plr(FORMULA, panel).fit(**options)
