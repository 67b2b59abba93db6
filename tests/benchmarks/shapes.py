"""Coverage of the default under many shapes of confounding, beside DoubleML's error.

    python tests/benchmarks/shapes.py --rows 500 2000 --runs 200

With ten controls, y = 3d + 2h(x) + ε. For plr, d = 0.8·h(x) + N(0, 1). For irm, d is 1
with the chance expit(h − 1), kept within .05 to .95. The oracle knows h. Bias, RMSE and
width are in the oracle's standard errors. The peer is DoubleML with LightGBM.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from average_effects import doubleml
from harness import FORMULA, print_table
from other_shapes import LEFT_ASIDE, OTHER_SHAPES, normal, uniform
from scipy import special
from sklearn.preprocessing import scale

import orthoreg
from orthoreg.simulation import monte_carlo
from orthoreg.simulation.designs import CONFOUNDING, EFFECT
from orthoreg.simulation.shapes import DESIGNS


def _towns(rng, n):
    x, places = rng.random((10, n)), rng.random((2, 12, 1))
    bumps = np.exp(-((x[:2, None] - places) ** 2).sum(axis=0) / (2 * 0.08**2))
    return x, rng.choice([-2.0, 2.0], 12) @ bumps


GRID = {"linear": "linear", "sines": "wiggly", "exponential": "skewed"}
SHAPES = {name: normal(CONFOUNDING[key]) for name, key in GRID.items()} | DESIGNS
SHAPES |= {
    "map": _towns,
    "checker": uniform(lambda x: np.sign(np.sin(3 * np.pi * x[:2]).prod(axis=0))),
    "maxof": normal(lambda x: 1.5 * x[:5].max(axis=0)),
}


VARIANTS = {
    "plain": "as above",
    "lines": "h has lines in the last five controls too",
    "reversed": "d has 2h, or 2.5h in its log odds, and y has 0.8h",
    "faint": "y has 0.8h",
    "varying": "the effect grows by 1.5h; for irm",
    "skewed": "ε is lognormal",
    "wide": "190 more controls are noise",
    "turned": "the controls are rotated at random",
}


def draw(seed, shape, model, rows, variant="plain"):
    """Give a frame, and the oracle's error and standard error."""
    rng = np.random.default_rng(seed)
    x, h = (SHAPES | OTHER_SHAPES | LEFT_ASIDE)[shape](rng, rows)
    if variant == "lines":
        h = h + np.array([1, -1, 1, 0.5, -0.5]) @ scale(x[-5:], axis=1)
    in_d, in_y = {"reversed": (2, 0.8), "faint": (0.8, 0.8)}.get(variant, (0.8, 2))
    if model == "plr":
        noise = rng.standard_normal(rows)
        d, weights = in_d * h + noise, noise / (noise @ noise)
    else:
        m = special.expit(in_d / 0.8 * h - 1).clip(0.05, 0.95)
        d = 1.0 * (rng.random(rows) < m)
        weights = (d - m) / (m * (1 - m)) / rows
    e = rng.uniform(-1, 1, rows) if shape in GRID else rng.standard_normal(rows)
    gaps = np.zeros(rows)  # the rows' effects, less the average one
    if variant == "varying":  # the sample's mean of h is not quite the population's
        gaps = 1.5 * (h - h.mean() + rng.normal(0, h.std() / np.sqrt(rows)))
    elif variant == "skewed":
        e = (np.exp(rng.standard_normal(rows)) - np.e**0.5) / (np.e**2 - np.e) ** 0.5
    elif variant == "wide":
        x = np.vstack([x, rng.standard_normal((190, rows))])
    elif variant == "turned":
        x = np.linalg.qr(rng.standard_normal((len(x), len(x))))[0] @ scale(x, axis=1)
    y = (EFFECT + gaps) * d + in_y * h + e
    frame = pd.DataFrame(x.T).add_prefix("x").assign(y=y, d=d)
    variance = weights @ weights * e.var() + gaps.var() / rows
    return frame, weights @ e + gaps.mean(), np.sqrt(variance)


def _peer(frame, model):
    if model == "irm":
        return doubleml(frame, "ate")[:2]
    import doubleml as dml
    from lightgbm import LGBMRegressor

    np.random.seed(0)  # noqa: NPY002  (its folds come from the global generator)
    learner = LGBMRegressor(verbose=-1, n_jobs=1)
    fit = dml.DoubleMLPLR(dml.DoubleMLData(frame, "y", "d"), learner, learner).fit()
    return fit.coef[0], fit.se[0]


def trial(seed, shape, model, rows, method, variant):
    warnings.simplefilter("ignore")
    frame, oracle, unit = draw(seed, shape, model, rows, variant)
    if method == "DoubleML":
        estimate, std_err = _peer(frame, model)
        half = 1.96 * std_err
    else:
        fit = getattr(orthoreg, model)(FORMULA, frame).fit(progress=False)
        estimate, half = fit.params.iloc[0], np.ptp(fit.conf_int().to_numpy()) / 2
    error = estimate - EFFECT
    return {
        "covers": abs(error) <= half,
        # The oracle is unbiased, so subtracting its error only removes noise.
        "bias": (error - oracle) / unit,
        "RMSE": (error / unit) ** 2,
        "width": half / 1.96 / unit,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    every = [*SHAPES, *OTHER_SHAPES, *LEFT_ASIDE]
    parser.add_argument("--shapes", nargs="+", choices=every, default=list(SHAPES))
    parser.add_argument("--others", action="store_true", help="eighty more")
    parser.add_argument("--aside", action="store_true", help="those left aside")
    parser.add_argument(
        "--variants", nargs="+", choices=VARIANTS, default=["plain"], help=str(VARIANTS)
    )
    parser.add_argument("--models", nargs="+", default=["plr", "irm"])
    parser.add_argument("--rows", nargs="+", type=int, default=[500])
    parser.add_argument(
        "--method", choices=["orthoreg", "DoubleML"], default="orthoreg"
    )
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--csv", type=Path, help="also write every run to this file")
    given = parser.parse_args()
    if "varying" in given.variants and "plr" in given.models:
        parser.error("plr does not estimate the mean of a varying effect")
    shapes = [*OTHER_SHAPES] * given.others + [*LEFT_ASIDE] * given.aside
    settings = [
        {
            "model": model,
            "rows": rows,
            "shape": shape,
            "method": given.method,
            "variant": variant,
        }
        for variant in given.variants
        for model in given.models
        for rows in given.rows
        for shape in shapes or given.shapes
    ]
    runs = monte_carlo(trial, given.runs, settings, seed=given.seed, n_jobs=given.jobs)
    if given.csv:
        runs.to_csv(given.csv, index=False)
    cells = runs.drop(columns="run").groupby(list(settings[0]), sort=False).mean()
    cells["RMSE"] **= 0.5
    print_table(cells.round(3).reset_index().to_dict("records"))


if __name__ == "__main__":
    main()
