"""The partially linear model: its choice of moments and its diagnostics."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from orthoreg._typing import Ints
from orthoreg.blocks import InMemory, concatenate
from orthoreg.crossfit.checks import Findings, variation_notes
from orthoreg.crossfit.engine import VARIABLES, CrossFit
from orthoreg.design import Design
from orthoreg.errors import FormulaError
from orthoreg.inference import normality, strength
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.learners.base import in_subsample
from orthoreg.models import correction
from orthoreg.models.estimand import Estimand, Repeat, Solution, sample_of, sampling
from orthoreg.models.irm import arms
from orthoreg.models.learn import Learn
from orthoreg.models.plr.estimation import estimate
from orthoreg.models.plr.moments import First
from orthoreg.models.plr.plan import Plan, resolve
from orthoreg.models.plr.score import score
from orthoreg.notes import Note
from orthoreg.results import Fit, OrthoResults, sections, support
from orthoreg.results.prediction import retransformation

# The tests against the controls need no more rows than this to size up what matters.
DIAGNOSTIC_ROWS = 20_000
_FULL_WIDTH = 20  # with more controls, they take fewer rows
_MAX_CONTROLS = 50
_RUN = 50  # rows are picked in runs, which keep serial dependence


def diagnostic_rows(block: Design, share: float) -> Ints:
    """Pick a `share` of a block's rows, to test the residuals on."""
    runs = block.ranks // _RUN if block.frequencies is None else block.ranks
    return np.flatnonzero(in_subsample(runs, share))


class PartiallyLinear(Estimand):
    """Y = θ′T + f(X) + ε, by regressing residuals on residuals; see `score`."""

    label = "OrthoGMM"
    results = OrthoResults
    score = staticmethod(score)
    markers = frozenset({"absorb", "instrument", "offset"})
    moment = First()
    plan: Plan

    def with_moment(self, moment: Any) -> Self:
        """Plan the moments to solve and to compare."""
        planned = copy.copy(self)
        planned.plan = resolve(moment, self.names)
        planned.requests = planned.plan.requests
        return planned

    def score_rows(self, block: Design) -> Residuals:
        """Keep v, u and z apart, for the moments of higher order."""
        found = score(block, Learn(block))
        return Residuals(
            found.b,
            found.regressors,
            found.basis[:, : len(self.names.instruments)],
            columns={r.key: block.columns[r.key] for r in self.requests},
            absorbed=tuple(f.codes for f in block.absorbed if f.slope is None),
            **sampling(block),
        )

    def sample(self, fit: CrossFit, findings: Findings) -> Sample:
        """Add some rows with the strongest controls, to test the residuals against."""
        if not self.plan.wants_subsample:
            return super().sample(fit, findings)
        data = fit.data
        count = min(_MAX_CONTROLS, max(data.nobs // 20, 1))
        width = np.clip(len(self.names.controls), _FULL_WIDTH, _MAX_CONTROLS)
        share = DIAGNOSTIC_ROWS * _FULL_WIDTH / width / data.nobs
        columns = np.sort(findings.strongest[:count])
        both = data.blocks.map(partial(self._with_subsample, columns, share)).keep()
        rows = both.reduce(lambda pair: pair[1], concatenate)
        subsample = sample_of(InMemory(rows), data.names, [len(rows.outcome)])
        whole = sample_of(both.map(lambda pair: pair[0]), data.names, data.sizes)
        return replace(whole, diagnostic_subsample=subsample)

    def _with_subsample(
        self, columns: Ints, share: float, block: Design
    ) -> tuple[Residuals, Residuals]:
        rows, picked = self.score_rows(block), diagnostic_rows(block, share)
        some = rows.take(picked)
        return rows, replace(
            some,
            # A sample of counted rows is as noisy as if each were one observation.
            frequencies=some.frequencies if share >= 1 else None,
            controls=block.control_columns(columns, rows=picked),
        )

    def corrected(self, repeat: Repeat) -> Repeat:
        """Correct the first-order score, if the learner offers the means."""
        if (refit := repeat.fit.fitted[VARIABLES].refit) is None:
            return repeat
        sample, found = correction.partially_linear(repeat.sample, refit)
        return replace(repeat, sample=sample, correction=found)

    def is_steady(self, fit: CrossFit) -> bool:
        """Ask the learner. Moments of higher order read out-of-fold residuals."""
        refit, first = fit.fitted[VARIABLES].refit, isinstance(self.plan.moment, First)
        return first and refit is not None and refit.steady

    def solve(self, samples: Sequence[Sample], misfit: bool) -> Solution:
        """Solve the plan's moments, and choose or check one."""
        return estimate(self.plan, samples, misfit)

    def report(self, fit: Fit, solution: Solution, repeat: Repeat) -> Fit:
        """Add the instruments' strength and the residuals' Gaussianity."""
        sample, params = repeat.sample, fit.params
        fit, products = (
            support.with_residuals(fit, sample),
            strength.cross_products(sample),
        )
        # Where the controls determine a treatment, it has no chance to weigh by.
        determined = any(note.kind == "determined_treatment" for note in fit.notes)
        fit = fit.extended(
            *([] if determined else self._weighting(repeat, solution.name)),
            *variation_notes(sample.names, repeat.findings, np.diag(products)),
        )
        if sample.names.instruments:
            table = strength.instrument_strength(sample, products)
            fit = fit.extended(
                *strength.weak_instruments(table),
                *strength.many_instruments(table, products, fit.effects.std_err),
                *strength.invalid_instruments(fit.j_statistic, fit.j_df),
                instruments=sections.instruments(table),
            )
        shapes = normality.test_residuals(sample, params)
        fit = fit.extended(
            normality.explain(shapes), gaussianity=sections.gaussianity(shapes)
        )
        return replace(
            fit, retransformation=retransformation(sample, params, self.encoder)
        )

    def _weighting(self, repeat: Repeat, moment: str) -> list[Note]:
        """Say which mean of a two-valued treatment's effects first order gives."""
        sample, absorbed = repeat.sample, repeat.fit.data.names.absorbed
        discrete, roles = np.array(sample.names.discrete, bool), self.encoder.roles
        if moment != "first" or not discrete.any() or self.names.instruments:
            return []
        text = (
            f"The first-order moment is used, and {sample.named(discrete)} takes two "
            "values. So the estimate is the mean effect weighted by m(1 - m), where m "
            "is the chance of treatment given the controls."
        )
        if len(roles.treatments) == 1 and not (absorbed or roles.offsets):
            with suppress(FormulaError):
                arms.check_formula(self.encoder)
                text += " For the average effect, use irm() in place of plr()."
        return [Note(text)]
