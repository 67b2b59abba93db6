"""Grow a regression on splines, steps and products, as far as score tests ask.

Products are found as in MARS (Friedman 1991): a term of the model, times a function of
one more feature. Splines may also run along a few linear indices, as in projection
pursuit. A term gets a penalty of its own only after a test near the Bonferroni level,
so that choosing the terms once for all folds fits next to no noise.
"""

from dataclasses import replace
from itertools import combinations, combinations_with_replacement

import numpy as np
from scipy import special

from orthoreg._typing import Floats
from orthoreg.learners.basis import ABOVE, BELOW, LINE, Term
from orthoreg.learners.curves import CurveFit
from orthoreg.learners.evidence import LINEAR, quick_tests
from orthoreg.learners.screening import (
    IN_PAIRS,
    curve_statistics,
    pair_chances,
    triple_statistics,
)
from orthoreg.learners.terms import TermFit, bonferroni, descending, line, times

_ROUNDS = 8
_MAX_TERMS = 600
_MAX_PARENTS = 80
_LINKED, _BENDS = 3, 20.0  # features, too many for a grid; and a χ² statistic
_NEXT_TO_NOTHING = 1e-7  # of the first error, as a large slope swells the variance
_TRENDS = 0.6  # at most, the level of all their tests together
_PROPOSALS = 20  # pairs of a parent and a feature that are tried in a round


