"""Refuse data that cannot identify the effect, and warn of those that barely do."""

from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.within import dense_columns
from orthoreg.design import Design, Names
from orthoreg.errors import DataError, IdentificationError
from orthoreg.learners.covariances import FoldCovariances, regress
from orthoreg.notes import Note, listing

MIN_ROWS = 10
# Shares of variance this small are rounding.
_EXACT = 1e-12


@dataclass(frozen=True)
class Collinearity:
    """What the whole sample's correlations say of each target."""

    variance: Floats  # (t,)
    correlation: Floats  # (t, p), with the controls
    left: Floats  # (t, t) covariance of what least squares leaves, standardised
    unexplained: Floats  # (t,) share of variance that least squares leaves, or 1
    strongest: Ints  # the controls that vary, strongest first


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


def _role(names: Names, target: int) -> str:
    treatment = "treatment" if target <= len(names.treatments) else "instrument"
    return f"{treatment if target else 'outcome'} {names.targets[target]}"


def _refusal(target: int, text: str) -> Exception:
    return IdentificationError(text) if target else DataError(text)


def check_collinearity(
    whole: FoldCovariances,
    names: Names,
    absorbed_df: int = 0,
    total_variance: Floats | None = None,
) -> Collinearity:
    """Check the targets against the controls, from one sample of all the rows.

    With absorbed effects, `total_variance` is the targets' before absorbing.
    """
    t, nobs = len(names.targets), int(whole.count[0])
    p = whole.mean.shape[1] - t
    for j in np.flatnonzero(whole.scale[0, p:] == 0).tolist():
        if total_variance is None or total_variance[j] == 0:
            raise _refusal(
                j, f"The {_role(names, j)} is constant in all {nobs:,} rows."
            )
        raise _refusal(
            j,
            f"The {_role(names, j)} has no variation left once "
            f"{listing(names.absorbed)} is absorbed: the fixed effects determine it. "
            "Absorb coarser effects.",
        )
    correlation = whole.with_targets(t)[0]
    for j, column in np.argwhere(1 - correlation**2 < _EXACT).tolist():
        raise _refusal(
            j,
            f"The control {names.controls[column]} is a copy of the {_role(names, j)}"
            f", up to units{' and fixed effects' if names.absorbed else ''}. "
            "Remove it from nuisance().",
        )
    usable = np.flatnonzero(whole.scale[0, :p])
    # Enough controls fit anything, so only an exact fit by fewer means something.
    room = nobs - max(absorbed_df, 1) - t - 2
    columns = usable
    if len(usable) > room or (whole.rows is not None and len(usable) > 2000):
        columns = _pursue(whole, t, min(room // 2, 500))
    left, coef = regress(whole, columns, t)
    _check_variation(names, left, coef, columns)
    # Chosen or nearly saturating controls flatter the fit.
    spare = room - len(usable)
    honest = len(columns) == len(usable) and spare >= 10
    unexplained = np.diag(left) * room / spare if honest else np.ones(t)
    strength = np.round((correlation[: 1 + len(names.treatments)] ** 2).max(axis=0), 10)
    strongest = usable[np.argsort(-strength[usable], kind="stable")]
    return Collinearity(
        whole.scale[0, p:] ** 2, correlation, left, unexplained, strongest
    )


def _pursue(whole: FoldCovariances, t: int, limit: int) -> Ints:
    """Pick up to `limit` controls greedily, by what they add for some target."""
    q = whole.mean.shape[1]
    columns = np.empty(0, dtype=int)
    while len(columns) < limit:
        residual = np.eye(t, q, q - t)
        residual[:, columns] = -regress(whole, columns, t)[1]
        gain = np.abs(whole.correlate(residual[None], np.zeros(1, int))[0, :, :-t])
        batch = min(max(len(columns) // 2, 1), limit - len(columns))
        ranked = np.argsort(-np.round(gain, 10), axis=1, kind="stable").T.ravel()
        new = ranked[:batch] if batch >= t else ranked[: min(t, limit - len(columns))]
        grown = np.union1d(columns, new)
        if len(grown) == len(columns):
            break
        columns = grown
    return columns


def _check_variation(names: Names, left: Floats, coef: Floats, columns: Ints) -> None:
    for j in np.flatnonzero(np.diag(left) < _EXACT).tolist()[::-1]:
        size = np.abs(coef[j])
        order = np.argsort(-size)[: np.count_nonzero(size > 1e-5 * size.max())]
        terms = [names.controls[c] for c in columns[order]] + list(names.absorbed)
        raise _refusal(
            j,
            f"The {_role(names, j)} has no variation left: the controls determine it "
            f"exactly ({listing(terms)}). Remove those that it is computed from.",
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


def variation_notes(
    names: Names,
    found: Collinearity,
    variance: Floats,
    error: Floats,
    total_variance: Floats | None = None,
) -> list[Note]:
    """Warn of treatments and instruments with almost no variation left.

    `variance` is each target's beyond its modifiers, and `error` its mean squared
    out-of-fold residual. Many controls may together explain nearly everything and
    still leave as much noise as any one of them contributes, so the bar falls with
    the strongest control's share.
    """
    notes = []
    total = found.variance if total_variance is None else total_variance
    for j in range(1, len(names.targets)):
        left = min(error[j], found.unexplained[j] * found.variance[j])
        share = left / variance[j]
        bar = 1e-3 * (found.correlation[j] ** 2).max(initial=0.0)
        if j <= len(names.discrete) and names.discrete[j - 1]:
            bar = 0.02  # next to no overlap between treated and untreated rows
        overall = share * found.variance[j] / total[j]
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


def leakage_notes(design: Design, correlation: Floats, columns: Ints) -> list[Note]:
    """Warn of controls that order the rows as a target does, such as its exp.

    `correlation` is the targets' with the controls at `columns`, after absorbing.
    Any block of rows will do for `design`.
    """
    names, size = design.names, np.abs(correlation)
    leaks = np.union1d(_alike(design, 0, size[0], columns), columns[size[0] > 0.998])
    texts = [
        f"The control {names.controls[j]} nearly equals the outcome {names.outcome}, "
        "up to a transformation. If it is computed from the outcome it leaks it, and "
        "the estimate is wrong: remove it."
        for j in leaks
    ]
    for target in range(1, len(size)):
        suspects = np.where(size[target] > 0.5, size[target], 0.0)
        texts += [
            f"The control {names.controls[j]} is a transformation of the "
            f"{_role(names, target)}. Holding it fixed leaves no real variation, and "
            "the estimate is wrong: remove the control."
            for j in _alike(design, target, suspects, columns)
            if _is_monotone(design.targets[:, target], dense_columns(design, j[None]))
        ]
    return [Note(text, warning=True) for text in texts]


def _alike(design: Design, target: int, size: Floats, columns: Ints) -> Ints:
    """Find the controls, of correlation `size`, that rank the rows as a target does."""
    if design.nobs < MIN_ROWS:  # a tiny partition
        return columns[:0]
    suspects = np.argsort(-size, kind="stable")[:10]
    # Fixed effects alone can make two columns rank the rows nearly alike.
    bar = 0.9999 if design.absorbed else 0.998
    alike = columns[np.sort(suspects[size[suspects] > 0.1])]
    for limit, level in ((100, 0.9), (20_000, bar)):
        if len(alike):
            rows = np.arange(0, design.nobs, max(design.nobs // limit, 1))
            values = _rows_of(design, rows, alike)
            alike = alike[_rank_agreement(design.targets[rows, target], values) > level]
    return alike


def _is_monotone(values: Floats, column: Floats) -> bool:
    """Tell a function of `values` from a close companion, such as their lag."""
    return any(
        (np.diff(other[np.lexsort((other, values))]) >= 0).all()
        for other in (column[:, 0], -column[:, 0])
    )


def _rows_of(design: Design, rows: Ints, columns: Ints) -> Floats:
    if columns[-1] < design.dense.shape[1]:
        return design.dense[np.ix_(rows, columns)]
    return dense_columns(design, columns)[rows]


def _rank_agreement(outcome: Floats, columns: Floats) -> Floats:
    """Give absolute Spearman correlations, or an undecided 0.95 for a constant."""
    ranks = np.empty((1 + columns.shape[1], len(outcome)))
    for j, values in enumerate((outcome, *columns.T)):
        ordered = np.sort(values)
        ranks[j] = ordered.searchsorted(values) + ordered.searchsorted(values, "right")
    ranks -= len(outcome)
    norms = np.linalg.norm(ranks, axis=1)
    if not norms[0]:
        return np.full(columns.shape[1], 0.95)
    return np.abs(ranks[1:] @ ranks[0]) / np.maximum(norms[1:] * norms[0], 1.0)
