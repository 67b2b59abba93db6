"""Each comparison's score, from the panel and one split's nuisances."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.models.did.comparisons import Comparison
from orthoreg.models.did.nuisances import FirstStage
from orthoreg.models.did.regression import GroupRegression, regressors
from orthoreg.models.did.score import CellScore, doubly_robust


class Estimated(NamedTuple):
    """A comparison's score, and what it was computed from."""

    comparison: Comparison
    units: Ints  # the treated, and then the untreated
    score: CellScore
    outcome: GroupRegression
    x: Floats  # its regressors, a row each
    # Over those of the cohort as a whole. None if it is too small for a propensity.
    odds: Floats | None
    # By cell, how far the correction moved it and the bias that may remain, (2, cells).
    biases: Floats


def estimates(first: FirstStage) -> Iterator[Estimated]:
    """Estimate the comparisons one by one, as all together would not fit in memory."""
    cells, cohorts = first.cells, first.cells.cohorts
    for one in cells.comparisons:
        untreated = cells.untreated(one)
        units = np.concatenate([one.treated, untreated])
        d = np.arange(len(units)) < len(one.treated)
        w = cohorts.units.row_weights[units]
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
        outcome = GroupRegression.of(groups, x, w * ~d / (w @ ~d), n0, most)
        logit = None
        if odds is not None and not trend:  # the textbook's logit, on these units
            logit = GroupRegression.of(groups, x, w * odds / (1 + odds) ** 2, n, n)
        change, tilt = change.take(units, axis=1), 1.0 if odds is None else odds
        score = doubly_robust(change, d, w, tilt, outcome, logit)
        biases = np.zeros((2, len(change)))
        more = first.tilt(one.cohort, units, score.w1 - score.balanced, outcome.weights)
        if trend and trend.refit and trend.refit.gain and more is not None:
            before, tilt = score.att, (score.balanced + outcome.weights * more) / w
            score = doubly_robust(change, d, w, tilt, outcome, logit)
            removed = (score.w1 - outcome.weights) @ trend.refit.gain.gather()[units, 0]
            remains = (
                trend.refit.shortfall(np.ones(1))[0]
                * removed
                * (one.periods - one.base)
            )
            biases[:] = score.att - before, remains
        relative = None if odds is None else odds * (w @ ~d) / (w @ d)
        yield Estimated(one, units, score, outcome, x, relative, biases)
