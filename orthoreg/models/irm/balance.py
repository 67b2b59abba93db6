"""The corrected doubly robust score, in which each arm is balanced to the population.

To overfit the propensity would change whose effect is estimated. So the weights 1 / m
are moved until each arm has the population's own means of the outcome's functions.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.inference.projection import Projection, ScoreConditions
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import Score, ScoreRows
from orthoreg.learners.base import Refit
from orthoreg.models.correction import Correction, Weighed, out_of_fold, with_balance
from orthoreg.models.irm.score import DoublyRobust


def balanced(
    weighting: DoublyRobust, sample: Sample, in_sample: Blocks[ScoreRows], refit: Refit
) -> tuple[Sample, Correction]:
    """Give a `sample` the scores of the rows `in_sample`, balanced in any span."""
    conditions = Projection().bind(replace(sample, blocks=in_sample))
    alpha = in_sample.map(partial(_representer, conditions)).keep()
    added = []
    if refit.span is not None:
        loads = in_sample.map(partial(_loads, weighting, conditions), alpha)
        added.append(refit.span.balance(loads))
    own = in_sample.map(_weighed, alpha, *added).keep()
    if refit.gain is not None:
        step = partial(_with_removed, weighting, conditions)
        own = own.map(step, in_sample, refit.gain).keep()
    held_out = sample.blocks.map(lambda rows: rows.columns["residuals"])
    change = in_sample.map(lambda rows, x: x - rows.columns["residuals"], held_out)
    left = out_of_fold(sample, own.map(lambda x: x.gamma), held_out, change)

    count, plain = len(added), Projection().bind(sample).parts
    shifts = [x.level - y.level for x, y in zip(conditions.parts, plain, strict=True)]

    def corrected(rows: Any, new: Any, alpha: Floats, own: Weighed, r: Floats) -> Any:
        columns = new.columns | {"residuals": r}
        sides = _sides(columns)
        rest = Score(a=sides[:, 1:], b=sides[:, 0], h=own.gamma - alpha)
        # The mean of μ_a − μ_0 is restated in the same way.
        scores = [
            x
            if x.riesz is not None
            else replace(x, b=old.b + x.norm * x.basis.dot(shift))
            for x, old, shift in zip(
                weighting.scores(columns), rows.scores, shifts, strict=True
            )
        ]
        return replace(rows, corrected=(*scores, *[rest] * count))

    blocks = sample.blocks.map(corrected, in_sample, alpha, own, left).keep()
    return replace(sample, blocks=blocks), Correction.of(sample, own, refit)


def _representer(conditions: ScoreConditions, rows: ScoreRows) -> Floats:
    """Give the slopes of the equations in each row's outcome, (n, effects)."""
    alpha = np.zeros(rows.columns["basis"].shape)
    for part, score in conditions.each(rows):
        if score.riesz is not None:
            directions = score.basis.dot(np.asarray(part.scale))
            alpha[:, part.effects] += directions * np.reshape(score.riesz, (-1, 1))
    return alpha


def _loads(
    weighting: DoublyRobust, conditions: ScoreConditions, rows: ScoreRows, alpha: Floats
) -> Floats:
    """Give their weighted slopes in each arm's prediction, (n, arms, effects)."""
    arm, n_arms = rows.columns["arm"], rows.columns["propensity"].shape[1]
    loads = np.zeros((len(arm), n_arms, alpha.shape[1]))
    loads[np.arange(len(arm)), arm] = -alpha
    for part, score in conditions.each(rows):
        if score.riesz is None:  # the mean of μ_a − μ_0
            slopes = score.basis.dot(np.asarray(part.scale)) * np.c_[score.norm]
            loads[:, weighting.arms[part.effects[0]], part.effects] += slopes
            loads[:, 0, part.effects] -= slopes
    return loads if rows.weights is None else loads * rows.weights[:, None, None]


def _with_removed(
    weighting: DoublyRobust,
    conditions: ScoreConditions,
    own: Weighed,
    rows: ScoreRows,
    gain: Floats,
) -> Weighed:
    """Add the effect that the flexible fit's `gain` alone would show."""
    loads = _loads(weighting, conditions, rows, np.zeros_like(own.gamma))
    removed = np.zeros((own.gamma.shape[1], own.sides.shape[1]))
    removed[:, 0] = np.einsum("iak,ia->k", loads, gain)
    return own._replace(removed=removed)


def _sides(columns: dict[str, Floats]) -> Floats:
    """Give the outcome's residual, and then any uptake's times the modifiers."""
    r, basis = columns["residuals"], columns["basis"]
    return np.c_[r[:, 0], basis * (r[:, 1:] if r.shape[1] > 1 else 0.0)]


def _weighed(rows: ScoreRows, alpha: Floats, added: Floats | None = None) -> Weighed:
    if added is None:
        return Weighed(alpha, np.zeros_like(alpha), _sides(rows.columns))
    return with_balance(rows, alpha, added, _sides(rows.columns))
