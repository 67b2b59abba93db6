"""The conditional logit (Chamberlain 1980), for absorbed levels with few rows.

Given the number of events in a level, its effect drops out of the likelihood. The
index is θ′u + λ·h, where h is the rest of the learnt index. Absorbing has inflated
that too, which λ undoes.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.design import Design
from orthoreg.errors import DataError
from orthoreg.linalg import inverse
from orthoreg.models.glm.irls import (
    INDEX,
    WEIGHT,
    IndexFit,
    U,
    sampling_weights,
)
from orthoreg.newton import NewtonStep, newton

_TERMS = 16  # of the characteristic function; later ones are lost in rounding


@dataclass(frozen=True)
class _Rows:
    codes: Ints
    size: int  # the number of levels
    counts: Floats  # the rows that each stands for
    weights: Floats  # the same throughout a level
    y: Floats
    eta: Floats
    x: Floats  # u, then h

    def sums(self, *columns: Floats) -> Floats:
        """Add up columns by level, a row for each."""
        each = (np.bincount(self.codes, self.counts * x, self.size) for x in columns)
        return np.array(list(each))

    def demeaned(self, sums: Floats) -> Floats:
        """Give x less its levels' means, from the `sums` of w and of w·x."""
        return self.x - (sums[1:] / np.maximum(sums[0], 1e-300)).T[self.codes]


@dataclass(frozen=True)
class _Point:
    """The conditional likelihood at a `change` in (θ, λ), and its least squares."""

    change: Floats
    likelihood: float
    score: Floats
    information: Floats
    means: Blocks[Floats]
    weights: Blocks[Floats]
    x: Blocks[Floats]  # within the levels, under those weights


def solve(state: IndexFit, factor: int) -> Blocks[tuple[Floats, Floats, Floats]]:
    """Give each row's v, u and weight w, so that the score is w·u·(v − θ′u)."""
    params = state.params

    def read(block: Design) -> _Rows:
        way, c = block.absorbed[factor], block.columns
        x = np.column_stack([c[U], c[INDEX] - c[U] @ params])
        eta = c[INDEX] + block.row_offsets
        own = block.counts, sampling_weights(block), block.outcome
        return _Rows(way.codes, len(way.levels), *own, eta, x)

    rows = state.blocks.map(read)
    working = state.blocks.map(lambda block: block.columns[WEIGHT])
    # Within the levels, so that each one's expected events stay near its own.
    rows = rows.map(lambda r, x: replace(r, x=x), _within(rows, working)).keep()

    def propose(point: _Point) -> NewtonStep[_Point] | None:
        step = inverse(point.information)[0] @ point.score
        if step @ point.score < 1e-9:
            return None
        return NewtonStep(lambda length: _at(rows, point.change + length * step))

    start = _at(rows, np.zeros(len(params) + 1))
    point, converged = newton(start, propose, 100, lambda point: -point.likelihood)
    if not converged:
        raise DataError(
            "The conditional logit did not converge. Look for terms that predict the "
            "outcome perfectly, or leave out family= for a linear model."
        )
    theta, gram = params + point.change[:-1], point.information
    along = gram[-1, :-1] / (gram[-1, -1] or 1.0)

    def scores(r: _Rows, x: Floats, w: Floats, mean: Floats) -> tuple[Floats, ...]:
        u = x[:, :-1] - x[:, -1:] * along
        return u @ theta + (r.y - mean) / w, u, w

    return rows.map(scores, point.x, point.weights, point.means)  # type: ignore[arg-type]


def _at(rows: Blocks[_Rows], change: Floats) -> _Point:
    means, likelihood = _given_events(rows, change)
    weights = _information(rows, means)
    x = _within(rows, weights)
    total = rows.map(_products, x, weights, means).total()
    information, score = total[:, :-1], total[:, -1]
    if information[-1, -1] < 1e-12:  # there are no controls
        information[-1], information[:, -1] = 0.0, 0.0
    return _Point(change, likelihood, score, information, means, weights, x)


def _within(rows: Blocks[_Rows], weights: Blocks[Floats]) -> Blocks[Floats]:
    sums = rows.map(lambda r, w: r.sums(w, *(w * r.x.T)), weights).total()
    return rows.map(lambda r: r.demeaned(sums)).keep()


def _products(rows: _Rows, x: Floats, w: Floats, mean: Floats) -> Floats:
    weighted = x.T * (rows.counts * rows.weights)
    return weighted @ np.column_stack([w[:, None] * x, rows.y - mean])


def _information(rows: Blocks[_Rows], means: Blocks[Floats]) -> Blocks[Floats]:
    """Give weights whose demeaned products approximate the information (Hájek 1964)."""
    variances = means.map(lambda p: np.maximum(p * (1 - p), 1e-12))
    total, squares = rows.map(lambda r, d: r.sums(d, d * d), variances).total()
    # Demeaning takes this share from the rows' variances.
    lost = np.minimum(squares / np.maximum(total**2, 1e-300), 0.5)
    return rows.map(lambda r, d: d / (1 - lost[r.codes]), variances).keep()


def _given_events(rows: Blocks[_Rows], change: Floats) -> tuple[Blocks[Floats], float]:
    """Give each row's mean given its level's events, and the log likelihood.

    The chance of so many events is a Fourier sum of the characteristic function. That
    is a product over rows, so a level's rows need not be in one block.
    """
    chances = rows.map(lambda r: expit(np.clip(r.eta + r.x @ change, -30, 30))).keep()

    def moments(r: _Rows, p: Floats) -> Floats:
        logs = np.log(abs(1 - r.y - p))
        return r.sums(np.ones(len(p)), r.weights, r.y, p * (1 - p), logs)

    count, weight, events, variance, logs = rows.map(moments, chances).total()
    # 2·half + 1 points tell apart all the counts that have any chance.
    half = np.minimum(np.ceil(count / 2), np.ceil(4 * np.sqrt(variance)) + 4)
    terms = np.arange(1, min(half.max(), _TERMS) + 1)[:, None]
    angles = 2 * np.pi * terms / (2 * half + 1)
    turns = np.exp(1j * angles)

    def log_factors(r: _Rows, p: Floats) -> Floats:
        each = (np.log(1 - p + p * turn[r.codes]) for turn in turns)
        return np.array([r.sums(z.real, z.imag) for z in each])

    size, phase = rows.map(log_factors, chances).total().swapaxes(0, 1)
    phi = 2 * np.exp(size + 1j * (phase - angles * events)) * (terms <= half)
    whole = np.maximum(1 + phi.real.sum(axis=0), 1e-300)

    def mean(r: _Rows, p: Floats) -> Floats:
        total = np.ones(len(p))
        for weight, turn in zip(phi, turns, strict=True):
            own = turn[r.codes]
            total += (weight[r.codes] * own / (1 - p + p * own)).real
        return np.clip(p * total / whole[r.codes], 0, 1)

    likelihood = weight / np.maximum(count, 1) @ (logs - np.log(whole / (2 * half + 1)))
    return rows.map(mean, chances).keep(), float(likelihood)
