"""What ``fit(moment=...)`` asks for: a user's own moment, a list, or a name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from orthoreg._typing import Floats
from orthoreg.design import Names
from orthoreg.errors import OrthoregError
from orthoreg.inference.gmm import Conditions, Moment, Request
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.models.plr import known
from orthoreg.models.plr.basis import chunks
from orthoreg.models.plr.moments import First, Power, Stein
from orthoreg.notes import listing
from orthoreg.saved import Foreign, record

_SIGNATURE = (
    "It gets params with shape (k,), the outcome's residual with shape (n,) and the "
    "treatments' with shape (n, k), and returns shape (n,) or (n, q). For one "
    "treatment, take u[:, 0]."
)
NAMED: dict[str, Moment] = {
    "first": First(),
    "skewness": Power(2),
    "kurtosis": Power(3),
    "stein": Stein(),
}

# A higher-order moment's work grows with the square of the number of treatments.
MAX_COMPARED, MAX_TREATMENTS = 20, 200


@dataclass(frozen=True, eq=False)
class Custom(Moment):
    """A moment of your own, solved with the same cross-fitting and sandwich.

    With v and u the residuals of the outcome and of the treatments::

        E[function(θ, v, u)] = 0

    It may be nonlinear in θ. The standard errors assume that it is smooth in θ and
    orthogonal to errors in v and u, which `orthogonality_order` measures. More
    equations than treatments are combined by efficient GMM, with a J test.
    ``resid`` and ``predict`` take θ to be the treatments' effects.

    Parameters
    ----------
    function : callable
        Takes ``params`` (k,), the outcome's residual (n,) and the treatments'
        residuals (n, k), and returns (n,) or (n, q) with q ≥ k. Each row of the
        result depends on that row alone.
    name : str
        Its name in tables and in ``results.moment``.
    start : array_like, optional
        Where the search for θ begins; by default, at the first-order estimate. A
        function that is linear in θ needs no search.

    Examples
    --------
    A moment that gives outlying outcomes less say:

    >>> def bounded(params, v, u):
    ...     return np.tanh(v - u @ params)[:, None] * u
    >>> Custom(bounded, name="bounded").name
    'bounded'
    """

    function: Callable[[Floats, Floats, Floats], ArrayLike]
    name: str = "custom"
    start: ArrayLike | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise OrthoregError(f"Custom needs a function. {_SIGNATURE}")
        taken = ("auto", "first", "skewness", "kurtosis", "stein", "")
        if not isinstance(self.name, str) or self.name in taken:
            raise OrthoregError(
                f"A moment of your own needs a name of its own, not {self.name!r}."
            )
        try:
            np.asarray(self.start, dtype=float)
        except (TypeError, ValueError) as error:
            raise OrthoregError(
                f"start needs one finite number per treatment, not {self.start!r}."
            ) from error

    def bind(self, sample: Sample) -> Conditions:
        """Check the function's shape, and that it treats rows one by one."""
        k = len(sample.names.treatments)
        start = None
        if self.start is not None:
            start = np.atleast_1d(np.asarray(self.start, dtype=float))
            if start.shape != (k,) or not np.isfinite(start).all():
                raise OrthoregError(
                    f"start needs one finite number per treatment ({k}), not {start}."
                )
        both = sample.mean(lambda r: np.column_stack([r.outcome, r.treatment]) ** 2)
        size = np.sqrt(both)
        # Made-up rows of the right size, so that the check reads no data.
        trial = np.sin(np.outer(np.arange(1, 8), np.arange(1.0, k + 2))) * size
        params = 0.5 * size[0] / size[1:] if start is None else start
        with np.errstate(all="ignore"):
            try:
                many, few = (
                    _call(self.function, params, part[:, 0], part[:, 1:])
                    for part in (trial, trial[:5])
                )
            except (TypeError, ValueError, LookupError, AttributeError) as error:
                raise OrthoregError(
                    f"The moment {self.name} failed: {error}. {_SIGNATURE}"
                ) from error
        if many.ndim != 2 or len(many) != 7 or few.shape != (5, many.shape[1]):
            raise OrthoregError(
                f"The moment {self.name} gave shape {many.shape} for 7 rows. "
                + _SIGNATURE
            )
        floor = 1e-10 * np.abs(np.nan_to_num(many)).max(axis=0, initial=0.0)
        if not np.isclose(many[:5], few, atol=floor, equal_nan=True).all():
            raise OrthoregError(
                f"The moment {self.name} uses other rows than its own, as a mean or a "
                "quantile does. The standard errors would not allow for that: use "
                "known constants, or Power, Cumulant or Stein."
            )
        function = Foreign(self.function, f"moment {self.name}")
        conditions = CustomConditions(function, self.name, many.shape[1], start)
        return replace(conditions, mean=_affine(conditions, sample, size[0] / size[1:]))


