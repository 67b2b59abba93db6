"""Moments to pass to ``fit(moment=...)``, and a measure of their orthogonality."""

from orthoreg.models.plr.moments import Cumulant, Power, Stein
from orthoreg.models.plr.order import Orthogonality, orthogonality_order
from orthoreg.models.plr.plan import Custom

__all__ = [
    "Cumulant",
    "Custom",
    "Orthogonality",
    "Power",
    "Stein",
    "orthogonality_order",
]
