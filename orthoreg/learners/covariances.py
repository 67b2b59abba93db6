"""Means and correlations of several samples of subfolds, from Grams or from rows.

The linear learners and the checks see the data through `FoldCovariances` alone. Grams
serve while p x p matrices fit in memory, and the rows themselves beyond that.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack, solve_triangular
from scipy.sparse.linalg import LinearOperator

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import InMemory
from orthoreg.errors import DataError, OrthoregError
from orthoreg.learners.base import Block, Task
from orthoreg.learners.grams import Grams, accumulate, centre_sparse, find_centre
from orthoreg.learners.layout import Layout

_GRAM_BYTES = 600e6
_PARTITION_GRAM_BYTES = 200e6  # merging holds those of several partitions
_LARGEST_SPARSE_BLOCK = 600


@dataclass(frozen=True)
class CentredRows:
    """Centred rows: `z` is [dense, targets], and sparse columns lie between."""

    centre: Floats
    z: Floats
    extra: sparse.csc_array
    n_dense: int
    subfolds: Ints
    weights: Floats

    def times(self, vectors: Floats) -> Floats:
        """Multiply the rows by (r, q) vectors, giving (r, n)."""
        between = slice(self.n_dense, self.n_dense + self.extra.shape[1])
        plain = np.delete(vectors, between, axis=1)
        used = np.flatnonzero(plain.any(axis=0))
        if 4 * len(used) < plain.shape[1]:
            values = plain[:, used] @ self.z.T[used]
        else:
            values = plain @ self.z.T
        return values + (self.extra @ vectors[:, between].T).T

    def sums(self, values: Floats, squared: bool = False) -> Floats:
        """Sum the columns, or their squares, with (r, n) weights."""
        if squared:
            starts = range(0, self.z.shape[1], 256)
            plain = np.hstack([values @ self.z[:, j : j + 256] ** 2 for j in starts])
        else:
            plain = values @ self.z
        extra = ((self.extra.power(2) if squared else self.extra).T @ values.T).T
        return np.hstack([plain[:, : self.n_dense], extra, plain[:, self.n_dense :]])

    def columns(self, columns: Ints) -> Any:
        """Give some columns, in ascending order; sparse if any of them is."""
        start, width = self.n_dense, self.extra.shape[1]
        before, after = columns[columns < start], columns[columns >= start + width]
        between = columns[len(before) : len(columns) - len(after)] - start
        if not len(between):
            return self.z.T[np.r_[before, after - width]].T
        left, right = (sparse.csc_array(self.z[:, j]) for j in (before, after - width))
        return sparse.hstack([left, self.extra[:, between], right], format="csr")


RowSummary: TypeAlias = Grams | CentredRows


def fits_grams(nobs: int, width: int, layout: Layout) -> bool:
    """Tell whether Gram matrices are the better way to hold the data."""
    matrices = 2 * layout.n_subfolds + max(layout.n_folds, 10)
    small = 8 * matrices * width**2 <= max(_GRAM_BYTES, 8 * nobs * width)
    return small and width <= max(2 * nobs, 500)


def has_room(task: Task, width: int) -> bool:
    """Tell whether so many columns can be fitted where a task's rows are."""
    size = 8 * task.layout.n_subfolds * width**2
    return isinstance(task.blocks, InMemory) or size <= _PARTITION_GRAM_BYTES


def cross_products(task: Task) -> RowSummary:
    """Sum a task's Gram matrices, or keep its rows if it is too wide for them."""
    if "source" not in task.shared:
        n_subfolds = task.layout.n_subfolds
        width = len(task.controls) + len(task.targets)
        if isinstance(task.blocks, InMemory):
            if not fits_grams(task.nobs, width, task.layout):
                return task.shared.setdefault("source", _centred(task.blocks.rows))
        elif not has_room(task, width):
            size = 8 * n_subfolds * width**2
            raise OrthoregError(
                f"A design of {len(task.controls):,} controls, whose Gram matrices "
                f"take {size / 1e6:,.0f} MB a partition (the limit is "
                f"{_PARTITION_GRAM_BYTES / 1e6:.0f}), is not supported for Dask "
                "frames. Use fewer controls or folds, or a pandas frame."
            )
        task.shared["source"] = task.blocks.reduce(
            partial(accumulate, n_subfolds=n_subfolds)
        )
    return task.shared["source"]


