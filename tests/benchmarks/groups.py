"""Coverage with no options on ordinary layouts, however their groups are stored.

python tests/benchmarks/groups.py [--runs 200] [--layouts daily hourly]
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from orthoreg.simulation.study import Study, cross, measure, quiet_fit, some_of

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from layouts import EFFECT, LAYOUTS, STORAGES, model, stored


def trial(seed, layout, storage):
    frame = stored(LAYOUTS[layout](np.random.default_rng(seed)), storage)
    return measure(quiet_fit(model(frame)), EFFECT)


def report(runs, options):
    """Give a row per layout. The gap is between storages, in standard errors."""
    table = runs.pivot_table("covers", "layout", "storage", sort=False)
    each = runs.groupby(["layout", "run"])
    gaps = (each.error.max() - each.error.min()) / each.std_err.mean()
    table["mean gap"] = gaps.groupby("layout").mean()
    table["warns"] = runs.groupby("layout").warns.mean()
    return [table.map("{:.3f}".format).reset_index()]


STUDY = Study(
    __doc__,
    trial,
    lambda given: cross(layout=given.layouts, storage=given.storages),
    runs=200,
    flags={"--layouts": some_of(LAYOUTS), "--storages": some_of(STORAGES)},
    report=report,
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=STUDY.about)
    STUDY.run(STUDY.configure(parser).parse_args())
