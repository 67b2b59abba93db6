"""Coverage under the shapes of `shapes.py`, with weights, groups and other models.

    python tests/benchmarks/shape_settings.py --runs 100
    python tests/benchmarks/shape_settings.py --controls 200 --rows 1000

Bias is in standard deviations of the estimate, and so is the reported error.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
from harness import print_table
from other_shapes import LEFT_ASIDE, OTHER_SHAPES
from scipy import special
from shapes import SHAPES

import orthoreg
from orthoreg.simulation import monte_carlo

EFFECT, GROUP = 0.3, 5
EVERY = SHAPES | OTHER_SHAPES | LEFT_ASIDE
SLOPES = {
    "five": lambda rng, j: 1.0 * (j <= 5),
    "fading": lambda rng, j: 1 / j,
    "all": lambda rng, j: rng.standard_normal(len(j)),
    "curved": lambda rng, j: rng.standard_normal(len(j)),
}


def _sum_of(count, term):
    """Give a sum of so many terms, each in two controls that are shifted at random."""

    def shape(rng, x):
        both = x[rng.integers(len(x), size=(2, count))]
        return rng.standard_normal(count) @ term(
            *both + rng.normal(0, 0.7, (2, count, 1))
        )

    return shape


# Many small terms.
FAINT = {
    "curves": _sum_of(60, lambda a, b: np.sin(2 * a)),
    "products": _sum_of(400, np.multiply),
    "corners": _sum_of(60, lambda a, b: (a > 0) & (b > 0)),
    "neurons": lambda rng, x: (
        rng.standard_normal(30) @ (rng.standard_normal((30, len(x))) @ x).clip(0)
    ),
    "kinks": _sum_of(40, lambda a, b: abs(a)),
    "gates": _sum_of(40, lambda a, b: a * (b > 0)),
    "ratios": _sum_of(40, lambda a, b: a / (1 + b**2)),
    "hills": _sum_of(40, lambda a, b: np.exp(-(a**2 + b**2) / 2)),
}


def _many(name, controls, rng, n):
    """Give many controls, each correlated with the next, and a sum of many terms."""
    x = rng.standard_normal((controls + 1, n))
    x = (x[1:] + x[:-1] / 2) / 1.25**0.5
    if name in FAINT:
        return x, (h := FAINT[name](rng, x)) / h.std()
    h = SLOPES[name](rng, np.arange(1, controls + 1)) @ x
    return x, h / h.std() + 0.4 * x[0] ** 2 * (name == "curved")


def _formula(frame, more=""):
    controls = ", ".join(frame.filter(regex=r"^x\d"))
    return f"y ~ treat(d) + nuisance({controls}){more}"


def _rows(rng, shape, n, copies=1):
    """Give controls and h, each shared by so many rows, and groups of `GROUP` rows."""
    x, h = (np.repeat(v, copies, axis=-1) for v in shape(rng, n // copies))
    frame = pd.DataFrame(x.T).add_prefix("x")
    return frame.assign(g=np.arange(len(h)) // GROUP), h - h.mean()


def _shock(rng, frame):
    return rng.standard_normal(len(frame))[frame["g"]]


def _amount(rng, frame, h, to_d=0.0, to_y=0.0):
    d = 0.8 * h + to_d + rng.standard_normal(len(h))
    return frame.assign(d=d, y=EFFECT * d + 2 * h + to_y + rng.standard_normal(len(h)))


def _chance(h):
    return special.expit(h - 0.5).clip(0.05, 0.95)


def amount(rng, shape, n):
    frame = _amount(rng, *_rows(rng, shape, n))
    return orthoreg.plr(_formula(frame), frame)


def cancelling(rng, shape, n):
    """The confounding offsets the effect, so that the controls do not predict y."""
    frame, h = _rows(rng, shape, n)
    d = 0.8 * h + rng.standard_normal(n)
    y = EFFECT * (d - 0.8 * h + rng.standard_normal(n) / 2.5)
    return orthoreg.plr(_formula(frame), frame.assign(d=d, y=y))


def arms(rng, shape, n):
    frame, h = _rows(rng, shape, n)
    d = 1 * (rng.random(n) < _chance(h))
    y = EFFECT * d + 2 * h + rng.standard_normal(n)
    return orthoreg.irm(_formula(frame), frame.assign(d=d, y=y))


def weights(rng, shape, n):
    frame = _amount(rng, *_rows(rng, shape, n)).assign(w=rng.lognormal(0, 0.6, n))
    return orthoreg.plr(_formula(frame), frame, weights="w")


def clusters(rng, shape, n, copies=1):
    frame, h = _rows(rng, shape, n, copies)
    frame = _amount(rng, frame, h, 0.6 * _shock(rng, frame), 0.6 * _shock(rng, frame))
    return orthoreg.plr(_formula(frame), frame, cluster="g")


def cluster_controls(rng, shape, n):
    return clusters(rng, shape, n, GROUP)


def assigned_clusters(rng, shape, n):
    frame, h = _rows(rng, shape, n, GROUP)
    d = 1 * (rng.random(n)[frame["g"]] < _chance(h))
    y = EFFECT * d + 2 * h + 0.6 * _shock(rng, frame) + rng.standard_normal(n)
    return orthoreg.irm(_formula(frame), frame.assign(d=d, y=y), cluster="g")


def fixed_effects(rng, shape, n):
    frame, h = _rows(rng, shape, n)
    frame = _amount(rng, frame, h, effects := _shock(rng, frame), effects)
    return orthoreg.plr(_formula(frame, " + absorb(g)"), frame, cluster="g")


def instrument(rng, shape, n):
    frame, h = _rows(rng, shape, n)
    z, both = 0.8 * h + rng.standard_normal(n), rng.standard_normal(n) / 2
    frame = _amount(rng, frame.assign(z=z), h, z + both, both)
    return orthoreg.plr(_formula(frame, " + instrument(z)"), frame)


def poisson(rng, shape, n):
    frame, h = _rows(rng, shape, n)
    d = 0.8 * h + rng.standard_normal(n)
    y = rng.poisson(np.exp(1 + EFFECT * d + h / 2))
    return orthoreg.plr(_formula(frame), frame.assign(d=d, y=y), family="poisson")


def logit(rng, shape, n):
    frame, h = _rows(rng, shape, n)
    d = 0.8 * h + rng.standard_normal(n)
    y = 1 * (rng.random(n) < special.expit(EFFECT * d + h))
    return orthoreg.plr(_formula(frame), frame.assign(d=d, y=y), family="binomial")


def did(rng, shape, n):
    frame, h = _rows(rng, shape, 2 * n, 2)
    unit, t = np.divmod(np.arange(2 * n), 2)
    d = t * (rng.random(n)[unit] < _chance(h))
    y = EFFECT * d + (1 + 2 * t) * h + rng.standard_normal(2 * n) * 0.5**0.5
    frame = frame.assign(unit=unit, t=t, d=d, y=y)
    return orthoreg.did(_formula(frame), frame, panel=("unit", "t"))


_ALL = weights, clusters, cluster_controls, assigned_clusters, fixed_effects
_ALL = amount, cancelling, arms, *_ALL, instrument, poisson, logit, did
SETTINGS = {one.__name__: one for one in _ALL}


def trial(seed, setting, shape, rows, controls):
    warnings.simplefilter("ignore")
    shape = partial(_many, shape, controls) if controls else EVERY[shape]
    model = SETTINGS[setting](np.random.default_rng(seed), shape, rows)
    fit = model.fit(progress=False)
    low, high = fit.conf_int().iloc[0]
    error = fit.params.iloc[0] - EFFECT
    return {"covers": low <= EFFECT <= high, "error": error, "bse": fit.bse.iloc[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=EVERY | SLOPES | FAINT)
    parser.add_argument(
        "--controls", type=int, default=0, help=f"for {[*SLOPES, *FAINT]}"
    )
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--rows", type=int, default=1500)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1)
    given = parser.parse_args()
    usual = SLOPES if given.controls else ["steps", "ripples", "map", "maxof"]
    size = {"rows": given.rows, "controls": given.controls}
    settings = [
        {"setting": setting, "shape": shape, **size}
        for setting in given.settings
        for shape in given.shapes or usual
    ]
    runs = monte_carlo(trial, given.runs, settings, seed=given.seed, n_jobs=given.jobs)
    cells = runs.groupby(["setting", "shape"], sort=False)
    mean, spread = cells[["covers", "error", "bse"]].mean(), cells["error"].std()
    table = {"covers": mean["covers"], "std dev": spread}
    table |= {"bias": mean["error"] / spread, "error": mean["bse"] / spread}
    print_table(pd.DataFrame(table).round(3).reset_index().to_dict("records"))


if __name__ == "__main__":
    main()
