"""Run each target's learner on each split, and collect residuals and models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.contrasts import Contrasts
from orthoreg.crossfit.folds import Folds
from orthoreg.crossfit.predictor import FoldModels, Predictor, WithinFeatures
from orthoreg.crossfit.progress import track
from orthoreg.crossfit.within import Effects, Within
from orthoreg.design import Design
from orthoreg.learners import estimators
from orthoreg.learners.adapter import label
from orthoreg.learners.covariances import FoldCovariances, Source, reduce_rows
from orthoreg.learners.grams import n_controls
from orthoreg.learners.linear import LINEAR, LinearModel, fit_linear
from orthoreg.learners.shuffle import derive
from orthoreg.saved import Foreign

# With more rows than this to a level, its mean of the controls' effect is stable.
_ROWS_PER_LEVEL = 30


@dataclass(frozen=True)
class CrossFit:
    """The first stage on one split of the rows.

    Attributes
    ----------
    residuals : ndarray
        Out-of-fold residuals, (n, targets), column-major.
    labels : ndarray
        Each row's fold.
    predictor : Predictor
        Predicts the targets for new rows.
    """

    residuals: Floats
    labels: Ints
    predictor: Predictor


def is_linear(learner: Any) -> bool:
    """Tell whether a learner works from Gram matrices."""
    return isinstance(learner, str) and learner in LINEAR


def fit_linear_targets(
    design: Design,
    within: Within | None,
    learners: Sequence[Any],
    splits: Sequence[Folds],
    contrasts: Contrasts,
    first: tuple[Source, FoldCovariances],
) -> Iterator[CrossFit]:
    """Cross-fit the targets that have linear learners, and offset the rest.

    `first` holds the first split's Grams and training samples, which the checks made.
    """
    inner, t = design if within is None else within.design, len(learners)
    named = [learner if is_linear(learner) else None for learner in learners]
    start = LinearModel(np.zeros(n_controls(inner)), contrasts.offset, np.zeros(t))
    for repeat, folds in enumerate(splits):
        labels, residuals = folds.labels, np.zeros((design.nobs, t), order="F")
        if not all(named):
            residuals += inner.targets - start.predict(inner)
        centre, coef, intercept = start.centre, start.coef.copy(), np.zeros(t)
        source, outer = first[0], None if repeat else first[1]
        if repeat and any(named):
            source = reduce_rows(inner, folds)
        for name in filter(None, dict.fromkeys(named)):
            mine = [j for j in range(t) if named[j] == name]
            fitted = fit_linear(name, source, folds.layout, t, outer, contrasts)
            residuals[:, mine] = fitted.residuals(inner, labels)[:, mine]
            mean = fitted.average()
            centre, intercept = mean.centre, intercept + coef @ (mean.centre - centre)
            coef[mine], intercept[mine] = mean.coef[mine], mean.intercept[mine]
        model = LinearModel(centre, coef, intercept)
        predictor = (
            Predictor(model) if within is None else _restore(model, design, within)
        )
        yield CrossFit(residuals, labels, predictor)


def _restore(model: LinearModel, design: Design, within: Within) -> Predictor:
    """Restate a model of demeaned columns in raw ones and one effect per level."""
    p, t = len(within.columns), len(model.coef)
    centre, coef = np.zeros(n_controls(design)), np.zeros((t, n_controls(design)))
    centre[within.columns] = within.centre[:p] + model.centre
    coef[:, within.columns] = model.coef
    effects = within.effects[p:] - model.coef @ within.effects[:p]
    return Predictor(
        LinearModel(centre, coef, model.intercept + within.centre[p:]),
        effects=_effects(within, effects),
    )


def _effects(within: Within, values: Floats) -> Effects:
    names = tuple(factor.name for factor in within.absorber.factors)
    return Effects(names, within.absorber.seen, values)


def fit_other_targets(
    design: Design,
    within: Within | None,
    learners: Sequence[Any],
    splits: Sequence[Folds],
    contrasts: Contrasts,
    fits: Sequence[CrossFit],
    seed: int,
    n_jobs: int | None,
    progress: bool | None,
) -> list[CrossFit]:
    """Complete `fits` with the targets whose learners need rows."""
    others = [j for j, learner in enumerate(learners) if not is_linear(learner)]
    seen, recipe = design, None
    if within is not None:
        varying = np.flatnonzero(within.design.dense.any(axis=0))
        centre = within.centre[: len(within.columns)]
        effects = _effects(within, within.effects[varying])
        recipe = WithinFeatures(within.columns, centre, effects, varying)
        seen = recipe.apply(design)
    dense = {j: estimators.wants_dense(learners[j], seen) for j in others}
    features = {
        kind: estimators.features_of(seen, kind) for kind in set(dense.values())
    }
    targets = {j: fits[0].residuals @ contrasts.mix[j] for j in others}
    places = [(repeat, j) for repeat in range(len(splits)) for j in others]
    jobs = [
        estimators.Job(
            learners[j],
            features[dense[j]],
            targets[j],
            design.weights,
            splits[repeat],
            derive(seed, repeat),
            f"The learner {label(learners[j])} for {design.names.targets[j]}",
        )
        for repeat, j in places
    ]
    done = list(fits)
    for fit in done:
        fit.residuals[:, others] = 0.0
    results = _cross_fit(jobs, n_jobs, progress)
    if (
        within is not None
        and _ROWS_PER_LEVEL * within.absorber.seen.sum() > design.nobs
    ):
        # Demeaning also took out each level's mean of the function to be learnt.
        # Put back what the first pass knows of it, and learn again.
        again = []
        for job, (_, predicted) in zip(jobs, results, strict=True):
            demeaned = predicted[:, None].copy()
            within.absorber.remove(demeaned)
            again.append(replace(job, target=job.target + predicted - demeaned[:, 0]))
        results = _cross_fit(again, n_jobs, progress)
    for (repeat, j), job, (models, predicted) in zip(
        places, jobs, results, strict=True
    ):
        predictor = done[repeat].predictor
        residual, loadings = job.target - predicted, contrasts.unmix[:, j]
        if within is not None and predictor.effects is not None:
            # A nonlinear function of demeaned controls is not itself demeaned.
            removed = within.absorber.remove(residual[:, None])[0]
            predictor.effects.values[:] += loadings[:, None] * removed
        for target in np.flatnonzero(loadings):
            done[repeat].residuals[:, target] += loadings[target] * residual
        saved = Foreign(models, f"learner {label(job.learner)}")
        own = FoldModels(loadings.copy(), saved, dense[j], job.what)
        fitted = (*predictor.estimators, own)
        predictor = replace(predictor, estimators=fitted, features=recipe)
        done[repeat] = replace(done[repeat], predictor=predictor)
    return done


def _cross_fit(
    jobs: Sequence[estimators.Job], n_jobs: int | None, progress: bool | None
) -> list[tuple[list[Any], Floats]]:
    """Give each job's fold models and out-of-fold predictions."""
    tasks = estimators.fold_tasks(jobs)
    results: list[tuple[list[Any], Floats]] = [
        ([], np.empty(len(job.target))) for job in jobs
    ]
    outputs = track(estimators.run(jobs, n_jobs), len(tasks), progress)
    for (i, fold), (model, predicted) in zip(tasks, outputs, strict=True):
        results[i][0].append(model)
        results[i][1][jobs[i].folds.labels == fold] = predicted
    return results
