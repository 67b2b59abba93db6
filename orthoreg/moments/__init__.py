"""Moments to pass to ``fit(moment=...)``."""

from orthoreg.moments.custom import Custom
from orthoreg.moments.higher import Cumulant, Power, Stein

__all__ = ["Cumulant", "Custom", "Power", "Stein"]
