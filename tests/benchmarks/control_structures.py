"""Coverage where controls move together, are set for clusters, or have few rows.

    python tests/benchmarks/control_structures.py --runs 100

The designs are in tests/support/structures.py. The true effect is 1.
"""

import argparse
import sys
import warnings
from pathlib import Path

from harness import print_table

from orthoreg import OrthoregError
from orthoreg.simulation import monte_carlo

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from structures import STRUCTURES, build


def trial(seed, design, model):
    warnings.simplefilter("ignore")
    try:
        fit = build(design, model, seed).fit(progress=False)
    except OrthoregError:
        return {"refused": 1.0}
    low, high = fit.conf_int().iloc[0]
    error = fit.params.iloc[0] - 1
    found = {"covers": float(low <= 1 <= high), "bias": error, "RMSE": error**2}
    return found | {"half width": (high - low) / 2, "refused": 0.0}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--designs", nargs="+", choices=STRUCTURES, default=STRUCTURES)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1)
    given = parser.parse_args()
    settings = [
        {"design": x, "model": m} for x in given.designs for m in ("plr", "irm")
    ]
    runs = monte_carlo(trial, given.runs, settings, seed=given.seed, n_jobs=given.jobs)
    cells = runs.drop(columns="run").groupby(["design", "model"], sort=False).mean()
    cells["RMSE"] **= 0.5
    print_table(cells.round(3).reset_index().to_dict("records"))


if __name__ == "__main__":
    main()
