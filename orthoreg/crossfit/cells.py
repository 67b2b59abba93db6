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


@dataclass(frozen=True)
class Cells:
    """The combinations of some controls, within which a treatment is constant."""

    treatment: str
    controls: tuple[str, ...]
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


def find_cells(head: Design) -> Cells | None:
    """Look for controls whose combinations fix a treatment or an instrument."""
    names = head.names
    targets = list(zip(names.targets[1:], head.targets.T[1:], strict=True))
    controls = None
    for name, column in dict([*targets[:2], targets[-1]]).items():
        if (values := _repeats(column)) is None:
            continue
        if controls is None:
            coded = ((x, _repeats(own)) for x, own in _controls(head).items())
            controls = {x: codes for x, codes in coded if codes is not None}
        # Every control that is constant beside a many-valued treatment is a candidate.
        many = values.max() >= MIN_CELLS
        fixed = [
            x for x, own in controls.items() if many and constant_within(values, own)
        ]
        for chosen in (_search(controls, values), fixed):
            cells = np.zeros(head.nobs, dtype=np.int64)
            for control in chosen:
                cells = _cross(cells, controls[control])
            # One large cell can hold most pairs: d:x is zero wherever x is.
            rest = cells != np.bincount(cells).argmax()
            if cells.max() >= MIN_CELLS and all(
                _agreement(cells[rows], values[rows]) >= _NEARLY_ALWAYS
                for rows in (slice(None), rest)
            ):
                return Cells(name, tuple(chosen), constant_within(cells, head.outcome))
    return None


def _search(controls: dict[str, Ints], values: Ints) -> list[str]:
    """Cross controls one by one, each time the one that best predicts the values."""
    cells, best = np.zeros(len(values), dtype=np.int64), 0.0
    chosen: list[str] = []
    shortlist = list(controls)
    while shortlist and best < _NEARLY_ALWAYS and len(chosen) < _MAX_DEPTH:
        score = {x: _agreement(_cross(cells, controls[x]), values) for x in shortlist}
        name, *shortlist = sorted(score, key=lambda x: -round(score[x], 9))[:_SHORTLIST]
        cells, best = _cross(cells, controls[name]), score[name]
        chosen.append(name)
    return chosen
