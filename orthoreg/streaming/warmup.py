"""The first rows of a stream, held as they came until they can fix the coding."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from orthoreg.design import Design
from orthoreg.errors import FormulaError, IdentificationError
from orthoreg.formula import diagnose
from orthoreg.formula.build import build_from_table
from orthoreg.formula.coding import observe
from orthoreg.formula.encoder import Encoder, learn_encoder
from orthoreg.formula.expressions import Expression
from orthoreg.formula.rows import BoundFormula, KeptRows, source_notes

_CONTEXT = 200  # held rows beside which a new chunk is checked


@dataclass(frozen=True)
class WarmUp:
    """A formula tied to the stream's columns, and the complete rows so far."""

    plan: BoundFormula
    frame: pd.DataFrame
    target: int  # the number of rows at which to try to start


def screen(warm: WarmUp, chunk: pd.DataFrame) -> tuple[KeptRows, Design | None]:
    """Find a chunk's complete rows, and raise now what its values would raise later.

    The design, if these rows can give one, is for checks only.
    """
    # Transforms with a state may need more rows; their columns stand in for them.
    expressions = {
        name: Expression(name, e.variables[:1]) if e.calls else e
        for name, e in warm.plan.expressions.items()
    }
    plan = replace(warm.plan, expressions=expressions)
    selected = plan.select(chunk, learn=True)
    _refuse_other_rows(selected.expressions)
    if not len(selected.table):
        return selected, None
    complete = chunk.iloc[selected.table.positions]
    context = joined(warm.frame.iloc[:_CONTEXT], complete)
    together = plan.select(context, learn=True)
    source_notes(together)
    # So few rows cannot tell labels from identifiers, nor show every level.
    observed = replace(observe(together, plan), nobs=10**9)
    try:
        encoder, _ = learn_encoder(plan, observed)
        design = encoder.with_cells(encoder.cells_of(together)).assemble(together)
    except (IdentificationError, FormulaError):
        design = None
    _refuse_retyped_labels(warm.frame, complete)
    return selected, design


def _refuse_retyped_labels(held: pd.DataFrame, new: pd.DataFrame) -> None:
    """A reader guesses each chunk's dtypes, so the store 7 can come back as "7"."""
    for name in held.columns if len(held) else ():
        if "O" in (held[name].dtype.kind, new[name].dtype.kind):
            known, found = (
                pd.Index(frame[name].dropna().unique(), dtype=object)
                for frame in (held, new)
            )
            diagnose.check_late_levels(name, known, found[~found.isin(known)])


def encode(warm: WarmUp) -> tuple[Design, Encoder]:
    """Learn the coding from the rows held, and apply it to them."""
    design, encoder = build_from_table(warm.plan, warm.plan.read(warm.frame))
    _refuse_other_rows(encoder.expressions)
    return design, encoder


def _refuse_other_rows(expressions: Mapping[str, Expression]) -> None:
    for name, expression in expressions.items():
        if expression.lagged or not expression.rowwise:
            raise FormulaError(
                f"{name} depends on other rows than its own, so in a stream it would "
                "depend on where the chunks end. Compute it as a column first, or use "
                "center() or standardize(), which remember the first rows."
            )


def joined(held: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Append a copy of new rows to those held."""
    if not len(held):
        return new[list(held.columns)].reset_index(drop=True).copy()
    return pd.DataFrame({name: _column(held[name], new[name]) for name in held.columns})


def _column(old: pd.Series, new: pd.Series) -> pd.Series:
    """Join two columns whose dtypes may differ; the formula cleans the result."""
    dtypes = old.dtype, new.dtype
    if isinstance(old.dtype, pd.CategoricalDtype):
        # To a dict, as to the formula, 1 is True.
        known = {level: level for level in old.dtype.categories}
        labels = [*old, *(known.get(v, v) for v in new)]
        fresh = [v for v in new.dropna().unique() if v not in known]
        levels = [*old.dtype.categories, *fresh] if fresh else old.dtype.categories
        return pd.Series(pd.Categorical(labels, levels, old.dtype.ordered))
    if old.dtype == new.dtype:
        return pd.concat([old, new], ignore_index=True)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes):
        return pd.Series(np.concatenate([old, new]))
    values = np.concatenate([old.to_numpy(object), new.to_numpy(object)])
    return pd.Series(values, dtype=object)
