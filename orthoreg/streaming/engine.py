"""The default algorithm on encoded rows: a warm-up, then one step per mini-batch.

Every function returns a new state and changes none, so a failure costs nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.design import Names
from orthoreg.learners.families import Diverged, FamilyLoss, NamedLoss, proximal
from orthoreg.saved import record
from orthoreg.streaming import clusters, identification, learner, monitor, sieve
from orthoreg.streaming.basis import Basis
from orthoreg.streaming.batch import Batch, stack
from orthoreg.streaming.clusters import ClusterSums
from orthoreg.streaming.learner import Learners
from orthoreg.streaming.monitor import Drift, Extremes
from orthoreg.streaming.selection import choose_basis, whitened
from orthoreg.streaming.sieve import Prediction, Sieve

BATCH_SIZE = 2048
_GROWTH = 8  # the basis is chosen anew each time the rows have grown so many times
_WINDOW = 16_384  # and fitted to at least so many recent rows
_CAP = 20  # times the warm-up's mean count


@dataclass(frozen=True)
class Method:
    """What the user chose."""

    loss: NamedLoss
    orthogonal: bool = True
    learner: Any = None
    seed: int = 0

    def capped(self, cap: float) -> "Method":
        """Bound the weight of a count."""
        if not isinstance(self.loss, FamilyLoss):
            return self
        return replace(self, loss=replace(self.loss, cap=cap))


@record("stream_totals")
@dataclass(frozen=True)
class Totals:
    """Sums over the rows seen, with u = x − γ, s = u·ℓ′ and c = ℓ″."""

    hessian: Floats  # Σcuu′
    meat: Floats  # Σss′
    score_fourth_moment: Floats  # Σs⁴, for the effective number of rows
    leverage: Floats  # the largest cu² of any row
    spread: Floats  # Σc, Σcx and Σcx², a column per treatment
    powers: Floats  # weighted, of u, of ℓ′, and of ℓ′ at the profile
    weight: float  # the sum of the rows' weights in the gradient
    neighbours: Floats | float = 0.0  # see clusters.neighbour_sums
    by_cluster: tuple[ClusterSums, ...] = ()  # for each way of clustering

    def plus(self, other: "Totals") -> "Totals":
        """Add other rows."""
        ours, theirs = vars(self), vars(other)
        summed = {name: ours[name] + theirs[name] for name in ours}
        summed["leverage"] = np.maximum(self.leverage, other.leverage)
        ways = map(ClusterSums.plus, self.by_cluster, other.by_cluster)
        summed["by_cluster"] = tuple(ways)
        return Totals(**summed)


@record("stream_state")
@dataclass(frozen=True)
class State:
    """All that is remembered. Treatments, and so θ, are in standard units."""

    center: Floats
    scale: Floats
    variance_share: Floats  # of each treatment, that its modifiers leave unexplained
    theta: Floats
    nuisance: Sieve | Learners
    totals: Totals
    columns: Drift  # outcome, treatments, controls
    extremes: Extremes  # outcome, treatments
    scores: Drift
    trace: Floats  # rows seen, estimates, standard errors
    cap: float  # on the weight of a count
    warm_up: int
    grow_at: int
    # How many standard errors a user's learner moves the warm-up's estimate.
    learner_gap: float
    window: tuple[Batch, ...] = ()
    between_df: tuple[float, ...] = ()  # of the basis, for each way of clustering

    @property
    def nobs(self) -> int:
        """The number of rows seen."""
        return self.columns.nobs

    @property
    def params(self) -> Floats:
        """θ in the treatments' own units."""
        return self.theta / self.scale

    @cached_property
    def cluster_scores(self) -> list[Floats]:
        """For each way of clustering, the clusters' scores."""
        ways = zip(self.totals.by_cluster, self.between_df, strict=True)
        return [way.scores(self.theta, df) for way, df in ways]

    @property
    def meat(self) -> Floats:
        """The covariance of the summed scores; NaN if there is only one cluster."""
        if not self.cluster_scores:
            return self.totals.meat
        return clusters.clustered_meat(self.cluster_scores, self.totals.meat)

    @property
    def cov(self) -> Floats:
        """The sandwich covariance of `params`."""
        bread = np.linalg.inv(self.totals.hessian) / self.scale[:, None]
        return bread @ self.meat @ bread.T

    def traced(self) -> Floats:
        """Give the estimate's path, up to these rows."""
        if len(self.trace) and self.trace[-1, 0] == self.nobs:
            return self.trace
        point = np.r_[self.nobs, self.params, np.sqrt(np.diag(self.cov))]
        return monitor.traced(self.trace, point)


def start(method: Method, rows: Batch, names: Names) -> State:
    """Fit the warm-up rows by cross-fitting."""
    with _bounded():
        cap = _CAP * float(rows.outcome.mean())
        method = method.capped(cap)
        loss, rng = method.loss, np.random.default_rng([method.seed, 0])
        independent = clusters.independent_share(rows.clusters)
        k, columns = len(names.treatments), Drift.start(_columns(rows), independent)
        extremes = Extremes.start(_columns(rows)[:, : 1 + k])
        center, scale = rows.treatment.mean(axis=0), rows.treatment.std(axis=0)
        rows = replace(rows, treatment=(rows.treatment - center) / scale)
        basis = choose_basis(rows.controls, rows.treatment, len(rows), rng)
        features = basis.expand(rows.controls)
        share = identification.check_residuals(features, basis.groups, rows, names)

        nuisance: Sieve | Learners
        nuisance = sieve.blank(basis, k, _constant(loss, rows.outcome))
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
        return _recorded(state)


