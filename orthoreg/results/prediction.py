"""Predictions, and effects of a change in treatment."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference.sample import Sample
from orthoreg.notes import Note
from orthoreg.results.fit import Fit
from orthoreg.results.mean import Mean
from orthoreg.results.new_rows import encode, encoder_of, left_out, paired
from orthoreg.results.support import beyond_range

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


def predict(mean: Mean, rows: Any, controls: Any) -> tuple[pd.Series, list[Note]]:
    """Give the outcome's mean for new rows; NaN where a value is missing."""
    design, index = encode(mean.fit, rows, controls)
    values = np.full(len(index), np.nan)
    if design.nobs:
        values[design.positions] = mean(design)
    elif len(index) and mean.encoder.lags:
        text = (
            "Every prediction is NaN. lag() reads the rows that are passed, so pass "
            "the earlier periods too."
        )
        return pd.Series(values, index), [Note(text, warning=True)]
    return pd.Series(values, index), beyond_range(mean.fit, design)


def effect(
    fit: Fit, before: Any, after: Any, average: bool, alpha: float
) -> tuple[pd.DataFrame, list[Note]]:
    """Give θ′ times the change in the treatments, with its interval."""
    (old, index), encoder = encode(fit, before, with_controls=False), encoder_of(fit)
    old, new = paired(fit, old, index, before, after)
    change = encoder.treatment_matrix(new) - encoder.treatment_matrix(old)
    effects, notes = fit.effects, beyond_range(fit, old, new)
    if not average:
        table = effects.table(change, alpha).set_axis(old.positions)
        return table.reindex(range(len(index))).set_axis(index), notes
    if not (known := ~np.isnan(effects.values_of(change))).any():
        raise DataError("There is no complete row to average the effect over.")
    notes += left_out(int((~known).sum()), len(index), UNKNOWN, "average")
    mean_change = change.T @ (known / known.sum())
    return effects.table(mean_change[None], alpha).set_axis(["average"]), notes


def retransformation(sample: Sample, params: Floats, encoder: Encoder) -> float | None:
    """Give the smearing factor of Duan (1983): the mean of exp(residual)."""
    if encoder.outcome_transform not in LOGS:
        return None
    scale = LOGS[encoder.outcome_transform][0]
    with np.errstate(over="ignore"):  # the outcome may be no log at all
        factor = sample.mean(lambda rows: np.exp(scale * rows.error(params))[:, None])
    return float(factor[0]) if np.isfinite(factor[0]) else None


class Antilog(NamedTuple):
    """The inverse link of a logged outcome: smearing · exp(rate · index) − added."""

    rate: float
    added: float
    smearing: float

    @classmethod
    def of(cls, fit: Fit, index: Any, smearing: float | None) -> "Antilog":
        """Undo the fit's log, or refuse if these values of the `index` are no logs."""
        if fit.link != "identity":
            raise OrthoregError(
                "levels=True is for a logged outcome. With family=, predict() and "
                "scenario() already give the outcome's mean."
            )
        transform = encoder_of(fit).outcome_transform
        if smearing is None or transform is None or (abs(index) > LARGEST_LOG).any():
            raise OrthoregError(
                f"This fit cannot undo a log in {fit.names.outcome}. That needs a "
                "batch fit of plr whose outcome is np.log, np.log1p, np.log2 or "
                "np.log10 of something, or a column of natural logs. Fit the outcome "
                "itself, or pass levels=False to take it as it is written."
            )
        return cls(*LOGS[transform], smearing)

    def inverse(self, index: Any) -> Any:
        """Give the mean, rather than the median."""
        return self.smearing * np.exp(self.rate * index) - self.added

    def inverse_deriv(self, index: Floats) -> Floats:
        """Give the mean's derivative."""
        return self.rate * self.smearing * np.exp(self.rate * index)


def in_levels(fit: Fit, logs: pd.Series) -> pd.Series:
    """Undo the log of predictions."""
    if fit.names.instruments:
        raise OrthoregError(
            "With an instrument, levels=True has two answers: the treatment moves with "
            "the error, so the mean at a value that was observed is not the mean at "
            "one that is set. Use scenario(), with the rows as they occurred in before."
        )
    return Antilog.of(fit, logs, fit.retransformation).inverse(logs)
