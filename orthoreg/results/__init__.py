"""The Results class, its summary, predictions and plots."""

from orthoreg.results.base import EffectResults, OrthoResultsWrapper, make_results
from orthoreg.results.fit import Detail, Fit, NamesOnly
from orthoreg.results.results import OrthoResults

__all__ = [
    "Detail",
    "EffectResults",
    "Fit",
    "NamesOnly",
    "OrthoResults",
    "OrthoResultsWrapper",
    "make_results",
]
