"""The test of whether a treatment's noise depends on the controls."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import orthoreg
from orthoreg.blocks import InMemory
from orthoreg.design import Names
from orthoreg.inference import normality
from orthoreg.inference.covariance import Covariance
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.models.plr.estimation import estimate
from orthoreg.models.plr.plan import resolve
from orthoreg.simulation import grid_data
from orthoreg.simulation.designs import NOISES

pytestmark = pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")


def dependence(data, formula="y ~ treat(d) + nuisance(...)", **model):
    return orthoreg.plr(formula, data, **model).fit(learner="ols").test_dependence()


def with_noise(noise_of, n=3000):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, n))
    d = x[0] + noise_of(rng, x)
    frame = pd.DataFrame(x.T, columns=["x1", "x2", "x3"])
    return frame.assign(d=d, y=d + x[1] + rng.normal(size=n))


@pytest.mark.parametrize(
    ("noise", "clusters"), [("discount", None), ("exponential", None), ("t5", 40)]
)
@pytest.mark.slow
def test_pvalues_are_uniform_under_the_null(noise, clusters):
    pvalues = [
        dependence(
            grid_data(noise=noise, n=600, p=6, clusters=clusters, seed=seed),
            cluster="cluster" if clusters else None,
        ).pvalue["d"]
        for seed in range(40)
    ]
    assert stats.kstest(pvalues, "uniform").pvalue > 0.001
    assert np.mean(np.less(pvalues, 0.05)) < 0.2


@pytest.mark.parametrize(
    "noise_of",
    [
        lambda rng, x: np.exp(x[1] / 3) * rng.normal(size=x.shape[1]),
        lambda rng, x: (0.5 + np.abs(x[2])) * rng.normal(size=x.shape[1]),
        lambda rng, x: np.sign(x[1]) * NOISES["exponential"](rng, x.shape[1]),
    ],
    ids=["variance rises", "variance is U-shaped", "only the skew changes"],
)
def test_it_rejects_noise_that_changes_with_a_control(noise_of):
    assert dependence(with_noise(noise_of)).pvalue["d"] < 1e-6


def test_effect_size_is_near_the_variation_of_the_variance():
    def size(change):
        def noise_of(rng, x):
            return np.sqrt(1 + change * x[1].clip(-2, 2)) * rng.normal(size=x.shape[1])

        return dependence(with_noise(noise_of, n=15_000)).effect_size["d"]

    assert size(0.0) < 0.05
    # The squares are damped, so the size is somewhat below the true variation.
    assert 0.12 < size(0.2) < 0.22
    assert 0.27 < size(0.4) < 0.42


def test_clusters_that_share_a_scale_are_not_mistaken_for_dependence():
    rng = np.random.default_rng(0)
    group = np.arange(4000) % 40
    x = rng.normal(size=(40, 10))[group] + 0.3 * rng.normal(size=(4000, 10))
    d = np.exp(rng.normal(size=40) / 2)[group] * rng.normal(size=4000)
    data = pd.DataFrame(x).add_prefix("x").assign(d=d, y=d + rng.normal(size=4000))
    assert dependence(data).pvalue["d"] < 1e-6
    assert dependence(data.assign(group=group), cluster="group").pvalue["d"] > 0.01


@pytest.mark.parametrize("chance", [0.5, 0.2])
def test_a_randomised_binary_treatment_is_rarely_rejected(chance):
    pvalues = []
    for seed in range(15):
        data = grid_data(n=600, seed=seed)
        data["d"] = 1.0 * (np.random.default_rng(100 + seed).random(600) < chance)
        pvalues.append(dependence(data).pvalue["d"])
    assert np.sum(np.less(pvalues, 0.05)) <= 3


def test_it_ignores_the_units_and_origins():
    data = grid_data(varying=True, n=500)
    moved = data.assign(d=1e4 * data.d + 50, x1=data.x1 / 1e3 + 7)
    np.testing.assert_allclose(dependence(moved), dependence(data), rtol=1e-4)


def test_each_treatment_gets_its_own_row():
    data = grid_data(varying=True)
    data["other"] = np.random.default_rng(1).exponential(size=len(data))
    table = dependence(data, "y ~ treat(d, other) + nuisance(...)")
    assert list(table) == ["statistic", "pvalue", "effect_size"]
    assert table.pvalue["d"] < 1e-6
    assert table.pvalue["other"] > 0.01


def test_it_finds_the_control_that_matters_among_more_than_it_can_use():
    assert dependence(grid_data(varying=True, n=600, p=100)).pvalue["d"] < 0.001


@pytest.mark.parametrize("moment", ["auto", "skewness"])
def test_frequencies_give_the_results_of_the_repeated_rows(moment):
    rng = np.random.default_rng(0)
    x, counts = rng.normal(size=(600, 3)), rng.integers(1, 4, 600)
    u = (rng.exponential(size=(600, 1)) - 1) * (1 + 0.1 * x[:, :1])
    v = u[:, 0] + rng.normal(size=600)

    def solve(at, frequencies):
        rows = Residuals(v[at], u[at], u[at, :0], frequencies, frequencies=frequencies)
        n, names = counts.sum(), Names("y", ("d",))
        sample = Sample(InMemory(rows), names, n, n, Covariance())
        subsample = replace(sample, blocks=InMemory(replace(rows, controls=x[at])))
        sample = Sample(InMemory(rows), names, n, n, Covariance(), subsample)
        found = estimate(resolve(moment, names), [sample])
        tests = normality.table(normality.test_residuals(sample, found.effects.params))
        return *(section.frame for section in found.sections.values()), tests

    collapsed = solve(np.arange(600), 1.0 * counts)
    repeated = solve(np.repeat(np.arange(600), counts), None)
    for ours, theirs in zip(collapsed, repeated, strict=True):
        pd.testing.assert_frame_equal(ours, theirs, rtol=1e-7)
