"""Blocks: absorbed groups, such as schools or strata, in which arms are compared.

Each block has a constant of its own in the outcome and in the propensity's log odds,
fitted on all its rows. Where no other control matters, a block's propensity is its own
share of treated rows, and the estimate is the mean of the blocks' differences.

A block that lacks an arm cannot compare them. Its rows stay in the estimand, and their
effect comes from the outcome's model.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special
from statsmodels.genmod.families import Binomial

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks, add_each
from orthoreg.crossfit.absorb import Absorber
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import (
    VARIABLES,
    CrossFit,
    FittedNuisance,
    Nuisance,
    error_sums,
)
from orthoreg.design import Design
from orthoreg.errors import IdentificationError
from orthoreg.learners.base import Block, Refit
from orthoreg.linalg import inverse
from orthoreg.newton import NewtonStep, linearise, newton
from orthoreg.notes import Note, listing

ARM, COMPARED, _CONSTANTS = "arm", "compared", "constants"  # keys of Design.columns
_OWN = "own level of "  # begins the key of a block's codes before they were `pooled`
_UNMATCHED = 0.05  # the share of rows in blocks of one arm, beyond chance, that warns
_MAX_STEPS = 30
_Point = tuple[Blocks[Floats], float]  # the log odds, and their slope


def _absorber(data: Dataset, weights: Blocks[Floats]) -> Absorber:
    blocks = data.blocks.map(lambda block, x: replace(block, weights=x), weights)
    return Absorber.of(replace(data, blocks=blocks), np.empty(0, dtype=int))


def cross_fit(fit: CrossFit, propensity: Nuisance, outcome: Nuisance) -> CrossFit:
    """Fit the propensities and each arm's mean outcome, beside the blocks' constants.

    A partially linear fit within the blocks gives linear propensities, and the
    outcome's constants. Each arm's mean is then learnt from the rest.
    """
    within = fit.learn(Nuisance.variables(fit.data.names))
    found, arm_of, size = within.fitted[VARIABLES], outcome.arm, len(outcome.names)
    last = slice(1 - size, None)  # the dummies of all arms but the first
    assert found.predictor.effects is not None and arm_of is not None

    def gram(block: Design) -> Floats:
        left = block.targets - block.columns[VARIABLES]
        return left.T * block.row_weights @ left

    total = within.data.blocks.reduce(gram)
    net = np.eye(len(total))[0]  # the outcome, less the arms' effects
    net[last] = -inverse(total[last, last])[0] @ total[last, 0]
    constants = found.predictor.effects.combine(net[None])

    linear, chances = _linear_propensities(fit, within, size, propensity.names)

    def started(block: Design, chances: Floats) -> Design:
        own = {_CONSTANTS: constants.predict(block)[:, 0], propensity.key: chances}
        return block.with_columns(arm=arm_of(block), **own)

    data = replace(within.data, blocks=within.data.blocks.map(started, chances))
    fit = replace(fit, fitted={propensity.key: linear})
    fit = fit.with_data(_marking_compared(data, size))
    fit = fit.learn(replace(outcome, target=_less_constants, family=None))
    return _with_constants(fit, outcome.key, size)


def _linear_propensities(
    before: CrossFit, within: CrossFit, size: int, names: tuple[str, ...]
) -> tuple[FittedNuisance, Blocks[Floats]]:
    """Read the last arms' propensities from a fit `within` blocks; give the rows' too.

    The first of `size` arms has no dummy there. Its chance is what the others leave.
    """
    found = within.fitted[VARIABLES]
    dummies = np.eye(len(found.labels))[1 - size :]
    matrix = np.vstack([-dummies.sum(axis=0), dummies])[-len(names) :]
    constant = np.eye(size)[0, -len(names) :]
    predictor = found.predictor.combine(matrix, names)
    assert predictor.effects is not None
    effects = replace(predictor.effects, centre=predictor.effects.centre + constant)

    def sums(demeaned: Block, block: Design) -> Floats:
        own, left = demeaned.targets, block.targets - block.columns[VARIABLES]
        rows = replace(demeaned, targets=own @ matrix.T)
        return error_sums(rows, (own - left) @ matrix.T)

    blocks, refit = within.data.blocks, found.refit
    if refit is not None:
        change = refit.change and refit.change.map(lambda x: x @ matrix.T)
        refit = Refit(change, refit.steady)
    linear = FittedNuisance(
        replace(predictor, effects=effects),
        tuple(found.labels[j] for j in abs(matrix).argmax(axis=1)),
        before.variables.task.blocks.map(sums, blocks),
        (),
        refit=refit,
    )
    return linear, blocks.map(lambda x: x.columns[VARIABLES] @ matrix.T + constant)


def _less_constants(block: Design) -> Floats:
    return block.outcome - block.columns[_CONSTANTS]


def _with_constants(fit: CrossFit, key: str, size: int) -> CrossFit:
    """Add to each arm's mean the blocks' constants of what those means leave."""

    def left(block: Design) -> Floats:
        own = block.columns[key][np.arange(block.nobs), block.columns[ARM]]
        return (block.outcome - own)[:, None]

    data, arms = fit.data, fit.fitted[key]
    absorber = _absorber(data, data.blocks.map(lambda block: block.row_weights))
    each = absorber.fit(data.blocks.map(left))[0].combine(np.ones((size, 1)))
    blocks = data.blocks.map(
        lambda block: block.with_columns(
            **{key: block.columns[key] + each.predict(block)}
        )
    )
    places = data.blocks.reduce(_places, lambda *both: np.maximum(*both))
    each = replace(each, values=each.values[:, places], seen=places >= 0)
    arms = replace(arms, predictor=replace(arms.predictor, effects=each))
    fit = fit.with_data(replace(data, blocks=blocks))
    return replace(fit, fitted={**fit.fitted, key: arms})


def _places(block: Design) -> Ints:
    """Give the place of each level's constant, which it may share; -1 without rows."""
    found: list[Ints] = []
    for factor in block.absorbed:
        places = np.full(len(factor.levels), -1)
        own = block.columns.get(_OWN + factor.name, factor.codes)
        places[own] = factor.codes + sum(map(len, found))
        found.append(places)
    return np.concatenate(found)


