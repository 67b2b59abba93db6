"""From a design to out-of-fold residuals: the order of the steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit import checks, contrasts, dummies, fitting, levels
from orthoreg.crossfit.absorb import degrees_of_freedom, without_singletons
from orthoreg.crossfit.fitting import CrossFit, is_linear
from orthoreg.crossfit.folds import (
    Folds,
    describe,
    make_folds,
    read_folds,
    split_cluster_notes,
)
from orthoreg.crossfit.progress import track
from orthoreg.crossfit.within import demean
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError, OrthoregError
from orthoreg.learners.adapter import (
    check_estimator,
    is_classifier,
    label,
    read_learners,
)
from orthoreg.learners.covariances import reduce_rows, select
from orthoreg.learners.grams import n_controls
from orthoreg.notes import Note, listing


@dataclass(frozen=True)
class FirstStage:
    """Out-of-fold residuals of every target, and what was learnt on the way.

    Attributes
    ----------
    design : Design
        The input less singleton rows, with any controls that had to be absorbed
        among its effects. Targets and controls are still raw.
    repeats : tuple of CrossFit
        One for each split of the rows.
    learners : tuple of str
        A label for each target's learner.
    folds : str
        A description of the folds.
    variance : ndarray
        Each target's weighted variance, after absorbing.
    absorbed_df, absorbed_df_clustered : int
        Degrees of freedom of the effects, constant included, or 0 without any. The
        second leaves out effects nested in a cluster.
    strongest : ndarray
        Positions of the controls that vary, by falling correlation with the outcome
        or a treatment.
    notes : tuple of Note
        Explanations and warnings of this stage, not yet raised.
    """

    design: Design
    repeats: tuple[CrossFit, ...]
    learners: tuple[str, ...]
    folds: str
    variance: Floats
    absorbed_df: int
    absorbed_df_clustered: int
    strongest: Ints
    notes: tuple[Note, ...]


def cross_fit(
    design: Design,
    *,
    learner: Any = "lasso",
    folds: Any = 5,
    n_rep: int = 1,
    seed: int = 0,
    blocked: bool = False,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> FirstStage:
    """Predict each target from the controls, out of fold.

    Parameters
    ----------
    design : Design
        The rows.
    learner : str, estimator or dict
        A built-in name, a scikit-learn estimator, or one of those for each of
        "outcome", "treatment" and "instrument".
    folds : int, array or splitter
        A count, a label for each of the design's rows, or a scikit-learn splitter.
    n_rep : int
        The number of random splits.
    seed : int
        Drives the folds and every unseeded learner.
    blocked : bool
        Make the folds contiguous, for a time series.
    n_jobs : int, optional
        joblib workers, for learners other than the built-in linear ones.
    progress : bool, optional
        Show a bar. By default, only for long work in a terminal or notebook.

    Returns
    -------
    FirstStage
    """
    check_options(n_rep, seed, n_jobs, progress)
    learners = read_learners(learner, design.names)
    _check_counts(design)
    plan = read_folds(folds, design, n_rep, seed)
    built_in = all(isinstance(one, str) for one in learners)
    shrinks = built_in and set(learners) != {"ols"}
    design, splits, notes = _settle_rows(design, plan, n_rep, seed, blocked, shrinks)
    for target, one in enumerate(learners):
        if not isinstance(one, str):
            check_estimator(one, design, target)

    within = demean(design) if design.absorbed else None
    inner = design if within is None else within.design
    columns = np.arange(n_controls(design)) if within is None else within.columns
    total_variance = None if within is None else within.total_variance
    absorbed_df = degrees_of_freedom(design.absorbed, ())

    layout = splits[0].layout
    source = reduce_rows(inner, splits[0])
    whole = select(source, np.ones((1, layout.n_cells), dtype=bool))
    found = checks.check_collinearity(whole, inner.names, absorbed_df, total_variance)
    outer = select(source, layout.training)
    modifiers = np.flatnonzero(
        np.isin(columns, contrasts.modifier_columns(design.names))
    )
    raw = np.array([is_classifier(one) for one in learners])
    chosen = contrasts.choose(whole, inner.names, found.left, modifiers, raw)
    notes += checks.leakage_notes(design, found.correlation, columns)
    if "ols" in map(label, learners):
        notes += checks.interpolation_notes(outer, len(found.strongest))
    plain = dummies.plain_columns(design.names, [f.name for f in design.categories])
    notes += dummies.unfitted_column_notes(
        inner.names.controls, whole, outer, plain[columns]
    ) or dummies.dummy_set_notes(design, plain, splits[0], shrinks)

    linear = all(map(is_linear, learners))
    steps = fitting.fit_linear_targets(
        design, within, learners, splits, chosen, (source, outer)
    )
    fits = list(track(steps, len(splits), progress if linear else False))
    if not linear:
        fits = fitting.fit_other_targets(
            design, within, learners, splits, chosen, fits, seed, n_jobs, progress
        )
    error = np.average(fits[0].residuals ** 2, axis=0, weights=design.weights)
    notes += checks.variation_notes(
        design.names, found, chosen.variance, error, total_variance
    )
    return FirstStage(
        design=design,
        repeats=tuple(fits),
        learners=tuple(map(label, learners)),
        folds=describe(design, splits[0], not isinstance(plan, int), blocked),
        variance=found.variance,
        absorbed_df=absorbed_df,
        absorbed_df_clustered=degrees_of_freedom(design.absorbed, design.clusters),
        strongest=columns[found.strongest],
        notes=tuple(notes),
    )


def check_options(n_rep: Any, seed: Any, n_jobs: Any, progress: Any) -> None:
    """Refuse values that are not allowed."""

    def whole(value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool)

    if not whole(n_rep) or n_rep < 1:
        raise OrthoregError(f"n_rep must be an integer of at least 1, not {n_rep!r}.")
    if not whole(seed) or seed < 0:
        raise OrthoregError(f"seed must be an integer of at least 0, not {seed!r}.")
    if n_jobs is not None and (not whole(n_jobs) or n_jobs == 0):
        raise OrthoregError(
            f"n_jobs must be None, a number of workers, or -1 for all, not {n_jobs!r}."
        )
    if progress is not None and not isinstance(progress, bool | np.bool_):
        raise OrthoregError(f"progress must be None, True or False, not {progress!r}.")


def _check_counts(design: Design) -> None:
    counts = {
        c.name: int(np.count_nonzero(np.bincount(c.codes))) for c in design.clusters
    }
    checks.check_counts(design.nobs, len(design.names.targets), counts)


def _settle_rows(
    design: Design,
    plan: int | tuple[Ints, ...],
    n_rep: int,
    seed: int,
    blocked: bool,
    shrinks: bool,
) -> tuple[Design, Sequence[Folds], list[Note]]:
    """Drop singletons, make folds and absorb nested controls, until all agree."""
    given, notes = design.nobs, []
    while True:
        rows = without_singletons(design.absorbed, design.nobs)
        if len(rows) < checks.MIN_ROWS:
            raise DataError(
                f"{given - len(rows):,} of the {given:,} rows are alone in a level of "
                f"{listing(design.names.absorbed)}, which leaves {len(rows)}. Use "
                "coarser categories."
            )
        if len(rows) < design.nobs:
            design = design.take(rows)
            plan = plan if isinstance(plan, int) else tuple(one[rows] for one in plan)
            _check_counts(design)
        design = replace(design, clusters=tuple(map(_compact, design.clusters)))
        splits = make_folds(design, plan, n_rep, seed, blocked)
        design, moved, remarks = levels.review_categories(design, splits, shrinks)
        notes += moved
        if not moved:
            break
    if design.nobs < given:
        notes.append(
            Note(
                f"{given - design.nobs:,} singleton rows, each alone in a level of "
                f"{listing(design.names.absorbed)}, were dropped."
            )
        )
    return design, splits, notes + remarks + split_cluster_notes(design, splits[0])


def _compact(factor: Factor) -> Factor:
    """Drop empty levels, so that a code is a rank among the rows kept."""
    used = np.bincount(factor.codes, minlength=len(factor.levels)) > 0
    if used.all():
        return factor
    return Factor(factor.name, (np.cumsum(used) - 1)[factor.codes], factor.levels[used])
