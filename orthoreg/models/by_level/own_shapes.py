"""Find the levels in which the controls move the treatment in a way of their own.

The learners are shared, and do not see the levels. That is tested: within each level,
the treatment's residual should have a mean of zero in every fifth of every control.
"""

import numpy as np
from scipy import stats

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.design import Design
from orthoreg.formula.by_level import LevelTerm

_BINS = 5
_LEVEL = 0.01  # of all the tests together
_SHOWN = 20  # dummies, at most


def dummies_to_show(data: Dataset, term: LevelTerm, controls: Ints) -> Ints:
    """Give the dummies, among the hidden controls, that the learners need to see.

    They are those of the levels that fail worst. There are none if no level fails, or
    if the misfit is mostly in other levels, so that it would not be mended.
    """
    k, dense = term.block.width, controls[controls < data.template.dense.shape[1]]
    hidden = np.setdiff1d(np.arange(len(data.names.controls)), controls)
    if not (len(dense) and len(hidden)):
        return hidden[:0]
    edges = np.quantile(data.head.dense[:, dense], np.arange(1, _BINS) / _BINS, axis=0)

    def sums(block: Design) -> Floats:
        residual = block.treatment[:, 0] - block.columns[VARIABLES][:, 1]
        scores, found = block.columns["weight"] * residual, []
        each = scores, scores**2 / block.counts, block.counts
        first = term.codes(block).astype(np.intp) * _BINS
        for j, own in zip(dense, edges.T, strict=True):
            bins = first + sum(block.dense[:, j] > edge for edge in own)
            found.append([np.bincount(bins, x, k * _BINS) for x in each])
        return np.reshape(found, (len(dense), 3, k, _BINS)).swapaxes(0, 1)

    totals, squares, counts = data.blocks.reduce(sums)
    # Skewed scores make a bin's own squares small just where its total is far from
    # zero. So its share of the level's squares is the least that it gets.
    shares = counts / np.maximum(counts.sum(axis=2, keepdims=True), 1)
    squares = np.maximum(squares, shares * squares.sum(axis=2, keepdims=True))
    chi2 = (totals**2 / np.where(squares > 0, squares, np.inf)).sum(axis=2)
    df = np.maximum(np.count_nonzero(squares, axis=2) - 1, 1)
    excess = (chi2 - df).sum(axis=0)
    fails = stats.chi2.sf(chi2, df).min() < _LEVEL / chi2.size
    if not fails or 2 * np.sort(excess)[-_SHOWN:].sum() < excess.sum():
        return hidden[:0]

    def marked(block: Design) -> Floats:
        rows = np.array([excess[term.codes(block)], np.ones(block.nobs)])
        parts = (x for x in (block.dense, block.sparse) if x is not None)
        return np.hstack([rows @ abs(x) for x in parts])[:, hidden]

    total, rows = data.blocks.reduce(marked)
    worst = np.argsort(-total / np.maximum(rows, 1), kind="stable")
    return np.sort(hidden[worst[:_SHOWN]])
