"""Conditions e·φ(u) in which φ is estimated so that its derivatives average zero."""

import math
from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.inference.conditions import Conditions
from orthoreg.inference.residuals import Residuals
from orthoreg.models.plr.basis import Basis, Products, chunks, residuals
from orthoreg.saved import record


@record("smooth_conditions")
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
            terms, codes = self.basis.terms(part), self.basis.codes(part)
            out[:, span] = _combine(phi[:, :, None], terms, codes)[:, 0]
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
        values = _combine(both, terms, self.basis.codes(rows))
        return values[:, :1] * residuals(rows) - values[:, 1:]


def conditions(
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


def _combine(coefficients: Floats, terms: Floats, codes: Ints | None) -> Floats:
    if codes is None:
        return coefficients[0] @ terms
    return np.einsum("njyb,jbn->jyn", coefficients[codes], terms)
