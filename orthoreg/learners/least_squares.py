"""Least squares on all rows, which the checks and the default learner share."""

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Task
from orthoreg.learners.covariances import FoldCovariances, regress, whole_covariances
from orthoreg.linalg import inverse

_FULLER = 4.0  # the instruments' χ² at which they count as much as least squares


def spare_rows(task: Task, absorbed_df: int) -> int:
    """Give the most controls that leave the targets some residuals."""
    return task.nobs - max(absorbed_df, 1) - len(task.targets) - 2


def least_squares_fit(task: Task, absorbed_df: int) -> tuple[Floats, Floats, Ints]:
    """Regress the standardised targets on all rows.

    Gives the residuals' covariance, the coefficients and the controls used. Enough
    controls fit anything, so where there are too many, a few are picked greedily.
    """
    if "least squares" not in task.shared:
        whole, t, room = (
            whole_covariances(task),
            len(task.targets),
            spare_rows(task, absorbed_df),
        )
        used = np.flatnonzero(whole.scale[0, :-t])
        if len(used) > room or (whole.rows is not None and len(used) > 2000):
            used = _pursue(whole, t, min(room // 2, 500))
        task.shared["least squares"] = *regress(whole, used, t), used
    return task.shared["least squares"]


def _pursue(whole: FoldCovariances, t: int, limit: int) -> Ints:
    """Pick up to `limit` controls greedily, by what they add for some target."""
    q = whole.mean.shape[1]
    columns = np.empty(0, dtype=int)
    while len(columns) < limit:
        residual = np.eye(t, q, q - t)
        residual[:, columns] = -regress(whole, columns, t)[1]
        gain = np.abs(whole.correlate(residual[None], np.zeros(1, int))[0, :, :-t])
        batch = min(max(len(columns) // 2, 1), limit - len(columns))
        ranked = np.argsort(-np.round(gain, 10), axis=1, kind="stable").T.ravel()
        new = ranked[:batch] if batch >= t else ranked[: min(t, limit - len(columns))]
        grown = np.union1d(columns, new)
        if len(grown) == len(columns):
            break
        columns = grown
    return columns


def least_squares_slopes(task: Task) -> Floats:
    """Give the `first_effects`, with the controls taken to act linearly."""
    left, d = least_squares_fit(task, task.n_levels)[0], slice(1, 1 + task.n_treatments)
    scale = whole_covariances(task).scale[0, len(task.controls) :]
    return first_effects(task, left) * scale[0] / scale[d]


def first_effects(task: Task, products: Floats) -> Floats:
    """Estimate the effects from the `products` of all the targets' residuals.

    An outcome is learnt net of these, so that its noise is unrelated to what weighs it.
    Net of least squares' effects it would follow an instrument, and a close fit would
    bring a bias. Weak instruments give way to least squares, as in Fuller (1977).
    """
    d, z = slice(1, 1 + task.n_treatments), slice(1 + task.n_treatments, None)
    if products[z].size:
        fitted = products[:, z] @ inverse(products[z, z])[0] @ products[z]
        products = fitted + _FULLER / task.nobs * products
    return inverse(products[d, d])[0] @ products[d, 0]
