"""Read the `learner` option, and fit any scikit-learn estimator to one fold."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.folds import is_unseeded_splitter
from orthoreg.design import Design, Names
from orthoreg.errors import OrthoregError
from orthoreg.learners.flexible import fit_flexible
from orthoreg.learners.linear import LINEAR
from orthoreg.notes import listing
from orthoreg.saved import record

BUILT_IN = (*LINEAR, "forest", "boosting", "stack")
_ALLOWED = (
    f"one of {', '.join(map(repr, BUILT_IN))}, a scikit-learn estimator, or a dict "
    "of those with the keys 'outcome', 'treatment' and 'instrument'"
)


def read_learners(learner: Any, names: Names) -> tuple[Any, ...]:
    """Give each target's learner: a built-in name or an estimator."""
    roles = ["outcome"] + ["treatment"] * len(names.treatments)
    roles += ["instrument"] * len(names.instruments)
    if not isinstance(learner, Mapping):
        learner = dict.fromkeys(roles, learner)
    if set(learner) != set(roles):
        raise OrthoregError(
            f"A dict of learners for this model needs exactly the keys "
            f"{listing([repr(role) for role in dict.fromkeys(roles)])}, not "
            f"{listing([repr(key) for key in learner]) or 'none'}."
        )
    for one in learner.values():
        if isinstance(one, type):
            raise OrthoregError(
                f"learner must be an instance, such as {one.__name__}(), not a class."
            )
        estimator = hasattr(one, "fit") and hasattr(one, "predict")
        if not (one in BUILT_IN if isinstance(one, str) else estimator):
            raise OrthoregError(f"learner must be {_ALLOWED}, not {one!r}.")
    return tuple(learner[role] for role in roles)


def label(learner: Any) -> str:
    """Name a learner for the summary; a pipeline goes by its last step."""
    if isinstance(learner, str):
        return learner
    return (
        label(learner.steps[-1][1])
        if hasattr(learner, "steps")
        else type(learner).__name__
    )


def is_classifier(estimator: Any) -> bool:
    """Tell whether a learner predicts classes."""
    if isinstance(estimator, str):
        return False
    from sklearn import base

    try:
        return bool(base.is_classifier(estimator))
    except AttributeError:  # it does not inherit from scikit-learn
        return hasattr(estimator, "predict_proba")


def check_estimator(estimator: Any, design: Design, target: int) -> None:
    """Refuse, before anything is fitted, an estimator that cannot do the job."""
    name, term = label(estimator), design.names.targets[target]
    if design.weights is not None:
        _weight_keywords(estimator)
    if not is_classifier(estimator):
        return
    if design.absorbed:
        raise OrthoregError(
            f"{name} is a classifier, and {term} is not binary once "
            f"{listing(design.names.absorbed)} is absorbed. Use a regressor."
        )
    if (count := len(np.unique(design.targets[:, target]))) != 2:
        raise OrthoregError(
            f"{name} is a classifier, and {term} takes {count:,} values, not 2. Give "
            "it a regressor, as in learner={'outcome': ..., 'treatment': ...}."
        )
    if not hasattr(estimator, "predict_proba"):
        raise OrthoregError(
            f"{name} gives no probabilities for {term}. Use a classifier with "
            "predict_proba, or a regressor."
        )


def _weight_keywords(estimator: Any) -> list[str]:
    """Name the keywords of ``fit`` that carry weights to the final estimator."""
    if hasattr(estimator, "steps"):
        step, last = estimator.steps[-1]
        return [f"{step}__{keyword}" for keyword in _weight_keywords(last)]
    parameters = inspect.signature(estimator.fit).parameters
    if "sample_weight" in parameters:
        return ["sample_weight"]
    # Searches and target transformers pass their keywords on.
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        for attribute in ("estimator", "regressor"):
            if (inner := getattr(estimator, attribute, None)) is not None:
                return _weight_keywords(inner)
    raise OrthoregError(
        f"The model has weights, and {type(estimator).__name__}.fit takes no "
        "sample_weight. Use a learner that does."
    )


def _seed(value: Any, seed: int) -> None:
    """Set every unset ``random_state`` in an estimator and in what it holds."""
    if hasattr(value, "get_params") and not isinstance(value, type):
        for key, parameter in value.get_params(deep=False).items():
            if key == "random_state" and parameter is None:
                value.set_params(random_state=seed)
            _seed(parameter, seed)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _seed(item, seed)
    elif is_unseeded_splitter(value):
        value.random_state = seed


@record("constant")
@dataclass(frozen=True)
class Constant:
    """The model of a target that the features cannot predict."""

    value: float

    def predict(self, features: Any) -> Floats:
        """Give the same value for every row."""
        return np.full(features.shape[0], self.value)


@record("probability")
@dataclass(frozen=True)
class Probability:
    """A classifier, read as the mean of a target that is `low` or `high`."""

    classifier: Any
    low: float
    high: float

    def predict(self, features: Any) -> Floats:
        """Give the expected value."""
        chance = np.asarray(self.classifier.predict_proba(features), dtype=float)[:, 1]
        return self.low + (self.high - self.low) * chance


def fit_learner(
    learner: Any,
    features: Any,
    target: Floats,
    weights: Floats | None,
    inner: Ints,
    seed: int,
) -> Any:
    """Fit one target on training rows, whose `inner` folds a built-in may use."""
    if not features.shape[1] or not np.ptp(target):
        return Constant(float(np.average(target, weights=weights)))
    if isinstance(learner, str):
        return fit_flexible(learner, features, target, weights, inner, seed)
    from sklearn.base import clone

    estimator = clone(learner, safe=False)
    _seed(estimator, seed)
    keywords = {}
    if weights is not None:
        keywords = dict.fromkeys(_weight_keywords(estimator), weights)
    if is_classifier(estimator):
        low, high = float(target.min()), float(target.max())
        estimator.fit(features, (target == high).astype(int), **keywords)
        return Probability(estimator, low, high)
    estimator.fit(features, target, **keywords)
    return estimator
