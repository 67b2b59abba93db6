"""Share one first stage among the columns of ``treat(price) * C(sku)``.

Each level's column is the price times a dummy that the controls hold, so its mean given
the controls is the dummy times the price's. A flexible learner then fits the price
once, on all rows, in place of once for every level.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.fixed_effects import FixedEffects
from orthoreg.crossfit.predictor import Predictor
from orthoreg.design import Design


@dataclass(frozen=True)
class LevelColumns:
    """The targets that are zero outside one level of a modifier."""

    factor: str
    columns: Ints  # their positions among the targets
    levels: Ints  # per column, its level
    # The targets that are learnt are ``targets @ pooling``: the outcome, less what the
    # columns roughly explain, then the other targets and the columns' sums.
    pooling: Floats
    bases: Ints  # per column, the learnt target that it equals within its level
    spreading: Floats  # (learnt, targets): the learnt targets that are targets too

    def netting(self, slopes: Floats) -> "LevelColumns":
        """Take the columns out of the outcome, given rough `slopes` of treatments."""
        pooling, own = self.pooling.copy(), self.columns[self.columns <= len(slopes)]
        pooling[own, 0] = -slopes[own - 1]
        return replace(self, pooling=pooling)

    def own(self, design: Design, learnt: Floats) -> Floats:
        """Give each column its base's value within its level, and zero outside."""
        return learnt[:, self.bases] * (_codes(design, self.factor) == self.levels)

    @property
    def placing(self) -> Floats:
        """(columns, targets): each column is a target, and a part of the outcome."""
        matrix = np.eye(len(self.pooling))[self.columns]
        matrix[:, 0] = -self.pooling[self.columns, 0]
        return matrix

    def predictor(
        self, pooled: Predictor, left: FixedEffects, names: tuple[str, ...]
    ) -> Predictor:
        """Predict every target from the learnt ones and the effects they leave."""
        eye = np.eye(len(self.spreading))
        both = Predictor(
            (),
            summands=((replace(pooled, effects=None), np.c_[eye, eye[:, self.bases]]),),
            within=(self.factor, np.r_[np.full(len(eye), -1), self.levels]),
        )
        summands = [(both, np.vstack([self.spreading, self.placing]))]
        if pooled.effects is not None:
            summands.append((Predictor((), pooled.effects), self.spreading))
        effects = left.combine(self.placing.T)
        return Predictor((), effects, names=names, summands=tuple(summands))


def _codes(design: Design, name: str) -> Ints:
    return next(f for f in design.categories if f.name == name).codes[:, None]


def find(data: Dataset) -> LevelColumns | None:
    """Find the columns of the modifier with the most levels."""
    modifiers = {term.name for term in data.names.control_terms if term.modifier}
    factors = [f for f in data.template.categories if f.name in modifiers]
    if not factors:
        return None
    name = max(factors, key=lambda factor: len(factor.levels)).name
    low, high = data.blocks.reduce(
        partial(_ranges, name), lambda a, b: np.maximum(a, b)
    ) * [[-1], [1]]
    columns = np.flatnonzero((low == high)[1:]) + 1
    if not len(columns):
        return None
    levels, eye = high[columns], np.eye(len(high))
    # The first columns of all the levels make one sum, their second ones another.
    ranks = np.array([np.sum(levels[:j] == x) for j, x in enumerate(levels)])
    sums = np.transpose(
        [eye[columns[ranks == r]].sum(axis=0) for r in np.unique(ranks)]
    )
    others = np.delete(np.arange(len(eye)), columns)

    def differences(block: Design) -> Ints:
        codes, values = _codes(block, name)[:, 0], block.targets[:, others]
        inside = [np.isin(codes, levels[ranks == r]) for r in np.unique(ranks)]
        pairs = zip(inside, (block.targets @ sums).T, strict=True)
        return np.array([(values[x] != z[x, None]).sum(axis=0) for x, z in pairs])

    same = data.blocks.reduce(differences) == 0
    chosen = np.where(same.any(axis=1), eye[:, others[same.argmax(axis=1)]], sums)
    pooling = np.hstack([eye[:, others], sums[:, ~same.any(axis=1)]])
    pooling = pooling[:, np.argsort(pooling.argmax(axis=0))]
    bases = (pooling.T @ chosen).argmax(axis=0)[ranks]
    spreading = pooling.T * np.isin(np.arange(len(eye)), others)
    return LevelColumns(name, columns, levels, pooling, bases, spreading)


def _ranges(name: str, block: Design) -> Ints:
    """Give each target's −least and greatest level, in the rows where it is not 0."""
    codes, on = _codes(block, name).astype(np.int64), block.targets != 0
    ends = [np.where(on, x, -(2**62)) for x in (-codes, codes)]
    return np.max(ends, axis=1, initial=-(2**62))
