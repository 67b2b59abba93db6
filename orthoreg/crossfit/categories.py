"""Categorical controls whose dummies cross-fitting cannot fit.

A dummy is never fitted if its rows are held out together, and many small ones are
shrunk too far. Either way its confounding would stay in the residuals.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import add_each
from orthoreg.crossfit.absorb import are_nested
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.folds import Split
from orthoreg.design import Design, Factor
from orthoreg.learners.layout import Layout
from orthoreg.notes import Note, listing

_MANY_LEVELS = 30
DUMMY_ADVICE = (
    "If they are dummies, merge their levels, or in plr put their variable in absorb()."
)


def _by_cell(factors: Sequence[Factor], n_cells: int, block: Design) -> list[Ints]:
    """Count the rows in each level and cell."""
    keys = [(f.codes * np.int64(n_cells) + block.cells, len(f.levels)) for f in factors]
    return [np.bincount(key, minlength=n * n_cells).reshape(n, -1) for key, n in keys]


def _unseen(table: Ints, layout: Layout) -> Ints:
    """Count each level's rows whose fold trains on none of that level."""
    trained = table @ layout.training.T.astype(float) > 0
    return (table * ~trained[:, layout.fold_of_cell]).sum(axis=1)


def matters(levels: int, share: float) -> bool:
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
) -> tuple[list[str], list[str], list[Note]]:
    """Name the categorical controls whose dummies cross-fitting cannot fit.

    First come those to absorb, and then products, which are fitted on all rows.

    `shrinks` says that the learner would not fit many dummies in full, and `interacts`
    that it would look for their products.
    """
    factors, nobs = data.template.categories, data.nobs
    if not factors:
        return [], [], []
    nested = are_nested(
        data, lambda b: [(e, f) for f in b.categories for e in b.absorbed]
    )
    spanned = [row.any() for row in np.reshape(nested, (len(factors), -1))]
    layout = splits[0].layout

    def count(block: Design) -> list[Ints]:
        return _by_cell(block.categories, layout.n_cells, block)

    tables = [split.data.blocks.reduce(count, add_each) for split in splits]
    moved, products, notes = [], [], []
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
        elif matters(lost, share):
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
        elif matters(lost, share) and can_absorb:
            products.append(name)
        elif matters(lost, share):
            text = f"{why} The estimate may be biased: use coarser categories."
            notes.append(Note(text, warning=True))
        elif shrinks and _too_many_to_shrink(total, nobs // 4):
            advice = "absorb()" if plain and can_absorb else 'learner="ols"'
            text = f"The learner shrinks the terms for the {total:,} levels of {name}"
            notes.append(Note(f"{text}; {advice} would fit them in full."))
    # Absorbing changes the rows and so the folds, and the rest is reviewed again.
    notes = [note for note in notes if not moved or "was absorbed" in note.text]
    return moved, products, notes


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
                f"few rows, which may leave confounding behind. {DUMMY_ADVICE}"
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
