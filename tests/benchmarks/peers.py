"""Our default fit against DoubleML, EconML and scikit-learn's LassoCV."""

import contextlib

import numpy as np
from harness import FORMULA, fit, isolated, paper_frame, peak_gb, timed


def _ours(frame):
    results = fit(frame)
    residuals = results.resid_outcome, results.resid_treatment.iloc[:, 0]
    return results.params.iloc[0], residuals


def _doubleml(frame):
    from doubleml import DoubleMLData, DoubleMLPLR
    from sklearn.linear_model import LassoCV

    model = DoubleMLPLR(DoubleMLData(frame, "y", "d"), LassoCV(), LassoCV(), n_folds=5)
    str(model.fit().summary)
    outcome, treatment = (model.predictions[key].ravel() for key in ("ml_l", "ml_m"))
    return model.coef[0], (frame.y - outcome, frame.d - treatment)


def _econml(frame):
    from econml.dml import LinearDML
    from sklearn.linear_model import LassoCV

    model = LinearDML(model_y=LassoCV(), model_t=LassoCV(), cv=5, random_state=0)
    model.fit(frame.y, frame.d, W=frame.iloc[:, 2:].to_numpy(), cache_values=True)
    with contextlib.redirect_stdout(None):  # it prints a remark
        str(model.summary())
    return float(model.intercept_), model.residuals_[:2]


def _gram(frame):
    x = frame.to_numpy()[:, 2:]
    x.T @ x
    return "", ()


METHODS = {"orthoreg": _ours, "DoubleML": _doubleml, "EconML": _econml, "XᵀX": _gram}


def _race(name, shape):
    method = METHODS[name]
    method(paper_frame(200, 5, 2))  # imports are not timed
    frame = paper_frame(*shape)
    before = peak_gb()
    (estimate, residuals), seconds = timed(lambda: method(frame), 3)
    errors = [float(np.mean(np.square(values))) for values in residuals] or ["", ""]
    return seconds, peak_gb(), peak_gb() - before, estimate, *errors


def speed(options):
    """From frame to summary, against DoubleMLPLR and LinearDML with LassoCV()."""
    rows = []
    for n, p, s in [(5000, 1000, 100), (200_000, 100, 20)]:
        shape = (n // options.shrink, p // options.shrink, max(s // options.shrink, 1))
        measured = {name: isolated(_race, name, shape) for name in METHODS}
        for name, figures in measured.items():
            seconds, peak, added, estimate, outcome, treatment = figures
            rows.append(
                {
                    "n × p": f"{shape[0]:,} × {shape[1]:,}",
                    "method": name,
                    "seconds": seconds,
                    "times ours": seconds / measured["orthoreg"][0],
                    "peak GB": peak,
                    "added by the fit": added,
                    "estimate": estimate,
                    "outcome MSE": outcome,
                    "treatment MSE": treatment,
                }
            )
    return rows


def _error_ratios(name, formula, frame):
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    import orthoreg

    model = orthoreg.plr(formula, frame)
    ours = model.fit(learner="lasso")
    lasso, split = (
        make_pipeline(StandardScaler(), LassoCV()),
        PredefinedSplit(ours.folds),
    )
    x = frame.iloc[:, 2:].to_numpy()
    row = {"data": name, "n × p": f"{len(x):,} × {x.shape[1]:,}"}
    for role, y, residuals in [
        ("outcome", frame.y, ours.resid_outcome),
        ("treatment", frame.d, ours.resid_treatment.d),
    ]:
        theirs = np.mean((y - cross_val_predict(lasso, x, y, cv=split)) ** 2)
        row[f"{role} MSE / LassoCV's"] = float(np.mean(residuals**2) / theirs)
    return row


def error(options):
    """The lasso's out-of-fold error over a standardised LassoCV()'s, same folds."""
    designs = {
        "paper": (5000, 1000, 100, 0.0),
        "correlated, 0.9": (2000, 300, 30, 0.9),
        "dense": (1000, 400, 150, 0.0),
        "wide": (400, 1000, 20, 0.5),
    }
    rows = []
    for name, (*sizes, rho) in designs.items():
        frame = paper_frame(*(max(k // options.shrink, 1) for k in sizes), rho)
        rows.append(_error_ratios(name, FORMULA, frame))
    return rows
