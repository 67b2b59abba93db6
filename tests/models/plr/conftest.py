import numpy as np
import pandas as pd
import pytest

import orthoreg
from orthoreg.blocks import InMemory
from orthoreg.design import Names
from orthoreg.inference.covariance import Covariance
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.moments import Cumulant, Custom, Power, Stein


def bounded(params, v, u):
    return np.tanh((v - u @ params) / 2)[:, None] * u


# One of each kind. The noise of `shop` is beta(1, 3), with variance 0.6 and mean 0.
KINDS = {
    "first": "first",
    "skewness": "skewness",
    "power": Power(4),
    "known": Power(2, {2: 0.6}),
    "per row": Power(2, {2: "variance"}),
    "cumulant": Cumulant(2),
    "stein": "stein",
    "stein(3)": Stein(3),
    "by": Stein(by="brand"),
    "combined": ["skewness", "stein"],
    "custom": Custom(bounded),
}


@pytest.fixture(params=KINDS)
def any_moment(request):
    return KINDS[request.param]


@pytest.fixture
def shop():
    """Skewed treatments: d has the effect -1.5 on y and y2, and d2 has 2 on y2."""
    n, rng = 1500, np.random.default_rng(2)
    x1, x2 = rng.normal(size=(2, n))
    noise, other = 4 * rng.beta(1, 3, (2, n)) - 1
    d, d2 = 0.8 * x1 + noise, x2 + 0.2 * noise + other
    y = -1.5 * d + 2 * x1 - x2 + rng.normal(size=n)
    columns = {"y": y, "y2": y + 2 * d2, "d": d, "d2": d2, "x1": x1, "x2": x2}
    return pd.DataFrame(columns).assign(
        brand=rng.choice(["a", "b"], n),
        store=rng.integers(100, size=n),
        w=rng.integers(1, 4, n),
        variance=0.6,
    )


@pytest.fixture
def fit():
    """Give a function that fits quickly, with no small-sample factor."""

    def run(data, moment, *, two=False, cluster=None, weights=None, **options):
        left = "y2 ~ treat(d, d2)" if two else "y ~ treat(d)"
        model = orthoreg.plr(
            f"{left} + nuisance(x1, x2)", data, cluster=cluster, weights=weights
        )
        if cluster:
            options["cov_kwds"] = {"use_correction": False}
        else:
            options.setdefault("cov_type", "HC0")
        return model.fit(learner="ols", moment=moment, **options)

    return run


@pytest.fixture
def as_sample():
    """Give a function from residuals to what the moments are solved on."""

    def build(v, u, weights=None, columns=None):
        u = u.reshape(len(v), -1)
        rows = Residuals(v, u, u[:, :0], weights, columns=columns or {})
        names = Names("y", ("d", "d2")[: u.shape[1]])
        total = len(v) if weights is None else weights.sum()
        return Sample(InMemory(rows), names, len(v), float(total), Covariance())

    return build
