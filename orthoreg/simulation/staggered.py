"""Staggered adoption, under curved trends and in a panel of 50 states."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import signal, special

from orthoreg import did
from orthoreg.simulation.study import Setting, covers, cross, measure, quiet_fit

# The sizes of the cohorts among 50 states, and the spread of their noise's log scale.
_STATES = {
    "ten cohorts of 1 to 5": ((1, 2, 3, 4, 5) * 2, 0.0),
    "the same, unequal noise": ((1, 2, 3, 4, 5) * 2, 0.5),
    "ten single states": ((1,) * 10, 0.0),
    "three cohorts of 2, unequal noise": ((2, 2, 2), 0.5),
    "one state": ((1,), 0.0),
}


def settings(only: str | None) -> list[Setting]:
    """List the curved design with two learners, the panels of states, or both."""
    curved = cross(design=["curved"], learner=["auto", "ols"])
    states = cross(design=_STATES, learner=["auto"])
    return {"curved": curved, "states": states, None: curved + states}[only]


def staggered_data(n_units: int = 2000, seed: int = 0) -> pd.DataFrame:
    """Draw six years of units that adopt a law in 2003, 2004, 2005 or never.

    Both adoption and the trend of ``y`` are curved in ``x1``, ``x2`` and ``x3``. The
    law's ``effect`` is 1 at adoption, and grows by 0.5 a year.
    """
    rng = np.random.default_rng(seed)
    x1, x2, x3 = rng.normal(size=(3, n_units))
    curve = np.abs(x1) - 0.8 + np.tanh(x2) * np.tanh(x3)
    pull = np.outer(curve + 0.3 * x2, [1.0, 0.7, 0.4, 0.0]) + np.array([0, 0, 0, 0.7])
    chances = special.softmax(pull, axis=1).cumsum(axis=1)
    cohort = (rng.random((n_units, 1)) > chances).sum(axis=1)
    adopts = np.array([3, 4, 5, 99])[cohort]
    trend = np.outer(0.5 * curve + 0.2 * x2, np.arange(6))
    y = (x1 + cohort)[:, None] + trend + rng.normal(size=trend.shape)
    return _long(y, adopts, 0.5, x1=x1, x2=x2, x3=x3)


def states_data(design: str, seed: int) -> pd.DataFrame:
    """Draw 50 states over 20 years, with AR(1) noise and a trend in ``x1``."""
    rng, (sizes, spread) = np.random.default_rng(seed), _STATES[design]
    dates = np.repeat(rng.choice(np.arange(4, 18), len(sizes), replace=False), sizes)
    adopts = np.append(dates, np.full(50 - len(dates), 99))
    x1 = rng.normal(size=50) + 0.5 * (adopts < 99)
    noise = signal.lfilter([1], [1, -0.8], rng.normal(size=(50, 40)))[:, 20:]
    noise *= rng.lognormal(0, spread, (50, 1))
    return _long(noise + 0.2 * np.outer(x1, np.arange(20)), adopts, 0.1, x1=x1)


def _long(untreated: Any, adopts: Any, growth: float, **controls: Any) -> pd.DataFrame:
    unit, period = np.indices(untreated.shape).reshape(2, -1)
    since = period - adopts[unit]
    effect = (since >= 0) * (1 + growth * since)
    columns = {"unit": unit, "year": 2000 + period, "y": untreated.ravel() + effect}
    columns |= {"law": 1 * (since >= 0), "effect": effect}
    return pd.DataFrame(columns | {name: x[unit] for name, x in controls.items()})


def trial(seed: int, design: str, learner: str) -> dict[str, float]:
    """Fit one panel, and set its intervals against the treated rows' true effects."""
    curved = design == "curved"
    data = staggered_data(seed=seed) if curved else states_data(design, seed)
    controls = "x1, x2, x3" if curved else "x1"
    model = did(f"y ~ treat(law) + nuisance({controls})", data, panel=("unit", "year"))
    res = quiet_fit(model, learner=learner, folds=1 if learner == "ols" else 5)
    treated = data[data["law"] == 1]
    band = res.aggregate("event").simultaneous_conf_int(draws=4000)
    since = np.array([int(name[6:-1]) for name in band.index])
    path = (since >= 0) * (1 + (0.5 if curved else 0.1) * since)
    adopted = treated.groupby("unit")["year"].transform("min")
    by_cohort = treated["effect"].groupby(adopted).mean()
    return measure(res, treated["effect"].mean()) | {
        "cohorts cover": covers(res.aggregate("cohort").conf_int(), by_cohort).mean(),
        "band covers": covers(band, path).all(),
        "pre-trends rejected": res.test_pretrends().pvalue < 0.05,
    }
