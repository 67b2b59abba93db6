"""Draw the two theorems on SGD under nuisances, and measure their slopes."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.genmod.families import links

from orthoreg._typing import Floats
from orthoreg.extras import require
from orthoreg.simulation.study import Setting, cross
from orthoreg.streaming import osgd, sgd

# The model: w is uniform on (−1, 1)², and x = m(w) + N(0, I).
THETA = np.array([-0.5, 1.0])
_NOISE = 0.1
_COLOURS = {
    "plug-in": "C3",
    "orthogonal loss": "C2",
    "OSGD": "C0",
    "OSGD, logistic": "C1",
    "OSGD, poisson": "C4",
}


@dataclass(frozen=True)
class _CanonicalLoss:
    """The negative log likelihood of a family with its canonical link."""

    link: Any

    def derivative(self, y: Floats, index: Floats) -> Floats:
        return self.link.inverse(index) - y

    def curvature(self, y: Floats, index: Floats) -> Floats:
        return self.link.inverse_deriv(index)


_LOSSES = {
    "squared": _CanonicalLoss(links.Identity()),
    "logistic": _CanonicalLoss(links.Logit()),
    "poisson": _CanonicalLoss(links.Log()),
}


def settings(options: argparse.Namespace) -> list[Setting]:
    """List the figure's panels."""
    require("matplotlib.figure", "plot")  # before the work, not after it
    return cross(panel=_PANELS, n=[options.rows])


def trial(seed: int, panel: str, n: int) -> pd.DataFrame:
    """Give one run's points of a panel."""
    return _PANELS[panel][0](seed, n)


def report(runs: pd.DataFrame, options: argparse.Namespace) -> list[pd.DataFrame]:
    """Draw the figure, and give the slopes."""
    figure = require("matplotlib.figure", "plot").Figure((12, 4), layout="constrained")
    rows = []
    for axes, title in zip(figure.subplots(1, len(_PANELS)), _PANELS, strict=True):
        errors = mean_errors(runs[runs["panel"] == title])
        for name, slope in slopes(errors).items():
            legend = f"{name}: slope {slope:.2f}"
            axes.loglog(errors[name], "o-", color=_COLOURS[name], label=legend)
            rows.append({"Panel": title, "Gradient": name, "Slope": f"{slope:.2f}"})
        axes.set(title=title, xlabel=_PANELS[title][1], ylabel="squared error of θ")
        axes.set_xticks(errors.index, [f"{tick:,g}" for tick in errors.index])
        axes.set_xticks([], minor=True)
        axes.legend(fontsize="small")
    figure.savefig(options.figure, dpi=110)
    return [pd.DataFrame(rows)]


def mean_errors(runs: pd.DataFrame) -> pd.DataFrame:
    """Give the mean squared error, with a row per x and a column per gradient."""
    return runs.pivot_table("error", "x", "gradient", sort=False)


def slopes(errors: pd.DataFrame) -> pd.Series:
    """Give each column's slope on the index, both in logs."""
    fitted = np.polyfit(np.log(errors.index.to_numpy(float)), np.log(errors), 1)
    return pd.Series(fitted[0], errors.columns)


def _wave(w: Floats) -> Floats:
    return np.sin(np.pi * w[:, 0])


def _m(w: Floats) -> Floats:
    return np.column_stack([_wave(w), w[:, 1]]) / 2


def _g(w: Floats) -> Floats:
    return (_wave(w) + w[:, 1] ** 2) / 2


def _sample(loss: str, nobs: int, rng: np.random.Generator) -> tuple[Floats, ...]:
    """Draw (y, x, w). Little noise in y, or none, exposes the bias."""
    w = rng.uniform(-1, 1, (nobs, 2))
    x = _m(w) + rng.normal(size=(nobs, 2))
    mean = _LOSSES[loss].link.inverse(x @ THETA + _g(w))
    if loss == "squared":
        return mean + _NOISE * rng.normal(size=nobs), x, w
    return mean, x, w


def _gamma(loss: str, w: Floats) -> Floats:
    """Give E[ℓ″x | w] / E[ℓ″ | w], by quadrature along θ."""
    nodes, masses = np.polynomial.hermite_e.hermegauss(24)
    size = np.linalg.norm(THETA)
    index = (_m(w) @ THETA + _g(w))[:, None] + size * nodes
    weights = masses * _LOSSES[loss].curvature(index, index)
    return _m(w) + np.outer(weights @ nodes / weights.sum(axis=1), THETA / size)


