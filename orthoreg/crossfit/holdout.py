"""Where cross-fitting itself does harm, and what is done about it.

A held-out row is predicted badly when the training rows do not surround it: they lack
its level of a category, its range of a trend, or its extreme value. The remedy is to
fit those few terms on all the rows, as fixed effects are.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import add_each
from orthoreg.crossfit.absorb import are_nested
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.folds import Split
from orthoreg.design import Design, Factor, Names
from orthoreg.learners.base import Block
from orthoreg.learners.covariances import FoldCovariances
from orthoreg.learners.layout import Layout
from orthoreg.learners.shuffle import permute
from orthoreg.notes import Note, listing

FEW_ROWS = 200  # out-of-fold errors are then too noisy to show what leverage costs
_JOINT_WIDTH = 100  # beyond so many controls, leverage is measured one at a time
_MAX_PROJECTED = 500
_MANY_LEVELS = 30
_DUMMY_ADVICE = "If they are dummies, put the variable that they code in absorb()."


def _by_cell(factors: Sequence[Factor], n_cells: int, block: Design) -> list[Ints]:
    """Count the rows in each level and cell."""
    keys = [(f.codes * np.int64(n_cells) + block.cells, len(f.levels)) for f in factors]
    return [np.bincount(key, minlength=n * n_cells).reshape(n, -1) for key, n in keys]


def _unseen(table: Ints, layout: Layout) -> Ints:
    """Count each level's rows whose fold trains on none of that level."""
    trained = table @ layout.training.T.astype(float) > 0
    return (table * ~trained[:, layout.fold_of_cell]).sum(axis=1)


def _matters(levels: int, share: float) -> bool:
    """Tell whether unfitted levels, on this share of the rows, can bias an estimate."""
    return share >= 0.1 or (levels >= 5 and share >= 0.02)


def _too_many_to_shrink(levels: int, nobs: int) -> bool:
    """Shrinking dummies can bias an estimate by levels / sqrt(nobs) standard errors."""
    return levels >= 2000 or (levels >= _MANY_LEVELS and levels**2 >= 2 * nobs)


