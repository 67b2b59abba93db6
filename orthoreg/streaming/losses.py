"""Losses of an index θ′x + g(w), and a Newton solver that needs no loss values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy.special import expit

from orthoreg._typing import Floats
from orthoreg.errors import DataError, OrthoregError


class Loss(Protocol):
    """A smooth, convex loss ℓ(y, index), where index = θ′x + g(w).

    Its two gradients are ∇_θ ℓ = x·ℓ′ and ∇_g ℓ = ℓ′, and its orthogonalizing
    operator is Γ = E[ℓ″x | w] / E[ℓ″ | w], so two derivatives define all three.

    Examples
    --------
    Gamma regression with a log link, for a positive outcome:

    >>> class Gamma:
    ...     def derivative(self, y, index):
    ...         return 1 - y * np.exp(-index)
    ...
    ...     def curvature(self, y, index):
    ...         return y * np.exp(-index)
    """

    def derivative(self, y: Floats, index: Floats) -> Floats:
        """Give ℓ′, the derivative in the index, for each row."""

    def curvature(self, y: Floats, index: Floats) -> Floats:
        """Give ℓ″ ≥ 0 for each row."""


class Squared:
    """½(y − index)²."""

    def mean(self, index: Floats) -> Floats:
        return index

    def derivative(self, y: Floats, index: Floats) -> Floats:
        return index - y

    def curvature(self, y: Floats, index: Floats) -> Floats:
        return np.ones_like(index)


class Logistic:
    """log(1 + exp(index)) − y·index."""

    def mean(self, index: Floats) -> Floats:
        return expit(index)

    def derivative(self, y: Floats, index: Floats) -> Floats:
        return expit(index) - y

    def curvature(self, y: Floats, index: Floats) -> Floats:
        tail = np.exp(-np.abs(index))
        return tail / (1 + tail) ** 2


@dataclass(frozen=True)
class Poisson:
    """exp(index) − y·index, with each row's gradient divided by 1 + mean / `cap`.

    The gradient still has mean zero at the true index, and no row weighs more than
    `cap`. Otherwise a few large counts carry the nuisances and the sandwich.
    """

    cap: float = np.inf

    def mean(self, index: Floats) -> Floats:
        return np.exp(index)

    def derivative(self, y: Floats, index: Floats) -> Floats:
        mean = np.exp(np.minimum(index, 600))
        return (mean - y) / (1 + mean / self.cap)

    def curvature(self, y: Floats, index: Floats) -> Floats:
        mean = np.exp(np.minimum(index, 600))
        return mean / (1 + mean / self.cap)


LOSSES: dict[str, Loss] = {
    "squared": Squared(),
    "logistic": Logistic(),
    "poisson": Poisson(),
}


class Diverged(OrthoregError):
    """The iterates left every bound."""


class OwnLoss:
    """A user's loss, with its answers checked."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss

    def derivative(self, y: Floats, index: Floats) -> Floats:
        return self._call("derivative", y, index)

    def curvature(self, y: Floats, index: Floats) -> Floats:
        values = self._call("curvature", y, index)
        if (values < 0).any():
            raise OrthoregError("The loss's curvature is negative; it must be convex.")
        return values

    def _call(self, method: str, y: Floats, index: Floats) -> Floats:
        values = np.asarray(getattr(self.loss, method)(y.copy(), index.copy()), float)
        if values.shape not in ((), index.shape):
            raise OrthoregError(
                f"The loss's {method} has shape {values.shape}; it must give one "
                f"number per row, {index.shape}."
            )
        return np.broadcast_to(values, index.shape)


def resolve(loss: Any) -> Loss:
    """Give the loss that a name or a user's object stands for."""
    if isinstance(loss, str) and loss in LOSSES:
        return LOSSES[loss]
    methods = (getattr(loss, name, None) for name in ("derivative", "curvature"))
    if isinstance(loss, type) or not all(map(callable, methods)):
        raise OrthoregError(
            'loss must be "squared", "logistic", "poisson" or an object with the '
            f"methods derivative(y, index) and curvature(y, index), not {loss!r}."
        )
    return OwnLoss(loss)


def check_outcome(loss: Loss, y: Floats, name: str) -> None:
    """Refuse outcomes that the loss is not for."""
    if isinstance(loss, Logistic):
        bad, rule = (y != 0) & (y != 1), 'loss="logistic" needs 0 and 1, or booleans'
    elif isinstance(loss, Poisson):
        bad, rule = y < 0, 'loss="poisson" needs values of 0 or more'
    else:
        return
    if bad.any():
        raise DataError(
            f"{rule}, but the outcome {name} has {bad.sum():,} other "
            f"value{'s' * int(bad.sum() > 1)}, such as {y[bad][0]:g}. Recode or drop "
            "those rows, or choose another loss."
        )


def events(loss: Loss, y: Floats) -> int:
    """Count the rows with the rarer outcome, which bound what can be learned."""
    if isinstance(loss, Logistic):
        return int(min(y.sum(), len(y) - y.sum()))
    return int(np.count_nonzero(y)) if isinstance(loss, Poisson) else len(y)


def step_length(slope: Callable[[float], float]) -> float:
    """Halve a Newton step until it does not overshoot the minimum by much.

    `slope` is the objective's derivative along the step, at a fraction of it.
    """
    limit, length = 0.5 * abs(slope(0.0)), 1.0
    while not slope(length) <= limit and length > 1e-30:  # NaN is too far, too
        length /= 2
    return length


def proximal(
    loss: Loss,
    y: Floats,
    index: Floats,
    x: Floats,
    weights: Floats,
    precision: Floats,
) -> Floats:
    """Give the Δ that minimises ½Δ′·precision·Δ + Σ weights·ℓ(y, index + x′Δ)."""
    weighted = x.T * weights
    delta = np.zeros(x.shape[1])
    for _ in range(100):
        at = index + x @ delta
        gradient = precision @ delta + weighted @ loss.derivative(y, at)
        hessian = precision + (weighted * loss.curvature(y, at)) @ x
        try:
            step = -np.linalg.solve(hessian, gradient)
        except np.linalg.LinAlgError:
            break
        move = x @ step
        if not np.isfinite(move).all():
            break
        # Judged on the index: under separation the gradient vanishes, but not this.
        small = np.abs(move).max() <= 1e-6 * max(np.ptp(at), 1e-3)
        if small or isinstance(loss, Squared):
            return delta + step

        def slope(t: float) -> float:
            pull = step @ precision @ (delta + t * step)  # noqa: B023
            return pull + (weights * move) @ loss.derivative(y, at + t * move)  # noqa: B023

        delta = delta + step_length(slope) * step
    raise Diverged(DIVERGED)


DIVERGED = (
    "The fit diverged: the loss has no finite minimum on these rows. The usual causes "
    "are a treatment or control that predicts the outcome perfectly, a treatment "
    "level without any event, and extreme values. Check the rows for those."
)
