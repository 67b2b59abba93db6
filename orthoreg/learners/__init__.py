"""One interface for every learner (see `base`), and ``fit``'s `learner` option."""

from collections.abc import Mapping, Sequence
from typing import Any

from orthoreg.errors import OrthoregError
from orthoreg.learners import adapter
from orthoreg.learners.auto import Auto
from orthoreg.learners.base import Learner
from orthoreg.learners.estimators import FoldByFold
from orthoreg.learners.linear import Linear
from orthoreg.notes import listing

BUILT_IN: dict[str, Learner] = {
    "auto": Auto(),
    "lasso": Linear("lasso"),
    "ridge": Linear("ridge"),
    "ols": Linear("ols"),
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
