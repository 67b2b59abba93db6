"""What the stateful transforms learn from all partitions, exactly as in memory.

A transform that needs only moments and quantiles leaves the rows where they are. Any
other has its arguments gathered on one worker.
"""

import operator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.distributed.tasks import dask, each, merged
from orthoreg.errors import DataError, FormulaError
from orthoreg.formula import transforms
from orthoreg.formula.evaluate import pending_arguments
from orthoreg.formula.rows import BoundFormula
from orthoreg.formula.transforms import Distribution, State, Transform

_CUTS = 2**13  # per round; five rounds tell any two floats apart


class _Call(NamedTuple):
    """A transform's arguments on one partition."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    nobs: int
    counts: Floats | None  # how many rows each stands for


class _Sorted(NamedTuple):
    """The finite values of a call's one column, and its other arguments."""

    values: Floats
    counts: Floats | None
    options: tuple[Any, dict[str, Any]]


def with_states(bound: BoundFormula, partitions: list[Any]) -> BoundFormula:
    """Learn the stateful transforms: one pass for each level of nesting."""
    while pending := [
        name for name, e in bound.expressions.items() if len(e.states) < len(e.calls)
    ]:
        held = dask.persist(*each(partial(_calls, bound, pending), partitions))
        expressions = dict(bound.expressions)
        for name in pending:
            expression = expressions[name]
            function = expression.calls[len(expression.states)][0]
            calls = each(operator.methodcaller("get", name), held)
            try:
                expressions[name] = expression.with_state(_state(function, calls))
            except DataError as error:
                raise DataError(f"{name} {error}") from None
            except (TypeError, ValueError) as error:
                raise FormulaError(f"Cannot evaluate {name}: {error}.") from error
        bound = replace(bound, expressions=expressions)
    return bound


def _calls(
    bound: BoundFormula, pending: list[str], frame: pd.DataFrame
) -> dict[str, _Call | _Sorted]:
    """Evaluate the arguments of each pending call that has rows here."""
    table = bound.complete_rows(bound.read(frame))[0]
    known = {name: e for name, e in bound.expressions.items() if name not in pending}
    ready = replace(bound, expressions=known)
    fewer = replace(table, columns={x: table.columns[x] for x in ready.variables})
    table = replace(table, rows=ready.select(fewer).table.rows)
    found: dict[str, _Call | _Sorted] = {}
    for name in pending:
        expression = bound.expressions[name]
        own = table.without(table.any_gaps(expression.needed))
        if len(own):
            call = _Call(
                *pending_arguments(expression, own), len(own), bound.counts(own)
            )
            function = expression.calls[len(expression.states)][0]
            found[name] = (
                _sorted(call) if function in transforms.FROM_DISTRIBUTION else call
            )
    return found


def _sorted(call: _Call) -> _Call | _Sorted:
    x, options, keywords = transforms.first_argument(call.args, call.kwargs)
    if np.ndim(x) > 1:
        return call
    x, counts = transforms.finite_rows(transforms.as_numbers(x), call.counts)
    if counts is None:
        return _Sorted(np.sort(x), None, (options, keywords))
    order = np.argsort(x)
    return _Sorted(x[order], counts[order], (options, keywords))


def _state(function: Transform, calls: list[Any]) -> State:
    if not (described := [x for x in dask.compute(*each(_describe, calls)) if x]):
        return dask.delayed(partial(_gathered, function))(calls).compute()
    counts, means, squares, lows, highs = np.transpose([one[0] for one in described])
    options, keywords = described[0][1]
    if any(repr(one[1]) != repr((options, keywords)) for one in described):
        raise DataError("has options that depend on the rows. Give them as numbers.")
    mean, ends = np.average(means, weights=counts), np.array([lows.min(), highs.max()])
    whole = Distribution(
        count=int(counts.sum()),
        mean=np.asarray(mean),
        squares=np.asarray(squares.sum() + counts @ (means - mean) ** 2),
        ends=ends,
        at_ranks=partial(_order_statistics, calls, ends),
    )
    return transforms.FROM_DISTRIBUTION[function](whole, *options, **keywords)


def _describe(part: _Call | _Sorted | None) -> Any:
    if not (isinstance(part, _Sorted) and len(part.values)):
        return None
    x = Distribution.of(part.values, part.counts)
    return [x.count, x.mean, x.squares, *x.ends], part.options


def _gathered(function: Transform, parts: list[Any]) -> State:
    """Join the arguments that have a value per row, and learn from them all."""
    if not (calls := [part for part in parts if isinstance(part, _Call)]):
        raise DataError("has no row with a finite value.")

    def joined(*values: Any) -> Any:
        if isinstance(values[0], pd.Series | pd.DataFrame):
            return pd.concat(values, ignore_index=True)
        if [np.shape(x)[:1] for x in values] == [(call.nobs,) for call in calls]:
            return np.concatenate(values)
        if len(set(map(repr, values))) > 1:
            raise DataError(
                "has options that depend on the rows. Give them as numbers."
            )
        return values[0]

    args = map(joined, *(call.args for call in calls))
    kwargs = {x: joined(*(call.kwargs[x] for call in calls)) for x in calls[0].kwargs}
    counts = joined(*(call.counts for call in calls))
    return transforms.learn(function, counts, *args, **kwargs)


def _order_statistics(parts: list[Any], ends: Floats, ranks: Ints) -> Floats:
    """Find the values at `ranks` by counting rows below ever closer cuts."""
    start, stop = _reorder(ends.view(np.int64)).tolist()
    lows, width = [start] * len(ranks), stop - start + 1
    while width > 1 and len(ranks):
        width = -(-width // _CUTS)
        keys = [
            [min(low + width * i - 1, stop) for i in range(1, _CUTS + 1)]
            for low in lows
        ]
        cuts = _reorder(np.array(keys, dtype=np.int64)).view(float)
        counts = merged(each(partial(_count, cuts), parts), operator.add).compute()
        passed = (counts <= ranks[:, None]).sum(axis=1).tolist()
        lows = [low + width * n for low, n in zip(lows, passed, strict=True)]
    return _reorder(np.array(lows, dtype=np.int64)).view(float)


def _count(cuts: Floats, part: _Sorted | None) -> Any:
    """Count a partition's rows at or below each cut."""
    if part is None:
        return 0
    below = np.searchsorted(part.values, cuts, side="right")
    return below if part.counts is None else np.r_[0, part.counts.cumsum()][below]


def _reorder(bits: Ints) -> Ints:
    """Map floats' bits to integers in the same order, and back."""
    return np.where(bits < 0, bits ^ np.int64(2**63 - 1), bits)
