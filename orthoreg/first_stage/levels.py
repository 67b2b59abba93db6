"""Categorical controls whose dummies cross-fitting cannot fit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from orthoreg._typing import Bools, Ints
from orthoreg.design import Design, Factor
from orthoreg.first_stage.absorb import is_nested
from orthoreg.first_stage.folds import Folds
from orthoreg.notes import Note


def _group_sizes(codes: Ints, labels: Ints) -> Ints:
    """Give each row the number of rows with its code and label."""
    key = codes.astype(np.int64) * (labels.max() + 1) + labels
    if key.max() > 10 * len(key):
        key = np.unique(key, return_inverse=True)[1]
    return np.bincount(key)[key]


def unseen_rows(factor: Factor, folds: Folds) -> Bools:
    """Mark the rows whose level is absent from their fold's training rows."""
    codes, labels = factor.codes, folds.labels
    barred = _group_sizes(codes, labels)
    if folds.layout.ways == 2:
        first, second = np.divmod(labels, folds.layout.k)
        barred = _group_sizes(codes, first) + _group_sizes(codes, second) - barred
    return barred == np.bincount(codes)[codes]


def matters(levels: int, share: float) -> bool:
    """Tell whether unfitted levels, on this share of the rows, call for a warning."""
    return share >= 0.1 or (levels >= 5 and share >= 0.02)


def review_categories(
    design: Design, splits: Sequence[Folds], shrinks: bool
) -> tuple[Design, list[Note], list[Note]]:
    """Absorb the categorical controls that cannot be fitted as dummies.

    `shrinks` says that the learner would not fit many dummies in full. Gives the
    design, notes on what was absorbed, and notes on what was not.
    """
    moved, notes, remarks = [], [], []
    for factor in design.categories:
        name, can = factor.name, factor.name in design.absorbable
        if name in design.names.absorbed or (can and is_spanned(factor, design)):
            continue
        unseen = max((unseen_rows(factor, folds) for folds in splits), key=np.sum)
        total = int(np.count_nonzero(np.bincount(factor.codes)))
        lost, share = len(np.unique(factor.codes[unseen])), float(unseen.mean())
        held_out = (
            f"The folds hold out {lost:,} of the {total:,} levels of {name} whole "
            f"({share:.0%} of the rows), so their dummies"
        )
        if can and share == 1:
            note = Note(
                f"Every level of {name} lies within one fold, so its dummies could "
                "never be fitted. It was absorbed as a fixed effect."
            )
        elif can and share >= 0.5:
            note = Note(
                f"{held_out} could not be fitted. It was absorbed as a fixed effect; "
                "move it to absorb() to confirm that.",
                warning=True,
            )
        elif can and shrinks and too_many_to_shrink(total, design.nobs):
            note = Note(
                f"{name} has {total:,} levels. A learner that shrinks so many dummies "
                "leaves confounding behind, so it was absorbed as a fixed effect."
            )
        else:
            if matters(lost, share):
                advice = "Move it to absorb()" if can else "Use folds that split them"
                text = f"{held_out} are never fitted and the estimate may be biased."
                remarks.append(Note(f"{text} {advice}.", warning=True))
            elif shrinks and too_many_to_shrink(total, design.nobs // 4):
                text = (
                    f"The learner shrinks the terms for the {total:,} levels of {name}"
                )
                advice = "absorb()" if can else 'learner="ols"'
                remarks.append(Note(f"{text}; {advice} would fit them in full."))
            continue
        moved.append(factor)
        notes.append(note)
    if moved:
        absorbed = (*design.names.absorbed, *(factor.name for factor in moved))
        names = replace(design.names, absorbed=absorbed)
        design = replace(design, names=names, absorbed=(*design.absorbed, *moved))
    return design, notes, remarks


def too_many_to_shrink(levels: int, nobs: int) -> bool:
    """Tell whether a categorical control is better absorbed than penalised.

    Shrinking its dummies can bias the estimate by about levels / sqrt(nobs)
    standard errors.
    """
    return levels >= 2000 or (levels >= 30 and levels**2 >= 2 * nobs)


def is_spanned(factor: Factor, design: Design) -> bool:
    """Tell whether an absorbed effect already spans a factor's dummies."""
    return any(is_nested(effect.codes, factor.codes) for effect in design.absorbed)
