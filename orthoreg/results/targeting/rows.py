"""What learnt effects keep of their fit's rows. None of it is saved."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.results.fit import Fit
from orthoreg.results.targeting.controls import Controls
from orthoreg.results.targeting.holdout import Holdout


@dataclass(frozen=True)
class FitRows:
    """The rows that a fit kept."""

    fit: Fit
    holdout: Holdout
    x: Floats  # their controls
    pattern: Floats  # out of fold
    frame: pd.DataFrame  # as it was passed
    positions: Ints  # of the rows in it

    def values(self, controls: Controls, factors: Sequence[str], rows: Ints) -> Floats:
        """Give `Controls.values` for some of the rows."""
        read = list(controls.encoder.reads((name,) for name in factors))
        return controls.values(self.frame[read].iloc[self.positions[rows]], factors)[0]
