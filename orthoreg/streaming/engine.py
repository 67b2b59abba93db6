"""The default algorithm on encoded rows: a warm-up, then one step per mini-batch.

Every function returns a new state and changes none, so a failure costs nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from orthoreg._typing import Floats
from orthoreg.design import Names
from orthoreg.inference.options import CovarianceOptions
from orthoreg.streaming import (
    clusters,
    identification,
    learner,
    monitor,
    ridge,
    sieve,
    variance,
)
from orthoreg.streaming.basis import StreamBasis
from orthoreg.streaming.batch import Batch, stack
from orthoreg.streaming.clusters import ClusterSums
from orthoreg.streaming.learner import Learners
from orthoreg.streaming.losses import Diverged, FamilyLoss, NamedLoss, proximal
from orthoreg.streaming.monitor import Drift, Extremes
from orthoreg.streaming.selection import choose_basis
from orthoreg.streaming.sieve import Prediction, Sieve
from orthoreg.streaming.state import State, Totals

BATCH_SIZE = 2048
_GROWTH = 8  # the basis is chosen anew each time the rows have grown so many times
_WINDOW = 16_384  # and fitted to at least so many recent rows
_CAP = 20  # times the warm-up's mean count


@dataclass(frozen=True)
class Method:
    """What the user chose."""

    loss: NamedLoss
    errors: CovarianceOptions
    orthogonal: bool
    learner: Any
    seed: int

    def capped(self, cap: float) -> "Method":
        """Bound the weight of a count."""
        if not isinstance(self.loss, FamilyLoss):
            return self
        return replace(self, loss=replace(self.loss, cap=cap))


def start(method: Method, rows: Batch, names: Names) -> State:
    """Fit the warm-up rows by cross-fitting."""
    with _bounded():
        cap = _CAP * float(rows.outcome.mean())
        method = method.capped(cap)
        loss, rng = method.loss, np.random.default_rng([method.seed, 0])
        independent = monitor.independent_share(rows.clusters)
        k, columns = len(names.treatments), Drift.start(_columns(rows), independent)
        extremes = Extremes.start(_columns(rows)[:, : 1 + k])
        center, scale = rows.treatment.mean(axis=0), rows.treatment.std(axis=0)
        unit_weight = float(rows.weights.mean())
        rows = _standardised(rows, center, scale, unit_weight)
        basis = choose_basis(rows, len(rows), rng)
        features = basis.expand(rows.controls)
        share = identification.check_residuals(features, basis.groups, rows, names)

        nuisance: Sieve | Learners
        nuisance = sieve.blank(basis, k, _constant(loss, rows))
        nuisance, fitted = sieve.cross_fit(nuisance, loss, rows, features, None, rng)
        # Under separation the ridge keeps coefficients finite, but Σℓ″ falls to zero.
        least = 0.02 * len(rows) * rows.outcome.var()
        if loss.name == "logistic" and nuisance.sums.gram[0, 0] < least:
            raise Diverged
        nothing = np.zeros((k, k))
        theta = nothing[0]
        theta, index, totals, scores = _descend(
            replace(method, orthogonal=True), rows, fitted, theta, nothing
        )
        default, bread = theta, np.linalg.inv(totals.hessian)
        error = np.sqrt(np.diag(bread @ totals.meat @ bread)) + 1e-12
        if method.learner is not None:
            nuisance, fitted = learner.start(
                method.learner, loss, rows, index, theta, rng
            )
        if method.learner is not None or not method.orthogonal:
            theta, _, totals, scores = _descend(method, rows, fitted, theta, nothing)
        state = State(
            center=center,
            scale=scale,
            unit_weight=unit_weight,
            variance_share=share,
            theta=theta,
            nuisance=nuisance,
            totals=totals,
            columns=columns,
            extremes=extremes,
            scores=Drift.start(scores, independent),
            trace=np.empty((0, 1 + 2 * k)),
            cap=cap,
            warm_up=len(rows),
            grow_at=_GROWTH * len(rows),
            between_df=_between_df(nuisance.basis, rows, rng),
            learner_gap=float(np.abs((theta - default) / error).max()),
        )
        return _recorded(method, state)


def advance(method: Method, state: State, rows: Batch) -> State:
    """Take one mini-batch: predict its nuisances, move θ, then learn from it."""
    with _bounded():
        method = method.capped(state.cap)
        loss, nuisance = method.loss, state.nuisance
        values, independent = _columns(rows), monitor.independent_share(rows.clusters)
        columns, drifted = state.columns.plus(values, independent)
        extremes = state.extremes.plus(values[:, : 1 + len(state.theta)])
        rows = _standardised(rows, state.center, state.scale, state.unit_weight)
        trained = False
        if isinstance(nuisance, Learners):
            fitted = nuisance.predict(rows.controls)
        else:
            nuisance = nuisance.widened(rows.controls)
            features = nuisance.basis.expand(rows.controls)
            fitted = nuisance.predict(loss, rows, features)
            index = fitted.index(rows.treatment, state.theta)
            trained = drifted or sieve.is_unlike_the_past(
                nuisance, loss, rows, features, index
            )
            if trained:
                rng = np.random.default_rng([method.seed, state.nobs])
                nuisance, fitted = sieve.cross_fit(
                    nuisance, loss, rows, features, state.theta, rng
                )
        theta, index, totals, scores = _descend(
            method, rows, fitted, state.theta, state.totals.hessian
        )
        if isinstance(nuisance, Learners):
            nuisance = learner.train(nuisance, loss, rows, index)
        elif not trained:
            nuisance = sieve.train(nuisance, loss, rows, features, fitted, theta)
        state = replace(
            state,
            theta=theta,
            nuisance=nuisance,
            totals=state.totals.plus(totals),
            columns=columns,
            extremes=extremes,
            scores=state.scores.plus(scores, independent)[0],
        )
        if len(rows) == BATCH_SIZE:
            state = _grown(method, state, rows)
        return _recorded(method, state)


def neighbour_sums(method: Method, state: State, rows: Batch) -> Floats | float:
    """Score rows that the stream has seen in another order, and sum neighbours."""
    method, nuisance = method.capped(state.cap), state.nuisance
    rows = _standardised(rows, state.center, state.scale, state.unit_weight)
    with _bounded():
        if isinstance(nuisance, Learners):
            fitted = nuisance.predict(rows.controls)
        else:
            features = nuisance.basis.expand(rows.controls)
            fitted = nuisance.predict(method.loss, rows, features)
        step = _descend(method, rows, fitted, state.theta, state.totals.hessian)
    return step[2].neighbours


def traced(method: Method, state: State) -> Floats:
    """Give the estimate's path up to these rows."""
    trace, std_err = state.trace, np.full(len(state.theta), np.nan)
    if len(trace) and trace[-1, 0] == state.nobs:
        return trace
    if 1 not in state.totals.n_clusters:
        std_err = np.sqrt(np.diag(variance.cov_params(state, method.errors)))
    return monitor.traced(trace, np.r_[state.nobs, state.params, std_err])


