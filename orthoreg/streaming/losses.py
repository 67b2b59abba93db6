"""Convex losses of an index, and their proximal step."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy.special import expit
from statsmodels.genmod.families import Binomial, Family, Gaussian, Poisson

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.learners.families import check_outcome
from orthoreg.newton import NewtonStep, newton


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


@dataclass(frozen=True)
class FamilyLoss:
    """A family's negative log-likelihood, with its canonical link.

    With a `cap`, each row's gradient is divided by 1 + mean / `cap`. It still has mean
    zero at the true index, and a few large counts no longer dominate the fit.
    """

    name: str
    family: Family
    cap: float = np.inf

    def derivative(self, y: Floats, index: Floats) -> Floats:
        """Give ℓ′ = mean − y."""
        if self.name != "poisson":  # statsmodels' inverse logit overflows
            return (expit(index) if self.name == "logistic" else index) - y
        mean = np.exp(np.minimum(index, 600))
        return (mean - y) / (1 + mean / self.cap)

    def curvature(self, y: Floats, index: Floats) -> Floats:
        """Give ℓ″, the mean's derivative."""
        if self.name != "poisson":  # these are even, and overflow on the right
            return self.family.link.inverse_deriv(-np.abs(index))
        mean = np.exp(np.minimum(index, 600))
        return mean / (1 + mean / self.cap)

    def check(self, y: Floats, name: str) -> None:
        """Refuse outcomes that this loss is not for."""
        check_outcome(self.family, y, name, self.name)


@dataclass(frozen=True)
class OwnLoss:
    """A user's `Loss`, with its answers checked."""

    loss: Loss
    name: str = "own"

    def derivative(self, y: Floats, index: Floats) -> Floats:
        """Give ℓ′."""
        return self._call("derivative", y, index)

    def curvature(self, y: Floats, index: Floats) -> Floats:
        """Give ℓ″."""
        values = self._call("curvature", y, index)
        if (values < 0).any():
            raise OrthoregError("The loss's curvature is negative; it must be convex.")
        return values

    def check(self, y: Floats, name: str) -> None:
        """Take any outcome, since its range is not known."""

    def _call(self, method: str, y: Floats, index: Floats) -> Floats:
        values = np.asarray(getattr(self.loss, method)(y.copy(), index.copy()), float)
        if values.shape not in ((), index.shape):
            raise OrthoregError(
                f"The loss's {method} has shape {values.shape}; it must give one "
                f"number per row, {index.shape}."
            )
        return np.broadcast_to(values, index.shape)


NamedLoss = FamilyLoss | OwnLoss
LOSSES = {
    "squared": FamilyLoss("squared", Gaussian()),
    "logistic": FamilyLoss("logistic", Binomial()),
    "poisson": FamilyLoss("poisson", Poisson()),
}


def read_loss(loss: Any) -> NamedLoss:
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


def events(loss: NamedLoss, y: Floats) -> int:
    """Count the rows with the rarer outcome, which bound what can be learned."""
    if loss.name == "logistic":
        return int(min(y.sum(), len(y) - y.sum()))
    return int(np.count_nonzero(y)) if loss.name == "poisson" else len(y)


_DIVERGED = (
    "The fit diverged: the loss has no finite minimum on these rows. The usual causes "
    "are a treatment or control that predicts the outcome perfectly, a treatment "
    "level without any event, and extreme values. Check the rows for those."
)


class Diverged(OrthoregError):
    """The iterates left every bound."""

    def __init__(self, message: str = _DIVERGED) -> None:
        super().__init__(message)


def proximal(
    loss: NamedLoss,
    y: Floats,
    index: Floats,
    x: Floats,
    weights: Floats,
    precision: Floats,
) -> Floats:
    """Minimise ½Δ′·precision·Δ + Σ weights·ℓ(y, index + x′Δ) by Newton's method."""
    weighted = x.T * weights

    def propose(delta: Floats) -> NewtonStep[Floats]:
        at = index + x @ delta
        gradient = precision @ delta + weighted @ loss.derivative(y, at)
        hessian = precision + (weighted * loss.curvature(y, at)) @ x
        try:
            step = -np.linalg.solve(hessian, gradient)
        except np.linalg.LinAlgError:
            raise Diverged from None
        move = x @ step
        if not np.isfinite(move).all():
            raise Diverged

        def slope(t: float) -> float:
            pull = step @ precision @ (delta + t * step)
            return pull + (weights * move) @ loss.derivative(y, at + t * move)

        # Judge by the change in the index: under separation the gradient vanishes.
        small = np.abs(move).max() <= 1e-6 * max(np.ptp(at), 1e-3)
        last = bool(small) or loss.name == "squared"
        return NewtonStep(lambda length: delta + length * step, last, slope)

    start: Floats = np.zeros(x.shape[1])
    delta, converged = newton(start, propose, 100)
    if not converged:
        raise Diverged
    return delta
