"""Slips in the data that the fit would follow without a sign."""

import numpy as np
from statsmodels.genmod.families import Binomial, Family, links

from orthoreg._typing import Floats
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design
from orthoreg.errors import DataError
from orthoreg.models.glm.irls import prior
from orthoreg.notes import Note

_WIDEST_OFFSET = 36.0  # the least exposure is then lost in the rounding of the largest
_GAP, _SHARE = 20.0, 0.1  # of a wild outcome: to the next largest, and of the total


def check_offset(data: Dataset, family: Family) -> None:
    """Refuse an exposure that was not logged."""
    if data.template.offset is None or not isinstance(family.link, links.Log):
        return

    def ends(block: Design) -> Floats:
        assert block.offset is not None
        return np.array([(s * block.offset).max(initial=-np.inf) for s in (-1, 1)])

    low, high = data.blocks.reduce(ends, lambda a, b: np.maximum(a, b)) * [-1, 1]
    if high - low > _WIDEST_OFFSET:
        raise DataError(
            f"The offset runs from {low:,.4g} to {high:,.4g}, which is too wide for a "
            "term that is added to the log of the mean. Give an exposure's log, as in "
            "offset(np.log(population))."
        )


def noting_wild_outcome(data: Dataset, family: Family) -> Dataset:
    """Warn of a largest outcome that dwarfs the others, as a code like 99999 does.

    The mean bends to meet it, so its residual, and the sandwich, can stay small.
    """
    if isinstance(family, Binomial):
        return data

    def largest(below: float) -> float:
        def of_block(block: Design) -> float:
            rows = (block.outcome < below) & (prior(block) > 0)
            return float(block.outcome.max(where=rows, initial=0.0))

        return data.blocks.reduce(of_block, max)

    top = largest(np.inf)
    if not 0 < _GAP * (second := largest(top)) < top:
        return data

    def sums(block: Design) -> Floats:
        amounts, wild = prior(block) * np.abs(block.outcome), block.outcome == top
        return np.array([wild.sum(), amounts @ wild, amounts.sum()])

    count, own, total = data.blocks.reduce(sums)
    if own < _SHARE * total:
        return data
    rows = "1 row" if count == 1 else f"{count:,.0f} rows"
    text = (
        f"{data.names.outcome} is {top:,.7g} in {rows}, and at most {second:,.7g} in "
        f"the others. That value is {own / total:.0%} of the total, and can decide the "
        "estimate. If it is an error or a code for a missing value, correct it or "
        "leave it out with subset=."
    )
    return data.noting(Note(text, warning=True))
