"""Quick score tests of whether a linear fit's residuals can still be predicted."""

from itertools import product

import numpy as np
from scipy import special

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Block
from orthoreg.learners.basis import controls

_LEVEL = 0.035
_BINS = 32
_SPARSE = 120  # the most frequent sparse controls may enter products
_RANKED_ON, _SCREENED_ON = 1_500_000, 400_000  # rows times controls
_IN_WAVES = 12  # of the leading controls
_PARTNERS = 6  # leading controls, whose products with every other are tested
_PAIRS, _PAIRS_AMONG = 2, 5e7  # pairs that join them; rows times controls squared
IN_PAIRS, _PAIRED_ON = 16, 5000  # controls, and rows
_FREQUENCIES, _SMOOTH_ON = 64, 2000  # of a kernel, and its rows
_WAVES = 2, 4, 6  # cosines of each control in a pair


def screen(
    block: Block, fitted: Floats, n_treatments: int, most: int | None = None
) -> tuple[bool, Ints]:
    """Tell whether the fit missed something, and give the `most` promising controls.

    The tests are of squares, waves, products and narrow bins of the leading controls,
    and of any smooth function of those that act as lines.
    """
    weights = block.row_weights / block.row_weights.mean()
    residuals = (block.targets - fitted).T.copy()
    if n_treatments:  # the outcome's own noise is far less than with the treatments'
        d = _standard(residuals[1 : 1 + n_treatments]).astype(float)
        gram, cross = (d * weights) @ d.T, (d * weights) @ residuals[0]
        residuals[0] -= np.linalg.lstsq(gram, cross, rcond=1e-6)[0] @ d
    residuals -= np.average(residuals, 1, weights)[:, None]
    scores = _standard(residuals * weights)
    ranked = rank_controls(block, scores)
    leading = ranked[: np.clip(_SCREENED_ON // block.nobs, 24, 40)]
    if not len(leading):
        return False, ranked
    z = _standard(controls(block, np.sort(leading)))[leading.argsort().argsort()]
    linear = z if block.raw is None else _standard(block.dense.T[leading])
    if 10 * len(z) < block.nobs:  # shrinkage is not what is looked for
        weighted = linear * weights.astype(np.float32)
        gram = weighted @ linear.T + 1e-4 * block.nobs * np.eye(len(z))
        scores -= (
            np.linalg.solve(gram, linear @ scores.T).astype(np.float32).T @ weighted
        )
    n_targets = len(scores)
    # A confounder shows in part in each residual, and whole in their sum or difference.
    # That doubles the tests, which pays only where rows are few and a search is cheap.
    if n_treatments and block.nobs < _PAIRED_ON and block.raw is None:
        own = scores[1 : 1 + n_treatments]
        scores = np.vstack([scores, *((scores[0] + s * own) / 2**0.5 for s in (1, -1))])
    z, scores = z.clip(-5, 5), scores.clip(-5, 5)  # outliers would hide all else
    scores -= scores.mean(axis=1, keepdims=True)
    others = [] if block.extra is None else [_standard(block.extra.T)]
    if block.raw is not None:
        others.append(linear[:_IN_WAVES])
    arms = np.empty((0, block.nobs), np.float32)
    if block.arms is not None:
        others.append(arms := _standard(np.unique(block.arms)[1:, None] == block.arms))
    curved = np.vstack([z[:_IN_WAVES], _standard(fitted.T).clip(-5, 5), *others])
    paired = np.vstack([z, *others])
    some, few = (slice(0, None, block.nobs // n + 1) for n in (_PAIRED_ON, _SMOOTH_ON))
    slopes = _slopes(np.vstack([linear[:, some], arms[:, some]]), fitted[some])
    slopes = slopes[:, : len(z)] / (np.std(block.targets - fitted, 0)[:, None] + 1e-300)
    chances = [
        _chance(curve_statistics(curved, scores)),
        _chance(_products(paired, paired, scores)),
        _chance(triple_statistics(z[:_IN_WAVES, some], scores[:, some])),
        2 * min(_many_products(z[:k], scores) for k in {min(15, len(z)), len(z)}),
        pair_chances(z[:_IN_WAVES, some], scores[:, some]).min(initial=1)
        * _IN_WAVES**2
        / 2,
        _binned_chance(np.vstack([z[:_IN_WAVES], _standard(slopes @ z)]), scores),
        _smooth_chance(z[:, few], block.nobs * slopes**2, scores[:, few]),
    ]
    missed = bool(min(chances) * len(chances) < _level(block, leading, weights))
    if missed and most is not None and most < len(ranked):
        partners = np.vstack([z[:_PARTNERS], *_best_pairs(block, ranked, scores)])
        ranked = rank_controls(block, scores[:n_targets], partners)
    return missed, ranked[:most]


def _level(block: Block, leading: Ints, weights: Floats) -> float:
    """Loosen the tests' level where they are weak.

    Unequal weights make the rows count as fewer, and so does a control that moves
    little within fixed effects, since its curves are tested as they are. Without such
    effects a needless search is cheap, and few rows are reason enough.
    """
    weaker = float(np.mean(weights**2))
    if block.raw is None:
        return _LEVEL * max(5000 * weaker / block.nobs, 1)
    within, whole = (x.T[leading].var(axis=1) for x in (block.dense, block.raw))
    return (
        _LEVEL
        * weaker
        * float((whole / np.where(within, within, np.inf)).max(initial=1))
    )


def _best_pairs(block: Block, ranked: Ints, scores: Floats) -> list[Floats]:
    """Give the controls whose products show most in `scores`, and those products."""
    count = max(int((_PAIRS_AMONG / block.nobs) ** 0.5), 2)
    z = _standard(controls(block, np.sort(ranked[:count]))).clip(-5, 5)
    first, second = np.triu_indices(len(z), 1)
    statistics = _products(z, z, scores).max(axis=0)[first, second]
    best = np.argsort(-statistics.round(2), kind="stable")[:_PAIRS]
    return [z[first[best]], z[second[best]], z[first[best]] * z[second[best]]]


def _slopes(z: Floats, fitted: Floats) -> Floats:
    """Regress columns on standardised rows; a row of slopes for each."""
    gram = (z @ z.T).astype(float) + 1e-2 * z.shape[1] * np.eye(len(z))
    return np.linalg.solve(gram, z @ (fitted - fitted.mean(axis=0))).T


def _smooth_chance(z: Floats, sizes: Floats, scores: Floats) -> float:
    """Test for any smooth function of the controls whose lines have large χ² `sizes`.

    What is spread over many faint products shows in no one of them. This is a test of a
    Gaussian kernel's variance (Liu, Lin and Ghosh 2007), through some of its waves.
    """
    shares = (1 - 15 / (sizes.max(axis=0) + 15)) ** 2 + 1e-9
    order = np.argsort(-shares.round(3), kind="stable")[:_IN_WAVES]
    z, scales = z[order], np.sqrt(4 * shares[order] / shares[order].sum())
    turns = np.random.default_rng(0).standard_normal((len(z), _FREQUENCIES)).T * scales
    angles = turns.astype(np.float32) @ z
    waves = np.vstack([np.cos(angles), np.sin(angles)])
    waves -= waves.mean(axis=1, keepdims=True)
    waves -= _slopes(z := _standard(z), waves.T).astype(np.float32) @ z
    each = [x @ x.T for x in (waves * score for score in scores)]
    mean, square = np.sum([(x.trace(), np.vdot(x, x)) for x in each], axis=0) + 1e-9
    statistic = np.sum((waves @ scores.T) ** 2)
    return float(special.chdtrc(mean**2 / square, statistic * mean / square))


def _binned_chance(z: Floats, scores: Floats) -> float:
    """Test the scores' means in narrow bins, for steps finer than any of the waves."""
    bins = ((np.tanh(0.85 * z) + 1) * _BINS / 2 + 0.4987).astype(np.intp)
    chances = []
    for codes, score in product(bins, scores.astype(float)):
        counts, sums, squares = (np.bincount(codes, score**k) for k in range(3))
        own = (counts * squares - sums**2) / np.maximum(counts - 1, 1)
        # A bin that lacks a skewed noise's rare values would seem to have no variance.
        variances = np.maximum(np.where(counts > 1, own, squares), counts * score.var())
        statistic = (sums**2 / (variances + 1e-9)).sum()
        chances.append(special.chdtrc(np.count_nonzero(counts), statistic))
    return float(min(chances) * len(chances))


def _standard(rows: Floats) -> Floats:
    """Standardise rows, in single precision. What is constant becomes zero."""
    mean = rows.mean(axis=1, keepdims=True)
    centred = rows - mean
    scale = np.sqrt(np.einsum("ij,ij->i", centred, centred) / rows.shape[1])[:, None]
    scale[scale <= 1e-13 * np.abs(mean)] = np.inf
    centred *= 1 / scale
    return np.ascontiguousarray(centred, np.float32)


def rank_controls(block: Block, scores: Floats, partners: Floats | None = None) -> Ints:
    """Rank the controls by score tests of their squares, and of their own slopes.

    The squares are tested on the weighted residuals, `scores`, a row per target and in
    any units. The slopes are those of the block's targets. With `partners`, so are
    products with those, and slopes in the residuals' size.
    """
    columns = np.arange(block.dense.shape[1])
    if block.sparse is not None:
        stored = np.bincount(block.sparse.indices, minlength=block.sparse.shape[1])
        most = np.argsort(-stored, kind="stable")[:_SPARSE]
        columns = np.r_[columns, len(columns) + np.sort(most)]
    rows = slice(0, None, int(np.clip(len(columns) * block.nobs // _RANKED_ON, 1, 3)))
    block, scores = block.view(rows), scores[:, rows]
    # A control that acts only in products shows in the size of the residuals.
    goals = np.vstack([_standard(x) for x in (block.targets.T, scores, np.abs(scores))])
    n, t, promise = block.nobs, len(scores), []
    for some in np.array_split(columns, len(columns) * n // 2**16 + 1):
        z = _standard(controls(block, some))
        square, lines = z * z, z @ goals.T
        skew, kurtosis = (
            np.einsum("ij,ij->i", square, x)[:, None] / n for x in (z, square)
        )
        bends = (square @ goals.T - skew * lines) ** 2
        bends /= n * np.maximum(kurtosis - 1 - skew**2, 0.01)
        if partners is not None:
            products = _products(z, partners[:, rows], goals[t : 2 * t])
            bends = np.hstack([bends, *products, lines[:, 2 * t :] ** 2 / n])
        linear = (lines[:, :t] ** 2).max(axis=1) / n
        if n * len(columns) < 3 * _RANKED_ON // 10 and len(columns) > _IN_WAVES:
            bends = np.hstack([bends, *(curve_statistics(z, goals[t : 2 * t]) - 4)])
        promise.append(
            3 * bends[:, t:].max(axis=1) + np.minimum(linear, 60 + linear**0.5)
        )
    return columns[np.argsort(-np.concatenate(promise).round(2), kind="stable")]


def _chance(statistics: Floats) -> float:
    """Give the Bonferroni p-value of the largest of some χ² statistics."""
    return float(special.chdtrc(1, statistics.max(initial=0)) * max(statistics.size, 1))


def curve_statistics(z: Floats, scores: Floats) -> Floats:
    """Test squares and cosines of rising frequency, for bends, steps and seasons."""
    angle, each = 1.57 + 1.8 * z / (0.8 + np.abs(z)), []
    for k in range(9):
        values = np.cos(k * angle) if k else z * z
        values -= values.mean(axis=1, keepdims=True)
        values -= np.einsum("ij,ij->i", values, z)[:, None] / z.shape[1] * z
        each.append((values @ scores.T) ** 2 / (values**2 @ scores.T**2 + 1e-3))
    return np.array(each)


def pair_chances(z: Floats, scores: Floats) -> Floats:
    """Test each pair of standardised rows for a surface that waves in both.

    Gives p-values in the order of ``combinations``. Each is the least over the
    `scores`, and over products of the first few cosines, with Bonferroni's allowance.
    """
    (p, n), count = z.shape, max(_WAVES)
    z, scores = z.astype(np.float32), scores.astype(np.float32)
    angle = 1.57 + 1.57 * np.tanh(0.85 * z)
    waves = np.cos(np.arange(1, count + 1, dtype=np.float32)[:, None] * angle[:, None])
    waves -= waves.mean(axis=2, keepdims=True)
    # Orthonormal within a control, so that the statistics of a pair add up.
    gram = (waves @ waves.swapaxes(1, 2)).astype(float) + 1e-3 * n * np.eye(count)
    waves = np.linalg.inv(np.linalg.cholesky(gram)).astype(np.float32) @ waves
    waves = waves.reshape(p * count, z.shape[1])
    statistics = _products(waves, waves, scores, 1e-4 / n)
    sums = statistics.astype(float).reshape(len(scores), p, count, p, count)
    first, second = np.triu_indices(p, 1)
    chances = [
        special.chdtrc(k * k, sums[:, first, :k, second, :k].sum(axis=(2, 3)).max(1))
        for k in _WAVES
    ]
    return np.min(chances, axis=0) * len(_WAVES) * len(scores)


def triple_statistics(z: Floats, scores: Floats) -> Floats:
    """Test the products of three standardised rows; a row of χ² for each of `scores`.

    They are in the order of ``combinations_with_replacement``.
    """
    z, scores = z.clip(-2, 2).astype(np.float32), scores.astype(np.float32)
    first, second = np.triu_indices(len(z))
    statistics = _products(z[first] * z[second], z, scores)
    return statistics[:, second[:, None] <= np.arange(len(z))]


def _products(
    left: Floats, right: Floats, scores: Floats, floor: float = 1e-3
) -> Floats:
    parts, squares = (left * score for score in scores), right.T**2
    return np.array([(x @ right.T) ** 2 / (x**2 @ squares + floor) for x in parts])


def _many_products(z: Floats, scores: Floats) -> float:
    """Test all pairs at once, for many small products."""
    values, vectors = np.linalg.eigh((z @ z.T).astype(float) / z.shape[1])
    white = (vectors / np.sqrt(values.clip(0.05)) @ vectors.T).astype(np.float32) @ z
    first, second = np.triu_indices(len(z))
    sums = _products(white, white, scores)[:, first, second].sum(axis=1)
    return float(special.chdtrc(len(first), sums.max()) * len(sums))
