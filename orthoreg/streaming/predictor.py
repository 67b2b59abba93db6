"""What a stream's results keep of its nuisances, to predict with."""

from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats
from orthoreg.design import Design
from orthoreg.errors import DataError
from orthoreg.notes import listing
from orthoreg.saved import Foreign, record
from orthoreg.streaming import learner, ridge
from orthoreg.streaming.basis import StreamBasis
from orthoreg.streaming.batch import batch_of
from orthoreg.streaming.sieve import Sieve
from orthoreg.streaming.state import State


@record("stream_predictor")
@dataclass(frozen=True)
class StreamPredictor:
    """The index at x = γ, then each γ, as intercepts + coefficients′φ.

    φ is the basis, or the predictions of a user's `models`.
    """

    controls: tuple[str, ...]
    basis: StreamBasis
    intercepts: Floats
    coefficients: Floats
    models: Foreign | None = None

    def predict(self, design: Design) -> Floats:
        """Give a column for each nuisance, in the data's own units."""
        pieces = np.array_split(np.arange(design.nobs), 1 + design.nobs // 8192)
        values = np.vstack([self._combined(design.take(rows)) for rows in pieces])
        return self.intercepts + values

    def _combined(self, design: Design) -> Floats:
        basis, controls = self.basis, batch_of(design, self.controls).controls
        if self.models is not None:
            return learner.outputs(basis, self.models, controls) @ self.coefficients
        if len(unseen := np.flatnonzero(basis.unseen(controls).any(axis=0))):
            raise DataError(
                f"{listing([self.controls[j] for j in unseen])} did not vary in the "
                "rows that the stream's current fit comes from, so its effect is "
                "unknown. Leave out the rows that have it."
            )
        return ridge.combine(self.coefficients, basis.expand(controls)).T


def predictor_of(controls: tuple[str, ...], state: State) -> StreamPredictor:
    """Give the nuisances as last fitted."""
    fit, k = state.nuisance, len(state.theta)
    # From (γ, profile) in standard units to (profile, γ) in the data's.
    units = np.roll(np.diag(np.append(state.scale, 1.0)), 1, axis=1)
    origin = np.append(0.0, state.center)
    if isinstance(fit, Sieve):
        origin[0] = fit.intercept
        return StreamPredictor(controls, fit.basis, origin, fit.coefficients @ units)
    units[:k, 0] = fit.theta  # the last model is of g, and the profile is g + θ′γ
    origin, coefficients = origin + fit.center @ units, fit.scale[:, None] * units
    return StreamPredictor(controls, fit.basis, origin, coefficients, fit.models)
