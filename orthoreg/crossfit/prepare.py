"""From fit's options to checked splits of the rows, ready for a model's nuisances."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from tqdm import tqdm

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit import categories, checks
from orthoreg.crossfit.absorb import are_nested
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import CrossFit
from orthoreg.crossfit.folds import Split, is_count, read_folds
from orthoreg.crossfit.groups import most_levels
from orthoreg.crossfit.safeguard import Safeguard, trends
from orthoreg.errors import DataError, OrthoregError
from orthoreg.inference.covariance import CovarianceOptions, read_options
from orthoreg.learners import BUILT_IN
from orthoreg.learners.base import Learner
from orthoreg.learners.covariances import training_covariances
from orthoreg.learners.linear import Linear
from orthoreg.learners.shuffle import derive
from orthoreg.notes import Note, listing

_DELAY = 2.0  # seconds before a progress bar shows unasked
_SMALL_SAMPLE = 500  # below it, the default learner takes the median of several splits


@dataclass(frozen=True)
class Options:
    """The arguments of ``fit``."""

    learners: Mapping[str, Learner]  # by role
    folds: Any
    n_rep: int | None
    seed: int
    cov_arguments: tuple[Any, Any, Any]  # cov_type, cov_kwds and use_t
    clustered: bool  # the model has clusters
    n_jobs: int | None
    progress: bool | None
    # Learners that are compared with these, and so must get the same folds.
    rivals: tuple[Learner, ...] = ()
    per_cell: bool = False  # a treatment is set per cell, so few values inform its fit

    def __post_init__(self) -> None:
        n_rep, seed, n_jobs = self.n_rep, self.seed, self.n_jobs
        if n_rep is not None and (not is_count(n_rep) or n_rep < 1):
            raise OrthoregError(
                f"n_rep must be an integer of at least 1, not {n_rep!r}."
            )
        if not is_count(seed) or seed < 0:
            raise OrthoregError(f"seed must be an integer of at least 0, not {seed!r}.")
        if n_jobs is not None and (not is_count(n_jobs) or n_jobs == 0):
            raise OrthoregError(
                "n_jobs must be None, a number of workers, or -1 for all, not "
                f"{n_jobs!r}."
            )
        if not isinstance(self.progress, bool | np.bool_ | None):
            raise OrthoregError(
                f"progress must be None, True or False, not {self.progress!r}."
            )
        if self.textbook and self.names != {"ols"}:
            raise OrthoregError(
                'folds=1 does not split the rows, and is only for learner="ols". Any '
                "other learner would overfit them: give it at least 2 folds."
            )

    @property
    def textbook(self) -> bool:
        """Whether there is one fold: the classical estimator, with no cross-fitting."""
        return is_count(self.folds) and self.folds == 1

    @property
    def covariance(self) -> CovarianceOptions:
        """The covariance that was asked for."""
        return read_options(*self.cov_arguments, self.clustered)

    @property
    def names(self) -> set[str]:
        """The learners' names."""
        return {learner.name for learner in self.learners.values()}

    @property
    def label(self) -> str:
        """The learners, for the summary."""
        return ", ".join(dict.fromkeys(one.name for one in self.learners.values()))

    @property
    def built_in(self) -> bool:
        """Whether every learner is one of ours."""
        return all(_is_built_in(learner) for learner in self.learners.values())

    @property
    def adapts(self) -> bool:
        """Whether the learners are ours, and go beyond the terms as written."""
        linear = all(isinstance(one, Linear) for one in self.learners.values())
        return self.built_in and not linear

    @property
    def flexible(self) -> bool:
        """Whether the folds must suit a learner that is not linear."""
        everyone = (*self.learners.values(), *self.rivals)
        return not all(isinstance(learner, Linear) for learner in everyone)


def _is_built_in(learner: Learner) -> bool:
    return learner == BUILT_IN.get(learner.name)


class Progress:
    """One bar for a whole fit, which stays out of logs and of short fits."""

    def __init__(self, shown: bool | None) -> None:
        terminal = getattr(sys.stderr, "isatty", lambda: False)()
        interactive = terminal or "ipykernel" in sys.modules
        self.bar = None
        if shown or (shown is None and interactive):
            delay = 0 if shown else _DELAY
            self.bar = tqdm(desc="Cross-fitting", total=0, unit="step", delay=delay)

    def track(self, items: Iterable[Any], total: int) -> Iterator[Any]:
        """Yield `items`, which are `total` more steps."""
        if self.bar is not None:
            self.bar.total += total
        for item in items:
            yield item
            if self.bar is not None:
                self.bar.update()

    def close(self) -> None:
        """Finish the bar."""
        if self.bar is not None:
            self.bar.close()


