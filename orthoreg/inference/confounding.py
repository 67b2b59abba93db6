"""Bounds on the bias from an omitted confounder.

The bias is at most |ρ| √(cf_y cf_d / (1 − cf_d)) · σν, where σ² = E e² and ν² is
the effect's entry of (E uu′)⁻¹ (Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis).
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from orthoreg._typing import Floats
from orthoreg.inference.residuals import Residuals
from orthoreg.inference.sample import Sample
from orthoreg.inference.strength import cross_products
from orthoreg.linalg import inverse


@dataclass(frozen=True)
class Exposure:
    """How far a confounder can move each effect. Arrays have an entry per effect."""

    params: Floats
    sigma2: float
    nu2: Floats
    variance: Floats  # of θ̂
    covariance: Floats  # of θ̂ and σν
    scale_variance: Floats  # of σν

    @property
    def scale(self) -> Floats:
        """σν, the bias per unit of confounding strength."""
        return np.sqrt(self.sigma2 * self.nu2)

    def bound(self, strength: float, critical: float = 0.0) -> Floats:
        """Give the bounds; a negative `strength` and `critical` give the lower ones."""
        if np.isinf(strength):
            return np.full(len(self.params), strength)
        variance = self.variance + 2 * strength * self.covariance
        variance = np.maximum(variance + strength**2 * self.scale_variance, 0)
        margin = critical * np.sqrt(variance) if critical else 0.0
        return self.params + strength * self.scale + margin


def exposure(sample: Sample) -> Exposure:
    """Estimate the bounds' ingredients from first-order residuals."""
    products = cross_products(sample)
    precision = inverse(products[1:, 1:])[0]
    params, nu2 = precision @ products[1:, 0], np.diag(precision)
    sigma2 = float(sample.mean(lambda rows: rows.error(params)[:, None] ** 2)[0])

    def influence(rows: Residuals) -> Floats:
        error, riesz = rows.error(params)[:, None], rows.treatment.dot(precision)
        product = sigma2 * (nu2 - riesz**2) + nu2 * (error**2 - sigma2)
        return np.hstack([error * riesz, product / (2 * np.sqrt(sigma2 * nu2))])

    cov, k = sample.cov(influence), len(params)
    return Exposure(
        params, sigma2, nu2, np.diag(cov)[:k], np.diag(cov, k), np.diag(cov)[k:]
    )


def strength(cf_y: float, cf_d: float, rho: float) -> float:
    """Give the multiple of σν that bounds the bias."""
    if cf_d >= 1:
        return np.inf if cf_y and rho else 0.0
    return float(abs(rho) * np.sqrt(cf_y * cf_d / (1 - cf_d)))


def robustness_value(
    exposed: Exposure, rho: float, null: float, critical: float = 0.0
) -> Floats:
    """Give the least cf_y = cf_d at which a bound reaches `null`."""
    values, almost_one = [], 1 - 1e-12
    for j, estimate in enumerate(exposed.params):
        side = 1.0 if null > estimate else -1.0

        def gap(share: float, j: int = j, side: float = side) -> float:
            reach = side * strength(share, share, rho)
            return side * (null - exposed.bound(reach, side * critical)[j])

        if np.isnan(gap(0.0)):  # the effect has no standard error
            values.append(np.nan)
        elif gap(0.0) <= 0 or gap(almost_one) > 0:
            values.append(float(gap(0.0) > 0))
        else:
            values.append(optimize.brentq(gap, 0.0, almost_one))
    return np.array(values)


def gains(full: Exposure, short: Exposure) -> tuple[Floats, Floats]:
    """Give cf_y and cf_d of a confounder as strong as the controls `short` lacks."""
    cf_y = np.full(len(full.params), short.sigma2 / full.sigma2 - 1)
    return np.clip(cf_y, 0, 1), np.clip(full.nu2 / short.nu2 - 1, 0, 1)
