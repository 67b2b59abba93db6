"""Refuse a treatment that one control decides at a threshold.

No rows on the two sides are alike in that control, so a learner that may bend cannot
tell the effect from the control's own.
"""

from functools import partial

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design, Factor
from orthoreg.errors import IdentificationError

_FIRST = 300  # rows, which rule out nearly every control
_ARM = 5  # rows on each side; fewer can lie at one end by chance


def check_cutoffs(data: Dataset) -> None:
    """Look at each two-valued treatment or instrument, beside each ordered control."""
    head, names = data.head, data.names
    if names.varying:  # a modifier sets its own level's column apart
        return
    labels = [factor.name for factor in _numbered(head)]
    controls = [*names.controls[: head.dense.shape[1]], *labels]
    for j in range(1, len(names.targets)):
        if len(np.unique(head.targets[:_FIRST, j])) > 2:
            continue
        columns, value = np.arange(len(controls)), head.targets[0, j]
        ends = _ends(j, value, columns, head, slice(_FIRST))[0]
        if not len(columns := columns[_apart(ends)]):
            continue
        ends, counts, others = data.blocks.reduce(
            partial(_ends, j, value, columns),
            lambda a, b: (np.maximum(a[0], b[0]), a[1] + b[1], a[2] | b[2]),
        )
        # A control with one value on each side is a copy, and is refused as that.
        found = np.flatnonzero(_apart(ends) & (ends.sum(axis=1) > 0).any(axis=0))
        if len(found) and len(others) == 1 and counts.min() >= _ARM:
            control, edge = controls[columns[found[0]]], ends[:, 1, found[0]].min()
            zones = {term.name: term.zone for term in names.control_terms}
            near = f"{edge:.6g}"
            if zones.get(control):
                near = str(pd.Timestamp(edge, unit="D").date())
            read = {term.name: term.variables for term in names.control_terms}
            variable = (*read.get(control, ()), control)[0]
            first = "Write it without C(). " * (control in labels)
            raise IdentificationError(
                f"{control} decides {names.targets[j]} at a threshold, so no rows with "
                f"the same {control} differ in it, and a flexible learner cannot tell "
                "the two apart. If it only numbers groups, leave it out and cluster by "
                f"it. {first}For the jump at the threshold, near {near}, use "
                f"orthoreg.rd with running={variable!r} and cutoff=. If it acts "
                'linearly throughout, learner="lasso" fits all rows.'
            )


def _numbered(block: Design) -> list[Factor]:
    """List the categorical controls whose levels are numbers."""
    numbers = ("integer", "floating", "mixed-integer-float")
    return [f for f in block.labels if f.levels.inferred_type in numbers]


def _ends(
    j: int, value: float, columns: Ints, block: Design, rows: slice = slice(None)
) -> tuple[Floats, Ints, set[float]]:
    """Give by arm the controls' −min and max and the rows, and the other values."""
    target, p = block.targets[rows, j], block.dense.shape[1]
    numbered = [_numbered(block)[i - p] for i in columns[columns >= p]]
    numbers = (f.levels.to_numpy(float)[f.codes[rows]] for f in numbered)
    x = np.column_stack([block.dense[rows][:, columns[columns < p]], *numbers])
    arms = target == value, target != value
    ends = [[(s * x[a]).max(axis=0, initial=-np.inf) for s in (-1, 1)] for a in arms]
    others = set(np.unique(target[arms[1]])[:2].tolist())
    return np.array(ends), np.sum(arms, axis=1), others


def _apart(ends: Floats) -> np.ndarray:
    return (ends[0, 1] < -ends[1, 0]) | (ends[1, 1] < -ends[0, 0])
