"""A search counts the rows that are independent, and finds strong terms in few."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from structures import FORMULA, build, confounded, sixty, states

import orthoreg
from orthoreg.learners.design_effects import SharedNoise

pytestmark = pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")


def rmse(models):
    return (
        np.mean([(one.fit(n_rep=1).params.iloc[0] - 1) ** 2 for one in models]) ** 0.5
    )


def test_design_effects_are_moultons():
    rng = np.random.default_rng(0)
    first, second = np.divmod(np.arange(160_000), 400)
    shock, own = rng.normal(size=400)[first], rng.normal(size=160_000)
    noise = SharedNoise.of(np.c_[first, second], np.ones(160_000))
    noise = noise.estimated(
        shock / shock.std() + 2 * own, np.empty(0), np.empty((0, 2))
    )
    np.testing.assert_allclose(noise.correlations, [0.2, 0], atol=0.01)
    columns = np.array([np.sin(first), np.sin(second), own])
    np.testing.assert_allclose(noise.of_values(columns), [1 + 399 * 0.2, 1, 1], 0.15)


def test_the_correlation_allows_for_what_a_fit_took_from_the_clusters():
    rng, codes, found = np.random.default_rng(0), np.repeat(np.arange(60), 20), []
    noise = SharedNoise.of(codes[:, None], np.ones(1200))
    for _ in range(30):
        x = np.c_[np.ones(60), rng.normal(size=(60, 30))][codes]
        y = rng.normal(size=60)[codes] + rng.normal(size=1200)
        left = y - x @ np.linalg.lstsq(x, y, rcond=None)[0]
        found.append(noise.estimated(left, np.ones(30), noise.repeats(x.T[1:])))
    mean = np.mean([one.correlations for one in found])
    assert mean == pytest.approx(0.5, abs=0.04)  # the residuals' own is 0.31


@pytest.mark.slow
def test_controls_that_are_set_for_clusters_do_as_well_as_on_their_means():
    frames = [states(np.random.default_rng(seed), "plr")[0] for seed in range(8)]
    rows = (orthoreg.plr(FORMULA, x, cluster="state") for x in frames)
    means = (orthoreg.plr(FORMULA, x.groupby("state").mean()) for x in frames)
    assert rmse(rows) < 1.25 * rmse(means)


def test_a_square_in_such_a_control_is_still_found():
    assert rmse(build("curved_states", "plr", seed) for seed in range(5)) < 0.25


@pytest.mark.slow
def test_irm_balances_such_controls():
    assert rmse(build("states", "irm", seed) for seed in range(10)) < 0.48


def test_too_few_clusters_for_the_controls_get_a_note():
    frame, options = states(np.random.default_rng(0), "irm", controls=40)
    summary = orthoreg.irm(FORMULA, frame, **options).fit(n_rep=1).summary()
    assert "The clusters are too few to balance" in " ".join(str(summary).split())


def test_shocks_within_absorbed_clusters_are_not_learnt_by_heart():
    rng, cell = np.random.default_rng(0), np.repeat(np.arange(240), 15)
    x = rng.normal(size=(240, 8))[cell]
    frame = pd.DataFrame(x).assign(state=cell // 8, year=cell % 8).add_prefix("x")
    frame = confounded(rng, "plr", frame, x[:, 0], cell, rng.normal(size=240)[cell])
    formula = FORMULA + " + absorb(xstate, xyear)"
    fit = orthoreg.plr(formula, frame, cluster="xstate").fit()
    assert not fit.first_stage["learner"].str.contains("surface|network").any()


def test_pairs_do_not_drive_a_conditional_logit_to_separation():
    def model(seed):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(600, 10))
        h, pair = x.sum(axis=1) / 10**0.5, np.arange(600) // 2
        d = 0.8 * h + rng.normal(size=600)
        y = 1 * (rng.random(600) < special.expit(d - h / 2))
        frame = pd.DataFrame(x).add_prefix("x").assign(d=d, y=y, pair=pair)
        return orthoreg.plr(FORMULA + " + absorb(pair)", frame, family="binomial")

    assert rmse(map(model, range(24, 34))) < 0.35


@pytest.mark.parametrize(("rows", "most"), [(60, 0.25), (45, 0.4)])
@pytest.mark.slow
def test_a_strong_product_is_found_in_few_rows(rows, most):
    frames = (sixty(np.random.default_rng(seed), "plr", rows)[0] for seed in range(12))
    assert rmse(orthoreg.plr(FORMULA, frame) for frame in frames) < most


def test_the_clusters_controls_do_not_crowd_out_the_rows_own():
    rng, state = np.random.default_rng(0), np.arange(1000) // 50
    x = np.c_[rng.normal(size=(1000, 3)), rng.normal(size=(20, 10))[state]]
    frame = pd.DataFrame(x).add_prefix("x").assign(state=state)
    h = x[:, 0] ** 2 + x[:, 1] * x[:, 2] + x[:, 3]
    frame = confounded(rng, "plr", frame, h, shock=rng.normal(size=20)[state] / 2)
    fit = orthoreg.plr(FORMULA, frame, cluster="state").fit()
    assert fit.params.d == pytest.approx(1, abs=0.1)


def test_thirty_controls_for_fifty_clusters_do_not_reproduce_the_treatment():
    draws = (states(np.random.default_rng(x), "plr", controls=30) for x in range(3))
    assert rmse(orthoreg.plr(FORMULA, x, **options) for x, options in draws) < 0.45


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow
def test_frequency_weights_beside_many_controls_leave_the_fit_calm(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(x := rng.normal(size=(400, 170))).add_prefix("x")
    frame = confounded(rng, "plr", frame, x @ rng.normal(size=170))
    frame["w"] = rng.integers(1, 5, 400)
    fit = orthoreg.plr(FORMULA, frame, freq_weights="w").fit(n_rep=1)
    assert abs(fit.params.d - 1) < 0.3 and fit.bse.d < 0.2


@pytest.mark.parametrize("learner", ["lasso", "auto"])
@pytest.mark.parametrize("controls", [15, 35])
def test_a_wild_row_is_noticed_beside_the_clusters_controls(learner, controls):
    def model(seed):
        rng, state = np.random.default_rng(seed), np.repeat(np.arange(40), 25)
        z, (gap, u, e) = (
            rng.normal(size=(40, controls))[state],
            rng.normal(size=(3, 1000)),
        )
        x, gap = rng.normal(size=40)[state], np.r_[10, gap[1:] / 100]
        h = z[:, 0] + x + 2 * gap
        frame = pd.DataFrame(z).add_prefix("z").assign(x=x, twin=x + gap, state=state)
        frame = frame.assign(d=h + u, y=(h + u) + 2 * h + e)
        return orthoreg.plr(FORMULA, frame, cluster="state")

    found = [model(x).fit(learner=learner, n_rep=1).params.d for x in range(3)]
    np.testing.assert_allclose(found, 1, atol=0.12)


def test_the_lasso_keeps_its_penalty_where_the_treatment_is_set_for_clusters_too():
    def error(seed):
        rng, state = np.random.default_rng(seed), np.repeat(np.arange(40), 10)
        z, (u, shock) = rng.normal(size=(40, 35))[state], rng.normal(size=(2, 40))
        d = z[:, 0] / 2 + u[state]
        y = d + z[:, 0] + shock[state] / 2 + rng.normal(size=400)
        frame = pd.DataFrame(z).add_prefix("z").assign(state=state, d=d, y=y)
        fit = orthoreg.plr(FORMULA, frame, cluster="state").fit(learner="lasso")
        return fit.params.d - 1

    assert np.mean([error(seed) ** 2 for seed in range(12)]) < 0.22**2
