"""Moment conditions, and their solution: closed form if linear, else Gauss-Newton."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import optimize

from orthoreg._typing import Floats
from orthoreg.errors import DataError, IdentificationError, OrthoregError
from orthoreg.inference.covariance import SampledRows
from orthoreg.inference.leverage import leave_one_out
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.linalg import inverse
from orthoreg.notes import Note, listing

_STEP = 1e-5
_MAX_JACKKNIFE = 20_000_000  # clusters × k × k


@dataclass(frozen=True)
class Request:
    """Per-row values that a moment needs. They arrive in ``Residuals.columns[key]``."""

    key: str  # also names them in errors, so the same key means the same values
    source: Any  # a column name, or one value per row of the data
    categorical: bool = False  # if so, they arrive as codes 0, 1, ...


class Conditions(ABC):
    """A moment bound to a sample: q equations in θ with mean zero at the truth.

    Those of the built-in moments are saved records, as a loaded fit has them.
    """

    @abstractmethod
    def values(self, rows: Any, params: Floats) -> Floats:
        """Give the (n, q) rows whose weighted mean is set to zero."""

    def scores(self, rows: Any, params: Floats) -> Floats:
        """Add to `values` the mean-zero effect of what `bind` estimated."""
        return self.values(rows, params)

    def linear(self) -> tuple[Floats, Floats] | None:
        """Give a (q,) and B (q, k) if the mean of `values` is a − Bθ.

        Then `scores` is linear in θ as well.
        """
        return None

    def leverage(
        self, rows: Any, params: Floats, bread: Floats, steps: Floats
    ) -> Floats:
        """Give the slope of each row's influence on an effect, in that effect.

        The shape is (n, k) and the mean is one. This takes central differences.
        """
        columns = [
            (self.scores(rows, params - h) - self.scores(rows, params + h)) @ row
            for h, row in zip(np.diag(steps), bread, strict=True)
        ]
        return np.column_stack(columns) / (2 * steps)

    def cluster_losses(self, sample: Sample) -> Callable[[Floats], Floats]:
        """Give, as a function of θ, what the scores' sum loses with each cluster."""
        return lambda at: sample.cluster_sums(lambda rows: self.scores(rows, at))[0]

    def start(self) -> Floats | None:
        """Give where the search for θ begins; by default, at first order."""
        return None

    def start_weights(self) -> Floats | None:
        """Give the first step's weights; by default, efficient ones at `start`."""
        return None


class Moment(ABC):
    """A recipe for moment conditions on the cross-fitted residuals."""

    # Built-in moments beyond first order are refused where they are not valid.
    higher_order: bool = False

    @property
    @abstractmethod
    def name(self) -> str:
        """The name in tables and in ``results.moment``."""

    def requests(self) -> tuple[Request, ...]:
        """List the per-row values that it needs."""
        return ()

    @abstractmethod
    def bind(self, sample: Sample) -> Conditions:
        """Estimate whatever the conditions take from the sample."""


@dataclass(frozen=True)
class Root:
    """A solution whose covariance, a further pass over the rows, is yet to come."""

    name: str
    conditions: Conditions
    params: Floats
    bread: Floats  # (k, q), from mean scores to errors in θ
    steps: Floats  # for differences in θ
    weight_matrix: Floats  # (q, q); for q > k, the inverse covariance of the mean
    j_statistic: float
    j_df: int

    def influence(self, rows: SampledRows) -> Floats:
        """Give a block's (n, k) influence rows."""
        return self.conditions.scores(rows, self.params).dot(self.bread.T)

    def leverage(self, rows: SampledRows) -> Floats:
        """Give a block's (n, k) shares in the slope; see `Conditions.leverage`."""
        return self.conditions.leverage(rows, self.params, self.bread, self.steps)


@dataclass(frozen=True)
class Estimate(Root):
    """A solved moment: θ̂ − θ is about the weighted mean of the influence rows."""

    cov: Floats


def solve(moment: Moment, sample: Sample) -> Estimate:
    """Solve a moment, by two-step GMM if it has more equations than effects."""
    return finish(find(moment.name, moment.bind(sample), sample), sample)


