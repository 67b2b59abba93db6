"""Fitted fixed effects, and what they give for old and for new rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.crossfit.groups import Group, GroupFactor
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError
from orthoreg.notes import listing
from orthoreg.saved import record


@dataclass(frozen=True)
class Regressors:
    """What is projected out of one block's rows."""

    factors: tuple[Factor, ...]
    controls: Floats  # (n, s)
    weights: Floats | None = None

    @property
    def row_weights(self) -> Floats:
        """The weights, or ones."""
        return np.ones(len(self.controls)) if self.weights is None else self.weights

    def level_sums(self, values: Floats) -> Floats:
        """Multiply a column by the transpose of the effects' dummies."""
        sums = [
            np.bincount(f.codes, times_slope(f, values), len(f.levels))
            for f in self.factors
        ]
        return np.concatenate([np.empty(0), *sums])

    def spread(self, effects: Floats) -> Floats:
        """Give each row the sum of its levels' `effects`."""
        total: Any = 0.0
        for factor in self.factors:
            total += times_slope(factor, effects.take(factor.codes))
            effects = effects[len(factor.levels) :]
        return total

    def weighted(self, values: Floats) -> Floats:
        """Multiply a column by the weights."""
        return values if self.weights is None else values * self.weights


def times_slope(factor: Factor, values: Floats) -> Floats:
    """Multiply each row's value by its regressor: the factor's slope, or else one."""
    return values if factor.slope is None else values * factor.slope


@record("absorbed_effects")
@dataclass(frozen=True)
class FixedEffects:
    """The fit of c columns: a centre, an effect per level, and slopes on controls."""

    names: tuple[str, ...]
    seen: Bools  # (levels,)
    values: Floats  # (c, levels)
    centre: Floats  # (c,)
    projected: Ints  # (s,) positions among the controls
    origin: Floats  # (s,) their centre
    slopes: Floats  # (c, s)
    # The effects that the formula lacks, with their levels; see `groups`.
    groups: tuple[tuple[Group, pd.Index], ...] = ()

    def remove(self, columns: Floats, regressors: Regressors) -> Floats:
        """Subtract the fit from `columns`, in place."""
        controls = regressors.controls[:, : len(self.origin)] - self.origin
        for j, column in enumerate(columns.T):
            column -= self.centre[j]
            column -= regressors.spread(self.values[j])
            if len(self.projected):
                column -= controls @ self.slopes[j]
        return columns

    def explains(self, left: Floats, variance: Floats) -> Bools:
        """Tell of each column if the variance that is `left` is only rounding."""
        return left <= 1e-14 * variance + (1e-15 * self.centre) ** 2

    def combine(self, matrix: Floats) -> "FixedEffects":
        """Give the fit of ``matrix @ columns``."""
        values, slopes = matrix @ self.values, matrix @ self.slopes
        return replace(self, values=values, centre=matrix @ self.centre, slopes=slopes)

    def __add__(self, other: "FixedEffects") -> "FixedEffects":
        values, slopes = self.values + other.values, self.slopes + other.slopes
        centre = self.centre + other.centre
        return replace(self, values=values, centre=centre, slopes=slopes)

    def predict(self, design: Design) -> Floats:
        """Give the fit for new rows, shape (n, c)."""
        known = {f.name: f for f in (*design.categories, *design.absorbed)}
        found = {f.name: f for f in design.absorbed if isinstance(f, GroupFactor)}
        found |= {
            group.name: group.factor(levels, design)
            for group, levels in self.groups
            if group.name not in found
        }
        factors, start = [], 0
        fitted = np.zeros((design.nobs, len(self.values)), order="F")
        for factor in map((known | found).__getitem__, self.names):
            own = slice(start, start := start + len(factor.levels))
            lost = (factor.codes < 0) | ~self.seen[own][factor.codes]
            if lost.any() and not isinstance(factor, GroupFactor):
                codes = np.unique(factor.codes[lost])
                levels: Any = [factor.levels[c] if c >= 0 else "new" for c in codes]
                raise DataError(
                    f"{int(lost.sum()):,} rows have a level of {factor.name} with no "
                    f"fitted effect ({listing(levels)}): it was absent from the fit, "
                    "or its rows were dropped. Leave those rows out."
                )
            if lost.any():
                fitted[lost] -= self._smooth_part(factor, own, design)[lost]
                slope = times_slope(factor, 1.0 * ~lost)
                factor = replace(factor, codes=factor.codes * ~lost, slope=slope)
            factors.append(factor)
        regressors = Regressors(tuple(factors), design.control_columns(self.projected))
        return -self.remove(fitted, regressors)

    def _smooth_part(self, factor: Any, own: slice, design: Design) -> Floats:
        """Give what the effects of a group's levels say of values that are new."""
        (key, *others), seen = factor.group.variables, self.seen[own]
        values = self.values[:, own][:, seen].T
        if others or not isinstance(key.source, int):
            smooth = np.tile(values.mean(axis=0), (design.nobs, 1))
        else:
            smooth = _smoothed(
                factor.levels[seen].to_numpy(), values, key.values(design)
            )
        return times_slope(factor, smooth.T).T


def _smoothed(x: Floats, values: Floats, new: Floats) -> Floats:
    """Fit a constant or a broken line to sorted points by BIC, flat past them."""
    fits = []
    for count in (n for n in (1, 2, 4, 8, 16, 32) if n == 1 or 3 * n <= len(x)):
        knots = np.quantile(x, np.linspace(0, 1, count))
        old, at = (
            np.transpose([np.interp(z, knots, hat) for hat in np.eye(count)])
            for z in (x, new)
        )
        coef = np.linalg.lstsq(old, values, rcond=None)[0]
        error = np.log(((values - old @ coef) ** 2).sum(axis=0) + 1e-300).mean()
        fits.append((len(x) * error + count * np.log(len(x)), count, at @ coef))
    return min(fits)[2]
