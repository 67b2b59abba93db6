"""Confounding that is spread over many terms, each too faint for the search."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import orthoreg
from orthoreg.learners import adaptive

pytestmark = pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")


def pairs(rng, x):
    return ((x @ np.triu(rng.normal(size=(30, 30)), 1)) * x).sum(axis=1)


def curves(rng, x):
    return np.sin(2 * x + rng.uniform(0, 6, 30)).sum(axis=1)


def steps(rng, x):
    above = x[:, rng.integers(30, size=(2, 60))] > rng.normal(0, 0.7, (2, 60))
    return above.all(axis=1) @ rng.normal(size=60)


def fit(frame, h, rng, model=orthoreg.plr):
    h, n = (h - h.mean()) / h.std(), len(h)
    d = 0.6 * h + rng.normal(size=n)
    if model is orthoreg.irm:
        d = 1.0 * (rng.random(n) < special.expit(h).clip(0.05, 0.95))
    frame = frame.assign(d=d, y=d + 1.5 * h + rng.normal(size=n))
    return model("y ~ treat(d) + nuisance(...)", frame).fit(n_rep=1)


def spread(shape, n):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 30))
    return fit(pd.DataFrame(x).add_prefix("x"), shape(rng, x), rng)


@pytest.mark.parametrize(("shape", "n"), [(pairs, 900), (curves, 400)])
def test_they_are_fitted_together(shape, n, monkeypatch):
    monkeypatch.setattr(adaptive, "find_network", lambda *_: None)
    pooled = spread(shape, n)
    monkeypatch.setattr(adaptive, "with_faint_terms", lambda fit: (fit, 0.0))
    bias, before = (abs(x.params.item() - 1) for x in (pooled, spread(shape, n)))
    assert bias < min(2 * pooled.bse.item(), 0.6 * before)


def test_many_terms_just_past_the_bar_widen_the_interval(monkeypatch):
    monkeypatch.setattr(adaptive, "find_network", lambda *_: None)
    low, high = spread(steps, 2000).conf_int().iloc[0]
    assert low < 1 < high
    monkeypatch.setattr(adaptive, "unseen", lambda *_: 0.0)
    assert spread(steps, 2000).conf_int().iloc[0, 0] > 1


@pytest.mark.parametrize("model", [orthoreg.plr, orthoreg.irm])
def test_an_absorbed_labels_levels_keep_their_own_slopes(model):
    rng = np.random.default_rng(0)
    x, level = rng.normal(size=(1500, 4)), rng.integers(20, size=1500)
    frame = pd.DataFrame(x).add_prefix("x").assign(region=[f"r{j}" for j in level])
    results = fit(frame, (x * rng.normal(size=(20, 4))[level]).sum(axis=1), rng, model)
    assert "Absorbed: region" in str(results.summary())
    assert abs(results.params.item() - 1) < 2 * results.bse.item() < 0.3
