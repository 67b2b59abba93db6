"""A family and its link: their derivatives, and the range in which they are safe."""

from dataclasses import dataclass

import numpy as np
from statsmodels.genmod.families import Binomial, Family, links

from orthoreg._typing import Floats
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design
from orthoreg.errors import DataError

_TINY = 1e-10  # a mean this far below the average is as good as zero
_WIDEST_OFFSET = 36.0  # the least exposure is then lost in the rounding of the largest


def second_derivative(link: links.Link, eta: Floats) -> Floats:
    """Give μ″, by central differences."""
    h = 1e-5 * (np.abs(eta) if isinstance(link, links.Power) else 1.0)
    return (link.inverse_deriv(eta + h) - link.inverse_deriv(eta - h)) / (2 * h)


def kappa(family: Family, eta: Floats) -> Floats:
    """Give κ = d log(μ′ / Var(μ)) / dη, which is zero for a canonical link."""
    link, variance = family.link, family.variance
    mean, slope = link.inverse(eta), link.inverse_deriv(eta)
    room = np.minimum(mean, 1 - mean) if isinstance(family, Binomial) else mean
    h = 1e-5 * room
    rise = (variance(mean + h) - variance(mean - h)) / (2 * h)
    return second_derivative(link, eta) / slope - slope * rise / variance(mean)


@dataclass(frozen=True)
class IndexRange:
    """The values of the index η at which a family's mean can be computed."""

    family: Family
    average: float  # of the outcome
    limits: Floats
    plausible: Floats  # narrower, as no mean is far above the largest outcome
    unit: float  # a change in the index that moves the mean by about its own size

    @classmethod
    def of(cls, family: Family, average: float, largest: float) -> "IndexRange":
        """Set the limits from the outcome's `average` and `largest` value."""
        tops, unit = [1 - _TINY] * 2, 1.0
        if not isinstance(family, Binomial):
            tops = [largest / _TINY, 1.5 * largest]
            unit = abs(average / family.link.inverse_deriv(family.link(average)))
        wide, narrow = (np.sort(family.link(np.r_[_TINY * average, x])) for x in tops)
        return cls(family, average, wide, narrow, float(unit))

    def eta(self, block: Design, index: Floats) -> Floats:
        """Give η within its limits, from the index less the offset."""
        return np.clip(index + block.row_offsets, *self.limits)

    def deviance(self, block: Design, eta: Floats) -> float:
        """Sum the rows' deviances."""
        mean = self.family.link.inverse(eta)
        if (mean > 0.1 * self.average / _TINY).any():  # as past an inverse link's pole
            return np.inf
        return float(self.family.deviance(block.outcome, mean, block.row_weights))

    def is_left(self, eta: Floats) -> bool:
        """Tell whether a mean leaves its range, which only some links allow."""
        slope = self.family.link.inverse_deriv(eta[np.isin(eta, self.limits)])
        size = 1.0 if isinstance(self.family, Binomial) else self.average / self.unit
        return bool((np.abs(slope) > 1e-6 * size).any())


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
