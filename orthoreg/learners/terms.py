"""A regression on named terms, whose cuts and linear indices can be moved."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace

import numpy as np
from scipy import special

from orthoreg._typing import Floats, Ints
from orthoreg.learners.basis import (
    ABOVE,
    BELOW,
    LINE,
    Atom,
    Term,
    TermBasis,
    evaluate,
    first_argmax,
)
from orthoreg.learners.evidence import FIXED, LINEAR, GroupRidge
from orthoreg.learners.search_rows import SearchRows

_MAX_INDICES = 6
_STRONG = 9  # a squared t statistic


def bonferroni(tests: int) -> float:
    """Give the χ² statistic that the best of so many null tests seldom passes."""
    return float(special.chdtri(1, 0.1 / tests))


def line(feature: int) -> Atom:
    """Name a feature as it is."""
    return int(feature), LINE, 0.0


def times(parent: Term, atom: Atom) -> Term:
    """Multiply a term by one more function."""
    return tuple(sorted((*parent, atom)))


def descending(values: Floats) -> Ints:
    """Rank values, so that rounding does not decide between equal ones."""
    return np.argsort(-values.round(2), axis=None, kind="stable")


def _with_cut(term: Term, feature: int, old: float, new: float) -> Term:
    return tuple(
        (j, kind, new if (j, cut) == (feature, old) and kind < LINE else cut)
        for j, kind, cut in term
    )


class TermFit:
    """Terms that the `ridge` holds after its own columns; at first, every line.

    With fixed effects, `within` gives a basis's terms net of them.
    """

    def __init__(
        self,
        table: SearchRows,
        ridge: GroupRidge,
        within: Callable[[TermBasis], Floats] | None,
    ) -> None:
        self.table, self.ridge, self.within = table, ridge, within
        self.n_given = len(ridge.coef)
        self.terms: list[Term] = [()] * self.n_given
        self.n_features = table.basis.indices.shape[1]
        # The controls come first, then any earlier predictions, then the arms.
        self.n_columns = len(table.basis.features.owners)
        self.n_controls = len(table.basis.features.scale)
        self.lines: list[Term] = [(line(j),) for j in range(self.n_features)]
        self._add([(), *self.lines[self.n_controls :]], FIXED)
        self._add(self.lines[: self.n_columns], LINEAR)

    def strong(self) -> list[Term]:
        """List the terms that clearly matter, the strongest first."""
        strength = self.ridge.strength
        ranked = (i for i in descending(strength) if strength[i] > _STRONG)
        return [self.terms[i] for i in ranked if self.terms[i]]

    def copy(self) -> "TermFit":
        """Give the fit as it stands, which further terms will not change."""
        fit = copy(self)
        fit.terms, fit.ridge = list(self.terms), self.ridge.copy()
        return fit

    def with_group(self, terms: Sequence[Term], values: Floats) -> "TermFit":
        """Give a new fit that also has some terms, under one penalty."""
        fit = self.copy()
        fit._add(terms, fit.ridge.next_group, values=values)
        fit._fit()
        return fit

    @property
    def basis(self) -> TermBasis:
        """The basis of its terms."""
        return replace(self.table.basis, terms=tuple(self.terms[self.n_given :]))

    def raw(self) -> Floats:
        """Give the terms' values, with any fixed effects put back."""
        return self.ridge.values if self.within is None else self.table.at(self.terms)

    def shared(self, features: Iterable[int]) -> float:
        """Give how many rows tell as much of some features as an independent one."""
        tests = (self.table.dictionary(j)[0] for j in features)
        return max(map(self.ridge.design_effect, tests))

    def alike(self, features: Ints, sizes: Floats) -> Ints:
        """Drop those features whose rows tell far less than the larger ones' do.

        A fit in several features is judged as if all were like the least telling one.
        """
        if not self.ridge.sharing.correlations.any() or not len(features):
            return features
        each = np.array([self.shared([j]) for j in features])
        usual = np.exp(np.average(np.log(each), weights=sizes[features] + 1e-9))
        return features[each <= 2 * usual]

    def columns(self, terms: Sequence[Term]) -> Floats:
        """Give some terms' values, net of any fixed effects."""
        if self.within is None or not terms:
            return self.table.at(terms)
        return self.within(replace(self.table.basis, terms=tuple(terms)))

    def _add(
        self,
        terms: Sequence[Term],
        group: Ints | int,
        size: Floats | float = 1.0,
        values: Floats | None = None,
    ) -> None:
        self.terms += terms
        self.ridge.add(self.columns(terms) if values is None else values, group, size)

    def _fit(self) -> None:
        ridge = self.ridge
        self.terms = [self.terms[i] for i in ridge.fit()]
        strong = (ridge.group == LINEAR) & (
            ridge.strength > bonferroni(self.n_features)
        )
        ridge.group[strong] = ridge.next_group + np.arange(strong.sum())

    def _move_cuts(self) -> None:
        cuts = {(a[0], a[2]) for term in self.strong() for a in term if a[1] < LINE}
        if sum(self._move_cut(j, cut) for j, cut in sorted(cuts)):
            self._fit()

    def _move_cut(self, j: int, cut: float) -> bool:
        """Move a cut to its best place nearby, given the coefficients."""
        ridge, table, one = self.ridge, self.table, self.table.sorted[j]
        steps = {(j, ABOVE, cut), (j, BELOW, cut)}
        own = [i for i, term in enumerate(self.terms) if not steps.isdisjoint(term)]

        def terms(new: float) -> list[Term]:
            return [_with_cut(self.terms[i], j, cut, new) for i in own]

        here, reach = int(one.cuts.searchsorted(cut)), len(one.cuts) // 40 + 1
        near = slice(max(here - reach, 0), here + reach + 1)
        ends = one.ends[near]
        rows = one.order[ends[0] : ends[-1] + 1]
        z, splines = table.z[:, rows], table.basis.splines
        above, below = (evaluate(terms(x), z, splines, {}) for x in (-np.inf, np.inf))
        jump, side = ridge.coef[own] @ (above - below), np.sign(z[j] - cut)
        # Each row's loss below the cut, less its loss above it.
        loss = jump * (2 * ridge.residual[rows] + side * jump * ridge.curvature[rows])
        total = loss.cumsum()[ends - ends[0]]
        now = total[min(here - near.start, len(total) - 1)]
        if now - total.min() <= 3 * ridge.noise * ridge.shared[own].max():
            return False
        moved = terms(float(one.cuts[near][first_argmax(-total)]))
        for i, term in zip(own, moved, strict=True):
            self.terms[i] = term
        ridge.put(np.array(own), self.columns(moved))
        return True

    def _directions(self) -> list[Floats]:
        """Give the linear part, and the principal Hessian directions (Li 1992)."""
        z, ridge = self.table.z[: self.n_features].clip(-4, 4), self.ridge
        found = [np.zeros(len(z))]
        for i in np.flatnonzero(ridge.strength > 6):
            if self.terms[i] in self.lines:
                found[0][self.terms[i][0][0]] = ridge.coef[i]
        parts = z * ridge.residual
        statistics = parts @ z.T / np.sqrt(parts**2 @ z.T**2 + 1e-9)
        shared = ridge.sharing.of_values(z)
        statistics /= np.sqrt(np.minimum.outer(shared, shared))
        values, vectors = np.linalg.eigh(statistics * (np.abs(statistics) > 2.5))
        for i in descending(np.abs(values))[:4]:
            if abs(values[i]) > 4 + np.sqrt(len(z)):
                size = np.abs(vectors[:, i])
                found.append(vectors[:, i] * (size > 0.25 * size.max()))
        return found

    def _add_indices(self, directions: list[Floats]) -> None:
        """Make a feature of each direction that is new, and is not just one control."""
        for direction in directions:
            direction[self.n_columns :] = direction[list(self.table.apart)] = 0.0
            known = self.table.z[self.n_features :]
            if np.count_nonzero(direction) > 1 and len(known) < _MAX_INDICES:
                z = direction @ self.table.z[: self.n_features]
                if z.std() > 1e-6 and (abs(known @ z) < 0.95 * len(z) * z.std()).all():
                    sign = np.sign(direction[direction != 0][0])
                    self.table = self.table.with_index(sign * direction / z.std())

    def _turn_indices(self) -> bool:
        """Take a Gauss-Newton step in each index's direction, if it clearly gains."""
        ridge, turned, p = self.ridge, False, self.n_features
        if self.within is not None:  # the step's columns could not be demeaned
            return False
        for j in sorted({a[0] for term in self.strong() for a in term if a[0] >= p}):
            own = [i for i, t in enumerate(self.terms) if any(a[0] == j for a in t)]
            terms = [self.terms[i] for i in own]
            slope = self.table.slope(terms, ridge.coef[own], j)
            values = self.table.z[: self.n_columns] * (slope - slope.mean())
            direction = self.table.basis.indices[j - p]
            used = direction[: self.n_columns] != 0
            free = np.flatnonzero(used | (ridge.tests(values) > 8))
            free = np.setdiff1d(free, list(self.table.apart))
            gram, score = ridge.beyond(values[free])[1], values[free] @ ridge.residual
            noise = ridge.noise * ridge.sharing.of_values(values[free])
            step = np.linalg.solve(gram + 20 * np.diag(noise), score)
            if step @ (score / noise) > len(free) + 6:
                direction = direction + np.bincount(free, step, p)
                self.table = self.table.with_index(direction, j)
                ridge.put(np.array(own), self.table.at(terms))
                self._fit()
                turned = True
        return turned
