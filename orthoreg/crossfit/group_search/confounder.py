"""What it takes for a group to be absorbed: evidence, a bias, and rows to spare."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats
from orthoreg.crossfit.absorb import Absorber
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.dynamics import find_lags
from orthoreg.crossfit.fixed_effects import Regressors
from orthoreg.crossfit.group_search.anova import Anova
from orthoreg.crossfit.group_search.residuals import (
    ResidualAnalysis,
    least_within_share,
)
from orthoreg.crossfit.groups import (
    Group,
    absorbing,
    most_levels,
)

_SOME, _SURE = 1.0, 2.5  # normal scores
_MOVED = 0.5  # standard errors
_FEEDBACK, _IN_TIME = 1 / 3, 3.0  # correlations, summed over the lags


@dataclass(frozen=True)
class Confounder:
    """A group to absorb, and the evidence in words."""

    group: Group
    reason: str
    score: float = np.inf
    bias: float = 0.0  # that absorbing it may leave, in standard errors

    @classmethod
    def sharing(cls, group: Group, what: str = "their residuals") -> "Confounder":
        """Name a group for `what` its rows share."""
        return cls(group, f"Rows with the same {group.name} shared {what}")


def confounds(table: Anova, analysis: ResidualAnalysis, bar: float) -> bool:
    """Apply Hausman's test: would absorbing move the estimate by over an error?"""
    gap, error, _ = table.hausman
    # A few groups cannot show that a gap is no accident, and cost little to absorb.
    few = table.n_groups <= most_levels(analysis.data.nobs)
    return gap > max(bar * error * (not few), analysis.largest_error)


def is_clear(table: Anova, cost: float, in_time: bool = False) -> bool:
    """Tell whether both residuals are shared, and the gap is more than Nickell's bias.

    That is the share of the rows that absorbing would `cost`, times how far u responds
    to earlier e. Any control may drift with time, and the response is larger `in_time`.
    """
    feedback = _IN_TIME if in_time else _FEEDBACK
    gap, error, _ = table.hausman
    # A two-valued treatment shows little alone, and more in its products with e.
    return bool(
        (table.score.min() > _SOME or gap > _SURE * error) and gap > feedback * cost
    )


def moves_estimate(
    tables: Iterable[Anova], levels: Group, analysis: ResidualAnalysis
) -> bool:
    """Tell whether slopes or curves of some `levels` move the estimate much, in all.

    It need not pass Hausman's test. Unless the levels lie within clusters, no error
    allows for the gap, even where it is chance. A few levels are left to the learner.
    """
    gaps = [table.hausman for table in tables]
    few = analysis.n_groups(levels) <= most_levels(analysis.data.nobs)
    if few or not gaps or analysis.lies_in_clusters(levels):
        return False
    error = max(analysis.clustered_error, *(one.within for one in gaps))
    return sum(one.gap for one in gaps) > _MOVED * error


def can_absorb(group: Group, data: Dataset, needed: bool = True) -> bool:
    """Tell whether every treatment would still vary, beside the other effects.

    Unless the outcome has `needed` it, a group must not bring Nickell's bias either.
    """
    data = absorbing(group, data)
    if not needed and find_lags(data, lambda block: block.absorbed[-1]):
        return False
    targets = data.blocks.map(lambda block: block.targets)
    absorber = Absorber.of(data, np.empty(0, dtype=int))
    effects, before = absorber.fit(targets)

    def squares(values: Floats, regressors: Regressors) -> Floats:
        left = effects.remove(values.copy("F"), regressors)
        return (regressors.weighted(left.T) * left.T).sum(axis=1)

    left = targets.map(squares, absorber.regressors).reduce(lambda sums: sums)
    left = left / absorber.weight
    spare = 1 - len(data.template.absorbed[-1].levels) / data.nobs
    return bool((left > least_within_share(data) * spare * before)[1:].all())
