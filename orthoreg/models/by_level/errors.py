"""The sandwich of a regression with a slope per level, as a `Factored` covariance.

A slope's error has a part from its level's own rows, whose variance is summed exactly.
The rest comes through what the levels share, such as the week effects. It is taken from
a multiplier bootstrap, whose every draw holds a share of the clusters, with random
signs. With no more clusters than draws, that is exact too.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.design import Design
from orthoreg.inference.covariance import Covariance, sums_by
from orthoreg.inference.factored import Factored
from orthoreg.models.by_level.regression import LevelRegression, LevelRows

_DRAWS = 128, 1024  # the fewest and the most
_DRAWN = 1_000_000  # numbers, between those limits
_ONE = 0.95  # the share from which one row or cluster alone decides an effect


@dataclass(frozen=True)
class Sandwich:
    """The covariance of the slopes and then of the first `n_pooled` dense columns."""

    regression: LevelRegression
    designs: Blocks[Design]
    n_pooled: int
    covariance: Covariance
    nobs: int
    # Whether each score is divided by one less its leverage, as in HC3 and CR3.
    jackknifed: bool

    def cov(self) -> Factored:
        """Give it for the fit's way of clustering."""
        ways = len(self.covariance.n_clusters)
        if ways < 2:
            return self._one_way((0,)[:ways])
        first, second = self._one_way((0,)), self._one_way((1,))
        factor = np.vstack([one.factor * one.unit for one in (first, second)])
        df = np.minimum(first.df, second.df)
        both = Factored.of(first.own + second.own, factor, df)
        return replace(both, overlap=self._one_way((0, 1)))

    def _one_way(self, ways: tuple[int, ...]) -> Factored:
        fit, correction = self.regression, self.covariance.correction
        k, (n_own, n_shared) = len(fit.scale), fit.equations.cross.shape
        sizes = [self.covariance.n_clusters[way] for way in ways]
        count = int(np.prod(sizes)) if ways else self.nobs
        draws = min(int(np.clip(_DRAWN // (k + n_shared), *_DRAWS)), count)

        def units(design: Design) -> Ints:
            codes = [design.clusters[way].codes for way in ways]
            return np.ravel_multi_index(codes, sizes) if ways else design.ranks

        def changes(terms: LevelRows, design: Design) -> tuple[Ints, Floats]:
            scores, unit = terms.weights * terms.outcome, units(design)
            if not ways and design.frequencies is not None:
                scores = scores / np.sqrt(design.frequencies)
            if count == draws:
                return unit, scores
            random = (pd.util.hash_array(unit.astype(np.int64)) >> 1).astype(np.int64)
            return random // 2 % draws, scores * (1 - random % 2 * 2)

        direct, rest, coef = fit.responses(fit.rows.map(changes, self.designs), draws)
        rows = fit.rows.map(self._scores, self.designs.map(units), self.designs)
        parts = [self._sums(rows, j, bool(ways)) for j in range(1 + self.n_pooled)]
        variance, squares, alone = np.hstack([part[0] for part in parts])
        variance[:k] *= fit.scale**2
        variance[alone > 0] = np.nan
        if parts[0][1]:  # the levels share no cluster
            # Residuals that shared effects have fitted are too small.
            spare = self.nobs - np.count_nonzero(fit.scale) * n_own / k
            lost = spare / max(spare - n_shared, 1.0)
            variance *= min(lost, correction) if self.jackknifed else correction
            direct, rest = (x * np.sqrt(correction) for x in (direct, rest))
            factor = _with_cross_term(rest, direct, variance[:k])
            left = (rest * (rest + 2 * direct) - factor**2).sum(axis=0)
            own = np.maximum(variance[:k] + left, variance[:k] / 4)
        else:
            variance *= 1.0 if self.jackknifed else correction
            own = 0 * variance[:k]
            factor = (direct + rest) * _ratio(variance[:k], direct)
        coef = coef[:, : self.n_pooled]
        factor = np.hstack([factor, coef * _ratio(variance[k:], coef)])
        own = np.append(own, 0 * variance[k:])
        return Factored.of(own, factor, 1 / np.maximum(squares, 1 / self.nobs))

    def _scores(self, terms: LevelRows, units: Ints, design: Design) -> "_Scores":
        *others, treatment = (np.asarray(factor.slope) for factor in terms.own)
        inverse = self.regression.gram_inverse[:, : self.n_pooled]
        norms = np.append(1.0, np.diag(inverse))
        directions = np.column_stack([treatment, terms.dense @ inverse])
        counts = 1.0 if design.frequencies is None else design.frequencies
        return _Scores(
            units,
            terms.own[-1].codes,
            directions * (terms.weights * terms.outcome)[:, None],
            directions**2 / norms * terms.weights[:, None],
            terms.weights * sum(np.square(x) for x in others) / counts,
            counts,
        )

    def _sums(
        self, rows: Blocks["_Scores"], j: int, clustered: bool
    ) -> tuple[Floats, bool]:
        """Sum over the rows or clusters of each level, or of pooled treatment j.

        Also tell whether each of those lies within one level.
        """
        k = 1 if j else len(self.regression.scale)

        def total(levels: Ints, values: Floats, counts: Floats | float = 1.0) -> Floats:
            score, share, other = values.T
            share = share / counts
            leverage = share + other / np.maximum(share * counts, 1e-300)
            # A row that another regressor fits exactly has no share, and does no harm.
            alone = (share > _ONE) | ((leverage > 1 - 1e-6) & (share > 0.01))
            if self.jackknifed:
                score = score / (1 - np.minimum(leverage, _ONE))
            columns = score**2 / counts, share**2 * counts, alone
            return np.array([np.bincount(levels, x, k) for x in columns], dtype=float)

        columns = partial(_Scores.columns, j=j)
        if not clustered:
            return rows.reduce(
                lambda x: total(x.levels * (not j), columns(x), x.counts)
            ), True
        ((codes, sums),) = sums_by(
            rows, columns, lambda x: [x.units * k + x.levels * (not j)]
        )
        units, levels = np.divmod(codes, k)
        return total(levels, sums), bool(np.diff(units).all())


@dataclass(frozen=True)
class _Scores:
    """A block's rows, with a column for the slopes and for each pooled treatment."""

    units: Ints
    levels: Ints
    scores: Floats
    shares: Floats  # in the information on the effect
    leverage: Floats  # from the level's other regressors
    counts: Floats | float

    def columns(self, j: int) -> Floats:
        share = self.shares[:, j]
        return np.column_stack([self.scores[:, j], share, share * self.leverage])


def _with_cross_term(rest: Floats, direct: Floats, variance: Floats) -> Floats:
    """Stretch the shared part's draws, to include their covariance with the own part.

    That is zero unless the errors' variance moves with the regressors, and it counts
    in sums of many slopes. So it is matched for their total, in standard errors.
    """
    weights = 1 / np.sqrt(np.where(variance > 0, variance, np.inf))
    shared, own = rest @ weights, direct @ weights
    if not (size := shared @ shared) > 0:
        return rest
    stretch = np.sqrt(np.clip(1 + 2 * shared @ own / size, 0, 4))
    return rest + (stretch - 1) / size * np.outer(shared, shared @ rest)


def _ratio(variance: Floats, draws: Floats) -> Floats:
    """Give what each column of draws must be multiplied by to have this variance."""
    squares = (draws**2).sum(axis=0)
    return np.sqrt(variance / np.where(squares > 0, squares, np.inf))
