"""The evidence on whether a moment's assumptions hold in this sample."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, cast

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
from orthoreg.residuals import Rows, Sample


@dataclass(frozen=True)
class Curvature:
    """How far Stein's estimate moves if it weighs a curved response as first order.

    The rows are for a quadratic response and for a cubic one; each field is (2, k).
    """

    shift: Floats
    std_err: Floats


@dataclass(frozen=True)
class Leaks:
    """The bias that shows against the controls; None where it cannot be measured."""

    first: Leak | None = None
    higher: Leak | None = None  # of the moment asked for, or else of Stein's
    remainder: Floats | None = None  # the same, predicted by `probe.remainder`


@dataclass(frozen=True)
class Evidence:
    """All that the choice rests on, as medians over repeats."""

    samples: Sequence[Sample]
    firsts: Sequence[Estimate]
    candidates: dict[str, Candidate]
    higher: Candidate | None  # the moment asked for, or else Stein's
    dependence: Dependence | None
    leaks: Leaks

    @property
    def narrow(self) -> bool:
        """Whether the probe has so few controls that `flexible` costs little."""
        if (probed := self.samples[0].probe) is None:
            return False
        return probed.blocks.reduce(probe.width, max) <= probe.MAX_PAIRED

    # The rest takes further passes over the rows, and few choices turn on it.

    @cached_property
    def flexible(self) -> Leaks:
        """The leaks against more functions of the controls."""
        found = []
        for repeat, sample in enumerate(self.samples):
            gathered = probe.gather(sample, flexible=True)
            root = _smooth_root(self.higher, repeat)
            leaks = _leaks(gathered, self.firsts[repeat], root)
            if gathered is not None and root is not None:
                leaks = replace(leaks, remainder=_remainder(gathered, root))
            found.append(leaks)
        return _median(found)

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
    tests, leaks = [], []
    for repeat, sample in enumerate(samples):
        gathered = probe.gather(sample) if plan.wants_probe else None
        tests.append(None if gathered is None else dependence(gathered, by))
        # The automatic choice measures Stein's leak later, and only if it matters.
        root = _smooth_root(higher, repeat) if plan.moment else None
        leaks.append(_leaks(gathered, firsts[repeat], root))
    return Evidence(samples, firsts, candidates, higher, _median(tests), _median(leaks))


def _median(values: Sequence[Any]) -> Any:
    """Take medians field by field; give None where any repeat has nothing."""
    if any(value is None for value in values):
        return None
    if not is_dataclass(kind := type(values[0])):
        return median(values)
    return kind(*(_median([getattr(v, f.name) for v in values]) for f in fields(kind)))


def _smooth_root(candidate: Candidate | None, repeat: int) -> Root | None:
    if candidate is None or not (candidate.trials and candidate.identified):
        return None
    root = candidate.trials[repeat].root
    return root if isinstance(root.conditions, SmoothConditions) else None


def _leaks(gathered: Probe | None, first: Estimate, root: Root | None) -> Leaks:
    if gathered is None:
        return Leaks()
    u = gathered.rows.treatment.T
    phi = inverse(u * gathered.share @ u.T)[0] @ u
    of_first = probe.leak(gathered, phi, first.params)
    if root is None:
        return Leaks(of_first)
    phi = root.bread @ cast(SmoothConditions, root.conditions).instruments(
        gathered.rows
    )
    return Leaks(of_first, probe.leak(gathered, phi, root.params))


def _remainder(gathered: Probe, root: Root) -> Floats:
    phi = cast(SmoothConditions, root.conditions).instruments
    slopes = np.array([phi(gathered.rows, order) @ gathered.share for order in (2, 3)])
    return root.bread @ probe.remainder(gathered, slopes, root.params)


def _curvature(sample: Sample, root: Root) -> Curvature | None:
    shared = products(sample, 3)
    try:
        matched = [
            find(root.name, stein.conditions(shared, 2, powers), sample)
            for powers in ((2,), (2, 3))
        ]
    except IdentificationError:
        return None

    def gaps(rows: Rows) -> Floats:
        base = root.influence(rows)
        return np.hstack([other.influence(rows) - base for other in matched])

    shift = np.array([other.params - root.params for other in matched])
    return Curvature(shift, np.sqrt(np.diag(sample.cov(gaps))).reshape(shift.shape))
