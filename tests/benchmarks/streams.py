"""Time, beside scikit-learn's SGD, and memory of streams with five controls."""

from functools import partial

import numpy as np
from harness import isolated, peak_gb, timed
from sklearn.linear_model import SGDRegressor

from orthoreg import OrthoSGD
from orthoreg.simulation.streams import CASES, draw

CHUNK = 50_000


def _chunks(loss, rows):
    rng = np.random.default_rng(0)
    for start in range(0, rows, CHUNK):
        yield draw(CASES[loss], min(CHUNK, rows - start), rng)


def _orthoreg(chunks, loss):
    model = OrthoSGD("y ~ treat(x0) + nuisance(...)", loss=loss)
    for chunk in chunks:
        model.partial_fit(chunk)
    return model.results().params["x0"]


def _sklearn(chunks):
    model = SGDRegressor(random_state=0)
    for chunk in chunks:
        model.partial_fit(chunk.drop(columns="y"), chunk["y"])
    return model.coef_[0]


def stream_speed(options):
    """A million rows in frames of 50,000, made beforehand; the effect is 0.5."""
    rows, table = 1_000_000 // options.shrink, []
    methods = [
        (f"OrthoSGD, {loss}", loss, partial(_orthoreg, loss=loss))
        for loss in ("squared", "logistic", "poisson")
    ]
    for name, loss, method in [("SGDRegressor", "squared", _sklearn), *methods]:
        estimate, seconds = timed(partial(method, list(_chunks(loss, rows))), 3)
        table.append({"method": name, "seconds": seconds, "estimate": estimate})
        table[-1]["time / SGDRegressor's"] = seconds / table[0]["seconds"]
    return table


def _memory(rows):
    estimate = _orthoreg(_chunks("squared", rows), "squared")
    return {"rows": f"{rows:,}", "peak GB": peak_gb(), "estimate": estimate}


def stream_memory(options):
    """Peak memory of the whole process, with each chunk made as it is read."""
    return [isolated(_memory, n // options.shrink) for n in (1_000_000, 10_000_000)]
