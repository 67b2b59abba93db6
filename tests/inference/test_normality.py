import numpy as np
import pytest
from scipy import stats

import orthoreg
from orthoreg.blocks import InMemory
from orthoreg.design import Names
from orthoreg.inference import normality
from orthoreg.inference.covariance import Covariance
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.simulation import pricing_data

PEERS = {
    "Jarque-Bera": stats.jarque_bera,
    "skewness": stats.skewtest,
    "kurtosis": stats.kurtosistest,
    "D'Agostino": stats.normaltest,
    "Shapiro-Wilk": stats.shapiro,
}


@pytest.mark.parametrize("n", [150, 2000])
def test_classical_tests_match_scipy(n):
    model = orthoreg.plr("demand ~ treat(price) + nuisance(...)", pricing_data(n))
    res = model.fit(learner="lasso", moment="first")
    table = res.test_normality()
    assert table.index.names == ["residual", "test"]
    for name, values in {
        "price": res.resid_treatment["price"],
        "structural": res.resid,
    }.items():
        assert list(table.loc[name].index) == list(PEERS)
        for test, peer in PEERS.items():
            np.testing.assert_allclose(table.loc[name, test], peer(values), rtol=1e-6)


def test_shapiro_is_left_out_where_it_is_not_accurate():
    res = orthoreg.plr("demand ~ treat(price) + nuisance(...)", pricing_data(5001)).fit(
        learner="lasso"
    )
    assert list(res.test_normality().loc["price"].index) == list(PEERS)[:-1]


def test_two_point_law_has_negative_kurtosis_statistic():
    assert normality.from_moments("u", 5000, 0.0, 1.0).tests["kurtosis"][0] < -10


def test_a_billion_rows_give_the_large_sample_statistics():
    tests = normality.from_moments("u", 10**9, 1e-4, 3.0002).tests
    assert tests["skewness"][0] == pytest.approx(1e-4 / np.sqrt(6e-9), rel=1e-3)
    assert tests["kurtosis"][0] == pytest.approx(2e-4 / np.sqrt(24e-9), rel=1e-3)


def rejection_rates(draw, kind, runs):
    groups = np.repeat(np.arange(50), 40)
    rejected = []
    for _ in range(runs):
        u = draw(groups)
        rows = Residuals(u, u[:, None], np.empty((2000, 0)), clusters=(groups,))
        sample = Sample(
            InMemory(rows), Names("y", ("d",)), 2000, 2000, Covariance(kind)
        )
        tests = normality.test_residuals(sample, np.ones(1))[0].tests
        rejected.append([pvalue < 0.05 for _, pvalue in tests.values()])
    return np.mean(rejected, axis=0)


def test_robust_tests_keep_their_size_where_classical_ones_do_not():
    rng = np.random.default_rng(0)

    def draw(groups):
        return rng.normal(size=50)[groups] + rng.normal(size=2000)

    assert rejection_rates(draw, "HC0", 100)[0] > 0.2
    assert rejection_rates(draw, "cluster", 600) == pytest.approx(0.05, abs=0.03)


def test_robust_tests_see_skewed_noise():
    rng = np.random.default_rng(0)
    assert rejection_rates(lambda _: rng.exponential(size=2000), "cluster", 20)[0] == 1
