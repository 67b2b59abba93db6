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

_WIDEST = 100  # columns of one term


@record("effect_controls")
@dataclass(frozen=True)
class Controls:
    """Some terms of ``nuisance()``."""

    encoder: Encoder
    terms: tuple[Term, ...]

    @classmethod
    def choose(cls, encoder: Encoder, over: Any) -> tuple["Controls", list[Note]]:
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
        return cls(encoder, terms), [Note(text)] * bool(wide)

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
        """Name a factor for each of some columns, which reads it alone; no lag."""
        found: dict[Any, str] = {}
        for name in factors_of(self.terms):
            expression = self.encoder.expressions[name]
            alone = len(read := expression.variables) == 1 and not expression.lagged
            # Numbers say more than labels that are made from them.
            if alone and (read[0] not in found or self.levels(name) is None):
                found[read[0]] = name
        return [found[x] for x in columns if x in found]

    def levels(self, factor: str) -> pd.Index | None:
        """Give a categorical factor's levels."""
        coding = self.encoder.codings[factor]
        return coding.levels if isinstance(coding, Levels) else None

    def label(self, factor: str) -> str:
        """Name what `values` gives of a factor."""
        if self.levels(factor) is not None:
            return str(label_of(self.encoder, factor))
        return str(self.encoder.expressions[factor].variables[0])

    def show(self, factor: str, value: float) -> str:
        """Write one of its values as the frame has it."""
        if (levels := self.levels(factor)) is not None:
            return str(levels[int(value)])
        if getattr(self.encoder.codings[factor], "time", False):
            return str(pd.Timestamp(value, unit="D").round("s")).removesuffix(
                " 00:00:00"
            )
        return f"{value:.10g}"

    def values(
        self, frame: pd.DataFrame, factors: Sequence[str]
    ) -> tuple[Floats, Ints]:
        """Give a row per factor, of its codes or its column's own numbers.

        Only complete rows have them; also give their positions.
        """
        builder = self._builder(frame, factors)
        found = np.full((len(factors), builder.n), np.nan)
        for row, name in zip(found, factors, strict=True):
            if getattr(self.encoder.codings[name], "time", False):
                row[:] = builder.factor(name)[:, 0]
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
