"""The default learner's linear fit, and what it offers for a correction.

Few controls are fitted again on all rows. Many are balanced as well, since a lasso then
leaves a bias unless nearly all of them are idle.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.learners.arm_lines import ArmLines
from orthoreg.learners.base import Block, FoldModels, Learned, Refit, Task
from orthoreg.learners.blend import Blend
from orthoreg.learners.covariances import (
    cross_products,
    has_room,
    regress,
    whole_covariances,
    with_new_targets,
)
from orthoreg.learners.design_effects import rows_for_lines
from orthoreg.learners.errors import residual_products
from orthoreg.learners.least_squares import first_effects, least_squares_slopes
from orthoreg.learners.line_span import LineSpan
from orthoreg.learners.linear import Linear, LinearFolds
from orthoreg.notes import Note

NARROW = 160  # controls, up to which a basis holds all their lines
_ROWS_PER_LINE = 10
_MOST_COPIED = 1e8  # values in the design for all arms
_LASSO = Linear("lasso")


def fit_lines(task: Task, wanted: Sequence[int]) -> Learned:
    """Cross-fit the `wanted` targets by the lasso, with any `Refit`."""
    p, t = len(task.controls), len(task.targets)
    if task.demean is not None:  # some controls are there only for their products
        p = int(np.count_nonzero(whole_covariances(task).scale[0, :p]))
    rows = rows_for_lines(task)
    few = p <= NARROW and _ROWS_PER_LINE * p <= rows
    # Arms get no least squares, so their lines need balancing sooner.
    many = not few or (task.n_arms > 1 and p**2 > rows)
    corrected = task.refits and task.balances_lines and list(wanted) == list(range(t))
    if p and many and corrected:
        return fit_many(task, task.n_treatments > 0 or task.n_arms > 1, steady=few)
    lasso = _kept(_LASSO.fit(task, wanted))
    if not (task.controls and few):
        return lasso
    models = lasso.models
    if task.n_treatments:
        # Under penalties of their own, the targets would keep different shares of the
        # treatment's noise.
        models = _least_squares(task, cast(LinearFolds, models).centre)
        models = models.combine(np.eye(t)[list(wanted)])
    return replace(lasso, refit=Refit(_change(task, lasso, models), steady=True))


def fit_many(task: Task, balanced: bool, steady: bool = False) -> Learned:
    """Fit all targets on many controls, whose lines are to be `balanced` or not."""
    every, arms, fitted = range(len(task.targets)), _arm_lines(task), task
    if arms is not None:
        fitted = arms.task(task)
    elif task.n_treatments:
        fitted, unmix = _net_of_treatments(task)
    lasso, lines = _kept(_LASSO.fit(fitted, every)), None
    if balanced and fitted.n_arms == 1:
        lines = LineSpan.of(task, arms, fitted, lasso)
    models = cast(LinearFolds, lasso.models)
    if arms is not None:
        each, layout = arms.by_arm(models), task.layout
        held_out = task.blocks.map(
            lambda block: np.hstack([one.held_out(block, layout) for one in each])
        )
        lasso = Learned(held_out.keep(), Blend(each), lasso.labels * task.n_arms)
    elif task.n_treatments:
        held_out = lasso.predictions.map(lambda x: x.dot(unmix.T))
        lasso = _kept(
            replace(lasso, predictions=held_out, models=models.combine(unmix))
        )
    refit = Refit(_change(task, lasso, lasso.models), steady, lines=lines)
    notes = _too_many(task, lines) if balanced else []
    return replace(lasso, refit=refit, notes=(*lasso.notes, *notes))


def _arm_lines(task: Task) -> ArmLines | None:
    """Give one design for the arms of a single target, if there is room for it."""
    if task.n_arms == 1 or len(task.targets) > 1:
        return None
    arms = ArmLines.of(task)
    copied = task.nobs * arms.factors.shape[1] * len(arms.centre)
    fits = copied <= _MOST_COPIED and has_room(task, arms.places.size + 1)
    return arms if fits else None


def _kept(lasso: Learned) -> Learned:
    return replace(lasso, predictions=lasso.predictions.keep())


def _change(task: Task, lasso: Learned, models: FoldModels) -> Blocks[Floats]:
    """Give what some `models` add, in sample, to the out-of-fold predictions."""
    return task.blocks.map(models.predict).map(np.subtract, lasso.predictions).keep()


def _too_many(task: Task, lines: LineSpan | None) -> list[Note]:
    """Say so, if the lines are not all balanced and could leave a bias."""
    p = len(task.controls)
    result = "so the interval holds only if most of those matter little."
    if lines is None:
        text = (
            f"The arms' design is too large to balance all {p:,} controls, {result} "
            "Use fewer controls or arms, or a pandas frame in place of a Dask one."
        )
        return [Note(text, warning=True)] * (p**2 > task.nobs)
    rows = f"{task.nobs:,} rows" if lines.repeats < 2 else "The clusters"
    text = f"{rows} are too few to balance all {p:,} controls, {result}"
    return [Note(text)] * bool(lines.reach < 1)


def _least_squares(task: Task, centre: Floats) -> LinearFolds:
    whole, p, t = whole_covariances(task), len(task.controls), len(task.targets)
    coef = regress(whole, np.arange(p), t)[1]
    coef *= np.outer(whole.scale[0, p:], whole.inverse[0, :p])
    mean = whole.mean[0] + cross_products(task).centre
    intercept = mean[p:] - coef @ (mean[:p] - centre)
    return LinearFolds(centre, coef[None], intercept[None], np.zeros(1, int))


def _net_of_treatments(task: Task) -> tuple[Task, Floats]:
    """Take a first estimate of the effects out of the outcome; give the way back too.

    Else an effect and the confounding can cancel in the outcome. Its lasso then drops
    the very controls that matter, and the treatment's shrinkage becomes a bias.
    """
    p, t, d = len(task.controls), len(task.targets), slice(1, 1 + task.n_treatments)
    mix = np.eye(t)
    if whole_covariances(task).rows is None and 2 * p < rows_for_lines(task):
        mix[0, d] = -least_squares_slopes(task)
    else:
        first = _LASSO.fit(task, range(t)).predictions
        mix[0, d] = -first_effects(task, residual_products(task, first))

    def mixed(block: Block) -> Block:
        return replace(block, targets=(mix @ block.targets.T).T)

    net = replace(task, blocks=task.blocks.map(mixed), n_treatments=0)
    weights = np.hstack([np.zeros((t, p)), mix])
    net.shared["source"] = with_new_targets(cross_products(task), t, weights)
    return net, 2 * np.eye(t) - mix
