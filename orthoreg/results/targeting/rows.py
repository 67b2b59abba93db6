"""What learnt effects keep of their fit's rows. None of it is saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.errors import DataError
from orthoreg.results.fit import Fit
from orthoreg.results.new_rows import costs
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

    def costs(self, cost: Any) -> tuple[Any, Floats]:
        """Give a cost as a number or a name, as new rows need it, and each row's."""
        frame = self.frame
        if isinstance(cost, pd.Series) and isinstance(cost.name, str):
            if not cost.index.equals(frame.index):
                raise DataError(
                    "A Series of costs must have the index of the fit's data."
                )
            frame, cost = cost.to_frame(), cost.name
        if isinstance(cost, str) and cost not in frame:
            raise DataError(
                f"The fit's data had no column {cost!r}. If it is new, pass the "
                f"column itself: cost=data[{cost!r}]."
            )
        each = costs(frame, cost)[self.positions]
        if count := np.count_nonzero(np.isnan(each)):
            raise DataError(
                f"The cost {cost} is missing in {count:,} of the fit's rows."
            )
        return cost, each

    def values(self, controls: Controls, factors: Sequence[str], rows: Ints) -> Floats:
        """Give `Controls.values` for some of the rows."""
        read = list(controls.encoder.reads((name,) for name in factors))
        return controls.values(self.frame[read].iloc[self.positions[rows]], factors)[0]
