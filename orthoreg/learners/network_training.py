"""Train a sparse network: a few by stochastic gradients, then the best by Gauss-Newton.

A weight w costs log(1 + (w / s)²) in χ², times a constant. That drives most weights to
zero, and hardly holds back the large ones that make a gate sharp.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.learners.evidence import inverted
from orthoreg.learners.network import Pass

_UNITS = 16, 8  # in each layer
_STARTS, _RATE = 8, 0.06
_SMALL = 0.15  # s, above; a quarter of it counts as zero
_PRUNING, _POLISHING = 1.6, 0.7  # that constant, in each stage
_STEPS = 25  # of Gauss-Newton


class Examples(NamedTuple):
    """A weighted regression on a network of some `inputs`, and on lines `beside` it."""

    inputs: Floats
    target: Floats  # standardised
    root: Floats  # of the weights, whose mean is one
    beside: Floats  # times that root; orthogonal, and of mean square one
    shared: float  # so many rows tell as much as one independent row would

    @classmethod
    def of(
        cls,
        inputs: Floats,
        target: Floats,
        root: Floats,
        beside: Floats,
        shared: float,
        order: Ints,
    ) -> "Examples":
        """Make the lines orthogonal, put the rows in `order`, and round them.

        Training magnifies any difference, so it must not see those of rounding.
        """
        gram = beside @ beside.T / len(root) + 1e-9 * np.eye(len(beside))
        beside = np.linalg.solve(np.linalg.cholesky(gram), beside)
        inputs, target, root, beside = (
            np.round(x[..., order] * 1024).astype(np.float32) / 1024
            for x in (inputs, target, root, beside)
        )
        return cls(inputs, target, root, beside, shared)

    def net(self, values: Floats) -> Floats:
        """Weigh some rows of values, and take out the lines beside."""
        values = values * self.root
        return values - values @ self.beside.T @ self.beside / len(self.root)


class Trained(NamedTuple):
    """A network's layers, the places of its weights, their penalties, and its df."""

    layers: tuple[Floats, ...]
    places: Ints
    penalty: Floats
    df: float


class _Layout:
    """Where each layer lies in a row of all the weights."""

    def __init__(self, n_inputs: int) -> None:
        rows = *(2 * size for size in _UNITS), 1
        self.shapes = list(zip(rows, accumulate([n_inputs, *_UNITS]), strict=True))
        widths = np.repeat(*np.transpose(self.shapes)[::-1])
        self.places = np.array(np.nonzero(np.arange(widths[-1]) < widths[:, None]))

    def layers(self, weights: Floats) -> list[Floats]:
        """Give views of (networks, weights)."""
        parts = np.split(weights, np.prod(self.shapes, axis=1).cumsum()[:-1], axis=1)
        return [x.reshape(-1, *to) for x, to in zip(parts, self.shapes, strict=True)]


