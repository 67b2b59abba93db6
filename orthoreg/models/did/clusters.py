"""A comparison's score as sums by cluster, corrected for the clusters' leverage."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.inference.covariance import pair, sum_by
from orthoreg.inference.leverage import inflation
from orthoreg.models.did.cohorts import Cohorts
from orthoreg.models.did.regression import group_sums
from orthoreg.models.did.score import Estimated


class Arm(NamedTuple):
    """The treated or the untreated side of some cells, by cluster."""

    clusters: Ints
    shares: Floats  # of the arm's weight
    influence: Floats  # (cells, clusters)


class BothArms(NamedTuple):
    """Both sides of some cells. Only the untreated are corrected for leverage."""

    treated: Arm
    untreated: Arm
    noise: Floats  # (cells, clusters): the untreated clusters' mean residuals
    df: float  # that those residuals have


@dataclass(frozen=True)
class UnitClusters:
    """One way of clustering the units."""

    codes: Ints  # of each unit
    copies: Floats  # how many alike clusters each stands for

    @classmethod
    def each_way(cls, cohorts: Cohorts) -> list["UnitClusters"]:
        """Give the one way, or two ways and then their intersections."""
        ways = [cls(x.codes, cohorts.copies(x)) for x in cohorts.units.clusters]
        if len(ways) == 1:
            return ways
        codes, pairs = pd.factorize(pair(ways[0].codes, ways[1].codes))
        first, second = divmod(pairs, 2**32)
        return [*ways, cls(codes, ways[0].copies[first] * ways[1].copies[second])]

    def arms(self, found: Estimated, correction: str | None) -> BothArms:
        """Sum a comparison's score, with the `correction` "CR2", "CR3" or none."""
        score, fit, k = found.score, found.outcome, len(found.comparison.treated)
        codes, weights = self.codes[found.units], fit.weights[k:]
        influence, noise = score.influence[:, k:], weights * score.residuals[:, k:]
        share = self._share_of_group(fit.groups[k:], codes[k:], weights)
        alone = share > 1 - 1e-9
        # A group's only untreated cluster has no residual, so the treated stand in.
        if alone.any() and (lone := alone & ~np.isin(codes[k:], codes[:k])).any():
            mean, squares = self._treated_means(found)
            noise = noise + lone * weights * mean
            stand_in = score.balanced[k:] * mean * np.sqrt(1 - squares)
            influence = influence + lone * stand_in

        treated = Arm(*self._sums(codes[:k], score.w1[:k], score.influence[:, :k]))
        present, plain, tilted, balanced, influence, noise, z, share = self._sums(
            codes[k:],
            *(weights, score.w0[k:], score.balanced[k:], influence, noise),
            weights * fit.z[:, k:],
            weights * share * ~alone,
        )
        copies = self.copies[present]
        slopes = (z**2).sum(axis=0) / plain / copies
        slopes += np.maximum(share / plain - plain / copies, 0)
        influence = influence * unshrinking(tilted / copies, copies, slopes, correction)
        noise = noise * (unshrinking(plain / copies, copies, slopes, "CR2") / plain)
        fitted = (np.count_nonzero(np.bincount(fit.groups[k:][~alone])) or 1) + len(z)
        df = max(min(copies.sum() - 1, fit.nobs - int(fitted)), 1)
        return BothArms(treated, Arm(present, balanced, influence), noise, df)

    def _treated_means(self, found: Estimated) -> tuple[Floats, Floats]:
        """Give each untreated unit the mean residual of its group's treated units.

        It has the variance of one cluster's. Their squared shares' sum comes with it.
        """
        k, size = len(found.comparison.treated), found.outcome.groups.max() + 1
        groups, others = np.split(found.outcome.groups, [k])
        w1, codes = found.score.w1[:k], self.codes[found.units[:k]]
        total = np.maximum(np.bincount(groups, w1, size), 1e-300)
        squares = w1 * self._share_of_group(groups, codes, w1)
        squares = np.minimum(np.bincount(groups, squares, size) / total, 1)
        mean = group_sums(groups, w1 * found.score.residuals[:, :k], size) / total
        return (mean / np.sqrt(1 + squares))[:, others], squares[others]

    def _share_of_group(self, groups: Ints, codes: Ints, weights: Floats) -> Floats:
        """Give the share of each unit's group that lies in its own cluster."""
        pairs = pd.factorize(pair(groups, codes))[0] if groups.any() else codes
        own = np.bincount(pairs, weights)[pairs] / self.copies[codes]
        return own / np.bincount(groups, weights)[groups]

    def _sums(self, codes: Ints, *parts: Floats) -> list[np.ndarray]:
        """Give the clusters among `codes`, and each part's sums along its last axis."""
        if len(self.copies) == len(self.codes):
            return [codes, *parts]
        present, sums = sum_by(codes, np.vstack(parts).T)
        ends = np.cumsum([len(np.atleast_2d(part)) for part in parts])
        pieces = zip(np.split(sums.T, ends[:-1]), parts, strict=True)
        return [present, *(x if part.ndim == 2 else x[0] for x, part in pieces)]


def unshrinking(
    shares: Floats, copies: Floats, slopes: Floats | float, correction: str | None
) -> Floats:
    """Give the factors that undo the shrinkage of clusters' residuals by a fit.

    The fit is a mean with these `shares`, and `slopes` with this leverage. A residual
    from the mean has 1 − 2s + Σs² of an error's variance, which CR2 restores. CR3
    leaves the cluster out, which divides it by 1 − s.
    """
    own = shares if correction == "CR3" else 2 * shares - shares**2 @ copies[:, None]
    return inflation(own + slopes, correction)
