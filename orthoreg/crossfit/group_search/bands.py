"""Find the controls whose curves differ by absorbed level.

Each industry may have its own curve in size, and each state its own limit on income. No
learner could fit so many curves, so a level's rows are compared within narrow bands of
the control (Cochran 1968).
"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from orthoreg.crossfit.group_search.anova import Anova, critical_score
from orthoreg.crossfit.group_search.confounder import (
    Confounder,
    confounds,
    is_clear,
    moves_estimate,
)
from orthoreg.crossfit.group_search.residuals import ResidualAnalysis
from orthoreg.crossfit.group_search.slopes import own_group
from orthoreg.crossfit.groups import Group, GroupingVariable, is_nested, most_levels
from orthoreg.design import Factor

_FEWEST, _SPANS = 4, 4  # bands; and spans of time
_BAND_ROWS = 6  # of one level, on average
_PER_ERROR = 3  # bands, for each standard error by which they move the estimate
_OUTWARDS = 1.3  # times the cuts' normal scores, as a control's tails are long


def confounded_bands(analysis: ResidualAnalysis) -> Iterator[Confounder]:
    """Yield the cells of an absorbed level and a band of a control, that confound.

    A level of m rows is tested in √m bands.
    """
    terms = analysis.numbers
    bar = critical_score(2 * len(terms) * len(analysis.effects))
    for factor in analysis.effects:
        size = analysis.data.nobs / len(factor.levels)
        few = len(factor.levels) <= most_levels(analysis.data.nobs)
        if few or size < _FEWEST**2 or own_group(factor).has_bands:
            continue
        for j, name in terms.items():
            group = _banded(analysis, factor, j, size**0.5)
            new = group.name not in analysis.rows.names.absorbed
            if not (new and _promises(analysis, factor, group.variables[-1])):
                continue
            table = analysis.analyse(group)
            if table.score.max() <= bar or not is_clear(table, size**-0.5):
                continue
            moves = moves_estimate([table], own_group(factor), analysis)
            moves = moves or confounds(table, analysis, bar)
            if moves and _recurs(analysis, factor, group):
                group, bias = _narrowed(analysis, factor, j, table)
                text = f"The curve in {name} differed by {factor.name}"
                yield Confounder(group, text, table.score.max(), bias)


def _banded(analysis: ResidualAnalysis, factor: Factor, j: int, count: float) -> Group:
    """Cross a factor's levels with up to `count` bands of control j."""
    scores = special.ndtri(np.arange(1, int(count)) / int(count))
    shares = special.ndtr(_OUTWARDS * scores)
    values = np.sort(analysis.rows.dense[:, j])
    cuts = np.unique(values[(len(values) * shares).astype(int)])
    name = f"band of {analysis.numbers[j]}"
    band = GroupingVariable(name, j, part="band", cuts=tuple(cuts.tolist()))
    return Group((*own_group(factor).variables, band))


def _promises(
    analysis: ResidualAnalysis, factor: Factor, band: GroupingVariable
) -> bool:
    """Pass over the controls that have few values, or show nothing in an F test."""
    if (count := len(band.cuts) + 1) < _FEWEST:
        return False
    codes = factor.codes * np.int64(count) + band.values(analysis.rows).astype(int)
    sizes = np.bincount(codes, analysis.rows.frequencies)
    squares = [
        np.bincount(codes, x) ** 2 @ (1 / sizes.clip(1)) for x in analysis.scores.T
    ]
    df = max(int(np.count_nonzero(sizes)) - len(factor.levels), 0)
    return bool(max(squares) > df + 2 * np.sqrt(2 * df))


def _recurs(analysis: ResidualAnalysis, factor: Factor, group: Group) -> bool:
    """Tell whether cells mostly join distant times, and share residuals between them.

    The bands of a time, or of a slow control, would bring Nickell's bias.
    """
    cells = analysis.codes(group)
    for time in analysis.times:
        if is_nested(factor.codes, analysis.codes(time.group)):  # a level's own number
            continue
        values = time.group.values(analysis.rows)
        spans = np.quantile(values, np.arange(1, _SPANS) / _SPANS).searchsorted(values)
        sizes = np.bincount(cells), np.bincount(_SPANS * cells + spans)
        pairs, near = (x @ (x - 1) for x in sizes)
        if 2 * near > pairs:
            return False
        if analysis.analyse(group, spans).score.max() < critical_score(1):
            return False
    return True


def _narrowed(
    analysis: ResidualAnalysis, factor: Factor, j: int, table: Anova
) -> tuple[Group, float]:
    """Give as many bands as the bias needs, and `Confounder.bias`.

    Of a step's bias, k bands leave about one part in k. That is as much as they remove
    beyond half as many. Of a smooth curve's they leave less.
    """
    size = analysis.data.nobs / len(factor.levels)
    count = max(min(_PER_ERROR * table.hausman.errors, size / _BAND_ROWS), size**0.5)
    both = [_banded(analysis, factor, j, x) for x in (count, count / 2)]
    fine, coarse = (analysis.analyse(group).hausman for group in both)
    return both[0], max(fine.gap - coarse.gap, 0.0) / (fine.within + 1e-300)
