"""Ridge regression, linear or logistic, with a penalty for each group of columns.

The penalties maximise the marginal likelihood, or evidence (MacKay 1992), and columns
join by its score test (Tipping and Faul 2003).
"""

from copy import copy

import numpy as np
from scipy import linalg, special

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.basis import first_argmax
from orthoreg.learners.design_effects import SharedNoise
from orthoreg.linalg import cholesky, solve_factored
from orthoreg.newton import NewtonStep, newton

FIXED, LINEAR = 0, 1  # groups that always stay: the unpenalised, and the weak lines
_FURTHEST = 15.0  # log odds, by which one row may ask a step to move it
_ROUNDING = 1e-10  # the least variance that a Gram matrix can tell from none
_KURTOSIS = 10.0  # of a square or a product, roughly
WILD = 5.0  # mean absolute residuals, beyond which one row would speak for all


def working(
    target: Floats, score: Floats, weights: Floats, logit: bool
) -> tuple[Floats, Floats]:
    """Give the weighted residuals, and the weights of a Newton step."""
    if not logit:
        return weights * (target - score), weights
    mean = special.expit(score)
    # A row that is confidently wrong has no curvature, and would throw the step far.
    least = 1e-6 + np.abs(target - mean) / _FURTHEST
    return weights * (target - mean), weights * np.maximum(mean * (1 - mean), least)


def _inverse_factor(matrix: Floats, ridge: Floats | None) -> Floats:
    return linalg.lapack.dtrtri(cholesky(matrix, ridge), overwrite_c=True)[0]


def posterior(gram: Floats, penalty: Floats, gradient: Floats) -> tuple[Floats, Floats]:
    """Give A⁻¹·gradient and the diagonal of A⁻¹, for A = gram + diag(penalty)."""
    root = _inverse_factor(gram, penalty)
    return root @ (root.T @ gradient), np.einsum("ij,ij->i", root, root)


def inverted(matrix: Floats, ridge: Floats | None = None) -> tuple[Floats, float]:
    """Give the inverse of what `cholesky` factors, and the log of its determinant."""
    root = _inverse_factor(matrix, ridge)
    return root @ root.T, -2 * float(np.log(root.diagonal()).sum())


def effective_df(variance: Floats, penalty: Floats, group: Ints) -> Floats:
    """Give each group's effective number of coefficients, Σ (1 − penalty·variance)."""
    return np.bincount(group, 1 - penalty * variance)


def evidence_penalty(
    coef: Floats,
    variance: Floats,
    penalty: Floats,
    group: Ints,
    size: Floats,
    noise: Floats | float,
) -> Floats:
    """Give each column's penalty after one of MacKay's fixed-point updates.

    In a group it is noise·df / Σ (coef / size)², divided by the column's size².
    `variance` is that of `posterior`, under the present `penalty`.
    """
    squares = np.bincount(group, (coef / size) ** 2) + 1e-30
    return noise * (effective_df(variance, penalty, group) / squares)[group] / size**2


def net_of_signal(robust: Floats, usual: Floats, squares: Floats, n: float) -> Floats:
    """Take from `robust` variances what the terms themselves add, down to `usual` ones.

    Their scores, each from `n` rows, have these `squares`. In a few rows even a strong
    curve would otherwise pass for unequal noise.
    """
    net = robust - _KURTOSIS * squares / n
    return np.maximum(net, np.minimum(usual, robust)) + 1e-9


def quick_tests(parts: Floats, values: Floats, squares: Floats) -> Floats:
    """Give the χ² of some `values`, with these `squares`, in each row of residuals."""
    scores, noise = (parts @ values.T) ** 2, parts**2
    usual = np.outer(noise.mean(axis=1), squares.sum(axis=1))
    return scores / net_of_signal(noise @ squares.T, usual, scores, parts.shape[1])


