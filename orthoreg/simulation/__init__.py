"""Data generators and Monte Carlo studies."""

from orthoreg.simulation.pricing import pricing_data, scanner_data

__all__ = ["pricing_data", "scanner_data"]
