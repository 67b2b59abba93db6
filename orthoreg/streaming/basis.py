"""Features of the controls."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.saved import record
from orthoreg.streaming.batch import padded

# Groups of features that share a penalty. Each control's steps are a further one.
CONSTANT, LINEAR, PRODUCTS, WAVES, STEPS = range(5)
_FAR = 1e15  # its square is finite in single precision
_CLIP = 10.0  # standard deviations; only the linear features extrapolate


@record("stream_basis")
@dataclass(frozen=True)
class Basis:
    """A constant, steps, products, waves and, last, the controls themselves.

    With z the standardised controls, a step is tanh((z_j − knot) / width) and a
    product is z_i·z_j, z_i·z_j·z_k or z_i times a step. A wave is cos(frequency′v +
    phase), where v_j is z_j or, if that has a long tail, the sum of its steps.
    """

    center: Floats
    scale: Floats
    linear: Ints  # the controls that have varied so far
    curved: Ints  # the controls in nonlinear features; indices below are into these
    stepped: Ints
    knots: Floats
    widths: Floats
    products: Ints  # (3, products), into (z, steps); −1 stands for no third factor
    warp: Floats  # gives v from (z, steps)
    frequencies: Floats  # (waves, curved)
    phases: Floats

    @cached_property
    def groups(self) -> Ints:
        """Each feature's group."""
        sizes = [self.products.shape[1], len(self.phases), len(self.linear)]
        rest = np.repeat([PRODUCTS, WAVES, LINEAR], sizes)
        return np.concatenate([[CONSTANT], STEPS + self.stepped, rest]).astype(int)

    def standardise(self, controls: Floats, columns: Ints) -> Floats:
        """Give some controls in standard units, one control to a row."""
        shifted = controls.T[columns] - self.center[columns, None]
        return shifted / self.scale[columns, None]

    def curves(self, controls: Floats) -> tuple[Floats, Floats]:
        """Give z and the steps."""
        z = self.standardise(controls, self.curved).clip(-_FAR, _FAR).astype(np.float32)
        steps = z[self.stepped]
        steps -= self.knots[:, None]
        steps /= self.widths[:, None]
        return z.clip(-_CLIP, _CLIP), np.tanh(steps, out=steps)

    def expand(self, controls: Floats) -> Floats:
        """Give the features, one feature to a row.

        They are in single precision, where cos and tanh are ten times faster. Sums
        of their products need double.
        """
        z, steps = self.curves(controls)
        ends = np.cumsum([1, len(steps), self.products.shape[1], len(self.phases)])
        features = np.empty((ends[-1] + len(self.linear), len(controls)), np.float32)
        one, stepped, products, waves, linear = np.split(features, ends)
        one[:], stepped[:] = 1, steps
        factors = np.vstack([z, steps, one])
        np.multiply(factors[self.products[0]], factors[self.products[1]], out=products)
        products *= factors[self.products[2]]
        np.matmul(self.frequencies, self.warp @ factors[:-1], out=waves)
        waves += self.phases[:, None]
        np.cos(waves, out=waves)
        linear[:] = self.standardise(controls, self.linear).clip(-_FAR, _FAR)
        return features

    def unseen(self, controls: Floats) -> Bools:
        """Mark the entries in which a control that was constant so far is not."""
        width = controls.shape[1]
        idle = np.setdiff1d(np.arange(width), self.linear)
        marks = np.zeros(controls.shape, dtype=bool)
        marks[:, idle] = controls[:, idle] != padded(self.center, width)[idle]
        return marks

    def widened(self, controls: Floats) -> "Basis":
        """Append the controls that vary here for the first time, as late levels do."""
        width = controls.shape[1]
        if width == len(self.linear):
            return self
        new = np.flatnonzero(self.unseen(controls).any(axis=0))
        center, scale = padded(self.center, width), padded(self.scale, width, 1).copy()
        scale[new] = np.abs(controls[:, new] - center[new]).max(axis=0)
        linear = np.concatenate([self.linear, new])
        return replace(self, center=center, scale=scale, linear=linear)


def linear_basis(controls: Floats) -> Basis:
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
    none, empty = np.zeros(0, dtype=int), np.zeros(0, dtype=np.float32)
    return Basis(
        center=center,
        scale=scale,
        linear=np.flatnonzero(varies),
        curved=none,
        stepped=none,
        knots=empty,
        widths=empty,
        products=none.reshape(3, 0),
        warp=empty.reshape(0, 0),
        frequencies=empty.reshape(0, 0),
        phases=empty,
    )
