"""Linear algebra whose answers do not depend on the variables' units."""

import numpy as np

from orthoreg._typing import Floats


def inverse(matrix: Floats, tolerance: float = 1e-12) -> tuple[Floats, int]:
    """Give a generalised inverse of a semi-definite matrix, and its rank.

    The rank is judged on a unit diagonal, so a small variable is not lost.
    """
    scale = np.sqrt(np.maximum(np.diag(matrix), 0.0))
    scale[scale == 0] = 1.0
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    keep = values > tolerance * max(values[-1], 0.0)
    basis = vectors[:, keep] / scale[:, None]
    return (basis / values[keep]) @ basis.T, int(keep.sum())
