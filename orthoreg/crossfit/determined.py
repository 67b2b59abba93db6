"""Find the controls that determine a treatment, group by group.

A product's own price is one of the columns of all products' prices, and its label says
which. No control restates it, but products of the two would. That is a fact of the
rows, so it is read from them, and not from how closely a learner happens to come.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design

_GROUP = 12  # rows, which chance does not put in order
_UNTOLD = 0.02  # the share of rows that may lie in other groups
_FIRST = 200  # rows, of which a code repeats most


def determining_controls(data: Dataset) -> dict[str, tuple[str, ...]]:
    """Name them, for each treatment or instrument that has any.

    In every group of a label or a code, the treatment is then constant, or a monotone
    function of one control. A yes/no treatment is left to the learner, whose logit
    shows whether its classes are separated.
    """
    names = data.names
    amounts = [
        j for j in range(1, len(names.targets)) if not any(names.discrete[j - 1 : j])
    ]
    if names.varying or not amounts:
        return {}
    rows = data.runs()
    found = {names.targets[j]: _columns(rows, rows.targets[:, j]) for j in amounts}
    return {
        name: tuple(names.controls[j] for j in columns)
        for name, columns in found.items()
        if columns
    }


def _columns(rows: Design, x: Floats) -> list[int]:
    """Set aside the groups in which x is determined, until next to no rows are left."""
    left = np.ones(rows.nobs, dtype=bool)
    grouping, followed = set[int](), set[int]()
    for own, codes in _groupings(rows):
        sizes, free = np.bincount(codes[left]), 0
        for level in np.argsort(-sizes, kind="stable")[: np.sum(sizes >= _GROUP)]:
            group = np.flatnonzero(left & (codes == level))
            varies = np.ptp(x[group]) > 0
            if varies and not (found := _ordering(rows.dense, x, group)):
                # A dummy's zeros hold several groups, which later dummies tell apart.
                if (free := free + 1) > 1:
                    break
                continue
            left[group] = False
            grouping.update(own)
            followed.update(found if varies else ())
        if left.mean() <= _UNTOLD:
            return sorted(grouping | followed) if followed else []
    return []


def _groupings(rows: Design) -> Iterator[tuple[range, Ints]]:
    """Yield the columns and codes of each label, and of each number that repeats."""
    terms = {term.name: term for term in rows.names.control_terms}
    for label in rows.labels:
        yield range(terms[label.name].start, terms[label.name].stop), label.codes
    some = np.sort(rows.dense[:: rows.nobs // _FIRST + 1], axis=0)
    changes = (np.diff(some, axis=0) > 0).mean(axis=0)
    for j in np.argsort(changes, kind="stable")[: np.sum(changes < 0.5)].tolist():
        yield range(j, j + 1), pd.factorize(rows.dense[:, j])[0]


def _ordering(controls: Floats, x: Floats, group: Ints) -> list[int]:
    """List the controls of which x is a monotone function, in a group of rows."""
    columns = np.arange(controls.shape[1])
    for some in (group[:: len(group) // _GROUP], group):  # a few rows rule out most
        columns = columns[_are_monotone(controls[np.ix_(some, columns)], x[some])]
        if not len(columns):
            break
    return columns.tolist()


def _are_monotone(controls: Floats, x: Floats) -> Bools:
    """Mark the columns whose ranges, at the values of x, follow on without overlap."""
    order = np.argsort(x)
    starts = np.flatnonzero(np.diff(x[order], prepend=-np.inf))
    low, high = (f.reduceat(controls[order], starts) for f in (np.minimum, np.maximum))
    rising, falling = high[:-1] < low[1:], low[:-1] > high[1:]
    return np.logical_or(rising.all(axis=0), falling.all(axis=0))
