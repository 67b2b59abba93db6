"""A score that is linear in the effects: what a model gives, and `project` solves."""

from dataclasses import dataclass, field, replace

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.saved import record


@record("score")
@dataclass(frozen=True)
class Score:
    """A row per unit. With weights w, the effects solve Σ w·h·(b − a·h′θ) = 0.

    ================  =====================  ==========================
    Model             a                      b
    ================  =====================  ==========================
    partially linear  u²                     u·v
    average effect    1                      the doubly robust signal
    local effect      that signal for D      that signal for Y
    ================  =====================  ==========================

    h is 1, or the groups or the spline along which the effect varies. If `a` has a
    column per effect, it stands for a·h′: so a = u, b = v and h = z give
    E[z (v − u′θ)] = 0, for several treatments and instruments.

    A model may give several scores, whose equations are added. Each is first divided by
    E[norm·h h′], which makes it a weighted mean (Hájek) or a weighted regression on h.
    """

    a: Floats | float
    b: Floats
    h: Floats | None = None
    # The slope of b in the outcome: the Riesz representer, up to its scale. It gives
    # the degrees of freedom and, with the outcome's `residual`, the sensitivity.
    riesz: Floats | float | None = None
    residual: Floats | None = None
    norm: Floats | None = None
    # For a score of one arm, the size that `riesz` would have were the row in that arm.
    potential: Floats | None = None
    effects: Ints | None = None  # which of the model's effects θ is; by default, all

    def __getitem__(self, rows: slice | Ints) -> "Score":
        by_row = {k: x for k, x in vars(self).items() if np.ndim(x) and k != "effects"}
        return replace(self, **{k: x[rows] for k, x in by_row.items()})

    @property
    def basis(self) -> Floats:
        """h, shape (n, q)."""
        return np.ones((len(self.b), 1)) if self.h is None else self.h

    @property
    def regressors(self) -> Floats:
        """a·h′, shape (n, k)."""
        if np.ndim(self.a) == 2:
            return np.asarray(self.a)
        return np.reshape(self.a, (-1, 1)) * self.basis

    def error(self, params: Floats) -> Floats:
        """Give b − a·h′θ."""
        if np.ndim(self.a) == 2:
            return self.b - np.dot(self.a, params)
        return self.b - self.a * self.basis.dot(params)

    @property
    def scale(self) -> Floats | float:
        """`riesz`, or else one."""
        return 1.0 if self.riesz is None else self.riesz

    def noise(self, params: Floats) -> Floats:
        """Give the outcome's residual: `residual`, or else the error over `riesz`."""
        if self.residual is not None:
            return self.residual
        return self.error(params) / np.where(self.scale == 0, np.inf, self.scale)


@record("rows", "scores")
@dataclass(frozen=True)
class ScoreRows:
    """A block of rows, with their scores and whatever else the model keeps by name."""

    columns: dict[str, Floats] = field(default_factory=dict)
    weights: Floats | None = None
    clusters: tuple[Ints, ...] = ()
    frequencies: Floats | None = None
    scores: tuple[Score, ...] = ()
    corrected: tuple[Score, ...] = ()  # if any, the effects solve these in their place

    def take(self, rows: slice) -> "ScoreRows":
        """Give a run of rows without copying them."""
        return ScoreRows(
            {key: values[rows] for key, values in self.columns.items()},
            None if self.weights is None else self.weights[rows],
            tuple(codes[rows] for codes in self.clusters),
            None if self.frequencies is None else self.frequencies[rows],
            tuple(score[rows] for score in self.scores),
            tuple(score[rows] for score in self.corrected),
        )

    def weighted(self, values: Floats) -> Floats:
        """Multiply each row of an (n, d) array by its weight."""
        return values if self.weights is None else values * self.weights[:, None]
