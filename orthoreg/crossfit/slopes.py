"""Least squares with a slope for each level, in time linear in the rows.

The regressors are of three kinds. A level's *own* (its constants and slopes) are zero
outside its rows, so Gram-Schmidt makes them orthogonal in all levels at once. *Shared*
effects, such as weeks, are solved by conjugate gradients on what the own ones leave of
them (the Schur complement). *Dense* columns follow by the Frisch-Waugh theorem.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks, add_each
from orthoreg.crossfit.absorb import Regressors
from orthoreg.design import Factor
from orthoreg.errors import DataError
from orthoreg.linalg import conjugate_gradients, inverse
from orthoreg.notes import listing

_ROUNDING = 1e-13  # as a share of a sum of squares
_MAX_ITERATIONS = 50_000


@dataclass(frozen=True)
class Terms:
    """One block's regressors, with its outcome and weights."""

    own: tuple[Factor, ...]  # each nested in the next; the last is the treatment
    shared: tuple[Factor, ...]
    dense: Floats
    outcome: Floats
    weights: Floats

    @property
    def factors(self) -> Regressors:
        """The own and the shared effects."""
        return Regressors(self.own + self.shared, self.dense)


@dataclass(frozen=True)
class Regression:
    """The solution. Every effect's regressor in `terms` is scaled to a norm of one."""

    terms: Blocks[Terms]  # its dense columns and outcome are now residuals
    scale: Floats  # per level, what its treatment was multiplied by; 0 if it is fixed
    slopes: Floats
    identified: Bools
    coef: Floats  # of the dense columns
    coef_identified: Bools
    gram_inverse: Floats  # of their residuals
    dense_slopes: Floats  # (p, levels): their own slopes on the treatment
    equations: "Equations"

    def respond(self, changes: Blocks[tuple[Ints, Floats]], count: int) -> Any:
        """Give the estimates' response to `count` changes in the outcome at once.

        `changes` gives the change that each row belongs to, and the row's weight times
        its size. The answer is the slopes' response with all else
        held fixed, what the other regressors add to it, and the dense coefficients'.
        """

        def sums(terms: Terms, changes: tuple[Ints, Floats]) -> tuple[Any, ...]:
            which, size = changes
            change = [Factor("", which, pd.RangeIndex(count))]
            own = _cross(change, terms.own, size)
            shared = _dense(_cross(change, terms.shared, size))
            dense = [np.bincount(which, size * x, count) for x in terms.dense.T]
            return (
                _dense(own[:, -k:]),
                shared - _dense(own @ self.equations.cross),
                np.reshape(dense, (-1, count)).T,
            )

        k = len(self.scale)
        own, shared, dense = self.terms.map(sums, changes).reduce(tuple, add_each)
        size = np.hypot(*(np.linalg.norm(x, axis=1) for x in (own, shared)))
        effects = self.equations.solve_shared(shared, 1e-9 * size)
        coef = dense @ self.gram_inverse
        rest = -(self.equations.cross[-k:] @ effects.T).T * self.scale
        return own * self.scale, rest - coef @ self.dense_slopes, coef


@dataclass(frozen=True)
class Equations:
    """The normal equations of the effects. The own ones' block is the identity."""

    names: tuple[str, ...]
    cross: Any  # own by shared
    gram: Any  # shared by shared

    def solve_shared(self, right: Floats, tolerance: Floats) -> Floats:
        """Solve the Schur complement, for each row of `right`."""

        def times(v: Floats) -> Floats:
            return (self.gram @ v.T - self.cross.T @ (self.cross @ v.T)).T

        found, converged = conjugate_gradients(times, right, tolerance, _MAX_ITERATIONS)
        if not converged:
            raise DataError(
                f"Absorbing {listing(self.names)} did not converge: too few rows "
                "connect their levels. Absorb fewer or coarser effects."
            )
        return found

    def solve(self, right: Floats, tolerance: Floats) -> Floats:
        """Give the own and then the shared effects, for each row of `right`."""
        own, shared = np.split(right, [self.cross.shape[0]], axis=1)
        shared = self.solve_shared(shared - (self.cross.T @ own.T).T, tolerance)
        return np.hstack([own - (self.cross @ shared.T).T, shared])


