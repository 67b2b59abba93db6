"""The choice of φ in the Stein moment."""

import numpy as np

from orthoreg._typing import Floats
from orthoreg.models.plr import smooth
from orthoreg.models.plr.basis import Products

# The bias of e·φ is Σ cum(ξ, δ, …, δ)·mean(φ^(j)) / j!, for first-stage errors δ in
# u and ξ in e. These weigh the squared means for j = 2 to 5 against φ's variance.
# They count once per row, since variance falls with the rows and bias need not.
_PENALTIES = (1e-4, 2e-4, 1.5e-5, 5e-6)
_RIDGE = 1e-6  # residuals with few values have a singular Gram matrix


def conditions(
    products: Products, order: int, matched: tuple[int, ...] = ()
) -> smooth.SmoothConditions:
    """Project z on the smooth functions whose first derivatives have mean zero.

    The projection is not rescaled, so a group with nearly Gaussian noise gets
    little weight. For each power in `matched`, φ also weighs that power of z as
    first order does, so that both estimate the same slope of a curved response.
    """
    basis = products.basis
    used = np.r_[0, 1, basis.degree + 1 : basis.size]
    gram = products.gram[..., used[:, None], used]
    derivative = basis.derivative()[used[:, None], used]
    means = [gram[..., 0]]  # of each function, and of its derivatives
    for _ in range(len(_PENALTIES) + 1):
        means.append(means[-1] @ derivative.T)
    cost = gram + _RIDGE * np.eye(len(used))
    count = products.count.sum()
    for penalty, mean in zip(_PENALTIES, means[2:], strict=True):
        cost += count * penalty * mean[..., None] * mean[..., None, :]
    constraints: list[Floats] = means[:order]
    for power in matched:
        with_power = products.gram[..., power, used]
        constraints.append(with_power - with_power[..., 1:2] * gram[..., 1])
    free = np.linalg.qr(np.stack(constraints, axis=-1), mode="complete")[0]
    free = free[..., len(constraints) :]
    across = free.swapaxes(-1, -2)
    best = free @ np.linalg.solve(across @ cost @ free, across @ gram[..., 1:2])
    psi = np.zeros(products.gram.shape[:-1])
    psi[..., used] = best[..., 0] * basis.scale[..., None]
    freedom = free.shape[-1] * int((products.count > 0).sum())
    return smooth.conditions(products, psi, order, freedom)
