"""Absorb or cluster by the groups that a fit's residuals reveal."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit import categories, groups
from orthoreg.crossfit.contrasts import least_squares_residuals
from orthoreg.crossfit.dataset import Dataset, in_runs
from orthoreg.crossfit.engine import CrossFit
from orthoreg.crossfit.folds import is_count
from orthoreg.crossfit.group_search.anova import critical_score
from orthoreg.crossfit.group_search.candidates import (
    Candidate,
    SearchOptions,
    find_candidates,
    random_rows,
)
from orthoreg.crossfit.group_search.confounder import Confounder, can_absorb
from orthoreg.crossfit.group_search.confounding import (
    confounders,
    lesser_confounders,
    ruled_out,
)
from orthoreg.crossfit.group_search.dependence import (
    COSTLY,
    SHARE_BOTH,
    Clustering,
    assignment,
    can_cluster,
    dependence,
)
from orthoreg.crossfit.group_search.residuals import (
    ResidualAnalysis,
    sampled_share,
    with_residuals,
)
from orthoreg.crossfit.group_search.slopes import sloped_label
from orthoreg.crossfit.prepare import Options
from orthoreg.formula import Encoder
from orthoreg.notes import Note

_TOO_SMALL = 2.0  # a design effect at which errors that were asked for get a warning
_Found = list[Confounder] | Clustering | None


class GroupSearch:
    """The rows and the options of a fit, with the groups that were found so far.

    Each ``review`` method absorbs or clusters by what it finds, and tells whether the
    nuisances must be fitted again. `ways` is the most ways of clusters that the model
    takes, `slopes` whether it can absorb slopes, and `takes_absorb` if it has absorb().
    """

    def __init__(
        self,
        data: Dataset,
        options: Options,
        encoder: Encoder,
        ways: int,
        slopes: bool,
        takes_absorb: bool,
    ) -> None:
        self.data, self._drawn = data.keeping(partial(random_rows, data.nobs))
        self.options, errors = options, options.covariance
        self.notes: tuple[Note, ...] = ()
        self.absorbed_numbers: tuple[str, ...] = ()  # that could have stayed smooth
        self.bias = 0.0  # the sum of `Confounder.bias`
        self._ways = 1 if errors.jackknife else ways
        # Errors that the caller has chosen stay as they are.
        self._errors_chosen = (
            bool(encoder.clusters)
            or errors.groups is not None
            or (options.cov_arguments[0] is not None and errors.kind != "cluster")
        )
        self._allowed = SearchOptions(
            absorbs=options.adapts,
            slopes=options.adapts and slopes,
            takes_absorb=takes_absorb,
            assignment=errors.kind != "HAC",
            dependence=errors.kind != "HAC",
            flexible=options.flexible,
            memorises=options.traits.memorises,
            passed_over=encoder.passed_over,
        )
        self._promising: set[groups.GroupingVariable] = set()

    @cached_property
    def candidates(self) -> list[Candidate]:
        """What could name groups. The textbook estimator takes the formula as it is."""
        if self.options.textbook:
            return []
        return find_candidates(self.data, self._drawn, self._allowed.passed_over)

    def keeping_smooth(
        self, names: Sequence[str], rival: bool = False
    ) -> "GroupSearch":
        """Give a search that takes some numbers as measurements, as I() asks.

        A `rival` to absorbing them does not start by holding their values out whole.
        """
        other = copy.copy(self)
        sources = {one.variable.source for one in self.candidates if one.name in names}
        other.candidates = [
            replace(one, nominal=False) if one.variable.source in sources else one
            for one in self.candidates
            if not (one.variable.part and one.variable.source in sources)
        ]
        other._ways = max(len(self.data.template.clusters), 1)
        other._allowed = replace(self._allowed, smooth=tuple(names) if rival else ())
        return other

    def outcome_shares(
        self, name: str, data: Dataset, residuals: Blocks[Floats]
    ) -> bool:
        """Tell whether rows with the same value of a number share a residual e."""
        rows = _holding(residuals, data)
        named = [one.group for one in self.candidates if one.name == name]
        scores = ResidualAnalysis(rows, self.candidates, set()).sharing(named)
        return any(score[1] > critical_score(1) for score in scores)

    def has_lasting_shocks(
        self, name: str, data: Dataset, residuals: Blocks[Floats]
    ) -> bool:
        """Tell whether a number marks units whose e lasts in time, and whose u not."""
        rows = _holding(residuals, data)
        analysis = ResidualAnalysis(rows, self.candidates, set())
        runs = [x for unit, _, x in analysis.neighbours() if unit and unit.name == name]
        bar = critical_score(len(runs))
        scores = (analysis.analyse(group).score for group in runs)
        return any(of_u < bar < of_e for of_u, of_e in scores)

    def review_unidentified(self) -> bool:
        """Look for assignment by group, if the controls determine a treatment."""
        return self._review(self.data.map(with_residuals), fitted=False)

    def review_least_squares(self, fit: CrossFit) -> bool:
        """Look for what a learner would memorise, and so hide from its residuals."""
        some = partial(in_runs, sampled_share(fit.data))
        residuals = least_squares_residuals(fit.variables.task, some)
        return self._review(fit.data, fitted=False, of_sample=residuals)

    def review_residuals(self, data: Dataset, residuals: Blocks[Floats]) -> bool:
        """Look for confounding and dependence in a cross-fit's residuals."""
        return self._review(_holding(residuals, data), fitted=True)

    def review_confounding(self, data: Dataset, residuals: Blocks[Floats]) -> bool:
        """Look for confounding alone."""
        if not self._allowed.absorbs:
            return False
        rows = _holding(residuals, data)
        analysis = ResidualAnalysis(rows, self.candidates, self._promising)
        for confounder in (found := confounders(analysis, self._allowed)):
            self._absorb(confounder)
        return bool(found)

    def _review(
        self, rows: Dataset, fitted: bool, of_sample: Blocks[Floats] | None = None
    ) -> bool:
        find, changed = _after_fit if fitted else _before_fit, False
        while True:
            analysis = ResidualAnalysis(
                rows, self.candidates, self._promising, of_sample
            )
            if not (found := find(analysis, self._allowed)):
                again = changed or (fitted and self._show_label(analysis))
                if fitted and self._allowed.absorbs and not again:
                    left = (one.group for one in ruled_out(analysis, self._allowed))
                    self.notes += tuple(map(_left_uncontrolled, left))
                return again
            if isinstance(found, list):
                for confounder in found:
                    self._absorb(confounder)
                return True
            alone = analysis.holds_clusters(found.group)
            if self._cluster(found, alone):
                if found.assigned:
                    return True
                # A second way of clustering shows in the same residuals.
                rows, changed = groups.clustering(found.group, rows, alone), True

    def _show_label(self, analysis: ResidualAnalysis) -> bool:
        """Give the default learner a label's dummies, once all else is settled."""
        options = self.options
        if not all(one.traits.repeated for one in options.learners.values()):
            return False
        if (name := sloped_label(analysis, options.sloped)) is None:
            return False
        self.options = replace(options, sloped=(*options.sloped, name))
        text = f"The controls' slopes differed by {name}, so they were learnt by level."
        self.notes += (Note(text),)
        return True

    def _absorb(self, found: Confounder) -> None:
        group = found.group
        self.data = groups.absorbing(group, self.data)
        self.bias += found.bias
        count = len(self.data.template.absorbed[-1].levels)
        what = "slopes" if group.slope else "groups"
        self.notes += (
            Note(f"{found.reason}, so those {count:,} {what} were absorbed."),
        )
        first, *others = group.variables
        if group.columns and not (others or group.slope or first.zone):
            self.absorbed_numbers += (first.name,)

    def _cluster(self, found: Clustering, alone: bool) -> bool:
        """Cluster by a group, or else say why not and stop looking for its kind."""
        group, options = found.group, self.options
        memorised = bool(found.assigned) and options.flexible
        costly = bool(found.design_effect > _TOO_SMALL)
        data = groups.clustering(group, self.data, alone)
        count = len(data.template.clusters[-1].levels)
        possible = len(data.template.clusters) <= self._ways
        possible &= not is_count(options.folds) or count >= options.folds
        if not possible or (self._errors_chosen and not memorised):
            if found.assigned:
                self._allowed = replace(self._allowed, assignment=False)
            else:
                self._allowed = replace(self._allowed, dependence=False)
            if not found.duplicates and (memorised or costly):
                self.notes += (_errors_too_small(found, self._errors_chosen),)
            return False

        text, self.data = found.reason, data
        self.options = replace(
            options,
            clustered=options.clustered or not found.duplicates,
            assigned_by_group=options.assigned_by_group or memorised,
        )
        if found.duplicates:
            text += ", so they share a fold"
            if data.template.frequencies is None:
                text += (
                    ". Each still counts as an observation. If they only repeat one, "
                    "as after a merge, drop them, or the errors are too small"
                )
        elif self.options.covariance.kind == "cluster":
            text += f", so errors are clustered by {group.name} ({count:,} groups)"
        else:
            text += f", so the folds keep each {group.name} whole"
            if costly:
                self.notes += (_errors_too_small(found, chosen=True),)
        is_label = options.adapts and group.name in data.template.absorbable
        if is_label and found.assigned == group:
            self.data = categories.without_dummies(group.name, data)
            self.candidates = [x for x in self.candidates if x.name != group.name]
            text += ". It cannot also be a control, and is taken to vary at random"
        self.notes += (Note(f"{text}."),)
        return True


