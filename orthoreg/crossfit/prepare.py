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
from orthoreg.crossfit.folds import FoldRule, Split, is_count, read_folds
from orthoreg.crossfit.groups import most_levels
from orthoreg.crossfit.safeguard import Safeguard, trends
from orthoreg.errors import DataError, OrthoregError
from orthoreg.inference.options import CovarianceOptions, read_options
from orthoreg.learners import joint_traits
from orthoreg.learners.base import Learner, Traits
from orthoreg.learners.covariances import training_covariances
from orthoreg.learners.shuffle import derive
from orthoreg.notes import Note, listing

_DELAY = 2.0  # seconds before a progress bar shows unasked
# Unasked, n rows are split about _REPEATED_ROWS / n times.
_REPEATED_ROWS, _MOST_REPEATS = 1400, 25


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
    # A treatment is set for whole groups, so the learner could memorise it.
    assigned_by_group: bool = False
    # Absorbed labels whose dummies the learner sees, since slopes differ by level.
    sloped: tuple[str, ...] = ()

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
        if self.textbook and not self.traits.unpenalised:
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
    def label(self) -> str:
        """The learners, for the summary."""
        return ", ".join(dict.fromkeys(one.name for one in self.learners.values()))

    @property
    def traits(self) -> Traits:
        """What the learners are like."""
        return joint_traits(self.learners.values())

    @property
    def fold_traits(self) -> Traits:
        """What the folds must suit: the learners, and their rivals."""
        return joint_traits((*self.learners.values(), *self.rivals))

    @property
    def adapts(self) -> bool:
        """Whether the learners are ours, and go beyond the terms as written."""
        return self.traits.built_in and not self.traits.linear

    @property
    def flexible(self) -> bool:
        """Whether the folds must suit a learner that is not linear."""
        return not self.fold_traits.linear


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
    # The numbers that were absorbed, and the estimates if they are not.
    smooth: tuple[tuple[str, ...], Floats] | None = None
    bias_in_bands: float = 0.0  # that may remain, in a pooled effect's standard errors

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
            options.assigned_by_group,
            options.sloped,
        )
        task, columns, notes = fit.variables.task, fit.variables.columns, []
        total = fit.variables.total_variance
        found = checks.check_variables(
            task, self.data, columns, self.absorbed_df(False), total
        )
        if any(one.traits.unpenalised for one in options.learners.values()):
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
    """Drop singletons, make folds and absorb nested controls, until all agree.

    Each step can undo another: absorbing a control makes singletons, dropping rows
    changes the folds, and new folds may hold out the levels of another control.
    """
    _check_counts(data)
    rule, data = _fold_rule(data, folds, options)
    most = _most_dummies(data.nobs, options, can_absorb)
    # Beside effects, other models learn an outcome less its constants: no classes.
    absorbs = can_absorb or not options.learners["outcome"].traits.classifier
    singletons = 0
    if len(data.names.controls) > most:
        data = categories.absorb_dummies(data, most)
    while True:
        data = informative(data)
        if can_absorb:
            before, data = data.nobs, data.without_singletons()
            singletons += before - data.nobs
        _check_counts(data, singletons)
        splits, products = rule.splits(data), list[str]()
        if not data.template.categories:
            break
        review = categories.review(data, splits, most, absorbs, can_absorb)
        data, products = data.noting(*review.notes), review.project
        if not review.absorb:
            break
        data = data.map(partial(categories.absorbing, review.absorb))
    if singletons:
        text = (
            f"{singletons:,} singleton rows, each alone in a level of "
            f"{listing(data.names.absorbed)}, were dropped."
        )
        data = data.noting(Note(text))
    if rule.k is None:
        memorised = options.assigned_by_group
        data = data.noting(*categories.split_cluster_notes(splits[0], memorised))
    safeguard = Safeguard(
        options.traits,
        options.flexible,
        random=is_count(folds),
        interleaved=rule.interleaved,
        products=products,
        projects=can_absorb,
    )
    return Prepared(data, splits, options, _free_levels(data), safeguard)


def _fold_rule(data: Dataset, folds: Any, options: Options) -> tuple[FoldRule, Dataset]:
    """Read `folds`. Under HAC, interleave them if the learner must follow a trend."""
    in_time = options.covariance.kind == "HAC"
    n_rep = options.n_rep or automatic_repeats(data.nobs, folds, options)
    rule, data = read_folds(folds, data, n_rep, options.seed, in_time)
    if options.flexible and in_time and rule.k is not None:
        rule = replace(rule, interleaved=bool(trends(data, rule.k)))
    return rule, data


def automatic_repeats(nobs: int, folds: Any, options: Options) -> int:
    """Choose how many splits to take the median of.

    Beside the squared standard error, the variance between splits falls as 1 / n. So
    repeats in proportion to 1 / n keep its share, and the time, about constant.
    """
    random = is_count(folds) and folds > 1 and options.covariance.kind != "HAC"
    if not (random and options.fold_traits.repeated):
        return 1
    return int(np.clip(_REPEATED_ROWS // nobs, 1, _MOST_REPEATS))


def _most_dummies(nobs: int, options: Options, can_absorb: bool) -> float:
    """Give the most levels of a label that are left to the learner.

    Shrinking G dummies can bias an estimate by G / 4√n standard errors. The default is
    left as many as its splines have knots: a code fares alike as text and as a number.
    """
    traits = options.traits
    if options.textbook or not traits.built_in or (can_absorb and traits.unpenalised):
        return np.inf
    return most_levels(nobs) if options.flexible else (2 * nobs) ** 0.5


def _free_levels(data: Dataset) -> Ints:
    """Count each absorbed effect's parameters, beyond the constant."""
    counts = data.level_counts(lambda block: block.absorbed)
    return np.array(
        [
            np.count_nonzero(rows) - (factor.slope is None)
            for rows, factor in zip(counts, data.template.absorbed, strict=True)
        ],
        dtype=int,
    )


def _check_counts(data: Dataset, singletons: int = 0) -> None:
    if singletons and data.nobs < checks.MIN_ROWS:
        raise DataError(
            f"{singletons:,} of the {singletons + data.nobs:,} rows are alone in a "
            f"level of {listing(data.names.absorbed)}, which leaves {data.nobs}. Use "
            "coarser categories."
        )
    clusters = {way.name: len(way.levels) for way in data.template.clusters}
    checks.check_counts(data.nobs, len(data.names.targets), clusters)
