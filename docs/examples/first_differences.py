"""A model of one's own: the partially linear model on first differences.

With a row per unit, ΔY = θ ΔT + f(X) + ε. A unit's level drops out, and its trend may
depend on the controls in any way.
"""

import numpy as np

from orthoreg.crossfit.engine import Nuisance
from orthoreg.inference.gmm import Request
from orthoreg.inference.sample import Residuals
from orthoreg.models.base import CrossFitGMM
from orthoreg.models.estimand import Estimand, sampling
from orthoreg.models.plr.moments import First


class FirstDifferences(Estimand):
    label = "FirstDifferences"
    markers = frozenset()  # no absorb(), instrument() or offset()
    moment = First()  # E[(v − θu) u] = 0

    def __init__(self, before):
        self.requests = tuple(Request(key=name, source=name) for name in before)

    def changes(self, block):
        before = [block.columns[request.key] for request in self.requests]
        return block.targets - np.column_stack(before)

    def nuisances(self):
        names = tuple(f"change in {name}" for name in self.names.targets)
        return [Nuisance("means", names, ("outcome", "treatment"), self.changes)]

    def score_rows(self, block):
        v, u = (self.changes(block) - block.columns["means"]).T
        return Residuals(v, u[:, None], np.empty((len(u), 0)), **sampling(block))


def first_differences(formula, data, before, **options):
    """`before` names the outcome's and the treatment's columns in the first period."""
    return CrossFitGMM.build(FirstDifferences(before), formula, data, **options)
