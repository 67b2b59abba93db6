"""The noise of treated clusters, judged from the untreated (Ferman and Pinto 2019).

A few treated clusters tell little of their own variance, and one tells nothing. So the
untreated clusters' residuals stand in, rescaled to how noisy each treated cluster was
before adoption.
"""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy import optimize, sparse

from orthoreg._typing import Floats, Ints
from orthoreg.inference.covariance import sum_by
from orthoreg.models.did.clusters import BothArms, UnitClusters
from orthoreg.models.did.cohorts import ROWS, Cohorts
from orthoreg.models.did.comparisons import Cells, Comparison, stacked

# How alike the treated and the untreated clusters' noise is taken to be, as degrees of
# freedom. The treated clusters need no help once they have as many of their own.
PRIOR_DF = 9.0


def borrowed_share(count: Floats, overlap: Floats) -> Floats:
    """Give the share of the treated clusters' variance to take from the untreated.

    It is all for one cluster, and falls to none as their effective `count` grows. It
    falls faster as the arms `overlap` in the same clusters, whose shocks then cancel.
    """
    needed = 1 + (PRIOR_DF - 1) * (1 - overlap) ** 2
    return np.clip(1 - (count - 1) / needed, 0, 1)


class BorrowedNoise:
    """The untreated clusters' residuals, gathered comparison by comparison."""

    def __init__(self, cells: Cells, clusters: UnitClusters) -> None:
        self.cells, self.clusters = cells, clusters
        self.noisiness, self._usual = _noisiness(cells.cohorts, clusters)
        self.variances: list[Floats] = []  # of the cells, for a noisiness of one
        self._treated: list[tuple[Ints, Floats]] = []  # clusters, and shares by cell
        # Residuals by period and cluster, up to a level for each cluster. Those of the
        # cohort at hand are from its base period, and are joined on once it is done.
        shape = len(cells.cohorts.periods), len(clusters.copies)
        self._path, self._own = np.full(shape, np.nan), np.full(shape, np.nan)
        self._cohort = cells.estimated[0]

    def add(self, one: Comparison, arms: BothArms) -> None:
        """Take the residuals of the next comparison."""
        if one.cohort != self._cohort:
            self._join()
            self._cohort = one.cohort
        treated, present = arms.treated, arms.untreated.clusters
        shares = np.tile(treated.shares, (len(one.periods), 1))
        self._treated.append((treated.clusters.copy(), shares))
        copies = (self.clusters.copies / self._usual)[present]
        total = copies @ self.noisiness[present]
        self.variances.append(arms.noise**2 @ copies / total)
        self._own[one.base, present] = 0.0
        self._own[np.ix_(one.periods, present)] = arms.noise

    def _join(self) -> None:
        """Fill the path's gaps from the cohort at hand, moved to the path's level."""
        gaps = np.isnan(self._path) & ~np.isnan(self._own)
        some = np.flatnonzero(gaps.any(axis=0))
        path, own = self._path[:, some], self._own[:, some]
        self._path[:, some] = np.where(gaps[:, some], own + _mean(path - own), path)
        self._own.fill(np.nan)

    @cached_property
    def _root(self) -> Floats:
        """A row per period, whose differences are correlated as the residuals' are.

        Clusters leave as they adopt, and covariances over the pairs that remain need
        not be semi-definite. So the path is prewhitened as an AR(1), its innovations
        are averaged over the clusters at hand, and it is recoloured (Andrews and
        Monahan 1992). With no gaps, that leaves it as it is.
        """
        self._join()
        copies, path = self.clusters.copies, self._path - _mean(self._path)
        first, second = (_mean_square(path[k:] - path[:-k], copies) for k in (1, 2))
        rho = np.clip(second / first - 1, 0, 1) if first > 0 else 0.0
        root, (last, level) = np.empty_like(path), np.zeros((2, len(copies)))
        for t, values in enumerate(path):
            seen = ~np.isnan(values)
            innovation = np.where(seen, values - rho * last, 0.0)
            last = rho * last + innovation
            level = rho * level + innovation * np.sqrt(copies / max(copies @ seen, 1))
            root[t] = level
        return np.transpose(np.linalg.qr(root.T, mode="r"))  # at most square

    @cached_property
    def _scales(self) -> Floats:
        """What gives each cell's difference of `_root` the cell's own variance."""
        cells, root = self.cells, self._root
        squares = np.concatenate(
            [((root[x.periods] - root[x.base]) ** 2).sum(1) for x in cells.comparisons]
        )
        squares[squares == 0] = np.inf
        return np.sqrt(np.concatenate(self.variances) / squares)

    def cov(self, mix: sparse.csr_array) -> Floats:
        """Give the covariance of the treated clusters' noise in ``mix @ cells``."""
        cov, cells, mix = np.zeros((mix.shape[0],) * 2), self.cells, mix.tocoo()
        mix.eliminate_zeros()
        if not mix.nnz:
            return cov
        terms = stacked(self._treated, len(self.noisiness))[mix.col].tocoo()
        effect, cell, cluster = mix.row[terms.row], mix.col[terms.row], terms.col
        size = np.sqrt(self.noisiness / self.clusters.copies)[cluster]
        weight = mix.data[terms.row] * terms.data * self._scales[cell] * size
        # Clusters add up apart, so those of one cohort at a time are enough to hold.
        first = np.full(len(self.noisiness), len(self._root))
        np.minimum.at(first, cluster, cells.cohort[cell])
        for at in pd.Series(cluster).groupby(first[cluster]).indices.values():
            effects, row = np.unique(effect[at], return_inverse=True)
            members, member = np.unique(cluster[at], return_inverse=True)
            rows = np.tile(row * len(members) + member, 2)
            ends = np.r_[cells.period[cell[at]], cells.base[cell[at]]]
            shape = len(effects) * len(members), len(self._root)
            changes = sparse.csr_array(
                (np.r_[weight[at], -weight[at]], (rows, ends)), shape
            )
            loadings = (changes @ self._root).reshape(len(effects), -1)
            cov[np.ix_(effects, effects)] += loadings @ loadings.T
        return cov


