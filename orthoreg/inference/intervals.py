"""Intervals beyond the usual ones: robust to weak moments, and simultaneous."""

from collections.abc import Iterator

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
_MAX_DRAWN = 10_000_000  # numbers held at once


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


def simultaneous_critical_value(
    cov: Floats, alpha: float, df: float | None, draws: int, seed: int
) -> float:
    """Give the 1 − alpha quantile of the largest |t|, by multiplier bootstrap."""
    _check_draws(draws, int(np.ceil(10 / alpha)))
    known = np.diag(cov) > 0
    if known.sum() <= 1:
        return 0.0  # the ordinary critical value is exact
    parts = _null_draws(cov[known][:, known], df, draws, seed)
    return float(np.quantile(np.concatenate([t.max(axis=1) for t in parts]), 1 - alpha))


def romano_wolf(
    tvalues: Floats, cov: Floats, df: float | None, draws: int, seed: int
) -> Floats:
    """Give Romano and Wolf's (2005) step-down p-values.

    Each |t| is set against the largest draw among itself and all smaller ones.
    """
    _check_draws(draws, 100)
    order = np.argsort(np.abs(tvalues))
    beyond = sum(
        (np.maximum.accumulate(t[:, order], axis=1) >= np.abs(tvalues)[order]).sum(0)
        for t in _null_draws(cov, df, draws, seed)
    )
    pvalues = np.empty(len(order))
    pvalues[order[::-1]] = np.maximum.accumulate(np.flip(beyond) / draws)
    return pvalues


def _null_draws(
    cov: Floats, df: float | None, draws: int, seed: int
) -> Iterator[Floats]:
    """Yield draws of every |t| under the null, a few rows at a time.

    With a Gaussian multiplier on each row's or cluster's influence, a bootstrap
    draw is exactly Gaussian with the sandwich as its covariance. So we draw from
    that, which needs no rows and also serves two-way clusters and HAC.
    """
    size = np.sqrt(np.diag(cov))
    values, vectors = np.linalg.eigh(cov / np.outer(size, size))
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    rng, step = np.random.default_rng(seed), max(_MAX_DRAWN // len(cov), 1)
    for start in range(0, draws, step):
        t = np.abs(rng.standard_normal((min(step, draws - start), len(cov))) @ root)
        yield t if df is None else t / np.sqrt(rng.chisquare(df, (len(t), 1)) / df)


def _check_draws(draws: int, least: int) -> None:
    if not isinstance(draws, int | np.integer) or not least <= draws <= 10**7:
        raise OrthoregError(
            f"draws must be a count from {least} to 10 million, not {draws!r}."
        )
