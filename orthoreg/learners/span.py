"""The functions in which an outcome was learnt, and weights that balance them.

An estimate that is Σ γ·y has the bias that γ leaves unbalanced of the outcome's mean.
A ridge regression on these functions, with far less penalty than predicts best, moves
γ so that next to none of them is left (Hirshberg and Wager 2021).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.learners.base import Block, Task
from orthoreg.learners.basis import TermBasis
from orthoreg.learners.basis_regression import chunks
from orthoreg.linalg import cholesky, solve_factored

LOOSER = 5.0  # than the penalty that predicts best
COSTLIEST = 2.5  # the factor by which the variance may rise
# The last steps are long. They serve a fit that has all but interpolated its rows.
_TRIED = LOOSER * np.r_[0.7 ** np.arange(20), np.geomspace(3e-4, 1e-14, 22)]


@dataclass(frozen=True)
class Span:
    """A basis on a task's rows, with its weighted Gram matrix and its penalty."""

    task: Task
    basis: TermBasis
    gram: Floats
    penalty: Floats
    # For a probability, the slope of each arm's in its log odds.
    slopes: Blocks[Floats] | None = None

    @property
    def width(self) -> int:
        """The number of functions."""
        return self.basis.width

    def functions(
        self,
        loads: Blocks[Floats],
        squares: Floats | None = None,
        most: Floats | float = np.inf,
    ) -> tuple[Blocks[Floats], Floats]:
        """Give the function along which each estimate's γ is to move, and its terms.

        `loads` are the slopes of the estimates in each row's predicted outcome under
        each arm, (rows, arms, estimates). If γ is a residual u, its weighted `squares`
        keep the balance from using it all up. The function's own are at `most` so much.
        """
        task, basis = self.task, self.basis
        if self.slopes is not None:
            loads = loads.map(lambda x, slope: x * slope[..., None], self.slopes)
        imbalance = task.blocks.map(partial(_cross, basis), loads).total()
        coef = loosest(self._solver, self.gram.dot, imbalance, squares, most)
        values = task.blocks.map(partial(_combine, basis, coef)).keep()
        return values if task.demean is None else task.demean(values).keep(), coef

    def _solver(self, looser: float) -> Callable[[Floats], Floats]:
        return partial(solve_factored, cholesky(self.gram, self.penalty / looser))

    def balance(
        self,
        loads: Blocks[Floats],
        squares: Floats | None = None,
        most: Floats | float = np.inf,
    ) -> Blocks[Floats]:
        """Give what to add to the rows' γ, times their weights; (rows, estimates)."""
        values, coef = self.functions(loads, squares, most)
        added = self.task.blocks.map(lambda x, f: f * x.row_weights[:, None], values)
        if self.task.demean is None:
            return added
        # The Gram matrix may be a subsample's, which would let the step overshoot.
        found = added.map(lambda x, f: (x * f).sum(axis=0), values).total()
        expected = (coef * (self.gram @ coef)).sum(axis=0)
        length = np.minimum(1, 1.2 * expected / np.maximum(found, 1e-300))
        return added.map(lambda x: x * length)

    def reweighted(self, weights: Blocks[Floats]) -> "Span":
        """Give the same span on other rows, which share the same prior per weight."""
        blocks = self.task.blocks.map(lambda x, w: replace(x, weights=w), weights)
        old, new = (
            x.reduce(lambda b: b.row_weights.sum()) for x in (self.task.blocks, blocks)
        )
        gram = blocks.reduce(partial(_gram, self.basis))
        return Span(
            replace(self.task, blocks=blocks),
            self.basis,
            gram,
            self.penalty * new / old,
        )

    def for_logit(self, means: Blocks[Floats], low: float, high: float) -> "Span":
        """Give the span of a probability between two values, whose means are these."""

        def slopes(x: Any) -> Floats:
            return (x - low) * (high - x) / (high - low) ** 2

        return replace(self, slopes=means.map(slopes))


def loosest(
    solver: Callable[[float], Callable[[Floats], Floats]],
    gram: Callable[[Floats], Floats],
    imbalance: Floats,
    squares: Floats | None,
    most: Floats | float,
    costliest: float = COSTLIEST,
) -> Floats:
    """Regress an `imbalance` twice, under the least penalty that is not too costly.

    `solver` takes the factor by which the penalty is loosened, and `gram` multiplies by
    the Gram matrix. The others are as in `Span.functions`.
    """
    for looser in _TRIED:
        solve = solver(looser)
        coef = solve(imbalance)
        coef += solve(imbalance - gram(coef))  # the rest
        own = (coef * gram(coef)).sum(axis=0)
        cheap = own <= most
        if squares is not None:
            kept = squares - (coef * imbalance).sum(axis=0)  # Σ w·γ·u
            cheap &= (2 * kept - squares + own) * squares <= costliest * kept**2
        if cheap.all():
            break
    return coef


def _gram(basis: TermBasis, block: Block) -> Floats:
    total = np.zeros((basis.width, basis.width))
    for _, piece in chunks(block.take(np.flatnonzero(block.row_weights)), basis):
        values = basis.at(basis.read(piece)) * np.sqrt(piece.row_weights)
        total += values @ values.T
    return total


def _cross(basis: TermBasis, block: Block, loads: Floats) -> Floats:
    total = np.zeros((basis.width, loads.shape[2]))
    (common, shared), (rest, own) = basis.by_arm()
    for rows, piece in chunks(block, basis):
        total[common] += shared.at(basis.read(piece, 0)) @ loads[rows].sum(axis=1)
        for arm in range(loads.shape[1]) if len(rest) else ():
            total[rest] += own.at(basis.read(piece, arm)) @ loads[rows, arm]
    return total


def _combine(basis: TermBasis, coef: Floats, block: Block) -> Floats:
    values = np.empty((block.nobs, coef.shape[1]), order="F")
    for rows, piece in chunks(block, basis):
        values[rows] = basis.sums(coef.T, basis.read(piece)).T
    return values
