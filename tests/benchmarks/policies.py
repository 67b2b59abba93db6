"""Coverage of did's designs and of rd, and the speed of cross sections beside R's did.

    python tests/benchmarks/policies.py coverage --runs 400
    python tests/benchmarks/policies.py speed --rscript Rscript

Each design of did has 50 states, and trends that are curved in the controls. With
`drift`, the arms' trends also part at the steady rate that m = 1 allows.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from harness import print_table

import orthoreg
from orthoreg.simulation import monte_carlo

sys.path.append(str(Path(__file__).parents[1] / "support"))
from designs import NEVER, cutoff, panel, survey, with_gaps

TERMS, PANEL = " ~ treat(law) + nuisance(x1, x2)", ("unit", "year")
WAVES = {"periods": (0, 1, 3, 4, 7, 9), "dates": (3, 4, 7)}
DESIGNS = {
    "survey": (survey, {"weights": "w"}),
    "anticipation": (lambda seed: panel(seed, anticipation=1), {"anticipation": 1}),
    "waves": (lambda seed: panel(seed, **WAVES), {}),
    "gaps": (lambda seed: with_gaps(panel(seed), seed), {}),
    "counts": (panel, {"family": "poisson"}),
    "states": (lambda seed: panel(seed, size=1), {}),
    "state counts": (lambda seed: panel(seed, size=1, rate=30), {"family": "poisson"}),
    "rare counts": (lambda seed: panel(seed, rate=0.05), {"family": "poisson"}),
    "drift": (panel, {}),
}
CUTOFFS = {"sharp": {}, "fuzzy": {"fuzzy": True}, "clustered": {"clusters": 200}}
R_DID = """
data <- data.table::fread(commandArgs(TRUE)); data.table::setDTthreads(1)
seconds <- system.time(did::aggte(did::att_gt(
  "y", "year", gname = "first", xformla = ~ x1 + x2 + x3, data = data, panel = FALSE,
  weightsname = "w", clustervars = "unit", control_group = "notyettreated",
  base_period = "universal", bstrap = FALSE, cband = FALSE), "simple"))
cat(sum(seconds[1:2]))
"""


def _judged(name, results, truth, row=0):
    (low, high), error = (
        results.conf_int().to_numpy()[row],
        results.params.iloc[row] - truth,
    )
    return {
        name: low <= truth <= high,
        f"{name}: bias": error,
        f"{name}: width": high - low,
    }


def difference(seed, design):
    warnings.simplefilter("ignore")
    draw, options = DESIGNS[design]
    frame, outcome = draw(seed), "count" if "family" in options else "y"
    treated = frame[frame["law"] == 1]
    truth = treated["effect"].mean()
    if outcome == "count":
        ratios = np.exp(treated["effect"] / 4)
        truth = np.log(np.average(ratios, weights=treated["untreated"]))
    if design == "drift":
        frame["y"] += 0.3 * frame["year"] * (frame["first"] < NEVER)
        options = {"control": "never"}
    cluster = "state" if "state" in frame else None
    fit = orthoreg.did(
        outcome + TERMS, frame, panel=PANEL, cluster=cluster, **options
    ).fit()
    if design == "drift":
        low, high = fit.sensitivity(1).iloc[0]
        return {"overall": low <= truth <= high, "overall: width": high - low}
    events = fit.aggregate("event", window=(0, 1), balanced=design != "waves")
    first = 0.25 if outcome == "count" else 1.0
    found = _judged("overall", fit, truth) | _judged("event 0", events, first)
    return found | {"warns": bool(fit.warnings)}


def discontinuity(seed, design):
    warnings.simplefilter("ignore")
    frame = cutoff(seed, **CUTOFFS[design])
    options = {"running": "x", "cluster": "g" if design == "clustered" else None}
    model = orthoreg.rd("y ~ treat(d) + nuisance(z0, z1, z2, z3)", frame, **options)
    fits = {
        "default": model.fit(),
        "linear": model.fit(learner="ols", folds=1),
        "none": orthoreg.rd("y ~ treat(d)", frame, **options).fit(),
    }
    return {
        k: x for name, fit in fits.items() for k, x in _judged(name, fit, 1).items()
    }


def speed(rscript):
    frame = survey(size=2000, periods=range(1, 11), dates=(4, 5, 6, 7, 8))
    formula = "y ~ treat(law) + nuisance(x1, x2, x3)"
    start = time.process_time()
    orthoreg.did(formula, frame, panel=PANEL, weights="w").fit().summary()
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "survey.csv"
        frame.replace({"first": {NEVER: 0}}).to_csv(path, index=False)
        done = subprocess.run(
            [rscript, "-e", R_DID, path], capture_output=True, check=True
        )
    peer = float(done.stdout.split()[-1])
    return [
        {
            "rows": len(frame),
            "seconds": seconds,
            "peak GB": peak,
            "R's over ours": peer / seconds,
        }
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["coverage", "cutoffs", "speed"])
    parser.add_argument("--designs", nargs="+", choices=[*DESIGNS, *CUTOFFS])
    parser.add_argument("--rscript", default="Rscript", help="with the package did")
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1)
    given = parser.parse_args()
    if given.study == "speed":
        return print_table(speed(given.rscript))
    trial, every = (
        (difference, DESIGNS) if given.study == "coverage" else (discontinuity, CUTOFFS)
    )
    settings = [{"design": design} for design in given.designs or every]
    runs = monte_carlo(trial, given.runs, settings, seed=given.seed, n_jobs=given.jobs)
    runs = runs.drop(columns="run").set_index("design").astype(float)
    table = runs.groupby("design", sort=False).mean()
    return print_table(table.round(3).reset_index().to_dict("records"))


if __name__ == "__main__":
    main()
