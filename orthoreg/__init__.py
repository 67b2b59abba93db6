"""Orthogonal (double machine learning) regression for statsmodels."""

from orthoreg import moments
from orthoreg.errors import (
    DataError,
    FormulaError,
    IdentificationError,
    OrthoregError,
    OrthoregWarning,
)
from orthoreg.models.did.model import did
from orthoreg.models.irm.model import irm
from orthoreg.models.orthogmm import OrthoGMM
from orthoreg.models.rd.model import rd
from orthoreg.results.comparison import table
from orthoreg.results.plots import plot_coefficients
from orthoreg.streaming import OrthoSGD

__version__ = "0.1.0"

plr = OrthoGMM.from_formula

__all__ = [
    "DataError",
    "FormulaError",
    "IdentificationError",
    "OrthoGMM",
    "OrthoSGD",
    "OrthoregError",
    "OrthoregWarning",
    "did",
    "irm",
    "moments",
    "plot_coefficients",
    "plr",
    "rd",
    "table",
]
