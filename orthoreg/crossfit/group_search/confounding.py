"""Find the groups to absorb: a control's values, pairs of them, and slopes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orthoreg._typing import Floats
from orthoreg.crossfit.absorb import Absorber
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.group_search.anova import critical_score
from orthoreg.crossfit.group_search.bands import confounded_bands
from orthoreg.crossfit.group_search.candidates import SearchOptions
from orthoreg.crossfit.group_search.cells import confounded_cells
from orthoreg.crossfit.group_search.confounder import Confounder, can_absorb, confounds
from orthoreg.crossfit.group_search.residuals import (
    RESIDUALS,
    ResidualAnalysis,
    with_residuals,
)
from orthoreg.crossfit.group_search.slopes import confounded_slopes, unclustered_slopes
from orthoreg.crossfit.groups import (
    Group,
    absorbing,
    is_nested,
)
from orthoreg.design import Design


def confounders(analysis: ResidualAnalysis, allowed: SearchOptions) -> list[Confounder]:
    """Find the groups to absorb before the next fit."""
    # What a learner has half fitted would mislead the finer tests, so it goes first.
    if groups := _shared_residuals(analysis):
        return [Confounder.sharing(group) for group in groups]
    analysis = analysis.wider
    cells, others = confounded_cells(analysis, allowed)
    # A cycle in a store's code would only stand in for the stores.
    wholes = [_sources(one.group) for one in others if not one.group.spans_time]
    found = [
        *_passed_over(analysis, allowed),
        *(one for one in cells if _sources(one.group) not in wholes),
        *(confounded_slopes(analysis) if allowed.slopes else ()),
    ]
    best = _clearest(found, analysis.data)
    return [*(unit for one in best for unit in _owners(one, analysis)), *best]


def lesser_confounders(analysis: ResidualAnalysis) -> list[Confounder]:
    """Find slopes or curves by level, once all other groups and clusters are settled.

    Bands come last, as they would half fit a slope.
    """
    if not analysis.effects:
        return []
    analysis = analysis.wider
    data, slopes = analysis.data, list[Confounder]()
    for one in unclustered_slopes(analysis):
        if can_absorb(one.group, data, needed=False):
            data, slopes = absorbing(one.group, data), [*slopes, one]
    return slopes or _clearest(list(confounded_bands(analysis)), data)


def ruled_out(analysis: ResidualAnalysis, allowed: SearchOptions) -> list[Confounder]:
    """Find a group that seems to confound, but that only the formula may absorb."""
    return _clearest(confounded_cells(analysis.wider, allowed)[1], analysis.data)


def _sources(group: Group) -> set[object]:
    return {(variable.source, variable.level) for variable in group.variables}


def _owners(found: Confounder, analysis: ResidualAnalysis) -> Iterator[Confounder]:
    """Yield the unit that has its own calendar, for its effect in a new period."""
    variables = found.group.variables
    for variable in variables if any(x.part for x in variables) else ():
        unit = Group((variable,))
        if not (variable.part or analysis.is_absorbed(unit)):
            yield Confounder.sharing(unit, "a calendar")


def _clearest(found: list[Confounder], data: Dataset) -> list[Confounder]:
    """Give the one with most evidence, of those that can be absorbed.

    Cells come before slopes. Spans of time come last, as they half fit a trend.
    """

    def rank(one: Confounder) -> tuple[bool, bool, float]:
        return one.group.spans_time, bool(one.group.slope), -round(one.score, 6)

    for one in sorted(found, key=rank):
        optional = one.group.slope or one.group.spans_time or one.group.has_bands
        if can_absorb(one.group, data, needed=not optional):
            return [one]
    return []


def _shared_residuals(analysis: ResidualAnalysis) -> list[Group]:
    """Select forwards among the controls: the clearest, then the rest net of it."""
    groups = [
        one.group
        for one in analysis.candidates
        if one.control and one.nominal and one.name not in analysis.rows.names.absorbed
    ]
    bar, net = critical_score(2 * len(groups)), analysis
    found: list[Group] = []
    while groups:
        each = zip(groups, net.sharing(groups), strict=True)
        scores = {group: score for group, score in each if score.max() > bar}
        groups = sorted(scores, key=lambda group: -round(scores[group].max(), 6))
        while groups:
            best = groups.pop(0)
            if net.is_absorbed(best):  # the learner's own error, which would remain
                continue
            if can_absorb(best, net.data, needed=scores[best][1] > bar):
                codes = analysis.codes(best)  # finer groups replace coarser ones
                found = [x for x in found if not is_nested(codes, analysis.codes(x))]
                found.append(best)
                if groups:
                    net = ResidualAnalysis(
                        _net_of(best, net.data), net.candidates, set()
                    )
                break
    return found


def _passed_over(
    analysis: ResidualAnalysis, allowed: SearchOptions
) -> Iterator[Confounder]:
    """Yield the clusters that confound, so that naming them cannot bring a bias."""
    names = set(allowed.passed_over).difference(analysis.rows.names.absorbed)
    groups = [one.group for one in analysis.candidates if one.name in names]
    for group in groups:
        table, bar = analysis.analyse(group), critical_score(len(groups))
        # Movers tie the clusters together, so that Hausman's test cannot part them.
        if analysis.among_movers(group)[0] > bar or (
            table.score[0] > bar and confounds(table, analysis, bar)
        ):
            yield Confounder.sharing(group, "a confounder")


def _net_of(group: Group, data: Dataset) -> Dataset:
    """Absorb a group, and take it out of the residuals without fitting again."""
    data = absorbing(group, data)
    weighted = data.blocks.map(lambda b: replace(b, weights=b.columns[RESIDUALS][:, 2]))
    absorber = Absorber.of(replace(data, blocks=weighted), np.empty(0, dtype=int))
    left = absorber.demean(weighted.map(lambda b: b.columns[RESIDUALS][:, :2])).keep()
    products = weighted.map(lambda b, x: (x[:, 0] * b.weights) @ x, left)
    uu, ue = products.reduce(lambda sums: sums)

    def netted(block: Design, values: Floats) -> Design:
        u, e = values.T
        e = e - u * ue / max(uu, 1e-300)
        return with_residuals(block, np.c_[u, e, block.columns[RESIDUALS][:, 2]])

    return replace(data, blocks=data.blocks.map(netted, left))
