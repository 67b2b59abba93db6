"""SGD and orthogonalized SGD as Yu, Mehta, Luedtke and Harchaoui (2025) state them.

These work on arrays, with a constant step, and give every iterate and no interval.
Data are triples (y, x, w) of an outcome, treatments and controls.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.errors import DataError, OrthoregError
from orthoreg.streaming.losses import LOSSES, Diverged, read_loss

Triple = tuple[Any, Any, Any]
Gradient = Callable[[Floats, Floats, Floats, Floats], Floats]


def sgd(
    loss: Any,
    data: Triple,
    nuisance: Any,
    *,
    step: float,
    operator: Any = None,
    start: Any = None,
    batch_size: int = 1,
) -> Floats:
    """Run θ ← θ − step·(∇_θ ℓ − Γ∇_g ℓ) once through the rows, with g and Γ fixed.

    Parameters
    ----------
    loss : str, Loss or pair of callables
        "squared", "logistic", "poisson" or a `Loss`, each of the index θ′x + g(w).
        "partialled" is the orthogonal loss ½(y − l − θ′(x − m))², whose nuisance has
        the columns l = E[y | w] and m = E[x | w]. Any other loss is given as its two
        gradients (∇_θ ℓ, ∇_g ℓ): functions of (theta, g, y, x) that give a row for
        each row of y, with a column per parameter, or per nuisance.
    data : (y, x, w)
        Arrays with a row per observation.
    nuisance : callable or array
        g as a function of w, or its values at the rows.
    step : float
        The constant step size.
    operator : callable or array, optional
        Γ as a function of w, or its values: of shape (rows, parameters), or (rows,
        parameters, nuisances). Without it, this is plain SGD with a plug-in nuisance.
    start : array_like, optional
        The first iterate. The default is a zero for each column of x.
    batch_size : int
        Batch whose gradients are averaged in each step.

    Returns
    -------
    ndarray
        The iterates, one to a row, from `start` on.

    Examples
    --------
    With a wrong g the plug-in is biased, and the orthogonalized gradient is not:

    >>> w, noise, error = np.random.default_rng(0).normal(size=(3, 20_000))
    >>> x = w + noise
    >>> data = 2 * x + w + error, x, w
    >>> options = {"nuisance": lambda w: 0 * w, "step": 0.01, "batch_size": 10}
    >>> print(sgd("squared", data, **options)[500:].mean().round(1))
    2.5
    >>> print(sgd("squared", data, operator=w, **options)[500:].mean().round(1))
    2.0
    """
    gradients = _gradients(loss, operator is not None)
    if not (isinstance(step, int | float | np.number) and 0 < step < np.inf):
        raise OrthoregError(f"step must be a positive number, not {step!r}.")
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise OrthoregError(f"batch_size must be 1 or more, not {batch_size!r}.")
    y, x, w = _triple(data)
    if isinstance(loss, str) and loss in LOSSES:
        LOSSES[loss].check(y, "y")
    theta = np.zeros(x.shape[1]) if start is None else np.array(start, float, ndmin=1)
    g = _values(nuisance, w, "nuisance")
    g = g[:, 0] if g.shape[1:] == (1,) else g
    if not isinstance(loss, tuple):
        shape = (len(x), 1 + x.shape[1]) if loss == "partialled" else (len(x),)
        if g.shape != shape:
            raise DataError(f"nuisance has shape {g.shape}; this loss needs {shape}.")
        if theta.shape != x.shape[1:]:
            raise DataError(f"start has shape {theta.shape}, and x has {x.shape}.")
    if operator is not None:
        operator = _values(operator, w, "operator")
        if operator.size != len(theta) * g.size:
            raise DataError(
                f"operator has shape {operator.shape}, and needs a value for each row, "
                f"each of {len(theta)} parameters and each nuisance."
            )
        operator = operator.reshape(len(y), len(theta), g[:1].size)

    path = [theta]
    with np.errstate(all="ignore"):
        for first in range(0, len(y), batch_size):
            rows = slice(first, first + batch_size)
            at, size = (theta, g[rows], y[rows], x[rows]), len(y[rows])
            total = np.reshape(gradients[0](*at), (size, len(theta))).sum(axis=0)
            if operator is not None:
                in_g = np.reshape(gradients[1](*at), (size, operator.shape[2]))
                total = total - np.einsum("ijk,ik->j", operator[rows], in_g)
            theta = theta - step / size * total
            path.append(theta)
    return _bounded(np.array(path))


def osgd(
    loss: Any,
    parameter_stream: Iterable[Triple],
    nuisance_stream: Iterable[Triple],
    nuisance: Any,
    operator: Any,
    *,
    step: float,
    start: Any = None,
    batch_size: int = 1,
) -> Floats:
    """Alternate between learning g and Γ on one stream, and `sgd` on another.

    Parameters
    ----------
    loss : str, Loss or pair of callables
        As in `sgd`. Γ can be learned only for a loss of the index θ′x + g(w).
    parameter_stream : iterable of (y, x, w)
        A block of rows for each round.
    nuisance_stream : iterable of (u, x, w)
        A block for each round, of a variable u with E[u | w] = g(w). When it ends,
        the remaining rounds use the last fits.
    nuisance : regressor with ``partial_fit``, or callable
        A copy learns g from u. A function of w stays fixed.
    operator : regressor with ``partial_fit``, callable or None
        A copy for each treatment learns Γ = E[ℓ″x | w] / E[ℓ″ | w], with ℓ″ at the
        current iterate as ``sample_weight`` unless the loss is "squared". A function
        of w stays fixed. None gives plain SGD with a plug-in nuisance.
    step, start, batch_size
        As in `sgd`.

    Returns
    -------
    ndarray
        The iterates of all rounds, one to a row, from `start` on.

    Examples
    --------
    >>> from sklearn.linear_model import SGDRegressor
    >>> rng = np.random.default_rng(0)
    >>> def blocks(effect):
    ...     for _ in range(20):
    ...         w, noise, error = rng.normal(size=(3, 500))
    ...         yield effect * (w + noise) + w + error, w + noise, w
    >>> learner = SGDRegressor(random_state=0)
    >>> path = osgd("squared", blocks(2), blocks(0), learner, learner, step=0.005)
    >>> print(path[2000:].mean().round(1))
    2.0
    """
    learns_g, learns_gamma = (hasattr(f, "partial_fit") for f in (nuisance, operator))
    has_operator = learns_gamma or callable(operator) or operator is None
    if not ((learns_g or callable(nuisance)) and has_operator):
        raise OrthoregError(
            "nuisance and operator must each have partial_fit, or be a function of w."
        )
    if learns_gamma and not (isinstance(loss, str) and loss in LOSSES):
        raise OrthoregError(
            'The operator can be learned for the losses "squared", "logistic" and '
            '"poisson". For another, give it as a function of w.'
        )
    model = deepcopy(nuisance) if learns_g else None
    models: list[Any] = []
    g = (lambda w: model.predict(_matrix(w))) if model is not None else nuisance

    def gamma(w: Floats) -> Floats:
        return np.column_stack([each.predict(_matrix(w)) for each in models])

    blocks, theta = iter(nuisance_stream), start
    paths: list[Floats] = []
    for data in parameter_stream:
        if (block := next(blocks, None)) is not None:
            u, x, w = _triple(block, outcome_columns=True)
            if model is not None:
                model.partial_fit(_matrix(w), u)
            if learns_gamma:
                models = models or [deepcopy(operator) for _ in x.T]
                options = _weights(loss, x, _values(g, w, "nuisance"), theta)
                for each, column in zip(models, x.T, strict=True):
                    each.partial_fit(_matrix(w), column, **options)
        elif not paths and (learns_g or learns_gamma):
            raise DataError("nuisance_stream is empty, so nothing can be learned.")
        steps = {"step": step, "start": theta, "batch_size": batch_size}
        path = sgd(loss, data, g, operator=gamma if learns_gamma else operator, **steps)
        paths.append(path[1:] if paths else path)
        theta = path[-1]
    if not paths:
        raise DataError("parameter_stream is empty.")
    return _bounded(np.vstack(paths))


def _gradients(loss: Any, orthogonalized: bool) -> tuple[Gradient, Gradient]:
    if isinstance(loss, tuple):
        if len(loss) != 2 or not all(map(callable, loss)):
            raise OrthoregError("A loss of your own is a pair of gradient functions.")
        return loss
    if loss == "partialled":
        if orthogonalized:
            raise OrthoregError('"partialled" is orthogonal, and takes no operator.')
        return _partialled, _partialled
    derivative = read_loss(loss).derivative

    def in_g(theta: Floats, g: Floats, y: Floats, x: Floats) -> Floats:
        return derivative(y, x @ theta + g)[:, None]

    return lambda theta, g, y, x: x * in_g(theta, g, y, x), in_g


def _partialled(theta: Floats, g: Floats, y: Floats, x: Floats) -> Floats:
    u = x - g[:, 1:]
    return u * (u @ theta + g[:, 0] - y)[:, None]


def _weights(loss: str, x: Floats, g: Floats, theta: Any) -> dict[str, Floats]:
    if loss == "squared":
        return {}
    index = g.ravel() + (0 if theta is None else x @ np.array(theta, float, ndmin=1))
    return {"sample_weight": LOSSES[loss].curvature(index, index)}


def _triple(data: Any, outcome_columns: bool = False) -> tuple[Floats, Floats, Floats]:
    if not isinstance(data, tuple | list) or len(data) != 3:
        raise DataError("Data must be a triple of arrays: (y, x, w).")
    y, x, w = (np.array(part, dtype=float, ndmin=1) for part in data)
    if not len(y) == len(x) == len(w) > 0:
        raise DataError(
            f"y, x and w have {len(y):,}, {len(x):,} and {len(w):,} rows. They need "
            "the same number, and at least one."
        )
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.ndim > 1 and not outcome_columns:
        raise DataError(f"y must be one column, and has shape {y.shape}.")
    return _values(y, w, "y"), _matrix(_values(x, w, "x")), _values(w, w, "w")


def _matrix(values: Floats) -> Floats:
    return values.reshape(len(values), -1)


def _values(given: Any, w: Floats, name: str) -> Floats:
    if isinstance(given, tuple | list) and any(map(callable, given)):
        raise OrthoregError(
            f"{name} is one function of w, which gives all its columns."
        )
    values = np.asarray(given(w) if callable(given) else given, dtype=float)
    if values.shape[:1] != w.shape[:1]:
        raise DataError(f"{name} has shape {values.shape}, for {len(w):,} rows.")
    if bad := int((~np.isfinite(values)).sum()):
        raise DataError(f"{name} has {bad:,} missing or infinite values.")
    return values


def _bounded(iterates: Floats) -> Floats:
    sizes = np.abs(iterates).max(axis=1)
    first = sizes[sizes > 0][:10]
    bound = min(1e8 * np.median(first), 1e100) if len(first) else 0.0
    if not (sizes <= bound).all():
        raise Diverged(
            "The iterates diverged. Take a smaller step, or centre x: a constant step "
            "must be small beside 1 / E[ℓ″x²]."
        )
    return iterates
