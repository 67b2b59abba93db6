"""The default nuisance learner: ridge regressions on a basis that grows."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy import linalg

from orthoreg._typing import Floats, Ints
from orthoreg.learners.evidence import FIXED
from orthoreg.newton import NewtonStep, newton
from orthoreg.streaming import ridge
from orthoreg.streaming.basis import StreamBasis
from orthoreg.streaming.batch import Batch, padded
from orthoreg.streaming.losses import Diverged, NamedLoss
from orthoreg.streaming.ridge import RidgeSums
from orthoreg.streaming.selection import choose_basis

_FOLDS = 5
_PROJECTED = 16
_OVERSAMPLING = 30  # a row enters Σcφφ′ with a chance of this times its leverage
_REFIT = 1.1  # solve again when the rows have grown by this factor


@dataclass(frozen=True)
class Prediction:
    """Nuisances at some rows, from fits that did not see those rows."""

    gamma: Floats  # (n, k)
    g: Floats
    profile: Floats  # g + θ′γ at the θ that g was fitted for: the index at x = γ
    leverage: Floats  # φ′(Σφφ′)⁻¹φ; large where the fits extrapolate

    @classmethod
    def join(cls, parts: list["Prediction"], folds: list[Ints]) -> "Prediction":
        """Put the folds' predictions back in the order of the rows."""
        order = np.argsort(np.concatenate(folds))
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(np.concatenate(field)[order] for field in fields))

    @property
    def weights(self) -> Floats:
        """Each row's weight in the gradient.

        At high leverage both nuisances extrapolate, and their errors' product is bias.
        Weights that depend on the controls alone keep the gradient orthogonal.
        """
        return (1 + self.leverage) ** -2

    def index(self, treatment: Floats, theta: Floats) -> Floats:
        """Give the index at these treatments."""
        return self.profile + (treatment - self.gamma) @ theta


@dataclass(frozen=True)
class Sieve:
    """Running sums on a basis, and the coefficients last solved from them."""

    basis: StreamBasis
    sums: RidgeSums
    penalty: Floats  # on each of g's coefficients
    intercept: float  # taken out of the index, so that a large mean cancels nothing
    coefficients: Floats  # columns: each γ, then the profile
    theta: Floats  # at which the profile was fitted
    projection: Floats  # a random projection: the leverage is about |projection′φ|²
    solved_at: int

    def predict(self, loss: NamedLoss, rows: Batch, features: Floats) -> Prediction:
        """Evaluate the nuisances."""
        fitted = ridge.combine(self.coefficients, features)
        gamma, profile = fitted[:-1].T, self.intercept + fitted[-1]
        leverage = ((self.projection.T @ features).astype(float) ** 2).sum(axis=0)
        if loss.name == "poisson":  # a large forecast counts as many rows
            average = self.sums.gram[0, 0] / self.sums.nobs
            leverage *= np.maximum(rows.curvature(loss, profile) / average, 1)
        return Prediction(gamma, profile - gamma @ self.theta, profile, leverage)

    def widened(self, controls: Floats) -> "Sieve":
        """Make room for controls that vary for the first time."""
        basis = self.basis.widened(controls)
        size = len(basis)
        if size == len(self.coefficients):
            return replace(self, basis=basis)
        return replace(
            self,
            basis=basis,
            sums=self.sums.widened(size),
            penalty=padded(self.penalty, size, self.penalty[-1]),
            coefficients=padded(self.coefficients, size),
            projection=padded(self.projection, size),
        )


def blank(basis: StreamBasis, treatments: int, intercept: float) -> Sieve:
    """Give a sieve that has seen no rows."""
    size = len(basis)
    cross = np.zeros((size, treatments + 1))
    treatment_cross = np.zeros((treatments, treatments + 1))
    return Sieve(
        basis=basis,
        sums=RidgeSums(np.zeros((size, size)), cross, treatment_cross, 0.0, 0),
        penalty=np.zeros(size),
        intercept=intercept,
        coefficients=cross,
        theta=np.zeros(treatments),
        projection=np.zeros((size, _PROJECTED), dtype=np.float32),
        solved_at=0,
    )


def is_unlike_the_past(
    sieve: Sieve, loss: NamedLoss, rows: Batch, features: Floats, index: Floats
) -> bool:
    """Say whether these rows hold over 30% of the past's information on a control."""
    weight = rows.curvature(loss, index)
    if loss.name == "poisson":  # a count far above its forecast is informative too
        weight = np.maximum(weight, -rows.derivative(loss, index))
    columns = np.r_[0, len(features) - len(sieve.basis.linear) : len(features)]
    news = features[columns] ** 2 @ weight
    return not (news <= 0.3 * np.diag(sieve.sums.gram)[columns]).all()


