"""Time of `did` beside DoubleML's staggered model."""

from functools import partial

import numpy as np
import pandas as pd
from harness import timed

CONTROLS = [f"x{j}" for j in range(5)]


def panel(n_units):
    """Draw 10 periods of 5 cohorts and never-treated units; the effect is 1."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_units, len(CONTROLS)))
    pull = np.outer(x[:, 0] + x[:, 1], np.linspace(0.5, 0, 6))
    cohort = (pull + rng.gumbel(size=pull.shape)).argmax(axis=1)
    unit, period = np.indices((n_units, 10)).reshape(2, -1)
    adopts = np.array([3, 4, 5, 6, 7, np.inf])[cohort][unit]
    law = 1 * (period >= adopts)
    y = cohort[unit] + 0.2 * period * x[unit, 0] + law + rng.normal(size=len(unit))
    frame = pd.DataFrame(x[unit], columns=CONTROLS)
    return frame.assign(unit=unit, period=period, adopts=adopts, law=law, y=y)


def _orthoreg(frame, control, learner):
    import orthoreg

    formula = f"y ~ treat(law) + nuisance({', '.join(CONTROLS)})"
    model = orthoreg.did(formula, frame, panel=("unit", "period"), control=control)
    results = model.fit(learner=learner)
    results.aggregate("event")
    return results.params.iloc[0], results.bse.iloc[0]


def _doubleml(frame, control):
    from doubleml.data import DoubleMLPanelData
    from doubleml.did import DoubleMLDIDMulti
    from sklearn.linear_model import LinearRegression, LogisticRegression

    data = DoubleMLPanelData(frame, "y", "adopts", "period", "unit", CONTROLS)
    group = {"never": "never_treated", "not_yet": "not_yet_treated"}[control]
    learners = LinearRegression(), LogisticRegression()
    model = DoubleMLDIDMulti(data, *learners, control_group=group).fit()
    model.aggregate("eventstudy")
    overall = model.aggregate("group").overall_aggregated_framework
    return overall.thetas[0], overall.ses[0]


def staggered(options):
    """100,000 units by 10 periods, 5 cohorts, 5 controls, 5 folds; the effect is 1."""
    frame, table = panel(100_000 // options.shrink), []
    for control in ("not_yet", "never"):
        methods = {
            "DoubleML, least squares and logit": partial(_doubleml, frame, control)
        }
        for learner in ("ols", "lasso"):
            methods[f"did, {learner}"] = partial(_orthoreg, frame, control, learner)
        peer = None
        for name, method in methods.items():
            (estimate, std_err), seconds = timed(method, 2)
            peer = peer or seconds
            row = {"control": control, "method": name, "seconds": seconds}
            row |= {"times as fast": peer / seconds}
            table.append(row | {"estimate": estimate, "std err": std_err})
    return table