@record("conditions", "custom")
@dataclass(frozen=True)
class CustomConditions(Conditions):
    """A user's function of (θ, v, u)."""

    function: Foreign
    name: str
    size: int
    begin: Floats | None
    mean: Floats | None = None  # a beside B, (q, 1 + k), if every row is linear in θ

    def values(self, rows: Residuals, params: Floats) -> Floats:
        if not len(rows.outcome):
            return np.empty((0, self.size))
        return _call(self.function.value, params, rows.outcome, rows.treatment)

    def linear(self) -> tuple[Floats, Floats] | None:
        return None if self.mean is None else (self.mean[:, 0], self.mean[:, 1:])

    def start(self) -> Floats | None:
        return self.begin


@dataclass(frozen=True)
class Combined(Moment):
    """Several moments' equations, stacked."""

    moments: Sequence[Moment]

    @property
    def name(self) -> str:
        """The members' names."""
        return " + ".join(moment.name for moment in self.moments)

    def requests(self) -> tuple[Request, ...]:
        """List what any member needs."""
        found = {r.key: r for moment in self.moments for r in moment.requests()}
        return tuple(found.values())

    def bind(self, sample: Sample) -> Conditions:
        """Bind each member."""
        return _Stacked(tuple(moment.bind(sample) for moment in self.moments))


@record("conditions", "stacked")
@dataclass(frozen=True)
class _Stacked(Conditions):
    members: tuple[Conditions, ...]

    def values(self, rows: Residuals, params: Floats) -> Floats:
        return np.hstack([member.values(rows, params) for member in self.members])

    def scores(self, rows: Residuals, params: Floats) -> Floats:
        return np.hstack([member.scores(rows, params) for member in self.members])

    def linear(self) -> tuple[Floats, Floats] | None:
        parts = [p for member in self.members if (p := member.linear()) is not None]
        if len(parts) < len(self.members):
            return None
        return np.concatenate([a for a, _ in parts]), np.vstack([b for _, b in parts])

    def start(self) -> Floats | None:
        starts = (member.start() for member in self.members)
        return next((start for start in starts if start is not None), None)


def _affine(conditions: Conditions, sample: Sample, unit: Floats) -> Floats | None:
    """Give a and B of the mean a − Bθ, if every row is linear in θ, near and far."""
    k = len(unit)
    points = np.outer([0.37, -2.1, 1e6, -1e6], np.cos(np.arange(k)))

    def measure(rows: Residuals) -> Floats:
        level = conditions.values(rows, np.zeros(k))
        slopes = np.array([level - conditions.values(rows, h) for h in np.diag(unit)])
        misfit = sum(
            abs(conditions.values(rows, x * unit) - level + np.tensordot(x, slopes, 1))
            / (1 + abs(x[0]))
            for x in points
        )
        size = abs(level) + abs(slopes).sum(axis=0)
        return rows.weighted(np.hstack([misfit, size, level, *slopes])).sum(axis=0)

    def total(rows: Residuals) -> Any:
        return sum(measure(part) for _, part in chunks(rows))

    try:
        with np.errstate(all="ignore"):
            misfit, size, *mean = sample.total(total).reshape(3 + k, -1) / sample.weight
    except (ArithmeticError, ValueError):
        return None  # some θ is outside the function's domain
    if not (misfit < 1e-12 * size).all():
        return None
    return np.transpose(mean) / np.append(1.0, unit)


