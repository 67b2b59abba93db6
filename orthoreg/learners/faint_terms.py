"""Find curves and products that are too faint one by one, and clear as a whole.

A search leaves them all out, and then their sum is a bias. Under one penalty they can
be fitted in part, and balanced.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from orthoreg._typing import Floats
from orthoreg.learners.basis import LINE, Term, TermBasis
from orthoreg.learners.terms import TermFit, descending, line

_LEVEL = 0.05
_CAP = 7.0  # on each χ², so that no few terms pass for many
_WAVES = 4  # of each spline's functions
_JUST, _PER_SEEN = 100.0, 2.0  # a χ², and how much is missed for what is seen below it
_MOST_TERMS, _MOST_VALUES = 1000, 3e7


class Pool(NamedTuple):
    """Terms that would share a penalty, and what tests of them show."""

    terms: list[Term]
    statistics: Floats  # χ²
    overlap: float  # the factor by which their correlations raise the sum's variance

    def is_clear(self, statistics: Floats) -> bool:
        """Test the sum of some `statistics`, by Satterthwaite's approximation."""
        total, count = np.minimum(statistics, _CAP).sum(), len(statistics)
        chance = special.chdtrc(count / self.overlap, total / self.overlap)
        return bool(count > _CAP and chance < _LEVEL)


def with_faint_terms(fit: TermFit) -> tuple[TermFit, float]:
    """Give a fit with the curves and pairs that it clearly lacks, and the χ² it gains.

    The `fit` itself is not changed.
    """
    if fit.ridge.exact:
        return fit, 0.0
    z, new = fit.table.z[: fit.n_columns], fit
    squares = (z @ z.T / z.shape[1]) ** 2
    for find in _curves, _pairs:
        pool = find(new, squares)
        if pool.is_clear(pool.statistics):
            values = new.columns(pool.terms)
            if pool.is_clear(new.ridge.tests(values)):  # now allowing for clusters
                new = new.with_group(pool.terms, values)
    before, after = (x.ridge.loss + x.ridge.cost.sum() for x in (fit, new))
    return new, max(before - after, 0.0)


def unseen(fit: TermFit, basis: TermBasis) -> float:
    """Give the χ² of the terms that fell short of the search's bar.

    The more have only just passed it, the more lie beneath (after Good 1953). Terms in
    the same controls count as one. Those within the controls of a larger term, or of
    the `basis`'s network or surface, are only parts of it.
    """
    read = [line(j) for one in basis.patches.values() for j in one.features]
    ridge, controls = fit.ridge, set(range(fit.n_columns))
    sets: dict[frozenset[int], list[int]] = {}
    for i in np.flatnonzero(ridge.alone).tolist():
        # Curves and products of lines are pooled, so none of them is left out.
        if any(kind != LINE for _, kind, _ in fit.terms[i]):
            own = frozenset(basis.columns(fit.terms[i]) & controls)
            sets.setdefault(own, []).append(i)
    covered, sizes = basis.columns(tuple(read)), []
    for own, terms in sets.items():
        whole = not own <= covered and not any(own < other for other in sets)
        if whole and len(own) > 1:
            values = (ridge.coef / np.sqrt(ridge.shared))[terms] @ ridge.values[terms]
            values -= np.average(values, weights=ridge.curvature)
            sizes.append(values**2 @ ridge.curvature / ridge.noise)
    return _PER_SEEN * float(sizes @ np.exp(-np.square(sizes) / _JUST**2))


def _lacking(fit: TermFit, found: dict[Term, float], overlap: float) -> Pool:
    present = set(fit.terms)
    terms = [x for x in found if x not in present and fit.table.allows(x)]
    if fit.within is not None:  # a term that the effects absorb has no score
        terms = [x for x in terms if found[x] > 1e-6]
    return Pool(terms, np.array([found[x] for x in terms]), max(overlap, 1.0))


def _curves(fit: TermFit, squares: Floats) -> Pool:
    table, left = fit.table, fit.ridge.residual.astype("f4")
    found: dict[Term, float] = {}
    for j in range(fit.n_columns):
        if table.sorted[j].spline is not None:
            values, squared = (x[:_WAVES] for x in table.probes(j))
            each = (values @ left) ** 2 / (squared @ left**2 + 1e-9)
            found |= {((j, k + 1, 0.0),): x for k, x in enumerate(each.tolist())}
    return _lacking(fit, found, float(np.sum(squares**2) / len(squares)))


def _pairs(fit: TermFit, squares: Floats) -> Pool:
    """Test the pairs among as many controls as can be held; those that show most."""
    z, left = fit.table.z[: fit.n_columns].astype("f4"), fit.ridge.residual.astype("f4")
    parts = z * left
    each = (parts @ z.T) ** 2 / (parts**2 @ z.T**2 + 1e-9)
    # Two dummies of one label have no product.
    raised = z - z.min(axis=1, keepdims=True)
    real = np.triu(raised @ raised.T > 0, 1)
    most = int(np.sqrt(2 * min(_MOST_TERMS, _MOST_VALUES / z.shape[1])))
    strength = np.zeros(len(fit.table.z))
    for term, size in zip(fit.terms, fit.ridge.strength, strict=True):
        strength[[atom[0] for atom in term]] += size
    some = np.sort(descending(strength[: len(z)])[:most])
    found: dict[Term, float] = {
        (line(i), line(j)): float(each[i, j]) for i in some for j in some if real[i, j]
    }
    return _lacking(fit, found, float(squares[some][:, some].sum() / len(some)) ** 2)
