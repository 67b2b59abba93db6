"""The errors of predictions that have a column per target and arm."""

from dataclasses import replace

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks, add_each
from orthoreg.learners.base import Block, Task


def own_arm(block: Block, values: Floats) -> Floats:
    """Pick from columns per target and arm those of each row's arm."""
    if block.arms is None or values.shape[1] == block.targets.shape[1]:
        return values
    t = block.targets.shape[1]
    values = values.reshape(block.nobs, t, values.shape[1] // t)
    return values[np.arange(block.nobs), :, block.arms]


def first_of_own_arm(block: Block, values: Floats) -> Floats:
    """Pick each row's arm from the columns of one target."""
    return own_arm(replace(block, targets=block.targets[:, :1]), values)


def error_products(
    task: Task, net: Floats, lasso: Blocks[Floats], other: Blocks[Floats]
) -> tuple[Floats, Ints]:
    """Sum the products of two fits' errors in the combination `net` of targets.

    Gives them for each arm, (arms, 2, 2), with its number of rows.
    """

    def errors(block: Block, lasso: Floats, other: Floats) -> Floats:
        both = own_arm(block, lasso) @ net, first_of_own_arm(block, other)[:, 0]
        return np.array(block.targets @ net - both).T

    def products(block: Block, errors: Floats) -> tuple[Floats, Ints]:
        weights = block.row_weights[None]
        if block.arms is not None:
            weights = weights * (np.arange(n_arms)[:, None] == block.arms)
        return errors.T * weights[:, None] @ errors, np.count_nonzero(weights, axis=1)

    both, n_arms = task.blocks.map(errors, lasso, other), task.n_arms
    both = both if task.demean is None else task.demean(both)
    return task.blocks.map(products, both).reduce(tuple, add_each)


def residual_products(task: Task, predictions: Blocks[Floats]) -> Floats:
    """Sum the weighted products of the targets' errors, for a task with one arm."""
    errors = task.blocks.map(lambda block, fitted: block.targets - fitted, predictions)
    errors = errors if task.demean is None else task.demean(errors)
    return task.blocks.map(lambda x, e: e.T * x.row_weights @ e, errors).total()
