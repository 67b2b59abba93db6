"""Add splines, and their products, where score tests ask for them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, product

import numpy as np
from scipy import special

from orthoreg._typing import Floats
from orthoreg.learners.basis import LINE, TAILS, Term
from orthoreg.learners.evidence import quick_tests
from orthoreg.learners.jumps import JumpFit
from orthoreg.learners.search_rows import PROBED
from orthoreg.learners.terms import bonferroni, descending, line, times

_ROUGH = 8.0  # the χ² of a spline's roughest functions, from which more are tested
_FINER = 3  # times the knots


class CurveFit(JumpFit):
    """The part of a search that looks for smooth curves."""

    def _add_curves(self, pairs: Sequence[Term] = ()) -> None:
        """Add the splines, and the products of splines, that their tests ask for."""
        present = set(self.terms)
        found: list[list[tuple[Term, int, float]]] = []
        active = {atom[0] for term in self.strong() for atom in term}
        curves = [
            (
                terms,
                sizes,
                terms if len(terms[0]) > 1 else terms[: min(len(sizes), PROBED)],
            )
            for terms, sizes in self._curves(pairs)
            if self.table.allows(terms[0])
            and 2 * len(present.intersection(terms[: len(sizes)])) <= len(sizes)
        ]
        if self.within is not None:  # all in one pass over the rows
            self.columns([term for *_, tested in curves for term in tested])
        for terms, sizes, tested in curves:
            sums = self.ridge.tests(self.columns(tested)).cumsum()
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

    def _add_fine_curves(self) -> None:
        """Give a control more knots, where its spline's roughest functions matter."""
        roughest: Counter[int] = Counter()
        for term, strength in zip(self.terms, self.ridge.strength, strict=True):
            if len(term) == 1 and (spline := self.table.basis.splines[j := term[0][0]]):
                roughest[j] += strength * (0.6 < term[0][1] / len(spline.sizes) <= 1)
        for j in range(self.n_columns):
            if roughest[j] < _ROUGH or j in self.table.apart:
                continue
            table, k = self.table, len(self.table.z)
            self.table = table.with_index(np.eye(self.n_features)[j], finer=_FINER)
            splines = (self.table.basis.splines[i] for i in (j, k))
            old, new = (len(spline.sizes) if spline else 0 for spline in splines)
            terms: list[Term] = [((k, kind + 1, 0.0),) for kind in range(old, new)]
            sums = self.ridge.tests(self.columns(terms)).cumsum()
            if special.chdtrc(np.arange(1, len(sums) + 1), sums).min(initial=1) > 0.01:
                self.table = table
                continue
            self._add(terms, self.ridge.next_group, old / np.arange(old, new))
            self._fit()

    def _curves(self, pairs: Sequence[Term]) -> Iterator[tuple[list[Term], Floats]]:
        """Yield each feature's spline, then richer forms of the products found."""
        for j, spline in enumerate(self.table.basis.splines):
            if spline is not None and not pairs and self._may_curve(j):
                kinds = range(1, len(spline.weights) + 1)
                yield [((j, kind, 0.0),) for kind in kinds], spline.sizes
        alone = self.ridge.alone
        shapes = dict.fromkeys(
            tuple((j, min(kind, LINE), cut) for j, kind, cut in term)
            for term, single in zip(self.terms, alone, strict=True)
            if single and len(term) > 1
        )
        for shape in pairs or shapes:
            count = {1: 8, 2: 4}.get(sum(atom[1] == LINE for atom in shape), 1)
            choices = [
                self.table.smooth(atom[0], count) if atom[1] == LINE else [atom]
                for atom in shape
            ]
            terms = sorted(product(*choices), key=_roughness)[1:]
            if len(terms) > 1:
                yield terms, 0.6 ** np.array(list(map(_roughness, terms)))

    def _may_curve(self, j: int) -> bool:
        """Rule out most splines quickly. Fixed effects would weaken this test."""
        if self.within is not None or self.table.sorted[j].spline is None:
            return True
        (values, squares), left = self.table.probes(j), self.ridge.residual.astype("f4")
        sums = quick_tests(left[None], values, squares)[0].cumsum()
        return bool(special.chdtrc(np.arange(1, len(sums) + 1), sums).min() < 0.02)

    def _add_scaled_curves(self) -> None:
        """Let a line scale a curve, if the curve as a whole asks for that."""
        ridge, lines = self.ridge, self.table.z[: self.n_columns]
        curves: dict[int, list[int]] = {}
        for i, term in enumerate(self.terms):
            if len(term) == 1 and term[0][1] > LINE and ridge.strength[i] > 4:
                curves.setdefault(term[0][0], []).append(i)
        curves = {j: own for j, own in curves.items() if len(own) > 1}
        if not curves or self.within is not None:
            return
        parts = np.array([ridge.coef[x] @ ridge.values[x] for x in curves.values()])
        shared = np.minimum.outer(
            ridge.sharing.of_values(parts), ridge.sharing.of_values(lines)
        )
        parts *= ridge.residual
        scores = (parts @ lines.T) ** 2 / (shared * (parts**2 @ lines.T**2) + 1e-9)
        count, bar = len(self.terms), bonferroni(10 * scores.size)
        for (j, own), row in zip(curves.items(), scores, strict=True):
            k = int(descending(row)[0])
            new = {times(self.terms[i], line(k)): abs(ridge.coef[i]) for i in own}
            new = {x: size for x, size in new.items() if x not in self.terms}
            if row[k] > bar and k != j and new and all(map(self.table.allows, new)):
                sizes = np.array(list(new.values()))
                self._add(list(new), ridge.next_group, sizes / sizes.max())
        if len(self.terms) > count:
            self._fit()


def _roughness(term: Term) -> int:
    return sum(max(kind, LINE) for _, kind, _ in term)
