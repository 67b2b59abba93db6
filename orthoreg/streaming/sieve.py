"""The default nuisance learner: ridge regressions on a basis that grows."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy import linalg

from orthoreg._typing import Floats, Ints
from orthoreg.learners.families import Diverged, NamedLoss, step_length
from orthoreg.saved import record
from orthoreg.streaming import ridge
from orthoreg.streaming.basis import CONSTANT, STEPS, Basis
from orthoreg.streaming.batch import Batch, padded
from orthoreg.streaming.ridge import Sums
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


@record("stream_sieve")
@dataclass(frozen=True)
class Sieve:
    """Running sums on a basis, and the coefficients last solved from them."""

    basis: Basis
    sums: Sums
    penalties: Floats  # on g, by group of features
    offset: float  # taken out of the index, so that a large mean cancels nothing
    coefficients: Floats  # columns: each γ, then the profile
    theta: Floats  # at which the profile was fitted
    projection: Floats  # a random projection: the leverage is about |projection′φ|²
    solved_at: int

    def predict(self, loss: NamedLoss, features: Floats) -> Prediction:
        """Evaluate the nuisances."""
        fitted = ridge.combine(self.coefficients, features)
        gamma, profile = fitted[:-1].T, self.offset + fitted[-1]
        leverage = ((self.projection.T @ features).astype(float) ** 2).sum(axis=0)
        if loss.name == "poisson":  # a large forecast counts as many rows
            average = self.sums.gram[0, 0] / self.sums.nobs
            leverage *= np.maximum(loss.curvature(profile, profile) / average, 1)
        return Prediction(gamma, profile - gamma @ self.theta, profile, leverage)

    def widened(self, controls: Floats) -> "Sieve":
        """Make room for controls that vary for the first time."""
        basis = self.basis.widened(controls)
        size = len(basis.groups)
        if size == len(self.coefficients):
            return replace(self, basis=basis)
        return replace(
            self,
            basis=basis,
            sums=self.sums.widened(size),
            coefficients=padded(self.coefficients, size),
            projection=padded(self.projection, size),
        )


def blank(basis: Basis, treatments: int, offset: float) -> Sieve:
    """Give a sieve that has seen no rows."""
    size = len(basis.groups)
    cross, square = (
        np.zeros((size, treatments + 1)),
        np.zeros((treatments, treatments + 1)),
    )
    sums = Sums(np.zeros((size, size)), cross, square, 0.0, 0)
    penalties, theta = np.zeros(STEPS + len(basis.curved)), np.zeros(treatments)
    projection = np.zeros((size, _PROJECTED), dtype=np.float32)
    return Sieve(basis, sums, penalties, offset, cross, theta, projection, 0)


def is_unlike_the_past(
    sieve: Sieve, loss: NamedLoss, rows: Batch, features: Floats, index: Floats
) -> bool:
    """Say whether these rows hold over 30% of the past's information on a control."""
    weight = loss.curvature(rows.outcome, index)
    if loss.name == "poisson":  # a count far above its forecast is informative too
        weight = np.maximum(weight, -loss.derivative(rows.outcome, index))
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
            loss, features.take(fold, axis=1)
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
    basis = choose_basis(rows.controls, rows.treatment, nobs, rng)
    sieve = blank(basis, len(theta), sieve.offset)
    for some in map(rows.take, pieces):
        fitted = old.predict(loss, old.basis.expand(some.controls))
        expansion = _expansion(sieve, loss, some, fitted.index(some.treatment, theta))
        new = ridge.accumulate(basis.expand(some.controls), *expansion)
        sieve = replace(sieve, sums=sieve.sums.plus(new))
    return _solved(_tuned(_with_first_penalties(sieve), loss, theta, 8), loss, theta)


