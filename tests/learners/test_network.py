"""The default learner's network, which fits jumps along slanted and curved borders."""

import numpy as np
import pandas as pd
import pytest

import orthoreg
from orthoreg.learners import adaptive
from orthoreg.learners.base import Block
from orthoreg.learners.network import Pass, inputs
from orthoreg.learners.network_target import NetworkTarget
from orthoreg.learners.screening import screen
from orthoreg.models.irm import balance

FORMULA = "y ~ treat(d) + nuisance(x0, x1, x2, x3)"
SHAPES = {
    "rule": lambda x: 2.0 * ((x[0] > x[1] / 2) & (x[1] + x[2] > -0.5)),
    "band": lambda x: 2.0 * (abs(np.hypot(x[0], x[1]) - 1.2) < 0.4),
    "lattice": lambda x: np.sign(np.cos(3 * x[0]) - np.cos(3 * x[1])),
    "saddle": lambda x: np.tanh(x[0] ** 2 - x[1] ** 2 + x[2] * x[3]),
}


def draw(shape, n=700, seed=0):
    rng = np.random.default_rng(seed)
    x, (u, e) = rng.normal(size=(4, n)), rng.normal(size=(2, n))
    h = SHAPES[shape](x)
    frame = pd.DataFrame(x.T).add_prefix("x").assign(d=h + u, h=h, u=u, e=e)
    return frame.eval("y = d + 2 * h + e")


def has_network(fit):
    return "network" in str(fit.summary())


