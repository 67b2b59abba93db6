"""The estimand of `did`: its nuisances, its score and its report."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.crossfit.cells import constant_within
from orthoreg.crossfit.checks import Findings
from orthoreg.crossfit.engine import CrossFit
from orthoreg.design import Factor
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference.covariance import Covariance
from orthoreg.inference.gmm import Conditions, Estimate, find
from orthoreg.inference.sample import Sample
from orthoreg.models.did.aggregates import Cells, Effects, pretrend_test
from orthoreg.models.did.cohorts import Cohorts
from orthoreg.models.did.nuisances import TREND_UNITS, FirstStage, rows_of
from orthoreg.models.did.results import DidResults, with_effects
from orthoreg.models.did.score import contrast
from orthoreg.models.estimand import (
    Estimand,
    Repeat,
    ScoreColumns,
    Solution,
    nearest_repeat,
)
from orthoreg.notes import Note, listing
from orthoreg.results import Fit
from orthoreg.results.sections import Section
from orthoreg.results.tables import statistic
from orthoreg.saved import record

CONTROLS = {"not_yet": "not yet treated", "never": "never treated"}
_MAX_SHOWN = 15  # rows of a table in the summary


@record("did_scores")
@dataclass(frozen=True)
class Scores(ScoreColumns):
    """The overall effect's ``score`` for each unit, and every aggregate."""

    tables: dict[str, Effects] = field(default_factory=dict)
    unmatched: tuple[str, ...] = ()  # the cohorts without overlap


@record("did_conditions")
@dataclass(frozen=True)
class MeanScore(Conditions):
    """E[score − θ] = 0."""

    mean: float

    def values(self, rows: Scores, params: Floats) -> Floats:
        """Give a row per unit."""
        return rows.columns["score"][:, None] - params

    def linear(self) -> tuple[Floats, Floats]:
        """Give the mean score, and a slope of 1."""
        return np.array([self.mean]), np.ones((1, 1))


