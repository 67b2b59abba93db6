"""The functions in which an outcome was learnt, and weights that balance them.

An estimate that is Σ γ·y has the bias that γ leaves unbalanced of the outcome's mean.
A ridge regression on these functions, with far less penalty than predicts best, moves
γ so that next to none of them is left (Hirshberg and Wager 2021).
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import linalg

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.learners.base import Block, Task
from orthoreg.learners.basis import TermBasis
from orthoreg.learners.basis_regression import chunks

_LOOSER = 5.0  # than the penalty that predicts best
_COARSE = 4  # the surface's centres, over those of the coarser span


@dataclass(frozen=True)
class Span:
    """A basis on a task's rows, with its weighted Gram matrix and its penalty."""

    task: Task
    basis: TermBasis
    gram: Floats
    penalty: Floats
    # For a probability, the slope of each arm's in its log odds.
    slopes: Blocks[Floats] | None = None

    @cached_property
    def _factor(self) -> Floats:
        return np.linalg.cholesky(self.gram + self.penalty / _LOOSER)

    @property
    def coarse(self) -> int:
        """The width of the basis with a quarter of the surface's centres."""
        return len(self.basis.terms) + len(self.basis.surface or ()) // _COARSE

    @property
    def beyond(self) -> float:
        """The bias that the centres leave, over what the last of them removed.

        Beside an edge or a kink, four times the centres leave about half the error.
        Nothing lies beyond them if every row is one.
        """
        return 1 - len(self.basis.surface or ()) / self.task.nobs

    def functions(self, loads: Blocks[Floats]) -> tuple[Blocks[Floats], Floats]:
        """Give the functions along which γ is to move, and their coefficients.

        `loads` are the slopes of some estimates in each row's predicted outcome under
        each arm, (rows, arms, estimates). Each estimate gets a function, and then each
        gets one more from a coarser span.
        """
        task, basis = self.task, self.basis
        if self.slopes is not None:
            loads = loads.map(lambda x, slope: x * slope[..., None], self.slopes)
        imbalance = task.blocks.map(partial(_cross, basis), loads).total()
        coef = np.hstack(
            [self._solve(imbalance, q) for q in (basis.width, self.coarse)]
        )
        values = task.blocks.map(partial(_combine, basis, coef)).keep()
        return values if task.demean is None else task.demean(values).keep(), coef

    def balance(self, loads: Blocks[Floats]) -> Blocks[Floats]:
        """Give what to add to the rows' weights γ, as (rows, 2, estimates)."""
        task, (values, coef) = self.task, self.functions(loads)
        added = task.blocks.map(lambda x, f: f * x.row_weights[:, None], values).keep()
        length = np.ones(coef.shape[1])
        if task.demean is not None:  # the Gram matrix may then be a subsample's
            squares = added.map(lambda x, f: (x * f).sum(axis=0), values).total()
            expected = (coef * (self.gram @ coef)).sum(axis=0)
            length = np.minimum(1, 1.2 * expected / np.maximum(squares, 1e-300))
        shape = 2, coef.shape[1] // 2
        return added.map(lambda x: (x * length).reshape(len(x), *shape))

    def _solve(self, imbalance: Floats, q: int) -> Floats:
        """Fit an imbalance in the first q functions, and then what that leaves."""
        coef, factor = np.zeros_like(imbalance), (self._factor[:q, :q], True)
        for _ in range(2):
            coef[:q] += linalg.cho_solve(factor, (imbalance - self.gram @ coef)[:q])
        return coef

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


def _gram(basis: TermBasis, block: Block) -> Floats:
    total = np.zeros((basis.width, basis.width))
    for _, piece in chunks(block.take(np.flatnonzero(block.row_weights)), basis):
        values = basis.at(basis.read(piece)) * np.sqrt(piece.row_weights)
        total += values @ values.T
    return total


def _cross(basis: TermBasis, block: Block, loads: Floats) -> Floats:
    total = np.zeros((basis.width, loads.shape[2]))
    for rows, piece in chunks(block, basis):
        for arm in range(loads.shape[1]):
            total += basis.at(basis.read(piece, arm)) @ loads[rows, arm]
    return total


def _combine(basis: TermBasis, coef: Floats, block: Block) -> Floats:
    values = np.empty((block.nobs, coef.shape[1]), order="F")
    for rows, piece in chunks(block, basis):
        values[rows] = (coef.T @ basis.at(basis.read(piece))).T
    return values
