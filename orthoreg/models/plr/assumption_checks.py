"""Checks of what a higher-order moment assumes. A failed one gives its reason."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from orthoreg._typing import Floats
from orthoreg.errors import IdentificationError
from orthoreg.inference.gmm import Estimate, Root, find
from orthoreg.inference.repeats import median
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.linalg import inverse
from orthoreg.models.plr import basis, diagnostics
from orthoreg.models.plr.comparison import MomentEstimate, Trial
from orthoreg.models.plr.diagnostics import EstimatedBias, Regression, on_subsample
from orthoreg.models.plr.moments import HigherOrder
from orthoreg.models.plr.plan import Plan
from orthoreg.notes import amount

CLEAR = 0.001  # the level of tests whose rejection rules a moment out
# First-stage error alone makes u² vary with the controls by up to about 0.2 while
# higher order still repairs it; by 0.35, higher order can be badly biased.
_LARGE_EFFECT = 0.25
_MIN_ROWS, _MIN_CLUSTERS = 200, 20


@dataclass(frozen=True)
class Biases:
    """The biases that the controls reveal; None where one cannot be measured."""

    first: EstimatedBias | None = None
    higher: EstimatedBias | None = None  # of the moment asked for, or else of Stein's
    remaining: Floats | None = None  # the same, by `diagnostics.remaining_bias`


class Checks:
    """The evidence on the moments, as medians over repeats."""

    def __init__(
        self,
        plan: Plan,
        samples: Sequence[Sample],
        firsts: Sequence[Estimate],
        candidates: dict[str, MomentEstimate],
        misfit: bool,
    ) -> None:
        self.samples, self.candidates, self.misfit = samples, candidates, misfit
        self.first, self.names = candidates["first"], samples[0].names
        self.named = samples[0].named
        higher = candidates.get("stein" if plan.moment is None else plan.moment.name)
        self._repeats = [
            (sample, first.params, _smooth_root(higher, repeat))
            for repeat, (sample, first) in enumerate(zip(samples, firsts, strict=True))
        ]
        # If all the moments have the same by=, the noise is tested within its groups.
        keys = {m.key for m in plan.members if isinstance(m, HigherOrder)}
        by = keys.pop() if len(keys) == 1 else None
        found = []
        for sample, params, root in self._repeats if plan.compared else ():
            # The automatic rule measures Stein's bias later, and only if it matters.
            measure = partial(_routine, by, params, root if plan.moment else None)
            found.append(on_subsample(sample, measure) or (None, Biases()))
        self.dependence: diagnostics.Dependence | None = _median([t for t, _ in found])
        self.biases: Biases = _median([biases for _, biases in found]) or Biases()

    @cached_property
    def flexible_biases(self) -> Biases:
        """The biases against more functions of the controls, by a further pass."""
        found = [
            on_subsample(sample, partial(_biases, params, root, remaining=True), True)
            for sample, params, root in self._repeats
        ]
        return _median(found) or Biases()

    @property
    def few_controls(self) -> bool:
        """Whether the subsample is so narrow that `flexible_biases` costs little."""
        if (subsample := self.samples[0].diagnostic_subsample) is None:
            return False
        width = subsample.blocks.reduce(lambda rows: np.shape(rows.controls)[1:], max)
        return width <= (diagnostics.MAX_PAIRED,)

    def poor_first_stage(self) -> str | None:
        """Check that no first stage predicts worse than the mean."""
        return "a first stage predicts worse than the mean" if self.misfit else None

    def dependent_noise(self) -> str | None:
        """Check that the noise's shape does not clearly vary with the controls."""
        if (test := self.dependence) is None:
            return None
        # One standard error is taken off the squared effect size.
        lower = test.effect_size**2 - test.error
        large = lower > np.maximum(2 * test.error, _LARGE_EFFECT**2)
        if (hit := (test.pvalue < CLEAR) & large).any():
            return (
                f"the noise in {self.named(hit)} depends on the controls (its variance "
                f"or skew varies by about {test.effect_size[hit].max():.0%})"
            )
        # Demeaning a level's T rows ties their squares together by up to about 4 / T.
        size = np.hypot(_LARGE_EFFECT, 4 * test.n_levels / self.samples[0].nobs)
        if (hit := (test.level_statistic > 4) & (test.level_effect_size > size)).any():
            return (
                f"the noise in {self.named(hit)} differs between the levels of the "
                "absorbed effects (its variance varies by about "
                f"{test.level_effect_size[hit].max():.0%})"
            )
        return None

    def short_panel(self) -> str | None:
        """Check that absorbed levels can be seen to share one law of the noise."""
        if (test := self.dependence) is not None and (
            (test.level_statistic > 4) & (test.level_effect_size > _LARGE_EFFECT)
        ).any():
            return "the absorbed levels have too few rows each to compare their noise"
        return None

    def small_sample(self) -> str | None:
        """Check that the sample is large enough for the other checks."""
        sample = self.samples[0]
        clusters = min(sample.covariance.n_clusters, default=_MIN_CLUSTERS)
        if sample.nobs < _MIN_ROWS:
            return f"{sample.nobs} rows are too few to rely on a higher-order moment"
        if clusters < _MIN_CLUSTERS:
            return f"{clusters} clusters are too few to rely on a higher-order moment"
        if self.dependence is None:
            return "there are no controls to test the treatment's noise against"
        return None

    def visible_bias(
        self, moment: MomentEstimate, bias: EstimatedBias | None
    ) -> str | None:
        """Check that the controls reveal no bias in a higher-order moment itself."""
        if bias is None or not (hit := bias.exceeds(3.3, 1.5 * moment.std_err)).any():
            return None
        return (
            f"the noise in {self.named(hit)} depends on the controls enough to bias "
            f"the {moment.name} estimate by about {amount(abs(bias.size[hit][0]), 2)}"
        )

    def curved_response(self) -> str | None:
        """Check that a curved response does not explain Stein's gap to first order."""
        stein = self.candidates["stein"]
        found = _median(list(map(_curvature, self.samples, stein.trials)))
        if found is None:
            return None
        (shift, std_err), gap = found, self.first.params - stein.params
        square, weaker = abs(shift) > np.maximum(3.3 * std_err, abs(gap) / [[4], [2]])
        # Where nothing else points at the first stage, less evidence will do. Only
        # there does a cubic response count, as skewed first-stage errors mimic one.
        test, bias = self.dependence, self.flexible_biases.first
        if test is not None and bias is not None:
            weaker |= shift[0] * np.sign(gap) > np.maximum(2 * std_err[0], abs(gap) / 2)
            weaker &= (test.pvalue > 0.01) & ~bias.exceeds(3.0, 0.0)
        if not (hit := square | weaker).any():
            return None
        return (
            f"the outcome does not look linear in {self.named(hit)}, so each moment "
            "averages its slope differently"
        )