def could_diverge(method: Method, state: State, rows: Batch) -> bool:
    """Say whether these rows have outliers, or parts whose range is not watched."""
    own = method.learner is not None or method.loss.name == "own"
    if own or rows.offset.any() or (rows.weights != 1).any():
        return True
    past = state.columns
    values = _columns(rows)[:, : len(past.mean)]
    reach = 100 * np.sqrt(past.squares / past.nobs) + 1.0 * (past.squares == 0)
    return bool((np.abs(values - past.mean) > reach).any())


def _descend(
    method: Method, rows: Batch, fitted: Prediction, theta: Floats, precision: Floats
) -> tuple[Floats, Floats, Totals, Floats]:
    """Take an implicit gradient step, preconditioned by the past's `precision`.

    Gives the new θ, and at it the rows' index, totals and scores.
    """
    loss, y, x = method.loss, rows.outcome, rows.treatment
    u, base = (x - fitted.gamma, fitted.profile) if method.orthogonal else (x, fitted.g)
    weights, start = fitted.weights * rows.weights, base + u @ theta + rows.offset
    theta = theta + proximal(loss, y, start, u, weights, precision)
    index = base + u @ theta
    derivative = loss.derivative(y, index + rows.offset)
    c = weights * loss.curvature(y, index + rows.offset)
    scores = u * (weights * derivative)[:, None]
    hessian = (u.T * c) @ u
    bread = np.linalg.inv(precision + hessian)
    q = ((bread / np.diag(bread)).T @ u.T) ** 2 * c
    parts = u, c, weights * derivative, theta
    profile = fitted.profile + rows.offset
    residuals = x - fitted.gamma, derivative, _outcome_error(loss, y, profile)
    standardised = _side_by_side(*residuals) * np.sqrt(rows.weights)[:, None]
    totals = Totals(
        hessian=hessian,
        meat=scores.T @ scores,
        information=np.array([q.sum(axis=1), (q**2).sum(axis=1)]),
        largest=q.max(axis=1),
        spread=np.array([np.full(len(theta), c.sum()), c @ x, c @ x**2]),
        powers=monitor.power_sums(standardised, fitted.weights),
        weight=float(fitted.weights.sum()),
        neighbours=monitor.neighbour_sums(scores, rows.clusters),
        by_cluster=tuple(ClusterSums.of(keys, *parts) for keys in rows.clusters),
    )
    return theta, index, totals, scores


