"""Functions of a treatment's residual, and their means within groups.

Every built-in moment with estimated noise moments is e·φ(u), where φ is a sum of
these functions. One pass gives their cross-products; the rest is small algebra.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.errors import DataError
from orthoreg.inference.residuals import Residuals
from orthoreg.inference.sample import Sample
from orthoreg.saved import record

# Smaller groups bias sample cumulants towards what first order gives.
MIN_GROUP = 30
FREQUENCY, WAVES = 0.6, 3
_CHUNK = 8192  # rows whose terms stay in the processor's cache
_CHUNK_CELLS = 2**19  # fewer rows are taken if each needs k × k numbers
_MAX_CELLS = 2_000_000  # groups × k × k


@record("basis")
@dataclass(frozen=True)
class Basis:
    """1, z, …, z^degree, then sin and cos of ωz, 2ωz, …, for a standardised z."""

    degree: int
    waves: int
    frequency: float
    by: str | None  # the key of the groups' codes
    centre: Floats  # (groups, k)
    scale: Floats  # (groups, k)

    @property
    def size(self) -> int:
        """The number of functions."""
        return 1 + self.degree + 2 * self.waves

    def codes(self, rows: Residuals) -> Ints | None:
        """Give each row's group, if there are groups."""
        return _codes(rows, self.by)

    def terms(self, rows: Residuals) -> Floats:
        """Evaluate the functions, in the shape (k, size, n)."""
        codes = self.codes(rows)
        group = slice(1) if codes is None else codes
        z = (rows.treatment.T - self.centre[group].T) / self.scale[group].T
        out = np.empty((len(z), self.size, z.shape[1]))
        out[:, 0] = 1.0
        for power in range(1, self.degree + 1):
            np.multiply(out[:, power - 1], z, out=out[:, power])
        # One tangent gives every wave, by the half-angle and addition formulas.
        half = np.tan(z * (self.frequency / 2))
        share = 2 / (1 + half * half)
        sin, cos = out[:, self.degree + 1 :: 2], out[:, self.degree + 2 :: 2]
        sin[:, 0], cos[:, 0] = half * share, share - 1
        for i in range(1, self.waves):
            sin[:, i] = sin[:, i - 1] * cos[:, 0] + cos[:, i - 1] * sin[:, 0]
            cos[:, i] = cos[:, i - 1] * cos[:, 0] - sin[:, i - 1] * sin[:, 0]
        return out

    def derivative(self) -> Floats:
        """Give D, such that the coefficients a @ D are those of φ′ if a are φ's."""
        matrix = np.zeros((self.size, self.size))
        for power in range(1, self.degree + 1):
            matrix[power, power - 1] = power
        for i in range(self.waves):
            sin, frequency = self.degree + 1 + 2 * i, (i + 1) * self.frequency
            matrix[sin, sin + 1], matrix[sin + 1, sin] = frequency, -frequency
        return matrix


@dataclass(frozen=True)
class Products:
    """Weighted means, within each group and for each treatment's functions b."""

    basis: Basis
    share: Floats  # of the weight, (groups,)
    count: Floats  # of rows, (groups,)
    gram: Floats  # b b′, (groups, k, size, size)
    cross: Floats  # (v, u) b′, (groups, k, 1 + k, size)


def products(sample: Sample, degree: int, by: str | None = None) -> Products:
    """Standardise the treatments' residuals, and average their functions."""
    n_groups = 1
    if by is not None:
        n_groups += sample.blocks.reduce(
            lambda rows: int(rows.columns[by].max(initial=0)), max
        )
    k = len(sample.names.treatments)
    if n_groups * k * k > _MAX_CELLS:
        raise DataError(
            f"{by} has {n_groups:,} groups, too many for {k} treatments. Merge some, "
            "or leave by= out."
        )

    def sizes(rows: Residuals) -> Floats:
        total = np.zeros((n_groups, 2 + 2 * k))
        for group, part in _groups(rows, by):
            u, w = part.treatment, _weights(part)
            n = len(u) if part.frequencies is None else part.frequencies.sum()
            total[group] += np.concatenate([[n, w.sum()], w @ u, w @ (u * u)])
        return total

    total = sample.total(sizes)
    # A quadrature's rows stand for a sample of another size.
    count = np.array([float(sample.nobs)]) if by is None else total[:, 0]
    weight = total[:, 1]
    if by is not None and (small := (count > 0) & (count < MIN_GROUP)).any():
        raise DataError(
            f"{small.sum():,} of the {(count > 0).sum():,} groups of {by} have fewer "
            f"than {MIN_GROUP} rows, too few to estimate the noise's moments. "
            "Merge the small groups, or leave by= out."
        )
    divisor = np.where(count > 0, weight, 1.0)[:, None]
    centre, square = np.split(total[:, 2:] / divisor, 2, axis=1)
    variance = square - centre**2
    # A group in which the residual is constant gets z = 0, and so no say.
    scale = np.sqrt(np.where(variance > 1e-14 * square, variance, square))
    scale[scale == 0] = 1.0
    basis = Basis(degree, WAVES, FREQUENCY, by, centre, scale)

    def sums(rows: Residuals) -> Floats:
        total = np.zeros((n_groups, k, basis.size + 1 + k, basis.size))
        for group, part in _groups(rows, by):
            terms = basis.terms(part)
            right = terms if part.weights is None else terms * part.weights
            right = right.transpose(0, 2, 1)
            total[group, :, : basis.size] += terms @ right
            total[group, :, basis.size :] += residuals(part) @ right
        return total

    mean = sample.total(sums) / divisor[:, :, None, None]
    gram, cross = np.split(mean, [basis.size], axis=2)
    return Products(basis, weight / sample.weight, count, gram, cross)


def residuals(rows: Residuals) -> Floats:
    """Stack v and u, in the shape (1 + k, n)."""
    return np.vstack([rows.outcome, rows.treatment.T])


def chunks(rows: Residuals) -> Iterator[tuple[slice, Residuals]]:
    """Cut a block into short runs of rows."""
    size = min(_CHUNK, _CHUNK_CELLS // rows.treatment.shape[1] ** 2)
    for start in range(0, len(rows.outcome), size):
        span = slice(start, start + size)
        yield span, _take(rows, span)


def _take(rows: Residuals, which: slice | Ints) -> Residuals:
    return Residuals(
        rows.outcome[which],
        rows.treatment[which],
        rows.instrument[which],
        None if rows.weights is None else rows.weights[which],
        columns={key: values[which] for key, values in rows.columns.items()},
        frequencies=None if rows.frequencies is None else rows.frequencies[which],
    )


def _groups(rows: Residuals, by: str | None) -> Iterator[tuple[int, Residuals]]:
    """Cut a block into runs of rows that share a group."""
    if (codes := _codes(rows, by)) is None:
        yield from ((0, part) for _, part in chunks(rows))
        return
    ends = np.cumsum(np.bincount(codes))
    for group, members in enumerate(np.split(np.argsort(codes), ends[:-1])):
        yield from ((group, part) for _, part in chunks(_take(rows, members)))


def _codes(rows: Residuals, by: str | None) -> Ints | None:
    return None if by is None else rows.columns[by].astype(np.intp, copy=False)


def _weights(rows: Residuals) -> Floats:
    return np.ones(len(rows.outcome)) if rows.weights is None else rows.weights
