"""`did`: the model, and the estimand that ties its steps together."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from patsy import EvalEnvironment
from scipy import stats

from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.crossfit.cells import constant_within
from orthoreg.crossfit.checks import Findings
from orthoreg.crossfit.dataset import Dataset, MemorySource
from orthoreg.crossfit.engine import CrossFit
from orthoreg.crossfit.folds import is_count, read_folds
from orthoreg.crossfit.prepare import Options
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference.covariance import Covariance
from orthoreg.inference.gmm import Conditions, Estimate, find
from orthoreg.inference.sample import Sample
from orthoreg.learners import BUILT_IN
from orthoreg.models import fitting
from orthoreg.models.base import CrossFitGMM, refuse_unknown
from orthoreg.models.did.aggregates import Cells, Effects, pretrend_test
from orthoreg.models.did.cohorts import Cohorts
from orthoreg.models.did.nuisances import CLUSTERS, TREND_UNITS, FirstStage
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
from orthoreg.results import Fit, OrthoResultsWrapper, make_results
from orthoreg.results.sections import Section
from orthoreg.results.tables import statistic
from orthoreg.saved import record

_CONTROLS = {"not_yet": "not yet treated", "never": "never treated"}
_MAX_SHOWN = 15  # rows of a table in the summary


def did(
    formula: str,
    data: Any,
    *,
    panel: Any = None,
    control: str = "not_yet",
    cluster: Any = None,
    weights: Any = None,
    subset: Any = None,
    missing: str = "drop",
    eval_env: int | EvalEnvironment = 0,
    **unknown: Any,
) -> "DidGMM":
    """Build a difference in differences, for units that adopt at different dates.

    It estimates Callaway and Sant'Anna's (2021) effect on each cohort in each period.
    The fit's own parameter is their mean over the treated units and periods.

    Parameters
    ----------
    formula : str
        Such as ``"employment ~ treat(law) + nuisance(population)"``. The treatment is 1
        from adoption on. Trends need only be parallel given the controls, which are
        taken from the period before adoption and may be left out.
    data : DataFrame
        A pandas or polars frame, or an Arrow table, with a row per unit and period.
    panel : (str, str)
        The unit, such as ``"store:brand"``, and the time.
    control : {"not_yet", "never"}
        Compare with the units that have not yet adopted, or with those that never do.
    cluster : str, optional
        A column that is coarser than the unit. By default, errors cluster by unit.
    weights : str, optional
        The column of the units' weights.
    subset, missing, eval_env
        As in `plr`.

    Returns
    -------
    DidGMM
        Its ``fit`` gives `DidResults`.

    Examples
    --------
    >>> from orthoreg.simulation.staggered import staggered_data
    >>> formula = "y ~ treat(law) + nuisance(x1, x2, x3)"
    >>> model = did(formula, staggered_data(), panel=("unit", "year"))
    >>> list(model.fit().aggregate("cohort").params.index)
    ['cohort[2003]', 'cohort[2004]', 'cohort[2005]']
    """
    if "freq_weights" in unknown:
        raise OrthoregError("did does not take freq_weights. Use weights= for units.")
    refuse_unknown(unknown, did, "did")
    if hasattr(data, "__dask_graph__"):
        raise OrthoregError(
            "did is not supported for Dask frames, as it needs each unit's rows "
            "together. Pass the columns that it uses, as in data[columns].compute()."
        )
    if panel is None:
        raise OrthoregError(
            'did needs the unit and the time: panel=("county", "year").'
        )
    if not isinstance(control, str) or control not in _CONTROLS:
        raise OrthoregError(f'control must be "not_yet" or "never", not {control!r}.')
    options = {"cluster": cluster, "weights": weights, "subset": subset}
    return DidGMM.build(
        Staggered(control),
        formula,
        data,
        eval_env,
        panel=panel,
        missing=missing,
        **options,
    )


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
                "For effects by group, fit each group with subset=."
            )
        return super().bind(encoder)

    def cross_fit(self, fit: CrossFit) -> CrossFit:
        """Predict each cohort's untreated trend and odds."""
        first, columns = FirstStage(fit, self.cohorts), {}
        for j, cells in enumerate(self.cohorts.comparisons if self.learns else ()):
            trend, odds = first.trend(cells.cohort), first.odds(cells)
            found = {f"trend {cells.cohort}": trend, f"odds {j}": odds}
            columns |= {key: x for key, x in found.items() if x is not None}
        blocks = fit.data.blocks.map(lambda block: replace(block, columns=columns))
        return first.fit.with_data(replace(fit.data, blocks=blocks))

    def sample(self, fit: CrossFit, findings: Findings) -> Sample:
        """Estimate the cells, and average them."""
        cohorts, units = self.cohorts, fit.data.blocks.reduce(lambda block: block)
        # The engine adds the cells of the controls in which adoption is set, if any.
        own, cluster = units.clusters[0], units.clusters[-1]
        if cluster is not own and not constant_within(own.codes, cluster.codes):
            cluster = own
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
        cohorts, tables = self.cohorts, dict(fit.sections)
        (unit, time), name = cohorts.rows.panel, self.names.treatments[0]
        notes = [*repeat.fit.data.notes, *repeat.findings.notes, *cohorts.notes()]
        rows = repeat.sample.blocks.reduce(lambda block: block)
        if rows.unmatched:
            text = (
                f"The units that adopt in {listing(rows.unmatched)} have few "
                "counterparts with like controls, so their effects rest on "
                "extrapolation. Remove the controls that set them apart, or use fewer."
            )
            notes.append(Note(text, warning=True))
        left, right = dict(fit.left), dict(fit.right)
        del left["Moment"]
        left["Comparison"] = _CONTROLS[self.control]
        if not self.learns:
            left["Learner"] = "ols" if self.names.controls else "none"
        right = {
            "No. Units": str(len(unit.levels)),
            "No. Periods": str(len(time.levels)),
            **right,
            "No. Clusters": str(rows.clusters[0].max() + 1),
        }
        if (test := pretrend_test(tables["event"])) is not None:
            left["Prob (pre-trends)"] = statistic(pvalue := stats.f.sf(*test))
            if pvalue < 0.001:
                text = (
                    f"Trends differ before adoption (p = {pvalue:.2g}), so they may "
                    "after it too. See plot_event_study(). Add the controls that "
                    "explain it or, if units anticipate, start the treatment earlier."
                )
                notes.append(Note(text, warning=True))
        if self.names.controls:
            notes += self._first_stage_notes(repeat)
        stage = tables.pop("first_stage")
        tables["cohorts"] = self._cohort_table(tables["cohort"])
        tables["first_stage"] = (
            stage if len(stage.frame) <= _MAX_SHOWN else replace(stage, title="")
        )
        if repeat.fit.split.layout.k == 1:
            tables["first_stage"] = replace(stage, title="")
        fit = replace(
            fit,
            nobs=cohorts.rows.nobs,
            left=tuple(left.items()),
            right=tuple(right.items()),
            sections=tables,
            notes=tuple(notes),
        )
        overall = tables["overall"]
        return with_effects(
            fit,
            replace(overall, frame=overall.frame.set_axis([name])),
            f"{name} is the mean effect over the treated units and periods. See "
            "aggregate() for it by event time, cohort or period.",
            fit.cov_kwds["description"].split(", with t on")[0],
        )

    def _first_stage_notes(self, repeat: Repeat) -> list[Note]:
        """Say where least squares stands in for the learner."""
        cohorts, columns = (
            self.cohorts,
            repeat.fit.data.blocks.reduce(lambda x: x.columns),
        )
        if not self.learns:
            text = (
                f"A learner needs {TREND_UNITS} units in {CLUSTERS} clusters. With "
                "fewer, the controls enter by least squares, with no folds."
            )
            return [Note(text)]
        each = enumerate(cohorts.comparisons)
        small = sorted({one.cohort for j, one in each if f"odds {j}" not in columns})
        text = (
            "There are too few units or clusters for a propensity of adopting in "
            f"{listing([cohorts.labels[g] for g in small])}. The comparison units are "
            "weighted to match the means of the controls instead."
        )
        return [Note(text)] if small else []

    def _cohort_table(self, effects: Effects) -> Section:
        cohorts = self.cohorts
        table = {
            "units": [cohorts.members(g).sum() for g in cohorts.estimated],
            "coef": effects.frame["coef"].to_numpy(),
            "std err": np.sqrt(np.diag(effects.cov)),
        }
        frame = pd.DataFrame(table, [cohorts.labels[g] for g in cohorts.estimated])
        return Section(frame, "Cohort" * (1 < len(frame) <= _MAX_SHOWN))


