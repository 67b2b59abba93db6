"""Indices of the controls, for networks to start from.

A border that slants through many controls would cost each of its gates a weight for
every one, and so would stairs in a score. Gates that read a few indices share those.
"""

from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats
from orthoreg.learners.network_examples import Examples

_FEW = 3  # directions
_FINER = 3, 16, 32  # ramps along a single index, in turn
_RAMPS, _STEEP = 64, 1.3  # across a few directions
_STRIDES = 1.5, 0.5  # times a step of Gauss-Newton, which falls short at a jump
_LEAST = 0.003  # the share of the error that a step must remove
# The df of an index's weight, which seeks out noise, and of a ramp, which overlaps
# with others. Pure noise then seldom gains, in up to 40 controls.
_PER_WEIGHT, _PER_RAMP = 2.4, 0.75
_HELD = 4.0  # the squared t statistic from which a single index holds a control
_SPREAD = 0.15  # the share of the slopes' variance that lies beyond a few controls
_CHANCE = 5.0  # the χ² that each weight adds to that variance, by fitting noise


def first_indices(rows: Examples, before: Floats, bar: float) -> Floats | None:
    """Give sets of indices, (sets, indices, inputs), if networks may gain by any.

    The terms leave the residuals `before`. Indices are offered if they mix many
    controls, and a smooth function of them gains half as much as the terms beyond
    lines. A single one also is if a curve along it beats the terms by a `bar`. It
    comes first in a set, and an index that the set leaves out is zero.
    """
    y, lines = rows.net(rows.target), rows.net(rows.inputs[: 1 + rows.n_controls])
    left = y - _ridge(lines, y) @ lines
    half = max(rows.gain(left, before, 0), 0) / 2

    def mixes(fit: _Ridges) -> bool:
        return fit.gain(rows, left) > half and fit.spread() > _SPREAD

    indices, sets = np.zeros((1 + _FEW, 1 + 2 * rows.n_controls)), []
    if (single := _single_index(rows)).gain(rows, before) > bar or mixes(single):
        indices[:1] = single.weights
        sets += [[1, 0, 0, 0]] * _FEW
    if mixes(few := _few_directions(rows, left)):
        indices[1:] = few.ranked(rows)
        sets += [[0, 1, 1, 0], [0, 1, 1, 1], [0, 1, 0, 0]]
    return np.array(sets)[..., None] * indices if sets else None


class _Ridges(NamedTuple):
    """A regression on ramps across some indices (Friedman and Stuetzle 1981)."""

    weights: Floats  # (indices, inputs), of standardised indices
    columns: Floats
    slopes: Floats  # of the fit in each index
    left: Floats

    @classmethod
    def at(cls, rows: Examples, weights: Floats, count: int) -> "_Ridges":
        """Fit so many ramps. Along one index they are as steep as they are close."""
        indices = weights.astype(np.float32) @ rows.inputs[: weights.shape[1]]
        scale, k = indices.std(axis=1, keepdims=True) + 1e-6, len(weights)
        indices /= scale
        low, high = np.quantile(indices, [0.01, 0.99] if k == 1 else [0.05, 0.95])
        if k == 1:
            turns = np.full((count, 1), steep := (count - 1) / (high - low + 1e-3))
        else:
            turns, steep = np.random.default_rng(0).standard_normal((count, k)), _STEEP
            turns *= steep / np.linalg.norm(turns, axis=1, keepdims=True)
        turns = turns.astype(np.float32)
        cuts = np.linspace(steep * low, steep * high, count, dtype=np.float32)
        ramps = np.tanh(turns @ indices - cuts[:, None])
        columns = rows.net(np.vstack([rows.inputs[:1], indices, ramps]))
        y = rows.net(rows.target)
        _, lines, heights = np.split(coef := _ridge(columns, y), [1, 1 + k])
        slopes = lines[:, None] + turns.T * heights @ (1 - ramps**2)
        return cls(weights / scale, columns, slopes, y - coef @ columns)

    def turned(self, rows: Examples, steps: int) -> "_Ridges":
        """Move the weights that are not zero, for as long as that gains."""
        index, column = np.nonzero(self.weights)
        fit, count = self, len(self.columns) - 1 - len(self.weights)
        for _ in range(steps):
            moves = rows.net(fit.slopes[index] * rows.inputs[column])
            step = _ridge(np.vstack([moves, fit.columns]), fit.left)
            for stride in _STRIDES:
                weights = fit.weights.copy()
                weights[index, column] += stride * step[: len(index)]
                tried = _Ridges.at(rows, weights, count)
                if tried.left @ tried.left < (1 - _LEAST) * (fit.left @ fit.left):
                    fit = tried
                    break
            else:
                break
        return fit

    def gain(self, rows: Examples, before: Floats) -> float:
        """Give what it gains on some residuals, beyond its cost."""
        df = _PER_WEIGHT * int(np.count_nonzero(self.weights))
        df += _PER_RAMP * len(self.columns)
        return rows.gain(before, self.left, df)

    def spread(self) -> float:
        """Give the share of its slopes' variance that a few inputs do not hold."""
        varying = np.atleast_2d(np.cov(self.slopes)) @ self.weights * self.weights
        sizes, noise = np.sort(varying.sum(axis=0)), np.mean(self.left**2)
        chance = _CHANCE * np.count_nonzero(self.weights) * noise / len(self.left)
        return float((sizes[:-_FEW].sum() - chance) / (sizes.sum() + 1e-12))

    def ranked(self, rows: Examples) -> Floats:
        """Give uncorrelated indices, by how its slope varies along each (Xia 2002)."""
        indices = self.weights @ rows.inputs[: self.weights.shape[1]]
        root = np.linalg.cholesky(np.cov(indices) + 1e-3 * np.eye(len(indices)))
        turn = np.linalg.eigh(root.T @ np.cov(self.slopes) @ root)[1][:, ::-1]
        weights = np.linalg.solve(root.T, turn).T @ self.weights
        return weights * np.sign(weights.sum(axis=1, keepdims=True))  # not by rounding


