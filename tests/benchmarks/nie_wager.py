"""The four designs of Nie and Wager (2021): y = b + (d − ½)·τ + σ·ε."""

import numpy as np
import pandas as pd
from scipy import special


def _a(x):
    wave = np.sin(np.pi * x[0] * x[1])
    b = wave + 2 * (x[2] - 0.5) ** 2 + x[3] + x[4] / 2
    return b, wave.clip(0.1, 0.9), (x[0] + x[1]) / 2


def _b(x):
    b = np.maximum(x[0] + x[1], x[2]).clip(0) + (x[3] + x[4]).clip(0)
    return b, 0.5, x[0] + np.logaddexp(0, x[1])


def _c(x):
    b = 2 * np.logaddexp(0, x[:3].sum(axis=0))
    return b, special.expit(-x[1] - x[2]), np.ones(x.shape[1])


def _d(x):
    p, q = x[:3].sum(axis=0).clip(0), (x[3] + x[4]).clip(0)
    return (p + q) / 2, 1 / (1 + np.exp(-x[0]) + np.exp(-x[1])), p - q


def draw(rng, setup, n, width, sigma):
    """Give a frame of y, d and the controls, and each row's effect."""
    x = rng.random((width, n)) if setup == "A" else rng.standard_normal((width, n))
    b, chance, effect = {"A": _a, "B": _b, "C": _c, "D": _d}[setup](x)
    d = 1 * (rng.random(n) < chance)
    y = b + (d - 0.5) * effect + sigma * rng.standard_normal(n)
    return pd.DataFrame(x.T).add_prefix("x").assign(y=y, d=d), effect
