"""Cross-fit a model's nuisances, and again for as long as groups share residuals."""

import copy
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit import categories, groups, remedies, survey
from orthoreg.crossfit.checks import Findings
from orthoreg.crossfit.contrasts import least_squares_residuals
from orthoreg.crossfit.cutoff import check_cutoffs
from orthoreg.crossfit.dataset import Dataset, Source
from orthoreg.crossfit.engine import CrossFit
from orthoreg.crossfit.folds import is_count
from orthoreg.crossfit.groups import Candidate, Key
from orthoreg.crossfit.prepare import Options, Prepared, Progress, prepare
from orthoreg.crossfit.remedy import Remedy, Scope
from orthoreg.crossfit.survey import Survey
from orthoreg.design import Design, Names
from orthoreg.errors import IdentificationError, OrthoregError
from orthoreg.models.estimand import Estimand, Repeat, Solution
from orthoreg.notes import Note, listing

_MAX_FITS = 10
_TOO_SMALL = 2.0  # a design effect at which errors that were asked for get a warning


def cross_fit(
    estimand: Estimand, source: Source, options: Options, only: int | None = None
) -> tuple[Prepared, list[Repeat]]:
    """Fit the nuisances in every repeat, or in `only` one."""
    data, folds = source.read(estimand.requests, options)
    data = estimand.prepare(data)
    if options.adapts and data.nobs:
        check_cutoffs(data)
    with closing(Progress(options.progress)) as progress:
        stage = _FirstStage(estimand, data, folds, options, progress)
        prepared, first = stage.settle()
        numbers = range(len(prepared.splits)) if only is None else [only]
        return prepared, [
            stage.repeat(prepared, number) if number else first
            for number in progress.track(numbers, len(numbers))
        ]


