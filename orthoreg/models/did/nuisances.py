"""The untreated trend and each cohort's propensity, given the controls.

Both are fitted in pieces that many cells share. A change over several periods is a sum
of one-period changes, each learnt on the units that are still untreated. The odds of
cohort g against the units untreated in t are h_g / Π(1 − h_k) over g ≤ k ≤ t, where
h_k is the chance of adopting in k among those who have not yet.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from statsmodels.genmod.families import Binomial

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import InMemory
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import CrossFit, Nuisance
from orthoreg.design import Design
from orthoreg.models.did.cohorts import Cohorts
from orthoreg.models.did.comparisons import Cells, Comparison
from orthoreg.models.did.misfit import TrendMisfit
from orthoreg.models.did.regression import GroupRegression, regressors, without
from orthoreg.models.doubly_robust import Calibration, propensity_floors

FEWEST = 5  # units to train on, as a learner may tune itself on five folds of them
_CLEAR = 2.0  # the t statistic at which predictions improve on least squares


@dataclass(frozen=True)
class Trend:
    """What was learnt of the untreated outcome."""

    path: Floats  # (periods, units), up to a level for each unit
    shapes: Floats  # (shapes, units): functions of the controls, for cells to scale
    misfit: TrendMisfit | None = None  # of the units' slopes, if it can be corrected


def rows_of(fit: CrossFit) -> Design:
    """Give a split's rows, which are in memory."""
    return fit.data.blocks.gather()


