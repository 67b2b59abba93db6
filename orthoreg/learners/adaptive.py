"""Cross-fit one target by a grown basis, and by trees on what that leaves."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks, concatenate
from orthoreg.learners.base import Block, Task, in_subsample
from orthoreg.learners.basis import Features, Term, TermBasis
from orthoreg.learners.basis_regression import BasisRegression, chunks, link
from orthoreg.learners.boosting import Ensemble, boost
from orthoreg.learners.design_effects import SharedNoise
from orthoreg.learners.evidence import FIXED, GroupRidge, working
from orthoreg.learners.faint_terms import unseen, with_faint_terms
from orthoreg.learners.fold_fits import (
    Prior,
    Scaled,
    block_grams,
    newton_grams,
    solve_folds,
)
from orthoreg.learners.growth import Growth
from orthoreg.learners.neighbours import Metric
from orthoreg.learners.network_search import FoundNetwork, find_network
from orthoreg.learners.precision import precisions
from orthoreg.learners.search_rows import SearchRows
from orthoreg.learners.span import Span
from orthoreg.learners.surface_search import Budget, FoundSurface, find_surface
from orthoreg.learners.terms import TermFit, line

_FEWEST, _MOST = 17_000, 200_000  # rows in the subsample


@dataclass(frozen=True)
class Subsample:
    """Picks the same rows of positive weight from any blocks."""

    share: float

    @classmethod
    def of(cls, task: Task) -> "Subsample":
        """Take enough rows to find a misfit that would rival the standard error."""
        count = task.blocks.reduce(
            lambda x: x.nobs if x.weights is None else np.count_nonzero(x.weights)
        )
        size = np.clip(42 * np.sqrt(count), _FEWEST, _MOST)
        return cls(float(size / max(count, 1)))

    def rows(self, block: Block) -> Ints:
        """Give the positions of a block's picked rows."""
        # Runs of a few rows are gathered several times faster than single ones.
        picked = in_subsample(block.ranks >> 3, self.share)
        return np.flatnonzero(
            picked if block.weights is None else picked & (block.weights > 0)
        )

    def _take(self, block: Block) -> Block:
        rows = self.rows(block)
        return block if len(rows) == block.nobs else block.take(rows)

    def gather(self, blocks: Blocks[Block]) -> Block:
        """Bring the picked rows together."""
        return blocks.reduce(self._take, concatenate)

    def columns(self, task: Task, values: Blocks[Floats]) -> Floats:
        """Bring together the picked rows of some columns."""
        picked = task.blocks.map(lambda block, x: x[self.rows(block)], values)
        return picked.gather()


def _terms(basis: TermBasis, block: Block) -> Floats:
    values = np.empty((block.nobs, basis.width), order="F")
    for rows, piece in chunks(block, basis):
        values[rows] = basis.at(basis.read(piece)).T
    return values


class Fitted(NamedTuple):
    """One target's models, the slopes of its regressors, and what it was learnt in."""

    model: BasisRegression
    slopes: Floats
    span: Span
    metric: Metric | None  # if any features act jointly
    df: float  # of any network
    unseen: float  # the χ² of the terms that it may lack


