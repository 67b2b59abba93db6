"""The clusters' influence on means of cells, and those means' degrees of freedom.

Every untreated cluster has an influence on every cell, which is far more numbers than
the panel has rows. So it is added into the wanted means as each comparison comes.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from orthoreg._typing import Floats
from orthoreg.inference.covariance import Covariance, sandwich
from orthoreg.inference.leverage import Concentration
from orthoreg.models.did.clusters import UnitClusters, unshrinking
from orthoreg.models.did.comparisons import Cells, stacked
from orthoreg.models.did.counts import observed
from orthoreg.models.did.noise import PRIOR_DF, BorrowedNoise, borrowed_share
from orthoreg.models.did.score import Estimated

_CHUNK = 2**16  # numbers at a time, in sums over clusters


class Backing(NamedTuple):
    """How many clusters each of some effects rests on."""

    treated: Floats  # clusters, in effect
    borrowed: Floats  # the share of their variance that comes from the untreated
    df: Floats


class InfluenceSums:
    """The `means` of one split's cells, summed by one way of clustering.

    The methods take a `matrix` that maps those means to the effects that are wanted.
    """

    def __init__(
        self,
        cells: Cells,
        clusters: UnitClusters,
        means: sparse.csc_array,
        correction: str | None,
    ) -> None:
        self.cells, self.clusters, self.correction = cells, clusters, correction
        self.means, self.noise = means, BorrowedNoise(cells, clusters)
        # By mean and cluster, for the treated arm and then the untreated.
        shape = 2, 2, means.shape[0], len(clusters.copies)
        self._shares, self._influence = self._sums = np.zeros(shape)
        # By cell: its effect, how far its arms share clusters, and its residuals' df.
        self._facts: list[tuple[float, float, float]] = []

    def add(self, found: Estimated) -> None:
        """Take the next comparison."""
        arms, means = self.clusters.arms(found, self.correction), self.means
        self.noise.add(found.comparison, arms)
        shares, influence = sums = np.zeros((2, 2, len(self.clusters.copies)))
        shares[0, arms.treated.clusters] = arms.treated.shares
        shares[1, arms.untreated.clusters] = arms.untreated.shares
        overlap = shares.min(axis=0)[arms.treated.clusters].sum()
        for j, att in enumerate(found.score.att):
            influence[0, arms.treated.clusters] = arms.treated.influence[j]
            influence[1, arms.untreated.clusters] = arms.untreated.influence[j]
            cell = len(self._facts)
            for at in range(means.indptr[cell], means.indptr[cell + 1]):
                self._sums[:, :, means.indices[at]] += means.data[at] * sums
            self._facts.append((att, overlap, arms.df))

    @cached_property
    def att(self) -> Floats:
        """Each cell's effect."""
        return np.array(self._facts)[:, 0]

    @cached_property
    def values(self) -> Floats:
        """The means."""
        return self.means @ self.att

    def backing(self, matrix: sparse.csr_array) -> Backing:
        """Count the treated clusters, and give the effects' degrees of freedom.

        Each arm has Bell and McCaffrey's, were all its clusters equally noisy. What is
        borrowed adds to the treated arm's. Satterthwaite's (1946) rule joins the two.
        """
        copies, shares = self.clusters.copies, matrix @ self._shares[0]
        own, df_own = _variance_and_df(shares, copies)
        rest, df_rest = _variance_and_df(matrix @ self._shares[1], copies)
        count = own**2 / (np.square(shares**2) @ copies**-3)
        _, overlap, spare = (matrix @ (self.means @ np.array(self._facts))).T
        borrowed = borrowed_share(count, np.clip(overlap, 0, 1))
        df_own = np.minimum(df_own, count - 1) + np.minimum(borrowed * PRIOR_DF, spare)
        df_rest = np.minimum(df_rest, spare)
        df = (own + rest) ** 2 / (own**2 / df_own + rest**2 / df_rest)
        return Backing(count, borrowed, np.minimum(df, copies.sum() - 1))

    def cov(self, matrix: sparse.csr_array, borrowed: Floats) -> Floats:
        """Give the sandwich, with a `borrowed` share of the treated clusters' part."""
        sums = self.influence(matrix, borrowed) / np.sqrt(self.clusters.copies)
        lent = (matrix * np.sqrt(borrowed)[:, None]) @ self.means
        return sandwich([sums.T], Covariance()) + self.noise.cov(lent)

    def influence(self, matrix: sparse.csr_array, borrowed: Floats) -> Floats:
        """Give each cluster's influence, less the part that is `borrowed`."""
        copies = self.clusters.copies
        shares = (matrix @ self._shares[0]) / copies
        treated, untreated = self._by_arm(matrix)
        treated *= unshrinking(shares, copies, 0.0, self.correction)
        return np.sqrt(1 - borrowed)[:, None] * treated + untreated

    def _by_arm(self, matrix: sparse.csr_array) -> tuple[Floats, Floats]:
        treated = matrix @ self._influence[0] + matrix @ self._of_weights
        return treated, matrix @ self._influence[1]

    @cached_property
    def _of_weights(self) -> sparse.csr_array:
        """The influence through the means' weights, which are estimated too.

        A cluster with the fraction f of a cell's mass moves a mean θ, in which the cell
        has the weight w, by w·f·(ATT − θ).
        """
        gaps, mass = self.means.tocoo(), self.cells.mass
        differences = self.att[gaps.col] - self.values[gaps.row]
        gaps.data = gaps.data * differences / mass.sum(axis=1)[gaps.col]
        return gaps @ self._by_cluster(mass)

    def _by_cluster(self, by_unit: sparse.csr_array) -> sparse.csr_array:
        entries = by_unit.data, self.clusters.codes[by_unit.indices], by_unit.indptr
        shape = len(self.att), len(self.clusters.copies)
        return sparse.csr_array(entries, shape, copy=True)


