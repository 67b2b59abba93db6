"""Inference on all effects at once, from the largest of their t statistics.

With a Gaussian multiplier on each row's or cluster's influence, a bootstrap draw is
exactly Gaussian with the sandwich as its covariance. So we draw from that, which needs
no rows and also serves two-way clusters and HAC. The draws give a level for each single
test, which is then read on that effect's own degrees of freedom.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import stats
from statsmodels.stats.multitest import multipletests

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError

_MAX_DRAWN = 10_000_000  # numbers held at once


def check_alpha(alpha: Any) -> float:
    """Refuse a significance level outside (0, 1)."""
    if not isinstance(alpha, float | np.floating) or not 0 < alpha < 1:
        raise OrthoregError(
            f"alpha must lie between 0 and 1, such as 0.05 for 95%, not {alpha!r}."
        )
    return float(alpha)


def familywise_level(cov: Any, alpha: float, draws: int, seed: int) -> float:
    """Give the level of single tests at which any rejects with the chance `alpha`.

    A covariance that is not held as a matrix gets Šidák's (1967) bound.
    """
    _check_draws(draws, int(np.ceil(10 / check_alpha(alpha))))
    known = cov.diagonal() > 0
    if known.sum() <= 1:
        return alpha
    if not isinstance(cov, np.ndarray):
        return float(-np.expm1(np.log1p(-alpha) / known.sum()))
    largest = [z.max(axis=1) for z in _null_draws(cov[known][:, known], draws, seed)]
    critical = np.quantile(np.concatenate(largest), 1 - alpha)
    return min(float(2 * stats.norm.sf(critical)), alpha)


def step_down(pvalues: Floats, cov: Any, draws: int, seed: int) -> Floats:
    """Give Romano and Wolf's (2005) adjusted p-values, for those that are not NaN.

    Each statistic is set against the largest draw among itself and all smaller ones. A
    covariance that is not held as a matrix gets Šidák's bound in each step.
    """
    _check_draws(draws, 100)
    raw = pvalues[known := ~np.isnan(pvalues)]
    if not isinstance(cov, np.ndarray):
        return multipletests(raw, method="holm-sidak")[1]
    order = np.argsort(-raw)
    beyond = sum(
        (
            np.maximum.accumulate(z[:, order], axis=1) >= stats.norm.isf(raw[order] / 2)
        ).sum(axis=0)
        for z in _null_draws(cov[known][:, known], draws, seed)
    )
    drawn = np.empty(len(order))
    drawn[order[::-1]] = np.maximum.accumulate(np.flip(beyond) / draws)
    # These bounds are exact, where the draws are too few to show a tail.
    holm = multipletests(raw, method="holm")[1]
    return np.clip(np.maximum(drawn, 1 / draws), raw, holm)


def _null_draws(cov: Floats, draws: int, seed: int) -> Iterator[Floats]:
    """Yield draws of every |z| under the null, a few rows at a time."""
    size = np.sqrt(np.diag(cov))
    values, vectors = np.linalg.eigh(cov / np.outer(size, size))
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    rng, step = np.random.default_rng(seed), max(_MAX_DRAWN // len(cov), 1)
    for start in range(0, draws, step):
        yield np.abs(rng.standard_normal((min(step, draws - start), len(cov))) @ root)


def _check_draws(draws: int, least: int) -> None:
    if not isinstance(draws, int | np.integer) or not least <= draws <= 10**7:
        raise OrthoregError(
            f"draws must be a count from {least} to 10 million, not {draws!r}."
        )
