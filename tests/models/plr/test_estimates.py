"""Estimates against the papers' formulas, written out on the fit's own residuals."""

from dataclasses import replace
from math import comb

import numpy as np
import pandas as pd
import pytest

from orthoreg import OrthoregWarning
from orthoreg.inference.gmm import solve
from orthoreg.models.plr.moments import MAX_POWER, MAX_STEIN_ORDER
from orthoreg.moments import Cumulant, Power, Stein

# High powers are weak on 1,500 rows, which is no matter for their algebra.
weak = pytest.mark.filterwarnings("ignore:.*not identified, or only weakly")


def residuals(res):
    return res.resid_outcome.to_numpy(), res.resid_treatment.to_numpy()[:, 0]


def power_phi(u, r, weights=None):
    u = u - np.average(u, weights=weights)
    top, lower = (np.average(u**j, weights=weights) for j in (r, r - 1))
    return u**r - top - r * lower * u


def joint_cumulant(y, u, r):
    """Give cum(y, u, …, u) with r copies of u, by the recursion from moments."""
    found = []
    for j in range(r + 1):
        earlier = (comb(j, i) * found[i] * np.mean(u ** (j - i)) for i in range(j))
        found.append(np.mean(y * u**j) - sum(earlier))
    return found[r]


def instrument(res):
    """Recover φ from the rows of e·φ(u), whose slope in θ is −u·φ."""
    slope = res.model.momcond([0.0]) - res.model.momcond([1.0])
    return slope[:, 0] / residuals(res)[1]


def test_first_order_is_the_uncentred_regression_of_residuals(shop, fit):
    res = fit(shop, "first")
    v, u = residuals(res)
    assert res.params["d"] == pytest.approx(v @ u / (u @ u), rel=1e-12)


@weak
@pytest.mark.parametrize("r", range(2, MAX_POWER + 1))
def test_power_is_the_papers_formula_with_sample_moments(shop, fit, r):
    res = fit(shop, Power(r))
    v, u = residuals(res)
    phi = power_phi(u, r)
    assert res.params["d"] == pytest.approx(v @ phi / (u @ phi), rel=1e-9)


@weak
@pytest.mark.parametrize("r", range(2, MAX_POWER + 1))
def test_cumulant_is_the_ratio_of_cumulants(shop, fit, r):
    res = fit(shop, Cumulant(r))
    v, u = residuals(res)
    ratio = joint_cumulant(v, u, r) / joint_cumulant(u, u, r)
    assert res.params["d"] == pytest.approx(ratio, rel=1e-8)


@weak
@pytest.mark.parametrize(
    ("r", "given"),
    [(2, {2: 0.6}), (3, {2: 0.6, 3: 0.4}), (3, {2: 0.6}), (3, {3: 0.4}), (4, {3: 0.4})],
)
def test_known_moments_are_used_and_an_absent_one_is_estimated(shop, fit, r, given):
    res = fit(shop, Power(r, given))
    v, u = residuals(res)
    phi = u**r - r * given.get(r - 1, np.mean(u ** (r - 1)) if r > 2 else 0) * u
    phi -= given.get(r, phi.mean())
    assert res.params["d"] == pytest.approx(v @ phi / (u @ phi), rel=1e-10)


@pytest.mark.parametrize("order", range(2, MAX_STEIN_ORDER + 1))
def test_stein_phi_lies_in_its_basis_and_meets_its_constraints(shop, fit, order):
    res = fit(shop, Stein(order))
    v, u = residuals(res)
    z, phi = (u - u.mean()) / u.std(), instrument(res)
    frequencies = 0.6 * np.arange(1, 4)

    def basis(j):
        """Give the functions' j-th derivatives."""
        angles = np.outer(z, frequencies) + j * np.pi / 2
        waves = (
            np.hstack([np.sin(angles), np.cos(angles)]) * np.tile(frequencies, 2) ** j
        )
        line = (z, np.ones_like(z), 0 * z, 0 * z)[j]
        return np.column_stack([np.full_like(z, j == 0), line, waves])

    coefficients = np.linalg.lstsq(basis(0), phi, rcond=None)[0]
    assert basis(0) @ coefficients == pytest.approx(phi, abs=1e-8)
    for j in range(order):
        assert np.mean(basis(j) @ coefficients) == pytest.approx(0, abs=1e-8)
    assert res.params["d"] == pytest.approx(v @ phi / (u @ phi), rel=1e-9)


@weak
def test_weights_enter_the_noises_moments_and_the_equation(shop, fit):
    res = fit(shop, "kurtosis", weights="w")
    (v, u), w = residuals(res), shop.w.to_numpy()
    phi = w * power_phi(u, 3, w)
    assert res.params["d"] == pytest.approx(v @ phi / (u @ phi), rel=1e-10)


