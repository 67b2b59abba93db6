"""Weighted ridge regressions of the treatments and the index, from running sums.

Write φ for the features, x for the treatments, c = ℓ″ for the curvature and
z = index − ℓ′/c for the working response. Then γ is the c-weighted regression of
x on φ, and g that of z − θ′x.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from orthoreg._typing import Floats, Ints
from orthoreg.learners.evidence import FIXED, LINEAR, evidence_penalty, posterior
from orthoreg.streaming.batch import padded
from orthoreg.streaming.losses import Diverged


@dataclass(frozen=True)
class RidgeSums:
    """Σcφφ′, Σcφ(x, z)′, Σcx(x, z)′ and Σℓ′², over `nobs` rows."""

    gram: Floats
    cross: Floats
    treatment_cross: Floats
    squares: float
    nobs: int

    def plus(self, other: "RidgeSums", sign: int = 1) -> "RidgeSums":
        """Add other rows, or take them out."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return RidgeSums(*(ours + sign * theirs for ours, theirs in pairs))

    def widened(self, size: int) -> "RidgeSums":
        """Append features that were zero on these rows."""
        gram = padded(padded(self.gram, size).T, size)
        return replace(self, gram=gram, cross=padded(self.cross, size))

    @property
    def dispersion(self) -> float:
        """The noise variance of z at unit weight."""
        return self.squares / self.gram[0, 0]


def accumulate(
    features: Floats, x: Floats, index: Floats, derivative: Floats, curvature: Floats
) -> RidgeSums:
    """Sum over rows, with the loss expanded around `index`."""
    features = features.astype(float)
    targets = np.column_stack([x * curvature[:, None], curvature * index - derivative])
    squares = float(derivative @ derivative)
    cross = features @ targets
    features *= np.sqrt(curvature)
    return RidgeSums(features @ features.T, cross, x.T @ targets, squares, len(x))


def sketch(
    features: Floats,
    x: Floats,
    index: Floats,
    derivative: Floats,
    curvature: Floats,
    coefficients: Floats,
    chances: Floats,
) -> RidgeSums:
    """Do as `accumulate`, but estimate Σcφφ′ by sampling rows with these `chances`.

    Residuals from `coefficients` are still summed over every row. So the solution
    is a Newton step with the whole gradient, and loses next to no precision.
    """
    kept = np.flatnonzero(np.diff(np.floor(np.cumsum(chances) + 0.5), prepend=0.0))
    rooted = features.take(kept, axis=1) * np.sqrt(curvature[kept] / chances[kept])
    gram = rooted @ rooted.T
    residuals = np.vstack([x.T, index]) - combine(coefficients, features)
    weighted = residuals * curvature
    weighted[-1] -= derivative
    scale = np.abs(weighted).max(axis=1) + 1e-300
    sums = [features @ row for row in (weighted / scale[:, None]).astype(np.float32)]
    rest = np.column_stack(sums) * scale
    cross = gram @ coefficients + rest
    square = coefficients.T @ cross + rest.T @ coefficients + residuals @ weighted.T
    return RidgeSums(gram, cross, square[:-1], float(derivative @ derivative), len(x))


def combine(coefficients: Floats, features: Floats) -> Floats:
    """Give coefficients′·features, without copying the features to double."""
    scale = np.abs(coefficients).max(axis=0) + 1e-300
    columns = (coefficients / scale).T.astype(np.float32, order="C")
    return np.array([column @ features for column in columns]) * scale[:, None]


def least_penalty(sums: RidgeSums, groups: Ints) -> Floats:
    """Give a ridge just large enough to be stable, in rows of average weight.

    The bias of θ is the product of the two nuisances' shrinkage. So γ always has
    this ridge, however much g is penalised.
    """
    rows = np.where(groups == LINEAR, 1e-6, 1e-2) * (groups != FIXED)
    return rows * sums.gram[0, 0] / sums.nobs + 1e-12 * np.abs(np.diag(sums.gram))


def factor(sums: RidgeSums, penalty: Floats) -> Floats:
    """Give the lower Cholesky factor of the penalised Σcφφ′."""
    matrix = sums.gram + np.diag(penalty)
    if not np.isfinite(matrix).all():
        raise Diverged
    return linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)


def solve(sums: RidgeSums, root: Floats) -> Floats:
    """Regress (x, z) on the features, given their `factor`."""
    return linalg.cho_solve((root, True), sums.cross, check_finite=False)


def joint_effect(sums: RidgeSums, coefficients: Floats) -> Floats:
    """Give x's coefficients when z is regressed on x and the features together."""
    left = sums.treatment_cross - sums.cross[:, :-1].T @ coefficients
    return np.linalg.lstsq(left[:, :-1], left[:, -1], rcond=None)[0]


def least_squares(features: Floats, groups: Ints, targets: Floats) -> Floats:
    """Regress the columns of `targets` on the features, with the least penalty."""
    zero = np.zeros(len(targets))
    sums = accumulate(features, targets, zero, zero, zero + 1)
    return solve(sums, factor(sums, least_penalty(sums, groups)))[:, :-1]


def whitened(features: Floats) -> Floats:
    """Give orthonormal combinations of the features, with a row per row."""
    features = features.astype(float)
    gram = features @ features.T
    root = np.linalg.cholesky(gram + np.diag(1e-2 + 1e-12 * np.diag(gram)))
    return linalg.solve_triangular(root, features, lower=True).T


def tune(
    sums: RidgeSums, groups: Ints, sizes: Floats, penalty: Floats, theta: Floats
) -> Floats:
    """Move g's penalty a step towards the greatest marginal likelihood.

    With few events it leaves g nearly linear.
    """
    total = least_penalty(sums, groups) + penalty
    if not np.isfinite(sums.gram + total).all():
        raise Diverged
    g, variance = posterior(sums.gram, total, sums.cross @ np.append(-theta, 1.0))
    best = evidence_penalty(g, variance, total, groups, sizes, sums.dispersion)
    # Bounded, so that a group that was switched off can come back.
    bounds = np.array([1e-8 / sums.nobs, 1.0])[:, None] * sums.gram[0, 0] / sizes**2
    return np.clip(best, *bounds) * (groups != FIXED)
