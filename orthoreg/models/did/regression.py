"""Least squares on groups of units and their controls, within one comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.design import Design, Factor
from orthoreg.inference.covariance import sum_by

_BALANCED = 200  # beside a learner, further controls are left to it


def labels_of(design: Design) -> list[Factor]:
    """List the categorical controls and the absorbed groups, each once."""
    return list({x.name: x for x in design.fixed_effects}.values())


def without(design: Design, labels: Sequence[Factor]) -> Design:
    """Leave some labels out of the controls and the absorbed groups."""
    if not (names := {label.name for label in labels}):
        return design
    kept = [term for term in design.names.control_terms if term.name not in names]
    design = design.with_terms(kept)
    absorbed = tuple(x for x in design.absorbed if x.name not in names)
    left = replace(design.names, absorbed=tuple(x.name for x in absorbed))
    return replace(design, names=left, absorbed=absorbed)


def _plain(design: Design) -> Ints:
    """List the controls that are no label's dummies."""
    plain = np.ones(len(design.names.controls), dtype=bool)
    for term in design.names.control_terms:
        if term.name in design.absorbable:
            plain[term.start : term.stop] = False
    return np.flatnonzero(plain)


def is_crowded(design: Design, most: int) -> bool:
    """Tell whether a learner is left some controls, if the `most` can be balanced."""
    return len(_plain(design)) > min(most, _BALANCED)


def regressors(design: Design, units: Ints, learnt: bool) -> tuple[Ints, Floats, int]:
    """Give some units' groups and (p, n) controls, and how many of those are dummies.

    The groups are the levels of the label that has most. The others have dummies.
    """
    labels = sorted(labels_of(design), key=lambda label: -len(label.levels))
    columns = _plain(design)[: _BALANCED if learnt else None]
    dummies = [
        (x.codes[units] == np.unique(x.codes[units])[x.slope is None :, None])
        * (1.0 if x.slope is None else x.slope[units])
        for x in (*labels[1:], *(x for x in design.absorbed if x.slope is not None))
    ]
    x = np.vstack([*dummies, design.control_columns(columns, rows=units).T])
    return labels[0].codes[units] if labels else 0 * units, x, len(x) - len(columns)


def group_sums(groups: Ints, values: Floats, size: int) -> Floats:
    """Add up each row of `values` in each of so many groups."""
    if size == 1:
        return values.sum(axis=1, keepdims=True)
    present, sums = sum_by(groups, values.T)
    totals = np.zeros((len(values), size))
    totals[:, present] = sums.T
    return totals


@dataclass(frozen=True)
class GroupRegression:
    """Weighted least squares. Units of weight zero are predicted, and not fitted."""

    groups: Ints
    weights: Floats
    z: Floats  # (p, n) controls: centred within the groups, and orthonormal
    nobs: int  # the units that are fitted, with their copies

    @classmethod
    def of(
        cls, groups: Ints, x: Floats, weights: Floats, nobs: int, most: int
    ) -> "GroupRegression":
        """Set it up; beyond the `most` controls, on their leading components."""
        bare = cls(groups, weights, x[:0], nobs)
        if not len(x):
            return bare
        x = x - x[:, -1:]  # a constant is then exactly zero
        before = np.sqrt(x**2 @ weights)
        x = bare.residuals(x)
        gram = (x * weights) @ x.T
        scale = np.sqrt(np.diag(gram))
        scale[scale <= 1e-9 * before] = np.inf
        values, vectors = np.linalg.eigh(gram / np.outer(scale, scale))
        rank = np.count_nonzero(values > 1e-11)
        levels = np.count_nonzero(np.bincount(groups, weights))
        most = max(min(most, nobs - int(levels) - 1), 0)
        leading = slice(len(x) - (rank if rank <= most else most // 2), None)
        axes = vectors[:, leading] / np.sqrt(values[leading]) / scale[:, None]
        return replace(bare, z=axes.T @ x)

    def solve(self, totals: Floats) -> Floats:
        """Give X (X′WX)⁻¹ X′ t for each row t of `totals`."""
        weight = np.bincount(self.groups, self.weights)
        means = group_sums(self.groups, totals, len(weight))
        means /= np.maximum(weight, 1e-300)
        return means.take(self.groups, axis=1) + (totals @ self.z.T) @ self.z

    def residuals(self, values: Floats) -> Floats:
        """Subtract the fit from each row of `values`."""
        return values - self.solve(values * self.weights)
