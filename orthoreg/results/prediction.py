"""Predictions, and effects of a change in treatment."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from orthoreg._typing import Floats
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import Encoder, as_frame
from orthoreg.formula.roles import factors_of
from orthoreg.inference.sample import Sample
from orthoreg.results.fit import Fit

_INVERSE_LINKS: dict[str, Any] = {
    "identity": np.asarray,
    "log": np.exp,
    "logit": special.expit,
}
# The natural log of each transform's base, and what it added first. A plain column
# is taken for a natural log when the caller asks for levels.
_LOGS = {
    "identity": (1.0, 0.0),
    "log": (1.0, 0.0),
    "log1p": (1.0, 1.0),
    "log2": (np.log(2), 0.0),
    "log10": (np.log(10), 0.0),
}
# No log of a real quantity is this large.
_LARGEST_LOG = 100.0


def predict(fit: Fit, exog: Any, controls: Any) -> pd.Series:
    """Give q̂(x) + θ′(t − ĝ(x)) for new rows; NaN where a value is missing."""
    if VARIABLES not in fit.predictors:
        raise OrthoregError(
            "A stream with a loss of your own cannot predict, since its link is not "
            "known. effect() gives changes in the index."
        )
    design, index = _encode(fit, exog, controls, with_controls=True)
    values = np.full(len(index), np.nan)
    if design.nobs:
        fitted = fit.predictors[VARIABLES].predict(design)
        surprise = design.treatment - fitted[:, 1 : 1 + len(fit.params)]
        linear = fitted[:, 0] + surprise @ fit.params
        linear += 0.0 if design.offset is None else design.offset
        values[design.positions] = _INVERSE_LINKS[fit.link](linear)
    return pd.Series(values, index)


def retransformation(sample: Sample, params: Floats, encoder: Encoder) -> float | None:
    """Give the smearing factor of Duan (1983): the mean of exp(residual)."""
    if encoder.outcome_transform not in _LOGS:
        return None
    scale = _LOGS[encoder.outcome_transform][0]
    with np.errstate(over="ignore"):  # the outcome may be no log at all
        factor = sample.mean(lambda rows: np.exp(scale * rows.error(params))[:, None])
    return float(factor[0]) if np.isfinite(factor[0]) else None


def in_levels(fit: Fit, logs: pd.Series) -> pd.Series:
    """Undo the outcome's log, for the mean rather than the median."""
    if fit.retransformation is None or (logs.abs() > _LARGEST_LOG).any():
        raise OrthoregError(
            f"levels=True cannot be used for {fit.names.outcome}. It needs a batch fit "
            "whose outcome is np.log, np.log1p, np.log2 or np.log10 of something, or a "
            "column of natural logs."
        )
    scale, shift = _LOGS[str(_encoder(fit).outcome_transform)]
    return np.exp(scale * logs) * fit.retransformation - shift


def treatment_change(fit: Fit, before: Any, after: Any) -> pd.DataFrame:
    """Give each row's change in the treatment columns; NaN where it is unknown."""
    frames = []
    for rows in (before, after):
        design, index = _encode(fit, rows, None, with_controls=False)
        values = np.full((len(index), len(fit.params)), np.nan)
        values[design.positions] = design.treatment
        frames.append(pd.DataFrame(values, index))
    if not frames[0].index.equals(frames[1].index):
        raise DataError(
            f"before ({len(frames[0]):,} rows) and after ({len(frames[1]):,}) must "
            "have the same index. Make one from the other: before.assign(price=...)."
        )
    _refuse_other_changes(fit, before, after)
    return frames[1] - frames[0]


def _refuse_other_changes(fit: Fit, before: Any, after: Any) -> None:
    """A changed control moves the outcome too, and θ says nothing about that."""
    encoder = _encoder(fit)
    if encoder.formula is None:
        return
    before, after = _frame(before), _frame(after)
    for factor in factors_of(encoder.roles.controls, encoder.roles.absorbed):
        for name in encoder.expressions[factor].variables:
            both = [
                rows[name].astype(object) for rows in (before, after) if name in rows
            ]
            if len(both) == 2 and not both[0].equals(both[1]):
                raise DataError(
                    f"{name} differs between before and after, but it is a control, "
                    "whose effect is not estimated. Change only the treatments."
                )


def _encoder(fit: Fit) -> Encoder:
    if fit.encoder is None:
        raise OrthoregError("This fit keeps no formula to read new rows with.")
    return fit.encoder


def _encode(
    fit: Fit, exog: Any, controls: Any, with_controls: bool
) -> tuple[Design, pd.Index]:
    encoder = _encoder(fit)
    if encoder.formula is None:
        design = encoder.encode_arrays(exog, controls)
        labelled = isinstance(exog, pd.Series | pd.DataFrame)
        return design, exog.index if labelled else pd.RangeIndex(design.n_given)
    if controls is not None:
        raise OrthoregError(
            "controls= is for models built from arrays. This one has a formula: pass "
            "one DataFrame with the treatments and the controls."
        )
    frame = _frame(exog)
    return encoder.encode_new(frame, controls=with_controls), frame.index


def _frame(rows: Any) -> pd.DataFrame:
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
