"""The partially linear model's score (Robinson 1988; Chernozhukov et al. 2018, §4).

    Y − offset = θ′T + f(X) + ε,    E[ε | X, Z] = 0

Let v, u and z be what X does not predict of the outcome, the treatments T and the
instruments Z. Without instruments, Z is T. Then v = θ′u + ε, whatever f is, and

    E[z (v − θ′u)] = 0.

An error in one of the three means leaves this mean at zero to first order, so the
estimate's bias is a product of two errors. `moments` has equations of higher order.
"""

import numpy as np

from orthoreg.design import Design
from orthoreg.inference.score import Score
from orthoreg.models.learn import Learn


def score(rows: Design, learn: Learn) -> Score:
    """Give z (v − θ′u)."""
    targets, k = rows.targets, len(rows.names.treatments)
    if rows.offset is not None:
        targets = targets.copy("F")
        targets[:, 0] -= rows.offset
    residuals = np.subtract(targets, learn.variables(targets), order="F")
    v, u, z = residuals[:, 0], residuals[:, 1 : 1 + k], residuals[:, 1 + k :]
    return Score(a=u, b=v, h=z if rows.names.instruments else u, riesz=1.0)
