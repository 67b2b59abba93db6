"""Warn if the controls still predict the residuals within one of the largest levels."""

from dataclasses import replace

import numpy as np

from orthoreg._typing import Ints
from orthoreg.blocks import InMemory
from orthoreg.design import Design
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.models.by_level import own_shapes
from orthoreg.models.by_level.first_stage import LevelFit, Solved
from orthoreg.models.by_level.regression import LevelRows
from orthoreg.models.estimand import sampling
from orthoreg.models.plr.diagnostics import (
    EstimatedBias,
    Regression,
    estimate_bias,
    on_subsample,
)
from orthoreg.models.plr.model import DIAGNOSTIC_ROWS, diagnostic_rows

_CONTROLS = 20  # the strongest


def revealed_bias(
    steps: LevelFit, solved: Solved, sample: Sample, strongest: Ints
) -> EstimatedBias:
    """Measure each slope's bias as `plr` does; it is zero where it is not measured."""
    data, levels = steps.fit.data, own_shapes.largest(steps.counts) & solved.identified
    found, scale = np.zeros((2, len(levels))), solved.regression.scale
    controls = np.sort(strongest[np.isin(strongest, steps.controls)][:_CONTROLS])
    if not (levels.any() and len(controls)):
        return EstimatedBias(*found)

    def some(block: Design, left: LevelRows) -> Residuals:
        at = diagnostic_rows(block, DIAGNOSTIC_ROWS / data.nobs)
        at = at[levels[left.levels[at]]]
        u = left.treatment[:, None]
        rows = Residuals(left.outcome, u, u[:, :0], **sampling(block))
        rows = replace(rows, columns={"level": left.levels}).take(at)
        return replace(rows, controls=block.control_columns(controls, rows=at))

    rows = data.blocks.map(some, solved.regression.rows).gather()
    for j in np.flatnonzero(levels):
        own = InMemory(rows.take(np.flatnonzero(rows.columns["level"] == j)))
        within = replace(sample, diagnostic_subsample=replace(sample, blocks=own))
        if bias := on_subsample(within, _of_slope, flexible=True):
            found[:, j] = scale[j] * np.r_[bias.size, bias.std_err]
    return EstimatedBias(*found)


def _of_slope(data: Regression) -> EstimatedBias:
    u = data.rows.treatment.T
    return estimate_bias(data, u / (u**2 @ data.share), np.zeros(1))
