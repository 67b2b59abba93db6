"""Find the crossings of labels, codes and calendars whose cells confound.

A pair can confound though neither member shows anything alone, as when each product has
its own season. So pairs are listed by their sizes, and not by their members' evidence.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product

from orthoreg.crossfit.group_search.anova import critical_score
from orthoreg.crossfit.group_search.candidates import Candidate, SearchOptions, crossed
from orthoreg.crossfit.group_search.confounder import (
    Confounder,
    confounds,
)
from orthoreg.crossfit.group_search.residuals import SHORT_RUN, ResidualAnalysis
from orthoreg.crossfit.groups import Group

_Members = tuple[Candidate, ...]
_IN_PAIRS, _WITH_CALENDARS, _IN_CELLS = 6, 3, 5  # variables
_CELL_ROWS = 4  # on average, where more than two variables are crossed


def confounded_cells(
    analysis: ResidualAnalysis, allowed: SearchOptions
) -> tuple[list[Confounder], list[Confounder]]:
    """List the cells that confound: those that may be absorbed, and the rest."""
    tested = _crossings(analysis)
    tested += [(one,) for one in analysis.candidates if not one.nominal]
    terms = analysis.rows.names.control_terms
    # C() in a modifier, or in a model without absorb(), only marks a label.
    fixed = {x.name for x in terms if x.name.startswith("C(") and not x.modifier}
    fixed = fixed if allowed.takes_absorb else set()
    bar = critical_score(2 * len(tested))
    free: list[Confounder] = []
    rest: list[Confounder] = []
    for members in tested:
        table = analysis.analyse(group := crossed(members), analysis.assigned_by)
        # A learner may have half fitted either residual. In time, one alone just lasts.
        shared = table.score.min() if group.spans_time else table.score.max()
        # Calendars and measurements are many, and must not blunt the labels' own test.
        plain = all(x.nominal and not x.variable.part for x in members)
        of_gap = critical_score(2) if plain else bar
        if shared <= bar or not confounds(table, analysis, of_gap):
            continue
        found = Confounder.sharing(group, "a confounder")
        found = replace(found, score=table.score.max())
        if group.spans_time:
            absorbable = _is_season(group, analysis)
        else:
            absorbable = _may_cross(members, fixed)
        (free if absorbable else rest).append(found)
    return free, rest


def _is_season(group: Group, analysis: ResidualAnalysis) -> bool:
    """Tell whether cells share both residuals from one year to another.

    Other spans of time are not absorbed. An effect that lags, or a treatment that
    responds to earlier outcomes, looks like them, and would get Nickell's bias.
    """
    spans = [x for x in group.variables if Group((x,)).spans_time]
    if any(x.part == "run" for x in spans):
        return False
    years = analysis.codes(Group((replace(spans[0], part="year"),)))
    return bool(analysis.analyse(group, years).score.min() > critical_score(1))


def _may_cross(members: Sequence[Candidate], fixed: Collection[str]) -> bool:
    """Tell whether absorbing some cells would keep the formula's meaning.

    Effects in absorb(), and `fixed` ones, add up. Yet each level may have its own
    calendar, as it may have its own slope.
    """
    if any(x.variable.part for x in members):
        return True
    return all(x.control and x.nominal and x.name not in fixed for x in members)


def _crossings(analysis: ResidualAnalysis) -> list[_Members]:
    """List the pairs, and then the cells of more controls, that are worth a test."""
    pairs = {frozenset(both): both for both in (*_pairs(analysis), *analysis.pairs())}
    held = [x for x in pairs.values() if all(_is_held(one, analysis) for one in x)]
    return [*held, *_of_many(analysis)]


def _is_held(one: Candidate, analysis: ResidualAnalysis) -> bool:
    """Tell whether the formula holds a variable constant, and does not just name it."""
    return one.control or one.variable.source in analysis.rows.names.absorbed


def _pairs(analysis: ResidualAnalysis) -> Iterator[_Members]:
    """Cross the variables with most values, whose products no learner could fit."""
    every = [one for one in analysis.all_candidates if one.nominal]
    counts = {x: analysis.n_groups(x.group) for x in every if not x.variable.part}
    ranked = sorted(counts, key=lambda one: -counts[one])
    own = [x for x in ranked if 2 * counts[x] <= analysis.rows.nobs][:_IN_PAIRS]
    times = {x.variable.source for x in ranked[:_WITH_CALENDARS]}
    parts = [
        x
        for x in every
        if x.variable.part and (x.variable.zone or x.variable.source in times)
    ]
    of_dates = [one for one in parts if one.variable.zone]
    parts += [
        Candidate(x.runs(SHORT_RUN), control=True, nominal=True)
        for x in ranked[:_WITH_CALENDARS]
        if x.group.columns and x.periods >= 2 * SHORT_RUN
    ]
    for both in (
        *combinations(own, 2),
        *product(own[:_WITH_CALENDARS], parts),
        *combinations(of_dates, 2),
    ):
        finest = max(analysis.n_groups(one.group) for one in both)
        if finest < analysis.n_groups(crossed(both)) < analysis.rows.nobs:
            yield both


def _of_many(analysis: ResidualAnalysis) -> Iterator[_Members]:
    """Yield three or more controls whose values make cells of a few rows each.

    The learner multiplies few dummies at a time, so labels are taken first.
    """
    own = [x for x in analysis.candidates if x.control and x.nominal]
    counts = {x: analysis.n_groups(x.group) for x in own if not x.variable.part}
    taken: _Members = ()
    for one in sorted(counts, key=lambda x: (counts[x] <= 2, counts[x])):
        count = analysis.n_groups(crossed((*taken, one)))
        if _CELL_ROWS * count <= analysis.rows.nobs and (counts[one] > 2 or taken[1:]):
            taken += (one,)
            if len(taken) > 2:
                yield taken
        if len(taken) == _IN_CELLS:
            break
