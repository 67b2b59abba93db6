"""Categorical controls whose dummies cross-fitting cannot fit.

A dummy is never fitted if its rows are held out together, and many small ones are
shrunk too far. Either way its confounding would stay in the residuals.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import add_each
from orthoreg.crossfit import groups
from orthoreg.crossfit.absorb import are_nested
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.folds import Split
from orthoreg.design import Design, Factor
from orthoreg.learners.layout import Layout
from orthoreg.notes import Note

DUMMY_ADVICE = (
    "If they are dummies, merge their levels, or in plr put their variable in absorb()."
)


def _by_subfold(
    factors: Sequence[Factor], n_subfolds: int, block: Design
) -> list[Ints]:
    """Count the rows in each level and subfold."""
    keys = [
        (f.codes * np.int64(n_subfolds) + block.subfolds, len(f.levels))
        for f in factors
    ]
    return [
        np.bincount(key, minlength=n * n_subfolds).reshape(n, -1) for key, n in keys
    ]


def _unseen(table: Ints, layout: Layout) -> Ints:
    """Count each level's rows whose fold trains on none of that level."""
    trained = table @ layout.training.T.astype(float) > 0
    return (table * ~trained[:, layout.fold_of]).sum(axis=1)


def matters(levels: int, share: float) -> bool:
    """Tell whether unfitted levels, on this share of the rows, can bias an estimate."""
    return share >= 0.1 or (levels >= 5 and share >= 0.02)


class CategoryReview(NamedTuple):
    """The categorical terms that cannot be left to the learner."""

    absorb: list[str]  # labels, to become fixed effects
    project: list[str]  # products such as C(g):x, to be fitted on all rows
    notes: list[Note]


def review(
    data: Dataset, splits: Sequence[Split], most: float, absorbs: bool, projects: bool
) -> CategoryReview:
    """Name the terms whose levels are held out whole, or are more than the `most`.

    `absorbs` and `projects` say what the model can do. Otherwise there is a warning.
    """
    factors, nobs = data.template.categories, data.nobs
    nested = are_nested(data, _with_effects)
    spanned = [row.any() for row in np.reshape(nested, (len(factors), -1))]
    layout = splits[0].layout

    def count(block: Design) -> list[Ints]:
        return _by_subfold(block.categories, layout.n_subfolds, block)

    tables = [split.data.blocks.reduce(count, add_each) for split in splits]
    moved, products, notes = [], [], []
    modifiers = {term.name for term in data.names.control_terms if term.modifier}
    for j, name in enumerate(factor.name for factor in factors):
        plain = name in data.template.absorbable
        if name in data.names.absorbed or (plain and spanned[j]):
            continue
        unseen = max((_unseen(table[j], layout) for table in tables), key=np.sum)
        lost, share = int(np.count_nonzero(unseen)), unseen.sum() / nobs
        total = int(np.count_nonzero(tables[0][j].sum(axis=1)))
        why = (
            f"The folds hold out {lost:,} of the {total:,} levels of {name} whole "
            f"({share:.0%} of the rows), so their dummies could not be fitted."
        )
        # The learner needs a modifier's dummies, to predict the treatment's columns.
        many = total > most and name not in modifiers
        if plain and absorbs and (many or matters(lost, share)):
            moved.append(name)
            why = _too_many(name, total) if many else why
            notes.append(Note(f"{why} It was absorbed as a fixed effect."))
        elif matters(lost, share) and projects:
            products.append(name)
        elif matters(lost, share):
            remedy = (
                "give the outcome a regressor" if plain else "use coarser categories"
            )
            text = f"{why} The estimate may be biased: {remedy}."
            notes.append(Note(text, warning=True))
    # Absorbing changes the rows and so the folds, and the rest is reviewed again.
    notes = [note for note in notes if not (moved and note.warning)]
    return CategoryReview(moved, products, notes)


def _with_effects(block: Design) -> list[tuple[Factor, Factor]]:
    """Pair each label with the absorbed constants that could stand in for it.

    Cells that the fit has found cannot, since a new cell needs its labels' effects.
    """
    effects = [
        x for x in block.absorbed if x.slope is None and not groups.is_crossing(x)
    ]
    return [(effect, label) for label in block.categories for effect in effects]