def find(name: str, conditions: Conditions, sample: Sample) -> Root:
    """Solve bound conditions."""
    problem = _Problem(name, conditions, sample)
    params, slope, weights = problem.first_step()
    n_equations, n_params = slope.shape
    j_statistic, j_df = 0.0, 0
    if n_equations > n_params:
        weights, rank = inverse(problem.cov(params))
        params, slope = problem.minimise(weights, params)
        mean = problem.mean(params)
        j_statistic, j_df = float(mean @ weights @ mean), rank - n_params
    bread = problem.bread(slope, weights)
    if conditions.linear() is None:
        steps = _STEP * problem.least_squares[1]
    else:
        steps = np.where(params == 0, 1.0, np.abs(params))  # any step is exact
    return Root(name, conditions, params, bread, steps, weights, j_statistic, j_df)


def finish(root: Root, sample: Sample, cov: Floats | None = None) -> Estimate:
    """Add the covariance, computing it unless it is given."""
    if cov is None and sample.covariance.jackknife:
        cov = jackknife(sample, root.conditions, root.params, root.bread)
    return Estimate(
        **vars(root), cov=sample.cov(root.influence) if cov is None else cov
    )


def roughness(solved: Root, sample: Sample, std_err: Floats) -> tuple[Note, ...]:
    """Warn if the slope at the estimate does not hold over a standard error."""
    if solved.conditions.linear() is not None or not std_err.all():
        return ()
    problem = _Problem(solved.name, solved.conditions, sample)
    with np.errstate(all="ignore"):
        wide = solved.bread @ problem.slope(solved.params, std_err)
    if (np.abs(wide * std_err / std_err[:, None] - np.eye(len(wide))) < 0.2).all():
        return ()
    text = (
        f"The moment {solved.name} jumps or bends sharply within a standard error of "
        "the estimate, so that error is unreliable. Write it as a smooth function of "
        "the effects, such as tanh in place of sign."
    )
    return (Note(text, warning=True),)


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
        weights: Floats | None
        start = self.least_squares[0] if linear is None else np.empty(0)
        if linear is None and not np.isfinite(self.mean(start)).all():
            raise DataError(
                f"The moment {self.name} is not finite in some rows at {start}, where "
                "the search begins. The residuals take both signs; check its logs, "
                "roots and divisions, or give it another start."
            )
        if linear is not None and linear[1].shape[0] == linear[1].shape[1]:
            weights = np.eye(len(linear[0]))
        elif (weights := self.conditions.start_weights()) is None:
            if linear is not None:
                start = self.linear_start(*linear)
            weights = inverse(self.cov(start))[0]
        return *self.minimise(weights, start), weights

    def linear_start(self, level: Floats, slope: Floats) -> Floats:
        """Give a consistent θ at which to weigh linear equations."""
        if self.sample.blocks.reduce(lambda rows: isinstance(rows, Residuals), max):
            return self.least_squares[0]
        if (start := self.conditions.start()) is not None:
            return start
        return self.bread(slope, np.diag(_balance(slope)[0] ** -2.0)) @ level

    def minimise(self, weights: Floats, start: Floats) -> tuple[Floats, Floats]:
        """Give the minimiser, and minus the mean's derivative there."""
        if (linear := self.conditions.linear()) is not None:
            return self.bread(linear[1], weights) @ linear[0], linear[1]
        unit = self.least_squares[1]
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
            gtol=1e-13,
        )
        params = start + unit * found.x
        # The objective is in standard errors, so a square system ends near zero.
        if not found.success or (len(root) == len(start) and found.cost > 1e-8):
            raise IdentificationError(
                f"The moment {self.name} has no solution near {start}, where the "
                "search began. Check that its equations are smooth in the effects, or "
                "give it another start."
            )
        return params, self.slope(params, _STEP * unit)

    def slope(self, params: Floats, steps: Floats) -> Floats:
        """Give minus the mean's derivative, by central differences."""
        change = [self.mean(params - h) - self.mean(params + h) for h in np.diag(steps)]
        return np.transpose(change) / (2 * steps)

    def bread(self, slope: Floats, weights: Floats) -> Floats:
        """Give (B′WB)⁻¹B′W, which maps mean scores to errors in θ."""
        square = slope.shape[0] == slope.shape[1]
        if square:  # W drops out, and need only put the equations on one scale
            rows, columns = _balance(slope)
            slope, weights = slope / rows[:, None] / columns, np.eye(len(slope))
        information, rank = inverse(slope.T @ weights @ slope, tolerance=1e-15)
        if rank < slope.shape[1]:
            raise IdentificationError(
                f"The moment {self.name} does not identify the effects of "
                f"{listing(self.sample.names.treatments)}: its equations do not "
                "move with every one of them."
            )
        if square:  # inverting directly keeps the digits that B′WB would square away
            return np.linalg.inv(slope) / columns[:, None] / rows
        return information @ slope.T @ weights

    @cached_property
    def least_squares(self) -> tuple[Floats, Floats]:
        """Give a start for θ, and θ's natural units."""

        def gram(rows: Residuals) -> Floats:
            both = np.column_stack([rows.outcome, rows.treatment])
            return rows.weighted(both).T @ both

        if (start := self.conditions.start()) is not None:
            return start, np.array([self.unit(start, h) for h in np.eye(len(start))])
        total = self.sample.total(gram)
        size = np.sqrt(np.diag(total))
        return inverse(total[1:, 1:])[0] @ total[1:, 0], size[0] / size[1:]

    def unit(self, start: Floats, axis: Floats) -> float:
        """Give the change in one effect that moves the rows by about their size.

        A user's start says nothing of θ's units, least of all when it is zero.
        """

        def sizes(rows: Residuals) -> Floats:
            at = self.conditions.values(rows, start)
            moved = self.conditions.values(rows, start + _STEP * unit * axis)
            return np.abs(np.hstack([moved - at, at]))

        guess = unit = float(abs(start @ axis)) or 1.0
        for _ in range(8):
            with np.errstate(all="ignore"):
                change, size = np.split(self.sample.mean(sizes), 2)
                ratio = (change / np.where(size > 0, size, np.inf)).max() / _STEP
            if 0.1 < ratio < 10:
                return unit
            unit /= np.clip(np.nan_to_num(ratio, nan=np.inf), 1e-6, 1e6)
        return guess


