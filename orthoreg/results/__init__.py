"""The Results class, its summary, predictions and plots."""

from orthoreg.results.base import EffectResults, OrthoResultsWrapper, make_results
from orthoreg.results.comparison import ResultsTable
from orthoreg.results.fit import Detail, Fit, NamesOnly
from orthoreg.results.price_plan import PricePlan
from orthoreg.results.results import OrthoResults
from orthoreg.results.targeting.heterogeneity import Heterogeneity
from orthoreg.results.targeting.rule import Rule

__all__ = [
    "Detail",
    "EffectResults",
    "Fit",
    "Heterogeneity",
    "NamesOnly",
    "OrthoResults",
    "OrthoResultsWrapper",
    "PricePlan",
    "ResultsTable",
    "Rule",
    "make_results",
]
