"""Controls that cross-fitting would extrapolate.

A held-out row is predicted badly when the training rows do not surround it: they lack
its range of a trend, or its extreme value. The remedy is to fit those few terms on all
the rows, as fixed effects are, and to clip their values for the learners that are not
linear.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special
from scipy.linalg import lapack

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.crossfit.categories import DUMMY_ADVICE, matters
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import CrossFit, error_sums
from orthoreg.crossfit.folds import Split, n_periods, period
from orthoreg.crossfit.groups import sets_a_treatment
from orthoreg.design import ControlTerm, Design, Names
from orthoreg.learners import LASSO
from orthoreg.learners.base import Traits
from orthoreg.learners.covariances import (
    FoldCovariances,
    training_covariances,
    whole_covariances,
)
from orthoreg.learners.design_effects import extra_rows
from orthoreg.learners.shuffle import permute
from orthoreg.notes import Note, listing

_LEVERAGE_ROWS = 400  # see `_has_extreme_row`
_JOINT_WIDTH = 100  # beyond so many controls, leverage is measured one at a time
_ROWS_PER_CONTROL, _MAX_PROJECTED = 3, 500  # limits on what is projected


@dataclass(frozen=True)
class Safeguard:
    """What decides which controls of a split are projected out on all rows."""

    traits: Traits  # of the learners; a caller's own gets every control as it is
    flexible: bool
    random: bool  # the folds are ours, and not given
    interleaved: bool
    products: Sequence[str]  # terms such as C(year):x whose levels are held out whole
    projects: bool  # otherwise the model's nuisances can only be clipped

    def apply(self, fit: CrossFit) -> tuple[CrossFit, list[Note]]:
        """Find those controls, and say which they are."""
        data, unfitted = fit.data, np.empty(0, dtype=int)
        if self.random and _has_extreme_row(fit):
            fit = self._with(fit, fit.variables.columns, clipped=self.flexible) or fit
        if self.products:
            columns = _columns_of_products(data.names, self.products)
            if other := self._with(fit, columns):
                fit = other
            else:
                unfitted = columns
        if self.interleaved:  # a penalty on a trend leaves confounding behind
            found = trends(data, fit.split.layout.k)
            wider = np.union1d(found, _columns_beside(data.names, found)).astype(int)
            fit = self._with(fit, wider) or self._with(fit, np.array(found)) or fit
        fit, left = self._with_high_leverage(fit)
        unfitted = unfitted if len(unfitted) else left
        if self.traits.piecewise_constant:
            fit = self._with(fit, _held_out_in_ranges(fit.split)) or fit
        if len(fit.projected) and not self.projects:
            fit = replace(fit, projected=fit.projected[:0])
        return fit, _notes(data.names, fit.projected, unfitted)

    def _with_high_leverage(self, fit: CrossFit) -> tuple[CrossFit, Ints]:
        """Project the controls that rest on one fold, and give any that are left."""
        for _ in range(3):  # projecting some can reveal others
            task, columns = fit.variables.task, fit.variables.columns
            spreads = whole_covariances(task), training_covariances(task), len(columns)
            unfitted = columns[_unfitted_controls(*spreads)]
            if len(unfitted):
                if not (other := self._with(fit, unfitted, clipped=True)):
                    return fit, unfitted
            else:
                repeats = np.ones(len(columns))
                if self._could_reproduce_clusters(fit.data):
                    repeats += extra_rows(task).max(axis=1, initial=0)
                high = columns[_high_leverage_controls(*spreads, repeats)]
                other = self._with(fit, high, clipped=True)
                if not (other and _predicts_better(other, fit)):
                    break
            fit = other
        return fit, np.empty(0, dtype=int)

    def _could_reproduce_clusters(self, data: Dataset) -> bool:
        """Tell whether the clusters' lines, fitted on all rows, endanger a treatment.

        They leave little of one that is set for clusters, and a flexible learner could
        find the rest.
        """
        if self.flexible or not data.template.clusters:
            return self.flexible
        return any(sets_a_treatment(way, data.head) for way in data.head.clusters)

    def _with(
        self, fit: CrossFit, columns: Ints, clipped: bool = False
    ) -> CrossFit | None:
        """Project more controls, if there are any and they are few enough."""
        data = fit.data
        if not (self.traits.built_in and len(columns)):
            return None
        categorical = {factor.name for factor in data.template.categories}
        columns = _with_their_terms(data.names, columns, categorical)
        columns = np.union1d(fit.projected, columns)
        if len(columns) > min(data.nobs / _ROWS_PER_CONTROL, _MAX_PROJECTED):
            return None
        bounds = _shared_range(fit.split, columns) if clipped else fit.bounds
        return replace(fit, projected=columns, bounds=bounds)


def _notes(names: Names, projected: Ints, unfitted: Ints) -> list[Note]:
    """Name the controls that were fitted on all rows, and warn of unfitted ones."""
    notes = []
    if len(unfitted):
        shown = listing([names.controls[j] for j in unfitted], 4)
        text = (
            f"{len(unfitted):,} controls ({shown}) are constant in the training rows "
            "of the fold where they vary, so they are never fitted and the estimate "
            f"may be biased. {DUMMY_ADVICE}"
        )
        notes.append(Note(text, warning=True))
    if len(projected):
        shown = listing([term.name for term in _terms_of(names, projected)], 4)
        text = (
            f"The folds hold out a range or an extreme value of {shown}, so the "
            "linear part of that was fitted on all rows, with no penalty."
        )
        notes.append(Note(text))
    return notes


def _predicts_better(other: CrossFit, fit: CrossFit) -> bool:
    """Tell whether projecting more controls cuts a linear fit's error by enough.

    The bias is at most the lost share of the error times sqrt(n) standard errors.
    """
    first = next(iter(fit.learners.values()))
    learner = first if first.traits.linear else LASSO

    def error(one: CrossFit) -> Floats:
        task = one.variables.task
        fitted = learner.fit(task, range(len(task.targets))).predictions
        return task.blocks.map(error_sums, fitted).reduce(lambda sums: sums[-1])

    nobs, added = fit.data.nobs, len(other.projected) - len(fit.projected)
    return bool((error(fit) > error(other) * (1 + nobs**-0.5 + 2 * added / nobs)).any())


def _unfitted_controls(
    whole: FoldCovariances, training: FoldCovariances, p: int
) -> Bools:
    """Mark the controls that vary in one fold only, if there are enough to matter."""
    flat = (training.scale[:, :p] == 0) & (training.count[:, None] >= 2)
    unfitted = flat.any(axis=0) & (whole.scale[0, :p] > 0)
    if not len(columns := np.flatnonzero(unfitted)):
        return unfitted
    usual = training.mean[flat[:, columns].argmax(axis=0), columns]
    gap = (whole.mean[0, columns] - usual) ** 2
    # For a dummy, this is the share of rows on which it is not its usual value.
    share = float((gap / (gap + whole.scale[0, columns] ** 2)).sum())
    return unfitted & matters(len(columns), share)


def _high_leverage_controls(
    whole: FoldCovariances, training: FoldCovariances, p: int, repeats: Floats
) -> Bools:
    """Mark the controls whose coefficient rests on a single fold.

    Leaving that fold out multiplies the coefficient's variance by far more than the
    loss of its rows explains. Each control `repeats` so often within a cluster.
    """
    folds = np.flatnonzero(training.count >= 2).tolist()
    # A rare dummy is merely left unfitted. It cannot give a wild prediction.
    columns = np.flatnonzero((training.scale[folds, :p] > 0).all(axis=0))
    marked = np.zeros(p, dtype=bool)
    if not len(columns):
        return marked
    inflation = (whole.scale[0, columns] / training.scale[folds][:, columns]) ** 2
    if 1 < len(columns) <= min(_JOINT_WIDTH, training.count[folds].min() / 3):
        matrix = whole.correlation(0, columns)
        _, order, rank, _ = lapack.dpstrf(matrix, tol=1e-12, lower=1)
        independent = np.sort(order[:rank] - 1)
        each = [training.correlation(fold, columns[independent]) for fold in folds]
        each.append(matrix[np.ix_(independent, independent)])
        factors = np.linalg.inv(each + 1e-14 * np.eye(rank)).diagonal(axis1=1, axis2=2)
        # One row that is wild in several controls makes them collinear, and so
        # shows in each alone but not in this ratio.
        counts = whole.count[0], training.count[folds]
        chance = _by_chance(repeats[columns[independent]], *counts)
        inflation[:, independent] *= np.maximum(factors[:-1] / factors[-1] / chance, 1)
    marked[columns] = inflation.max(axis=0) > 2.5
    return marked


def _by_chance(repeats: Floats, nobs: float, trained: Floats) -> Floats:
    """Give the inflation that controls set for few clusters could show by chance.

    A fold's share of what the others leave of one has a beta distribution. To fit such
    controls on all rows for no better reason would tell each fold of the held-out one.
    """
    others = np.minimum(repeats[:, None] / repeats, 1).sum(axis=0)
    left = (trained[:, None] / repeats - others).clip(1e-3)
    held_out = ((nobs - trained)[:, None] / repeats).clip(1e-3)
    least = special.betaincinv(left / 2, held_out / 2, 0.01 / left.size)
    return np.where(repeats > 1, trained[:, None] / nobs / (least + 1e-300), 1.0)


def _has_extreme_row(fit: CrossFit) -> bool:
    """Tell whether one row's leverage h is reason to project every control.

    It must be three times the mean, or twice and above a half, and h / (1 − h) must
    matter beside a standard error. It must also pass n / 400, so that the rule fades as
    out-of-fold errors get precise enough for `_predicts_better` to judge each control.
    A row with a dummy of its own does not count.
    """
    nobs, task = fit.data.nobs, fit.variables.task
    least = nobs / _LEVERAGE_ROWS
    if least >= 1 or len(task.controls) > nobs / _ROWS_PER_CONTROL:
        return False
    x = task.subsample(nobs).dense
    x = x - x.mean(axis=0)
    x = x[:, x.any(axis=0)] / np.linalg.norm(x[:, x.any(axis=0)], axis=0)
    axes, sizes, _ = np.linalg.svd(x, full_matrices=False)
    leverage = (axes[:, sizes > 1e-7] ** 2).sum(axis=1) + 1 / nobs
    largest, mean = leverage[leverage < 1 - 1e-9].max(initial=0.0), leverage.mean()
    extreme = largest > max(min(3 * mean, max(2 * mean, 0.5)), least)
    return bool(extreme and largest / (1 - largest) > 0.1 * nobs**0.5)


def _terms_of(names: Names, columns: Sequence[int] | Ints) -> list[ControlTerm]:
    """List the terms that have any of some columns."""
    terms = names.control_terms
    return [t for t in terms if np.isin(range(t.start, t.stop), columns).any()]


def _with_their_terms(names: Names, columns: Ints, categorical: set[str]) -> Ints:
    """Add the other columns of the numeric terms that read the same variables."""
    marked = np.zeros(len(names.controls), dtype=bool)
    marked[columns] = True
    terms = [t for t in names.control_terms if t.name not in categorical]
    variables = {t.variables for t in terms if marked[t.start : t.stop].any()} - {()}
    for term in terms:
        marked[term.start : term.stop] |= term.variables in variables
    return np.flatnonzero(marked)


def _columns_of_products(names: Names, products: Sequence[str]) -> Ints:
    """Give the columns of some terms, and of the other terms in the same variables."""
    terms = names.control_terms
    read = {x for term in terms if term.name in products for x in term.variables}
    own = [t for t in terms if t.name not in names.absorbed and t.variables]
    spans = [range(t.start, t.stop) for t in own if read.issuperset(t.variables)]
    return np.array([j for span in spans for j in span], dtype=int)


def _columns_beside(names: Names, columns: Sequence[int]) -> Ints:
    """Give the columns of the products that some columns' variables enter."""
    terms = names.control_terms
    read = {x for term in _terms_of(names, columns) for x in term.variables}
    return _columns_of_products(
        names, [t.name for t in terms if read & set(t.variables)]
    )


