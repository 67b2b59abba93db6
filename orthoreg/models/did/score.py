"""The doubly robust effect on the treated (Sant'Anna and Zhao 2020), cell by cell.

With D marking cohort g, and ΔY the change from its base period to period t, this is
ATT(g, t) of Callaway and Sant'Anna (2021).
"""

from typing import NamedTuple

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.models.did.comparisons import Comparison
from orthoreg.models.did.regression import GroupRegression


class CellScore(NamedTuple):
    """The effects of some cells that compare the same units."""

    att: Floats  # (cells,)
    influence: Floats  # (cells, units); its sum over the units is the error of `att`
    residuals: Floats  # (cells, units), less `att` for the treated
    w1: Floats  # the treated units' weights, which add up to one
    w0: Floats  # the other units', likewise
    balanced: Floats  # their weights once the regression is allowed for


class Estimated(NamedTuple):
    """A comparison's score, and what it was computed from."""

    comparison: Comparison
    units: Ints  # the treated, and then the untreated
    score: CellScore
    outcome: GroupRegression
    x: Floats  # its regressors, a row each
    # Over those of the cohort as a whole. None if it is too small for a propensity.
    odds: Floats | None
    # By cell, how far the correction moved it and the bias that may remain, (2, cells).
    biases: Floats


def doubly_robust(
    change: Floats,
    d: Bools,
    weights: Floats,
    odds: Floats | float,
    outcome: GroupRegression,
    logit: GroupRegression | None,
) -> CellScore:
    """Give ATT = Σ (w₁ − w₀)(ΔY − m(X)), where w₁ ∝ D and w₀ ∝ (1 − D) p / (1 − p).

    `change` is ΔY less any learnt trend, with a row per cell. The rest of m is the
    `outcome` regression among the untreated, which balances the controls' means exactly
    (Kline 2011), so a cohort that is too small for a propensity needs none. If p is a
    logit on these very units, `logit` is the regression with its weights p (1 − p).
    """
    w1 = weights * d / (weights @ d)
    w0 = weights * ~d * odds / (weights @ (~d * odds))
    e = outcome.residuals(change)
    mean1, mean0 = (e @ w1)[:, None], (e @ w0)[:, None]
    att = mean1 - mean0

    # The influence of the two means, and then that of estimating m and p.
    tilted = w0 * (e - mean0)
    balancing = outcome.weights * outcome.solve((w1 - w0)[None])[0]
    influence = w1 * (e - mean1) - tilted - balancing * e
    if logit is not None:
        influence -= logit.solve(tilted) * weights * (d - odds / (1 + odds))
    residuals = np.subtract(e, att, out=e, where=d)
    return CellScore(att[:, 0], influence, residuals, w1, w0, w0 + balancing)
