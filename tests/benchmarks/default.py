"""The default learner against DoubleML with LightGBM's defaults, and on real data."""

import json
import pickle

import numpy as np
import pandas as pd
import patsy
from harness import fit, isolated, paper_frame, peak_gb, timed

SHAPES = {
    "waves": lambda x: np.sin(2 * x[:6]).sum(axis=0) + x[0] * x[1] / 2,
    "steps": lambda x: (
        2.0 * (x[0] > 0) * (x[1] < 0.5) + np.floor(x[2]) + abs(x[3] - x[4])
    ),
}


def _frame(shape, n, p):
    """Draw d = h + η and y = d + h + ε, with standard normal controls and noises."""
    values = np.random.default_rng(0).standard_normal((p + 2, n))
    h = SHAPES[shape](values[2:])
    values[1] += h
    values[0] += values[1] + h
    columns = ["y", "d", *(f"x{j}" for j in range(p))]
    return pd.DataFrame(values.T, columns=columns, copy=False)


def _ours(frame):
    results = fit(frame)
    return results.params.iloc[0], results.resid_outcome, results.resid_treatment.d


def _doubleml(frame):
    from doubleml import DoubleMLData, DoubleMLPLR
    from lightgbm import LGBMRegressor

    learners = [LGBMRegressor(verbose=-1, n_jobs=1) for _ in "yd"]
    model = DoubleMLPLR(DoubleMLData(frame, "y", "d"), *learners, n_folds=5)
    str(model.fit().summary)
    outcome, treatment = (model.predictions[key].ravel() for key in ("ml_l", "ml_m"))
    return model.coef[0], frame.y - outcome, frame.d - treatment


def _race(method, shape, n, p):
    method(_frame(shape, 600, 6))  # imports are not timed
    frame = _frame(shape, n, p)
    (estimate, *residuals), seconds = timed(lambda: method(frame))
    return seconds, estimate, *(float(np.mean(values**2)) for values in residuals)


def nonlinear(options, rounds=3):
    """From frame to summary, against DoubleMLPLR with LightGBM; the effect is 1."""
    rows, methods = [], {"orthoreg": _ours, "DoubleML": _doubleml}
    for n, p in [(5000 // options.shrink, 80), (200_000 // options.shrink, 20)]:
        for shape in SHAPES:
            # The methods take turns, so that a busy spell on the machine hits both.
            each = [
                [isolated(_race, method, shape, n, p) for method in methods.values()]
                for _ in range(rounds)
            ]
            best = [min(figures) for figures in zip(*each, strict=True)]
            for name, (seconds, *figures) in zip(methods, best, strict=True):
                row = {"n × p": f"{n:,} × {p}", "shape": shape, "method": name}
                row |= {"seconds": seconds, "times ours": seconds / best[0][0]}
                keys = "estimate", "outcome MSE", "treatment MSE"
                rows.append(row | dict(zip(keys, figures, strict=True)))
    return rows


def overhead(options):
    """On linear data, the default's time over that of learner="lasso"."""
    rows = []
    for sizes in [(5000, 1000, 100), (200_000, 100, 20)]:
        frame = paper_frame(*(max(k // options.shrink, 1) for k in sizes))
        seconds = [
            [timed(lambda: fit(frame, learner=x))[1] for x in ("auto", "lasso")]  # noqa: B023
            for _ in range(5)
        ]
        ours, lasso = np.min(seconds, axis=0)
        size = f"{len(frame):,} × {frame.shape[1] - 2:,}"
        rows.append({"n × p": size, "seconds": ours, "times the lasso": ours / lasso})
    return rows


def _million(n):
    frame = _frame("steps", n, 20)
    results, seconds = timed(lambda: fit(frame))
    row = {"seconds": seconds, "peak GB": peak_gb(), "estimate": results.params.iloc[0]}
    results.remove_data()
    return row | {"saved MB": len(pickle.dumps(results)) / 1e6}


def million(options):
    """A million rows by 20, not linear: memory, and the saved size without rows."""
    return [isolated(_million, 1_000_000 // options.shrink)]


def real_error(options):
    """Out-of-fold error over the lesser of LassoCV's and LightGBM's. Needs --data."""
    from lightgbm import LGBMRegressor
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.preprocessing import scale

    import orthoreg

    if not options.data:
        return [{"skipped": "needs --data, a folder with reference.json"}]
    rows = []
    cases = json.loads((options.data / "reference.json").read_text())["cases"]
    for name, case in cases.items():
        if "doubleml" not in case:
            continue
        frame = pd.read_csv(options.data / case["file"])
        frame = frame.query(case["query"]) if "query" in case else frame
        folds = np.random.default_rng(0).permutation(len(frame)) % 5
        model = orthoreg.plr(case["formula"], frame)
        results = model.fit(folds=folds)
        controls = case["formula"].split("nuisance")[1]
        x, row = scale(patsy.dmatrix(controls, frame)[:, 1:]), {"data": name}
        for role, y, ours in [
            ("outcome", model.endog, results.resid_outcome),
            ("treatment", model.exog[:, 0], results.resid_treatment.iloc[:, 0]),
        ]:
            theirs = min(
                np.mean(
                    (y - cross_val_predict(one, x, y, cv=PredefinedSplit(folds))) ** 2
                )
                for one in (LassoCV(), LGBMRegressor(verbose=-1))
            )
            row[role] = float(np.mean(ours**2) / theirs)
        rows.append(row)
    return rows
