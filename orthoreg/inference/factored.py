"""A covariance of many effects that is never held as a matrix."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.errors import OrthoregError
from orthoreg.inference.covariance import TWO_WAY_FLOOR as FLOOR
from orthoreg.inference.covariance import with_unknown
from orthoreg.saved import record

MAX_MATRIX = 5_000  # rows of a covariance that is formed on demand
_CHUNK = 20_000


@record("factored_covariance")
@dataclass(frozen=True)
class Factored:
    """diag(`own`) + F′F, less that of the intersections for two-way clusters."""

    own: Floats  # (k,); NaN for an effect that has no standard error
    factor: Any  # F, of shape (r, k), in single precision
    unit: Floats  # (k,) of the columns of F, which keeps them in its range
    overlap: "Factored | None" = None

    @classmethod
    def of(cls, own: Floats, factor: Floats) -> "Factored":
        """Store `factor` in half the room."""
        unit = np.nan_to_num(np.linalg.norm(factor, axis=0))
        scaled = np.nan_to_num(factor) / np.where(unit > 0, unit, 1.0)
        return cls(own, scaled.astype(np.float32), unit)

    def two_way(self, second: "Factored", both: "Factored") -> "Factored":
        """Add a second way of clustering, and subtract the two ways' crossing."""
        factor = np.vstack([one.factor * one.unit for one in (self, second)])
        return replace(Factored.of(self.own + second.own, factor), overlap=both)

    def diagonal(self) -> Floats:
        """Give the effects' variances."""
        total = self.own + self.unit**2
        if self.overlap is None:
            return total
        return np.maximum(total - self.overlap.diagonal(), FLOOR * total)

    def scaled(self, by: Floats) -> "Factored":
        """Multiply each effect's standard error by a number."""
        overlap = self.overlap and self.overlap.scaled(by)
        unit = self.unit * np.nan_to_num(by)
        return replace(self, own=self.own * by**2, unit=unit, overlap=overlap)

    def take(self, order: Ints) -> "Factored":
        """Reorder the effects."""
        parts = self.own[order], self.factor[:, order], self.unit[order]
        return Factored(*parts, self.overlap and self.overlap.take(order))

    def variances(self, matrix: Any) -> Floats:
        """Give the variance of each row's combination of the effects."""
        matrix = sparse.csr_array(matrix)
        total, loadings = matrix**2 @ np.nan_to_num(self.own), self._loadings()
        for start in range(0, len(total), _CHUNK):
            rows = slice(start, start + _CHUNK)
            total[rows] += ((matrix[rows] @ loadings) ** 2).sum(axis=1)
        if self.overlap is not None:
            total = np.maximum(total - self.overlap.variances(matrix), FLOOR * total)
        return np.where(abs(matrix) @ np.isnan(self.own) > 0, np.nan, total)

    def times(self, matrix: Floats) -> Floats:
        """Multiply (k, c) columns by the covariance, with zero for what is unknown."""
        loadings = self._loadings()
        total = np.nan_to_num(self.own)[:, None] * matrix
        total += loadings @ (loadings.T @ matrix)
        return total if self.overlap is None else total - self.overlap.times(matrix)

    def between(self, matrix: Any) -> Floats:
        """Give the covariance between the rows' combinations of the effects."""
        matrix = sparse.csr_array(matrix)
        if matrix.shape[0] > MAX_MATRIX:
            raise OrthoregError(
                f"The covariance of {matrix.shape[0]:,} effects is too large to form; "
                f"the limit is {MAX_MATRIX:,}. bse has their errors, and t_test() that "
                "of any sum or difference."
            )
        shared = matrix @ self._loadings()
        total = (matrix * np.nan_to_num(self.own) @ matrix.T).toarray()
        total, variances = total + shared @ shared.T, self.variances(matrix)
        if self.overlap is not None:
            total -= np.nan_to_num(self.overlap.between(matrix))
            # The difference need not be semi-definite.
            size = np.sqrt(np.where(variances > 0, variances, np.inf))
            values, vectors = np.linalg.eigh(total / np.outer(size, size))
            root = vectors * np.sqrt(np.maximum(values, FLOOR))
            root *= (np.sqrt(variances) / np.linalg.norm(root, axis=1))[:, None]
            total = np.nan_to_num(root) @ np.nan_to_num(root).T
        return with_unknown(total, np.isnan(variances))

    def check_joint(self, count: int) -> None:
        """Refuse a joint test of more combinations than F can tell apart."""
        crossed = not np.nan_to_num(self.own).any()
        if count > (limit := max(len(self.factor) // 2, 1) if crossed else MAX_MATRIX):
            raise OrthoregError(
                f"This fit's covariance allows a joint test of {limit:,} hypotheses, "
                f"and not {count:,}. Test fewer, or use p_adjust()."
            )

    def __array__(self, dtype: Any = None, copy: Any = None) -> Floats:
        return self.between(sparse.eye_array(len(self.own)))

    def _loadings(self) -> Floats:
        loadings = np.array(self.factor.T, dtype=float, order="C")
        size = np.sqrt(np.einsum("ij,ij->i", loadings, loadings))
        return loadings * (self.unit / np.where(size > 0, size, 1.0))[:, None]