def _ridge(x: Floats, y: Floats) -> Floats:
    gram = (x @ x.T).astype(float)
    gram += np.diag(0.3 + 1e-6 * gram.diagonal())
    return np.linalg.solve(gram, x @ y).astype(np.float32)


def _single_index(rows: Examples) -> _Ridges:
    """Fit one curve along a sum of the controls and their squares (Ichimura 1993)."""
    x = rows.net(rows.inputs[: 1 + 2 * rows.n_controls]).astype(float)
    y = rows.net(rows.target)
    inverse = np.linalg.inv(x @ x.T + np.eye(len(x)))
    coef = inverse @ (x @ y)
    strength = coef**2 / (inverse.diagonal() * np.var(y - coef @ x) + 1e-12)
    straight, bent = strength[1:].reshape(2, -1)
    either = np.maximum(straight, bent / 2)
    held = either >= min(_HELD, either.max())
    # The more controls it holds, the more of their squares would only add noise.
    weights = coef[None] * np.r_[False, held, held & (bent > held.sum() - _FEW)]
    if held.sum() > 2 * _FEW:  # then the faint ones have a part too, which jumps show
        weights[0, 1 : 1 + len(held)] = coef[1 : 1 + len(held)]
    for count in _FINER:
        fit = _Ridges.at(rows, weights, count).turned(rows, 4)
        weights = fit.weights
    return fit


def _few_directions(rows: Examples, left: Floats) -> _Ridges:
    """Start from the lines, and from the Hessian of what they have `left` (Li 1992)."""
    p, y = rows.n_controls, rows.net(rows.target)
    z = rows.inputs[1 : 1 + p]
    values, vectors = np.linalg.eigh(np.cov(z))
    whiten = vectors / np.sqrt(values.clip(0.05)) @ vectors.T
    z = whiten.astype(np.float32) @ z
    slope = z @ (rows.root * y) / (y.std() + 1e-6)
    hessian = z * rows.root * (left / (left.std() + 1e-6)).clip(-2, 2) @ z.T
    # Under noise the two parts are of one size.
    turn = np.linalg.eigh(np.outer(slope, slope) + hessian @ hessian / 4)[1].T[::-1]
    turn = (turn * np.sign(turn.sum(axis=1, keepdims=True)))[:_FEW]
    weights = np.pad(turn @ whiten, [(0, _FEW - len(turn)), (1, p)])
    return _Ridges.at(rows, weights, _RAMPS).turned(rows, 16)