@record("did_model")
class DidGMM(CrossFitGMM):
    """The model that `did` builds. Its folds and its scores are of units, not rows."""

    def _start(self, estimand: Any, source: Any) -> None:
        super()._start(estimand, source)
        self._cohorts = Cohorts.of(source.design, estimand.control)
        self._source = replace(source, design=self._cohorts.rows)

    def _read(
        self, learner: Any, folds: Any, n_rep: Any, seed: Any, cov: Any, *rest: Any
    ) -> Options:
        if str(cov[0]).upper() in ("HC0", "HC1", "HAC"):
            raise OrthoregError(
                f"did does not take cov_type={cov[0]!r}: it clusters by unit, "
                'which allows for any autocorrelation. Use "cluster" or "CR3".'
            )
        options = super()._read(learner, folds, n_rep, seed, cov, *rest)
        if not options.covariance.df_correction:
            raise OrthoregError("did does not take df_correction. Use use_t=False.")
        return options

    def _fit(self, options: Options, moment: Any) -> OrthoResultsWrapper:
        source, cohorts, asked = (
            self._need_source("Fitting"),
            self._cohorts,
            options.covariance,
        )
        data, folds = source.read((), options)
        if asked.groups is not None:
            rows = replace(data.blocks.reduce(lambda block: block), notes=data.notes)
            cohorts = Cohorts.of(rows, cohorts.control)
        rows, units = cohorts.rows, cohorts.units
        unit = rows.panel[0].codes
        if isinstance(folds, np.ndarray):
            labels = pd.factorize(folds, sort=True)[0]
            folds = labels[cohorts.first]
            if (split := np.bincount(unit, labels != folds[unit]) > 0).any():
                raise DataError(
                    f"The folds split the rows of {cohorts.named(split)}. did holds "
                    "out whole units: give all of a unit's rows the same label."
                )
        estimand: Any = copy.copy(self._estimand.with_moment(moment))
        estimand.cohorts = cohorts
        estimand.correction = (
            ("CR3" if asked.jackknife else "CR2") if asked.use_correction else None
        )
        enough = units.nobs >= TREND_UNITS and len(units.clusters[0].levels) >= CLUSTERS
        textbook = is_count(folds) and folds == 1
        estimand.learns = bool(rows.names.controls) and (enough or textbook)
        cov = "CR3" if asked.jackknife else "cluster", None, asked.use_t
        options = replace(options, folds=folds, cov_arguments=cov)
        if not estimand.learns:
            read_folds(
                folds, Dataset.of(units), options.n_rep or 1, options.seed, False
            )
            learners = dict.fromkeys(options.learners, BUILT_IN["ols"])
            options = replace(options, learners=learners, folds=1, n_rep=1, rivals=())
        fit, detail = fitting.fit(
            estimand, MemorySource(units, source.encoder, None), options
        )
        assert detail.folds is not None
        detail = replace(
            detail, index=rows.index, targets=rows.targets, folds=detail.folds[unit]
        )
        return make_results(fit, self._with(detail), detail, DidResults)
