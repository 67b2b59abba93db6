"""Train sparse networks: many by stochastic gradients, then the best by Gauss-Newton.

A weight w costs log(1 + (w / s)²) in χ², times a constant. That drives most weights to
zero, and hardly holds back the large ones that make a gate sharp.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.learners.evidence import inverted
from orthoreg.learners.network import INDEX_UNIT, Pass, mean_output, split
from orthoreg.learners.network_examples import Examples

_UNITS = 16, 8  # in each layer
_KEPT, _RATE = 4, 0.06
_SCOUTS = 8
_SMALL = 0.15  # s, above; a quarter of it counts as zero
_PRUNING, _POLISHING = 1.6, 0.7  # that constant, in each stage
_STEPS = 25  # of Gauss-Newton
_SEEKING = 5.0  # times df over rows, by which indices add to a network's df
_TURN = 7.0  # the target's spreads, by which an index's weight may move any one row


class Trained(NamedTuple):
    """Networks' layers, the places of their weights, their penalties, and one's df."""

    layers: tuple[Floats, ...]
    places: Ints
    penalty: Floats
    df: float

    @classmethod
    def joined(cls, each: Sequence["Trained"]) -> "Trained":
        """Put single networks side by side. Their sum has the prior variance of one."""
        layers, places, penalties, dfs = zip(*each, strict=True)
        rows = sum(layer.shape[1] for layer in layers[0])
        return cls(
            tuple(map(np.concatenate, zip(*layers, strict=True))),
            np.hstack([x + np.c_[[i * rows, 0]] for i, x in enumerate(places)]),
            len(each) * np.concatenate(penalties),
            float(np.mean(dfs)),
        )


class _Layout:
    """Where each layer lies in a row of all the weights."""

    def __init__(self, examples: Examples, n_indices: int = 0) -> None:
        n_inputs = len(examples.inputs) - examples.n_arms
        rows = *(2 * size for size in _UNITS), 1 + examples.n_arms
        seen = accumulate([n_inputs + 2 * n_indices, *_UNITS])
        self.shapes = [(n_indices, n_inputs)] * bool(n_indices)
        self.shapes += zip(rows, seen, strict=True)
        widths = np.repeat(*np.transpose(self.shapes)[::-1])
        self.places = np.array(np.nonzero(np.arange(widths[-1]) < widths[:, None]))

    def layers(self, weights: Floats) -> list[Floats]:
        """Give views of (networks, weights)."""
        parts = np.split(weights, np.prod(self.shapes, axis=1).cumsum()[:-1], axis=1)
        return [x.reshape(-1, *to) for x, to in zip(parts, self.shapes, strict=True)]


def scout(rows: Examples) -> list[Floats]:
    """Fit some networks roughly, and give their layers."""
    layout, rng = _Layout(rows), np.random.default_rng(0)
    each, batches = _start(layout, _SCOUTS, rng), _batches(len(rows.target), 70, rng)
    slopes = np.zeros((len(each), len(rows.beside)), np.float32)
    _descend(
        layout, each, slopes, rows, batches, np.arange(len(batches)) / len(batches)
    )
    return layout.layers(each)


def train(
    rows: Examples,
    promising: Callable[[Sequence[Floats]], bool],
    indices: Floats | None = None,
) -> Iterator[Trained]:
    """Give a few networks, the best first, always from the same starts.

    The worse half stop halfway, and all do unless their layers are `promising`. Few
    rows need more starts, and can afford them. These take any sets of `indices` in
    turn, and their gates then read nothing else.
    """
    layout = _Layout(rows, 0 if indices is None else indices.shape[1])
    n, rng = len(rows.target), np.random.default_rng(0)
    count = int(np.clip(128 / n ** (1 / 3), 2 * _KEPT, 4 * _KEPT))
    each = _start(layout, count, rng, indices)
    batches = _batches(n, 170, rng)
    slopes = np.zeros((len(each), len(rows.beside)), np.float32)
    halves = np.array_split(np.arange(len(batches)), 2)
    for half, kept in zip(halves, (len(each) // 2, _KEPT), strict=True):
        _descend(layout, each, slopes, rows, batches[half], half / len(batches))
        if half is halves[0] and not promising(layout.layers(each)):
            return
        fitted = [mean_output(layout.layers(x), rows.inputs) for x in each[:, None]]
        squares = (rows.net(rows.target - np.array(fitted)) ** 2).sum(axis=1)
        losses = n / rows.shared * np.log(squares + 1e-9) + _POLISHING * _cost(each)
        best = np.argsort(losses)[:kept]
        each, slopes = each[best], slopes[best]
    yield from (_polish(layout, one, rows) for one in each[:, None])


def _batches(n: int, effort: float, rng: np.random.Generator) -> Ints:
    """Draw the rows of each step. Both grow slowly in number with the `n` rows."""
    steps, size = int(effort * n**0.25), int(8 * n ** (1 / 3))
    epochs = [rng.permutation(n) for _ in range(steps * size // n + 1)]
    return np.resize(np.concatenate(epochs), (steps, size))


def _cost(weights: Floats) -> Floats:
    return np.log1p((weights / _SMALL) ** 2).sum(axis=-1)


def _start(
    layout: _Layout, count: int, rng: np.random.Generator, indices: Floats | None = None
) -> Floats:
    """Draw gates that are already steep, over lines that are nearly constant."""
    weights = rng.standard_normal((count, layout.places.shape[1]), np.float32)
    *hidden, output = layout.layers(weights)
    n_inputs, read = layout.shapes[0][1], np.ones((count, 1, output.shape[2]), bool)
    squares = slice(n_inputs // 2 + 1, n_inputs)
    if indices is not None:
        first = hidden.pop(0)
        first[:] = INDEX_UNIT * np.resize(indices, first.shape)
        squares = slice(n_inputs + first.shape[1], n_inputs + 2 * first.shape[1])
        read[:, 0, 1:n_inputs] = False
        read[:, 0, n_inputs : squares.stop] = np.tile(first.any(axis=2), 2)
    for layer, size in zip(hidden, _UNITS, strict=True):
        layer *= (own := read[..., : layer.shape[2]])
        layer[:, :size, 0] *= 1.3
        layer[:, :size, 1:] *= 3.5 / np.sqrt(own.sum(axis=2, keepdims=True))
        layer[:, :size, squares] /= 2
        layer[:, size:] *= 0.05
        layer[:, size:, 0] = 1
    output *= 0.1 * (np.arange(output.shape[2]) >= squares.stop)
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
    gradient, mean, power = np.zeros((3, *each.shape), np.float32)
    layers, parts = layout.layers(each), layout.layers(gradient)
    noise = np.zeros((len(each), 1), np.float32)
    free, pruning = _freedom(layout, each)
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
        gradient += pruning / nobs * min(1.5 * done, 1) * optimism * noise * pull
        mean += 0.1 * (free * gradient - mean)
        power += recent * (gradient**2 - power)
        each -= _RATE * min(4 * (1 - done), 1) * mean / (np.sqrt(power) + 1e-7)


def _freedom(layout: _Layout, each: Floats) -> tuple[Floats, Floats]:
    """Mark the weights that may move, and give each network's price of a weight.

    What a start leaves out stays out, but for the output's lines.
    """
    free, pruning = (each != 0).astype("f4"), np.full((len(each), 1), _PRUNING, "f4")
    indices, _, output = split(layout.layers(free))
    output[:] = 1
    # The steps' noise would blur stairs along a single index, so it stays as it is.
    # Its gates then have little noise to fit, and each stair needs one.
    for layer in indices:
        pruning[layer[:, 0].any(axis=1)] /= 4
        layer[:, 0] = 0
    return free, pruning


def _polish(layout: _Layout, best: Floats, rows: Examples) -> Trained:
    """Take damped Gauss-Newton steps in the weights that are not zero."""
    best[abs(best) < _SMALL / 4] = 0
    layers = layout.layers(best)
    layers[-1][0, 0, 0] += 1e-6  # the constant stays, if nothing else does
    free = np.flatnonzero(best)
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
    # An index turns all its gates at once. Its slopes are huge in the few rows at their
    # borders, and a fold would follow them far beyond where they hold.
    turns = places[0] < sum(layer.shape[1] for layer in split(layers)[0])
    penalty += turns * rows.shared * squares.mean() * (slopes**2).max(axis=1) / _TURN**2
    if turns.any():  # it also seeks out noise at each, and finds more in few rows
        df *= 1 + _SEEKING * df * rows.shared / len(left)
    return Trained(tuple(x.astype(float) for x in layers), places, penalty, df)
