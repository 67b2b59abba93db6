"""The warning that two-way fixed effects meet staggered adoption."""

from functools import partial
from itertools import permutations

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks, InMemory
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design, Factor
from orthoreg.notes import Note

_MAX_FACTORS, _MAX_TREATMENTS = 6, 3
_LASTING = 0.9  # of the units that switch must stay on; a few laws are repealed


def adoption_notes(data: Dataset) -> list[Note]:
    """Warn if units take up a two-valued treatment for good, at different dates."""
    factors, names = _effects(data.template), data.names
    if len(factors) < 2:
        return []
    for j in np.flatnonzero(names.discrete)[:_MAX_TREATMENTS].tolist():
        values = data.blocks.map(lambda block, j=j: block.treatment[:, j])
        high = values.reduce(partial(np.max, initial=-np.inf), max)
        for pair in permutations(range(len(factors)), 2):
            unit, time = (factors[i] for i in pair)
            if not _could_be_time(time, unit, data.template):
                continue
            # The first rows rule most pairs out, so that few need a whole pass.
            if _spells(InMemory(data.head), j, high, pair) is None:
                continue
            spells = _spells(data.blocks, j, high, pair)
            if (
                spells is not None
                and data.blocks.reduce(
                    partial(_out_of_step, pair, *spells), np.logical_or
                )
                .all(axis=0)
                .any()
            ):
                text = (
                    f"{names.treatments[j]} is adopted at different dates (staggered "
                    f"adoption). With effects for {unit.name} and {time.name}, earlier "
                    "adopters serve as controls for later ones, so if the effect "
                    "changes over time the estimate can be far off, even in sign. Use "
                    "did() with panel=(unit, time) in place of plr()."
                )
                return [Note(text, warning=True)]
    return []


def _effects(block: Design) -> list[Factor]:
    """List the fixed effects, whether absorbed or written as C()."""
    dummies = [f for f in block.categories if f.name in block.absorbable]
    levels = {f.name: f for f in (*block.absorbed, *dummies) if f.slope is None}
    return list(levels.values())[:_MAX_FACTORS]


def _could_be_time(time: Factor, unit: Factor, template: Design) -> bool:
    if template.panel and unit.name in (x := template.panel[1].name, f"C({x})"):
        return False
    return len(time.levels) > 2


def _spells(
    blocks: Blocks[Design], j: int, high: float, pair: tuple[int, ...]
) -> Ints | None:
    """Give each unit's last untreated and first treated period, or −1 and −1.

    That is for the units that switch on for good. If too few do, it is None.
    """

    def ends(block: Design) -> Floats:
        unit, time = (_effects(block)[i] for i in pair)
        on, found = (
            block.treatment[:, j] == high,
            np.full(2 * len(unit.levels), -np.inf),
        )
        np.maximum.at(
            found, 2 * unit.codes.astype(int) + on, (1.0 - 2 * on) * time.codes
        )
        return found

    last, first = spells = blocks.reduce(ends, np.maximum).reshape(-1, 2).T * [
        [1],
        [-1],
    ]
    switches = np.isfinite(spells).all(axis=0)
    lasting = switches & (last <= first)
    if lasting.sum() < _LASTING * switches.sum():
        return None
    return np.where(lasting, spells, -1).astype(int)


def _out_of_step(pair: tuple[int, ...], last: Ints, first: Ints, block: Design) -> Ints:
    """Mark the periods in which some adopter is still untreated, and some treated."""
    unit, time = (_effects(block)[i] for i in pair)
    last, first, t = last[unit.codes], first[unit.codes], time.codes
    sides = t < first, (t > last) & (last >= 0)
    return np.array([np.bincount(t, side, len(time.levels)) > 0 for side in sides])
