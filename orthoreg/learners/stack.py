"""A blend of the lasso, splines and boosting, weighted within the training rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, special

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import InMemory
from orthoreg.learners.base import Block, Task
from orthoreg.learners.layout import Layout
from orthoreg.learners.linear import least_squares
from orthoreg.learners.splines import Splines, fit_splines
from orthoreg.learners.trees import prepare_boosting
from orthoreg.saved import record

_MAX_CURVES = 40


@record("line")
@dataclass(frozen=True)
class Line:
    """The lasso's fit."""

    centre: Floats
    coef: Floats
    intercept: float

    def predict(self, features: Floats) -> Floats:
        """Predict the standardised target."""
        return (features - self.centre) @ self.coef + self.intercept


@record("smooth")
@dataclass(frozen=True)
class Smooth:
    """Splines of some controls and of the lasso's index."""

    line: Line
    columns: Ints
    splines: Splines

    def predict(self, features: Floats) -> Floats:
        """Predict the standardised target."""
        index = self.line.predict(features)
        return self.splines.predict(np.column_stack([features[:, self.columns], index]))


@record("stack")
@dataclass(frozen=True)
class Stack:
    """Models of a standardised target, with non-negative weights."""

    members: tuple[tuple[float, Any], ...]
    mean: float
    scale: float

    def predict(self, features: Floats) -> Floats:
        """Predict in the target's units."""
        total = np.zeros(len(features))
        for weight, model in self.members:
            total += weight * model.predict(features)
        return self.mean + self.scale * total


def fit_stack(
    features: Floats, target: Floats, weights: Floats | None, inner: Ints, seed: int
) -> Stack:
    """Blend the lasso with splines, then with trees on the rest and on the whole."""
    w = np.ones(len(target)) if weights is None else weights
    mean, scale = float(np.average(target, weights=w)), float(target.std())
    y = (target - mean) / scale

    line, by_line = _fit_line(features, y, weights, inner)
    columns = _worth_a_curve(features, line, y - by_line)
    # Beside every control, an out-of-fold index would reveal each row's fold.
    index = line.predict(features) if len(columns) == features.shape[1] else by_line
    narrow = np.column_stack([features[:, columns], index])
    splines, by_splines = fit_splines(narrow, y, w, inner)
    both = np.column_stack([by_line, by_splines])
    shares = _blend(both, y, w)
    smooth = both @ shares
    members = list(zip(shares, (line, Smooth(line, columns, splines)), strict=True))

    held: Bools = inner == 0
    boosting = prepare_boosting(features, weights, seed, rate=0.15)
    n_rest, by_rest = boosting.search(y - smooth, held)
    hurdle = np.average((y - smooth)[held] ** 2, weights=w[held])
    n_whole, by_whole = boosting.search(y, held, 1.2 * hurdle)
    choices = np.column_stack([smooth[held], smooth[held] + by_rest, by_whole])
    alone, with_rest, whole = _blend(choices, y[held], w[held])
    gain = hurdle - np.average(
        (y[held] - choices @ [alone, with_rest, whole]) ** 2, weights=w[held]
    )
    # The weights and the numbers of trees were fitted here, which gains a little.
    if gain > 5 * hurdle / held.sum():
        members = [(share * (alone + with_rest), model) for share, model in members]
        if with_rest:
            members.append((with_rest, boosting.fit(y - smooth, n_rest)))
        if whole:
            members.append((whole, boosting.fit(y, n_whole)))
    return Stack(tuple((float(s), model) for s, model in members if s), mean, scale)


def _blend(predictions: Floats, target: Floats, weights: Floats) -> Floats:
    """Give the non-negative weights, summing to 1, of least squared error."""
    errors = (predictions - target[:, None]) * np.sqrt(weights)[:, None]
    errors /= np.linalg.norm(errors) or 1.0
    # Minimising |E w|² + (1 - sum w)² gives the answer, up to scale. A slight ridge
    # settles ties between equal members.
    size = predictions.shape[1]
    system = np.vstack([np.linalg.qr(errors, "r"), np.ones(size), 1e-4 * np.eye(size)])
    goal = np.zeros(len(system))
    goal[-size - 1] = 1.0
    shares = optimize.nnls(system, goal)[0]
    return shares / shares.sum()


def _fit_line(
    features: Floats, target: Floats, weights: Floats | None, inner: Ints
) -> tuple[Line, Floats]:
    """Fit the lasso to all the rows, and predict them out of fold."""
    n, p = features.shape
    dense = np.asfortranarray(features)
    block = Block(dense, None, target[:, None], weights, inner, np.arange(n))
    # Inner folds are 0 to 3. Fold 4 is empty, so its model trains on every row.
    task = Task(InMemory(block), Layout(5), n, ("",), ("",) * p)
    fitted = least_squares("lasso", task)
    line = Line(fitted.centre, fitted.coef[4, 0], float(fitted.intercept[4, 0]))
    return line, fitted.held_out(block, task.layout)[:, 0]


def _worth_a_curve(features: Floats, line: Line, residual: Floats) -> Ints:
    """Choose among many controls: those that bend, then the lasso's strongest."""
    n, p = features.shape
    limit = min(_MAX_CURVES, max(n // 10, 10))
    if p <= limit:
        return np.arange(p)
    chance, residual = np.ones(p), residual - residual.mean()
    for j, column in enumerate(features.T):
        bins = np.sort(column)[np.arange(1, 8) * n // 8].searchsorted(column)
        spread = np.maximum(np.bincount(bins, residual**2), 1e-300)
        chance[j] = special.chdtrc(7, (np.bincount(bins, residual) ** 2 / spread).sum())
    strength = np.abs(line.coef) * features.std(axis=0)
    strength[chance < 0.2 / p] += 1e6
    ranked = np.argsort(-strength, kind="stable")[:limit]
    return np.sort(ranked[strength[ranked] > 0])
