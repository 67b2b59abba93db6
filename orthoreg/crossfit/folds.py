"""Assign rows to folds: at random, by cluster, in blocks, or as given."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.learners.layout import Layout
from orthoreg.learners.shuffle import derive, permute
from orthoreg.notes import Note

_ALLOWED = "a count of at least 2, one label per row, or a scikit-learn splitter"


@dataclass(frozen=True)
class Folds:
    """One split of the rows."""

    layout: Layout
    cells: Ints  # per row

    @property
    def labels(self) -> Ints:
        """Each row's fold."""
        return self.layout.fold_of_cell[self.cells]


def random_cells(
    k: int,
    seed: int,
    repeat: int,
    ranks: Ints,
    counts: Sequence[int],
    stratum: int = 0,
    way: int = 0,
) -> Ints:
    """Give the cells of the rows or clusters with these `ranks` in their `stratum`.

    `counts` are the strata's sizes in the whole data. Each stratum is shuffled and
    dealt to the folds in turn, from where the one before it stopped.
    """
    key = derive(seed, repeat, way, stratum)
    place = permute(ranks, int(counts[stratum]), key) + int(sum(counts[:stratum]))
    parts = Layout(k).parts
    turn = np.arange(k * parts)
    return (turn % k * parts + turn // k)[place % len(turn)]


def blocked_cells(k: int, ranks: Ints, count: int) -> Ints:
    """Give the cells of rows with these `ranks`, for contiguous folds."""
    return ranks * (k * Layout(k).parts) // count


def strata(discrete: Floats, highest: Floats) -> Ints:
    """Number each row by its first discrete treatment that is on, or 0 for none."""
    on = discrete == highest
    return np.where(on.any(axis=1), on.argmax(axis=1) + 1, 0)


def is_unseeded_splitter(value: Any) -> bool:
    """Tell whether `value` is a splitter that would shuffle differently each time."""
    unseeded = hasattr(value, "split") and getattr(value, "random_state", 0) is None
    return unseeded and bool(getattr(value, "shuffle", True))


def read_folds(
    folds: Any, design: Design, n_rep: int, seed: int
) -> int | tuple[Ints, ...]:
    """Turn the `folds` option into a count, or into labels for each repeat."""
    if isinstance(folds, Integral) and not isinstance(folds, bool) and int(folds) >= 2:
        return int(folds)
    if hasattr(folds, "split") and hasattr(folds, "get_n_splits"):
        if is_unseeded_splitter(folds):
            states = [derive(seed, repeat) % 2**32 for repeat in range(n_rep)]
            return tuple(_split(folds, design, state) for state in states)
        labels = _split(folds, design, None)
    else:
        labels = _read_labels(folds, design.nobs)
    if n_rep > 1:
        raise OrthoregError(
            f"n_rep={n_rep} would repeat the same fixed folds. Give folds as a "
            "count, or as a shuffling splitter without a random_state."
        )
    return (labels,)


def _read_labels(folds: Any, nobs: int) -> Ints:
    if not isinstance(folds, np.ndarray | pd.Series | pd.Index | list | tuple):
        raise OrthoregError(f"folds must be {_ALLOWED}, not {folds!r}.")
    try:
        values = np.asarray(folds)
    except ValueError:  # ragged, such as pairs of training and test rows
        raise OrthoregError(f"folds must be {_ALLOWED}.") from None
    if values.shape != (nobs,):
        raise OrthoregError(
            f"folds has shape {values.shape} for {nobs:,} rows. It must be {_ALLOWED}."
        )
    labels = pd.factorize(values, sort=True)[0]
    if missing := int((labels < 0).sum()):
        raise DataError(f"folds has no label for {missing:,} of the rows used.")
    return labels


def _split(splitter: Any, design: Design, state: int | None) -> Ints:
    name, nobs = type(splitter).__name__, design.nobs
    splitter = copy.deepcopy(splitter)
    if state is not None:
        splitter.random_state = state
    groups = None
    if design.clusters and _wants_groups(splitter):
        groups = design.clusters[0].codes
    levels = _strata(design) if any(design.names.discrete) else design.treatment[:, 0]
    try:
        splits = list(splitter.split(design.dense, levels, groups))
    except ValueError as error:
        raise OrthoregError(
            f"{name} cannot split these rows: {error} It is given the treatment as y "
            "and the model's cluster as groups."
        ) from error
    labels, times = np.zeros(nobs, dtype=np.int64), np.zeros(nobs, dtype=np.int64)
    for fold, (_, test) in enumerate(splits):
        labels[test] = fold
        np.add.at(times, test, 1)
    if wrong := int((times != 1).sum()):
        raise OrthoregError(
            f"Cross-fitting holds out each row exactly once, and {name} does not for "
            f"{wrong:,} rows. Use a splitter such as KFold; n_rep= repeats it, and "
            'cov_type="HAC" gives contiguous folds.'
        )
    for fold, (train, _) in enumerate(splits):
        if not np.array_equal(
            np.sort(np.arange(nobs)[train]), np.where(labels != fold)[0]
        ):
            raise OrthoregError(
                f"Each fold is trained on all the other rows, and {name} asks for "
                "other training sets. Pass its test sets as labels to accept that."
            )
    return labels


def _wants_groups(splitter: Any) -> bool:
    # scikit-learn's own splitters warn about groups that they ignore.
    kind = type(splitter)
    return "Group" in kind.__name__ or not kind.split.__module__.startswith("sklearn")


def make_folds(
    design: Design, folds: int | tuple[Ints, ...], n_rep: int, seed: int, blocked: bool
) -> list[Folds]:
    """Split the rows once for each repeat."""
    if not isinstance(folds, int):
        return [_given(design, labels, seed, blocked) for labels in folds]
    if design.nobs < folds:
        raise DataError(f"{design.nobs:,} rows cannot fill {folds:,} folds.")
    if blocked:
        if n_rep > 1:
            raise OrthoregError(
                f"n_rep={n_rep} would repeat the same folds: for HAC errors they are "
                "contiguous blocks. Use n_rep=1."
            )
        ranks = np.arange(design.nobs)
        return [Folds(Layout(folds), blocked_cells(folds, ranks, design.nobs))]
    split = _by_cluster if design.clusters else _by_row
    return [split(design, folds, seed, repeat) for repeat in range(n_rep)]


def _strata(design: Design) -> Ints:
    discrete = design.treatment[:, np.flatnonzero(design.names.discrete)]
    return strata(discrete, discrete.max(axis=0))


def _by_row(design: Design, k: int, seed: int, repeat: int) -> Folds:
    nobs = design.nobs
    if not any(design.names.discrete):
        return Folds(Layout(k), random_cells(k, seed, repeat, np.arange(nobs), [nobs]))
    stratum = _strata(design)
    counts = np.bincount(stratum).tolist()
    cells = np.empty(nobs, dtype=np.int64)
    for level, count in enumerate(counts):
        ranks = np.arange(count)
        cells[stratum == level] = random_cells(k, seed, repeat, ranks, counts, level)
    return Folds(Layout(k), cells)


def _by_cluster(design: Design, k: int, seed: int, repeat: int) -> Folds:
    layout = Layout(k, len(design.clusters))
    cells = np.zeros(design.nobs, dtype=np.int64)
    for way, cluster in enumerate(design.clusters):
        count = len(cluster.levels)
        if count < k:
            raise DataError(
                f"{cluster.name} has {count} clusters, fewer than the {k} folds. "
                f"Use folds={count}, or cluster at a finer level."
            )
        of_cluster = random_cells(k, seed, repeat, np.arange(count), [count], way=way)
        cells = cells * k * layout.parts + of_cluster[cluster.codes]
    folds = Folds(layout, cells)
    if layout.ways == 2:
        sizes = np.bincount(cells, minlength=layout.n_cells)
        if (layout.training @ sizes)[folds.labels].min() < 2:
            first, second = (cluster.name for cluster in design.clusters)
            raise DataError(
                f"Some fold shares a {first} or a {second} with nearly every row, so "
                "nothing is left to train on. Cluster one way, or use more folds."
            )
    return folds


def _given(design: Design, labels: Ints, seed: int, blocked: bool) -> Folds:
    labels = np.unique(labels, return_inverse=True)[1]
    layout = Layout(int(labels.max()) + 1)
    if layout.k < 2:
        raise OrthoregError("folds puts every row in one fold; at least 2 are needed.")
    if design.nobs - np.bincount(labels).max() < 2:
        raise DataError("One of the given folds leaves a single row to train on.")
    cells = labels * layout.parts
    for fold in range(layout.k if layout.parts > 1 else 0):
        rows = np.flatnonzero(labels == fold)
        unit = np.arange(len(rows))
        if design.clusters and np.ptp(codes := design.clusters[0].codes[rows]):
            unit = np.unique(codes, return_inverse=True)[1]
        count = int(unit.max()) + 1
        place = unit if blocked else permute(unit, count, derive(seed))
        cells[rows] += place * layout.parts // count
    return Folds(layout, cells)


def describe(design: Design, folds: Folds, given: bool, blocked: bool) -> str:
    """Say in at most 22 characters what the folds are."""
    k = folds.layout.k
    if folds.layout.ways == 2:
        return f"{k} x {k}, two-way"
    if given or blocked:
        return f"{k}, as given" if given else f"{k}, contiguous"
    if design.clusters:
        return f"{k}, by cluster"
    return f"{k}, stratified" if any(design.names.discrete) else f"{k}, random"


def split_cluster_notes(design: Design, folds: Folds) -> list[Note]:
    """Say which clusters have rows on both sides of a split."""
    if folds.layout.ways == 2:
        return []
    notes, labels = [], folds.labels
    for cluster in design.clusters:
        some_label = np.zeros(len(cluster.levels), dtype=labels.dtype)
        some_label[cluster.codes] = labels
        split = np.unique(cluster.codes[some_label[cluster.codes] != labels])
        if len(split):
            notes.append(
                Note(
                    f"The folds split {len(split):,} of the {len(cluster.levels):,} "
                    f"clusters of {cluster.name}, so the learners saw rows that are "
                    "correlated with those they predict. The default folds keep "
                    "clusters whole."
                )
            )
    return notes