def train(rows: Examples) -> Trained:
    """Fit a network, always from the same starts. The worse half stop halfway."""
    layout, rng = _Layout(len(rows.inputs)), np.random.default_rng(0)
    each, n = _start(layout, rng), len(rows.target)
    steps, size = int(170 * n**0.25), int(8 * n ** (1 / 3))
    epochs = [rng.permutation(n) for _ in range(steps * size // n + 1)]
    batches = np.resize(np.concatenate(epochs), (steps, size))
    slopes = np.zeros((len(each), len(rows.beside)), np.float32)
    for half, kept in zip(
        np.array_split(np.arange(steps), 2), (_STARTS // 2, 1), strict=True
    ):
        _descend(layout, each, slopes, rows, batches[half], half / steps)
        fitted = [
            Pass(layout.layers(x), rows.inputs).output[0, 0] for x in each[:, None]
        ]
        squares = (rows.net(rows.target - np.array(fitted)) ** 2).sum(axis=1)
        losses = n / rows.shared * np.log(squares + 1e-9) + _POLISHING * _cost(each)
        best = np.argsort(losses)[:kept]
        each, slopes = each[best], slopes[best]
    return _polish(layout, each, rows)


def _cost(weights: Floats) -> Floats:
    return np.log1p((weights / _SMALL) ** 2).sum(axis=-1)


def _start(layout: _Layout, rng: np.random.Generator) -> Floats:
    """Draw gates that are already steep, over lines that are nearly constant."""
    weights = rng.standard_normal((_STARTS, layout.places.shape[1]), np.float32)
    *hidden, output = layout.layers(weights)
    n_inputs = layout.shapes[0][1]
    for layer, size in zip(hidden, _UNITS, strict=True):
        layer[:, :size, 0] *= 1.3
        layer[:, :size, 1:] *= 3.5 / np.sqrt(layer.shape[2])
        layer[:, :size, n_inputs // 2 + 1 : n_inputs] /= 2  # the squares
        layer[:, size:] *= 0.05
        layer[:, size:, 0] = 1
    output *= 0.1 * (np.arange(output.shape[2]) >= n_inputs)
    return weights


def _descend(
    layout: _Layout,
    each: Floats,
    slopes: Floats,
    rows: Examples,
    batches: Ints,
    progress: Floats,
) -> None:
    """Move `each` network, and its `slopes` beside, by Adam (Kingma and Ba 2015).

    The weights' cost sets in with the `progress`, which ends at one. The noise of small
    batches then shakes off the units that fit only a few rows.
    """
    size, nobs = batches.shape[1], len(rows.target) / rows.shared
    gradient, mean, square = np.zeros((3, *each.shape), np.float32)
    layers, parts = layout.layers(each), layout.layers(gradient)
    noise = np.zeros((len(each), 1), np.float32)
    for step, (some, done) in enumerate(zip(batches, progress.tolist(), strict=True)):
        now, root = Pass(layers, rows.inputs[:, some]), rows.root[some]
        beside, recent = rows.beside[:, some], max(0.02, 1 / (step + 1))
        errors = root * (now.output[:, 0] - rows.target[some]) + slopes @ beside
        noise += recent * ((errors**2).sum(axis=1, keepdims=True) / size - noise)
        errors /= size
        if done > 0.25:  # or else a treatment would take the confounding for its own
            slopes -= 0.05 * errors @ beside.T
        for part, sums in zip(
            parts, now.backward((errors * root)[:, None]), strict=True
        ):
            np.matmul(sums, now.units[:, : part.shape[2]].swapaxes(1, 2), out=part)
        pull = each / (_SMALL**2 + each**2)
        # The errors understate the noise by more, the more weights are in use.
        optimism = 1 + 2 / nobs * (pull * each).sum(axis=1, keepdims=True)
        gradient += _PRUNING / nobs * min(1.5 * done, 1) * optimism * noise * pull
        mean += 0.1 * (gradient - mean)
        square += recent * (gradient**2 - square)
        each -= _RATE * min(4 * (1 - done), 1) * mean / (np.sqrt(square) + 1e-7)


def _polish(layout: _Layout, best: Floats, rows: Examples) -> Trained:
    """Take damped Gauss-Newton steps in the weights that are not zero."""
    best[abs(best) < _SMALL / 4] = 0
    best[0, -layout.shapes[-1][1]] += 1e-6  # the constant stays, if nothing else does
    layers, free = layout.layers(best), np.flatnonzero(best)
    places = layout.places[:, free]

    def at(values: Floats) -> tuple[Pass, Floats]:
        best[0, free] = values
        now = Pass(layers, rows.inputs)
        return now, rows.net(rows.target - now.output[0, 0])

    values, damping = best[0, free].astype(float), 1.0
    now, left = at(values)
    for _ in range(_STEPS):
        squares, slopes = float(left @ left), rows.net(now.slopes(places))
        price = _POLISHING * rows.shared * (squares / len(left) + 1e-7)
        gram, penalty = (
            (slopes @ slopes.T).astype(float),
            price / (_SMALL**2 + values**2),
        )
        gradient, gain = slopes @ left - penalty * values, 0.0
        while gain <= 0 and damping < 1e4:
            ridge = penalty + damping * (penalty + 1e-3 * gram.diagonal())
            new = values + np.linalg.solve(gram + np.diag(ridge), gradient)
            now, left = at(new)
            gain = squares - float(left @ left) + price * (_cost(values) - _cost(new))
            damping = max(damping / 4, 1e-2) if gain > 0 else 5 * damping
        values = new if gain > 0 else values
        if gain < 0.15 * price:
            break
    left = at(values)[1]
    inverse = inverted(gram, penalty + 1e-4 * gram.diagonal())[0]
    leverage, squares = ((inverse @ slopes) * slopes).sum(axis=0), left**2 + 1e-12
    # Weights that serve the noisier rows fit more noise (Takeuchi 1976).
    df = float(max(leverage.sum(), leverage @ squares / squares.mean()))
    return Trained(tuple(x.astype(float) for x in layers), places, penalty, df)
