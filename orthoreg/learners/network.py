"""A small network of gated lines, for jumps and creases along any border.

A unit is a line in its inputs, times a logistic gate in them (Dauphin and others 2017).
The first layer reads some features and their squares, so a gate can close along a plane
or a conic. The next also reads the first's units, and so can join their borders.
The output is a sum of the units, to which an arm may add a sum of its own. A layer of
indices may come before them all; its units are sums of the inputs, and their squares.

A regression takes a few networks' slopes in their weights, which span the networks and
any small move of their borders. So folds and the correction treat them like any terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.saved import record

_FURTHEST = 4.0  # standard deviations, beyond which a feature counts as no further
INDEX_UNIT = 4.0  # the length of the weights of a standardised index
_CACHED = 2048  # networks times rows, whose units fit in the cache


def square(z: Floats) -> Floats:
    """Give the square of a standardised control or index, with a mean of zero."""
    return (z * z - 1) / 2


def inputs(coordinates: Floats, centre: Floats, scale: Floats) -> Floats:
    """Give the constant, the standardised controls, their squares, and any arms."""
    z, arms = np.split(coordinates, [len(centre)])
    z = ((z - centre[:, None]) / scale[:, None]).clip(-_FURTHEST, _FURTHEST)
    return np.vstack([np.ones_like(z[:1]), z, square(z), arms])


def split(layers: Sequence[Floats]) -> tuple[list[Floats], list[Floats], Floats]:
    """Give any layer of indices, the two layers of gated lines, and the output's."""
    *indices, first, second, output = layers
    return indices, [first, second], output


class Pass:
    """Some networks' values at the same inputs, from which their slopes follow.

    A layer is (networks, rows, inputs), with its gates' rows before its lines'. It
    reads the inputs and all earlier units. The last has a row for the output, and one
    for each arm that follows the inputs.
    """

    def __init__(self, layers: Sequence[Floats], x: Floats) -> None:
        self.layers, self.gates, (count, _, width) = layers, [], layers[-1].shape
        self.units = np.empty((count, width, x.shape[1]), x.dtype)
        first = layers[0].shape[2]
        self.units[:, :first], self.arms = x[:first], np.concatenate([x[:1], x[first:]])
        self.indices, self.gated, _ = split(layers)
        for layer in self.indices:
            size, index = layer.shape[1], layer @ x[:first] / INDEX_UNIT
            self.units[:, first : first + size] = index
            self.units[:, first + size : first + 2 * size] = square(index)
        for layer in self.gated:
            size, seen = layer.shape[1] // 2, layer.shape[2]
            sums = layer @ self.units[:, :seen]
            self.gates.append(gates := (1 + np.tanh(sums[:, :size])) / 2)
            np.multiply(gates, sums[:, size:], out=self.units[:, seen : seen + size])
        self.output = (layers[-1] @ self.units * self.arms).sum(axis=1, keepdims=True)

    def backward(self, loads: Floats) -> list[Floats]:
        """Give the slopes of `loads` times the output, in each layer's rows' sums."""
        first, found = self.layers[0].shape[2], [loads * self.arms]
        back = np.einsum("kau,kan->kun", self.layers[-1], found[0])
        for layer, gates in zip(self.gated[::-1], self.gates[::-1], strict=True):
            seen = layer.shape[2]
            own = slice(seen, seen + gates.shape[1])
            turn = back[:, own] * self.units[:, own] * (2 - 2 * gates)
            found.append(slopes := np.concatenate([turn, back[:, own] * gates], axis=1))
            if seen > first:
                back[:, first:seen] += layer[..., first:].swapaxes(1, 2) @ slopes
        for layer in self.indices:
            size = layer.shape[1]
            own, squares = (slice(first + k, first + k + size) for k in (0, size))
            turn = back[:, own] + back[:, squares] * self.units[:, own]
            found.append(turn / INDEX_UNIT)
        return found[::-1]

    def slopes(self, places: Ints) -> Floats:
        """Give the outputs' slopes in the weights at some `places`; see `Network`."""
        rows = np.hstack(self.backward(np.ones_like(self.output)))
        network, row = np.divmod(places[0], rows.shape[1])
        return rows[network, row] * self.units[network, places[1]]


def mean_output(layers: Sequence[Floats], x: Floats) -> Floats:
    """Give the mean of some networks at each column of inputs."""
    pieces = np.array_split(x, len(layers[0]) * x.shape[1] // _CACHED + 1, axis=1)
    return np.hstack([Pass(layers, piece).output.mean(axis=0)[0] for piece in pieces])


@record("network")
@dataclass(frozen=True)
class Network:
    """The functions that span some networks near their weights."""

    features: Ints  # controls, and then any arms
    centre: Floats  # of those controls
    scale: Floats
    layers: tuple[Floats, ...]
    places: Ints  # (2, functions): a weight's row among all networks', and its input

    def __len__(self) -> int:
        return self.places.shape[1]

    def __call__(self, coordinates: Floats) -> Floats:
        """Give a row per function, for a row of coordinates per feature."""
        x = inputs(coordinates, self.centre, self.scale)
        return Pass(self.layers, x).slopes(self.places)

    def axes(self) -> tuple[Ints, Floats]:
        """Give the features in which the best network lies, and their scales."""
        if not (indices := split(self.layers)[0]):
            return self.features[: len(scale := self.scale[:4])], np.diag(1 / scale)
        lines, squares = np.split(indices[0][0, :, 1:] / INDEX_UNIT, 2, axis=1)
        axes = np.vstack([lines, np.diag(abs(squares).sum(axis=0))])
        return self.features[: len(self.scale)], axes[axes.any(axis=1)] / self.scale

    def take(self, some: slice) -> "Network":
        """Give some of the functions."""
        return replace(self, places=self.places[:, some])
