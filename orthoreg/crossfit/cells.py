"""Treatments that are set per cell of the controls, such as a region and a year.

Trees can recognise the cell and learn its treatment by heart from the cell's other
rows. The few rows that they miss then decide the estimate. So such cells are kept whole
in the folds, and errors are clustered by them.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design, Factor

MIN_CELLS = 20  # with fewer, the controls simply determine the treatment
_MAX_DEPTH = 4
_SHORTLIST = 10
_NEARLY_ALWAYS = 0.98
_NEARLY_ALL = 0.9  # of the variance


@dataclass(frozen=True)
class Cells:
    """The combinations of some controls, within which a treatment is constant."""

    treatment: str
    controls: tuple[str, ...]
    exact: bool  # otherwise a little of its variation is within the cells
    duplicates: bool  # the outcome is constant in them too

    @property
    def name(self) -> str:
        """The name of the clusters."""
        return ":".join(self.controls)

    def keys(self, block: Design) -> Ints:
        """Give each row a number that identifies its cell in any block."""
        columns = _controls(block)
        frame = pd.DataFrame({name: columns[name] + 0 for name in self.controls})
        return pd.util.hash_pandas_object(frame, index=False).to_numpy()

    def cluster(self, data: Dataset) -> Dataset:
        """Add the cells to the rows' clusters."""
        levels = data.blocks.reduce(lambda b: np.unique(self.keys(b)), np.union1d)
        return data.map(partial(self._clustered, levels))

    def _clustered(self, levels: Ints, block: Design) -> Design:
        way = Factor(self.name, levels.searchsorted(self.keys(block)), pd.Index(levels))
        return replace(block, clusters=(*block.clusters, way))


def _controls(block: Design) -> dict[str, Floats]:
    """Give the categorical controls' codes, and the other dense columns."""
    columns = dict(zip(block.names.controls, block.dense.T, strict=False))
    coded = {f.name: f.codes for f in block.categories if f.name in block.absorbable}
    for term in block.names.control_terms:
        if term.name in coded:
            for name in block.names.controls[term.start : term.stop]:
                columns.pop(name, None)
    return coded | columns


def _cross(first: Ints, second: Ints) -> Ints:
    return pd.factorize(first * (second.max() + 1) + second)[0]


def _pairs(codes: Ints) -> float:
    counts = np.bincount(codes)
    return float(counts @ (counts - 1.0)) / 2


def _repeats(values: Floats) -> Ints | None:
    """Code a column's values, if most rows share theirs with another."""
    # Sorting is the quickest way to see that a column has no ties.
    if 2 * np.count_nonzero(np.diff(np.sort(values)) == 0) < 0.8 * len(values):
        return None
    return pd.factorize(values)[0]


def _agreement(cells: Ints, values: Ints) -> float:
    """Give how far beyond chance two rows of a cell have the same value, up to 1."""
    pairs, n = _pairs(cells), len(cells)
    chance = _pairs(values) / (n * (n - 1) / 2)
    if pairs * (1 - chance) < 30 or cells.max() > 0.6 * n:  # too few pairs to tell
        return 0.0
    return (_pairs(_cross(cells, values)) / pairs - chance) / (1 - chance)


def constant_within(cells: Ints, values: Floats) -> bool:
    """Tell whether nearly all the rows of a cell have the same value."""
    cells, values = pd.factorize(cells)[0], pd.factorize(values)[0]
    return _pairs(_cross(cells, values)) >= _NEARLY_ALWAYS * _pairs(cells)


def has_ties(head: Design, in_treatment: bool) -> bool:
    """Tell cheaply whether there can be cells: some control repeats its values.

    With `in_treatment`, so must a treatment or an instrument.
    """

    def repeats(columns: Floats) -> bool:
        return bool((np.diff(np.sort(columns, axis=0), axis=0) == 0).any())

    if in_treatment and not repeats(head.targets[:2000, 1:]):
        return False
    return bool(head.categories) or repeats(head.dense[:500])


def find_cells(rows: Design, nearly: bool) -> Cells | None:
    """Look for controls whose combinations fix, or `nearly` fix, a treatment.

    Instruments count as treatments.
    """
    targets = list(zip(rows.names.targets[1:], rows.targets.T[1:], strict=True))
    coded = ((name, _repeats(column)) for name, column in _controls(rows).items())
    controls = {name: codes for name, codes in coded if codes is not None}
    for name, column in dict([*targets[:2], targets[-1]]).items():
        if (values := _repeats(column)) is None and not nearly:
            continue
        candidates = [_search(controls, column)]
        # Every control that is constant beside a many-valued treatment is a candidate.
        if values is not None and values.max() >= MIN_CELLS:
            candidates += [
                [x for x in controls if constant_within(values, controls[x])]
            ]
        near = None
        for chosen in candidates:
            cells = np.zeros(rows.nobs, dtype=np.int64)
            for control in chosen:
                cells = _cross(cells, controls[control])
            if cells.max() < MIN_CELLS:
                continue
            # One large cell can hold most pairs: d:x is zero wherever x is.
            rest = cells != np.bincount(cells).argmax()
            exact = values is not None and all(
                _agreement(cells[some], values[some]) >= _NEARLY_ALWAYS
                for some in (slice(None), rest)
            )
            found = Cells(
                name, tuple(chosen), exact, constant_within(cells, rows.outcome)
            )
            if exact:
                return found
            if nearly and _between(cells, column) >= _NEARLY_ALL:
                near = found
        if near:
            return near
    return None


def _between(cells: Ints, values: Floats) -> float:
    """Give the share of the variance that lies between cells, beyond chance."""
    counts, values = np.bincount(cells), values - values.mean()
    if len(counts) > 0.6 * len(values) or not values.any():  # too few share a cell
        return 0.0
    values = values / np.abs(values).max()
    within = values @ values - (np.bincount(cells, values) ** 2 / counts).sum()
    return 1 - within / (len(values) - len(counts)) / values.var(ddof=1)


def _search(controls: dict[str, Ints], values: Floats) -> list[str]:
    """Cross controls one by one, each time the one that best predicts the values."""
    cells, best = np.zeros(len(values), dtype=np.int64), 0.0
    chosen: list[str] = []
    shortlist = list(controls)
    while shortlist and best < 0.99 and len(chosen) < _MAX_DEPTH:
        score = {x: _between(_cross(cells, controls[x]), values) for x in shortlist}
        name, *shortlist = sorted(score, key=lambda x: -round(score[x], 9))[:_SHORTLIST]
        if best >= _NEARLY_ALL and score[name] < best + 0.01:
            break
        cells, best = _cross(cells, controls[name]), score[name]
        chosen.append(name)
    return chosen
