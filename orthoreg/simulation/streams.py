"""Streams of rows with a known effect, for `OrthoSGD`."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from orthoreg import OrthoregWarning, OrthoSGD, plr
from orthoreg.simulation.study import measure, quiet_fit

_CHUNK = 100_000


@dataclass(frozen=True)
class Case:
    """A stream whose index is θ′x + confounding·h(w) + level; x is 0.6h plus noise."""

    loss: str = "squared"
    theta: tuple[float, ...] = (0.5,)
    confounding: float = 1.0
    level: float = 0.0
    controls: int = 5
    shape: str = "smooth"  # of h; or "wiggly", "jumpy", "checkerboard"
    binary: bool = False  # the first treatment
    uneven: bool = False  # heteroskedastic noise, or overdispersed counts
    skewed: bool = False  # the controls are seen as exp(w)
    stores: int = 0  # levels of a categorical confounder
    # Clusters in each 100,000 rows or fewer, with shocks to x and to the index.
    clusters: int = 0
    recur: bool = False  # or else a cluster's rows arrive together
    shared: int = 0  # controls that are the same throughout a cluster
    dummies: bool = False  # the cluster is a control too
    assigned: bool = False  # all of x's noise is the cluster's


CASES = {
    "squared": Case(),
    "logistic": Case("logistic", confounding=0.5),
    "poisson": Case("poisson", confounding=0.3),
    "heteroskedastic": Case(uneven=True),
    "two-treatments": Case(theta=(0.5, -1.0), binary=True),
    "wiggly": Case(controls=10, shape="wiggly"),
    "skewed-controls": Case(skewed=True),
    "200-controls": Case(controls=200),
    "150-stores": Case(stores=150),
    "jumpy": Case(shape="jumpy"),
    "checkerboard": Case(shape="checkerboard"),
    "logistic-rare": Case("logistic", confounding=0.5, level=-5.0),
    "logistic-binary": Case("logistic", confounding=0.5, binary=True),
    "logistic-large": Case("logistic", (3.0,), 0.5),
    "logistic-stores": Case("logistic", confounding=0.5, stores=150),
    "poisson-overdispersed": Case("poisson", confounding=0.3, uneven=True),
    "poisson-large": Case("poisson", (1.5,), 0.3),
    "weeks": Case(clusters=100),
    "weeks-poisson": Case("poisson", confounding=0.3, clusters=100),
    "weeks-controls": Case(clusters=100, shared=2),
    "weeks-assigned": Case(clusters=200, shared=2, assigned=True),
    "stores": Case(clusters=100, recur=True),
    "stores-poisson": Case("poisson", confounding=0.3, clusters=100, recur=True),
    "stores-controls": Case(clusters=100, recur=True, shared=2),
    "stores-dummies": Case(clusters=100, recur=True, shared=2, dummies=True),
    "stores-assigned": Case(clusters=200, recur=True, shared=2, assigned=True),
}
LOSSES = ("squared", "logistic", "poisson")
GROUPS = {
    "harder": [name for name, case in CASES.items() if not case.clusters][
        len(LOSSES) :
    ],
    "clustered": [name for name, case in CASES.items() if case.clusters],
}


def draw(case: Case, nobs: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draw rows with the outcome y, treatments x0, x1, … and controls w0, w1, …."""
    w = rng.normal(size=(case.controls, nobs))
    if case.clusters:
        cluster = np.arange(nobs) * case.clusters // nobs
        cluster = rng.permutation(cluster) if case.recur else cluster
        shocks = rng.normal(size=(2 + case.shared, case.clusters))[:, cluster]
        w[: case.shared] = shocks[2:]
    h = np.sin(2 * w[0]) + 0.5 * w[1] + 0.3 * (w[2] ** 2 - 1) + 0.4 * w[0] * w[1]
    h += 0.5 * np.tanh(w[3] * w[4])
    if case.shape == "wiggly":
        h = np.sin(2 * w[:6]).sum(axis=0) + w[0] * w[1] / 2
    elif case.shape == "jumpy":
        h = 1.0 * (w[0] > 0) + (w[1] > 0.5) * w[2]
    elif case.shape == "checkerboard":
        h = np.sign(w[0] * w[1]) / 2
    columns = {f"w{j}": np.exp(v) if case.skewed else v for j, v in enumerate(w)}
    if case.stores:
        store = rng.integers(case.stores, size=nobs)
        h = h + np.cos(store)
        columns["store"] = np.char.add("s", store.astype(str))
    x = 0.6 * h + rng.normal(size=(len(case.theta), nobs))
    if case.binary:
        x[0] = rng.random(nobs) < expit(h - 1)
    level: Any = case.level
    if case.clusters:
        x = 0.6 * h + shocks[:1] if case.assigned else x + 0.5 * shocks[0]
        level = level + 0.5 * shocks[1]
        columns["cluster"] = rng.integers(2**40) + cluster
    index = case.theta @ x + case.confounding * h + level
    if case.loss == "logistic":
        y = 1.0 * (rng.random(nobs) < expit(index))
    elif case.loss == "poisson":
        y = rng.poisson(np.exp(index) * (rng.gamma(0.5, 2, nobs) if case.uneven else 1))
    else:
        y = index + rng.normal(size=nobs) * (np.exp(w[0] / 2) if case.uneven else 1)
    return pd.DataFrame({"y": y, **{f"x{j}": v for j, v in enumerate(x)}, **columns})


def expand(names: Iterable[str]) -> list[str]:
    """Put each group's cases in place of its name."""
    cases = (case for name in names for case in GROUPS.get(name, [name]))
    return list(dict.fromkeys(cases))


def trial(seed: int, case: str, n: int) -> dict[str, Any]:
    """Fit one stream, and give the first effect's error.

    A short stream of the case "squared" is also fitted in memory, by `plr`.
    """
    design = CASES[case]

    def chunks() -> Iterator[pd.DataFrame]:
        rng = np.random.default_rng([seed, *case.encode()])
        for start in range(0, n, _CHUNK):
            yield draw(design, min(_CHUNK, n - start), rng)

    treatments = ", ".join(f"x{j}" for j in range(len(design.theta)))
    controls = "C(cluster), ..." if design.dummies else "..."
    formula = f"y ~ treat({treatments}) + nuisance({controls})"
    cluster = "cluster" if design.clusters else None
    model = OrthoSGD(formula, loss=design.loss, cluster=cluster)
    with warnings.catch_warnings(action="ignore", category=OrthoregWarning):
        found = measure(model.fit(chunks()), design.theta[0])
    if case == "squared" and n <= _CHUNK:
        in_memory = quiet_fit(plr(formula, next(chunks())))
        found["plr_error"] = in_memory.params["x0"] - design.theta[0]
    return found
