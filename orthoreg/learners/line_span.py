"""Weights that balance the controls' own lines, where those are too many for a basis.

As in `span`, a ridge regression moves γ. It reads the Gram matrix that the lasso did.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.learners.arm_lines import ArmLines
from orthoreg.learners.base import Block, Learned, Task
from orthoreg.learners.covariances import (
    FoldCovariances,
    cross_products,
    whole_covariances,
)
from orthoreg.learners.design_effects import control_repeats
from orthoreg.learners.line_prior import line_prior
from orthoreg.learners.linear import LinearFolds
from orthoreg.learners.span import LOOSER, loosest
from orthoreg.linalg import conjugate_gradients


@dataclass(frozen=True)
class LineSpan:
    """The lines of a task's rows, or of their design for all `arms`."""

    task: Task
    arms: ArmLines | None
    whole: FoldCovariances
    centre: Floats  # the columns' means
    prior: Floats  # the variance of each standardised slope, over the noise's
    costliest: float  # the factor by which the variance may rise
    reach: float  # the share of the lines for which there are rows enough
    unfitted: float  # the share of the residuals' variance that lies in the others

    @classmethod
    def of(
        cls, task: Task, arms: ArmLines | None, fitted: Task, lasso: Learned
    ) -> "LineSpan":
        """Read the prior from a `lasso`, which was `fitted` on the task's design."""
        whole, p = whole_covariances(fitted), len(fitted.controls)
        groups = np.arange(p)[None] if arms is None else arms.places[:, 1:]
        rows = (whole.count[0] - task.n_levels) / control_repeats(task)
        centre = (whole.mean[0] + cross_products(fitted).centre)[:p]
        prior = line_prior(whole, _found(fitted, lasso), groups, rows)
        return cls(task, arms, whole, centre, *prior)

    def widened(self, prior: Floats) -> "LineSpan":
        """Give the same lines, each with at least this `prior`."""
        return replace(self, prior=np.maximum(self.prior, prior))

    @property
    def repeats(self) -> float:
        """How many rows tell as much of a line as an independent one."""
        return control_repeats(self.task)

    @property
    def width(self) -> int:
        """The number of lines."""
        return int(np.count_nonzero(self._units))

    def balance(
        self,
        loads: Blocks[Floats],
        squares: Floats | None = None,
        most: Floats | float = np.inf,
    ) -> Blocks[Floats]:
        """Give what to add to the rows' γ; see `Span.balance`."""
        blocks, units = self.task.blocks, self._units
        sums = blocks.map(partial(_cross, self.arms), loads).total()
        centred = sums[1:] - np.outer(self.centre, sums[0])
        imbalance = np.vstack([sums[:1], units * centred])
        coef = loosest(
            self._solver, self._times, imbalance, squares, most, self.costliest
        )
        line = LinearFolds(
            self.centre, (units * coef[1:]).T[None], coef[:1], np.zeros(1, int)
        )
        return blocks.map(partial(_weighted, self.arms, line)).keep()

    @property
    def _units(self) -> Floats:
        """What standardises each line, or drops it."""
        return np.c_[self.whole.inverse[0, : len(self.prior)] * (self.prior > 0)]

    def _times(self, coef: Floats) -> Floats:
        """Multiply by the Gram matrix of the constant and the standardised lines."""
        lines = self.whole.correlate(coef[1:].T[None], np.zeros(1, int))[0].T
        return self.whole.weight * np.vstack([coef[:1], lines * np.c_[self.prior > 0]])

    def _solver(self, looser: float) -> Callable[[Floats], Floats]:
        """Give the ridge regression whose prior is so many times wider."""
        spread = looser * self.whole.count / self.repeats * self.prior
        if self.arms is not None:  # where it costs too much, their own lines go first
            spread[self.arms.places[1:]] *= (looser / LOOSER) ** 3
        root = np.sqrt(np.r_[1.0, spread / (1 + spread)])  # gives a unit diagonal
        weight = self.whole.weight

        def times(x: Floats) -> Floats:
            return root * self._times((root * x).T).T / weight + (1 - root**2) * x

        def solve(right: Floats) -> Floats:
            right = root * right.T / weight
            tolerance = 1e-10 * np.linalg.norm(right, axis=1)
            return (root * conjugate_gradients(times, right, tolerance, 500)[0]).T

        return solve


def _found(task: Task, lasso: Learned) -> Floats:
    """Give the squares of the standardised slopes over the noise, (targets, lines)."""
    models, whole = cast(LinearFolds, lasso.models), whole_covariances(task)
    squares = task.blocks.map(
        lambda x, fit: x.row_weights @ (x.targets - fit) ** 2, lasso.predictions
    )
    noise = np.c_[squares.total() / whole.weight + 1e-300]
    coef = models.coef[models.used] * whole.scale[0, : len(task.controls)]
    # A probability's slope is that of its log odds, times its variance.
    return np.mean(coef**2, axis=0) * (1 / noise if task.family is None else noise)


def _cross(arms: ArmLines | None, block: Block, loads: Floats) -> Floats:
    """Sum the loads, and their products with each line; (1 + lines, estimates)."""
    total = 0.0
    for arm, own in enumerate(loads.swapaxes(0, 1)):
        x = block if arms is None else arms.design(block, arm)
        rest = [] if x.sparse is None else [x.sparse.T @ own]
        total += np.vstack([own.sum(axis=0), x.dense.T @ own, *rest])
    return np.asarray(total)


def _weighted(arms: ArmLines | None, line: LinearFolds, block: Block) -> Floats:
    values = line.predict(block if arms is None else arms.design(block))
    return values * block.row_weights[:, None]
