"""Confounding of many shapes, for the fit with no options."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from orthoreg import plr
from orthoreg._typing import Floats
from orthoreg.simulation.designs import CONFOUNDING, EFFECT, FORMULA, NOISES, grid_data
from orthoreg.simulation.study import Setting, cross, measure, quiet_fit

_Draw = Callable[[np.random.Generator, int], tuple[Floats, Floats]]


@functools.cache
def _real(name: str) -> pd.DataFrame:
    from statsmodels import datasets

    return getattr(datasets, name).load_pandas().data


def _health(rng: np.random.Generator, n: int) -> tuple[Floats, Floats]:
    x = _real("randhie").sample(n, replace=True, random_state=rng)
    h = np.log1p(x.mdvis) + (x.disea > 12) * x.idp + np.cos(x.lpi) * x.lncoins / 4
    return x.to_numpy(float).T, h.to_numpy()


def _marriage(rng: np.random.Generator, n: int) -> tuple[Floats, Floats]:
    x = _real("fair").sample(n, replace=True, random_state=rng)
    h = ((x.age - 30) / 8) ** 2 + (x.educ >= 16) * (x.children > 0)
    h += np.log(x.yrs_married) * x.religious / 4
    return x.to_numpy(float).T, h.to_numpy()


def _skewed(rng: np.random.Generator, n: int) -> tuple[Floats, Floats]:
    x = np.exp(rng.standard_normal((10, n)) + rng.standard_normal(n) / 2)
    return x, np.log(x[0]) + np.sqrt(x[1]) + 2 * x[2] / (x[2] + x[3])


def _normal(h: Callable[[Floats], Floats]) -> _Draw:
    def draw(rng: np.random.Generator, n: int) -> tuple[Floats, Floats]:
        x = rng.standard_normal((10, n))
        return x, h(x)

    return draw


# Each gives the controls, a row each, and the confounding h.
DESIGNS: dict[str, _Draw] = {
    "health": _health,
    "marriage": _marriage,
    "steps": _normal(lambda x: np.round(x[0]) + 1.5 * (x[1] > 1) - (abs(x[2]) < 0.5)),
    "skewed": _skewed,
    "deep": _normal(
        lambda x: 3.0 * (x[:4] > -0.5).all(axis=0) + x[4] * x[5] * (x[6] > 0)
    ),
    "ridges": _normal(lambda x: np.tanh(x[:5].sum(axis=0)) + np.maximum(x[5], x[6])),
    "ripples": _normal(lambda x: 1.5 * np.sin(2 * np.sqrt((x[:3] ** 2).sum(axis=0)))),
}


def settings(n: int, harder: bool) -> list[Setting]:
    """List the grid of `grid_data`, or the harder designs."""
    if not harder:
        return cross(shape=CONFOUNDING, noise=[*NOISES, "binary"], n=[n], grid=[True])
    noises = dict.fromkeys(DESIGNS, "gaussian") | {"marriage": "binary"}
    return [{"shape": x, "noise": noises[x], "n": n, "grid": False} for x in DESIGNS]


def _draw(
    seed: int, shape: str, noise: str, n: int, grid: bool
) -> tuple[pd.DataFrame, Floats]:
    """Give the data and h, where d's mean is 0.8h or expit(h − 1), and y's 3d + 2h."""
    if grid:
        data = grid_data(shape, noise, n=n, seed=seed)
        return data, CONFOUNDING[shape](data.to_numpy().T[2:])
    rng = np.random.default_rng(seed)
    x, h = DESIGNS[shape](rng, n)
    d = 0.8 * h + rng.standard_normal(n)
    if noise == "binary":
        d = 1.0 * (rng.random(n) < special.expit(h - 1))
    y = EFFECT * d + 2 * h + rng.standard_normal(n)
    return pd.DataFrame(x.T).add_prefix("x").assign(y=y, d=d), h


def trial(seed: int, **design: Any) -> dict[str, Any]:
    """Fit one draw with no options, and with the true nuisances."""
    data, h = _draw(seed, **design)
    found = measure(quiet_fit(plr(FORMULA, data), seed=seed), EFFECT)
    u = data.d - (special.expit(h - 1) if design["noise"] == "binary" else 0.8 * h)
    oracle = u @ (data.y - EFFECT * data.d - 2 * h) / (u @ u)
    # The oracle is unbiased, so subtracting its error only removes the draws' noise.
    bias = (found["error"] - oracle) / found["std_err"]
    return found | {"oracle_error": oracle, "bias / std err": bias}
