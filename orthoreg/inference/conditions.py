"""What a moment is, and what solving it gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.inference.sample import Sample
from orthoreg.notes import Note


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
class Estimate:
    """A solved moment: θ̂ − θ is about the weighted mean of the influence rows."""

    name: str
    conditions: Conditions
    params: Floats
    cov: Floats
    influence: Callable[[Any], Floats]  # a block's (n, k) rows
    leverage: Callable[[Any], Floats]  # see `Conditions.leverage`
    weight_matrix: Floats  # (q, q); for q > k, the inverse covariance of the mean
    j_statistic: float = 0.0
    j_df: int = 0
    notes: tuple[Note, ...] = ()
