"""Each comparison's score, from the panel and one split's nuisances."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.models.did.comparisons import Comparison
from orthoreg.models.did.nuisances import FirstStage
from orthoreg.models.did.regression import Regression, regressors
from orthoreg.models.did.score import CellScore, doubly_robust

_RARE = 50  # odds so many times the cohort's own mark a unit with no counterpart


class Estimated(NamedTuple):
    """A comparison's score, and what it was computed from."""

    comparison: Comparison
    units: Ints  # the treated, and then the untreated
    score: CellScore
    outcome: Regression
    x: Floats  # its regressors, a row each
    # Over those of the cohort as a whole. None if it is too small for a propensity.
    odds: Floats | None

    @property
    def overlaps(self) -> bool:
        """Whether the untreated units can be made to resemble the treated."""
        score, x = self.score, self.x
        if self.odds is None:
            gap = x @ (score.w1 - score.balanced)
            allowed = 0.25 * x.std(axis=1) + 1e-9 * np.abs(x[:, 0])
            return bool((np.abs(gap) <= allowed).all())
        return bool(score.w1 @ (self.odds > _RARE) < 0.1)


def estimates(first: FirstStage) -> Iterator[Estimated]:
    """Estimate the comparisons one by one, as all together would not fit in memory."""
    cells, cohorts = first.cells, first.cells.cohorts
    for one in cells.comparisons:
        untreated = cells.untreated(one)
        units = np.concatenate([one.treated, untreated])
        d, w = (
            np.arange(len(units)) < len(one.treated),
            cohorts.units.row_weights[units],
        )
        trend, odds = first.trend(one.cohort), first.odds(one, untreated)
        change = cohorts.outcomes[one.periods] - cohorts.outcomes[one.base]
        groups, x, dummies = regressors(first.controls(one.cohort), units, bool(trend))
        if trend:
            change -= trend.path[one.periods] - trend.path[one.base]
            x = np.vstack([x, trend.shapes[:, units]])

        # Beside a learner and a propensity, many regressors would only add noise.
        counts = cohorts.counts[units]
        n, n0 = int(counts.sum()), int(counts @ ~d)
        most = dummies + 5 + n0 // 10 if trend and odds is not None else n0
        outcome, logit = Regression.of(groups, x, w * ~d / (w @ ~d), n0, most), None
        if odds is not None and not trend:  # the textbook's logit, on these units
            logit = Regression.of(groups, x, w * odds / (1 + odds) ** 2, n, n)
        score = doubly_robust(
            change.take(units, axis=1),
            d,
            w,
            1.0 if odds is None else odds,
            outcome,
            logit,
        )
        relative = None if odds is None else odds * (w @ ~d) / (w @ d)
        yield Estimated(one, units, score, outcome, x, relative)
