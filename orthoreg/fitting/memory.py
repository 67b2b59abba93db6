"""Cross-fitting rows that are in memory."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import InMemory
from orthoreg.crossfit import FirstStage, cross_fit
from orthoreg.design import ControlTerm, Design, Factor, Names
from orthoreg.errors import OrthoregError
from orthoreg.fitting import source
from orthoreg.fitting.source import CrossFitted, Options
from orthoreg.formula import Encoder, align, factor
from orthoreg.inference.covariance import Covariance
from orthoreg.inference.covariance_options import (
    CovarianceOptions,
    automatic_lags,
    small_sample_correction,
)
from orthoreg.inference.residuals import Residuals
from orthoreg.inference.sample import Sample
from orthoreg.notes import Note, listing


@dataclass(frozen=True)
class MemorySource:
    """A design, and the frame in which fit's options can name further columns."""

    design: Design
    encoder: Encoder
    data: pd.DataFrame | None

    @property
    def clustered(self) -> bool:
        """Whether the model has clusters."""
        return bool(self.design.clusters)

    @property
    def nobs(self) -> int:
        """The number of rows kept."""
        return self.design.nobs

    def labelled(self) -> tuple[Names, Floats, pd.Index]:
        """Give the names, the targets and their index."""
        return self.design.names, self.design.targets, self.design.index

    def cross_fit(self, options: Options) -> CrossFitted:
        """Run the first stage."""
        design, notes = self._with_groups(options.covariance)
        folds = options.folds
        if np.ndim(folds) > 0 or (isinstance(folds, str) and self._has(folds)):
            folds = align(folds, self.data, design, "folds")
        # Read before the first stage, so that a mistake shows at once.
        columns = {
            request.key: source.request_values(request, self.data, design)
            for request in options.plan.requests
        }
        stage = cross_fit(
            design,
            learner=options.learner,
            folds=folds,
            n_rep=options.n_rep,
            seed=options.seed,
            blocked=options.covariance.kind == "HAC",
            n_jobs=options.n_jobs,
            progress=options.progress,
        )
        if stage.design.nobs < design.nobs:
            kept = np.isin(design.positions, stage.design.positions)
            columns = {key: values[kept] for key, values in columns.items()}
        blocks = [
            source.residual_rows(stage.design, repeat.residuals, columns)
            for repeat in stage.repeats
        ]
        covariance = _covariance(options.covariance, stage, blocks[0])
        return CrossFitted(
            _samples(stage, blocks, covariance, options.plan.wants_probe),
            tuple(repeat.predictor for repeat in stage.repeats),
            stage.learners,
            stage.variance,
            stage.folds,
            design.n_missing,
            stage.absorbed_df,
            tuple(way.name for way in design.clusters),
            (*design.notes, *notes, *stage.notes, *_time_order(design, covariance)),
            stage.design,
            tuple(repeat.labels for repeat in stage.repeats),
        )

    def _has(self, column: Any) -> bool:
        return self.data is not None and isinstance(column, str) and column in self.data

    def _with_groups(self, options: CovarianceOptions) -> tuple[Design, list[Note]]:
        """Let ``cov_kwds["groups"]`` shape the folds too, as ``cluster=`` does."""
        own = [way.name for way in self.design.clusters]
        if options.groups is None:
            return self.design, source.ignored_clusters(own, options)
        clusters = tuple(
            factor(align(values, self.data, self.design, "groups"), name)
            for name, values in _ways(options.groups)
        )
        text = f'cov_kwds["groups"] replaces the model\'s clusters ({listing(own)}).'
        return replace(self.design, clusters=clusters), [Note(text)] * bool(own)

    def without(self, controls: list[str]) -> "MemorySource":
        """Leave out the control terms with these names or columns."""
        terms = self.design.names.control_terms
        for name in controls:
            if not any(name in (term.name, *term.variables) for term in terms):
                raise OrthoregError(
                    f"The benchmark {name!r} is not among the controls, which are "
                    f"{listing([term.name for term in terms]) or 'none'}."
                )
        kept = [t for t in terms if not set(controls) & {t.name, *t.variables}]
        return replace(self, design=_keep_terms(self.design, kept))


