"""The built-in nonlinear learners."""

from typing import Any

from orthoreg._typing import Floats, Ints
from orthoreg.learners.stack import fit_stack
from orthoreg.learners.trees import fit_forest, prepare_boosting


def fit_flexible(
    name: str,
    features: Floats,
    target: Floats,
    weights: Floats | None,
    inner: Ints,
    seed: int,
) -> Any:
    """Fit "forest", "boosting" or "stack", validating on the `inner` folds."""
    if name == "forest":
        return fit_forest(features, target, weights, seed)
    if name == "stack":
        return fit_stack(features, target, weights, inner, seed)
    boosting = prepare_boosting(features, weights, seed)
    # One inner fold of a small sample is too noisy a judge.
    judges = range(2 if len(target) < 500 else 1)
    counts = [boosting.search(target, inner == fold)[0] for fold in judges]
    return boosting.fit(target, round(1.2 * sum(counts) / len(counts)))