@pytest.mark.parametrize("indices", [0, 2])
@pytest.mark.parametrize("arms", [0, 2])
def test_its_functions_are_its_slopes_in_its_weights(arms, indices):
    rng = np.random.default_rng(0)
    x = inputs(rng.normal(size=(2 + arms, 30)), np.zeros(2), np.ones(2))
    k = 2 * indices
    shapes = [(indices, 5)] * bool(k) + [(6, 5 + k), (4, 8 + k), (1 + arms, 10 + k)]
    layers = [rng.normal(size=(2, *shape)) for shape in shapes]
    before = Pass(layers, x)
    rows = [row for k in (0, 1) for layer in layers for row in layer[k]]
    places = [(i, j) for i, row in enumerate(rows) for j in range(len(row))]
    for (i, j), slope in zip(places, before.slopes(np.transpose(places)), strict=True):
        rows[i][j] += 1e-7
        change = (Pass(layers, x).output - before.output).sum(axis=0)[0] / 1e-7
        rows[i][j] -= 1e-7
        np.testing.assert_allclose(slope, change, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shape", ["rule", "band"])
def test_it_fits_a_jump_along_a_border_far_better(shape, monkeypatch):
    model, new = (
        orthoreg.plr(FORMULA, draw(shape)),
        draw(shape, 3000).query("abs(u) < 2"),
    )

    def misfit():
        return np.mean(np.abs(new.y - new.e - model.fit().predict(new)))

    with_network = misfit()
    monkeypatch.setattr(adaptive, "find_network", lambda *_: None)
    assert with_network < 0.75 * misfit()


def test_neither_the_order_of_the_rows_nor_units_change_it():
    frame = draw("rule", 400)
    other = frame.sample(frac=1, random_state=0).eval("x0 = 5 + 100 * x0")
    fits = [orthoreg.plr(FORMULA, rows).fit() for rows in (frame, other)]
    assert has_network(fits[0])
    assert abs(fits[0].params.d - fits[1].params.d) < 0.15 * fits[0].bse.d


def test_a_few_wild_rows_get_no_network():
    frame = draw("rule", 400).eval("d = x0 + u").eval("y = d + x0 ** 2 + x1 + e")
    frame.loc[frame.eval("x0 + x1").nlargest(3).index, "y"] += [30, -30, 30]
    assert not has_network(orthoreg.plr(FORMULA, frame).fit())


def fortunes(seed):
    frame = draw("rule", 400, seed).eval("d = x0 / 2 + u > 0.4")
    return frame.eval("y = d + exp(1 + x0 + x1 / 2 + 1.2 * e)")


@pytest.mark.filterwarnings("ignore:The first stage predicts")
@pytest.mark.slow
def test_the_largest_fortunes_get_no_network():
    assert not any(
        has_network(orthoreg.irm(FORMULA, fortunes(x)).fit()) for x in range(8)
    )


@pytest.fixture
def pensions(real_data):
    controls = "age, inc, educ, fsize, marr, twoearn, db, pira, hown"
    formula = f"net_tfa ~ treat(e401) + nuisance({controls})"
    return orthoreg.irm(formula, real_data("401k")[1])


@pytest.mark.slow
def test_the_richest_households_get_no_network(pensions):
    fit = pensions.fit()
    assert not has_network(fit) and fit.bse.iloc[0] < 1300


@pytest.mark.filterwarnings("ignore:The first stage predicts")
@pytest.mark.slow
def test_if_they_did_the_weights_would_stay_in_bounds(pensions, monkeypatch):
    ratios, add = [], balance.with_balance

    def watched(rows, gamma, added):
        ratios.append(np.sum(added**2) / np.sum(gamma**2))
        return add(rows, gamma, added)

    monkeypatch.setattr(NetworkTarget, "gain", lambda *_: np.inf)
    monkeypatch.setattr(balance, "with_balance", watched)
    assert has_network(pensions.fit()) and max(ratios) < 10  # unbounded, it is 200


def test_an_experiment_keeps_its_folds_apart():
    frame = draw("band").eval("d = u > 0").eval("y = d + 2 * h + e")
    assert has_network(orthoreg.irm(FORMULA, frame).fit())
    assert not has_network(orthoreg.irm(FORMULA, frame, propensity=0.5).fit())


def test_detail_that_products_hide_from_the_surface_is_found():
    rng = np.random.default_rng(0)
    x, (u, e) = rng.random((4, 2000)), rng.normal(size=(2, 2000))
    waves = np.sin([11 * x[0] + 4 * x[2], 9 * x[1] + 3 * x[0], 8 * x[2] * x[1]])
    h = 2.0 * (waves.sum(axis=0) > 0.5)
    frame = pd.DataFrame(x.T).add_prefix("x").assign(d=h + u, y=3 * h + u + e)
    fit = orthoreg.plr(FORMULA, frame).fit()
    assert has_network(fit) and abs(fit.params.d - 1) < 0.25  # terms alone give 1.47


@pytest.mark.parametrize(("shape", "most"), [("lattice", 0.2), ("saddle", 0.04)])
def test_it_is_tried_in_many_rows_where_no_surface_is_kept(shape, most):
    frame = draw(shape, 1600, seed=1)  # without it, the biases are .51 and .075
    oracle = 1 + frame.u @ frame.e / (frame.u @ frame.u)
    assert abs(orthoreg.plr(FORMULA, frame).fit().params.d - oracle) < most


def test_did_stays_precise_after_a_long_past():
    units = draw("band", 600).eval("d = u + h > 1.5").rename_axis("unit").reset_index()
    frame = pd.concat([units.assign(t=t, d=units.d & (t == 5)) for t in range(6)])
    noise = np.random.default_rng(1).normal(size=len(frame))
    frame["y"] = frame.d + 5 * frame.t * frame.h + 0.7 * noise
    fit = orthoreg.did(FORMULA, frame, panel=("unit", "t")).fit()
    trend = 5 * units.groupby("d").h.mean().diff().iloc[-1]  # the bias with no controls
    assert fit.bse.iloc[0] < 0.65 and abs(fit.params.iloc[0] - 1) < trend / 4


def test_an_outcome_that_is_a_multiple_of_the_treatment_is_fitted():
    frame = draw("rule", 500).eval("y = 3 * d")
    assert orthoreg.plr(FORMULA, frame).fit().params.d == pytest.approx(3)


def networks(model, monkeypatch):
    found, search = [], adaptive.find_network
    monkeypatch.setattr(
        adaptive, "find_network", lambda *x: found.append(search(*x)) or found[-1]
    )
    return model.fit(), [one and one.network for one in found]


@pytest.mark.parametrize("slope", [1, 100])
def test_lines_in_other_controls_do_not_hide_a_border(slope, monkeypatch):
    frame = draw("band", 500)
    others = np.random.default_rng(1).normal(size=(500, 6))
    frame = frame.join(pd.DataFrame(others).add_prefix("z"))
    frame["d"] += others.sum(axis=1)
    frame["y"] += (1 + slope) * others.sum(axis=1)
    model = orthoreg.plr(FORMULA.replace("x3", "x3, z0, z1, z2, z3, z4, z5"), frame)
    fit, (_, network) = networks(model, monkeypatch)
    assert sorted(network.features[:2]) == [0, 1] and len(network.features) < 5
    assert abs(fit.params.d - 1) < 2 * fit.bse.d < 0.2


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_border_that_only_the_treatment_shows_clearly_is_fitted(family):
    frame = draw("lattice", 800).eval("d = 2 * h + u")
    index = 0.2 * frame.d + 0.4 * frame.h
    counts = np.random.default_rng(1).poisson(np.exp(1 + index))
    frame["y"] = counts if family == "poisson" else index + frame.e / 2
    fit = orthoreg.plr(FORMULA, frame, family=family).fit()
    assert abs(fit.params.d - 0.2) < 0.07  # terms alone give .35
    assert abs(fit.params.d - 0.2) < 1.5 * fit.bse.d


def test_the_treatment_gets_no_network_where_the_outcome_is_clearer(monkeypatch):
    _, (treatment, outcome) = networks(orthoreg.plr(FORMULA, draw("band")), monkeypatch)
    assert treatment is None and outcome is not None


def test_faint_products_lead_to_a_network_in_many_rows():
    rng = np.random.default_rng(2)
    x, (u, e) = rng.normal(size=(4, 2000)), rng.normal(size=(2, 2000))
    h = 1.2 * np.sort(x, axis=0)[-2]
    frame = pd.DataFrame(x.T).add_prefix("x").assign(d=h + u, y=2 * h + u + e)
    fit = orthoreg.plr(FORMULA, frame).fit()
    assert has_network(fit) and abs(fit.params.d - 1 - u @ e / (u @ u)) < 0.04


@pytest.mark.slow
def test_an_effect_that_jumps_along_a_border_is_fitted():
    errors = []
    for seed in range(7):
        frame = draw("rule", 1500, seed).eval("d = u + h / 2 > 0.8")
        fit = orthoreg.irm(FORMULA, frame.eval("y = 3 * d * h + e")).fit()
        errors.append(fit.params.iloc[0] - 3 * frame.h.mean())
    assert abs(np.mean(errors)) < 0.11  # with one output for both arms it is .19


@pytest.mark.slow
def test_among_many_controls_one_that_acts_only_in_a_product_is_kept():
    rng = np.random.default_rng(0)
    x, (u, e) = rng.normal(size=(300, 400)), rng.normal(size=(2, 400))
    h = x[0] + x[1] + np.sign(x[7]) * x[0] + np.sign(x[8]) * x[1]
    frame = pd.DataFrame(x.T).add_prefix("x").assign(d=h + u, y=3 * h + u + e)
    fit = orthoreg.plr("y ~ treat(d) + nuisance(...)", frame).fit(n_rep=1)
    assert abs(fit.params.d - 1) < 0.25


def test_so_is_one_that_acts_only_in_a_product_of_three():
    kept = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(200, 1000))
        y = (
            x[:8].sum(axis=0)
            + 0.8 * x[50] * x[60] * (x[70] > 0)
            + rng.normal(size=1000)
        )
        block = Block.of(x.T, y[:, None])
        kept += list(
            np.isin([50, 60, 70], screen(block, x[:8].sum(axis=0)[:, None], 0, 20)[1])
        )
    assert all(kept)


def test_the_screen_sees_what_is_spread_over_many_faint_products():
    found = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(10, 600))
        y = x[:4].sum(axis=0) + 0.55 * np.cos(np.linalg.norm(x[:4] - 0.5, axis=0) * 2)
        y = (y + rng.normal(size=600))[:, None]
        lines = np.c_[np.ones(600), x.T]
        fitted = lines @ np.linalg.lstsq(lines, y, rcond=None)[0]
        found.append(screen(Block.of(x.T, y), fitted, 0)[0])
    assert sum(found) >= 11
