"""The first-order moment, with or without instruments."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.design import Names
from orthoreg.errors import DataError
from orthoreg.inference.conditions import Conditions, Moment
from orthoreg.inference.covariance import pair, sum_by, sums_by
from orthoreg.inference.residuals import Residuals
from orthoreg.inference.sample import Sample
from orthoreg.inference.strength import cross_products
from orthoreg.linalg import inverse
from orthoreg.saved import record

_MAX_EXPONENT = 140


class First(Moment):
    """The partialling-out moment, E[(v − θ′u) z] = 0.

    z is the instruments' residual, or u itself without instruments. It assumes
    that the product of the first stages' errors is small beside the standard
    error (Chernozhukov et al. 2018).
    """

    name = "first"

    def bind(self, sample: Sample) -> Conditions:
        """Take the residuals' cross-products."""
        mean, k = cross_products(sample), len(sample.names.treatments)
        _check_units(sample.names, np.diag(mean))
        z = slice(1 + k if sample.names.instruments else 1, None)
        return _FirstConditions(mean[z, 0], mean[z, 1 : 1 + k], mean[z, z])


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

    def leverage(
        self, rows: Residuals, params: Floats, bread: Floats, steps: Floats
    ) -> Floats:
        return _instrument(rows).dot(bread.T) * rows.treatment

    def cluster_losses(self, sample: Sample) -> Callable[[Floats], Floats]:
        """Allow for the change in the absorbed effects, or else in the constant.

        Without a cluster, the other rows of a level are demeaned again. That takes
        (Σz)(Σe) / (their weight) more from the scores, summing over the cluster's rows.
        """
        k, plain = self.zu.shape[1], super().cluster_losses(sample)

        def columns(rows: Residuals) -> Floats:
            parts = np.ones(len(rows.outcome)), rows.outcome, rows.treatment
            return rows.weighted(np.column_stack([*parts, _instrument(rows)]))

        def cells(rows: Residuals) -> list[Ints]:
            ways = (0 * rows.clusters[0], *rows.absorbed)
            return [pair(rows.clusters[0], levels) for levels in ways]

        crossing = []
        for codes, sums in sums_by(sample.blocks, columns, cells):
            cluster, level = np.divmod(codes, 2**32)
            rest = np.bincount(level, sums[:, 0])[level] - sums[:, 0]
            if (shared := np.bincount(level)[level] > 1).any():  # or else it is nested
                shift = sums[:, 2 + k :] / np.where(shared, rest, np.inf)[:, None]
                crossing.append((cluster, sums[:, 1 : 2 + k], shift))

        def losses(params: Floats) -> Floats:
            return plain(params) + sum(
                sum_by(cluster, shift * (sums @ np.append(1.0, -params))[:, None])[1]
                for cluster, sums, shift in crossing[1:] or crossing
            )

        return losses

    def start_weights(self) -> Floats:
        return inverse(self.zz)[0]  # two-stage least squares


def _check_units(names: Names, squares: Floats) -> None:
    """Refuse residuals whose products and ratios have no variance in floating point."""
    with np.errstate(divide="ignore"):
        powers = np.where(squares == 0, 0.0, np.log10(squares) / 2)
    sizes = np.abs(powers)
    if not sizes[0] + sizes[1:].max() <= _MAX_EXPONENT:
        j = int(np.argmax(sizes))
        raise DataError(
            f"{names.targets[j]} varies on a scale of about 1e{powers[j]:+.0f}, so "
            "variances would overflow or vanish. Change its units."
        )


def _instrument(rows: Residuals) -> Floats:
    return rows.instrument if rows.instrument.shape[1] else rows.treatment
