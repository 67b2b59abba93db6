"""An active-set lasso, for many samples and targets at once.

On standardised columns it minimises b'Rb/2 - c'b + penalty |b|. Given the signs of
the solution that is one linear system, so answers are exact and do not depend on
where an iteration stopped. Arrays are (samples, targets, controls).
"""

import numpy as np
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.errors import OrthoregError
from orthoreg.learners.covariances import FoldCovariances
from orthoreg.linalg import conjugate_gradients

# Makes the solution unique when controls are collinear.
_RIDGE = 1e-9
_ROUNDING = 1e-12
_MAX_ROUNDS = 1000
_FAILED = 'The lasso did not converge. Try learner="ridge".'


def solve(
    samples: FoldCovariances,
    cross: Floats,
    penalty: Floats,
    start: Floats,
    live: Bools,
    gradient: Floats | None = None,
    rough: bool = False,
) -> tuple[Floats, Floats]:
    """Solve the `live` problems from `start`; give coefficients and c - Rb.

    `gradient` is a guess at the solution's, to pick the first controls to try. A
    `rough` solution, good enough to rank penalties, may miss the conditions for an
    optimum by a tenth of the penalty.
    """
    coef, live = start.copy(), live.copy()
    if gradient is None:
        gradient = cross - samples.correlate(coef, np.arange(len(coef)))
    gradient = gradient.copy()
    for attempt in range(30 if rough else _MAX_ROUNDS):
        bar = penalty * (1.1 if rough and attempt else 1.0) + _ROUNDING
        entering = (np.abs(gradient) > bar[..., None]) & (coef == 0)
        if attempt:
            live &= entering.any(axis=2)
        which = np.flatnonzero(live.any(axis=1))
        if not len(which):
            return coef, gradient
        moved = live.copy()
        for i, j in zip(*np.nonzero(live), strict=True):
            new = _strongest(
                entering[i, j], gradient[i, j], coef[i, j], samples.count[i]
            )
            signs = np.sign(coef[i, j])
            before = signs.copy()
            signs[new] = np.sign(gradient[i, j, new])
            if len(columns := np.flatnonzero(signs)):
                coef[i, j, columns] = _descend(
                    samples.operator(int(i), columns),
                    cross[i, j, columns] - penalty[i, j] * signs[columns],
                    signs[columns],
                    coef[i, j, columns],
                    0.01 * penalty[i, j] if rough else 0.0,
                )
            # Only rounding can call for a control that then cannot enter.
            if attempt and np.array_equal(np.sign(coef[i, j]), before):
                live[i, j] = False
        product = samples.correlate(coef[which] * moved[which, :, None], which)
        gradient[moved] = (cross[which] - product)[moved[which]]
    if rough:
        return coef, gradient
    raise OrthoregError(_FAILED)


