"""Average effects on ACIC 2016, IHDP, the 401(k) data and job training.

    python tests/benchmarks/average_effects.py FOLDER

orthoreg gets no option but the estimand. The peer is DoubleML with LightGBM's defaults,
on the same instances in the same run. Seconds are CPU time on one thread, from the
frame to the fit.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import print_table
from threadpoolctl import threadpool_limits

import orthoreg

PENSION = ["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"]


def ours(frame, estimand):
    terms = "treat(d)" + " + instrument(z)" * (estimand == "late")
    res = orthoreg.irm(f"y ~ {terms} + nuisance(...)", frame, estimand=estimand).fit()
    warns = any(text.startswith("Overlap") for text in res.warnings)
    return res.params.iloc[0], res.bse.iloc[0], *res.conf_int().iloc[0], warns


def doubleml(frame, estimand):
    import doubleml as dml
    from lightgbm import LGBMClassifier, LGBMRegressor

    np.random.seed(0)  # noqa: NPY002  (its folds come from the global generator)
    frame = pd.get_dummies(frame, drop_first=True, dtype=float)
    learners = [x(verbose=-1, n_jobs=1) for x in (LGBMRegressor, LGBMClassifier)]
    if estimand == "late":
        data = dml.DoubleMLData(frame, "y", "d", z_cols="z")
        subgroups = {"always_takers": False, "never_takers": True}
        model = dml.DoubleMLIIVM(data, *learners, learners[1], subgroups=subgroups)
    else:
        score = {"ate": "ATE", "att": "ATTE"}[estimand]
        model = dml.DoubleMLIRM(
            dml.DoubleMLData(frame, "y", "d"), *learners, score=score
        )
    model.fit()
    return model.coef[0], model.se[0], *model.confint().iloc[0], np.nan


def acic(folder):
    """Yield each instance's name, rows, estimand, true effect and unit."""
    controls = pd.read_csv(folder / "acic2016/x.csv.gz")
    instances = pd.read_parquet(folder / "acic2016/instances.parquet")
    instances = instances.groupby(["setting", "rep"])
    for row in pd.read_csv(folder / "acic2016/truth.csv").itertuples():
        own = instances.get_group((row.setting, row.rep))
        frame = controls.assign(y=own["y"].to_numpy(), d=own["z"].to_numpy())
        yield f"{row.setting}.{row.rep}", frame, "att", row.satt, row.sd_y


def ihdp(folder):
    for rep, own in pd.read_parquet(folder / "ihdp.parquet").groupby("rep"):
        frame = own.filter(regex=r"^x\d+$").assign(y=own["y"], d=own["t"])
        yield rep, frame, "ate", (own["mu1"] - own["mu0"]).mean(), 1.0


def published(folder):
    """Yield studies whose "true effect" is a published estimate, or an experiment's."""
    plans = pd.read_csv(folder / "pension401k.csv.gz")
    frame = plans[PENSION].assign(y=plans["net_tfa"], d=plans["e401"])
    yield "401(k)", frame, "ate", 8146, 1.0
    yield "401(k)", frame.assign(d=plans["p401"], z=plans["e401"]), "late", 11471, 1.0
    jobs = pd.read_csv(folder / "lalonde.csv.gz").rename(
        columns={"re78": "y", "treat": "d"}
    )
    for source in ("cps", "psid"):
        frame = jobs[(jobs["d"] == 1) | (jobs["sample"] == source)].drop(
            columns="sample"
        )
        yield f"job training, {source}", frame, "att", 1794, 1.0
        yield f"job training, {source}", frame, "ate", np.nan, 1.0


def measure(cases, methods):
    rows = []
    for name, frame, estimand, truth, unit in cases:
        for method, function in methods.items():
            start = time.process_time()
            found = function(frame, estimand)
            seconds = time.process_time() - start
            rows.append([name, estimand, method, truth, unit, *found, seconds])
    columns = ["case", "estimand", "method", "reference", "unit", "estimate", "std_err"]
    return pd.DataFrame(rows, columns=[*columns, "lower", "upper", "warns", "seconds"])


def recorded(folder):
    """Give the answers of ACIC's entries, and of an earlier run of DoubleML."""
    answers, truth = (
        pd.read_csv(folder / f"acic2016/{name}.csv") for name in ("answers", "truth")
    )
    names = {"est": "estimate", "lo": "lower", "hi": "upper"}
    names |= {"satt": "reference", "sd_y": "unit"}
    runs = answers.merge(truth, on=["setting", "rep"]).rename(columns=names)
    return runs.assign(method=runs["method"] + ", recorded")


def scores(name, runs):
    for method, own in runs.groupby("method", sort=False):
        error = (own["estimate"] - own["reference"]).abs() / own["unit"]
        yield {
            "Benchmark": name,
            "Method": method,
            "Instances": len(own),
            "RMSE": np.sqrt((error**2).mean()),
            "Mean error": error.mean(),
            "Worst error": error.max(),
            "Covers": own["reference"].between(own["lower"], own["upper"]).mean(),
            "Interval length": ((own["upper"] - own["lower"]) / own["unit"]).mean(),
            "Warns of overlap": own["warns"].astype(float).mean(),
            "Seconds": own["seconds"].mean(),
            "Share of the slowest's time": own["seconds"].sum()
            / runs.groupby("method")["seconds"].sum().max(),
        }


def main():
    sets = {"acic": acic, "ihdp": ihdp, "published": published}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of the data")
    parser.add_argument("--only", nargs="+", choices=sets, default=list(sets))
    parser.add_argument("--instances", type=int, help="so many, evenly spread")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--csv", type=Path, help="also write every fit to this file")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    methods = {"orthoreg": ours} | ({} if options.no_peer else {"DoubleML": doubleml})
    measure([next(ihdp(options.folder))], methods)  # imports are not timed
    threadpool_limits(1)
    every = {}
    for name in options.only:
        cases = list(sets[name](options.folder))
        if name != "published" and (count := options.instances):
            places = np.linspace(0, len(cases) - 1, min(count, len(cases))).round()
            cases = [cases[int(i)] for i in places]
        runs = every[name] = measure(cases, methods)
        if name == "published":
            shown = runs.drop(columns=["unit", "lower", "upper"])
            dollars = dict.fromkeys(
                ["reference", "estimate", "std_err"], "{:,.0f}".format
            )
            shown[list(dollars)] = shown.transform(dollars)
            print_table(shown.replace(["nan", np.nan], "").to_dict("records"))
        else:
            if name == "acic" and not options.instances:
                runs = pd.concat([runs, recorded(options.folder)])
            print_table(list(scores(name.upper(), runs)))
    if options.csv:
        pd.concat(every, names=["benchmark", "row"]).to_csv(options.csv)


if __name__ == "__main__":
    main()
