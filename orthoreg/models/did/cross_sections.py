"""The doubly robust effect in repeated cross sections (Sant'Anna and Zhao 2020).

In the base period and in a later one, each arm's mean outcome is standardised to the
same people, by a regression of its own. The untreated are first weighted by the odds of
the cohort. A cell's effect is the change in the arms' difference.

The textbook standardises to the cohort's people of both periods. Otherwise they are
those of the later period, which holds even if the mix changes (Sant'Anna and Xu 2023).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from orthoreg._typing import Floats, Ints
from orthoreg.linalg import inverse, inverse_root
from orthoreg.models.did.comparisons import Comparison
from orthoreg.models.did.regression import GroupRegression, regressors
from orthoreg.models.did.score import CellScore, Estimated
from orthoreg.models.did.survey_nuisances import SurveyStage
from orthoreg.models.doubly_robust import propensity_floors
from orthoreg.newton import NewtonStep, newton

_PRIOR_ROWS = 5.0  # for each slope, by which the cohort's lean to the others'
_TRIMMED = 0.995  # the propensity from which the textbook drops an untreated row
_COLLINEAR = 1e-10


class _Arm(NamedTuple):
    """One arm's rows in one period."""

    rows: Ints
    unit: Ints  # among the comparison's
    z: Floats  # (regressors, rows): a constant, the people's, and then the units'
    y: Floats
    weights: Floats  # as given
    shares: Floats  # which add up to one
    gram: Floats


class _Gap(NamedTuple):
    """The arms' standardised difference in one period."""

    value: float
    slopes: Floats  # its derivative in the means of the regressors
    on_odds: Floats  # and minus that in the coefficients of the log odds
    by_unit: (
        Floats  # (4, units): influence, residual, and the weights w1 + w0, balanced
    )


def cross_sections(stage: SurveyStage) -> Iterator[Estimated]:
    """Estimate the comparisons one by one, with each unit's people summed."""
    for one in stage.cells.comparisons:
        yield _Comparison(stage, one).estimated()


