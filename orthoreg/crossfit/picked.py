"""Find a treatment that a label picks from among the controls.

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
from orthoreg.learners.base import Picked

_FEWEST = 12  # rows of a group, and values of the treatment in all groups together
_UNTOLD = 0.02  # the share of rows that may lie in other groups
_SCREENED = 200  # rows; a number that repeats in half of them may be a code


def picked_treatments(data: Dataset) -> list[Picked]:
    """List the treatments and instruments that are a different control in each group.

    One monotone link, such as the log, must serve all the groups. Without that, any
    policy that only rises within each state would pass for a control with a trend.
    """
    names = data.names
    # Two values are no evidence of a link, and a modifier's columns are mostly zero.
    two_valued = {1 + j for j, discrete in enumerate(names.discrete) if discrete}
    amounts = [j for j in range(1, len(names.targets)) if j not in two_valued]
    if names.varying or not amounts:
        return []
    rows = data.runs()
    return [found for j in amounts if (found := _picked(rows, j))]


def _picked(rows: Design, j: int) -> Picked | None:
    """Set aside the groups in which a target follows a control, until none is left."""
    x, names = rows.targets[:, j], rows.names
    left, source = np.ones(rows.nobs, dtype=bool), np.full(rows.nobs, -1)
    groups, marks, terms = [], set[int](), []
    for name, columns, codes in _groupings(rows):
        sizes, failed = np.bincount(codes[left]), 0
        for level in np.argsort(-sizes, kind="stable")[: np.sum(sizes >= _FEWEST)]:
            group = np.flatnonzero(left & (codes == level))
            if np.ptp(x[group]):
                source[group] = _followed(rows.dense, x, group)
                if source[group[0]] < 0:
                    # A dummy's zeros hold several groups, which later ones tell apart.
                    if (failed := failed + 1) > 1:
                        break
                    continue
            left[group] = False
            groups.append(group)
            marks.update(columns)
            terms.append(name)
        if left.mean() <= _UNTOLD:
            break
    told, sources = np.flatnonzero(source >= 0), np.unique(source[source >= 0])
    if left.mean() > _UNTOLD or len(sources) < 2 or len(np.unique(x[told])) < _FEWEST:
        return None
    if not _are_monotone(rows.dense[told, source[told]][:, None], x[told])[0]:
        return None
    # A product's pack size tells the groups apart as well as its label does.
    spreads = [np.ptp(rows.dense[group], axis=0) for group in groups]
    marks.update(np.flatnonzero(~np.any(spreads, axis=0)).tolist())
    return Picked(
        names.targets[j],
        tuple(names.controls[i] for i in sources),
        tuple(dict.fromkeys(terms)),
        tuple(names.controls[i] for i in sorted(marks)),
    )


def _groupings(rows: Design) -> Iterator[tuple[str, range, Ints]]:
    """Yield the name, columns and codes of each label, and then of each code."""
    terms = {term.name: term for term in rows.names.control_terms}
    for label in rows.labels:
        term = terms[label.name]
        yield label.name, range(term.start, term.stop), label.codes
    some = np.sort(rows.dense[:: rows.nobs // _SCREENED + 1], axis=0)
    changes = (np.diff(some, axis=0) > 0).mean(axis=0)
    for j in np.argsort(changes, kind="stable")[: np.sum(changes < 0.5)].tolist():
        yield rows.names.controls[j], range(j, j + 1), pd.factorize(rows.dense[:, j])[0]


def _followed(controls: Floats, x: Floats, group: Ints) -> int:
    """Give the first control of which x is a monotone function in a group, or -1."""
    columns = np.arange(controls.shape[1])
    for some in (group[:: len(group) // _FEWEST], group):  # a few rows rule out most
        columns = columns[_are_monotone(controls[np.ix_(some, columns)], x[some])]
        if not len(columns):
            return -1
    return int(columns[0])


def _are_monotone(controls: Floats, x: Floats) -> Bools:
    """Mark the columns whose ranges, at the values of x, follow on without overlap."""
    order = np.argsort(x)
    starts = np.flatnonzero(np.diff(x[order], prepend=-np.inf))
    low, high = (f.reduceat(controls[order], starts) for f in (np.minimum, np.maximum))
    rising, falling = high[:-1] < low[1:], low[:-1] > high[1:]
    return np.logical_or(rising.all(axis=0), falling.all(axis=0))
