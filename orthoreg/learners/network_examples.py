"""The rows on which networks are trained, and what a fit gains on them."""

from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats, Ints

_PER_DF = 1.4  # the χ² that training fits to normal noise
_NORMAL_TAILS = 3.5  # a kurtosis that normal noise seldom passes
_PER_T = 5.0  # a gain over its squared t statistic, which for a curve is four


class Examples(NamedTuple):
    """A weighted regression on a network of some `inputs`, and on lines `beside` it."""

    inputs: Floats
    target: Floats  # standardised
    root: Floats  # of the weights, whose mean is one
    beside: Floats  # times that root; orthogonal, and of mean square one
    shared: float  # so many rows tell as much as one independent row would
    n_arms: int  # that have outputs of their own, and end the inputs

    @classmethod
    def of(
        cls,
        inputs: Floats,
        target: Floats,
        root: Floats,
        beside: Floats,
        shared: float,
        n_arms: int,
        order: Ints,
    ) -> "Examples":
        """Take the rows in `order`, make their lines orthogonal, and round them.

        Training magnifies any difference, so it must not see those of rounding.
        """
        beside = beside[:, order].astype(float)
        gram = beside @ beside.T / len(order) + 1e-9 * np.eye(len(beside))
        beside = np.linalg.solve(np.linalg.cholesky(gram), beside)
        inputs, target, root = (x[..., order] for x in (inputs, target, root))
        inputs, target, root, beside = (
            np.round(x * 1024).astype(np.float32) / 1024
            for x in (inputs, target, root, beside)
        )
        return cls(inputs, target, root, beside, shared, n_arms)

    @property
    def n_controls(self) -> int:
        """The number of controls, each of which is two inputs."""
        return (len(self.inputs) - self.n_arms) // 2

    def gain(self, before: Floats, after: Floats, df: float) -> float:
        """Give the χ² that a fit surely gains beyond the cost of its `df`, or −∞.

        Training seeks out wild rows, such as the largest fortunes in a survey. So a
        weight costs more where the noise has long tails, and a gain counts for less if
        it lies in few rows.
        """
        before, after = (np.square(x, dtype=float) + 1e-100 for x in (before, after))
        gains = (before - after) / (self.shared * np.mean(before + after) / 2)
        total, error = gains.sum(), np.linalg.norm(gains)
        if total <= 0:
            return -np.inf
        tails = max(np.mean((after / after.mean()) ** 2) / _NORMAL_TAILS, 1) ** 0.5
        sure = min(total - error, _PER_T * (total / error) ** 2)
        return float(sure - _PER_DF * tails * df)

    def net(self, values: Floats) -> Floats:
        """Weigh some rows of values, and take out the lines beside."""
        values = values * self.root
        values -= values @ self.beside.T / len(self.root) @ self.beside
        return values
