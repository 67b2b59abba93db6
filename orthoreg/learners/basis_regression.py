"""One target's fitted models: a regression on a basis, and trees, in every fold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from orthoreg._typing import Floats
from orthoreg.learners.base import Block, FoldModels
from orthoreg.learners.basis import TermBasis
from orthoreg.learners.blend import FoldFit
from orthoreg.learners.boosting import Ensemble, sum_trees
from orthoreg.saved import record

_CHUNK = 2**19  # values of a basis that are evaluated at once


def chunks(block: Block, basis: TermBasis) -> Iterator[tuple[slice, Block]]:
    """Cut a block into runs of rows, whose values of a basis fit in the cache."""
    step = int(np.clip(_CHUNK // basis.width, 1024, 8192))
    for start in range(0, block.nobs, step):
        rows = slice(start, start + step)
        yield rows, block.view(rows)


def link(means: Floats, centre: float, scale: float, logit: bool) -> Floats:
    """Put means on the scale of a `BasisRegression`'s scores."""
    if logit:
        return special.logit(np.clip(means, 1e-6, 1 - 1e-6))
    return (means - centre) / scale


@record("basis_regression")
@dataclass(frozen=True)
class BasisRegression:
    """Every fold's fit of one target, with a column per arm.

    Its mean is centre + scale·g(coef·terms + trees + offset), where g is the logistic
    function or the identity.
    """

    basis: TermBasis
    coef: Floats  # (folds, the basis's width)
    trees: tuple[Ensemble, ...]  # one per fold, or none
    bounds: tuple[float, float]  # of the terms' sum, as products can run wild
    logit: bool
    centre: float
    scale: float
    offset: FoldModels | None = None  # its means, on the link's scale

    def predict(self, block: Block, fold: int | None = None) -> Floats:
        """Predict by one fold's model, or by the mean over folds of the scores."""
        scores = self.scores(block)
        offset = None if self.offset is None else self.offset.predict(block, fold)
        score = scores.mean(axis=2) if fold is None else scores[..., fold]
        return self.mean(score, offset)

    def by_fold(self, column: int) -> list[Any]:
        """Give each fold's model of one arm."""
        return [FoldFit(self, column, fold) for fold in range(len(self.coef))]

    def scores(self, block: Block) -> Floats:
        """Predict on the link's scale, (rows, arms, folds)."""
        n_arms = self.basis.features.n_arms
        scores = np.empty((len(self.coef), n_arms, block.nobs))
        (common, shared), (rest, own) = self.basis.by_arm()
        for rows, piece in chunks(block, self.basis):
            for arm in range(n_arms):
                z = self.basis.read(piece, arm)
                if arm == 0:
                    base = shared.sums(self.coef[:, common], z)
                each = np.clip(base + own.sums(self.coef[:, rest], z), *self.bounds)
                for fold, trees in enumerate(self.trees):
                    each[fold] += sum_trees(trees, z)
                scores[:, arm, rows] = each
        return scores.T

    def mean(self, scores: Floats, offset: Floats | None) -> Floats:
        """Turn scores into the target's units, on top of another model's means."""
        if offset is not None:
            scores = scores + link(offset, self.centre, self.scale, self.logit)
        return self.centre + self.scale * (
            special.expit(scores) if self.logit else scores
        )
