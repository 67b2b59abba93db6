"""These names live in `orthoreg.inference.sample`."""

from orthoreg.inference.sample import Block, Residuals  # noqa: F401