def training_covariances(task: Task) -> "FoldCovariances":
    """Describe each fold's training rows."""
    if "training" not in task.shared:
        task.shared["training"] = select(cross_products(task), task.layout.training)
    return task.shared["training"]


def whole_covariances(task: Task) -> "FoldCovariances":
    """Describe all the rows, as one sample."""
    if "whole" not in task.shared:
        every = np.ones((1, task.layout.n_subfolds), dtype=bool)
        task.shared["whole"] = select(cross_products(task), every)
    return task.shared["whole"]


def _centred(block: Block) -> CentredRows:
    centre = find_centre(block)
    d, t = block.dense.shape[1], block.targets.shape[1]
    z = np.empty((block.nobs, d + t), order="F")
    np.subtract(block.dense, centre[:d], out=z[:, :d])
    np.subtract(block.targets, centre[-t:], out=z[:, d:])
    extra = sparse.csc_array((block.nobs, 0))
    if block.sparse is not None:
        extra = sparse.csc_array(centre_sparse(block.sparse, centre[d:-t]))
    return CentredRows(centre, z, extra, d, block.subfolds, block.row_weights)


def with_new_targets(source: RowSummary, t: int, weights: Floats) -> RowSummary:
    """Replace the t targets by combinations of all the columns, (r, q)."""
    centre = np.append(source.centre[:-t], weights @ source.centre)
    if isinstance(source, CentredRows):
        z = np.vstack([source.z.T[:-t], source.times(weights)]).T
        return replace(source, centre=centre, z=z)

    def combined(values: Floats) -> Floats:
        return np.concatenate([values[..., :-t], values @ weights.T], axis=-1)

    p, edge = len(source.centre) - t, combined(weights @ source.products)
    products = np.empty((len(edge), len(centre), len(centre)))
    products[:, :p, :p] = source.products[:, :p, :p]
    products[:, p:], products[:, :, p:] = edge, edge.swapaxes(1, 2)
    return replace(source, centre=centre, sums=combined(source.sums), products=products)


@dataclass(frozen=True)
class FoldCovariances:
    """m samples of the q columns [controls, targets], about the source's centre."""

    count: Floats  # (m,)
    weight: Floats  # (m,)
    mean: Floats  # (m, q)
    scale: Floats  # (m, q) standard deviations; 0 where constant
    inverse: Floats  # (m, q) their reciprocals; 0 where constant
    # Weighted sums of products (m, q, q), or with `rows` each row's weight (m, n).
    table: Floats
    rows: CentredRows | None

    def covary(self, vectors: Floats, which: Ints) -> Floats:
        """Multiply ``vectors[i]``, (r, q), by sample ``which[i]``'s covariance."""
        m, r, q = vectors.shape
        product: Floats
        if self.rows is not None:
            values = self.rows.times(vectors.reshape(m * r, q)).reshape(m, r, -1)
            values *= self.table[which, None]
            product = self.rows.sums(values.reshape(m * r, -1)).reshape(m, r, q)
        elif q <= 64:
            product = vectors @ self.table[which]
        else:
            product = np.zeros(vectors.shape)
            for i, sample in enumerate(which):
                used = np.flatnonzero(vectors[i].any(axis=0))
                # A few rows at a time stay in the cache.
                for start in range(0, len(used), 64):
                    some = used[start : start + 64]
                    product[i] += vectors[i][:, some] @ self.table[sample, some]
        mean = self.mean[which, None]
        product *= _reciprocal(self.weight[which, None, None])
        return product - (vectors * mean).sum(axis=2, keepdims=True) * mean

    def correlate(self, vectors: Floats, which: Ints) -> Floats:
        """Do as `covary`, on standardised columns. Short vectors end in zeros."""
        inverse, width = self.inverse[which, None], vectors.shape[2]
        scaled = np.zeros((*vectors.shape[:2], inverse.shape[2]))
        scaled[..., :width] = vectors * inverse[..., :width]
        return (self.covary(scaled, which) * inverse)[..., :width]

    def with_targets(self, t: int) -> Floats:
        """Give the controls' correlations with the last t columns, (m, t, p)."""
        m, q = self.mean.shape
        units = np.broadcast_to(np.eye(t, q, q - t), (m, t, q))
        return self.correlate(units, np.arange(m))[..., : q - t]

    def correlation(self, sample: int, columns: Ints) -> Floats:
        """Give one sample's correlation matrix of some ascending columns."""
        if self.rows is None:
            block = np.empty((len(columns), len(columns)))
            for start in range(0, len(columns), 32):
                some = slice(start, start + 32)
                self.table[sample, columns[some]].take(columns, 1, block[some], "clip")
        else:
            z = self._weighted(sample, columns)
            block = (z.T @ z).toarray() if sparse.issparse(z) else z.T @ z
        mean, inverse = self.mean[sample, columns], self.inverse[sample, columns]
        weight = self.weight[sample]
        block = blas.dger(-weight, mean, mean, a=block.T, overwrite_a=1).T
        block *= inverse * _reciprocal(weight)
        block *= inverse[:, None]
        return block

    def operator(self, sample: int, columns: Ints) -> Floats | LinearOperator:
        """Give `correlation`, or only its action if it is large and sparse."""
        if self.rows is None or len(columns) <= _LARGEST_SPARSE_BLOCK:
            return self.correlation(sample, columns)
        if not self.rows.extra.shape[1]:
            return self.correlation(sample, columns)
        z = self._weighted(sample, columns)
        mean, inverse = self.mean[sample, columns], self.inverse[sample, columns]
        transposed = z.T * _reciprocal(self.weight[sample])

        def times(vector: Floats) -> Floats:
            scaled = vector * inverse
            return (transposed @ (z @ scaled) - mean * (mean @ scaled)) * inverse

        return LinearOperator((len(columns),) * 2, times, dtype=float)

    def _weighted(self, sample: int, columns: Ints) -> Any:
        assert self.rows is not None
        used = np.flatnonzero(self.table[sample])
        z, root = (
            self.rows.columns(columns)[used],
            np.sqrt(self.table[sample, used, None]),
        )
        return sparse.csr_array(z.multiply(root)) if sparse.issparse(z) else z * root


