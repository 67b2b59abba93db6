"""The evidence on whether a moment's assumptions hold in this sample."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from orthoreg._typing import Floats
from orthoreg.errors import IdentificationError
from orthoreg.inference.conditions import Estimate
from orthoreg.inference.gmm import Root, find, median
from orthoreg.inference.residuals import Residuals
from orthoreg.inference.sample import Sample
from orthoreg.linalg import inverse
from orthoreg.models.plr import probe, stein
from orthoreg.models.plr.basis import products
from orthoreg.models.plr.comparison import Candidate
from orthoreg.models.plr.dependence import Dependence, dependence
from orthoreg.models.plr.higher import HigherOrder
from orthoreg.models.plr.plan import Plan
from orthoreg.models.plr.probe import Leak, Probe
from orthoreg.models.plr.smooth import SmoothConditions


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
            root = _smooth_root(self.higher, repeat)
            measure = partial(_leaks, self.firsts[repeat].params, root, remainder=True)
            found.append(probe.examine(sample, measure, flexible=True) or Leaks())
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
        # The automatic choice measures Stein's leak later, and only if it matters.
        root = _smooth_root(higher, repeat) if plan.moment else None
        measure = partial(_routine, by, firsts[repeat].params, root)
        found = None if plan.obstacle else probe.examine(sample, measure)
        tests.append(found[0] if found else None)
        leaks.append(found[1] if found else Leaks())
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


def _routine(
    by: str | None, first: Floats, root: Root | None, gathered: Probe
) -> tuple[Dependence | None, Leaks]:
    return dependence(gathered, by), _leaks(first, root, gathered)


def _leaks(
    first: Floats, root: Root | None, gathered: Probe, remainder: bool = False
) -> Leaks:
    rows, share = gathered.rows, gathered.share
    u = rows.treatment.T
    of_first = probe.leak(gathered, inverse(u * share @ u.T)[0] @ u, first)
    if root is None:
        return Leaks(of_first)
    phi = cast(SmoothConditions, root.conditions).instruments
    of_higher = probe.leak(gathered, root.bread @ phi(rows), root.params)
    if not remainder:
        return Leaks(of_first, of_higher)
    slopes = np.array([phi(rows, order) @ share for order in (2, 3)])
    left = root.bread @ probe.remainder(gathered, slopes, root.params)
    return Leaks(of_first, of_higher, left)


def _curvature(sample: Sample, root: Root) -> Curvature | None:
    shared = products(sample, 3)
    try:
        matched = [
            find(root.name, stein.conditions(shared, 2, powers), sample)
            for powers in ((2,), (2, 3))
        ]
    except IdentificationError:
        return None

    def gaps(rows: Residuals) -> Floats:
        base = root.influence(rows)
        return np.hstack([other.influence(rows) - base for other in matched])

    shift = np.array([other.params - root.params for other in matched])
    return Curvature(shift, np.sqrt(np.diag(sample.cov(gaps))).reshape(shift.shape))
