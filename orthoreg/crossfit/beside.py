"""The controls that a learner sees beside absorbed effects."""

from collections.abc import Collection

import numpy as np

from orthoreg._typing import Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.groups import GroupFactor, most_levels

_MOST_LEVELS, _ROWS_PER_LEVEL = 64, 20
_MOST_VALUES = 5e6  # in a label's dummies


def beside_effects(data: Dataset, shown: tuple[int, ...]) -> Ints:
    """List the controls, less those that only name absorbed groups and are not `shown`.

    A number of few values stays, for its products with the other controls.
    """
    names, keep = data.names, np.ones(len(data.names.controls), dtype=bool)
    most, found = most_levels(data.nobs), data.template.absorbed
    codes = {
        f.name for f in found if isinstance(f, GroupFactor) and len(f.levels) > most
    }
    labels = data.template.absorbable.intersection(names.absorbed)
    for term in names.control_terms:
        if term.name in labels or (term.name in codes and not term.modifier):
            keep[term.start : term.stop] = False
    keep[list(shown)] = True
    return np.flatnonzero(keep)


def label_dummies(data: Dataset, labels: Collection[str]) -> tuple[int, ...]:
    """List the dummies of some absorbed `labels`, if each level has rows for slopes."""
    most = min(_MOST_LEVELS, data.nobs / _ROWS_PER_LEVEL, _MOST_VALUES / data.nobs)
    named = data.template.absorbable.intersection(labels)
    terms = [x for x in data.names.control_terms if x.name in named and not x.modifier]
    few = [x for x in terms if x.stop - x.start < most]
    return tuple(j for x in few for j in range(x.start, x.stop))
