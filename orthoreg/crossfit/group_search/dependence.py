"""Find the groups to cluster by: a treatment is set for them, or they share shocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from orthoreg.crossfit.group_search.anova import Anova, critical_score
from orthoreg.crossfit.group_search.candidates import Candidate, SearchOptions, crossed
from orthoreg.crossfit.group_search.residuals import (
    MANY_CLUSTERS,
    ResidualAnalysis,
    least_within_share,
)
from orthoreg.crossfit.groups import Group
from orthoreg.errors import IdentificationError
from orthoreg.notes import listing

SHARE_BOTH = "share the residuals of both treatment and outcome"
COSTLY = 1.1  # a design effect
_MEMORISED = 0.1  # a treatment's share of variance within groups that trees can learn
# The fewest groups to cluster by. With fewer, the controls determine the treatment.
# A pair, or a label that would stop being a control, needs more.
_MIN_GROUPS, _MANY_GROUPS = 8, 20
_MIN_EFFECTIVE_GROUPS = 4.8  # by Kish's count


@dataclass(frozen=True)
class Clustering:
    """A group to cluster by, and the evidence in words."""

    group: Group
    reason: str
    design_effect: float = np.inf
    assigned: Group | None = None  # for which the treatment is set
    duplicates: bool = False  # and so is the outcome, so the rows are only repeated


def assignment(analysis: ResidualAnalysis, allowed: SearchOptions) -> Clustering | None:
    """Find the coarsest groups within which a treatment or instrument is constant."""
    found = [x for x in analysis.singles_and_pairs() if _assigns(x, analysis, allowed)]
    if not found:
        return None
    members = min(found, key=lambda members: analysis.n_groups(crossed(members)))
    group, rows = crossed(members), analysis.rows
    if analysis.within_share(analysis.codes(group))[0] < 1e-9:  # the outcome too
        if not allowed.flexible or rows.clusters:
            return None
        text = f"Rows with the same {group.name} are copies"
        return Clustering(group, text, assigned=group, duplicates=True)
    what = "instrument" if rows.names.instruments else "treatment"
    text = f"The {what} is set for all rows with the same {group.name}"
    cost = analysis.analyse(group).design_effect if analysis.scores.any() else np.inf
    return Clustering(_coarser(analysis, members, group), text, cost, assigned=group)


def _assigns(
    members: Sequence[Candidate], analysis: ResidualAnalysis, allowed: SearchOptions
) -> bool:
    """Tell whether a treatment is set for groups that would make new clusters."""
    group, single = crossed(members), len(members) == 1
    absorbable = allowed.absorbs and single
    bar = least_within_share(analysis.data)[1:].min()
    if allowed.memorises and not absorbable:
        bar = _MEMORISED
    if not (analysis.within_share(analysis.codes(group))[1:] < bar).any():
        return False
    label = group.name in analysis.rows.absorbable
    fewest = _MIN_GROUPS if single and not label else _MANY_GROUPS
    if analysis.n_groups(group) < fewest:
        return False
    if absorbable:
        _check_mixed(members[0], analysis, bar)
    # A label's dummies would leave the treatment nothing, whatever the clusters.
    new = (allowed.absorbs and label) or not analysis.lies_in_clusters(group)
    return new and analysis.analyse(group).effective_groups >= _MIN_EFFECTIVE_GROUPS


def _check_mixed(one: Candidate, analysis: ResidualAnalysis, bar: float) -> None:
    """Refuse a group that one treatment needs as a control, and another is set for."""
    rows, group = analysis.rows, one.group
    names, codes = rows.names, analysis.codes(group)
    if names.instruments or names.varying or not (one.control and one.nominal):
        return
    scaled = (rows.treatment - rows.treatment.mean(axis=0)).T
    between = [np.bincount(codes, x) ** 2 @ (1 / np.bincount(codes)) for x in scaled]
    fixed = between >= (1 - bar) * (scaled**2).sum(axis=1)
    gap, error, _ = analysis.analyse(group).hausman
    needed = group.name in rows.absorbable or gap > 3 * error
    if needed and fixed.any() and not fixed.all():
        shown = listing(np.array(names.treatments)[fixed].tolist())
        raise IdentificationError(
            f"{shown} is the same in all rows with the same {group.name}, which cannot "
            f"then be controlled for. For the other effects, take {shown} out of "
            f"treat(). For its own, take {group.name} out of nuisance() and cluster "
            "by it."
        )


class _Suspect(NamedTuple):
    """A group whose rows may depend on each other."""

    members: tuple[Candidate, ...]
    group: Group
    rows: str  # in words
    cluster: Group | None = None  # by default, the group or a part of it


def dependence(analysis: ResidualAnalysis, allowed: SearchOptions) -> Clustering | None:
    """Find the groups whose rows most depend on each other, across any clusters."""
    ways, absorbed = analysis.rows.clusters, analysis.rows.names.absorbed
    if len(ways) > 1:
        return None
    across = pd.factorize(ways[0].codes)[0] if ways else None
    tested = [
        one
        for one in _suspects(analysis)
        # What a line leaves of a number's effect is misfit, and not dependence.
        if (
            allowed.flexible
            or all(isinstance(x.variable.source, str) for x in one.members)
        )
        and one.group.name not in absorbed
    ]
    bar, found = critical_score(2 * len(tested)), []
    for one in tested:
        if not _is_dependent(table := analysis.analyse(one.group, across), bar):
            continue
        cluster = one.cluster or _coarser(analysis, one.members, one.group)
        if can_cluster(cluster, analysis):
            text = f"{one.rows} {SHARE_BOTH}"
            found.append(Clustering(cluster, text, table.design_effect))
    return max(found, key=lambda one: round(one.design_effect, 6), default=None)


def _is_dependent(table: Anova, bar: float) -> bool:
    """Ask for clear evidence in one residual and some in the other, and a real cost."""
    shared = table.score.max() > bar and table.score.min() > 1
    return shared and table.design_effect > COSTLY


def _suspects(analysis: ResidualAnalysis) -> Iterator[_Suspect]:
    """Yield each candidate, the leading pairs of them, and neighbours in time."""
    for members in analysis.singles_and_pairs():
        group = crossed(members)
        yield _Suspect(members, group, f"Rows with the same {group.name}")
    for unit, time, group in analysis.neighbours():
        count = max(MANY_CLUSTERS, time.periods**0.5)
        runs = Group((time.runs(max(int(time.periods // count), 1)),))
        rows = f"Rows that are neighbours in {time.name}"
        if unit is None:
            yield _Suspect((time,), group, rows, runs)
            continue
        own = unit.group
        enough = analysis.n_groups(own) >= min(MANY_CLUSTERS, time.periods / 4)
        rows += f", and have the same {unit.name},"
        yield _Suspect((unit, time), group, rows, own if enough else runs)


def _coarser(
    analysis: ResidualAnalysis, members: Sequence[Candidate], group: Group
) -> Group:
    """Prefer to a pair the member, of many levels, that gives the larger variance.

    Shocks that a brand's stores share in a week are seldom new in each brand and week.
    """
    parts = [one.group for one in members]
    tables = {part: analysis.analyse(part) for part in parts}
    enough = [part for part in parts if tables[part].n_groups >= MANY_CLUSTERS]
    return max(enough, key=lambda x: tables[x].clustered_variance, default=group)


def can_cluster(group: Group, analysis: ResidualAnalysis) -> bool:
    """Tell whether groups are new as clusters, and many and even enough."""
    table = analysis.analyse(group)
    # The rows at a mass point, such as no discount, are no unit, and would fill a fold.
    if table.has_mass_point and table.largest > analysis.rows.counts.sum() / 5:
        return False
    return table.informative_groups >= _MIN_GROUPS and not analysis.lies_in_clusters(
        group
    )
