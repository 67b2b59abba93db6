"""Combinations of the targets that are safer to learn than the targets themselves.

The slope in price * year rests on a small contrast between two nearly equal columns.
Learnt apart, their errors would swamp it. So the learners get the contrast.
"""

from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.design import Names
from orthoreg.learners.covariances import FoldCovariances, regress

# Residual correlations whose least eigenvalue is above this are left alone.
_WELL_SEPARATED = 0.4


@dataclass(frozen=True)
class Contrasts:
    """The learners fit ``mix @ (targets - offset @ controls)``."""

    offset: Floats  # (t, p); zero but for the modifiers
    mix: Floats  # (t, t); it keeps the roles apart
    unmix: Floats
    variance: Floats  # of each target, less its offset
    n_treatments: int

    @property
    def trivial(self) -> bool:
        """Whether the learners fit the targets as they are."""
        return not self.offset.any() and (self.mix == np.eye(len(self.mix))).all()


def modifier_columns(names: Names) -> Ints:
    """Give the positions of the controls that a treatment is multiplied by."""
    spans = [range(t.start, t.stop) for t in names.control_terms if t.modifier]
    return np.array([j for span in spans for j in span], dtype=int)


def choose(
    whole: FoldCovariances, names: Names, left: Floats, modifiers: Ints, raw: Bools
) -> Contrasts:
    """Take the modifiers out of the targets, and decorrelate what the controls leave.

    `left` is the residual covariance of the standardised targets. Those marked `raw`
    stay as they are, as a classifier needs.
    """
    t, k = len(names.targets), len(names.treatments)
    scale, inverse = whole.scale[0, -t:], whole.inverse[0]
    offset, variance = np.zeros((t, len(inverse) - t)), scale**2
    if len(modifiers):
        # Otherwise a treatment's origin would set how much of them is to be learnt.
        beyond, coef = regress(whole, modifiers, t)
        offset[:, modifiers] = coef * np.outer(scale * ~raw, inverse[modifiers])
        variance = variance * np.diag(beyond)
    mix, unmix = np.eye(t), np.eye(t)
    # The dummies of one categorical treatment share no large part to cancel.
    roles = (
        [slice(1 + k, t)] if all(names.discrete) else [slice(1, 1 + k), slice(1 + k, t)]
    )
    for role in roles:
        if role.stop - role.start < 2 or raw[role].any():
            continue
        size = np.sqrt(np.diag(left)[role])
        values, vectors = np.linalg.eigh(left[role, role] / np.outer(size, size))
        if values[0] < _WELL_SEPARATED:
            # The symmetric root does not depend on the order of the columns.
            units, roots = size * scale[role], np.sqrt(np.maximum(values, 1e-14))
            mix[role, role] = (vectors / roots) @ vectors.T / units
            unmix[role, role] = units[:, None] * (vectors * roots) @ vectors.T
    return Contrasts(offset, mix, unmix, variance, k)
