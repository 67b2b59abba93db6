"""Learnt effects, rules and prices, in simulations whose truth is known.

    python tests/benchmarks/targeting.py nie_wager FOLDER
    python tests/benchmarks/targeting.py constant  # or rules, or prices

The fits have no options. FOLDER has Nie and Wager's own figures, in nie_wager.csv.
"""

import argparse
import itertools
import warnings
from pathlib import Path

import nie_wager
import numpy as np
import pandas as pd
from harness import FORMULA, print_table
from scipy import special

import orthoreg
from orthoreg.simulation import monte_carlo


def covers(table, truth):
    return np.mean((table["ci_lower"] <= truth) & (truth <= table["ci_upper"]))


def cell(seed, setup, n, d, sigma, best):
    """Give the squared error on new rows, over the best of their 17 methods'."""
    rng = np.random.default_rng([seed, n, d, int(2 * sigma)])
    frame, _ = nie_wager.draw(rng, setup, n, d, sigma)
    new, truth = nie_wager.draw(rng, setup, 1000, d, sigma)
    found = orthoreg.irm(FORMULA, frame).fit().heterogeneity().effect(new)
    error = np.mean((found["effect"] - truth) ** 2)
    return {"over the best": error / best, "covers": covers(found, truth)}


def constant(seed, model, clustered):
    """Fit 1,000 rows, with nonlinear confounding and an effect of 1 for all."""
    rng, group = np.random.default_rng(seed), np.arange(1000) // 10
    x, (u, e) = rng.normal(size=(6, 1000)), rng.normal(size=(2, 1000))
    if clustered:  # a control, and half of each noise's variance, are the cluster's
        x[0] = x[0, group]
        u, e = ((one + rng.normal(size=100)[group]) / np.sqrt(2) for one in (u, e))
    d = x[0] / 2 + np.sin(x[1]) / 2 + u
    d = 1.0 * (d > 0) if model == "irm" else d
    y = d + x[0] + np.sin(2 * x[1]) + x[2] * x[3] / 2 + e
    frame = pd.DataFrame(x.T).add_prefix("x").assign(y=y, d=d)
    options = {"cluster": group} if clustered else {}
    fit = getattr(orthoreg, model)(FORMULA, frame, **options).fit()
    effects = fit.heterogeneity()
    return {
        "squared error": np.mean((effects.effect()["effect"] - 1) ** 2),
        "the average's": (fit.params.iloc[0] - 1) ** 2,
        "rejects": effects.test()["pvalue"] < 0.05,
        "constant": not effects.importance.any(),
    }


EFFECTS = {  # the cost is 0.5
    "nothing to gain": lambda f: 0.5 + 0 * f.x0,
    "faint": lambda f: 0.5 + 0.2 * f.x0,
    "smooth": lambda f: 0.5 + f.x0 * special.expit(2 * f.x1),
    "segments": lambda f: 1.5 * ((f.x0 > 0.3) & f.region.isin(["north", "west"])),
}


def customers(rng, n):
    frame = pd.DataFrame(rng.normal(size=(n, 4))).add_prefix("x")
    return frame.assign(region=rng.choice(["east", "north", "south", "west"], n))


def rule(seed, effect, depth, budget):
    """Choose a rule on 2,000 rows, and value it on 20,000 others."""
    rng = np.random.default_rng(seed)
    frame, new = customers(rng, 2000), customers(rng, 20_000)
    d = 1 * (rng.random(2000) < special.expit(frame.x1 / 2))
    y = d * EFFECTS[effect](frame) + frame.x1 + frame.x2**2 / 2 + rng.normal(size=2000)
    effects = orthoreg.irm(FORMULA, frame.assign(y=y, d=d)).fit().heterogeneity()
    net, found = EFFECTS[effect](new) - 0.5, {}
    for name, options in {"free": {}, "tree": {"depth": depth}}.items():
        for limit in (None, budget):
            chosen = effects.policy(0.5, limit, **options)
            gain, key = (
                np.mean(chosen.predict(new) * net),
                name + ", budget" * bool(limit),
            )
            found[f"{key}: covers"] = covers(chosen.value.loc["rule"], gain)
            if limit is None:
                found[f"{key}: gain"] = gain
    return found | {"best gain": net.clip(0).mean()}


