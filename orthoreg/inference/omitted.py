"""Bounds on the bias from an omitted confounder.

The bias is at most |ρ| √(cf_y cf_d / (1 − cf_d)) · σν, where σ² = E e² is the outcome's
residual variance and ν² = E α² that of the effect's Riesz representer (Chernozhukov,
Cinelli, Newey, Sharma and Syrgkanis 2022).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.inference.gmm import find
from orthoreg.inference.projection import Projection
from orthoreg.inference.sample import Sample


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

    def bound(self, strength: Any, critical: Floats | float = 0.0) -> Floats:
        """Give the bounds; a negative `strength` and `critical` give the lower ones."""
        if np.isinf(strength).any():
            return np.full(len(self.params), strength)
        variance = self.variance + 2 * strength * self.covariance
        variance = np.maximum(variance + strength**2 * self.scale_variance, 0)
        margin = critical * np.sqrt(variance) if np.any(critical) else 0.0
        return self.params + strength * self.scale + margin


def estimate_exposure(sample: Sample) -> Exposure:
    """Estimate the bounds' ingredients from the rows' scores.

    ν² is the mean of the orthogonal score 2 m(α) − α², where m(α) is the effect that an
    outcome with the mean α would have. If that mean is negative, α² stands in.
    """
    sample = sample.uncorrected  # a correction's weights are noisier than α
    conditions = Projection().bind(sample)
    root, k = find("first", conditions, sample), len(sample.names.treatments)

    def directed(rows: Any) -> list[tuple[Floats, Any]]:
        return [
            (part.directions(x, root.bread), x) for part, x in conditions.each(rows)
        ]

    def representer(rows: Any) -> Floats:
        read = [(d, x.riesz) for d, x in directed(rows) if x.riesz is not None]
        if not read:
            raise OrthoregError("sensitivity() needs a score that gives its `riesz`.")
        return np.sum([d * np.reshape(riesz, (-1, 1)) for d, riesz in read], axis=0)

    gram = sample.total(lambda x: x.weighted(a := representer(x)).T @ a) / sample.weight

    def squares(rows: Any) -> Floats:
        each, plain = directed(rows), representer(rows) ** 2
        direction, first = each[0]
        if arms := [
            d * x.potential[:, None] for d, x in each if x.potential is not None
        ]:
            target = [d * x.norm[:, None] for d, x in each if x.potential is None]
            effect = np.sum(target, axis=0) * np.sum(arms, axis=0)
        else:  # the representer was scaled by the mean slope, which is estimated
            effect = np.diag(gram) + plain - direction * (first.regressors @ gram)
        error = next(x for _, x in each if x.riesz is not None).noise(root.params)
        return np.column_stack([2 * effect - plain, plain, error**2])

    means = sample.mean(squares)
    at, sigma2 = np.arange(k) + k * (means[:k] <= 0), float(means[-1])
    nu2 = means[at]

    def influence(rows: Any) -> Floats:
        centred = squares(rows) - means
        product = sigma2 * centred[:, at] + nu2 * centred[:, -1:]
        return np.hstack([root.influence(rows), product / (2 * np.sqrt(sigma2 * nu2))])

    cov = sample.cov(influence)
    variances = np.diag(cov)
    return Exposure(
        root.params, sigma2, nu2, variances[:k], np.diag(cov, k), variances[k:]
    )


def confounding_strength(cf_y: float, cf_d: float, rho: float) -> float:
    """Give the multiple of σν that bounds the bias."""
    if cf_d >= 1:
        return np.inf if cf_y and rho else 0.0
    return float(abs(rho) * np.sqrt(cf_y * cf_d / (1 - cf_d)))


def robustness_value(
    exposed: Exposure, rho: float, null: float, critical: Floats
) -> Floats:
    """Give the least cf_y = cf_d at which a bound reaches `null`."""
    side = np.where(null > exposed.params, 1.0, -1.0)

    def gap(share: Floats) -> Floats:
        reach = side * abs(rho) * share / np.sqrt(1 - share)
        return side * (null - exposed.bound(reach, side * critical))

    low, high = np.zeros(len(side)), np.full(len(side), 1 - 1e-12)
    start, end = gap(low), gap(high)
    for _ in range(50):  # bisection, of all the effects at once
        short = gap(middle := (low + high) / 2) > 0
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    # An effect with no standard error has no value.
    return np.select([np.isnan(start), start <= 0, end > 0], [np.nan, 0.0, 1.0], high)


def gains(full: Exposure, short: Exposure) -> tuple[Floats, Floats]:
    """Give cf_y and cf_d of a confounder as strong as the controls `short` lacks."""
    cf_y = np.full(len(full.params), short.sigma2 / full.sigma2 - 1)
    return np.clip(cf_y, 0, 1), np.clip(full.nu2 / short.nu2 - 1, 0, 1)
