"""Stacked regression (Breiman 1996) of the default learner and boosted trees.

Both members, and their weights, see one fold's training rows only. So the default's
terms are searched for anew in each fold.
"""

import numpy as np
from scipy import optimize

from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.learners.auto import Auto
from orthoreg.learners.base import Block, Task
from orthoreg.learners.estimator_sum import EstimatorSum
from orthoreg.learners.layout import INNER_FOLDS, Layout
from orthoreg.learners.trees import Boosting


def fit_stack(rows: Block, seed: int) -> EstimatorSum:
    """Weigh the members by their errors on the first of the rows' inner folds."""
    names = ("",) * rows.n_controls
    task = Task(InMemory(rows), Layout(INNER_FOLDS), rows.nobs, ("",), names, seed)
    default = Auto().fit(task, [0])
    held, boosting = rows.subfolds == 0, Boosting.of(rows, seed, rate=0.15)
    target, weights = rows.targets[held, 0], rows.row_weights[held]
    by_default = default.predictions.reduce(np.asarray)[held, 0]
    to_beat = np.average((target - by_default) ** 2, weights=weights)
    n_trees, by_trees = boosting.search(held, 1.2 * to_beat)
    errors = np.array([by_default, by_trees]) - target
    on_default, on_trees = convex_weights((errors * np.sqrt(weights)).T)
    if not on_trees:
        return EstimatorSum((default.models,), (1.0,))
    return EstimatorSum((default.models, boosting.fit(n_trees)), (on_default, on_trees))


def convex_weights(errors: Floats) -> list[float]:
    """Give the weights w ≥ 0, summing to 1, that minimise |errors @ w|²."""
    errors = errors / (np.linalg.norm(errors) or 1.0)
    # Minimising |E w|² + (1 - sum w)² gives the answer, up to scale. A slight ridge
    # settles ties between equal members.
    size = errors.shape[1]
    system = np.vstack([np.linalg.qr(errors, "r"), np.ones(size), 1e-4 * np.eye(size)])
    goal = np.zeros(len(system))
    goal[-size - 1] = 1.0
    shares = optimize.nnls(system, goal)[0]
    return list(map(float, shares / shares.sum()))
