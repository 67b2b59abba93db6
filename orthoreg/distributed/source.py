"""The client's side of a fit on a Dask frame."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from patsy import EvalEnvironment

from orthoreg._typing import Ints
from orthoreg.crossfit import Predictor, checks, contrasts, dummies, levels
from orthoreg.crossfit.engine import check_options
from orthoreg.crossfit.fitting import is_linear
from orthoreg.crossfit.progress import track
from orthoreg.design import Names
from orthoreg.distributed.passes import Sums, Worker, joined
from orthoreg.distributed.scan import Scan, scan
from orthoreg.distributed.tasks import OnWorkers, dask, each, merged, unsupported
from orthoreg.errors import DataError, OrthoregError
from orthoreg.fitting.source import (
    CrossFitted,
    Options,
    ignored_clusters,
    probe_columns,
)
from orthoreg.formula import Encoder, diagnose
from orthoreg.formula.build import resolve, row_labels
from orthoreg.formula.columns import read_columns
from orthoreg.inference.covariance_options import small_sample_correction
from orthoreg.inference.sample import Sample
from orthoreg.learners.adapter import label, read_learners
from orthoreg.learners.covariances import select
from orthoreg.learners.grams import Grams
from orthoreg.learners.layout import Layout
from orthoreg.learners.linear import LinearFolds, fit_linear
from orthoreg.notes import Note

# Each task holds this much in Gram matrices, and merging holds several tasks' worth.
MAX_GRAM_BYTES = 200e6


def open_frame(
    formula: str,
    data: Any,
    *,
    cluster: Any,
    weights: Any,
    subset: Any,
    missing: str,
    env: EvalEnvironment,
) -> "DaskSource":
    """Tie a formula to a Dask frame, in one pass over it."""
    if subset is not None:
        raise unsupported("subset=", "Filter the frame first, as in data[data.x > 0].")
    ways = list(cluster) if isinstance(cluster, list | tuple) else [cluster]
    if len(ways) != 1:
        raise unsupported("Two-way clustering", "Give cluster= one column name.")
    for what, name in (("cluster", ways[0]), ("weights", weights)):
        if not isinstance(name, str | None):
            raise unsupported(f"{what}= as values", "Give it as a column name.")
    skip = ()
    if unnamed := [c for c in data.columns if diagnose.UNNAMED.fullmatch(str(c))]:
        skip = each(row_labels, data[unnamed].to_delayed()[:1])[0].compute()
    clusters = () if ways[0] is None else (ways[0],)
    plan = resolve(formula, _no_rows(data), env, clusters, weights, missing, skip)
    if plan.roles.absorbed:
        raise unsupported(
            "absorb()",
            'Use C() among the controls with learner="ols", or a pandas frame.',
        )
    used = [name for e in plan.expressions.values() for name in e.variables]
    used += [*clusters, *([] if weights is None else [weights])]
    return DaskSource(data.copy(), scan(plan, _partitions(data, used)))


def _no_rows(data: Any) -> pd.DataFrame:
    return pd.DataFrame(columns=data.columns, index=pd.Index([], name=data.index.name))


def _partitions(data: Any, columns: list[Any]) -> list[Any]:
    columns = list(dict.fromkeys(columns))
    read_columns(_no_rows(data), columns)  # names a column that is absent or repeated
    return list(data[columns].to_delayed())


@dataclass(frozen=True)
class DaskSource:
    """A Dask frame, and what its first pass found."""

    data: Any
    scan: Scan

    @property
    def encoder(self) -> Encoder:
        """How a partition becomes numbers."""
        return self.scan.encoder

    @property
    def clustered(self) -> bool:
        """Whether the model has clusters."""
        return self.scan.clusters is not None

    @property
    def nobs(self) -> int:
        """The number of rows kept."""
        return int(self.scan.counts.sum())

    def labelled(self) -> tuple[Names, None, None]:
        """Give the names."""
        return self.encoder.names, None, None

    def without(self, controls: list[str]) -> "DaskSource":
        """Refuse a benchmark."""
        raise unsupported("A benchmark", "Fit again without the control, and compare.")

    def cross_fit(self, options: Options) -> CrossFitted:
        """Run the first stage in two passes."""
        *_, crossed = track(self._steps(options), 2, options.progress)
        return crossed

    def _steps(self, options: Options) -> Iterator[Any]:
        names, scanned, requests = self.encoder.names, self.scan, options.plan.requests
        learners = read_learners(options.learner, names)
        n_clusters = self._check(options, learners)
        layout = Layout(int(options.folds))
        worker = Worker(scanned, layout, options.n_rep, options.seed, requests)
        columns = [*self.encoder.variables, *(request.source for request in requests)]
        parts = _partitions(self.data, columns)
        numbers = range(len(parts))
        sums = merged(each(worker.sums, parts, numbers), Sums.merge).compute()
        yield sums

        whole = select(sums.grams[0], np.ones((1, layout.n_cells), dtype=bool))
        found = checks.check_collinearity(whole, names)
        notes = [*scanned.notes, *self._level_notes(sums, learners)]
        notes += ignored_clusters(self.encoder.clusters, options.covariance)
        outer = select(sums.grams[0], layout.training)
        if "ols" in learners:
            notes += checks.interpolation_notes(outer, len(found.strongest))
        plain = dummies.plain_columns(names, sums.by_fold[0])
        notes += dummies.unfitted_column_notes(names.controls, whole, outer, plain)
        largest = int(scanned.counts.sum(axis=1).argmax())
        leakage = partial(worker.leakage, found.correlation)
        notes += each(leakage, [parts[largest]], [largest])[0].compute()
        modifiers, raw = (
            contrasts.modifier_columns(names),
            np.zeros(len(learners), bool),
        )
        chosen = contrasts.choose(whole, names, found.left, modifiers, raw)
        models = [_fit(grams, layout, learners, chosen) for grams in sums.grams]
        probed = (
            probe_columns(found.strongest, self.nobs)
            if options.plan.wants_probe
            else None
        )
        take = partial(worker.residuals, models, sums.labels, probed)
        held = dask.persist(*each(take, parts, numbers, sums.checksums))

        covariance = small_sample_correction(
            options.covariance, self.nobs, len(names.treatments), n_clusters
        )

        def sample(repeat: int) -> Sample:
            probe = None
            if probed is not None:
                pieces = each(lambda block: block[repeat][1], held)
                block = OnWorkers(dask.persist(merged(pieces, joined)))
                count, weight = sums.probe
                probe = Sample(block, names, int(count), weight, covariance)
            blocks = OnWorkers(each(lambda block: block[repeat][0], held))
            weight = float(whole.weight[0])
            return Sample(blocks, names, self.nobs, weight, covariance, probe)

        samples = tuple(map(sample, range(options.n_rep)))
        error = samples[0].mean(
            lambda rows: (
                np.column_stack([rows.outcome, rows.treatment, rows.instrument]) ** 2
            )
        )
        notes += checks.variation_notes(names, found, chosen.variance, error)
        how = "stratified" if any(names.discrete) else "random"
        yield CrossFitted(
            samples,
            tuple(Predictor(model.average()) for model in models),
            tuple(map(label, learners)),
            found.variance,
            f"{layout.k}, {'by cluster' if n_clusters else how}",
            scanned.n_missing,
            0,
            tuple(self.encoder.clusters),
            tuple(notes),
        )

    def _check(self, options: Options, learners: tuple[Any, ...]) -> tuple[int, ...]:
        """Refuse what cannot be done, and give the number of clusters."""
        check_options(options.n_rep, options.seed, options.n_jobs, options.progress)
        _refuse_options(options, learners)
        names, folds = self.encoder.names, int(options.folds)
        clusters = (
            {}
            if self.scan.clusters is None
            else {self.encoder.clusters[0]: len(self.scan.clusters)}
        )
        checks.check_counts(self.nobs, len(names.targets), clusters)
        if (count := min(clusters.values(), default=self.nobs)) < folds:
            unit = "clusters" if clusters else "rows"
            raise DataError(f"{count:,} {unit} cannot fill {folds:,} folds.")
        size = 8 * options.n_rep * Layout(folds).n_cells * len(self.scan.centre) ** 2
        if size > MAX_GRAM_BYTES:
            raise unsupported(
                f"A design of {len(names.controls):,} controls, whose Gram matrices "
                f"take {size / 1e6:,.0f} MB a task (the limit is "
                f"{MAX_GRAM_BYTES / 1e6:.0f}),",
                "Use fewer controls, folds or repeats, or a pandas frame.",
            )
        return tuple(clusters.values())

    def _level_notes(self, sums: Sums, learners: tuple[Any, ...]) -> list[Note]:
        notes = []
        shrinks = any(learner != "ols" for learner in learners)
        for name in sums.by_fold[0]:
            tables = (by_fold[name] for by_fold in sums.by_fold)
            held_out = max(map(_held_out, tables), key=operator.attrgetter("share"))
            absorb, note = levels.review(
                name, held_out, name in sums.absorbable, shrinks
            )
            if absorb:
                why, remedy = "lie in one fold", "Subtract"
                if held_out.share < 0.5:
                    why, remedy = "are shrunk too far", 'Use learner="ols", subtract'
                raise unsupported(
                    f"{name} would have to be absorbed, since its dummies {why}, and "
                    "absorbing",
                    f"{remedy} each level's means from the columns first, or use a "
                    "pandas frame.",
                )
            notes += [note] if note else []
        return notes


def _refuse_options(options: Options, learners: tuple[Any, ...]) -> None:
    for learner in learners:
        if not is_linear(learner):
            raise unsupported(
                f"The learner {label(learner)}",
                'Use "lasso", "ridge" or "ols". With a pandas frame, other learners '
                "reach a cluster through joblib's Dask backend.",
            )
    if not isinstance(options.folds, Integral):
        raise unsupported("folds= as labels or a splitter", "Give a count.")
    if int(options.folds) < 2:
        raise OrthoregError(f"folds must be at least 2, not {options.folds}.")
    if options.covariance.kind == "HAC":
        raise unsupported('cov_type="HAC"', "Cluster by period, or use a pandas frame.")
    if options.covariance.groups is not None:
        raise unsupported('cov_kwds["groups"]', "Pass cluster= to the model.")
    if options.n_jobs is not None:
        raise unsupported("n_jobs=", "Dask's scheduler decides how many tasks run.")
    for request in options.plan.requests:
        if not isinstance(request.source, str):
            raise unsupported(f"{request.key} as values", "Give it as a column name.")


def _held_out(by_fold: Ints) -> levels.HeldOut:
    sizes = by_fold.sum(axis=1)
    whole = (by_fold.max(axis=1) == sizes) & (sizes > 0)
    share = float(sizes[whole].sum() / sizes.sum())
    return levels.HeldOut(
        int(whole.sum()), int(np.count_nonzero(sizes)), share, int(sizes.sum())
    )


def _fit(
    grams: Grams, layout: Layout, learners: tuple[str, ...], chosen: contrasts.Contrasts
) -> LinearFolds:
    """Give each target the coefficients of its own learner."""
    t = len(learners)
    fits = {x: fit_linear(x, grams, layout, t, None, chosen) for x in set(learners)}
    own = [fits[name] for name in learners]
    coef = np.stack([fit.coef[:, j] for j, fit in enumerate(own)], axis=1)
    intercept = np.column_stack([fit.intercept[:, j] for j, fit in enumerate(own)])
    return replace(own[0], coef=coef, intercept=intercept)
