import numpy as np
import pandas as pd
import patsy
import pytest

from orthoreg.formula import build_design


@pytest.fixture
def shop():
    """A small pricing table with a column of each usual kind."""
    rng = np.random.default_rng(1)
    n = 240
    return pd.DataFrame(
        {
            "sales": rng.lognormal(3, 0.5, n),
            "price": rng.uniform(1, 3, n),
            "cost": rng.uniform(0.5, 1, n),
            "income": rng.normal(50, 10, n),
            "age": rng.integers(20, 70, n),
            "store": rng.integers(1, 7, n),
            "brand": rng.choice(["own", "maid", "trop"], n),
            "promo": rng.choice(["no", "yes"], n),
            "feat": rng.random(n) < 0.4,
        }
    )


@pytest.fixture
def build():
    """Give build_design, with the names of the test that calls it."""

    def call(formula, data, **options):
        env = patsy.EvalEnvironment.capture(1)
        return build_design(formula, data, env=env, **options)

    return call
