"""Find the controls whose slopes differ by absorbed level."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from orthoreg.crossfit.beside import label_dummies
from orthoreg.crossfit.group_search.anova import Anova, critical_score
from orthoreg.crossfit.group_search.candidates import Candidate
from orthoreg.crossfit.group_search.confounder import (
    Confounder,
    confounds,
    in_both,
    moves_estimate,
)
from orthoreg.crossfit.group_search.residuals import (
    ResidualAnalysis,
)
from orthoreg.crossfit.groups import (
    Group,
    GroupFactor,
    GroupingVariable,
    is_nested,
)
from orthoreg.design import Factor

_SLOPE_ROWS = 6  # to a level, which can then spare one for a slope
_FILLED = 0.25  # the share of its periods that a unit has at the least


def confounded_slopes(analysis: ResidualAnalysis) -> Iterator[Confounder]:
    """Yield the slopes by absorbed level that pass Hausman's test."""
    for factor, tables, bar in _shared_slopes(analysis):
        timed = {one.variable.source for one in times(analysis, factor)}
        for j, table in tables.items():
            # In time, u alone is a treatment that lasts. If it responds to earlier
            # outcomes, its own trends would bring Nickell's bias.
            if (j not in timed or table.score[1] > bar) and confounds(
                table, analysis, bar
            ):
                yield _sloped(analysis, factor, j, table)


def unclustered_slopes(analysis: ResidualAnalysis) -> Iterator[Confounder]:
    """Yield the slopes that move the estimate together, by more than errors allow."""
    for factor, tables, _ in _shared_slopes(analysis):
        timed = {one.variable.source for one in times(analysis, factor)}
        both = [j for j in tables if j not in timed and in_both(tables[j])]
        if moves_estimate([tables[j] for j in both], own_group(factor), analysis):
            both.sort(key=lambda j: -round(tables[j].hausman.gap, 9))
            room = analysis.data.nobs // len(factor.levels) // _SLOPE_ROWS
            yield from (_sloped(analysis, factor, j, tables[j]) for j in both[:room])


def _shared_slopes(
    analysis: ResidualAnalysis,
) -> Iterator[tuple[Factor, dict[int, Anova], float]]:
    """Yield each factor with any controls whose slopes differ, and the tests' bar."""
    terms = analysis.numbers if analysis.effects else {}
    absorbed = analysis.rows.names.absorbed
    factors = [
        factor
        for factor in analysis.effects
        if analysis.data.nobs >= _SLOPE_ROWS * len(factor.levels) and terms
    ]
    bar = critical_score(2 * len(terms) * len(factors))
    for factor in factors:
        by = own_group(factor)
        parts = [x.source for x in by.variables if x.part and not x.cuts]
        columns = np.array([j for j in terms if j not in parts], dtype=int)
        tables = {
            j: table
            for j, table in analysis.slopes(factor, columns)
            if table.score.max() > bar and f"{by.name}[{terms[j]}]" not in absorbed
        }
        if tables:
            yield factor, tables, bar


def _sloped(
    analysis: ResidualAnalysis, factor: Factor, j: int, table: Anova
) -> Confounder:
    name, origin = analysis.numbers[j], float(analysis.rows.dense[:, j].mean())
    group = replace(own_group(factor), slope=GroupingVariable(name, j, origin=origin))
    text = f"The slope in {name} differed by {factor.name}"
    return Confounder(group, text, table.score.max())


def own_group(factor: Factor) -> Group:
    """Give the group whose levels are an absorbed factor's."""
    if isinstance(factor, GroupFactor):
        return factor.group
    return Group((GroupingVariable(factor.name, factor.name),))


def sloped_label(analysis: ResidualAnalysis, known: Collection[str]) -> str | None:
    """Find a further absorbed label by which many slopes differ, each a little.

    It is no cluster. The folds hold those out whole, and a unit's own trend would hide
    that its rows depend on each other.
    """
    for factor in analysis.effects:
        columns = np.array(list(analysis.numbers), dtype=int)
        shown = factor.name not in known and label_dummies(analysis.data, [factor.name])
        if not (shown and len(columns)):
            continue
        if any(is_nested(factor.codes, way.codes) for way in analysis.rows.clusters):
            continue
        of_treatment, of_outcome = analysis.all_slopes(factor, columns)
        if of_outcome > critical_score(len(analysis.effects)) and of_treatment > 1:
            return factor.name
    return None


def times(analysis: ResidualAnalysis, factor: Factor) -> list[Candidate]:
    """List the dates, and the numbers in whose steps a level's rows may follow.

    A floor area is a whole number too, but a level has few of those in its range.
    """

    def is_filled(one: Candidate) -> bool:
        ranks = np.unique(one.group.values(analysis.rows), return_inverse=True)[1]
        each = pd.Series(ranks).groupby(factor.codes)
        periods = each.max() - each.min() + 1
        return bool(each.nunique().sum() > _FILLED * periods.sum())

    possible = (one for one in analysis.candidates if one.periods)
    return [one for one in possible if one.variable.zone or is_filled(one)]