class _Comparison:
    def __init__(self, stage: SurveyStage, one: Comparison) -> None:
        self.stage, self.one, self.k = stage, one, len(one.treated)
        self.units = np.concatenate([one.treated, stage.cells.untreated(one)])
        self.place = np.full(len(stage.cohorts.adopts), -1)
        self.place[self.units] = np.arange(len(self.units))
        self.n_own = 1 + len(stage.people.x) + len(stage.shapes)
        self.x, self.path = self._of_units()
        self.base = self._arms(one.base)

    def _of_units(self) -> tuple[Floats, Floats | None]:
        """Give the regressors of the units' own controls, and any learnt trend."""
        stage, units, cohort = self.stage, self.units, self.one.cohort
        if stage.textbook or not stage.learns:
            return np.empty((0, len(units))), None
        trend = stage.trend(cohort)
        groups, x, _ = regressors(stage.controls(cohort), units, bool(trend))
        x = np.vstack([groups == np.unique(groups)[1:, None], x])
        x = np.vstack([x, trend.shapes[:, units]]) if trend else x
        return x - x[:, -1:], trend.path[:, units] if trend else None

    def _arms(self, period: int) -> list[_Arm]:
        stage, found = self.stage, []
        for marked in ((self.place >= 0) & (self.place < self.k), self.place >= self.k):
            rows = stage.people.within(period, marked)
            unit, weights = (
                self.place[stage.people.unit[rows]],
                stage.people.weights[rows],
            )
            own = (x.take(rows, axis=1) for x in (stage.people.x, stage.shapes))
            z = np.vstack([np.ones(len(rows)), *own, self.x.take(unit, axis=1)])
            y = stage.outcome[rows]
            y = y if self.path is None else y - self.path[period, unit]
            shares = weights / weights.sum()
            found.append(_Arm(rows, unit, z, y, weights, shares, z * shares @ z.T))
        return found

    def estimated(self) -> Estimated:
        cells = [self._cell(period) for period in self.one.periods]
        att, influence, residuals, plain, balanced = map(
            np.array, zip(*cells, strict=True)
        )
        (treated, others), size = self.base, len(self.units)
        d, both = np.arange(size) < self.k, plain.mean(axis=0)
        score = CellScore(
            att, influence, residuals, both * d, both * ~d, balanced.mean(axis=0)
        )
        # A unit's leverage is that of its people's mean regressors.
        shares = self._sums(others, others.shares)
        centred = others.z[1:] - others.gram[0, 1:, None]
        z = np.zeros((0, size))
        if len(centred):
            root = inverse_root(centred * others.shares @ centred.T, _COLLINEAR)
            sums = np.array([self._sums(others, others.shares * x) for x in centred])
            z = root.T @ sums / np.maximum(shares, 1e-300)
        df = size - self.k + min(self.n_own - 1, len(z))
        outcome = GroupRegression(np.zeros(size, dtype=int), shares, z, df)
        odds = self._learnt_odds(treated.rows, self.one.periods[-1])
        if self.stage.textbook and len(centred):
            odds = self._logit(self.base)[0][0]
        if odds is not None:  # each treated unit's mean, over the cohort's own odds
            odds = self._sums(treated, treated.weights * odds) * others.weights.sum()
            odds /= (
                self._sums(treated, treated.weights).clip(1e-300)
                * treated.weights.sum()
            )
        biases = np.zeros((2, len(att)))
        return Estimated(self.one, self.units, score, outcome, self.x, odds, biases)

    def _sums(self, arm: _Arm, values: Floats) -> Floats:
        return np.bincount(arm.unit, values, len(self.units))

    def _cell(self, period: int) -> tuple[float, Floats, Floats, Floats, Floats]:
        """Give the effect; and by unit its influence, residual and weights."""
        both, textbook = (self.base, self._arms(period)), self.stage.textbook
        targets = [arms[0] for arms in both[not textbook :]]
        total = sum(arm.weights.sum() for arm in targets)
        target = np.sum([arm.z @ arm.weights for arm in targets], axis=0) / total
        every = [*both[0], *both[1]]
        if textbook:
            fitted, precision = self._logit(every)
            odds = [x * (x < _TRIMMED / (1 - _TRIMMED)) for x in fitted[1::2]]
        else:
            odds = [self._bounded_odds(arms, period) for arms in both]
        before = self._gap(both[0], odds[0], target, True)
        after = self._gap(both[1], odds[1], target, textbook)
        influence, residuals = after.by_unit[:2] - before.by_unit[:2]
        slopes = after.slopes - before.slopes
        for arm in targets:
            own = arm.weights / total * (slopes @ arm.z - slopes @ target)
            influence += self._sums(arm, own)
        if textbook:
            direction = precision @ (after.on_odds - before.on_odds)
            for j, (arm, x) in enumerate(zip(every, fitted, strict=True)):
                errors = arm.weights * ((j % 2 == 0) - x / (1 + x))
                influence -= self._sums(arm, errors * (direction @ arm.z))
        plain, balanced = (after.by_unit[2:] + before.by_unit[2:]) / 2
        return after.value - before.value, influence, residuals, plain, balanced

    def _gap(self, arms: list[_Arm], odds: Floats, target: Floats, fits: bool) -> _Gap:
        """Standardise both arms to the `target` means, if the cohort `fits` slopes."""
        one, other = arms
        precision = inverse(other.gram, _COLLINEAR)[0]
        coef = precision @ (other.z @ (other.shares * other.y))
        own = np.zeros_like(precision)
        if fits:
            free = slice(None if self.stage.textbook else self.n_own)
            spread = other.gram - np.outer(other.gram[0], other.gram[0])
            prior = 0 if self.stage.textbook else _PRIOR_ROWS * self.n_own / len(one.y)
            own[free, free] = inverse(
                (one.gram + prior * spread)[free, free], _COLLINEAR
            )[0]
        e1, e0 = one.y - coef @ one.z, other.y - coef @ other.z
        slopes = own @ (one.z @ (one.shares * e1))
        treated = one.shares * (1 + own @ (target - one.gram[0]) @ one.z)
        tilted = other.weights * odds / (other.weights @ odds)
        added = other.shares * (
            precision @ (one.z @ treated - other.z @ tilted) @ other.z
        )
        value = float(treated @ e1 - tilted @ e0)
        e1 = e1 - slopes @ one.z
        e1, centred = e1 - one.shares @ e1, tilted * (e0 - tilted @ e0)
        shares = self._sums(one, one.shares) + self._sums(other, other.shares)
        errors = self._sums(one, one.shares * e1) + self._sums(other, other.shares * e0)
        by_unit = [
            self._sums(one, treated * e1) - self._sums(other, centred + added * e0),
            errors / shares,
            self._sums(one, one.shares) + self._sums(other, tilted),
            self._sums(other, tilted + added),
        ]
        return _Gap(value, slopes, other.z @ centred, np.array(by_unit))

    def _learnt_odds(self, rows: Ints, period: int) -> Floats | None:
        """Give the cohort's odds against those who are untreated in a period."""
        stage, cohort = self.stage, self.one.cohort
        if stage.textbook or (own := stage.chance(cohort)) is None:
            return None
        odds = own[rows] / (1 - own[rows])
        for later in stage.later(cohort, period):
            if (chance := stage.chance(later)) is not None:
                odds /= 1 - chance[rows]
        return odds

    def _bounded_odds(self, arms: list[_Arm], period: int) -> Floats:
        if (odds := self._learnt_odds(arms[1].rows, period)) is None:
            return np.ones(len(arms[1].rows))
        counts = np.array([len(arm.rows) for arm in arms[::-1]])
        weights = np.array([arm.weights.sum() for arm in arms[::-1]])
        return np.minimum(odds, 1 / propensity_floors(counts, True, weights)[0] - 1)

    def _logit(self, arms: list[_Arm]) -> tuple[list[Floats], Floats]:
        """Give the odds of arms that are treated and not in turn, and the precision."""

        def sums(coef: Floats) -> tuple[Floats, Floats]:
            score, information = 0 * coef, np.zeros((len(coef), len(coef)))
            for j, arm in enumerate(arms):
                p = special.expit(coef @ arm.z)
                score += arm.z @ (arm.weights * ((j % 2 == 0) - p))
                information += arm.z * (arm.weights * p * (1 - p)) @ arm.z.T
            return score, inverse(information, _COLLINEAR)[0]

        def propose(coef: Floats) -> NewtonStep[Floats]:
            score, precision = sums(coef)
            step = precision @ score
            size = np.sqrt(max(step @ arms[1].gram @ step, 0))
            return NewtonStep(lambda x: coef + x * step / max(size, 1), size < 1e-6)

        start, totals = np.zeros(len(arms[0].z)), [arm.weights.sum() for arm in arms]
        start[0] = np.log(sum(totals[::2]) / sum(totals[1::2]))
        coef = newton(start, propose, 30)[0]
        return [np.exp((coef @ arm.z).clip(-30, 30)) for arm in arms], sums(coef)[1]
