"""A jump along a curved border in a few features, where a polynomial changes sign.

Steps in each feature can only follow it as a staircase, whose corners bias an estimate
however many rows there are. The border is found as a logistic ramp that grows steeper.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import special

from orthoreg._typing import Floats
from orthoreg.learners.basis import LINE, Term, evaluate, first_argmax

_PER_MONOMIAL = 6.0  # what it costs in χ²
_LEAST = 100.0  # the χ² beyond lines, below which no border could be placed
_STEPS = 30


class Border(NamedTuple):
    """A sum of monomials, and its value where the jump lies."""

    monomials: list[Term]
    coef: Floats
    cut: float


def best_border(
    z: Floats, features: tuple[int, ...], values: Floats, weights: Floats, rival: float
) -> Border | None:
    """Fit lines and a jump to some `values`, if that leaves less χ² than a `rival`.

    The `weights` are the inverse variances of the `values`.
    """
    atoms, root = [(j, LINE, 0.0) for j in features], np.sqrt(weights)
    lines = np.linalg.qr(np.vstack([root, z[list(features)] * root]).T)[0]
    target = values * root - lines @ (values * root @ lines)
    at_stake, best, coef = target @ target - rival, None, np.empty(0)

    def left_by(ramp: Floats) -> float:
        return float(np.sum(_beside(lines, target, (ramp > 0) * root)[0] ** 2))

    for degree in range(2, 7 - len(features)) if at_stake > _LEAST else ():
        monomials: list[Term] = [
            term
            for power in range(degree + 1)
            for term in combinations_with_replacement(atoms, power)
        ]
        x = evaluate(monomials, z, (), {})
        first = not len(coef)
        coef = _first_ramp(x, values, weights) if first else coef
        coef = np.pad(coef, (0, len(x) - len(coef)))
        # Most shapes are plainly no single jump, and need not be fitted as one.
        if left_by(coef @ x) > rival + at_stake * (0.5 if first else 0.1):
            break
        coef = _steepened(x, coef * 5 / ((coef @ x).std() + 1e-12), root, target, lines)
        coef /= (coef @ x).std() + 1e-12
        loss = left_by(coef @ x) + _PER_MONOMIAL * len(x)
        if loss < rival:
            best, rival = Border(monomials[1:], coef[1:], float(-coef[0])), loss
        elif best is not None:
            break
    return best


def _first_ramp(x: Floats, values: Floats, weights: Floats) -> Floats:
    """Fit the polynomial itself, and cut it where one step fits the values best."""
    coef = np.linalg.lstsq(x * weights @ x.T, x @ (weights * values), rcond=None)[0]
    order = np.argsort(fitted := coef @ x)
    sums = (weights * (values - np.average(values, weights=weights)))[order].cumsum()
    share = weights[order].cumsum() / weights.sum()
    coef[0] -= fitted[order[first_argmax(sums**2 / (share * (1 - share) + 1e-3))]]
    return coef


def _beside(
    lines: Floats, target: Floats, ramp: Floats
) -> tuple[Floats, Floats, float]:
    """Regress on a ramp, net of `lines`. Give the residual, that ramp, its slope."""
    ramp = ramp - lines @ (ramp @ lines)
    slope = float(target @ ramp / (ramp @ ramp + 1e-9))
    return target - slope * ramp, ramp, slope


def _steepened(
    x: Floats, coef: Floats, root: Floats, target: Floats, lines: Floats
) -> Floats:
    """Fit the ramp expit(coef·x) by least squares, with Levenberg's damping."""

    def at(coef: Floats) -> tuple[float, Floats, Floats, Floats]:
        share = special.expit(coef @ x)
        left, ramp, slope = _beside(lines, target, share * root)
        return float(left @ left), left, ramp, slope * share * (1 - share) * root

    loss, left, ramp, slopes = at(coef)
    damping = 0.01
    for _ in range(_STEPS):
        near = np.flatnonzero(np.abs(slopes) > 1e-3 * np.abs(slopes).max())
        parts = x[:, near] * slopes[near]
        fixed = parts @ np.c_[lines[near], ramp[near] / np.sqrt(ramp @ ramp + 1e-9)]
        gram = parts @ parts.T - fixed @ fixed.T
        ridge = np.diag(damping * gram.diagonal() + 1e-9)
        new = coef + np.linalg.solve(gram + ridge, parts @ left[near])
        gain = loss - (tried := at(new))[0]
        if gain > 0:
            coef, (loss, left, ramp, slopes) = new, tried
        damping *= 0.3 if gain > 0 else 5.0
        if 0 <= gain < 0.05 or damping > 1e3:
            break
    return coef
