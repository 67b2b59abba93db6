"""An outcome that is a ratio of two means, such as orders per visit.

In each arm, R = E[N] / E[D] is the mean of R + (N − R·D) / E[D], and errors in the R
and the E[D] that are put in have no first-order effect on that mean. So a pilot fit
gives both, and the rest of `irm` takes this as its outcome. Its errors are then those
of the delta method.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from orthoreg._typing import Floats
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import CrossFit
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import Encoder
from orthoreg.learners import LASSO
from orthoreg.models.irm import arms
from orthoreg.models.irm.levels import MeanLayout


def check(encoder: Encoder, data: Dataset, layout: MeanLayout) -> None:
    """Refuse a ratio that has no one value in each arm and group."""
    name, ((below,),) = data.names.outcome, encoder.roles.offsets
    if encoder.names.instruments:
        raise OrthoregError(
            f"{name} cannot have an instrument. Fit the effect of the assignment "
            "itself, with it in treat(), or the local effect on each column."
        )
    if layout.groups is None:
        raise OrthoregError(
            f"{name} is a ratio of means, and so its modifiers must sort the rows into "
            "groups, as in treat(d):C(g). Cut a number into bands first."
        )
    if len(set(layout.references)) > 1:
        raise OrthoregError(
            f'With {name}, estimand="att" is for two arms. Compare two at a time, '
            "with subset=."
        )
    if count := data.blocks.reduce(lambda x: np.count_nonzero(x.row_offsets < 0)):
        raise DataError(
            f"{below}, the denominator of {name}, is negative in {count:,} of the "
            "rows. It must count or measure something, such as visits."
        )


def linearised(
    fit: CrossFit,
    encoder: Encoder,
    layout: MeanLayout,
    means: Callable[[CrossFit], Floats],
) -> CrossFit:
    """Replace the outcome. `means` gives the coefficients of any outcome's means."""
    pilot = fit
    if not fit.learners["outcome"].traits.linear:
        pilot = replace(fit, learners={**fit.learners, "outcome": LASSO})
    denominator = fit.data.map(lambda x: _with_outcome(x, x.row_offsets))
    above, below = means(pilot), means(pilot.with_data(denominator))
    assert layout.groups is not None
    for label, one in zip(layout.labels, layout.targets, strict=True):
        sizes = layout.groups.iloc[:, one.columns] @ below[one.effects]
        if sizes.min() <= 1e-9 * np.abs(below).max():
            where = ", ".join(filter(None, (label, sizes.idxmin())))
            raise DataError(
                f"{encoder.roles.offsets[0][0]} has no positive mean where {where}, so "
                f"{fit.data.names.outcome} has no value there. Leave those rows out "
                "with subset=, or merge them with others."
            )
    step = partial(_linear, encoder, layout, np.c_[above, below])
    return fit.with_data(replace(fit.data, blocks=fit.data.blocks.map(step).keep()))


def _linear(
    encoder: Encoder, layout: MeanLayout, coef: Floats, block: Design
) -> Design:
    basis, arm = arms.basis(encoder, block), arms.arm_of(block.treatment)
    means = np.empty((block.nobs, 2))
    for one in layout.targets:
        rows = arm == one.arms[0]
        means[rows] = basis[rows][:, one.columns] @ coef[one.effects]
    ratio, size = means[:, 0] / means[:, 1], means[:, 1]
    gap = block.outcome - ratio * block.row_offsets
    return _with_outcome(block, ratio + gap / size)


def _with_outcome(block: Design, values: Floats | float) -> Design:
    targets = np.array(block.targets, order="F")
    targets[:, 0] = values
    return replace(block, targets=targets)
