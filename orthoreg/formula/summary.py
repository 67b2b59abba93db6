"""What a frame shows about the coding, in a form that can be merged across frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.design import Factor
from orthoreg.errors import DataError
from orthoreg.formula.columns import Kind, distinct, locate
from orthoreg.formula.evaluate import counts
from orthoreg.formula.expressions import Categorical
from orthoreg.formula.roles import Roles, factors_of
from orthoreg.formula.rows import Rows


@dataclass(frozen=True)
class Seen:
    """What one factor has shown."""

    kind: Kind
    width: int = 1  # columns, of a numeric factor
    levels: pd.Index | None = None  # of a categorical one, in no set order
    counts: Ints | None = None
    order: pd.Index | None = None  # the categories of a pandas categorical
    marked: Categorical | None = None


@dataclass(frozen=True)
class Summary:
    """All that the coding depends on."""

    nobs: int
    factors: dict[str, Seen]
    largest_weight: float = 0.0

    def merge(self, other: "Summary") -> "Summary":
        """Give the summary of both frames together."""
        if not (self.nobs and other.nobs):
            return self if self.nobs else other
        factors = {n: _merge(n, s, other.factors[n]) for n, s in self.factors.items()}
        largest = max(self.largest_weight, other.largest_weight)
        return Summary(self.nobs + other.nobs, factors, largest)


def summarize(rows: Rows, roles: Roles) -> Summary:
    """Record each factor's kind, and the levels of the categorical ones."""
    if not len(rows.table):
        return Summary(0, {})
    factors = {}
    number = Seen("number")
    for name in replace(roles, absorbed=()).factors:
        source = rows.source(name)
        plain = source is not None and source.kind == "number"
        factors[name] = number if plain else _see(rows, name, False)
    for name in factors_of(roles.absorbed):
        factors[absorbed_key(name)] = _see(rows, name, True)
    nobs = len(rows.table) if rows.frequencies is None else int(rows.frequencies.sum())
    return Summary(nobs, factors, 0.0 if rows.weights is None else rows.weights.max())


def absorbed_key(name: str) -> str:
    """Name a factor's use as a fixed effect, where even a number is a label."""
    return f"absorb({name})"


def labels(rows: Rows, name: str) -> Factor:
    """Give a factor's values as labels."""
    column = rows.values(name).column
    if column.values.ndim > 1:
        raise DataError(f"{name} gives several columns, and so cannot be a category.")
    return distinct(column, name)


def _see(rows: Rows, name: str, as_labels: bool) -> Seen:
    values = rows.values(name)
    column = values.column
    if column.kind in ("number", "time") and not (values.marked or as_labels):
        return Seen(
            column.kind, column.values.shape[1] if column.values.ndim > 1 else 1
        )
    found = labels(rows, name)
    order = column.values.categories if column.kind == "category" else None
    return Seen(column.kind, 1, found.levels, counts(found), order, values.marked)


def _merge(name: str, first: Seen, second: Seen) -> Seen:
    kinds = {first.kind, second.kind}
    if first.levels is None and second.levels is None and len(kinds) == 1:
        return first
    if (
        first.levels is None
        or second.levels is None
        or (len(kinds) > 1 and "category" not in kinds)
    ):
        raise DataError(
            f"{name} is of the kind {first.kind} in some rows and {second.kind} in "
            "others. Give it one dtype throughout."
        )
    assert first.counts is not None and second.counts is not None
    at = locate(second.levels, first.levels)
    total = first.counts.copy()
    total[at[at >= 0]] += second.counts[at >= 0]
    same = first.order is not None and first.order.equals(second.order)
    return replace(
        first,
        levels=append(first.levels, second.levels[at < 0]),
        counts=np.concatenate([total, second.counts[at < 0]]),
        order=first.order if same else None,
    )


def append(levels: pd.Index, new: pd.Index) -> pd.Index:
    """Add levels, and leave the old ones as they are: 1 does not become 1.0."""
    if not len(new):
        return levels
    if new.dtype == levels.dtype != object:
        return levels.append(new)
    if levels.dtype.kind == "i" and new.dtype.kind == "f" and (new % 1 == 0).all():
        return levels.append(new.astype(np.int64))
    return pd.Index([*levels, *new], dtype=object, tupleize_cols=False)


def few_values(columns: Floats, known: Sequence[Floats] = ()) -> list[Floats]:
    """Give up to three distinct values per column, counting those `known` already.

    A treatment is discrete if, over all frames, there are two.
    """
    found = []
    for j, column in enumerate(columns.T):
        values = np.unique(column[:64])
        if len(values) < 3:
            values = np.union1d(values, column[~np.isin(column, values)])
        found.append(np.union1d(values[:3], known[j] if known else [])[:3])
    return found
