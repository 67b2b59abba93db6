import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from orthoreg import OrthoSGD


@pytest.fixture(scope="session")
def draw():
    """Give a function that draws rows in which the effect of d is 0.5."""

    def rows(n, loss="squared", seed=0, confounder=lambda a, b: np.sin(2 * a) + b / 2):
        rng = np.random.default_rng(seed)
        a, b, v, e = rng.normal(size=(4, n))
        store = rng.choice(["north", "south", "west"], n)
        h = confounder(a, b) + 0.5 * (store == "south")
        d = 0.6 * h + v
        index = 0.5 * d + 0.5 * h
        y = {
            "squared": index + e,
            "logistic": 1 * (rng.random(n) < expit(index)),
            "poisson": rng.poisson(np.exp(index)),
        }[loss]
        return pd.DataFrame({"y": y, "d": d, "a": a, "b": b, "store": store})

    return rows


@pytest.fixture(scope="session")
def new_model():
    """Give a function that makes a model of `draw`'s rows."""

    def model(controls="...", **options):
        return OrthoSGD(f"y ~ treat(d) + nuisance({controls})", **options)

    return model


@pytest.fixture(scope="session")
def checkpoints(draw, new_model):
    sizes = {"warming": 1000, "running": 5000}
    return {
        phase: pickle.dumps(new_model().partial_fit(draw(n)))
        for phase, n in sizes.items()
    }


@pytest.fixture(params=["warming", "running"])
def started(request, checkpoints):
    """A model during its warm-up, and one after it."""
    return pickle.loads(checkpoints[request.param])


@pytest.fixture
def running(checkpoints):
    """A model after its warm-up."""
    return pickle.loads(checkpoints["running"])
