"""Functions of the controls: lines, natural splines, steps, and products of those."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from scipy import linalg, special

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Block
from orthoreg.learners.departures import Departures
from orthoreg.learners.network import Network
from orthoreg.learners.surface import Surface
from orthoreg.saved import record

# A feature, a kind and a cut. The kind is a step, the line, or from 1 on the number
# of a function of the feature's spline.
Atom: TypeAlias = tuple[int, int, float]
Term: TypeAlias = tuple[Atom, ...]  # a product; the empty one is the constant
BELOW, ABOVE, LINE = -2, -1, 0
# A square, a cube and two exponentials follow a spline's own functions. Unlike those,
# they keep bending past the last training row, whose error would be the largest.
TAILS = 4


def first_argmax(values: Floats) -> int:
    """Find the first of the largest values, whatever their rounding."""
    return int(np.argmax(values >= values.max() - 1e-7 * abs(values.max())))


def controls(block: Block, columns: Ints) -> Floats:
    """Copy some ascending controls, a row each, as they were before any absorbing."""
    dense = block.dense if block.raw is None else block.raw
    p = dense.shape[1]
    values = dense.T[columns[columns < p]]
    if block.sparse is None or len(values) == len(columns):
        return values
    return np.vstack([values, block.sparse[:, columns[len(values) :] - p].T.toarray()])


def fences(ordered: Floats) -> tuple[Floats, Floats]:
    """Bound sorted rows of values, so that a wild one is moved to its neighbours.

    A value is wild if it is among the outer 1%, and more than three times as far
    from the next as the others' whole range. Other bounds only limit extrapolation.
    """
    n = ordered.shape[1]
    few, bounds = min(n // 100 + 2, n // 4), []
    for x in (-ordered[:, ::-1], ordered):
        top = x[:, n - few - 1 :]
        span = top[:, :-1] - x[:, [few]]
        wild = (np.diff(top) > 3 * span) & (span > 0)
        tame = np.where(wild, top[:, :-1], np.inf).min(axis=1, initial=np.inf)
        bounds.append(np.minimum(tame, 2 * x[:, -1] - x[:, few]))
    return -bounds[0], bounds[1]


@dataclass(frozen=True)
class Features:
    """Bounded, standardised controls, departures and earlier predictions; then arms."""

    columns: Ints
    low: Floats
    high: Floats
    centre: Floats
    scale: Floats
    n_arms: int
    departures: Departures | None = None

    @classmethod
    def of(
        cls,
        block: Block,
        columns: Ints,
        n_arms: int,
        departures: Departures | None = None,
    ) -> "Features":
        """Take the bounds and units from some rows."""
        x = np.sort(_inputs(block, columns, departures))
        low, high = fences(x)
        x = np.clip(x, low[:, None], high[:, None])
        scale = np.where(x[:, 0] < x[:, -1], x.std(axis=1), np.inf)
        return cls(columns, low, high, x.mean(axis=1), scale, n_arms, departures)

    @property
    def owners(self) -> Ints:
        """The control that each feature is, or is the departure of."""
        if self.departures is None:
            return self.columns
        return np.r_[self.columns, self.departures.owners]

    @property
    def relative(self) -> range:
        """The features that are departures from fixed effects."""
        count = len(self.departures.ratios) if self.departures else 0
        return range(len(self.owners) - count, len(self.owners))

    def sources(self, features: Sequence[int]) -> Ints:
        """Give the controls of which some features are mainly made."""
        p = len(self.columns)
        own, gaps = [j for j in features if j < p], [j - p for j in features if j >= p]
        more = self.departures.sources(gaps) if self.departures else self.columns[:0]
        return np.union1d(self.columns[own], more)

    def read(self, block: Block, arm: int | None = None) -> Floats:
        """Give a row per feature, under one arm or under each row's own."""
        z = _inputs(block, self.columns, self.departures)
        if len(z) < len(self.centre):  # new rows that lack the earlier predictions
            z = np.vstack([z, np.outer(self.centre[len(z) :], np.ones(block.nobs))])
        np.clip(z, self.low[:, None], self.high[:, None], out=z)
        z -= self.centre[:, None]
        z /= self.scale[:, None]
        if self.n_arms == 1:
            return z
        arms = block.arms if arm is None else np.full(block.nobs, arm)
        return np.vstack([z, np.arange(1, self.n_arms)[:, None] == arms])


