"""Share one first stage among the columns of ``treat(price) * C(sku)``.

Each level's column is the price times a dummy that the controls hold, so its mean given
the controls is the dummy times the price's. A flexible learner then fits the price
once, on all rows, in place of once for every level.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.fixed_effects import FixedEffects
from orthoreg.crossfit.predictor import Predictor
from orthoreg.design import Design
from orthoreg.saved import record

FLEXIBLE_LEVELS = 20  # up to here, a flexible learner fits each level's column


@record("level_columns")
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

    def targets(self, learnt: Floats, own: Floats) -> Floats:
        """Put predictions of the learnt targets and of the columns together."""
        found = learnt @ self.spreading
        found[:, self.columns] = own
        found[:, 0] -= own @ self.pooling[self.columns, 0]
        return found


@record("level_columns_predictor")
@dataclass(frozen=True)
class LevelColumnsPredictor(Predictor):
    """Predicts every target. Its `effects` are those of what the levels leave."""

    pooled: Predictor = field(default_factory=lambda: Predictor(()))
    levels: Any = None

    def predict(self, design: Design, extra: Floats | None = None) -> Floats:
        """Predict for new rows."""
        assert self.effects is not None
        learnt = self.pooled.predict(design, extra)
        return spread(self.levels, self.pooled.effects, self.effects, design, learnt)

    def by_fold(self) -> dict[str, list[Any]]:
        """Give the fitted learners of the targets that were learnt."""
        return self.pooled.by_fold()


def spread(
    levels: LevelColumns,
    pooled: FixedEffects | None,
    left: FixedEffects | None,
    design: Design,
    learnt: Floats,
) -> Floats:
    """Predict the targets from the `learnt` ones, which hold the `pooled` effects.

    Those hold each row's own noise, so the columns have effects of their own, `left`.
    """
    own = levels.own(design, learnt - (pooled.predict(design) if pooled else 0.0))
    return levels.targets(learnt, own + (left.predict(design) if left else 0.0))


def _codes(design: Design, name: str) -> Ints:
    return next(f for f in design.categories if f.name == name).codes[:, None]


def find(data: Dataset) -> LevelColumns | None:
    """Find the columns of the modifier with the most levels, if they are many."""
    modifiers = {term.name for term in data.names.control_terms if term.modifier}
    factors = [f for f in data.template.categories if f.name in modifiers]
    if not factors or len(data.names.targets) <= FLEXIBLE_LEVELS:
        return None
    name = max(factors, key=lambda factor: len(factor.levels)).name
    low, high = data.blocks.reduce(
        partial(_ranges, name), lambda a, b: np.maximum(a, b)
    ) * [[-1], [1]]
    columns = np.flatnonzero((low == high)[1:]) + 1
    if len(columns) <= FLEXIBLE_LEVELS:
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