def advance(method: Method, state: State, rows: Batch) -> State:
    """Take one mini-batch: predict its nuisances, move θ, then learn from it."""
    with _bounded():
        method = method.capped(state.cap)
        loss, nuisance = method.loss, state.nuisance
        values, independent = _columns(rows), clusters.independent_share(rows.clusters)
        columns, drifted = state.columns.plus(values, independent)
        extremes = state.extremes.plus(values[:, : 1 + len(state.theta)])
        rows = replace(rows, treatment=(rows.treatment - state.center) / state.scale)
        trained = False
        if isinstance(nuisance, Learners):
            fitted = nuisance.predict(rows.controls)
        else:
            nuisance = nuisance.widened(rows.controls)
            features = nuisance.basis.expand(rows.controls)
            fitted = nuisance.predict(loss, features)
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
        return _recorded(
            _grown(method, state, rows) if len(rows) == BATCH_SIZE else state
        )


def neighbour_sums(method: Method, state: State, rows: Batch) -> Floats | float:
    """Score rows that the stream has seen in another order, and sum neighbours."""
    method, nuisance = method.capped(state.cap), state.nuisance
    rows = replace(rows, treatment=(rows.treatment - state.center) / state.scale)
    with _bounded():
        if isinstance(nuisance, Learners):
            fitted = nuisance.predict(rows.controls)
        else:
            fitted = nuisance.predict(method.loss, nuisance.basis.expand(rows.controls))
        step = _descend(method, rows, fitted, state.theta, state.totals.hessian)
    return step[2].neighbours


def could_diverge(method: Method, state: State, rows: Batch) -> bool:
    """Say whether these rows have outliers, or reach a user's loss or learner."""
    if method.learner is not None or method.loss.name == "own":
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
    weights = fitted.weights
    theta = theta + proximal(loss, y, base + u @ theta, u, weights, precision)
    index = base + u @ theta
    derivative, c = loss.derivative(y, index), weights * loss.curvature(y, index)
    scores = u * (weights * derivative)[:, None]
    parts = u, c, weights * derivative, theta
    residuals = x - fitted.gamma, derivative, _outcome_error(loss, y, fitted)
    totals = Totals(
        hessian=(u.T * c) @ u,
        meat=scores.T @ scores,
        score_fourth_moment=((scores**2) ** 2).sum(axis=0),
        leverage=(u.T**2 * c).max(axis=1),
        spread=np.array([np.full(len(theta), c.sum()), c @ x, c @ x**2]),
        powers=monitor.power_sums(_side_by_side(*residuals), weights),
        weight=float(weights.sum()),
        neighbours=clusters.neighbour_sums(scores, rows.clusters),
        by_cluster=tuple(ClusterSums.of(keys, *parts) for keys in rows.clusters),
    )
    return theta, index, totals, scores


def _outcome_error(loss: NamedLoss, y: Floats, fitted: Prediction) -> Floats:
    """Give the error of predicting the outcome from the controls alone."""
    if isinstance(loss, FamilyLoss) and loss.name == "poisson":
        return np.exp(np.minimum(fitted.profile, np.log(y.max() + loss.cap))) - y
    return loss.derivative(y, fitted.profile)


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
    basis: Basis, rows: Batch, rng: np.random.Generator
) -> tuple[float, ...]:
    if not rows.clusters:
        return ()
    some = rows.take(rng.permutation(len(rows))[:8192])
    features = whitened(basis, some.controls)
    return tuple(clusters.between_df(features, keys) for keys in some.clusters)


def _recorded(state: State) -> State:
    totals = state.totals
    checked = [state.params, np.linalg.inv(totals.hessian), totals.score_fourth_moment]
    checked += [totals.powers, state.columns.squares]
    if isinstance(state.nuisance, Sieve):
        checked += [state.nuisance.sums.cross, state.nuisance.coefficients]
    if not all(np.isfinite(values).all() for values in checked):
        raise Diverged
    # A clustered error takes a pass over all the clusters, so few points get one.
    if totals.by_cluster and not monitor.is_due(state.trace, state.nobs):
        return state
    return replace(state, trace=state.traced())


@contextmanager
def _bounded() -> Iterator[None]:
    """Let trial steps overflow quietly; `_recorded` refuses a state that did."""
    try:
        with np.errstate(all="ignore"):
            yield
    except np.linalg.LinAlgError:
        raise Diverged from None


def _columns(rows: Batch) -> Floats:
    return _side_by_side(rows.outcome, rows.treatment, rows.controls)


def _side_by_side(*parts: Floats) -> Floats:
    return np.vstack([part.T for part in parts]).T  # column-major, for fast sums


def _constant(loss: NamedLoss, y: Floats) -> float:
    """Give the best constant index."""
    ones, none = np.ones((len(y), 1)), np.zeros((1, 1))
    guess = np.log(y.mean()) if loss.name == "poisson" else 0.0
    return guess + proximal(loss, y, guess + 0 * y, ones, ones[:, 0], none)[0]
