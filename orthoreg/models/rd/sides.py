"""The two sides of a cutoff, and whether they decide the treatment."""

from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats
from orthoreg.design import Design
from orthoreg.errors import DataError, IdentificationError

_FEWEST = 10  # rows on a side
_CLEAR = 9.0  # a squared t statistic


class Sides(NamedTuple):
    """The running variable less the cutoff, turned so that ties are on the right."""

    x: Floats
    turn: float  # −1 if it was turned
    step: float | None  # of the treatment, to the right; None if the design is fuzzy

    @classmethod
    def of(cls, rows: Design, running: str, cutoff: float, shown: str) -> "Sides":
        """Read them. The cutoff is `shown` so in messages."""
        x, d = np.asarray(rows.offset) - cutoff, rows.treatment[:, 0]
        name = rows.names.treatments[0]
        for side, count in (("below", np.sum(x < 0)), ("above", np.sum(x > 0))):
            if count < _FEWEST:
                raise DataError(
                    f"{running} is {side} the cutoff of {shown} in "
                    f"{count or 'none'} of the {rows.nobs:,} rows, and each side needs "
                    f"{_FEWEST}. Check cutoff=, and any subset=."
                )
        if not np.ptp(d):
            raise IdentificationError(f"{name} is the same in every row.")
        # Rows at the cutoff itself go with the side whose treatment they have.
        for turn in (1.0, -1.0):
            left, right = d[turn * x < 0], d[turn * x >= 0]
            if not (np.ptp(left) or np.ptp(right)):
                return cls(turn * x, turn, float(right[0] - left[0]))
        arms = [x[d == value] for value in (d.min(), d.max())]
        low, high = sorted(arms, key=np.max)
        if len(low) + len(high) == len(x) and low.max() < high.min():
            raise IdentificationError(
                f"{running} decides {name}, but not at the cutoff of {shown}: it "
                f"changes between {low.max():+.6g} and {high.min():+.6g} from there. "
                "Correct cutoff=."
            )
        turn = -1.0 if _ties_are_below(x, d) else 1.0
        return cls(turn * x, turn, None)


def _ties_are_below(x: Floats, d: Floats) -> bool:
    """Tell whether the rows at the cutoff are clearly treated as those below it are."""
    if not (count := int(np.count_nonzero(x == 0))):
        return False
    order, start, width = (
        np.argsort(x, kind="stable"),
        int(np.sum(x < 0)),
        max(count, 50),
    )
    below, own, above = np.split(d[order], [start, start + count])
    below, above = below[-width:], above[:width]
    noise = (below.var() + above.var()) / 2 * (1 / count + 1 / len(above))
    gaps = (own.mean() - below.mean()) ** 2, (own.mean() - above.mean()) ** 2
    return bool(gaps[1] > max(gaps[0], _CLEAR * noise))
