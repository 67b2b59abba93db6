"""Each row's demand in its own price: the best price, and what noise adds to its gain.

A price that follows the error in an estimate looks better, by that estimate, than it
is. By Stein's lemma that optimism is the covariance of the error with the profit's
gradient at the chosen price. It is measured by choosing again, with more noise added.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from orthoreg._typing import Floats, Ints
from orthoreg.errors import DataError
from orthoreg.inference.effects import Effects
from orthoreg.learners.shuffle import permute
from orthoreg.results.fit import Fit
from orthoreg.results.new_rows import encoder_of
from orthoreg.results.support import support_of

_GRID, _HALVINGS = 13, 9
_STEP = 1e-3  # of a price, for its elasticity
# For the optimism: the size of the added noise, its draws, the prices and the rows.
_ADDED, _DRAWS, _FINE_GRID, _SAMPLED = 0.5, 32, 25, 20_000
_CORRELATED = 50  # effects, beyond which their draws are independent


@dataclass(frozen=True)
class Demand:
    """Each row's expected outcome as a function of its price."""

    fit: Fit
    effects: Effects  # by which prices are chosen
    rows: pd.DataFrame  # the columns that the treatments read
    price: Any
    cost: Floats
    present: Any  # the treatments' matrix
    index: Floats  # at the present prices
    link: Any

    def at(self, prices: Floats) -> tuple[Floats, Any]:
        """Give the index at these prices, and its gradient in the effects."""
        rows, encoder = self.rows.copy(deep=False), encoder_of(self.fit)
        rows[self.price] = prices
        design = encoder.encode_new(rows, controls=False)
        if design.nobs < len(rows):
            raise DataError(f"treat() is undefined at some {self.price} within bounds.")
        change = encoder.treatment_matrix(design) - self.present
        return self.index + self.effects.values_of(change), change

    def _units(self, index: Floats) -> Floats:
        """Give the outcome's mean, which a straight line could take below zero."""
        with np.errstate(over="ignore"):
            return np.maximum(self.link.inverse(index), 0.0)

    def usual(self, residuals: Any, start: Floats, ends: Floats) -> Floats:
        """Draw in the `ends`, to prices no further from the expected than any seen.

        The treatments have these `residuals` now. A row may stay at its `start`.
        """
        if (seen := support_of(self.fit).get("residuals")) is None:
            return ends

        def excess(prices: Floats) -> Floats:
            u = residuals + self.at(prices)[1]
            return np.maximum(seen[0] - u, u - seen[1]).max(axis=1)

        most, found = np.maximum(excess(start), 0.0), ends.copy()
        for end in found:
            far, near, beyond = end.copy(), start, excess(end) > most
            for _ in range(_HALVINGS if beyond.any() else 0):
                passes = excess(middle := (near + far) / 2) <= most
                near, far = (
                    np.where(passes, middle, near),
                    np.where(passes, far, middle),
                )
            end[beyond] = near[beyond]
        return found

    def best(self, start: Floats, ends: Floats) -> Floats:
        """Find each row's best price on a grid, and then in ever smaller steps."""
        best, step = start.copy(), np.ptp(ends, axis=0) / (_GRID - 1)
        most = np.full(len(best), -np.inf)

        def offer(prices: Floats) -> None:
            profit = (prices - self.cost) * self._units(self.at(prices)[0])
            better = profit > most
            best[better], most[better] = prices[better], profit[better]

        for prices in start, *np.linspace(ends[0], ends[1], _GRID):
            offer(prices)
        for halving in range(1, 1 + _HALVINGS):
            for prices in best + np.outer([-1, 1], step / 2**halving):
                offer(np.clip(prices, *ends))
        return best

    def elasticity(self, prices: Floats, ends: Floats) -> Floats:
        """Give each row's elasticity at these prices; NaN if they cannot move."""
        both = np.clip(np.outer([1 - _STEP, 1 + _STEP], prices), *ends)
        with np.errstate(divide="ignore", invalid="ignore"):
            low, high = (np.log(self._units(self.at(x)[0])) for x in both)
            return (high - low) / np.log(both[1] / both[0])

    def optimism(self, kept: Floats, ends: Floats) -> tuple[Ints, Floats]:
        """Give some rows, and the optimism in the profit that each stands for.

        The choice follows the share `kept` of each effect's noise.
        """
        count = len(self.index)
        some = np.sort(permute(np.arange(min(count, _SAMPLED)), count, 0))
        parts = {x: getattr(self, x)[some] for x in ("cost", "present", "index")}
        few, noise = replace(self, rows=self.rows.iloc[some], **parts), self._noise()
        most, slopes = np.zeros((2, len(some), _DRAWS)) - [[[np.inf]], [[0]]]
        # Each row's grid is shifted, or small moves from a shared price would not show.
        (low, high), shifts = ends[:, some], np.random.default_rng(0).random(len(some))
        for place in range(-1, _FINE_GRID + 1):
            prices = low + (high - low) * np.clip((place + shifts) / _FINE_GRID, 0, 1)
            (index, change), margin = few.at(prices), (prices - few.cost)[:, None]
            moved = index[:, None] + change @ (_ADDED * kept[:, None] * noise)
            better = (profit := margin * self._units(moved)) > most
            rate = margin * self.link.inverse_deriv(index)[:, None]
            most[better], slopes[better] = (
                profit[better],
                (rate * (change @ noise))[better],
            )
        return some, slopes.mean(axis=1) / _ADDED * count / len(some)

    def _noise(self) -> Floats:
        """Draw the estimates' errors, (effects, draws), at evenly spread quantiles."""
        effects, k = self.fit.effects, len(self.fit.params)
        z = special.ndtri((np.arange(_DRAWS) + 0.5) / _DRAWS)
        z = np.tile(z[: _DRAWS // 2] / z.std(), (k, 1))
        rng = np.random.default_rng(0)
        z = rng.permuted(z * rng.choice([-1, 1], z.shape), axis=1)
        root: Any = sparse.diags_array(np.nan_to_num(effects.std_err))
        if k <= _CORRELATED and not encoder_of(self.fit).by_level:
            sizes, axes = np.linalg.eigh(np.nan_to_num(effects.cov))
            root = axes * np.sqrt(sizes.clip(0))
        return root @ np.hstack([z, -z])
