"""Poisson slopes in levels with few events, where maximum likelihood misleads.

There the likelihood's maximum is often infinite, and the levels in which it is finite
are no fair sample. So such a level is *anchored*: its mean is fitted at a slope that a
penalty pulls toward all the levels' mean. Its estimate is one Newton step from the
anchor, without the penalty. That is linear in the counts, and so finite and nearly
unbiased. The pull fades as the events grow, and the estimate becomes the maximum.
"""

from dataclasses import dataclass, replace

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design
from orthoreg.formula.by_level import LevelTerm
from orthoreg.models.by_level.regression import LevelRegression, LevelRows, level_totals
from orthoreg.notes import Note
from orthoreg.results.fit import Anchored, Fit

_ENOUGH = 20  # events at the treatment's rarer values
_REACH = 3  # the longest step, in standard errors; an unusual level drags its anchor


@dataclass(frozen=True)
class Anchors:
    """Huber's penalty on each level's distance from the mean slope."""

    curvature: Floats
    steepest: Floats
    usual: Floats  # a level's information, if the treatment had no effect
    dispersion: Floats  # at most, the variance of an outcome over its mean
    say: Floats  # in the mean, per unit of information; no level outweighs the rest

    @property
    def pull(self) -> Floats:
        """The penalty's share of the whole curvature."""
        return self.curvature / np.maximum(self.curvature + self.usual, 1e-300)

    @classmethod
    def of(
        cls, data: Dataset, term: LevelTerm, means: Floats, spread: Floats
    ) -> "Anchors":
        """Set the penalties from the levels' totals, which say nothing of the slopes.

        A row's events are gauged by the odds of an outcome above zero, so that neither
        the outcome's units nor a stray zero matter. About 1 / kurtosis of the rows have
        the treatment's rarer value, such as a discount.
        """

        def sums(block: Design) -> Floats:
            rows, codes = block.counts, term.codes(block)
            y, t = block.outcome * block.row_weights, block.treatment[:, 0]
            each = rows, rows * (y == 0), rows * (t - means[codes]) ** 4, y, y**2 / rows
            return level_totals(codes, len(means), *each)

        rows, zeros, fourth, total, squares = data.blocks.reduce(sums)
        with np.errstate(divide="ignore", invalid="ignore"):
            kurtosis = fourth / rows / spread**4
            share = rows * (rows / zeros - 1) / kurtosis / _ENOUGH
        share = np.where((share > 0) & (share < 1), share, 1.0)
        usual, total = total * spread**2, np.where(total > 0, total, np.inf)
        penalty = usual * (1 / share - 1), _REACH * spread * np.sqrt(squares)
        return cls(*penalty, usual, squares / total, share / total)

    def loosened(self, slopes: Floats, information: Floats) -> "Anchors":
        """Pull no harder than a normal prior with the variance of these slopes."""
        weights, gaps = self.say * information, self._gaps(slopes, information)
        excess = weights @ gaps**2 - (information > 0) @ (self.say * self.dispersion)
        if not excess > 0:
            return self
        most = self.dispersion * weights.sum() / excess
        return replace(self, curvature=np.minimum(self.curvature, most))

    def steps(self, slopes: Floats, information: Floats) -> Floats:
        """Give how far the `slopes` of a working regression are from their anchors."""
        known, gaps = information > 0, self._gaps(slopes, information)
        information = np.where(known, information, 1.0)
        steps = known * gaps * self.curvature / (self.curvature + information)
        return np.clip(steps, *np.outer([-1, 1], self.steepest / information))

    def _gaps(self, slopes: Floats, information: Floats) -> Floats:
        weights = self.say * information
        return slopes - weights @ slopes / (weights.sum() or 1.0)

    def variances(
        self,
        sandwich: Floats,
        regression: LevelRegression,
        steps: Floats,
        designs: Blocks[Design],
    ) -> Floats:
        """Move the slopes' variances toward the quasi-Poisson model's, by the pull.

        The sandwich of a few events rises and falls with the estimate. Its mean over
        the levels does not, and tells what clusters or lags add to the model's.
        """
        scale = regression.scale
        back = steps / np.where(scale > 0, scale, np.inf)

        def sums(rows: LevelRows, block: Design) -> Floats:
            left = rows.weights * (rows.outcome + back[rows.levels] * rows.treatment)
            each = left**2 / block.counts, rows.weights
            return level_totals(rows.levels, len(scale), *each)

        squares, total = regression.rows.map(sums, designs).total()
        model = squares / np.where(total > 0, total, 1.0) * scale**2
        at = (self.pull > 0) & (sandwich > 0) & (model > 0)
        pull, found = self.pull[at], sandwich.copy()
        # One more level, as the model has it, steadies the mean of a few.
        added = (pull @ (sandwich[at] / model[at]) + 1) / (pull.sum() + 1)
        found[at] += pull * (max(added, 1.0) * model[at] - sandwich[at])
        return found

    def report(
        self,
        fit: Fit,
        regression: LevelRegression,
        steps: Floats,
        at: slice,
        designs: Blocks[Design],
    ) -> Fit:
        """Add `Fit.anchors`, for the slopes that are `at` these positions.

        The log of a count is low by half its variance. So a slope's bias is
        −(κ₃ / κ₂)·variance / 2, where κ are the treatment's cumulants among the events.
        """
        k, variance = len(steps), fit.estimates.std_err[at] ** 2

        def sums(rows: LevelRows, block: Design) -> Floats:
            each = 1.0, block.treatment[:, 0], rows.treatment**2 * rows.treatment
            return level_totals(rows.levels, k, *(rows.weights * x for x in each))

        weight, total, cubes = regression.rows.map(sums, designs).total()
        skew = cubes / np.where(regression.scale > 0, regression.scale, np.inf)
        bias = np.nan_to_num(-skew * (1 - self.pull**2) * variance / 2)
        each = Anchored(
            steps, self.pull, bias, total / np.where(weight > 0, weight, 1.0)
        )
        found = np.zeros((len(each), len(fit.params)))
        found[:, at] = np.where(np.isnan(fit.params[at]), 0.0, each)
        few = np.count_nonzero(found[1] > 0.5)
        text = (
            f"In {few:,} of the {k:,} levels few outcomes are above zero, so the "
            "effect is a step of Newton's method from near the levels' mean. One such "
            "effect says little: see shrink(), and total over many levels."
        )
        return fit.extended(*[Note(text)] * bool(few), anchors=found)
