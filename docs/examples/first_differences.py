"""The partially linear model on first differences: ΔY = θ ΔT + f(X) + ε."""

from orthoreg.inference.score import Score
from orthoreg.models.base import CrossFitGMM
from orthoreg.models.estimand import Estimand


class FirstDifferences(Estimand):
    def score(self, rows, learn):
        y0, d0 = (rows.columns[column.key] for column in self.requests)
        dy, dd = rows.outcome - y0, rows.treatment[:, 0] - d0
        v = dy - learn(dy, "change in outcome")
        u = dd - learn(dd, "change in treatment", role="treatment")
        return Score(a=u * u, b=u * v, riesz=u)


def first_differences(formula, data, before, **options):
    """`before` names the outcome's and the treatment's columns in the first period."""
    return CrossFitGMM.build(FirstDifferences(*before), formula, data, **options)
