"""Stateful transforms, with what they learned kept in plain fields."""

from dataclasses import dataclass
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


@record("memorized")
@dataclass(frozen=True)
class Memorized:
    """The attributes of any other transform: ``cr``, ``cc``, ``te`` or a caller's."""

    function: str | Foreign  # its name, if it is patsy's
    attributes: dict[str, Any]

    def apply(self, clip: bool, *args: Any, **kwargs: Any) -> Any:
        """Rebuild the transform and call it."""
        transform = _instance(self.function)
        vars(transform).update(self.attributes)
        return transform.transform(*map(_untimed, args), **kwargs)


State: TypeAlias = Center | Standardize | Spline | Memorized


def learn_state(function: str | Foreign, *args: Any, **kwargs: Any) -> State:
    """Learn a transform's state from all the rows at once."""
    if function == "bs":
        return _learn_spline(*args, **kwargs)
    if function in ("center", "standardize", "scale"):
        x = _usable(args[0] if args else kwargs["x"])
        mean = np.asarray(x.mean(axis=0))
        if function == "center":
            return Center(mean)
        return Standardize(len(x), mean, np.asarray(((x - mean) ** 2).sum(axis=0)))
    transform = _instance(function)
    transform.memorize_chunk(*map(_untimed, args), **kwargs)
    transform.memorize_finish()
    return Memorized(function, dict(vars(transform)))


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


def _instance(function: str | Foreign) -> Any:
    found = getattr(patsy, function) if isinstance(function, str) else function.value
    return found.__patsy_stateful_transform__()
