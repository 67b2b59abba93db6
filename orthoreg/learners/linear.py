"""The lasso, ridge and least squares, from one pass over the rows.

That pass gives each subfold's Gram matrix, from which every fold's coefficients follow.
A family is fitted by iteratively reweighted least squares, a pass per step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from statsmodels.genmod.families import links

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.base import Block, Learned, Task, Traits, in_order
from orthoreg.learners.blend import one_at_a_time
from orthoreg.learners.covariances import (
    FoldCovariances,
    RowSummary,
    cross_products,
    select,
    training_covariances,
    with_new_targets,
)
from orthoreg.learners.grams import centre_sparse
from orthoreg.learners.layout import Layout
from orthoreg.learners.penalty import coefficients
from orthoreg.linalg import inverse
from orthoreg.newton import NewtonStep, newton
from orthoreg.saved import record

# Under separation an unpenalised index grows without end. exp(-20) is as good as 0.
_LARGEST_LOG_ODDS = 20.0


@dataclass(frozen=True)
class LinearFit:
    """One fold's fit of one target. With a family it is on the link's scale."""

    coef_: Floats
    intercept_: float
    link: str = "Identity"  # a class in statsmodels' links
    columns: tuple[str, ...] = ()

    def predict(self, controls: Any) -> Floats:
        """Predict from an array or a frame with a column per control."""
        index = in_order(controls, self.columns) @ self.coef_ + self.intercept_
        return _mean(self.link, index)


@record("linear_folds")
@dataclass(frozen=True)
class LinearFolds:
    """Each fold predicts ``intercept + coef @ (controls - centre)``."""

    centre: Floats  # (p,)
    coef: Floats  # (folds, t, p)
    intercept: Floats  # (folds, t)
    used: Ints  # the folds that had rows to train on
    link: str = "Identity"  # a class in statsmodels' links

    def held_out(self, block: Block, layout: Layout) -> Floats:
        """Predict each row by the model of the fold that holds it out."""
        k, t, p = self.coef.shape
        folds = layout.fold_of[block.subfolds]
        index = np.empty((block.nobs, t), order="F")
        for rows, piece in _products(block, self.centre, self.coef.reshape(k * t, p)):
            piece += self.intercept.reshape(-1, 1)
            size = t * piece.shape[1]  # each fold's share of the piece
            own = folds[rows].astype(np.intp) * size + np.arange(size).reshape(t, -1)
            index.T[:, rows] = piece.take(own)
        return _mean(self.link, index)

    def predict(self, block: Block, fold: int | None = None) -> Floats:
        """Predict by one fold's coefficients, or by the mean of the folds'."""
        folds = self.used if fold is None else [fold]
        coef, intercept = (x[folds].mean(axis=0) for x in (self.coef, self.intercept))
        index = np.empty((block.nobs, len(coef)), order="F")
        for rows, piece in _products(block, self.centre, coef):
            index[rows] = piece.T + intercept
        return _mean(self.link, index)

    def combine(self, matrix: Floats) -> "LinearFolds":
        """Give the models of ``matrix @ targets``."""
        return replace(
            self, coef=matrix @ self.coef, intercept=self.intercept @ matrix.T
        )

    def __add__(self, other: "LinearFolds") -> "LinearFolds":
        shift = other.intercept + other.coef @ (self.centre - other.centre)
        return replace(
            self, coef=self.coef + other.coef, intercept=self.intercept + shift
        )

    def by_fold(self, column: int) -> list[Any]:
        """Give each fold's coefficients for one target."""
        folds = zip(self.coef[:, column], self.intercept[:, column], strict=True)
        return [LinearFit(b.copy(), a - b @ self.centre, self.link) for b, a in folds]


@dataclass(frozen=True)
class Linear:
    """The learner "lasso", "ridge" or "ols"."""

    name: str

    @property
    def traits(self) -> Traits:
        """What it is like."""
        return Traits(linear=True, unpenalised=self.name == "ols")

    def fit(self, task: Task, wanted: Sequence[int]) -> Learned:
        """Cross-fit the `wanted` targets."""
        if task.n_arms > 1 or (task.family is not None and len(task.targets) > 1):
            return one_at_a_time(lambda one: self.fit(one, [0]), task, wanted)
        if self.name not in task.shared:
            fit = least_squares if task.family is None else _maximum_likelihood
            task.shared[self.name] = fit(self.name, task)
        models, columns = task.shared[self.name], list(wanted)
        models = replace(
            models, coef=models.coef[:, columns], intercept=models.intercept[:, columns]
        )
        predictions = task.blocks.map(partial(models.held_out, layout=task.layout))
        return Learned(predictions, models, (self.name,) * len(columns), linear=True)


