"""Weighted least squares with a slope for each level, in time linear in the rows.

A level's *own* regressors, its constants and slopes, are zero outside its rows. So
Gram-Schmidt makes them orthogonal in all levels at once, and `Absorber` does the rest:
the effects that levels *share*, such as weeks, and the *dense* columns.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks, add_each
from orthoreg.crossfit.absorb import Absorber, NormalEquations, cross_table
from orthoreg.crossfit.fixed_effects import Regressors, times_slope
from orthoreg.design import Factor

_ROUNDING = 1e-13  # as a share of a sum of squares


@dataclass(frozen=True)
class LevelRows:
    """One block's regressors, with its outcome and weights."""

    own: tuple[Factor, ...]  # each nested in the next; the last is the treatment
    shared: tuple[Factor, ...]
    dense: Floats
    outcome: Floats
    weights: Floats

    @property
    def regressors(self) -> Regressors:
        """All of the regressors."""
        return Regressors(self.own + self.shared, self.dense, self.weights)

    @property
    def levels(self) -> Ints:
        """Each row's level."""
        return self.own[-1].codes

    @property
    def treatment(self) -> Floats:
        """The column that has a slope for each level."""
        return np.asarray(self.own[-1].slope)

    def given(self, slopes: Floats) -> "LevelRows":
        """Move the treatment to the outcome's side, with these slopes."""
        outcome = self.outcome - slopes[self.levels] * self.treatment
        return replace(self, own=self.own[:-1], outcome=outcome)


@dataclass(frozen=True)
class LevelRegression:
    """The k slopes, and the coefficients of the dense columns."""

    # Their own regressors are orthonormal, and the dense columns and the outcome are
    # residuals.
    rows: Blocks[LevelRows]
    equations: NormalEquations
    scale: Floats  # per level, what its treatment was multiplied by; 0 if it is fixed
    slopes: Floats
    identified: Bools
    coef: Floats
    coef_identified: Bools
    gram_inverse: Floats  # of the dense columns' residuals
    dense_slopes: Floats  # (p, k): each dense column's own slopes on the treatment

    @classmethod
    def of(cls, rows: Blocks[LevelRows], n_leading: int) -> "LevelRegression":
        """Regress the outcome, and find what the data do not identify.

        For the latter, a random sum of the shared and dense regressors is regressed
        too. A slope is identified only if it then comes out as zero.
        """
        n_own = rows.reduce(lambda block: len(block.own), max)
        rows, scale = _orthonormal(rows, n_own)
        regressors = rows.map(lambda block: block.regressors)
        absorber = Absorber.on(regressors, slice(0, n_own), n_leading)
        equations, net = absorber.equations, absorber.controls
        stop, centre = equations.orthogonal.stop, net.effects.centre
        rng = np.random.default_rng(0)
        size = np.sqrt(absorber.weight * (abs(net.variance) + _ROUNDING * centre**2))
        planted = rng.uniform(1, 2, len(size)) / np.where(size > 0, size, 1.0)
        shared = rng.normal(size=len(equations.scale) - stop) * equations.scale[stop:]

        def with_probe(block: LevelRows) -> Floats:
            probe = (block.dense - centre) @ planted
            probe += Regressors(block.shared, block.dense).spread(shared)
            return np.array([block.outcome, probe]).T

        def finished(block: LevelRows, dense: Floats, left: Floats) -> LevelRows:
            return replace(block, dense=dense, outcome=left[:, 0])

        both = absorber.fit(rows.map(with_probe))[0]
        outcome = rows.map(lambda block: block.outcome[:, None])
        left = absorber.residuals(outcome, both.combine(np.eye(1, 2)))
        treatments = slice(stop - len(scale), stop)
        slopes, probe_slopes = both.values[:, treatments]
        coef, probe_coef = both.slopes
        return cls(
            rows.map(finished, net.residuals, left).keep(),
            equations,
            scale,
            slopes=slopes * scale,
            identified=(scale > 0) & (np.abs(probe_slopes) < 1e-6),
            coef=coef,
            coef_identified=np.abs(probe_coef / planted - 1) < 1e-4,
            gram_inverse=net.gram_inverse,
            dense_slopes=net.effects.values[:, treatments] * scale,
        )

    def fitted(self, columns: Blocks[Floats], n_leading: int) -> Blocks[Floats]:
        """Give the fit of other (n, c) columns on the same regressors."""
        regressors = self.rows.map(lambda block: block.regressors)
        own = slice(0, self.rows.reduce(lambda block: len(block.own), max))
        left = Absorber.on(regressors, own, n_leading).demean(columns)
        return columns.map(np.subtract, left)

    def representer(
        self, matrix: Floats
    ) -> tuple[Callable[[LevelRows, slice], Floats], Floats]:
        """Give how a row's weighted outcome moves ``matrix @ (slopes, coef)``.

        The function takes a block and some of its rows. With it comes the matrix's
        part of the inverse Gram matrix. Only identified estimates may be read.
        """
        equations, k = self.equations, len(self.scale)
        on_slopes, on_coef = matrix[:, :k], np.zeros((len(matrix), len(self.coef)))
        on_coef[:, : matrix.shape[1] - k] = matrix[:, k:]
        on_coef -= on_slopes @ self.dense_slopes.T
        stop = equations.orthogonal.stop
        sums = np.zeros((len(matrix), len(equations.scale)))
        sums[:, stop - k : stop] = on_slopes * self.scale
        effects = equations.solve(sums, 1e-10 * np.linalg.norm(sums, axis=1)).T.copy()
        coef = self.gram_inverse @ on_coef.T

        def weights(block: LevelRows, at: slice) -> Floats:
            total, start = block.dense[at] @ coef, 0
            for factor in block.own + block.shared:
                part = effects.take(start + factor.codes[at].astype(np.intp), axis=0)
                total += part if factor.slope is None else part * factor.slope[at, None]
                start += len(factor.levels)
            return total

        return weights, sums @ effects + on_coef @ coef

    def responses(
        self, changes: Blocks[tuple[Ints, Floats]], count: int
    ) -> tuple[Floats, Floats, Floats]:
        """Give the estimates' response to `count` changes in the outcome, a row each.

        `changes` gives the change that each row belongs to, and the row's weight times
        its size. The answer is the slopes' response with all else held fixed, what the
        shared and dense regressors add to it, and the dense coefficients' response.
        """
        equations, k = self.equations, len(self.scale)
        cross, units = equations.cross, equations.scale[equations.orthogonal.stop :]

        def sums(block: LevelRows, changes: tuple[Ints, Floats]) -> tuple[Floats, ...]:
            which, size = changes
            change = [Factor("", which, pd.RangeIndex(count))]
            own = cross_table(change, block.own, size)
            shared = _as_array(cross_table(change, block.shared, size)) * units
            dense = [np.bincount(which, size * x, count) for x in block.dense.T]
            return (
                _as_array(own[:, -k:]),
                shared - _as_array(own @ cross),
                np.reshape(dense, (-1, count)).T,
            )

        own, shared, dense = self.rows.map(sums, changes).reduce(tuple, add_each)
        size = np.hypot(*(np.linalg.norm(x, axis=1) for x in (own, shared)))
        effects = equations.solve_remaining(shared, 1e-9 * size)
        coef = dense @ self.gram_inverse
        indirect = -(cross[-k:] @ effects.T).T * self.scale
        return own * self.scale, indirect - coef @ self.dense_slopes, coef


