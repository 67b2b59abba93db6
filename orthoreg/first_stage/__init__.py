"""Folds, fixed effects and learners: from a design to out-of-fold residuals."""

from orthoreg.first_stage.crossfit import FirstStage, cross_fit
from orthoreg.first_stage.fitting import CrossFit
from orthoreg.first_stage.predictor import Predictor

__all__ = ["CrossFit", "FirstStage", "Predictor", "cross_fit"]