def _minimise(
    sieve: Sieve,
    loss: NamedLoss,
    rows: Batch,
    features: Floats,
    theta: Floats | None,
    folds: list[Ints],
) -> tuple[Sieve, list[Sums]]:
    """Fit by penalised IRLS, with the past as a quadratic; give each fold's sums."""
    past, groups, y = sieve.sums, sieve.basis.groups, rows.outcome
    g = sieve.coefficients @ np.append(-sieve.theta, 1.0)
    effect = np.zeros(rows.treatment.shape[1]) if theta is None else theta
    dispersion = past.dispersion if past.nobs else 0.0
    for iteration in range(60):
        first = not (past.nobs or iteration)
        index = sieve.offset + _fitted(g, features) + rows.treatment @ effect
        if first and loss.name == "poisson":  # the usual start of Poisson IRLS
            index = np.log((y + y.mean()) / 2)
        parts = [
            ridge.accumulate(
                features.take(fold, axis=1),
                *_expansion(sieve, loss, rows.take(fold), index[fold]),
            )
            for fold in folds
        ]
        sieve = replace(sieve, sums=reduce(Sums.plus, parts, past))
        if loss.name == "squared":
            break
        sieve = (
            _with_first_penalties(sieve) if first else _tuned(sieve, loss, effect, 2)
        )
        penalty = ridge.least_penalty(sieve.sums, groups) + sieve.penalties[groups]
        solution = ridge.solve(sieve.sums, ridge.factor(sieve.sums, penalty))
        aim = ridge.joint_effect(sieve.sums, solution) if theta is None else theta
        step = solution @ np.append(-aim, 1.0) - g
        if first and loss.name == "poisson":
            g, effect = g + step, aim
            continue
        move = _fitted(step, features) + rows.treatment @ (aim - effect)
        # Stop when the step is below the noise, once the dispersion has settled.
        small = move**2 @ loss.curvature(y, index) <= 2 * sieve.sums.dispersion
        settled = abs(sieve.sums.dispersion - dispersion) <= 0.1 * dispersion
        # Under separation the loss settles too, but θ keeps moving.
        steady = np.abs(aim - effect).max() <= 0.01 * (1 + np.abs(aim).max() / 10)
        if small and settled and steady:
            break
        if iteration >= 30 and not steady:
            raise Diverged
        dispersion = sieve.sums.dispersion
        bend = step @ past.gram + step * penalty
        pull = bend @ g - step @ past.cross @ np.append(-effect, 1.0)
        length = step_length(
            lambda t: (
                pull + t * bend @ step + move @ loss.derivative(y, index + t * move)  # noqa: B023
            )
        )
        g, effect = g + length * step, effect + length * (aim - effect)
    return sieve, parts


def _fitted(coefficients: Floats, features: Floats) -> Floats:
    return ridge.combine(coefficients[:, None], features)[0]


def _expansion(
    sieve: Sieve, loss: NamedLoss, rows: Batch, index: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    y = rows.outcome
    derivative, curvature = loss.derivative(y, index), loss.curvature(y, index)
    return rows.treatment, index - sieve.offset, derivative, curvature


def _with_first_penalties(sieve: Sieve) -> Sieve:
    """Set the penalties at which tuning starts: a hundredth of all the weight."""
    penalties = np.full(len(sieve.penalties), 0.01 * sieve.sums.gram[0, 0])
    penalties[CONSTANT] = 0.0
    return replace(sieve, penalties=penalties)


def _tuned(sieve: Sieve, loss: NamedLoss, theta: Floats, rounds: int) -> Sieve:
    if loss.name == "squared":
        return sieve
    groups = sieve.basis.groups
    penalties = ridge.tune(sieve.sums, groups, sieve.penalties, theta, rounds)
    return replace(sieve, penalties=penalties)


def _solved(sieve: Sieve, loss: NamedLoss, theta: Floats | None) -> Sieve:
    sums, groups = sieve.sums, sieve.basis.groups
    least = ridge.least_penalty(sums, groups)
    root = ridge.factor(sums, least)
    solution = ridge.solve(sums, root)
    gamma = solution[:, :-1]
    # Noise in g averages out under squared loss. Under others it biases θ, so shrink.
    if loss.name != "squared":
        solution = ridge.solve(
            sums, ridge.factor(sums, least + sieve.penalties[groups])
        )
    if theta is None:
        theta = ridge.joint_effect(sums, solution)
    g = solution @ np.append(-theta, 1.0)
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
