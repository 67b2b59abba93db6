"""Stateful transforms, with what they learned kept in plain fields."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import patsy

from orthoreg._typing import Floats
from orthoreg.errors import DataError
from orthoreg.formula.columns import clean
from orthoreg.saved import Foreign, record


@record("center")
@dataclass(frozen=True)
class Center:
    """The state of ``center()``."""

    mean: Floats

    def apply(self, clip: bool, x: Any) -> Floats:
        """Subtract the mean."""
        return as_numbers(x) - self.mean


@record("standardize")
@dataclass(frozen=True)
class Standardize:
    """The state of ``standardize()`` and ``scale()``."""

    count: int
    mean: Floats
    squares: Floats  # the sum of squared deviations from the mean

    def apply(
        self,
        clip: bool,
        x: Any,
        center: bool = True,
        rescale: bool = True,
        ddof: int = 0,
    ) -> Floats:
        """Subtract the mean and divide by the standard deviation."""
        deviation = np.sqrt(self.squares / (self.count - ddof)) if rescale else 1.0
        # A constant column stays constant.
        deviation = np.where(deviation > 0, deviation, 1.0)
        return (as_numbers(x) - (self.mean if center else 0.0)) / deviation


@record("spline")
@dataclass(frozen=True)
class Spline:
    """The state of ``bs()``."""

    lower: float
    upper: float
    knots: Floats  # the inner ones
    degree: int
    include_intercept: bool

    def apply(self, clip: bool, x: Any, *_: Any, **__: Any) -> Floats:
        """Evaluate the basis; rows that are not finite stay so."""
        x = as_numbers(x).reshape(len(x))
        finite = np.isfinite(x)
        outside = finite & ((x < self.lower) | (x > self.upper))
        if outside.any() and not clip:
            raise DataError(
                f"covers {self.lower:g} to {self.upper:g}, and {outside.sum():,} rows "
                f"lie outside, such as {x[outside][0]:g}. Fit with a wider "
                "lower_bound= and upper_bound=, or with cr(), which extrapolates."
            )
        basis = patsy.bs(
            np.where(finite, x, self.lower).clip(self.lower, self.upper),
            knots=self.knots,
            degree=self.degree,
            include_intercept=self.include_intercept,
            lower_bound=self.lower,
            upper_bound=self.upper,
        )
        basis[~finite] = x[~finite, None]
        return basis


@record("cubic_spline")
@dataclass(frozen=True)
class CubicSpline:
    """The state of ``cr()`` and ``cc()``."""

    knots: Floats  # with the two bounds
    cyclic: bool
    constraints: Floats | None

    def apply(self, clip: bool, x: Any, *_: Any, **__: Any) -> Any:
        """Evaluate the basis."""
        basis = (patsy.cc if self.cyclic else patsy.cr)(
            as_numbers(x),
            knots=self.knots[1:-1],
            lower_bound=self.knots[0],
            upper_bound=self.knots[-1],
            constraints=self.constraints,
        )
        return pd.DataFrame(basis, x.index) if isinstance(x, pd.Series) else basis


@record("tensor_product")
@dataclass(frozen=True)
class TensorProduct:
    """The state of ``te()``."""

    constraints: Floats | None

    def apply(self, clip: bool, *bases: Any, **_: Any) -> Any:
        """Multiply the bases row by row."""
        return patsy.te(*map(_untimed, bases), constraints=self.constraints)


@record("memorized")
@dataclass(frozen=True)
class Memorized:
    """The attributes of a caller's own stateful transform."""

    function: Foreign
    attributes: dict[str, Any]

    def apply(self, clip: bool, *args: Any, **kwargs: Any) -> Any:
        """Rebuild the transform and call it."""
        transform = self.function.value.__patsy_stateful_transform__()
        vars(transform).update(self.attributes)
        return transform.transform(*map(_untimed, args), **kwargs)


State: TypeAlias = (
    Center | Standardize | Spline | CubicSpline | TensorProduct | Memorized
)


