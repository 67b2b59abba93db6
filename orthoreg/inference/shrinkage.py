"""Empirical Bayes shrinkage of many estimates toward their category's mean.

The intervals are those of Armstrong, Kolesár and Plagborg-Møller (2022). They cover on
average over the effects whatever their distribution, given its variance and kurtosis.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from orthoreg._typing import Floats, Ints


def shrink(
    estimates: Floats,
    variances: Floats,
    categories: Ints,
    cov_times: Callable[[Floats], Floats],
    alpha: float,
    slack: float,
) -> tuple[Floats, Floats, Floats]:
    """Give the shrunk estimates, their intervals' half-widths, and the shares kept.

    `cov_times` multiplies columns by the estimates' covariance. An error that a
    category's estimates share passes to its mean, and is not shrunk away. The
    `variances` may be too large by the share `slack`.
    """
    rows, spread = np.arange(len(estimates)), float(np.median(variances))
    for _ in range(8):
        weights = 1 / (variances + spread)
        shares = weights / np.bincount(categories, weights)[categories]
        means = np.bincount(categories, shares * estimates)[categories]
        with_mean = np.empty(len(rows))  # each estimate's covariance with its mean
        for first in range(0, categories.max() + 1, 100):
            own = (first <= categories) & (categories < first + 100)
            columns = np.zeros((len(rows), categories[own].max() + 1 - first))
            at = rows[own], categories[own] - first
            columns[at] = shares[own]
            with_mean[own] = cov_times(columns)[at]
        of_mean = np.maximum(np.bincount(categories, shares * with_mean), 0)[categories]
        # A gap from the mean has the variance `noise` + `room` times the effects' own.
        room = 1 - 2 * shares + np.bincount(categories, shares**2)[categories]
        noise = np.maximum(variances - 2 * with_mean + of_mean, 1e-3 * variances * room)
        free = room > 1e-9
        gaps, errors = (
            (estimates - means)[free] ** 2 / room[free],
            noise[free] / room[free],
        )
        spread, kurtosis = _moments(gaps, errors, (errors + spread) ** -1.0)
    kept = np.where(free, spread * room / np.maximum(spread * room + noise, 1e-300), 1)
    lost = 1 - kept
    error = kept**2 * variances + lost**2 * of_mean + 2 * kept * lost * with_mean
    error = np.maximum(error, kept**2 * variances / 4)
    # Too small a spread would give far too narrow intervals. So they add its standard
    # error, and what overstated variances may have taken from it.
    precision = 1 / (errors + spread)
    spread += (np.sqrt(2 * len(errors)) + slack * precision @ errors) / precision.sum()
    critical = critical_value(lost**2 * spread * room / error, kurtosis, alpha)
    return means + kept * (estimates - means), critical * np.sqrt(error), kept


def _moments(squares: Floats, noise: Floats, weights: Floats) -> tuple[float, float]:
    """Estimate the effects' variance and kurtosis from their estimates' `squares`.

    Each is kept above about its own standard error, as in the paper's appendix A.1.
    """
    w = weights / weights.sum()
    variance = max(w @ (squares - noise), 2 * w**2 @ noise**2 / (w @ noise))
    squares, noise = squares / variance, noise / variance
    w = w**2 / (w @ w)
    fourth = w @ (squares**2 - 6 * noise * squares + 3 * noise**2)
    return variance, max(fourth, 1 + 32 * w**2 @ noise**4 / (w @ noise**2))


def critical_value(ratio: Floats, kurtosis: float, alpha: float) -> Floats:
    """Give the c for which |Z + b| > c has a chance of at most `alpha`.

    Z is standard normal, and b any bias with E[b²] = `ratio` and at most this kurtosis.
    The worst b² takes two values, so a search over the higher one finds it.
    """
    grid = np.linspace(np.log1p(ratio.min()), np.log1p(ratio.max()), 40)
    mean = np.expm1(grid)[:, None] + 1e-12
    high = mean + np.geomspace(1e-3 * mean[:, 0], (mean[:, 0] + 30) / alpha, 160).T
    low = np.maximum(mean - (kurtosis - 1) * mean**2 / (high - mean), 0.0)
    chance, biases = (mean - low) / (high - low), np.sqrt([low, high])
    # Bisect between zero and Chebyshev's bound.
    step = np.sqrt((1 + mean) / alpha) / 2
    value = step.copy()
    for _ in range(24):
        misses = special.ndtr(biases - value) + special.ndtr(-biases - value)
        worst = (misses[0] + chance * (misses[1] - misses[0])).max(axis=1)
        step = step / 2
        value += np.where(worst[:, None] > alpha, step, -step)
    return np.interp(np.log1p(ratio), grid, value[:, 0])
