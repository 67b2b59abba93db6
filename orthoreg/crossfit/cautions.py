"""Rows whose neighbours must not be fitted closely, and why."""

import numpy as np

from orthoreg._typing import Floats
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.dynamics import regressor_names, regressors
from orthoreg.crossfit.groups import sets_a_treatment
from orthoreg.design import Design
from orthoreg.formula.past import lags_in_order

_ROWS, _LAGS = 400, 3  # that are searched for an earlier outcome


def caution(data: Dataset) -> str:
    """Give the reason, to follow "because"; or nothing."""
    if name := _earlier_outcome(data.head):  # it holds a neighbour's noise
        return f"{name} is an earlier outcome"
    if name := _code_of_treated_groups(data.head):  # a close fit would learn them
        return f"the treatment is set for all rows with the same {name}"
    return ""


def _earlier_outcome(rows: Design) -> str:
    """Name a regressor that follows an earlier row's outcome, or copies another's."""
    x = regressors(rows.take(slice(_ROWS)))
    order, y = np.arange(len(x)), rows.outcome[: len(x)]
    found = [lag.column for lag in lags_in_order(0 * order, order, y, x, _LAGS)]
    if len(outcomes := np.unique(rows.outcome)) > 1:
        step = np.diff(outcomes).min()

        def matches(values: Floats) -> Floats:
            place = outcomes.searchsorted(values - step / 10).clip(
                max=len(outcomes) - 1
            )
            return (abs(outcomes[place] - values) < step / 10) & (x != y[:, None])

        # Rounded numbers match by chance, and then as often when moved by a last digit.
        chance = np.maximum(matches(x + step), matches(x - step))
        excess = matches(x).mean(axis=0) - chance.mean(axis=0)
        found += [
            j
            for j in np.flatnonzero(excess > 0.25).tolist()
            if len(set(x[:, j])) > len(x) / 4
        ]
    return regressor_names(rows)[found[0]] if found else ""


def _code_of_treated_groups(rows: Design) -> str:
    """Name a control that numbers the clusters, if the treatment is set for those."""
    terms = {term.name: term for term in rows.names.control_terms}
    for way in (way for way in rows.clusters if way.name in terms):
        code = rows.control_columns(np.array([terms[way.name].start]))
        if sets_a_treatment(way, rows) and (code == code.round()).all():
            return way.name
    return ""
