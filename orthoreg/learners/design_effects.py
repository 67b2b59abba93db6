"""How many rows of a cluster tell as much of a function as one independent row would.

A search that counted them all would fit the clusters' own shocks by the controls that
are set for clusters. Sums by cluster cannot warn of that, since the fit shrinks those
very sums. So the noise gets a correlation within each way of cells (Moulton 1986).
"""

from dataclasses import dataclass, replace

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Task

_JUDGED_ON = 5000  # rows


@dataclass(frozen=True)
class SharedNoise:
    """The cells in which some weighted rows share their noise, and how far they do."""

    ways: tuple[Ints, ...]
    weights: Floats
    correlations: Floats  # by way
    copies: float  # where effects are absorbed, the rows count as copies of fewer

    @classmethod
    def of(
        cls, cells: Ints | None, weights: Floats, copies: float = 1.0
    ) -> "SharedNoise":
        """Take `Block.cells`, with no correlation yet."""
        each = () if cells is None else cells.T
        codes = (np.unique(x, return_inverse=True)[1] for x in each)
        ways = tuple(x for x in codes if x.max() + 1 < len(x))
        return cls(ways, weights, np.zeros(len(ways)), copies)

    def repeats(self, values: Floats) -> Floats:
        """Count how often each row of `values` repeats in a cell; (rows, ways)."""
        found = np.empty((len(values), len(self.ways)))
        if self.ways:
            root, shares = np.sqrt(self.weights), self.weights / self.weights.sum()
            for i, centre in enumerate(values @ shares):
                found[i] = self._repeats((values[i] - centre) * root)
        return found

    def _repeats(self, x: Floats) -> Floats:
        sums = (np.bincount(codes, x) for codes in self.ways)
        return np.array([one @ one for one in sums]) / (x @ x + 1e-300)

    def effects(self, repeats: Floats) -> Floats:
        """Give the factors by which it raises the variances of columns' scores."""
        return self.copies * (1 + (repeats - 1).clip(0) @ self.correlations)

    def of_values(self, values: Floats) -> Floats:
        """Give those `effects` for each row of `values`."""
        if not self.correlations.any():
            return np.full(len(values), self.copies)
        return self.effects(self.repeats(values))

    def estimated(
        self, residuals: Floats, df: Floats, repeats: Floats
    ) -> "SharedNoise":
        """Find the correlations, from standardised residuals of a fit to some columns.

        Each column has used its `df` on the cells' means, as far as it `repeats`.
        """
        n = len(residuals)
        sizes = np.array([np.bincount(codes)[codes].mean() for codes in self.ways])
        left = np.maximum(n - sizes - df @ repeats, sizes) / n
        seen = self._repeats(residuals)
        whole = seen / left / (1 + (seen / left - seen) / sizes)
        return replace(self, correlations=np.clip((whole - 1) / (sizes - 1), 0, 1))


def extra_rows(task: Task) -> Floats:
    """Count the further rows of a cell that repeat each control; (controls, ways)."""
    if "repeats" not in task.shared:
        task.shared["repeats"] = np.empty((len(task.controls), 0))
        if task.clustered:
            rows = task.subsample(_JUDGED_ON)
            seen = SharedNoise.of(rows.cells, rows.row_weights).repeats(rows.dense.T)
            scattered = [(0, len(task.controls) - len(seen)), (0, 0)]
            task.shared["repeats"] = np.pad(seen - 1, scattered) * task.nobs / rows.nobs
    return task.shared["repeats"]


def control_repeats(task: Task) -> float:
    """Give how often a control repeats within a cell, on average."""
    return 1 + extra_rows(task).sum(axis=0).max(initial=0) / max(len(task.controls), 1)


def rows_for_lines(task: Task) -> float:
    """Count the independent rows from which the controls' slopes can be learnt."""
    return (task.nobs - task.n_levels) / control_repeats(task)
