"""From moment conditions to an estimate: closed form if linear, else Gauss-Newton."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from orthoreg._typing import Floats
from orthoreg.errors import IdentificationError
from orthoreg.linalg import inverse
from orthoreg.moments.base import Conditions, Estimate, Moment
from orthoreg.notes import listing
from orthoreg.residuals import Rows, Sample


def solve(moment: Moment, sample: Sample) -> Estimate:
    """Solve a moment, by two-step GMM if it has more equations than effects."""
    conditions = moment.bind(sample)
    problem = _Problem(moment.name, conditions, sample)
    params, slope, weights = problem.first_step()
    n_equations, n_params = slope.shape
    j_statistic, j_df = 0.0, 0
    if n_equations > n_params:
        weights, rank = inverse(problem.cov(params))
        params, slope = problem.minimise(weights, params)
        mean = problem.mean(params)
        j_statistic, j_df = float(mean @ weights @ mean), rank - n_params
    bread = problem.bread(slope, weights)

    def influence(rows: Rows) -> Floats:
        return conditions.scores(rows, params).dot(bread.T)

    cov = sample.cov(influence)
    return Estimate(
        moment.name, conditions, params, cov, influence, weights, j_statistic, j_df
    )


@dataclass(frozen=True)
class _Problem:
    name: str
    conditions: Conditions
    sample: Sample

    def mean(self, params: Floats) -> Floats:
        if (linear := self.conditions.linear()) is not None:
            return linear[0] - linear[1] @ params
        return self.sample.mean(lambda rows: self.conditions.values(rows, params))

    def cov(self, params: Floats) -> Floats:
        return self.sample.cov(lambda rows: self.conditions.scores(rows, params))

    def first_step(self) -> tuple[Floats, Floats, Floats]:
        """Give a consistent estimate, its slope and its weight matrix."""
        linear = self.conditions.linear()
        start = self._least_squares()[0] if linear is None else np.empty(0)
        if linear is not None and linear[1].shape[0] == linear[1].shape[1]:
            # The weights of a square system only put its equations on one scale.
            size = np.abs(linear[1] / self._sizes()).max(axis=1)
            weights = np.diag(np.where(size > 0, size, 1.0) ** -2.0)
        elif (weights := self.conditions.start_weights()) is None:
            start = self._least_squares()[0]
            weights = inverse(self.cov(start))[0]
        return *self.minimise(weights, start), weights

    def minimise(self, weights: Floats, start: Floats) -> tuple[Floats, Floats]:
        """Give the minimiser, and minus the mean's derivative there."""
        if (linear := self.conditions.linear()) is not None:
            return self.bread(linear[1], weights) @ linear[0], linear[1]
        unit = self._least_squares()[1]
        scale = np.sqrt(np.diag(weights))
        scale[scale == 0] = 1.0
        values, vectors = np.linalg.eigh(weights / np.outer(scale, scale))
        root = (vectors * np.sqrt(np.maximum(values, 0))).T * scale
        found = optimize.least_squares(
            lambda step: root @ self.mean(start + unit * step),
            np.zeros(len(start)),
            jac="3-point",
            xtol=1e-13,
            ftol=1e-13,
        )
        params = start + unit * found.x
        # The objective is in standard errors, so a square system ends near zero.
        if not found.success or (len(root) == len(start) and found.cost > 1e-8):
            raise IdentificationError(
                f"The moment {self.name} has no solution near {start}, where the "
                "search began. Check its equations, or give it another start."
            )
        steps = 1e-5 * np.diag(unit)
        slope = [self.mean(params - h) - self.mean(params + h) for h in steps]
        return params, np.transpose(slope) / (2e-5 * unit)

    def bread(self, slope: Floats, weights: Floats) -> Floats:
        """Give (B′WB)⁻¹B′W, which maps mean scores to errors in θ."""
        information, rank = inverse(slope.T @ weights @ slope, tolerance=1e-15)
        if rank < slope.shape[1]:
            raise IdentificationError(
                f"The moment {self.name} does not identify the effects of "
                f"{listing(self.sample.names.treatments)}: its equations do not "
                "move with every one of them."
            )
        if slope.shape[0] == slope.shape[1]:
            # Solving directly keeps the digits that B′WB would square away.
            scale = np.sqrt(np.diag(weights))
            return np.linalg.solve(slope * scale[:, None], np.diag(scale))
        return information @ slope.T @ weights

    def _sizes(self) -> Floats:
        return np.sqrt(self.sample.mean(lambda rows: rows.treatment**2))

    def _least_squares(self) -> tuple[Floats, Floats]:
        """Give a start for θ, and θ's natural units."""

        def gram(rows: Rows) -> Floats:
            both = np.column_stack([rows.outcome, rows.treatment])
            return rows.weighted(both).T @ both

        total = self.sample.total(gram)
        start = self.conditions.start()
        if start is not None:
            return start, np.where(start == 0, 1.0, np.abs(start))
        size = np.sqrt(np.diag(total))
        return inverse(total[1:, 1:])[0] @ total[1:, 0], size[0] / size[1:]