def _holding(residuals: Blocks[Floats], data: Dataset) -> Dataset:
    return replace(data, blocks=data.blocks.map(with_residuals, residuals))


def _before_fit(analysis: ResidualAnalysis, allowed: SearchOptions) -> _Found:
    """Look for assignment by group, and then for a number that is only a code."""
    possible = allowed.assignment and (allowed.memorises or analysis.has_ties)
    if possible and (found := assignment(analysis, allowed)):
        return found
    return _code(analysis, allowed) if allowed.flexible else None


def _code(analysis: ResidualAnalysis, allowed: SearchOptions) -> _Found:
    """Find a number of many values whose effect is nothing like a curve.

    Steps and trees would fit it in part. Their errors would bias the estimate, and yet
    the residuals of a group, each fitted from the others, would seem unrelated.
    """
    most = groups.most_levels(analysis.data.nobs)
    scores = {
        one: analysis.roughness(one)
        for one in analysis.candidates
        if one.group.columns
        and one.name not in (*analysis.rows.names.absorbed, *allowed.smooth)
        and analysis.n_groups(one.group) >= most + 1
    }
    bar = critical_score(4 * len(scores))  # u and e, each at half the level
    for one in sorted(scores, key=lambda one: (not one.nominal, -scores[one].max())):
        group, score = one.group, scores[one]
        if score.max() <= bar:
            continue
        if allowed.absorbs and one.nominal:
            if can_absorb(group, analysis.data, needed=score[1] > bar):
                return [Confounder.sharing(group)]
        elif allowed.dependence and score.min() > 1 and can_cluster(group, analysis):
            # The learner fits a few large groups in full, unless they are held out.
            table = analysis.analyse(group)
            if table.effective_groups > most and table.design_effect > COSTLY:
                text = f"Rows with the same {group.name} {SHARE_BOTH}"
                return Clustering(group, text)
    return None