def train(
    sieve: Sieve,
    loss: NamedLoss,
    rows: Batch,
    features: Floats,
    fitted: Prediction,
    theta: Floats,
) -> Sieve:
    """Add rows that the fit already predicts well."""
    expansion = _expansion(sieve, loss, rows, fitted.index(rows.treatment, theta))
    weight = np.maximum(expansion[-1] * sieve.sums.nobs / sieve.sums.gram[0, 0], 0.5)
    chances = np.clip(_OVERSAMPLING * weight * fitted.leverage, 1 / 256, 1)
    new = ridge.sketch(features, *expansion, sieve.coefficients, chances)
    sieve = replace(sieve, sums=sieve.sums.plus(new))
    if sieve.sums.nobs < _REFIT * sieve.solved_at:
        return sieve
    return _solved(_tuned(sieve, loss, theta, 1), loss, theta)


def cross_fit(
    sieve: Sieve,
    loss: NamedLoss,
    rows: Batch,
    features: Floats,
    theta: Floats | None,
    rng: np.random.Generator,
) -> tuple[Sieve, Prediction]:
    """Add rows, and predict each from the past and the other folds of these.

    This is for rows that the past cannot predict: the first ones, or a new level's.
    Without a `theta`, it is fitted along with g.
    """
    folds = np.array_split(rng.permutation(len(rows)), _FOLDS)
    sieve, parts = _minimise(sieve, loss, rows, features, theta, folds)
    held_out = [
        _solved(replace(sieve, sums=sieve.sums.plus(part, -1)), loss, theta).predict(
            loss, rows.take(fold), features.take(fold, axis=1)
        )
        for fold, part in zip(folds, parts, strict=True)
    ]
    return _solved(sieve, loss, theta), Prediction.join(held_out, folds)


def regrow(
    sieve: Sieve,
    loss: NamedLoss,
    rows: Batch,
    theta: Floats,
    nobs: int,
    rng: np.random.Generator,
) -> Sieve:
    """Start again from recent rows, on the larger basis that `nobs` rows deserve.

    Past sums lack the new features, and padding them with zeros would bias the fit.
    """
    pieces = [slice(start, start + 4096) for start in range(0, len(rows), 4096)]
    old = sieve
    basis = choose_basis(rows, nobs, rng)
    sieve = blank(basis, len(theta), sieve.intercept)
    for some in map(rows.take, pieces):
        fitted = old.predict(loss, some, old.basis.expand(some.controls))
        expansion = _expansion(sieve, loss, some, fitted.index(some.treatment, theta))
        new = ridge.accumulate(basis.expand(some.controls), *expansion)
        sieve = replace(sieve, sums=sieve.sums.plus(new))
    return _solved(_tuned(_with_first_penalty(sieve), loss, theta, 8), loss, theta)


@dataclass(frozen=True)
class _SieveIterate:
    """A point of penalised IRLS, with the sums from which it was reached."""

    sieve: Sieve
    by_fold: list[RidgeSums]
    g: Floats
    theta: Floats
    steps: int = 0


