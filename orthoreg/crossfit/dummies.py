"""Dummies that the user made, which have the troubles of a categorical control."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Ints
from orthoreg.crossfit import levels
from orthoreg.crossfit.folds import Folds
from orthoreg.design import Design, Factor, Names
from orthoreg.learners.covariances import FoldCovariances
from orthoreg.notes import Note, listing

_ADVICE = "If they are dummies, put the variable that they code in absorb()."


def plain_columns(names: Names, categorical: Collection[str]) -> Bools:
    """Mark the controls that belong to none of the `categorical` terms."""
    plain = np.ones(len(names.controls), dtype=bool)
    for term in names.control_terms:
        if term.name in categorical:
            plain[term.start : term.stop] = False
    return plain


def unfitted_column_notes(
    controls: Sequence[str],
    whole: FoldCovariances,
    outer: FoldCovariances,
    plain: Bools,
) -> list[Note]:
    """Warn of `plain` columns that vary in one fold only. This needs no rows."""
    p = len(controls)
    flat = (outer.scale[:, :p] == 0) & (outer.count[:, None] >= 2)
    columns = np.flatnonzero(flat.any(axis=0) & (whole.scale[0, :p] > 0) & plain)
    if not len(columns):
        return []
    usual = outer.mean[flat[:, columns].argmax(axis=0), columns]
    gap = (whole.mean[0, columns] - usual) ** 2
    # For a dummy, this is the share of rows on which it is not its usual value.
    share = float((gap / (gap + whole.scale[0, columns] ** 2)).sum())
    if not levels.matters(len(columns), share):
        return []
    return [_never_fitted([controls[j] for j in columns.tolist()])]


def _never_fitted(names: Sequence[str]) -> Note:
    return Note(
        f"{len(names):,} controls ({listing(names, 4)}) are constant in the training "
        "rows of the fold where they vary, so they are never fitted and the estimate "
        f"may be biased. {_ADVICE}",
        warning=True,
    )


def dummy_set_notes(
    design: Design, plain: Bools, folds: Folds, shrinks: bool
) -> list[Note]:
    """Warn of sets of dummies that are too many to shrink, or held out whole.

    Demeaning hides the latter from `unfitted_column_notes`.
    """
    some = design.dense[:: max(design.nobs // 32, 1)]
    candidates = plain.copy()
    candidates[: some.shape[1]] &= ((some == 0) | (some == 1)).all(axis=0)
    many = shrinks and levels.too_many_to_shrink(int(candidates.sum()), design.nobs)
    notes = []
    for columns, codes in _sets(design, candidates) if many or design.absorbed else ():
        if len(columns) < 2 or 2 * np.count_nonzero(codes) < design.nobs:
            continue
        names = [design.names.controls[j] for j in columns]
        factor = Factor("", codes, pd.RangeIndex(len(columns) + 1))
        if levels.is_spanned(factor, design):
            continue
        unseen = levels.unseen_rows(factor, folds) & (codes > 0)
        lost = np.unique(codes[unseen]).tolist()
        if levels.matters(len(lost), float(unseen.mean())):
            notes.append(_never_fitted([names[code - 1] for code in lost]))
        elif shrinks and levels.too_many_to_shrink(len(columns), design.nobs):
            text = (
                f"The learner shrinks {len(names):,} controls ({listing(names, 4)}) "
                "that each mark a few rows, which may leave confounding behind."
            )
            notes.append(Note(f"{text} {_ADVICE}", warning=True))
    return notes


def _sets(design: Design, candidates: Bools) -> Iterator[tuple[list[int], Ints]]:
    """Yield runs of 0/1 columns that never overlap, and which one each row has."""
    d = design.dense.shape[1]
    extra = None if design.sparse is None else design.sparse.tocsc()
    columns: list[int] = []
    codes = np.zeros(design.nobs, dtype=np.int32)
    for j in np.flatnonzero(candidates).tolist():
        if extra is None or j < d:
            rows = np.flatnonzero(design.dense[:, j])
            values = design.dense[rows, j]
        else:
            stored = slice(*extra.indptr[j - d : j - d + 2])
            rows, values = extra.indices[stored], extra.data[stored]
        if (values != 1).any():
            continue
        if codes[rows].any():
            yield columns, codes
            columns, codes = [], np.zeros(design.nobs, dtype=np.int32)
        columns.append(j)
        codes[rows] = len(columns)
    yield columns, codes
