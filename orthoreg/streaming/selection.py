"""Choose a stream's basis from a sample of its rows.

The default learner's search finds the terms that predict the treatments. A confounder
must predict them, and a choice that ignores the outcome cannot overfit it.

The basis then serves many more rows than chose it, in which terms too weak for the
sample to show would bias the estimate. So it is filled up with the smoothest splines
and products that remain, in the order of a hyperbolic cross.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from math import prod

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Block
from orthoreg.learners.basis import LINE, Features, Term
from orthoreg.learners.evidence import LINEAR, GroupRidge
from orthoreg.learners.growth import Growth
from orthoreg.learners.screening import rank_controls
from orthoreg.learners.search_rows import SearchRows
from orthoreg.learners.terms import bonferroni
from orthoreg.streaming import ridge
from orthoreg.streaming.basis import StreamBasis, linear_basis
from orthoreg.streaming.batch import Batch

_SAMPLE = 16_384
_SEARCHED = 32  # controls; the others enter as lines only
_TERMS = 140  # after 4,096 rows
_ROUGHEST = 36  # the largest cost of a term that fills the basis, after 4,096 rows
_TESTED = 3  # candidates, for each place in the basis


def choose_basis(rows: Batch, nobs: int, rng: np.random.Generator) -> StreamBasis:
    """Choose features from these rows, for a stream that has had `nobs` rows."""
    lines = linear_basis(rows.controls)
    if len(rows) > _SAMPLE:
        rows = rows.take(np.sort(rng.permutation(len(rows))[:_SAMPLE]))
    if not len(lines.linear):
        return lines
    # Uneven weights make the rows count as fewer (Kish 1965).
    nobs = round(nobs * rows.weights.mean() ** 2 / np.mean(rows.weights**2))
    search, ranked = _search(lines, rows)
    known = {(), *search.lines}
    found = [term for term in search.terms if term not in known]
    growth = min(nobs / 4096, 4096) ** (1 / 6)
    room = max(min(nobs // 10, round(_TERMS * growth)) - len(found), 0)
    costs = _hyperbolic_cross(search, ranked, _ROUGHEST * growth)
    known.update(found)
    candidates = [
        term for term in sorted(costs, key=costs.__getitem__) if term not in known
    ]
    terms = found + _fill(search, candidates[: _TESTED * room], room)
    basis = replace(search.table.basis, terms=tuple(terms))
    sizes = [prod(1 + max(kind, LINE) for _, kind, _ in term) ** -2 for term in terms]
    return lines.with_terms(basis, _groups(terms, found), np.array(sizes))


def _search(lines: StreamBasis, rows: Batch) -> tuple[Growth, Ints]:
    """Grow terms for each treatment in turn; also rank the search's features."""
    features = lines.expand(rows.controls)
    targets = rows.treatment - rows.treatment.mean(axis=0)
    coefficients = ridge.least_squares(features, lines.groups, targets)
    residuals = targets.T - ridge.combine(coefficients, features)
    block = Block.of(rows.controls, targets)
    ranked = _leading(block, lines, features[1:], residuals)
    columns = np.sort(ranked)
    # The lines of the other controls are fitted already.
    coefficients[1:][np.isin(lines.linear, columns)] = 0.0
    table = SearchRows.of(Features.of(block, columns, 1), block)
    weights = rows.weights / rows.weights.mean()
    clusters = rows.clusters[-1] if rows.clusters else None
    search = None
    for target in targets.T - ridge.combine(coefficients, features):
        target = (target - target.mean()) / (target.std() or 1.0)
        fit = GroupRidge(target, np.zeros(len(rows)), weights, clusters, False)
        search, last = Growth(table, fit, None), search
        search.grow(last)
        search.finish()
    assert search is not None
    return search, columns.searchsorted(ranked)


def _leading(block: Block, lines: StreamBasis, z: Floats, residuals: Floats) -> Ints:
    """Give the controls to search, the most promising first."""
    ranked = rank_controls(block, residuals)
    ranked = ranked[np.isin(ranked, lines.linear)]
    if len(ranked) <= _SEARCHED:
        return ranked
    # A control that acts only in a product ranks low, so every pair is tested too.
    z, strongest = z.clip(-3, 3), np.zeros(len(z))
    for residual in residuals:
        scores = z * (residual / (residual.std() or 1.0)).astype(np.float32)
        statistics = (scores @ z.T) ** 2 / (scores**2 @ z.T**2 + 1e-6)
        strongest = np.maximum(strongest, statistics.max(axis=1))
    paired = np.argsort(-strongest.round(2), kind="stable")[: _SEARCHED // 2]
    paired = paired[strongest[paired] > bonferroni(len(z) ** 2)]
    return np.array(list(dict.fromkeys([*lines.linear[paired], *ranked]))[:_SEARCHED])


def _hyperbolic_cross(search: Growth, ranked: Ints, limit: float) -> dict[Term, float]:
    """Give each product of smooth functions its cost c·Π(1 + k), up to a `limit`.

    Here k numbers a feature's functions from its line on, and c is least for the sets
    of features in which the search found strong terms.
    """
    table = search.table
    strong = [term for term in search.strong() if term not in search.lines]
    shapes = {tuple(sorted({atom[0] for atom in term})) for term in strong}
    active = set().union(*shapes)
    idle = [j for j in ranked.tolist() if j not in active]
    price = dict.fromkeys(range(len(table.z)), 1.0)
    price |= {j: 2 + place / 2 for place, j in enumerate(idle)}
    starts: dict[tuple[int, ...], float] = {(j,): price[j] for j in price}
    for degree, factor in (2, 4), (3, 16):
        for shape in combinations(range(search.n_features), degree):
            starts[shape] = factor * prod(price[j] for j in shape)
    starts |= {shape: 0.5 * len(shape) for shape in sorted(shapes)}

    def within(shape: tuple[int, ...], cost: float) -> Iterator[tuple[Term, float]]:
        if not shape:
            yield (), cost
            return
        for atom in table.smooth(shape[0], int(limit / cost) - 1):
            for rest, total in within(shape[1:], cost * (1 + atom[1])):
                yield (atom, *rest), total

    cheap = (within(shape, cost) for shape, cost in starts.items() if cost <= limit)
    return {term: cost for terms in cheap for term, cost in terms}


def _fill(search: Growth, candidates: list[Term], room: int) -> list[Term]:
    """Take the candidates whose score tests stand out, then the first of the rest."""
    if len(candidates) <= room:
        return candidates
    later = candidates[room:]
    pieces = (later[start : start + 32] for start in range(0, len(later), 32))
    tests = [search.ridge.tests(search.table.at(piece)) for piece in pieces]
    passes = np.concatenate(tests) > bonferroni(len(later))
    return [*(later[i] for i in np.flatnonzero(passes)), *candidates][:room]


def _groups(terms: list[Term], found: list[Term]) -> Ints:
    """Group terms by their form. Products of a form that was not found share one."""

    def form(term: Term) -> tuple[tuple[int, bool], ...]:
        return tuple((j, kind < LINE) for j, kind, _ in term)

    own = set(map(form, found))
    keys = [x if len(x) == 1 or x in own else () for x in map(form, terms)]
    numbers = {key: LINEAR + 1 + i for i, key in enumerate(dict.fromkeys(keys))}
    return np.array([numbers[key] for key in keys], dtype=int)
