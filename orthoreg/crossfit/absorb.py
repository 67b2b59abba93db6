"""Weighted least squares on fixed effects, without dummies, in time linear in the rows.

The largest effect's dummies are orthogonal, so they are eliminated exactly. The other
effects are solved by conjugate gradients on what is left (the Schur complement). Dense
columns follow by the Frisch-Waugh theorem; they are the few controls that cross-fitting
would extrapolate (see `safeguard`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks, add_each
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.fixed_effects import FixedEffects, Regressors, times_slope
from orthoreg.crossfit.groups import Group, GroupFactor
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError
from orthoreg.learners.grams import typical
from orthoreg.linalg import conjugate_gradients, inverse
from orthoreg.notes import listing

_MAX_ITERATIONS = 50_000
_ROUNDING = 1e-12  # a share of a regressor's squares


@dataclass(frozen=True)
class NormalEquations:
    """The effects' Gram matrix, with every regressor scaled to a norm of one.

    It is [[I, C], [C′, I + L]]: first the levels that are orthogonal to each other, and
    then the remaining ones. Vectors over the levels are the rows of an array.
    """

    names: tuple[str, ...]  # of the factors
    scale: Floats  # per level: one over its regressor's norm, or 0 if it is empty
    orthogonal: slice  # of the levels
    cross: Any  # C, dense or sparse
    links: Any  # L
    stretch: Floats  # Jacobi's preconditioner for the remaining levels
    # Per factor, the remaining levels that are sums of orthogonal ones, as a store is
    # of its weeks.
    coarser: tuple[Ints, ...]

    @classmethod
    def of(cls, regressors: Blocks[Regressors], orthogonal: slice) -> "NormalEquations":
        """Sum the rows' products. The factors in `orthogonal` must be so."""

        def merge(left: Any, right: Any) -> Any:
            return left[0], *add_each(left[1:], right[1:])

        sizes, squares, cross, links = regressors.reduce(
            partial(_products, orthogonal), merge
        )
        starts = np.cumsum([0, *(size for _, size, _ in sizes)])
        levels = slice(starts[orthogonal.start], starts[orthogonal.stop])
        scale = (squares > 0) / np.sqrt(np.where(squares > 0, squares, 1.0))
        rest = np.delete(scale, levels)
        cross = _scaled(cross, scale[levels], rest)
        owners = np.delete(np.repeat(np.arange(len(sizes)), np.diff(starts)), levels)
        left = 1 - (cross * cross).sum(axis=0)
        spanned = np.flatnonzero(left < _ROUNDING)
        # Little is left of a slope in a control that hardly moves within its levels.
        sloped = np.array([has_slope for *_, has_slope in sizes], bool)[owners]
        return cls(
            tuple(name for name, *_ in sizes),
            scale,
            levels,
            cross,
            _scaled(links + links.T, rest, rest),
            np.where(sloped & (left > _ROUNDING), left, 1.0) ** -0.5,
            tuple(spanned[owners[spanned] == j] for j in np.unique(owners[spanned])),
        )

    def solve(self, sums: Floats, tolerance: Floats) -> Floats:
        """Give the effects of each column, from its weighted `sums` by level."""
        right = sums * self.scale
        first = right[:, self.orthogonal]
        left = np.delete(right, self.orthogonal, axis=1) - first @ self.cross
        rest = self.solve_remaining(left, tolerance)
        first = first - (self.cross @ rest.T).T
        for some in self.coarser:  # so that a new week still gets its store's effect
            means = first @ self.cross[:, some]
            first = first - (self.cross[:, some] @ means.T).T
            rest[:, some] += means
        before, after = np.split(rest, [self.orthogonal.start], axis=1)
        return np.hstack([before, first, after]) * self.scale

    def solve_remaining(self, right: Floats, tolerance: Floats) -> Floats:
        """Solve (I + L − C′C)·x = `right`, for the levels that are not orthogonal."""
        scale = self.stretch

        def times(x: Floats) -> Floats:
            x = x * scale
            image = x + (self.links @ x.T - self.cross.T @ (self.cross @ x.T)).T
            return image * scale

        found, converged = conjugate_gradients(
            times, right * scale, tolerance, _MAX_ITERATIONS
        )
        if not converged:
            raise DataError(
                f"Absorbing {listing([x for x in dict.fromkeys(self.names) if x])} did "
                "not converge: too few rows connect their levels. Absorb fewer or "
                "coarser effects."
            )
        return found * scale