def _arm_counts(
    block: Design, arm: Ints, size: int, kept: Bools | None = None
) -> list[Ints]:
    """Count the rows, or those `kept`, by level and arm for each absorbed factor."""
    cells = ((f.codes * size + arm, len(f.levels) * size) for f in block.absorbed)
    return [np.bincount(x, kept, n).reshape(-1, size) for x, n in cells]


def _marking_compared(data: Dataset, size: int) -> Dataset:
    """Mark the rows whose blocks hold all `size` arms, given each row's `ARM`."""

    def counts(block: Design) -> list[Ints]:
        return _arm_counts(block, block.columns[ARM], size, block.columns[COMPARED])

    def marked(complete: list[Bools], block: Design) -> Design:
        each = [x[f.codes] for x, f in zip(complete, block.absorbed, strict=True)]
        return block.with_columns(
            compared=np.all([block.columns[COMPARED], *each], axis=0)
        )

    blocks = data.blocks.map(
        lambda b: b.with_columns(compared=np.ones(b.nobs, dtype=bool))
    )
    while True:  # leaving one block out can take an arm from a block that crosses it
        tables = blocks.reduce(counts, add_each)
        complete = [table.all(axis=1) for table in tables]
        if not complete[0].any():
            raise IdentificationError(
                f"No level of {listing(data.names.absorbed)} has rows of every arm, so "
                "there is nothing to compare within them. Compare two arms at a time "
                "with subset=, use coarser groups, or use plr."
            )
        if not any(x[~ok].any() for x, ok in zip(tables, complete, strict=True)):
            return replace(data, blocks=blocks)
        blocks = blocks.map(partial(marked, complete))


def pooled(data: Dataset, arm: Callable[[Design], Ints], size: int) -> Dataset:
    """Join the blocks that are no larger than one which lacks any of `size` arms.

    To compare arms only where chance put them all would favour the larger blocks. Under
    a known design the small ones can do without constants of their own.
    """

    def joined(block: Design) -> Design:
        each = zip(block.absorbed, targets, strict=True)
        absorbed = tuple(replace(f, codes=to[f.codes]) for f, to in each)
        own = {_OWN + f.name: f.codes for f in block.absorbed}
        return replace(block, absorbed=absorbed, columns=own | block.columns)

    targets = []
    for table in data.blocks.reduce(lambda x: _arm_counts(x, arm(x), size), add_each):
        rows = table.sum(axis=1)
        small = (rows > 0) & (rows <= rows[~table.all(axis=1)].max(initial=0))
        targets.append(np.where(small, small.argmax(), np.arange(len(rows))))
    return data.map(joined)


