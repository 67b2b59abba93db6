"""What the stateful transforms learn, as plain data.

patsy's own state is private and does not pickle. So a spline learns the keywords that
pin it down, as ``bs(x, df=5)`` learns its knots and bounds, and patsy computes the
basis from those. ``center()`` and ``standardize()`` learn moments, which add across
partitions. A caller's transform follows patsy's protocol, and learns its attributes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import patsy

from orthoreg._typing import Floats, Ints
from orthoreg.errors import DataError
from orthoreg.formula.columns import clean
from orthoreg.saved import Foreign

Transform: TypeAlias = str | Foreign  # one of patsy's by name, or a caller's
State: TypeAlias = dict[str, Any]
MAX_KNOTS = 1_000


@dataclass(frozen=True)
class Distribution:
    """The moments and order statistics of some finite values."""

    count: int
    mean: Floats
    squares: Floats  # the sum of squared deviations from the mean
    ends: Floats  # the least and the greatest
    at_ranks: Callable[[Ints], Floats]

    @classmethod
    def of(cls, x: Floats, counts: Floats | None) -> "Distribution":
        """Describe values that each occur `counts` times, or once."""

        def at_ranks(ranks: Ints) -> Floats:
            if counts is None:
                return np.sort(x, axis=None)[ranks]
            order = np.argsort(x, axis=None)
            places = np.cumsum(counts[order]).searchsorted(ranks, "right")
            return x.ravel()[order[places]]

        count = len(x) if counts is None else int(counts.sum())
        mean = np.asarray(np.average(x, 0, counts))
        squares = np.asarray(count * np.average((x - mean) ** 2, 0, counts))
        return cls(count, mean, squares, np.array([x.min(), x.max()]), at_ranks)

    def quantiles(self, probabilities: Floats) -> Floats:
        """Interpolate between order statistics, as ``np.quantile`` does."""
        places = probabilities * (self.count - 1)
        below = np.floor(places).astype(np.int64)
        ranks = np.concatenate([below, np.minimum(below + 1, self.count - 1)])
        low, high = np.split(self.at_ranks(ranks), 2)
        return low + (high - low) * (places - below)


def learn(
    function: Transform, counts: Floats | None, /, *args: Any, **kwargs: Any
) -> State:
    """Learn a call's state from all the rows, each of which occurs `counts` times."""
    if isinstance(function, Foreign):
        transform = function.value.__patsy_stateful_transform__()
        transform.memorize_chunk(*map(_untimed, args), **kwargs)
        transform.memorize_finish()
        return dict(vars(transform))
    if function == "te":
        return _constrained(function, {}, kwargs.get("constraints"), counts, *args)
    x, options, keywords = first_argument(args, kwargs)
    x, counts = finite_rows(as_numbers(x), counts)
    if not len(x):
        raise ValueError("its argument is nowhere finite")
    if function in FROM_DISTRIBUTION:
        learner = FROM_DISTRIBUTION[function]
        return learner(Distribution.of(x, counts), *options, **keywords)
    return _learn_cubic_spline(function, x, counts, *options, **keywords)


