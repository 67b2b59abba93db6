"""Groups to which absorbed levels mostly keep, as workers keep to their firms.

A level's residuals sum to zero, so those who stay add nothing to a group's sum, and
much to the sum that chance would seem to give. Only the movers tell. Each one's rows in
a group count as one row, and different movers are independent.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.group_search.anova import Anova, powers
from orthoreg.crossfit.groups import Group, levels_of
from orthoreg.design import Design
from orthoreg.inference.covariance import pair, sum_by, sums_by


def masking_effect(codes: Ints, rows: Design) -> int | None:
    """Give the position of the absorbed effect that hides most of some groups.

    If two rows of a level share a group with the chance c, the χ² of G groups falls by
    c·G. That counts once it passes the standard deviation, √(2G).
    """
    chances = {
        j: _pairs(pair(codes, factor.codes)) / max(_pairs(factor.codes), 1)
        for j, factor in enumerate(rows.absorbed)
        if factor.slope is None
    }
    j = max(chances, key=chances.__getitem__, default=None)
    return j if j is not None and chances[j] ** 2 * (codes.max() + 1) > 2 else None


def _pairs(codes: Ints) -> int:
    counts = np.bincount(pd.factorize(codes)[0])
    return int(counts @ (counts - 1))


def movers_score(
    group: Group,
    effect: int,
    data: Dataset,
    scores: Callable[[Design], Floats],
) -> Floats:
    """Give the evidence, from all rows, that the movers in a group share `scores`."""
    keys = partial(_spells, group, effect, levels_of(group, data))
    [(spells, sums)] = sums_by(data.blocks, scores, keys)
    groups, levels = np.divmod(spells, 2**32)
    moves = np.bincount(levels)[levels] > 1
    if not moves.any():
        return np.zeros(2)
    return Anova(sum_by(groups[moves], powers(sums[moves]))[1]).score


def _spells(group: Group, effect: int, levels: pd.Index, block: Design) -> list[Ints]:
    codes = group.factor(levels, block).codes
    return [pair(codes, block.absorbed[effect].codes)]
