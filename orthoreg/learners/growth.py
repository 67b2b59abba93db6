"""Grow a regression on splines, steps and products, as far as score tests ask.

Products are found as in MARS (Friedman 1991): a term of the model, times a function of
one more feature. Splines may also run along a few linear indices, as in projection
pursuit. A term gets a penalty of its own only after a test near the Bonferroni level,
so that choosing the terms once for all folds fits next to no noise.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations, product

import numpy as np
from scipy import special

from orthoreg._typing import Floats, Ints
from orthoreg.learners.basis import (
    ABOVE,
    BELOW,
    LINE,
    TAILS,
    Atom,
    Basis,
    Table,
    Term,
    evaluate,
    largest,
)
from orthoreg.learners.evidence import FIXED, LINEAR, GroupRidge

_ROUNDS = 8
_MAX_TERMS = 600
_MAX_PARENTS = 80
_PROPOSALS = 20  # pairs of a parent and a feature that are tried in a round
_MAX_INDICES = 6
_STRONG = 9  # a squared t statistic


def _bar(tests: int) -> float:
    """Give the χ² statistic that the best of so many null tests seldom passes."""
    return float(special.chdtri(1, 0.1 / tests))


def _line(feature: int) -> Atom:
    return int(feature), LINE, 0.0


def _times(parent: Term, atom: Atom) -> Term:
    return tuple(sorted((*parent, atom)))


def _falling(values: Floats) -> Ints:
    """Rank values, so that rounding does not decide between equal ones."""
    return np.argsort(-values.round(2), axis=None, kind="stable")


class Growth:
    """The search for one target's terms, which the `ridge` holds after its own columns.

    With fixed effects, `within` gives a basis's terms net of them.
    """

    def __init__(
        self,
        table: Table,
        ridge: GroupRidge,
        within: Callable[[Basis], Floats] | None,
    ) -> None:
        self.table, self.ridge, self.within = table, ridge, within
        # Per feature, how much clusters inflate the variance of its spline's scores.
        self.effects: dict[int, float] = {}
        self.n_given = len(ridge.coef)
        self.terms: list[Term] = [()] * self.n_given
        self.n_features = table.basis.indices.shape[1]
        self.n_controls = len(table.basis.features.scale)  # the arms follow them
        self.lines: list[Term] = [(_line(j),) for j in range(self.n_features)]
        self._add([(), *self.lines[self.n_controls :]], FIXED)
        self._add(self.lines[: self.n_controls], LINEAR)

    def grow(self, other: "Growth | None") -> Basis:
        """Add curves, then steps and products, until a round finds nothing.

        It starts from the terms of an `other` target, since bias comes from what both
        depend on (double selection: Belloni, Chernozhukov and Hansen 2014).
        """
        if other is not None:
            self.table, old, lines = other.table, other.ridge, set(self.terms)
            new = [i for i, term in enumerate(other.terms) if term not in lines]
            terms = [other.terms[i] for i in new]
            self._add(terms, old.group[new], old.size[new], old.values[new])
        self._fit()
        self._add_curves()
        directions = self._directions()
        for step in range(_ROUNDS):
            if self.ridge.exact:
                break
            before = set(self.terms)
            self._add_steps()
            self._add_products()
            self._move_cuts()
            if step == 0:  # only now, as a plain product is better than two indices
                self._add_indices(directions)
            turned = self._turn_indices()
            self._add_curves()
            if len(self.terms) > _MAX_TERMS or (
                set(self.terms) <= before and not turned
            ):
                break
        self._fit()
        return replace(self.table.basis, terms=tuple(self.terms[self.n_given :]))

    def strong(self) -> list[Term]:
        """List the terms that clearly matter, the strongest first."""
        strength = self.ridge.strength
        ranked = (i for i in _falling(strength) if strength[i] > _STRONG)
        return [self.terms[i] for i in ranked if self.terms[i]]

    def _effect(self, term: Term) -> float:
        """Guess a term's design effect, between its features' least and any's most."""
        most = max(self.effects.values(), default=1.0)
        least = min((self.effects.get(atom[0], most) for atom in term), default=1.0)
        return float(np.sqrt(least * most))

    def _columns(self, terms: Sequence[Term]) -> Floats:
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
        self.ridge.add(self._columns(terms) if values is None else values, group, size)

    def _fit(self) -> None:
        ridge = self.ridge
        self.terms = [self.terms[i] for i in ridge.fit()]
        strong = (ridge.group == LINEAR) & (ridge.strength > _bar(self.n_features))
        ridge.group[strong] = ridge.next_group + np.arange(strong.sum())

    def _add_curves(self) -> None:
        """Add the splines, and the products of splines, that their tests ask for."""
        present, found = set(self.terms), []
        active = {atom[0] for term in self.strong() for atom in term}
        curves = [
            (terms, sizes, terms if len(terms[0]) > 1 else terms[: min(len(sizes), 10)])
            for terms, sizes in self._curves()
            if 2 * len(present.intersection(terms[: len(sizes)])) <= len(sizes)
        ]
        if self.within is not None:  # all in one pass over the rows
            self._columns([term for *_, tested in curves for term in tested])
        for terms, sizes, tested in curves:
            statistics, effect = self.ridge.tests(self._columns(tested))
            sums = statistics.cumsum() / effect
            if len(terms[0]) == 1:
                self.effects[terms[0][0][0]] = effect
            chance = special.chdtrc(np.arange(1, len(sums) + 1), sums).min()
            familiar = all(atom[0] in active for atom in terms[0])
            if chance < (0.01 if familiar else 0.03 / self.n_features):
                # Smooth, middling and rough functions each have their own penalty.
                tails = np.arange(len(terms) - len(sizes))
                bands = np.r_[np.digitize(sizes, [0.02, 0.2]), 3 + tails]
                first = self.ridge.next_group + (3 + TAILS) * len(found)
                each = zip(
                    terms, first + bands, np.r_[sizes, 1 + 0 * tails], strict=True
                )
                found.append([one for one in each if one[0] not in present])
        if found:
            new, groups, scales = zip(*chain(*found), strict=True)
            self._add(new, np.array(groups), np.array(scales))
            self._fit()

    def _curves(self) -> Iterator[tuple[list[Term], Floats]]:
        """Yield each feature's spline, then richer forms of the products found."""
        for j, spline in enumerate(self.table.basis.splines):
            if spline is not None:
                kinds = range(1, len(spline.weights) + 1)
                yield [((j, kind, 0.0),) for kind in kinds], spline.sizes
        alone = np.bincount(self.ridge.group)[self.ridge.group] == 1
        shapes = dict.fromkeys(
            tuple((j, min(kind, LINE), cut) for j, kind, cut in term)
            for term, single in zip(self.terms, alone, strict=True)
            if single and len(term) > 1
        )
        for shape in shapes:
            count = {1: 8, 2: 4}.get(sum(atom[1] == LINE for atom in shape), 1)
            choices = [
                self.table.smooth(atom[0], count) if atom[1] == LINE else [atom]
                for atom in shape
            ]
            terms = sorted(product(*choices), key=_roughness)[1:]
            if len(terms) > 1:
                yield terms, 0.6 ** np.array(list(map(_roughness, terms)))

    def _parents(self) -> list[Term]:
        """List the constant, the arms, the strong terms and their parts, then lines."""
        parents: list[Term] = [(), *self.lines[self.n_controls :]]
        # Features that act only in products show in the size of the residuals.
        spread = np.abs(self.ridge.residual) - np.abs(self.ridge.residual).mean()
        sizes = np.abs(self.table.z[: self.n_features])
        sizes -= sizes.mean(axis=1, keepdims=True)
        hidden = (sizes @ spread) ** 2 / (sizes**2 @ spread**2 + 1e-9)
        lines = [_line(j) for j in np.sort(_falling(hidden)[:6]) if hidden[j] > 6]
        parents += [*combinations(lines, 1), *combinations(lines, 2)]
        for term in self.strong():
            if all(kind <= 2 for _, kind, _ in term):
                parents.append(term)
                for k, (j, kind, cut) in enumerate(term):
                    parents.append(rest := term[:k] + term[k + 1 :])
                    if kind < LINE:
                        parents.append(_times(rest, (j, ABOVE + BELOW - kind, cut)))
        parents += [self.lines[j] for j in _falling(hidden)]
        return [term for term in dict.fromkeys(parents) if len(term) < 4][:_MAX_PARENTS]

    def _add_products(self) -> None:
        """Screen every parent times every feature, and try the best of them."""
        table, ridge, parents = self.table, self.ridge, self._parents()
        starts, values, squares = table.dictionary
        parts = table.at(parents)
        parts *= ridge.residual
        single = parts.astype(np.float32)
        scores = (single @ values.T) ** 2 / (single**2 @ squares.T + 1e-9)
        best = np.maximum.reduceat(scores, starts, axis=1)
        proposed = self._close_pairs()
        for place in _falling(best)[: min(_PROPOSALS, np.sum(best > 8))]:
            i, j = divmod(int(place), len(starts))
            smooth = table.smooth(j, 2)
            atom = smooth[_falling(scores[i, starts[j] :][: len(smooth)])[0]]
            steps = table.step(j, parts[i])
            proposed += [parents[i], *(_times(parents[i], a) for a in [atom, *steps])]
            proposed += self._corners(parents[i], steps)
        count = len(self.terms)
        self._select(proposed, _bar(scores.size))
        self._add_pools(parents, scores[:, starts[: self.n_controls]])
        if len(self.terms) > count:
            self._fit()

    def _close_pairs(self) -> list[Term]:
        """List products of correlated features, which their squares hide from screening."""
        curved = {
            a[0] for term in self.strong() for a in term if term not in self.lines
        }
        some = sorted(j for j in curved if j < self.n_controls)
        z = self.table.z
        close = np.abs(z[some] @ z[: self.n_controls].T) / z.shape[1]
        close[range(len(some)), some] = 0.0
        places = _falling(close)[: min(_PROPOSALS, np.sum(close > 0.4))]
        pairs = zip(*np.divmod(places, self.n_controls), strict=True)
        return [_times((_line(some[i]),), _line(j)) for i, j in pairs]

    def _corners(self, parent: Term, steps: list[Atom]) -> Iterator[Term]:
        """Yield a step times the parent, with a step for one of its curves as well."""
        smooth = [a for a in parent if a[1] >= LINE and self.table.basis.splines[a[0]]]
        if smooth and steps:
            rests = [
                _times(tuple(a for a in parent if a != smooth[-1]), s) for s in steps
            ]
            for rest, values in zip(rests, self.table.at(rests), strict=True):
                atoms = self.table.step(smooth[-1][0], values * self.ridge.residual, 12)
                yield from (_times(rest, atom) for atom in atoms)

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

    def _select(self, proposed: list[Term], bar: float) -> bool:
        """Add those that pass; `bar` is for products, and a searched cut raises it."""
        terms = [term for term in dict.fromkeys(proposed) if term]
        if not terms:
            return False
        n_steps = np.array([sum(atom[1] < LINE for atom in term) for term in terms])
        alone = np.maximum(_bar(self.n_features), 14 * n_steps)
        bars = np.where([len(term) == 1 for term in terms], alone, bar + n_steps)
        columns = self._columns(terms)
        chosen = self.ridge.select(columns, bars * list(map(self._effect, terms)))
        groups = self.ridge.next_group + np.arange(len(chosen))
        self._add([terms[i] for i in chosen], groups, values=columns[chosen])
        return bool(chosen)

    def _move_cuts(self) -> None:
        """Move each cut to its best place nearby, given the coefficients."""
        ridge, table, moved = self.ridge, self.table, False
        cuts = {(a[0], a[2]) for term in self.strong() for a in term if a[1] < LINE}
        for j, cut in sorted(cuts):
            one = table.sorted[j]
            here, reach = one.cuts.searchsorted(cut), len(one.cuts) // 40 + 1
            near = slice(max(here - reach, 0), here + reach + 1)
            ends = one.ends[near]
            rows = one.order[ends[0] : ends[-1] + 1]
            own = [
                i for i, t in enumerate(self.terms) if _with_cut(t, j, cut, np.inf) != t
            ]

            def at(
                new: float, j: int = j, cut: float = cut, own: list[int] = own
            ) -> list[Term]:
                return [_with_cut(self.terms[i], j, cut, new) for i in own]

            above, below = (
                ridge.coef[own]
                @ evaluate(at(end), table.z[:, rows], table.basis.splines, {})
                for end in (-np.inf, np.inf)
            )
            # Each row's loss below the cut, less its loss above it.
            jump, side = above - below, np.sign(table.z[j, rows] - cut)
            loss = jump * (
                2 * ridge.residual[rows] + side * jump * ridge.curvature[rows]
            )
            total = loss.cumsum()[ends - ends[0]]
            now = total[min(here - near.start, len(total) - 1)]
            if now - total.min() > 3 * ridge.noise:
                terms = at(float(one.cuts[near][largest(-total)]))
                for i, term in zip(own, terms, strict=True):
                    self.terms[i] = term
                ridge.put(np.array(own), self._columns(terms))
                moved = True
        if moved:
            self._fit()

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
            for i in _falling(scores.sum(axis=1))[:2]
        ]
        pools.append(([(lines[a], b) for a, b in combinations(leading, 2)], 1e-3))
        for pairs, level in pools:
            present = set(self.terms)
            terms = {_times(parents[i], _line(j)): scores[i, j] for i, j in pairs}
            terms = {term: x for term, x in terms.items() if term not in present}
            total = sum(x / self._effect(term) for term, x in terms.items())
            chance = special.chdtrc(len(terms), total)
            if 2 * len(terms) > max(len(pairs), 6) and chance < level:
                self._add(list(terms), self.ridge.next_group)

    def _directions(self) -> list[Floats]:
        """Give the linear part, and the principal Hessian directions (Li 1992)."""
        z, ridge = self.table.z[: self.n_features].clip(-4, 4), self.ridge
        linear = np.zeros(len(z))
        for term, coef, size in zip(
            self.terms, ridge.coef, ridge.strength, strict=True
        ):
            if term in self.lines and size > 6:
                linear[term[0][0]] = coef
        scores = (z * ridge.residual) @ z.T
        noise = np.sqrt((z * ridge.residual) ** 2 @ z.T**2 + 1e-9)
        statistics = scores / noise
        values, vectors = np.linalg.eigh(statistics * (np.abs(statistics) > 2.5))
        found = [linear]
        for i in _falling(np.abs(values))[:4]:
            if abs(values[i]) > 4 + np.sqrt(len(z)):
                size = np.abs(vectors[:, i])
                found.append(vectors[:, i] * (size > 0.25 * size.max()))
        return found

    def _add_indices(self, directions: list[Floats]) -> None:
        for direction in directions:
            direction[len(self.table.basis.features.columns) :] = 0.0
            known = self.table.z[self.n_features :]
            if np.count_nonzero(direction) > 1 and len(known) < _MAX_INDICES:
                z = direction @ self.table.z[: self.n_features]
                if (np.abs(known @ z) < 0.95 * len(z) * z.std()).all():
                    sign = np.sign(direction[direction != 0][0])
                    self.table = self.table.with_index(sign * direction / z.std())

    def _turn_indices(self) -> bool:
        """Take a Gauss-Newton step in each index's direction, if it clearly gains."""
        ridge, turned, p = self.ridge, False, self.n_features
        for j in sorted({a[0] for term in self.strong() for a in term if a[0] >= p}):
            if self.within is not None:
                break
            own = [i for i, t in enumerate(self.terms) if any(a[0] == j for a in t)]
            terms = [self.terms[i] for i in own]
            slope = self.table.slope(terms, ridge.coef[own], j)
            n_columns = len(self.table.basis.features.columns)
            values = self.table.z[:n_columns] * (slope - slope.mean())
            direction = self.table.basis.indices[j - p]
            free = np.flatnonzero(
                (direction[:n_columns] != 0) | (ridge.tests(values)[0] > 8)
            )
            gram, score = ridge.beyond(values[free])[1], values[free] @ ridge.residual
            step = np.linalg.solve(gram + 20 * ridge.noise * np.eye(len(free)), score)
            if step @ score > (len(free) + 6) * ridge.noise:
                direction = direction + np.bincount(free, step, p)
                self.table = self.table.with_index(direction, j)
                ridge.put(np.array(own), self.table.at(terms))
                self._fit()
                turned = True
        return turned


def _with_cut(term: Term, feature: int, old: float, new: float) -> Term:
    return tuple(
        (j, kind, new if (j, cut) == (feature, old) and kind < LINE else cut)
        for j, kind, cut in term
    )


def _roughness(term: Term) -> int:
    return sum(max(kind, LINE) for _, kind, _ in term)
