"""Project out fixed effects, without dummies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.design import Factor
from orthoreg.errors import DataError
from orthoreg.learners.conjugate import conjugate_gradients
from orthoreg.notes import listing

_MAX_ITERATIONS = 50_000


def without_singletons(factors: Sequence[Factor], nobs: int) -> Ints:
    """Give the rows left once those alone in a level are dropped, repeatedly."""
    rows, codes = np.arange(nobs), [factor.codes for factor in factors]
    while codes and len(rows):
        shared = np.logical_and.reduce([np.bincount(c)[c] > 1 for c in codes])
        if shared.all():
            break
        rows, codes = rows[shared], [c[shared] for c in codes]
    return rows


def is_nested(inner: Ints, outer: Ints) -> bool:
    """Tell whether each level of `inner` has one value of `outer`."""
    some = np.zeros(inner.max() + 1, dtype=outer.dtype)
    some[inner] = outer
    return bool((some[inner] == outer).all())


def degrees_of_freedom(factors: Sequence[Factor], clusters: Sequence[Factor]) -> int:
    """Count the effects as pyfixest does, leaving out those nested in `clusters`.

    The count includes the constant, and is 0 without effects.
    """
    free = [
        int(np.count_nonzero(np.bincount(factor.codes))) - 1
        for factor in factors
        if not any(is_nested(factor.codes, cluster.codes) for cluster in clusters)
    ]
    return sum(free) + 1 if factors else 0


@dataclass(frozen=True)
class Absorber:
    """The normal equations of weighted least squares on the effects' levels."""

    factors: tuple[Factor, ...]
    weights: Floats | None
    scale: Floats  # per level of all factors: 1 / sqrt(weight), or 0 if it is empty
    links: sparse.csr_array  # scaled weight shared by levels of different factors

    @property
    def seen(self) -> Bools:
        """Whether each level has rows."""
        return self.scale > 0

    def remove(self, columns: Floats) -> tuple[Floats, Floats]:
        """Demean centred `columns` in place.

        Gives the effects, (columns, levels), and each column's former variance.
        """
        right = np.empty((columns.shape[1], len(self.scale)))
        norms, totals = np.empty((2, columns.shape[1]))
        for j, column in enumerate(columns.T):
            weighted = column if self.weights is None else column * self.weights
            norms[j], totals[j] = weighted @ column, weighted.sum()
            right[j] = self.scale * _level_sums(self.factors, weighted)
        solution, converged = conjugate_gradients(
            lambda v: v + (self.links @ v.T).T,
            right,
            1e-12 * np.sqrt(norms),
            _MAX_ITERATIONS,
        )
        if not converged:
            raise DataError(
                f"Absorbing {listing([f.name for f in self.factors])} did not "
                "converge: too few rows connect their levels. Absorb fewer or "
                "coarser effects."
            )
        effects = solution * self.scale
        for column, effect in zip(columns.T, effects, strict=True):
            column -= spread(self.factors, effect)
        weight = len(columns) if self.weights is None else self.weights.sum()
        return effects, norms / weight - (totals / weight) ** 2


def make_absorber(factors: tuple[Factor, ...], weights: Floats | None) -> Absorber:
    """Set up the equations once, for any number of columns."""
    ones = np.ones(len(factors[0].codes)) if weights is None else weights
    totals = _level_sums(factors, ones)
    scale = (totals > 0) / np.sqrt(np.where(totals > 0, totals, 1.0))
    starts = np.cumsum([0, *(len(factor.levels) for factor in factors)])
    links = sparse.csr_array((len(scale), len(scale)))
    for a in range(len(factors)):
        for b in range(a):
            i, j = starts[a] + factors[a].codes, starts[b] + factors[b].codes
            links += sparse.csr_array((ones * scale[i] * scale[j], (i, j)), links.shape)
    return Absorber(factors, weights, scale, sparse.csr_array(links + links.T))


def _level_sums(factors: Sequence[Factor], values: Floats) -> Floats:
    return np.concatenate(
        [np.bincount(f.codes, values, len(f.levels)) for f in factors]
    )


def spread(factors: Sequence[Factor], effects: Floats) -> Floats:
    """Give each row the sum of its levels' `effects`, which lie on the last axis."""
    total, start = effects.take(factors[0].codes, axis=-1), len(factors[0].levels)
    for factor in factors[1:]:
        total += effects[..., start:].take(factor.codes, axis=-1)
        start += len(factor.levels)
    return total