def level_totals(codes: Ints, k: int, *columns: Floats | None) -> Floats:
    """Sum each column within the k levels; None counts their rows."""
    return np.array([np.bincount(codes, x, k) for x in columns])


def _orthonormal(
    rows: Blocks[LevelRows], count: int
) -> tuple[Blocks[LevelRows], Floats]:
    """Apply Gram-Schmidt to the `count` own regressors; also give the last's scale."""
    for later in range(count):
        squares = left = rows.reduce(partial(_products, later, later))
        for earlier in range(later):
            coef = rows.reduce(partial(_products, later, earlier))
            rows = rows.map(partial(_less_projection, later, earlier, coef))
        if later:
            left = rows.reduce(partial(_products, later, later))
        # A log price of 0, give or take rounding, is small only beside the others.
        moves = left > _ROUNDING * squares + 1e-20 * np.mean(left)
        scale = moves / np.sqrt(np.where(moves, left, 1.0))
        rows = rows.map(partial(_rescaled, later, scale))
    return rows.keep(), scale


def _products(later: int, earlier: int, block: LevelRows) -> Floats:
    """Multiply two own regressors, within each level of the `earlier` and finer one."""
    coarse, fine = block.own[later], block.own[earlier]
    values = times_slope(fine, times_slope(coarse, block.weights))
    return np.bincount(fine.codes, values, len(fine.levels))


def _less_projection(
    later: int, earlier: int, coef: Floats, block: LevelRows
) -> LevelRows:
    values, fine = block.own[later].slope, block.own[earlier]
    projection = times_slope(fine, coef[fine.codes])
    return _with_values(block, later, (1.0 if values is None else values) - projection)


def _rescaled(position: int, scale: Floats, block: LevelRows) -> LevelRows:
    factor = block.own[position]
    return _with_values(block, position, times_slope(factor, scale[factor.codes]))


def _with_values(block: LevelRows, position: int, values: Floats) -> LevelRows:
    own = list(block.own)
    own[position] = replace(own[position], slope=values)
    return replace(block, own=tuple(own))


def _as_array(matrix: Any) -> Floats:
    return matrix.toarray() if sparse.issparse(matrix) else matrix
