"""Find the groups to absorb: a control's values, pairs of them, and slopes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orthoreg._typing import Floats
from orthoreg.crossfit.absorb import Absorber
from orthoreg.crossfit.beside import label_dummies
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.dynamics import find_lags
from orthoreg.crossfit.fixed_effects import Regressors
from orthoreg.crossfit.group_search.anova import Anova, critical_score
from orthoreg.crossfit.group_search.candidates import Candidate, SearchOptions, crossed
from orthoreg.crossfit.group_search.cells import crossings
from orthoreg.crossfit.group_search.residuals import (
    RESIDUALS,
    ResidualAnalysis,
    least_within_share,
    with_residuals,
)
from orthoreg.crossfit.groups import (
    Group,
    GroupFactor,
    GroupingVariable,
    absorbing,
    is_nested,
    most_levels,
)
from orthoreg.design import Design

_SLOPE_ROWS = 6  # to a level, which can then spare one for a slope


@dataclass(frozen=True)
class Confounder:
    """A group to absorb, and the evidence in words."""

    group: Group
    reason: str
    score: float = np.inf

    @classmethod
    def sharing(cls, group: Group, what: str = "their residuals") -> "Confounder":
        """Name a group for `what` its rows share."""
        return cls(group, f"Rows with the same {group.name} shared {what}")


def confounders(analysis: ResidualAnalysis, allowed: SearchOptions) -> list[Confounder]:
    """Find the groups to absorb before the next fit."""
    # What a learner has half fitted would mislead the finer tests, so it goes first.
    if groups := _shared_residuals(analysis):
        return [Confounder.sharing(group) for group in groups]
    analysis = analysis.wider
    cells, others = _cells(analysis, allowed)
    # A cycle in a store's code would only stand in for the stores.
    wholes = [_sources(one.group) for one in others if not one.group.spans_time]
    found = [
        *_passed_over(analysis, allowed),
        *(one for one in cells if _sources(one.group) not in wholes),
        *(_slopes(analysis) if allowed.slopes else ()),
    ]
    best = _clearest(found, analysis.data)
    return [*(unit for one in best for unit in _owners(one, analysis)), *best]


def ruled_out(analysis: ResidualAnalysis, allowed: SearchOptions) -> list[Confounder]:
    """Find a group that seems to confound, but that only the formula may absorb."""
    return _clearest(_cells(analysis.wider, allowed)[1], analysis.data)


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
        if can_absorb(one.group, data, needed=not one.group.slope):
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


def _confounds(table: Anova, analysis: ResidualAnalysis, bar: float) -> bool:
    """Apply Hausman's test: would absorbing move the estimate by over an error?"""
    gap, error = table.hausman
    # A few groups cannot show that a gap is no accident, and cost little to absorb.
    few = table.n_groups <= most_levels(analysis.data.nobs)
    return gap > max(bar * error * (not few), analysis.largest_error)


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
            table.score[0] > bar and _confounds(table, analysis, bar)
        ):
            yield Confounder.sharing(group, "a confounder")


def _cells(
    analysis: ResidualAnalysis, allowed: SearchOptions
) -> tuple[list[Confounder], list[Confounder]]:
    """List the cells that confound: those that may be absorbed, and the rest."""
    tested = [*crossings(analysis)]
    tested += [(one,) for one in analysis.candidates if not one.nominal]
    terms = analysis.rows.names.control_terms
    # C() in a modifier, or in a model without absorb(), only marks a label.
    fixed = {x.name for x in terms if x.name.startswith("C(") and not x.modifier}
    bar, free, rest = critical_score(2 * len(tested)), [], []
    for members in tested:
        table = analysis.analyse(group := crossed(members), analysis.assigned_by)
        shared = _evidence(table, group.spans_time) > bar
        if shared and _confounds(table, analysis, bar):
            found = Confounder.sharing(group, "a confounder")
            found = replace(found, score=table.score.max())
            if _may_absorb(members, table, fixed if allowed.additive else ()):
                free.append(found)
            else:
                rest.append(found)
    return free, rest


def _evidence(table: Anova, in_time: bool) -> float:
    """Give the score that counts. A learner may have half fitted either residual.

    In time, u alone is just a treatment that lasts. If that responds to earlier
    outcomes, absorbing would bring Nickell's bias.
    """
    return float(table.score[1] if in_time else table.score.max())


def _may_absorb(
    members: Sequence[Candidate], table: Anova, fixed: Collection[str]
) -> bool:
    """Tell whether absorbing some cells would keep the formula's meaning.

    absorb() and C() ask for effects that add up, though each level may have its own
    calendar. Spans of time that hold most of the treatment's variation would leave
    only the first response to its changes.
    """
    if crossed(members).spans_time:
        return bool(table.correlation[0] < 0.5)
    if any(x.variable.part for x in members):
        return True
    return all(x.control and x.nominal and x.name not in fixed for x in members)


def _times(analysis: ResidualAnalysis) -> set[str]:
    return {one.name for one in analysis.candidates if one.periods}


def _numbers(analysis: ResidualAnalysis) -> dict[int, str]:
    """Name the columns of the controls that could have a slope for each level."""
    rows = analysis.rows
    labelled = {factor.name for factor in rows.categories}
    # Each unit's own trend would stand in for a treatment that it adopts.
    times = _times(analysis) if any(rows.names.discrete) else set()
    return {
        term.start: term.name
        for term in rows.names.control_terms
        if term.stop - term.start == 1
        and term.start < rows.dense.shape[1]
        and term.name not in labelled | times
    }


def sloped_label(analysis: ResidualAnalysis, known: Collection[str]) -> str | None:
    """Find a further absorbed label by which many slopes differ, each a little.

    It is no cluster. The folds hold those out whole, and a unit's own trend would hide
    that its rows depend on each other.
    """
    data, columns = analysis.data, np.array(list(_numbers(analysis)), dtype=int)
    for factor in analysis.effects if len(columns) else ():
        if factor.name in known or not label_dummies(data, [factor.name]):
            continue
        if any(is_nested(factor.codes, way.codes) for way in analysis.rows.clusters):
            continue
        of_treatment, of_outcome = analysis.all_slopes(factor, columns)
        if of_outcome > critical_score(len(analysis.effects)) and of_treatment > 1:
            return factor.name
    return None


def _slopes(analysis: ResidualAnalysis) -> Iterator[Confounder]:
    """Yield the controls whose slopes differ by absorbed level."""
    rows, terms = analysis.rows, _numbers(analysis)
    factors = [
        factor
        for factor in analysis.effects
        if analysis.data.nobs >= _SLOPE_ROWS * len(factor.levels) and terms
    ]
    bar = critical_score(2 * len(terms) * len(factors))
    for factor in factors:
        by = Group((GroupingVariable(factor.name, factor.name),))
        by = factor.group if isinstance(factor, GroupFactor) else by
        columns = np.setdiff1d(list(terms), [x.source for x in by.variables if x.part])
        for j, table in analysis.slopes(factor, columns.astype(int)):
            slope = GroupingVariable(terms[j], j, origin=float(rows.dense[:, j].mean()))
            group = replace(by, slope=slope)
            shared = _evidence(table, terms[j] in _times(analysis)) > bar
            new = group.name not in rows.names.absorbed
            if shared and new and _confounds(table, analysis, bar):
                text = f"The slope in {slope.name} differed by {factor.name}"
                yield Confounder(group, text, table.score.max())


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
