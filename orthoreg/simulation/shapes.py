"""Measure the fit with no options under confounding of many shapes."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from orthoreg._typing import Floats
from orthoreg.simulation import study
from orthoreg.simulation.designs import CONFOUNDING, EFFECT, NOISES, grid_data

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


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this study's options."""
    study.add_options(parser, runs=400)
    parser.add_argument("--rows", type=study.count, default=2000)
    parser.add_argument(
        "--designs", action="store_true", help="the harder designs, not the grid"
    )


def run(options: argparse.Namespace) -> None:
    """Print the table."""
    cells = [(shape, noise) for shape in CONFOUNDING for noise in (*NOISES, "binary")]
    if options.designs:
        cells = [(x, "binary" if x == "marriage" else "gaussian") for x in DESIGNS]
    settings = [
        {"shape": shape, "noise": noise, "n": options.rows, "grid": not options.designs}
        for shape, noise in cells
    ]
    runs = study.simulate(trial, settings, options)
    print(study.markdown(summarise(runs)))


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
    results, warned = study.quiet_fit(data, seed=seed)
    u = data.d - (special.expit(h - 1) if design["noise"] == "binary" else 0.8 * h)
    return {
        "error": results.params.iloc[0] - EFFECT,
        "std_err": results.bse.iloc[0],
        "warned": warned,
        "oracle_error": u @ (data.y - EFFECT * data.d - 2 * h) / (u @ u),
    }


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    """Give a row of text per cell."""
    rows = []
    for (shape, noise), cell in runs.groupby(["shape", "noise"], sort=False):
        rmse, oracle = np.sqrt((cell[["error", "oracle_error"]] ** 2).mean())
        # The oracle is unbiased, so subtracting it only removes the draws' noise.
        bias = (cell.error - cell.oracle_error).mean() / cell.std_err.mean()
        covers = cell.error.abs() <= study.Z_95 * cell.std_err
        rows.append(
            {
                "h": shape,
                "Noise": noise,
                "Covers": f"{covers.mean():.3f}",
                "RMSE ratio": f"{rmse / oracle:.2f}",
                "Bias": f"{bias:.2f}",
                "Warns": f"{cell.warned.mean():.3f}",
            }
        )
    return pd.DataFrame(rows)
