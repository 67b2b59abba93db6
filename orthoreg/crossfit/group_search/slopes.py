"""Find the controls whose slopes differ by absorbed level."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from orthoreg.crossfit.beside import label_dummies
from orthoreg.crossfit.group_search.anova import critical_score
from orthoreg.crossfit.group_search.confounder import Confounder, confounds
from orthoreg.crossfit.group_search.residuals import (
    ResidualAnalysis,
)
from orthoreg.crossfit.groups import (
    Group,
    GroupFactor,
    GroupingVariable,
    is_nested,
)

_SLOPE_ROWS = 6  # to a level, which can then spare one for a slope


def confounded_slopes(analysis: ResidualAnalysis) -> Iterator[Confounder]:
    """Yield the controls whose slopes differ by absorbed level."""
    rows, terms, times = analysis.rows, _numbers(analysis), _times(analysis)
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
            # In time, u alone is a treatment that lasts. If it responds to earlier
            # outcomes, its own trends would bring Nickell's bias.
            shared = (table.score[1] if terms[j] in times else table.score.max()) > bar
            new = group.name not in rows.names.absorbed
            if shared and new and confounds(table, analysis, bar):
                text = f"The slope in {slope.name} differed by {factor.name}"
                yield Confounder(group, text, table.score.max())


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


def _times(analysis: ResidualAnalysis) -> set[str]:
    return {one.name for one in analysis.candidates if one.periods}
