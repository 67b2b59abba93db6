"""Balance each arm alone on the fitted means, as far as its effect varies with them.

The arms share most of the outcome's functions, in which only their difference is then
balanced. That leaves a bias if the effect is larger where the outcome is.
"""

from functools import partial

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.inference.score import ScoreRows
from orthoreg.linalg import inverse


def calibration(
    in_sample: Blocks[ScoreRows], loads: Blocks[Floats], nobs: float
) -> Blocks[Floats]:
    """Give what to add to the rows' γ, for `loads` as in `Span.functions`.

    An arm's fitted mean is the overall one plus a gap, whose slope in it is s. Its
    error is taken to be a + b·gap + c·s·overall, where b and c are N(0, 1) a priori.
    """
    weight, total, squares = in_sample.reduce(_totals)
    functions = in_sample.map(partial(_functions, total / weight)).keep()
    prior, coef = np.diag([0, 1, 1]) * squares / nobs, []
    for sums in in_sample.map(_sums, functions, loads).total():
        whole, own, imbalance = np.split(sums, [3, 6], axis=1)
        sizes = np.c_[[1, 1, whole[1, 2] / max(whole[2, 2], 1e-300)]]
        posterior = inverse(sizes * own * sizes.T + prior)[0]
        coef.append(sizes * posterior @ (sizes * imbalance))
    return in_sample.map(partial(_combine, np.array(coef)), functions)


def _totals(rows: ScoreRows) -> Floats:
    overall, left = rows.columns["means"][:, 0].mean(axis=1), rows.columns["residuals"]
    return rows.weighted(np.c_[overall**0, overall, left[:, 0] ** 2]).sum(axis=0)


def _functions(centre: float, rows: ScoreRows) -> Floats:
    """Give the constant, each arm's gap and the overall mean, (n, arms, 3)."""
    means = rows.columns["means"][:, 0]
    overall = means.mean(axis=1, keepdims=True)
    return np.stack(np.broadcast_arrays(1.0, means - overall, overall - centre), axis=2)


def _sums(rows: ScoreRows, functions: Floats, loads: Floats) -> Floats:
    """Multiply them by themselves in all rows, then in the arm's, then by the loads."""
    weighted = functions * rows.weighted(np.ones((len(functions), 1)))[..., None]
    own = rows.columns["arm"][:, None] == np.arange(functions.shape[1])
    others = np.dstack([weighted, weighted * own[..., None], loads])
    return functions.transpose(1, 2, 0) @ others.swapaxes(0, 1)


def _combine(coef: Floats, rows: ScoreRows, functions: Floats) -> Floats:
    arm = rows.columns["arm"]
    return np.einsum("if,ifk->ik", functions[np.arange(len(arm)), arm], coef[arm])
