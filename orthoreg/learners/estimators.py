"""Cross-fit learners that need rows: one task per repeat, target and fold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.folds import Folds
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.learners.adapter import fit_learner, label
from orthoreg.learners.shuffle import derive

_DENSE_BYTES = 1e9


def features_of(design: Design, dense: bool) -> Any:
    """Join the controls into one matrix, sparse if some are and `dense` allows."""
    if design.sparse is None:
        return design.dense
    if dense:
        return np.hstack([design.dense, design.sparse.toarray()])
    joined = sparse.hstack([sparse.csr_array(design.dense), design.sparse], "csr")
    if joined.nnz < 2**31:  # scikit-learn's trees take 32-bit indices only
        parts = joined.indices.astype(np.int32), joined.indptr.astype(np.int32)
        joined = sparse.csr_matrix((joined.data, *parts), shape=joined.shape)
    return joined


def wants_dense(learner: Any, design: Design) -> bool:
    """Tell whether sparse controls must be expanded for a learner, if they can be."""
    if design.sparse is None:
        return True
    if not isinstance(learner, str) and _takes_sparse(learner):
        return False
    size = 8 * design.nobs * design.sparse.shape[1]
    if size > _DENSE_BYTES:
        raise DataError(
            f"{label(learner)} needs dense controls, and the {design.sparse.shape[1]:,}"
            f" sparse ones would take {size / 1e9:.1f} GB. Move categorical controls "
            'to absorb(), or use learner="lasso".'
        )
    return True


def _takes_sparse(estimator: Any) -> bool:
    from sklearn.utils import get_tags

    if hasattr(estimator, "steps"):
        return all(_takes_sparse(step) for _, step in estimator.steps)
    try:
        return bool(get_tags(estimator).input_tags.sparse)
    except AttributeError:
        return False


def predict(model: Any, features: Any, what: str) -> Floats:
    """Give a fitted model's predictions, which must be one finite number a row."""
    values = np.asarray(model.predict(features), dtype=float).ravel()
    if len(values) != features.shape[0]:
        raise OrthoregError(
            f"{what} gave {len(values):,} predictions for {features.shape[0]:,} rows."
        )
    if bad := int((~np.isfinite(values)).sum()):
        raise DataError(f"{what} predicted NaN or infinity for {bad:,} rows.")
    return values


@dataclass(frozen=True)
class Job:
    """One target to cross-fit on one split."""

    learner: Any
    features: Any
    target: Floats
    weights: Floats | None
    folds: Folds
    seed: int
    what: str  # for messages


def fold_tasks(jobs: Sequence[Job]) -> list[tuple[int, int]]:
    """List the pairs of a job and a fold with rows to predict."""
    return [
        (i, int(fold))
        for i, job in enumerate(jobs)
        for fold in np.unique(job.folds.labels)
    ]


def run(jobs: Sequence[Job], n_jobs: int | None) -> Iterator[tuple[Any, Floats]]:
    """Yield the model and held-out predictions of each of `fold_tasks`, in order."""
    from joblib import Parallel, delayed

    # Arrays go as arguments of their own, which Dask's backend sends only once.
    calls = (
        delayed(_fit_fold)(*vars(jobs[i]).values(), fold)
        for i, fold in fold_tasks(jobs)
    )
    # Dask's backend cannot return a generator in every version.
    try:
        parallel = Parallel(n_jobs=n_jobs, return_as="generator")
    except ValueError:
        parallel = Parallel(n_jobs=n_jobs)
    yield from parallel(calls)


def _fit_fold(
    learner: Any,
    features: Any,
    target: Floats,
    weights: Floats | None,
    folds: Folds,
    seed: int,
    what: str,
    fold: int,
) -> tuple[Any, Floats]:
    train = np.flatnonzero(folds.layout.training[fold][folds.cells])
    model = fit_learner(
        learner,
        features[train],
        target[train],
        None if weights is None else weights[train] / weights[train].mean(),
        _inner_folds(folds, train),
        derive(seed, fold) % 2**31,
    )
    return model, predict(model, features[np.flatnonzero(folds.labels == fold)], what)


def _inner_folds(folds: Folds, train: Ints) -> Ints:
    """Group training rows into up to four folds that keep clusters or blocks whole."""
    layout, cells = folds.layout, folds.cells[train]
    if layout.ways == 2:
        cells = cells // (layout.k * layout.parts)
    rank = np.unique(cells, return_inverse=True)[1]
    if not rank.any():
        rank = np.arange(len(train))
    return rank * min(rank.max() + 1, 4) // (rank.max() + 1)
