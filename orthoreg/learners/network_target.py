"""What a network is to fit in place of some terms, and how well it does so."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.evidence import WILD
from orthoreg.learners.network import inputs, mean_output
from orthoreg.learners.network_examples import Examples
from orthoreg.learners.network_training import Trained, scout
from orthoreg.learners.surface_search import fair_order
from orthoreg.learners.term_parts import TermParts

_STEEPEST = 2.0  # a line's spread over that of all else, which it would hide
_TOWARDS = 1.7  # a t statistic
_ROUGHLY_ON = 2000  # rows


@dataclass(frozen=True)
class NetworkTarget:
    """The residuals of a fit, with a part of it put back. Rows are weighed by `root`.

    The slopes of the treatments and the arms are fitted again `beside` a network, since
    they have taken up some of what the terms missed.
    """

    features: Ints  # controls, and then any arms
    centre: Floats  # of those controls
    scale: Floats
    inputs: Floats
    target: Floats
    size: float  # its spread
    root: Floats
    beside: Floats
    before: Floats  # the weighted residuals of the terms
    saved: float  # the χ² that the terms for borders cost
    order: Ints  # in which the `examples` have the rows
    examples: Examples

    @classmethod
    def of(
        cls, parts: TermParts, features: Ints, arms: Ints, some: Bools | bool = True
    ) -> "NetworkTarget":
        """Put back `some` of the terms that lie within these `features` and `arms`.

        Each feature's others are summed, and the sum is fitted beside the network.
        """
        fit, ridge, weights = parts.fit, parts.fit.ridge, parts.fit.ridge.curvature
        read = np.r_[features, arms]
        inside = ~np.delete(parts.holds, read, axis=0).any(axis=0) & parts.free
        own, others = inside & some, parts.holds[features] & inside & np.invert(some)
        fitted = (ridge.coef * own) @ parts.values
        curves = (ridge.coef * others[others.any(axis=1)]) @ ridge.values
        root, z = np.sqrt(weights), fit.table.basis.coordinates(features, fit.table.z)
        lines = z - np.average(z, 1, weights)[:, None]
        line = np.linalg.lstsq((lines * root).T, fitted * root, rcond=None)[0] @ lines
        left, wild = ridge.residual / weights, np.abs(ridge.residual / root).mean()
        wild = WILD * wild / root
        rest = (fitted + left.clip(-wild, wild) - line).std()
        fitted = fitted - line * max(1 - _STEEPEST * rest / (line.std() + 1e-300), 0)
        target = (fitted + left).clip(fitted.min() - wild, fitted.max() + wild)
        before = root * (target - fitted)
        target -= np.average(target, weights=weights)
        size = float(np.sqrt(np.average(target**2, weights=weights)))

        centre, scale = z.mean(axis=1), z.std(axis=1)
        x = inputs(np.vstack([z, fit.table.z[arms]]), centre, scale)
        beside = np.vstack([ridge.values[~parts.free], curves]) * root
        scaled = x, target / size, root / np.sqrt(weights.mean()), beside
        order = fair_order(z, target)
        rows = Examples.of(*scaled, fit.shared(features), len(arms), order)
        saved = float(ridge.cost[own & parts.joint].sum())
        whole = x, target, size, root, beside, before
        return cls(read, centre, scale, *whole, saved, order, rows)

    def left(self, layers: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Give the weighted residuals of the networks' mean, and the slopes' moves."""
        after = self.root * (self.target - self.size * mean_output(layers, self.inputs))
        moved = np.linalg.lstsq(self.beside.T, after, rcond=None)[0]
        return after - moved @ self.beside, moved

    def gain(self, trained: Trained) -> float:
        """Give what a network gains on the terms, whose own cost it saves."""
        after = self.left(trained.layers)[0]
        return self.examples.gain(self.before, after, trained.df) + self.saved

    def promising(self, layers: Sequence[Floats]) -> bool:
        """Test whether rough networks differ from the terms towards the target.

        They may yet fit far worse than the terms (Davidson and MacKinnon 1981).
        """
        step = self.before - self.left(layers)[0]
        spread = np.linalg.norm(step) * self.before.std()
        return bool(step @ self.before > _TOWARDS * spread)

    def first(self) -> tuple[Examples, Floats]:
        """Give enough rows for a rough fit, and the terms' residuals in their units."""
        some = np.arange(min(len(self.target), _ROUGHLY_ON))
        return Examples.of(*self.examples, some), self._unexplained[self.order[some]]

    @property
    def _unexplained(self) -> Floats:
        return self.before / (self.size * np.sqrt(np.mean(self.root**2)))

    def parts(self) -> tuple[Floats, Floats]:
        """Give each feature's part in a few rough networks: whole, and beyond its line.

        A part is the χ² that is lost if the feature takes other rows' values (Breiman
        2001), over the root of the rows' number, with which that of an idle one grows.
        """
        layers = scout(rows := self.first()[0])
        x, count = rows.inputs, rows.n_controls
        fitted, found = mean_output(layers, x), []
        for j in range(1, 1 + count):
            other = x.copy()
            other[[j, j + count]] = np.roll(x[[j, j + count]], len(fitted) // 3, axis=1)
            change = rows.root * (mean_output(layers, other) - fitted)
            step = rows.root * (other[j] - x[j])
            found.append([change @ change, (change @ step) ** 2 / (step @ step + 1e-9)])
        whole, line = np.transpose(found) / (
            2 * np.mean(self._unexplained**2) * rows.shared * len(fitted) ** 0.5
        )
        return whole, whole - line
