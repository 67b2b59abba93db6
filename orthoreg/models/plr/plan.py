"""What ``fit(moment=...)`` asks for, checked before any learner runs."""

from dataclasses import dataclass
from typing import Any

from orthoreg.design import Names
from orthoreg.errors import OrthoregError
from orthoreg.inference.conditions import Moment, Request
from orthoreg.models.plr import known
from orthoreg.models.plr.custom import Combined, Custom
from orthoreg.models.plr.first import First
from orthoreg.models.plr.higher import Power, Stein
from orthoreg.notes import listing

NAMED: dict[str, Moment] = {
    "first": First(),
    "skewness": Power(2),
    "kurtosis": Power(3),
    "stein": Stein(),
}

# A higher-order moment's work grows with the square of the number of treatments.
MAX_COMPARED, MAX_TREATMENTS = 20, 200


@dataclass(frozen=True)
class Plan:
    """The moment to solve, and those to set beside it."""

    moment: Moment | None  # None is the automatic choice
    members: tuple[Moment, ...]  # the moment, or those that it combines
    compared: tuple[Moment, ...]  # every row of the comparison but first order's
    inapplicable_reason: str | None  # why no higher-order moment applies
    requests: tuple[Request, ...]
    wants_probe: bool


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
        not reason and bool(compared),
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
