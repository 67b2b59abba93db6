"""CR3, against leaving each cluster out by hand."""

import numpy as np
import pytest

import orthoreg
from orthoreg import OrthoregError, OrthoregWarning
from orthoreg.moments import Custom
from orthoreg.simulation import placebo

LAW = "y ~ treat(law) + nuisance(x) + absorb(state, year)"
PLAIN = {"learner": "ols", "cov_type": "CR3", "cov_kwds": {"use_correction": False}}


@pytest.fixture
def clustered(frame):
    rng = np.random.default_rng(1)
    frame["g"], frame["w"] = rng.integers(25, size=1000), rng.uniform(1, 3, 1000)
    return frame


def squared_changes(estimate, groups):
    whole = estimate(np.ones(len(groups), bool))
    changes = np.array(
        [estimate((groups != g).to_numpy()) - whole for g in set(groups)]
    )
    return changes.T @ changes


def test_any_linear_moment_is_solved_again_without_each_cluster(clustered):
    def bounded(params, v, u):
        return (v - u @ params)[:, None] * np.tanh(u)

    formula = "y ~ treat(d, I(1e6 * x3)) + nuisance(x1, x2)"
    model = orthoreg.plr(formula, clustered, cluster="g", weights="w")
    res = model.fit(moment=Custom(bounded), **PLAIN)
    u, v = res.resid_treatment.to_numpy(), res.resid_outcome.to_numpy()

    def estimate(kept):
        z = np.tanh(u) * (clustered.w * kept).to_numpy()[:, None]
        return np.linalg.solve(z.T @ u, z.T @ v)

    expected = squared_changes(estimate, clustered.g)
    np.testing.assert_allclose(res.cov_params(), expected, rtol=1e-8)
    params = res.params.to_numpy()
    rows, slope = res.model.momcond(params), res.model.gradient_momcond(params)
    np.testing.assert_allclose(res.calc_cov_params(rows, slope), expected, rtol=1e-5)


def test_a_higher_order_moment_gets_a_little_more_than_the_sandwich(clustered):
    noise = np.random.default_rng(2).exponential(size=1000)
    data = clustered.assign(d=clustered.d + 3 * noise, y=clustered.y - 4.5 * noise)
    data["g"] = np.arange(1000) % 100
    model = orthoreg.plr("y ~ treat(d) + nuisance(x1, x2, x3)", data, cluster="g")
    ours, usual = (
        model.fit(learner="ols", moment="stein", cov_type=kind).bse["d"]
        for kind in ("CR3", "cluster")
    )
    assert 1.005 < ours / usual < 1.2


@pytest.mark.filterwarnings("ignore:.*very few clusters")
@pytest.mark.parametrize("absorbed", ["state, year", "year", "state"])
def test_a_balanced_panel_has_pyfixests_crv3(absorbed):
    pyfixest = pytest.importorskip("pyfixest")
    data = placebo.panel(0, 5).query("state < 15")
    model = orthoreg.plr(
        f"y ~ treat(law, x) + absorb({absorbed})", data, cluster="state"
    )
    res = model.fit(learner="ols", folds=1, moment="first", cov_type="CR3")
    formula = f"y ~ law + x | {absorbed.replace(',', ' +')}"
    peer = pyfixest.feols(formula, data, vcov={"CRV3": "state"})
    assert res.cov_type == "CR3"
    np.testing.assert_allclose(res.conf_int(), peer.confint(), rtol=1e-6)


def test_dask_gives_the_same_errors(clustered):
    frames = pytest.importorskip("dask.dataframe")
    here, there = (
        orthoreg.plr("y ~ treat(d, x3) + nuisance(x1, x2)", data, cluster="g").fit(
            **PLAIN
        )
        for data in (clustered, frames.from_pandas(clustered, npartitions=3))
    )
    np.testing.assert_allclose(there.cov_params(), here.cov_params(), rtol=1e-8)


def test_few_deciding_clusters_get_few_degrees_of_freedom_or_else_a_warning():
    model = orthoreg.plr(LAW, placebo.panel(0, 5), cluster="state")
    usual = model.fit(learner="ols")
    assert 3 < usual.df["law"] < 6
    assert model.fit(learner="ols", cov_type="CR3").bse["law"] > 1.1 * usual.bse["law"]
    with pytest.warns(OrthoregWarning, match=r"in effect [45]\.\d.*Leave out cov_type"):
        assert model.fit(learner="ols", cov_type="cluster", use_t=True).df["law"] == 49
    many = orthoreg.plr(LAW, placebo.panel(0, 25), cluster="state").fit(learner="ols")
    assert many.df["law"] > 35


def test_what_is_not_derived_is_refused_by_name(clustered):
    def model(cluster):
        return orthoreg.plr("y ~ treat(d) + nuisance(x1)", clustered, cluster=cluster)

    def nonlinear(params, v, u):
        return np.tanh(v - u @ params)[:, None] * u

    clustered["h"] = np.arange(1000) % 40
    for call in (
        lambda: model(None).fit(**PLAIN),
        lambda: model(["g", "h"]).fit(**PLAIN),
        lambda: model("g").fit(moment=nonlinear, **PLAIN),
        lambda: model("g").fit(**PLAIN).robust_conf_int(),
    ):
        with pytest.raises(OrthoregError, match="CR3"):
            call()
