"""Read the rows that `predict`, `effect` and `scenario` are given."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import Encoder, as_frame, diagnose
from orthoreg.formula.columns import read_columns, refuse_misread
from orthoreg.notes import Note
from orthoreg.results.fit import Fit


def encoder_of(fit: Fit) -> Encoder:
    """Give the fit's encoder, or say that it has none."""
    if fit.encoder is None:
        raise OrthoregError("This fit keeps no formula to read new rows with.")
    return fit.encoder


def frame_of(rows: Any) -> pd.DataFrame:
    """Make a pandas frame of another frame, a dict or one row."""
    if isinstance(rows := as_frame(rows), pd.DataFrame):
        return rows
    if isinstance(rows, pd.Series):  # one row of a frame
        return rows.to_frame().T.infer_objects()
    if isinstance(rows, Mapping):
        single = all(np.ndim(value) == 0 for value in rows.values())
        return pd.DataFrame([dict(rows)] if single else dict(rows))
    if hasattr(rows, "__dask_graph__"):
        raise DataError(
            "Predicting is not supported for Dask frames. Pass rows.compute(), or one "
            "partition at a time."
        )
    raise DataError(
        f"New rows must be a pandas DataFrame or a dict, not {type(rows).__name__}."
    )


def encode(
    fit: Fit, rows: Any, controls: Any = None, with_controls: bool = True
) -> tuple[Design, pd.Index]:
    """Give the design of the complete rows, and the index of all."""
    encoder = encoder_of(fit)
    if encoder.formula is None:
        if with_controls and controls is None and encoder.names.controls:
            raise DataError("This model has controls. Pass the rows' own as controls=.")
        design = encoder.encode_arrays(rows, controls)
        labelled = isinstance(rows, pd.Series | pd.DataFrame)
        return design, rows.index if labelled else pd.RangeIndex(design.n_given)
    if controls is not None:
        raise OrthoregError(
            "controls= is for models built from arrays. This one has a formula: pass "
            "one DataFrame with the treatments and the controls."
        )
    frame = frame_of(rows)
    return encoder.encode_new(frame, controls=with_controls), frame.index


def paired(
    fit: Fit, old: Design, index: pd.Index, before: Any, after: Any
) -> tuple[Design, Design]:
    """Give `before`'s design and `after`'s, on the rows that both have complete."""
    new, other = encode(fit, after, with_controls=False)
    if not index.equals(other):
        raise DataError(
            f"before ({len(index):,} rows) and after ({len(other):,}) must "
            "have the same index. Make one from the other: before.assign(price=...)."
        )
    _refuse_other_changes(fit, before, after)
    if np.array_equal(old.positions, new.positions):
        return old, new
    _, i, j = np.intersect1d(old.positions, new.positions, True, True)
    return old.take(i), new.take(j)


def _refuse_other_changes(fit: Fit, before: Any, after: Any) -> None:
    """A changed control moves the outcome too, and θ says nothing about that."""
    encoder = encoder_of(fit)
    if encoder.formula is None:
        return
    before, after, roles = frame_of(before), frame_of(after), encoder.roles
    for name in encoder.reads(roles.controls, roles.absorbed, roles.numeric):
        if name in before and name in after:
            a, b = before[name], after[name]
            if not (a.equals(b) or a.astype(object).equals(b.astype(object))):
                raise DataError(
                    f"{name} differs between before and after, but it is a control, "
                    "whose effect is not estimated. Change only the treatments."
                )


def left_out(count: int, total: int, why: str, what: str) -> list[Note]:
    """Warn of rows that are not in a total or an average."""
    text = f"{count:,} of {diagnose.rows(total)} are left out of the {what}: {why}."
    return [Note(text, warning=True)] if count else []


def numbers_in(frame: pd.DataFrame, name: Any, what: str) -> Floats:
    """Read the column that the argument `what` names; NaN where it is missing."""
    if pd.api.types.is_list_like(name):
        raise OrthoregError(f"{what} must be the name of a column of the rows.")
    column = read_columns(frame, [name])[name]
    if column.kind != "number":
        if column.kind in ("text", "category"):
            refuse_misread(column, name)
        raise DataError(f"{what} must name a column of numbers, and {name} is not one.")
    values = column.values.astype(float)
    if np.isinf(values).any():
        raise DataError(f"The {what} {name} is infinite in some rows.")
    gaps = column.missing
    return values if gaps is None else np.where(gaps, np.nan, values)


def costs(frame: pd.DataFrame, cost: Any) -> Floats:
    """Give each row's cost, from a number or the name of a column."""
    if isinstance(cost, str):
        return numbers_in(frame, cost, "cost")
    if isinstance(cost, bool) or not (
        isinstance(cost, Real) and np.isfinite(float(cost))
    ):
        shown = repr(cost) if np.ndim(cost) == 0 else f"a {type(cost).__name__}"
        raise OrthoregError(f"cost must be a number or a column's name, not {shown}.")
    return np.full(len(frame), float(cost))
