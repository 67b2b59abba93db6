"""Folds, fixed effects and learners: from a design to out-of-fold residuals."""

from orthoreg.crossfit.engine import FirstStage, cross_fit
from orthoreg.crossfit.fitting import CrossFit
from orthoreg.crossfit.predictor import Predictor

__all__ = ["CrossFit", "FirstStage", "Predictor", "cross_fit"]
