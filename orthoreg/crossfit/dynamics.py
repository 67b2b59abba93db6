"""Find an earlier outcome among the regressors, from the numbers alone.

Beside an effect for its own level it is correlated with the demeaned error, which
biases the fit by about one over the rows in a level (Nickell 1981).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import concatenate
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design, Factor
from orthoreg.formula.past import LONGEST_LAG, Lag, lags_in_any_order, lags_in_order

_ROWS = 400  # about as many are searched, in whole levels
_GUESSED_LAGS = 3  # periods, with each possible time
_HARMLESS = 0.2**0.5  # a `nickell_bias`


@dataclass(frozen=True)
class _PanelRows:
    level: Ints
    times: tuple[Ints, ...]
    outcome: Floats
    regressors: Floats


def nickell_bias(levels: int, nobs: float) -> float:
    """Give the bias of a lag's own coefficient in standard errors, if that is 0.6."""
    return float(2 * levels / nobs**0.5)


def find_lags(data: Dataset, factor: Callable[[Design], Factor]) -> list[Lag]:
    """Find the regressors that are a lagged outcome, or a rising function of one.

    Time is the panel's. Without one, the rows' order and each fixed effect are tried.
    A few long levels are not searched, because they can be absorbed without harm.
    """
    count, known = len(factor(data.template).levels), bool(data.template.panel)
    if nickell_bias(count, data.nobs) < _HARMLESS:
        return []
    stride = min(max(data.nobs // _ROWS, 1), count)
    rows = data.blocks.reduce(partial(_some_levels, factor, stride), concatenate)
    orders = [np.lexsort((time, rows.level)) for time in rows.times]
    for time in {order.tobytes(): at for at, order in enumerate(orders)}.values():
        order = orders[time]
        found = lags_in_order(
            rows.level[order],
            # With a panel, the rows on either side of a gap are not a period apart.
            rows.times[time][order] if known else np.arange(len(order)),
            rows.outcome[order],
            rows.regressors[order],
            LONGEST_LAG if known else _GUESSED_LAGS,
        )
        if found:
            return _as_terms([lag._replace(time=time) for lag in found], data.template)
    return [] if known else lags_in_any_order(rows.level, rows.outcome, rows.regressors)


def _as_terms(lags: list[Lag], block: Design) -> list[Lag]:
    """Count a variable inside a treatment only if no treatment is itself a lag."""
    k = len(block.names.treatments)
    width = k + block.dense.shape[1]
    terms = [lag for lag in lags if lag.column < width]
    if any(lag.column < k for lag in terms):
        return terms
    return [lag._replace(slope=None) for lag in lags if lag.column >= width] + terms


def regressors(block: Design) -> Floats:
    """Give the treatments, the dense controls, and what the treatments are made of."""
    parts = [np.nan_to_num(x.astype(float)) for x in block.variables.values()]
    return np.column_stack([block.treatment, block.dense, *parts])


def regressor_names(block: Design) -> list[str]:
    """Name the columns of `regressors`."""
    dense = block.names.controls[: block.dense.shape[1]]
    return [*block.names.treatments, *dense, *map(str, block.variables)]


def possible_times(block: Design) -> list[Ints]:
    """Give the panel's time, or else all that may be one."""
    if block.panel:
        return [block.panel[1].codes]
    effects = [f.codes for f in block.absorbed if f.slope is None]
    return [block.ranks, -block.ranks, *effects[: 3 * (len(effects) > 1)]]


def _some_levels(
    factor: Callable[[Design], Factor], stride: int, block: Design
) -> _PanelRows:
    some = block.take(np.flatnonzero(factor(block).codes % stride == 0))
    return _PanelRows(
        factor(some).codes, tuple(possible_times(some)), some.outcome, regressors(some)
    )