def _call(
    function: Callable[..., ArrayLike], params: Floats, v: Floats, u: Floats
) -> Floats:
    # Copies, as a function that writes to its arguments would spoil the residuals.
    values = np.asarray(function(params.copy(), v.copy(), u.copy()), dtype=float)
    return values[:, None] if values.ndim == 1 else values


@dataclass(frozen=True)
class Plan:
    """The moment to solve, and those to set beside it."""

    moment: Moment | None  # None is the automatic choice
    members: tuple[Moment, ...]  # the moment, or those that it combines
    compared: tuple[Moment, ...]  # every row of the comparison but first order's
    inapplicable_reason: str | None  # why no higher-order moment applies
    requests: tuple[Request, ...]
    wants_subsample: bool


def resolve(moment: Any, names: Names) -> Plan:
    """Turn fit's `moment` into a plan, or refuse it."""
    reason = _inapplicable_reason(names)
    many = len(names.treatments) > MAX_COMPARED
    standard = [] if reason or many else [m for m in NAMED.values() if m.higher_order]
    if isinstance(moment, str) and moment == "auto":
        if many and not reason:
            reason = f"moments are compared for at most {MAX_COMPARED} treatments"
        return Plan(None, (), tuple(standard), reason, (), not names.instruments)
    given = moment if isinstance(moment, list | tuple) else [moment]
    members = tuple(_one(item) for item in given)
    labels = [member.name for member in members]
    if not members or len(set(labels)) < len(labels):
        raise OrthoregError(
            "A list of moments needs one or more, with different names; it has "
            f"{listing(labels) or 'none'}. Custom takes name=."
        )
    for member in members:
        _check(member, names, reason)
    chosen = members[0] if len(members) == 1 else Combined(members)
    compared = {m.name: m for m in (*standard, *members, chosen) if m.name != "first"}
    return Plan(
        chosen,
        members,
        tuple(compared.values()),
        reason,
        chosen.requests(),
        not names.instruments,
    )


def _one(moment: Any) -> Moment:
    if isinstance(moment, Moment):
        return moment
    if isinstance(moment, str) and moment in NAMED:
        return NAMED[moment]
    if isinstance(moment, type) and issubclass(moment, Moment):
        raise OrthoregError(f"moment= needs an instance: {moment.__name__}(...).")
    if callable(moment):
        return Custom(moment)
    raise OrthoregError(
        f'moment={moment!r} is not known. Use "auto" alone, or "first", "skewness", '
        '"kurtosis", "stein", an object from orthoreg.moments, or a list of these.'
    )


def _inapplicable_reason(names: Names) -> str | None:
    if names.instruments:
        return "with instruments the treatment's noise is not exogenous"
    if names.varying:
        return "with effects that vary, a product's noise depends on the modifier"
    return None


def _check(moment: Moment, names: Names, reason: str | None) -> None:
    if moment.higher_order and reason:
        raise OrthoregError(
            f'The moment {moment.name} does not apply: {reason}. Use moment="first".'
        )
    if moment.name != "first" and len(names.treatments) > MAX_TREATMENTS:
        raise OrthoregError(
            f"The moment {moment.name} takes at most {MAX_TREATMENTS} treatments, not "
            f'{len(names.treatments):,}. Use moment="first".'
        )
    if isinstance(moment, Custom) and names.instruments:
        raise OrthoregError(
            f"The moment {moment.name} is not given the instruments, so it would "
            'ignore them. Use moment="first", or take instrument() out.'
        )
    if isinstance(moment, Power) and moment.noise_moments is not None:
        known.check_names(moment.r, moment.noise_moments, names.treatments)
        if names.absorbed:
            raise OrthoregError(
                "Absorbing fixed effects changes the noise's moments, so the known "
                f"ones do not apply. Use Power({moment.r}), which estimates them."
            )
