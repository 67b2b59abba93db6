"""Cross-fit one target by a grown basis, and by trees on what that leaves."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, special

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks, concatenate
from orthoreg.learners.base import Block, FoldModels, Task, in_subsample
from orthoreg.learners.basis import Features, Term, TermBasis
from orthoreg.learners.blend import FoldFit
from orthoreg.learners.boosting import Ensemble, boost, sum_trees
from orthoreg.learners.evidence import FIXED, LINEAR, GroupRidge, working
from orthoreg.learners.grams import accumulate
from orthoreg.learners.growth import Growth
from orthoreg.learners.search_rows import SearchRows
from orthoreg.saved import record

_CHUNK = 4096  # rows whose terms are evaluated at once
_FEWEST, _MOST = 17_000, 60_000  # rows in the subsample


def _chunks(block: Block) -> Iterator[tuple[slice, Block]]:
    for start in range(0, block.nobs, _CHUNK):
        rows = slice(start, start + _CHUNK)
        yield rows, block.view(rows)


def own_arm(block: Block, values: Floats) -> Floats:
    """Pick from columns per target and arm those of each row's arm."""
    if block.arms is None or values.shape[1] == block.targets.shape[1]:
        return values
    t = block.targets.shape[1]
    values = values.reshape(block.nobs, t, values.shape[1] // t)
    return values[np.arange(block.nobs), :, block.arms]


@record("basis_regression")
@dataclass(frozen=True)
class BasisRegression:
    """Every fold's fit of one target, with a column per arm.

    Its mean is centre + scale·g(coef·terms + trees + offset), where g is the logistic
    function or the identity.
    """

    basis: TermBasis
    coef: Floats  # (folds, terms)
    trees: tuple[Ensemble, ...]  # one per fold, or none
    bounds: tuple[float, float]  # of the terms' sum, as products can run wild
    logit: bool
    centre: float
    scale: float
    offset: FoldModels | None = None  # its means, on the link's scale

    def predict(self, block: Block, fold: int | None = None) -> Floats:
        """Predict by one fold's model, or by the mean over folds of the scores."""
        scores = self.scores(block)
        offset = None if self.offset is None else self.offset.predict(block, fold)
        score = scores.mean(axis=2) if fold is None else scores[..., fold]
        return self.mean(score, offset)

    def by_fold(self, column: int) -> list[Any]:
        """Give each fold's model of one arm."""
        return [FoldFit(self, column, fold) for fold in range(len(self.coef))]

    def scores(self, block: Block, folds: Ints | None = None) -> Floats:
        """Predict on the link's scale, (rows, arms, folds); or by given folds alone."""
        n_arms = self.basis.features.n_arms
        scores = np.empty((block.nobs, n_arms, len(self.coef) if folds is None else 1))
        for rows, piece in _chunks(block):
            for arm in range(n_arms):
                z = self.basis.read(piece, arm)
                each = np.clip(self.coef @ self.basis.at(z), *self.bounds)
                for fold, trees in enumerate(self.trees):
                    mine = slice(None) if folds is None else folds[rows] == fold
                    each[fold, mine] += sum_trees(trees, z[:, mine])
                if folds is not None:
                    each = np.take_along_axis(each, folds[None, rows], 0)
                scores[rows, arm] = each.T
        return scores

    def mean(self, scores: Floats, offset: Floats | None) -> Floats:
        """Turn scores into the target's units, on top of another model's means."""
        if offset is not None:
            scores = scores + _link(offset, self.centre, self.scale, self.logit)
        return self.centre + self.scale * (
            special.expit(scores) if self.logit else scores
        )


def _link(means: Floats, centre: float, scale: float, logit: bool) -> Floats:
    if logit:
        return special.logit(np.clip(means, 1e-6, 1 - 1e-6))
    return (means - centre) / scale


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
    values = np.empty((block.nobs, len(basis.terms)), order="F")
    for rows, piece in _chunks(block):
        values[rows] = basis.at(basis.read(piece)).T
    return values


class Fitter:
    """Fits targets on a task's subsample, with some of its controls."""

    def __init__(
        self, task: Task, pick: Subsample, sample: Block, columns: Ints
    ) -> None:
        self.task, self.pick = task, pick
        self.table = SearchRows.of(Features.of(sample, columns, task.n_arms), sample)
        weights = sample.row_weights
        self.unit, self.subfolds = float(weights.mean()), sample.subfolds
        self.weights, self.clusters = weights / self.unit, sample.clusters
        # The rows in the last target's rarer class, if its fit separates the classes.
        self.separated = 0
        self._last: Growth | None = None
        self._demeaned: dict[tuple[Term, bytes], Floats] = {}
        self.keep_apart(np.flatnonzero(np.isin(columns, task.apart)).tolist())

    def keep_apart(self, features: Iterable[int], alone: bool = False) -> None:
        """Start the search again, with no term that holds two of these features."""
        apart = self.table.apart.union(features)
        apart = apart if len(apart) > 1 else frozenset()
        self.table = replace(self.table, apart=apart, alone=alone)
        self._last = None

    def allow_products(self) -> None:
        """Let the next target multiply those features by others, but for each other."""
        self.table = replace(self.table, alone=False)
        if self._last is not None:
            self._last.table = replace(self._last.table, alone=False)

    def uses_products(self) -> bool:
        """Tell whether the last target needed such a product."""
        assert self._last is not None
        strict = replace(self.table, alone=True)
        return not all(map(strict.allows, self._last.strong()))

    def curved(self, model: BasisRegression) -> list[int]:
        """List the features of the last model's main steps, curves and products."""
        assert self._last is not None
        basis, values = model.basis, self._last.table.at(model.basis.terms)
        sizes = np.abs(model.coef.mean(axis=0)) * values.std(axis=1)
        main = (basis.terms[i] for i in np.flatnonzero(sizes > 0.05 * sizes.max()))
        used = {atom[0] for term in main for atom in term}
        used |= {j for features, *_ in model.trees for j in features[0, :2].tolist()}
        p = basis.indices.shape[1]
        for direction in np.abs(basis.indices[[j - p for j in used if j >= p]]):
            used |= set(np.flatnonzero(direction > 0.1 * direction.max()).tolist())
        return sorted(j for j in used if j < len(basis.features.columns))

    def _within(self, basis: TermBasis) -> Floats:
        """Give terms net of the fixed effects, which takes all the rows."""
        task, p = self.task, basis.indices.shape[1]
        assert task.demean is not None
        keys = [
            (term, basis.indices.tobytes() * any(atom[0] >= p for atom in term))
            for term in basis.terms
        ]
        new = [key for key in keys if key not in self._demeaned]
        step = max(10**7 // task.nobs, 8)
        for some in (new[i : i + step] for i in range(0, len(new), step)):
            piece = replace(basis, terms=tuple(term for term, _ in some))
            values = task.demean(task.blocks.map(partial(_terms, piece)))
            self._demeaned.update(
                zip(some, self.pick.columns(task, values).T, strict=True)
            )
        return np.array([self._demeaned[key] for key in keys])

    def fit(
        self, columns: Blocks[Floats], limits: tuple[float, float] | None, offset: bool
    ) -> tuple[BasisRegression, Floats]:
        """Fit the first of some columns.

        It is a probability between any `limits`. With `offset`, the second column is
        a prediction to build on. The others are regressors that the model leaves out.
        Also gives their coefficients.
        """
        task, weights, logit = self.task, self.weights, limits is not None
        values = self.pick.columns(task, columns).T
        centre = np.average(values, 1, weights)
        scale = np.sqrt(np.average((values.T - centre) ** 2, 0, weights))
        scale[scale == 0] = 1.0
        if limits is not None:
            centre[0], scale[0] = limits[0], limits[1] - limits[0]
        scaled = partial(_scaled, centre, scale, logit, offset)
        target, start, given = scaled(values)
        ridge, k = GroupRidge(target, start, weights, self.clusters, logit), len(given)
        ridge.add(given, FIXED, 1.0)
        growth = Growth(self.table, ridge, task.demean and self._within)
        basis, self._last = growth.grow(self._last), growth
        slopes, coef, terms = ridge.coef[:k], ridge.coef[k:], ridge.values[k:]
        n_subfolds = task.layout.n_subfolds
        if self.pick.share < 1 and task.demean is None:
            step = partial(_block_grams, n_subfolds, basis, ridge.coef, scaled, logit)
            grams = task.blocks.map(step, columns).reduce(np.asarray) / self.unit
        else:
            both = ridge.residual, ridge.curvature
            grams = _newton_grams(n_subfolds, self.subfolds, terms, *both)
        found = ridge.group[k:] > LINEAR
        by_fold = _solve_folds(task, grams, coef, ridge.penalty[k:], found)
        used = [atom[0] for term in growth.strong() for atom in term]
        trees = (
            ()
            if ridge.exact
            else boost(
                growth.table,
                target,
                weights,
                start + slopes @ given + by_fold @ terms,
                task.layout.training[:, self.subfolds],
                task.layout.fold_of[self.subfolds],
                logit,
                np.isin(np.arange(len(basis.splines)), used),
                task.seed,
            )
        )
        fitted = coef @ (terms if task.demean is None else growth.table.at(basis.terms))
        margin = np.ptp(fitted) / 2
        bounds = float(fitted.min() - margin), float(fitted.max() + margin)
        model = BasisRegression(
            basis, by_fold, trees, bounds, logit, centre[0], scale[0]
        )
        rare = int(min(np.sum(target == 0), np.sum(target == 1))) * logit
        wrong = np.sum((ridge.score > 0) != (target > 0.5))
        self.separated = rare if wrong < 0.02 * rare else 0
        return model, slopes * scale[0] / scale[len(scale) - k :]

    def held_out(
        self, model: BasisRegression, offset: Blocks[Floats] | None
    ) -> Blocks[Floats]:
        """Predict every row by its own fold, with a column per arm."""
        task, fold_of = self.task, self.task.layout.fold_of
        if task.demean is None:
            scores = task.blocks.map(
                lambda block: model.scores(block, fold_of[block.subfolds])[..., 0]
            )
        else:
            # The folds' models may differ in what the effects absorb, and a mixture
            # of them would keep that as noise.
            def own(block: Block, raw: Floats, within: Floats) -> Floats:
                mine = np.take_along_axis(within, fold_of[block.subfolds, None], 1)
                return mine + (raw - within).mean(axis=1, keepdims=True)

            raw = task.blocks.map(lambda block: model.scores(block)[:, 0]).keep()
            within = task.demean(raw)
            scores = task.blocks.map(own, raw, within)
        if offset is None:
            return scores.map(partial(model.mean, offset=None)).keep()
        return scores.map(model.mean, offset).keep()


def _scaled(
    centre: Floats, scale: Floats, logit: bool, offset: bool, values: Floats
) -> tuple[Floats, Floats, Floats]:
    """Split rows of values into a target, an offset and regressors, free of units."""
    target, given = (values[0] - centre[0]) / scale[0], slice(1 + offset, None)
    start = _link(values[1], centre[0], scale[0], logit) if offset else 0 * target
    return target, start, values[given] / scale[given, None]


def _newton_grams(
    n_subfolds: int, subfolds: Ints, terms: Floats, residual: Floats, weights: Floats
) -> Floats:
    """Give each subfold's weighted Gram matrix of the terms and working residual."""
    last = np.divide(residual, weights, out=np.zeros(len(weights)), where=weights > 0)
    rows = replace(Block.of(terms.T, last[:, None]), weights=weights, subfolds=subfolds)
    return accumulate(rows, n_subfolds, np.zeros(len(terms) + 1)).products


def _block_grams(
    n_subfolds: int,
    basis: TermBasis,
    coef: Floats,
    scaled: Callable[[Floats], tuple[Floats, Floats, Floats]],
    logit: bool,
    block: Block,
    columns: Floats,
) -> Floats:
    """Sum `_newton_grams` at `coef` over all the rows of a block."""
    grams = np.zeros((n_subfolds, len(basis.terms) + 1, len(basis.terms) + 1))
    for rows, piece in _chunks(block):
        terms = basis.at(basis.read(piece))
        target, start, given = scaled(columns[rows].T)
        score = start + coef[: len(given)] @ given + coef[len(given) :] @ terms
        both = working(target, score, piece.row_weights, logit)
        grams += _newton_grams(n_subfolds, piece.subfolds, terms, *both)
    return grams


def _solve_folds(
    task: Task, grams: Floats, coef: Floats, penalty: Floats, found: Bools
) -> Floats:
    """Take a Newton step from `coef` to each fold's fit; exact for least squares.

    Clusters make the marginal likelihood too bold, so the penalties of the terms that
    were `found` rise for as long as that lowers the out-of-fold error.
    """
    layout = task.layout
    training = np.tensordot(layout.training.astype(float), grams, 1)
    best, least = np.empty(0), np.inf
    for factor in (1, 5, 25, 125, 3000):
        ridge = np.where(found, factor, 1) * penalty
        steps = np.array(
            [
                linalg.cho_solve(
                    linalg.cho_factor(gram[:-1, :-1] + np.diag(ridge)),
                    gram[-1, :-1] - ridge * coef,
                )
                for gram in training
            ]
        )
        errors = np.column_stack([-steps, np.ones(len(steps))])[layout.fold_of]
        error = (errors[:, None] @ grams @ errors[..., None]).sum()
        if error > least * (1 - 1e-3):
            break
        best, least = coef + steps, error
    return best
