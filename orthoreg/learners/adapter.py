"""Fit any scikit-learn estimator to one fold: weights, seeds, names, probabilities.

scikit-learn is slow to import, so that waits for the first estimator.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.learners.estimator_sum import EstimatorSum, as_frame
from orthoreg.learners.shuffle import is_unseeded_splitter
from orthoreg.notes import listing


def last_step(estimator: Any) -> Any:
    """Give the estimator in which a pipeline ends."""
    steps = getattr(estimator, "steps", None)
    return last_step(steps[-1][1]) if steps else estimator


def candidates(estimator: Any) -> list[Any]:
    """List what a search may fit, as far as its grid swaps estimators; or else []."""
    from sklearn import base
    from sklearn.model_selection import ParameterGrid

    grid = getattr(estimator, "param_grid", None)
    grid = getattr(estimator, "param_distributions", grid)
    if not isinstance(grid, dict | list) or not hasattr(estimator, "estimator"):
        return []
    swaps = [
        {
            key: values
            for key, values in one.items()
            if isinstance(values, list | tuple)
            and any(hasattr(x, "fit") for x in _nested(values))
        }
        for one in ([grid] if isinstance(grid, dict) else grid)
    ]
    return [
        base.clone(estimator.estimator).set_params(**base.clone(swap, safe=False))
        for swap in ParameterGrid(swaps)
    ]


def offers(estimator: Any, method: str) -> bool:
    """Tell whether an estimator will have a method once it is fitted."""
    last = last_step(estimator)
    if found := candidates(last):
        return all(offers(one, method) for one in found)
    # A stacking ensemble gets its default final estimator only in ``fit``.
    if (final := getattr(last, "final_estimator", 0)) is None:
        return hasattr(type(last), method)
    return hasattr(last, method) or (final != 0 and offers(final, method))


def is_classifier(estimator: Any) -> bool:
    """Tell whether an estimator predicts classes."""
    from sklearn import base

    if found := candidates(last_step(estimator)):
        if len(kinds := set(map(is_classifier, found))) > 1:
            raise OrthoregError(
                f"This {type(last_step(estimator)).__name__} tries both classifiers "
                "and regressors, whose scores cannot be compared. Keep one kind."
            )
        return kinds.pop()
    try:
        return bool(base.is_classifier(estimator))
    except AttributeError:  # it does not inherit from scikit-learn
        return hasattr(estimator, "predict_proba")


def takes_sparse(estimator: Any) -> bool:
    """Tell whether an estimator accepts a sparse matrix."""
    from sklearn.utils import get_tags

    if hasattr(estimator, "steps"):
        return all(takes_sparse(step) for _, step in estimator.steps)
    if found := candidates(estimator):
        return all(map(takes_sparse, found))
    try:
        return bool(get_tags(estimator).input_tags.sparse)
    except AttributeError:
        return False


def _members(estimator: Any) -> list[Any]:
    """List the estimators that another one fits to the target."""
    if hasattr(estimator, "steps"):
        return [step for _, step in estimator.steps[-1:] if hasattr(step, "fit")]
    if found := candidates(estimator):
        return found
    found = [member for _, member in getattr(estimator, "estimators", ())]
    found += [
        getattr(estimator, x, 0) for x in ("estimator", "regressor", "final_estimator")
    ]
    return [member for member in found if hasattr(member, "fit")]


def refuse_frozen(estimator: Any) -> None:
    """Refuse an estimator that would keep an earlier fit."""
    from sklearn import base

    prefit = isinstance(cv := getattr(estimator, "cv", None), str) and cv == "prefit"
    if prefit or base.clone(estimator, safe=False) is estimator:
        raise OrthoregError(
            f"This {type(estimator).__name__} is already fitted and cannot be "
            "refitted, so it may have seen the rows that it predicts. Pass an unfitted "
            "estimator."
        )
    for member in _members(estimator):
        refuse_frozen(member)


def _weight_keyword(estimator: Any) -> str:
    """Name the keyword of ``fit`` that carries weights to the final estimator."""
    if hasattr(estimator, "steps"):
        step, last = estimator.steps[-1]
        return f"{step}__{_weight_keyword(last)}"
    if hasattr(estimator, "estimators"):
        for member in _members(estimator):
            _weight_keyword(member)
        return "sample_weight"
    parameters = inspect.signature(estimator.fit).parameters
    if "sample_weight" in parameters:
        return "sample_weight"
    # Searches and target transformers pass their keywords on.
    passes = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if passes and (keywords := list(map(_weight_keyword, _members(estimator)))):
        return keywords[0]
    raise OrthoregError(
        f"The model has weights, its own or a family's, and {type(estimator).__name__}"
        '.fit takes no sample_weight. Use a learner that does, such as "auto".'
    )


def _parameters(value: Any) -> dict[str, Any]:
    estimator = hasattr(value, "get_params") and not isinstance(value, type)
    return value.get_params(deep=False) if estimator else {}


def _nested(value: Any) -> Iterator[Any]:
    """Yield an estimator and all that it holds."""
    yield value
    value = _parameters(value) or value
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nested(item)


def _fit_weighted(estimator: Any, features: Any, target: Any, weights: Floats) -> None:
    from sklearn import config_context, get_config
    from sklearn.metrics import get_scorer

    keyword = _weight_keyword(estimator)
    # An ensemble or a search passes one keyword to all its members. Only metadata
    # routing carries weights to those that take another.
    routed = get_config()["enable_metadata_routing"] or any(
        _weight_keyword(member) != _weight_keyword(part)
        for part in _nested(estimator)
        if hasattr(part, "estimators") or candidates(part)
        for member in _members(part)
    )
    if not routed:
        estimator.fit(features, target, **{keyword: weights})
        return
    with config_context(enable_metadata_routing=True):
        for part in _nested(estimator):
            if candidates(part) and isinstance(part.scoring, str):
                scorer = get_scorer(part.scoring)
                part.scoring = scorer.set_score_request(sample_weight=True)
            for method in ("fit", "score"):
                request = getattr(part, f"set_{method}_request", None)
                if request and "sample_weight" in inspect.signature(request).parameters:
                    request(sample_weight=True)
        estimator.fit(features, target, sample_weight=weights)


def _completed(estimator: Any, candidate: Any) -> Any:
    """Fill the last step of a pipeline, if it is left for a search to choose."""
    if not hasattr(last_step(estimator), "predict") and hasattr(estimator, "steps"):
        estimator.steps[-1] = candidate.steps[-1]
    return estimator


def fit_estimator(
    template: Any,
    columns: tuple[str, ...],
    features: Any,
    target: Floats,
    weights: Floats | None,
    seed: int,
) -> Any:
    """Fit a clone, and give an object that predicts the target's mean from an array."""
    from sklearn import base

    def fitted(features: Any) -> Any:
        estimator = base.clone(template, safe=False)
        for part in _nested(estimator):
            if found := candidates(part):
                # A search reads its kind and its methods from this one, unswapped.
                part.estimator = _completed(part.estimator, found[0])
        for part in _nested(estimator):
            if is_unseeded_splitter(part):
                part.random_state = seed
            elif _parameters(part).get("random_state", 0) is None:
                part.set_params(random_state=seed)
        low, high = float(target.min()), float(target.max())
        classifies = is_classifier(estimator)
        values = (target == high).astype(int) if classifies else target
        if weights is None:
            estimator.fit(features, values)
        else:
            _fit_weighted(estimator, features, values, weights)
        with suppress(AttributeError):  # by which saving finds the rows that it keeps
            estimator.n_samples_fit_ = len(target)
        if classifies:
            return EstimatorSum((estimator,), (high - low,), low, probability=True)
        return estimator

    # Some estimators index by position and others by name, and neither kind says so.
    try:
        return fitted(features)
    except OrthoregError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError):
        try:
            by_name = fitted(as_frame(features, columns))
            return EstimatorSum((by_name,), (1.0,), columns=columns)
        except Exception as error:
            error.add_note(f"The learner's columns are {listing(columns, 30)}.")
            raise