class CountSums(InfluenceSums):
    """For counts: the log of the observed totals over those expected; see `counts`.

    The cells' `att` are the latter, and have all the influence that was added so far.
    """

    @cached_property
    def _observed(self) -> sparse.csr_array:
        """Each cluster's part in the means of the observed counts."""
        cohorts, each = self.cells.cohorts, self.cells.comparisons
        parts = [(x.treated, observed(cohorts, x.periods, x.treated)) for x in each]
        counts = (
            stacked(parts, len(cohorts.adopts)) / self.cells.mass.sum(axis=1)[:, None]
        )
        return self.means @ self._by_cluster(sparse.csr_array(counts))

    @cached_property
    def _totals(self) -> Floats:
        """The observed and the expected means. Where one is zero, both are infinite."""
        totals = np.array([self._observed.sum(axis=1), self.means @ self.att])
        return np.where((totals > 0).all(axis=0), totals, np.inf)

    @cached_property
    def values(self) -> Floats:
        """The log ratios; NaN where there is none."""
        with np.errstate(invalid="ignore"):
            return np.log(self._totals[0] / self._totals[1])

    def _by_arm(self, matrix: sparse.csr_array) -> tuple[Floats, Floats]:
        seen, expected = (sparse.csr_array(matrix * (1 / x)) for x in self._totals)
        treated = expected @ self._influence[0] + seen @ self._observed
        return treated, expected @ self._influence[1]


def _variance_and_df(shares: Floats, copies: Floats) -> tuple[Floats, Floats]:
    """Give the variance of an arm's means, were each cluster's one, and their df."""
    variance, step = shares**2 @ (1 / copies), _CHUNK // len(shares) + 1
    found = []
    for start in range(0, len(copies), step):
        part, counts = shares[:, start : start + step], copies[start : start + step]
        leverages = ((part / counts) ** 2 / variance[:, None]).T[None]
        found.append(Concentration.of(leverages, leverages, counts))
    return variance, sum(found[1:], found[0]).df()
