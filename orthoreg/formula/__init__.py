"""Formulas and frames, or arrays, to designs. `build` has the steps in order.

roles                     text -> terms by role
expressions, transforms   a factor's code, and what splines and centring remember
columns, dates, arrays    what users pass -> clean columns
evaluate, rows            the factors' values on the rows kept
coding, matrices          levels, contrasts and the columns of each term
encoder                   that coding, applied to any rows
by_level                  a treatment with an effect for each level
panel, ordering           units, periods and lags; the order of the rows
diagnose                  signs of a misread table
leakage, past             controls that give a target away, or that are its lags
influence                 rows that can decide the fit
"""

from orthoreg.formula.arrays import align, factor
from orthoreg.formula.build import build_design, design_from_arrays
from orthoreg.formula.columns import as_frame
from orthoreg.formula.encoder import Encoder
from orthoreg.formula.ordering import time_order

__all__ = [
    "Encoder",
    "align",
    "as_frame",
    "build_design",
    "design_from_arrays",
    "factor",
    "time_order",
]