def _after_fit(analysis: ResidualAnalysis, allowed: SearchOptions) -> _Found:
    """Look for confounding, and once there is none, for dependence."""
    if allowed.absorbs and (found := confounders(analysis, allowed)):
        return found
    if allowed.dependence and (shared := dependence(analysis, allowed)):
        return shared
    found = lesser_confounders(analysis) if allowed.slopes else []
    # They would half fit any cells that the formula has left out.
    return None if found and ruled_out(analysis, allowed) else found


def _errors_too_small(found: Clustering, chosen: bool) -> Note:
    """Warn of dependence that the errors leave out."""
    what = "Leave out cluster= and cov_type=, or cluster" if chosen else "Cluster"
    return Note(
        f"{found.reason}, which the standard errors do not allow for, so they may be "
        f"far too small. {what} by a column that marks those groups.",
        warning=True,
    )


def _left_uncontrolled(group: groups.Group) -> Note:
    """Tell of a confounder that only another formula would remove."""
    text = (
        f"Within rows with the same {group.name}, the effect differs from this "
        "estimate by over its error"
    )
    if group.spans_time:
        return Note(
            f"{text}. If the effect lasts for some periods, add the treatment's lags "
            "as controls. If units have their own trends, make a column that marks "
            "each unit and quarter, or such a span, and control for it with C().",
            warning=True,
        )
    name, crossed = group.name, len(group.variables) > 1
    term = f"absorb({name})" if crossed else f"C({name}) to nuisance()"
    text += f", so they may confound it. To control for them, add {term}."
    # A formula can ask for effects that add up. It seldom asks for a smooth curve.
    return Note(text, warning=not (crossed or name.startswith("I(")))