class Growth(CurveFit):
    """The search for one target's terms."""

    def grow(
        self,
        other: "Growth | None",
        enough: float = 0.0,
        grids: bool = True,
        least: float = 0.0,
    ) -> None:
        """Add curves, then steps and products, until a round gains not `enough` χ².

        It starts from the terms of an `other` target, since bias comes from what both
        depend on (double selection: Belloni, Chernozhukov and Hansen 2014). The fit
        counts as exact once it leaves under the `least` share of the first error.
        """
        if other is not None:
            self.table, old, lines = other.table, other.ridge, set(self.terms)
            new = [i for i, term in enumerate(other.terms) if term not in lines]
            allows = replace(self.table, alone=False).allows
            new = [i for i in new if allows(other.terms[i])]
            terms = [other.terms[i] for i in new]
            self._add(terms, old.group[new], old.size[new], old.values[new])
        self._fit()
        self.ridge.negligible = max(least, _NEXT_TO_NOTHING) * self.ridge.noise
        self._add_curves()
        self._add_trends()
        directions = self._directions()
        tried: dict[tuple[int, ...], int] = {}
        self._add_pairs()
        for step in range(_ROUNDS):
            if self.ridge.exact:
                break
            before, loss = set(self.terms), self.ridge.loss
            if grids:
                self._add_grids(tried)
            self._add_steps()
            if step == 0:
                self._add_link()
            self._add_products()
            self._add_scaled_curves()
            self._move_cuts()
            if step == 0:  # only now, as a plain product is better than two indices
                self._add_indices(directions)
            turned = self._turn_indices()
            self._add_curves()
            settled = set(self.terms) <= before and not turned
            settled |= step > 0 and loss - self.ridge.loss < enough
            if settled or len(self.terms) > _MAX_TERMS:
                break
        if grids and not self.ridge.exact:
            self._add_fine_curves()

    def finish(self) -> TermFit:
        """Add any earlier predictions. Give the fit as it was without them.

        Taken first, a propensity would hide the very terms that it is made of.
        """
        without: TermFit = self
        if earlier := self.lines[self.n_columns : self.n_controls]:
            without = self.copy()
            self.table = replace(self.table, earlier=True)
            self._add([x for x in earlier if x not in self.terms], LINEAR)
            self._fit()
            self._add_curves()
            arms = self.lines[self.n_controls :]
            both = [times(arm, x[0]) for arm in arms for x in earlier]
            self._select(both, bonferroni(len(both) + 1))
        self._fit()
        return without

    def _add_trends(self) -> None:
        """Test each line times each feature that is kept apart, at a low bar.

        Post times a proxy of the group is nearly the treatment. So the quick tests
        would miss it, and what little of it stays out is a large bias. The tests share
        their level by how far each line is a proxy of another such feature. A nearly
        perfect one would cost all precision, and so needs more evidence again.
        """
        apart, z = sorted(self.table.apart), self.table.z
        alike, shares = (z[: self.n_columns] @ z[apart].T / z.shape[1]) ** 2, {}
        for (j, i), _ in np.ndenumerate(alike):
            term = times(self.lines[j], line(apart[i]))
            if j not in apart and term not in self.terms and self.table.allows(term):
                shares[term] = np.delete(alike[j], i).max() + 1e-9
        each = np.array(list(shares.values()))
        levels = _TRENDS * each / each.sum() * (1 - each).clip(1e-6)
        if self._select(list(shares), special.chdtri(1, levels)):
            self._fit()

    def _add_pairs(self) -> None:
        """Add products of two splines or three lines; none need matter on its own."""
        table = self.table
        some = [j for j in range(self.n_controls) if table.basis.splines[j]]
        if len(some) > IN_PAIRS:
            active = {atom[0] for term in self.strong() for atom in term}
            order = descending(self._hidden()[some] + 1e3 * np.isin(some, list(active)))
            some = sorted(some[i] for i in order[:IN_PAIRS])
        chances = pair_chances(table.z[some], self.ridge.residual[None])
        pairs = list(combinations(some, 2))
        ranked = np.argsort(np.log(chances + 1e-300).round(2), kind="stable")[:3]
        shapes: list[Term] = [
            (line(pairs[i][0]), line(pairs[i][1]))
            for i in ranked
            if chances[i] < 0.01 / len(pairs)
        ]
        # A plain product is better, if that is all that there is.
        if shapes := list(filter(table.allows, shapes)):
            if self._select(shapes, bonferroni(len(pairs))):
                self._fit()
            self._add_curves(shapes)
        statistics = triple_statistics(table.z[some], self.ridge.residual[None])[0]
        triples = list(combinations_with_replacement(map(line, some), 3))
        bar = bonferroni(len(triples) + 1)
        best = [triples[i] for i in descending(statistics)[:3] if statistics[i] > bar]
        if self._select([x for x in best if len(set(x)) == 3], bar):
            self._fit()

    def _add_link(self) -> None:
        """Make an index of a sum of steps, a score card, if the target bends in it.

        A bend in a sum of curves is smooth, and is left to the surface.
        """
        ridge, table = self.ridge, self.table
        some = {x[0][0] for x in self.strong() if len(x) == 1 and x[0][1] < LINE}
        some = {j for j in some if j < self.n_columns} - table.apart
        if len(some) < _LINKED or self.within is not None:
            return
        own = [i for i, x in enumerate(self.terms) if len(x) == 1 and x[0][0] in some]
        values = ridge.coef[own] @ ridge.values[own]
        size = values.std() + 1e-12
        z = (values - values.mean())[None] / size
        if (
            curve_statistics(z, ridge.residual[None]).max()
            > _BENDS * ridge.sharing.of_values(z)[0]
        ):
            terms = [self.terms[i] for i in own]
            self.table = table.with_sum(terms, ridge.coef[own] / size)
            self._add_curves()

    def _hidden(self) -> Floats:
        """Test for features that act only in products, by the residuals' size."""
        spread = np.abs(self.ridge.residual) - np.abs(self.ridge.residual).mean()
        sizes = np.abs(self.table.z[: self.n_features])
        sizes -= sizes.mean(axis=1, keepdims=True)
        return (sizes @ spread) ** 2 / (sizes**2 @ spread**2 + 1e-9)

    def _parents(self) -> list[Term]:
        """List the constant, the arms, the strong terms and their parts, then lines."""
        parents: list[Term] = [(), *self.lines[self.n_controls :]]
        hidden = self._hidden()
        lines = [line(j) for j in np.sort(descending(hidden)[:6]) if hidden[j] > 6]
        parents += [*combinations(lines, 1), *combinations(lines, 2)]
        for term in self.strong():
            if all(kind <= 2 for _, kind, _ in term):
                parents.append(term)
                for k, (j, kind, cut) in enumerate(term):
                    parents.append(rest := term[:k] + term[k + 1 :])
                    if kind < LINE:
                        parents.append(times(rest, (j, ABOVE + BELOW - kind, cut)))
        parents += [self.lines[j] for j in descending(hidden)]
        return [term for term in dict.fromkeys(parents) if len(term) < 4][:_MAX_PARENTS]

    def _add_products(self) -> None:
        """Screen every parent times every feature, and try the best of them."""
        table, ridge, parents = self.table, self.ridge, self._parents()
        starts, values, squares = table.dictionaries
        parts = table.at(parents)
        own = np.where([not x for x in parents], np.inf, ridge.sharing.of_values(parts))
        counts = np.diff(np.r_[starts, len(values)])
        shared = np.minimum.outer(own, ridge.sharing.of_values(table.z).repeat(counts))
        parts *= ridge.residual
        scores = quick_tests(parts.astype(np.float32), values, squares) / shared
        best = np.maximum.reduceat(scores, starts, axis=1)
        proposed: list[Term] = []
        for place in descending(best)[: min(_PROPOSALS, np.sum(best > 8))]:
            i, j = divmod(int(place), len(starts))
            smooth = table.smooth(j, 2)
            atom = smooth[descending(scores[i, starts[j] :][: len(smooth)])[0]]
            steps = table.step(j, parts[i])
            proposed += [parents[i], *(times(parents[i], a) for a in [atom, *steps])]
        count = len(self.terms)
        self._select(proposed, bonferroni(scores.size))
        self._add_pools(parents, scores[:, starts[: self.n_controls]])
        if len(self.terms) > count:
            self._fit()

    def _add_steps(self) -> None:
        curved = {
            term[0][0] for term in self.terms if len(term) == 1 and term[0][1] > 0
        }
        table, residual, atoms = self.table, self.ridge.residual, []
        for j, spline in enumerate(table.basis.splines):
            if j in curved:
                atoms += table.jumps(j, residual)
            elif spline is not None:
                atoms += table.step(j, residual, 9)[:1]
        if self._select([(atom,) for atom in atoms], 0):
            self._fit()

    def _select(self, proposed: list[Term], bar: Floats | float) -> bool:
        """Add those that pass; `bar` is for products, and a searched cut raises it."""
        terms = [term for term in dict.fromkeys(proposed) if term]
        terms = list(filter(self.table.allows, terms))
        if not terms:
            return False
        n_steps = np.array([sum(atom[1] < LINE for atom in term) for term in terms])
        alone = np.maximum(bonferroni(self.n_features), 14 * n_steps)
        bars = np.where([len(term) == 1 for term in terms], alone, bar + n_steps)
        columns = self.columns(terms)
        chosen = self.ridge.select(columns, bars)
        groups = self.ridge.next_group + np.arange(len(chosen))
        self._add([terms[i] for i in chosen], groups, values=columns[chosen])
        return bool(chosen)

    def _add_pools(self, parents: list[Term], scores: Floats) -> None:
        """Add, under one penalty, many products that each matter too little to show.

        One pool is a parent times every line, as when a treatment or a brand bends all
        slopes. Another is all pairs of the leading lines.
        """
        lines = {p[0][0]: i for i, p in enumerate(parents) if p in self.lines}
        leading = [j for j in lines if j < self.n_controls][:20]
        scores = np.minimum(scores, 7)
        pools = [
            ([(i, j) for j in range(self.n_controls)], 1e-3 / len(parents))
            for i in descending(scores.sum(axis=1))[:2]
        ]
        pools.append(([(lines[a], b) for a, b in combinations(leading, 2)], 1e-3))
        for pairs, level in pools:
            present = set(self.terms)
            terms = {times(parents[i], line(j)): scores[i, j] for i, j in pairs}
            terms = {term: x for term, x in terms.items() if term not in present}
            terms = {term: x for term, x in terms.items() if self.table.allows(term)}
            bar = special.chdtri(len(terms), level)
            if 2 * len(terms) > max(len(pairs), 6) and sum(terms.values()) > bar:
                values = self.columns(list(terms))
                # The screening ignored clusters.
                if np.minimum(self.ridge.tests(values), 7).sum() > bar:
                    self._add(list(terms), self.ridge.next_group, values=values)
