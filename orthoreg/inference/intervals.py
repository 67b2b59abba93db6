"""Intervals that hold with weak instruments or moments."""

import numpy as np
import pandas as pd
from scipy import optimize, stats

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.inference.gmm import Conditions
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.linalg import inverse

# The scores' covariance has (q (k + 1))² entries, and a search runs over k − 1 effects.
MAX_ROBUST_EFFECTS = 10
# Candidates, in standard errors from the estimate; the ends stand for infinity.
_STEPS = np.sinh(np.linspace(0, 1, 91) ** 3 * np.arcsinh(1e9))
_GRID = np.concatenate([-_STEPS[:0:-1], _STEPS])
_MAX_NEWTON = 100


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
    if sample.covariance.jackknife:
        raise OrthoregError(
            'robust_conf_int has no "CR3" form. Fit with cov_type="cluster" for it.'
        )
    if np.isnan(std_err).any():
        raise OrthoregError(
            "robust_conf_int needs every effect's variance, and some cannot be "
            "estimated. The fit's warning says why."
        )
    mean, cov = _score_moments(sample, conditions, params, std_err)
    free = inverse(cov[0, :, 0])[1] - k + 1
    critical = (
        stats.chi2.isf(alpha, free) if df is None else _hotelling(alpha, free, df)
    )
    names, pieces = [], []
    for j, name in enumerate(sample.names.treatments):
        for piece in _accepted(mean, cov, j, critical):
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


def _profile(mean: Floats, cov: Floats, j: int, steps: Floats, stop: float) -> Floats:
    """Give the least statistic with effect j at each of `steps` errors from θ̂.

    Newton's method runs at all steps at once, and leaves one that is below `stop`.
    """
    others = [i for i in range(1, len(mean)) if i != j + 1]
    points = np.zeros((len(steps), len(mean)))
    points[:, [0, j + 1]] = np.column_stack([np.ones(len(steps)), steps])
    points /= np.hypot(1.0, steps)[:, None]
    if others:
        weighted = mean[others] @ inverse(cov[0, :, 0])[0]
        start = inverse(weighted @ mean[others].T)[0] @ weighted
        points[:, others] = -points @ mean @ start.T
    value, move = _newton(mean, cov, points, others)
    length = np.ones(len(steps))
    for _ in range(_MAX_NEWTON):
        far = length * np.abs(move).max(axis=1) > 1e-7
        if not len(active := np.flatnonzero(far & (value > stop))):
            break
        trial = points[active] + length[active, None] * move[active]
        found, onward = _newton(mean, cov, trial, others)
        gain = value[active] - found
        length[active] = np.where(gain > 0, gain > 1e-11 * found, length[active] / 4)
        better, kept = gain > 0, active[gain > 0]
        points[kept], value[kept], move[kept] = (
            x[better] for x in (trial, found, onward)
        )
    return value


def _newton(
    mean: Floats, cov: Floats, points: Floats, free: list[int]
) -> tuple[Floats, Floats]:
    """Give m′V⁻¹m at each point, and a Newton step downhill in the `free` entries."""
    half = np.tensordot(points, cov, (1, 2))  # ∂V/∂p is this plus its transpose
    moment = points @ mean
    precision = _inverses(np.einsum("ga,gaij->gij", points, half))
    solved = np.einsum("gij,gj->gi", precision, moment)
    move = np.zeros_like(points)
    if free:
        half = half[:, free]
        pulled = np.einsum("gaij,gj->gai", half + half.swapaxes(2, 3), solved)
        gradient = np.einsum("gai,gi->ga", mean[free] - pulled / 2, solved)
        left = mean[free] - pulled
        bend = np.tensordot(solved, cov[free][:, :, free], (1, 1))
        hessian = left @ precision @ left.swapaxes(1, 2)
        hessian -= np.einsum("gabj,gj->gab", bend, solved)
        move[:, free] = -np.einsum("gab,gb->ga", _inverses(hessian), gradient)
    return (moment * solved).sum(axis=1), move


def _inverses(matrices: Floats) -> Floats:
    """Give generalised inverses of symmetric matrices, with eigenvalues made ≥ 0."""
    scale = np.sqrt(np.abs(np.diagonal(matrices, axis1=1, axis2=2)))[:, :, None]
    scale[scale == 0] = 1.0
    values, vectors = np.linalg.eigh(matrices / scale / scale.swapaxes(1, 2))
    values, vectors = np.abs(values), vectors / scale
    values[values <= 1e-12 * values.max(axis=1, keepdims=True)] = np.inf
    return vectors / values[:, None] @ vectors.swapaxes(1, 2)


def _accepted(
    mean: Floats, cov: Floats, j: int, critical: float
) -> list[tuple[float, float]]:
    """Give the pieces of effect j's set, in standard errors from θ̂."""

    def excess(step: float) -> float:
        return _profile(mean, cov, j, np.array([step]), critical / 2)[0] - critical

    inside = _profile(mean, cov, j, _GRID, critical) <= critical
    crossings = np.flatnonzero(inside[1:] != inside[:-1])
    ends = [optimize.brentq(excess, _GRID[i], _GRID[i + 1]) for i in crossings]
    ends = [-np.inf] * int(inside[0]) + ends + [np.inf] * int(inside[-1])
    return list(zip(ends[::2], ends[1::2], strict=True))
