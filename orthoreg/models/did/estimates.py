"""Each comparison's score, from the panel and one split's nuisances."""

from collections.abc import Iterator

import numpy as np

from orthoreg.models.did.counts import proportional
from orthoreg.models.did.cross_sections import cross_sections
from orthoreg.models.did.nuisances import FirstStage
from orthoreg.models.did.regression import GroupRegression, is_crowded, regressors
from orthoreg.models.did.score import Estimated, doubly_robust
from orthoreg.models.did.survey_nuisances import SurveyStage


def estimates(first: FirstStage) -> Iterator[Estimated]:
    """Estimate the comparisons one by one, as all together would not fit in memory."""
    return cross_sections(first) if isinstance(first, SurveyStage) else _panel(first)


def _panel(first: FirstStage) -> Iterator[Estimated]:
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
            change -= (learnt := trend.path[one.periods] - trend.path[one.base])
            x = np.vstack([x, trend.shapes[:, units]])

        # A learner leaves a bias along many faint lines, so they are all balanced, as
        # long as the untreated units' part of the variance grows at most 2.5 times.
        counts = cohorts.counts[units]
        n, n0 = int(counts.sum()), int(counts @ ~d)
        most = dummies + max(5 + n0 // 10, 3 * n0 // 5)
        most = most if trend and odds is not None else n0
        first.crowded |= bool(trend) and is_crowded(
            first.controls(one.cohort), most - dummies
        )
        outcome = GroupRegression.of(groups, x, w * ~d / (w @ ~d), n0, most)
        relative = None if odds is None else odds * (w @ ~d) / (w @ d)
        tilt, biases = 1.0 if odds is None else odds, np.zeros((2, len(change)))
        if cohorts.rules.poisson:
            offsets = learnt[:, units] if trend else None
            score = proportional(cohorts, one, units, tilt, outcome, offsets)
            yield Estimated(one, units, score, outcome, x, relative, biases)
            continue
        logit = None
        if odds is not None and not trend:  # the textbook's logit, on these units
            logit = GroupRegression.of(groups, x, w * odds / (1 + odds) ** 2, n, n)
        change = change.take(units, axis=1)
        score = doubly_robust(change, d, w, tilt, outcome, logit)
        more = first.tilt(one.cohort, units, score.w1 - score.balanced, outcome.weights)
        if trend and trend.misfit and more is not None:
            before, tilt = score.att, (score.balanced + outcome.weights * more) / w
            score = doubly_robust(change, d, w, tilt, outcome, logit)
            effects = GroupRegression.of(groups, x, score.w1, n - n0, (n - n0) // 5)
            times = cohorts.clock[one.periods] - cohorts.clock[one.base]
            remains = trend.misfit.remaining(units, score, outcome, effects, times)
            biases[:] = score.att - before, remains
        yield Estimated(one, units, score, outcome, x, relative, biases)