def test_several_treatments_each_get_their_own_phi(shop, fit):
    res = fit(shop, "skewness", two=True)
    v, u = res.resid_outcome.to_numpy(), res.resid_treatment.to_numpy()
    phi = np.array([power_phi(column, 2) for column in u.T])
    assert res.params.to_numpy() == pytest.approx(np.linalg.solve(phi @ u, phi @ v))


def test_by_estimates_the_noises_moments_within_groups(shop, fit):
    shop["d"] += (shop.brand == "a") * (shop.d - 0.8 * shop.x1)
    res = fit(shop, Power(2, by="brand"))
    v, u = residuals(res)
    phi = pd.Series(u).groupby(shop.brand).transform(power_phi, 2).to_numpy()
    assert res.moment == "skewness by brand"
    assert res.params["d"] == pytest.approx(v @ phi / (u @ phi), rel=1e-10)


@pytest.mark.parametrize("pooled", [Cumulant(2), Stein(3)], ids=lambda m: m.name)
def test_by_one_group_is_the_pooled_moment(shop, fit, pooled):
    grouped = replace(pooled, by="chain")
    one, other = (fit(shop.assign(chain="x"), m) for m in (pooled, grouped))
    pd.testing.assert_frame_equal(one.summary_frame(), other.summary_frame())


def test_by_removes_the_bias_of_noise_that_differs_by_group(as_sample):
    rng, group = np.random.default_rng(0), np.arange(20_000) % 2
    u = (rng.exponential(size=len(group)) - 1) * (1 + group)
    # The outcome's first stage has missed a difference between the groups.
    v = 3 * u + 2 * (group - 0.5) + rng.normal(size=len(group))
    moment = Stein(by="brand")
    sample = as_sample(v, u, columns={moment.key: group})
    pooled, grouped = (solve(m, sample) for m in (Stein(), moment))
    assert abs(pooled.params[0] - 3) > 10 * np.sqrt(pooled.cov[0, 0])
    assert abs(grouped.params[0] - 3) < 3 * np.sqrt(grouped.cov[0, 0])


@pytest.mark.parametrize(
    "form", ["name", "array", "list", "kept rows", "shuffled Series", "nullable"]
)
def test_per_row_moments_follow_dropped_rows(shop, fit, form):
    shop.index = shop.index[::-1] * 3
    shop["variance"] = np.linspace(0.55, 0.65, len(shop))
    shop.loc[shop.index[::7], ["x1", "variance"]] = np.nan
    given = {
        "name": "variance",
        "array": shop.variance.to_numpy(),
        "list": shop.variance.tolist(),
        "kept rows": shop.variance.dropna().to_numpy(),
        "shuffled Series": shop.variance.sample(frac=1, random_state=0),
        "nullable": shop.variance.astype("Float64"),
    }
    res = fit(shop, Power(2, {2: given[form]}))
    v, u = residuals(res)
    phi = u**2 - shop.variance.dropna().to_numpy()
    assert res.params["d"] == pytest.approx(v @ phi / (u @ phi), rel=1e-10)


def test_groups_follow_dropped_rows(shop, fit):
    shop.loc[::7, ["x1", "brand"]] = None
    holed, whole = (fit(data, Stein(by="brand")) for data in (shop, shop.dropna()))
    pd.testing.assert_frame_equal(holed.summary_frame(), whole.summary_frame())


def test_known_moments_may_differ_by_treatment(shop, fit):
    res = fit(shop, Power(2, {2: {"d2": 0.654, "d": "variance"}}), two=True)
    v, u = res.resid_outcome.to_numpy(), res.resid_treatment.to_numpy()
    phi = (u**2 - [0.6, 0.654]).T
    assert res.params.to_numpy() == pytest.approx(np.linalg.solve(phi @ u, phi @ v))


def test_known_variance_above_the_residuals_warns(shop, fit):
    with pytest.warns(OrthoregWarning) as caught:
        fit(shop, Power(2, {2: 1.2}))
    assert any("Check its units" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "moment",
    [
        "skewness",
        "kurtosis",
        "stein",
        Stein(3),
        Power(4),
        Cumulant(5),
        Power(3, {2: 1.0, 3: 0.0}),
        ["skewness", "kurtosis"],
    ],
    ids=lambda m: getattr(m, "name", None),
)
def test_explicit_request_under_gaussian_noise_warns(frame, fit, moment):
    with pytest.warns(OrthoregWarning, match="not identified.*Gaussian"):
        res = fit(frame, moment)
    assert any("not identified" in note for note in res.notes)
    assert not res.compare_moments().loc[res.moment, "identified"]


def test_comparison_rows_are_the_fits_of_those_moments(shop, fit):
    table = fit(shop, "first", cluster="store").compare_moments()
    for name in ("first", "skewness", "stein"):
        res = fit(shop, name, cluster="store")
        assert table.loc[name, "coef"] == pytest.approx(res.params["d"])
        assert table.loc[name, "std_err"] == pytest.approx(res.bse["d"])
