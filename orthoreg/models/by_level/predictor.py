"""The index of a fit by level, less the treatments' part, as a function of new rows."""

from dataclasses import replace

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit.absorb import Absorber
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.crossfit.predictor import Predictor
from orthoreg.design import Design
from orthoreg.models.by_level.first_stage import LevelFit, Solved
from orthoreg.models.by_level.regression import LevelRegression, LevelRows


def index_predictor(
    steps: LevelFit, solved: Solved, slopes: Floats, coef: Floats
) -> tuple[Predictor, Floats | None]:
    """Give the predictor, for the levels' `slopes` and the pooled effects `coef`.

    If levels have their own coefficients on m, those come too. They multiply the
    predictor's second column.
    """
    fit, loadings, codes = steps.fit, steps.loadings(), steps.term.codes
    learnt, known = fit.fitted[VARIABLES].predictor, np.nan_to_num(slopes)
    if fit.split.layout.k > 1 and len(steps.controls):  # m was a regressor
        loadings[1:] += solved.regression.coef[len(coef) :][: len(loadings) - 1]

    def rest(block: Design, index: Floats) -> Floats:
        index = index - known[codes(block)] * block.treatment[:, 0]
        index -= block.treatment[:, 1:] @ coef + block.columns[VARIABLES] @ loadings
        return index[:, None]

    left, absorber = fit.data.blocks.map(rest, solved.index), _absorber(steps, solved)
    if not steps.differ.any():
        effects, only = absorber.fit(left)[0], ((learnt, loadings[:, None]),)
        return Predictor((), effects, names=learnt.names[:1], summands=only), None
    own, slope = _own_coefficients(steps, solved, left := left.keep()), steps.own_slope

    def less_own(block: Design, index: Floats) -> Floats:
        return index - (own[codes(block)] * slope(block))[:, None]

    effects = absorber.fit(fit.data.blocks.map(less_own, left))[0].combine(np.eye(2, 1))
    parts = [(learnt, np.c_[loadings, np.eye(len(loadings))[1]])]
    if steps.fixed_part is not None:
        parts.append((Predictor((), steps.fixed_part), np.array([[0.0, -1.0]])))
    return Predictor((), effects, names=learnt.names[:2], summands=tuple(parts)), own


def _absorber(steps: LevelFit, solved: Solved) -> Absorber:
    """Give what fits the effects, with the last regression's weights."""
    if steps.absorber is not None and not steps.poisson:
        return steps.absorber
    blocks = steps.fit.data.blocks.map(
        lambda block, rows: replace(block, weights=rows.weights), solved.regression.rows
    )
    return Absorber.of(replace(steps.fit.data, blocks=blocks), steps.fit.projected)


def _own_coefficients(steps: LevelFit, solved: Solved, left: Blocks[Floats]) -> Floats:
    """Find the levels' coefficients on m, in what is `left` of the fitted index."""
    slope, projected, absorbed = steps.own_slope, steps.fit.projected, steps.own

    def terms(block: Design, outcome: Floats, last: LevelRows) -> LevelRows:
        own = [block.absorbed[a] for a in absorbed]
        own.append(replace(last.own[-1], slope=slope(block)))
        dense = block.control_columns(projected)
        return replace(last, own=tuple(own), dense=dense, outcome=outcome[:, 0])

    rows = steps.fit.data.blocks.map(terms, left, solved.regression.rows)
    return LevelRegression.of(rows, steps.fit.data.n_leading).slopes
