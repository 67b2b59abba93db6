"""Choose the levels in which the controls may act in a way of their own.

A flexible learner sees those levels' dummies, and each gets its own coefficient on
Ê[T | X]. The other levels share the learner's one function of the controls.
"""

import numpy as np
from scipy import stats

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.design import Design
from orthoreg.formula.by_level import LevelTerm

_BINS = 5
_LEVEL = 0.01  # of all the tests together
_MOST = 20  # levels, for either reason


def largest(counts: Floats) -> Bools:
    """Mark the levels that are singled out untested, given their rows.

    Of k levels, they are the 400 / k largest: all of 20, and none of thousands.
    """
    return _leading(counts, _MOST**2 // len(counts))


def misfitted(data: Dataset, term: LevelTerm, controls: Ints) -> Bools:
    """Mark the levels in which the shared function fails worst, if it fails.

    Within each level, the treatment's residual should have a mean of zero in every
    fifth of every control. None is marked if the misfit is mostly in other levels.
    """
    k, dense = term.block.width, controls[controls < data.template.dense.shape[1]]
    if not len(dense):
        return np.zeros(k, dtype=bool)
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
    worst = _leading(excess := (chi2 - df).sum(axis=0), _MOST)
    fails = stats.chi2.sf(chi2, df).min() < _LEVEL / chi2.size
    return worst & (fails and 2 * excess[worst].sum() >= excess.sum())


def dummies(data: Dataset, term: LevelTerm, levels: Bools) -> tuple[int, ...]:
    """Give the controls that are the dummies of some `levels`."""
    terms = [x for x in data.names.control_terms if x.name in term.dummies]
    columns = np.array([j for x in terms for j in range(x.start, x.stop)], dtype=int)
    if not (levels.any() and len(columns)):
        return ()

    def rows(block: Design) -> Floats:
        marks = np.array([levels[term.codes(block)], np.ones(block.nobs)])
        parts = (x for x in (block.dense, block.sparse) if x is not None)
        return np.hstack([marks @ abs(x) for x in parts])[:, columns]

    inside, total = data.blocks.reduce(rows)
    return tuple(columns[2 * inside > total].tolist())


def _leading(values: Floats, count: int) -> Bools:
    marked = np.zeros(len(values), dtype=bool)
    marked[np.argsort(-values, kind="stable")[:count]] = True
    return marked
