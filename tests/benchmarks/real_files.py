"""Each real file: our time beside DoubleML's, and how far chance moves the estimate.

    python tests/benchmarks/real_files.py FOLDER

orthoreg gets no options. The peer is DoubleML with LightGBM's defaults, on the columns
that the formula names. Seconds are CPU time on one thread, from the frame to the fit.
The spread is the estimate's standard deviation over ten seeds and ten orders of the
rows, in its standard errors; of several effects, the largest.
"""

import argparse
import json
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from average_effects import acic, ihdp, published
from harness import print_table
from threadpoolctl import threadpool_limits

import orthoreg

DOTS = "y ~ treat(d) + nuisance(...)"


def cases(folder):
    """Yield a name, a frame, and the function that makes a model of such a frame."""

    def read(name):
        return pd.read_csv(folder / name)

    for name, case in json.loads((folder / "reference.json").read_text())[
        "cases"
    ].items():
        frame = read(case["file"])
        frame = frame.query(case["query"]) if "query" in case else frame
        yield name, frame, partial(orthoreg.plr, case["formula"])
    formula = "logmove ~ treat(np.log(price)) + nuisance(...)"
    yield "oj3, every column", read("oj3.csv.gz"), partial(orthoreg.plr, formula)
    studies = [("ACIC", next(acic(folder))), ("IHDP", next(ihdp(folder)))]
    studies += [(f"{x[0]}, {x[2]}", x) for x in published(folder) if x[3] > 0]
    for name, (_, frame, estimand, *_) in studies:
        formula = DOTS + " + instrument(z)" * (estimand == "late")
        yield name, frame, partial(orthoreg.irm, formula, estimand=estimand)
    frame = read("job_corps.csv.gz")
    frame = frame.iloc[:, 1:29].assign(y=frame["earny4"], d=frame["assignment"])
    yield "job corps", frame, partial(orthoreg.irm, DOTS)
    frame = read("school_finance.csv.gz")
    frame = frame.rename(columns={"outcome.test.score": "y", "treatment": "d"})
    model = partial(orthoreg.irm, DOTS, cluster="school", missing="indicate")
    yield "schools", frame, model
    formula = "primary2006 ~ treat(messages) + nuisance(...)"
    frame = read("social_pressure.csv.gz")
    yield "social pressure", frame, partial(orthoreg.irm, formula)
    frame = read("mpdta.csv.gz")
    frame["d"] = frame["first.treat"].between(1, frame["year"])
    formula, panel = "lemp ~ treat(d) + nuisance(lpop)", ("countyreal", "year")
    yield "mpdta", frame, partial(orthoreg.did, formula, panel=panel)
    formula = "Euros ~ treat(np.log(dist_km)) + absorb(Origin, Destination)"
    formula += " + nuisance(C(Product), Year)"
    model = partial(orthoreg.plr, formula, family="poisson", cluster="Origin")
    yield "trade", read("trade.csv.gz"), model
    frame = read("rd_senate.csv.gz")
    formula = "vote ~ treat(margin) + nuisance(presdemvoteshlag1, population, dopen)"
    yield "senate", frame, partial(orthoreg.plr, formula)


def doubleml(model):
    """Fit the peer's nearest model to our design. Absorbed effects become codes."""
    import doubleml as dml
    from lightgbm import LGBMClassifier, LGBMRegressor

    rows = model._source.design
    x = rows.control_columns(np.arange(len(rows.names.controls)))
    x = np.column_stack([x, *(factor.codes for factor in rows.absorbed)])
    z = rows.instrument if rows.names.instruments else None
    data = dml.DoubleMLData.from_arrays(x, rows.outcome, rows.treatment, z)
    mean, chance = (x(verbose=-1, n_jobs=1) for x in (LGBMRegressor, LGBMClassifier))
    if model._estimand.label == "IRM" and rows.treatment.shape[1] > 1:
        arms = rows.treatment @ np.arange(1, rows.treatment.shape[1] + 1)
        data = dml.DoubleMLData.from_arrays(x, rows.outcome, arms)
        return dml.DoubleMLAPOS(data, mean, chance, np.unique(arms).tolist()).fit()
    if model._estimand.label == "IRM":
        if z is None:
            return dml.DoubleMLIRM(data, mean, chance).fit()
        subgroups = {"always_takers": False, "never_takers": True}
        return dml.DoubleMLIIVM(data, mean, chance, chance, subgroups=subgroups).fit()
    if z is None:
        return dml.DoubleMLPLR(data, mean, mean).fit()
    return dml.DoubleMLPLIV(data, mean, mean, mean).fit()


def seconds(function, rounds):
    each = []
    for _ in range(rounds):
        start = time.process_time()
        function()
        each.append(time.process_time() - start)
    return min(each)


def measure(frame, build, options):
    fit = build(frame).fit()
    row = {"rows": len(frame), "estimate": fit.params.iloc[0], "error": fit.bse.iloc[0]}
    if count := options.draws:
        fits = [build(frame).fit(seed=seed) for seed in range(1, count)]
        orders = [frame.sample(frac=1, random_state=seed) for seed in range(count)]
        fits += [fit, *(build(rows).fit() for rows in orders)]
        spread = np.std([one.params for one in fits], axis=0, ddof=1)
        row["spread"] = np.max(spread / np.mean([one.bse for one in fits], axis=0))
    if rounds := options.rounds:
        row["seconds"] = seconds(lambda: build(frame).fit(), rounds)
        peer = seconds(partial(doubleml, build(frame)), rounds)
        row["over DoubleML's"] = row["seconds"] / peer
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of the data")
    parser.add_argument("--only", nargs="+", help="the starts of the cases' names")
    parser.add_argument("--draws", type=int, default=10, help="of seeds, and of orders")
    parser.add_argument("--rounds", type=int, default=2, help="of timing")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    threadpool_limits(1)
    print_table(
        [
            {"case": name} | measure(frame, build, options)
            for name, frame, build in cases(options.folder)
            if name.startswith(tuple(options.only or [""]))
        ]
    )


if __name__ == "__main__":
    main()