class _FirstStage:
    """The rows and the options of a fit, with the remedies that it has found."""

    def __init__(
        self,
        estimand: Estimand,
        data: Dataset,
        folds: Any,
        options: Options,
        progress: Progress,
    ) -> None:
        self.estimand, self.folds, self.progress = estimand, folds, progress
        self.data, self.sampled = data.keeping(partial(survey.at_random, data.nobs))
        self.options, errors = options, options.covariance
        # Errors that the caller has chosen stay as they are.
        self.chosen = bool(estimand.encoder.clusters) or errors.groups is not None
        self.chosen |= options.cov_arguments[0] is not None and errors.kind != "cluster"
        self.ways = 1 if errors.jackknife else estimand.ways
        absorbs, in_time = options.adapts, errors.kind == "HAC"
        self.scope = Scope(
            absorbs,
            slopes=absorbs and "absorb" in estimand.markers,
            assigns=not in_time,
            clusters=not in_time,
            flexible=options.flexible,
            trees=options.traits.memorises,
            passed_over=estimand.encoder.passed_over,
        )
        self.hinted: set[Key] = set()
        self.notes: tuple[Note, ...] = ()
        self.numbers: tuple[str, ...] = ()  # that were absorbed, and could be smooth

    @cached_property
    def keys(self) -> list[Candidate]:
        """What rows may share. The textbook estimator takes the formula as it is."""
        if self.options.textbook:
            return []
        return survey.keys_of(self.sampled, self.scope.passed_over)

    def settle(self, refit: bool = True) -> tuple[Prepared, Repeat]:
        """Fit the first repeat, until no group asks for a further remedy."""
        start = copy.copy(self)
        for fits_left in range(_MAX_FITS)[::-1]:
            try:
                prepared = self._prepare()
                fit, findings = prepared.start(0, self.progress)
            except IdentificationError:
                # The controls may seem to determine a treatment that is set by group.
                rows = self.data.map(survey.with_residuals)
                if fits_left and self.keys and self._remedy(remedies.before_fit, rows):
                    continue
                raise
            if looks := fits_left and self.keys:
                some = partial(survey.sampled, fit.data.nobs)
                residuals = least_squares_residuals(fit.variables.task, some)
                if self._remedy(remedies.before_fit, fit.data, residuals):
                    continue
            first = self._finish(fit, findings)
            if not (looks and refit):
                break
            residuals = self.estimand.residuals(first)[0]
            blocks = first.fit.data.blocks.map(survey.with_residuals, residuals)
            rows = replace(first.fit.data, blocks=blocks)
            if not self._remedy(remedies.after_fit, rows):
                break
        data = prepared.data.noting(*self.notes)
        smooth = self.numbers, partial(start._smooth, self.numbers)
        return replace(prepared, data=data, smooth=smooth), first

    def _smooth(self, names: Sequence[str]) -> Floats:
        """Estimate the effects with some numbers taken as measurements, as by I()."""
        own = {one.key.source for one in self.keys if one.key.name in names}
        self.keys = [
            replace(one, nominal=False) if one.key.source in own else one
            for one in self.keys
            if not (one.key.part and one.key.source in own)
        ]
        self.ways = max(len(self.data.template.clusters), 1)
        return self.estimand.residuals(self.settle(refit=False)[1])[1]

    def repeat(self, prepared: Prepared, number: int) -> Repeat:
        """Cross-fit one split."""
        return self._finish(*prepared.start(number, self.progress))

    def _finish(self, fit: CrossFit, findings: Findings) -> Repeat:
        crossed = self.estimand.cross_fit(fit)
        data, seen = crossed.data.keeping(_without_controls)
        sample = self.estimand.sample(crossed.with_data(data), findings)
        return Repeat(crossed, findings, sample, seen)

    def _prepare(self) -> Prepared:
        estimand, options = self.estimand, self.options
        can_absorb = "absorb" in estimand.markers
        found = prepare(
            self.data, self.folds, options, can_absorb, estimand.informative
        )
        cov_type, cov_kwds, use_t = options.cov_arguments
        if cov_type is None and not cov_kwds and options.clustered:
            chosen = estimand.default_cov_type(found.splits[0]), None, use_t
            found = replace(found, options=replace(options, cov_arguments=chosen))
        return found

    def _remedy(
        self,
        find: Callable[[Survey, Scope], list[Remedy]],
        rows: Dataset,
        residuals: Blocks[Floats] | None = None,
    ) -> bool:
        """Apply what the rows' residuals ask for, and tell whether to fit again."""
        again = False
        while found := find(
            Survey(rows, self.keys, self.hinted, residuals), self.scope
        ):
            if found[0].absorb:
                self._absorb(found)
                return True
            if self._cluster(found[0]):
                if found[0].assigned:
                    return True
                # A second way of clustering shows in the same residuals.
                rows = groups.clustering(found[0].group, rows, found[0].nests)
                again = True
        return again

    def _absorb(self, found: Sequence[Remedy]) -> None:
        for remedy in found:
            group, before = remedy.group, len(self.data.template.absorbed)
            self.data = groups.absorbing(group, self.data)
            count = len(self.data.template.absorbed[before].levels)
            what = "slopes" if group.slope else "groups"
            text = f"{remedy.text}, so those {count:,} {what} were absorbed."
            self.notes += (Note(text),)
            key, *others = group.keys
            plain = not (others or group.slope or key.part or key.zone)
            if plain and isinstance(key.source, int):
                self.numbers += (key.name,)

    def _cluster(self, remedy: Remedy) -> bool:
        """Cluster by a group, or else say why not and stop looking for its kind."""
        group, options, scope = remedy.group, self.options, self.scope
        by_heart = bool(remedy.assigned) and scope.flexible
        costly = bool(remedy.design_effect > _TOO_SMALL)
        data = groups.clustering(group, self.data, alone=remedy.nests)
        count = len(data.template.clusters[-1].levels)
        fits = len(data.template.clusters) <= self.ways
        fits &= not is_count(self.folds) or count >= self.folds
        if not fits or (self.chosen and not by_heart):
            done: Any = {"assigns" if remedy.assigned else "clusters": False}
            self.scope = replace(scope, **done)
            if not remedy.copies and (by_heart or costly):
                self.notes += (_too_small(remedy, self.chosen),)
            return False
        text, self.data = remedy.text, data
        if not remedy.copies:
            options = replace(options, clustered=True)
            if options.covariance.kind == "cluster":
                text += f", so errors are clustered by {group.name} ({count:,} groups)"
            else:
                text += f", so the folds keep each {group.name} whole"
                self.notes += (_too_small(remedy, True),) * costly
        label = scope.absorbs and group.name in data.template.absorbable
        if label and remedy.assigned == group:
            self.data = categories.without_dummies(group.name, data)
            self.keys = [one for one in self.keys if one.key.name != group.name]
            text += ". It cannot also be a control, and is taken to vary at random"
        by_heart |= options.assigned_by_group
        self.options = replace(options, assigned_by_group=by_heart)
        self.notes += (Note(f"{text}."),)
        return True


def _too_small(remedy: Remedy, chosen: bool) -> Note:
    """Warn of dependence that the errors leave out."""
    what = "Leave out cluster= and cov_type=, or cluster" if chosen else "Cluster"
    return Note(
        f"{remedy.text}, which the standard errors do not allow for, so they may be "
        f"far too small. {what} by a column that marks those groups.",
        warning=True,
    )


def smooth_notes(prepared: Prepared, solution: Solution, names: Names) -> list[Note]:
    """Give the other estimate too, if absorbing a number moved it by over an error."""
    if prepared.smooth is None or not prepared.smooth[0]:
        return []
    try:
        terms, before = prepared.smooth[0], prepared.smooth[1]()
    except OrthoregError:  # then there is no other estimate
        return []
    with np.errstate(divide="ignore", invalid="ignore"):
        moved = np.abs(before - solution.params) / np.sqrt(solution.cov.diagonal())
    at = int(np.argmax(moved := np.nan_to_num(moved)))
    text = (
        f"With only a smooth curve in {listing(terms)}, {names.treatments[at]} would "
        f"be about {before[at]:.3g}, and not {solution.params[at]:.3g}. To ask for "
        f"that, write {listing([f'I({term})' for term in terms])} in nuisance()."
    )
    return [Note(text)] if moved[at] > 1 else []


def _without_controls(block: Design) -> Design:
    return replace(block, dense=np.empty((block.nobs, 0)), sparse=None, columns={})