class GroupRidge:
    """A ridge regression to which columns can be added, with a prior for each group.

    A coefficient is N(0, size²·τ²), with one τ for its group. The target is
    standardised, or is a probability, and the weights' mean is one.
    """

    def __init__(
        self,
        target: Floats,
        offset: Floats,
        weights: Floats,
        clusters: Ints | None,
        logit: bool,
        sharing: SharedNoise | None = None,
    ) -> None:
        self.target, self.offset, self.weights = target, offset, weights
        self.logit, self.values = logit, np.empty((0, len(target)))  # a row per column
        self.gram, self.group = np.empty((0, 0)), np.empty(0, dtype=int)
        self.size, self.penalty, self.coef, self._variance = np.empty((4, 0))
        self.noise, self.negligible = 1.0, 0.0  # the residuals' variance
        self.clusters = None
        if clusters is not None:
            self.clusters = np.unique(clusters, return_inverse=True)[1]
        self.sharing = sharing or SharedNoise.of(None, weights)
        self._repeats = self.sharing.repeats(self.values)
        self._room, self.curvature = self.values, weights

    @property
    def exact(self) -> bool:
        """Whether the fit leaves next to nothing, or separates the classes."""
        if self.logit:
            return bool(((self.score > 0) == (self.target > 0.5)).all())
        return self.noise <= max(self.negligible, _ROUNDING)

    @property
    def alone(self) -> Bools:
        """Whether each column has a penalty of its own."""
        return np.bincount(self.group)[self.group] == 1

    @property
    def shared(self) -> Floats:
        """How many rows tell as much of each column as an independent one."""
        return self.sharing.effects(self._repeats)

    @property
    def loss(self) -> float:
        """−2 log of the likelihood, up to a constant."""
        if self.logit:
            return self._deviance(self.score)
        squares = self.residual @ (self.residual / self.weights)
        return len(self.target) * float(np.log(squares + 1e-300))

    def _deviance(self, score: Floats) -> float:
        return 2 * float(self.weights @ (np.logaddexp(0, score) - self.target * score))

    def _penalised_deviance(self, coef: Floats) -> float:
        return self._deviance(self.offset + coef @ self.values) + self.penalty @ coef**2

    @property
    def score(self) -> Floats:
        """The fitted values, on the scale of the link."""
        return self.offset + self.coef @ self.values

    @property
    def next_group(self) -> int:
        """A number that no group has, nor any after it."""
        return int(self.group.max(initial=LINEAR)) + 1

    def copy(self) -> "GroupRidge":
        """Give the same regression, so that columns can be added to either."""
        other = copy(self)
        other.values = other._room = self.values.copy()
        other._repeats = self._repeats.copy()
        return other

    def add(self, values: Floats, group: Ints | int, size: Floats | float) -> None:
        """Add columns, with their prior standard deviations within the group."""
        ones, old = np.ones(len(values), dtype=int), len(self.coef)
        if old + len(values) > len(self._room):  # reused, as fresh memory is slow
            self._room = np.empty((2 * (old + len(values)) + 200, len(self.target)))
            self._room[:old] = self.values
        self.values = self._room[: old + len(values)]
        self.group = np.r_[self.group, group * ones]
        self.size = np.r_[self.size, size * ones]
        self.penalty = np.r_[self.penalty, ones / np.square(size)]
        self.coef = np.r_[self.coef, 0 * ones]
        self._repeats = np.pad(self._repeats, [(0, len(values)), (0, 0)])
        self.gram = np.pad(self.gram, (0, len(values)))
        self.put(np.arange(old, len(self.coef)), values)

    def put(self, columns: Ints, values: Floats) -> None:
        """Change the values of some columns."""
        self.values[columns] = values
        self._repeats[columns] = self.sharing.repeats(values)
        if not self.logit:
            self.gram[columns] = self._weighted(values) @ self.values.T
            self.gram[:, columns] = self.gram[columns].T

    def move(self, steps: Floats) -> None:
        """Add to the first coefficients."""
        self.coef[: len(steps)] += steps
        self._linearise(self.coef)

    def _weighted(self, values: Floats) -> Floats:
        return values if (self.curvature == 1).all() else values * self.curvature

    def fit(self) -> Ints:
        """Update the coefficients and penalties; give the columns that stay."""
        steps, loss = (3, self._penalised_deviance) if self.logit else (1, None)
        self.coef = newton(self.coef, self._step, steps, loss)[0]
        # t², per column
        self.strength = self.coef**2 / (self._variance * self.noise * self.shared)
        # What each column takes from the evidence, in χ², beside what it explains.
        shrunk = self.penalty * self._variance
        self.cost = 1 - shrunk - np.log(shrunk)
        df = effective_df(self._variance, self.penalty, self.group)
        self._correlate(self.coef)
        keep = np.flatnonzero((df[self.group] > 0.1) | (self.group <= LINEAR))
        if len(keep) < len(self.coef):
            self.gram = self.gram[np.ix_(keep, keep)]
            for new, old in enumerate(keep):
                if new < old:
                    self.values[new] = self.values[old]
            self.values = self.values[: len(keep)]
            self._repeats = self._repeats[keep]
            for name in ("group", "size", "penalty", "coef", "strength", "cost"):
                setattr(self, name, getattr(self, name)[keep])
        self._linearise(self.coef)
        return keep

    def _step(self, coef: Floats) -> NewtonStep[Floats]:
        """Update the penalties on the quadratic model at `coef`, and solve that."""
        n, floor = len(self.target), 0.01 if self.logit else 1e-10 * len(self.target)
        self._linearise(coef)
        if self.logit:
            weighted = self.values * np.sqrt(self.curvature)
            self.gram = weighted @ weighted.T
        gradient = self.values @ self.residual
        error = self.residual @ (self.residual / self.weights)
        for updates_left in range(2 if self.logit else 6, -1, -1):
            self.penalty[self.group == FIXED] = floor
            step, self._variance = posterior(
                self.gram, self.penalty, gradient - self.penalty * coef
            )
            present = self._variance, self.penalty, self.group
            left = error - step @ (2 * gradient - self.gram @ step)
            if not coef.any():  # it is the first fit
                self._correlate(step)
            shared = self.shared
            used = (1 - self.penalty * self._variance) @ shared
            residual_df = np.maximum(n - used, shared.max())
            # Columns that span the clusters leave no residual to tell of the noise.
            least = self.noise if n - used < shared.max() else _ROUNDING
            self.noise = 1.0 if self.logit else max(left / residual_df, least)
            if updates_left:
                noise = self.noise * shared
                penalty = evidence_penalty(coef + step, *present, self.size, noise)
                self.penalty = penalty.clip(floor, 1e6 * n)
        if self.logit:  # far from the optimum, Newton's method overshoots
            step /= max(1.0, np.std(step @ self.values) / 1.5)
        return NewtonStep(lambda length: coef + length * step)

    def _correlate(self, coef: Floats) -> None:
        """Estimate how far the noise is shared, from the residuals at `coef`."""
        if self.sharing.ways:
            score = self.offset + coef @ self.values
            residual, curvature = working(self.target, score, self.weights, self.logit)
            df, standard = 1 - self.penalty * self._variance, residual / curvature**0.5
            self.sharing = self.sharing.estimated(standard, df, self._repeats)

    def _linearise(self, coef: Floats) -> None:
        score = self.offset + coef @ self.values
        both = working(self.target, score, self.weights, self.logit)
        self.residual, self.curvature = both

    def tests(self, values: Floats) -> Floats:
        """Give each new column a quick χ² statistic, from what the fit leaves."""
        centre = values @ self.curvature / self.curvature.sum()
        values = values - centre[:, None]
        return (values @ self.residual) ** 2 / (self._variances(values) + 1e-9)

    def _variances(self, values: Floats) -> Floats:
        """Give the scores' variances, robust to unequal variances and to clusters."""
        squares, scores = np.square(values), (values @ self.residual) ** 2
        robust, usual = (
            squares @ self.residual**2,
            self.noise * (squares @ self.curvature),
        )
        variances = net_of_signal(robust, usual, scores, len(self.target))
        variances *= self.sharing.of_values(values)
        if self.clusters is None or not len(values):
            return variances
        shares = np.bincount(self.clusters, self.curvature) / self.curvature.sum()
        sums = np.array([np.bincount(self.clusters, x * self.residual) for x in values])
        # Uncentred, no statistic could exceed the number of clusters.
        sums -= sums.sum(axis=1, keepdims=True) * shares
        robust = net_of_signal((sums**2).sum(axis=1), variances, scores, len(shares))
        return np.maximum(variances, robust)

    def design_effect(self, values: Floats) -> float:
        """Give the factor by which clusters raise the variance of columns' scores."""
        if self.clusters is None:
            return self.sharing.copies
        apart = np.square(values).sum(axis=0) @ self.residual**2
        return max(float(self._variances(values).sum() / (apart + 1e-300)), 1.0)

    def beyond(self, values: Floats) -> tuple[Floats, Floats]:
        """Regress new columns on the old; also give the residuals' Gram matrix."""
        weighted = self._weighted(values)
        cross = self.values @ weighted.T
        coef = solve_factored(cholesky(self.gram, self.penalty), cross)
        return coef, weighted @ values.T - cross.T @ coef

    def select(self, values: Floats, bars: Floats) -> list[int]:
        """Choose columns one by one, while a score statistic passes its bar."""
        coef, gram = self.beyond(values)
        score, least = values @ self.residual, 1e-7 * len(self.target)

        def gains() -> Floats:
            variance = np.where(gram.diagonal() > least, gram.diagonal(), np.inf)
            return score**2 / (variance * self.noise)

        some = np.flatnonzero(gains() > bars / 2)
        score, gram, bars = score[some], gram[np.ix_(some, some)], bars[some]
        rest = values[some] - coef.T[some] @ self.values
        usual = self.noise * (np.square(rest) @ self.curvature)
        raised = bars * np.maximum(
            self._variances(rest) / usual, self.sharing.of_values(rest)
        )
        chosen = []
        while (gain := np.where(gains() > raised, gains() - bars, 0.0)).any():
            chosen.append(some[i := first_argmax(gain)])
            score = score - gram[i] * score[i] / gram[i, i]
            gram = gram - np.outer(gram[i], gram[i]) / gram[i, i]
        return chosen
