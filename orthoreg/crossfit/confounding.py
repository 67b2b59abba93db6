"""Find the groups to absorb: a control's values, pairs of them, and slopes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orthoreg._typing import Floats
from orthoreg.crossfit.absorb import Absorber
from orthoreg.crossfit.anova import Anova, critical_score
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.dynamics import holds_own_past
from orthoreg.crossfit.fixed_effects import Regressors
from orthoreg.crossfit.groups import (
    Group,
    GroupFactor,
    Key,
    absorbing,
    most_levels,
)
from orthoreg.crossfit.remedy import LEVEL, Remedy, Scope, shares_left
from orthoreg.crossfit.survey import RESIDUALS, Survey, is_nested, with_residuals
from orthoreg.design import Design

_SLOPE_ROWS = 6  # to a level, which can then spare one for a slope


def confounding(survey: Survey, scope: Scope) -> list[Remedy]:
    """Find groups to absorb, the clearest first, and each net of those before it."""
    found: list[Group] = []
    keys, net = (one.key for one in survey.keys if one.control and one.nominal), survey
    groups = [Group((x,)) for x in keys if x.name not in survey.rows.names.absorbed]
    bar = critical_score(LEVEL, 2 * len(groups))
    while groups:
        tables = zip(groups, net.analyse_all(groups), strict=True)
        scores = {group: x.score for group, x in tables if x.score.max() > bar}
        groups = sorted(scores, key=lambda group: -round(scores[group].max(), 6))
        while groups and not can_absorb(
            groups[0], net.data, scores[groups[0]][1] > bar
        ):
            del groups[0]
        if groups:
            best, *groups = groups
            codes = survey.codes(best)
            found = [x for x in found if not is_nested(codes, survey.codes(x))] + [best]
            net = Survey(_net_of(best, net.data), net.keys) if groups else net
    if found:  # what a learner half fitted would mislead the finer tests
        return list(map(absorbed_for_sharing, found))
    for remedy in (
        *_passed_over(survey, scope),
        *_confounded_pairs(survey),
        *(_slopes(survey) if scope.slopes else ()),
    ):
        if can_absorb(remedy.group, survey.data, needed=not remedy.group.slope):
            return [remedy]
    return []


def absorbed_for_sharing(group: Group) -> Remedy:
    """Ask to absorb a group whose rows share their residuals."""
    text = f"Rows with the same {group.name} shared their residuals"
    return Remedy(group, text, absorb=True)


def _confounder(group: Group) -> Remedy:
    text = f"Rows with the same {group.name} shared a confounder"
    return Remedy(group, text, absorb=True)


def _confounds(table: Anova, survey: Survey, bar: float) -> bool:
    """Tell whether absorbing would move the estimate clearly, and by over an error."""
    gap, error = table.hausman
    # A few groups cannot show that a gap is no accident, and cost little to absorb.
    few = table.n_groups <= most_levels(survey.data.nobs)
    return gap > max(bar * error * (not few), survey.largest_error)


def _passed_over(survey: Survey, scope: Scope) -> Iterator[Remedy]:
    """Yield the clusters that confound, so that naming them cannot bring a bias."""
    names = set(scope.passed_over).difference(survey.rows.names.absorbed)
    groups = [Group((one.key,)) for one in survey.keys if one.key.name in names]
    for group in groups:
        table, bar = survey.analyse(group), critical_score(LEVEL, len(groups))
        if table.score[0] > bar and _confounds(table, survey, bar):
            yield _confounder(group)


def _confounded_pairs(survey: Survey) -> Iterator[Remedy]:
    """Yield the pairs of controls within which the effect is not what it is across."""
    pairs = [
        Group((a.key, b.key))
        for a, b in survey.pairs()
        # C(x) asks for fixed effects, which add up.
        if all(x.control and not x.key.name.startswith("C(") for x in (a, b))
    ]
    bar = critical_score(LEVEL, 2 * len(pairs))
    for pair in pairs:
        table = survey.analyse(pair, survey.assigned_by)
        if table.score[0] > bar and _confounds(table, survey, bar):
            yield _confounder(pair)


def _slopes(survey: Survey) -> Iterator[Remedy]:
    """Yield the controls whose slopes differ by absorbed level, the clearest first."""
    rows, found = survey.rows, []
    labelled = {factor.name for factor in rows.categories}
    # Each unit's own trend would stand in for a treatment that it adopts.
    times = {x.key.name for x in survey.keys if x.periods and any(rows.names.discrete)}
    terms = {
        term.start: term.name
        for term in rows.names.control_terms
        if term.stop - term.start == 1
        and term.start < rows.dense.shape[1]
        and term.name not in labelled | times
    }
    factors = [
        factor
        for factor in survey.effects
        if survey.data.nobs >= _SLOPE_ROWS * len(factor.levels) and terms
    ]
    bar = critical_score(LEVEL, 2 * len(terms) * len(factors))
    for factor in factors:
        keys: tuple[Key, ...] = (Key(factor.name, factor.name),)
        keys = factor.group.keys if isinstance(factor, GroupFactor) else keys
        columns = np.setdiff1d(list(terms), [x.source for x in keys if x.part])
        for j, table in survey.slopes(factor, columns.astype(int)):
            slope = Key(terms[j], j, origin=float(rows.dense[:, j].mean()))
            group = Group(keys, slope)
            matters = table.score.max() > bar and _confounds(table, survey, bar)
            if matters and group.name not in rows.names.absorbed:
                text = f"The slope in {slope.name} differed by {factor.name}"
                found.append((table.score.max(), Remedy(group, text, absorb=True)))
    yield from (remedy for _, remedy in sorted(found, key=lambda one: -one[0]))


def can_absorb(group: Group, data: Dataset, needed: bool = True) -> bool:
    """Tell whether every treatment would still vary, beside the other effects.

    Unless the outcome has `needed` it, a group must not bring Nickell's bias either.
    """
    data = absorbing(group, data)
    if not needed and holds_own_past(data, lambda block: block.absorbed[-1]):
        return False
    targets = data.blocks.map(lambda block: block.targets)
    absorber = Absorber.of(data, np.empty(0, dtype=int))
    effects, before = absorber.fit(targets)

    def squares(values: Floats, regressors: Regressors) -> Floats:
        left = effects.remove(values.copy("F"), regressors)
        return (regressors.weighted(left.T) * left.T).sum(axis=1)

    left = targets.map(squares, absorber.regressors).reduce(np.copy) / absorber.weight
    spare = 1 - len(data.template.absorbed[-1].levels) / data.nobs
    return bool((left > shares_left(data) * spare * before)[1:].all())


def _net_of(group: Group, data: Dataset) -> Dataset:
    """Absorb a group, and take it out of the residuals without fitting again."""
    data = absorbing(group, data)
    weighted = data.blocks.map(lambda b: replace(b, weights=b.columns[RESIDUALS][:, 2]))
    absorber = Absorber.of(replace(data, blocks=weighted), np.empty(0, dtype=int))
    left = absorber.demean(weighted.map(lambda b: b.columns[RESIDUALS][:, :2])).keep()
    cross = weighted.map(lambda b, x: (x[:, 0] * b.weights) @ x, left).reduce(np.copy)

    def netted(block: Design, values: Floats) -> Design:
        u, e = values.T
        e = e - u * cross[1] / max(cross[0], 1e-300)
        return with_residuals(block, np.c_[u, e, block.columns[RESIDUALS][:, 2]])

    return replace(data, blocks=data.blocks.map(netted, left))