def _log_odds(
    data: Dataset, arm: int, x: Blocks[Floats], share: float, calibrate: bool
) -> Blocks[Floats]:
    """Fit one arm's logit on the blocks' constants and x, the learnt log odds.

    Without `calibrate`, the slope in x is 1.
    """

    def linearised(block: Design, index: Floats, x: Floats) -> Floats:
        member = block.columns[ARM] == arm
        residual, weight = linearise(Binomial(), member, np.clip(index, -20, 20))
        weight *= block.row_weights * block.columns[COMPARED]
        return np.array([residual, x, weight]).T

    def propose(point: _Point) -> NewtonStep[_Point]:
        index, slope = point
        working = data.blocks.map(linearised, index, x).keep()
        weights = working.map(lambda z: z[:, 2])
        left = _absorber(data, weights).demean(working.map(lambda z: z[:, :2]))
        cross, square = left.map(lambda z, w: z[:, 1] * w @ z, weights).reduce(np.copy)
        # A weak prior, N(1, 1), keeps the slope finite where it separates the arms.
        change = (cross - (slope - 1)) / (square + 1) if calibrate else 0.0
        step = working.map(partial(_step, change), left).keep()

        def to(length: float) -> _Point:
            moved = index.map(lambda old, new: old + length * new, step)
            return moved.keep(), slope + length * change

        size = step.map(lambda x, w: w @ x**2, weights).reduce(float)
        return NewtonStep(to, last=size < 1e-10)

    start = x.map(partial(np.add, special.logit(share))), 1.0
    return newton(start, propose, _MAX_STEPS)[0][0]


def _step(change: float, working: Floats, left: Floats) -> Floats:
    step = working[:, 0] - left[:, 0] + change * left[:, 1]
    return np.clip(step, -2, 2) * (working[:, 2] > 0)


def propensities(
    data: Dataset, linear: Blocks[Floats], shares: Floats, calibrate: bool, known: bool
) -> Blocks[Floats]:
    """Turn `linear` probabilities of the last arms into ones that fit each block.

    If they are `known`, they keep their odds ratios within a block.
    Rows that are not `COMPARED` get the arms' overall `shares`, and not 0 or 1.
    """
    count = data.blocks.reduce(lambda block: block.row_weights.sum())
    unit = count / data.nobs  # the prior is worth the same whatever the weights' scale
    data = replace(
        data, blocks=data.blocks.map(lambda b: replace(b, weights=b.row_weights / unit))
    )
    compared = data.blocks.map(
        lambda block: block.row_weights * block.columns[COMPARED]
    )
    linear = linear.map(special.logit) if known else linear
    within, found = _absorber(data, compared).demean(linear).keep(), []
    width = linear.reduce(lambda x: x.shape[1], max)
    for j, arm in enumerate(range(len(shares) - width, len(shares))):
        slope = 1.0 if known else shares[arm] * (1 - shares[arm])
        x = data.blocks.map(partial(_on_log_odds, j, slope), within).keep()
        found.append(_log_odds(data, arm, x, shares[arm], calibrate))
    return found[0].map(lambda *each: special.expit(np.transpose(each)), *found[1:])


def _on_log_odds(j: int, slope: float, block: Design, within: Floats) -> Floats:
    return within[:, j] / slope * block.columns[COMPARED]


def one_arm_notes(data: Dataset, shares: Floats, estimand: str) -> list[Note]:
    """Tell of the rows that were not compared. Warn if chance cannot explain them."""
    if estimand == "overlap":  # it gives them no weight
        return []
    # The arms whose rows the estimand is about, and those that they need beside them.
    reference = np.arange(len(shares)) == 0
    about = {"att": ~reference, "atu": reference}.get(estimand, reference | True)
    needed = shares[about if about.all() else ~about, None]

    def counts(block: Design) -> Floats:
        counted = about[block.columns[ARM]]
        return np.array([np.sum(counted & ~block.columns[COMPARED]), counted.sum()])

    alone, total = data.blocks.reduce(counts)
    if not alone:
        return []
    chance = 0.0
    for sizes in data.level_counts(lambda block: block.absorbed):
        lacks = (1 - needed) ** np.maximum(sizes - (not about.all()), 0)
        chance += sizes @ lacks.sum(axis=0) / sizes.sum()
    whom = {"att": "treated ", "atu": "untreated "}.get(estimand, "")
    text = (
        f"{alone:,} of the {total:,} {whom}rows are in levels of "
        f"{listing(data.names.absorbed)} that lack an arm, and so have no overlap. "
        "Their effect is taken to be that of like rows in the other levels."
    )
    return [Note(text, warning=bool(alone / total > chance + _UNMATCHED))]
