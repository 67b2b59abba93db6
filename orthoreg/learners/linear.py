"""The built-in linear learners, in three steps that need not share a machine.

1. `grams.accumulate`: a block of rows and their cells give Grams, which add.
2. `fit_linear`: the summed Grams give every fold's coefficients.
3. `LinearFolds.residuals`: a block of rows and their folds give residuals.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.contrasts import Contrasts
from orthoreg.design import Design
from orthoreg.learners.covariances import (
    FoldCovariances,
    Source,
    select,
    with_new_targets,
)
from orthoreg.learners.grams import centre_sparse
from orthoreg.learners.layout import Layout
from orthoreg.learners.penalty import coefficients
from orthoreg.linalg import inverse
from orthoreg.saved import record

LINEAR = ("lasso", "ridge", "ols")


@record("linear_model")
@dataclass(frozen=True)
class LinearModel:
    """Predicts ``intercept + coef @ (controls - centre)``."""

    centre: Floats  # (p,)
    coef: Floats  # (t, p)
    intercept: Floats  # (t,)

    def predict(self, design: Design) -> Floats:
        """Predict every target, shape (n, t)."""
        values = np.empty((design.nobs, len(self.coef)), order="F")
        for rows, piece in _products(design, self.centre, self.coef):
            values[rows] = piece.T + self.intercept
        return values


@dataclass(frozen=True)
class LinearFolds:
    """Every fold's coefficients, about the centre of the controls and targets."""

    centre: Floats  # (p + t,)
    coef: Floats  # (folds, t, p)
    intercept: Floats  # (folds, t)
    used: Ints  # the folds that had rows to train on

    def residuals(self, design: Design, labels: Ints) -> Floats:
        """Give the out-of-fold residuals of a block of rows, column-major."""
        k, t, p = self.coef.shape
        residuals = np.subtract(design.targets, self.centre[p:], order="F")
        stacked = self.coef.reshape(k * t, p)
        for rows, piece in _products(design, self.centre[:p], stacked):
            piece += self.intercept.reshape(-1, 1)
            size = t * piece.shape[1]  # each fold's share of the piece
            own = labels[rows].astype(np.intp) * size + np.arange(size).reshape(t, -1)
            residuals.T[:, rows] -= piece.take(own)
        return residuals

    def average(self) -> LinearModel:
        """Give the mean of the fold models."""
        p = self.coef.shape[2]
        intercept = self.intercept[self.used].mean(axis=0) + self.centre[p:]
        return LinearModel(
            self.centre[:p], self.coef[self.used].mean(axis=0), intercept
        )


def fit_linear(
    name: str,
    source: Source,
    layout: Layout,
    t: int,
    outer: FoldCovariances | None = None,
    contrasts: Contrasts | None = None,
) -> LinearFolds:
    """Fit learner `name` to the last t columns. `outer` saves selecting the folds."""
    if outer is None:
        outer = select(source, layout.training)
    if contrasts is None or name == "ols":  # least squares is additive
        coef = coefficients(name, source, layout, outer, t)
    else:
        coef = _by_contrasts(name, source, layout, outer, contrasts)
    # Only a centre that dwarfs its column's spread is worth subtracting from rows.
    centre = source.centre.copy()
    centre[:-t] *= np.abs(centre[:-t]) > 1e3 * outer.scale[:, :-t].max(axis=0)
    centre[:-t] *= outer.scale[:, :-t].any(axis=0)
    mean = outer.mean + (source.centre - centre)
    intercept = mean[:, -t:] - (coef @ mean[:, :-t, None])[..., 0]
    return LinearFolds(centre, coef, intercept, np.flatnonzero(outer.count >= 2))


def _by_contrasts(
    name: str,
    source: Source,
    layout: Layout,
    outer: FoldCovariances,
    contrasts: Contrasts,
) -> Floats:
    """Fit the contrasts, and give the coefficients that they imply for the targets."""
    t, k = len(contrasts.mix), contrasts.n_treatments
    if not contrasts.trivial:
        weights = contrasts.mix @ np.hstack([-contrasts.offset, np.eye(t)])
        source = with_new_targets(source, t, weights)
        outer = select(source, layout.training)
    coef = coefficients(name, source, layout, outer, t)
    if k > 1:
        coef[:, 0] = _outcome_in_parts(name, source, layout, outer, coef, k)
    return contrasts.unmix @ coef + contrasts.offset


def _outcome_in_parts(
    name: str,
    source: Source,
    layout: Layout,
    outer: FoldCovariances,
    coef: Floats,
    k: int,
) -> Floats:
    """Fit the outcome as c′ĝ plus a fit of y − c′d, where c is near the effects.

    Shrinkage is not additive: fitted apart, the errors of several treatments do not
    cancel the outcome's in v − θ′u, and leave a bias that grows with θ.
    """
    m, t, p = coef.shape
    residual = np.concatenate([-coef, np.broadcast_to(np.eye(t), (m, t, t))], axis=2)
    cov = (outer.covary(residual, np.arange(m)) @ residual.swapaxes(1, 2)).sum(axis=0)
    treatments, weights = slice(1, 1 + k), np.eye(t)[0]
    weights[treatments] = -inverse(cov[treatments, treatments])[0] @ cov[treatments, 0]
    net = with_new_targets(source, t, np.append(np.zeros(p), weights)[None])
    rest = coefficients(name, net, layout, select(net, layout.training), 1)[:, 0]
    return rest - weights[treatments] @ coef[:, treatments]


def _products(
    design: Design, centre: Floats, coef: Floats
) -> Iterator[tuple[slice, Floats]]:
    """Yield ``coef @ (controls - centre).T`` for one run of rows after another."""
    d = design.dense.shape[1]
    shifted = centre[:d].any()
    step = max(2**18 // max(d if shifted else 1, len(coef)), 64)
    for start in range(0, design.nobs, step):
        rows = slice(start, start + step)
        block = design.dense[rows] - centre[:d] if shifted else design.dense[rows]
        piece = coef[:, :d] @ block.T
        if design.sparse is not None:
            piece += (centre_sparse(design.sparse[rows], centre[d:]) @ coef[:, d:].T).T
        yield rows, piece
