"""Average marginal effects of a Poisson model with a slope for each level."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design
from orthoreg.inference.covariance import Covariance, meat, with_unknown
from orthoreg.inference.effects import Effects
from orthoreg.inference.score import ScoreRows
from orthoreg.models.by_level.first_stage import LevelFit, Solved
from orthoreg.models.by_level.regression import LevelRegression, LevelRows
from orthoreg.models.estimand import sampling
from orthoreg.models.glm.irls import ETA, RESIDUAL
from orthoreg.models.glm.margins import (
    Margins,
    RowEffects,
    average_effects,
    dilution,
)
from orthoreg.results import Fit


def level_margins(
    pooled: Any,
    steps: LevelFit,
    solved: Solved,
    fit: Fit,
    order: Ints,
    covariance: Covariance,
) -> Margins:
    """Average over the rows of the levels that have an estimate."""
    data, term, family = steps.fit.data, steps.term, pooled.family
    effects, (back, _, bias, _) = fit.effects, fit.anchors
    known = ~np.isnan(effects.params[term.effects])

    def indexed(block: Design, index: Floats) -> Design:
        eta = index + block.row_offsets
        weights = block.row_weights * known[term.codes(block)]
        columns = {ETA: eta, RESIDUAL: block.outcome / np.exp(eta) - 1}
        return replace(block, weights=weights, columns=columns)

    rows = replace(data, blocks=data.blocks.map(indexed, solved.index).keep())
    given = pooled.given * dilution(rows, family) / dilution(data, family)
    textbook = steps.fit.split.layout.k == 1
    errors = order, covariance, textbook
    mean = _LevelAverage(rows, solved.regression, effects, back - bias, *errors)
    params = np.nan_to_num(effects.params) - back
    return average_effects(pooled.encoder, family, rows, given, params, mean)


@dataclass(frozen=True)
class _LevelAverage:
    """The mean of debiased rows. Its influence has that of the slopes, too."""

    data: Dataset
    regression: LevelRegression
    effects: Effects
    steps: Floats  # from the effects at which the rows are taken, to unbiased ones
    order: Ints  # the effects' positions, in the regression's order
    covariance: Covariance
    textbook: bool  # the delta method, with the rows held fixed as statsmodels does

    def __call__(self, rows: Blocks[RowEffects], names: tuple[str, ...]) -> Effects:
        blocks, fit, textbook = self.data.blocks, self.regression, self.textbook
        weight = blocks.reduce(lambda block: block.row_weights.sum())
        if textbook:  # only a linear fit of ∂m/∂η counts
            rows = self._projected(rows)
        debiased = rows.map(RowEffects.debiased, blocks).keep()
        sums = blocks.map(lambda block, x: block.row_weights @ x, debiased)
        means = sums.total() / weight
        gradient = rows.reduce(lambda x: x.gradient) / weight
        representer = fit.representer(gradient[:, self.order])[0]

        def influence(
            block: Design, left: LevelRows, own: RowEffects, values: Floats
        ) -> ScoreRows:
            found = values - (own.values if textbook else means)
            found *= block.row_weights[:, None] / weight
            scores = left.weights * left.outcome
            found += representer(left, slice(None)) * scores[:, None]
            return ScoreRows({"influence": found}, **sampling(block))

        each = blocks.map(influence, fit.rows, rows, debiased)
        cov = meat(each, lambda x: x.columns["influence"], self.covariance)
        # Held fixed, the rows do not show the noise of an effect that has no error.
        reads = gradient[:, np.isnan(self.effects.std_err)] != 0
        cov = with_unknown(cov, reads.any(axis=1) & textbook)
        df = self.effects.df_of(gradient)
        return Effects(
            names, means + gradient @ self.steps, cov, df, self.effects.max_df
        )

    def _projected(self, rows: Blocks[RowEffects]) -> Blocks[RowEffects]:
        blocks, fit = self.data.blocks, self.regression

        def ratio(block: Design, left: LevelRows) -> Floats:
            return (block.row_weights / left.weights)[:, None]

        def mean(block: Design) -> Floats:
            return np.exp(block.columns[ETA])[:, None]

        columns = rows.map(lambda x, *both: x.slopes * ratio(*both), blocks, fit.rows)
        fitted = fit.fitted(columns.keep(), self.data.n_leading)
        return rows.map(lambda x, y, b: x._replace(slopes=y * mean(b)), fitted, blocks)