def _strongest(entering: Bools, gradient: Floats, coef: Floats, nobs: float) -> Ints:
    """Limit the newcomers, so that the system stays small and of full rank."""
    new, size = np.flatnonzero(entering), int(np.count_nonzero(coef))
    room = max(min(max(size, 32), int(nobs - size) // 3), 1)
    if len(new) <= room:
        return new
    return new[np.argsort(-np.abs(gradient[new]), kind="stable")[:room]]


def _descend(
    matrix: Floats | LinearOperator,
    right: Floats,
    signs: Floats,
    start: Floats,
    error: float,
) -> Floats:
    """Lower b'Rb/2 - right'b from `start`, keeping each sign or reaching zero."""
    everything = np.ones(len(right), dtype=bool)
    first = _solve_on(matrix, right, everything, start, error)
    if (first * signs >= 0).all():
        return first
    # Dropping every wrong sign at once is fast, and nearly always a descent.
    keep, goal = everything.copy(), first
    while (wrong := goal * signs < 0).any():
        keep &= ~wrong
        goal = _solve_on(matrix, right, keep, goal, error)
    height = start @ (matrix @ start + _RIDGE * start) / 2 - right @ start
    if -right @ goal / 2 < height - 1e-14 * abs(height):
        return goal
    # Stopping at the first change of sign always is (Lawson and Hanson).
    keep, goal, point = everything, first, start
    while len(crossing := np.flatnonzero(goal * signs < 0)):
        reach = point[crossing] / (point[crossing] - goal[crossing])
        point = point + reach.min() * (goal - point)
        keep[crossing[reach <= reach.min()]] = False
        point[~keep | (point * signs < 0)] = 0.0
        goal = _solve_on(matrix, right, keep, point, error)
    return goal


def _solve_on(
    matrix: Floats | LinearOperator,
    right: Floats,
    keep: Bools,
    guess: Floats,
    error: float,
) -> Floats:
    """Solve for the `keep` columns, allowing each equation about `error`."""
    implicit = isinstance(matrix, LinearOperator)
    # A few products cost less than a large factorisation, if they get there.
    if implicit or (error and len(right) > 150):
        solution, converged = conjugate_gradients(
            lambda v: keep * (matrix @ v) + _RIDGE * v,
            keep * right,
            max(error * np.sqrt(len(right)), 1e-10),
            10 * len(right) if implicit else 12,
            keep * guess,
        )
        if converged:
            return solution
        if implicit:
            raise OrthoregError(_FAILED)
    solution, kept = np.zeros(len(right)), np.flatnonzero(keep)
    if not len(kept):
        return solution
    # Rounding can leave a singular matrix slightly indefinite.
    for ridge in (_RIDGE, 1e-7, 1e-4, 1e-1):
        block = matrix.copy() if len(kept) == len(keep) else matrix[kept].take(kept, 1)
        block.flat[:: len(kept) + 1] += ridge
        _, solution[kept], failed = lapack.dposv(
            block.T, right[kept], lower=1, overwrite_a=1
        )
        if not failed:
            return solution
    raise OrthoregError(_FAILED)


def solve_narrow(samples: FoldCovariances, cross: Floats, penalties: Floats) -> Floats:
    """Solve for (samples, targets, L) `penalties` together, with few controls.

    Every problem guesses its signs, solves, and corrects the guess, in one batch.
    That can cycle, so the rare problem that does not settle goes to `solve`.
    """
    m, t, p = cross.shape
    shape = (m, t, penalties.shape[2])
    matrices = np.stack([samples.correlation(i, np.arange(p)) for i in range(m)])
    sample = np.repeat(np.arange(m), t * shape[2])
    right = np.repeat(cross.reshape(m * t, p), shape[2], axis=0)
    bar = penalties.reshape(-1, 1)
    signs = np.sign(right) * (np.abs(right) > bar)
    coef: Floats = np.zeros(right.shape)
    todo = np.flatnonzero(signs.any(axis=1))
    for _ in range(12):
        if not len(todo):
            break
        guess, matrix = signs[todo], matrices[sample[todo]]
        on = np.abs(guess)
        system = matrix * on[:, None] * on[..., None]
        system.reshape(len(todo), -1)[:, :: p + 1] += 1 - on + _RIDGE
        target = on * right[todo] - bar[todo] * guess
        found = np.linalg.solve(system, target[..., None])[..., 0]
        gradient = right[todo] - np.einsum("ijk,ik->ij", matrix, found)
        enters = np.sign(gradient) * (np.abs(gradient) > bar[todo] + _ROUNDING)
        better = np.where(on, guess * (found * guess > 0), enters)
        coef[todo], signs[todo] = found, better
        todo = todo[(better != guess).any(axis=1)]
    unsettled = np.zeros(shape, dtype=bool)
    unsettled.flat[todo] = True
    coef = coef.reshape(*shape, p)
    for step in np.flatnonzero(unsettled.any(axis=(0, 1))):
        live = unsettled[..., step]
        start = coef[:, :, step - 1] if step else np.zeros(cross.shape)
        found = solve(samples, cross, penalties[..., step], start, live)[0]
        coef[:, :, step][live] = found[live]
    return coef
