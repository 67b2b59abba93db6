"""Forests and boosted trees that need no tuning and ignore the columns' units."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.saved import record

_STAGE = 30  # trees added between looks at the validation error
_MAX_TREES = 600


@record("trees")
@dataclass(frozen=True)
class Trees:
    """A sum of tree ensembles, on binned controls and a standardised target."""

    edges: tuple[Floats, ...]
    ensembles: tuple[Any, ...]
    mean: float
    scale: float

    def predict(self, features: Floats) -> Floats:
        """Predict in the target's units."""
        binned, total = _binned(features, self.edges), np.zeros(len(features))
        with _threads(len(features)):
            for ensemble in self.ensembles:
                total += ensemble.predict(binned)
        return self.mean + self.scale * total


@cache
def _controller() -> ThreadpoolController:
    import sklearn.ensemble  # noqa: F401  (loads the OpenMP runtime to be limited)

    return ThreadpoolController().select(user_api="openmp")


def _threads(nobs: int) -> Any:
    # On few rows, threads wait for one another longer than they work.
    return _controller().limit(limits=1 if nobs < 20_000 else None)


def _edges(features: Floats, bins: int) -> tuple[Floats, ...]:
    """Cut each column at its quantiles, so that trees see only the order."""
    edges = []
    for column in features.T:
        values, counts = np.unique(column, return_counts=True)
        # Values that differ only by rounding are one value.
        gaps = np.flatnonzero(np.diff(values) > 1e-15 * np.abs(values[1:]))
        if len(gaps) >= bins:
            share = np.cumsum(counts)[gaps] * bins // len(column)
            gaps = gaps[np.unique(share, return_index=True)[1]][1 - bins :]
        # Off the midpoint, where a held-out integer could lie.
        edges.append(values[gaps] + 0.4987 * (values[gaps + 1] - values[gaps]))
    return tuple(edges)


def _binned(features: Floats, edges: tuple[Floats, ...]) -> Floats:
    binned = np.empty(features.shape, order="F")
    for j, cuts in enumerate(edges):
        binned[:, j] = cuts.searchsorted(features[:, j])
    return binned


def _standardised(target: Floats) -> tuple[Floats, float, float]:
    mean, scale = float(target.mean()), float(target.std()) or 1.0
    # On a grid, rounding in the units cannot break ties between splits.
    return np.round((target - mean) / scale * 4096) / 4096, mean, scale


def fit_forest(
    features: Floats, target: Floats, weights: Floats | None, inner: Ints, seed: int
) -> Trees:
    """Fit a random forest. Large samples are thinned, which bounds its size."""
    from sklearn.ensemble import RandomForestRegressor

    nobs, p = features.shape
    edges, (y, mean, scale) = _edges(features, 1024), _standardised(target)
    leaf, drawn = 5 if nobs >= 200 else 2, min(nobs, 20_000)
    forest = RandomForestRegressor(
        n_estimators=100,
        min_samples_leaf=leaf,
        # A leaf of rows that weigh next to nothing would predict their noise.
        min_weight_fraction_leaf=0.0 if weights is None else min(leaf / drawn, 0.5),
        max_features=min(p, max(p // 2, 3)),
        max_samples=drawn if drawn < nobs else None,
        random_state=seed,
    )
    forest.fit(_binned(features, edges), y, sample_weight=weights)
    return Trees(edges, (forest,), mean, scale)


@dataclass(frozen=True)
class Boosting:
    """Boosted trees for one set of training rows."""

    edges: tuple[Floats, ...]
    binned: Floats
    weights: Floats | None
    seed: int
    rate: float

    def _booster(self, trees: int) -> Any:
        from sklearn.ensemble import HistGradientBoostingRegressor

        nobs = len(self.binned)
        return HistGradientBoostingRegressor(
            learning_rate=self.rate,
            max_iter=trees,
            max_leaf_nodes=int(np.clip(np.sqrt(nobs) / 7, 4, 31)),
            min_samples_leaf=int(np.clip(nobs // 30, 2, 10)),
            l2_regularization=1.0,
            early_stopping=False,
            random_state=self.seed,
        )

    def search(
        self, target: Floats, held: Bools, hurdle: float = np.inf
    ) -> tuple[int, Floats]:
        """Find the best number of trees for the `held` rows, and their predictions.

        Gives up once the pace shows that the mean squared error will stay far above
        `hurdle`.
        """
        y, mean, scale = _standardised(target)
        train, test = self.binned[~held], self.binned[held]
        left, goal, fitted = y[~held], y[held], np.zeros(len(test))
        w = None if self.weights is None else self.weights[~held]
        w_held = None if self.weights is None else self.weights[held]
        least = float(np.average(goal**2, weights=w_held))
        best, count, grown = fitted, 0, 0
        with _threads(len(train)):
            while grown < _MAX_TREES:
                booster = self._booster(max(_STAGE, grown // 2))
                booster.fit(train, left, sample_weight=w)
                before, base = least, fitted
                for step in booster.staged_predict(test):
                    fitted, grown = base + step, grown + 1
                    error = float(np.average((goal - fitted) ** 2, weights=w_held))
                    if error < least:
                        least, best, count = error, fitted, grown
                gain = before - least
                if gain < 0.002 * least or (least - 2 * gain) * scale**2 > hurdle:
                    break
                left = left - booster.predict(train)
        return count, mean + scale * best

    def fit(self, target: Floats, trees: int) -> Trees:
        """Fit so many trees to all the rows."""
        y, mean, scale = _standardised(target)
        with _threads(len(y)):
            booster = self._booster(max(trees, 1))
            booster.fit(self.binned, y, sample_weight=self.weights)
        return Trees(self.edges, (booster,), mean, scale)


def prepare_boosting(
    features: Floats, weights: Floats | None, seed: int, rate: float = 0.1
) -> Boosting:
    """Bin the controls once, for any number of boosted fits."""
    edges = _edges(features, 255)
    return Boosting(edges, _binned(features, edges), weights, seed, rate)


def fit_boosting(
    features: Floats, target: Floats, weights: Floats | None, inner: Ints, seed: int
) -> Trees:
    """Fit boosted trees, whose number is chosen on the `inner` folds."""
    boosting = prepare_boosting(features, weights, seed)
    # One inner fold of a small sample is too noisy a judge.
    judges = range(2 if len(target) < 500 else 1)
    counts = [boosting.search(target, inner == fold)[0] for fold in judges]
    return boosting.fit(target, round(1.2 * sum(counts) / len(counts)))
