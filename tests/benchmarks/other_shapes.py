"""Ten shapes of confounding that had no part in the design of the default.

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


OTHER_SHAPES = {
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
}
