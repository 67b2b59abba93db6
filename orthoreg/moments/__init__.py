"""Moments to pass to ``fit(moment=...)``, and a measure of their orthogonality."""

from orthoreg.moments.custom import Custom
from orthoreg.moments.higher import Cumulant, Power, Stein
from orthoreg.moments.order import Orthogonality, orthogonality_order

__all__ = [
    "Cumulant",
    "Custom",
    "Orthogonality",
    "Power",
    "Stein",
    "orthogonality_order",
]
