"""These names live in `orthoreg.inference.gmm`."""

from orthoreg.inference.gmm import Conditions, Estimate, Moment, Request  # noqa: F401
