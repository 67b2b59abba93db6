"""The members that results inherit from statsmodels' GMM agree with the fit."""

import pickle

import numpy as np
import pandas as pd
import pytest

import orthoreg


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    x, e, z1, z2 = rng.normal(size=(4, 900))
    d = x + rng.exponential(size=900)
    columns = {"x": x, "d": d, "y": d + x + e, "z1": d + z1, "z2": d + z2}
    g, h = rng.integers(40, size=(2, 900))
    arm = rng.choice(list("abc"), 900)
    columns["count"] = 1 + g % 3
    return pd.DataFrame(columns).assign(g=g, h=h, arm=arm, w=rng.uniform(1, 3, 900))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {"cov_type": "HC0"}),
        ({"weights": "w"}, {}),
        ({"freq_weights": "count"}, {}),
        ({"cluster": "g"}, {}),
        ({"cluster": "g"}, {"cov_type": "CR3"}),
        ({"cluster": ["g", "h"]}, {}),
        ({}, {"cov_type": "HAC"}),
    ],
)
@pytest.mark.parametrize(
    ("more", "moment"),
    [
        ("", "first"),
        ("", "skewness"),
        ("", ["first", "stein"]),
        ("+ instrument(z1, z2)", "first"),
    ],
)
@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
def test_objective_and_covariance(data, model, options, more, moment):
    built = orthoreg.plr(f"y ~ treat(d) + nuisance(x) {more}", data, **model)
    res = built.fit(learner="ols", moment=moment, **options)
    params, gmm = res.params.to_numpy(), res.model
    assert gmm.gmmobjective(params, res.weights) == pytest.approx(res.q)
    assert res.jval == pytest.approx(res.q * res.nobs)
    slope = gmm.gradient_momcond(params).reshape(-1, 1)
    cov = res.calc_cov_params(gmm.momcond(params), slope)
    np.testing.assert_allclose(cov, res.cov_params(), rtol=1e-7)
    # The weights are efficient: exactly, or as of the first step.
    efficient = np.linalg.inv(slope.T @ res.weights @ slope) / res.nobs
    if res.cov_type != "CR3":
        np.testing.assert_allclose(efficient, cov, rtol=0.1 if res.jtest()[2] else 1e-7)


@pytest.mark.parametrize("cluster", [None, "g"])
def test_wald_test_terms_tests_each_term_whole(data, cluster):
    model = orthoreg.plr("y ~ treat(d, C(arm)) + nuisance(x)", data, cluster=cluster)
    res = model.fit(learner="ols")
    joint = res.wald_test("C(arm)[T.b] = 0, C(arm)[T.c] = 0")
    for found in (res, pickle.loads(pickle.dumps(res))):
        table = found.wald_test_terms().table
        assert table.df_constraint.to_dict() == {"d": 1, "C(arm)": 2}
        np.testing.assert_allclose(table.pvalue, [res.pvalues["d"], joint.pvalue])
    table = res.wald_test_terms(True, [("own", "d = 1")], ["a"]).table
    assert list(table.index) == ["C(arm)", "a", "own"]


def test_wald_test_terms_takes_each_column_of_arrays(data):
    res = orthoreg.OrthoGMM(data.y, data[["d", "w"]], data[["x"]]).fit(learner="ols")
    pd.testing.assert_series_equal(
        res.wald_test_terms().table.pvalue, res.pvalues, check_names=False
    )
