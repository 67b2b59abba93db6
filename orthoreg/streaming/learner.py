"""A user's nuisance learner, in the place of the default."""

import inspect
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.errors import DataError, OrthoregError
from orthoreg.learners.adapter import is_classifier
from orthoreg.saved import Foreign
from orthoreg.streaming.basis import StreamBasis, linear_basis
from orthoreg.streaming.batch import Batch
from orthoreg.streaming.losses import NamedLoss
from orthoreg.streaming.sieve import Prediction

_WARM_UP_PASSES = 5


@dataclass(frozen=True)
class Learners:
    """One fitted copy per treatment, and one for g, on standardised controls."""

    basis: StreamBasis
    models: Foreign
    theta: Floats  # g is learned from z − θ′x, with θ fixed at the warm-up's
    center: Floats  # of the targets
    scale: Floats

    def predict(self, controls: Floats) -> Prediction:
        """Evaluate the nuisances."""
        fitted = outputs(self.basis, self.models, controls) * self.scale + self.center
        gamma, g = fitted[:, :-1], fitted[:, -1]
        return Prediction(gamma, g, g + gamma @ self.theta, np.zeros(len(g)))


def outputs(basis: StreamBasis, models: Foreign, controls: Floats) -> Floats:
    """Give each model's predictions, in standard units."""
    inputs = _inputs(basis, controls)
    return np.column_stack([model.predict(inputs) for model in models.value])


def _inputs(basis: StreamBasis, controls: Floats) -> Floats:
    width = len(basis.center)
    if controls[:, width:].any():
        raise DataError(
            "A control has a level that the warm-up rows lacked, and a learner "
            "of your own cannot take a new column. List every level with "
            "C(name, levels=[...]), or use the default learner."
        )
    return basis.standardise(controls, np.arange(width)).T


def check(learner: Any, loss: NamedLoss, weighted: bool) -> None:
    """Refuse a learner that cannot do the job."""
    methods = (getattr(learner, name, None) for name in ("partial_fit", "predict"))
    if isinstance(learner, type) or not all(map(callable, methods)):
        raise OrthoregError(
            "learner must be None or a regressor with partial_fit and predict, such "
            f"as sklearn.neural_network.MLPRegressor(), not {learner!r}."
        )
    if is_classifier(learner):
        raise OrthoregError("learner must be a regressor, even for a yes/no variable.")
    arguments = inspect.signature(learner.partial_fit).parameters.values()
    weighs = any(
        p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in arguments
    )
    if (weighted or loss.name != "squared") and not weighs:
        raise OrthoregError(
            f"{type(learner).__name__}.partial_fit takes no sample_weight, which "
            'weights= and every loss but "squared" need.'
        )


def start(
    learner: Any,
    loss: NamedLoss,
    rows: Batch,
    index: Floats,
    theta: Floats,
    rng: np.random.Generator,
) -> tuple[Learners, Prediction]:
    """Fit the warm-up rows, and predict each half of them from the other."""
    if not rows.controls.shape[1]:
        raise OrthoregError("learner needs controls, and the formula has none.")
    targets, weights = _targets(loss, rows, index, theta)
    center = np.average(targets, axis=0, weights=weights)
    scale = np.sqrt(np.average((targets - center) ** 2, axis=0, weights=weights))
    scale[scale == 0] = 1.0
    models = Foreign([_fresh(learner, rng) for _ in center], "nuisance learner")
    blank = Learners(linear_basis(rows.controls), models, theta, center, scale)

    def fitted_to(some: Floats) -> Learners:
        learners = blank
        for _ in range(_WARM_UP_PASSES):
            order = rng.permutation(some)
            learners = train(learners, loss, rows.take(order), index[order])
        return learners

    halves = np.array_split(rng.permutation(len(rows)), 2)
    held_out = [
        fitted_to(others).predict(rows.controls[held])
        for held, others in (halves, halves[::-1])
    ]
    return fitted_to(np.arange(len(rows))), Prediction.join(held_out, halves)


def train(learners: Learners, loss: NamedLoss, rows: Batch, index: Floats) -> Learners:
    """Train copies of the learners, so that a failure leaves these as they were."""
    targets, weights = _targets(loss, rows, index, learners.theta)
    targets = (targets - learners.center) / learners.scale
    inputs = _inputs(learners.basis, rows.controls)
    options = {} if weights is None else {"sample_weight": weights / weights.mean()}
    models = deepcopy(learners.models.value)
    for model, target in zip(models, targets.T, strict=True):
        model.partial_fit(inputs, target, **options)
    return replace(learners, models=Foreign(models, "nuisance learner"))


def _targets(
    loss: NamedLoss, rows: Batch, index: Floats, theta: Floats
) -> tuple[Floats, Floats | None]:
    """Give the treatments and the working response less θ′x, and their weights."""
    curvature = rows.curvature(loss, index)
    curvature = np.maximum(curvature, 1e-6 * curvature.mean())
    working = index - rows.derivative(loss, index) / curvature
    targets = np.column_stack([rows.treatment, working - rows.treatment @ theta])
    alike = loss.name == "squared" and (rows.weights == 1).all()
    return targets, None if alike else curvature


def _fresh(learner: Any, rng: np.random.Generator) -> Any:
    from sklearn.base import clone

    model = clone(learner, safe=False)
    seed = int(rng.integers(2**31))
    for name, value in getattr(model, "get_params", dict)().items():
        if name.endswith("random_state") and value is None:
            model.set_params(**{name: seed})
    return model
