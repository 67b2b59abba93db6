"""The marginal likelihood of a ridge regression on some terms and a surface."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.evidence import inverted
from orthoreg.learners.surface import matern, with_jitter


def scales_of(free: Floats) -> Floats:
    """Turn the logs of the features' scales, and then a direction, into a matrix."""
    logs, direction = np.split(free, 2)
    return np.vstack([np.diag(np.exp(logs)), direction])


@dataclass
class SurfaceEvidence:
    """Some rows, as columns. The noise's variance is maximised out."""

    x: Floats  # the surface's features
    root: Floats  # of the weights, by which the target and the terms are multiplied
    target: Floats
    terms: Floats
    penalty: Floats
    curves: Bools  # the terms whose penalty may change
    count: float  # of independent rows that would tell as much

    def __post_init__(self) -> None:
        self.gram, self.cross = self.terms @ self.terms.T, self.terms @ self.target

    @cached_property
    def _inverse(self) -> Floats:
        return inverted(self.gram, self.penalty)[0]

    def gain(self, free: Floats, centres: Ints) -> tuple[float, float]:
        """Give the most χ² that a surface gains at these scales, and its variance.

        If it rests on rows that are noisier than the others, less of it counts.
        """
        points, y, inverse = scales_of(free) @ self.x, self.target, self._inverse
        values = matern(points[:, centres], points)[0]
        whiten = np.linalg.inv(np.linalg.cholesky(with_jitter(values[:, centres])))
        values *= self.root
        mixed, coef = values @ self.terms.T, inverse @ self.cross
        beyond = values @ values.T - mixed @ inverse @ mixed.T
        sizes, turn = np.linalg.eigh(whiten @ beyond @ whiten.T)
        squares = (turn.T @ whiten @ (values @ y - mixed @ coef)) ** 2
        variances = np.exp(np.arange(-8.0, 4.0))
        ratios = 1 + variances[:, None] * sizes.clip(0)
        explained = variances * (squares / ratios).sum(axis=1)
        left = 1 - explained / max(y @ y - coef @ self.cross, 1e-12)
        gains = -self.count * np.log(left.clip(1e-12)) - np.log(ratios).sum(axis=1)
        gain, best = float(gains.max()), int(gains.argmax())
        if gain > 1:
            leading = turn.T[-12:] @ whiten
            rest = leading @ values - leading @ mixed @ inverse @ self.terms
            leverage, squares = (
                1 / ratios[best, -12:] @ rest**2,
                (y - coef @ self.terms) ** 2,
            )
            noisier = max(np.average(squares, weights=leverage) / squares.mean(), 1)
            gain += self.count * np.log(left[best].clip(1e-12)) * (1 - 1 / noisier)
        return gain, float(variances[best])

    def loss(self, logs: Floats, count: int) -> tuple[float, Floats]:
        """Give −2 log likelihood and its gradient, with the first rows as centres.

        `logs` has those of the surface's variance and of a factor on the penalties of
        the `curves`, and then the argument of `scales_of`.
        """
        y, terms, q = self.target, self.terms, len(self.terms)
        points, variance = scales_of(logs[2:]) @ self.x, np.exp(logs[0])
        penalty = self.penalty * np.exp(logs[1] * self.curves)
        m = min(count, len(y) // 2)
        values, decay = matern(centres := points[:, :m], points)
        own = with_jitter(values[:, :m])
        values *= self.root
        mixed, cross = values @ terms.T, np.r_[self.cross, values @ y]
        upper = [self.gram + np.diag(penalty), mixed.T]
        lower = [mixed, values @ values.T + own / variance]
        inverse, log_det = inverted(np.block([upper, lower]))
        own_inverse, own_log_det = inverted(own)
        coef = inverse @ cross
        noise = max((y @ y - coef @ cross) / self.count, 1e-12)
        # The constant keeps it far from zero, as the optimiser's tolerance is relative.
        relative = noise * self.count / (len(y) * (y.var() + 1e-12))
        loss = self.count * (np.log(relative) + 5) + log_det
        loss -= np.log(penalty).sum() + own_log_det - m * logs[0]

        # Its slopes in the prior's precision, in each covariance, and in each point.
        by_prior = inverse + np.outer(coef, coef / noise)
        residual = y - coef[:q] @ terms - coef[q:] @ values
        slopes = inverse[q:, q:] @ values
        slopes += np.c_[inverse[q:, :q], -coef[q:] / noise] @ np.r_[terms, [residual]]
        slopes *= 2 * self.root
        slopes[:, :m] += by_prior[q:, q:] / variance - own_inverse
        slopes *= decay
        by_point = centres @ slopes - points * slopes.sum(axis=0)
        by_point[:, :m] += points @ slopes.T - centres * slopes.sum(axis=1)
        by_scale = (by_point * points)[:-1].sum(axis=1)
        by_curves = self.curves @ (by_prior.diagonal()[:q] * penalty - 1)
        by_variance = m - np.vdot(by_prior[q:, q:], own) / variance
        return float(loss), np.r_[
            by_variance, by_curves, by_scale, self.x @ by_point[-1]
        ]
