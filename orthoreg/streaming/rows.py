"""Encoded rows, as the stream's numerical core sees them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.saved import record


@record("stream_rows")
@dataclass(frozen=True)
class Rows:
    """An outcome (n,), treatments (n, k) and controls (n, d)."""

    outcome: Floats
    treatment: Floats
    controls: Floats

    def __len__(self) -> int:
        return len(self.outcome)

    def take(self, rows: slice | Ints) -> "Rows":
        """Keep some rows."""
        return Rows(self.outcome[rows], self.treatment[rows], self.controls[rows])


def stack(parts: Sequence[Rows]) -> Rows:
    """Join rows in a new block. A control that arrived later is zero before it did.

    The layout is always the same, so that sums round alike however rows were cut.
    """
    size = sum(map(len, parts))
    width = max(part.controls.shape[1] for part in parts)
    treatment = np.empty((size, parts[0].treatment.shape[1]), order="F")
    controls = np.zeros((size, width), order="F")
    start = 0
    for part in parts:
        rows = slice(start, start + len(part))
        treatment[rows] = part.treatment
        controls[rows, : part.controls.shape[1]] = part.controls
        start = rows.stop
    return Rows(np.concatenate([part.outcome for part in parts]), treatment, controls)


def padded(values: Floats, size: int, fill: float = 0.0) -> Floats:
    """Lengthen the first axis to `size`."""
    if len(values) == size:
        return values
    more = np.full((size - len(values), *values.shape[1:]), fill, dtype=values.dtype)
    return np.concatenate([values, more])