@dataclass(frozen=True)
class NetControls:
    """The dense columns, net of the fixed effects."""

    effects: FixedEffects
    residuals: Blocks[Floats]
    variance: Floats  # before that
    gram_inverse: Floats  # of the residuals; zero for a column that has none


@dataclass(frozen=True)
class Absorber:
    """Regresses any number of columns on the same effects and dense controls."""

    regressors: Blocks[Regressors]
    equations: NormalEquations
    weight: float  # of all the rows
    n_leading: int  # blocks in which to look for a centre
    projected: Ints  # the dense columns' positions among the design's controls
    groups: tuple[tuple[Group, pd.Index], ...] = ()

    @classmethod
    def of(cls, data: Dataset, projected: Ints) -> "Absorber":
        """Take the rows' absorbed effects and weights, and some of their controls."""
        regressors = data.blocks.map(
            lambda b: Regressors(b.absorbed, b.control_columns(projected), b.weights)
        ).keep()
        factors = data.template.absorbed
        sizes = [len(factor.levels) for factor in factors]
        largest = sizes.index(max(sizes)) if sizes else 0
        orthogonal = slice(largest, largest + bool(sizes))
        groups = [(f.group, f.levels) for f in factors if isinstance(f, GroupFactor)]
        absorber = cls.on(regressors, orthogonal, data.n_leading)
        return replace(absorber, projected=projected, groups=tuple(groups))

    @classmethod
    def on(
        cls, regressors: Blocks[Regressors], orthogonal: slice, n_leading: int
    ) -> "Absorber":
        """Take any regressors, of whose factors some are `orthogonal` to each other."""
        equations = NormalEquations.of(regressors, orthogonal)
        weight, count = regressors.reduce(
            lambda r: (float(r.row_weights.sum()), r.controls.shape[1]),
            lambda a, b: (a[0] + b[0], a[1]),
        )
        return cls(regressors, equations, weight, n_leading, np.arange(count))

    @property
    def n_levels(self) -> int:
        """The number of levels that have rows."""
        return int(np.count_nonzero(self.equations.scale))

    @cached_property
    def controls(self) -> NetControls:
        """The dense columns' own fit, which every regression shares."""
        columns = self.regressors.map(lambda r: r.controls)
        effects, variance = self._fit_levels(columns)
        residuals = self.residuals(columns, effects).keep()
        gram = self._products(residuals, residuals)
        varies = ~effects.explains(np.diag(gram) / self.weight, variance)
        gram = (gram + gram.T) / 2 * np.outer(varies, varies)
        gram_inverse = inverse(gram)[0] if len(gram) else gram
        return NetControls(effects, residuals, variance, gram_inverse)

    def fit(self, columns: Blocks[Floats]) -> tuple[FixedEffects, Floats]:
        """Regress (n, c) columns; also give their variances."""
        effects, variance = self._fit_levels(columns)
        if not len(self.projected):
            return effects, variance
        net = self.controls
        products = self._products(net.residuals, self.residuals(columns, effects))
        slopes = (net.gram_inverse @ products).T
        fitted = replace(
            effects,
            values=effects.values - slopes @ net.effects.values,
            projected=self.projected,
            origin=net.effects.centre,
            slopes=slopes,
        )
        return fitted, variance

    def demean(self, columns: Blocks[Floats]) -> Blocks[Floats]:
        """Give the residuals of (n, c) columns."""
        return self.residuals(columns, self.fit(columns)[0])

    def residuals(
        self, columns: Blocks[Floats], effects: FixedEffects
    ) -> Blocks[Floats]:
        """Give (n, c) columns less their fitted `effects`."""
        return columns.map(lambda x, r: effects.remove(x.copy("F"), r), self.regressors)

    def _products(self, left: Blocks[Floats], right: Blocks[Floats]) -> Floats:
        each = left.map(lambda a, b, r: r.weighted(a.T) @ b, right, self.regressors)
        return each.reduce(np.asarray)

    def _fit_levels(self, columns: Blocks[Floats]) -> tuple[FixedEffects, Floats]:
        centre = columns.first(self.n_leading).reduce(
            lambda x: (len(x), typical(x)), lambda a, b: b if b[0] > a[0] else a
        )[1]
        sums = columns.map(partial(_sums, centre), self.regressors)
        by_level, totals, squares = sums.reduce(tuple, add_each)
        equations, mean = self.equations, totals / self.weight
        effects = FixedEffects(
            equations.names,
            seen=equations.scale > 0,
            values=equations.solve(by_level, 1e-12 * np.sqrt(squares)),
            centre=centre if equations.names else centre + mean,
            projected=np.empty(0, dtype=int),
            origin=np.empty(0),
            slopes=np.empty((len(centre), 0)),
            groups=self.groups,
        )
        return effects, squares / self.weight - mean**2


