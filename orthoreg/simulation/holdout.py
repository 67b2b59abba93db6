"""Designs whose folds hold out a range, an extreme value or a cell of the controls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.datasets import statecrime

from orthoreg import plr
from orthoreg.simulation.study import measure, quiet_fit

# A design gives its controls, their frame with d and the confounder g, and options.
Drawn = tuple[str, pd.DataFrame, dict[str, Any]]
LEARNERS = ["auto", "lasso", "ridge", "ols", "forest", "boosting", "stack"]


def _frame(rng: np.random.Generator, g: Any, **controls: Any) -> pd.DataFrame:
    return pd.DataFrame({"g": g, "d": g + rng.normal(size=len(g)), **controls})


def _trend(terms: str, rng: np.random.Generator) -> Drawn:
    t = np.arange(520)
    return terms, _frame(rng, 0.01 * t, t=t), {"cov_type": "HAC"}


def _years(rng: np.random.Generator) -> Drawn:
    year = np.repeat(np.arange(40), 20)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": "year"}}
    return "bs(year, df=12)", _frame(rng, 0.3 * year, year=year), options


def _sorted_file(rng: np.random.Generator) -> Drawn:
    x = np.sort(rng.normal(size=500))
    return "bs(x, df=6)", _frame(rng, 2 * x, x=x), {"folds": np.arange(500) // 100}


def _wild_value(rng: np.random.Generator) -> Drawn:
    x, other = rng.normal(size=(2, 1000))
    other[0] = 9999
    return "x, other", _frame(rng, x, x=x, other=other), {}


def _cells(binary: bool, rng: np.random.Generator) -> Drawn:
    cell = np.repeat(np.arange(300), 5)
    gdp, noise = rng.normal(size=(2, 300))[:, cell]
    x, d = rng.normal(size=len(cell)), gdp / 2 + noise
    columns = {"region": cell // 10, "year": cell % 10, "gdp": gdp, "x": x}
    frame = pd.DataFrame({"g": (x + gdp) / 2, "d": d > 0 if binary else d, **columns})
    return "x, gdp, C(region), C(year)", frame, {}


def _states(rng: np.random.Generator) -> Drawn:
    """The District of Columbia is far from the 50 states."""
    real = statecrime.load_pandas().data[["murder", "single", "poverty", "white"]]
    z = ((real - real.mean()) / real.std()).reset_index(drop=True)
    return "...", _frame(rng, z.murder + z.single / 2, **z), {}


DESIGNS: dict[str, Callable[[np.random.Generator], Drawn]] = {
    "spline trend, HAC": partial(_trend, "bs(t, df=8)"),
    "plain trend, HAC": partial(_trend, "t"),
    "spline of clustered years": _years,
    "given folds on a sorted file": _sorted_file,
    "one wild value": _wild_value,
    "amount set per cell": partial(_cells, False),
    "policy set per cell": partial(_cells, True),
    "51 states, one extreme": _states,
}


def trial(seed: int, design: str, learner: str) -> dict[str, Any]:
    """Fit one draw, whose true effect is 1. "OLS" is least squares on all rows."""
    rng = np.random.default_rng(seed)
    controls, frame, options = DESIGNS[design](rng)
    frame["y"] = frame["d"] + 2 * frame.pop("g") + rng.normal(size=len(frame))
    options |= (
        {"learner": "ols", "folds": 1} if learner == "OLS" else {"learner": learner}
    )
    model = plr(f"y ~ treat(d) + nuisance({controls})", frame)
    return measure(quiet_fit(model, **options), 1)
