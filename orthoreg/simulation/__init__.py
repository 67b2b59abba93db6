"""Data generators and Monte Carlo studies."""

from orthoreg.simulation.designs import grid_data, sparse_data
from orthoreg.simulation.pricing import catalogue_data, pricing_data, scanner_data
from orthoreg.simulation.runner import monte_carlo

__all__ = [
    "catalogue_data",
    "grid_data",
    "monte_carlo",
    "pricing_data",
    "scanner_data",
    "sparse_data",
]