def prices(seed, design, products):
    """Price products from 40 weeks. The cost is half the price: the best for −2."""
    rng = np.random.default_rng(seed)
    sku, week = np.indices((products, 40)).reshape(2, -1)
    usual, size = rng.lognormal(1, 0.3, products), rng.normal(3, 0.7, products)
    slopes = {
        "nothing to gain": np.full(products, -2.0),
        "pooled": np.full(products, -2.5),
        "curve": np.full(products, -2.3),
        "by product, nothing to gain": np.full(products, -2.0),
        "by product": rng.normal(-2, 0.5, products),
        "by product, skewed": -0.8 - rng.gamma(2, 0.6, products),
        "by product, no cost": rng.normal(-1, 0.3, products),
        "counts by product": rng.normal(-2, 0.5, products),
    }[design]
    usual = np.full(products, 3.0) if design == "curve" else usual

    def log_mean(sku, price, x):
        change = np.log(price / usual[sku])
        return (
            size[sku] + x / 2 + slopes[sku] * change - (design == "curve") * change**2
        )

    x = rng.normal(size=len(sku))
    price = usual[sku] * np.exp(0.05 * x + 0.15 * rng.normal(size=len(sku)))
    index, counts = log_mean(sku, price, x), design.startswith("counts")
    noise = 0.4 * rng.normal(size=len(sku))
    units = rng.poisson(np.exp(index)) if counts else np.exp(index + noise)
    frame = pd.DataFrame({"sku": sku, "x": x, "price": price, "units": units})
    term = "treat(np.log(price))" + ":C(sku)" * ("by product" in design)
    term = "treat(np.log(price), I(np.log(price)**2))" if design == "curve" else term
    formula = (
        f"{'units' if counts else 'np.log(units)'} ~ {term} + nuisance(x) + absorb(sku)"
    )
    fit = orthoreg.plr(formula, frame, **{"family": "poisson"} if counts else {}).fit()
    rows = (
        frame[week == 0]
        .drop(columns="units")
        .assign(price=usual, cost=usual / 2, x=0.0)
    )
    rows["cost"] *= "no cost" not in design
    plan = fit.optimize(rows, price="price", cost="cost")
    before, after = (
        (p - rows.cost) @ np.exp(log_mean(rows.sku, p, 0))
        for p in (rows.price, plan.prices)
    )
    return {
        "covers": covers(plan.profit, after / before - 1),
        "true gain": after / before - 1,
        "estimate": plan.profit["change"],
        "at face value": plan.totals.loc["profit", "change"],
        "width": plan.profit["ci_upper"] - plan.profit["ci_lower"],
    }


def grid(**values):
    return [
        dict(zip(values, x, strict=True)) for x in itertools.product(*values.values())
    ]


def quiet(seed, study, **setting):
    warnings.simplefilter("ignore")
    return STUDIES[study][0](seed, **setting)


PLANS = grid(design=["nothing to gain", "pooled", "curve"], products=[20])
PLANS += grid(
    design=[
        "by product, nothing to gain",
        "by product",
        "by product, skewed",
        "by product, no cost",
        "counts by product",
    ],
    products=[20, 500],
)
STUDIES = {  # the trial, its settings, and the runs of each
    "nie_wager": (cell, None, 10),
    "constant": (constant, grid(model=["irm", "plr"], clustered=[False, True]), 400),
    "rules": (rule, grid(effect=EFFECTS, depth=[2], budget=[0.15]), 200),
    "prices": (prices, PLANS, 200),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("folder", type=Path, nargs="?", help="of the data")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1)
    given = parser.parse_args()
    _, settings, count = STUDIES[given.study]
    if settings is None:
        cells = pd.read_csv(given.folder / "nie_wager.csv").drop(columns="r_kernel")
        settings = cells.to_dict("records")
    each = [{"study": given.study} | setting for setting in settings]
    runs = monte_carlo(
        quiet, given.runs or count, each, seed=given.seed, n_jobs=given.jobs
    )
    table = (
        runs.drop(columns=["run", "study"])
        .groupby(list(settings[0]), sort=False)
        .mean()
    )
    if given.study == "constant":
        errors = table.pop("squared error") / table.pop("the average's")
        table["RMSE over the average's"] = errors**0.5
    if given.study == "nie_wager":  # its ratios get geometric means
        table["over the best"] = np.log(table["over the best"])
        table = table.groupby("setup").mean()
        table.loc["all"] = table.mean()
        table["over the best"] = np.exp(table["over the best"])
    print_table(table.round(4).reset_index().to_dict("records"))


if __name__ == "__main__":
    main()
