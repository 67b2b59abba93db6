"""The automatic choice of a moment, and the checks on an explicit one."""

from dataclasses import dataclass

from orthoreg.moments.dependence import Dependence
from orthoreg.moments.evidence import Candidate
from orthoreg.moments.plan import Plan
from orthoreg.notes import Note
from orthoreg.residuals import Sample


@dataclass(frozen=True)
class Evidence:
    """All that the choice rests on."""

    sample: Sample
    candidates: dict[str, Candidate]
    dependence: Dependence | None


def decide(plan: Plan, evidence: Evidence) -> tuple[str, tuple[Note, ...]]:
    """Name the moment to report, and say why."""
    if plan.moment is None:
        return "first", (Note("The first-order moment is used."),)
    name = plan.moment.name
    if evidence.candidates[name].identified:
        return name, ()
    return name, (Note(f"The {name} moment is not identified.", warning=True),)


def alternative(plan: Plan, evidence: Evidence, used: str) -> str | None:
    """Name the identified higher-order moment to show beside first order."""
    names = [used, "stein", "skewness", "kurtosis"]
    higher = {moment.name for moment in plan.compared if moment.higher_order}
    found = evidence.candidates
    return next(
        (n for n in names if n in higher and n in found and found[n].identified), None
    )
