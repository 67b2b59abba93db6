"""Moments to pass to ``fit(moment=...)``, and a measure of their orthogonality."""

from orthoreg.models.plr.custom import Custom
from orthoreg.models.plr.higher import Cumulant, Power, Stein
from orthoreg.models.plr.order import Orthogonality, orthogonality_order

__all__ = [
    "Cumulant",
    "Custom",
    "Orthogonality",
    "Power",
    "Stein",
    "orthogonality_order",
]
