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
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import CrossFit, Nuisance
from orthoreg.design import Design
from orthoreg.models.did.cohorts import Cohorts, Comparison
from orthoreg.models.doubly_robust import calibrated, propensity_floors

TREND_UNITS = 60  # the fewest from which a learner is asked for a trend
PROPENSITY_UNITS, CLUSTERS = 25, 5  # and for a propensity, in each arm
_LOGIT_UNITS = 10  # the same for a logit without splitting


def rows_of(fit: CrossFit) -> Design:
    """Give a split's rows, which are in memory."""
    return fit.data.blocks.reduce(lambda block: block)


@dataclass
class FirstStage:
    """Fits the nuisances of one split, as cells ask for them."""

    fit: CrossFit  # on `Cohorts.units`; it gathers the fitted learners
    cohorts: Cohorts
    _trends: dict[int, Floats] = field(default_factory=dict)
    _propensities: dict[int, Floats | None] = field(default_factory=dict)

    @property
    def splits(self) -> bool:
        """Whether the units are split into folds."""
        return self.fit.split.layout.k > 1

    def trend(self, cohort: int) -> Floats | None:
        """Predict the untreated outcome, up to a level for each unit: (units, periods).

        Without splitting, the score's own least squares is the whole prediction.
        """
        if not self.splits:
            return None
        key = cohort if self.cohorts.varying else self.cohorts.estimated[0]
        if key not in self._trends:
            self._trends = {key: self._trend(key)}  # cohorts come one after another
        return self._trends[key].T

    def odds(self, cell: Comparison) -> Floats | None:
        """Give the odds of being in the cohort, among the units of some cells."""
        cohorts, g, last = self.cohorts, cell.cohort, cell.periods[-1]
        arms = np.array([len(cell.untreated), len(cell.treated)])
        if not self.splits:  # the textbook has a logit for each comparison
            if arms.min() < _LOGIT_UNITS:
                return None
            rows, used = (
                np.union1d(cell.treated, cell.untreated),
                np.ones(arms.sum(), bool),
            )
            found = self._adoption(g, rows, used, f"for {cohorts.labels[last]}")
            return found / (1 - found)
        if (own := self._propensity(g)) is None:
            return None
        odds = own / (1 - own)
        for k in cohorts.estimated if cohorts.control == "not_yet" else ():
            if g < k <= last and (later := self._propensity(k)) is not None:
                odds /= 1 - later
        largest = 1 / propensity_floors(arms, on_treated=True)[0] - 1
        odds[cell.untreated] = np.minimum(odds[cell.untreated], largest)
        return odds

    def _trend(self, cohort: int) -> Floats:
        """Predict each period's untreated outcome, up to a level for each unit."""
        cohorts = self.cohorts
        steps = np.diff(cohorts.outcomes, axis=0)
        alike: dict[bytes, tuple[Bools, list[int]]] = {}
        for s, step in enumerate(steps):
            used = cohorts.untreated(max(s + 1, cohort)) & ~np.isnan(step)
            alike.setdefault(used.tobytes(), (used, []))[1].append(s)
        whose = f" (cohort {cohorts.labels[cohort]})" * cohorts.varying
        design, trend = cohorts.before(cohort), np.zeros(cohorts.at.shape)
        for used, some in alike.values():
            if self._enough(used, TREND_UNITS):
                names = tuple(f"change to {cohorts.labels[s + 1]}{whose}" for s in some)
                nuisance = Nuisance(names[0], names, ("outcome",) * len(some))
                targets = np.where(used, steps[some], 0.0).T
                trend[1:][some] = self._learn(nuisance, design, None, targets, used).T
        return trend.cumsum(axis=0)

    def _propensity(self, cohort: int) -> Floats | None:
        """Give the chance of adopting in a period, among those who have not yet."""
        if cohort not in self._propensities:
            cohorts, found = self.cohorts, None
            arms = cohorts.members(cohort), cohorts.untreated(cohort)
            seen = cohorts.seen[cohort - 1]
            if all(
                self._enough(arm & seen, PROPENSITY_UNITS, CLUSTERS) for arm in arms
            ):
                rows = np.flatnonzero(arms[0] | arms[1])
                found = self._adoption(cohort, rows, seen[rows])
                weights = cohorts.units.weights
                weights = seen[rows] * (1.0 if weights is None else weights[rows])
                found[rows] = calibrated(found[rows], arms[0][rows], weights)
            self._propensities[cohort] = found
        return self._propensities[cohort]

    def _adoption(self, cohort: int, rows: Ints, used: Bools, more: str = "") -> Floats:
        name = f"adoption in {self.cohorts.labels[cohort]} {more}".strip()
        nuisance = Nuisance(name, (name,), ("treatment",), family=Binomial())
        design, members = self.cohorts.before(cohort), self.cohorts.members(cohort)
        found = np.zeros(design.nobs)
        found[rows] = self._learn(nuisance, design, rows, members[rows], used)[:, 0]
        return found

    def _enough(self, used: Bools, units: int, clusters: int = 0) -> bool:
        """Tell whether a learner has enough of some units to train on in every fold."""
        design, layout = rows_of(self.fit), self.fit.split.layout
        training = layout.training @ np.bincount(design.cells, used, layout.n_cells)
        spread = np.count_nonzero(np.bincount(design.clusters[0].codes, used))
        return bool(
            used.sum() >= units and training.min() >= units / 2 and spread >= clusters
        )

    def _learn(
        self,
        nuisance: Nuisance,
        design: Design,
        rows: Ints | None,
        targets: Floats,
        used: Bools,
    ) -> Floats:
        """Predict `targets` for some `rows`, training on those that are `used`."""
        design = replace(design, cells=rows_of(self.fit).cells)
        data = Dataset.of(design if rows is None else design.take(rows))
        weight = None if used.all() else lambda _: 1.0 * used
        nuisance = replace(nuisance, target=lambda _: targets, weight=weight)
        # The score fits the controls' linear part on all rows, so none is projected.
        own = replace(self.fit.with_data(data), projected=np.arange(0), bounds=None)
        own = own.learn(nuisance)
        self.fit = replace(self.fit, fitted=own.fitted)
        return rows_of(own).columns[nuisance.key]
