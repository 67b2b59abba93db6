"""How each factor becomes columns: learned from a summary, then applied to rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import patsy

from orthoreg._typing import Floats, Ints
from orthoreg.design import Factor
from orthoreg.errors import DataError, FormulaError, OrthoregError
from orthoreg.formula import diagnose
from orthoreg.formula.columns import Column, distinct, locate, sort_order
from orthoreg.formula.evaluate import counts
from orthoreg.formula.summary import Seen, append
from orthoreg.notes import listing
from orthoreg.saved import record

MAX_CONTRAST_LEVELS = 2_000  # for contrasts other than Treatment, which are dense


@record("numeric_coding")
@dataclass(frozen=True)
class Numeric:
    """A factor that is taken as it is; times count in days."""

    width: int = 1
    time: bool = False

    def numbers(self, column: Column, name: str) -> Floats:
        """Give the values, if they are still of this kind."""
        if column.kind in ("text", "category"):
            found = distinct(column, name)
            if found.levels.dtype.kind in "fiub" and not self.time:
                return found.levels.to_numpy(float)[found.codes]
            diagnose.check_text(name, found.levels, counts(found), labels_allowed=False)
        elif (column.kind == "time") == self.time:
            values = column.numbers()
            if values.shape[1:] in ((self.width,), () if self.width == 1 else None):
                return values
            raise DataError(f"{name} no longer gives {self.width} columns.")
        raise DataError(
            f"{name} held {'dates' if self.time else 'numbers'} at first, and now "
            f"holds {diagnose.show(column.values[0])}. Convert it to the same type."
        )


@record("contrast")
@dataclass(frozen=True)
class Contrast:
    """A contrast matrix, a row per level, and its columns' suffixes."""

    matrix: Floats
    suffixes: tuple[str, ...]


@record("levels_coding")
@dataclass(frozen=True)
class Levels:
    """A categorical factor: dummies against `reference`, or the given contrasts."""

    levels: pd.Index
    reference: int = 0
    contrasts: tuple[Contrast, ...] = ()  # reduced rank, then full rank
    closed: bool = False  # the formula lists the levels

    def suffixes(self, full: bool) -> tuple[str, ...]:
        """Name the columns as patsy does."""
        if self.contrasts:
            return self.contrasts[full].suffixes
        if full:
            return tuple(f"[{name}]" for name in self._names)
        names = enumerate(self._names)
        return tuple(f"[T.{name}]" for i, name in names if i != self.reference)

    def width(self, full: bool) -> int:
        """Count the columns."""
        if self.contrasts:
            return len(self.contrasts[full].suffixes)
        return len(self.levels) - (not full)

    @cached_property
    def _names(self) -> list[str]:
        names = [x if isinstance(x, str) else repr(x) for x in _plain(self.levels)]
        if len(set(names)) < len(names):  # 1 beside "1"
            return [repr(level) for level in _plain(self.levels)]
        return names

    def codes(self, found: Factor) -> Ints:
        """Give each row's position among the levels."""
        at = locate(found.levels, self.levels)
        if (at < 0).any():
            raise DataError(
                f"{self.unseen(found, at)} Correct or drop those rows, or fit on data "
                f"that have it. The levels are {diagnose.some(self.levels)}."
            )
        return at[found.codes]

    def unseen(self, found: Factor, at: Ints) -> str:
        """Say which labels are not levels."""
        return (
            f"{found.name} has the unseen level {diagnose.some(found.levels[at < 0])} "
            f"in {diagnose.rows(int((at[found.codes] < 0).sum()))}."
        )

    def extended(self, found: Factor, fixed_role: str | None) -> "Levels":
        """Append the labels that are new, unless the factor's role forbids it."""
        at = locate(found.levels, self.levels)
        if (at >= 0).all():
            return self
        new = found.levels[at < 0]
        diagnose.check_late_levels(found.name, self.levels, new)
        if fixed_role or self.contrasts or self.closed:
            reason = (
                f"it is part of {fixed_role}" if fixed_role else "its coding is set"
            )
            raise DataError(
                f"{self.unseen(found, at)} It cannot be added now, since {reason}. "
                "List every level from the start, as in C(x, levels=[...])."
            )
        return replace(self, levels=append(self.levels, new.take(sort_order(new))))


def learn_coding(name: str, seen: Seen) -> Numeric | Levels:
    """Fix a factor's levels and contrasts."""
    if seen.levels is None:
        return Numeric(seen.width, seen.kind == "time")
    listed = seen.marked.levels if seen.marked else None
    try:
        if listed is not None:
            levels = pd.Index(list(listed), tupleize_cols=False)
            if levels.empty or not levels.is_unique:
                raise ValueError("levels= must list each level once")
        elif seen.kind == "boolean":
            levels = pd.Index([False, True])
        elif seen.order is not None:
            levels = seen.levels.take(np.argsort(locate(seen.levels, seen.order)))
        else:
            levels = seen.levels.take(sort_order(seen.levels))
        coding = Levels(levels, closed=listed is not None)
        return _with_contrast(coding, seen.marked.contrast if seen.marked else None)
    except OrthoregError as error:
        raise FormulaError(f"{name} {error}") from None
    except (
        TypeError,
        ValueError,
        AttributeError,
        IndexError,
        patsy.PatsyError,
    ) as error:
        raise FormulaError(f"Cannot code {name}: {error}.") from error


def _with_contrast(coding: Levels, contrast: Any) -> Levels:
    contrast = contrast() if callable(contrast) else contrast
    if contrast is None:
        return coding
    levels = _plain(coding.levels)
    if type(contrast) is patsy.Treatment:
        return replace(coding, reference=_reference(levels, contrast.reference))
    if len(levels) > MAX_CONTRAST_LEVELS:
        raise FormulaError(
            f"has {len(levels):,} levels, and contrasts other than Treatment are "
            f"limited to {MAX_CONTRAST_LEVELS:,}. Use plain C() or absorb()."
        )
    if hasattr(contrast, "code_with_intercept"):
        both = [
            contrast.code_without_intercept(levels),
            contrast.code_with_intercept(levels),
        ]
    elif isinstance(contrast, patsy.ContrastMatrix):
        both = [contrast] * 2
    else:
        matrix = np.asarray(contrast, dtype=float)
        suffixes = [f"[custom{i}]" for i in range(matrix.shape[1])]
        both = [patsy.ContrastMatrix(matrix, suffixes)] * 2
    if len(both[0].matrix) != len(levels) or not np.isfinite(both[0].matrix).all():
        raise ValueError(f"its contrast needs {len(levels)} finite rows, one per level")
    contrasts = [
        Contrast(c.matrix.astype(float), tuple(c.column_suffixes)) for c in both
    ]
    return replace(coding, contrasts=tuple(contrasts))


def _reference(levels: list[Any], reference: Any) -> int:
    if reference is None:
        return 0
    if reference in levels:
        return levels.index(reference)
    if isinstance(reference, int) and -len(levels) <= reference < len(levels):
        return reference % len(levels)
    raise FormulaError(
        f"has no level {reference!r} in the rows kept. Its levels are "
        f"{listing([repr(level) for level in levels])}."
    )


def _plain(levels: pd.Index) -> list[Any]:
    return [x.item() if isinstance(x, np.generic) else x for x in levels]
