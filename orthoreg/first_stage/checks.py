"""Refuse data that cannot identify the effect, and warn of those that barely do."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack, solve_triangular

from orthoreg._typing import Floats, Ints
from orthoreg.design import Design, Names
from orthoreg.errors import DataError, IdentificationError
from orthoreg.first_stage.samples import Samples
from orthoreg.first_stage.within import dense_columns
from orthoreg.notes import Note, listing

MIN_ROWS = 10
# Shares of variance this small are rounding.
_EXACT = 1e-12


@dataclass(frozen=True)
class Survey:
    """What the whole sample's correlations say of each target."""

    variance: Floats  # (t,)
    correlation: Floats  # (t, p), with the controls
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


def survey(
    whole: Samples,
    names: Names,
    absorbed_df: int = 0,
    total_variance: Floats | None = None,
) -> Survey:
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
    left, coef = _regress(whole, columns, t)
    _check_variation(names, left, coef, columns)
    # Chosen or nearly saturating controls flatter the fit.
    spare = room - len(usable)
    honest = len(columns) == len(usable) and spare >= 10
    unexplained = np.diag(left) * room / spare if honest else np.ones(t)
    strength = np.round((correlation[: 1 + len(names.treatments)] ** 2).max(axis=0), 10)
    strongest = usable[np.argsort(-strength[usable], kind="stable")]
    return Survey(whole.scale[0, p:] ** 2, correlation, unexplained, strongest)


def _regress(whole: Samples, columns: Ints, t: int) -> tuple[Floats, Floats]:
    """Give standardised targets' residual covariance and (t, columns) coefficients."""
    q, size = whole.mean.shape[1], len(columns)
    matrix = whole.correlation(0, np.concatenate([columns, np.arange(q - t, q)]))
    left, coef = matrix[size:, size:], np.zeros((t, size))
    if not size:
        return left, coef
    factor, order, rank, _ = lapack.dpstrf(matrix[:size, :size].T, tol=_EXACT, lower=1)
    order, factor = order[:rank] - 1, factor[:rank, :rank]
    half = solve_triangular(
        factor, matrix[order, size:], lower=True, check_finite=False
    )
    coef[:, order] = solve_triangular(
        factor, half, lower=True, trans=1, check_finite=False
    ).T
    return left - half.T @ half, coef


def _pursue(whole: Samples, t: int, limit: int) -> Ints:
    """Pick up to `limit` controls greedily, by what they add for some target."""
    q = whole.mean.shape[1]
    columns = np.empty(0, dtype=int)
    while len(columns) < limit:
        residual = np.eye(t, q, q - t)
        residual[:, columns] = -_regress(whole, columns, t)[1]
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
    names: Names, found: Survey, error: Floats, total_variance: Floats | None = None
) -> list[Note]:
    """Warn of treatments and instruments with almost no variation left.

    `error` is each target's mean squared out-of-fold residual. Many controls may
    together explain nearly everything and still leave as much noise as any one of
    them contributes, so the bar falls with the strongest control's share.
    """
    notes = []
    total = found.variance if total_variance is None else total_variance
    for j in range(1, len(names.targets)):
        share = min(error[j] / found.variance[j], found.unexplained[j])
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


def interpolation_notes(outer: Samples, n_controls: int) -> list[Note]:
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
    """Warn of controls that order the rows as the outcome does, such as its exp.

    `correlation` is the outcome's with the controls at `columns`, after absorbing.
    Any block of rows will do for `design`.
    """
    size = np.abs(correlation)
    suspects = np.argsort(-size, kind="stable")[:10]
    # Fixed effects alone can make two columns rank the rows nearly alike.
    bar = 0.9999 if design.absorbed else 0.998
    alike = columns[np.sort(suspects[size[suspects] > 0.1])]
    for limit, level in ((100, 0.9), (20_000, bar)):
        if len(alike):
            rows = np.arange(0, design.nobs, max(design.nobs // limit, 1))
            values = _rows_of(design, rows, alike)
            alike = alike[_rank_agreement(design.outcome[rows], values) > level]
    return [
        Note(
            f"The control {design.names.controls[j]} nearly equals the outcome "
            f"{design.names.outcome}, up to a transformation. If it is computed from "
            "the outcome it leaks it, and the estimate is wrong: remove it.",
            warning=True,
        )
        for j in np.union1d(alike, columns[size > 0.998])
    ]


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
