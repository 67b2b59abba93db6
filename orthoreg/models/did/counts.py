"""Counts whose trends are parallel in proportion (Wooldridge 2023).

Without the treatment, a cohort's total in period t would have been C = Σ Y_b·ρ(X).
Here b is its base period, and ρ = E[Y_t | X] / E[Y_b | X] among the untreated. An
effect is the log of the observed total over C, each summed over some cells.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from orthoreg._typing import Floats, Ints
from orthoreg.design import Design
from orthoreg.errors import DataError
from orthoreg.models.did.cohorts import Cohorts
from orthoreg.models.did.comparisons import Comparison
from orthoreg.models.did.regression import GroupRegression
from orthoreg.models.did.score import CellScore
from orthoreg.newton import NewtonStep, newton

COUNT, _SIZE = "count", "size"  # keys of Design.columns
_SMALLEST = 0.01  # of the mean size, which is added so that none is zero
_IMAGINED = 30.0  # events for each coefficient of the ratio
_FURTHEST = 8.0  # log odds, that a step or an extrapolation may go


def check_counts(rows: Design) -> None:
    """Refuse an outcome that has no proportions."""
    if count := np.count_nonzero(rows.outcome < 0):
        raise DataError(
            f'family="poisson" needs counts or amounts of 0 or more, and '
            f"{rows.names.outcome} is negative in {count:,} of the rows (down to "
            f"{rows.outcome.min():g}). Correct them, or leave out family=."
        )


def relative(cohorts: Cohorts) -> Cohorts:
    """Divide each count by its unit's size and its period's level, and weight by size.

    Proportions are then differences, to first order. The learners, the weights of the
    cells and the borrowed noise all read these; only the score reads the counts.
    """
    rows, (unit, time) = cohorts.rows, cohorts.rows.panel
    y, clean = np.nan_to_num(cohorts.outcomes), 1.0 * cohorts.clean
    weights, level = cohorts.units.row_weights, np.ones(len(y))
    if not (y * clean).any():
        raise DataError(f"{rows.names.outcome} is 0 in every untreated row.")
    for _ in range(5):  # a Poisson regression on the units and periods
        size = (y * clean).sum(axis=0) / (level @ clean)
        size += _SMALLEST * size.mean()
        level = (y * clean) @ weights / np.maximum(clean @ (weights * size), 1e-300)
        level = np.where(level > 0, level, level[level > 0].mean())
    scaled = rows.outcome / size[unit.codes] / level[time.codes]
    rows = replace(
        rows.with_columns(**{COUNT: rows.outcome, _SIZE: size[unit.codes]}),
        targets=np.array([scaled, rows.treatment[:, 0]]).T,
        weights=rows.row_weights * size[unit.codes],
    )
    return replace(cohorts, rows=rows)


def observed(cohorts: Cohorts, periods: Ints, units: Ints) -> Floats:
    """Give some units' counts in some periods, times the caller's weights."""
    weights, size = (
        cohorts.units.row_weights[units],
        cohorts.units.columns[_SIZE][units],
    )
    counts = cohorts.rows.columns[COUNT][cohorts.at[np.ix_(periods, units)]]
    return counts * weights / size


def proportional(
    cohorts: Cohorts,
    one: Comparison,
    units: Ints,
    odds: Floats | float,
    outcome: GroupRegression,
    offsets: Floats | None,
) -> CellScore:
    """Give each cell's C, over the treated units' size, and minus its influence.

    ρ is the odds of an event's falling in t and not in b, by a logit on the regressors
    of `outcome` and any learnt `offsets`. The untreated units' errors Y_t − ρ·Y_b are
    added with the cohort's `odds` as weights, which makes C doubly robust.
    """
    weights, d = cohorts.units.row_weights[units], outcome.weights == 0
    w1, w0 = (x / x.sum() for x in (weights * d, weights * ~d * odds))
    counts = observed(cohorts, np.r_[one.base, one.periods], units) / (weights @ d)
    if not counts[0] @ ~d:
        raise DataError(
            f"The units that cohort {cohorts.labels[one.cohort]} is compared with have "
            f"no events in {cohorts.labels[one.base]}, so nothing can be in proportion "
            "to that. Use longer periods, or leave that one out with subset=."
        )
    prior, before, found = (
        _prior(cohorts, units, outcome) / (weights @ d),
        counts[0],
        [],
    )
    prior *= 1e-7 if offsets is None else 1.0  # the textbook's need only stay finite
    for j, after in enumerate(counts[1:]):
        offset = 0 * before if offsets is None else offsets[j]
        ratio, fit = _ratio(before * ~d, after * ~d, offset, prior, outcome)
        expected, tilt = before * ratio, ~d * odds
        errors = after - expected
        tilt = tilt * (expected @ d) / max(expected @ tilt, 1e-300)
        slopes = fit.solve((expected * (d - tilt))[None])[0] * ~d / (1 + ratio)
        added = tilt @ errors
        influence = expected * d + (w1 - w0) * added + (tilt + slopes) * errors
        level = outcome.weights * max(expected @ ~d, 1e-300) + d
        found.append((expected @ d + added, -influence, errors / level))
    totals, influences, residuals = map(np.array, zip(*found, strict=True))
    # The treated units' residuals are read only beside the others'.
    gaps = np.where(d, residuals / np.where(d, w1, 1), 0)
    gaps = (gaps - (gaps @ w1)[:, None]) / np.maximum(totals, 1e-300)[:, None]
    residuals = np.where(d, gaps * (totals > 0)[:, None], residuals)
    balanced = w0 + outcome.weights * outcome.solve((w1 - w0)[None])[0]
    return CellScore(totals, influences, residuals, w1, w0, balanced)


def _prior(cohorts: Cohorts, units: Ints, on: GroupRegression) -> Floats:
    """Share some imagined events among the untreated units, by their leverage.

    They fall as the real ones do on the whole. A ratio from a few events is far too
    large on average, and these draw it to the common one.
    """
    design, counts = cohorts.units, cohorts.rows.columns[COUNT]
    each = (design.row_weights / design.columns[_SIZE] / design.counts)[units]
    event = counts[counts > 0].min() * (on.weights @ each)
    shares = np.bincount(on.groups, on.weights)[on.groups]
    return _IMAGINED * event * on.weights * (1 / shares + (on.z**2).sum(axis=0))


def _ratio(
    before: Floats, after: Floats, offset: Floats, prior: Floats, on: GroupRegression
) -> tuple[Floats, GroupRegression]:
    """Fit ρ to the untreated units' counts. Also give the last step's regression."""
    if not after.any():
        return 0 * before, on
    share = after.sum() / (before + after).sum()
    events, total = after + share * prior, before + after + prior
    start = offset - on.weights @ offset + special.logit(share)

    def regression(index: Floats) -> GroupRegression:
        weights = total * special.expit(index) * special.expit(-index)
        return GroupRegression.of(on.groups, on.z, weights, on.nobs, len(on.z))

    def propose(index: Floats) -> NewtonStep[Floats]:
        score = events - total * special.expit(index)
        step = regression(index).solve(score[None])[0]
        step /= max(np.abs(step).max() / _FURTHEST, 1)
        return NewtonStep(
            lambda length: index + length * step, last=np.abs(step).max() < 1e-7
        )

    def loss(index: Floats) -> float:
        return float(total @ np.logaddexp(0, index) - events @ index)

    index = newton(start, propose, 30, loss)[0]
    return np.exp(index.clip(start - _FURTHEST, start + _FURTHEST)), regression(index)
