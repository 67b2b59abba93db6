"""How many rows of a cluster tell as much of a function as one independent row would.

A search that counted them all would fit the clusters' own shocks by the controls that
are set for clusters. Sums by cluster cannot warn of that, since the fit shrinks those
very sums. So the noise gets one correlation within clusters (Moulton 1986).
"""

from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Task

_JUDGED_ON = 5000  # rows


@dataclass(frozen=True)
class Clustering:
    """The clusters of some weighted rows."""

    codes: Ints
    weights: Floats
    size: float  # of a row's own cluster, on average

    @classmethod
    def of(cls, clusters: Ints, weights: Floats) -> "Clustering":
        """Number the clusters from zero."""
        _, codes, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
        return cls(codes, weights, float(sizes[codes].mean()))

    def sums(self, values: Floats) -> Floats:
        """Add up each row of `values` by cluster."""
        return np.array([np.bincount(self.codes, x) for x in values])

    def repeats(self, values: Floats) -> Floats:
        """Count how often each row of `values` repeats, up to a cluster's size."""
        if self.size == 1:
            return np.ones(len(values))
        root, centres = (
            np.sqrt(self.weights),
            values @ self.weights / self.weights.sum(),
        )
        each = zip(values, centres, strict=True)
        return np.array([self._repeats((x - centre) * root) for x, centre in each])

    def _repeats(self, x: Floats) -> float:
        sums = np.bincount(self.codes, x)
        return float(sums @ sums / (x @ x + 1e-300))

    def correlation(self, residuals: Floats, df: Floats, repeats: Floats) -> float:
        """Estimate the noise's, from standardised residuals of a fit to some columns.

        Each column has used its `df` on the clusters' means, as far as it `repeats`.
        """
        if self.size == 1:
            return 0.0
        count = len(self.codes) / self.size
        left = max(count - 1 - df @ repeats / self.size, 1.0) / count
        seen = self._repeats(residuals)
        whole = seen / left / (1 + (seen / left - seen) / self.size)
        return float(np.clip((whole - 1) / (self.size - 1), 0, 1))


def design_effects(correlation: float, repeats: Floats) -> Floats:
    """Give the factor by which that noise raises the variance of columns' scores."""
    return 1 + correlation * (repeats - 1).clip(0)


def control_repeats(task: Task) -> float:
    """Give how often a control repeats within a cluster, on average."""
    if "repeats" not in task.shared:
        task.shared["repeats"] = 1.0
        if task.blocks.reduce(lambda x: x.cells is not None and x.dense.size, max):
            rows = task.subsample(_JUDGED_ON)
            assert rows.cells is not None
            seen = Clustering.of(rows.cells, rows.row_weights).repeats(rows.dense.T)
            extra = max(np.sum(seen - 1), 0) / len(task.controls)
            task.shared["repeats"] = 1 + extra * task.nobs / rows.nobs
    return task.shared["repeats"]


def rows_for_lines(task: Task) -> float:
    """Count the independent rows from which the controls' slopes can be learnt."""
    return (task.nobs - task.n_levels) / control_repeats(task)
