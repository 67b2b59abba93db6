"""Stacked regression (Breiman 1996) of the default learner and boosted trees.

Both members, and their weights, see one fold's training rows only. So the default's
terms are searched for anew in each fold.
"""

from dataclasses import replace

import numpy as np

from orthoreg.blocks import InMemory
from orthoreg.learners.auto import Auto
from orthoreg.learners.base import Block, Task
from orthoreg.learners.blend import best_share
from orthoreg.learners.estimator_sum import EstimatorSum
from orthoreg.learners.layout import INNER_FOLDS, Layout
from orthoreg.learners.trees import Boosting


def fit_stack(rows: Block, seed: int) -> EstimatorSum:
    """Weigh the members by their errors on the first of the rows' inner folds."""
    names = ("",) * rows.n_controls
    task = Task(InMemory(rows), Layout(INNER_FOLDS), rows.nobs, ("",), names, seed)
    default = Auto().fit(replace(task, refits=False), [0])
    held, boosting = rows.subfolds == 0, Boosting.of(rows, seed, rate=0.15)
    target, weights = rows.targets[held, 0], rows.row_weights[held]
    by_default = default.predictions.reduce(np.asarray)[held, 0]
    to_beat = np.average((target - by_default) ** 2, weights=weights)
    n_trees, by_trees = boosting.search(held, 1.2 * to_beat)
    errors = np.array([by_default, by_trees]) - target
    share = best_share(errors * weights @ errors.T)
    if not share:
        return EstimatorSum((default.models,), (1.0,))
    return EstimatorSum((default.models, boosting.fit(n_trees)), (1 - share, share))
