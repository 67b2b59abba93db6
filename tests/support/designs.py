"""Surveys, counts, panels and cutoffs with known effects."""

import numpy as np
import pandas as pd
from scipy import special

NEVER = 9999


def _states(rng, count, periods, dates):
    """Give each state a lean that sets its people apart, and its date of adoption."""
    adopts = np.resize([*dates, NEVER, NEVER], count)
    lean = 0.3 * rng.standard_normal(count) + 0.5 * (adopts < NEVER)
    return adopts, lean, np.asarray(periods)


def _curve(x1, x2):
    return np.abs(x1) + 0.5 * np.sin(2 * x2)


def _frame(unit, year, adopts, anticipation=0, **columns):
    since = year - adopts[unit]
    effect = np.where(since >= 0, 1 + 0.2 * since, 0.5 * (since >= -anticipation))
    frame = pd.DataFrame({"unit": unit, "year": year, "law": 1 * (since >= 0)})
    return frame.assign(first=adopts[unit], effect=effect, **columns)


def survey(seed=0, states=50, size=40, periods=range(8), dates=(3, 4, 5), shock=0.1):
    """Draw other people each year. Trends are curved in who they are."""
    rng = np.random.default_rng(seed)
    adopts, lean, years = _states(rng, states, periods, dates)
    sizes = rng.poisson(size * rng.uniform(0.5, 1.5, states), (len(years), states))
    t, unit = np.divmod(np.repeat(np.arange(sizes.size), sizes.ravel()), states)
    x1, x2 = rng.standard_normal((2, len(t))) + lean[unit]
    own = {"x1": x1, "x2": x2, "x3": 1 * (rng.random(len(t)) < 0.4)}
    frame = _frame(unit, years[t], adopts, w=rng.uniform(0.5, 2, len(t)), **own)
    level = rng.standard_normal(states) + shock * rng.standard_normal(sizes.shape)
    y = level[t, unit] + x1 + 0.3 * years[t] * _curve(x1, x2) + frame["effect"]
    return frame.assign(y=y + rng.standard_normal(len(t)))


def panel(
    seed=0,
    states=50,
    size=10,
    periods=range(8),
    dates=(3, 4, 5),
    anticipation=0,
    rate=1,
):
    """Draw counties in states, with an amount `y` and a `count`.

    The law multiplies the count's mean by exp(effect / 4).
    """
    rng = np.random.default_rng(seed)
    adopts, lean, years = _states(rng, states, periods, dates)
    state = np.repeat(np.arange(states), size)
    x1, x2 = rng.standard_normal((2, len(state))) + lean[state]
    t, unit = np.indices((len(years), len(state))).reshape(2, -1)
    own = {"state": state[unit], "x1": x1[unit], "x2": x2[unit]}
    frame = _frame(unit, years[t], adopts[state], anticipation, **own)
    shocks = 0.1 * rng.standard_normal((len(years), states))[t, state[unit]]
    level, trend = (
        rng.standard_normal(len(state))[unit],
        years[t] * _curve(x1, x2)[unit],
    )
    noise = 0.5 * rng.standard_normal(len(t))
    frame["y"] = level + shocks + 0.3 * trend + frame["effect"] + noise
    frame["untreated"] = rate * np.exp(0.7 * level + shocks + 0.06 * trend)
    mean = frame["untreated"] * np.exp(frame["effect"] / 4)
    return frame.assign(
        count=rng.poisson(mean), w=rng.uniform(0.5, 2, len(state))[unit]
    )


def with_gaps(frame, seed=0, share=0.1):
    return frame[np.random.default_rng(seed + 1).random(len(frame)) > share]


def cutoff(seed=0, rows=2000, fuzzy=False, clusters=0):
    """Draw a jump of 1 at x = 0, with controls that matter in a curved way."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(-1, 1, rows), rng.standard_normal((4, rows))
    pull, g = rng.standard_normal(rows), rng.integers(max(clusters, 1), size=rows)
    d = x >= 0
    if fuzzy:
        d = rng.random(rows) < special.expit(3.5 * d - 1.75 + 0.5 * pull + 0.5 * z[0])
    y = d + x + 0.5 * x**2 + z[0] ** 2 + np.sin(2 * z[1]) + z[2] * z[3] + 0.5 * pull
    y += 0.3 * rng.standard_normal(clusters + 1)[g] * bool(clusters)
    return pd.DataFrame(z.T).add_prefix("z").assign(x=x, d=1 * d, y=y, g=g)
