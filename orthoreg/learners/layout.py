"""Which rows train, validate and test each fold's model.

Rows are grouped into subfolds, the smallest sets that any split tells apart, so every
sample is a mask over subfolds and its Gram matrix is a sum of theirs.
"""

from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Bools, Ints

INNER_FOLDS = 4  # into which a learner that is fitted on rows splits its training rows


@dataclass(frozen=True)
class InnerSplits:
    """The splits that choose a penalty. Folds of one group share the choice."""

    training: Bools  # (distinct training samples, subfolds)
    validation: Bools  # (distinct validation samples, subfolds)
    trained_on: Ints  # per split, a row of `training`
    validated_on: Ints  # per split, a row of `validation`
    serves: Bools  # (groups, splits)
    group: Ints  # per fold


@dataclass(frozen=True)
class Layout:
    """`k` folds, or with two `ways` k x k, each cut into `parts` per way."""

    k: int
    ways: int = 1

    @property
    def parts(self) -> int:
        """Subfolds per fold and way. With four folds, the others can validate."""
        return {2: 4, 3: 2}.get(self.k, 1)

    @property
    def n_folds(self) -> int:
        """The number of fold models."""
        return int(self.k**self.ways)

    @property
    def n_subfolds(self) -> int:
        """The number of subfolds."""
        return int((self.k * self.parts) ** self.ways)

    @property
    def fold_of(self) -> Ints:
        """The fold that holds out each subfold."""
        fold = np.repeat(np.arange(self.k), self.parts)
        return fold if self.ways == 1 else np.add.outer(fold * self.k, fold).ravel()

    @property
    def training(self) -> Bools:
        """Each fold's training subfolds: those that share no way's fold with it."""
        if self.k == 1:  # no splitting
            return np.ones((1, 1), dtype=bool)
        fold = np.repeat(np.arange(self.k), self.parts)
        return self._crossed(fold != np.arange(self.k)[:, None])

    def inner(self, thin: bool = False) -> InnerSplits:
        """Split each fold's training subfolds, sharing fits between folds.

        A model trained without groups a and b serves a when validated on b, and b
        when validated on a. With `thin`, the groups are paired off: 0 with 1, 2 with
        3, and an odd last one with 0. Two ways have small subfolds, so there each group
        is paired with both its neighbours.
        """
        n_groups = self.k if self.k <= 6 else 5
        group = np.arange(self.k) * n_groups // self.k
        of_subfold = np.repeat(group, self.parts)
        piece = of_subfold if self.parts == 1 else np.arange(len(of_subfold))
        partner = np.arange(n_groups) ^ 1 if self.ways == 1 else np.arange(n_groups) + 1
        partner[partner == n_groups] = 0
        paired = thin and self.parts == 1
        pairs = [
            (a, b)
            for a in range(n_groups)
            for b in sorted(set(piece[of_subfold != a].tolist()))
            if not paired or partner[a] == b or partner[b] == a
        ]
        served, held = np.array(pairs).T[:, :, None]
        training, trained_on = _distinct(
            self._crossed((of_subfold != served) & (piece != held))
        )
        validation, validated_on = _distinct(self._crossed(piece == held))
        serves = self._crossed(np.arange(n_groups)[:, None] == served.T)
        if self.ways == 2:
            group = np.add.outer(group * n_groups, group).ravel()
        return InnerSplits(
            training, validation, trained_on, validated_on, serves, group
        )

    def _crossed(self, masks: Bools) -> Bools:
        return masks if self.ways == 1 else np.kron(masks, masks)


def _distinct(masks: Bools) -> tuple[Bools, Ints]:
    """Give the distinct masks, earlier subfolds first, and each one's place."""
    keys = [row.tobytes() for row in masks]
    places = {key: i for i, key in enumerate(sorted(set(keys), reverse=True))}
    position = np.array([places[key] for key in keys])
    distinct = np.empty((len(places), masks.shape[1]), dtype=bool)
    distinct[position] = masks
    return distinct, position
