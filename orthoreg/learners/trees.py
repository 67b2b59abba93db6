"""Forests and boosted trees that need no tuning and ignore the columns' units."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from orthoreg._typing import Bools, Floats
from orthoreg.learners.base import Block
from orthoreg.learners.estimator_sum import EstimatorSum, binned, limited_threads
from orthoreg.learners.layout import INNER_FOLDS

_STAGE = 30  # trees added between looks at the validation error
_MAX_TREES = 600
_VALIDATED_ON = 125  # rows, at least, on which the number of trees is chosen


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


def _standardised(target: Floats) -> tuple[Floats, float, float]:
    mean, scale = float(target.mean()), float(target.std()) or 1.0
    # On a grid, rounding in the units cannot break ties between splits.
    return np.round((target - mean) / scale * 4096) / 4096, mean, scale


def fit_forest(rows: Block, seed: int) -> EstimatorSum:
    """Fit a random forest. Large samples are thinned, which bounds its size."""
    from sklearn.ensemble import RandomForestRegressor

    (nobs, p), weights = rows.dense.shape, rows.weights
    edges = _edges(rows.dense, 1024)
    y, mean, scale = _standardised(rows.targets[:, 0])
    leaf, drawn = int(np.clip(nobs // 40, 2, 5)), min(nobs, 20_000)
    forest = RandomForestRegressor(
        n_estimators=100,
        min_samples_leaf=leaf,
        # A leaf of rows that weigh next to nothing would predict their noise.
        min_weight_fraction_leaf=0.0 if weights is None else min(leaf / drawn, 0.5),
        max_features=min(p, max(p // 2, 3)),
        max_samples=drawn if drawn < nobs else None,
        random_state=seed,
    )
    forest.fit(binned(rows.dense, edges), y, sample_weight=weights)
    return EstimatorSum((forest,), (scale,), mean, edges)


@dataclass(frozen=True)
class Boosting:
    """Boosted trees for one set of training rows."""

    edges: tuple[Floats, ...]
    binned: Floats
    target: Floats
    weights: Floats | None
    seed: int
    rate: float

    @classmethod
    def of(cls, rows: Block, seed: int, rate: float = 0.1) -> "Boosting":
        """Bin the controls once, for any number of boosted fits."""
        edges = _edges(rows.dense, 255)
        bins = binned(rows.dense, edges)
        return cls(edges, bins, rows.targets[:, 0], rows.weights, seed, rate)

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

    def search(self, held: Bools, hurdle: float = np.inf) -> tuple[int, Floats]:
        """Find the best number of trees for the `held` rows, and their predictions.

        Gives up once the pace shows that the mean squared error will stay far above
        `hurdle`.
        """
        y, mean, scale = _standardised(self.target)
        train, test = self.binned[~held], self.binned[held]
        left, goal, fitted = y[~held], y[held], np.zeros(len(test))
        w = None if self.weights is None else self.weights[~held]
        w_held = None if self.weights is None else self.weights[held]
        least = float(np.average(goal**2, weights=w_held))
        best, count, grown = fitted, 0, 0
        with limited_threads(len(train)):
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

    def fit(self, trees: int) -> EstimatorSum:
        """Fit so many trees to all the rows."""
        y, mean, scale = _standardised(self.target)
        with limited_threads(len(y)):
            booster = self._booster(max(trees, 1))
            booster.fit(self.binned, y, sample_weight=self.weights)
        return EstimatorSum((booster,), (scale,), mean, self.edges)


def fit_boosting(rows: Block, seed: int) -> EstimatorSum:
    """Fit boosted trees, whose number is chosen on the rows' inner folds."""
    boosting, first = Boosting.of(rows, seed), rows.subfolds == 0
    count = float(boosting.search(first)[0])
    # A second inner fold counts in proportion to the rows that the first one lacks.
    if lacking := np.clip(_VALIDATED_ON * INNER_FOLDS / rows.nobs - 1, 0, 1):
        second = boosting.search(rows.subfolds == 1)[0]
        count = (count + lacking * second) / (1 + lacking)
    return boosting.fit(round(1.2 * count))
