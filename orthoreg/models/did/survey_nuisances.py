"""What is learnt from the people of repeated cross sections.

Each cell fits its own regressions, so the learner has only to supply their regressors:
the shapes in which the untreated outcome depends on a person's controls. Folds hold out
whole units.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd
from statsmodels.genmod.families import Binomial

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import InMemory
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import FittedNuisance, Nuisance
from orthoreg.design import Design, Names
from orthoreg.errors import DataError
from orthoreg.learners.base import in_subsample
from orthoreg.linalg import inverse
from orthoreg.models.did.cohorts import MAX_NUMBERS
from orthoreg.models.did.nuisances import FirstStage, rows_of
from orthoreg.models.doubly_robust import Calibration

# The most rows that the shapes, and each cohort's propensity, are learnt on.
_FOR_SHAPES, _FOR_ODDS = 100_000, 30_000
_FAINT = 0.01  # of the first shape's variance, below which another is noise


@dataclass(frozen=True)
class People:
    """The rows, in the order of their periods and then of their folds."""

    unit: Ints
    period: Ints
    y: Floats
    weights: Floats
    x: Floats  # (controls, rows), standardised
    names: tuple[str, ...]

    def within(self, period: int, units: Bools) -> Ints:
        """List the rows of some units in a period."""
        start, stop = self.period.searchsorted([period, period + 1])
        return start + np.flatnonzero(units[self.unit[start:stop]])


@dataclass(kw_only=True)
class SurveyStage(FirstStage):
    """Adds the people's nuisances to those of the units' own controls."""

    rows: Design
    textbook: bool  # Sant'Anna and Zhao's estimator is asked for
    _chances: dict[int, Floats | None] = field(default_factory=dict)

    @property
    def given(self) -> Design:
        """The rows as the caller knows them."""
        return self.rows

    @cached_property
    def _folds(self) -> Ints:
        return self.fit.split.layout.fold_of[rows_of(self.fit).subfolds]

    @cached_property
    def people(self) -> People:
        """The rows with their own controls; for the textbook, with all controls."""
        rows, (unit, time) = self.rows, self.rows.panel
        shared = () if self.textbook else self.cohorts.rows.names.controls
        columns = np.flatnonzero(~np.isin(rows.names.controls, shared))
        if len(columns) * rows.nobs > MAX_NUMBERS:
            raise DataError(
                f"{rows.nobs:,} rows by {len(columns):,} columns of controls are more "
                f"than the {MAX_NUMBERS / 1e6:.0f} million that did can hold. Use "
                "fewer controls, or coarser categories."
            )
        key = time.codes * (1 + self._folds.max()) + self._folds[unit.codes]
        order = np.argsort(key.astype(np.min_scalar_type(key.max())), kind="stable")
        x = rows.control_columns(columns, rows=order).T
        for column in x:
            column -= column.mean()
            column /= column.std() or 1.0
        names = tuple(rows.names.controls[j] for j in columns)
        each = unit.codes, time.codes, rows.outcome, rows.row_weights
        units, periods, y, weights = (values[order] for values in each)
        return People(units, periods, y - y.mean(), weights, x, names)

    @cached_property
    def _clean(self) -> Bools:
        return self.cohorts.clean[self.people.period, self.people.unit]

    @cached_property
    def outcome(self) -> Floats:
        """The outcome less the effects of units and periods among the untreated.

        They cancel in each cell, but only while the units' shares of the rows hold.
        """
        rows, shape = self.people, self.cohorts.at.shape
        if self.textbook:
            return rows.y
        cell, weights = rows.period * shape[1] + rows.unit, rows.weights * self._clean
        weight, z = np.bincount(cell, weights, np.prod(shape)), [*rows.x, rows.y]
        sums = np.array([np.bincount(cell, weights * x, len(weight)) for x in z])
        means = sums / np.maximum(weight, 1e-300)
        cross = np.array([np.r_[rows.x @ (wx := weights * x), rows.y @ wx] for x in z])
        within, slopes = cross - sums @ means.T, np.empty(0)
        if len(rows.x):
            slopes = inverse(within[:-1, :-1], 1e-9)[0] @ within[:-1, -1]
        left, weight = (
            (means[-1] - slopes @ means[:-1]).reshape(shape),
            weight.reshape(shape),
        )
        by_period = np.zeros((shape[0], 1))
        for _ in range(30):
            by_unit = _mean(left - by_period, weight, 0)
            by_period = _mean(left - by_unit, weight, 1)
        return rows.y - (by_period + by_unit).ravel()[cell]

    @cached_property
    def shapes(self) -> Floats:
        """What the outcome's fit has beyond lines, early, midway and late."""
        rows, clock = self.people, self.cohorts.clock
        none = rows.x[:0]
        if (
            not (self.splits and len(rows.x))
            or self.fit.learners["outcome"].traits.linear
        ):
            return none
        nuisance = Nuisance(name := "untreated outcome", (name,), ("outcome",))
        at = self._some(self._clean, _FOR_SHAPES)
        x = np.vstack([rows.x[:, at], clock[rows.period[at]]])
        found = self._learn_people(nuisance, at, x, self.outcome[at])
        if found.labels == ("lasso",):
            return none
        times = np.unique(np.quantile(x[-1], [0, 0.5, 1], method="nearest"))
        values = np.array([self._held_out(found, time) for time in times])
        some = self._some(np.ones(len(rows.y), dtype=bool), _FOR_ODDS)
        lines = np.vstack([np.ones(len(some)), rows.x[:, some]]).T
        left = (
            values[:, some]
            - (lines @ np.linalg.lstsq(lines, values[:, some].T, None)[0]).T
        )
        sizes, axes = np.linalg.eigh(left @ left.T / len(some))
        kept = sizes > max(_FAINT * sizes[-1], 1e-12 * np.var(rows.y[some]))
        return (axes[:, kept] / np.sqrt(sizes[kept])).T @ values

    def chance(self, cohort: int) -> Floats | None:
        """Give each person's chance of a unit's adopting then, if it has not yet."""
        if cohort not in self._chances:
            self._chances[cohort], rows, cohorts = None, self.people, self.cohorts
            arms = cohorts.arms(cohort)
            if self.splits and len(rows.x) and all(map(self._enough, arms)):
                name = f"people of cohort {cohorts.labels[cohort]}"
                nuisance = Nuisance(name, (name,), ("treatment",), family=Binomial())
                at = self._some((arms[0] | arms[1])[rows.unit], _FOR_ODDS)
                member = 1.0 * arms[0][rows.unit[at]]
                found = self._learn_people(nuisance, at, rows.x[:, at], member)
                chances = self._held_out(found).clip(0, 1)
                block = InMemory((chances[at], member, rows.weights[at]))
                self._chances[cohort] = Calibration.fit(block, len(at))(chances)
        return self._chances[cohort]

    def _some(self, marked: Bools, most: int) -> Ints:
        at = np.flatnonzero(marked)
        return at[in_subsample(np.arange(len(at)), most / len(at))]

    def _design(self, x: Floats) -> Design:
        count, time = x.shape[1], self.rows.panel[1].name
        names = Names("outcome", (), controls=(*self.people.names, time)[: len(x)])
        rest = range(count)
        return Design(names, np.zeros((count, 1)), x.T, None, rest, rest, count)  # type: ignore[arg-type]

    def _learn_people(
        self, nuisance: Nuisance, at: Ints, x: Floats, target: Floats
    ) -> FittedNuisance:
        units, own = rows_of(self.fit), self.people.unit[at]
        design = replace(
            self._design(np.ascontiguousarray(x)),
            targets=target[:, None],
            index=pd.RangeIndex(len(at)),
            positions=np.arange(len(at)),
            weights=None if self.rows.weights is None else self.people.weights[at],
            clusters=tuple(way.take(own) for way in units.clusters),
            subfolds=units.subfolds[own],
        )
        self._cross_fit(nuisance, Dataset.of(design))
        return self.fit.fitted[nuisance.key]

    def _held_out(self, found: FittedNuisance, time: float | None = None) -> Floats:
        """Predict every row by its unit's fold, as if at some `time`."""
        rows, folds = self.people, self._folds[self.people.unit]

        def predict(x: Floats, fold: int) -> Floats:
            x = x if time is None else np.vstack([x, np.full(x.shape[1], time)])
            return found.predictor.predict(self._design(x), fold=fold)[:, 0]

        ends = np.r_[0, 1 + np.flatnonzero(np.diff(folds)), len(folds)]
        values = [predict(rows.x[:, a:b], folds[a]) for a, b in pairwise(ends)]
        if time is None:
            return np.concatenate(values)
        # The folds' constants differ by the shocks of the units that they saw.
        common = rows.x[:, :: 1 + len(folds) // 2000]
        levels = {k: predict(common, k).mean() for k in np.unique(self._folds).tolist()}
        pairs = zip(values, folds[ends[:-1]].tolist(), strict=True)
        return np.concatenate([x - levels[fold] for x, fold in pairs])


def _mean(values: Floats, weights: Floats, axis: int) -> Floats:
    totals = (x.sum(axis=axis, keepdims=True) for x in (values * weights, weights))
    return next(totals) / np.maximum(next(totals), 1e-300)
