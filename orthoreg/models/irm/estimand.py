"""The interactive model: its correction, its solution and what it reports."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.blocks import RUN, Blocks, as_runs
from orthoreg.crossfit.checks import misfit_notes
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import CrossFit
from orthoreg.errors import OrthoregError
from orthoreg.inference.gmm import find
from orthoreg.inference.omitted import Exposure
from orthoreg.inference.projection import project
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import ScoreRows
from orthoreg.models.estimand import Repeat, Solution
from orthoreg.models.irm import arms, blocks, overlap, report
from orthoreg.models.irm.assignment import contradictions
from orthoreg.models.irm.balance import balanced
from orthoreg.models.irm.levels import Means
from orthoreg.models.irm.mean import OUTCOME, residual_fits
from orthoreg.models.irm.nuisances import DIVISORS, ArmNuisances, moved
from orthoreg.models.irm.results import AverageEffectResults
from orthoreg.notes import Note, listing
from orthoreg.results import Fit
from orthoreg.results.sections import Section


class Interactive(ArmNuisances):
    """Y = μ_A(X) + ε, where the arm A is as good as random given X; see `score`."""

    label = "IRM"
    title = "Doubly Robust Average Effects"
    results = AverageEffectResults

    def corrected(self, repeat: Repeat) -> Repeat:
        """Take the nuisances in sample, and balance each arm to the population.

        A known propensity leaves no bias to remove. Only lines are then fitted on all
        rows, which is Lin's (2013) regression.
        """
        fit, refit = repeat.fit, repeat.fit.fitted[OUTCOME].refit
        if refit is None:
            return repeat
        designs = fit.data.blocks
        for key, one in fit.fitted.items():
            if one.refit is not None and one.refit.change is not None:
                designs = designs.map(partial(moved, key), one.refit.change)
        (_, m), floors = self._propensities(fit, [fit.data.blocks, designs])
        kept = repeat.sample.blocks.map(lambda rows: rows.columns["kept"])
        rows = designs.map(partial(self._score_rows, floors), m, kept).keep()
        sample, found = balanced(self.weighting, repeat.sample, rows, refit)
        rows = rows.map(partial(replace, scores=()))
        return replace(repeat, sample=sample, correction=found, in_sample=rows)

    def is_steady(self, fit: CrossFit) -> bool:
        """Ask every learner."""
        return all(one.refit and one.refit.steady for one in fit.fitted.values())

    def solve(self, samples: Sequence[Sample], misfit: bool) -> Solution:
        """Solve the score, a run of rows at a time."""
        runs = [replace(x, blocks=self._runs(x.blocks, x)) for x in samples]
        return super().solve(runs, misfit)

    def _runs(self, rows: Blocks[Any], sample: Sample) -> Blocks[Any]:
        nobs = sample.blocks.reduce(lambda x: len(x.columns["arm"]))
        return as_runs(rows, nobs, max((RUN, *sample.covariance.n_clusters)))

    @property
    def n_residuals(self) -> int:
        """Count the arms after the first."""
        return self.size - 1

    def residuals(
        self, repeat: Repeat, only: int | None = None
    ) -> tuple[Blocks[Floats], Floats]:
        """Give the arms less their propensities, and the outcome's residual."""
        sample = repeat.sample
        params = find("first", self.moment.bind(sample), sample).params
        values = np.arange(self.size) if only is None else np.eye(self.size)[1 + only]

        def columns(rows: ScoreRows) -> Floats:
            arm, m, e = (rows.columns[x] for x in ("arm", "unclipped", "residuals"))
            u = (values[arm] - m @ values) * rows.columns.get("compared", 1.0)
            if e.shape[1] > 1:  # net of the uptake's own residual
                e = e[:, :1] - e[:, 1:] * (rows.columns["basis"] @ params)[:, None]
            return np.c_[
                u, e, np.ones(len(u)) if rows.weights is None else rows.weights
            ]

        return sample.blocks.map(columns), params

    def exposure(self, sample: Sample) -> Exposure:
        """Refuse a benchmark that could only show no confounding."""
        if self.design:
            raise OrthoregError(
                "A known propensity stays the same without a control, so every "
                "benchmark would look harmless. Fit without propensity= to have one."
            )
        return super().exposure(sample)

    def misfit(self, r2: pd.Series, units: int) -> list[Note]:
        """Judge only the outcome models that the score uses, each by its own rows."""
        if self.design:  # a poor model then costs only precision
            return []
        used = range(self.size)[DIVISORS.get(self.estimand, slice(None))]
        labels, rows = self.assignment.labels, np.minimum(self.counts, units)
        judged = {f"{self.names.outcome} | {labels[a]}": rows[a] for a in used}
        if not self.calibrate:
            judged |= {x: units for x in self.assignment.labels if x in r2}
        return [
            n for x, count in judged.items() for n in misfit_notes({x: r2[x]}, count)
        ]

    def report(self, fit: Fit, solution: Solution, repeat: Repeat) -> Fit:
        """Add the estimand in words, the overlap, the means and the design's checks."""
        repeat, labels = self._in_runs(repeat), self.assignment.labels
        data, sample, weighting = repeat.fit.data, repeat.sample, self.weighting
        by_arm, histogram = overlap.by_arm(sample, weighting, labels)
        table = by_arm.frame
        if self.design and not self.design.requests and not self.clip:
            by_arm = replace(by_arm, title="")  # the arms' sizes say it all
        own = {
            "overlap": by_arm,
            "histogram": histogram,
            "balance": Section(overlap.balance(data, sample, weighting, labels)),
            "arms": vars(self.treatment),
            "means": self._means(fit, repeat),
        }
        kind = report.NAMES[self.estimand] + ", trimmed" * bool(table["trimmed"].any())
        texts = self._in_words(data) + overlap.changes(table, self.trim)
        notes = [x for x in fit.notes if not (self.design and x.kind == "uncorrected")]
        fit = replace(
            fit,
            left=tuple(("Estimand", kind) if x[0] == "Moment" else x for x in fit.left),
            sections=own | fit.sections,
            notes=(*map(Note, texts), *notes),
        )
        if self.design:
            fit = report.with_arms(fit, sample, self.counts, labels).extended(
                *contradictions(sample, labels),
                *report.variance_removed(fit, sample, weighting),
            )
        shares = overlap.unmatched(sample, self.counts, self.weights)
        if data.template.absorbed:
            drawn = self.counts / self.counts.sum()
            fit = fit.extended(*blocks.one_arm_notes(data, drawn, self.estimand))
        fit = fit.extended(
            *overlap.warning(shares, self.assignment, self.estimand),
            *arms.reference_notes(self.encoder, self.estimand),
        )
        if self.names.instruments:
            return report.with_compliance(fit, solution.estimate, sample)
        floors = overlap.floors("ate", self.counts, self.weights)
        return fit.extended(
            correction=residual_fits(fit, repeat, floors, self.estimand)
        )

    def _in_runs(self, repeat: Repeat) -> Repeat:
        """Read the rows a run at a time, unless a correction holds them whole."""
        if repeat.correction is not None:
            return repeat
        sample, data = repeat.sample, repeat.fit.data
        data = replace(data, blocks=self._runs(data.blocks, sample))
        sample = replace(sample, blocks=self._runs(sample.blocks, sample))
        return replace(repeat, fit=repeat.fit.with_data(data), sample=sample)

    def _means(self, fit: Fit, repeat: Repeat) -> Means | str:
        """Solve for the arms' means as for the effects, or say why there are none."""
        if self.names.instruments:
            return (
                "With an instrument, irm gives only the compliers' difference. For the "
                "means by assignment, fit again with the instrument in treat()."
            )
        sample, refit = self._of_means(repeat.sample), repeat.fit.fitted[OUTCOME].refit
        try:
            if repeat.in_sample is not None and refit is not None:
                rows = repeat.in_sample.map(self._scored_for_means).keep()
                sample = balanced(self._means_weighting, sample, rows, refit)[0]
            solved = project(sample)
        except OrthoregError as error:  # there are too many for a jackknife
            return f"The means have no interval: {error}"
        return self.layout.means(solved, fit.estimates)

    def _in_words(self, data: Dataset) -> list[str]:
        """Say what was estimated, on whom, and from what propensities."""
        labels, trimmed = self.treatment.labels, bool(self.trim)
        texts = [report.estimand_in_words(self.estimand, labels, trimmed)]
        if self.names.varying:
            texts[0] += " The coefficients are its least-squares fit on the modifiers."
        if self.encoder.roles.ratio:
            texts[0] += " The outcome is a ratio of two means in each arm."
        if self.design and (names := data.names.absorbed):
            texts += [
                f"Within {listing(names)}, the design's propensities are moved to each "
                "level's own shares of the arms. Levels so small that some lack an "
                "arm count as one."
            ]
        if self.names.instruments and self._mixed.sum() == 1:
            known = self._mixed.argmin()
            taken = labels[int(self.takers[known] > 0)]
            arm = self.assignment.labels[known]
            texts += [f"Compliance is one-sided: all rows with {arm} have {taken}."]
        return texts
