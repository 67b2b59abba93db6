"""Linear algebra whose answers do not depend on the variables' units."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
from scipy import linalg
from threadpoolctl import ThreadpoolController

from orthoreg._typing import Floats


def inverse(matrix: Floats, tolerance: float = 1e-12) -> tuple[Floats, int]:
    """Give a generalised inverse of a semi-definite matrix, and its rank."""
    root = inverse_root(matrix, tolerance)
    return root @ root.T, root.shape[1]


def inverse_root(matrix: Floats, tolerance: float = 1e-12) -> Floats:
    """Give R with R′·matrix·R = I, and as many columns as the matrix's rank.

    The rank is judged on a unit diagonal, so a small variable is not lost.
    """
    scale = np.sqrt(np.maximum(np.diag(matrix), 0.0))
    scale[scale == 0] = 1.0
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    keep = values > tolerance * max(values[-1], 0.0)
    return vectors[:, keep] / np.sqrt(values[keep]) / scale[:, None]


def one_thread() -> AbstractContextManager[Any]:
    """Keep linear algebra to one thread, for work on many small matrices.

    numpy and scipy each bring a pool of threads. Used in turn, they wait on each other.
    """
    return _pools().limit(limits=1, user_api="blas")


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()


def cholesky(matrix: Floats, ridge: Floats | None = None) -> Floats:
    """Give the upper triangle U with U′U = matrix + ridge, which may be a diagonal.

    It is factored where it lies. numpy's copies take longer than the factoring does.
    """
    if ridge is not None and ridge.ndim == 2:
        total = matrix + ridge
    else:
        total = matrix.astype(float)
        total.flat[:: len(total) + 1] += 0.0 if ridge is None else ridge
    return linalg.cholesky(total.T, overwrite_a=True, check_finite=False)


def solve_factored(factor: Floats, right: Floats) -> Floats:
    """Solve U′U·x = right, for the `factor` of `cholesky`."""
    return linalg.cho_solve((factor, False), right, check_finite=False)


def conjugate_gradients(
    times: Callable[[Floats], Floats],
    right: Floats,
    tolerance: Floats | float,
    limit: int,
    start: Floats | None = None,
) -> tuple[Floats, bool]:
    """Solve semi-definite systems along the last axis, and say if all converged.

    `tolerance` bounds each residual's norm. From zero, the solution of a singular
    system is the shortest one.
    """

    def dot(a: Floats, b: Floats) -> Floats:
        return np.einsum("...i,...i->...", a, b)

    solution = np.zeros(right.shape) if start is None else start.copy()
    residual = right.copy() if start is None else right - times(start)
    direction, size = residual.copy(), dot(residual, residual)
    for _ in range(limit):
        # A system that has converged stops, or rounding would drive it off again.
        live = size > np.square(tolerance)
        if not live.any():
            return solution, True
        image = times(direction)
        curvature = dot(direction, image)
        if (live & (curvature <= 0)).any():
            break
        step = (live * size / np.where(live, curvature, 1.0))[..., None]
        solution += step * direction
        residual -= step * image
        size, last = dot(residual, residual), size
        direction *= (live * size / np.where(live, last, 1.0))[..., None]
        direction += residual
    return solution, False
