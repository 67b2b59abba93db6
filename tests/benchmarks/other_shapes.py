"""More shapes of confounding. Those `LEFT_ASIDE` had no part in the default's design.

Each takes a generator and a number of rows, and gives ten controls, a row each, and h.
"""

import numpy as np


def uniform(h):
    return lambda rng, n: (x := rng.random((10, n)), h(x))


def normal(h):
    return lambda rng, n: (x := rng.standard_normal((10, n)), h(x))


def _spiral(x):
    a, b = x[0] - 0.5, x[1] - 0.5
    return 1.2 * np.sin(2 * np.arctan2(a, b) + 10 * np.hypot(a, b))


def _friedman(x):
    return 2 * np.sin(np.pi * x[0] * x[1]) + 4 * (x[2] - 0.5) ** 2 + 2 * x[3] + x[4] - 3


def _stores(rng, n):
    x, stores = rng.random((10, n)), rng.random((2, 6, 1))
    return x, 6 * np.hypot(*(x[:2, None] - stores)).min(axis=0) - 1


def _network(rng, n):
    x = rng.standard_normal((10, n))
    hidden = np.tanh(rng.normal(0, 0.7, (5, 6)) @ x[:6] + rng.normal(size=(5, 1)))
    return x, rng.normal(0, 0.6, 5) @ hidden


def _districts(rng, n):
    x, seats = rng.random((10, n)), rng.random((2, 8, 1))
    return x, rng.uniform(-1.5, 1.5, 8)[np.hypot(*(x[:2, None] - seats)).argmin(axis=0)]


def _tree(rng, n):
    x, node = rng.standard_normal((10, n)), np.ones(n, dtype=int)
    features, cuts = rng.integers(6, size=8), rng.uniform(-0.7, 0.7, 8)
    for _ in range(3):
        node = 2 * node + (x[features[node], np.arange(n)] > cuts[node])
    return x, rng.uniform(-1.5, 1.5, 16)[node]


def _incomes(rng, n):
    x = np.exp(0.7 * (rng.standard_normal((10, n)) + rng.standard_normal(n)))
    return x, 4 * x[0] / x[:3].sum(axis=0) + np.log(x[3]) * (x[4] > 1) / 2 - 1.3


def _segments(rng, n):
    centres, own = rng.normal(0, 1.5, (10, 6)), rng.integers(6, size=n)
    x = centres[:, own] + rng.standard_normal((10, n))
    nearest = ((x[:3, None] - centres[:3, :, None]) ** 2).sum(axis=0).argmin(axis=0)
    return x, rng.uniform(-1.5, 1.5, 6)[nearest]


def _brackets(rng, n):
    x = np.exp(0.6 * rng.standard_normal((10, n)))
    return x, 0.8 * np.digitize(x[0] / x[1], [0.5, 1, 2]) - 1.2


def _catchments(rng, n):
    x, schools = rng.random((10, n)), rng.random((2, 4, 1))
    return x, 2.0 * (np.hypot(*(x[:2, None] - schools)).min(axis=0) < 0.17) - 0.6


def _regimes(rng, n):
    x = rng.standard_normal((10, n))
    regime = (rng.standard_normal((3, 4)) @ x[:4]).argmax(axis=0)
    return x, np.choose(regime, [1 + x[4] / 2, -x[5], np.sin(2 * x[0]) - 1])


def _loans(rng, n):
    x = np.exp(0.5 * rng.standard_normal((10, n)))
    approved = (x[0] / x[1] < 1.3) & (x[2] * x[3] > 0.7)
    return x, 1.8 * approved + np.log(x[4]) - 0.8


def _roads(rng, n):
    x, angles = rng.random((10, n)), rng.uniform(0, np.pi, (2, 1))
    across = np.cos(angles) * (x[0] - 0.4) + np.sin(angles) * (x[1] - 0.55)
    return x, 2.0 * (abs(across).min(axis=0) < 0.08) - 0.6


def _exams(rng, n):
    x = rng.standard_normal((10, n))
    return x, (rng.standard_normal((3, 4)) @ x[:4] > 0).sum(axis=0) - 1.5


def _inputs(rng, n):
    x = np.exp(0.7 * rng.standard_normal((10, n)))
    return x, 3.5 * (x[:3] ** -3).sum(axis=0) ** (-1 / 3) - 1.8


