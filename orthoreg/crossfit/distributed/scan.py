"""The first pass: the coding of all rows, and where each partition starts."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.distributed.states import with_states
from orthoreg.crossfit.distributed.tasks import dask, each, merged, unsupported
from orthoreg.errors import DataError
from orthoreg.formula import diagnose
from orthoreg.formula.build import limit_copies, uncollapsed_size
from orthoreg.formula.coding import Observed, observe
from orthoreg.formula.columns import append, locate, sort_order
from orthoreg.formula.encoder import Encoder, few_values, learn_encoder
from orthoreg.formula.evaluate import is_rowwise
from orthoreg.formula.influence import Tails, influence_notes, merge_tails, tails_of
from orthoreg.formula.leakage import check_leakage, tested_rows
from orthoreg.formula.rows import (
    BoundFormula,
    Dropped,
    check_dropped,
    dropped_notes,
    source_notes,
)
from orthoreg.notes import Note

_MAX_NOTES = 10  # each partition may word the same fault in its own way


@dataclass(frozen=True)
class Scan:
    """All that later passes need to treat a partition as part of the whole."""

    encoder: Encoder
    sizes: tuple[int, ...]  # rows kept, by partition
    clusters: pd.Index | None  # sorted labels
    n_missing: int
    notes: tuple[Note, ...]


@dataclass(frozen=True)
class _Seen:
    observed: Observed
    sizes: tuple[int, ...]
    dropped: Dropped
    clusters: pd.Index | None
    notes: tuple[Note, ...]
    tails: dict[str, Tails]
    sample: pd.DataFrame  # rows for the check of leakage

    def merge(self, other: "_Seen") -> "_Seen":
        return _Seen(
            self.observed.merge(other.observed),
            self.sizes + other.sizes,
            self.dropped + other.dropped,
            union(self.clusters, other.clusters),
            tuple(dict.fromkeys(self.notes + other.notes))[:_MAX_NOTES],
            merge_tails(self.tails, other.tails),
            _sample_of_both(self.sample, other.sample),
        )


def _sample_of_both(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    if first.empty or second.empty:
        return second if first.empty else first
    # A partition's own gaps or categories must not decide a column's type.
    differ = {x: object for x in first if first[x].dtype != second[x].dtype}
    both = pd.concat([first.astype(differ), second.astype(differ)], ignore_index=True)
    return both.iloc[tested_rows(len(both))]


def union(first: pd.Index | None, second: pd.Index | None) -> pd.Index | None:
    """Merge two sets of labels, in sorted order."""
    if first is None or second is None:
        return second if first is None else first
    both = append(first, second[locate(second, first) < 0])
    return both.take(sort_order(both))


def scan(
    bound: BoundFormula, partitions: list[Any], has_level_path: bool = False
) -> Scan:
    """Learn the coding, and count the rows."""
    for expression in bound.expressions.values():
        if expression.lagged:
            raise _reads_other_rows(expression.name)
    if bound.freq_weights is not None and bound.rows_per_copy == 1:
        given, rows, widths = zip(
            *dask.compute(*each(partial(_size, bound), partitions)), strict=True
        )
        bound = limit_copies(bound, sum(given), sum(rows), max(widths))
    bound = with_states(bound, partitions)
    seen = merged(
        each(partial(_see, bound), partitions, range(len(partitions))), _Seen.merge
    ).compute()
    dropped = seen.observed.nobs, seen.dropped
    check_dropped(bound, *dropped)
    encoder, notes = learn_encoder(bound, seen.observed, has_level_path)
    notes = [*dropped_notes(*dropped), *notes, *seen.notes]
    notes += influence_notes(seen.tails, bound)
    if seen.clusters is not None:
        notes += diagnose.label_notes(bound.clusters[0], seen.clusters)

    largest = partitions[int(np.argmax(seen.sizes))]
    found = each(partial(_census, encoder), [largest])[0].compute()
    values = found.values
    if found.cells or any(len(distinct) < 3 for distinct in values):
        census = dask.compute(*each(partial(_census, encoder), partitions))
        encoder = reduce(Encoder.with_cells, (one.cells for one in census), encoder)
        columns = zip(*(one.values for one in census), strict=True)
        values = [np.unique(np.concatenate(column)) for column in columns]
    encoder = encoder.with_discrete(values)
    check_leakage(encoder.encode(seen.sample), encoder)
    notes = [*bound.notes, *notes]
    return Scan(encoder, seen.sizes, seen.clusters, seen.dropped.missing, tuple(notes))


def _reads_other_rows(name: str) -> Exception:
    return unsupported(
        f"{name}, which depends on other rows than its own,",
        "Compute it as a column first, or use center() or standardize().",
    )


def _size(bound: BoundFormula, frame: pd.DataFrame) -> tuple[int, float, int]:
    return uncollapsed_size(bound, bound.read(frame))


def _see(bound: BoundFormula, frame: pd.DataFrame, number: int) -> _Seen:
    try:
        rows = bound.select(frame)
    except DataError as error:  # its counts are not the whole frame's
        raise DataError(f"In partition {number}, {error}") from None
    for name, values in rows.computed.items():
        table = rows.table
        table = table if values.missing is None else table.without(values.missing)
        if len(table) and not is_rowwise(
            bound.expressions[name], table, values.present()
        ):
            raise _reads_other_rows(name)
    kept, notes = len(rows.table), []
    if kept:
        notes = source_notes(rows)
    return _Seen(
        observe(rows, bound),
        (kept,),
        rows.dropped,
        rows.clusters[0].levels if rows.clusters and kept else None,
        tuple(notes),
        tails_of(rows, bound) if kept else {},
        frame.iloc[np.unique(rows.table.positions[tested_rows(kept)])],
    )


@dataclass(frozen=True)
class _Census:
    """A partition's cells of crossed factors, and its few-valued treatments."""

    cells: dict[Any, Ints]
    values: list[Floats]


def _census(encoder: Encoder, frame: pd.DataFrame) -> _Census:
    rows = encoder.select(frame)
    cells = encoder.cells_of(rows)
    design = encoder.with_cells(cells).assemble(rows, controls=False)
    return _Census(cells, few_values(design.treatment))
