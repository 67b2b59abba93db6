"""Fold models that are put together from others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.learners.base import Block, FoldModels, Learned, Task, in_order
from orthoreg.saved import record


@record("blend")
@dataclass(frozen=True)
class Blend:
    """``clip([the members' predictions] @ weights, *bounds)``.

    With no weights, each member predicts one column, and they stand side by side.
    """

    members: tuple[FoldModels, ...]
    weights: Floats | None = None
    bounds: Floats | None = None  # (2, columns)

    def mix(self, *predictions: Floats) -> Floats:
        """Put the members' predictions together."""
        mixed = np.hstack(predictions)
        if self.weights is not None:
            mixed = (self.weights.T @ mixed.T).T  # column-major
        return mixed if self.bounds is None else np.clip(mixed, *self.bounds)

    def predict(self, block: Block, fold: int | None = None) -> Floats:
        """Predict by one fold's models, or by the mean over folds."""
        return self.mix(*(member.predict(block, fold) for member in self.members))

    def by_fold(self, column: int) -> list[Any]:
        """Give each fold's model of one column."""
        if self.weights is None:
            return self.members[column].by_fold(0)
        n_folds = len(self.members[0].by_fold(0))
        return [FoldFit(self, column, fold) for fold in range(n_folds)]


@dataclass(frozen=True, repr=False)
class FoldFit:
    """One fold's fit of one target."""

    models: FoldModels
    column: int
    fold: int
    columns: tuple[str, ...] = ()

    def predict(self, controls: Any) -> Floats:
        """Predict from an array or a frame with a column per control."""
        block = Block.of(in_order(controls, self.columns))
        return self.models.predict(block, self.fold)[:, self.column]


def best_share(errors: Floats) -> float:
    """Give the second of two fits' share in their mixture of least squared error.

    `errors` holds the sums of products of their held-out errors, (2, 2).
    """
    (first, both), (_, second) = errors
    return float(np.clip((first - both) / max(first - 2 * both + second, 1e-300), 0, 1))


def one_at_a_time(
    fit: Callable[[Task], Learned], task: Task, wanted: Sequence[int]
) -> Learned:
    """Fit each wanted target on each arm's rows, as a task of its own."""
    each = [fit(_one(task, j, arm)) for j in wanted for arm in range(task.n_arms)]
    first, *rest = (learned.predictions for learned in each)
    return Learned(
        first.map(lambda *columns: np.hstack(columns), *rest),
        Blend(tuple(learned.models for learned in each)),
        tuple(learned.labels[0] for learned in each),
        tuple(note for learned in each for note in learned.notes),
    )


def _one(task: Task, target: int, arm: int) -> Task:
    def narrow(block: Block) -> Block:
        weights = block.weights
        if block.arms is not None:
            weights = (block.arms == arm) * block.row_weights
        targets = block.targets[:, [target]]
        return replace(block, targets=targets, weights=weights, arms=None)

    blocks, names = task.blocks.map(narrow), (task.targets[target],)
    return replace(task, blocks=blocks, targets=names, n_arms=1, n_treatments=0)
