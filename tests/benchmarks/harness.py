"""Simulated frames, measurement and tables for the benchmarks."""

import multiprocessing
import re
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

FORMULA = "y ~ treat(d) + nuisance(...)"


def paper_frame(n, p, s, rho=0.0, seed=0):
    """Draw Mackey, Syrgkanis and Zadik's design; `rho` correlates neighbours.

    The frame is built in place, so that making it sets no memory peak of its own.
    """
    rng = np.random.default_rng(seed)
    values = np.empty((p + 2, n))
    x = rng.standard_normal(out=values[2:])
    for j in range(1, p if rho else 0):
        x[j] = rho * x[j - 1] + np.sqrt(1 - rho**2) * x[j]
    coef = np.zeros((2, p))
    coef[:, rng.choice(p, s, replace=False)] = rng.uniform(0, 5, (2, s))
    discount = rng.choice([0, -0.5, -2, -4], n, p=[0.65, 0.2, 0.1, 0.05])
    values[1] = coef[1] @ x + discount + 0.5
    values[0] = 3 * values[1] + coef[0] @ x + rng.uniform(-1, 1, n)
    columns = ["y", "d", *(f"x{j}" for j in range(p))]
    return pd.DataFrame(values.T, columns=columns, copy=False)


def fit(frame, formula=FORMULA, cluster=None, **options):
    """Go from a frame and a formula to the summary's text; give the results."""
    import orthoreg

    results = orthoreg.plr(formula, frame, cluster=cluster).fit(**options)
    str(results.summary())
    return results


def timed(function, repeats=1):
    """Give a function's value and its shortest wall time, in seconds."""
    best = np.inf
    for _ in range(repeats):
        value = None  # the last result must not add to this run's memory
        start = time.perf_counter()
        value = function()
        best = min(best, time.perf_counter() - start)
    return value, best


def peak_gb():
    """Give the most memory that this process has held."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # On Linux, getrusage would give the parent's peak if that is higher.
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e9


def _quietly(function, *arguments):
    warnings.simplefilter("ignore")
    return function(*arguments)


def isolated(function, *arguments):
    """Call a function in a new process, which has a memory peak of its own."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(_quietly, function, *arguments).result()


def print_table(rows):
    """Print dicts with the same keys as a markdown table."""

    def text(value):
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    print("| " + " | ".join(rows[0]) + " |")
    print("|---" * len(rows[0]) + "|")
    for row in rows:
        print("| " + " | ".join(map(text, row.values())) + " |")
    print(flush=True)
