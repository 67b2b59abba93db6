"""The moment of a fit by level, on `Residuals` whose treatments are sparse."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference import normality
from orthoreg.inference.gmm import Conditions
from orthoreg.inference.level_sums import LevelSums, variances
from orthoreg.inference.omitted import Exposure
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.results import sections
from orthoreg.results.sections import Section
from orthoreg.saved import record

_MAX_VALUES = 1e8  # rows × effects


@record("conditions", "levels")
@dataclass(frozen=True)
class LevelConditions(Conditions):
    """E[u·(v − θ′u)] = 0, where u is a treatment net of its level's own terms."""

    params: Floats  # of this repeat
    vif: Floats  # the factor by which the shared regressors raise each variance

    def values(self, rows: Any, params: Floats) -> Floats:
        """Give a column per effect."""
        if np.prod(shape := rows.treatment.shape) > _MAX_VALUES:
            raise OrthoregError(
                f"A moment of {shape[0]:,} rows by {shape[1]:,} effects is too large "
                "to form. It is resid times the sparse resid_treatment."
            )
        return rows.error(np.nan_to_num(params))[:, None] * rows.treatment.toarray()

    def exposure(self, sample: Sample) -> Exposure:
        """Give σ² = E e², and each effect's ν² = `vif` / E u².

        A row moves σν by the share (e² / σ² − u² / E u²) / 2. For an effect's own rows
        that is summed in full, and the other rows add their part of the noise in σ².
        """
        params, k = np.nan_to_num(self.params), len(self.params)
        sigma2 = sample.mean(lambda rows: rows.error(params)[:, None] ** 2).item()
        weights, squares = sample.total(_weights_and_squares)
        squares = np.where(squares > 0, squares, np.nan)
        nu2 = self.vif * sample.weight / squares

        # Among independent rows, the number in a level is itself left to chance.
        fixed = 0.0 if sample.covariance.independent else 1.0
        unit = 1 / np.sqrt(sigma2 * nu2)  # of θ̂, so that a sum is not lopsided

        def of_sigma(rows: Residuals) -> Floats:
            return rows.error(params)[:, None] ** 2 / sigma2 - fixed

        def influence(rows: Any) -> LevelSums:
            at, j = (u := rows.treatment.tocoo()).row, u.col
            on_params = u.data * rows.error(params)[at] / squares[j]
            on_sigma = of_sigma(rows)[at, 0] / sample.weight
            on_scale = on_sigma - u.data**2 / squares[j] + fixed / weights[j]
            columns = on_params, on_sigma, on_scale, on_params * unit[j] + on_scale
            values = np.transpose(columns) * _row_weights(rows)[at, None]
            clusters = tuple(codes[at] for codes in rows.clusters)
            counts = None if rows.frequencies is None else rows.frequencies[at]
            in_time = sample.covariance.kind == "HAC" and not clusters
            return LevelSums(j, values, (at,) if in_time else clusters, counts)

        variance, own, of_scale, of_sum = variances(
            sample.blocks.map(influence), k, sample.covariance
        )
        covariance = (of_sum - variance * unit**2 - of_scale) / (2 * unit)
        of_scale += np.maximum(sample.cov(of_sigma).item() - own, 0.0)
        half = np.sqrt(sigma2 * nu2) / 2
        return Exposure(
            self.params, sigma2, nu2, variance, covariance * half, of_scale * half**2
        )


def summed(slopes: slice, params: Floats, rows: Any) -> Residuals:
    """Give the structural residual, and the columns of the `slopes` as one."""
    u, pooled = rows.treatment, np.delete(np.arange(len(params)), slopes)
    columns = np.c_[u[:, slopes].sum(axis=1), u[:, pooled].toarray()]
    return replace(rows, outcome=rows.error(np.nan_to_num(params)), treatment=columns)


def gaussianity(sample: Sample, encoder: Encoder, params: Floats) -> Section:
    """Test the residuals, with the levels' treatments as one."""
    assert encoder.level_term is not None
    blocks = sample.blocks.map(partial(summed, encoder.level_term.effects, params))
    sample = replace(sample, blocks=blocks, names=encoder.design_names)
    zeros = np.zeros(len(sample.names.treatments))
    return sections.gaussianity(normality.test_residuals(sample, zeros))


def _row_weights(rows: Residuals) -> Floats:
    return np.ones(len(rows.outcome)) if rows.weights is None else rows.weights


def _weights_and_squares(rows: Any) -> Floats:
    """Sum the weights of each effect's rows, and their u²."""
    weights, u = _row_weights(rows), rows.treatment
    return np.array([weights @ (u != 0), weights @ u**2])
