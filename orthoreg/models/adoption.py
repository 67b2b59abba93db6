"""The warning that two-way fixed effects meet staggered adoption."""

import operator
from functools import partial

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks, InMemory
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design, Factor
from orthoreg.notes import Note

_MAX_FACTORS, _MAX_TREATMENTS = 6, 3
_LASTING = 0.9  # of the units that switch must stay on; a few laws are repealed


def adoption_notes(data: Dataset) -> list[Note]:
    """Warn if units take up a two-valued treatment for good, at different dates.

    Any two fixed effects may be the unit and the time.
    """
    factors, names = _effects(data.template), data.names
    for j in np.flatnonzero(names.discrete)[:_MAX_TREATMENTS].tolist():
        for u, unit in enumerate(factors):
            times = [t for t, x in enumerate(factors) if t != u and len(x.levels) > 2]
            found = [_timing(data, j, (u, t)) for t in times]
            # One date in calendar time is many dates in age.
            if "staggered" in found and "at once" not in found:
                time = factors[times[found.index("staggered")]]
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
    levels = {f.name: f for f in block.fixed_effects}
    return list(levels.values())[:_MAX_FACTORS]


def _timing(data: Dataset, j: int, pair: tuple[int, int]) -> str | None:
    """Tell whether adoption is "staggered" or "at once", by a unit and a time."""
    # The first rows rule most pairs out, so that few need a pass over all.
    if _spells(InMemory(data.head), j, pair) is None:
        return None
    if (spells := _spells(data.blocks, j, pair)) is None:
        return None
    sides: Bools = data.blocks.reduce(partial(_sides, pair, *spells), operator.or_)
    if sides.all(axis=0).any():
        return "staggered"
    last, first = spells[:, spells[0] >= 0]
    return "at once" if len(last) and (last < first).all() else None


def _spells(blocks: Blocks[Design], j: int, pair: tuple[int, int]) -> Ints | None:
    """Give each unit's last untreated and first treated period, or −1 and −1.

    That is for the units that switch on for good. If too few do, it is None.
    """
    low = blocks.reduce(lambda b: b.treatment[:, j].min(initial=np.inf), min)

    def ends(block: Design) -> Floats:
        unit, time = (_effects(block)[i] for i in pair)
        on, size = block.treatment[:, j] > low, len(unit.levels)
        found = np.full(2 * size, -np.inf)
        np.maximum.at(found, unit.codes + size * on, (1.0 - 2 * on) * time.codes)
        return found.reshape(2, size)

    largest: Floats = blocks.reduce(ends, lambda a, b: np.maximum(a, b))
    last, first = largest[0], -largest[1]
    switches = np.isfinite(largest).all(axis=0)
    lasting = switches & (last <= first)
    if lasting.sum() < _LASTING * switches.sum():
        return None
    return np.where(lasting, [last, first], -1).astype(int)


def _sides(pair: tuple[int, int], last: Ints, first: Ints, block: Design) -> Bools:
    """Mark the periods in which some adopter is still untreated, and some treated."""
    unit, time = (_effects(block)[i] for i in pair)
    last, first, t = last[unit.codes], first[unit.codes], time.codes
    sides = t < first, (t > last) & (last >= 0)
    return np.array([np.bincount(t, side, len(time.levels)) > 0 for side in sides])
