"""The treatment term that has an effect per level, as in ``treat(price):C(sku)``.

Each of its columns is zero outside one level's rows. So a design holds the price in one
column, and the level as a code. That follows from the formula, however few the levels.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from orthoreg._typing import Ints
from orthoreg.design import Design
from orthoreg.errors import DataError
from orthoreg.formula.coding import Levels
from orthoreg.formula.matrices import (
    MAX_TARGETS,
    CodedTerm,
    CodedTerms,
    Codings,
    check_width,
    factor_width,
    width,
)
from orthoreg.formula.roles import Term

_MAX_POOLED = 50  # columns of the other treatments
# Dense columns are refused if they are more than these, with more numbers than these.
_WIDE, _LARGE = 300, 1e8


@dataclass(frozen=True)
class LevelTerm:
    """A treatment of one column, times the dummies of levels with own constants."""

    block: CodedTerm
    effects: slice  # its place among the effects
    treatment: CodedTerm  # the column that the dummies multiply
    constants: str  # the absorbed effect, or else the control, that has these levels
    levels: dict[str, pd.Index]  # by factor; in the effects, the first varies fastest
    pooled: tuple[CodedTerm, ...]  # the other treatments
    dummies: tuple[str, ...]  # the controls that the levels' constants span

    def codes(self, design: Design) -> Ints:
        """Give each row's level, as a position among the term's effects."""
        first, *rest = codes = [design.variables[name] for name in self.levels]
        shape = tuple(map(len, self.levels.values()))
        return np.ravel_multi_index(codes, shape, order="F") if rest else first


def find_level_term(
    layout: CodedTerms, codings: Codings, absorbed: Sequence[Term]
) -> LevelTerm | None:
    """Give the widest treatment term, if it alone has an effect per level."""
    block = max(layout.treatments, key=lambda term: term.width)
    at = layout.treatments.index(block)
    pooled = layout.treatments[:at] + layout.treatments[at + 1 :]
    if layout.instruments or len(block.products) != 1 or width(pooled) > _MAX_POOLED:
        return None
    levels = {
        name: coding.levels
        for name, full in block.products[0]
        if full and isinstance(coding := codings[name], Levels) and not coding.contrasts
    }
    rest = tuple(part for part in block.products[0] if part[0] not in levels)
    constants = [term for term in absorbed if _bare(term) == _bare(levels)]
    constants += [
        b.term for b in layout.dense + layout.sparse if {*b.term} == {*levels}
    ]
    single = rest and math.prod(factor_width(codings[x], y) for x, y in rest) == 1
    if not (single and constants) or any(set(levels) <= set(b.term) for b in pooled):
        return None
    names = tuple(name for name, _ in rest)
    labelled = tuple(name for name in names if name in block.categorical)
    start = width(layout.treatments[:at])
    return LevelTerm(
        block,
        slice(start, start + block.width),
        CodedTerm(names, (rest,), 1, labelled),
        ":".join(constants[0]),
        levels,
        pooled,
        tuple(b.name for b in layout.dense + layout.sparse if {*b.term} <= {*levels}),
    )


def _bare(factors: Iterable[str]) -> set[str]:
    return {re.sub(r"^C\((\w+|Q\([^()]*\))\)$", r"\1", name) for name in factors}


def check_dense(layout: CodedTerms, nobs: int, has_level_path: bool) -> None:
    """Refuse treatments that are too wide to be given a column each."""
    block = max(layout.treatments, key=lambda term: term.width)
    count, numeric = width(layout.treatments), set(block.term) - set(block.categorical)
    large = count > MAX_TARGETS or (count > _WIDE and 2 * count * nobs > _LARGE)
    if has_level_path and large and numeric and block.categorical:
        level = ":".join(block.categorical)
        wanted = f"treat({':'.join(x for x in block.term if x in numeric)}):{level}"
        remedy = (
            f"Write {wanted}, with : and not *, the level outside treat(), and a "
            "treatment of one column."
        )
        if layout.instruments:
            remedy = "With instrument(), use fewer levels, or fit them in batches."
        elif sum(set(block.categorical) <= set(b.term) for b in layout.treatments) > 1:
            remedy = (
                f"Only one treatment can vary by {level}. Give another a single effect "
                f"with + treat(x), or allow for its slopes with absorb({level}[x])."
            )
        raise DataError(
            f"As written, {block.name} takes {block.width:,} columns of {nobs:,} rows, "
            f"which is too many. {remedy}"
        )
    remedy = "Is a number being read as a category?"
    check_width(layout.treatments, "treatment", MAX_TARGETS, remedy)
    check_width(layout.instruments, "instrument", MAX_TARGETS, remedy)
