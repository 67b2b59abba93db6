"""Efficient GMM over several moments, its J test, and sets for weak moments."""

import numpy as np
import pytest
from scipy import stats

from orthoreg import OrthoregWarning
from orthoreg.inference.gmm import solve
from orthoreg.inference.intervals import anderson_rubin
from orthoreg.models.plr.moments import First
from orthoreg.models.plr.plan import Combined
from orthoreg.moments import Cumulant, Power, Stein


def test_combination_is_two_step_gmm(shop, fit):
    res = fit(shop, ["first", Power(2, {2: 0.6})])
    v, u = res.resid_outcome.to_numpy(), res.resid_treatment.to_numpy()[:, 0]
    phi = np.array([u, u**2 - 0.6])
    a, b, estimate = phi @ v, phi @ u, v @ u / (u @ u)
    for _ in range(2):  # the first step is weighted at first order's estimate
        scores = phi * (v - estimate * u)
        weights = np.linalg.inv(scores @ scores.T)
        estimate = b @ weights @ a / (b @ weights @ b)
    j = (a - b * estimate) @ weights @ (a - b * estimate)
    assert res.moment == "first + power(2, known)"
    assert res.params["d"] == pytest.approx(estimate, rel=1e-10)
    assert res.bse["d"] == pytest.approx((b @ weights @ b) ** -0.5, rel=1e-3)
    assert res.jtest() == pytest.approx((j, stats.chi2.sf(j, 1), 1), rel=1e-8)


def test_combination_is_as_precise_as_each_member(shop, fit):
    res = fit(shop, ["skewness", "kurtosis", "stein"], two=True)
    errors = res.compare_moments().std_err.unstack().drop("first")
    assert (res.bse <= 1.01 * errors.min()).all()
    assert res.jtest()[2] == 4


def test_the_same_equation_twice_adds_nothing(shop, fit):
    twice, once = fit(shop, ["skewness", Cumulant(2)]), fit(shop, "skewness")
    assert twice.params["d"] == pytest.approx(once.params["d"])
    assert twice.bse["d"] == pytest.approx(once.bse["d"])
    assert twice.jtest()[1:] == (1.0, 0)


def test_members_keep_their_own_per_row_values(shop, fit):
    low, high = np.full(len(shop), 0.58), np.full(len(shop), 0.62)
    per_row = fit(shop, [Power(2, {2: low}), Power(3, {2: high})])
    numbers = fit(shop, [Power(2, {2: 0.58}), Power(3, {2: 0.62})])
    assert per_row.params["d"] == pytest.approx(numbers.params["d"])


@pytest.mark.parametrize(
    ("members", "missed", "low", "high"),
    [
        ([First(), Stein()], 0.0, 0.02, 0.09),
        ([Power(2), Power(3)], 0.4, 0.02, 0.09),  # both are still unbiased
        ([First(), Stein()], 0.4, 0.95, 1.0),
    ],
)
def test_j_test_has_its_size_and_finds_a_biased_member(
    as_sample, members, missed, low, high
):
    n, rng, rejected = 1000, np.random.default_rng(0), []
    for _ in range(200):
        error = missed * rng.normal(size=n)
        u = 4 * rng.beta(0.5, 1.5, n) - 1 + error
        v = 3 * u + 2 * error + rng.normal(size=n)
        found = solve(Combined(members), as_sample(v, u))
        rejected.append(found.j_statistic > stats.chi2.isf(0.05, found.j_df))
    assert low <= np.mean(rejected) <= high


def test_contradictory_members_warn(shop, fit):
    hidden = np.random.default_rng(0).normal(size=len(shop)) / 2
    shop = shop.assign(d=shop.d + hidden, y=shop.y + 4 * hidden)
    with pytest.warns(OrthoregWarning, match="contradict each other"):
        res = fit(shop, ["first", "skewness"])
    assert res.jtest()[1] < 0.01


@pytest.mark.parametrize("moment", ["skewness", "stein", Power(2, {2: "variance"})])
def test_robust_set_of_a_strong_moment_is_the_usual_interval(shop, fit, moment):
    res = fit(shop, moment)
    assert res.robust_conf_int().to_numpy() == pytest.approx(
        res.conf_int().to_numpy(), abs=0.15 * res.bse["d"]
    )


def test_robust_set_ends_where_the_moment_is_just_rejected(shop, fit):
    res = fit(shop, Power(2, {2: 0.6}))
    for end in res.robust_conf_int(alpha=0.1).to_numpy()[0]:
        rows = res.model.momcond([end])
        statistic = len(rows) * rows.mean() ** 2 / rows.var()
        assert statistic == pytest.approx(stats.chi2.isf(0.1, 1))


def test_robust_set_of_an_unidentified_moment_is_unbounded(frame, fit):
    with pytest.warns(OrthoregWarning, match="robust_conf_int"):
        res = fit(frame, "skewness")
    assert np.isinf(res.robust_conf_int().to_numpy()).any()


def test_robust_set_of_a_fitted_phi_covers_under_gaussian_noise(as_sample):
    n, rng, covered = 500, np.random.default_rng(0), []
    for _ in range(40):
        u, error = rng.normal(size=(2, n))
        sample = as_sample(3 * u + error, u)
        found = solve(Stein(), sample)
        std_err = np.sqrt(np.diag(found.cov))
        ends = anderson_rubin(
            sample, found.conditions, found.params, std_err, 0.1, None
        )
        covered.append(((ends.lower < 3) & (ends.upper > 3)).any())
    assert 0.78 <= np.mean(covered) < 1