def _minimise(
    sieve: Sieve,
    loss: NamedLoss,
    rows: Batch,
    features: Floats,
    theta: Floats | None,
    folds: list[Ints],
) -> tuple[Sieve, list[RidgeSums]]:
    """Fit by penalised IRLS, with the past as a quadratic; give each fold's sums."""
    past, x = sieve.sums, rows.treatment

    def summed(at: _SieveIterate, index: Floats) -> _SieveIterate:
        by_fold = [
            ridge.accumulate(
                features.take(fold, axis=1),
                *_expansion(sieve, loss, rows.take(fold), index[fold]),
            )
            for fold in folds
        ]
        both = replace(at.sieve, sums=reduce(RidgeSums.plus, by_fold, past))
        return replace(at, sieve=both, by_fold=by_fold)

    def index_of(at: _SieveIterate) -> Floats:
        return sieve.intercept + _fitted(at.g, features) + x @ at.theta

    def propose(at: _SieveIterate) -> NewtonStep[_SieveIterate]:
        index = index_of(at)
        before = at.sieve.sums.dispersion if at.sieve.sums.nobs else 0.0
        at = summed(at, index)
        if past.nobs or at.steps:
            at = replace(at, sieve=_tuned(at.sieve, loss, at.theta, 2))
        else:
            at = replace(at, sieve=_with_first_penalty(at.sieve))
        g, aim, penalty = _penalised_fit(at.sieve, theta)
        step, turn = g - at.g, aim - at.theta
        move = _fitted(step, features) + x @ turn
        # Stop when the step is below the noise, once the dispersion has settled.
        dispersion = at.sieve.sums.dispersion
        small = move**2 @ rows.curvature(loss, index) <= 2 * dispersion
        settled = abs(dispersion - before) <= 0.1 * before
        # Under separation the loss settles too, but θ keeps moving.
        steady = np.abs(turn).max() <= 0.01 * (1 + np.abs(aim).max() / 10)
        if at.steps >= 30 and not steady:
            raise Diverged
        bend = step @ past.gram + step * penalty
        pull = bend @ at.g - step @ past.cross @ np.append(-at.theta, 1.0)

        def to(t: float) -> _SieveIterate:
            g, effect = at.g + t * step, at.theta + t * turn
            return replace(at, g=g, theta=effect, steps=at.steps + 1)

        def slope(t: float) -> float:
            new = move @ rows.derivative(loss, index + t * move)
            return pull + t * bend @ step + new

        return NewtonStep(to, last=bool(small and settled and steady), slope=slope)

    g = sieve.coefficients @ np.append(-sieve.theta, 1.0)
    at = _SieveIterate(sieve, [], g, np.zeros(x.shape[1]) if theta is None else theta)
    if loss.name == "squared":
        at = summed(at, index_of(at))
        return at.sieve, at.by_fold
    if loss.name == "poisson" and not past.nobs:  # the usual start of Poisson IRLS
        y = rows.outcome
        at = summed(at, np.log((y + y.mean()) / 2) - rows.offset)
        sieve = _with_first_penalty(at.sieve)
        at = _SieveIterate(sieve, [], *_penalised_fit(sieve, theta)[:2], steps=1)
    at = newton(at, propose, limit=60)[0]
    return at.sieve, at.by_fold


def _penalised_fit(sieve: Sieve, theta: Floats | None) -> tuple[Floats, Floats, Floats]:
    """Give g's coefficients, θ (fitted, unless it is given) and the whole penalty."""
    penalty = ridge.least_penalty(sieve.sums, sieve.basis.groups) + sieve.penalty
    solution = ridge.solve(sieve.sums, ridge.factor(sieve.sums, penalty))
    if theta is None:
        theta = ridge.joint_effect(sieve.sums, solution)
    return solution @ np.append(-theta, 1.0), theta, penalty


def _fitted(coefficients: Floats, features: Floats) -> Floats:
    return ridge.combine(coefficients[:, None], features)[0]


def _expansion(
    sieve: Sieve, loss: NamedLoss, rows: Batch, index: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    derivative, curvature = rows.derivative(loss, index), rows.curvature(loss, index)
    return rows.treatment, index - sieve.intercept, derivative, curvature


def _with_first_penalty(sieve: Sieve) -> Sieve:
    """Set the penalty at which tuning starts: a hundredth of all the weight."""
    basis = sieve.basis
    penalty = 0.01 * sieve.sums.gram[0, 0] * (basis.groups != FIXED) / basis.sizes**2
    return replace(sieve, penalty=penalty)


def _tuned(sieve: Sieve, loss: NamedLoss, theta: Floats, rounds: int) -> Sieve:
    if loss.name == "squared":
        return sieve
    basis, penalty = sieve.basis, sieve.penalty
    for _ in range(rounds):
        penalty = ridge.tune(sieve.sums, basis.groups, basis.sizes, penalty, theta)
    return replace(sieve, penalty=penalty)


def _solved(sieve: Sieve, loss: NamedLoss, theta: Floats | None) -> Sieve:
    sums = sieve.sums
    least = ridge.least_penalty(sums, sieve.basis.groups)
    root = ridge.factor(sums, least)
    solution = ridge.solve(sums, root)
    gamma = solution[:, :-1]
    # Noise in g averages out under squared loss. Under others it biases θ, so shrink.
    if loss.name == "squared":
        theta = ridge.joint_effect(sums, solution) if theta is None else theta
        g = solution @ np.append(-theta, 1.0)
    else:
        g, theta, _ = _penalised_fit(sieve, theta)
    coefficients = np.column_stack([gamma, g + gamma @ theta])
    noise = np.random.default_rng(0).normal(size=sieve.projection.shape)
    noise *= np.sqrt(sums.gram[0, 0] / sums.nobs / _PROJECTED)
    projection = linalg.solve_triangular(root, noise, lower=True, trans="T")
    return replace(
        sieve,
        coefficients=coefficients,
        theta=theta,
        projection=projection.astype(np.float32),
        solved_at=sums.nobs,
    )
