"""A stream's standard errors and degrees of freedom, from its running sums."""

import numpy as np

from orthoreg._typing import Bools, Floats
from orthoreg.inference.covariance import Covariance, sandwich, with_unknown
from orthoreg.inference.effects import Effects
from orthoreg.inference.leverage import Concentration, leave_one_out, needs_t
from orthoreg.inference.options import CovarianceOptions, small_sample_correction
from orthoreg.streaming.state import State, Totals


def effects_of(
    state: State, names: tuple[str, ...], options: CovarianceOptions
) -> Effects:
    """Give the estimates. Independent rows get z, unless few of them decide."""
    covariance = _corrected(state, options)
    df, alone = _degrees_of_freedom(state.totals, covariance)
    most = min(covariance.n_clusters, default=state.nobs) - 1.0
    df = np.minimum(df, most) if options.use_t or needs_t(df) else df * np.inf
    cov = with_unknown(cov_params(state, options), alone)
    return Effects(names, state.params, cov, df, most)


def cov_params(state: State, options: CovarianceOptions) -> Floats:
    """Give the sandwich covariance of the estimates.

    Two ways take out the rows' own meat, and not that of the intersections, which
    may be as many as the rows. The errors are then a little too large, if anything.
    """
    totals, bread = state.totals, np.linalg.inv(state.totals.hessian)
    ways = zip(totals.by_cluster, state.between_df, strict=True)
    sums = [way.scores(state.theta, df) @ bread for way, df in ways]
    if options.jackknife:
        sums = [leave_one_out(sums[0], bread @ totals.by_cluster[0].hessians)]
    if len(sums) != 1:  # the rows are gone, and a square root of their meat stands in
        values, vectors = np.linalg.eigh(totals.meat)
        sums.append((vectors * np.sqrt(values.clip(0))).T @ bread)
    return sandwich([x / state.scale for x in sums], _corrected(state, options))


def _corrected(state: State, options: CovarianceOptions) -> Covariance:
    counts = state.totals.n_clusters
    return small_sample_correction(options, state.nobs, len(state.theta), counts)


def _degrees_of_freedom(totals: Totals, covariance: Covariance) -> tuple[Floats, Bools]:
    """Give Bell and McCaffrey's, and whether one unit decides each effect alone."""
    correction = None if covariance.jackknife else covariance.correction
    if not totals.by_cluster:
        each = list(map(_of_rows, *totals.information, totals.largest))
        df = np.concatenate([one.df(correction) for one in each])
        return df, np.concatenate([one.alone for one in each])
    bread = np.linalg.inv(totals.hessian)
    ways = [_of_clusters(way.hessians, bread) for way in totals.by_cluster]
    df = np.min([way.df(correction) for way in ways], axis=0)
    return df, np.any([way.alone for way in ways], axis=0)


def _of_clusters(hessians: Floats, bread: Floats) -> Concentration:
    """With the bread B, a cluster's leverage is diag(B·H), its variance diag(B·H·B)."""
    leverages = bread @ hessians
    shares = (leverages * bread).sum(axis=2) / np.diag(bread)
    leverages = np.abs(np.diagonal(leverages, axis1=1, axis2=2))
    return Concentration.of(shares[None], leverages.clip(max=1)[None])


def _of_rows(total: float, squares: float, largest: float) -> Concentration:
    """Take the row with the most information, and alike ones with the others' sums."""
    first = largest / total
    rest = max(1 - first, 1e-12)
    typical = np.clip((squares / total**2 - first**2) / rest, 1e-15, rest)
    shares = np.reshape([first, typical], (1, 2, 1))
    return Concentration.of(shares, shares, np.array([1, rest / typical]))
