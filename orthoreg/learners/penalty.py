"""Lasso, ridge and least squares for every fold and target, without rows.

Coefficients are those of standardised targets on standardised controls, shaped
(folds, targets, controls). A fold's penalty never depends on its held-out rows.
"""

from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.errors import OrthoregError
from orthoreg.learners import lasso
from orthoreg.learners.covariances import FoldCovariances, RowSummary, select
from orthoreg.learners.layout import InnerSplits, Layout
from orthoreg.linalg import conjugate_gradients

# A penalty is in units of correlation, so at 1 nothing enters. The grid runs far
# enough down for a signal a million times the noise.
_RATIO = 0.6
_LASSO_GRID = _RATIO ** np.arange(32)
_RIDGE_GRID = 1e4 * 0.5 ** np.arange(48)
_NARROW = 24
_RANK_TOLERANCE = 1e-13


@dataclass(frozen=True)
class _Validation:
    splits: InnerSplits
    training: FoldCovariances
    held: FoldCovariances
    cross: Floats

    def losses(self, coef: Floats, needed: Ints | None = None) -> Floats:
        """Give each group's mean squared error, (groups, t, L), for (m, t, L, p)."""
        splits, (_, t, size, p) = self.splits, coef.shape
        if needed is None:
            needed = np.arange(len(splits.trained_on))
        fit, held = splits.trained_on[needed], splits.validated_on[needed]
        # A residual is a combination of columns, so its square is a quadratic form.
        units, errors = _units(self.training, t), []
        gap = self.held.mean[held] - self.training.mean[fit]
        step = max(2**19 // (len(fit) * size * (p + t) + 1), 2)  # bounds the memory
        for start in range(0, t, step):
            some = slice(start, start + step)
            own = np.eye(t)[some, None]
            combination = np.zeros((len(fit), len(own), size, p + t))
            combination[..., :p] = -coef[fit, some] * units[fit, some, None]
            combination[..., p:] = own
            combination = combination.reshape(len(fit), len(own) * size, p + t)
            spread = (self.held.covary(combination, held) * combination).sum(axis=2)
            errors.append(spread + (combination @ gap[..., None])[..., 0] ** 2)
        return (self.shares[:, needed] @ np.hstack(errors)).reshape(-1, t, size)

    @property
    def shares(self) -> Floats:
        """Each split's weight in each group's error; 0 if it lacks rows."""
        usable = self.training.count[self.splits.trained_on] >= 2
        weight = (
            self.splits.serves * usable * self.held.weight[self.splits.validated_on]
        )
        total = weight.sum(axis=1, keepdims=True)
        return weight / np.where(total > 0, total, 1.0)

    @property
    def blind(self) -> Bools:
        """Which folds have too few clusters or rows to validate anything."""
        return self.shares.sum(axis=1)[self.splits.group] == 0

    def growth(self, outer: FoldCovariances) -> Floats:
        """Give each fold's training rows over those that chose its penalty."""
        inner = self.shares @ self.training.count[self.splits.trained_on]
        return np.maximum(outer.count, 1) / np.maximum(inner[self.splits.group], 1)


def _units(samples: FoldCovariances, t: int) -> Floats:
    return samples.scale[:, -t:, None] * samples.inverse[:, None, :-t]


def _validation(
    source: RowSummary, layout: Layout, outer: FoldCovariances, t: int
) -> _Validation:
    # One large fold places the penalty as well as four, at a third of the cost.
    plenty = outer.count.max() >= 3000 or layout.ways == 2
    splits = layout.inner(thin=plenty and outer.mean.shape[1] > 64)
    training = select(source, splits.training)
    held = select(source, splits.validation)
    return _Validation(splits, training, held, training.with_targets(t))


def coefficients(
    name: str, source: RowSummary, layout: Layout, outer: FoldCovariances, t: int
) -> Floats:
    """Fit a linear learner to the folds' training samples, in the data's units."""
    cross = outer.with_targets(t)
    if not cross.any():
        return np.zeros(cross.shape)
    if name == "ols":
        coef = _ridge(outer, cross, np.zeros((*cross.shape[:2], 1)))[:, :, 0]
    else:
        tuned = _tuned_lasso if name == "lasso" else _tuned_ridge
        coef = tuned(_validation(source, layout, outer, t), outer, cross)
    return coef * _units(outer, t)


def _lowest(losses: Floats) -> Floats:
    """Place each curve's minimum to a quarter of a step, by a parabola."""
    # Differences at the level of rounding must not decide.
    least = losses.min(axis=2, keepdims=True)
    best = (losses <= least + 1e-7 * np.abs(least)).argmax(axis=2)[..., None]
    left, middle, right = (
        np.take_along_axis(losses, np.clip(best + shift, 0, losses.shape[2] - 1), 2)
        for shift in (-1, 0, 1)
    )
    right = np.where(np.isfinite(right), right, left)
    bend = left + right - 2 * middle
    offset = (left - right) / np.where(bend > 0, 2 * bend, np.inf)
    return (best + np.round(4 * np.clip(offset, -0.5, 0.5)) / 4)[..., 0]


def _tuned_lasso(
    validation: _Validation, outer: FoldCovariances, cross: Floats
) -> Floats:
    group, (m, t, p) = validation.splits.group, validation.cross.shape
    if p <= _NARROW:
        grid = np.broadcast_to(_LASSO_GRID, (m, t, len(_LASSO_GRID)))
        path = lasso.solve_narrow(validation.training, validation.cross, grid)
        losses, starts = validation.losses(path), None
    else:
        losses, starts = _walk_path(validation)
    # More rows call for less penalty, but admit more noise too: go halfway to 1/√n.
    growth = validation.growth(outer)[:, None]
    penalty = _RATIO ** _lowest(losses)[group] / growth**0.25
    blind = validation.blind
    penalty[blind] = np.sqrt(np.log(p + 1) / np.maximum(outer.count[blind, None], 1))
    if starts is None:
        return lasso.solve_narrow(outer, cross, penalty[..., None])[:, :, 0]
    start = starts[group] * (outer.scale[:, None, :p] > 0)
    live = np.ones(penalty.shape, dtype=bool)
    start, gradient = lasso.solve(outer, cross, penalty, start, live, rough=True)
    return lasso.solve(outer, cross, penalty, start, live, gradient)[0]


def _walk_path(validation: _Validation) -> tuple[Floats, Floats]:
    """Lower the penalty until each group's error has turned up.

    Gives the errors, infinite where not reached, and a fit at each group's best.
    """
    splits, training, cross = validation.splits, validation.training, validation.cross
    (m, t, p), serves = cross.shape, validation.shares > 0
    uses = serves @ (splits.trained_on[:, None] == np.arange(m))
    losses = np.full((len(serves), t, len(_LASSO_GRID)), np.inf)
    losses[..., :1] = validation.losses(np.zeros((m, t, 1, p)))
    searching: Bools = losses[..., 0] > 0
    starts = np.zeros((len(serves), t, p))
    coef, gradient, guess = np.zeros(cross.shape), cross, cross
    for step, penalty in enumerate(_LASSO_GRID[1:], start=1):
        live = uses.T @ searching
        if not live.any():
            break
        coef, found = lasso.solve(
            training, cross, np.full((m, t), penalty), coef, live, guess, rough=True
        )
        # The path is piecewise linear, so its last stretch predicts the next.
        gradient, guess = found, found + _RATIO * (found - gradient)
        needed = np.flatnonzero(serves.T @ searching.any(axis=1))
        loss = validation.losses(coef[:, :, None], needed)[..., 0]
        least = losses.min(axis=2)
        improved = searching & (loss < least)
        starts[improved] = coef[uses.argmax(axis=1)][improved]
        losses[..., step][searching] = loss[searching]
        size = np.count_nonzero(coef, axis=2)
        usual = uses @ size / np.maximum(uses.sum(axis=1), 1)[:, None]
        searching &= ~_turned(losses[..., : step + 1], usual, p)
        if 2 <= step < len(_LASSO_GRID) - 1:
            # Two nearly equal errors have the minimum between them. Reflecting the
            # curve lets the parabola find it without another, costly, step.
            level = (
                searching & (usual > 100) & _levelled(losses[..., step - 2 : step + 1])
            )
            losses[..., step + 1][level] = losses[..., step - 2][level]
            searching &= ~level
        unexplained = 1 - (coef * (cross + gradient)).sum(axis=2)
        spent = (size >= 0.9 * training.count[:, None]) | (
            penalty**2 < 1e-9 * unexplained
        )
        searching &= uses @ ~spent & ~(uses @ (size >= training.count[:, None] - 1))
    return losses, starts


def _turned(losses: Floats, size: Floats, p: int) -> Bools:
    """Tell whether error curves have passed their minimum.

    A small model is cheap and its curve noisy, so it must rise further. One with
    most of the p controls is so near least squares that two rises are enough.
    """
    least = losses.min(axis=2)
    rising = losses[..., -1] >= losses[..., -2]
    risen = losses[..., -1] > least * np.where(size > 100, 1.005, 1.15)
    settled = (size > 0.6 * p) & (losses[..., -2] > least)
    return rising & (risen | settled)


def _levelled(losses: Floats) -> Bools:
    """Tell whether three errors end in a tie, after a fall ten times as large."""
    before, last = np.moveaxis(-np.diff(np.nan_to_num(losses)), -1, 0)
    return (np.abs(last) < 0.1 * before) & (np.abs(last) < 0.005 * losses[..., -1])


def _tuned_ridge(
    validation: _Validation, outer: FoldCovariances, cross: Floats
) -> Floats:
    training, (m, t, _) = validation.training, validation.cross.shape
    if training.rows is None:
        grid = np.broadcast_to(_RIDGE_GRID, (m, t, len(_RIDGE_GRID)))
        losses = validation.losses(_ridge(training, validation.cross, grid))
    else:
        losses = _walk_ridge(validation)
    chosen = _RIDGE_GRID[0] * 0.5 ** _lowest(losses)[validation.splits.group]
    blind = validation.blind
    chosen[blind] = cross.shape[2]
    # The best ridge on sums of squares does not change with the rows.
    penalty = chosen / validation.growth(outer)[:, None]
    return _ridge(outer, cross, penalty[..., None])[:, :, 0]


def _walk_ridge(validation: _Validation) -> Floats:
    cross, coef = validation.cross, None
    losses = np.full((len(validation.shares), cross.shape[1], len(_RIDGE_GRID)), np.inf)
    searching = np.ones(losses.shape[:2], dtype=bool)
    for step, penalty in enumerate(_RIDGE_GRID):
        coef = _iterate(validation.training, cross, penalty, 1e-5, coef)
        loss = validation.losses(coef[:, :, None])[..., 0]
        least = losses.min(axis=2)
        losses[..., step][searching] = loss[searching]
        searching &= (loss < 1.02 * least) & ((penalty > 0.01) | (loss < 0.999 * least))
        if not searching.any():
            break
    return losses


def _ridge(samples: FoldCovariances, cross: Floats, penalties: Floats) -> Floats:
    """Solve for (m, t, L) penalties. At zero, give the shortest solution."""
    if samples.rows is not None:
        return _iterate(samples, cross, penalties, 1e-11, None)[:, :, None]
    m, _, p = cross.shape
    coef = np.empty((*penalties.shape, p))
    for i in range(m):
        values, vectors = np.linalg.eigh(samples.correlation(i, np.arange(p)))
        keep = values > _RANK_TOLERANCE * values[-1]
        values, vectors = values[keep], vectors[:, keep]
        rotated = (cross[i] @ vectors)[:, None] / (values + penalties[i, ..., None])
        coef[i] = rotated @ vectors.T
    return coef


def _iterate(
    samples: FoldCovariances,
    cross: Floats,
    penalty: Floats | float,
    tolerance: float,
    start: Floats | None,
) -> Floats:
    every = np.arange(len(cross))
    coef, converged = conjugate_gradients(
        lambda v: samples.correlate(v, every) + penalty * v,
        cross,
        tolerance * np.linalg.norm(cross, axis=2),
        5000,
        start,
    )
    if not converged:
        raise OrthoregError(
            f"Least squares on {cross.shape[2]:,} nearly collinear controls did not "
            'converge. Use learner="lasso", or move categorical controls to absorb().'
        )
    return coef