def _inputs(block: Block, columns: Ints, departures: Departures | None) -> Floats:
    x = controls(block, columns)
    x = x if departures is None else np.vstack([x, departures.values(block)])
    return x if block.extra is None else np.vstack([x, block.extra.T])


@dataclass(frozen=True)
class SmoothingSpline:
    """A smoothing spline's functions from smooth to rough (Demmler and Reinsch)."""

    warp: tuple[float, float] | None  # the centre and scale of an asinh
    knots: Floats
    weights: Floats  # a row per function; see _radial
    sizes: Floats  # the prior standard deviations of all but the tails
    reach: float  # how far past the outer knots the functions go on

    def __call__(self, z: Floats) -> Floats:
        """Evaluate every function."""
        return self.weights @ self.radial(z)

    def radial(self, z: Floats) -> Floats:
        """Give what the functions are sums of. It goes on a little, then levels off."""
        ends = self.knots[0] - self.reach, self.knots[-1] + self.reach
        return _radial(np.clip(_warped(z, self.warp), *ends), self.knots)


def _warped(z: Floats, warp: tuple[float, float] | None) -> Floats:
    return z if warp is None else np.arcsinh((z - warp[0]) / warp[1])


def _radial(u: Floats, knots: Floats) -> Floats:
    """Give 1, u, each |u - knot|³, and the `TAILS` functions."""
    values = np.empty((2 + len(knots) + TAILS, len(u)))
    values[0], values[1] = 1.0, u
    for start in range(0, len(knots), 4):  # a few at a time stay in the cache
        some = knots[start : start + 4, None]
        distance = np.abs(u - some)
        cubes = np.square(distance, out=values[2 + start : 2 + start + len(some)])
        cubes *= distance
    v = (u - knots[[0, -1]].mean()) * (6 / (knots[-1] - knots[0]))
    values[-4], values[-3], values[-2] = u * u, u * u * u, np.exp(v)
    values[-1] = 1 / values[-2]
    return values


