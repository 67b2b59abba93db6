"""The doubly robust scores of `irm`, as evidence on each row's own effect."""

import numpy as np

from orthoreg.inference.score import Score
from orthoreg.models.irm.arms import Arms
from orthoreg.models.irm.report import estimand_of
from orthoreg.models.irm.score import population
from orthoreg.results import Detail, Fit
from orthoreg.results.new_rows import encoder_of
from orthoreg.results.targeting.signals import Choices, Signals, arm_values

_ON_SOME = (
    "A rule is for all rows, and this fit has the effect on some. Fit again with "
    'estimand="ate" and no trim=, if need be on a subset= that has overlap.'
)


def signals_of(fit: Fit, detail: Detail) -> Signals:
    """Give each arm's scores against the reference."""
    rows, treatment = detail.sample.blocks.gather(), Arms(**fit.sections["arms"])
    estimand = estimand_of(fit)
    labels = treatment.labels[1:]
    own, chances = rows.columns["arm"], rows.columns["propensity"]
    means, r = rows.columns["means"][:, 0], rows.columns["residuals"][:, 0]
    compared = rows.columns["kept"] * rows.columns.get("compared", 1.0)
    averages, precise, marginal = [], [], []
    for arm in range(1, len(labels) + 1):
        plug_in, treated, untreated = rows.scores[3 * arm - 3 : 3 * arm]
        gap, riesz = means[:, arm] - means[:, 0], treated.scale + untreated.scale
        counted = np.asarray(plug_in.a, float)
        averages.append(Score(a=counted, b=counted * gap + riesz * r, riesz=riesz))
        if estimand != "ate":  # the chance of being counted stands in for it
            counted = rows.columns["kept"] * population(estimand, chances, arm)
        marginal.append(Score(a=counted, b=counted * gap + riesz * r, riesz=riesz))
        # Among the rows of the two arms, the model is partially linear given x.
        chance = chances[:, arm] / (chances[:, arm] + chances[:, 0])
        u = ((own == arm) - chance) * np.isin(own, (0, arm)) * compared
        precise.append(Score(a=u * u, b=u * (u * gap + r), riesz=u))
    values = arm_values(encoder_of(fit), treatment.low, treatment.high)
    each = tuple(averages), tuple(precise), tuple(marginal)
    choices: Choices | str = Choices(values or treatment.labels, each[0])
    if estimand != "ate" or not rows.columns["kept"].all():
        choices = _ON_SOME
    return Signals(labels, *each, r, choices, own)