def apply(
    function: Transform, state: State, clip: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Make a stateful call; with `clip`, ``bs()`` moves values onto its boundary."""
    if isinstance(function, Foreign):
        transform = function.value.__patsy_stateful_transform__()
        vars(transform).update(state)
        return transform.transform(*map(_untimed, args), **kwargs)
    if function == "te":
        return patsy.te(*map(_untimed, args), **state)
    x, options, keywords = first_argument(args, kwargs)
    if function == "bs":
        return _b_spline(as_numbers(x).reshape(len(x)), state, clip)
    if function == "center":
        return as_numbers(x) - state["mean"]
    if function in ("standardize", "scale"):
        return _standardize(as_numbers(x), state, *options, **keywords)
    basis = getattr(patsy, function)(as_numbers(x), **state)
    return pd.DataFrame(basis, x.index) if isinstance(x, pd.Series) else basis


def first_argument(args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Split a call's arguments into x, the options after it, and the keywords."""
    keywords = dict(kwargs)
    return args[0] if args else keywords.pop("x"), args[1:], keywords


def outside(x: Floats, state: State) -> Any:
    """Mark the finite values beyond the boundary of a ``bs()``."""
    return np.isfinite(x) & ((x < state["lower_bound"]) | (x > state["upper_bound"]))


def as_numbers(x: Any) -> Floats:
    """Give a transform's argument as floats, dates as days."""
    values = np.asarray(_untimed(x))
    if values.dtype == object and any(isinstance(value, str) for value in values.flat):
        raise TypeError("it needs numbers")
    return values.astype(float, copy=False)


def finite_rows(x: Floats, counts: Floats | None) -> tuple[Floats, Floats | None]:
    """Keep the finite rows, so that an error can count the others later."""
    finite = np.isfinite(x.reshape(len(x), -1)).all(axis=1)
    return x[finite], None if counts is None else counts[finite]


def _untimed(x: Any) -> Any:
    if isinstance(x, pd.Series) and x.dtype.kind not in "fiub":
        column = clean(x, x.name)
        if column.kind == "time":
            return column.numbers()
    return x


def _learn_mean(x: Distribution) -> State:
    return {"mean": x.mean}


def _learn_moments(x: Distribution, *_: Any, **__: Any) -> State:
    return {"count": x.count, "mean": x.mean, "squares": x.squares}


def _standardize(
    x: Floats, state: State, center: bool = True, rescale: bool = True, ddof: int = 0
) -> Floats:
    deviation = np.sqrt(state["squares"] / (state["count"] - ddof)) if rescale else 1.0
    # A constant column stays constant.
    deviation = np.where(deviation > 0, deviation, 1.0)
    return (x - (state["mean"] if center else 0.0)) / deviation


def _learn_b_spline(
    x: Distribution,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> State:
    """Place the knots as patsy does, at quantiles of the values."""
    if knots is None and df is not None:
        least = degree + bool(include_intercept)
        if not least <= df <= least + MAX_KNOTS:
            raise ValueError(
                f"df must be from {least} to {least + MAX_KNOTS} at this degree"
            )
        knots = x.quantiles(np.linspace(0, 1, df - least + 2)[1:-1])
    state = {"degree": degree, "include_intercept": include_intercept}
    state |= _bounds(x.ends, lower_bound, upper_bound)
    # patsy refuses options that contradict each other.
    patsy.bs([state["lower_bound"]], df, knots, **state)
    return state | {"knots": np.array(knots, float)}


def _b_spline(x: Floats, state: State, clip: bool) -> Floats:
    """Evaluate the basis; rows that are not finite stay so."""
    lower, upper, finite = state["lower_bound"], state["upper_bound"], np.isfinite(x)
    if not clip and len(beyond := x[outside(x, state)]):
        raise DataError(
            f"covers {lower:g} to {upper:g}, and {len(beyond):,} rows lie outside, "
            f"such as {beyond[0]:g}. Fit with a wider lower_bound= and upper_bound=, "
            "or with cr(), which extrapolates."
        )
    basis = patsy.bs(np.where(finite, x, lower).clip(lower, upper), **state)
    basis[~finite] = x[~finite, None]
    return basis


def _learn_cubic_spline(
    function: str,
    x: Floats,
    counts: Floats | None,
    /,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: Any = None,
) -> State:
    """Place the knots as patsy does, at quantiles of the distinct values."""
    state = _bounds((x.min(), x.max()), lower_bound, upper_bound)
    if knots is None and df is not None:
        lost = 0 if constraints is None else len(np.atleast_2d(constraints))
        if not len(inside := np.unique(x[~outside(x, state)])):
            raise ValueError("no value lies between lower_bound and upper_bound")
        places = np.linspace(0, 100, max(df + lost + (function == "cc"), 0))[1:-1]
        knots = np.percentile(inside, places)
    # patsy refuses options that contradict each other.
    getattr(patsy, function)(x[:1], df, knots, **state, constraints=constraints)
    state["knots"] = np.unique(np.asarray(knots, float))
    return _constrained(function, state, constraints, counts, x)


def _bounds(ends: Any, lower: float | None, upper: float | None) -> State:
    return {
        "lower_bound": float(ends[0] if lower is None else lower),
        "upper_bound": float(ends[1] if upper is None else upper),
    }


def _constrained(
    function: str, free: State, constraints: Any, counts: Floats | None, *args: Any
) -> State:
    """Add linear constraints; "center" is the mean of the basis without any."""
    if constraints is None:
        return free
    if isinstance(constraints, str) and constraints == "center":
        basis = as_numbers(apply(function, free, False, *args))
        basis, counts = finite_rows(basis, counts)
        constraints = np.average(basis, 0, counts)
    return free | {"constraints": np.atleast_2d(np.asarray(constraints, float))}


FROM_DISTRIBUTION: dict[Transform, Callable[..., State]] = {
    "center": _learn_mean,
    "standardize": _learn_moments,
    "scale": _learn_moments,
    "bs": _learn_b_spline,
}
