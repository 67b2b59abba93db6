"""Ordinary structures of the controls. Each gives a frame and options; θ is 1."""

import numpy as np
import pandas as pd
from scipy import special

import orthoreg

FORMULA = "y ~ treat(d) + nuisance(...)"


def _standard(h):
    return (h - h.mean()) / h.std()


def _columns(*parts):
    return pd.DataFrame(np.column_stack(parts)).add_prefix("x")


def confounded(rng, model, frame, h, draws=slice(None), shock=0.0):
    """Add d and y. Rows with the same entry of `draws` share a treatment."""
    h, n = _standard(h), len(frame)
    if model == "plr":
        d = 0.8 * h + rng.standard_normal(n)[draws]
    else:
        d = 1.0 * (rng.random(n)[draws] < special.expit(h - 0.5).clip(0.05, 0.95))
    return frame.assign(d=d, y=d + 2 * h + shock + rng.standard_normal(n))


def rivals(rng, model, n=1000):
    """Six prices follow one cost. It matters whether the first is under the second."""
    prices = np.exp(rng.normal(0, 0.4, (n, 1)) + rng.normal(0, 0.04, (n, 6)))
    h = (prices[:, 0] < prices[:, 1]) + 8 * abs(np.log(prices[:, 2] / prices[:, 3]))
    return confounded(rng, model, _columns(prices, rng.normal(size=(n, 3))), h), {}


def history(rng, model, n=1000):
    """Of 24 months' earnings, the last two show a dip."""
    steps = rng.normal(0, 0.1, (n, 24))
    earnings = rng.normal(size=(n, 1)) + steps.cumsum(axis=1)
    h = np.minimum(steps[:, -1] + steps[:, -2], 0) + 0.02 * earnings[:, 0]
    return confounded(rng, model, _columns(earnings), h), {}


def ratings(rng, model, n=1000):
    """Eight raters nearly agree. The first one's departure from the rest matters."""
    x = rng.normal(size=(n, 1)) + rng.normal(0, 0.15, (n, 8))
    h = np.cos(12 * (x[:, 0] - x.mean(axis=1)))
    return confounded(rng, model, _columns(x), h), {}


def states(rng, model, count=50, controls=12, size=30, curved=False):
    """The treatment, a shock and most controls are set for each state."""
    state = np.repeat(np.arange(count), size)
    x = rng.normal(size=(count, controls))
    h = x[:, 0] ** 2 + x[:, 1] if curved else x @ rng.normal(size=controls)
    frame = _columns(x[state], own := rng.normal(size=(len(state), 3)))
    shock = 0.8 * rng.normal(size=count)[state] + np.sin(2 * own[:, 0])
    frame = confounded(rng, model, frame.assign(state=state), h[state], state, shock)
    return frame, {"cluster": "state"}


def curved_states(rng, model):
    """The same, with a square in one of six controls."""
    return states(rng, model, controls=6, curved=True)


def counties(rng, model):
    """The same, with 300 clusters of five rows and 170 controls."""
    return states(rng, model, 300, 170, 5)


def cells(rng, model, n=1500):
    """Each cell of three labels has its own level."""
    codes = rng.integers([7, 5, 4], size=(n, 3))
    frame = _columns(codes).map("level {}".format).assign(z=rng.normal(size=n))
    return confounded(rng, model, frame, rng.normal(size=(7, 5, 4))[tuple(codes.T)]), {}


def slopes(rng, model, n=2500):
    """Each of 90 stores has its own level, and its own slope in one control."""
    store, x = rng.integers(90, size=n), rng.normal(size=(n, 4))
    level, slope = rng.normal(size=(2, 90))[:, store]
    frame = _columns(x).assign(store=[f"store {j}" for j in store])
    return confounded(rng, model, frame, level + slope * x[:, 0]), {}


def _by_level(rng, levels, n):
    level = rng.integers(levels, size=n)
    return level, pd.DataFrame({"level": [f"level {j}" for j in level]})


def sizes(rng, model, n=5000):
    """Each of 40 industries has its own slope in the log of a size."""
    (own, frame), x = _by_level(rng, 40, n), rng.lognormal(0, 1.5, n)
    h = rng.normal(size=40)[own] + rng.normal(0.6, 0.5, 40)[own] * np.log(x)
    return confounded(rng, model, frame.assign(size=x), h), {}


def limits(rng, model, n=5000):
    """Each of 30 states has its own limit on income."""
    (own, frame), x = _by_level(rng, 30, n), rng.lognormal(size=n)
    h = rng.normal(0, 0.5, 30)[own] + (x < rng.uniform(0.4, 2, 30)[own])
    return confounded(rng, model, frame.assign(income=x), h), {}


def norms(rng, model, n=3000):
    """What matters is a curve in a score's distance from the mean of its 60 schools."""
    own, frame = _by_level(rng, 60, n)
    frame["score"] = rng.normal(size=n) + 1.5 * rng.normal(size=60)[own]
    gap = frame.score - frame.groupby("level").score.transform("mean")
    h = rng.normal(0, 0.5, 60)[own] + np.tanh(2 * gap) - gap / 2
    return confounded(rng, model, frame, h), {}


def shocks(rng, model, n=3000):
    """Each of 40 states has its own shock in each of eight years."""
    state, year = rng.integers([40, 8], size=(n, 2)).T
    h = rng.normal(size=40)[state] + 0.6 * rng.normal(size=(40, 8))[state, year]
    frame = pd.DataFrame({"state": [f"state {j}" for j in state], "year": 2000 + year})
    return confounded(rng, model, frame, h), {}


def weekends(rng, model, stores=20, days=140):
    """Each store has its own weekend."""
    store, day = np.divmod(np.arange(stores * days), days)
    level, weekend = rng.normal(size=(2, stores))[:, store]
    dates = pd.date_range("2024-01-01", periods=days)[day]
    frame = pd.DataFrame({"store": [f"store {j}" for j in store], "date": dates})
    return confounded(rng, model, frame, level + weekend * (day % 7 >= 5)), {}


def seasons(rng, model, products=40, weeks=104):
    """Each product has its own season."""
    sku, week = np.divmod(np.arange(products * weeks), weeks)
    level, phase = rng.normal(size=products), rng.uniform(0, 2 * np.pi, products)
    h = level[sku] + np.sin(2 * np.pi * week / 52.18 + phase[sku])
    dates = pd.date_range("2024-01-01", periods=weeks, freq="7D")[week]
    return confounded(rng, model, pd.DataFrame({"sku": sku, "date": dates}), h), {}


def sixty(rng, model, n=60):
    """Sixty rows hold a product of two of five controls."""
    x = rng.normal(size=(n, 5))
    return confounded(rng, model, _columns(x), x[:, 0] * x[:, 1] + x[:, 2] / 2), {}


def thirty(rng, model):
    """The same, in thirty."""
    return sixty(rng, model, 30)


_ALL = rivals, history, ratings, states, curved_states, counties, cells, slopes
_CROSSED = sizes, limits, norms, shocks, weekends, seasons
STRUCTURES = {one.__name__: one for one in (*_ALL, *_CROSSED, sixty, thirty)}


def build(name, model, seed):
    frame, options = STRUCTURES[name](np.random.default_rng(seed), model)
    return getattr(orthoreg, model)(FORMULA, frame, **options)
