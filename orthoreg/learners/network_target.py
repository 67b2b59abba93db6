"""What a network is to fit in place of some terms, and how well it does so."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.learners.evidence import FIXED, WILD
from orthoreg.learners.network import inputs, mean_output
from orthoreg.learners.network_training import Examples, Trained, scout
from orthoreg.learners.surface_search import fair_order
from orthoreg.learners.terms import TermFit

_STEEPEST = 2.0  # a line's spread over that of all else, which it would hide
_TOWARDS = 1.7  # a t statistic
_PER_DF = 1.4  # the χ² that training fits to normal noise
_NORMAL_TAILS = 3.5  # a kurtosis that normal noise seldom passes
_PER_T = 5.0  # a gain over its squared t statistic, which for a curve is four


@dataclass(frozen=True)
class NetworkTarget:
    """The residuals of a fit, with a part of it put back. Rows are weighed by `root`.

    The slopes of the treatments and the arms are fitted again `beside` a network, since
    they have taken up some of what the terms missed.
    """

    centre: Floats  # of the features
    scale: Floats
    inputs: Floats
    target: Floats
    size: float  # its spread
    root: Floats
    beside: Floats
    before: Floats  # the weighted residuals of the terms
    examples: Examples

    @classmethod
    def of(
        cls, fit: TermFit, features: Ints, arms: Ints, fitted: Floats
    ) -> "NetworkTarget":
        """Put back a `fitted` part, for a network in some `features` and `arms`."""
        ridge, weights = fit.ridge, fit.ridge.curvature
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
        beside = ridge.values[ridge.group == FIXED] * root
        parts = x, target / size, root / np.sqrt(weights.mean()), beside
        order = fair_order(z, target)
        rows = Examples.of(*parts, fit.shared(features), len(arms), order)
        return cls(centre, scale, x, target, size, root, beside, before, rows)

    def left(self, layers: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Give the weighted residuals of the networks' mean, and the slopes' moves."""
        after = self.root * (self.target - self.size * mean_output(layers, self.inputs))
        moved = np.linalg.lstsq(self.beside.T, after, rcond=None)[0]
        return after - moved @ self.beside, moved

    def gain(self, trained: Trained) -> float | None:
        """Give the χ² that a network surely gains beyond its cost, if it fits better.

        Training seeks out wild rows, such as the largest fortunes in a survey. So a
        weight costs more where the noise has long tails, and a gain counts for less if
        it lies in few rows.
        """
        before, after = self.before**2, self.left(trained.layers)[0] ** 2 + 1e-100
        gains = (before - after) / (self.examples.shared * np.mean(before + after) / 2)
        total, error = gains.sum(), np.linalg.norm(gains)
        if total <= 0:
            return None
        tails = max(np.mean((after / after.mean()) ** 2) / _NORMAL_TAILS, 1) ** 0.5
        sure = min(total - error, _PER_T * (total / error) ** 2)
        return float(sure - _PER_DF * tails * trained.df)

    def promising(self, layers: Sequence[Floats]) -> bool:
        """Test whether rough networks differ from the terms towards the target.

        They may yet fit far worse than the terms (Davidson and MacKinnon 1981).
        """
        step = self.before - self.left(layers)[0]
        spread = np.linalg.norm(step) * self.before.std()
        return bool(step @ self.before > _TOWARDS * spread)

    def parts(self) -> tuple[Floats, Floats]:
        """Give each feature's part in a few rough networks: whole, and beyond its line.

        A part is the χ² that is lost if the feature takes other rows' values (Breiman
        2001), over the root of the rows' number, with which that of an idle one grows.
        """
        layers, rows = scout(self.examples)
        x, count = rows.inputs, len(self.centre)
        fitted, found = mean_output(layers, x), []
        for j in range(1, 1 + count):
            other = x.copy()
            other[[j, j + count]] = np.roll(x[[j, j + count]], len(fitted) // 3, axis=1)
            change = rows.root * (mean_output(layers, other) - fitted)
            step = rows.root * (other[j] - x[j])
            found.append([change @ change, (change @ step) ** 2 / (step @ step + 1e-9)])
        noise = np.mean(self.before**2) / np.mean((self.size * self.root) ** 2)
        whole, line = np.transpose(found) / (
            2 * noise * rows.shared * len(fitted) ** 0.5
        )
        return whole, whole - line
