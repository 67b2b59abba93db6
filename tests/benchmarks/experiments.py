"""Coverage, variance and speed of irm's means, contrasts and further estimands.

    python tests/benchmarks/experiments.py coverage --runs 400

`coverage` has four outcomes, each with and without clusters that are assigned whole.
`variance` sets the default against Lin's regression. `speed` times ten million rows
beside pyfixest.
"""

import argparse
import resource
import time
import warnings
from functools import cache

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from harness import print_table
from scipy import special
from sklearn.dummy import DummyRegressor

import orthoreg
from orthoreg.simulation import monte_carlo

ROWS = {"observed": 2000, "orders": 2000, "conversion": 20_000, "revenue": 20_000}
CONTROLS = " ~ treat(d) + nuisance(x0, x1, x2)"


def draw(rng, design, rows, clustered):
    """Give a frame, and each row's mean outcome in the two arms."""
    g = np.arange(rows) // (rows // 200 if clustered else 1)
    x = rng.standard_normal((3, rows))
    x[0] = x[0][g]  # so that a cluster's chance of treatment may depend on it
    shock = 0.3 * clustered * rng.standard_normal(rows)[g]
    m = special.expit(0.8 * x[0] - 0.3) if design == "observed" else 0.4 + 0 * x[0]
    d = 1 * (rng.random(rows)[g] < m)
    frame = pd.DataFrame(x.T).add_prefix("x").assign(g=g, d=d, m=m, visits=1.0)
    index = 0.5 * x[0] + 0.5 * np.sin(2 * x[1]) + shock + np.c_[[0, 0.2]]
    own = d, np.arange(rows)
    if design == "observed":
        means = 4 + 2 * index + np.c_[[0, 1]] * (1 + 0.5 * x[0])
        y = means[own] + rng.standard_normal(rows)
    elif design == "orders":
        frame["visits"] = rng.poisson(np.exp(1 + 0.4 * x[1]))
        means = frame["visits"].to_numpy() * special.expit(index - 1)
        y = rng.binomial(frame["visits"], special.expit(index - 1)[own])
    elif design == "conversion":
        means = special.expit(index - 4.9)
        y = 1 * (rng.random(rows) < means[own])
    else:  # a tenth buy, for a lognormal amount with σ = 1.5
        chance = special.expit(index - 2.4)
        means = chance * np.exp(1.5**2 / 2)
        y = (rng.random(rows) < chance[own]) * rng.lognormal(0, 1.5, rows)
    return frame.assign(y=y), means


@cache
def truth(design, clustered, estimand):
    """Give the arms' means, from many more rows."""
    totals = 0
    for seed in range(400):
        frame, means = draw(np.random.default_rng(seed), design, 20_000, clustered)
        m = frame["m"].to_numpy()
        q = {"ate": 1 + 0 * m, "atu": 1 - m, "overlap": m * (1 - m)}[estimand]
        totals += np.r_[means @ q, frame["visits"] @ q]
    return totals[:2] / totals[2]


def coverage(seed, design, clustered):
    warnings.simplefilter("ignore")
    frame = draw(np.random.default_rng(seed), design, ROWS[design], clustered)[0]
    formula = ("ratio(y, visits)" if design == "orders" else "y") + CONTROLS
    options = {"cluster": "g" if clustered else None}
    options["propensity"] = None if design == "observed" else 0.4
    found = {}

    def check(name, results, value, row=0):
        low, high = results.conf_int().to_numpy()[row]
        found[name] = low <= value <= high

    for estimand in ("atu", "overlap") * (design == "observed") + ("ate",):
        fit = orthoreg.irm(formula, frame, estimand=estimand, **options).fit()
        low, high = truth(design, clustered, estimand)
        check(estimand, fit, high - low)
    check("reference", fit.means(), low)
    check("treated", fit.means(), high, 1)
    check("lift", fit.contrast("lift"), high / low - 1)
    if design in ("conversion", "orders"):
        odds = np.exp(special.logit(high) - special.logit(low))
        check("odds", fit.contrast("odds"), odds)
    return found | {"warns": bool(fit.warnings)}


def variance(seed, rows, curved):
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    x, d = rng.standard_normal((5, rows)), 1 * (rng.random(rows) < 0.5)
    y = d * (1 + 0.5 * x[0]) + x[0] + 0.5 * x[1] + rng.standard_normal(rows)
    y += curved * (np.sin(2 * x[1]) + x[2] * x[3])
    frame = pd.DataFrame(x.T - x.mean(axis=1)).add_prefix("x").assign(y=y, d=d)
    model = orthoreg.irm("y ~ treat(d) + nuisance(...)", frame, propensity=0.5)
    useless = DummyRegressor(strategy="constant", constant=5.0)
    fits = {
        "default": model.fit(),
        "Lin": smf.ols("y ~ d * (x0 + x1 + x2 + x3 + x4)", frame).fit(),
        "useless": model.fit(learner=useless),
    }
    return {name: fit.params["d"] - 1 for name, fit in fits.items()}


def speed(rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{j}": rng.standard_normal(rows) for j in range(10)})
    controls, found = " + ".join(frame), []
    frame["d"] = 1 * (rng.random(rows) < 0.5)
    frame["y"] = frame["x0"] + 0.1 * frame["d"] + rng.standard_normal(rows)
    for outcome in ("linear", "curved"):
        frame["y"] += np.sin(2 * frame["x1"]) * (outcome == "curved")
        start = time.process_time()
        orthoreg.irm("y ~ treat(d) + nuisance(...)", frame, propensity=0.5).fit()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        seconds = time.process_time() - start
        found.append({"outcome": outcome, "seconds": seconds, "peak GB": peak})
    import pyfixest

    pyfixest.feols(f"y ~ d + {controls}", frame[:1000], vcov="hetero")  # it compiles
    start = time.process_time()
    pyfixest.feols(f"y ~ d + {controls}", frame, vcov="hetero")
    peer = time.process_time() - start
    return [row | {"over pyfixest's": row["seconds"] / peer} for row in found]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["coverage", "variance", "speed"])
    parser.add_argument("--designs", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rows", type=int, default=10_000_000, help="for speed")
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1)
    given = parser.parse_args()
    if given.study == "speed":
        return print_table(speed(given.rows))
    trial, keys, values = coverage, ["design", "clustered"], given.designs
    if given.study == "variance":
        trial, keys, values = variance, ["rows", "curved"], [500, 5000]
    settings = [dict(zip(keys, (x, y), strict=True)) for x in values for y in (0, 1)]
    runs = monte_carlo(trial, given.runs, settings, seed=given.seed, n_jobs=given.jobs)
    runs = runs.drop(columns="run").set_index(keys).astype(float)
    cells = runs.groupby(keys, sort=False)
    table = cells.mean()
    if given.study == "variance":  # the biases, in their own standard errors
        table = (table / cells.sem()).add_suffix(": bias")
        table["variance over Lin's"] = cells.var()["default"] / cells.var()["Lin"]
    return print_table(table.round(3).reset_index().to_dict("records"))


if __name__ == "__main__":
    main()
