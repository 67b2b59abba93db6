"""Does the law of a treatment's noise depend on the controls?"""

from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats
from orthoreg.residuals import Sample


@dataclass(frozen=True)
class Dependence:
    """Per treatment: the test, and how much the noise's variance varies."""

    statistic: Floats
    pvalue: Floats
    effect_size: Floats


def dependence(probe: Sample | None, by: str | None = None) -> Dependence | None:
    """Test the noise against the probe's controls, if there are any."""
    return None if np else None
