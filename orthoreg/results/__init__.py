"""The Results class, its summary, predictions and plots."""

from orthoreg.results.fit import Detail, Fit, NamesOnly
from orthoreg.results.results import OrthoResults, OrthoResultsWrapper, make_results

__all__ = [
    "Detail",
    "Fit",
    "NamesOnly",
    "OrthoResults",
    "OrthoResultsWrapper",
    "make_results",
]
