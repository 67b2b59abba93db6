"""One interface for every learner (see `base`), and ``fit``'s `learner` option."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orthoreg.errors import OrthoregError
from orthoreg.learners import adapter
from orthoreg.learners.auto import Auto
from orthoreg.learners.base import Learner, Traits
from orthoreg.learners.blend import FoldFit
from orthoreg.learners.estimators import FoldByFold
from orthoreg.learners.linear import Linear, LinearFit
from orthoreg.notes import listing

LASSO, OLS = Linear("lasso"), Linear("ols")
BUILT_IN: dict[str, Learner] = {
    "auto": Auto(),
    "lasso": LASSO,
    "ridge": Linear("ridge"),
    "ols": OLS,
    "forest": FoldByFold("forest"),
    "boosting": FoldByFold("boosting"),
    "stack": FoldByFold("stack"),
}


def read_learners(learner: Any, roles: Sequence[str]) -> dict[str, Learner]:
    """Give the learner of each role. Roles with the same one share the object."""
    if not isinstance(learner, Mapping):
        return dict.fromkeys(roles, _read(learner))
    if set(learner) != set(roles):
        raise OrthoregError(
            f"A dict of learners for this model needs exactly the keys "
            f"{listing([repr(role) for role in roles])}, not "
            f"{listing([repr(key) for key in learner]) or 'none'}."
        )
    return {role: _read(learner[role]) for role in roles}


def joint_traits(learners: Iterable[Learner]) -> Traits:
    """Describe learners together: by what all can do, and by what any needs."""
    each = [learner.traits for learner in learners]
    return Traits(
        linear=all(one.linear for one in each),
        unpenalised=all(one.unpenalised for one in each),
        built_in=all(one.built_in for one in each),
        classifier=any(one.classifier for one in each),
        piecewise_constant=any(one.piecewise_constant for one in each),
        memorises=any(one.memorises for one in each),
        repeated=any(one.repeated for one in each),
    )


def with_names(models: Iterable[Any], columns: tuple[str, ...]) -> list[Any]:
    """Let the folds' models pick a frame's columns by name, if they are ours."""
    return [
        replace(one, columns=columns) if isinstance(one, LinearFit | FoldFit) else one
        for one in models
    ]


def _read(learner: Any) -> Learner:
    if isinstance(learner, str) and learner in BUILT_IN:
        return BUILT_IN[learner]
    if isinstance(learner, type):
        raise OrthoregError(
            f"learner must be an instance, such as {learner.__name__}(), not a class."
        )
    if not (hasattr(learner, "fit") and adapter.offers(learner, "predict")):
        raise OrthoregError(
            f"learner must be one of {', '.join(map(repr, BUILT_IN))}, a scikit-learn "
            "estimator, or a dict of those with the keys 'outcome', 'treatment' and "
            f"'instrument', not {learner!r}."
        )
    adapter.refuse_frozen(learner)
    return FoldByFold(learner)
