"""Propensities that a doubly robust score can safely divide by, for `irm` and `did`."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import special

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.newton import NewtonStep, newton

_GRID = special.expit(np.linspace(-15, 5, 1000))


@dataclass(frozen=True)
class Calibration:
    """Platt scaling: a logit of the treatment on its out-of-fold log odds.

    It undoes a learner's overconfidence or shrinkage, and flattens propensities that
    are only noise.
    """

    intercept: float
    slope: float
    margin: float  # predictions stay this far from 0 and 1, which forests do reach

    def __call__(self, propensity: Floats) -> Floats:
        """Calibrate propensities."""
        log_odds = _log_odds(propensity, self.margin)
        return special.expit(self.intercept + self.slope * log_odds)

    @classmethod
    def fit(
        cls, blocks: Blocks[tuple[Floats, Floats, Floats]], nobs: float
    ) -> "Calibration":
        """Fit it to blocks of (propensity, 0/1 treatment, weight), of `nobs` rows."""
        treated, weight = blocks.reduce(lambda b: np.array([b[2] @ b[1], b[2].sum()]))
        share, margin = treated / weight, 0.5 / nobs
        # Platt's softened labels keep the fit finite when the arms are separated.
        low, high = 1 / (nobs * (1 - share) + 2), 1 - 1 / (nobs * share + 2)
        rows = blocks.map(
            lambda b: (
                _log_odds(b[0], margin),
                low + (high - low) * b[1],
                b[2] * (nobs / weight),
            )
        ).keep()
        flat = np.array([special.logit(share), 0.0])
        start = _Line(rows, flat)
        line = newton(start, _Line.step, 50, lambda line: line.sums[0])[0].coef
        intercept, slope = line if line[1] > 0 else flat
        return cls(float(intercept), float(slope), margin)


def _log_odds(propensity: Floats, margin: float) -> Floats:
    return special.logit(np.clip(propensity, margin, 1 - margin))


@dataclass(frozen=True)
class _Line:
    """A logit on blocks of (log odds, label, weight), at an intercept and a slope."""

    rows: Blocks[tuple[Floats, Floats, Floats]]
    coef: Floats

    @cached_property
    def sums(self) -> Floats:
        """The loss, its score and its information, end to end."""
        # A weak prior, N(1, 1), settles the slope of constant predictions.
        gap = self.coef[1] - 1
        prior = np.array([gap**2 / 2, 0, -gap, 0, 0, 0, 1])
        return self.rows.reduce(partial(_logit_sums, self.coef)) + prior

    def step(self) -> NewtonStep["_Line"]:
        score = self.sums[1:3]
        change = np.linalg.solve(self.sums[3:].reshape(2, 2), score)
        return NewtonStep(
            lambda length: _Line(self.rows, self.coef + length * change),
            last=bool(change @ score < 1e-9),
        )


def _logit_sums(coef: Floats, block: tuple[Floats, Floats, Floats]) -> Floats:
    log_odds, labels, weights = block
    x = np.vstack([np.ones(len(log_odds)), log_odds])
    index = coef @ x
    mean = special.expit(index)
    loss = weights @ (np.logaddexp(0, index) - labels * index)
    information = (x * (weights * mean * (1 - mean))) @ x.T
    return np.hstack([loss, x @ (weights * (labels - mean)), information.ravel()])


def propensity_floors(
    counts: Floats, on_treated: bool, weights: Floats | None = None
) -> Floats:
    """Give the least propensity of each arm, from their rows; the reference is first.

    No row then carries more than about 1 / √n of its arm's weight, where n counts the
    smallest arm, as in truncated importance sampling (Ionides 2008). The bound
    vanishes as n grows. The effect on the treated divides only by the reference's.
    Propensities are those of the population, in which the arms have these `weights`.
    """
    weights = counts if weights is None else weights
    least = np.sqrt(np.min(counts)) * np.divide(weights, counts)
    if on_treated:
        return np.eye(len(counts))[0] * least[0] / (least[0] + np.sum(weights[1:]))
    return least / np.sum(weights)


def tail_floor(blocks: Blocks[tuple[Floats, Floats, Floats]]) -> float:
    """Give the least propensity that an arm's own rows bear out.

    That is the arm's least share among all rows up to some propensity, once they hold
    one of its rows. So its k least likely rows stand in for no more rows than lie that
    far out, however sure the learner is. The blocks are as in `Calibration.fit`.
    """

    def sums(block: tuple[Floats, Floats, Floats]) -> Floats:
        propensity, member, weights = block
        bins = np.searchsorted(_GRID, propensity)
        size = len(_GRID) + 1
        return np.array([np.bincount(bins, weights * x, size) for x in (member, 1)])

    own, everyone = blocks.reduce(sums).cumsum(axis=1)
    shares = own[own > 0] / everyone[own > 0]
    # Weights within four times the arm's mean do no harm, and are left alone.
    return float(min(shares.min(), shares[-1] / 4))
