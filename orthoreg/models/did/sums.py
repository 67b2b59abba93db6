"""The covariance and the degrees of freedom of means of cells, by one way of clusters.

Every untreated cluster has an influence on every cell, which is far more numbers than
the panel has rows. So it is added into the wanted means as each comparison comes.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from orthoreg._typing import Floats
from orthoreg.inference.leverage import Concentration
from orthoreg.models.did.clusters import Arm, Arms, Clusters, unshrinking
from orthoreg.models.did.comparisons import Cells, Comparison, stacked
from orthoreg.models.did.noise import PRIOR_DF, Noise, borrowed_share

_NEGLIGIBLE = 1e-12  # a borrowed share that is not worth computing
_CHUNK = 2**17  # numbers at a time, in sums over clusters


class Support(NamedTuple):
    """How many clusters each of some effects rests on."""

    treated: Floats  # clusters, in effect
    borrowed: Floats  # the share of their variance that comes from the untreated
    df: Floats


class ClusterSums:
    """The clusters' shares of, and influence on, the `means` of one split's cells.

    The methods take a `matrix` that combines those means further.
    """

    def __init__(
        self,
        cells: Cells,
        clusters: Clusters,
        means: sparse.csr_array,
        correction: str | None,
    ) -> None:
        self.cells, self.clusters, self.correction = cells, clusters, correction
        self.means, self.noise = means.tocsc(), Noise(cells, clusters)
        # Of the untreated clusters, by mean.
        self._shares, self._influence = np.zeros((2, means.shape[0], self._width))
        # By comparison. A treated row is in one cell, so these are as many as the rows.
        self._treated: list[Arm] = []
        self._overlap: list[float] = []
        self._spare: list[float] = []
        self._added = 0  # cells

    @property
    def _width(self) -> int:
        return len(self.clusters.copies)

    def add(self, one: Comparison, arms: Arms) -> None:
        """Take the next comparison."""
        means, (present, own, influences) = self.means, arms.untreated
        shares, influence = np.zeros((2, self._width))
        shares[present] = own
        for cell, values in enumerate(influences, self._added):
            influence[present] = values
            column = slice(*means.indptr[cell : cell + 2])
            for row, weight in zip(
                means.indices[column], means.data[column], strict=True
            ):
                self._shares[row] += weight * shares
                self._influence[row] += weight * influence
        self._added += len(one.periods)
        treated = Arm(*(part.copy() for part in arms.treated))  # and not the whole
        self._treated.append(treated)
        self._overlap.append(np.minimum(treated.shares, shares[treated.clusters]).sum())
        self._spare.append(arms.df)
        self.noise.add(one, arms)

    def support(self, matrix: sparse.csr_array) -> Support:
        """Count the treated clusters, and give Satterthwaite's degrees of freedom.

        Each arm has Bell and McCaffrey's, were all its clusters equally noisy.
        """
        mix, copies = matrix @ self.means, self.clusters.copies
        shares = mix @ self._treated_shares
        own, df_own = _arm(shares.tocsc(), copies)
        rest, df_rest = _arm(matrix @ self._shares, copies)
        count = own**2 / (shares**4 @ copies**-3)
        overlap, spare = (
            mix @ self.cells.by_cell(x) for x in (self._overlap, self._spare)
        )
        borrowed = borrowed_share(count, np.clip(overlap, 0, 1))
        df_own = np.minimum(df_own, count - 1) + np.minimum(borrowed * PRIOR_DF, spare)
        df = (own + rest) ** 2 / (
            own**2 / df_own + rest**2 / np.minimum(df_rest, spare)
        )
        return Support(count, borrowed, np.minimum(df, copies.sum() - 1))

    def cov(self, matrix: sparse.csr_array, att: Floats, borrowed: Floats) -> Floats:
        """Give the sandwich, with a `borrowed` share of the treated clusters' part."""
        weights = np.sqrt(borrowed) * (borrowed > _NEGLIGIBLE)
        lent = sparse.csr_array((matrix @ self.means) * weights[:, None])
        lent.eliminate_zeros()
        cov = self.noise.cov(lent, self._treated_shares)
        influence = self.influence(matrix, att, np.sqrt(1 - borrowed))
        influence /= np.sqrt(self.clusters.copies)
        cov += influence @ influence.T
        return cov

    def influence(self, matrix: sparse.csr_array, att: Floats, kept: Floats) -> Floats:
        """Give each cluster's influence, with the treated arm's part times `kept`."""
        mix, copies = sparse.csr_array(matrix @ self.means), self.clusters.copies
        # The cohorts' shares are estimated too, which matters as their effects differ.
        gaps = mix.tocoo(copy=True)
        gaps.data *= att[gaps.col] - (mix @ att)[gaps.row]
        treated = mix @ self._treated_influence + gaps @ self._fractions

        shares = (mix @ self._treated_shares).tocoo()
        each = shares.data / copies[shares.col]
        squares = np.bincount(shares.row, each * shares.data)[shares.row]
        shares.data = unshrinking(each, squares, 0, self.correction) - 1
        treated = (treated + treated * shares.tocsr()).tocoo()

        influence = matrix @ self._influence
        influence[treated.row, treated.col] += kept[treated.row] * treated.data
        return influence

    @cached_property
    def _treated_shares(self) -> sparse.csr_array:
        """The treated clusters' shares, by cell."""
        parts = [
            (x.clusters, np.broadcast_to(x.shares, x.influence.shape))
            for x in self._treated
        ]
        return stacked(parts, self._width)

    @cached_property
    def _treated_influence(self) -> sparse.csr_array:
        """The treated clusters' influence, by cell."""
        return stacked([(x.clusters, x.influence) for x in self._treated], self._width)

    @cached_property
    def _fractions(self) -> sparse.csr_array:
        """Each cluster's fraction of each cell's weight in the means."""
        mass = self.cells.mass.tocoo()
        fractions = mass.data / self.cells.mass.sum(axis=1)[mass.row]
        places = mass.row, self.clusters.codes[mass.col]
        return sparse.csr_array((fractions, places), (mass.shape[0], self._width))


def _arm(shares: Floats | sparse.csc_array, copies: Floats) -> tuple[Floats, Floats]:
    """Give the sum of the clusters' squared shares of each mean, and its freedom."""
    squares, step = shares**2 @ (1 / copies), _CHUNK // shares.shape[0] + 1
    found = []
    for start in range(0, len(copies), step):
        part, counts = shares[:, start : start + step], copies[start : start + step]
        part = part if isinstance(part, np.ndarray) else part.toarray()
        variance = ((part / counts) ** 2 / squares[:, None]).T[None]
        found.append(Concentration.of(variance, variance, counts))
    return squares, sum(found[1:], found[0]).df()
