"""The first-order moment, with or without instruments."""

from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats
from orthoreg.inference.conditions import Conditions, Moment
from orthoreg.inference.residuals import Residuals
from orthoreg.inference.sample import Sample
from orthoreg.linalg import inverse
from orthoreg.saved import record


class First(Moment):
    """The partialling-out moment, E[(v − θ′u) z] = 0.

    z is the instruments' residual, or u itself without instruments. It assumes
    that the product of the first stages' errors is small beside the standard
    error (Chernozhukov et al. 2018).
    """

    name = "first"

    def bind(self, sample: Sample) -> Conditions:
        """Take the residuals' cross-products."""

        def products(rows: Residuals) -> Floats:
            columns = np.column_stack([rows.outcome, rows.treatment, rows.instrument])
            return rows.weighted(_instrument(rows)).T @ columns

        mean = sample.total(products) / sample.weight
        n_params = len(sample.names.treatments)
        return _FirstConditions(
            mean[:, 0], mean[:, 1 : 1 + n_params], mean[:, -len(mean) :]
        )


@record("first_conditions")
@dataclass(frozen=True)
class _FirstConditions(Conditions):
    zv: Floats
    zu: Floats
    zz: Floats

    def values(self, rows: Residuals, params: Floats) -> Floats:
        return rows.error(params)[:, None] * _instrument(rows)

    def linear(self) -> tuple[Floats, Floats]:
        return self.zv, self.zu

    def start_weights(self) -> Floats:
        return inverse(self.zz)[0]  # two-stage least squares


def _instrument(rows: Residuals) -> Floats:
    return rows.instrument if rows.instrument.shape[1] else rows.treatment
