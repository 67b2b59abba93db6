"""Fine curves in the outcome's own fit, for an estimate's weights to balance.

A smooth fit turns stairs into a ramp, and its error is then a sawtooth in the fitted
value, whatever the stairs run along. To balance that is to compare rows within strata
of a prognostic score (Hansen 2008).
"""

from dataclasses import replace

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.learners.adaptive import Fitter
from orthoreg.learners.base import Block
from orthoreg.learners.basis import Features, TermBasis, usual_knots
from orthoreg.learners.search_rows import SortedFeature
from orthoreg.learners.span import Span

_FINER = 2  # times a spline's knots
_ROWS_PER_KNOT = 20  # with fewer, the balance would add more noise than it removes bias


def strata(fitter: Fitter, fitted: Blocks[Floats]) -> Span | None:
    """Give the span of a spline in the `fitted` values' mean over the arms."""
    task = fitter.task
    task = replace(task, blocks=task.blocks.map(_of_score, fitted).keep())
    sample = fitter.pick.gather(task.blocks)
    features = Features.of(sample, np.arange(1), 1)
    z = features.read(sample)
    knots = min(_FINER * usual_knots(sample.nobs), sample.nobs // _ROWS_PER_KNOT)
    if (spline := SortedFeature.of(z[0], knots).spline) is None:
        return None
    terms = tuple(((0, kind + 1, 0.0),) for kind in range(len(spline.sizes)))
    basis = TermBasis(features, np.empty((0, 1)), (spline,), terms)
    values = basis.at(z)
    gram = values * sample.row_weights @ values.T / min(fitter.pick.share, 1)
    return Span(task, basis, gram, np.diag(gram.diagonal()))


def _of_score(block: Block, fitted: Floats) -> Block:
    score = fitted.mean(axis=1, keepdims=True)
    return replace(block, dense=score, sparse=None, raw=None, extra=None)