@dataclass
class FirstStage:
    """Fits the nuisances of one split, as cells ask for them."""

    fit: CrossFit  # on `Cohorts.units`; it gathers the fitted learners
    cells: Cells
    balanced: int = 0  # the most functions of the controls that a cohort balances
    crowded: bool = False  # whether some comparison cannot balance all the controls
    _controls: dict[int, Design] = field(default_factory=dict)
    _trends: dict[int, Trend] = field(default_factory=dict)
    _tilts: dict[int, Floats] = field(default_factory=dict)
    _propensities: dict[int, Floats | None] = field(default_factory=dict)

    @property
    def cohorts(self) -> Cohorts:
        """The panel."""
        return self.cells.cohorts

    @property
    def given(self) -> Design:
        """The rows as the caller knows them."""
        return self.cohorts.rows

    @property
    def learns(self) -> bool:
        """Whether the units have controls to learn from."""
        return bool(self.cohorts.rows.names.controls)

    @property
    def splits(self) -> bool:
        """Whether the units are split into folds."""
        return self.fit.split.layout.k > 1

    def controls(self, cohort: int) -> Design:
        """Give the units as they were before a cohort adopts."""
        if cohort not in self._controls:  # cohorts come one after another
            self._controls = {cohort: self.cohorts.before(cohort)}
        return self._controls[cohort]

    def trend(self, cohort: int) -> Trend | None:
        """Predict the untreated outcome.

        Without splitting, the score's own least squares is the whole prediction.
        """
        if not (self.learns and self.splits):
            return None
        key = cohort if self.cohorts.varying else self.cells.estimated[0]
        if key not in self._trends:
            self._trends[key] = self._trend(key)
        return self._trends[key]

    def tilt(self, cohort: int, units: Ints, gaps: Floats, on: Floats) -> Floats | None:
        """Give what the untreated units' weights lack, to balance the trend's span.

        `gaps` are the treated `units`' weights less the others'. The answer is a
        multiple of the untreated units' plain weights, `on`, which add up to one. A
        cohort's first comparison serves for all of them.
        """
        trend = self.trend(cohort)
        if trend is None or trend.misfit is None or trend.misfit.refit.span is None:
            return None
        if cohort not in self._tilts:  # cohorts come one after another
            loads, weights = np.zeros((2, self.cohorts.units.nobs))
            loads[units], weights[units] = gaps, on
            span = trend.misfit.refit.span.reweighted(InMemory(weights))
            # It may double the variance. After a long past the penalty allows more.
            most = (gaps @ gaps) / (on @ on)
            tilt = span.functions(InMemory(loads[:, None, None]), most=most)[0]
            self._tilts = {cohort: tilt.gather()[:, 0]}
            self.balanced = max(self.balanced, span.width)
        return self._tilts[cohort][units]

    def odds(self, one: Comparison, untreated: Ints) -> Floats | None:
        """Give the odds of being in the cohort, for the treated and the `untreated`."""
        if not self.learns:
            return None
        cohorts, g, last = self.cohorts, one.cohort, one.periods[-1]
        units = np.concatenate([one.treated, untreated])
        arms = np.array([cohorts.counts[x].sum() for x in (untreated, one.treated)])
        if not self.splits:  # the textbook has a logit for each comparison
            if arms.min() < FEWEST:
                return None
            used, name = np.ones(len(units), bool), f"for {cohorts.labels[last]}"
            found = self._adoption(g, np.sort(units), used, name)[units]
            return found / (1 - found)
        if (own := self._propensity(g)) is None:
            return None
        odds = own / (1 - own)
        for k in self.later(g, last):
            if (later := self._propensity(k)) is not None:
                odds /= 1 - later
        largest = 1 / propensity_floors(arms, on_treated=True)[0] - 1
        return np.r_[odds[one.treated], np.minimum(odds[untreated], largest)]

    def later(self, cohort: int, period: int) -> list[int]:
        """List the later cohorts that have left a cohort's comparison by a period."""
        if self.cohorts.rules.control == "never":
            return []
        later = (k for k in self.cells.estimated if k > cohort)
        return [k for k in later if self.cohorts.onset[k] <= period]

    def _trend(self, cohort: int) -> Trend:
        """Predict each period's untreated outcome, up to a level for each unit."""
        cohorts = self.cohorts
        steps, onset = np.diff(cohorts.outcomes, axis=0), cohorts.onset[cohort]
        alike: dict[bytes, tuple[Bools, list[int]]] = {}
        for s, step in enumerate(steps):
            used = cohorts.untreated(max(s + 1, onset), cohort) & ~np.isnan(step)
            alike.setdefault(used.tobytes(), (used, []))[1].append(s)
        whose = f" (cohort {cohorts.labels[cohort]})" * cohorts.varying
        design, trend = cohorts.before(cohort), np.zeros(cohorts.at.shape)
        for used, some in alike.values():
            if self._enough(used):
                names = tuple(f"change to {cohorts.labels[s + 1]}{whose}" for s in some)
                nuisance = Nuisance(
                    names[0], names, ("outcome",) * len(some), refits=False
                )
                targets = np.where(used, steps[some], 0.0).T
                found = self._learn(nuisance, design, None, targets, used).T
                curves, share = _curves(cohorts, design, targets.T, found, used)
                trend[1:][some] = found - (1 - share) * curves
        path = trend.cumsum(axis=0)
        # Each change alone may be too noisy to show a curve that all of them share.
        slopes, weights = cohorts.slopes
        weights = weights * (cohorts.adopts >= cohort)
        if not self._enough(weights > 0):
            return Trend(path, path[:0])
        nuisance = Nuisance(name := f"trend{whose}", (name,), ("outcome",))
        found = self._learn(nuisance, design, None, slopes, weights).T
        share = _curves(cohorts, design, slopes[None], found, weights)[1]
        if not share:
            return Trend(path, path[:0])
        fitted = self.fit.fitted.get(name)
        if fitted is None or fitted.refit is None or fitted.refit.gain is None:
            return Trend(path, found)
        gain = fitted.refit.gain.gather()[:, 0]
        return Trend(path, found, TrendMisfit(cohorts, fitted.refit, gain))

    def _propensity(self, cohort: int) -> Floats | None:
        """Give the chance of adopting in a period, among those who have not yet."""
        if cohort not in self._propensities:
            cohorts, found = self.cohorts, None
            arms = cohorts.arms(cohort)
            seen = cohorts.seen[cohorts.base(cohort)]
            if all(self._enough(arm & seen) for arm in arms):
                rows = np.flatnonzero(arms[0] | arms[1])
                found = self._adoption(cohort, rows, seen[rows])
                weights = (seen * cohorts.units.row_weights)[rows]
                block = InMemory((found[rows], 1.0 * arms[0][rows], weights))
                calibration = Calibration.fit(block, cohorts.counts[rows].sum())
                found[rows] = calibration(found[rows])
            self._propensities[cohort] = found
        return self._propensities[cohort]

    def _adoption(self, cohort: int, rows: Ints, used: Bools, more: str = "") -> Floats:
        name = f"adoption in {self.cohorts.labels[cohort]} {more}".strip()
        nuisance = Nuisance(name, (name,), ("treatment",), family=Binomial())
        design, members = self.cohorts.before(cohort), self.cohorts.members(cohort)
        # A logit in small groups is biased, so the score balances them instead.
        design = without(design, design.absorbed)
        found = np.zeros(design.nobs)
        found[rows] = self._learn(nuisance, design, rows, members[rows], used)[:, 0]
        return found

    def _enough(self, used: Bools) -> bool:
        """Tell whether every fold has enough of some units to train on."""
        layout, used = self.fit.split.layout, used * self.cohorts.counts
        counts = np.bincount(rows_of(self.fit).subfolds, used, layout.n_subfolds)
        return bool((layout.training @ counts).min() >= FEWEST)

    def _learn(
        self,
        nuisance: Nuisance,
        design: Design,
        rows: Ints | None,
        targets: Floats,
        used: Bools | Floats,
    ) -> Floats:
        """Predict `targets` for some `rows`, which are `used` with these weights."""
        if not design.names.controls:
            counts = (used > 0) * design.counts[slice(None) if rows is None else rows]
            return np.full((len(used), 1), np.average(targets, weights=counts))
        design = design.with_subfolds(rows_of(self.fit).subfolds)
        data = Dataset.of(design if rows is None else design.take(rows))
        weight = None if (used == 1).all() else lambda _: 1.0 * used
        nuisance = replace(nuisance, target=lambda _: targets, weight=weight)
        return self._cross_fit(nuisance, data)

    def _cross_fit(self, nuisance: Nuisance, data: Dataset) -> Floats:
        # The score fits the controls' linear part on all rows, so none is projected.
        own = replace(self.fit.with_data(data), projected=np.arange(0), bounds=None)
        own = own.learn(nuisance)
        self.fit = replace(self.fit, fitted=own.fitted)
        return rows_of(own).columns[nuisance.key]