def _peaks(rng, n):
    x, tops = rng.random((10, n)), rng.random((3, 4, 1))
    return x, 4 * np.exp(-12 * ((x[:3, None] - tops) ** 2).sum(axis=0)).max(axis=0) - 1


def _hinges(rng, n):
    x = rng.standard_normal((10, n))
    return x, rng.choice([-1.0, 1.0], 4) @ (rng.normal(0, 0.5, (4, 5)) @ x[:5]).clip(0)


def _commute(rng, n):
    x, stations = rng.random((10, n)), rng.random((2, 5, 1))
    return x, 2.5 * np.exp(-5 * abs(x[:2, None] - stations).sum(axis=0).min(axis=0)) - 1


def _grades(rng, n):
    x = np.r_[rng.integers(7, size=(2, n)), rng.standard_normal((8, n))]
    table = rng.normal(0, 0.7, (7, 7))
    return x, table[x[0].astype(int), x[1].astype(int)] + x[2] * (x[0] > 3) / 2


def _burden(rng, n):
    x = np.exp(0.5 * (rng.standard_normal((10, n)) + rng.standard_normal(n)))
    return x, 1.6 * (x[0] + x[1] > 2 * x[2]) + np.sqrt(x[3]) - 2


def _clouds(rng, n):
    x, places = rng.standard_normal((10, n)), rng.standard_normal((3, 6, 1))
    bumps = np.exp(-((x[:3, None] - places) ** 2).sum(axis=0))
    return x, rng.choice([-3.0, 3.0], 6) @ bumps


def _routes(rng, n):
    x, fares = rng.standard_normal((10, n)), rng.standard_normal((3, 3))
    return x, 1 + (fares @ x[:3] + rng.uniform(-1, 1, (3, 1))).min(axis=0)


def _lakes(rng, n):
    x, centres = rng.random((10, n)), rng.uniform(0.15, 0.85, (2, 3, 1))
    return x, 2.0 * (np.hypot(*(x[:2, None] - centres)).min(axis=0) < 0.2) - 0.6


def _shifts(rng, n):
    x, levels = rng.random((10, n)), rng.uniform(-1.5, 1.5, (6, 2))
    return x, levels[(6 * x[0]).astype(int), 1 * (x[1] > 0.3)] + x[2] - 0.5


def _cutoff(rng, n):
    x, weights = rng.standard_normal((10, n)), rng.standard_normal(8)
    score = weights @ x[:8] / np.linalg.norm(weights)
    return x, 1.5 * (score > 0.4) + score / 3 - 0.5


def _factors(rng, n):
    factors, loadings = rng.standard_normal((2, n)), rng.standard_normal((10, 2))
    x = loadings @ factors + rng.standard_normal((10, n))
    a, b = np.linalg.pinv(loadings) @ x
    return x, np.sin(2 * a) + np.tanh(a * b)


def _airports(rng, n):
    x, places = rng.random((10, n)), rng.random((2, 3, 1))
    away = np.hypot(*(x[:2, None] - places)).min(axis=0)
    return x, 1.5 - np.digitize(away, [0.15, 0.3, 0.5])


def _tastes(rng, n):
    x, ideal = rng.standard_normal((10, n)), rng.normal(0, 0.4, (2, 6))
    return x, 3 * np.exp(-((ideal @ x[:6] - 0.3) ** 2).sum(axis=0)) - 1


def _margins(rng, n):
    x = rng.standard_normal((10, n))
    x[:4] = np.exp(0.5 * rng.standard_normal(n) + 0.08 * x[:4])
    return x, 9 * np.log(x[0] / x[1]).clip(0) + (x[2] > x[3]) - 0.9


def _streak(rng, n):
    x = 3 * rng.standard_normal(n) + rng.standard_normal((10, n)).cumsum(axis=0) / 2
    return x, 0.9 * (np.diff(x[-5:], axis=0) > 0).sum(axis=0) - 1.8


def _rivers(rng, n):
    x, phase = rng.random((10, n)), rng.uniform(0, 6, 2)
    banks = [[0.3], [0.7]] + 0.12 * np.sin(7 * x[0] + phase[:, None])
    return x, 3 * np.exp(-abs(x[1] - banks).min(axis=0) / 0.08) - 1.1


