"""Assign rows to folds: at random, by cluster, in blocks of time, or as given."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.learners.layout import Layout
from orthoreg.learners.shuffle import derive, is_unseeded_splitter, permute

_ALLOWED = (
    "a count, one label per row, a scikit-learn splitter, or its (train, test) pairs"
)
MIN_PERIODS = 10  # for HAC errors
_GIVEN = "given folds"  # the labels' key in Design.columns


@dataclass(frozen=True)
class Split:
    """The rows, each with its subfold of one split into folds."""

    data: Dataset
    layout: Layout
    description: str  # at most 22 characters


@dataclass(frozen=True)
class FoldRule:
    """How to split the rows."""

    k: int | None  # None if the rows carry given labels
    seed: int
    n_rep: int
    in_time: bool = False  # the rows are in order, or their clusters are periods
    interleaved: bool = False  # and its folds are many short blocks

    def splits(self, data: Dataset) -> tuple[Split, ...]:
        """Split the rows once for each repeat."""
        return tuple(self._split(data, repeat) for repeat in range(self.n_rep))

    def _split(self, data: Dataset, repeat: int) -> Split:
        k, nobs, seed = self.k, data.nobs, self.seed
        if k is None:
            design = data.blocks.gather()
            layout, subfolds = _given(design, repeat, seed, self.in_time)
            how = f"{layout.k}, as given"
            return Split(_with_subfolds(data, lambda _: subfolds), layout, how)
        if k == 1:
            data = _with_subfolds(
                data, lambda block: np.zeros(block.nobs, dtype=np.int64)
            )
            return Split(data, Layout(1), "none")
        if nobs < k:
            raise DataError(f"{nobs:,} rows cannot fill {k:,} folds.")
        if self.in_time:
            return self._in_blocks(data, k, repeat)
        if data.template.clusters:
            return _by_cluster(data, k, seed, repeat)
        if data.template.frequencies is not None:
            dealt = partial(_deal_copies, k, derive(seed, repeat), nobs)
            return Split(_with_subfolds(data, dealt), Layout(k), f"{k}, stratified")
        if any(data.names.discrete):
            return Split(
                _by_stratum(data, k, seed, repeat), Layout(k), f"{k}, stratified"
            )
        data = _with_subfolds(
            data, lambda b: random_subfolds(k, seed, repeat, b.ranks, [nobs])
        )
        return Split(data, Layout(k), f"{k}, random")

    def _in_blocks(self, data: Dataset, k: int, repeat: int) -> Split:
        """Cut time into blocks. Each further repeat moves their ends."""
        count, n_subfolds = n_periods(data), Layout(k).n_subfolds
        if count < k:
            raise DataError(
                f"{count} periods cannot fill {k} folds. Use folds={count}."
            )
        shift = derive(self.seed, repeat) % count if repeat else 0
        length = max(min(round(count ** (1 / 3)), count // (2 * n_subfolds)), 1)

        def subfolds(block: Design) -> Ints:
            place = (period(block) + shift) % count
            if self.interleaved:
                return _deal(k, place // length)
            return place * n_subfolds // count

        how = f"in blocks of {length}" if self.interleaved else "contiguous"
        return Split(_with_subfolds(data, subfolds), Layout(k), f"{k}, {how}")


def n_periods(data: Dataset) -> int:
    """Count the periods of rows that are in time."""
    ways = data.template.clusters
    return len(ways[0].levels) if ways else data.nobs


def period(block: Design) -> Ints:
    """Give the period of each row that is in time."""
    return block.clusters[0].codes if block.clusters else block.ranks


def _with_subfolds(data: Dataset, subfolds: Any, *others: Any) -> Dataset:
    blocks = data.blocks.map(lambda b, *x: b.with_subfolds(subfolds(b, *x)), *others)
    return replace(data, blocks=blocks)


def random_subfolds(
    k: int,
    seed: int,
    repeat: int,
    ranks: Ints,
    counts: Sequence[int],
    stratum: int = 0,
    way: int = 0,
) -> Ints:
    """Give the subfolds of the rows or clusters with these `ranks` in their `stratum`.

    `counts` are the strata's sizes in the whole data. Each stratum is shuffled and
    dealt to the folds in turn, from where the one before it stopped.
    """
    key = derive(seed, repeat, way, stratum)
    return _deal(
        k, permute(ranks, int(counts[stratum]), key) + int(sum(counts[:stratum]))
    )


def _deal(k: int, places: Ints) -> Ints:
    parts = Layout(k).parts
    turn = np.arange(k * parts)
    return (turn % k * parts + turn // k)[places % len(turn)]


def _deal_copies(k: int, key: int, nobs: int, block: Design) -> Ints:
    """Deal the copies of each counted row to the folds in turn, from a random one on.

    A copy stands for several observations. Shuffled copies would make the folds differ
    by far more than those observations would, and add noise that no error shows.
    """
    _, first, row = np.unique(block.positions, return_index=True, return_inverse=True)
    start = permute(block.ranks[first], nobs, key) - first
    return _deal(k, start[row] + np.arange(block.nobs))


def _strata(discrete: Floats, highest: Floats) -> Ints:
    """Number each row by its first discrete treatment that is on, or 0 for none."""
    on = discrete == highest
    return np.where(on.any(axis=1), on.argmax(axis=1) + 1, 0)


def _discrete(block: Design) -> Floats:
    return block.treatment[:, np.flatnonzero(block.names.discrete)]


def _by_stratum(data: Dataset, k: int, seed: int, repeat: int) -> Dataset:
    columns = data.blocks.map(_discrete).keep()
    highest = columns.reduce(lambda x: x.max(axis=0, initial=-np.inf), np.maximum)
    codes, size = columns.map(lambda x: _strata(x, highest)), len(highest) + 1
    counts = np.array(codes.reduce(lambda x: [np.bincount(x, minlength=size)]))
    totals = counts.sum(axis=0).tolist()

    def subfolds(block: Design, stratum: Ints, before: Ints) -> Ints:
        found = np.empty(block.nobs, dtype=np.int64)
        for level, start in enumerate(before):
            rows = np.flatnonzero(stratum == level)
            ranks = start + np.arange(len(rows))
            found[rows] = random_subfolds(k, seed, repeat, ranks, totals, level)
        return found

    return _with_subfolds(
        data, subfolds, codes, codes.beside(list(counts.cumsum(0) - counts))
    )


def _by_cluster(data: Dataset, k: int, seed: int, repeat: int) -> Split:
    clusters, of_cluster = data.template.clusters, []
    layout = Layout(k, len(clusters))
    for way, cluster in enumerate(clusters):
        if (count := len(cluster.levels)) < k:
            raise DataError(
                f"{cluster.name} has {count} clusters, fewer than the {k} folds. "
                f"Use folds={count}, or cluster at a finer level."
            )
        ranks = np.arange(count)
        of_cluster.append(random_subfolds(k, seed, repeat, ranks, [count], way=way))

    def subfolds(block: Design) -> Ints:
        each = [c[way.codes] for c, way in zip(of_cluster, block.clusters, strict=True)]
        return each[0] if len(each) == 1 else each[0] * k * layout.parts + each[1]

    data = _with_subfolds(data, subfolds)
    if layout.ways == 1:
        return Split(data, layout, f"{k}, by cluster")
    sizes = data.blocks.reduce(
        lambda b: np.bincount(b.subfolds, minlength=layout.n_subfolds)
    )
    if (layout.training @ sizes)[layout.fold_of[sizes > 0]].min() < 2:
        raise DataError(
            f"Some fold shares a {clusters[0].name} or a {clusters[1].name} with "
            "nearly every row, so nothing is left to train on. Cluster one way, or use "
            "more folds."
        )
    return Split(data, layout, f"{k} x {k}, two-way")


def is_count(value: Any) -> bool:
    """Tell whether a value is an integer, and not a boolean."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def labels_of_pairs(folds: Any) -> Any:
    """Turn (train, test) pairs into a label per row; give anything else as it is."""
    if isinstance(folds, Iterator):
        folds = list(folds)
    first = folds[0] if isinstance(folds, list | tuple) and folds else None
    if not isinstance(first, list | tuple):
        return folds
    try:
        pairs = [(_positions(train), _positions(test)) for train, test in folds]
        nobs = 1 + max(np.max([*train, *test]) for train, test in pairs)
    except (ValueError, TypeError):
        raise OrthoregError(f"folds must be {_ALLOWED}.") from None
    return _labels(pairs, nobs, "this list of pairs")


