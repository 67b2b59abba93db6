"""The doubly robust score (Robins, Rotnitzky and Zhao 1994; Chernozhukov et al. 2018).

With m_a(x) the propensity of arm a, μ_a(x) its mean outcome and r = Y − μ_A(X), the
effect of arm a against the reference is the sum of three weighted means:

    μ_a − μ_0   with the weight   t
    r                             1[A = a] q / m_a
    −r                            1[A = 0] q / m_0

For the average effect t = q = 1; on the treated, t = 1[A = a] and q = m_a. Dividing
each mean by its own weights normalises them (Hájek). With modifiers h(x), each mean is
a regression on h (Semenova and Chernozhukov 2021).

With an instrument, whose values are then the arms, that sum for Y over the same sum for
the treatment D is the local effect (Tan 2006; Frölich 2007).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.inference.score import Score


@dataclass(frozen=True)
class DoublyRobust:
    """The score's options. Its columns are made by `Interactive._score_rows`."""

    arms: Ints  # per effect, the arm that it compares with the reference
    on_treated: bool
    normalize: bool

    def scores(self, columns: Mapping[str, Floats]) -> Iterator[Score]:
        """Yield the three means of each arm; b is of Y, and a is of D."""
        mu, r = columns["means"], columns["residuals"]  # of Y and, if it is learnt, D
        local = r.shape[1] > 1
        for arm in np.unique(self.arms):
            at = np.flatnonzero(self.arms == arm)
            h, gap = columns["basis"][:, at], mu[..., arm] - mu[..., 0]
            t, *inverses = self.inverse_propensities(columns, arm)
            uptake = t * gap[:, 1] if local else t
            yield Score(a=uptake, b=t * gap[:, 0], h=h, norm=t, effects=at)

            for sign, own, inverse in zip((1, -1), (arm, 0), inverses, strict=True):
                riesz = sign * (columns["arm"] == own) * inverse
                yield Score(
                    a=riesz * r[:, 1] if local else 0.0,
                    b=riesz * r[:, 0],
                    h=h,
                    riesz=riesz,
                    residual=r[:, 0],
                    norm=abs(riesz) if self.normalize else t * _compared(columns),
                    potential=inverse,
                    effects=at,
                )

    def inverse_propensities(self, columns: Mapping[str, Floats], arm: int) -> Floats:
        """Give t, q / m_a and q / m_0 as rows, whatever arm each observation is in."""
        m = columns["propensity"]
        ones = np.ones(len(m))
        t, q = (columns["arm"] == arm, m[:, arm]) if self.on_treated else (ones, ones)
        found = np.array([t, q / m[:, arm], q / m[:, 0]]) * columns["kept"]
        found[1:] *= _compared(columns)
        return found

    def weights(self, columns: Mapping[str, Floats], arm: int) -> Floats:
        """Give the weights of the rows in the arm, and of those in the reference."""
        observed = columns["arm"] == np.array([[arm], [0]])
        return self.inverse_propensities(columns, arm)[1:] * observed


def _compared(columns: Mapping[str, Floats]) -> Floats | float:
    """Give 0 for the rows of a block that lacks an arm; see `blocks`."""
    return columns.get("compared", 1.0)
