"""The evidence on whether a moment's assumptions hold in this sample."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.errors import IdentificationError
from orthoreg.linalg import inverse
from orthoreg.moments import probe, stein
from orthoreg.moments.base import Estimate
from orthoreg.moments.basis import products
from orthoreg.moments.comparison import Candidate, median
from orthoreg.moments.dependence import Dependence, dependence
from orthoreg.moments.higher import HigherOrder
from orthoreg.moments.plan import Plan
from orthoreg.moments.probe import Leak, Probe
from orthoreg.moments.smooth import SmoothConditions
from orthoreg.moments.solve import Root, find
from orthoreg.residuals import Sample


@dataclass(frozen=True)
class Curvature:
    """How far Stein's estimate moves if it weighs a curved response as first order.

    The rows are for a quadratic response and for a cubic one; each field is (2, k).
    """

    shift: Floats
    std_err: Floats


@dataclass(frozen=True)
class Evidence:
    """All that the choice rests on, as medians over repeats."""

    samples: Sequence[Sample]
    firsts: Sequence[Estimate]
    candidates: dict[str, Candidate]
    dependence: Dependence | None
    first_leak: Leak | None
    higher_leak: Leak | None  # of the moment asked for, or else of Stein's

    # The rest takes further passes over the rows, and few choices turn on it.

    @cached_property
    def flexible_leak(self) -> Leak | None:
        """First order's leak, against more functions of the controls."""
        probes = (probe.gather(sample, flexible=True) for sample in self.samples)
        return _median(list(map(_first_leak, probes, self.firsts)))

    @cached_property
    def curvature(self) -> Curvature | None:
        """Whether a curved response could explain Stein's gap to first order."""
        roots = (trial.root for trial in self.candidates["stein"].trials)
        return _median(list(map(_curvature, self.samples, roots)))


def collect(
    plan: Plan,
    samples: Sequence[Sample],
    firsts: Sequence[Estimate],
    candidates: dict[str, Candidate],
) -> Evidence:
    """Run the checks that every fit gets."""
    # What by= allows for is not held against it, if every member allows for it.
    keys = {member.key for member in plan.members if isinstance(member, HigherOrder)}
    by = keys.pop() if len(keys) == 1 else None
    higher = candidates.get("stein" if plan.moment is None else plan.moment.name)
    tests, first_leaks, higher_leaks = [], [], []
    for repeat, sample in enumerate(samples if plan.wants_probe else ()):
        if (gathered := probe.gather(sample)) is None:
            continue
        tests.append(dependence(gathered, by))
        first_leaks.append(_first_leak(gathered, firsts[repeat]))
        if higher is not None and higher.trials and higher.identified:
            higher_leaks.append(_higher_leak(gathered, higher.trials[repeat].root))
    found = map(_median, (tests, first_leaks, higher_leaks))
    return Evidence(samples, firsts, candidates, *found)


def _median(records: Sequence[Any]) -> Any:
    """Take the median of each field; give None if any repeat has nothing."""
    if not records or any(record is None for record in records):
        return None
    names = [field.name for field in fields(records[0])]
    return type(records[0])(*(median([getattr(r, n) for r in records]) for n in names))


def _first_leak(gathered: Probe | None, first: Estimate) -> Leak | None:
    if gathered is None:
        return None
    u = gathered.rows.treatment.T
    phi = inverse(u * gathered.share @ u.T)[0] @ u
    return probe.leak(gathered, phi, first.params)


def _higher_leak(gathered: Probe, root: Root) -> Leak | None:
    if not isinstance(root.conditions, SmoothConditions):
        return None
    phi = root.bread @ root.conditions.instruments(gathered.rows)
    return probe.leak(gathered, phi, root.params)


def _curvature(sample: Sample, root: Root) -> Curvature | None:
    shared = products(sample, 3)
    try:
        matched = [
            find(root.name, stein.conditions(shared, 2, powers), sample)
            for powers in ((2,), (2, 3))
        ]
    except IdentificationError:
        return None

    def gaps(rows: Any) -> Floats:
        base = root.influence(rows)
        return np.hstack([other.influence(rows) - base for other in matched])

    shift = np.array([other.params - root.params for other in matched])
    return Curvature(shift, np.sqrt(np.diag(sample.cov(gaps))).reshape(shift.shape))