def _shared_range(split: Split, columns: Ints) -> Floats:
    """Give per control the range that every fold trains on; open but for `columns`."""
    layout = split.layout

    def ends(block: Design) -> Floats:
        values, found = block.control_columns(columns), []
        for training in layout.training:
            some = values[training[block.subfolds]]
            found.append(
                [(sign * some).max(axis=0, initial=-np.inf) for sign in (-1, 1)]
            )
        return np.array(found)

    each = np.max(split.data.blocks.reduce(lambda block: [ends(block)]), axis=0)
    low, high = np.where(np.isfinite(each), each, np.inf).min(axis=0)
    bounds = np.full((2, len(split.data.names.controls)), np.inf) * [[-1], [1]]
    bounds[:, columns] = np.minimum(-low, high), np.maximum(-low, high)
    return bounds


def trends(data: Dataset, k: int) -> list[int]:
    """Find the controls of which `k` contiguous folds would hold out whole ranges."""
    count, centre = n_periods(data), data.head.dense.mean(axis=0)

    def sums(block: Design) -> Floats:
        x, fold = block.dense - centre, period(block).astype(np.int64) * k // count
        by_fold = [np.bincount(fold, column, k) for column in x.T]
        squares = np.einsum("np,np->p", x, x)
        return np.r_[np.bincount(fold, minlength=k), squares, np.ravel(by_fold)]

    sizes, squares, totals = np.split(data.blocks.reduce(sums), [k, k + len(centre)])
    totals = totals.reshape(-1, k)
    level = totals.sum(axis=1) ** 2 / data.nobs
    between = (totals**2 / np.maximum(sizes, 1)).sum(axis=1) - level
    varies = squares - level > 1e-9 * squares
    return np.flatnonzero(varies & (between > 0.5 * (squares - level))).tolist()


def _held_out_in_ranges(split: Split) -> Ints:
    """Find the controls whose neighbouring values lie in the same fold.

    A trend or a cluster's own characteristic does. Trees cannot continue a slope
    across such a gap.
    """
    head, layout = split.data.runs(), split.layout
    shuffled = permute(np.arange(head.nobs), head.nobs, 0)  # breaks ties at random
    folds = layout.fold_of[head.subfolds[shuffled]]
    ways = np.array(np.divmod(folds, layout.k)[2 - layout.ways :])
    found = []
    for j, column in enumerate(head.dense.T):
        ordered = ways[:, np.argsort(column[shuffled], kind="stable")]
        together = (ordered[:, 1:] == ordered[:, :-1]).mean(axis=1).max()
        if np.ptp(column) and together > 0.5 + 0.4 / layout.k:
            found.append(j)
    return np.array(found, dtype=int)
