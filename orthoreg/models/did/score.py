"""Each cell's doubly robust effect on the treated, and its influence by cluster.

With ΔY the change since the period before adoption and m its learnt untreated mean,

    effect = (treated units' mean of e) − (other units' mean of e, weighted by the odds)

where e is ΔY − m less its least squares fit on the controls among the other units. That
last step balances the controls' means exactly (Kline 2011), so a cohort that is too
small for a propensity needs none. Without splitting it gives the estimator of Sant'Anna
and Zhao (2020).
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.design import Factor
from orthoreg.models.did.cohorts import Cohorts, Comparison

_BALANCED = 200  # beside a learner, further controls are left to it
_RARE = 50  # odds so many times the cohort's own mark a unit with no counterpart


@dataclass(frozen=True)
class Arm:
    """The treated or the untreated side of some cells, by cluster."""

    clusters: Ints
    shares: Floats  # of the arm's weight
    influence: Floats  # (cells, clusters)


@dataclass(frozen=True)
class Contrast:
    """The effects of a `Comparison`'s cells."""

    cells: Comparison
    effects: Floats
    treated: Arm
    untreated: Arm
    noise: Floats  # (cells, clusters): the untreated clusters' mean residuals
    df: int  # that those residuals have
    overlaps: bool  # the untreated units can be made to resemble the treated


def contrast(
    cohorts: Cohorts,
    cells: Comparison,
    trend: Floats | None,
    odds: Floats | None,
    cluster: Factor,
    correction: str | None,
) -> Contrast:
    """Estimate some cells, given the learnt `trend` and `odds` if there are any."""
    units, k = np.concatenate([cells.treated, cells.untreated]), len(cells.treated)
    y = cohorts.outcomes[cells.periods] - cohorts.outcomes[cells.cohort - 1]
    controls = cohorts.before(cells.cohort)
    if trend is not None:
        y -= trend.T[cells.periods] - trend.T[cells.cohort - 1]
    y = y.take(units, axis=1)
    w = np.ones(len(units)) if controls.weights is None else controls.weights[units]
    odds = None if odds is None else odds[units]
    own, others = w[:k] / w[:k].sum(), w[k:] / w[k:].sum()
    tilted = others if odds is None else others * odds[k:] / (others @ odds[k:])

    p, learnt = len(controls.names.controls), trend is not None
    x = controls.control_columns(
        np.arange(min(p, _BALANCED) if learnt else p), rows=units
    ).T
    if trend is not None:
        x = np.vstack([x, trend[:, -1][units]])
    most = len(others) // 10 if learnt and odds is not None else len(others) - 2
    z = _whitened(x, others, most)
    e = y - (y[:, k:] @ others)[:, None]
    e -= (e[:, k:] @ (z[:, k:] * others).T) @ z
    means = e[:, :k] @ own, e[:, k:] @ tilted
    # The effect is linear in the untreated units' changes, with these weights.
    balancing = others * ((z[:, :k] @ own - z[:, k:] @ tilted) @ z[:, k:])
    if odds is None:
        gap = x[:, :k] @ own - x[:, k:] @ (tilted + balancing)
        overlaps = (np.abs(gap) <= 0.25 * x.std(axis=1) + 1e-9 * np.abs(x[:, 0])).all()
    else:
        overlaps = own @ (odds[:k] > _RARE * w[:k].sum() / w[k:].sum()) < 0.1

    def by_cluster(codes: Ints, *parts: Floats) -> list[Floats]:
        if len(cluster.levels) == len(cluster.codes):
            return [codes, *parts]
        present, position = np.unique(codes, return_inverse=True)
        members = sparse.csr_array(
            (np.ones(len(codes)), (np.arange(len(codes)), position))
        )
        return [present, *(part @ members for part in parts)]

    codes = cluster.codes[units]
    treated = Arm(*by_cluster(codes[:k], own, own * (e[:, :k] - means[0][:, None])))
    final, e = tilted + balancing, e[:, k:]
    present, plain, tilted, final, influence, noise, z = by_cluster(
        codes[k:],
        *(others, tilted, final),
        tilted * means[1][:, None] - final * e,
        others * e,
        others * z[:, k:],
    )
    leverage = (z**2).sum(axis=0) / plain
    influence *= inflation(tilted, tilted @ tilted, leverage, correction)
    noise *= inflation(plain, plain @ plain, leverage, "CR2") / plain
    df = min(len(present) - 1, len(others) - 1 - len(z))
    untreated = Arm(present, final, influence)
    effects = means[0] - means[1]
    return Contrast(cells, effects, treated, untreated, noise, df, bool(overlaps))


def inflation(
    shares: Floats, squares: Floats, leverage: Floats | float, correction: str | None
) -> Floats:
    """Give the factors that undo the shrinkage of clusters' residuals by a fit.

    The fit is a mean with these `shares`, whose `squares` have this sum, and slopes
    with this `leverage`. They are those of CR2 (Bell and McCaffrey 2002), or of CR3.
    """
    if correction is None:
        return np.ones_like(shares)
    if correction == "CR3":
        return 1 / np.maximum(1 - shares - leverage, 0.05)
    return np.maximum(1 - 2 * shares + squares - leverage, 0.02) ** -0.5


def _whitened(x: Floats, weights: Floats, most: int) -> Floats:
    """Give the principal components of (p, n) controls, or the leading ones.

    They are centred and orthonormal under the `weights` of the last units.
    """
    last = slice(x.shape[1] - len(weights), None)
    x = x - x[:, -1:]  # a constant is then exactly zero
    x -= (x[:, last] @ weights)[:, None]
    gram = (x[:, last] * weights) @ x[:, last].T
    scale = np.sqrt(np.diag(gram))
    scale[scale == 0] = np.inf
    values, vectors = np.linalg.eigh(gram / np.outer(scale, scale))
    rank = np.count_nonzero(values > 1e-11)
    leading = slice(len(x) - (rank if rank <= most else most // 2), None)
    return (vectors[:, leading] / np.sqrt(values[leading]) / scale[:, None]).T @ x