def _outcome_error(loss: NamedLoss, y: Floats, profile: Floats) -> Floats:
    """Give the error of predicting the outcome from the controls alone."""
    if isinstance(loss, FamilyLoss) and loss.name == "poisson":
        return np.exp(np.minimum(profile, np.log(y.max() + loss.cap))) - y
    return loss.derivative(y, profile)


def _grown(method: Method, state: State, rows: Batch) -> State:
    """Keep the rows that come just before the basis grows, and then grow it."""
    size = max(_WINDOW, state.warm_up)
    if isinstance(state.nuisance, Learners) or state.nobs <= state.grow_at - size:
        return state
    window = (*state.window, rows)
    if state.nobs < state.grow_at:
        return replace(state, window=window)
    rng = np.random.default_rng([method.seed, state.nobs, 1])
    rows = stack(window)
    grown = sieve.regrow(
        state.nuisance, method.loss, rows, state.theta, state.nobs, rng
    )
    state = replace(state, between_df=_between_df(grown.basis, rows, rng))
    return replace(state, nuisance=grown, window=(), grow_at=_GROWTH * state.grow_at)


def _between_df(
    basis: StreamBasis, rows: Batch, rng: np.random.Generator
) -> tuple[float, ...]:
    if not rows.clusters:
        return ()
    some = rows.take(rng.permutation(len(rows))[:8192])
    features = ridge.whitened(basis.expand(some.controls))
    return tuple(clusters.between_df(features, keys) for keys in some.clusters)


def _recorded(method: Method, state: State) -> State:
    totals = state.totals
    checked = [state.params, np.linalg.inv(totals.hessian), totals.meat]
    checked += [totals.information, totals.powers, state.columns.squares]
    if isinstance(state.nuisance, Sieve):
        checked += [state.nuisance.sums.cross, state.nuisance.coefficients]
    if not all(np.isfinite(values).all() for values in checked):
        raise Diverged
    # A clustered error takes a pass over all the clusters, so few points get one.
    if totals.by_cluster and not monitor.is_due(state.trace, state.nobs):
        return state
    return replace(state, trace=traced(method, state))


@contextmanager
def _bounded() -> Iterator[None]:
    """Let trial steps overflow quietly; `_recorded` refuses a state that did."""
    try:
        with np.errstate(all="ignore"):
            yield
    except np.linalg.LinAlgError:
        raise Diverged from None


def _standardised(rows: Batch, center: Floats, scale: Floats, weight: float) -> Batch:
    treatment = (rows.treatment - center) / scale
    return replace(rows, treatment=treatment, weights=rows.weights / weight)


def _columns(rows: Batch) -> Floats:
    return _side_by_side(rows.outcome, rows.treatment, rows.controls)


def _side_by_side(*parts: Floats) -> Floats:
    return np.vstack([part.T for part in parts]).T  # column-major, for fast sums


def _constant(loss: NamedLoss, rows: Batch) -> float:
    """Give the best constant index."""
    y, ones, none = rows.outcome, np.ones((len(rows), 1)), np.zeros((1, 1))
    guess = -rows.offset.mean()
    if loss.name == "poisson":
        guess = np.log(y.sum()) - special.logsumexp(rows.offset)
    return guess + proximal(loss, y, guess + rows.offset, ones, rows.weights, none)[0]