LEFT_ASIDE = {
    "margins": _margins,
    "streak": _streak,
    "rivers": _rivers,
    "parcels": uniform(lambda x: np.ceil(6 * x[0] * np.sqrt(x[1] + x[2])) / 2 - 1.7),
    "deductible": normal(lambda x: (np.exp(x[0] / 2 + x[1] / 3) - 2 * x[2]).clip(0, 3)),
    "overlap": uniform(lambda x: 5 * (x[:2].max(axis=0) - x[2:4].max(axis=0)).clip(0)),
    "heat": normal(
        lambda x: np.logaddexp(0, 3 * x[0] + x[0] * x[1]) / 2 - x[2] ** 2 / 3
    ),
    "tiers": normal(
        lambda x: np.digitize(np.hypot(x[0], x[1]) + x[2] / 2, [0.7, 1.3, 2])
    ),
    "swing": normal(lambda x: 3 / (1 + (x[0] + x[1] - x[2]) ** 2) - 1.5),
    "peers": normal(lambda x: np.tanh(x[0] - np.median(x[1:4], axis=0)) * 1.4),
}

OTHER_SHAPES = {
    "districts": _districts,
    "tree": _tree,
    "incomes": _incomes,
    "wedge": normal(lambda x: 2.0 * (x[0] > np.abs(x[1]) - 0.5) - 1),
    "lowest": normal(lambda x: np.minimum(x[0], x[1]) * np.tanh(2 * x[2])),
    "gaps": normal(lambda x: np.abs(x[0] - x[1]) - np.abs(x[2] - x[3])),
    "gated": normal(lambda x: np.logaddexp(0, x[:4].sum(axis=0)) * np.tanh(x[4])),
    "radial": normal(lambda x: 1.3 * np.cos(2.5 * np.linalg.norm(x[:3], axis=0))),
    "majority": uniform(lambda x: 2.0 * ((x[:5] > 0.5).sum(axis=0) >= 3) - 1),
    "sawtooth": uniform(lambda x: 3 * ((2 * x[0] + x[1]) % 1) - 1.5),
    "spiral": uniform(_spiral),
    "disc": uniform(lambda x: 2.0 * (np.hypot(x[0] - 0.5, x[1] - 0.5) < 0.3)),
    "stores": _stores,
    "friedman": uniform(_friedman),
    "median": normal(lambda x: 1.5 * np.median(x[:3], axis=0)),
    "parity": normal(lambda x: np.sign(x[0] * x[1] * x[2])),
    "ratio": normal(lambda x: 2 * x[0] / (1 + x[1] ** 2 + x[2] ** 2)),
    "tariff": normal(lambda x: np.floor((x[0] + x[1]) / 1.5)),
    "network": _network,
    "seasons": uniform(lambda x: np.sin(8 * np.pi * x[0]) * (0.5 + x[1]) + x[2]),
    "segments": _segments,
    "brackets": _brackets,
    "range": normal(lambda x: np.ptp(x[:4], axis=0) - 2),
    "ring": uniform(
        lambda x: 2.0 * (abs(np.hypot(x[0] - 0.5, x[1] - 0.5) - 0.3) < 0.1) - 1
    ),
    "river": uniform(
        lambda x: 2.5 * np.exp(-8 * abs(x[1] - 0.5 - np.sin(7 * x[0]) / 4)) - 1
    ),
    "eligible": normal(
        lambda x: 2.0 * ((x[0] + x[1] > 0) & (x[2] < 0.5) | (x[3] > 1)) - 1
    ),
    "chirp": uniform(lambda x: 1.3 * np.sin(25 * x[0] ** 2) + x[1]),
    "switch": normal(lambda x: np.where(x[0] > x[1], x[2], np.tanh(2 * x[3]))),
    "capped": normal(lambda x: np.clip(x[0] * x[1] + x[2], -1, 1.5)),
    "many": normal(lambda x: np.abs(x).sum(axis=0) / 2 - 4 + x[0] * x[9] / 2),
    "catchments": _catchments,
    "regimes": _regimes,
    "loans": _loans,
    "diamonds": uniform(
        lambda x: np.sign(np.sin(5 * (x[0] + x[1])) * np.sin(5 * (x[0] - x[1])))
    ),
    "coast": uniform(lambda x: 2.0 * (x[1] > 0.5 + np.sin(9 * x[0]) / 5) - 1 + x[2]),
    "runner-up": normal(lambda x: 2 * np.sort(x[:5], axis=0)[-2] - 1),
    "winner": normal(lambda x: 0.7 * x[:4].argmax(axis=0) - 1),
    "saddle": normal(lambda x: np.tanh(x[0] ** 2 - x[1] ** 2 + x[2] * x[3])),
    "dunes": uniform(lambda x: 1.3 * np.sin(9 * x[0] + 6 * x[1] * x[2])),
    "bonus": normal(lambda x: (x[:3].sum(axis=0) > 0.5) * (1 + abs(x[3])) - 0.7),
    "roads": _roads,
    "exams": _exams,
    "inputs": _inputs,
    "peaks": _peaks,
    "bullseye": uniform(
        lambda x: np.sign(np.cos(9 * np.hypot(x[0] - 0.3, x[1] - 0.4)))
    ),
    "weave": normal(lambda x: 1.8 * np.sin(x[0] + x[1]) * np.cos(x[2] - x[3])),
    "spread": normal(lambda x: 2.5 * x[:5].std(axis=0) - 2),
    "matches": normal(lambda x: 2.0 * (abs(x[0] - x[1]) < 0.6) - 0.7),
    "credit": normal(lambda x: (2.5 - abs(x[0] + x[1])).clip(0) * (x[2] > -0.3) - 1),
    "sectors": normal(lambda x: np.floor(np.arctan2(x[0], x[1]) / 1.3) % 3 - 1),
    "hinges": _hinges,
    "commute": _commute,
    "grades": _grades,
    "burden": _burden,
    "clouds": _clouds,
    "stripes": uniform(lambda x: np.sign(np.sin(8 * x[0] - 5 * x[1]))),
    "rank": normal(lambda x: 0.7 * (x[0] > x[1:4]).sum(axis=0) - 1),
    "share": normal(lambda x: 3 / np.exp(2 * (x[:4] - x[0])).sum(axis=0) - 0.75),
    "plot": normal(
        lambda x: 2.0 * (abs(x[0] + x[1]) < 1.5) * (abs(x[0] - x[1]) < 1) - 0.7
    ),
    "bottleneck": normal(lambda x: 1.2 * np.minimum(x[0] + x[1], x[2:4].max(axis=0))),
    "routes": _routes,
    "lakes": _lakes,
    "shifts": _shifts,
    "obesity": normal(lambda x: 2.0 * ((5 + x[0]) / (1 + x[1] / 10) ** 2 > 5.5) - 0.7),
    "fan": uniform(lambda x: 1.3 * np.sin(7 * np.arctan2(x[0] + 0.1, x[1] + 0.1))),
    "taper": normal(
        lambda x: (2 - abs(x[0] + x[1] / 2)).clip(0) * (1 + (x[2] > 0)) - 1
    ),
    "veto": normal(lambda x: (x[:3].min(axis=0) > -1) * np.tanh(x[3] + x[4]) * 1.6),
    "options": normal(lambda x: (x[:2].sum(axis=0) - 0.5).clip(0) - abs(x[2] - x[0])),
    "terraces": uniform(lambda x: np.floor(4 * np.hypot(x[0], x[1])) - 2.5),
    "echo": normal(lambda x: 1.5 * np.cos(2 * x[0] * x[1]) + x[2] / 2 - 0.5),
    "cutoff": _cutoff,
    "factors": _factors,
    "airports": _airports,
    "tastes": _tastes,
    "stars": uniform(lambda x: np.round(4 * x[:3].mean(axis=0) + x[0] * x[1]) - 2.2),
    "tides": uniform(lambda x: np.sin(14 * x[0]) * np.sign(x[1] - x[2]) * 1.3),
    "overtime": normal(lambda x: (x[0] + x[1]).clip(0) * (1 + (x[2] > x[3])) - 0.9),
    "valley": uniform(lambda x: np.minimum(6 * abs(x[1] - x[0] ** 2), 2.5) - 1.5),
    "quota": normal(lambda x: np.minimum(np.exp(x[0] / 2 + x[1] / 2), 2 + x[2]) - 1),
    "pairs": normal(lambda x: 1.0 * (x[0] * x[1] > 0) + (x[2] + x[3] > 1) - 0.7),
}
