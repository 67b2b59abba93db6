"""Does the law of a treatment's noise depend on the controls?"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from orthoreg._typing import Floats, Ints
from orthoreg.models.plr.probe import Probe

# Noise with two values has one shape at most; what is left of the other is misfit.
# A shape is tested if it has this share of the variance of z and of the square.
_LEAST_VARIANCE = 0.02


@dataclass(frozen=True)
class Dependence:
    """What the probe says about each treatment's noise; every field is (k,).

    The effect size is the coefficient of variation, over the controls, of the mean
    of a bounded u², or that of a bounded u³ on the same scale if it is larger.
    """

    statistic: Floats  # the larger of the two shapes' normal scores
    pvalue: Floats
    effect_size: Floats
    error: Floats  # the standard error of its square, under the null
    # For u² and the levels of the absorbed effect in which it differs most.
    level_statistic: Floats
    level_effect_size: Floats
    n_levels: Floats


def dependence(probe: Probe, by: str | None = None) -> Dependence | None:
    """Test the noise within the groups `by`; give None if there are no controls."""
    rows, share = probe.rows, probe.share
    if not probe.regressors.shape[1] and not rows.absorbed:
        return None
    groups = np.zeros(len(share)) if by is None else rows.columns[by]
    found = []
    for u in rows.treatment.T:
        tested, sized = _shapes(u, groups.astype(np.intp), share)
        levels = [_on_levels(sized[0], codes, share) for codes in rows.absorbed]
        level = max(levels, key=lambda pair: (pair[0] > 4, pair[1]), default=(0,) * 3)
        found.append((*_on_controls(tested, sized, probe), *level))
    return Dependence(*np.transpose(found))


def _shapes(u: Floats, groups: Ints, share: Floats) -> tuple[Floats, Floats]:
    """Give bounded z² and z³ twice: for the test, and for the effect size.

    Their slopes have mean zero, so that a first stage's error in the mean does not
    look like a change of shape. For the test they are also uncorrelated.
    """
    total = np.maximum(np.bincount(groups, share), 1e-300)

    def mean(values: Floats) -> Floats:
        if len(total) == 1:
            return share @ values
        return (np.bincount(groups, share * values) / total)[groups]

    def ratio(top: Floats, bottom: Floats) -> Floats:
        return top / np.maximum(bottom, 1e-10)

    z = u - mean(u)
    z = z / np.sqrt(np.maximum(mean(z * z), 1e-20 * (share @ (u * u)) + 1e-300))
    damp = 1 / (1 + z * z / 9)
    square = z * z * damp
    cube = square * z * damp
    slopes = 2 * z * damp**2, square * damp**2 * (3 - z * z / 9)
    tested: list[Floats] = []
    sized = []
    for shape, slope in zip((square, cube), slopes, strict=True):
        shape = shape - mean(shape) - mean(slope) * z
        sized.append(shape)
        for other in tested:
            shape = shape - ratio(mean(shape * other), mean(other * other)) * other
        least = _LEAST_VARIANCE * max(share @ sized[0] ** 2, 1.0)
        tested.append(shape * (share @ shape**2 > least))
    level = max(float(share @ square), 1e-10)
    return np.array(tested) / level, np.array(sized) / level


def _on_controls(tested: Floats, sized: Floats, probe: Probe) -> tuple[float, ...]:
    """Give the first four fields of `Dependence`."""
    regressors = probe.regressors
    tails, sizes = [], []
    for shape, measure in zip(tested, sized, strict=True):
        meat, fourth = np.zeros((regressors.shape[1],) * 2), 0.0
        for sign, sums in probe.sums(shape):
            meat += sign * (sums.T @ sums)
            lengths = np.einsum("gp,gp->g", sums, sums)
            fourth += sign * (lengths @ lengths)
        noise, variance = np.trace(meat), 2 * ((meat * meat).sum() - fourth)
        if noise < 1e-14 or variance < 1e-10 * noise**2:
            continue  # the shape is constant, or there are no regressors
        # The explained variance less its noise is about a centred chi-square.
        excess = ((shape @ regressors) ** 2).sum() - noise
        df = 2 * noise**2 / variance
        ratio = max(1 + excess / noise, 0.0)
        # Wilson and Hilferty's normal score stays finite where the p-value is zero.
        score = (ratio ** (1 / 3) - 1 + 2 / (9 * df)) * np.sqrt(4.5 * df)
        tails.append((score, special.chdtrc(df, df * ratio)))
        wider = (measure @ measure) / (shape @ shape)
        explained = ((measure @ regressors) ** 2).sum() - wider * noise
        error = wider * np.sqrt(variance)
        sizes.append((explained > 3 * error, max(explained, 0.0), error))
    if not tails:
        return 0.0, 1.0, 0.0, 0.0
    score, pvalue = max(tails)
    if len(tails) == 2:
        pvalue *= 2 - pvalue  # Šidák: the two shapes are uncorrelated
    _, explained, error = max(sizes)
    return score, pvalue, np.sqrt(explained), error


def _on_levels(shape: Floats, codes: Ints, share: Floats) -> tuple[float, ...]:
    """Give the last three fields of `Dependence`, from pairs of rows in a level."""
    count = codes.max() + 1.0
    codes = np.unique(codes, return_inverse=True)[1]
    total = np.bincount(codes, share)

    def pairs(values: Floats) -> Floats:
        return (np.bincount(codes, values) ** 2 - np.bincount(codes, values**2)) / total

    scores = share * shape
    variance = 2 * (pairs(scores**2) / total).sum()
    if variance < 1e-28:
        return 0.0, 0.0, count
    excess = pairs(scores).sum()
    size = np.sqrt(max(excess / pairs(share).sum(), 0.0))
    return excess / np.sqrt(variance), size, count
