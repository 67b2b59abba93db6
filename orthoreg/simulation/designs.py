"""Data from the partially linear model, with a known effect."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from orthoreg import OrthoregError
from orthoreg._typing import Floats

EFFECT = 3.0
FORMULA = "y ~ treat(d) + nuisance(...)"
_DISCOUNTS, _CHANCES = np.array([0.5, 0.0, -1.5, -3.5]), [0.65, 0.2, 0.1, 0.05]
DISCOUNT_MOMENTS = {j: float(_DISCOUNTS**j @ _CHANCES) for j in (2, 3)}

# Each has mean zero and variance one.
NOISES: dict[str, Callable[[np.random.Generator, int], Floats]] = {
    "discount": lambda rng, n: rng.choice(_DISCOUNTS, n, p=_CHANCES),
    "uniform": lambda rng, n: rng.uniform(-np.sqrt(3), np.sqrt(3), n),
    "exponential": lambda rng, n: rng.exponential(size=n) - 1,
    "t5": lambda rng, n: rng.standard_t(5, n) * np.sqrt(3 / 5),
    "gaussian": lambda rng, n: rng.standard_normal(n),
}
CONFOUNDING: dict[str, Callable[[Floats], Floats]] = {
    "linear": lambda x: x[:6].sum(axis=0) / 2,
    "wiggly": lambda x: np.sin(2 * x[:6]).sum(axis=0) + x[0] * x[1] / 2,
    "skewed": lambda x: np.exp(0.8 * x[0]) + x[1],
}
_CLUSTER_SHARE = 0.3  # of each variable's variance


def sparse_data(
    n: int = 5000,
    p: int = 1000,
    sparsity: int = 100,
    *,
    prevalence: float | None = None,
    seed: Any = 0,
) -> pd.DataFrame:
    """Draw the experiment of Mackey, Syrgkanis and Zadik (2018); the effect is 3.

    The controls are independent standard normals. The treatment and the outcome
    depend on the same random `sparsity` of them, with coefficients from U(0, 5).
    The treatment's noise is a centred discount of 0, 0.5, 2 or 4, with chances .65,
    .2, .1 and .05. The outcome's is U(−1, 1).

    Parameters
    ----------
    n, p : int
        The numbers of rows and of controls.
    sparsity : int
        The number of controls that matter.
    prevalence : float, optional
        Make each control a standardised dummy, which is on with this chance.
    seed : int or Generator

    Returns
    -------
    DataFrame
        The outcome ``y``, the treatment ``d`` and the controls ``x1``, ``x2``, ….

    Examples
    --------
    >>> list(sparse_data(n=100, p=3, sparsity=2))
    ['y', 'd', 'x1', 'x2', 'x3']
    """
    return sparse_draw(n, p, sparsity, seed, prevalence)[0]


def sparse_draw(
    n: int, p: int, sparsity: int, seed: Any, prevalence: float | None = None
) -> tuple[pd.DataFrame, Floats]:
    """Give `sparse_data` and the treatment's noise."""
    if n < 1 or not 0 <= sparsity <= p:
        raise OrthoregError(
            f"sparse_data needs n ≥ 1 and a sparsity from 0 to p, not n={n}, p={p} "
            f"and sparsity={sparsity}."
        )
    if prevalence is not None and not 0 < prevalence < 1:
        raise OrthoregError(f"prevalence is between 0 and 1, not {prevalence}.")
    rng = np.random.default_rng(seed)
    columns = np.empty((2 + p, n))
    if prevalence is None:
        rng.standard_normal(out=columns[2:])
    else:
        columns[2:] = (rng.random((p, n)) < prevalence) - prevalence
        columns[2:] /= np.sqrt(prevalence * (1 - prevalence))
    support = columns[2 + rng.choice(p, sparsity, replace=False)]
    on_treatment, on_outcome = rng.uniform(0, 5, (2, sparsity)) @ support
    noise = NOISES["discount"](rng, n)
    columns[1] = on_treatment + noise
    columns[0] = EFFECT * columns[1] + on_outcome + rng.uniform(-1, 1, n)
    return _frame(columns), noise


def grid_data(
    confounding: str = "linear",
    noise: str = "discount",
    *,
    n: int = 2000,
    p: int = 10,
    varying: bool = False,
    clusters: int | None = None,
    seed: Any = 0,
) -> pd.DataFrame:
    """Draw a design of the validity grid; the effect is 3.

    With standard normal controls, d = 0.8·h(x) + η and y = 3d + 2h(x) + U(−1, 1).

    Parameters
    ----------
    confounding : {"linear", "wiggly", "skewed"}
        h is (x1 + … + x6)/2, or sin 2x1 + … + sin 2x6 + x1·x2/2, or exp(0.8·x1) + x2.
    noise : {"discount", "uniform", "exponential", "t5", "gaussian", "binary"}
        The law of η, with variance one. With ``"binary"``, d is 1 with chance
        expit(h − 1) and else 0.
    n, p : int
        The numbers of rows and of controls, at least 6.
    varying : bool
        Multiply η by exp(x1/2), so that it depends on the controls.
    clusters : int, optional
        Put the rows in this many clusters, which account for 30% of the variance of
        each control and of both noises, and add the column ``cluster``.
    seed : int or Generator

    Returns
    -------
    DataFrame
        The outcome ``y``, the treatment ``d`` and the controls ``x1``, ``x2``, ….

    Examples
    --------
    >>> grid_data("wiggly", "uniform", n=500).shape
    (500, 12)
    """
    _check("confounding", confounding, CONFOUNDING)
    _check("noise", noise, {**NOISES, "binary": None})
    if n < 1 or p < 6 or not (clusters is None or 1 <= clusters <= n):
        raise OrthoregError(
            f"grid_data needs n ≥ 1, p ≥ 6 and from 1 to n clusters, not n={n}, "
            f"p={p} and clusters={clusters}."
        )
    if noise == "binary" and varying:
        raise OrthoregError("A binary treatment has no noise for varying= to scale.")
    rng = np.random.default_rng(seed)
    cluster = np.arange(n) * (clusters or 1) // n

    def draw(law: Callable[[np.random.Generator, int], Floats]) -> Floats:
        if clusters is None:
            return law(rng, n)
        shared = np.sqrt(_CLUSTER_SHARE) * law(rng, clusters)[cluster]
        return shared + np.sqrt(1 - _CLUSTER_SHARE) * law(rng, n)

    x = np.array([draw(NOISES["gaussian"]) for _ in range(p)])
    h = CONFOUNDING[confounding](x)
    if noise == "binary":
        d = 1.0 * (rng.random(n) < special.expit(h - 1))
    else:
        d = 0.8 * h + draw(NOISES[noise]) * (np.exp(x[0] / 2) if varying else 1.0)
    y = EFFECT * d + 2 * h + draw(NOISES["uniform"]) / np.sqrt(3)
    frame = _frame(np.vstack([y, d, x]))
    return frame if clusters is None else frame.assign(cluster=cluster)


def _check(argument: str, value: str, known: Mapping[str, Any]) -> None:
    if value not in known:
        raise OrthoregError(f"{argument} is one of {', '.join(known)}; not {value!r}.")


def _frame(columns: Floats) -> pd.DataFrame:
    names = ["y", "d", *(f"x{j}" for j in range(1, len(columns) - 1))]
    return pd.DataFrame(columns.T, columns=names, copy=False)
