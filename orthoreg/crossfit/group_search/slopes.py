"""Find the controls whose slopes differ by absorbed level."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from orthoreg.crossfit.beside import label_dummies
from orthoreg.crossfit.group_search.anova import Anova, critical_score
from orthoreg.crossfit.group_search.confounder import (
    Confounder,
    confounds,
    is_clear,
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
from orthoreg.learners.departures import inner_share

_SLOPE_ROWS = 6  # to a level, which can then spare one for a slope


def confounded_slopes(analysis: ResidualAnalysis) -> Iterator[Confounder]:
    """Yield the slopes by absorbed level that pass Hausman's test."""
    for _, tables, bar in _shared_slopes(analysis):
        for group, table in tables.items():
            # In time, u alone is a treatment that lasts. If it responds to earlier
            # outcomes, its own trends would bring Nickell's bias.
            shared = table.score[1] > bar or not _is_trend(group, analysis)
            if shared and confounds(table, analysis, bar):
                yield _sloped(group, table)


def unclustered_slopes(analysis: ResidualAnalysis) -> Iterator[Confounder]:
    """Yield the slopes that move the estimate together, by more than errors allow.

    Those of a mostly two-valued control are cells, and need Hausman's test as cells do.
    """
    for factor, tables, _ in _shared_slopes(analysis):
        size = analysis.data.nobs / len(factor.levels)
        both = [
            group
            for group, table in tables.items()
            if is_clear(table, 1 / size, _is_trend(group, analysis))
            and group.slope
            and inner_share(group.slope.values(analysis.rows)) > 0.5
        ]
        if moves_estimate([tables[x] for x in both], own_group(factor), analysis):
            both.sort(key=lambda group: -round(tables[group].hausman.gap, 9))
            yield from (_sloped(x, tables[x]) for x in both[: int(size / _SLOPE_ROWS)])


def _shared_slopes(
    analysis: ResidualAnalysis,
) -> Iterator[tuple[Factor, dict[Group, Anova], float]]:
    """Yield each factor with any of its slopes that differ, and the tests' bar.

    Bands get none. They are narrow, and a slope would run wild beyond them.
    """
    rows = analysis.rows
    factors = [
        factor
        for factor in analysis.effects
        if analysis.data.nobs >= _SLOPE_ROWS * len(factor.levels)
        and not own_group(factor).has_bands
    ]
    terms = analysis.numbers if factors else {}
    bar = critical_score(2 * len(terms) * len(factors))
    for factor in factors if terms else ():
        by, tables = own_group(factor), {}
        columns = np.setdiff1d(list(terms), [x.source for x in by.variables if x.part])
        for j, table in analysis.slopes(factor, columns.astype(int)):
            slope = GroupingVariable(terms[j], j, origin=float(rows.dense[:, j].mean()))
            group = replace(by, slope=slope)
            if table.score.max() > bar and group.name not in rows.names.absorbed:
                tables[group] = table
        yield factor, tables, bar


def _is_trend(group: Group, analysis: ResidualAnalysis) -> bool:
    assert group.slope is not None
    return any(one.name == group.slope.name for one in analysis.times)


def _sloped(group: Group, table: Anova) -> Confounder:
    assert group.slope is not None
    text = f"The slope in {group.slope.name} differed by {Group(group.variables).name}"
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
    columns = np.array(list(analysis.numbers) if analysis.effects else [], dtype=int)
    for factor in analysis.effects if len(columns) else ():
        if factor.name in known or not label_dummies(analysis.data, [factor.name]):
            continue
        if any(is_nested(factor.codes, way.codes) for way in analysis.rows.clusters):
            continue
        of_treatment, of_outcome = analysis.all_slopes(factor, columns)
        if of_outcome > critical_score(len(analysis.effects)) and of_treatment > 1:
            return factor.name
    return None
