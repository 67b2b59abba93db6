"""How far unequal weights tell of the rows' precision.

A survey's weights do not, and a search that trusted them would read a few heavy rows
alone. So it weighs the rows by precision, and the folds' fits use the weights as given.
"""

import numpy as np
from scipy import optimize

from orthoreg._typing import Floats


def precisions(weights: Floats, target: Floats, lines: Floats) -> Floats:
    """Give the power of the `weights`, from 0 to 1, that best predicts 1 / variance.

    It maximises the normal likelihood of the target, given a row per line. The mean
    of the result is that of the weights.
    """
    if np.ptp(logs := np.log(weights)) == 0:
        return weights
    logs -= logs.mean()
    x = np.vstack([np.ones_like(target), lines, target])

    def squares(power: float) -> float:
        gram = x * np.exp(power * logs) @ x.T
        slopes = np.linalg.lstsq(gram[:-1, :-1], gram[-1, :-1], rcond=None)[0]
        return float(gram[-1, -1] - gram[-1, :-1] @ slopes)

    found = np.exp(optimize.fminbound(squares, 0, 1, xtol=0.01) * logs)
    return found * (weights.mean() / found.mean())