def _noisiness(cohorts: Cohorts, clusters: UnitClusters) -> tuple[Floats, Floats]:
    """Give each cluster's variance of untreated changes, and that usual at its size.

    The former is shrunk to the latter.
    """
    steps, counts = np.diff(cohorts.outcomes, axis=0).T, cohorts.counts
    used = np.arange(steps.shape[1]) < cohorts.last_clean[:, None]
    used &= ~np.isnan(steps)
    steps = np.where(used, steps, 0.0)
    steps -= counts @ steps / np.maximum(counts @ used, 1)
    weights = used * cohorts.units.row_weights[:, None]
    total, weight = (sum_by(clusters.codes, x)[1] for x in (steps * weights, weights))
    steps, count = total / np.where(weight > 0, weight, 1), (weight > 0).sum(axis=1)
    squares = (steps**2).sum(axis=1) - steps.sum(axis=1) ** 2 / np.maximum(count, 1)
    df, copies = np.maximum(count - 1, 0), clusters.copies
    if not copies @ squares > 0:
        return np.ones(len(df)), np.ones(len(df))
    squares = np.maximum(squares, 0) * (copies @ df) / (copies @ squares)
    sizes = cohorts.units.columns.get(ROWS, cohorts.units.row_weights)
    usual = _by_size(squares, df, np.bincount(clusters.codes, sizes) / copies, copies)
    return (squares + 2 * usual) / (df + 2), usual


def _by_size(squares: Floats, df: Floats, sizes: Floats, copies: Floats) -> Floats:
    """Fit the variances by a + b / size, as for a mean of so many people or events."""
    terms = np.c_[np.ones(len(df)), np.median(sizes) / sizes]
    usual = terms[:, 0]
    for _ in range(5 if np.ptp(terms[:, 1]) > 1e-6 else 0):
        root = np.sqrt(copies * df) / usual
        coef = optimize.nnls(terms * root[:, None], squares / df.clip(1) * root)[0]
        usual = terms @ coef
    return usual


def _mean(values: Floats) -> Floats:
    """Give each column's mean over what is not NaN, or else zero."""
    return np.nansum(values, axis=0) / np.maximum((~np.isnan(values)).sum(axis=0), 1)


def _mean_square(values: Floats, copies: Floats) -> float:
    """Give the mean square of what is not NaN, with so many `copies` of each column."""
    count = (~np.isnan(values)).sum(axis=0) @ copies
    return float(np.nansum(values**2, axis=0) @ copies / max(count, 1))
