"""Predict a nuisance for new rows, from the fold models."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.fixed_effects import FixedEffects
from orthoreg.design import Design
from orthoreg.learners.base import Block, FoldModels
from orthoreg.learners.linear import LinearFolds
from orthoreg.saved import record


@dataclass(frozen=True)
class View:
    """How a design's controls become those that a learner sees."""

    # With effects to project out: the controls that are kept, those among them that
    # the effects do not explain, and the latter's fit.
    columns: Ints | None = None
    varying: Ints | None = None
    effects: FixedEffects | None = None
    # Per control, the range to which its raw values are clipped, (2, p).
    bounds: Floats | None = None

    def raw(self, design: Design) -> Floats:
        """Give the dense controls before any effects are projected out."""
        values, columns = design.dense, np.arange(design.dense.shape[1])
        if self.columns is not None and not np.array_equal(columns, self.columns):
            values, columns = design.control_columns(self.columns), self.columns
        return (
            values if self.bounds is None else np.clip(values, *self.bounds[:, columns])
        )

    def block(self, design: Design) -> Block:
        """Give the block of some rows, with their targets as they are."""
        rest = design.targets, design.weights, design.subfolds, design.ranks
        if self.effects is None or self.columns is None:
            others = design.sparse if self.columns is None else None
            return Block(self.raw(design), others, *rest)
        dense = np.zeros((design.nobs, len(self.columns)), order="F")
        varying = design.control_columns(self.columns[self.varying])
        dense[:, self.varying] = varying - self.effects.predict(design)
        return Block(dense, None, *rest, raw=self.raw(design))


@record("predictor_part")
@dataclass(frozen=True)
class Part:
    """One learner's models. They add ``predictions @ loadings`` to the targets."""

    models: FoldModels
    loadings: Floats
    view: View = View()

    def _to_state(self) -> dict[str, Any]:
        return {"models": self.models, "loadings": self.loadings} | vars(self.view)

    @classmethod
    def _from_state(
        cls,
        models: FoldModels,
        loadings: Floats,
        columns: Ints | None = None,
        varying: Ints | None = None,
        effects: Any = None,
        bounds: Floats | None = None,
    ) -> "Part":
        return cls(models, loadings, View(columns, varying, effects, bounds))


@record("predictor")
@dataclass(frozen=True)
class Predictor:
    """A nuisance as a function of new rows. It holds none of the old ones."""

    parts: tuple[Part, ...]
    effects: FixedEffects | None = None
    # The part that was fitted on all rows: the targets' slopes on their modifiers.
    common: Part | None = None
    names: tuple[str, ...] = ()
    # Further predictors, each with loadings as a part has. The steps of an iteration
    # add up in this way.
    summands: tuple[tuple["Predictor", Floats], ...] = field(default=(), kw_only=True)
    # A categorical control and, for each target, the level outside which it is zero;
    # -1 for a target that has none.
    within: tuple[str, Ints] | None = field(default=None, kw_only=True)

    def predict(
        self, design: Design, extra: Floats | None = None, fold: int | None = None
    ) -> Floats:
        """Predict by one fold's models or by their mean, shape (n, targets)."""
        total: Any = 0.0 if self.effects is None else self.effects.predict(design)
        for part in filter(None, (self.common, *self.parts)):
            block = replace(part.view.block(design), extra=extra)
            own = None if part is self.common else fold
            total = total + part.models.predict(block, own) @ part.loadings
        for summand, loadings in self.summands:
            total = total + summand.predict(design, extra, fold) @ loadings
        if self.within is None:
            return total
        name, levels = self.within
        codes = next(f.codes for f in design.categories if f.name == name)
        return total * ((levels < 0) | (codes[:, None] == levels))

    def combine(self, matrix: Floats, names: tuple[str, ...]) -> "Predictor":
        """Predict ``matrix @ targets``, which have these `names`."""
        *parts, common = (
            part and replace(part, loadings=part.loadings @ matrix.T)
            for part in (*self.parts, self.common)
        )
        effects = self.effects and self.effects.combine(matrix)
        summands = tuple((one, x @ matrix.T) for one, x in self.summands)
        return Predictor(
            tuple(filter(None, parts)), effects, common, names, summands=summands
        )

    def by_fold(self) -> dict[str, list[Any]]:
        """Give each target's fitted learners; of a sum, those of its first summand."""
        if self.summands and not self.parts:
            return self.summands[0][0].by_fold()
        found: dict[str, list[Any]] = {}
        for part in self.parts:
            models, loadings = part.models, part.loadings
            if isinstance(models, LinearFolds):  # restate any contrasts as targets
                targets = np.flatnonzero(loadings.any(axis=0))
                models = models.combine(loadings[:, targets].T)
                if self.common is not None and isinstance(
                    self.common.models, LinearFolds
                ):
                    models = models + self.common.models.combine(
                        np.eye(len(self.names))[targets]
                    )
                loadings = np.eye(len(self.names))[targets]
            for column, row in enumerate(loadings):
                own = np.flatnonzero(row == 1)
                key = self.names[own[-1]] if len(own) else f"contrast {len(found)}"
                found[key] = models.by_fold(column)
        return found


def in_raw_terms(part: Part, n_controls: int) -> tuple[Part, FixedEffects | None]:
    """Restate a linear fit of demeaned controls in raw ones, and its own effects.

    A saved fit then holds one effect per level and target, and none per control.
    """
    models, view = part.models, part.view
    if (
        view.effects is None
        or view.columns is None
        or not isinstance(models, LinearFolds)
    ):
        return part, None
    columns = view.columns[view.varying]
    centre, coef = np.zeros(n_controls), np.zeros((*models.coef.shape[:2], n_controls))
    centre[columns] = view.effects.centre + models.centre[view.varying]
    coef[:, :, columns] = models.coef[:, :, view.varying]
    mean = coef[models.used].mean(axis=0)[:, columns]
    effects = view.effects.combine(-part.loadings.T @ mean)
    raw = Part(replace(models, centre=centre, coef=coef), part.loadings)
    return raw, replace(effects, centre=0 * effects.centre)
