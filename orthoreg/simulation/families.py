"""Counts and yes/no outcomes under nonlinear confounding."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from orthoreg import plr
from orthoreg._typing import Floats
from orthoreg.simulation.study import measure, quiet_fit

EFFECT = 0.5
_STORES, _WEEKS = 80, 60
_FORMULA = "y ~ treat(d) + nuisance(x0, x1, x2, x3, x4)"


def _confounded(rng: np.random.Generator, n: int) -> tuple[pd.DataFrame, Floats]:
    """Draw controls and a treatment, and the index less any constant."""
    x = rng.normal(size=(5, n))
    shared = np.sin(2 * x[0]) + np.abs(x[1]) - 0.8
    d = 0.6 * shared + 0.3 * x[2] + 0.7 * rng.normal(size=n)
    g = 0.6 * shared + 0.3 * np.tanh(x[2] * x[3]) - 0.2 * x[4]
    return pd.DataFrame(x.T).add_prefix("x").assign(d=d), EFFECT * d + g


def _sales(rng: np.random.Generator, size: int) -> tuple[pd.DataFrame, Floats]:
    """Draw overdispersed counts, 70% of them zero, with shocks to whole weeks."""
    store, week = np.divmod(np.arange(_STORES * _WEEKS * size), _WEEKS * size)
    frame, index = _confounded(rng, len(store))
    level = np.linspace(-0.8, 0.8, _STORES)[store]
    price, demand = 0.3 * rng.normal(size=(2, _WEEKS * size))[:, week]
    frame["d"] += 0.5 * level + price
    mean = np.exp(index + EFFECT * (0.5 * level + price) + level - 1.15)
    noise = np.exp(demand - 0.3**2 / 2) * rng.gamma(1.0, size=len(store))
    frame = frame.assign(y=rng.poisson(mean * noise), store=store, week=week)
    return frame, EFFECT * mean


def _choices(
    rng: np.random.Generator, nobs: int, constant: float, per_level: int = 0
) -> tuple[pd.DataFrame, Floats]:
    """Draw yes/no outcomes; with `per_level`, in groups with effects of their own."""
    frame, index = _confounded(rng, nobs)
    if per_level:
        frame["store"] = np.arange(nobs) // per_level
        level = 0.7 * rng.normal(size=nobs // per_level)[frame["store"]]
        frame["d"] += 0.5 * level
        index = index + (1 + 0.5 * EFFECT) * level
    mean = expit(index + constant)
    return frame.assign(y=1 * (rng.random(nobs) < mean)), EFFECT * mean * (1 - mean)


# Each draws a frame, at some multiple of its size, and its rows' marginal effects.
CASES: dict[str, Any] = {
    "poisson": _sales,
    "logit": lambda rng, size: _choices(rng, 3000 * size, 0.0),
    "rare": lambda rng, size: _choices(rng, 6000 * size, -3.45),
    "short-panel": lambda rng, size: _choices(rng, 4000 * size, 0.0, 10),
}


@functools.cache
def _true_margin(case: str) -> float:
    return float(CASES[case](np.random.default_rng(0), 200)[1].mean())


def trial(seed: int, case: str, learner: str) -> dict[str, Any]:
    """Fit one draw."""
    frame = CASES[case](np.random.default_rng(seed), 1)[0]
    model = plr(
        _FORMULA + " + absorb(store)" * ("store" in frame),
        frame,
        family="poisson" if case == "poisson" else "binomial",
        cluster="week" if "week" in frame else None,
    )
    results = quiet_fit(model, learner=learner)
    margin, truth = results.get_margeff(), _true_margin(case)
    low, high = margin.conf_int()[0]
    return measure(results, EFFECT) | {
        "margin_error": margin.margeff[0] - truth,
        "margin_std_err": margin.margeff_se[0],
        "margin_covers": low <= truth <= high,
    }
