"""The doubly robust score (Robins, Rotnitzky and Zhao 1994; Chernozhukov et al. 2018).

With m_a(x) the propensity of arm a, μ_a(x) its mean outcome and r = Y − μ_A(X), the
effect of arm a against the reference is the sum of three weighted means:

    μ_a − μ_0   with the weight   t
    r                             1[A = a] q / m_a
    −r                            1[A = 0] q / m_0

and an arm's own mean is that of μ_a and the second. The estimand weights the rows by
q(x), and t is q plus what makes up for an error in the propensities:

    ate       q = 1                 t = 1
    att       q = m_a               t = 1[A = a]
    atu       q = m_0               t = 1[A = 0]
    overlap   q = 1 / Σ (1 / m_j)   t = (q / m_A)², or q if m is known

With two arms the last q is m(1 − m) (Li, Morgan and Zaslavsky 2018; Li and Li 2019).
Dividing each mean by its own weights normalises them (Hájek). With modifiers h(x), each
mean is a regression on h (Semenova and Chernozhukov 2021).

With an instrument, whose values are then the arms, that sum for Y over the same sum for
the treatment D is the local effect (Tan 2006; Frölich 2007).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.inference.score import Score

_SIGNS = 1, -1


class Target(NamedTuple):
    """An arm's mean, or its difference from the reference's, along some modifiers."""

    arms: tuple[int, ...]  # the arm, and then any that is subtracted
    treated: int  # the arm whose rows "att" is about
    columns: Ints  # of the basis
    effects: Ints  # where its coefficients are among the estimates


def differences(arms: Ints) -> tuple[Target, ...]:
    """List the effects, given the arm that each compares with the reference."""
    each = {arm: np.flatnonzero(arms == arm) for arm in np.unique(arms).tolist()}
    return tuple(Target((arm, 0), arm, at, at) for arm, at in each.items())


def population(estimand: str, m: Floats, treated: int | None = None) -> Floats:
    """Give q. Without one `treated` arm, "att" is about them all."""
    if estimand == "att":
        return 1 - m[:, 0] if treated is None else m[:, treated]
    if estimand == "overlap":
        return 1 / (1 / m).sum(axis=1)
    return m[:, 0] if estimand == "atu" else np.broadcast_to(1.0, len(m))


@dataclass(frozen=True)
class DoublyRobust:
    """The score's options. Its columns are made by `ArmNuisances._score_rows`."""

    targets: tuple[Target, ...]
    estimand: str
    normalize: bool
    known: bool  # the propensities are the design's

    @property
    def loadings(self) -> Floats:
        """The sign of each arm's mean in each estimate, (arms, estimates)."""
        arms = 1 + max(max(one.arms) for one in self.targets)
        found = np.zeros((arms, sum(len(one.effects) for one in self.targets)))
        for one in self.targets:
            for sign, arm in zip(_SIGNS, one.arms, strict=False):
                found[arm, one.effects] = sign
        return found

    def scores(self, columns: Mapping[str, Floats]) -> Iterator[Score]:
        """Yield the weighted means of each target; b is of Y, and a is of D."""
        mu, r = columns["means"], columns["residuals"]  # of Y and, if it is learnt, D
        local, basis = r.shape[1] > 1, columns["basis"]
        for arms, treated, own, at in self.targets:
            h = basis if len(own) == basis.shape[1] else basis[:, own]
            gap = mu[..., arms[0]] - mu[..., 0] if arms[1:] else mu[..., arms[0]]
            t, *inverses = self._inverse_propensities(columns, treated, arms)
            uptake = t * gap[:, 1] if local else t
            yield Score(a=uptake, b=t * gap[:, 0], h=h, norm=t, effects=at)

            for sign, arm, inverse in zip(_SIGNS, arms, inverses, strict=False):
                weight = (columns["arm"] == arm) * inverse
                riesz = weight if sign > 0 else -weight
                yield Score(
                    a=riesz * r[:, 1] if local else 0.0,
                    b=riesz * r[:, 0],
                    h=h,
                    riesz=riesz,
                    residual=r[:, 0],
                    norm=weight if self.normalize else t * columns.get("compared", 1.0),
                    potential=inverse,
                    effects=at,
                )

    def weights(self, columns: Mapping[str, Floats], arm: int) -> Floats:
        """Give the weights of the rows in the arm, and of those in the reference."""
        observed = columns["arm"] == np.array([[arm], [0]])
        return observed * self._inverse_propensities(columns, arm, (arm, 0))[1:]

    def _inverse_propensities(
        self, columns: Mapping[str, Floats], treated: int, arms: tuple[int, ...]
    ) -> list[Floats]:
        """Give t, and q / m for some arms, whatever arm each observation is in."""
        m, own, kept = columns["propensity"], columns["arm"], columns["kept"]
        t = q = population(self.estimand, m, treated)
        member = {"att": treated, "atu": 0}.get(self.estimand)
        if member is not None:
            t = 1.0 * (own == member)
        elif self.estimand == "overlap" and not self.known:
            t = (q / m[np.arange(len(m)), own]) ** 2
        ones = np.broadcast_to(1.0, len(m))
        inverses = [ones if arm == member else q / m[:, arm] for arm in arms]
        if "compared" in columns:  # a block that lacks an arm; see `blocks`
            inverses = [x * columns["compared"] for x in inverses]
            t = t * columns["compared"] if self.estimand == "overlap" else t
        return [x if kept.all() else x * kept for x in (t, *inverses)]
