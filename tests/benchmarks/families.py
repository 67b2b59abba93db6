"""Poisson with two absorbed effects, beside pyfixest's fepois."""

import numpy as np
import pandas as pd
from harness import FORMULA, isolated, peak_gb, timed


def counts(n, p=20):
    """Draw overdispersed counts with levels of 100 rows; the effect of d is -0.5."""
    rng = np.random.default_rng(0)
    values = np.empty((p + 1, n))
    x = rng.standard_normal(out=values[1:])
    a, b = rng.integers(0, n // 100, n), rng.integers(0, 100, n)
    effects = 0.5 * (rng.normal(size=n // 100)[a] + rng.normal(size=100)[b])
    values[0] = 0.3 * x[:5].sum(axis=0) + 0.5 * effects + rng.normal(size=n)
    mean = np.exp(-0.5 * values[0] + 0.2 * x[2:8].sum(axis=0) + effects - 0.5)
    columns = ["d", *(f"x{j}" for j in range(p))]
    frame = pd.DataFrame(values.T, columns=columns, copy=False)
    frame["a"], frame["b"], frame["y"] = a, b, rng.poisson(mean * rng.gamma(2, 0.5, n))
    return frame


def _pyfixest(frame):
    import pyfixest

    controls = " + ".join(frame.filter(like="x").columns)
    fitted = pyfixest.fepois(f"y ~ d + {controls} | a + b", frame, vcov="hetero")
    return fitted.coef()["d"]


def _orthoreg(frame):
    import orthoreg

    model = orthoreg.plr(f"{FORMULA} + absorb(a, b)", frame, family="poisson")
    results = model.fit(learner="lasso")
    str(results.summary())
    return results.params["d"]


def _measure(method, shrink):
    method(counts(5000))
    frame = counts(1_000_000 // shrink)
    estimate, seconds = timed(lambda: method(frame), 2)
    return {"seconds": seconds, "peak GB": peak_gb(), "estimate": estimate}


def poisson(options):
    """A million rows by 20 controls, with 10,000 and 100 levels absorbed."""
    table = []
    for name, method in (("pyfixest", _pyfixest), ("orthoreg, lasso", _orthoreg)):
        table.append({"method": name, **isolated(_measure, method, options.shrink)})
        table[-1]["time / pyfixest's"] = table[-1]["seconds"] / table[0]["seconds"]
    return table
