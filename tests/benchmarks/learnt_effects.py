"""Learnt effects on ACIC 2016, beside causal forests and BART; and on a million rows.

    python tests/benchmarks/learnt_effects.py FOLDER --instances 11
    python tests/benchmarks/learnt_effects.py FOLDER --million

Errors are on the fit's own rows, in standard deviations of the outcome. Seconds are CPU
time on one thread, the first stage included. The peers need econml, and an Rscript with
grf and dbarts; each has its defaults, and BART gets grf's propensity as a control.
"""

import argparse
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from average_effects import acic
from harness import FORMULA, peak_gb, print_table
from threadpoolctl import threadpool_limits

import orthoreg

_R = """
file <- commandArgs(TRUE)[1]; rows <- as.matrix(read.csv(file)); set.seed(0)
y <- rows[, 1]; d <- rows[, 2]; x <- rows[, -(1:2)]
seconds <- system.time({
  forest <- grf::causal_forest(x, y, d, num.threads = 1)
  p <- predict(forest, estimate.variance = TRUE, num.threads = 1)
})[[1]]
half <- 1.96 * sqrt(p$variance.estimates)
grf <- cbind(p$predictions, p$predictions - half, p$predictions + half, seconds)
x <- cbind(x, m = forest$W.hat)
seconds <- system.time(
  fit <- dbarts::bart(cbind(x, d), y, cbind(x, d = 1 - d), verbose = FALSE)
)[[1]]
draws <- t(fit$yhat.train - fit$yhat.test) * (2 * d - 1)
bart <- cbind(rowMeans(draws), t(apply(draws, 1, quantile, c(0.025, 0.975))), seconds)
write.csv(cbind(grf, bart), file, row.names = FALSE)
"""


def ours(frame):
    start = time.process_time()
    table = orthoreg.irm(FORMULA, frame).fit().heterogeneity().effect()
    ends = table[["effect", "ci_lower", "ci_upper"]].to_numpy().T
    return *ends, time.process_time() - start


def peers(frame):
    from econml.dml import CausalForestDML

    x = pd.get_dummies(frame.drop(columns=["y", "d"]), dtype=float)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "rows.csv"
        frame[["y", "d"]].astype(float).join(x).to_csv(file, index=False)
        subprocess.run(["Rscript", "-e", _R, file], check=True)
        grf, bart = np.split(pd.read_csv(file).to_numpy().T, 2)
    start = time.process_time()
    forest = CausalForestDML(discrete_treatment=True, n_jobs=1, random_state=0)
    forest.fit(frame.y, frame.d, X=x)
    econml = forest.effect(x), *forest.effect_interval(x), time.process_time() - start
    return {"grf": grf, "BART": bart, "CausalForestDML": econml}


def on_acic(options):
    truths = pd.read_parquet(options.folder / "acic2016" / "effects.parquet")
    truths = {f"{x}.2": rows["effect"] for x, rows in truths.groupby("setting")}
    cases = [case for case in acic(options.folder) if case[0] in truths]
    places = np.linspace(0, len(cases) - 1, options.instances or len(cases)).round()
    rows = []
    for name, frame, *_ in (cases[int(i)] for i in places):
        truth = truths[name].to_numpy()
        found = {"orthoreg": ours(frame)} | ({} if options.no_peer else peers(frame))
        for method, (effect, lower, upper, seconds) in found.items():
            error = np.sqrt(np.mean((effect - truth) ** 2)) / frame.y.std()
            covers = np.mean((lower <= truth) & (truth <= upper))
            width = np.mean(upper - lower) / frame.y.std()
            rows.append((method, error, covers, width, np.mean(seconds)))
    columns = ["method", "RMSE", "covers", "width", "seconds"]
    table = pd.DataFrame(rows, columns=columns).groupby("method", sort=False).mean()
    return table.reset_index().to_dict("records")


def million():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 10**6))
    d = 1.0 * (x[0] / 2 + rng.logistic(size=10**6) > 0)
    y = d * (x[1] > 0) * (1 + x[2]) + np.sin(2 * x[:3]).sum(axis=0)
    frame = pd.DataFrame(x.T, copy=False).add_prefix("x")
    frame = frame.assign(y=y + rng.normal(size=10**6), d=d)
    times = [time.process_time()]
    fit = orthoreg.irm(FORMULA, frame).fit()
    times.append(time.process_time())
    effects = fit.heterogeneity()
    times.append(time.process_time())
    effects.effect()
    times.append(time.process_time())
    effects.policy(0.5, depth=2)
    times.append(time.process_time())
    peak = peak_gb()

    sku = np.repeat(np.arange(10_000), 100)
    price = rng.lognormal(0, 0.15, len(sku))
    units = price ** rng.normal(-2, 0.5, 10_000)[sku] * rng.lognormal(0, 0.4, len(sku))
    frame = pd.DataFrame({"sku": sku, "price": price, "units": units, "x": x[0]})
    formula = "np.log(units) ~ treat(np.log(price)):C(sku) + nuisance(x)"
    times.append(time.process_time())
    fit = orthoreg.plr(formula, frame).fit()
    times.append(time.process_time())
    fit.optimize(frame[::100], price="price", cost=0.5)
    times.append(time.process_time())
    steps = "irm", "heterogeneity", "effect", "policy", "", "10,000 slopes", "optimize"
    found = {x: y for x, y in zip(steps, np.diff(times), strict=True) if x}
    return [found | {"peak GB of the first four": peak}]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of the data")
    parser.add_argument("--instances", type=int, help="so many, evenly spread")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--million", action="store_true", help="in place of ACIC")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    threadpool_limits(1)
    print_table(million() if options.million else on_acic(options))


if __name__ == "__main__":
    main()