def _balance(matrix: Floats) -> tuple[Floats, Floats]:
    """Give scales for the rows and columns that remove their units (Sinkhorn)."""
    size, rows = np.abs(matrix), np.ones(len(matrix))
    for _ in range(1 if len(matrix) == 1 else 30):
        columns = (1 / rows) @ size
        columns[columns == 0] = 1.0
        rows = size @ (1 / columns)
        rows[rows == 0] = 1.0
    return rows, columns


def jackknife(
    sample: Sample, conditions: Conditions, params: Floats, bread: Floats
) -> Floats:
    """Give CR3, the cluster jackknife (MacKinnon, Nielsen and Webb 2023).

    For a linear moment, leaving cluster g out moves θ by −(I − H_g)⁻¹ ψ_g, where ψ_g
    sums its rows' influence and H_g their slopes in θ. The learners are not refitted.
    """
    k, (count,) = len(params), sample.covariance.n_clusters
    instead = 'Use cov_type="cluster".'
    if conditions.linear() is None:
        raise OrthoregError(
            f'cov_type="CR3" needs a moment that is linear in the effects. {instead}'
        )
    if count * k * k > _MAX_JACKKNIFE:
        raise OrthoregError(
            f'{k:,} effects and {count:,} clusters are too many for "CR3". {instead}'
        )
    lost = conditions.cluster_losses(sample)
    influence = lost(params) @ bread.T / sample.weight
    # In units of each effect's own size, so that the rank does not depend on units.
    unit = np.hypot(params, np.linalg.norm(influence, axis=0))
    unit[unit == 0] = 1.0
    moved = [lost(params + h) @ bread.T / sample.weight for h in np.diag(unit)]
    leverage = np.stack([(influence - each) / unit for each in moved], axis=2)
    changes = leave_one_out(influence / unit, leverage) * unit
    return sample.covariance.correction * changes.T @ changes
