"""Combine repeats of cross-fitting (Chernozhukov et al. 2018, §3.4)."""

from collections.abc import Sequence

import numpy as np

from orthoreg._typing import Floats


def aggregate(
    params: Sequence[Floats], covs: Sequence[Floats]
) -> tuple[Floats, Floats]:
    """Give the median estimate, and a covariance with the spread between repeats."""
    if len(params) == 1:
        return params[0], covs[0]
    centre = np.median(params, axis=0)
    gaps = np.array(params) - centre
    each = np.array(covs) + gaps[:, :, None] * gaps[:, None, :]
    # A median entry by entry need not be semi-definite, so only the variances are
    # medians; the correlations are averaged.
    scale = np.sqrt(np.diagonal(each, axis1=1, axis2=2))
    safe = np.where(scale > 0, scale, 1.0)
    correlation = (each / safe[:, :, None] / safe[:, None, :]).mean(axis=0)
    std_err = np.sqrt(np.median(scale**2, axis=0))
    return centre, correlation * np.outer(std_err, std_err)


def median(values: Sequence[Floats] | Sequence[float]) -> Floats:
    """Take the median over repeats."""
    return np.asarray(values[0]) if len(values) == 1 else np.median(values, axis=0)


def nearest_repeat(each: Floats, params: Floats, variance: Floats) -> int:
    """Find the repeat whose estimates are nearest to `params`."""
    std_err = np.sqrt(variance)
    distance = np.nansum(
        ((each - params) / np.where(std_err > 0, std_err, 1.0)) ** 2, axis=1
    )
    # Two repeats are equally near their median, and rounding must not choose.
    return int(np.argmax(distance <= distance.min() * (1 + 1e-6)))
