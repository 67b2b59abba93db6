"""Cross-fitted residuals, and the means and covariances of functions of them."""

from orthoreg.residuals.covariance import Covariance
from orthoreg.residuals.rows import Blocks, InMemory, Rows
from orthoreg.residuals.sample import Sample

__all__ = ["Blocks", "Covariance", "InMemory", "Rows", "Sample"]