def regress(terms: Blocks[Terms]) -> Regression:
    """Regress the outcome on all the terms, and find what the data do not identify.

    For the latter, a random sum of the shared and dense regressors is regressed too.
    A slope is identified only if it then comes out as zero.
    """
    terms, scale = _orthonormal(terms)
    cross, gram, names = terms.reduce(
        _products, lambda a, b: (a[0] + b[0], a[1] + b[1], a[2])
    )
    equations, k = Equations(names, cross, gram), len(scale)
    weight, totals, squares = terms.reduce(_moments, add_each)
    centre, rng = totals / weight, np.random.default_rng(0)
    size = np.sqrt(np.maximum(squares - totals * centre, _ROUNDING * squares))[:-1]
    planted = rng.uniform(1, 2, len(size)) / np.where(size > 0, size, 1.0)
    effects = rng.normal(size=gram.shape[0])

    def columns(block: Terms) -> Floats:
        z = np.empty((len(block.outcome), len(centre) + 1), order="F")
        z[:, :-2], z[:, -2] = block.dense - centre[:-1], block.outcome - centre[-1]
        z[:, -1] = z[:, :-2] @ planted
        z[:, -1] += Regressors(block.shared, block.dense).spread(effects)
        return z

    def sums(block: Terms, z: Floats) -> tuple[Floats, Floats]:
        right = [block.factors.level_sums(block.weights * x) for x in z.T]
        return np.array(right), np.einsum("i,ij,ij->j", block.weights, z, z)

    def residuals(block: Terms, z: Floats) -> Floats:
        for column, own in zip(z.T, fitted, strict=True):
            column -= block.factors.spread(own)
        return z

    z = terms.map(columns)
    right, norms = terms.map(sums, z).reduce(tuple, add_each)
    fitted = equations.solve(right, 1e-12 * np.sqrt(norms))
    z = terms.map(residuals, z).keep()
    total = terms.map(lambda block, x: x.T * block.weights @ x, z).reduce(np.copy)
    varies = np.diag(total)[:-2] > _ROUNDING * norms[:-2] + 1e-30 * squares[:-1]
    total = total[:-2] * varies[:, None]
    gram_inverse = inverse(total[:, :-2] * varies)[0] if len(size) else total[:, :0]
    coef, probe = (gram_inverse @ total[:, -2:]).T
    own = fitted[:, cross.shape[0] - k : cross.shape[0]]

    def finished(block: Terms, z: Floats) -> Terms:
        return replace(block, dense=z[:, :-2], outcome=z[:, -2] - z[:, :-2] @ coef)

    return Regression(
        terms.map(finished, z).keep(),
        scale,
        (own[-2] - coef @ own[:-2]) * scale,
        (scale > 0) & (np.abs(own[-1] - probe @ own[:-2]) < 1e-6),
        coef,
        np.abs(probe / planted - 1) < 1e-4,
        gram_inverse,
        own[:-2] * scale,
        equations,
    )


def _orthonormal(terms: Blocks[Terms]) -> tuple[Blocks[Terms], Floats]:
    """Make the own regressors orthogonal, and scale all effects' to a norm of one."""

    def products(a: int, b: int, block: Terms) -> Floats:
        one, other = block.factors.factors[a], block.factors.factors[b]
        values = block.weights * _values(one) * _values(other)
        return np.bincount(other.codes, values, len(other.levels))

    def changed(a: int, b: int, coef: Floats, block: Terms) -> Terms:
        factors, n = list(block.factors.factors), len(block.own)
        part = coef[factors[b].codes] * _values(factors[b])
        slope = part if a == b else _values(factors[a]) - part
        factors[a] = replace(factors[a], slope=slope)
        return replace(block, own=tuple(factors[:n]), shared=tuple(factors[n:]))

    n, m = terms.reduce(lambda block: (len(block.own), len(block.shared)), max)
    for a in [*range(n, n + m), *range(n)]:
        before = left = terms.reduce(partial(products, a, a))
        for b in range(a if a < n else 0):
            coef = terms.reduce(partial(products, a, b))
            terms = terms.map(partial(changed, a, b, coef))
            left = terms.reduce(partial(products, a, a)) if b == a - 1 else left
        # A log price of 0, give or take rounding, is small only beside the others.
        moves = left > _ROUNDING * before + 1e-20 * np.mean(left)
        scale = moves / np.sqrt(np.where(moves, left, 1.0))
        terms = terms.map(partial(changed, a, a, scale))
    return terms.keep(), scale


def _values(factor: Factor) -> Any:
    return 1.0 if factor.slope is None else factor.slope


def _cross(left: Sequence[Factor], right: Sequence[Factor], weights: Floats) -> Any:
    """Multiply two sets of factors' columns; sparsely, if few of their levels meet."""
    shape = tuple(sum(len(f.levels) for f in factors) for factors in (left, right))
    if not (left and right):
        return np.zeros(shape)
    dense = np.prod(shape) <= 5 * len(weights) * len(left) * len(right)

    def table(a: Factor, b: Factor) -> Any:
        values, size = weights * _values(a) * _values(b), (len(a.levels), len(b.levels))
        if not dense:
            return sparse.csr_array((values, (a.codes, b.codes)), size)
        cells = a.codes * np.int64(size[1]) + b.codes
        return np.bincount(cells, values, size[0] * size[1]).reshape(size)

    tables = [[table(a, b) for b in right] for a in left]
    return np.block(tables) if dense else sparse.block_array(tables, format="csr")


def _products(block: Terms) -> tuple[Any, Any, tuple[str, ...]]:
    own, shared, weights = block.own, block.shared, block.weights
    gram = sparse.csr_array(_cross(shared, shared, weights))
    return _cross(own, shared, weights), gram, tuple(f.name for f in shared)


def _moments(block: Terms) -> tuple[float, Floats, Floats]:
    z = [*block.dense.T, block.outcome]
    sums = np.array([(block.weights @ x, block.weights @ x**2) for x in z])
    return float(block.weights.sum()), sums[:, 0], sums[:, 1]


def _dense(matrix: Any) -> Floats:
    return matrix.toarray() if sparse.issparse(matrix) else matrix
