"""Cross-fit a model's nuisances, and again for as long as groups share residuals."""

import copy
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit.checks import Findings
from orthoreg.crossfit.cutoff import check_cutoffs
from orthoreg.crossfit.dataset import Source
from orthoreg.crossfit.engine import CrossFit
from orthoreg.crossfit.group_search.search import GroupSearch
from orthoreg.crossfit.prepare import Options, Prepared, Progress, prepare
from orthoreg.design import Design
from orthoreg.errors import IdentificationError, OrthoregError
from orthoreg.inference.effects import Effects
from orthoreg.models.estimand import Estimand, Repeat
from orthoreg.notes import Note, listing

_MAX_FITS = 10
_CLEARLY = 1.2  # times the squared error


def cross_fit(
    estimand: Estimand, source: Source, options: Options, only: int | None = None
) -> tuple[Prepared, list[Repeat]]:
    """Fit the nuisances in every repeat, or in `only` one.

    The first repeat settles which groups are absorbed or clustered by, for all of them.
    """
    data, folds = source.read(estimand.requests, options)
    data = estimand.prepare(data)
    if options.adapts and data.nobs:
        check_cutoffs(data)
    search = GroupSearch(
        data,
        options,
        estimand.encoder,
        estimand.ways,
        estimand.slopes,
        takes_absorb="absorb" in estimand.markers,
    )
    with closing(Progress(options.progress)) as progress:
        stage = _FirstStage(estimand, folds, progress)
        prepared, first = stage.choose(search)
        once = options.n_rep is None and estimand.is_steady(first.fit)
        numbers = range(1 if once else len(prepared.splits)) if only is None else [only]
        return prepared, [
            stage.learn(*prepared.start(number, progress)) if number else first
            for number in progress.track(numbers, len(numbers))
        ]


@dataclass(frozen=True)
class _FirstStage:
    """The steps of cross-fitting one model."""

    estimand: Estimand
    folds: Any
    progress: Progress

    def choose(self, search: GroupSearch) -> tuple[Prepared, Repeat]:
        """Settle the first repeat, and set it against one that absorbs no number.

        An absorbed number leaves the learner, and its products go with it. So it stays
        a measurement if that predicts clearly better and leaves nothing in its groups.
        """
        start = copy.copy(search)
        prepared, first = self.settle(search)
        if not (names := search.absorbed_numbers):
            return prepared, first
        absorbed = self.estimand.residuals(first)[0]
        enough = _mean_square(absorbed) / _CLEARLY
        with suppress(OrthoregError):  # then there is no other estimate
            smooth = self.settle(start.keeping_smooth(names), refit=False)[1]
            estimates = self.estimand.residuals(self.estimand.corrected(smooth))[1]
            prepared = replace(prepared, smooth=(names, estimates))
            promising = _mean_square(self.estimand.residuals(smooth)[0]) < enough
            # One at a time, or a code would be released by a measurement's gain.
            for name in names if promising else ():
                # Fitting a unit's own shocks in time removes no confounding, and brings
                # Nickell's bias if the effect lags.
                if start.has_lasting_shocks(name, first.fit.data, absorbed):
                    continue
                search = start.keeping_smooth([name], rival=True)
                others, rival = self.settle(search)
                left = self.estimand.residuals(rival)[0]
                shared = start.outcome_shares(name, rival.fit.data, left)
                if _mean_square(left) < enough and not shared:
                    both = search.absorbed_numbers, estimates
                    return replace(others, smooth=both if both[0] else None), rival
        return prepared, first

    def settle(
        self, search: GroupSearch, refit: bool = True
    ) -> tuple[Prepared, Repeat]:
        """Fit the first repeat, until the search for groups finds nothing more."""
        for fits_left in reversed(range(_MAX_FITS)):
            try:
                prepared = self._prepare(search)
                fit, findings = prepared.start(0, self.progress)
            except IdentificationError:
                if fits_left and search.candidates and search.review_unidentified():
                    continue
                raise
            searching = fits_left and search.candidates
            if searching and search.review_least_squares(fit):
                continue
            first = self.learn(fit, findings)
            if not (searching and refit):
                break
            if not self._review(search, first):
                break
        data = prepared.data.noting(*search.notes)
        return replace(prepared, data=data, bias_in_bands=search.bias), first

    def learn(self, fit: CrossFit, findings: Findings) -> Repeat:
        """Fit the model's nuisances on one split."""
        crossed = self.estimand.cross_fit(fit)
        data, seen = crossed.data.keeping(_without_controls)
        sample = self.estimand.sample(crossed.with_data(data), findings)
        return Repeat(crossed, findings, sample, seen)

    def _review(self, search: GroupSearch, repeat: Repeat) -> bool:
        """Search the residuals; tell whether the nuisances must be fitted again.

        In their sum, a treatment that a group raises would hide one that it lowers.
        """
        data, residuals = repeat.fit.data, partial(self.estimand.residuals, repeat)
        if search.review_residuals(data, residuals()[0]):
            return True
        count = self.estimand.n_residuals
        each = range(count if count > 1 else 0)
        return any(search.review_confounding(data, residuals(j)[0]) for j in each)

    def _prepare(self, search: GroupSearch) -> Prepared:
        estimand, options = self.estimand, search.options
        can_absorb = "absorb" in estimand.markers
        found = prepare(
            search.data, self.folds, options, can_absorb, estimand.informative
        )
        cov_type, cov_kwds, use_t = options.cov_arguments
        if cov_type is None and not cov_kwds and options.clustered:
            chosen = estimand.default_cov_type(found.splits[0]), None, use_t
            found = replace(found, options=replace(options, cov_arguments=chosen))
        return found


def smooth_notes(prepared: Prepared, effects: Effects) -> list[Note]:
    """Give the other estimate too, if absorbing a number moved it by over an error."""
    if prepared.smooth is None:
        return []
    terms, before = prepared.smooth
    with np.errstate(divide="ignore", invalid="ignore"):
        moved = np.abs(before - effects.params) / effects.std_err
    at = int(np.argmax(moved := np.nan_to_num(moved)))
    text = (
        f"With only a smooth curve in {listing(terms)}, {effects.names[at]} would "
        f"be about {before[at]:.3g}, and not {effects.params[at]:.3g}. To ask for "
        f"that, write {listing([f'I({term})' for term in terms])} in nuisance()."
    )
    return [Note(text)] if moved[at] > 1 else []


def _mean_square(residuals: Blocks[Floats]) -> float:
    """Give that of the structural residual; see `Estimand.residuals`."""
    squares, weight = residuals.reduce(lambda x: x[:, 2] @ x[:, 1:2] ** [2, 0])
    return float(squares / weight)


def _without_controls(block: Design) -> Design:
    return replace(block, dense=np.empty((block.nobs, 0)), sparse=None, columns={})
