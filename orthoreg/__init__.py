"""Orthogonal (double machine learning) regression for statsmodels."""

from orthoreg.errors import (
    DataError,
    FormulaError,
    IdentificationError,
    OrthoregError,
    OrthoregWarning,
)

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "FormulaError",
    "IdentificationError",
    "OrthoregError",
    "OrthoregWarning",
]