def review_categories(
    data: Dataset,
    splits: Sequence[Split],
    shrinks: bool,
    interacts: bool,
    can_absorb: bool,
) -> tuple[list[str], list[Note]]:
    """Name the categorical controls to absorb, as their dummies cannot be fitted.

    `shrinks` says that the learner would not fit many dummies in full, and `interacts`
    that it would look for their products.
    """
    factors, nobs = data.template.categories, data.nobs
    if not factors:
        return [], []
    nested = are_nested(
        data, lambda b: [(e, f) for f in b.categories for e in b.absorbed]
    )
    spanned = [row.any() for row in np.reshape(nested, (len(factors), -1))]
    layout = splits[0].layout

    def count(block: Design) -> list[Ints]:
        return _by_cell(block.categories, layout.n_cells, block)

    tables = [split.data.blocks.reduce(count, add_each) for split in splits]
    moved, notes = [], []
    n_factors = len({f.name for f in (*factors, *data.template.absorbed)})
    for j, name in enumerate(factor.name for factor in factors):
        plain = name in data.template.absorbable
        if name in data.names.absorbed or (plain and spanned[j]):
            continue
        unseen = max((_unseen(table[j], layout) for table in tables), key=np.sum)
        lost, share = int(np.count_nonzero(unseen)), unseen.sum() / nobs
        total = int(np.count_nonzero(tables[0][j].sum(axis=1)))
        why = ""
        if share == 1:
            why = (
                f"Every level of {name} lies within one fold, so its dummies could "
                "never be fitted."
            )
        elif _matters(lost, share):
            why = (
                f"The folds hold out {lost:,} of the {total:,} levels of {name} whole "
                f"({share:.0%} of the rows), so their dummies could not be fitted."
            )
        elif shrinks and _too_many_to_shrink(total, nobs):
            why = (
                f"{name} has {total:,} levels, and a learner that shrinks so many "
                "dummies leaves confounding behind."
            )
        elif interacts and total >= _MANY_LEVELS and n_factors > 1:
            # Its products with another factor would use up the treatment's variation.
            why = f"{name} has {total:,} levels, and stands beside other categories."
        if why and plain and can_absorb:
            moved.append(name)
            notes.append(Note(f"{why} It was absorbed as a fixed effect."))
        elif _matters(lost, share) and not can_absorb:
            text = f"{why} The estimate may be biased: use coarser categories."
            notes.append(Note(text, warning=True))
        elif shrinks and _too_many_to_shrink(total, nobs // 4):
            advice = "absorb()" if plain and can_absorb else 'learner="ols"'
            text = f"The learner shrinks the terms for the {total:,} levels of {name}"
            notes.append(Note(f"{text}; {advice} would fit them in full."))
    return moved, [note for note in notes if not moved or "was absorbed" in note.text]


def absorbing(moved: Sequence[str], block: Design) -> Design:
    """Add some categorical controls to a block's absorbed effects."""
    factors = [factor for factor in block.categories if factor.name in moved]
    names = replace(block.names, absorbed=(*block.names.absorbed, *moved))
    return replace(block, names=names, absorbed=(*block.absorbed, *factors))


def split_cluster_notes(split: Split) -> list[Note]:
    """Say which clusters have rows on both sides of given folds."""
    layout, notes = split.layout, []
    tables = split.data.blocks.reduce(
        lambda block: _by_cell(block.clusters, layout.n_cells, block), add_each
    )
    for cluster, table in zip(split.data.template.clusters, tables, strict=True):
        if count := np.count_nonzero(_unseen(table, layout) < table.sum(axis=1)):
            notes.append(
                Note(
                    f"The folds split {count:,} of the {len(table):,} clusters of "
                    f"{cluster.name}, so the learners saw rows that are correlated "
                    "with those they predict. The default folds keep clusters whole."
                )
            )
    return notes


def dummy_notes(data: Dataset, varying: Ints) -> list[Note]:
    """Warn of a set of hand-made dummies that are too many to shrink.

    Such a set is a run of 0/1 columns, among the `varying`, that never overlap.
    """
    names, head = data.names, data.head
    coded = {factor.name for factor in head.categories if len(factor.levels) > 2}
    candidates = np.zeros(len(names.controls), dtype=bool)
    candidates[varying] = True
    for term in (term for term in names.control_terms if term.name in coded):
        candidates[term.start : term.stop] = False
    some = head.dense[:: max(head.nobs // 32, 1)]
    candidates[: some.shape[1]] &= ((some == 0) | (some == 1)).all(axis=0)
    columns = np.flatnonzero(candidates)
    if not _too_many_to_shrink(len(columns), data.nobs):
        return []
    overlap, sums = data.blocks.reduce(partial(_overlap, columns), add_each)
    counts, notes = overlap.diagonal(), []
    # Column j joins the run unless it overlaps one of the run's earlier columns.
    earlier = sparse.coo_array(sparse.tril(overlap, -1))
    latest = np.full(len(columns), -1)
    np.maximum.at(latest, earlier.row, earlier.col)
    runs: list[list[int]] = [[]]
    for j in np.flatnonzero(counts == sums).tolist():
        if runs[-1] and latest[j] >= runs[-1][0]:
            runs.append([])
        runs[-1].append(j)
    for run in runs:
        if 2 * counts[run].sum() >= data.nobs and _too_many_to_shrink(
            len(run), data.nobs
        ):
            shown = listing([names.controls[j] for j in columns[run]], 4)
            text = (
                f"The learner shrinks {len(run):,} controls ({shown}) that each mark a "
                f"few rows, which may leave confounding behind. {_DUMMY_ADVICE}"
            )
            notes.append(Note(text, warning=True))
    return notes


def _overlap(columns: Ints, block: Design) -> tuple[sparse.csr_array, Floats]:
    d = block.dense.shape[1]
    parts = [sparse.csc_array(block.dense[:, columns[columns < d]])]
    if block.sparse is not None:
        parts.append(sparse.csc_array(block.sparse[:, columns[columns >= d] - d]))
    values = sparse.hstack(parts, "csc")
    return sparse.csr_array(values.T @ values), values.sum(axis=0)


def unfitted_controls(
    whole: FoldCovariances, training: FoldCovariances, p: int
) -> Bools:
    """Mark the controls that vary in one fold only, if there are enough to matter."""
    flat = (training.scale[:, :p] == 0) & (training.count[:, None] >= 2)
    unfitted = flat.any(axis=0) & (whole.scale[0, :p] > 0)
    columns = np.flatnonzero(unfitted)
    usual = training.mean[flat[:, columns].argmax(axis=0), columns]
    gap = (whole.mean[0, columns] - usual) ** 2
    # For a dummy, this is the share of rows on which it is not its usual value.
    share = float((gap / (gap + whole.scale[0, columns] ** 2)).sum())
    return unfitted & _matters(len(columns), share)


def never_fitted(names: Sequence[str]) -> Note:
    """Warn of unfitted controls that cannot be fitted on all the rows either."""
    return Note(
        f"{len(names):,} controls ({listing(names, 4)}) are constant in the training "
        "rows of the fold where they vary, so they are never fitted and the estimate "
        f"may be biased. {_DUMMY_ADVICE}",
        warning=True,
    )


def high_leverage_controls(
    whole: FoldCovariances, training: FoldCovariances, p: int
) -> Bools:
    """Mark the controls whose coefficient rests on a single fold.

    Leaving that fold out multiplies the coefficient's variance by far more than the
    loss of its rows explains.
    """
    folds = np.flatnonzero(training.count >= 2).tolist()
    # A rare dummy is merely left unfitted. It cannot give a wild prediction.
    columns = np.flatnonzero((training.scale[folds, :p] > 0).all(axis=0))
    marked = np.zeros(p, dtype=bool)
    if not len(columns):
        return marked
    inflation = (whole.scale[0, columns] / training.scale[folds][:, columns]) ** 2
    if 1 < len(columns) <= min(_JOINT_WIDTH, training.count[folds].min() / 3):
        matrix = whole.correlation(0, columns)
        _, order, rank, _ = lapack.dpstrf(matrix, tol=1e-12, lower=1)
        independent = np.sort(order[:rank] - 1)
        each = [training.correlation(fold, columns[independent]) for fold in folds]
        each.append(matrix[np.ix_(independent, independent)])
        factors = np.linalg.inv(each + 1e-14 * np.eye(rank)).diagonal(axis1=1, axis2=2)
        inflation[:, independent] *= np.abs(factors[:-1]) / factors[-1]
    marked[columns] = inflation.max(axis=0) > 2.5
    return marked


def has_extreme_row(block: Block) -> bool:
    """Tell whether a small sample has a row of high leverage.

    That is three times the mean, or twice and above a half, and enough to matter
    beside a standard error. A row with a dummy of its own does not count.
    """
    x = block.dense - block.dense.mean(axis=0)
    x = x[:, x.any(axis=0)] / np.linalg.norm(x[:, x.any(axis=0)], axis=0)
    axes, sizes, _ = np.linalg.svd(x, full_matrices=False)
    leverage = (axes[:, sizes > 1e-7] ** 2).sum(axis=1) + 1 / block.nobs
    largest = leverage[leverage < 1 - 1e-9].max(initial=0.0)
    held_out = largest / (1 - largest)
    extreme = largest > min(3 * leverage.mean(), max(2 * leverage.mean(), 0.5))
    return bool(extreme and held_out > 0.1 * block.nobs**0.5)


def with_their_terms(names: Names, columns: Ints, categorical: set[str]) -> Ints:
    """Add the other columns of the numeric terms that read the same variables."""
    marked = np.zeros(len(names.controls), dtype=bool)
    marked[columns] = True
    terms = [t for t in names.control_terms if t.name not in categorical]
    variables = {t.variables for t in terms if marked[t.start : t.stop].any()} - {()}
    for term in terms:
        marked[term.start : term.stop] |= term.variables in variables
    return np.flatnonzero(marked)


def can_project(count: int, nobs: int) -> bool:
    """Tell whether so many controls can be fitted on all rows without a penalty."""
    return count <= min(nobs / 3, _MAX_PROJECTED)


def shared_range(split: Split, columns: Ints) -> Floats:
    """Give per control the range that every fold trains on; open but for `columns`."""
    layout = split.layout

    def ends(block: Design) -> Floats:
        values, found = block.control_columns(columns), []
        for training in layout.training:
            some = values[training[block.cells]]
            found.append(
                [(sign * some).max(axis=0, initial=-np.inf) for sign in (-1, 1)]
            )
        return np.array(found)

    each = np.max(split.data.blocks.reduce(lambda block: [ends(block)]), axis=0)
    low, high = np.where(np.isfinite(each), each, np.inf).min(axis=0)
    bounds = np.full((2, len(split.data.names.controls)), np.inf) * [[-1], [1]]
    bounds[:, columns] = np.minimum(-low, high), np.maximum(-low, high)
    return bounds


def trends(design: Design, k: int) -> list[int]:
    """Find the controls of which `k` contiguous folds would hold out whole ranges."""
    fold, found = np.arange(design.nobs) * k // design.nobs, []
    for j, column in enumerate(design.dense.T):
        column = column - column.mean()
        between = (np.bincount(fold, column) ** 2 / np.bincount(fold)).sum()
        if between > 0.5 * (column @ column) > 0:
            found.append(j)
    return found


def held_out_in_ranges(split: Split) -> Ints:
    """Find the controls whose neighbouring values lie in the same fold.

    A trend or a cluster's own characteristic does. Trees cannot continue a slope
    across such a gap.
    """
    head, layout = split.data.head, split.layout
    shuffled = permute(np.arange(head.nobs), head.nobs, 0)  # breaks ties at random
    folds = split.head_folds[shuffled]
    ways = np.array(np.divmod(folds, layout.k)[2 - layout.ways :])
    found = []
    for j, column in enumerate(head.dense.T):
        ordered = ways[:, np.argsort(column[shuffled], kind="stable")]
        together = (ordered[:, 1:] == ordered[:, :-1]).mean(axis=1).max()
        if np.ptp(column) and together > 0.5 + 0.4 / layout.k:
            found.append(j)
    return np.array(found, dtype=int)
