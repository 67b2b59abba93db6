"""Newton's method with step halving, which every iteratively reweighted fit runs on.

A fit says what its point is, and how one weighted least squares leads on from it. The
point can be anything: coefficients, an index in blocks of rows, or a record of both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from statsmodels.genmod.families import Family

from orthoreg._typing import Floats

Point = TypeVar("Point")
_ROUNDING = 1e-12  # a loss may rise by this share of itself


@dataclass(frozen=True)
class NewtonStep(Generic[Point]):
    """A step from a point.

    Attributes
    ----------
    to : callable
        Gives the point at a length along the step, where the whole step is 1.
    last : bool
        The step is so short that it is taken whole, and the fit has then converged.
    slope : callable, optional
        The loss's derivative at a length, for a loss that has no value of its own.
    """

    to: Callable[[float], Point]
    last: bool = False
    slope: Callable[[float], float] | None = None


def newton(
    point: Point,
    propose: Callable[[Point], NewtonStep[Point] | None],
    limit: int,
    loss: Callable[[Point], float] | None = None,
    halvings: int = 30,
) -> tuple[Point, bool]:
    """Take up to `limit` steps; give the last point, and whether the fit converged.

    `propose` gives the step from a point, or None if the point is close enough. A step
    is halved while it raises the `loss`, or while its `slope` shows that it overshoots.
    A point that no shorter step improves is the minimum, as far as can be told.
    """
    for _ in range(limit):
        step = propose(point)
        if step is None:
            return point, True
        if step.last:
            return step.to(1.0), True
        if step.slope is not None:
            point = step.to(_length_by_slope(step.slope))
        elif loss is None:
            point = step.to(1.0)
        else:
            ceiling = (now := loss(point)) + _ROUNDING * abs(now)
            trials = (step.to(0.5**i) for i in range(halvings + 1))
            lower = next((x for x in trials if loss(x) <= ceiling), None)
            if lower is None:
                return point, True
            point = lower
    return point, False


def _length_by_slope(slope: Callable[[float], float]) -> float:
    """Halve until the loss rises at most half as fast as it fell at the start."""
    steepest, length = 0.5 * abs(slope(0.0)), 1.0
    while not slope(length) <= steepest and length > 1e-30:  # NaN is too far, too
        length /= 2
    return length


def linearise(family: Family, outcome: Floats, index: Floats) -> tuple[Floats, Floats]:
    """Give the working residuals (y − μ) / μ′ and weights μ′² / Var(μ) at an index.

    The weighted regression of these residuals on the terms is Fisher's scoring step.
    """
    mean, slope = family.link.inverse(index), family.link.inverse_deriv(index)
    return (outcome - mean) / slope, slope**2 / family.variance(mean)
