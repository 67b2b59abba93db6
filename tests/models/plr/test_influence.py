"""Standard errors against numerical derivatives and the jackknife."""

import numpy as np
import pytest
from scipy import stats

from orthoreg.inference.gmm import find, solve
from orthoreg.inference.repeats import aggregate
from orthoreg.models.plr.moments import First
from orthoreg.models.plr.plan import Combined
from orthoreg.moments import Cumulant, Custom, Power, Stein

BY = Stein(by="brand").key
BOUNDED = Custom(lambda params, v, u: np.tanh(v - u @ params)[:, None] * u, "bounded")


def label(moment):
    return getattr(moment, "name", None)


def point(moment, sample):
    return find(moment.name, moment.bind(sample), sample).params


@pytest.mark.parametrize(
    "moment",
    [
        First(),
        *[Power(r) for r in (2, 3, 4, 7)],
        *[Cumulant(r) for r in (4, 5, 8)],
        Power(4, by="brand"),
        Cumulant(4, by="brand"),
        Power(2, {2: 1.0}),
        Power(2, {1: 0.0}),
        Power(3, {2: 1.0, 3: 2.0}),
        Power(3, {2: 1.0}),
        Power(4, {4: 9.0}),
        BOUNDED,
    ],
    ids=label,
)
def test_influence_is_the_derivative_in_a_rows_weight(as_sample, moment):
    # The model is false here, so terms that it would cancel are tested too.
    n, rng = 200, np.random.default_rng(0)
    u = (rng.exponential(size=(n, 2)) - 0.9) @ [[1, 0.4], [0, 1]]
    v = u @ [1, -2] + 0.3 * u[:, 0] ** 2 + np.sin(u[:, 1]) + rng.normal(size=n)
    weights, columns = rng.uniform(0.5, 2, n), {BY: np.arange(n) % 2}
    sample = as_sample(v, u, weights, columns)
    influence = solve(moment, sample).influence(sample.blocks.rows)
    for row in range(3):
        step = 1e-3 * (np.arange(n) == row)
        above, below = (
            point(moment, as_sample(v, u, weights + h, columns)) for h in (step, -step)
        )
        derivative = (above - below) / 2e-3 * weights.sum()
        assert influence[row] == pytest.approx(derivative, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    "moment",
    [
        Power(3),
        Stein(),
        Stein(3),
        Stein(by="brand"),
        Combined([Power(2), Stein()]),
    ],
    ids=label,
)
@pytest.mark.slow
def test_standard_error_is_the_jackknifes_after_a_poor_first_stage(as_sample, moment):
    n, rng = 300, np.random.default_rng(0)
    error = 0.3 * rng.normal(size=n)
    u = rng.choice([0.7, -1.4], n, p=[2 / 3, 1 / 3]) + rng.uniform(-0.4, 0.4, n) + error
    v, group = 3 * u + 2 * error + rng.normal(size=n), np.arange(n) % 2
    left_out = [
        point(moment, as_sample(v[keep], u[keep], columns={BY: group[keep]}))
        for keep in ~np.eye(n, dtype=bool)
    ]
    cov = solve(moment, as_sample(v, u, columns={BY: group})).cov
    assert np.sqrt(cov[0, 0]) == pytest.approx(np.std(left_out) * np.sqrt(n - 1), 0.06)


@pytest.mark.parametrize("moment", [Power(2), Stein(), Stein(3)], ids=label)
def test_weighted_clustered_covariance_is_the_cluster_jackknifes(
    shop, fit, as_sample, moment
):
    shop["y2"] += np.random.default_rng(0).normal(size=100)[shop.store] / 2
    res = fit(shop, moment, two=True, cluster="store", weights="w")
    v, u = res.resid_outcome.to_numpy(), res.resid_treatment.to_numpy()
    w, others = shop.w.to_numpy(float), shop.store.to_numpy() != np.c_[:100]
    left_out = [point(moment, as_sample(v[keep], u[keep], w[keep])) for keep in others]
    jackknife = 99 * np.cov(left_out, rowvar=False, ddof=0)
    # The jackknife runs a little high for a φ that is fitted in many directions.
    assert list(res.bse) == pytest.approx(np.sqrt(np.diag(jackknife)), rel=0.12)
    correlation = res.cov_params().iloc[0, 1] / res.bse.prod()
    assert correlation == pytest.approx(
        np.corrcoef(np.transpose(left_out))[0, 1], abs=0.06
    )


@pytest.mark.parametrize("moment", [Power(4), Stein()], ids=label)
def test_whole_weights_give_the_estimate_of_repeated_rows(as_sample, moment):
    rng = np.random.default_rng(0)
    u, weights = rng.exponential(size=300) - 1, rng.integers(1, 4, 300)
    v = 2 * u + rng.normal(size=300)
    repeated = as_sample(v.repeat(weights), u.repeat(weights))
    weighted = as_sample(v, u, weights.astype(float))
    # Stein's φ depends a little on the number of rows.
    close = 0.01 if isinstance(moment, Stein) else 1e-10
    assert point(moment, weighted) == pytest.approx(point(moment, repeated), abs=close)


@pytest.mark.filterwarnings("ignore:.*not identified, or only weakly")
@pytest.mark.parametrize("r", [2, 3])
def test_power_and_cumulant_agree_in_every_column(shop, fit, r):
    res = fit(shop, Cumulant(r))
    table = res.compare_moments().astype(float)
    assert list(table.loc[Power(r).name]) == pytest.approx(list(table.loc[res.moment]))


def test_hausman_test_uses_the_variance_of_the_gap(shop, fit):
    res = fit(shop, Power(2, {2: 0.6}))
    v, u = res.resid_outcome.to_numpy(), res.resid_treatment.to_numpy()[:, 0]
    first, phi = v @ u / (u @ u), u**2 - 0.6
    gap = res.params["d"] - first
    rows = (v - first * u) * (phi / np.mean(u * phi) - u / np.mean(u * u))
    expected = stats.chi2.sf(len(u) * gap**2 / rows.var(), 1)
    found = res.compare_moments().loc[res.moment, "hausman_pvalue"]
    assert found == pytest.approx(expected, rel=1e-8)


def test_repeats_give_the_median_and_add_their_spread():
    params = [np.array([1.0]), np.array([2.0]), np.array([6.0])]
    centre, cov = aggregate(params, [np.eye(1)] * 3)
    assert centre == pytest.approx([2.0])
    assert cov[0, 0] == pytest.approx(np.median([1 + 1, 1 + 0, 1 + 16]))


def test_covariance_over_repeats_is_semi_definite():
    rng = np.random.default_rng(0)
    for roots in rng.normal(size=(50, 3, 4, 2)):
        covs = list(roots @ roots.swapaxes(1, 2))
        cov = aggregate(list(0.1 * rng.normal(size=(3, 4))), covs)[1]
        assert np.linalg.eigvalsh(cov).min() > -1e-12
