"""Formulas and frames, or arrays, to designs.

terms, roles                        text -> terms by role
expressions, transforms             a factor's code, bound to columns
columns, arrays, per_row            what users pass -> clean columns
evaluate, rows                      one row mask, and the factors' values
summary, coding, layout             levels, contrasts and column names
matrices, encoder                   the coding, applied to any rows
diagnose, checks                    signs of a misread table
build                               the steps in order
"""

from orthoreg.formula.build import build_design, design_from_arrays
from orthoreg.formula.columns import as_frame
from orthoreg.formula.encoder import Encoder
from orthoreg.formula.ordering import time_order
from orthoreg.formula.per_row import align, factor

__all__ = [
    "Encoder",
    "align",
    "as_frame",
    "build_design",
    "design_from_arrays",
    "factor",
    "time_order",
]
