"""Refuse values that cannot be used, and first rows that identify no effect."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.checks import modifier_columns
from orthoreg.design import Design, Names
from orthoreg.errors import DataError, IdentificationError
from orthoreg.notes import listing
from orthoreg.streaming import ridge
from orthoreg.streaming.batch import Batch
from orthoreg.streaming.losses import NamedLoss, events

_LEAST_EVENTS = 10
_LARGEST = 1e50  # fourth powers must stay finite
_DETERMINED = 1e-7  # a treatment with less of its variance left has no effect to find
# Features are in single precision, so a variance of 1e-10 counts as none at all.
_PRECISION = 1e-10 / _DETERMINED


def check_values(loss: NamedLoss, design: Design) -> None:
    """Refuse values that the loss, or floating point, cannot take."""
    names = design.names
    loss.check(design.outcome, names.outcome)
    checked = [(design.targets, names.targets), (design.dense, names.controls)]
    if design.offset is not None:
        checked.append((design.offset[:, None], ("The offset",)))
    for values, labels in checked:
        if values.size and max(values.max(), -values.min()) > _LARGEST:
            row, column = np.argwhere(np.abs(values) > _LARGEST)[0]
            raise DataError(
                f"{labels[column]} has the value {values[row, column]:g}, on which the "
                "fit would diverge. If that marks a missing value, replace it by NaN; "
                "otherwise rescale the column."
            )
    if design.row_weights.max() / _LARGEST > design.row_weights.min():
        raise DataError(
            f"The weights ({names.weights}) differ by a factor of over {_LARGEST:g}, "
            "on which the fit would diverge. Drop the rows of the extreme ones."
        )


def check_variation(loss: NamedLoss, design: Design) -> None:
    """Refuse a constant treatment or outcome, and too few events."""
    names = design.names
    first = f"the first {design.nobs:,} rows"
    flat = np.ptp(design.targets, axis=0) <= 1e-14 * np.abs(design.targets).max(axis=0)
    if flat[1:].any():
        listed = listing(np.array(names.treatments)[flat[1:]].tolist())
        raise IdentificationError(
            f"The treatment {listed} is constant in {first}, so it has no effect to "
            "estimate."
        )
    if flat[0]:
        raise DataError(f"The outcome {names.outcome} is constant in {first}.")
    if (count := events(loss, design.outcome)) < _LEAST_EVENTS:
        raise DataError(
            f"{names.outcome} takes its rarer value in only {count} of {first}, and "
            f"an estimate needs {_LEAST_EVENTS - count} more such rows."
        )


def check_residuals(
    features: Floats, groups: Ints, rows: Batch, names: Names
) -> Floats:
    """Refuse standardised treatments that the controls determine.

    A product such as price * year is judged by what its modifiers leave of it. Gives
    that share of each treatment's variance.
    """
    modifiers = modifier_columns(names)
    given = rows.controls[:, modifiers] - rows.controls[:, modifiers].mean(axis=0)
    given /= np.where(given.any(axis=0), given.std(axis=0), 1.0)
    x = rows.treatment - given @ np.linalg.lstsq(given, rows.treatment, rcond=None)[0]
    u = x - ridge.combine(ridge.least_squares(features, groups, x), features).T
    total = x.T @ x / len(x)
    values, vectors = linalg.eigh(
        u.T @ u / len(x), total + _PRECISION * np.eye(len(total))
    )
    weights = np.abs(vectors / np.linalg.norm(vectors, axis=0))
    weights = weights[:, values <= _DETERMINED]
    involved = np.array(names.treatments)[(weights > 1e-3).any(axis=1)].tolist()
    if len(involved) > 1:
        finding = (
            f"The treatments {listing(involved)} are collinear, given the controls,"
        )
    elif found := _function_of_one(replace(rows, treatment=x)):
        treatment, control = names.treatments[found[0]], names.controls[found[1]]
        finding = f"The treatment {treatment} is determined by the control {control}"
    elif involved:
        finding = f"The treatment {involved[0]} is determined by the controls"
    else:
        return np.diag(total).copy()
    raise IdentificationError(
        f"{finding} in the first {len(x):,} rows, so there is no variation left to "
        "estimate an effect from."
    )


def _function_of_one(rows: Batch) -> tuple[int, int] | None:
    """Find a treatment that follows one control without noise.

    Sorted by that control, such a treatment has tiny first differences (von Neumann's
    ratio). A regression would miss it wherever the basis cannot fit a jump exactly.
    """
    some = np.random.default_rng(0).permutation(len(rows))[:8192]
    x = rows.treatment[some]
    scale = x.std(axis=0)
    for column, control in enumerate(rows.controls.T):
        jumps = np.abs(np.diff(x[np.argsort(control[some])], axis=0))
        for j in np.flatnonzero((jumps**2).sum(axis=0) < 40 * scale**2):
            if np.median(jumps[:, j]) < 10 * scale[j] / len(x):
                return int(j), column
    return None
