"""The controls along which an effect is learnt, and how new rows give them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.design import Design
from orthoreg.errors import OrthoregError
from orthoreg.extras import require
from orthoreg.formula import Encoder
from orthoreg.formula.coding import Levels
from orthoreg.formula.matrices import CodedTerm, MatrixBuilder
from orthoreg.formula.roles import Term, factors_of
from orthoreg.notes import Note, listing
from orthoreg.results.new_rows import frame_of
from orthoreg.results.support import label_of
from orthoreg.saved import record
from orthoreg.saved.values import find_zone

_WIDEST = 100  # columns of one term


@record("effect_controls")
@dataclass(frozen=True)
class Controls:
    """Some terms of ``nuisance()``."""

    encoder: Encoder
    terms: tuple[Term, ...]
    durations: tuple[str, ...]  # the columns that the encoder takes for dates

    @classmethod
    def choose(
        cls, encoder: Encoder, frame: pd.DataFrame, over: Any
    ) -> tuple["Controls", list[Note]]:
        """Take every term, or those that read only the columns `over`."""
        coded = encoder.layout.dense + encoder.layout.sparse
        if over is not None:
            over = list(over) if pd.api.types.is_list_like(over) else [over]
            every = encoder.reads(x.term for x in coded)
            if absent := [x for x in over if x not in every]:
                raise OrthoregError(
                    f"over= takes columns that nuisance() reads: {listing(every)}. Add "
                    f"{listing(absent)} there, and fit again."
                )
            coded = tuple(x for x in coded if set(encoder.reads([x.term])) <= set(over))
            if rest := set(over) - set(encoder.reads(x.term for x in coded)):
                raise OrthoregError(
                    f"{listing(list(rest))} enters nuisance() only in products with "
                    "other columns. Name those too, or add it as a term of its own."
                )
        wide = [x.name for x in coded if x.width > _WIDEST]
        text = (
            f"{listing(wide)} has too many levels to learn the effect along. For an "
            "effect per level, fit treat(...):C(...) and use shrink()."
        )
        if wide and over is not None:
            raise OrthoregError(text)
        if not (terms := tuple(x.term for x in coded if 0 < x.width <= _WIDEST)):
            raise OrthoregError(
                "There is no control for the effect to vary along. Name some in "
                "nuisance() and, if you pass it, in over=."
            )
        durations = (x for x, kind in frame.dtypes.items() if kind.kind == "m")
        return cls(encoder, terms, tuple(map(str, durations))), [Note(text)] * bool(
            wide
        )

    @cached_property
    def _coded(self) -> dict[Term, tuple[CodedTerm, range]]:
        """Each term's coding, and its columns among all the controls."""
        every = self.encoder.layout.dense + self.encoder.layout.sparse
        ends = np.cumsum([x.width for x in every])
        spans = (range(end - x.width, end) for x, end in zip(every, ends, strict=True))
        found = {x.term: (x, span) for x, span in zip(every, spans, strict=True)}
        return {term: found[term] for term in self.terms}

    @cached_property
    def columns(self) -> dict[Any, list[int]]:
        """For each column of the frame, those of the matrix that read it."""
        found: dict[Any, list[int]] = {}
        start = 0
        for term, (coded, _) in self._coded.items():
            for name in self.encoder.reads([term]):
                found.setdefault(name, []).extend(range(start, start + coded.width))
            start += coded.width
        return found

    def of_design(self, design: Design) -> Floats:
        """Give the matrix of a fit's own rows."""
        columns = np.array([j for _, span in self._coded.values() for j in span])
        if np.array_equal(columns, np.arange(design.dense.shape[1])):
            return design.dense
        return design.control_columns(columns)

    def of_frame(self, frame: pd.DataFrame) -> tuple[Floats, Ints]:
        """Give the matrix of the complete rows, and their positions."""
        builder = self._builder(frame, factors_of(self.terms))
        coded = [one for one, _ in self._coded.values()]
        return builder.dense(coded), builder.rows.table.positions

    def factors(self, columns: Sequence[Any]) -> list[str]:
        """Name the factors through which a tree or a plot can read some columns."""
        alone: dict[Any, str] = {}
        joint: list[str] = []
        for name in factors_of(self.terms):
            expression, coding = (
                self.encoder.expressions[name],
                self.encoder.codings[name],
            )
            if expression.lagged:  # some of the rows would lack their earlier ones
                continue
            if len(read := expression.variables) > 1:
                joint += [name] * (isinstance(coding, Levels) or coding.width == 1)
            elif read and (read[0] not in alone or self.levels(name) is None):
                alone[read[0]] = name  # numbers say more than labels made from them
        found = []
        for column in columns:
            found += [x for x in joint if column in self.encoder.reads([(x,)])]
            found += [alone[column]] if column in alone else []
        return list(dict.fromkeys(found))

    def levels(self, factor: str) -> pd.Index | None:
        """Give a categorical factor's levels."""
        coding = self.encoder.codings[factor]
        return coding.levels if isinstance(coding, Levels) else None

    def kind(self, factor: str) -> str:
        """Give "label", "number", or "time" for dates and durations, in days."""
        if isinstance(coding := self.encoder.codings[factor], Levels):
            return "label"
        return "time" if coding.time else "number"

    def _is_whole(self, factor: str) -> bool:
        """Tell whether a factor is read as it is, and not by its one column."""
        return self.kind(factor) != "number" or len(self.encoder.reads([(factor,)])) > 1

    def label(self, factor: str) -> str:
        """Name what `values` gives of a factor."""
        if self._is_whole(factor):
            return str(label_of(self.encoder, factor))
        return str(self.encoder.expressions[factor].variables[0])

    def show(self, factor: str, value: float) -> str:
        """Write one of its values as the frame has it."""
        if (levels := self.levels(factor)) is not None:
            return str(levels[int(value)])
        if self.kind(factor) == "number":
            return f"{value:.15g}"
        if factor in self.durations:
            return f"{value:.15g} days"
        zone = find_zone(self.encoder.codings[factor].zone, "UTC")  # type: ignore[union-attr]
        date = pd.Timestamp(value, unit="D", tz="UTC").round("s").tz_convert(zone)
        return str(date.tz_localize(None)).removesuffix(" 00:00:00")

    def values(
        self, frame: pd.DataFrame, factors: Sequence[str]
    ) -> tuple[Floats, Ints]:
        """Give a row per factor, of its codes or its numbers; NaN for a marked gap.

        Only complete rows have them; also give their positions.
        """
        builder = self._builder(frame, factors)
        found = np.full((len(factors), builder.n), np.nan)
        for row, name in zip(found, factors if builder.n else (), strict=False):
            if self.levels(name) is None and self._is_whole(name):
                column = builder.rows.values(name)
                known = slice(None) if column.missing is None else ~column.missing
                row[known] = builder.factor(name)[known, 0]
            else:
                (row[:],) = builder.variables([name]).values()
        return found, builder.rows.table.positions

    def _builder(self, frame: pd.DataFrame, factors: Sequence[str]) -> MatrixBuilder:
        rows = self.encoder.only(factors).select(frame)
        return MatrixBuilder(rows, self.encoder.codings)

    def apply(self, function: Callable[[pd.DataFrame], Any], rows: Any) -> Any:
        """Apply a function to new rows; on Dask, lazily to each partition."""
        if not (hasattr(rows, "__dask_graph__") and hasattr(rows, "columns")):
            return function(frame_of(rows))
        if any(self.encoder.expressions[x].lagged for x in factors_of(self.terms)):
            raise OrthoregError(
                "lag() cannot read across partitions. Pass pandas rows."
            )
        empty = require("dask.dataframe.utils", "dask").make_meta(rows)
        return rows.map_partitions(function, meta=function(empty))
