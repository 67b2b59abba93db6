"""The standard errors that ``panel=`` asks for: by its unit, or else over time."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Ints
from orthoreg.crossfit.absorb import are_nested
from orthoreg.crossfit.dataset import Dataset, ReadSource, Source
from orthoreg.crossfit.folds import MIN_PERIODS
from orthoreg.crossfit.prepare import Options
from orthoreg.design import Design, Factor
from orthoreg.formula import Encoder
from orthoreg.formula.roles import factors_of
from orthoreg.models.estimand import Estimand
from orthoreg.notes import Note

_FEW = 10  # units, from which they are the clusters however long the panel
_FEWEST = 5  # units, which fill the default's folds


def applies(encoder: Encoder, cov_type: Any) -> bool:
    """Tell whether a panel is left to choose the errors, or to give the clusters."""
    return bool(encoder.panel) and str(cov_type).upper() not in ("HC0", "HC1", "HAC")


def choose(
    estimand: Estimand, source: Source, options: Options
) -> tuple[Source, Options, bool]:
    """Give a panel's rows their clusters; also tell whether it chose the errors."""
    cov_type, cov_kwds, use_t = options.cov_arguments
    errors = options.covariance
    if errors.kind == "HAC" and errors.time is None and source.encoder.panel:
        plain = replace(options, cov_arguments=(None, None, None))
        data, folds = source.read(estimand.requests, plain)
        return ReadSource(data.map(_by_time), folds, source.encoder), options, False
    given = estimand.clustered or errors.groups is not None
    if given or not applies(source.encoder, cov_type):
        return source, options, False
    data, folds = source.read(estimand.requests, options)
    unit, time = data.template.panel
    free, periods = cov_type is None and not cov_kwds, len(time.levels)
    units = _units_per_effect(data, source.encoder)
    # T periods give about as many degrees of freedom as √T units.
    # Errors over time would miss lasting differences between units that are not fitted.
    enough = units >= _FEWEST and (units >= min(_FEW, periods**0.5) or not _fixed(data))
    count = f"{units:.0f} unit{'s' * (units >= 1.5)}"
    few = f"The panel has {count}{' to an effect' * (units < len(unit.levels))}"
    if enough or not free:
        data = data.map(lambda block: replace(block, clusters=block.panel[:1]))
    elif periods < MIN_PERIODS:
        text = f"{few} and {periods} periods, too few of either to cluster by."
        data, options = data.noting(Note(text)), replace(options, clustered=False)
    else:
        text = (
            f"{few}, too few to cluster by. So the errors allow for dependence over "
            f"time ({time.name}), and between units."
        )
        if len(unit.levels) > 1 and not (source.encoder.by_level or _fixed(data)):
            text += " They leave out any lasting differences between the units."
        data = data.map(_by_time).noting(Note(text))
        asked = "HAC", None, use_t is None or use_t
        options = replace(options, cov_arguments=asked, clustered=False)
    return ReadSource(data, folds, source.encoder), options, free


def _by_time(block: Design) -> Design:
    return replace(block, clusters=block.panel[1:])


def _fixed(data: Dataset) -> bool:
    """Tell whether each unit has its own constant."""

    def pairs(block: Design) -> list[tuple[Factor, Factor]]:
        return [(f, block.panel[0]) for f in (*block.absorbed, *block.categories)]

    return any(are_nested(data, pairs))


def _units_per_effect(data: Dataset, encoder: Encoder) -> float:
    """Count the units, or the mean number in a level by which an effect varies."""
    found = [float(len(data.template.panel[0].levels))]
    for term in encoder.layout.treatments:
        names = list(term.categorical)
        if len(names) == len(term.term):  # then some of them are the treatment's arms
            names = [f for f in names if f in factors_of(encoder.roles.modifiers)]
        if names:
            pairs = data.blocks.reduce(partial(_levels_and_units, names), _union)
            found.append(len(pairs) / len(pd.DataFrame(pairs[:, 1:]).drop_duplicates()))
    return min(found)


def _levels_and_units(names: list[str], block: Design) -> Ints:
    codes = [block.panel[0].codes, *(block.variables[name] for name in names)]
    return _union(np.column_stack(codes))


def _union(*rows: Ints) -> Ints:
    return pd.DataFrame(np.vstack(rows)).drop_duplicates().to_numpy()