def _choose_warp(z: Floats) -> tuple[float, float] | None:
    """Find the asinh that brings long-tailed quantiles closest to normal ones."""
    normal = special.ndtri((np.arange(len(z)) + 0.5) / len(z))
    if len(np.unique(z)) < 12 or np.corrcoef(z, normal)[0, 1] > 0.95:
        return None
    middle = float(z[len(z) // 2])
    spread = float(np.median(np.abs(z - middle)[z != middle]))
    warps: list[tuple[float, float] | None] = [None, (middle, 2 * spread)]
    warps += [(float(end), s * spread) for end in z[[0, -1]] for s in (0.1, 0.5, 2)]
    fits = np.corrcoef([normal, *(_warped(z, warp) for warp in warps)])[0, 1:]
    return warps[np.argmax(fits.round(8))]


def usual_knots(nobs: int) -> int:
    """Give the number of knots for so many rows."""
    return int(np.clip(nobs ** (1 / 3) + 4, 6, 22))


def make_spline(ordered: Floats, knots: int | None = None) -> SmoothingSpline | None:
    """Build the spline of a sorted feature, unless it has too few values or knots."""
    n = len(ordered)
    some = ordered[np.linspace(0, n - 1, min(n, 300)).astype(int)]
    return _spline(some.tobytes(), usual_knots(n) if knots is None else knots)


@lru_cache(256)  # a fit's nuisances and repeats have the same controls
def _spline(quantiles: bytes, count: int) -> SmoothingSpline | None:
    some = np.frombuffer(quantiles)
    warp = _choose_warp(some)
    u = _warped(some, warp)
    knots, first = np.unique(u, return_index=True)
    if len(knots) > count:  # mostly evenly spaced, as errors are largest in the tails
        place = 0.3 * first / first[-1] + 0.7 * (knots - u[0]) / (u[-1] - u[0])
        knots = knots[place.searchsorted(np.linspace(0, 1, count) - 1e-9)]
    knots = knots[np.r_[True, np.diff(knots) > 2.1e-3 * (u[-1] - u[0])]]
    if len(knots) < 3:
        return None
    # Natural splines, scaled so that the prior is white noise in the curvature.
    natural = linalg.null_space(np.vander(knots, 2).T)
    values, vectors = np.linalg.eigh(
        natural.T @ np.abs(knots - knots[:, None]) ** 3 @ natural
    )
    weights = linalg.block_diag((natural @ vectors / np.sqrt(values)).T, np.eye(TAILS))
    radial = _radial(u, knots)
    trend = np.linalg.lstsq(radial[:2].T, (weights @ radial[2:]).T, rcond=None)[0]
    weights, tails = np.split(np.hstack([-trend.T, weights]), [-TAILS])
    turn, sizes, _ = np.linalg.svd(weights @ radial, full_matrices=False)
    weights, sizes = turn.T @ weights, sizes / sizes[0]
    if warp is not None:  # the warped line is itself a curve
        line = np.eye(len(radial))[1] - u.mean() * np.eye(len(radial))[0]
        weights, sizes = np.vstack([line, weights]), np.r_[2.0, sizes]
    if len(knots) >= 8:
        weights = np.vstack([weights, tails])
    values = weights @ radial
    # Rounding decides a singular vector's sign, so each is made to end above zero.
    weights /= np.copysign(values.std(axis=1), values[:, -1])[:, None]
    return SmoothingSpline(warp, knots, weights, sizes, float(knots[-1] - knots[0]) / 6)


@record("term_basis")
@dataclass(frozen=True)
class TermBasis:
    """Terms in the features and in indices of them; then any network and surface."""

    features: Features
    indices: Floats  # (indices, features)
    splines: tuple[SmoothingSpline | None, ...]
    terms: tuple[Term, ...]
    surface: Surface | None = None
    # Terms that an index adds to its lines, each with its index and coefficient.
    bends: tuple[tuple[int, Term, float], ...] = ()
    network: Network | None = None

    @property
    def patches(self) -> dict[str, Any]:
        """The sets of functions that follow the terms, by their fields' names."""
        both = {"network": self.network, "surface": self.surface}
        return {name: one for name, one in both.items() if one is not None}

    @property
    def width(self) -> int:
        """The number of functions."""
        return len(self.terms) + sum(map(len, self.patches.values()))

    def read(self, block: Block, arm: int | None = None) -> Floats:
        """Give a row per feature and index."""
        z = self.features.read(block, arm)
        return np.vstack([z, self.along(z)]) if len(self.indices) else z

    def parts(self, term: Term) -> set[int]:
        """Give a term's features, with those of a bent index in the index's place."""
        own, p = {atom[0] for atom in term}, self.indices.shape[1]
        bent = [(i + p, x) for i, x, _ in self.bends if i + p in own]
        return own - {j for j, _ in bent} | {atom[0] for _, x in bent for atom in x}

    def columns(self, term: Term) -> set[int]:
        """Give a term's features, with those of any index in the index's place."""
        own, p = {atom[0] for atom in term}, self.indices.shape[1]
        lines = self.indices[[j - p for j in own if j >= p]].any(axis=0)
        return {j for j in self.parts(term) if j < p} | set(np.flatnonzero(lines))

    def along(self, z: Floats) -> Floats:
        """Give a row per index, for a row per feature."""
        values, known = self.indices @ z, dict[int, Floats]()
        for index, term, coef in self.bends:
            values[index] += coef * evaluate([term], z, self.splines, known)[0]
        return values

    def at(self, z: Floats, out: Floats | None = None) -> Floats:
        """Give a row per function, in `out` and in its precision if it is given."""
        values = np.empty((self.width, z.shape[1])) if out is None else out
        evaluate(self.terms, z, self.splines, {}, values[: len(self.terms)])
        start = len(self.terms)
        for one in self.patches.values():
            values[start : start + len(one)] = one(self.coordinates(one.features, z))
            start += len(one)
        return values

    def sums(self, coef: Floats, z: Floats) -> Floats:
        """Give ``coef @ at(z)``. A curve is summed before it is evaluated."""
        curves: dict[int, list[int]] = {}
        for i, term in enumerate(self.terms):
            if len(term) == 1 and term[0][1] > LINE:
                curves.setdefault(term[0][0], []).append(i)
        rest = np.delete(np.arange(self.width), list(chain(*curves.values())))
        terms = tuple(self.terms[i] for i in rest if i < len(self.terms))
        total = coef[:, rest] @ replace(self, terms=terms).at(z)
        for j, own in curves.items():
            spline, kinds = self.splines[j], [self.terms[i][0][1] - 1 for i in own]
            assert spline is not None
            total += coef[:, own] @ spline.weights[kinds] @ spline.radial(z[j])
        return total

    def by_arm(self) -> tuple[tuple[Ints, "TermBasis"], tuple[Ints, "TermBasis"]]:
        """Give the functions that all arms share, then the rest, with their places."""
        arms = range(len(self.features.scale), self.indices.shape[1])
        own = [any(atom[0] in arms for atom in term) for term in self.terms]
        held = {k: any(j in arms for j in x.features) for k, x in self.patches.items()}
        own += [held[k] for k, x in self.patches.items() for _ in range(len(x))]

        def part(by_arm: bool) -> tuple[Ints, TermBasis]:
            places = np.flatnonzero(np.equal(own, by_arm))
            terms = tuple(self.terms[i] for i in places if i < len(self.terms))
            others: dict[str, Any] = {k: None for k in held if held[k] != by_arm}
            return places, replace(self, terms=terms, **others)

        return part(False), part(True)

    def coordinates(self, features: Ints, z: Floats) -> Floats:
        """Give some features as their splines see them, with long tails drawn in."""
        splines = (self.splines[j] for j in features)
        warps = (None if one is None else one.warp for one in splines)
        return np.array(list(map(_warped, z[features], warps)))

    def _to_state(self) -> dict[str, Any]:
        splines = tuple(one and astuple(one) for one in self.splines)
        own = {"indices": self.indices, "splines": splines, "terms": self.terms}
        more = {"surface": self.surface, "bends": self.bends, "network": self.network}
        gaps = self.features.departures
        return vars(self.features) | own | more | {"departures": gaps and tuple(gaps)}

    @classmethod
    def _from_state(
        cls,
        columns: Ints,
        low: Floats,
        high: Floats,
        centre: Floats,
        scale: Floats,
        n_arms: int,
        indices: Floats,
        splines: tuple[Any, ...],
        terms: tuple[Term, ...],
        surface: Surface | None = None,
        bends: tuple[tuple[int, Term, float], ...] = (),
        network: Network | None = None,
        departures: tuple[Any, ...] | None = None,
    ) -> "TermBasis":
        gaps = None if departures is None else Departures(*departures)
        features = Features(columns, low, high, centre, scale, n_arms, gaps)
        splines = tuple(one and SmoothingSpline(*one) for one in splines)
        return cls(features, indices, splines, terms, surface, bends, network)


def evaluate(
    terms: Sequence[Term],
    z: Floats,
    splines: Sequence[SmoothingSpline | None],
    known: dict[int, Floats],
    out: Floats | None = None,
) -> Floats:
    """Give a row per term. Splines are looked up in `known`, or added to it."""
    values = np.empty((len(terms), z.shape[1])) if out is None else out
    lines = z.astype(values.dtype, copy=False)

    def value(feature: int, kind: int, cut: float) -> Floats:
        if kind == LINE:
            return lines[feature]
        if kind < LINE:
            return z[feature] > cut if kind == ABOVE else z[feature] <= cut
        spline = splines[feature]
        if feature not in known and spline is not None:
            known[feature] = spline(z[feature]).astype(values.dtype, copy=False)
        return known[feature][kind - 1]

    for row, term in zip(values, terms, strict=True):
        if len(term) < 2:
            row[:] = value(*term[0]) if term else 1.0
            continue
        np.multiply(value(*term[0]), value(*term[1]), out=row)
        for atom in term[2:]:
            row *= value(*atom)
    return values
