"""A noise's law as points and chances, so that its means are exact sums."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError

_MIN_SAMPLE = 10
_STEP, _REACH = 1 / 16, 5.0  # of the tanh-sinh rule, whose tails then reach 1e-100


@dataclass(frozen=True)
class Law:
    """A noise with mean zero."""

    points: Floats
    chances: Floats
    nobs: int | None = None  # if it is a sample
    error: float = 0.0  # the relative error of its variance

    @property
    def spread(self) -> float:
        """The standard deviation."""
        return float(np.sqrt(self.chances @ self.points**2))


def exponential() -> Law:
    """Give a skewed law of variance one, on few points."""
    points, chances = special.roots_laguerre(8)
    return Law(points - 1, chances)


def read(noise: Any, argument: str) -> Law:
    """Centre a sample or a scipy distribution, or refuse it."""
    wanted = (
        f"{argument} needs one column of {_MIN_SAMPLE} or more finite numbers that "
        "vary, or a distribution with a finite variance, such as scipy.stats.expon()."
    )
    nobs, variance = None, None
    try:
        if hasattr(noise, "ppf"):
            variance = float(noise.var())
            points, chances = (_atoms if hasattr(noise, "pmf") else _nodes)(noise)
        else:
            values = np.squeeze(np.asarray(noise, dtype=float))
            nobs = values.size if values.ndim == 1 else 0
            points, chances = np.unique(values, return_counts=True)
    except (TypeError, ValueError) as error:
        raise OrthoregError(wanted) from error
    usable = nobs >= _MIN_SAMPLE if nobs is not None else 0 < (variance or 0) < np.inf
    if not (usable and len(points) > 1 and np.isfinite(points).all()):
        raise OrthoregError(wanted)
    chances = chances / chances.sum()
    points = points - chances @ points
    gap = 0.0 if variance is None else abs(chances @ points**2 / variance - 1)
    return Law(points, chances, nobs, gap)


def _atoms(law: Any) -> tuple[Floats, Floats]:
    family = getattr(law, "dist", law)
    if hasattr(family, "xk"):
        return family.xk.astype(float), family.pk
    low, high = law.ppf([1e-15, 1 - 1e-15])
    points = np.arange(low, high + 1)
    return points, law.pmf(points)


def _nodes(law: Any) -> tuple[Floats, Floats]:
    """Integrate over each half's quantiles, which may be singular at either end."""
    t = np.arange(-3.0, _REACH, _STEP)
    tail = special.expit(-np.pi * np.sinh(t))
    chances = np.tile(np.cosh(t) * tail * special.expit(np.pi * np.sinh(t)), 2)
    with np.errstate(all="ignore"):
        points = np.concatenate([law.ppf(tail / 2), law.isf(tail / 2)])
    # Some distributions cannot invert so far into their tails.
    keep = np.isfinite(points)
    return points[keep], chances[keep]