def _median(values: Sequence[Any]) -> Any:
    """Take medians field by field; give None where any repeat has nothing."""
    if not values or any(value is None for value in values):
        return None
    if not is_dataclass(kind := type(values[0])):
        return median(values)
    return kind(*(_median([getattr(v, f.name) for v in values]) for f in fields(kind)))


def _smooth_root(candidate: MomentEstimate | None, repeat: int) -> Root | None:
    if candidate is None or not (candidate.trials and candidate.identified):
        return None
    root = candidate.trials[repeat].root
    return root if isinstance(root.conditions, basis.SmoothConditions) else None


def _routine(
    by: str | None, first: Floats, root: Root | None, data: Regression
) -> tuple[diagnostics.Dependence | None, Biases]:
    return diagnostics.dependence(data, by), _biases(first, root, data)


def _biases(
    first: Floats, root: Root | None, data: Regression, remaining: bool = False
) -> Biases:
    rows, share, u = data.rows, data.share, data.rows.treatment.T
    of_first = diagnostics.estimate_bias(data, inverse(u * share @ u.T)[0] @ u, first)
    if root is None:
        return Biases(of_first)
    phi = cast(basis.SmoothConditions, root.conditions).instruments
    of_higher = diagnostics.estimate_bias(data, root.bread @ phi(rows), root.params)
    if not remaining:
        return Biases(of_first, of_higher)
    slopes = np.array([phi(rows, order) @ share for order in (2, 3)])
    left = root.bread @ diagnostics.remaining_bias(data, slopes, root.params)
    return Biases(of_first, of_higher, left)


def _curvature(sample: Sample, stein: Trial) -> Floats | None:
    """Give how far Stein's estimate moves if it weighs a curve as first order does.

    The shifts and their errors, for a quadratic and a cubic response, are (2, 2, k).
    """
    products, root = basis.products(sample, 3), stein.root
    try:
        matched = [
            find(root.name, basis.stein_conditions(products, 2, powers), sample)
            for powers in ((2,), (2, 3))
        ]
    except IdentificationError:
        return None

    def gaps(rows: Residuals) -> Floats:
        base = root.influence(rows)
        return np.hstack([other.influence(rows) - base for other in matched])

    shift = np.array([other.params - root.params for other in matched])
    return np.array([shift, np.sqrt(np.diag(sample.cov(gaps))).reshape(shift.shape)])
