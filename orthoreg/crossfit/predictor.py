"""Predict the targets for new rows, from the fold models."""

from dataclasses import dataclass, replace

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.within import Effects, dense_columns
from orthoreg.design import Design
from orthoreg.learners.estimators import features_of, predict
from orthoreg.learners.linear import LinearModel
from orthoreg.saved import Foreign, record


@record("fold_models")
@dataclass(frozen=True)
class FoldModels:
    """The fitted estimators of one target, or of one contrast of the targets."""

    loadings: Floats  # how much of their prediction goes to each target
    models: Foreign  # a list, one per fold
    dense: bool  # sparse controls were expanded
    what: str


@record("within_features")
@dataclass(frozen=True)
class WithinFeatures:
    """Rebuilds what nonlinear learners saw: raw controls, then demeaned ones."""

    columns: Ints
    centre: Floats
    effects: Effects
    varying: Ints  # those among `columns` that the effects do not explain

    def apply(self, design: Design) -> Design:
        """Replace a design's controls by the features."""
        raw = dense_columns(design, self.columns)
        demeaned = (raw - self.centre)[:, self.varying] - self.effects.of(design)
        return replace(design, dense=np.hstack([raw, demeaned]), sparse=None)


@record("predictor")
@dataclass(frozen=True)
class Predictor:
    """The first stage as a function of new rows. It holds none of the old ones."""

    linear: LinearModel  # only the offset, for targets with other learners
    estimators: tuple[FoldModels, ...] = ()
    effects: Effects | None = None
    features: WithinFeatures | None = None

    def predict(self, design: Design) -> Floats:
        """Predict each target, averaging over the fold models.

        Parameters
        ----------
        design : Design
            Rows coded as the fitted ones were.

        Returns
        -------
        ndarray
            Shape (n, targets), with absorbed effects included.
        """
        values = self.linear.predict(design)
        if self.effects is not None:
            values += self.effects.of(design)
        if self.features is not None:
            design = self.features.apply(design)
        for fitted in self.estimators if design.nobs else ():
            features, models = features_of(design, fitted.dense), fitted.models.value
            total = sum(predict(model, features, fitted.what) for model in models)
            values += np.outer(total / len(models), fitted.loadings)
        return values