class Fitter:
    """Fits targets on a task's subsample, with some of its controls."""

    def __init__(
        self, task: Task, pick: Subsample, sample: Block, features: Features
    ) -> None:
        self.task, self.pick, self.sample = task, pick, sample
        self.table = SearchRows.of(features, sample)
        self._weights, self.subfolds = sample.row_weights, sample.subfolds
        self.unit, self.clusters = float(self._weights.mean()), sample.clusters
        # The rows in the last target's rarer class, if its fit separates the classes.
        self.separated = 0
        self._last: Growth | None = None
        self._demeaned: dict[tuple[Term, bytes], Floats] = {}
        self.keep_apart(np.flatnonzero(np.isin(features.owners, task.apart)).tolist())

    @property
    def weights(self) -> Floats:
        """The subsample's weights, in which one observation has the weight one."""
        return self._weights / self.unit

    def keep_apart(
        self,
        features: Sequence[int],
        alone: bool = False,
        together: Collection[int] = (),
    ) -> None:
        """Start the search again, with no term that holds two of these features.

        Those `together` count as one more.
        """
        apart = self.table.apart.union(features, together)
        apart = apart if len(apart) > 1 else frozenset()
        together = self.table.together.union(together).difference(features)
        self.table = replace(self.table, apart=apart, together=together, alone=alone)
        self._last = None

    def allow_products(self, allowed: bool) -> None:
        """Say whether a search may multiply those features by any others."""
        self.table = replace(self.table, alone=not allowed)
        if self._last is not None:
            self._last.table = replace(self._last.table, alone=not allowed)

    def curved(self, model: BasisRegression) -> list[int]:
        """List the features of the last model's main steps, curves and products."""
        assert self._last is not None
        basis = self._last.basis
        values = self._last.table.at(basis.terms)
        coef = self._last.ridge.coef[self._last.n_given :]
        sizes = np.abs(coef) * values.std(axis=1)
        main = (basis.terms[i] for i in np.flatnonzero(sizes > 0.05 * sizes.max()))
        used = {atom[0] for term in main for atom in term}
        used |= {j for features, *_ in model.trees for j in features[0, :2].tolist()}
        p = basis.indices.shape[1]
        for direction in np.abs(basis.indices[[j - p for j in used if j >= p]]):
            used |= set(np.flatnonzero(direction > 0.1 * direction.max()).tolist())
        used |= basis.parts(tuple(map(line, used)))
        return sorted(j for j in used if j < len(basis.features.owners))

    def _within(self, basis: TermBasis) -> Floats:
        """Give terms net of the fixed effects, which takes all the rows."""
        task, p = self.task, basis.indices.shape[1]
        keys = [
            (term, basis.indices.tobytes() * any(atom[0] >= p for atom in term))
            for term in basis.terms
        ]
        new = [key for key in keys if key not in self._demeaned]
        step = max(10**7 // task.nobs, 8)
        for some in (new[i : i + step] for i in range(0, len(new), step)):
            piece = replace(basis, terms=tuple(term for term, _ in some))
            self._demeaned.update(zip(some, self._net(piece), strict=True))
        return np.array([self._demeaned[key] for key in keys])

    def _patches_within(self, basis: TermBasis) -> list[Floats]:
        """Give a network's and a surface's functions net of the fixed effects."""
        step = max(10**7 // self.task.nobs, 8)
        bare = replace(basis, terms=(), network=None, surface=None)
        return [
            self._net(replace(bare, **{name: one.take(slice(start, start + step))}))
            for name, one in basis.patches.items()
            for start in range(0, len(one), step)
        ]

    def _net(self, basis: TermBasis) -> Floats:
        """Demean a few functions on all the rows, and give the subsample's values."""
        task = self.task
        assert task.demean is not None
        values = task.demean(task.blocks.map(partial(_terms, basis)))
        return self.pick.columns(task, values).T

    def fit(
        self,
        columns: Blocks[Floats],
        limits: tuple[float, float] | None,
        offset: bool,
        budget: Budget | None,
    ) -> Fitted:
        """Fit the first of some columns, by more than terms if it has a `budget`.

        It is a probability between any `limits`. With `offset`, the second column is
        a prediction to build on. The others are regressors that the model leaves out.
        """
        task, logit = self.task, limits is not None
        values = self.pick.columns(task, columns).T
        weights = self.weights
        arms = self.table.z[len(self.table.basis.features.scale) :][: task.n_arms - 1]
        centre, scale = _units(values, weights, offset, arms)
        if limits is not None:
            centre[0], scale[0] = limits[0], limits[1] - limits[0]
        scaled = partial(_scaled, centre, scale, logit, offset)
        target, start, given = scaled(values)
        # A logit's folds take one step from the search's fit, and fixed effects were
        # removed under the weights as given.
        if not logit and task.demean is None:
            lines = np.vstack([given, self.table.z])
            weights = precisions(weights, target - start, lines)
        copies, k = task.nobs / max(task.nobs - task.n_levels, 1), len(given)
        sharing = SharedNoise.of(self.sample.cells, weights, copies)
        ridge = GroupRidge(target, start, weights, self.clusters, logit, sharing)
        ridge.add(given, FIXED, 1.0)
        growth = Growth(self.table, ridge, task.demean and self._within)
        # A misfit of so much χ² can move an estimate by a fraction of its error.
        enough = 0.5 * len(target) / np.sqrt(task.nobs)
        least = budget.least if budget else 0.0
        growth.grow(self._last, enough, bool(budget), least)
        steady, self._last = growth.finish(), growth
        fit, found, net = self._beyond_terms(growth, steady, budget, enough)
        basis, ridge = fit.basis, fit.ridge
        if net:
            basis = replace(basis, network=net.network)
            ridge.move(net.moved)
        elif found:
            basis = replace(basis, surface=found.surface)
        share = min(self.pick.share, 1.0) if task.demean is None else 1.0
        slopes, prior = ridge.coef[:k], Prior.of(fit, net, found, share)
        by_fold, fitted, span = self._solve(fit, basis, prior, columns, scaled)
        trees = self._boost(fit, start + slopes @ given + fitted)
        raw = fitted if task.demean is None else _sums(basis, by_fold, growth.table.z)
        margin = np.ptp(mean := raw.mean(axis=0)) / 2
        bounds = float(mean.min() - margin), float(mean.max() + margin)
        model = BasisRegression(
            basis, by_fold, trees, bounds, logit, centre[0], scale[0]
        )
        rare = int(min(np.sum(target == 0), np.sum(target == 1))) * logit
        wrong = np.sum((ridge.score > 0) != (target > 0.5))
        self.separated = rare if wrong < 0.02 * rare else 0
        slopes = slopes * scale[0] / scale[len(scale) - k :]
        sizes = net.df if net else 0.0, unseen(fit, basis)
        return Fitted(model, slopes, span, _joint(fit, basis), *sizes)

    def _beyond_terms(
        self, growth: Growth, steady: TermFit, budget: Budget | None, enough: float
    ) -> tuple[TermFit, FoundSurface | None, FoundNetwork | None]:
        """Add faint terms and a surface, or else a network that beats them both."""
        if not budget:
            return growth, None, None
        pooled, gain = with_faint_terms(growth)
        found, detail = find_surface(pooled, self.task.nobs, budget, enough)
        # A propensity varies a little with the folds; training would magnify that.
        if budget.networks:
            count = max(len(self.task.controls), growth.n_columns)
            if net := find_network(steady, found, gain, detail, budget.equation, count):
                return growth, None, net
        return pooled, found, None

    def _solve(
        self,
        fit: TermFit,
        basis: TermBasis,
        prior: Prior,
        columns: Blocks[Floats],
        scaled: Scaled,
    ) -> tuple[Floats, Floats, Span]:
        """Give each fold's coefficients and its scores of the subsample, and the span.

        They are fitted on all rows or, with fixed effects, on the subsample.
        """
        task, ridge, own = self.task, fit.ridge, slice(fit.n_given, None)
        n_subfolds, picked = task.layout.n_subfolds, min(self.pick.share, 1.0)
        zeros = np.zeros(basis.width - len(basis.terms))
        coef, values = np.r_[ridge.coef, zeros], ridge.values[own]
        if anew := task.demean is None and (picked < 1 or bool(basis.patches)):
            step = partial(block_grams, n_subfolds, basis, coef, scaled, ridge.logit)
            grams = task.blocks.map(step, columns).reduce(np.asarray) / self.unit
        else:
            if basis.patches:
                values = np.vstack([values, *self._patches_within(basis)])
            both = working(ridge.target, ridge.score, self.weights, ridge.logit)
            grams = newton_grams(n_subfolds, self.subfolds, values, *both)
        share = 1.0 if anew else picked  # of the rows, that the Gram matrices hold
        whole = grams.sum(axis=0)
        nobs = None if ridge.logit else len(ridge.target) * share / picked
        penalty = (
            prior.tuned(whole, coef[own], nobs)
            if basis.patches
            else np.diag(prior.penalty)
        )
        by_fold, penalty = solve_folds(
            task.layout, grams, coef[own], penalty, prior.searched
        )
        scores = _sums(basis, by_fold, fit.table.z) if anew else by_fold @ values
        gram = whole[:-1, :-1] * (self.unit / share)
        return by_fold, scores, Span(task, basis, gram, penalty * self.unit)

    def _boost(self, fit: TermFit, start: Floats) -> tuple[Ensemble, ...]:
        """Add trees to each fold's scores, unless they leave nothing."""
        ridge, layout = fit.ridge, self.task.layout
        if ridge.exact:
            return ()
        used = [atom[0] for term in fit.strong() for atom in term]
        return boost(
            fit.table,
            ridge.target,
            self.weights,
            start,
            layout.training[:, self.subfolds],
            layout.fold_of[self.subfolds],
            self.clusters,
            ridge.logit,
            np.isin(np.arange(len(fit.table.z)), used),
            self.task.seed,
        )

    def predict(
        self, model: BasisRegression, *offsets: Blocks[Floats]
    ) -> list[Blocks[Floats]]:
        """Predict every row by its own fold, and by the mean of all; a column per arm.

        With `offsets`, it gives those two on top of each in turn.
        """
        task, fold_of = self.task, self.task.layout.fold_of

        def both(block: Block, scores: Floats) -> Floats:
            own = scores[np.arange(block.nobs), :, fold_of[block.subfolds]]
            return np.array([own, scores.mean(axis=2)])

        def within(block: Block, raw: Floats, net: Floats) -> Floats:
            # The folds' models may differ in what the effects absorb, and a mixture
            # of them would keep that as noise.
            return both(block, net[:, None]) + (raw - net).mean(axis=1, keepdims=True)

        if task.demean is None:
            scores = task.blocks.map(lambda block: both(block, model.scores(block)))
        else:
            raw = task.blocks.map(lambda block: model.scores(block)[:, 0]).keep()
            scores = task.blocks.map(within, raw, task.demean(raw))
        scores = scores.keep() if offsets[1:] else scores
        each = [scores.map(model.mean, offset) for offset in offsets]
        each = [
            x.keep() for x in each or [scores.map(partial(model.mean, offset=None))]
        ]
        return [means.map(itemgetter(i)) for means in each for i in (0, 1)]


def _joint(fit: TermFit, basis: TermBasis) -> Metric | None:
    """Give the features of a surface or a network, or else of the leading products."""
    if (surface := basis.surface) is not None:
        return Metric(basis, surface.features, surface.scales)
    if (network := basis.network) is not None:
        return Metric(basis, *network.axes())
    controls = range(fit.n_columns)
    products = [term for term in fit.strong() if len(term) > 1]
    some = list(dict.fromkeys(a[0] for x in products for a in x if a[0] in controls))
    if len(products) < 2 or len(some) < 2:
        return None
    return Metric(basis, np.array(some[:3]), np.eye(len(some[:3])))


def _sums(basis: TermBasis, coef: Floats, z: Floats) -> Floats:
    pieces = np.array_split(z, z.shape[1] * basis.width // 2**19 + 1, axis=1)
    return np.hstack([basis.sums(coef, piece) for piece in pieces])


def _units(
    values: Floats, weights: Floats, offset: bool, arms: Floats
) -> tuple[Floats, Floats]:
    """Give the centres and scales of the rows of values that `_scaled` takes.

    The target's scale is net of the regressors and the `arms`, so that the search is
    the same whatever their slopes. It stays far above rounding if they leave nothing.
    """
    count, values = len(values), np.vstack([values, arms])
    centre = np.average(values, 1, weights)
    centred = (values.T - centre) * np.sqrt(weights / weights.sum())[:, None]
    scale = np.linalg.norm(centred, axis=0)
    scale[scale == 0] = 1.0
    target, given = centred[:, 0], (centred / scale)[:, 1 + offset :]
    left = target - given @ np.linalg.lstsq(given, target, rcond=None)[0]
    scale[0] = max(np.linalg.norm(left), 1e-3 * scale[0])
    return centre[:count], scale[:count]


def _scaled(
    centre: Floats, scale: Floats, logit: bool, offset: bool, values: Floats
) -> tuple[Floats, Floats, Floats]:
    """Split rows of values into a target, an offset and regressors, free of units."""
    target, given = (values[0] - centre[0]) / scale[0], slice(1 + offset, None)
    start = link(values[1], centre[0], scale[0], logit) if offset else 0 * target
    return target, start, values[given] / scale[given, None]