class Staggered(Estimand):
    """ATT(g, t) = E[Y_t − Y_t(0) | adoption in g], and its means.

    Its rows are the units. It serves pandas frames only, and so may hold the panel.
    """

    label = "DidGMM"
    title = "Difference in Differences Results"
    markers = frozenset()
    results = DidResults
    clustered = True
    # Set for each fit.
    cohorts: Cohorts
    learns: bool  # there are controls, and enough units for a learner
    correction: str | None  # of the clusters' residuals: "CR2" or "CR3"

    def __init__(self, control: str) -> None:
        self.control = control

    def bind(self, encoder: Encoder) -> Self:
        """Refuse what the comparison of cohorts cannot use."""
        names = encoder.names
        if names.absorbed:
            raise OrthoregError(
                "did does not take absorb(): it removes the effects of units and "
                "periods itself. For trends by group, put the group in nuisance()."
            )
        if len(names.treatments) > 1 or names.varying:
            raise OrthoregError(
                f"did takes one treatment of 0 and 1, not {listing(names.treatments)}. "
                "For effects by group, fit each group with subset=. For a group from "
                "some date on, write treat(group:post)."
            )
        return super().bind(encoder)

    def cross_fit(self, fit: CrossFit) -> CrossFit:
        """Predict each cohort's untreated trend and odds."""
        first = FirstStage(fit, self.cohorts)
        columns: dict[str, Floats] = {}
        for j, cells in enumerate(self.cohorts.comparisons if self.learns else ()):
            trend, odds = first.trend(cells.cohort), first.odds(cells)
            found = {f"trend {cells.cohort}": trend, f"odds {j}": odds}
            columns |= {key: x for key, x in found.items() if x is not None}
        blocks = fit.data.blocks.map(lambda block: replace(block, columns=columns))
        return first.fit.with_data(replace(fit.data, blocks=blocks))

    def sample(self, fit: CrossFit, findings: Findings) -> Sample:
        """Estimate the cells, and average them."""
        cohorts, units, cluster = self.cohorts, rows_of(fit), self._cluster(fit)
        contrasts = [
            contrast(
                cohorts,
                cells,
                units.columns.get(f"trend {cells.cohort}"),
                units.columns.get(f"odds {j}"),
                cluster,
                self.correction,
            )
            for j, cells in enumerate(cohorts.comparisons)
        ]
        tables, influence = Cells(cohorts, contrasts, cluster, self.correction).tables()
        n, coef = units.nobs, tables["overall"].frame["coef"].iloc[0]
        # A cluster's units share its influence equally.
        influence = (influence - influence.mean()) / np.bincount(cluster.codes)
        lacking = sorted({one.cells.cohort for one in contrasts if not one.overlaps})
        rows = Scores(
            {"score": coef + n * influence[cluster.codes]},
            clusters=(cluster.codes,),
            tables=tables,
            unmatched=tuple(cohorts.labels[g] for g in lacking),
        )
        return Sample(InMemory(rows), self.names, n, n, Covariance())

    def solve(self, samples: Sequence[Sample], misfit: bool) -> Solution:
        """Take every aggregate's median over the repeats."""
        each = [sample.blocks.reduce(lambda rows: rows.tables) for sample in samples]
        tables = {by: Effects.median([one[by] for one in each]) for by in each[0]}
        coef = np.array([one["overall"].frame["coef"] for one in each])
        params, cov = tables["overall"].frame["coef"].to_numpy(), tables["overall"].cov
        repeat = nearest_repeat(coef, params, cov)
        root = find("first", MeanScore(coef[repeat, 0]), samples[repeat])
        estimate = Estimate(**vars(root), cov=each[repeat]["overall"].cov)
        return Solution("first", params, cov, coef, repeat, estimate, sections=tables)

    def report(self, fit: Fit, solution: Solution, repeat: Repeat) -> Fit:
        """Describe the panel, show the cohorts, and warn of what looks wrong."""
        cohorts, tables, cluster = self.cohorts, fit.sections, self._cluster(repeat.fit)
        left = {label: x for label, x in fit.left if label != "Moment"}
        left["Comparison"] = CONTROLS[self.control]
        if not self.names.controls:
            left["Learner"] = "none"
        test = pretrend_test(tables["event"])
        pvalue = 1.0 if test is None else stats.f.sf(*test)
        if test is not None:
            left["Prob (pre-trends)"] = statistic(pvalue)
        periods, units = map(str, cohorts.at.shape)
        right = {"No. Units": units, "No. Periods": periods, **dict(fit.right)}
        right["No. Clusters"] = str(len(cluster.levels))
        stage = tables["first_stage"]
        if repeat.fit.split.layout.k == 1 or len(stage.frame) > _MAX_SHOWN:
            stage = replace(stage, title="")
        notes = [*repeat.fit.data.notes, *repeat.findings.notes, *cohorts.notes()]
        fit = replace(
            fit,
            nobs=cohorts.rows.nobs,
            left=tuple(left.items()),
            right=tuple(right.items()),
            cov_kwds={"groups": cluster.name, "use_correction": bool(self.correction)},
            sections={
                "cohorts": self._cohort_table(tables["cohort"]),
                **tables,
                "first_stage": stage,
            },
            notes=(*notes, *self._learner_notes(repeat), *_warnings(repeat, pvalue)),
        )
        name, overall = self.names.treatments[0], tables["overall"]
        return with_effects(
            fit,
            replace(overall, frame=overall.frame.set_axis([name])),
            f"{name} is the mean effect over the treated units and periods. See "
            "aggregate() for it by event time, cohort or period.",
        )

    def _cluster(self, fit: CrossFit) -> Factor:
        """Give the model's clusters, or coarser cells that the engine has added."""
        own, added = self.cohorts.units.clusters[0], rows_of(fit).clusters[1:]
        coarser = [way for way in added if constant_within(own.codes, way.codes)]
        return coarser[0] if coarser else own

    def _learner_notes(self, repeat: Repeat) -> list[Note]:
        """Say where least squares stands in for the learner."""
        cohorts, columns, texts = self.cohorts, rows_of(repeat.fit).columns, []
        few = [len(one.untreated) < TREND_UNITS for one in cohorts.comparisons]
        split = repeat.fit.split.layout.k > 1
        if self.names.controls and (any(few) if split else not self.learns):
            where = "In the periods with fewer" if split else "With fewer"
            texts.append(
                f"A learner needs {TREND_UNITS} untreated units. {where}, the controls "
                "enter by least squares, with no folds."
            )
        each = enumerate(cohorts.comparisons if self.learns else ())
        if small := sorted({x.cohort for j, x in each if f"odds {j}" not in columns}):
            texts.append(
                "There are too few units or clusters for a propensity of adopting in "
                f"{listing([cohorts.labels[g] for g in small])}. The untreated units "
                "are weighted to match the means of the controls instead."
            )
        return [Note(text) for text in texts]

    def _cohort_table(self, effects: Effects) -> Section:
        cohorts = self.cohorts
        table = {
            "units": [cohorts.members(g).sum() for g in cohorts.estimated],
            "coef": effects.frame["coef"].to_numpy(),
            "std err": np.sqrt(np.diag(effects.cov)),
        }
        frame = pd.DataFrame(table, [cohorts.labels[g] for g in cohorts.estimated])
        return Section(frame, "Cohort" * (1 < len(frame) <= _MAX_SHOWN))


def _warnings(repeat: Repeat, pvalue: float) -> list[Note]:
    """Warn of cohorts without overlap, and of a pre-trend with this `pvalue`."""
    texts = []
    if unmatched := repeat.sample.blocks.reduce(lambda rows: rows.unmatched):
        texts.append(
            f"The units that adopt in {listing(unmatched)} have few counterparts with "
            "like controls, so their effects rest on extrapolation. Remove the "
            "controls that set them apart, or use fewer."
        )
    if pvalue < 0.001:
        texts.append(
            f"Trends differ before adoption (p = {pvalue:.2g}), so they may after it "
            "too. See plot_event_study(). Add the controls that explain it or, if "
            "units anticipate, start the treatment earlier."
        )
    return [Note(text, warning=True) for text in texts]
