import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    # The fits are small, and test workers already fill the cores.
    import sklearn.ensemble  # noqa: F401  (loads the OpenMP runtime to be limited)

    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def real_data():
    """Give a function from a reference case's name to the case and its frame."""
    if not SHARED.is_dir():
        pytest.skip("the real data sets in ../shared/data are absent")
    cases = json.loads((SHARED / "reference.json").read_text())["cases"]

    def load(name):
        case = cases[name]
        frame = pd.read_csv(SHARED / case["file"])
        if "query" in case:
            frame = frame.query(case["query"])
        return case, frame

    return load


@pytest.fixture
def frame():
    """A small linear problem with Gaussian noise; the effect of d is -1.5."""
    x1, x2, x3, v, e = np.random.default_rng(0).normal(size=(5, 1000))
    d = 0.8 * x1 + 0.5 * x2 + v
    y = -1.5 * d + 2 * x1 + 0.5 * x2 - x3 + e
    return pd.DataFrame({"y": y, "d": d, "x1": x1, "x2": x2, "x3": x3})