def _positions(rows: Any) -> Ints:
    rows = np.asarray(rows)
    if rows.ndim != 1:
        raise ValueError("not a list of rows")
    return (
        np.flatnonzero(rows) if rows.dtype == bool else rows.astype(int, casting="safe")
    )


def read_folds(
    folds: Any, data: Dataset, n_rep: int, seed: int, in_time: bool
) -> tuple[FoldRule, Dataset]:
    """Turn the `folds` option into a rule. Given labels go with the rows."""
    if in_time and (count := n_periods(data)) < min(MIN_PERIODS, data.nobs):
        raise OrthoregError(
            f"{data.template.clusters[0].name} has {count} periods, and HAC errors "
            f"need {MIN_PERIODS}. Leave out cov_type and cluster by the unit, or name "
            'a finer time as cov_kwds["time"].'
        )
    if is_count(folds) and folds >= 1:
        if n_rep > 1 and folds == 1:
            raise OrthoregError(
                f"n_rep={n_rep} would repeat the same folds: there is one. Use n_rep=1."
            )
        return FoldRule(int(folds), seed, n_rep, in_time), data
    if hasattr(folds, "split") and hasattr(folds, "get_n_splits"):
        states: list[int | None] = [None]
        if is_unseeded_splitter(folds):
            states = [derive(seed, repeat) % 2**32 for repeat in range(n_rep)]
        design = data.blocks.gather()
        labels = [_split(folds, design, state) for state in states]
    elif isinstance(folds, np.ndarray) and folds.shape == (data.nobs,):
        labels = [pd.factorize(folds, sort=True)[0]]
    else:
        raise OrthoregError(f"folds must be {_ALLOWED}, not {folds!r:.60}.")
    if len(labels) < n_rep:
        raise OrthoregError(
            f"n_rep={n_rep} would repeat the same fixed folds. Give folds as a "
            "count, or as a shuffling splitter without a random_state."
        )
    given = {_GIVEN: np.column_stack(labels)}
    blocks = data.blocks.map(lambda b: b.with_columns(**given))
    return FoldRule(None, seed, n_rep, in_time), replace(data, blocks=blocks)


