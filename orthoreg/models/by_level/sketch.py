"""The covariance of more slopes than a matrix can hold, by a multiplier bootstrap.

A slope's error has a part from its level's own rows, whose variance is given exactly.
The rest comes through what the levels share, such as the week effects, and is drawn.
Every draw holds a share of the units, with random signs (a count sketch). With no more
units than draws, that is exact too.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.design import Design
from orthoreg.inference.covariance import KERNELS, Covariance
from orthoreg.inference.factored import Factored
from orthoreg.inference.level_sums import Way, periods_of, unit_codes
from orthoreg.models.by_level.regression import LevelRegression, LevelRows

_DRAWS = 128, 1024  # the fewest and the most
_DRAWN = 1_000_000  # numbers, between those limits


@dataclass(frozen=True)
class Sketch:
    """Each method takes the own parts' `variance`, of slopes and pooled effects."""

    regression: LevelRegression
    designs: Blocks[Design]
    covariance: Covariance
    nobs: int

    def one_way(self, way: Way, variance: Floats, apart: bool) -> Factored:
        """Draw rows or clusters; `apart` says that none has rows of two levels."""
        covariance, k = self.covariance, len(self.regression.scale)

        def units(design: Design) -> Ints:
            clusters = tuple(x.codes for x in design.clusters)
            return unit_codes(clusters, covariance, way) if way else design.ranks

        sizes = [covariance.n_clusters[j] for j in way] or [self.nobs]
        direct, rest, coef = self._draw(units, int(np.prod(sizes)))
        if not apart:
            return _matching(variance, direct, rest, coef)
        direct, rest = (x * np.sqrt(covariance.correction) for x in (direct, rest))
        factor = _with_cross_term(rest, direct, variance[:k])
        left = (rest * (rest + 2 * direct) - factor**2).sum(axis=0)
        own = np.maximum(variance[:k] + left, variance[:k] / 4)
        coef = coef[:, : len(variance) - k]
        factor = np.hstack([factor, coef * _stretch(variance[k:], coef)])
        return Factored.of(np.append(own, 0 * variance[k:]), factor)

    def over_time(self, variance: Floats) -> Factored:
        """Tie the periods together by the kernel of HAC errors.

        More periods than draws are drawn in blocks as long as the kernel, which is
        Bartlett's kernel on average.
        """
        lags, kernel = self.covariance.maxlags, KERNELS[self.covariance.kernel]

        def periods(design: Design) -> Ints:
            return periods_of(tuple(x.codes for x in design.clusters), design.nobs)

        count = 1 + self.designs.reduce(lambda x: periods(x).max(initial=0), max)
        if count > self._most_draws:
            blocks = lambda design: periods(design) // (lags + 1)  # noqa: E731
            return _matching(variance, *self._draw(blocks, count // (lags + 1) + 1))
        weights = np.append(kernel(lags), np.zeros(count))[:count]
        values, vectors = np.linalg.eigh(linalg.toeplitz(weights))
        root = (vectors * np.sqrt(np.maximum(values, 0))).T
        return _matching(variance, *(root @ x for x in self._draw(periods, count)))

    @property
    def _most_draws(self) -> int:
        size = len(self.regression.scale) + self.regression.equations.cross.shape[1]
        return int(np.clip(_DRAWN // size, *_DRAWS))

    def _draw(
        self, units: Callable[[Design], Ints], count: int
    ) -> tuple[Floats, Floats, Floats]:
        """Give `LevelRegression.responses` to the residuals of `count` units."""
        fit, draws = self.regression, min(self._most_draws, count)
        independent = self.covariance.independent

        def changes(block: LevelRows, design: Design) -> tuple[Ints, Floats]:
            scores, unit = block.weights * block.outcome, units(design)
            if independent and design.frequencies is not None:
                scores = scores / np.sqrt(design.frequencies)
            if count == draws:
                return unit, scores
            random = (pd.util.hash_array(unit.astype(np.int64)) >> 1).astype(np.int64)
            return random // 2 % draws, scores * (1 - random % 2 * 2)

        return fit.responses(fit.rows.map(changes, self.designs), draws)


def _matching(variance: Floats, direct: Floats, rest: Floats, coef: Floats) -> Factored:
    """Keep the draws whole, scaled so that their own parts have the `variance`."""
    k = direct.shape[1]
    coef = coef[:, : len(variance) - k]
    slopes = (direct + rest) * _stretch(variance[:k], direct)
    factor = np.hstack([slopes, coef * _stretch(variance[k:], coef)])
    return Factored.of(0 * variance, factor)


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


def _stretch(variance: Floats, draws: Floats) -> Floats:
    """Give what each column of draws must be multiplied by to have this variance."""
    squares = (draws**2).sum(axis=0)
    return np.sqrt(variance / np.where(squares > 0, squares, np.inf))