def _curves(
    cohorts: Cohorts,
    design: Design,
    targets: Floats,
    found: Floats,
    used: Bools | Floats,
) -> tuple[Floats, float]:
    """Give what predictions add to least squares, and the share of it that holds.

    As in stacking, the share is the targets' slope on it, out of fold. It is zero if it
    may be chance, as the answer would then only vary with the folds.
    """
    weights = used * design.row_weights
    weights, units = weights / weights.sum(), np.arange(design.nobs)
    groups, x, exact = regressors(design, units, learnt=True)
    n = cohorts.count(used > 0)
    fit = GroupRegression.of(groups, x, weights, n, exact + n // 2)
    left, curves = fit.residuals(targets), fit.residuals(found)
    products = [(a * curves).sum(axis=0) * weights for a in (left, curves)]
    cross, squares = np.sum(products, axis=1)
    slope = cross / max(squares, 1e-300)
    scores = products[0] - slope * products[1]
    plain = squares * (left**2 @ weights).mean() * (weights**2 / cohorts.counts).sum()
    clustered = (
        (np.bincount(way.codes, scores) ** 2 / cohorts.copies(way)).sum()
        for way in design.clusters
    )
    clear = cross > _CLEAR * np.sqrt(max(plain, *clustered))
    return curves, float(min(slope, 1)) if clear else 0.0