def _ways(groups: Any) -> list[tuple[str, Any]]:
    """Split statsmodels' `groups` into one or two named sets of labels."""
    if isinstance(groups, pd.DataFrame):
        ways = [column for _, column in groups.items()]
    elif isinstance(groups, list | tuple) and len(groups) <= 2:
        ways = list(groups)
    else:
        ways = list(np.transpose(groups)) if np.ndim(groups) == 2 else [groups]
    if len(ways) not in (1, 2):
        raise OrthoregError(f"groups must have one or two columns, not {len(ways)}.")
    names = [
        way if isinstance(way, str) else getattr(way, "name", None) for way in ways
    ]
    return [(str(name or "groups"), way) for name, way in zip(names, ways, strict=True)]


def _covariance(
    options: CovarianceOptions, stage: FirstStage, rows: Residuals
) -> Covariance:
    design = stage.design
    maxlags = options.maxlags
    if options.kind == "HAC" and maxlags is None:
        maxlags = automatic_lags(rows)
    clustered = options.kind == "cluster"
    absorbed = stage.absorbed_df_clustered if clustered else stage.absorbed_df
    n_fitted = len(design.names.treatments) + absorbed
    counts = tuple(map(_count, design.clusters))
    return small_sample_correction(options, design.nobs, n_fitted, counts, maxlags or 0)


def _count(way: Factor) -> int:
    return int(np.count_nonzero(np.bincount(way.codes)))


def _samples(
    stage: FirstStage, blocks: list[Residuals], covariance: Covariance, probed: bool
) -> tuple[Sample, ...]:
    design = stage.design

    def sample(rows: Residuals, probe: Sample | None = None) -> Sample:
        nobs = len(rows.outcome)
        weight = float(nobs if rows.weights is None else rows.weights.sum())
        return Sample(InMemory(rows), design.names, nobs, weight, covariance, probe)

    if not probed:
        return tuple(map(sample, blocks))
    picked = np.flatnonzero(
        source.in_probe(np.arange(design.nobs), design.nobs, design.names)
    )
    columns = source.probe_columns(stage.strongest, design.nobs)
    controls = source.probe_controls(design, picked, columns)
    return tuple(
        sample(rows, sample(source.probe_rows(rows, design, picked, controls)))
        for rows in blocks
    )


def _time_order(design: Design, covariance: Covariance) -> list[Note]:
    index = design.index
    dated = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex)
    ordered = (
        not dated or index.is_monotonic_increasing or index.is_monotonic_decreasing
    )
    if covariance.kind != "HAC" or ordered:
        return []
    text = (
        "HAC errors take the rows to be in time order, but the dates of the index are "
        "not sorted. Use data.sort_index(), or cluster= for a panel."
    )
    return [Note(text, warning=True)]


def _keep_terms(design: Design, kept: list[ControlTerm]) -> Design:
    columns: Ints = np.array([j for t in kept for j in range(t.start, t.stop)], int)
    columns.sort()
    terms = []
    for term in kept:
        start = int(np.searchsorted(columns, term.start))
        terms.append(replace(term, start=start, stop=start + term.stop - term.start))
    controls = tuple(design.names.controls[j] for j in columns)
    n_dense, term_names = design.dense.shape[1], {term.name for term in kept}
    rest = columns[columns >= n_dense] - n_dense
    return replace(
        design,
        names=replace(design.names, controls=controls, control_terms=tuple(terms)),
        dense=np.asfortranarray(design.dense[:, columns[columns < n_dense]]),
        sparse=design.sparse[:, rest]
        if design.sparse is not None and len(rest)
        else None,
        categories=tuple(f for f in design.categories if f.name in term_names),
        absorbable=design.absorbable & term_names,
    )
