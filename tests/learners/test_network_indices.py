"""Networks whose gates read indices, for borders that mix many controls."""

import numpy as np
import pandas as pd
import pytest

import orthoreg
from orthoreg.learners import auto, network_search
from orthoreg.learners.base import Block
from orthoreg.learners.screening import screen

FORMULA = "y ~ treat(d) + nuisance(...)"
SHAPES = {
    "quadrants": lambda x, a, b: np.sign(a * b),
    "cutoff": lambda x, a, b: np.sign(a - 0.3),
    "cutoff and curves": lambda x, a, b: np.sign(a) + np.sin(2 * x[0]) + x[1] ** 2 / 2,
    "stairs": lambda x, a, b: np.floor(a),
    "rings": lambda x, a, b: np.floor(np.hypot(x[0] + 3, x[1] + 3)),
    "lines": lambda x, a, b: a + x[0] ** 2,
}


def draw(shape, n, p, seed=0):
    """Give a frame, and the estimate of an oracle that knows the shape."""
    rng = np.random.default_rng(seed)
    x, (u, e) = rng.normal(size=(p, n)), rng.normal(size=(2, n))
    h = SHAPES[shape](x, *np.linalg.qr(rng.normal(size=(p, 2)))[0].T @ x)
    frame = pd.DataFrame(x.T).add_prefix("x").assign(d=h + u, y=3 * h + u + e)
    return frame, 1 + u @ e / (u @ u)


@pytest.fixture
def without(monkeypatch):
    def fit(frame):
        with monkeypatch.context() as patch:
            patch.setattr(network_search, "first_indices", lambda *_: None)
            return orthoreg.plr(FORMULA, frame).fit()

    return fit


@pytest.mark.parametrize(
    ("shape", "n", "p"),
    [
        ("quadrants", 1200, 25),
        ("cutoff", 700, 25),
        ("cutoff and curves", 700, 25),
        ("stairs", 700, 12),
    ],
)
@pytest.mark.slow
def test_they_remove_most_of_the_bias(shape, n, p, without):
    frame, oracle = draw(shape, n, p)
    fit = orthoreg.plr(FORMULA, frame).fit()
    assert abs(fit.params.d - oracle) < fit.bse.d
    assert abs(fit.params.d - oracle) < abs(without(frame).params.d - oracle) / 2


@pytest.mark.slow
def test_stairs_in_a_distance_are_mostly_found():
    biases = []
    for seed in range(3):
        frame, oracle = draw("rings", 700, 6, seed)
        fit = orthoreg.plr(FORMULA, frame).fit()
        biases.append(abs(fit.params.d - oracle) / fit.bse.d)
    assert np.median(biases) < 1  # a draw that misses them has 2


@pytest.mark.parametrize("p", [10, 150])
@pytest.mark.slow
def test_lines_in_many_controls_get_none(p, without):
    frame, _ = draw("lines", 700, p)
    assert orthoreg.plr(FORMULA, frame).fit().params.equals(without(frame).params)


@pytest.mark.slow
def test_noise_gets_none(monkeypatch):
    found, first = [], network_search.first_indices
    monkeypatch.setattr(
        network_search, "first_indices", lambda *x: found.append(first(*x))
    )
    monkeypatch.setattr(auto, "screen", lambda *x: (True, screen(*x)[1]))
    for seed in range(5):
        frame = draw("lines", 800, 40, seed)[0]
        d, y = np.random.default_rng(100 + seed).normal(size=(2, 800))
        orthoreg.plr(FORMULA, frame.assign(d=d, y=y)).fit(n_rep=1)
    assert len(found) >= 5 and all(one is None for one in found)


@pytest.mark.slow
def test_such_a_fit_is_steady_and_can_be_saved(tmp_path):
    moves = []
    for seed in (2, 1, 0):  # training magnifies rounding, so one draw is no test
        frame, _ = draw("quadrants", 500, 8, seed)
        other = frame.sample(frac=1, random_state=0).eval("x0 = 5 + 100 * x0")
        fit, again = (orthoreg.plr(FORMULA, rows).fit() for rows in (frame, other))
        moves.append(abs(fit.params.d - again.params.d) / fit.bse.d)
    assert np.median(moves) < 0.15
    new = draw("quadrants", 500, 8)[0].query("abs(d) < 2")
    fit.save(tmp_path / "fit")
    loaded = type(fit).load(tmp_path / "fit")
    np.testing.assert_allclose(loaded.predict(new), fit.predict(new))


def test_the_screen_sees_a_bend_that_is_spread_over_all_the_controls():
    found = []
    for seed in range(10):
        frame, _ = draw("quadrants", 500, 25, seed)
        x, targets = frame.filter(like="x").to_numpy(), frame[["y", "d"]].to_numpy()
        lines = np.c_[np.ones(len(x)), x]
        fitted = lines @ np.linalg.lstsq(lines, targets, rcond=None)[0]
        found.append(screen(Block.of(x, targets), fitted, 1)[0])
    assert all(found)
