"""A mini-batch of encoded rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.design import Design
from orthoreg.streaming.clusters import keys_of
from orthoreg.streaming.losses import NamedLoss


@dataclass(frozen=True)
class Batch:
    """An outcome (n,), treatments (n, k) and controls (n, d)."""

    outcome: Floats
    treatment: Floats
    controls: Floats
    weights: Floats
    offset: Floats
    clusters: tuple[Ints, ...] = ()  # each way's keys

    def __len__(self) -> int:
        return len(self.outcome)

    def take(self, rows: slice | Ints) -> "Batch":
        """Keep some rows."""
        return Batch(
            self.outcome[rows],
            self.treatment[rows],
            self.controls[rows],
            self.weights[rows],
            self.offset[rows],
            tuple(way[rows] for way in self.clusters),
        )

    def derivative(self, loss: NamedLoss, index: Floats) -> Floats:
        """Give each row's weight times ℓ′, at an index that leaves out the offset."""
        return self.weights * loss.derivative(self.outcome, index + self.offset)

    def curvature(self, loss: NamedLoss, index: Floats) -> Floats:
        """Give each row's weight times ℓ″, at an index that leaves out the offset."""
        return self.weights * loss.curvature(self.outcome, index + self.offset)


def batch_of(design: Design, controls: tuple[str, ...]) -> Batch:
    """Give a design's rows, with the named controls in that order."""
    values = design.dense
    if design.sparse is not None:
        values = np.hstack([values, design.sparse.toarray()])
    if controls != design.names.controls:
        values = values[:, pd.Index(design.names.controls).get_indexer(controls)]
    keys = tuple(map(keys_of, design.clusters))
    offset = np.zeros(design.nobs) if design.offset is None else design.offset
    return Batch(
        design.outcome, design.treatment, values, design.row_weights, offset, keys
    )


def stack(parts: Sequence[Batch]) -> Batch:
    """Join rows in a new block. A control that arrived later is zero before it did.

    The layout is always the same, so that sums round alike however rows were cut.
    """
    size = sum(map(len, parts))
    width = max(part.controls.shape[1] for part in parts)
    controls = np.zeros((size, width), order="F")
    start = 0
    for part in parts:
        controls[start : start + len(part), : part.controls.shape[1]] = part.controls
        start += len(part)
    ways = zip(*(part.clusters for part in parts), strict=True)
    return Batch(
        outcome=np.concatenate([part.outcome for part in parts]),
        treatment=np.asfortranarray(np.vstack([part.treatment for part in parts])),
        controls=controls,
        weights=np.concatenate([part.weights for part in parts]),
        offset=np.concatenate([part.offset for part in parts]),
        clusters=tuple(map(np.concatenate, ways)),
    )


def padded(values: Floats, size: int, fill: float = 0.0) -> Floats:
    """Lengthen the first axis to `size`."""
    more = np.full((size - len(values), *values.shape[1:]), fill, dtype=values.dtype)
    return np.concatenate([values, more])
