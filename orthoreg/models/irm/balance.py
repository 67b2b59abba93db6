"""The corrected doubly robust score, in which each arm is balanced to the population.

To overfit the propensity would change whose effect is estimated. So the weights 1 / m
are moved until each arm has the population's own means of the outcome's functions.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.inference.projection import Projection, ScoreConditions
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import Score, ScoreRows
from orthoreg.learners.base import Refit
from orthoreg.models.correction import Correction, Misfit, out_of_fold, with_balance
from orthoreg.models.irm.calibration import calibration
from orthoreg.models.irm.score import DoublyRobust

# The squares that balancing may add, over the weights' own. Where an arm has no rows
# near a sharp border, there would be no end to them.
_MOST_ADDED = 4.0


def balanced(
    weighting: DoublyRobust, sample: Sample, in_sample: Blocks[ScoreRows], refit: Refit
) -> tuple[Sample, Correction]:
    """Give a `sample` the scores of the rows `in_sample`, balanced in any span."""
    conditions = Projection().bind(replace(sample, blocks=in_sample))
    signs = weighting.loadings
    gamma = alpha = in_sample.map(
        partial(_representer, signs.shape[1], conditions)
    ).keep()
    plug_in = in_sample.map(partial(_plug_in, signs, conditions))
    spans, watched = refit.balancers, gamma
    if functions := sum(x.width for x in spans):
        squares = in_sample.map(lambda x, a: x.weighted(a * a).sum(axis=0), alpha)
        most = _MOST_ADDED * squares.total()
        for one in spans:
            added = one.balance(in_sample.map(_loads, plug_in, gamma), most=most)
            gamma = in_sample.map(with_balance, gamma, added).keep()
            watched = watched if one is refit.strata else gamma
        loads = in_sample.map(_loads, plug_in, gamma)
        last = calibration(in_sample, loads, sample.nobs).keep()
        gamma, watched = (x.map(np.add, last).keep() for x in (gamma, watched))
    misfit = None
    if refit.gain is not None:  # lines alone would miss the effect that it shows
        removed = plug_in.map(partial(np.einsum, "iak,ia->k"), refit.gain).total()
        misfit = Misfit(-removed[:, None], refit.shortfall, watched, refit.witnesses)

    held_out = sample.blocks.map(lambda rows: rows.columns["residuals"])
    change = in_sample.map(lambda rows, x: x - rows.columns["residuals"], held_out)
    plain = Projection().bind(sample).parts
    shifts = [x.level - y.level for x, y in zip(conditions.parts, plain, strict=True)]

    def corrected(
        rows: ScoreRows, new: ScoreRows, tilt: Floats, r: Floats
    ) -> ScoreRows:
        scores = list(weighting.scores(new.columns | {"residuals": r}))
        for j, (old, shift) in enumerate(zip(rows.scores, shifts, strict=True)):
            if old.riesz is None:  # μ_a − μ_0, likewise out of fold but for its mean
                b = old.b + old.norm * old.basis.dot(shift)
                a = scores[j].a if r.shape[1] > 1 else old.a  # the uptake, in sample
                scores[j] = replace(old, a=a, b=b)
        if functions:
            uptake = new.columns["basis"] * r[:, 1:] if r.shape[1] > 1 else 0.0
            scores.append(Score(a=uptake, b=r[:, 0], h=tilt))
        return replace(rows, corrected=tuple(scores))

    left = out_of_fold(sample, gamma, held_out, change)
    blocks = sample.blocks.map(
        corrected, in_sample, gamma.map(np.subtract, alpha), left
    )
    found = Correction(functions, misfit, refit.unfitted)
    return replace(sample, blocks=blocks.keep()), found


def _representer(count: int, conditions: ScoreConditions, rows: ScoreRows) -> Floats:
    """Give the slopes of the equations in each row's outcome, (n, effects)."""
    alpha = np.zeros((len(rows.columns["arm"]), count))
    for part, score in conditions.each(rows):
        if score.riesz is not None:
            directions = score.basis.dot(np.asarray(part.scale))
            alpha[:, part.effects] += directions * np.reshape(score.riesz, (-1, 1))
    return alpha


def _plug_in(signs: Floats, conditions: ScoreConditions, rows: ScoreRows) -> Floats:
    """Give the weights of μ_a in the means of μ_a − μ_0, (n, arms, effects)."""
    loads = np.zeros((len(rows.columns["arm"]), *signs.shape))
    for part, score in conditions.each(rows):
        if score.riesz is None:
            directions = rows.weighted(score.basis.dot(np.asarray(part.scale)))
            directions = directions * np.c_[score.norm]
            own = signs[:, part.effects[0]]
            for arm in np.flatnonzero(own):
                loads[:, arm, part.effects] += own[arm] * directions
    return loads


def _loads(rows: ScoreRows, plug_in: Floats, alpha: Floats) -> Floats:
    """Add the weights that μ_a has through the residuals."""
    loads = plug_in.copy()
    loads[np.arange(len(loads)), rows.columns["arm"]] -= rows.weighted(alpha)
    return loads