def _too_many(name: str, levels: int) -> str:
    return f"{name} has {levels:,} levels, too many for the learner to fit in full."


def absorbing(moved: Sequence[str], block: Design) -> Design:
    """Add some categorical controls to a block's absorbed effects."""
    return block.with_absorbed(*(f for f in block.categories if f.name in moved))


def split_cluster_notes(split: Split, by_heart: bool) -> list[Note]:
    """Say which clusters have rows on both sides of given folds.

    It is a warning if the learner could then learn their treatment `by_heart`.
    """
    layout, notes = split.layout, []
    tables = split.data.blocks.reduce(
        lambda block: _by_subfold(block.clusters, layout.n_subfolds, block), add_each
    )
    harm = (
        "could learn their treatment by heart, and bias the estimate"
        if by_heart
        else "saw rows that are correlated with those they predict"
    )
    for cluster, table in zip(split.data.template.clusters, tables, strict=True):
        if count := np.count_nonzero(_unseen(table, layout) < table.sum(axis=1)):
            text = (
                f"The folds split {count:,} of the {len(table):,} clusters of "
                f"{cluster.name}, so the learners {harm}. The default folds keep "
                "clusters whole."
            )
            notes.append(Note(text, warning=by_heart))
    return notes


def without_dummies(name: str, data: Dataset) -> Dataset:
    """Set a label's dummies to zero. They keep their place, as new rows have them."""
    (term,) = (term for term in data.names.control_terms if term.name == name)
    kept, p = np.ones(len(data.names.controls)), data.template.dense.shape[1]
    kept[term.start : term.stop] = 0.0

    def zeroed(block: Design) -> Design:
        return replace(
            block,
            dense=block.dense * kept[:p],
            sparse=None
            if block.sparse is None
            else block.sparse @ sparse.diags_array(kept[p:], format="csr"),
            categories=tuple(f for f in block.categories if f.name != name),
            absorbable=block.absorbable - {name},
        )

    return data.map(zeroed)


def absorb_dummies(data: Dataset, most: float) -> Dataset:
    """Absorb each set of more than the `most` dummies that the caller made.

    Such a set is of 0/1 columns that never overlap, and that mark most of the rows.
    """
    names = data.names
    plain = np.ones(len(names.controls), dtype=bool)
    for term in names.control_terms:
        plain[term.start : term.stop] = term.stop - term.start == 1
    if plain.sum() > most:
        some = data.head.dense[:: max(data.head.nobs // 32, 1)]
        plain[: some.shape[1]] &= np.isin(some, (0, 1)).all(axis=0)
    if len(columns := np.flatnonzero(plain)) <= most:
        return data
    overlap, sums = data.blocks.reduce(partial(_overlap, columns), add_each)
    counts = overlap.diagonal()
    left = (counts == sums) & (counts > 0)
    while left.sum() > most:
        chosen, free = [], left.copy()
        for j in np.flatnonzero(left).tolist():
            if free[j]:
                chosen.append(j)
                free[overlap.indices[overlap.indptr[j] : overlap.indptr[j + 1]]] = False
        left[chosen] = False
        if len(chosen) > most and 2 * counts[chosen].sum() >= data.nobs:
            first, last = (names.controls[j] for j in columns[chosen][[0, -1]])
            dummies = groups.GroupingVariable(
                f"{first} to {last}", tuple(columns[chosen].tolist())
            )
            why = _too_many(f"The set of dummies {dummies.name}", len(chosen))
            data = groups.absorbing(groups.Group((dummies,)), data)
            data = data.noting(Note(f"{why} It was absorbed as a fixed effect."))
    return data


def _overlap(columns: Ints, block: Design) -> tuple[sparse.csr_array, Floats]:
    d = block.dense.shape[1]
    parts = [sparse.csc_array(block.dense[:, columns[columns < d]])]
    if block.sparse is not None:
        parts.append(sparse.csc_array(block.sparse[:, columns[columns >= d] - d]))
    values = sparse.hstack(parts, "csc")
    return sparse.csr_array(values.T @ values), values.sum(axis=0)
