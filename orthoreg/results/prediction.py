"""Predictions, and effects of a change in treatment."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.genmod.families import links

from orthoreg._typing import Floats
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError, OrthoregWarning
from orthoreg.formula import Encoder, as_frame, diagnose
from orthoreg.inference.sample import Sample
from orthoreg.notes import Note
from orthoreg.results.fit import Fit
from orthoreg.results.support import beyond_range

_PLAIN = "Identity Log Logit Probit Cauchy CLogLog LogLog LogC"
LINKS = {name.lower(): getattr(links, name) for name in _PLAIN.split()}
_WITH_NUMBER = {"power": links.Power, "nbinom": links.NegativeBinomial}
# The natural log of each transform's base, and what it added first. A plain column
# is taken for a natural log when the caller asks for levels.
LOGS = {
    "identity": (1.0, 0.0),
    "log": (1.0, 0.0),
    "log1p": (1.0, 1.0),
    "log2": (np.log(2), 0.0),
    "log10": (np.log(10), 0.0),
}
# No log of a real quantity is this large.
LARGEST_LOG = 100.0
UNKNOWN = "the data cannot show their effect"


def link_of(name: str) -> Any:
    """Give statsmodels' link, from its name in `Fit.link`."""
    kind, _, number = name.rstrip(")").partition("(")
    return _WITH_NUMBER[kind](float(number)) if number else LINKS[kind]()


def predict(fit: Fit, exog: Any, controls: Any) -> pd.Series:
    """Give q̂(x) + θ′(t − ĝ(x)) for new rows; NaN where a value is missing."""
    if VARIABLES not in fit.predictors:
        raise OrthoregError(
            "This fit cannot predict. For a stream with a loss of your own, the link "
            "is not known. effect() gives changes in the index."
        )
    design, index = _encode(fit, exog, controls, with_controls=True)
    values = np.full(len(index), np.nan)
    if design.nobs:
        with np.errstate(over="ignore"):
            mean = link_of(fit.link).inverse(fit.linear_predictor(design))
        values[design.positions] = mean
    notes = beyond_range(fit, design)
    if len(index) and not design.nobs and _encoder(fit).lags:
        text = (
            "Every prediction is NaN. lag() reads the rows that are passed, so pass "
            "the earlier periods too."
        )
        notes = [Note(text, warning=True)]
    for note in notes:
        warnings.warn(note.text, OrthoregWarning, stacklevel=3)
    return pd.Series(values, index)


def retransformation(sample: Sample, params: Floats, encoder: Encoder) -> float | None:
    """Give the smearing factor of Duan (1983): the mean of exp(residual)."""
    if encoder.outcome_transform not in LOGS:
        return None
    scale = LOGS[encoder.outcome_transform][0]
    with np.errstate(over="ignore"):  # the outcome may be no log at all
        factor = sample.mean(lambda rows: np.exp(scale * rows.error(params))[:, None])
    return float(factor[0]) if np.isfinite(factor[0]) else None


def in_levels(fit: Fit, logs: pd.Series) -> pd.Series:
    """Undo the outcome's log, for the mean rather than the median."""
    if fit.names.instruments:
        raise OrthoregError(
            "With an instrument, levels=True has two answers: the treatment moves with "
            "the error, so the mean at a value that was observed is not the mean at "
            "one that is set. Use scenario(), with the rows as they occurred in before."
        )
    if fit.retransformation is None or (logs.abs() > LARGEST_LOG).any():
        raise OrthoregError(
            f"levels=True cannot be used for {fit.names.outcome}. It needs a batch fit "
            "whose outcome is np.log, np.log1p, np.log2 or np.log10 of something, or a "
            "column of natural logs."
        )
    scale, shift = LOGS[str(_encoder(fit).outcome_transform)]
    return np.exp(scale * logs) * fit.retransformation - shift


def effect(
    fit: Fit, before: Any, after: Any, average: bool, alpha: float
) -> tuple[pd.DataFrame, list[Note]]:
    """Give θ′ times the change in the treatments, with its interval."""
    (old, index), encoder = _encode(fit, before, None, False), _encoder(fit)
    old, new = paired(fit, old, index, before, after)
    change = encoder.treatment_matrix(new) - encoder.treatment_matrix(old)
    notes, positions = beyond_range(fit, old, new), old.positions
    if average:
        if not (known := ~np.isnan(fit.effect_of(change))).any():
            raise DataError("There is no complete row to average the effect over.")
        notes += left_out(int((~known).sum()), len(index), UNKNOWN, "average")
        change = (change.T @ (known / known.sum()))[None]
        index, positions = pd.Index(["average"]), np.array([0])
    table = fit.effects.table(change, alpha).set_axis(positions)
    return table.reindex(range(len(index))).set_axis(index), notes


def left_out(count: int, total: int, why: str, what: str) -> list[Note]:
    """Warn of rows that are not in a total or an average."""
    text = f"{count:,} of {diagnose.rows(total)} are left out of the {what}: {why}."
    return [Note(text, warning=True)] if count else []


def paired(
    fit: Fit, old: Design, index: pd.Index, before: Any, after: Any
) -> tuple[Design, Design]:
    """Give `before`'s design and `after`'s, on the rows that both have complete."""
    new, other = _encode(fit, after, None, with_controls=False)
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
    encoder = _encoder(fit)
    if encoder.formula is None:
        return
    before, after, roles = _frame(before), _frame(after), encoder.roles
    for name in encoder.reads(roles.controls, roles.absorbed, roles.numeric):
        if name in before and name in after:
            a, b = before[name], after[name]
            if not (a.equals(b) or a.astype(object).equals(b.astype(object))):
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