def select(source: RowSummary, masks: Bools) -> FoldCovariances:
    """Describe the samples that (m, subfolds) `masks` pick; if empty, a constant."""
    chosen, rows = masks.astype(float), None
    if isinstance(source, Grams):
        count, weight = chosen @ source.count, chosen @ source.weight
        q, table = len(source.centre), source.products
        if not np.array_equal(chosen, np.eye(len(table))):  # else no copy
            table = (chosen @ table.reshape(-1, q * q)).reshape(-1, q, q)
        mean, square = chosen @ source.sums, table.diagonal(axis1=1, axis2=2)
    else:
        rows, table = source, chosen[:, source.subfolds]
        count, weight = table @ (source.weights > 0), table @ source.weights
        table *= source.weights
        mean, square = source.sums(table), source.sums(table, squared=True)
    mean, square = (sums * _reciprocal(weight[:, None]) for sums in (mean, square))
    if not np.isfinite(square).all():
        raise DataError(
            "Some column is so large that its square overflows. Rescale it."
        )
    variance = square - mean**2
    # What is left of a constant is rounding: in these sums, or in the data.
    varies = variance > 1e-12 * square + (1e-15 * source.centre) ** 2
    scale = np.sqrt(np.where(varies, variance, 0.0))
    inverse = varies / np.where(varies, scale, 1.0)
    return FoldCovariances(count, weight, mean, scale, inverse, table, rows)


def _reciprocal(weight: Floats) -> Floats:
    return 1 / np.where(weight > 0, weight, 1.0)


def regress(whole: FoldCovariances, columns: Ints, t: int) -> tuple[Floats, Floats]:
    """Give standardised targets' residual covariance and (t, columns) coefficients."""
    q, size = whole.mean.shape[1], len(columns)
    matrix = whole.correlation(0, np.concatenate([columns, np.arange(q - t, q)]))
    left, coef = matrix[size:, size:], np.zeros((t, size))
    if not size:
        return left, coef
    factor, order, rank, _ = lapack.dpstrf(matrix[:size, :size].T, tol=1e-12, lower=1)
    if not rank:
        return left, coef
    order, factor = order[:rank] - 1, factor[:rank, :rank]
    half = solve_triangular(
        factor, matrix[order, size:], lower=True, check_finite=False
    )
    coef[:, order] = solve_triangular(
        factor, half, lower=True, trans=1, check_finite=False
    ).T
    return left - half.T @ half, coef
