"""What the checks of groups, leakage and influence add to a fit that needs none.

python tests/benchmarks/checks.py

Fits with and without them take turns, and each is the least CPU time of its rounds.
"""

import time
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import orthoreg

CHECKS = {
    "orthoreg.crossfit.group_search.search.find_candidates": [],
    "orthoreg.models.first_stage.check_cutoffs": None,
    "orthoreg.formula.build.check_leakage": None,
    "orthoreg.formula.influence.tails_of": {},
}
CASES = [(2000, 10), (20_000, 10), (200_000, 20), (1_000_000, 10)]


def draw(n, p, whole, curved):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n, p))).add_prefix("x")
    for j in range(whole * p // 2):
        frame[f"x{j}"] = rng.integers([60, 12, 5, 30, 100][j % 5], size=n)
    z = (frame - frame.mean()) / frame.std()
    h = z.iloc[:, :6].sum(axis=1) / 2 + curved * np.sin(2 * z.iloc[:, -1])
    frame["d"] = h + rng.normal(size=n)
    return frame.assign(y=frame.d + h + rng.normal(size=n))


def seconds(frame, checked):
    with ExitStack() as stack:
        for name, value in {} if checked else CHECKS.items():
            stack.enter_context(patch(name, lambda *_, value=value: value))
        start = time.process_time()
        orthoreg.plr("y ~ treat(d) + nuisance(...)", frame).fit()
        return time.process_time() - start


if __name__ == "__main__":
    threadpool_limits(1)
    print("| Rows x controls | Continuous | Half whole numbers | And curved |")
    for n, p in CASES:
        added = []
        for whole, curved in ((0, 0), (1, 0), (1, 1)):
            frame, rounds = draw(n, p, whole, curved), range(25 if n < 1e5 else 7)
            each = [[seconds(frame, x) for x in (True, False)] for _ in rounds]
            added.append(f"{np.divide(*np.min(each, axis=0)) - 1:.0%}")
        print(f"| {n:,} x {p} | {' | '.join(added)} |")
