"""Learners that are fitted fold by fold on rows: trees, the stack, users' own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse
from statsmodels.genmod.families import Binomial

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import InMemory
from orthoreg.errors import DataError, OrthoregError
from orthoreg.learners import adapter
from orthoreg.learners.base import Block, Learned, Task, Traits
from orthoreg.learners.blend import Blend, one_at_a_time
from orthoreg.learners.estimator_sum import EstimatorSum, unwrap
from orthoreg.learners.layout import INNER_FOLDS, Layout
from orthoreg.learners.shuffle import derive
from orthoreg.learners.stack import fit_stack
from orthoreg.learners.trees import fit_boosting, fit_forest
from orthoreg.notes import Note
from orthoreg.saved import Foreign, record

_FITS = {"forest": fit_forest, "boosting": fit_boosting, "stack": fit_stack}
_DENSE_BYTES = 1e9
_GATHERED = 2e7  # numbers that are brought from Dask's workers to train on
# With more rows than this to a level, its mean of the controls' effect is stable.
_ROWS_PER_LEVEL = 30


@record("fold_estimators")
@dataclass(frozen=True)
class FoldEstimators:
    """The fitted estimators of one target."""

    models: Foreign  # a list, one per fold that holds out rows
    dense: bool  # sparse controls were expanded
    what: str  # for messages
    varying: Ints | None = None  # the controls that fixed effects do not explain
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of the family's mean

    def predict(self, block: Block, fold: int | None = None) -> Floats:
        """Predict by one of the models, or by their mean."""
        features = _features(block, self.dense, self.varying)
        models = self.models.value if fold is None else [self.models.value[fold]]
        total = sum(self._checked(model, features) for model in models)
        return np.reshape(total / len(models), (-1, 1))

    def held_out(self, block: Block, layout: Layout, folds: Ints) -> Floats:
        """Predict each row by the model of its own fold, which is one of `folds`."""
        features = _features(block, self.dense, self.varying)
        labels, values = layout.fold_of[block.subfolds], np.empty((block.nobs, 1))
        for fold, model in zip(folds, self.models.value, strict=True):
            rows = np.flatnonzero(labels == fold)
            values[rows, 0] = self._checked(model, features[rows])
        return values

    def by_fold(self, column: int) -> list[Any]:
        """Give the estimators."""
        return [unwrap(model) for model in self.models.value]

    def _checked(self, model: Any, features: Any) -> Floats:
        if not (nobs := features.shape[0]):
            return np.empty(0)
        values = np.asarray(model.predict(features), dtype=float).ravel()
        if len(values) != nobs:
            raise OrthoregError(
                f"{self.what} gave {len(values):,} predictions for {nobs:,} rows."
            )
        if bad := int((~np.isfinite(values)).sum()):
            raise DataError(f"{self.what} predicted NaN or infinity for {bad:,} rows.")
        return np.clip(values, *self.bounds)


@dataclass(frozen=True)
class FoldByFold:
    """The learner "forest", "boosting" or "stack", or a scikit-learn estimator."""

    estimator: Any

    @property
    def name(self) -> str:
        """The name in the summary; a pipeline goes by its last step."""
        last = adapter.last_step(self.estimator)
        return last if isinstance(last, str) else type(last).__name__

    @cached_property
    def traits(self) -> Traits:
        """What it is like. Of a caller's estimator, the worst is assumed."""
        if isinstance(self.estimator, str):
            return Traits(piecewise_constant=self.estimator != "stack", memorises=True)
        classifier = adapter.is_classifier(self.estimator)
        return Traits(built_in=False, classifier=classifier, memorises=True)

    def fit(self, task: Task, wanted: Sequence[int]) -> Learned:
        """Cross-fit the `wanted` targets."""
        if task.n_arms > 1:
            return one_at_a_time(lambda one: self.fit(one, [0]), task, wanted)
        learned = self._fit(task, wanted)
        if task.demean is None or _ROWS_PER_LEVEL * task.n_levels <= task.nobs:
            return learned

        # Demeaning also took out each level's mean of the function to be learnt.
        # Put back what the first pass knows of it, and learn again.
        def restored(block: Block, fitted: Floats, demeaned: Floats) -> Block:
            targets = block.targets.copy()
            targets[:, list(wanted)] += fitted - demeaned
            return replace(block, targets=targets)

        fitted = learned.predictions.keep()
        blocks = task.blocks.map(restored, fitted, task.demean(fitted))
        return self._fit(replace(task, blocks=blocks), wanted)

    def _fit(self, task: Task, wanted: Sequence[int]) -> Learned:
        from sklearn.utils.parallel import Parallel, delayed

        layout, size = task.layout, task.nobs
        if not isinstance(task.blocks, InMemory):
            size = int(_GATHERED // max(len(task.controls), 20))
        rows = task.subsample(size)
        for target in wanted:
            self._check_classifier(task, rows, target)
        varying, names = None, task.controls
        if rows.raw is not None:
            varying = np.flatnonzero(rows.dense.any(axis=0))
            names += tuple(f"{names[j]} (demeaned)" for j in varying)
        dense = self._wants_dense(rows)
        features = _features(rows, dense, varying)
        folds = np.unique(layout.fold_of[rows.subfolds])
        if rows.nobs < task.nobs:
            folds = np.arange(layout.n_folds)
        # Arrays go as arguments of their own, which Dask's backend sends only once.
        calls = (
            delayed(_fit_fold)(
                self.estimator, names, features, rows.targets[:, target],
                self._weights(rows, target), rows.subfolds, rows.clusters, layout,
                task.seed, fold,
            )
            for target in wanted
            for fold in folds.tolist()
        )  # fmt: skip
        try:
            parallel = Parallel(n_jobs=task.n_jobs, return_as="generator")
        except ValueError:  # Dask's backend cannot return a generator in every version
            parallel = Parallel(n_jobs=task.n_jobs)
        fitted = list(task.track(parallel(calls), len(wanted) * len(folds)))
        low = -np.inf if task.family is None else 0.0
        high = 1.0 if isinstance(task.family, Binomial) else np.inf
        columns = [
            FoldEstimators(
                Foreign(fitted[i * len(folds) :][: len(folds)], f"learner {self.name}"),
                dense,
                f"The learner {self.name} for {task.targets[target]}",
                varying,
                (low, high),
            )
            for i, target in enumerate(wanted)
        ]
        text = f"{self.name} was trained on {rows.nobs:,} of the {task.nobs:,} rows."
        return Learned(
            task.blocks.map(partial(_held_out, columns, layout, folds)),
            Blend(tuple(columns)),
            (self.name,) * len(wanted),
            (Note(text),) * (rows.nobs < task.nobs),
        )

    def _weights(self, rows: Block, target: int) -> Floats | None:
        """Give a cluster's whole weight to its first row, if all have the same target.

        The built-in learners would take the copies for evidence, and overfit.
        """
        weights, values = rows.weights, rows.targets[:, target]
        if rows.clusters is None or not isinstance(self.estimator, str):
            return weights
        _, first, codes = np.unique(
            rows.clusters, return_index=True, return_inverse=True
        )
        if (values[first[codes]] != values).any():
            return weights
        gathered = np.zeros(rows.nobs)
        gathered[first] = np.bincount(codes, weights)
        return gathered

    def _check_classifier(self, task: Task, rows: Block, target: int) -> None:
        if not self.traits.classifier:
            return
        name, term = self.name, task.targets[target]
        if (count := len(np.unique(rows.targets[:, target]))) > 2:
            raise OrthoregError(
                f"{name} is a classifier, and {term} takes {count:,} values, not 2. "
                "Give it a regressor, as in learner={'outcome': ..., 'treatment': ...}."
            )
        if not adapter.offers(self.estimator, "predict_proba"):
            raise OrthoregError(
                f"{name} gives no probabilities for {term}. Use a classifier with "
                "predict_proba, or a regressor."
            )

    def _wants_dense(self, rows: Block) -> bool:
        """Tell whether sparse controls must be expanded, if they can be."""
        if rows.sparse is None:
            return True
        if not isinstance(self.estimator, str) and adapter.takes_sparse(self.estimator):
            return False
        if (size := 8 * rows.nobs * rows.sparse.shape[1]) > _DENSE_BYTES:
            raise DataError(
                f"{self.name} needs dense controls, and the {rows.sparse.shape[1]:,} "
                f"sparse ones would take {size / 1e9:.1f} GB. Move categorical "
                "controls "
                'to absorb(), or use learner="lasso".'
            )
        return True


def _held_out(
    columns: list[FoldEstimators], layout: Layout, folds: Ints, block: Block
) -> Floats:
    return np.hstack([models.held_out(block, layout, folds) for models in columns])


def _features(block: Block, dense: bool, varying: Ints | None) -> Any:
    """Join the controls into one matrix, sparse if some are and `dense` allows.

    A nonlinear function of demeaned controls is not the demeaned function, so with
    fixed effects the raw controls come first.
    """
    if block.raw is not None:
        return np.hstack([block.raw, block.dense[:, varying]])
    if block.sparse is None:
        return block.dense
    if dense:
        return np.hstack([block.dense, block.sparse.toarray()])
    joined = sparse.hstack([sparse.csr_array(block.dense), block.sparse], "csr")
    if joined.nnz < 2**31:  # scikit-learn's trees take 32-bit indices only
        parts = joined.indices.astype(np.int32), joined.indptr.astype(np.int32)
        joined = sparse.csr_matrix((joined.data, *parts), shape=joined.shape)
    return joined


def _fit_fold(
    estimator: Any,
    names: tuple[str, ...],
    features: Any,
    target: Floats,
    weights: Floats | None,
    subfolds: Ints,
    clusters: Ints | None,
    layout: Layout,
    seed: int,
    fold: int,
) -> Any:
    train = layout.training[fold][subfolds]
    train = np.flatnonzero(train if weights is None else train & (weights > 0))
    target, seed = target[train], derive(seed, fold) % 2**31
    if weights is not None:
        weights = weights[train] / weights[train].mean()
        # Weights that only pick the rows need no support from the estimator.
        weights = weights if np.ptp(weights) else None
    if not features.shape[1] or not np.ptp(target):
        return EstimatorSum((), (), float(np.average(target, weights=weights)))
    if isinstance(estimator, str):
        rows = replace(
            Block.of(np.asfortranarray(features[train]), target[:, None]),
            weights=weights,
            subfolds=_inner_folds(layout, subfolds[train]),
            clusters=None if clusters is None else clusters[train],
        )
        return _FITS[estimator](rows, seed)
    return adapter.fit_estimator(
        estimator, names, features[train], target, weights, seed
    )


def _inner_folds(layout: Layout, subfolds: Ints) -> Ints:
    """Group training rows into inner folds that keep clusters or blocks whole."""
    if layout.ways == 2:
        subfolds = subfolds // (layout.k * layout.parts)
    rank = np.unique(subfolds, return_inverse=True)[1]
    if not rank.any():
        rank = np.arange(len(subfolds))
    return rank * min(rank.max() + 1, INNER_FOLDS) // (rank.max() + 1)
