"""The automatic choice of moment, and the sizes of the tests that guide it."""

from collections.abc import Sequence
from typing import Any

from sklearn.ensemble import HistGradientBoostingRegressor

from orthoreg import plr
from orthoreg.simulation.designs import EFFECT, FORMULA, NOISES, grid_data
from orthoreg.simulation.study import Setting, cross, measure, quiet_fit

# In group A the first stage is right. In B it underfits, and a higher order repairs
# it. In C no higher-order moment can be trusted, and in D none exists.
_KEYS = ("group", "confounding", "learner", "noise", "varying")
_DESIGNS: list[tuple[str, str, str, str, bool]] = [
    *(("A", "linear", "lasso", noise, False) for noise in NOISES),
    ("A", "linear", "lasso", "discount", True),
    ("A", "linear", "lasso", "gaussian", True),
    ("A", "linear", "lasso", "binary", False),
    ("B", "wiggly", "boosting", "discount", False),
    ("B", "wiggly", "boosting", "uniform", False),
    ("B", "wiggly", "boosting", "exponential", False),
    ("C", "wiggly", "boosting", "discount", True),
    ("C", "skewed", "lasso", "discount", False),
    ("C", "skewed", "lasso", "gaussian", False),
    ("D", "wiggly", "boosting", "gaussian", False),
]
NULLS = [
    *cross(clusters=[0], p=[10], noise=NOISES),
    *cross(clusters=[20, 50], p=[10], noise=["gaussian"]),
    *cross(clusters=[50, 200], p=[10], noise=["discount"]),
    *cross(clusters=[50], p=[50], noise=["gaussian", "exponential"]),
]
_LEVEL = 0.05


def settings(groups: Sequence[str], n: int, stack_runs: int) -> list[Setting]:
    """List the groups' designs, and those of C and D again with the stack."""
    chosen: list[Setting] = [
        dict(zip(_KEYS, design, strict=True), n=n)
        for design in _DESIGNS
        if design[0] in groups
    ]
    stack = {"learner": "stack", "runs": stack_runs}
    return chosen + [x | stack for x in chosen if stack_runs and x["group"] in "CD"]


def choice(seed: int, group: str, learner: Any, **design: Any) -> dict[str, Any]:
    """Fit one draw with the automatic moment; the group is only a label."""
    if learner == "boosting":  # a modest, fixed learner, which underfits
        learner = HistGradientBoostingRegressor(
            max_iter=60, max_depth=3, learning_rate=0.2, early_stopping=False
        )
    model = plr(FORMULA, grid_data(**design, seed=seed))
    results = quiet_fit(model, learner=learner, moment="auto", seed=seed)
    first = results.compare_moments().loc["first"]
    return measure(results, EFFECT) | {
        "uses stein": results.moment == "stein",
        "first_error": first["coef"] - EFFECT,
        "first covers": abs(first["coef"] - EFFECT) <= 1.96 * first["std_err"],
    }


def rejections(seed: int, clusters: int, p: int, noise: str) -> dict[str, bool]:
    """Tell which tests reject at 5%, of those whose null holds in this draw."""
    data = grid_data("linear", noise, p=p, clusters=clusters or None, seed=seed)
    model = plr(FORMULA, data, cluster="cluster" if clusters else None)
    results = quiet_fit(model, learner="lasso", seed=seed)
    pvalues = {"dependence": results.test_dependence().pvalue.iloc[0]}
    if noise == "gaussian":
        pvalues.update(results.test_normality().loc["d"].pvalue.items())
    return {test: pvalue < _LEVEL for test, pvalue in pvalues.items()}
