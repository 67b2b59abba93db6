"""Learn how an effect varies, with the default learner.

There are two candidates. One is the difference of the arms' mean outcomes, which gains
from all that the arms share. The other regresses the scores on the controls, and so
finds what the first has missed. The scores then weigh both, out of fold.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import InMemory
from orthoreg.inference.covariance import sum_by
from orthoreg.inference.score import Score
from orthoreg.learners import BUILT_IN
from orthoreg.learners.base import Block, FoldModels, Learned, Task
from orthoreg.learners.layout import Layout
from orthoreg.results.targeting.signals import Signals
from orthoreg.saved import record

FOLDS = 5
# A pattern fades in between two squared t statistics, out of fold. Its terms were
# chosen on the same rows, so chance alone gives more than a χ² would.
_LIKELY, _SURE = (5.0, 15.0), (40.0, 80.0)
_BORNE_OUT = 1.0, 2.5  # t statistics on held-out rows
_STEEPEST = 1.5  # times a candidate, which the learner has shrunk
_STEADY = 0.2  # added to each variance, in squares of the mean absolute residual
_SHUFFLED = 500  # rows
_FEWEST = 20  # rows in an arm, for a mean of its own


@record("effect_model")
@dataclass(frozen=True)
class EffectModel:
    """τ(x) = level + share·pattern(x), with a column per arm but the reference."""

    outcome: FoldModels | None  # each arm's mean, the reference's first
    rests: tuple[FoldModels | None, ...]  # by arm, what their differences leave
    slopes: Floats  # (2, arms): of those two candidates in the pattern
    centre: Floats  # the pattern's mean, before it is taken off
    share: Floats
    level: Floats

    def pattern(self, x: Floats) -> Floats:
        """Give how the effect may vary. It can rank rows even where it is doubtful."""
        block, found = Block.of(x), np.zeros((len(x), len(self.level)))
        if self.outcome is not None:
            found += self.slopes[0] * _differences(self.outcome.predict(block))
        for arm, rest in enumerate(self.rests):
            if rest is not None:
                found[:, arm] += self.slopes[1, arm] * rest.predict(block)[:, 0]
        return found - self.centre

    def effects(self, pattern: Floats) -> Floats:
        """Give the effects of rows that have this `pattern`."""
        return self.level + self.share * pattern


@dataclass(frozen=True)
class Training:
    """Rows to learn from. Their targets are the outcome."""

    rows: Block
    scores: tuple[Score, ...]  # by arm
    averages: tuple[Score, ...]  # whose mean the effects are to have
    precision: Floats  # of each row's noise, given the controls

    @classmethod
    def of(
        cls, rows: Block, scores: tuple[Score, ...], signals: Signals, seed: int
    ) -> "Training":
        """Find the precisions, or a few large amounts would hide all else."""
        sizes = replace(rows, targets=np.abs(signals.noise)[:, None], arms=None)
        spread = _fit(sizes, 1, seed, "lasso").predictions.gather()[:, 0]
        spread /= max(np.average(sizes.targets[:, 0], weights=rows.row_weights), 1e-300)
        return cls(rows, scores, signals.averages, 1 / (_STEADY + spread.clip(0) ** 2))

    def take(self, some: Ints) -> "Training":
        """Keep some rows."""
        scores, averages = (
            tuple(score[some] for score in each)
            for each in (self.scores, self.averages)
        )
        return Training(self.rows.take(some), scores, averages, self.precision[some])


def learn(training: Training, seed: int) -> tuple[EffectModel, Floats, Floats]:
    """Give the model, its pattern for the rows out of fold, and that pattern's t²."""
    scores, averages, weights = (
        training.scores,
        training.averages,
        training.rows.row_weights,
    )
    rows = replace(training.rows, weights=weights * training.precision)
    n_arms = len(scores)
    candidates, outcome = np.zeros((2, rows.nobs, n_arms)), None
    counts = () if rows.arms is None else np.bincount(rows.arms, minlength=n_arms + 1)
    if min(counts, default=0) >= _FEWEST:
        outcome = _fit(rows, n_arms + 1, seed)
        candidates[0] = _differences(outcome.predictions.gather())
    rests, slopes, evidence = [], np.zeros((2, n_arms)), np.zeros(n_arms)
    for arm, score in enumerate(scores):
        target, precision = _regression(score, rows.row_weights)
        own = candidates[:, :, arm]
        slope, statistic = _weigh(own[:1], target, precision, rows.clusters)
        # If the first is in doubt, the second is its rival and not its complement.
        left = (target - _fade(statistic, _SURE) * slope @ own[:1])[:, None]
        rest = _fit(replace(rows, targets=left, weights=precision, arms=None), 1, seed)
        own[1] = rest.predictions.gather()[:, 0]
        slopes[:, arm], evidence[arm] = _weigh(own, target, precision, rows.clusters)
        rests.append(rest.models if slopes[1, arm] else None)
    pattern = np.einsum("cna,ca->na", candidates, slopes)
    counted = np.transpose([weights * one.a for one in averages])
    total = np.maximum(counted.sum(axis=0), 1e-300)
    centre = (counted * pattern).sum(axis=0) / total
    level = np.array([weights @ one.b for one in averages]) / total
    means = outcome.models if outcome and slopes[0].any() else None
    share = _fade(evidence, _LIKELY)
    model = EffectModel(means, tuple(rests), slopes, centre, share, level)
    return model, pattern - centre, evidence