@dataclass(frozen=True)
class Prepared:
    """The rows that a fit uses, and their splits."""

    data: Dataset
    splits: tuple[Split, ...]
    options: Options
    levels: Ints  # per absorbed effect, its free levels
    safeguard: Safeguard
    # The numbers that were absorbed, and what gives the estimates if they are not.
    smooth: tuple[tuple[str, ...], Callable[[], Floats]] | None = None

    def absorbed_df(self, clustered: bool) -> int:
        """Count the effects as pyfixest does, with the constant; 0 if there are none.

        If errors are `clustered`, effects that are nested in a cluster do not count.
        """
        free = self.levels
        if clustered and len(free):
            nested = are_nested(
                self.data, lambda b: list(product(b.absorbed, b.clusters))
            )
            free = free[~np.reshape(nested, (len(free), -1)).any(axis=1)]
        return int(free.sum()) + bool(len(self.levels))

    def start(
        self, repeat: int, progress: Progress
    ) -> tuple[CrossFit, checks.Findings]:
        """Check one split, and keep its held-out rows from being extrapolated to."""
        options, split = self.options, self.splits[repeat]
        seed = derive(options.seed, repeat)
        fit = CrossFit(
            split,
            options.learners,
            seed,
            options.n_jobs,
            progress.track,
            options.per_cell,
        )
        task, columns, notes = fit.variables.task, fit.variables.columns, []
        total = fit.variables.total_variance
        found = checks.check_variables(
            task, self.data, columns, self.absorbed_df(False), total
        )
        if "ols" in options.names:
            training = training_covariances(task)
            notes += checks.interpolation_notes(training, len(found.strongest))
        if split.layout.k > 1:
            fit, remarks = self.safeguard.apply(fit)
            notes += remarks
        return fit, replace(found, notes=(*found.notes, *notes))


def prepare(
    data: Dataset,
    folds: Any,
    options: Options,
    can_absorb: bool,
    informative: Callable[[Dataset], Dataset] = lambda data: data,
) -> Prepared:
    """Drop singletons, make folds and absorb nested controls, until all agree."""
    _check_counts(data)
    in_time, given = options.covariance.kind == "HAC", data.nobs
    n_rep = options.n_rep or _automatic_repeats(data, folds, options)
    rule, data = read_folds(folds, data, n_rep, options.seed, in_time)
    if options.flexible and in_time and rule.k is not None:
        trend = trends(data, rule.k)
        rule = replace(rule, interleaved=bool(trend))
    most = np.inf if rule.k == 1 else _most_dummies(data.nobs, options, can_absorb)
    absorbs = can_absorb or options.built_in
    data = categories.absorb_dummies(data, most)
    while True:
        count, data = data.nobs, informative(data)
        given -= count - data.nobs  # the model has told of those rows
        data = data.without_singletons() if can_absorb else data
        if data.nobs < checks.MIN_ROWS:
            raise DataError(
                f"{given - data.nobs:,} of the {given:,} rows are alone in a level of "
                f"{listing(data.names.absorbed)}, which leaves {data.nobs}. Use "
                "coarser categories."
            )
        _check_counts(data)
        splits = tuple(rule.split(data, repeat) for repeat in range(n_rep))
        moved, products, notes = categories.review(
            data, splits, most, absorbs, can_absorb
        )
        data = data.noting(*notes)
        if not moved:
            break
        data = data.map(partial(categories.absorbing, moved))
    if data.nobs < given:
        text = (
            f"{given - data.nobs:,} singleton rows, each alone in a level of "
            f"{listing(data.names.absorbed)}, were dropped."
        )
        data = data.noting(Note(text))
    if rule.k is None:
        data = data.noting(*categories.split_cluster_notes(splits[0], options.per_cell))
    counts = zip(
        data.level_counts(lambda b: b.absorbed), data.template.absorbed, strict=True
    )
    safeguard = Safeguard(
        options.names,
        options.built_in,
        options.flexible,
        random=is_count(folds),
        interleaved=rule.interleaved,
        products=products,
        projects=can_absorb,
    )
    levels = [np.count_nonzero(n) - (factor.slope is None) for n, factor in counts]
    return Prepared(data, splits, options, np.array(levels, dtype=int), safeguard)


def _most_dummies(nobs: int, options: Options, linear: bool) -> float:
    """Give the most levels of a label that are left to the learner.

    Shrinking G dummies can bias an estimate by G / 4√n standard errors. The default is
    left as many as its splines have knots: a code fares alike as text and as a number.
    """
    if not options.built_in or (linear and options.names == {"ols"}):
        return np.inf
    return most_levels(nobs) if options.flexible else (2 * nobs) ** 0.5


def _check_counts(data: Dataset) -> None:
    clusters = {way.name: len(way.levels) for way in data.template.clusters}
    checks.check_counts(data.nobs, len(data.names.targets), clusters)


def _automatic_repeats(data: Dataset, folds: Any, options: Options) -> int:
    """In a small sample the estimate depends much on the split, so take several."""
    default = "auto" in options.names | {rival.name for rival in options.rivals}
    random = is_count(folds) and folds > 1 and options.covariance.kind != "HAC"
    if not (default and random) or data.nobs >= _SMALL_SAMPLE:
        return 1
    return min(1500 // data.nobs, 25) | 1
