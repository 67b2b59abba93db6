"""A stream's features: the default learner's terms, and a line in every control."""

from dataclasses import dataclass, replace

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.base import Block
from orthoreg.learners.basis import TermBasis
from orthoreg.learners.evidence import FIXED, LINEAR
from orthoreg.saved import record
from orthoreg.streaming.batch import padded
from orthoreg.streaming.waves import steps_and_waves

_FAR = 1e15  # its square is finite in single precision


@record("stream_basis")
@dataclass(frozen=True)
class StreamBasis:
    """A constant, the nonlinear terms and, last, the standardised controls.

    Only the lines extrapolate, and a control that first varies late adds one at the
    end. In g, the features of a group share a penalty, which is divided by each one's
    squared size.
    """

    center: Floats
    scale: Floats
    linear: Ints  # the controls that have varied so far
    groups: Ints
    sizes: Floats  # prior standard deviations within the groups
    terms: TermBasis | None = None
    waves: dict[str, np.ndarray] | None = None  # in the terms' place; see `waves`

    def __len__(self) -> int:
        return len(self.groups)

    def standardise(self, controls: Floats, columns: Ints) -> Floats:
        """Give some controls in standard units, one control to a row."""
        shifted = controls.T[columns] - self.center[columns, None]
        return shifted / self.scale[columns, None]

    def expand(self, controls: Floats) -> Floats:
        """Give the features, one feature to a row.

        They are in single precision, for speed. Sums of their products need double.
        """
        features = np.empty((len(self), len(controls)), np.float32)
        one, curves, lines = np.split(features, [1, len(self) - len(self.linear)])
        one[:] = 1
        if self.terms is not None:
            self.terms.at(self.terms.read(Block.of(controls)), out=curves)
        elif self.waves is not None:
            z = self.standardise(controls, self.waves["curved"])
            curves[:] = steps_and_waves(z, self.waves)
        lines[:] = self.standardise(controls, self.linear).clip(-_FAR, _FAR)
        return features

    def with_terms(
        self, terms: TermBasis, groups: Ints, sizes: Floats
    ) -> "StreamBasis":
        """Add nonlinear terms to a basis of lines."""
        return replace(
            self,
            terms=terms,
            groups=np.insert(self.groups, 1, groups),
            sizes=np.insert(self.sizes, 1, sizes),
        )

    def unseen(self, controls: Floats) -> Bools:
        """Mark the entries in which a control that was constant so far is not."""
        width = controls.shape[1]
        idle = np.setdiff1d(np.arange(width), self.linear)
        marks = np.zeros(controls.shape, dtype=bool)
        marks[:, idle] = controls[:, idle] != padded(self.center, width)[idle]
        return marks

    def widened(self, controls: Floats) -> "StreamBasis":
        """Append the controls that vary here for the first time, as late levels do."""
        width = controls.shape[1]
        if width == len(self.linear):
            return self
        new = np.flatnonzero(self.unseen(controls).any(axis=0))
        center, scale = padded(self.center, width), padded(self.scale, width, 1)
        scale[new] = np.abs(controls[:, new] - center[new]).max(axis=0)
        return replace(
            self,
            center=center,
            scale=scale,
            linear=np.concatenate([self.linear, new]),
            groups=padded(self.groups, len(self) + len(new), LINEAR),
            sizes=padded(self.sizes, len(self) + len(new), 1),
        )


def linear_basis(controls: Floats) -> StreamBasis:
    """Give the basis of a constant and the standardised controls."""
    low, high = controls.min(axis=0), controls.max(axis=0)
    varies = low < high
    # Dummies are not centred, so a level that a fit has not seen is a column of zeros.
    dummy = ((controls == low) | (controls == high)).all(axis=0)
    center, scale = low.copy(), np.where(varies, high - low, 1.0)
    # Winsorised, or one wild value would squeeze all the others into a point.
    numeric = controls[:, ~dummy]
    if numeric.size:
        numeric = numeric.clip(*np.quantile(numeric, [0.001, 0.999], axis=0))
        center[~dummy] = numeric.mean(axis=0)
        scale[~dummy] = np.where(
            np.ptp(numeric, axis=0) > 0, numeric.std(axis=0), scale[~dummy]
        )
    groups = np.repeat([FIXED, LINEAR], [1, varies.sum()])
    sizes = np.ones(len(groups))
    return StreamBasis(center, scale, np.flatnonzero(varies), groups, sizes)
