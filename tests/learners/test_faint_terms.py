"""Confounding that is spread over many terms, each too faint for the search."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, special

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


def test_a_panels_units_get_no_trends_that_would_hide_their_clusters():
    rng, (state, year) = np.random.default_rng(0), np.divmod(np.arange(960), 24)
    d = 1.0 * (year >= rng.integers(5, 32, 40)[state])
    e = signal.lfilter([0.3], [1, -0.8], rng.normal(size=(40, 24))).ravel()
    income = year / 8 + rng.normal(size=40)[state] + rng.normal(0, 0.1, 960)
    x, names = rng.normal(size=960), [f"s{j}" for j in state]
    y = d + np.sin(2 * x) + income / 2 + rng.normal(size=24)[year] + e
    frame = pd.DataFrame({"y": y, "d": d, "x": x, "income": income, "state": names})
    results = orthoreg.plr(
        "y ~ treat(d) + nuisance(...)", frame.assign(year=year)
    ).fit()
    text = " ".join(str(results.summary()).split())
    assert "clustered by state" in text
    assert "learnt by level" not in text
