"""What the default learner offers in sample, for the correction of an estimate."""

from functools import partial
from typing import cast

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.learners.adaptive import Fitter
from orthoreg.learners.base import Block, Learned, Refit, Task
from orthoreg.learners.covariances import cross_products, regress, whole_covariances
from orthoreg.learners.errors import error_products, own_arm
from orthoreg.learners.linear import LinearFolds
from orthoreg.learners.neighbours import nearby
from orthoreg.learners.span import Span

NARROW = 160  # controls, up to which a basis holds all their lines
_ROWS_PER_LINE = 10


def linear_refit(task: Task, wanted: list[int], lasso: Learned) -> Refit | None:
    """Fit the lines on all rows, if they are few enough to need no folds.

    A partially linear model gets least squares. Under penalties of their own, its
    targets would keep different shares of the treatment's noise.
    """
    p, t = len(task.controls), len(task.targets)
    if not p or _ROWS_PER_LINE * p > task.nobs - task.n_levels or p > NARROW:
        return None
    models = lasso.models
    if task.n_treatments:
        whole = whole_covariances(task)
        coef = regress(whole, np.arange(p), t)[1]
        coef *= np.outer(whole.scale[0, p:], whole.inverse[0, :p])
        mean = whole.mean[0] + cross_products(task).centre
        centre = cast(LinearFolds, models).centre
        intercept = mean[p:] - coef @ (mean[:p] - centre)
        models = LinearFolds(
            centre, coef[None, wanted], intercept[None, wanted], np.zeros(1, int)
        )
    return Refit(task.blocks.map(models.predict).keep(), steady=True)


def flexible_refit(
    task: Task,
    net: Floats,
    lines: Blocks[Floats],
    held_out: Blocks[Floats],
    in_sample: Blocks[Floats],
    span: Span | None,
) -> Refit:
    """Set a flexible fit against the `lines`, in the combination `net` of its targets.

    A fit with d degrees of freedom is about σ²d / n from the truth, in mean square, and
    its squared error is a little over twice that more out of fold than in sample. Half
    of the distance is taken to be detail that no overfitting reaches; more, where a
    surface has fewer centres than there are rows.
    """
    gain = in_sample.map(np.subtract, lines)
    gain = gain if task.demean is None else task.demean(gain).keep()
    first = in_sample.map(partial(_combined, net, task.n_arms))
    errors = error_products(task, net, held_out, first)[0].sum(axis=0)
    gained = task.blocks.map(
        lambda block, x: block.row_weights @ (own_arm(block, x) @ net) ** 2, gain
    ).total()
    left = max(errors[0, 0] - errors[1, 1], 0) / 5
    if span is not None and span.basis.surface is not None:
        left *= 1 + 0.75 * (1 - len(span.basis.surface) / task.nobs)
    return Refit(in_sample, False, span, gain, float(min(left / (gained + 1e-300), 1)))


def residuals_nearby(
    fitter: Fitter, points: Floats, in_sample: Blocks[Floats]
) -> Blocks[Floats]:
    """Give `Refit.nearby`, for the subsample whose `points` these are."""
    task, pick = fitter.task, fitter.pick
    left = task.blocks.map(lambda x, fit: x.targets - own_arm(x, fit), in_sample)
    left = left if task.demean is None else task.demean(left)
    means = nearby(points, pick.columns(task, left), fitter.weights)
    sizes = task.blocks.reduce(lambda block: [len(pick.rows(block))])
    parts = np.split(means / min(pick.share, 1), np.cumsum(sizes)[:-1])

    def placed(block: Block, part: Floats) -> Floats:
        values = np.zeros(block.targets.shape)
        values[pick.rows(block)] = part
        return values

    return task.blocks.map(placed, task.blocks.beside(parts))


def _combined(net: Floats, n_arms: int, predictions: Floats) -> Floats:
    return net @ predictions.reshape(len(predictions), len(net), n_arms)
