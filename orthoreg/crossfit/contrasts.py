"""Combinations of the targets that are safer to learn than the targets themselves.

The slope in price * year rests on a small contrast between two nearly equal columns.
Learnt apart, their errors would swamp it. So the learners get the contrast.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.crossfit.checks import modifier_columns
from orthoreg.design import Names
from orthoreg.learners.base import Block, Learner, Task
from orthoreg.learners.covariances import regress, whole_covariances
from orthoreg.learners.least_squares import least_squares_fit, least_squares_slopes
from orthoreg.learners.linear import LinearFolds

# Residual correlations whose least eigenvalue is above this are left alone.
_WELL_SEPARATED = 0.4


@dataclass(frozen=True)
class Contrasts:
    """The learners fit ``mix @ (targets - common)``."""

    common: LinearFolds  # the targets' slopes on the modifiers, from all rows
    mix: Floats  # (t, t)
    unmix: Floats

    def apply(self, block: Block) -> Block:
        """Replace a block's targets by the contrasts."""
        net = block.targets - self.common.predict(block)
        return replace(block, targets=(self.mix @ net.T).T)


def least_squares_residuals(
    task: Task, some: Callable[[Block], Block]
) -> Blocks[Floats]:
    """Give `some` rows' residuals of the treatments' sum, and their structural ones."""
    _, coef, used = least_squares_fit(task, task.n_levels)
    whole, p, t = whole_covariances(task), len(task.controls), len(task.targets)
    k, slopes = task.n_treatments, np.zeros((t, p))
    slopes[:, used] = coef * np.outer(whole.scale[0, p:], whole.inverse[0, used])
    both = np.zeros((2, t))
    both[0, 1 : 1 + k] = whole.inverse[0, p + 1 : p + 1 + k]
    both[1, : 1 + k] = 1.0, *-least_squares_slopes(task)
    line = _lines(both @ slopes)
    return task.blocks.map(some).map(
        lambda block: block.targets @ both.T - line.predict(block)
    )


def _lines(slopes: Floats) -> LinearFolds:
    t, p = slopes.shape
    return LinearFolds(np.zeros(p), slopes[None], np.zeros((1, t)), np.zeros(1, int))


def choose(
    task: Task, names: Names, columns: Ints, learners: Sequence[Learner], net: bool
) -> Contrasts | None:
    """Take the modifiers out of the targets, and decorrelate what the controls leave.

    The task's controls are the design's `columns`. None leaves the targets as they are.
    With `net`, the outcome is learnt net of a first estimate of the effects, so
    that noise in their own fits does not pull the estimate towards zero.
    """
    if all(learner.traits.unpenalised for learner in learners):  # fits then add up
        return None
    t, k, p = len(task.targets), task.n_treatments, len(columns)
    as_is = np.array([learner.traits.classifier for learner in learners])
    offset, mix, unmix = np.zeros((t, p)), np.eye(t), np.eye(t)
    if len(modifiers := np.flatnonzero(np.isin(columns, modifier_columns(names)))):
        # Otherwise a treatment's origin would set how much of them is to be learnt.
        whole = whole_covariances(task)
        units = np.outer(whole.scale[0, p:] * ~as_is, whole.inverse[0, modifiers])
        offset[:, modifiers] = regress(whole, modifiers, t)[1] * units
    # The dummies of one categorical treatment share no large part to cancel.
    roles = [slice(1 + k, t)] + [slice(1, 1 + k)] * (not all(names.discrete))
    for role in roles:
        if role.stop - role.start < 2 or as_is[role].any():
            continue
        left = least_squares_fit(task, task.n_levels)[0][role, role]
        size = np.sqrt(np.diag(left))
        values, vectors = np.linalg.eigh(left / np.outer(size, size))
        if values[0] < _WELL_SEPARATED:
            # The symmetric root does not depend on the order of the columns.
            units = size * whole_covariances(task).scale[0, p:][role]
            roots = np.sqrt(np.maximum(values, 1e-14))
            mix[role, role] = (vectors / roots) @ vectors.T / units
            unmix[role, role] = units[:, None] * (vectors * roots) @ vectors.T
    if net and not as_is[0]:
        slopes, d = least_squares_slopes(task), slice(1, 1 + k)
        mix[0, d], unmix[0, d] = -slopes, slopes @ unmix[d, d]
    if not offset.any() and (mix == np.eye(t)).all():
        return None
    return Contrasts(_lines(offset), mix, unmix)