def _split(splitter: Any, design: Design, state: int | None) -> Ints:
    kind = type(splitter)
    splitter = copy.deepcopy(splitter)
    if state is not None:
        splitter.random_state = state
    groups, levels = None, design.treatment[:, 0]
    # scikit-learn's own splitters warn about groups that they ignore.
    foreign = not kind.split.__module__.startswith("sklearn")
    if design.clusters and ("Group" in kind.__name__ or foreign):
        groups = design.clusters[0].codes
    if any(design.names.discrete):
        levels = _strata(_discrete(design), _discrete(design).max(axis=0))
    try:
        pairs = list(splitter.split(design.dense, levels, groups))
    except ValueError as error:
        raise OrthoregError(
            f"{kind.__name__} cannot split these rows: {error} It is given the "
            "treatment as y and the model's cluster as groups."
        ) from error
    return _labels(pairs, design.nobs, kind.__name__)


def _labels(pairs: Sequence[tuple[Ints, Ints]], nobs: int, name: str) -> Ints:
    labels, times = np.zeros(nobs, dtype=np.int64), np.zeros(nobs, dtype=np.int64)
    for fold, (_, test) in enumerate(pairs):
        labels[test] = fold
        np.add.at(times, test, 1)
    if wrong := int((times != 1).sum()):
        raise OrthoregError(
            f"Cross-fitting holds out each row exactly once, and {name} does not for "
            f"{wrong:,} rows. Use a splitter such as KFold; n_rep= repeats it, and "
            'cov_type="HAC" gives contiguous folds.'
        )
    for fold, (train, _) in enumerate(pairs):
        others = np.flatnonzero(labels != fold)
        if not np.array_equal(np.sort(np.arange(nobs)[train]), others):
            raise OrthoregError(
                f"Each fold is trained on all the other rows, and {name} asks for "
                "other training sets. Pass its test sets as labels to accept that."
            )
    return labels


def _given(
    design: Design, repeat: int, seed: int, in_time: bool
) -> tuple[Layout, Ints]:
    labels = np.unique(design.columns[_GIVEN][:, repeat], return_inverse=True)[1]
    layout = Layout(int(labels.max()) + 1)
    if layout.k < 2:
        raise OrthoregError("folds puts every row in one fold; at least 2 are needed.")
    if design.nobs - np.bincount(labels).max() < 2:
        raise DataError("One of the given folds leaves a single row to train on.")
    subfolds = labels * layout.parts
    for fold in range(layout.k if layout.parts > 1 else 0):
        rows = np.flatnonzero(labels == fold)
        unit = np.arange(len(rows))
        if design.clusters and np.ptp(codes := design.clusters[0].codes[rows]):
            unit = np.unique(codes, return_inverse=True)[1]
        count = int(unit.max()) + 1
        place = unit if in_time else permute(unit, count, derive(seed))
        subfolds[rows] += place * layout.parts // count
    return layout, subfolds
