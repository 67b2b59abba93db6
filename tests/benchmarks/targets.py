"""Time and memory of fits that are small, tall, wide, sparse or absorbed."""

import subprocess
import sys

import numpy as np
import pandas as pd
from harness import FORMULA, fit, isolated, paper_frame, peak_gb, timed


def small(options):
    """A 1,000 × 10 fit and summary, against statsmodels' OLS."""
    import statsmodels.formula.api as smf

    frame = paper_frame(1000, 10, 5)
    formula = "y ~ " + " + ".join(frame.columns[1:])
    ours = timed(lambda: fit(frame), 20)[1]
    ols = timed(lambda: str(smf.ols(formula, frame).fit().summary()), 20)[1]
    return [{"orthoreg, ms": 1e3 * ours, "smf.ols, ms": 1e3 * ols, "ratio": ours / ols}]


def imports(options):
    """Import time in a new interpreter, against statsmodels.api."""

    def seconds(module):
        command = [sys.executable, "-c", f"import {module}"]
        return timed(lambda: subprocess.run(command, check=True), 5)[1]

    ours, theirs = seconds("orthoreg"), seconds("statsmodels.api")
    return [{"orthoreg, s": ours, "statsmodels.api, s": theirs, "ratio": ours / theirs}]


def juice(options):
    """The orange-juice elasticity, clustered by week. Needs --data."""
    if not options.data:
        return [{"skipped": "needs --data, a folder with oj3.csv.gz"}]
    frame = pd.read_csv(options.data / "oj3.csv.gz")
    formula = "logmove ~ treat(np.log(price)) + nuisance(C(brand) * feat, deal, INCOME)"
    results, seconds = timed(lambda: fit(frame, formula, "week"), 3)
    return [
        {"rows": len(frame), "seconds": seconds, "estimate": results.params.iloc[0]}
    ]


def _tall(n):
    frame = paper_frame(n, 100, 20)
    return timed(lambda: fit(frame).nobs, 3)[1]


def scaling(options):
    """Time as the rows grow tenfold, with 100 controls."""
    sizes = [n // options.shrink for n in (20_000, 200_000, 2_000_000)]
    seconds = [isolated(_tall, n) for n in sizes]
    ratios = ["", *np.divide(seconds[1:], seconds[:-1])]
    return [
        {"rows": f"{n:,}", "seconds": time, "times the row above": ratio}
        for n, time, ratio in zip(sizes, seconds, ratios, strict=True)
    ]


def _panel(n, p, levels):
    frame, rng = paper_frame(n, p, min(p, 5)), np.random.default_rng(1)
    for name, count in levels.items():
        frame[name] = rng.integers(count, size=n)
        effect = rng.normal(size=count)[frame[name]]
        frame["d"] += effect
        frame["y"] += 5 * effect
    return frame


def _memory(name, shrink):
    formula, learner = FORMULA, "lasso"
    fit(paper_frame(200, 5, 2))
    if name == "2,000,000 × 100":
        frame = paper_frame(2_000_000 // shrink, 100, 20)
    elif name == "2,000 × 20,000":
        frame = paper_frame(2000 // shrink, 20_000 // shrink, 20)
    else:
        frame = _panel(100_000 // shrink, 10, {"g": 5000 // shrink})
        formula = "y ~ treat(d) + nuisance(C(g), ...)"
        learner = "ols" if name.endswith("ols") else learner
    before, size = peak_gb(), frame.memory_usage().sum() / 1e9
    results, seconds = timed(lambda: fit(frame, formula, learner=learner))
    return {
        "data": name,
        "seconds": seconds,
        "frame GB": size,
        "peak GB": peak_gb(),
        "added / frame": (peak_gb() - before) / size,
        "estimate": results.params.iloc[0],
    }


def memory(options):
    """Peak memory of the whole process on tall, wide and sparse data."""
    levels = "100,000 rows, 5,000 levels"
    names = ["2,000,000 × 100", "2,000 × 20,000", levels, f"{levels}, ols"]
    return [isolated(_memory, name, options.shrink) for name in names]


def _pyfixest(frame):
    import pyfixest

    controls = " + ".join(frame.filter(like="x").columns)
    return pyfixest.feols(f"y ~ d + {controls} | a + b", frame, vcov="hetero").coef()[
        "d"
    ]


def _orthoreg(frame):
    return fit(frame, f"{FORMULA} + absorb(a, b)").params.iloc[0]


def _absorb(method, shrink):
    method(_panel(500, 20, {"a": 20, "b": 5}))
    frame = _panel(1_000_000 // shrink, 20, {"a": 10_000 // shrink, "b": 100})
    estimate, seconds = timed(lambda: method(frame), 2)
    name = method.__name__.strip("_")
    return {
        "method": name,
        "seconds": seconds,
        "peak GB": peak_gb(),
        "estimate": estimate,
    }


def absorb(options):
    """A million rows, 10,000 and 100 absorbed levels, 20 controls; and pyfixest."""
    rows = [isolated(_absorb, one, options.shrink) for one in (_orthoreg, _pyfixest)]
    return [
        {**row, "times pyfixest": row["seconds"] / rows[1]["seconds"]} for row in rows
    ]
