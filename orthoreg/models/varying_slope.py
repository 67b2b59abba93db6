"""How far a slope varies with the confounding, so that a correction can allow for it.

The estimand weighs each row's slope by the treatment's variance there. A close fit uses
up more of that variance where rows are sparse, and so would change the weights. And a
slope that is higher where the fit is steep would pass for a bias at edges.
"""

from functools import partial
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.inference.sample import Sample
from orthoreg.learners.base import Refit
from orthoreg.linalg import inverse

_TAMING = 0.004  # the share of their variance at which rows are half restored
_SPARSE = 100_000  # rows times treatments, beyond which few rows have much leverage


def slope_gaps(
    sample: Sample, refit: Refit, left: Blocks[Floats], gamma: Blocks[Floats]
) -> Blocks[Floats]:
    """Give each row's slopes less the estimand, (n, treatments).

    `left` has each target's residuals in sample, and `gamma` the balanced weights.
    """
    k, cross = len(sample.names.treatments), partial(_cross, sample)
    u = sample.blocks.map(lambda rows: rows.treatment)
    held_out = sample.blocks.map(lambda rows: rows.scores[0].h)
    gamma, z = (_one_for_each(sample, x, u) for x in (gamma, held_out))
    sums = cross(gamma, left)
    net = np.r_[1, -_solve(sums[:, 1 : 1 + k], sums[:, 0])][:, None]
    errors = left.map(lambda x: x[:, : 1 + k].dot(net))

    def times(z: Floats, x: Floats) -> Floats:
        return (x * z[:, None]).reshape(len(x), x.shape[1] * k)

    def weighed(rows: Any, shares: Floats, x: Floats) -> Floats:
        x = np.hstack([np.ones((len(x), 1, k)), x])
        return np.einsum("ij,imj->mj", rows.weighted(shares), x)

    # Centred so, a slope in them moves no estimate.
    x = _modifiers(sample, refit, net)
    sums = sample.blocks.map(weighed, gamma.map(np.multiply, u), x).total()
    centre = sums[1:] / (sums[0] + 1e-300)
    x = x.map(lambda x: x - centre).keep()
    tests = gamma.map(times, x)
    # A little of the estimand's own weights keeps it tame where γ has none.
    terms = z.map(times, x)
    gram = cross(tests, tests) + _TAMING * cross(terms, terms)
    (precision, df), score = inverse(gram, 1e-8), cross(tests, errors)[:, 0]
    # What chance would explain is taken off (James and Stein 1961).
    noise = _noise(sample, held_out, -net[1:, 0])
    chance = df * noise / (score @ precision @ score + 1e-300)
    coef = max(1 - chance, 0.0) * (precision @ score).reshape(-1, k)
    gaps = x.map(lambda x: (x * coef).sum(axis=1)).keep()
    moved = u.map(lambda x, gap: (x * gap).sum(axis=1, keepdims=True), gaps)
    mean = _solve(cross(z, u), cross(z, moved)[:, 0])
    return gaps.map(lambda x: x - mean)


def _modifiers(sample: Sample, refit: Refit, net: Floats) -> Blocks[Floats]:
    """Give what each slope is taken to be linear in, (n, modifiers, treatments).

    Those are its treatment's fit and the outcome's, their parts beyond lines, and a
    parabola in each direction along which the outcome's fit is close.
    """
    k = len(net) - 1

    def of_fits(*each: Floats) -> Floats:
        own = (np.tile(x[:, : 1 + k].dot(net), k) for x in each)
        return np.stack([*(x[:, 1 : 1 + k] for x in each), *own], axis=1)

    def with_parabolas(x: Floats, points: Floats) -> Floats:
        return np.hstack([x, np.c_[points, points**2][..., None].repeat(k, axis=2)])

    assert refit.fitted and refit.gain
    found = refit.fitted.map(of_fits, refit.gain)
    if refit.points is None or sample.nobs * k > _SPARSE:
        return found
    return found.map(with_parabolas, refit.points())


def _noise(sample: Sample, z: Blocks[Floats], params: Floats) -> float:
    """Give the errors' variance, as far as weights and clusters make it count."""
    cov = sample.cov(lambda rows: rows.scores[0].h * rows.error(params)[:, None])
    squares = _cross(sample, z, z).diagonal() + 1e-300
    return float(np.mean(cov.diagonal() / squares)) * sample.weight**2


def _cross(sample: Sample, a: Blocks[Floats], b: Blocks[Floats]) -> Floats:
    return sample.blocks.map(lambda rows, x, y: rows.weighted(x).T @ y, a, b).total()


def _one_for_each(
    sample: Sample, z: Blocks[Floats], u: Blocks[Floats]
) -> Blocks[Floats]:
    """Combine instruments into one for each treatment, as least squares does."""
    mix = inverse(_cross(sample, z, z))[0] @ _cross(sample, z, u)
    return z.map(lambda x: x.dot(mix)).keep()


def _solve(matrix: Floats, right: Floats) -> Floats:
    """Solve equations whose columns have any units, and may repeat each other."""
    scale = np.sqrt(abs(matrix.diagonal())) + 1e-150
    scaled = matrix / np.outer(scale, scale)
    return np.linalg.lstsq(scaled, right / scale, rcond=1e-8)[0] / scale