def cross_table(
    left: Sequence[Factor], right: Sequence[Factor], weights: Floats
) -> Any:
    """Multiply two sets of factors' columns; sparsely, if few of their levels meet."""
    shape = tuple(sum(len(f.levels) for f in factors) for factors in (left, right))
    if not (left and right):
        return np.zeros(shape)
    dense = shape[0] * shape[1] <= 3 * len(weights) * len(left) * len(right)

    def table(a: Factor, b: Factor) -> Any:
        values = times_slope(a, times_slope(b, weights))
        size = len(a.levels), len(b.levels)
        if not dense:
            return sparse.csr_array((values, (a.codes, b.codes)), size)
        pairs = a.codes * np.int64(size[1]) + b.codes
        return np.bincount(pairs, values, size[0] * size[1]).reshape(size)

    tables = [[table(a, b) for b in right] for a in left]
    return np.block(tables) if dense else sparse.block_array(tables, format="csr")


def _products(orthogonal: slice, regressors: Regressors) -> tuple[Any, ...]:
    """Describe the factors, and give the diagonal, C and the upper half of L."""
    factors, weights = regressors.factors, regressors.row_weights
    rest = factors[: orthogonal.start] + factors[orthogonal.stop :]
    squares = [
        np.bincount(f.codes, times_slope(f, times_slope(f, weights)), len(f.levels))
        for f in factors
    ]
    starts = np.cumsum([0, *(len(factor.levels) for factor in rest)])
    links = sparse.csr_array((starts[-1], starts[-1]))
    for a, factor in enumerate(rest[:-1]):
        table = sparse.coo_array(cross_table([factor], rest[a + 1 :], weights))
        places = table.row + starts[a], table.col + starts[a + 1]
        links += sparse.csr_array((table.data, places), links.shape)
    return (
        [(f.name, len(f.levels), f.slope is not None) for f in factors],
        np.concatenate([np.empty(0), *squares]),
        cross_table(factors[orthogonal], rest, weights),
        links,
    )


def _scaled(matrix: Any, rows: Floats, columns: Floats) -> Any:
    scaled = matrix * columns * rows[:, None]
    return sparse.csr_array(scaled) if sparse.issparse(matrix) else scaled


def _sums(
    centre: Floats, columns: Floats, regressors: Regressors
) -> tuple[Floats, ...]:
    """Give centred columns' weighted sums by level, their totals and their squares."""
    by_level = np.empty((len(centre), sum(len(f.levels) for f in regressors.factors)))
    totals, squares = np.empty((2, len(centre)))
    for j, middle in enumerate(centre):
        column = columns[:, j] - middle
        weighted = regressors.weighted(column)
        by_level[j] = regressors.level_sums(weighted)
        totals[j], squares[j] = weighted.sum(), weighted @ column
    return by_level, totals, squares


def are_nested(data: Dataset, pairs: Any) -> list[bool]:
    """Tell of each pair of a block's factors if a level of the first has one second."""

    def ranges(block: Design) -> list[Ints]:
        found = []
        for inner, outer in pairs(block):
            # A level has one value if its largest is also its smallest.
            ends = np.full((2, len(inner.levels)), -(2**62))
            np.maximum.at(ends[0], inner.codes, outer.codes.astype(np.int64))
            np.maximum.at(ends[1], inner.codes, -outer.codes.astype(np.int64))
            found.append(ends)
        return found

    if not pairs(data.template):
        return []
    ends = data.blocks.reduce(ranges, lambda a, b: list(map(np.maximum, a, b)))
    return [bool((high + low <= 0).all()) for high, low in ends]