def least_squares(name: str, task: Task) -> LinearFolds:
    """Fit every target on every fold's training rows, with the penalty of `name`."""
    source, outer = cross_products(task), training_covariances(task)
    t, k = len(task.targets), task.n_treatments
    coef = coefficients(name, source, task.layout, outer, t)
    if k > 1 and name != "ols":
        coef[:, 0] = _outcome_in_parts(name, source, task.layout, outer, coef, k)
    # Only a centre that dwarfs its column's spread is worth subtracting from rows.
    centre, spread = source.centre[:-t].copy(), outer.scale[:, :-t].max(axis=0)
    centre *= (np.abs(centre) > 1e3 * spread) & (spread > 0)
    mean = outer.mean[:, :-t] + (source.centre[:-t] - centre)
    intercept = outer.mean[:, -t:] - (coef @ mean[..., None])[..., 0]
    used = np.flatnonzero(outer.count >= min(2, outer.count.max()))
    return LinearFolds(centre, coef, intercept + source.centre[-t:], used)


def _outcome_in_parts(
    name: str,
    source: RowSummary,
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


def _maximum_likelihood(name: str, task: Task) -> LinearFolds:
    """Fit the one target's generalised linear model in every fold.

    With a penalty, the folds share each step's working weights, which come from
    out-of-fold predictions. Newton's step is insensitive to them to first order.
    """
    if name != "ols" or task.layout.k == 1:
        return _reweighted(name, task)
    fits: list[LinearFolds] = []
    for training in task.layout.training:
        blocks = task.blocks.map(partial(_trained_on, training))
        own = replace(task, blocks=blocks, layout=Layout(1))
        fits.append(_reweighted(name, own, fits[-1] if fits else None))
    centre = fits[0].centre
    intercept = [fit.intercept + fit.coef @ (centre - fit.centre) for fit in fits]
    coef = np.concatenate([fit.coef for fit in fits])
    return LinearFolds(
        centre, coef, np.vstack(intercept), np.arange(len(fits)), fits[0].link
    )


def _trained_on(training: Bools, block: Block) -> Block:
    weights = training[block.subfolds] * block.row_weights
    return replace(block, weights=weights, subfolds=np.zeros_like(block.subfolds))


class _Iterate(NamedTuple):
    models: LinearFolds
    deviance: float
    gain: float  # on the iterate before


def _reweighted(name: str, task: Task, start: LinearFolds | None = None) -> LinearFolds:
    """Run IRLS for as long as the deviance of the held-out rows falls."""
    family, layout = task.family, task.layout
    assert family is not None
    link = type(family.link).__name__
    total, weight = task.blocks.reduce(
        lambda x: np.array([x.row_weights @ x.targets[:, 0], x.row_weights.sum()])
    )
    level = np.clip(total / (weight or 1.0), 1e-8, np.inf)
    level = float(_mean(link, family.link(np.array([level])))[0])
    # A penalty that is tuned again in each step keeps the last digits moving.
    steps, tolerance = (40, 1e-11) if name == "ols" else (8, 1e-4)

    def working(models: LinearFolds | None, block: Block) -> Block:
        y = block.targets
        mean = (y + level) / 2 if models is None else models.held_out(block, layout)
        response = family.link(mean) + (y - mean) * family.link.deriv(mean)
        weights = block.row_weights * family.weights(mean)[:, 0]
        return replace(block, targets=response, weights=weights)

    def deviance(models: LinearFolds, block: Block) -> float:
        mean = models.held_out(block, layout)[:, 0]
        return float(family.deviance(block.targets[:, 0], mean, block.row_weights))

    def refit(models: LinearFolds | None, before: float) -> _Iterate:
        step = replace(task, blocks=task.blocks.map(partial(working, models)))
        fitted = replace(least_squares(name, step), link=link)
        after = task.blocks.reduce(partial(deviance, fitted))
        return _Iterate(fitted, after, before - after)

    def propose(point: _Iterate) -> NewtonStep[_Iterate] | None:
        if not point.gain > tolerance * (point.deviance + 1e-3 * weight):
            return None
        return NewtonStep(lambda _: refit(point.models, point.deviance))

    first = refit(start, np.inf)
    last, _ = newton(first, propose, steps - 1, lambda x: x.deviance, halvings=0)
    return last.models


def _mean(link: str, index: Floats) -> Floats:
    if link == "Identity":
        return index
    largest = _LARGEST_LOG_ODDS if link != "Log" else 300.0
    return getattr(links, link)().inverse(np.clip(index, -_LARGEST_LOG_ODDS, largest))


def _products(
    block: Block, centre: Floats, coef: Floats
) -> Iterator[tuple[slice, Floats]]:
    """Yield ``coef @ (controls - centre).T`` for one run of rows after another."""
    d = block.dense.shape[1]
    shifted = centre[:d].any()
    step = max(2**18 // max(d if shifted else 1, len(coef)), 64)
    for start in range(0, block.nobs, step):
        rows = slice(start, start + step)
        dense = block.dense[rows] - centre[:d] if shifted else block.dense[rows]
        piece = coef[:, :d] @ dense.T
        if block.sparse is not None:
            piece += (centre_sparse(block.sparse[rows], centre[d:]) @ coef[:, d:].T).T
        yield rows, piece