def _table(rows: Sequence[tuple[str, float, float]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=["gradient", "x", "error"])


def _averaged_error(path: Floats) -> float:
    """Average past the geometric phase, or the step's floor would hide the bias."""
    return float(((path[len(path) // 5 :].mean(axis=0) - THETA) ** 2).sum())


def nuisance_errors(seed: int, n: int) -> pd.DataFrame:
    """Give the squared error of the averaged iterates, by the nuisances' error δ."""
    rows, size = [], max(n // 500, 50)
    for loss, step in ("squared", 0.1), ("logistic", 0.6), ("poisson", 0.04):
        y, x, w = _sample(loss, n, np.random.default_rng(seed))
        wave, gamma = _wave(w), _gamma(loss, w)
        own = _LOSSES[loss]  # by name, "logistic" takes only outcomes of 0 and 1
        for delta in 0.1, 0.14, 0.2, 0.28, 0.4:
            g, shift = _g(w) + delta * 2**0.5 * wave, delta * wave[:, None]
            fits: dict[str, Any] = {f"OSGD, {loss}": (own, g, gamma + shift)}
            if loss == "squared":
                both = np.column_stack([g + _m(w) @ THETA, _m(w) + shift])
                fits = {
                    "plug-in": (loss, g, None),
                    "orthogonal loss": ("partialled", both, None),
                    "OSGD": (loss, g, gamma + shift),
                }
            for name, (used, nuisance, operator) in fits.items():
                path = sgd(
                    used,
                    (y, x, w),
                    nuisance,
                    operator=operator,
                    step=step,
                    batch_size=size,
                )
                rows.append((name, delta, _averaged_error(path)))
    return _table(rows)


def step_floors(seed: int, n: int) -> pd.DataFrame:
    """Give the iterates' mean squared error with true nuisances, by step size."""
    y, x, w = _sample("squared", n, np.random.default_rng(seed))
    rows = []
    for step in 0.005, 0.01, 0.02, 0.04, 0.08:
        # From θ, to skip the geometric phase.
        path = sgd(
            "squared", (y, x, w), _g, operator=_m, step=step, start=THETA, batch_size=20
        )
        floor = ((path[len(path) // 5 :] - THETA) ** 2).sum(axis=1).mean()
        rows.append(("OSGD", step, floor))
    return _table(rows)


class _Ridge:
    """Ridge on polynomials, with an error of order m^−⅓ after m rows.

    It is slower than m^−½ and biased, as the theorem expects of a flexible learner.
    """

    gram: Any = 0.0
    cross: Any = 0.0

    def partial_fit(self, w: Floats, target: Floats) -> None:
        features = self._features(w)
        self.gram = self.gram + features.T @ features
        self.cross = self.cross + features.T @ target

    def predict(self, w: Floats) -> Floats:
        penalty = self.gram[0, 0] ** (2 / 3) * np.eye(len(self.gram))
        return self._features(w) @ np.linalg.solve(self.gram + penalty, self.cross)

    def _features(self, w: Floats) -> Floats:
        first, second = np.polynomial.legendre.legvander(w.T, 5)
        return np.hstack([first, second[:, 1:]])


def nuisance_streams(seed: int, n: int) -> pd.DataFrame:
    """Give each round's squared error, as the nuisance stream grows fourfold."""
    sizes, steps, rows = [500, 2000, 8000, 32_000, 128_000], 200, []
    size = max(n // len(sizes) // steps, 20)

    def nuisances(rng: np.random.Generator) -> Iterator[Any]:
        for more in np.diff([0, *sizes]):
            _, x, w = _sample("squared", more, rng)
            yield _g(w) + rng.normal(size=more), x, w

    for name, operator in ("plug-in", None), ("OSGD", _Ridge()):
        rng = np.random.default_rng(seed)
        parameters: Any = (_sample("squared", size * steps, rng) for _ in sizes)
        streams = parameters, nuisances(rng)
        path = osgd("squared", *streams, _Ridge(), operator, step=0.3, batch_size=size)
        rounds = np.split(path[1:], len(sizes))
        errors = zip(sizes, map(_averaged_error, rounds), strict=True)
        rows += [(name, m, error) for m, error in errors]
    return _table(rows)


_PANELS = {
    "Theorem 1: nuisance error": (nuisance_errors, "nuisance error δ"),
    "Theorem 1: the step's floor": (step_floors, "step size"),
    "Theorem 2: a growing nuisance stream": (nuisance_streams, "nuisance rows m"),
}
