"""What part each feature has in a fit's terms."""

from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.evidence import FIXED
from orthoreg.learners.terms import TermFit


@dataclass(frozen=True)
class TermParts:
    """A fit's terms, with any fixed effects put back, and the features of each."""

    fit: TermFit
    values: Floats
    holds: Bools  # (features, terms)
    graded: Ints  # controls of more than two values, among which a border can slant
    lines: Bools
    joint: Bools  # terms in several graded controls, but for products of their lines
    free: Bools  # those that have a penalty

    @classmethod
    def of(cls, fit: TermFit) -> "TermParts":
        """Read the terms of a `fit`."""
        basis = fit.table.basis
        columns = list(map(basis.columns, fit.terms))
        holds = np.array([[j in x for x in columns] for j in range(fit.n_features)])
        graded = np.flatnonzero([x is not None for x in basis.splines[: fit.n_columns]])
        lines = np.array([x in fit.lines for x in fit.terms])
        plain = np.array([all((atom,) in fit.lines for atom in x) for x in fit.terms])
        joint = (holds[graded].sum(axis=0) > 1) & ~plain
        free = fit.ridge.group != FIXED
        return cls(fit, fit.raw(), holds, graded, lines, joint, free)

    @property
    def nobs(self) -> int:
        """The number of rows."""
        return self.values.shape[1]

    def can_slant(self, features: Ints) -> bool:
        """Tell whether two or more of some controls are graded."""
        return bool(np.isin(features, self.graded).sum() > 1)

    def sizes(self, sets: Bools) -> Floats:
        """Give the χ² of the sum of each of some `sets` of the terms."""
        ridge = self.fit.ridge
        return self.squares(sets * ridge.coef / np.sqrt(ridge.shared)) / ridge.noise

    def squares(self, coef: Floats) -> Floats:
        """Give the weighted squares about its mean, of each row of `coef` × terms."""
        sums, weights = coef @ self.values, self.fit.ridge.curvature
        sums -= np.average(sums, 1, weights)[:, None]
        return sums**2 @ weights