def learn_state(function: str | Foreign, *args: Any, **kwargs: Any) -> State:
    """Learn a transform's state from all the rows at once."""
    if isinstance(function, Foreign):
        transform = function.value.__patsy_stateful_transform__()
        transform.memorize_chunk(*map(_untimed, args), **kwargs)
        transform.memorize_finish()
        return Memorized(function, dict(vars(transform)))
    if function == "bs":
        return _learn_spline(*args, **kwargs)
    if function in ("cr", "cc"):
        return _learn_cubic_spline(function == "cc", *args, **kwargs)
    if function == "te":
        return _constrained(TensorProduct(None), kwargs.get("constraints"), *args)
    x = _usable(args[0] if args else kwargs["x"])
    mean = np.asarray(x.mean(axis=0))
    if function == "center":
        return Center(mean)
    return Standardize(len(x), mean, np.asarray(((x - mean) ** 2).sum(axis=0)))


def knot_probabilities(df: int, degree: int, include_intercept: bool) -> Floats:
    """Give the quantiles at which ``bs()`` puts its inner knots."""
    count = df - degree - bool(include_intercept)
    if not 0 <= count <= 1000:
        least = df - count
        raise ValueError(f"df must be from {least} to {least + 1000} at this degree")
    return np.linspace(0, 1, count + 2)[1:-1]


def _learn_spline(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Spline:
    x = _usable(x)
    if df is not None:
        probabilities = knot_probabilities(df, degree, include_intercept)
        if knots is None:
            knots = np.percentile(x, 100 * probabilities)
        elif len(knots) != len(probabilities):
            raise ValueError(f"df={df} implies {len(probabilities)} knots")
    elif knots is None:
        raise ValueError("bs() needs df= or knots=")
    lower = float(x.min() if lower_bound is None else lower_bound)
    upper = float(x.max() if upper_bound is None else upper_bound)
    return Spline(lower, upper, np.array(knots, float), degree, include_intercept)


def _learn_cubic_spline(
    cyclic: bool,
    x: Any,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: Any = None,
) -> State:
    """Place the knots as patsy does, at quantiles of the distinct values."""
    x = _usable(x)
    lower = float(x.min() if lower_bound is None else lower_bound)
    upper = float(x.max() if upper_bound is None else upper_bound)
    if knots is None and df is not None:
        lost = 0 if constraints is None else len(np.atleast_2d(constraints))
        inside = np.unique(x[(lower <= x) & (x <= upper)])
        if not len(inside):
            raise ValueError("no value lies between lower_bound and upper_bound")
        places = np.linspace(0, 100, max(df + lost + cyclic, 0))[1:-1]
        knots = np.percentile(inside, places)
    # patsy refuses options that contradict each other.
    (patsy.cc if cyclic else patsy.cr)(x[:1], df, knots, lower, upper, constraints)
    free = CubicSpline(np.r_[lower, np.unique(knots), upper], cyclic, None)
    return _constrained(free, constraints, x)


def _constrained(
    free: CubicSpline | TensorProduct, constraints: Any, *args: Any
) -> State:
    if constraints is None:
        return free
    if isinstance(constraints, str) and constraints == "center":
        constraints = _usable(free.apply(False, *args)).mean(axis=0)
    return replace(free, constraints=np.atleast_2d(np.asarray(constraints, float)))


def as_numbers(x: Any) -> Floats:
    """Give a transform's argument as floats, dates as days."""
    values = np.asarray(_untimed(x))
    if values.dtype == object and any(isinstance(value, str) for value in values.flat):
        raise TypeError("it needs numbers")
    return values.astype(float, copy=False)


def _untimed(x: Any) -> Any:
    if isinstance(x, pd.Series) and x.dtype.kind not in "fiub":
        column = clean(x, x.name)
        if column.kind == "time":
            return column.numbers()
    return x


def _usable(x: Any) -> Floats:
    """Keep the finite rows, so that an error can count the others."""
    values = as_numbers(x)
    finite = np.isfinite(values.reshape(len(values), -1)).all(axis=1)
    if not finite.any():
        raise ValueError("its argument is nowhere finite")
    return values[finite]
