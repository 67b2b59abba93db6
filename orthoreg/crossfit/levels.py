"""Categorical controls whose dummies cross-fitting cannot fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from orthoreg._typing import Bools, Ints
from orthoreg.crossfit.absorb import is_nested
from orthoreg.crossfit.folds import Folds
from orthoreg.design import Design, Factor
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


@dataclass(frozen=True)
class HeldOut:
    """The levels of a categorical control that the folds hold out whole."""

    lost: int
    total: int  # levels with rows
    share: float  # of the rows, in the lost levels
    nobs: int


def review(
    name: str, held: HeldOut, absorbable: bool, shrinks: bool
) -> tuple[bool, Note | None]:
    """Tell whether a categorical control must be absorbed, and what to say of it.

    `shrinks` says that the learner would not fit many dummies in full.
    """
    dummies = (
        f"The folds hold out {held.lost:,} of the {held.total:,} levels of {name} "
        f"whole ({held.share:.0%} of the rows), so their dummies"
    )
    if absorbable and held.share == 1:
        return True, Note(
            f"Every level of {name} lies within one fold, so its dummies could "
            "never be fitted. It was absorbed as a fixed effect."
        )
    if absorbable and held.share >= 0.5:
        return True, Note(
            f"{dummies} could not be fitted. It was absorbed as a fixed effect; "
            "move it to absorb() to confirm that.",
            warning=True,
        )
    if absorbable and shrinks and too_many_to_shrink(held.total, held.nobs):
        return True, Note(
            f"{name} has {held.total:,} levels. A learner that shrinks so many dummies "
            "leaves confounding behind, so it was absorbed as a fixed effect."
        )
    if matters(held.lost, held.share):
        advice = "Move it to absorb()" if absorbable else "Use folds that split them"
        text = f"{dummies} are never fitted and the estimate may be biased."
        return False, Note(f"{text} {advice}.", warning=True)
    if shrinks and too_many_to_shrink(held.total, held.nobs // 4):
        text = f"The learner shrinks the terms for the {held.total:,} levels of {name}"
        advice = "absorb()" if absorbable else 'learner="ols"'
        return False, Note(f"{text}; {advice} would fit them in full.")
    return False, None


def review_categories(
    design: Design, splits: Sequence[Folds], shrinks: bool
) -> tuple[Design, list[Note], list[Note]]:
    """Absorb the categorical controls that cannot be fitted as dummies.

    Gives the design, notes on what was absorbed, and notes on what was not.
    """
    moved = []
    notes: list[Note] = []
    remarks: list[Note] = []
    for factor in design.categories:
        name, can = factor.name, factor.name in design.absorbable
        if name in design.names.absorbed or (can and is_spanned(factor, design)):
            continue
        unseen = max((unseen_rows(factor, folds) for folds in splits), key=np.sum)
        total = int(np.count_nonzero(np.bincount(factor.codes)))
        lost = len(np.unique(factor.codes[unseen]))
        held = HeldOut(lost, total, float(unseen.mean()), design.nobs)
        absorb, note = review(name, held, can, shrinks)
        if absorb:
            moved.append(factor)
        if note:
            (notes if absorb else remarks).append(note)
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
