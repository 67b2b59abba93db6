"""The rows on which terms are chosen, sorted by each feature for tests of steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Block
from orthoreg.learners.basis import (
    ABOVE,
    BELOW,
    LINE,
    Atom,
    Features,
    SmoothingSpline,
    Term,
    TermBasis,
    evaluate,
    first_argmax,
    make_spline,
    usual_knots,
)

PROBED = 10  # of a spline's functions are tested


@dataclass(frozen=True)
class SortedFeature:
    """One feature in ascending order, and the cuts between its values."""

    order: Ints
    ends: Ints  # the place in that order of the last row below each cut
    cuts: Floats
    spline: SmoothingSpline | None
    # Its test functions, once `SearchRows` has made them.
    kept: dict[str, tuple[Floats, Floats]] = field(default_factory=dict)

    @classmethod
    def of(cls, z: Floats, knots: int | None = None) -> "SortedFeature":
        """Sort a feature. Its spline has so many `knots`, or else the usual number."""
        order = np.argsort(z)
        ordered = z[order]
        gaps = np.diff(ordered)
        ends = np.flatnonzero(gaps > 1e-9)
        # Off the midpoint, where a new integer could lie.
        cuts = ordered[ends] + 0.4987 * gaps[ends]
        return cls(
            order, ends, cuts, make_spline(ordered, knots) if len(ends) > 1 else None
        )

    def quantiles(self, count: int) -> Ints:
        """Pick cuts that make up to `count` groups of like size."""
        if len(self.ends) < count:
            return np.arange(len(self.ends))
        goals = np.arange(1, count) * len(self.order) // count
        return np.unique(self.ends.searchsorted(goals).clip(max=len(self.ends) - 1))

    def bins(self, places: Ints) -> Ints:
        """Count for each row the cuts below it, of those at the given `places`."""
        counts = np.diff(np.r_[-1, self.ends[places], len(self.order) - 1])
        found = np.empty(len(self.order), dtype=int)
        found[self.order] = np.repeat(np.arange(len(counts)), counts)
        return found


@dataclass(frozen=True)
class SearchRows:
    """The features and indices of the rows on which terms are chosen."""

    basis: TermBasis  # without terms
    z: Floats
    sorted: tuple[SortedFeature, ...]
    known: dict[int, Floats]  # the splines' values
    apart: frozenset[int] = frozenset()  # features of which no term may hold two
    together: frozenset[int] = frozenset()  # some of them, which count as one
    alone: bool = False  # nor one of them beside any other
    earlier: bool = False  # whether terms may hold earlier predictions

    @classmethod
    def of(cls, features: Features, block: Block) -> "SearchRows":
        """Read the features of some rows, and make their splines."""
        z = features.read(block)
        each = tuple(map(SortedFeature.of, z))
        splines = tuple(one.spline for one in each)
        return cls(TermBasis(features, np.empty((0, len(z))), splines, ()), z, each, {})

    def with_sum(self, terms: Sequence[Term], coef: Floats) -> "SearchRows":
        """Add an index that is a sum of terms in the features."""
        basis = self.basis
        direction, bends = np.zeros(basis.indices.shape[1]), list(basis.bends)
        for term, value in zip(terms, coef.tolist(), strict=True):
            if len(term) == 1 and term[0][1] == LINE:
                direction[term[0][0]] = value
            else:
                bends.append((len(basis.indices), term, value))
        bent = replace(self, basis=replace(basis, bends=tuple(bends)))
        return bent.with_index(direction)

    def with_index(
        self, direction: Floats, j: int | None = None, finer: int = 1
    ) -> "SearchRows":
        """Add an index; or turn the one that is feature j, which keeps its spline."""
        p, j, indices = (
            len(direction),
            len(self.z) if j is None else j,
            self.basis.indices,
        )
        indices = np.vstack([indices[: j - p], direction, indices[j - p + 1 :]])
        z = replace(self.basis, indices=indices).along(self.z[:p])[j - p]
        new = SortedFeature.of(z, finer * usual_knots(len(z)))
        splines = self.basis.splines + (new.spline,) * (j == len(self.z))
        return replace(
            self,
            basis=replace(self.basis, indices=indices, splines=splines),
            z=np.vstack([self.z[:j], z, self.z[j + 1 :]]),
            sorted=(*self.sorted[:j], new, *self.sorted[j + 1 :]),
            known={key: values for key, values in self.known.items() if key != j},
        )

    @property
    def barred(self) -> frozenset[int]:
        """The features to keep from surfaces and trees, which multiply them all."""
        return (self.apart - self.together).union(self.basis.features.relative)

    def allows(self, term: Term) -> bool:
        """Tell whether a term keeps the features `apart`.

        An earlier prediction multiplies only the arms. In other products it would stand
        in for the controls that it is made of, with all its errors. A departure from
        fixed effects multiplies nothing: beside its control, it would name the level.
        """
        features, own = {atom[0] for atom in term}, self.basis.features
        arms = range(len(own.scale), len(own.scale) + own.n_arms - 1)
        earlier = features.intersection(range(len(own.owners), len(own.scale)))
        if earlier and (not self.earlier or len(features.difference(arms)) > 1):
            return False
        if len(features) > 1 and not features.isdisjoint(own.relative):
            return False
        held = len(self.barred & features) + bool(self.together & features)
        return not held or (len(features) if self.alone else held) < 2

    def at(self, terms: Sequence[Term]) -> Floats:
        """Give a row per term."""
        return evaluate(terms, self.z, self.basis.splines, self.known)

    def slope(self, terms: Sequence[Term], coef: Floats, j: int) -> Floats:
        """Differentiate a sum of terms in feature j, by a step that also sees jumps."""
        sums = []
        for step in (0.05, -0.05):
            z = self.z.copy()
            z[j] += step
            known = {key: values for key, values in self.known.items() if key != j}
            sums.append(coef @ evaluate(terms, z, self.basis.splines, known))
        return (sums[0] - sums[1]) / 0.1

    def smooth(self, j: int, count: int) -> list[Atom]:
        """List a feature's line, and up to `count` functions of its spline."""
        spline = self.basis.splines[j]
        count = 0 if spline is None else min(count, len(spline.sizes))
        return [(j, kind, 0.0) for kind in range(count + 1)]

    def probes(self, j: int) -> tuple[Floats, Floats]:
        """Give a feature's first spline functions, centred, and their squares.

        They are in single precision, which is enough to tell what is worth a test.
        """
        one = self.sorted[j]
        if "curves" not in one.kept:
            assert one.spline is not None
            spline = self.basis.splines[j] or one.spline
            first = replace(
                spline, weights=spline.weights[: len(spline.sizes)][:PROBED]
            )
            values = first(self.z[j]).astype(np.float32)
            values -= values.mean(axis=1, keepdims=True)
            one.kept["curves"] = values, values**2
        return one.kept["curves"]

    def dictionary(self, j: int) -> tuple[Floats, Floats]:
        """Give a feature's few test functions, centred, and their squares."""
        one = self.sorted[j]
        if "products" not in one.kept:
            cuts = one.cuts[one.quantiles(4) if one.spline else slice(0)]
            curves = self.probes(j)[0][:2] if one.spline else self.z[:0]
            values = np.vstack(
                [self.z[j], *curves, self.z[j] > cuts[:, None]], dtype="f4"
            )
            values -= values.mean(axis=1, keepdims=True)
            one.kept["products"] = values, values**2
        return one.kept["products"]

    @cached_property
    def dictionaries(self) -> tuple[Ints, Floats, Floats]:
        """Where each feature's `dictionary` starts among all; values and squares."""
        values, squares = zip(*map(self.dictionary, range(len(self.z))), strict=True)
        starts = np.cumsum([0, *map(len, values[:-1])])
        return starts, np.vstack(values), np.vstack(squares)

    def _sums(self, j: int, scores: Floats) -> tuple[Floats, Floats]:
        scores = scores.take(self.sorted[j].order)
        return scores.cumsum(), np.square(scores).cumsum() + 1e-12

    def step(self, j: int, scores: Floats, bar: float = 0) -> list[Atom]:
        """Find the step in a feature with the largest χ² statistic, if above `bar`."""
        one, (sums, spread) = self.sorted[j], self._sums(j, scores)
        inner = slice(*one.ends.searchsorted([4, len(scores) - 5]))
        share = spread.take(one.ends[inner]) / spread[-1]
        bridge = (sums.take(one.ends[inner]) - share * sums[-1]) ** 2 / spread[-1]
        statistics = bridge / (share * (1 - share) + 1e-3)
        if statistics.max(initial=0) <= bar:
            return []
        cut = float(one.cuts[inner][first_argmax(statistics)])
        return [(j, ABOVE, cut), (j, BELOW, cut)]

    def jumps(self, j: int, scores: Floats) -> list[Atom]:
        """Find where a spline stands in for steps, by the sawtooth that it leaves."""
        one, (sums, spread) = self.sorted[j], self._sums(j, scores)
        ends, width = one.ends, len(scores) // 40 + 10
        found: list[int] = []
        # A window ends between values, as the order of equal ones is arbitrary.
        stops = np.r_[-1, ends, len(scores) - 1]
        around = np.array(
            [
                stops.searchsorted(ends - width, "right") - 1,
                stops.searchsorted(ends + width),
            ]
        )
        around = stops.take(around, mode="clip") + 1
        sums, spread, ends = np.r_[0, sums], np.r_[0, spread], ends + 1
        change = 2 * sums[ends] - sums[around].sum(axis=0)
        statistics = change**2 / (np.ptp(spread[around], axis=0) + 1e-9)
        while len(found) < 5 and statistics.max() > 5:
            found.append(best := first_argmax(statistics))
            statistics[np.abs(ends - ends[best]) < 2 * width] = 0
        return [(j, ABOVE, float(cut)) for cut in one.cuts[found]]
