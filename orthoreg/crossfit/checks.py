"""Refuse data that cannot identify the effect, and warn of those that barely do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Names
from orthoreg.errors import DataError, IdentificationError
from orthoreg.learners.base import Task
from orthoreg.learners.covariances import FoldCovariances, regress, whole_covariances
from orthoreg.learners.least_squares import least_squares_fit, spare_rows
from orthoreg.notes import Note, listing

MIN_ROWS = 10
# Shares of variance this small are rounding.
_EXACT = 1e-12


@dataclass(frozen=True)
class Findings:
    """What least squares on all the rows says of each target, net of any effects."""

    variance: Floats  # (t,)
    total_variance: Floats  # before absorbing
    beyond_modifiers: Floats  # the variance that the effect modifiers leave
    unexplained: Floats  # the share of the variance that the controls leave, or 1
    best_control: Floats  # the largest R² of a single control
    strongest: Ints  # the controls that vary, strongest first
    rank: int  # of the controls, as far as the rows can show it
    notes: tuple[Note, ...] = ()


def check_counts(nobs: int, n_targets: int, clusters: dict[str, int]) -> None:
    """Refuse too few rows or clusters."""
    needed = max(MIN_ROWS, 2 * n_targets)
    if nobs < needed:
        raise DataError(
            f"There are {nobs} usable rows, and cross-fitting needs at least {needed}."
        )
    for name, count in clusters.items():
        if count < 2:
            raise DataError(
                f"{name} has 1 cluster, and clustered errors need at least 2. "
                "Cluster at a finer level, or not at all."
            )


def modifier_columns(names: Names) -> Ints:
    """Give the positions of the controls that a treatment is multiplied by."""
    spans = [range(t.start, t.stop) for t in names.control_terms if t.modifier]
    return np.array([j for span in spans for j in span], dtype=int)


def _role(names: Names, target: int) -> str:
    treatment = "treatment" if target <= len(names.treatments) else "instrument"
    return f"{treatment if target else 'outcome'} {names.targets[target]}"


def _refusal(target: int, text: str) -> Exception:
    return IdentificationError(text) if target else DataError(text)


def check_variables(
    task: Task, data: Dataset, columns: Ints, absorbed_df: int, total: Floats | None
) -> Findings:
    """Check the outcome, treatments and instruments against the controls.

    The task's controls are the data's `columns`. With absorbed effects, `total` is the
    targets' variance before absorbing.
    """
    names, whole = data.names, whole_covariances(task)
    t, p = len(names.targets), len(columns)
    modifiers = np.flatnonzero(np.isin(columns, modifier_columns(names)))
    for j in np.flatnonzero(whole.scale[0, p:] == 0).tolist():
        if total is None or total[j] == 0:
            text = f"The {_role(names, j)} is constant in all {data.nobs:,} rows."
            if dropped := data.template.n_missing:
                text += (
                    f" {dropped:,} others were dropped for missing values: leave out "
                    "any control that is recorded only for some values of it."
                )
            raise _refusal(j, text)
        raise _refusal(
            j,
            f"The {_role(names, j)} has no variation left once "
            f"{listing(names.absorbed)} is absorbed: the fixed effects determine it. "
            "Use coarser effects or, if it is set for whole groups, leave those out of "
            "the formula and cluster by them.",
        )
    beyond = np.diag(regress(whole, modifiers, t)[0]) if len(modifiers) else np.ones(t)
    for j in (1 + np.flatnonzero(beyond[1:] < _EXACT)).tolist():
        raise IdentificationError(
            f"The {_role(names, j)} does not vary given what it is multiplied by, so "
            "its effect cannot be estimated. Its group may have one row, or one value "
            "of the treatment: merge that group with another, or leave it out with "
            "subset=."
        )
    correlation = whole.with_targets(t)[0]
    for j, column in np.argwhere(1 - correlation**2 < _EXACT).tolist():
        raise _refusal(
            j,
            f"The control {task.controls[column]} is a copy of the {_role(names, j)}"
            f", up to units{' and fixed effects' if names.absorbed else ''}. "
            "Remove it from nuisance().",
        )
    left, coef, used = least_squares_fit(task, absorbed_df)
    _check_variation(names, left, coef, columns[used])
    # Chosen or nearly saturating controls flatter the fit.
    usable, room = np.flatnonzero(whole.scale[0, :p]), spare_rows(task, absorbed_df)
    spare = room - len(usable)
    honest = len(used) == len(usable) and spare >= 10
    strength = np.round((correlation[: 1 + len(names.treatments)] ** 2).max(axis=0), 10)
    variance = whole.scale[0, p:] ** 2
    return Findings(
        variance,
        variance if total is None else total,
        variance * beyond,
        np.diag(left) * room / spare if honest else np.ones(t),
        (correlation**2).max(axis=1, initial=0.0),
        columns[usable[np.argsort(-strength[usable], kind="stable")]],
        int(np.count_nonzero(coef.any(axis=0))),
    )


def _check_variation(names: Names, left: Floats, coef: Floats, columns: Ints) -> None:
    for j in np.flatnonzero(np.diag(left) < _EXACT).tolist()[::-1]:
        size = np.abs(coef[j])
        order = np.argsort(-size)[: np.count_nonzero(size > 1e-5 * size.max())]
        terms = [names.controls[c] for c in columns[order]] + list(names.absorbed)
        raise _refusal(
            j,
            f"The {_role(names, j)} has no variation left: the controls determine it "
            f"exactly ({listing(terms)}). Remove those that it is computed from."
            + " If one only names the groups that it is set for, cluster by that."
            * bool(j),
        )
    k = len(names.treatments)
    for role, group, span in (
        ("treatments", names.treatments, slice(1, 1 + k)),
        ("instruments", names.instruments, slice(1 + k, None)),
    ):
        if len(group) < 2:
            continue
        values, vectors = np.linalg.eigh(left[span, span])
        involved = (np.abs(vectors[:, values < _EXACT]) > 1e-4).any(axis=1)
        if involved.any():
            raise IdentificationError(
                f"The {role} {listing([group[j] for j in np.flatnonzero(involved)])} "
                "are collinear, given the controls. Remove one of them."
            )


def variation_notes(names: Names, found: Findings, error: Floats) -> list[Note]:
    """Warn of treatments and instruments with almost no variation left.

    `error` is each target's mean squared out-of-fold residual. Many controls may
    together explain nearly everything and still leave as much noise as any one of them
    contributes, so the bar falls with the strongest control's share.
    """
    notes = []
    for j in range(1, len(names.targets)):
        left = min(error[j], found.unexplained[j] * found.variance[j])
        share = left / found.beyond_modifiers[j]
        bar = 1e-3 * found.best_control[j]
        if j <= len(names.discrete) and names.discrete[j - 1]:
            bar = 0.02  # next to no overlap between treated and untreated rows
        overall = share * found.variance[j] / found.total_variance[j]
        if share < bar or overall < 1e-5:
            notes.append(
                Note(
                    f"The {_role(names, j)} has almost no variation left: the controls"
                    f"{' and fixed effects' if names.absorbed else ''} explain all "
                    f"but {max(overall, 0):.1e} of its variance. The estimate and its "
                    "interval are unreliable; look for a control that restates it.",
                    warning=True,
                )
            )
    return notes


def misfit_notes(r2: Mapping[Any, float], units: int) -> list[Note]:
    """Tell of targets whose out-of-fold R² is below zero.

    A loss of 1 / sqrt(`units`) in R² can move the estimate by a standard error.
    """
    worse = {name: value for name, value in r2.items() if value < -0.01}
    if not worse:
        return []
    least = min(worse.values())
    text = (
        f"The first stage predicts {listing(list(worse), 4)} worse than the mean does "
        f"(out-of-fold R-squared {least:.2f})."
    )
    if least > -max(0.02, 1.5 * units**-0.5):
        return [Note(text)]
    advice = (
        "The learner overfits, or must extrapolate to the rows that the folds hold "
        "out, so the estimate may be biased. Try a simpler learner, or fewer controls."
    )
    return [Note(f"{text} {advice}", warning=True)]


def interpolation_notes(outer: FoldCovariances, n_controls: int) -> list[Note]:
    """Warn that least squares has no more training rows than it has controls."""
    nobs = int(outer.count[outer.count >= 2].min())
    if n_controls < nobs - 1:
        return []
    return [
        Note(
            f'learner="ols" fits {n_controls:,} controls to {nobs:,} training rows, so '
            'it interpolates them and the estimate is unreliable. Use "lasso".',
            warning=True,
        )
    ]
