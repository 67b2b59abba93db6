"""Moments e·φ(u), with φ a sum of powers and waves of the treatment's residual.

φ is estimated so that its derivatives have mean zero, which makes the moment
orthogonal of higher order. One pass gives the functions' cross-products.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.errors import DataError
from orthoreg.inference.gmm import Conditions
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.saved import record

# Smaller groups bias sample cumulants towards what first order gives.
MIN_GROUP = 30
FREQUENCY, WAVES = 0.6, 3
_CHUNK = 8192  # rows whose terms stay in the processor's cache
_CHUNK_NUMBERS = 2**19  # fewer rows are taken if each needs k × k numbers
_MAX_NUMBERS = 2_000_000  # groups × k × k
# The bias of e·φ is Σ cum(ξ, δ, …, δ)·mean(φ^(j)) / j!, for first-stage errors δ in
# u and ξ in e. These weigh the squared means for j = 2 to 5 against φ's variance.
# They count once per row, since variance falls with the rows and bias need not.
_PENALTIES = (1e-4, 2e-4, 1.5e-5, 5e-6)
_RIDGE = 1e-6  # residuals with few values have a singular Gram matrix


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

    def terms(self, rows: Residuals) -> Floats:
        """Evaluate the functions, in the shape (k, size, n)."""
        codes = _codes(rows, self.by)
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
    if n_groups * k * k > _MAX_NUMBERS:
        raise DataError(
            f"{by} has {n_groups:,} groups, too many for {k} treatments. Merge some, "
            "or leave by= out."
        )

    def sizes(rows: Residuals) -> Floats:
        total = np.zeros((n_groups, 2 + 2 * k))
        for group, part in _groups(rows, by):
            u, n = part.treatment, part.counts.sum()
            w = part.counts if part.weights is None else part.weights
            total[group] += np.concatenate([[n, w.sum()], w @ u, w @ (u * u)])
        return total

    total = sample.total(sizes)
    count, weight = total[:, :2].T
    if by is not None and (small := (count > 0) & (count < MIN_GROUP)).any():
        raise DataError(
            f"{small.sum():,} of the {(count > 0).sum():,} groups of {by} have fewer "
            f"than {MIN_GROUP} rows, too few to estimate the noise's moments. "
            "Merge the small groups, or leave by= out."
        )
    divisor = np.where(count > 0, weight, 1.0)[:, None]
    centre, square = np.split(total[:, 2:] / divisor, 2, axis=1)
    variance = square - centre**2
    # A group in which the residual is constant gets z = 0, and so no weight.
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
    size = min(_CHUNK, _CHUNK_NUMBERS // rows.treatment.shape[1] ** 2)
    for start in range(0, len(rows.outcome), size):
        span = slice(start, start + size)
        yield span, rows.take(span)


def _groups(rows: Residuals, by: str | None) -> Iterator[tuple[int, Residuals]]:
    """Cut a block into runs of rows that share a group."""
    if (codes := _codes(rows, by)) is None:
        yield from ((0, part) for _, part in chunks(rows))
        return
    ends = np.cumsum(np.bincount(codes))
    for group, members in enumerate(np.split(np.argsort(codes), ends[:-1])):
        yield from ((group, part) for _, part in chunks(rows.take(members)))


def _codes(rows: Residuals, by: str | None) -> Ints | None:
    return None if by is None else rows.columns[by].astype(np.intp, copy=False)


@record("conditions", "smooth")
@dataclass(frozen=True)
class SmoothConditions(Conditions):
    """One equation e·φ_j(u_j) per treatment, as coefficients on a `Basis`."""

    basis: Basis
    phi: Floats  # (groups, k, size)
    # What estimating φ takes from the rows of v·φ and u·φ, (groups, k, 1 + k, size).
    correction: Floats
    mean: Floats  # of φ_j·(v, u), (k, 1 + k)
    freedom: int  # directions in which φ was fitted to look non-Gaussian

    def instruments(self, rows: Residuals, derivative: int = 0) -> Floats:
        """Give each φ_j(u_j), or a derivative in u_j, in the shape (k, n)."""
        phi = self.phi
        for _ in range(derivative):
            phi = phi @ self.basis.derivative() / self.basis.scale[..., None]
        out = np.empty(rows.treatment.T.shape)
        for span, part in chunks(rows):
            terms = self.basis.terms(part)
            out[:, span] = self._combine(phi[:, :, None], terms, part)[:, 0]
        return out

    def values(self, rows: Residuals, params: Floats) -> Floats:
        return (self.instruments(rows) * rows.error(params)).T

    def scores(self, rows: Residuals, params: Floats) -> Floats:
        out = np.empty((len(params), len(rows.outcome)))
        for span, part in chunks(rows):
            parts = self.parts(part, self.basis.terms(part))
            out[:, span] = np.append(1.0, -params) @ parts
        return out.T

    def linear(self) -> tuple[Floats, Floats]:
        return self.mean[:, 0], self.mean[:, 1:]

    def parts(self, rows: Residuals, terms: Floats) -> Floats:
        """Give the scores of φ_j·(v, u), in the shape (k, 1 + k, n)."""
        both = np.concatenate([self.phi[:, :, None], self.correction], axis=2)
        values = self._combine(both, terms, rows)
        return values[:, :1] * residuals(rows) - values[:, 1:]

    def _combine(self, coefficients: Floats, terms: Floats, rows: Residuals) -> Floats:
        if (codes := _codes(rows, self.basis.by)) is None:
            return coefficients[0] @ terms
        return np.einsum("njyb,jbn->jyn", coefficients[codes], terms)


def smooth_conditions(
    products: Products, psi: Floats, order: int, freedom: int, centring: bool = False
) -> SmoothConditions:
    """Take from ψ the polynomial that leaves φ, …, φ^(order − 1) with mean zero.

    With the Appell polynomials A_j, whose derivatives have mean zero except the
    j-th, φ = ψ − Σ mean(ψ^(j)) A_j / j!. A row therefore moves mean(yφ) by
    yφ − Σ mean(y A_j) φ^(j) / j!, for any residual y. `centring` adds the row's
    effect through the mean of u, which is all else that a fixed ψ estimates.
    """
    derivative = products.basis.derivative()
    means = products.gram[:, :, 0]
    powers = [np.linalg.matrix_power(derivative, j) for j in range(order)]
    appell: list[Floats] = []  # each A_j / j!

    def project(function: Floats) -> Floats:
        for power, polynomial in zip(powers, appell, strict=False):
            size = ((function @ power) * means).sum(-1, keepdims=True)
            function = function - size * polynomial
        return function

    for j in range(order):
        monomial = np.zeros_like(means)
        monomial[..., j] = 1 / math.factorial(j)
        appell.append(project(monomial))
    phi = project(psi)
    correction = np.zeros_like(products.cross)
    for power, polynomial in zip(powers, appell, strict=True):
        correction += products.cross @ polynomial[..., None] * (phi @ power)[:, :, None]
    if centring:
        moved = products.cross @ project(psi @ derivative)[..., None]
        correction[..., 1] += moved[..., 0]
    mean = np.einsum("g,gjyb,gjb->jy", products.share, products.cross, phi)
    return SmoothConditions(products.basis, phi, correction, mean, freedom)


def stein_conditions(
    products: Products, order: int, matched: tuple[int, ...] = ()
) -> SmoothConditions:
    """Project z on the smooth functions whose first derivatives have mean zero.

    The projection is not rescaled, so a group with nearly Gaussian noise gets
    little weight. For each power in `matched`, φ also weighs that power of z as
    first order does, so that both estimate the same slope of a curved response.
    """
    basis = products.basis
    used = np.r_[0, 1, basis.degree + 1 : basis.size]
    gram = products.gram[..., used[:, None], used]
    derivative = basis.derivative()[used[:, None], used]
    means = [gram[..., 0]]  # of each function, and of its derivatives
    for _ in range(len(_PENALTIES) + 1):
        means.append(means[-1] @ derivative.T)
    cost = gram + _RIDGE * np.eye(len(used))
    count = products.count.sum()
    for penalty, mean in zip(_PENALTIES, means[2:], strict=True):
        cost += count * penalty * mean[..., None] * mean[..., None, :]
    constraints: list[Floats] = means[:order]
    for power in matched:
        with_power = products.gram[..., power, used]
        constraints.append(with_power - with_power[..., 1:2] * gram[..., 1])
    free = np.linalg.qr(np.stack(constraints, axis=-1), mode="complete")[0]
    free = free[..., len(constraints) :]
    across = free.swapaxes(-1, -2)
    best = free @ np.linalg.solve(across @ cost @ free, across @ gram[..., 1:2])
    psi = np.zeros(products.gram.shape[:-1])
    psi[..., used] = best[..., 0] * basis.scale[..., None]
    freedom = free.shape[-1] * int((products.count > 0).sum())
    return smooth_conditions(products, psi, order, freedom)