def confirmed(model: EffectModel, evidence: Floats, held_out: Floats) -> EffectModel:
    """Keep as much of a pattern as `held_out` t statistics bear out.

    Chance can give a searched pattern some `evidence` out of fold, but not much.
    """
    share = np.maximum(
        model.share * _fade(held_out, _BORNE_OUT), _fade(evidence, _SURE)
    )
    return replace(model, share=share)


def _fade(statistic: Any, ends: tuple[float, float]) -> Any:
    return np.interp(statistic, ends, (0.0, 1.0))


def importance(
    model: EffectModel, x: Floats, columns: dict[Any, list[int]]
) -> pd.Series:
    """Give each column's share in how far shuffling moves the effects, largest first.

    `columns` lists, for each of the frame's, those of `x` that read it.
    """
    moved, x = np.zeros(len(columns)), x[:_SHUFFLED]
    if model.share.any():
        before, shuffled = (
            model.pattern(x),
            np.roll(x, 1, axis=0),
        )  # they come at random
        for j, own in enumerate(columns.values()):
            changed = x.copy()
            changed[:, own] = shuffled[:, own]
            moved[j] = np.sum((model.share * (model.pattern(changed) - before)) ** 2)
    found = pd.Series(
        moved / max(moved.sum(), 1e-300), list(columns), name="importance"
    )
    return found.round(12).sort_values(ascending=False, kind="stable")


def _differences(means: Floats) -> Floats:
    return means[:, 1:] - means[:, :1]


def _fit(rows: Block, n_arms: int, seed: int, learner: str = "auto") -> Learned:
    controls = tuple(map(str, range(rows.n_controls)))
    task = Task(InMemory(rows), Layout(FOLDS), rows.nobs, ("effect",), controls, seed)
    return BUILT_IN[learner].fit(replace(task, n_arms=n_arms, refits=False), [0])


def _regression(score: Score, weights: Floats) -> tuple[Floats, Floats]:
    """Give b / a about its mean, and its weights. A tiny a is raised, to bound it."""
    a = np.asarray(score.a)
    raised = a + 0.01 * np.average(a, weights=weights * (a > 0))
    left = score.b - a * (weights @ score.b) / (weights @ a)
    return left / raised, weights * raised * (a > 0)


def _weigh(
    candidates: Floats, target: Floats, weights: Floats, clusters: Ints | None
) -> tuple[Floats, float]:
    """Give the candidates' slopes, and the squared t statistic of their sum."""
    root = np.sqrt(weights)
    x = (candidates - np.average(candidates, 1, weights)[:, None]) * root
    sizes = np.linalg.norm(x, axis=1)
    sizes[sizes <= 1e-9 * np.linalg.norm(target * root)] = np.inf
    slopes = optimize.nnls(x.T / sizes, target * root)[0] / sizes
    slopes = np.minimum(slopes, _STEEPEST)
    fitted = slopes @ x
    errors = fitted * (target * root - fitted)
    variance = errors @ errors
    if clusters is not None:
        variance = max(variance, np.sum(sum_by(clusters, errors[:, None])[1] ** 2))
    return slopes, float((fitted @ (target * root)) ** 2 / max(variance, 1e-300))
