"""What the default's flexible fit offers in sample, to correct an estimate."""

from dataclasses import replace
from functools import partial

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.learners.adaptive import Fitted, Fitter
from orthoreg.learners.base import Block, Refit, Task
from orthoreg.learners.errors import own_arm
from orthoreg.learners.evidence import WILD
from orthoreg.learners.neighbours import Neighbours
from orthoreg.learners.strata import strata

_UNSEEN = 40.0  # χ², on the rows that were searched
_PER_WEIGHT = 1.0  # the χ² that a network misses, for each degree of freedom
_OVERLAP = 0.55  # networks' slopes overlap, and so overfit by more than they miss


def flexible_refit(
    task: Task,
    searched: int,
    unseen: float,
    net: Floats,
    lines: Blocks[Floats],
    held_out: Blocks[Floats],
    in_sample: Blocks[Floats],
) -> Refit:
    """Set a flexible fit against the `lines`. The targets' noise is their sum by `net`.

    A fit with d degrees of freedom is about σ²d / n from the truth, in mean square, and
    its squared error is a little over twice that more out of fold than in sample. Half
    of the distance is taken to be detail that no overfitting reaches. With arms all
    of it is, as each arm is balanced by its own rows alone.
    """
    change, gain = (in_sample.map(np.subtract, x) for x in (held_out, lines))
    errors = task.blocks.map(lambda x, fit: x.targets - own_arm(x, fit), held_out)
    if task.demean is not None:
        change, gain, errors = (task.demean(x).keep() for x in (change, gain, errors))
    weight, total = task.blocks.map(
        lambda x, e: np.array([x.row_weights.sum(), x.row_weights @ abs(e @ net)]),
        errors,
    ).total()
    sums = partial(_squares, net, WILD * total / weight)
    missed, gained, noise = task.blocks.map(sums, errors, change, gain).total()
    missed /= 5 if task.n_arms == 1 else 2.5
    # At the least, a few real terms fall short of the search's bar.
    least = max(unseen, _UNSEEN) * net @ noise @ net / searched
    missed[0, 0] += max(least - net @ missed @ net, 0.0)
    squares = np.array([missed, gained, noise])
    return Refit(change, False, None, gain, squares, fitted=in_sample)


def with_span(
    refit: Refit,
    fitter: Fitter,
    first: Fitted,
    own: Blocks[Floats],
    in_sample: Blocks[Floats],
    net: Floats,
) -> Refit:
    """Add what the `first` target was learnt in. Its fit alone predicts `own`.

    It was learnt as the targets' sum by `net`.
    """
    model, span, metric = first.model, first.span, first.metric
    if model.logit:
        span = span.for_logit(own, model.centre, model.centre + model.scale)
    steps = None if model.logit else strata(fitter, own)
    refit = replace(refit, span=span, strata=steps)
    if metric is None or refit.squares is None or refit.gain is None:
        return refit
    neighbours = Neighbours.of(metric.points(metric.basis.read(fitter.sample)))
    # Summed over the arms, or else a row of the rarer one would seem to be at an edge.
    gain = refit.gain.map(lambda x: x @ np.repeat(net, fitter.task.n_arms))
    found = _witnesses(fitter, neighbours, in_sample, gain)
    located = partial(fitter.task.blocks.map, metric.locate)
    squares, searched = refit.squares.copy(), fitter.sample.nobs
    if model.basis.surface is not None:
        # More can hide where points lack a centre, and less where rows share a point.
        count = len(neighbours.near)
        bare = max(1 - len(model.basis.surface) / count, 0.0)
        units = searched if fitter.clusters is None else len(set(fitter.clusters))
        squares[0] *= max(min(count / units, 1), bare) + 0.75 * bare
    # No fold was held out from a network, so its misfit is judged by its size.
    squares[0] *= _OVERLAP if first.df else 1.0
    squares[0, 0, 0] += _PER_WEIGHT * first.df * (net @ squares[2] @ net) / searched
    return replace(refit, squares=squares, witnesses=found, points=located)


def _squares(
    net: Floats,
    wild: float,
    block: Block,
    held_out: Floats,
    change: Floats,
    gain: Floats,
) -> Floats:
    """Give how far the errors' products fall in sample, the gain's, and the errors'."""
    in_sample = held_out - own_arm(block, change)
    size = np.maximum(abs(held_out @ net), abs(in_sample @ net))
    # A few noisy rows would otherwise speak for all.
    weights = block.row_weights / np.maximum(size / (wild + 1e-300), 1) ** 2
    noise = in_sample.T * weights @ in_sample
    fall = held_out.T * weights @ held_out - noise
    gain = own_arm(block, gain)
    return np.array([fall, gain.T * block.row_weights @ gain, noise])


def _witnesses(
    fitter: Fitter,
    neighbours: Neighbours,
    in_sample: Blocks[Floats],
    gain: Blocks[Floats],
) -> Blocks[Floats]:
    """Give `Refit.witnesses`, for the subsample whose `neighbours` these are."""
    task, pick = fitter.task, fitter.pick
    left = task.blocks.map(lambda x, fit: x.targets - own_arm(x, fit), in_sample)
    left = left if task.demean is None else task.demean(left)
    residuals, fitted = pick.columns(task, left), pick.columns(task, gain)
    found = neighbours.witnesses(residuals, fitted, fitter.weights)
    sizes = task.blocks.reduce(lambda block: [len(pick.rows(block))])
    parts = np.split(found / min(pick.share, 1), np.cumsum(sizes)[:-1])

    def placed(block: Block, part: Floats) -> Floats:
        values = np.zeros((block.nobs, *part.shape[1:]))
        values[pick.rows(block)] = part
        return values

    return task.blocks.map(placed, task.blocks.beside(parts))
