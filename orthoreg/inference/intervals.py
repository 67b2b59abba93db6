"""Intervals beyond the usual ones: robust to weak moments, and simultaneous."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import optimize, stats

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.inference.conditions import Conditions
from orthoreg.inference.residuals import Residuals
from orthoreg.inference.sample import Sample
from orthoreg.linalg import inverse

# The scores' covariance has (q (k + 1))² entries, and a search runs over k − 1 effects.
MAX_ROBUST_EFFECTS = 10
# Candidates, in standard errors from the estimate; the ends stand for infinity.
_STEPS = np.sinh(np.linspace(0, 1, 91) ** 3 * np.arcsinh(1e9))
_GRID = np.concatenate([-_STEPS[:0:-1], _STEPS])


def anderson_rubin(
    sample: Sample,
    conditions: Conditions,
    params: Floats,
    std_err: Floats,
    alpha: float,
    df: float | None,
) -> pd.DataFrame:
    """Give, for each effect, the values at which the moment is not rejected.

    The statistic is m(θ)′V(θ)⁻¹m(θ), with the covariance taken at each candidate
    (Anderson and Rubin 1949; Stock and Wright 2000). Other effects are minimised out.
    """
    k = len(params)
    if k > MAX_ROBUST_EFFECTS:
        raise OrthoregError(
            f"robust_conf_int supports up to {MAX_ROBUST_EFFECTS} effects, not {k}."
        )
    if conditions.linear() is None:
        raise OrthoregError(
            "robust_conf_int needs a moment that is linear in the effects."
        )
    mean, cov = _score_moments(sample, conditions, params, std_err)
    free = inverse(cov[0, :, 0])[1] - k + 1
    critical = (
        stats.chi2.isf(alpha, free) if df is None else _hotelling(alpha, free, df)
    )
    names, pieces = [], []
    for j, name in enumerate(sample.names.treatments):
        for piece in _below_zero(lambda x, j=j: _profile(mean, cov, j, x) - critical):
            names.append(name)
            pieces.append(params[j] + std_err[j] * np.array(piece))
    return pd.DataFrame(np.reshape(pieces, (-1, 2)), names, ["lower", "upper"])


def _hotelling(alpha: float, free: int, df: float) -> float:
    if df < free:
        return np.inf
    return free * df / (df - free + 1) * stats.f.isf(alpha, free, df - free + 1)


def _score_moments(
    sample: Sample, conditions: Conditions, params: Floats, std_err: Floats
) -> tuple[Floats, Floats]:
    """Give the mean and covariance of the scores at θ̂ and of their k slopes."""

    def stacked(rows: Residuals) -> Floats:
        at = conditions.scores(rows, params)
        moved = [conditions.scores(rows, params + h) - at for h in np.diag(std_err)]
        return np.hstack([at, *moved])

    mean = sample.mean(stacked)
    cov = sample.cov(lambda rows: stacked(rows) - mean)
    shape = (len(params) + 1, len(mean) // (len(params) + 1))
    return mean.reshape(shape), cov.reshape(shape * 2)


def _profile(mean: Floats, cov: Floats, j: int, step: float) -> float:
    """Give the least statistic with effect j at `step` standard errors from θ̂."""
    others = [i for i in range(1, len(mean)) if i != j + 1]
    fixed = np.zeros(len(mean))
    fixed[[0, j + 1]] = np.array([1.0, step]) / np.hypot(1.0, step)

    def objective(rest: Floats) -> tuple[float, Floats]:
        point = fixed.copy()
        point[others] = rest
        half = np.einsum("aibj,b->aij", cov, point)
        moment = point @ mean
        solved = inverse(np.einsum("a,aij->ij", point, half))[0] @ moment
        gradient = 2 * (mean @ solved - half @ solved @ solved)
        return float(moment @ solved), gradient[others]

    if not others:
        return objective(np.empty(0))[0]
    weighted = mean[others] @ inverse(cov[0, :, 0])[0]
    start = -inverse(weighted @ mean[others].T)[0] @ weighted @ (fixed @ mean)
    return float(optimize.minimize(objective, start, jac=True, method="BFGS").fun)


def _below_zero(function: Callable[..., float]) -> list[tuple[float, float]]:
    inside = np.array([function(x) <= 0 for x in _GRID])
    crossings = np.flatnonzero(inside[1:] != inside[:-1])
    ends = [optimize.brentq(function, _GRID[i], _GRID[i + 1]) for i in crossings]
    ends = [-np.inf] * int(inside[0]) + ends + [np.inf] * int(inside[-1])
    return list(zip(ends[::2], ends[1::2], strict=True))


def simultaneous_critical_value(
    cov: Floats, alpha: float, df: float | None, draws: int, seed: int
) -> float:
    """Give the 1 − alpha quantile of the largest |t|, by multiplier bootstrap.

    With a Gaussian multiplier on each row's or cluster's influence, a bootstrap
    draw is exactly Gaussian with the sandwich as its covariance. So we draw from
    that, which needs no rows and also serves two-way clusters and HAC.
    """
    if not isinstance(draws, int | np.integer) or not 10 / alpha <= draws <= 10**7:
        raise OrthoregError(
            f"draws must be a count from {int(np.ceil(10 / alpha))} to 10 million, "
            f"not {draws!r}."
        )
    if len(cov) == 1:
        return 0.0  # the ordinary critical value is exact
    rng = np.random.default_rng(seed)
    size = np.sqrt(np.diag(cov))
    values, vectors = np.linalg.eigh(cov / np.outer(size, size))
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    largest = np.abs(rng.standard_normal((draws, len(cov))) @ root).max(axis=1)
    if df is not None:
        largest /= np.sqrt(rng.chisquare(df, draws) / df)
    return float(np.quantile(largest, 1 - alpha))
