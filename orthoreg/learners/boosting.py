"""Gradient boosting of oblivious trees, which split all their nodes alike.

Such a tree is a few arrays, and numpy grows and evaluates it quickly.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from scipy import special

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.basis import first_argmax
from orthoreg.learners.search_rows import SearchRows

# Features and cuts, (trees, depth), and leaves, (trees, 2 ** depth). A row's leaf is
# the binary number of its answers to ``feature > cut``.
Ensemble: TypeAlias = tuple[Ints, Floats, Floats]

_BINS = 64
_RATE = 0.15
_STAGE = 5  # trees added between looks at the out-of-fold error
_MAX_TREES = 300
_COLUMNS = 10  # drawn for each tree
_ROWS = 2500  # choose a tree's splits; all the training rows set its leaves


def sum_trees(trees: Ensemble, z: Floats) -> Floats:
    """Add up the trees' leaves, for a row per feature."""
    total = np.zeros(z.shape[1])
    for features, cuts, leaves in zip(*trees, strict=True):
        total += leaves.take(_leaf(z, features, cuts))
    return total


def _leaf(z: Floats, features: Ints, cuts: Floats) -> Ints:
    leaf = np.zeros(z.shape[1], np.uint8)
    for feature, cut in zip(features, cuts, strict=True):
        leaf += leaf
        leaf += (z[feature] > cut).view(np.uint8)
    return leaf


def _bin(table: SearchRows) -> tuple[Floats, Ints]:
    """Give each feature's cuts, padded by infinities, and its rows' bins."""
    cuts = np.full((len(table.z), _BINS), np.inf)
    codes = np.empty(table.z.shape, np.uint8)
    for j, one in enumerate(table.sorted):
        some = one.quantiles(_BINS)[: 0 if j in table.barred else None]
        cuts[j, : len(some)] = one.cuts[some]
        codes[j] = one.bins(some)
    return cuts, codes


def boost(
    table: SearchRows,
    target: Floats,
    weights: Floats,
    start: Floats,
    training: Bools,
    folds: Ints,
    clusters: Ints | None,
    logit: bool,
    used: Bools,
    seed: int,
) -> tuple[Ensemble, ...]:
    """Add trees to each fold's `start`, (folds, rows), while out-of-fold error falls.

    Gives none if the fall could be chance. Features already `used` are drawn more.
    """
    scores, rows, binned = start.copy(), np.arange(len(target)), _bin(table)
    growers = [
        _grow(binned, target, weights * mask, score, logit, used, [seed, fold])
        for fold, (mask, score) in enumerate(zip(training, scores, strict=True))
    ]

    def losses() -> Floats:
        own = scores[folds, rows]
        if logit:
            return 2 * weights * (np.logaddexp(0, own) - target * own)
        return weights * (target - own) ** 2

    first = best = losses()
    trees: list[list[tuple[Ints, Floats, Floats]]] = []
    count = 0
    while len(trees) < _MAX_TREES:
        before = best.sum()
        for _ in range(max(_STAGE, len(trees) // 4) if trees else 2):
            trees.append([next(grower) for grower in growers])
            if (loss := losses()).sum() < best.sum():
                best, count = loss, len(trees)
        if best.sum() > (1 - 0.0004 * min(len(trees), _STAGE)) * before:
            break
    gain = first - best if clusters is None else np.bincount(clusters, first - best)
    chance = max(0.002 * first.sum(), np.sqrt(gain @ gain))
    if gain.sum() <= chance:
        return ()
    # They fade in, or else another split could switch them on and move the estimate.
    share = min((gain.sum() / chance - 1) / 2, 1.0)
    return tuple(_gathered(own, share) for own in zip(*trees[:count], strict=True))


def _gathered(trees: Sequence[tuple[Ints, Floats, Floats]], share: float) -> Ensemble:
    features, cuts, leaves = map(np.array, zip(*trees, strict=True))
    return features, cuts, share * leaves


def _grow(
    binned: tuple[Floats, Ints],
    target: Floats,
    weights: Floats,
    score: Floats,
    logit: bool,
    used: Bools,
    seed: list[int],
) -> Iterator[tuple[Ints, Floats, Floats]]:
    """Yield one tree after another, and add each to `score`."""
    rng, training = np.random.default_rng(seed), np.flatnonzero(weights)
    depth = int(np.clip(np.log2(len(training) + 1) - 4, 2, 6))
    size, worth = min(len(training), _ROWS), used + 0.1
    cuts, all_codes = binned
    while True:
        mean = special.expit(score) if logit else score
        gradient = weights * (target - mean)
        hessian = weights * mean * (1 - mean) if logit else weights
        ridge = 3 * hessian.sum() / max(len(training), 1) + 1e-9
        rows = training[rng.choice(len(training), size, replace=False, shuffle=False)]
        drawn = np.argsort(rng.exponential(size=len(worth)) / worth)[:_COLUMNS]
        codes = all_codes[drawn].take(rows, axis=1)
        which, bins = _splits(codes, gradient[rows], hessian[rows], depth, ridge)
        features = drawn[which]
        worth *= 0.98
        worth += 0.002
        worth[features] += 0.1
        leaf = _leaf(all_codes, features, bins.astype(np.uint8)).astype(np.intp)
        sums, sizes = (np.bincount(leaf, x, 2**depth) for x in (gradient, hessian))
        leaves = _RATE * sums / (sizes + ridge)
        score += leaves.take(leaf)
        yield features, cuts[features, bins], leaves


def _splits(
    codes: Ints, gradient: Floats, hessian: Floats, depth: int, ridge: float
) -> tuple[Ints, Ints]:
    """Choose each level's column and bin from histograms, for the greatest gain."""
    p, width = len(codes), len(codes) * _BINS
    place = codes + np.arange(p)[:, None] * _BINS
    values, chosen = np.tile([gradient, hessian], p), []
    for level in range(depth):
        left = [np.bincount(place.ravel(), x, width << level) for x in values]
        sums, sizes = np.reshape(left, (2, -1, p, _BINS)).cumsum(axis=3)
        gain = sums**2 / (sizes + ridge)
        gain += (sums[..., -1:] - sums) ** 2 / (sizes[..., -1:] - sizes + ridge)
        column, cut = divmod(first_argmax(gain.sum(axis=0).ravel()), _BINS)
        chosen.append((column, cut))
        place += (codes[column] > cut) * (width << level)
    which, bins = np.transpose(chosen)
    return which, bins
