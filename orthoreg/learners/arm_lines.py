"""One design for all arms: lines that they share, and each arm's departures from them.

Fitted apart, every arm would have to learn all the slopes from its own rows.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Block, Task
from orthoreg.learners.linear import LinearFolds


@dataclass(frozen=True)
class ArmLines:
    """Multiplies the controls and a constant by some factors, which differ by arm.

    The first factor is one, and the others are the arms' dummies less their means.
    """

    shares: Floats  # of the arms
    centre: Floats  # of the dense controls
    n_sparse: int

    @classmethod
    def of(cls, task: Task) -> "ArmLines":
        """Centre on a task's rows, so that no origin or order of the arms matters."""
        count, p = task.n_arms, len(task.controls)

        def sums(block: Block) -> Floats:
            assert block.arms is not None
            weights = block.row_weights
            return np.r_[np.bincount(block.arms, weights, count), weights @ block.dense]

        total = task.blocks.reduce(sums)
        shares, centre = np.split(total / total[:count].sum(), [count])
        return cls(shares, centre, p - len(centre))

    @property
    def factors(self) -> Floats:
        """Each arm's, (arms, factors). Two arms need only one dummy."""
        count = len(self.shares)
        return np.c_[
            np.ones(count), (np.eye(count) - self.shares)[:, int(count == 2) :]
        ]

    @property
    def places(self) -> Ints:
        """The design's column for each factor, times the constant and each control."""
        count, d = self.factors.shape[1], 1 + len(self.centre)
        parts = np.split(np.arange(count * (d + self.n_sparse)), [count * d])
        return np.hstack([x.reshape(count, -1) for x in parts])

    def design(self, block: Block, arm: int | None = None) -> Block:
        """Give the rows as they are, or as if all were in one `arm`."""
        assert block.arms is not None
        arms = block.arms if arm is None else np.full(block.nobs, arm)
        factors = self.factors[arms].T
        z = np.vstack([np.ones(block.nobs), block.dense.T - self.centre[:, None]])
        dense = (factors[:, None] * z).reshape(len(factors) * len(z), block.nobs).T
        rest = block.sparse
        if rest is not None:
            rest = sparse.hstack([rest.multiply(x[:, None]) for x in factors], "csr")
        return replace(block, dense=dense, sparse=rest, arms=None)

    def task(self, task: Task) -> Task:
        """Restate a task as one without arms."""
        names = tuple(map(str, range(self.places.size)))
        return replace(
            task, blocks=task.blocks.map(self.design), controls=names, n_arms=1
        )

    def by_arm(self, models: LinearFolds) -> tuple[LinearFolds, ...]:
        """Turn models of the design into those of each target and arm."""
        coef = self.factors @ models.coef[..., self.places]
        at_zero = models.intercept - models.coef @ models.centre
        intercept = at_zero[..., None] + coef[..., 0]
        return tuple(
            replace(
                models,
                centre=np.r_[self.centre, np.zeros(self.n_sparse)],
                coef=coef[:, j, [arm], 1:],
                intercept=intercept[:, j, [arm]],
            )
            for j, arm in np.ndindex(coef.shape[1:3])
        )
