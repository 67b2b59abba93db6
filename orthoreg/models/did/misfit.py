"""The bias that a learnt trend may leave in a comparison; see `models.correction`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Refit, in_subsample
from orthoreg.learners.neighbours import Neighbours
from orthoreg.models.correction import largest_bias
from orthoreg.models.did.cohorts import Cohorts
from orthoreg.models.did.regression import GroupRegression
from orthoreg.models.did.score import CellScore

_UNITS = 40_000  # at most, whose neighbours are found


@dataclass(frozen=True)
class TrendMisfit:
    """What the learner of the units' slopes over time tells of its own errors."""

    cohorts: Cohorts
    refit: Refit
    gain: Floats  # what it adds to a linear fit, by unit

    @cached_property
    def _located(self) -> tuple[Ints, Neighbours] | None:
        """A sample of all the units, treated or not, and their neighbours in it."""
        if self.refit.points is None:
            return None
        n = len(self.gain)
        some = np.flatnonzero(in_subsample(np.arange(n), _UNITS / n))
        return some, Neighbours.of(self.refit.points().gather()[some].T)

    def remaining(
        self,
        units: Ints,
        score: CellScore,
        outcome: GroupRegression,
        effects: GroupRegression,
        times: Floats,
    ) -> Floats:
        """Give the bias in each cell, whose change is over so much time.

        `outcome` is the regression of the untreated `units`, and `effects` that of the
        treated. A misfit grows with the time, so all the cells judge it together.
        """
        of_lines = np.array([(score.w1 - outcome.weights) @ self.gain[units]])
        expected = self.refit.shortfall(np.ones(1))[0] * of_lines
        if self._located is None:
            return expected * times
        some, neighbours = self._located
        per_time = times / (times @ times)
        left = (per_time @ score.residuals)[None]
        # What the controls explain of the effects is no misfit.
        left = np.where(effects.weights > 0, effects.residuals(left), left)[0]
        # Units outside the comparison keep their places, and have no weight.
        by_unit = np.zeros((3, len(self.gain)))
        own = self.cohorts.units.row_weights[units]
        by_unit[:, units] = left, score.w1 - score.balanced, own
        left, gamma, weights = by_unit[:, some]
        if not weights.any():
            return expected * times
        found = neighbours.witnesses(left[:, None], self.gain[some], weights)
        products = found[..., 0].T * gamma * (len(self.gain) / len(some))
        seen = products.sum(axis=1, keepdims=True)
        noise = self._variance(products, some)[:, None]
        variance = self._variance((per_time @ score.influence)[None], units)
        return largest_bias(expected, of_lines, seen, noise, variance) * times

    def _variance(self, values: Floats, units: Ints) -> Floats:
        """Give that of each row's sum over some units, under the wider clustering."""
        cohorts = self.cohorts
        each = [values**2 @ (1 / cohorts.counts[units])]
        for way in cohorts.units.clusters:
            sums = [np.bincount(way.codes[units], x, len(way.levels)) for x in values]
            each.append(np.square(sums) @ (1 / cohorts.copies(way)))
        return np.max(each, axis=0)
