"""Judge learnt effects on rows that their models have not seen.

The learner chooses its terms on all its rows, so its own folds will not do. Nor will
plain cross-fitting, whose folds depend on each other. So the rows are put in a random
order, and each later part is judged by a model of all the earlier ones (Wager 2024).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg._typing import Floats, Ints
from orthoreg.errors import DataError
from orthoreg.inference.effects import Effects
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import Score
from orthoreg.learners.base import Block
from orthoreg.learners.shuffle import derive, permute
from orthoreg.results.targeting.learning import FOLDS, EffectModel, Training, learn
from orthoreg.results.targeting.signals import Signals, solve

# The rows that the earlier models are learnt from: shares, and at most so many.
_SHARES, _MOST = np.array([0.4, 0.7]), np.array([100_000, 200_000])
_FEWEST_ROWS, _FEWEST_CLUSTERS = 100, 20
_STEPS = 20  # of a gain curve


class Stage(NamedTuple):
    """A model, the rows that it was learnt from, and those that judge it."""

    model: EffectModel
    learnt: Ints
    judging: Ints
    pattern: Floats  # of the latter


def ordered(sample: Sample, rows: Block, seed: int) -> tuple[Block, Floats]:
    """Give the rows folds, and each a place from 0 to 1. A cluster stays together."""
    ways = sample.blocks.gather().clusters
    units = np.unique(ways[-1], return_inverse=True)[1] if ways else rows.ranks
    count = int(units.max()) + 1
    if rows.nobs < _FEWEST_ROWS or count < _FEWEST_CLUSTERS:
        raise DataError(
            f"Learning how an effect varies takes {_FEWEST_ROWS} rows, in at least "
            f"{_FEWEST_CLUSTERS} clusters if there are any. This fit has {rows.nobs:,}"
            f"{f' in {count}' * bool(ways)}. Name a modifier: treat(d):C(group)."
        )
    if sample.covariance.kind == "HAC":  # neighbours in time stay together too
        folds = units * 4 * FOLDS // count % FOLDS
    else:
        units = permute(np.arange(count), count, derive(seed, FOLDS))[units]
        folds = units % FOLDS
    clusters = units if ways else None
    return replace(rows, subfolds=folds, clusters=clusters), units / count


@dataclass(frozen=True)
class Holdout:
    """A fit's rows, with the models that they can judge."""

    sample: Sample
    signals: Signals
    weights: Floats
    stages: tuple[Stage, ...]

    @classmethod
    def of(
        cls,
        sample: Sample,
        signals: Signals,
        training: Training,
        places: Floats,
        seed: int,
    ) -> "Holdout":
        """Learn the earlier models."""
        rows, stages = training.rows, []
        for end, later in pairwise([*np.minimum(_SHARES, _MOST / rows.nobs), 1.0]):
            learnt = np.flatnonzero(places < end)
            judging = np.flatnonzero((places >= end) & (places < later))
            model = learn(training.take(learnt), seed)[0]
            pattern = model.pattern(rows.dense[judging])
            stages.append(Stage(model, learnt, judging, pattern))
        return cls(sample, signals, rows.row_weights, tuple(stages))

    @cached_property
    def judges(self) -> Floats:
        """1 for the rows that judge a model, and 0 for the first ones."""
        found = np.ones(len(self.weights))
        found[self.stages[0].learnt] = 0.0
        return found

    def test(self, training: Training) -> pd.DataFrame:
        """Test that the slope of the effect in the pattern is not above 0, by arm.

        It is the best linear predictor of Chernozhukov et al. (2018).
        """
        found, by = np.tile([0.0, 1.0], (len(training.scores), 1)), training.precision
        for arm, plain in enumerate(training.scores):
            score = Score(by * plain.a, by * plain.b, riesz=by * plain.scale)
            h, weights = np.zeros(len(self.weights)), self.weights * score.a
            for *_, rows, pattern in self.stages:
                if weights[rows].any() and np.ptp(
                    own := pattern[weights[rows] > 0, arm]
                ):
                    mean = np.average(own, weights=weights[rows][weights[rows] > 0])
                    h[rows] = pattern[:, arm] - mean
            if h.any():
                both = replace(score, h=np.c_[self.judges, h / np.abs(h).max()])
                slope = solve(self.sample, [both], ["level", "slope"])
                if slope.std_err[1] > 0:
                    t = slope.params[1] / slope.std_err[1]
                    found[arm] = t, stats.t.sf(t, slope.df[1])
        return pd.DataFrame(found, list(self.signals.labels), ["statistic", "pvalue"])

    @cached_property
    def ranks(self) -> Floats:
        """The share of the estimand's rows with a lower pattern, (n, arms); or -1."""
        found = np.full((len(self.weights), len(self.signals.labels)), -1.0)
        for arm, score in enumerate(self.signals.averages):
            for *_, rows, pattern in self.stages:
                ties = permute(np.arange(len(rows)), len(rows), 0)
                order = rows[ties[np.argsort(pattern[ties, arm], kind="stable")]]
                weights = self.weights[order] * (np.asarray(score.a)[order] > 0)
                total = max(weights.sum(), 1e-300)
                found[order, arm] = (weights.cumsum() - weights / 2) / total
        return np.minimum(found, 1 - 1e-12)

    def groups(self, count: int, names: list[str]) -> Effects:
        """Give each arm's average effect in groups of rising pattern."""
        scores = []
        for arm, score in enumerate(self.signals.averages):
            h = 1.0 * (np.floor(self.ranks[:, [arm]] * count) == np.arange(count))
            scores.append(replace(score, h=h))
        return solve(self.sample, scores, names)

    def gains(self) -> pd.DataFrame:
        """Give the effect that a share of the rows adds to the average, best first."""
        found = {}
        for arm, score in enumerate(self.signals.averages):
            steps = np.floor(self.ranks[:, arm] * _STEPS).astype(int).clip(-1) + 1
            a, b = (
                np.bincount(steps, self.weights * x, _STEPS + 1)[:0:-1]
                for x in (score.a, score.b)
            )
            found[self.signals.labels[arm]] = np.r_[0.0, b.cumsum() / a.sum()]
        return pd.DataFrame(found, np.linspace(0, 1, _STEPS + 1))
