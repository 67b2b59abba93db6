"""The model of one fold, for the learners that are fitted on its rows."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from threadpoolctl import ThreadpoolController

from orthoreg._typing import Floats
from orthoreg.learners.base import Block, FoldModels
from orthoreg.saved import record


@record("estimator_sum")
@dataclass(frozen=True)
class EstimatorSum:
    """One fold's model of one target: intercept + Σ weight·member(controls).

    A member is a fitted estimator, another such sum, or a learner's `FoldModels`.
    """

    members: tuple[Any, ...]
    weights: tuple[float, ...]
    intercept: float = 0.0
    # What the members read in place of an array: each control's bin, or a frame.
    edges: tuple[Floats, ...] | None = None
    columns: tuple[str, ...] | None = None
    probability: bool = False  # they are classifiers, and give their second class's

    @property
    def holds_no_rows(self) -> bool:
        """Whether it is all our own, and not a wrapper of the caller's estimator."""
        return self.columns is None and not self.probability

    def predict(self, controls: Any) -> Floats:
        """Predict from an array of the controls."""
        total = np.full(controls.shape[0], self.intercept)
        if self.columns is not None:
            controls = as_frame(controls, self.columns)
        elif self.edges is not None:
            controls = binned(np.asarray(controls), self.edges)
        with nullcontext() if self.edges is None else limited_threads(len(total)):
            for weight, member in zip(self.weights, self.members, strict=True):
                total += weight * np.ravel(self._predict_by(member, controls))
        return total

    def _predict_by(self, member: Any, controls: Any) -> Floats:
        if self.probability:
            return np.asarray(member.predict_proba(controls), dtype=float)[:, 1]
        if isinstance(member, FoldModels):
            controls = Block.of(np.asarray(controls, dtype=float))
        return np.asarray(member.predict(controls), dtype=float)


def binned(controls: Floats, edges: tuple[Floats, ...]) -> Floats:
    """Replace each value by the number of its column's edges below it."""
    bins = np.empty(controls.shape, order="F")
    for j, cuts in enumerate(edges):
        bins[:, j] = cuts.searchsorted(controls[:, j])
    return bins


@cache
def _controller() -> ThreadpoolController:
    import sklearn.ensemble  # noqa: F401  (loads the OpenMP runtime to be limited)

    return ThreadpoolController().select(user_api="openmp")


def limited_threads(nobs: int) -> AbstractContextManager[Any]:
    """Keep trees to one thread on few rows, where threads wait more than they work."""
    return _controller().limit(limits=1 if nobs < 20_000 else None)


def as_frame(features: Any, columns: Sequence[str]) -> pd.DataFrame:
    """Name the columns of a dense or sparse matrix."""
    values = features.toarray() if sparse.issparse(features) else features
    return pd.DataFrame(values, columns=list(columns))


def unwrap(model: Any) -> Any:
    """Give the estimator itself, as its user would call it."""
    wraps = isinstance(model, EstimatorSum) and not model.holds_no_rows
    return unwrap(model.members[0]) if wraps else model
