"""The power moment when the noise's moments are known by design."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.errors import DataError, OrthoregError
from orthoreg.inference.gmm import Conditions, Request
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.models.plr.basis import residuals
from orthoreg.notes import listing
from orthoreg.saved import record


@record("conditions", "known")
@dataclass(frozen=True)
class KnownConditions(Conditions):
    """e·φ, with φ = u^r − μ_r − r μ_(r−1) u − level − slope·u for each treatment.

    The level and the slope stand in for a μ_r or μ_(r−1) that was not given.
    """

    r: int
    top: tuple[float | str, ...]  # μ_r: a number, or the key of a column
    lower: tuple[float | str, ...]  # μ_(r−1)
    level: Floats
    slope: Floats
    # How the scores of φ·(v, u) load on φ and on φ′, each (k, 1 + k).
    on_value: Floats
    on_slope: Floats
    mean: Floats  # of φ_j·(v, u), (k, 1 + k)

    def values(self, rows: Residuals, params: Floats) -> Floats:
        return (self._phi(rows)[0] * rows.error(params)).T

    def scores(self, rows: Residuals, params: Floats) -> Floats:
        phi, derivative = self._phi(rows)
        contrast = np.append(1.0, -params)[:, None]
        error = rows.error(params) - self.on_value @ contrast
        return (phi * error - derivative * (self.on_slope @ contrast)).T

    def linear(self) -> tuple[Floats, Floats]:
        return self.mean[:, 0], self.mean[:, 1:]

    def fitted(self, sample: Sample, level: bool, slope: bool) -> "KnownConditions":
        """Estimate the level, so that φ has mean zero, or the slope, so φ′ has."""
        k = len(self.top)

        def products(rows: Residuals) -> Floats:
            both = np.vstack([np.ones(len(rows.outcome)), residuals(rows)])
            left = np.vstack([*self._phi(rows), both[:1], both[2:]])
            return left @ rows.weighted(both.T)

        mean = sample.total(products) / sample.weight
        phi, derivative, one, u = np.split(mean, [k, 2 * k, 2 * k + 1])
        tilt = derivative[:, :1] * slope
        shift = (phi[:, :1] - tilt * u[:, :1]) * level
        on_value = np.repeat(one[:, 1:], k, axis=0) * level
        return replace(
            self,
            level=self.level + shift[:, 0],
            slope=self.slope + tilt[:, 0],
            on_value=on_value,
            on_slope=(u[:, 1:] - on_value * u[:, :1]) * slope,
            mean=(phi - shift * one - tilt * u)[:, 1:],
        )

    def _phi(self, rows: Residuals) -> tuple[Floats, Floats]:
        """Give φ and φ′, each (k, n)."""
        u = rows.treatment.T
        top, lower = (
            np.array([_per_row(value, rows) for value in values])
            for values in (self.top, self.lower)
        )
        power, tilt = u ** (self.r - 1), self.r * lower + self.slope[:, None]
        return (power - tilt) * u - top - self.level[:, None], self.r * power - tilt


def check(r: int, moments: Any) -> None:
    """Refuse known moments that cannot be what they claim."""
    if not isinstance(moments, Mapping) or not all(
        isinstance(j, int | np.integer) and j >= 1 for j in moments
    ):
        raise OrthoregError(
            "noise_moments maps each power j to the mean of the noise's j-th power, "
            "as in {2: 1.0, 3: -2.4}."
        )
    if r not in moments and r - 1 not in moments:
        raise OrthoregError(
            f"Power({r}) reads the noise's moments {r - 1} and {r}, and noise_moments "
            "has neither. Give them, or leave it out to have them estimated."
        )
    for j, value in _given(r, moments):
        if isinstance(value, str):
            continue
        shape = np.asarray(value, dtype=object).shape
        number = isinstance(value, Real) and math.isfinite(value)
        if not number and len(shape) != 1:
            found = f"an array of shape {shape}" if shape else repr(value)
            raise OrthoregError(
                f"noise_moments[{j}] must be a finite number, a column's name or one "
                f"number per row, not {found}. For several treatments, map each one's "
                "name to such a value."
            )
        if number and j % 2 == 0 and float(value) <= 0:
            raise OrthoregError(
                f"noise_moments[{j}] is {value}, but an even moment is positive."
            )
    mean, square = moments.get(1), moments.get(2)
    if (
        isinstance(mean, Real)
        and isinstance(square, Real)
        and float(mean) ** 2 > 0.01 * float(square)
    ):
        raise OrthoregError(
            f"noise_moments[1] is {mean}, but the first stage takes the noise's mean "
            "out. Give the moments about the mean."
        )


def check_names(r: int, moments: Mapping[int, Any], names: tuple[str, ...]) -> None:
    """Refuse moments given by treatment that do not name each treatment."""
    for j in (r - 1, r):
        if isinstance(value := moments.get(j), Mapping) and set(value) != set(names):
            raise OrthoregError(
                f"noise_moments[{j}] names {listing(list(value))}, but the treatments "
                f"are {listing(names)}."
            )


def requests(r: int, moments: Mapping[int, Any]) -> tuple[Request, ...]:
    """List the moments that are given per row."""
    keys = ((_source(j, value), value) for j, value in _given(r, moments))
    return tuple(Request(key, value) for key, value in keys if isinstance(key, str))


def bind(r: int, moments: Mapping[int, Any], sample: Sample) -> KnownConditions:
    """Bind the given moments to a sample, and estimate one that is absent."""
    names = sample.names.treatments

    def sources(j: int) -> tuple[float | str, ...]:
        value = moments.get(j, 0.0)
        if isinstance(value, Mapping):
            return tuple(_source(j, value[name]) for name in names)
        return (_source(j, value),) * len(names)

    for key in sources(r - r % 2):
        if isinstance(key, str) and (count := sample.total(partial(_negative, key))):
            raise DataError(
                f"{key} is negative in {count:,} rows, but an even moment cannot be."
            )
    zero = np.zeros(len(names))
    given = KnownConditions(r, sources(r), sources(r - 1), *[zero] * 5)
    return given.fitted(sample, r not in moments, r > 2 and r - 1 not in moments)


def even_moment(conditions: KnownConditions, sample: Sample) -> tuple[Floats, ...]:
    """Give the even moment as given and as found, and their difference's error."""
    j = conditions.r - conditions.r % 2
    sources = conditions.top if j == conditions.r else conditions.lower

    def both(rows: Residuals) -> Floats:
        given = [_per_row(source, rows) for source in sources]
        return np.column_stack([*given, rows.treatment**j])

    given, found = np.split(sample.mean(both), 2)
    variance = sample.cov(
        lambda rows: np.subtract(*np.split(both(rows), 2, axis=1)) - (given - found)
    )
    return given, found, np.sqrt(np.diag(variance))


def _negative(key: str, rows: Residuals) -> Any:
    return (rows.columns[key] < 0).sum()


def _given(r: int, moments: Mapping[int, Any]) -> list[tuple[int, Any]]:
    return [
        (j, value)
        for j, entry in moments.items()
        if j in (r - 1, r)
        for value in (entry.values() if isinstance(entry, Mapping) else [entry])
    ]


def _source(j: int, value: Any) -> float | str:
    if isinstance(value, str):
        return f"noise_moments[{j}] ({value})"
    if np.ndim(value) == 0:
        return float(value)
    try:
        data = np.asarray(value, dtype=float).tobytes()
    except (TypeError, ValueError) as error:
        raise OrthoregError(f"noise_moments[{j}] must hold numbers.") from error
    # Different values need different keys, also across combined moments.
    return f"noise_moments[{j}] (values {hashlib.sha256(data).hexdigest()[:8]})"


def _per_row(source: float | str, rows: Residuals) -> Floats:
    if isinstance(source, str):
        return rows.columns[source]
    return np.full(len(rows.outcome), source)
