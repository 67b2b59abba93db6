"""One split of `did`, in the terms of the first stage that all models share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks, InMemory
from orthoreg.crossfit.checks import Findings
from orthoreg.crossfit.engine import CrossFit
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.models.did.aggregates import Aggregates
from orthoreg.models.did.comparisons import Cells
from orthoreg.models.did.controls import clustered_if_set_per_level, coarsened
from orthoreg.models.did.estimates import Estimated, estimates
from orthoreg.models.did.nuisances import FirstStage, rows_of
from orthoreg.models.estimand import Estimand, Repeat
from orthoreg.notes import Note, listing


@dataclass
class Diagnostics:
    """What one split's comparisons say of the controls."""

    # By unit: its weight in the effect, which is (D − p) / (1 − p) up to a factor and
    # so a residual of adoption; its residuals' sum after adoption; and their number.
    totals: Floats
    no_overlap: set[int] = field(default_factory=set)  # cohorts
    no_propensity: set[int] = field(default_factory=set)

    def watch(self, first: FirstStage) -> Iterator[Estimated]:
        """Yield the comparisons' estimates, and take note of each."""
        for found in estimates(first):
            one, score = found.comparison, found.score
            if first.learns and found.odds is None:
                self.no_propensity.add(one.cohort)
            if first.learns and not found.overlaps:
                self.no_overlap.add(one.cohort)
            if first.learns and (rows := first.cells.rows_after(one)):
                signed, left, size = self.totals
                signed[found.units] += rows * (score.w1 - score.balanced)
                left[found.units] += rows * score.residuals[one.after].mean(axis=0)
                size[found.units] += rows
            yield found


class Staggered(Estimand):
    """ATT(g, t) = E[Y_t − Y_t(0) | adoption in g], and its means.

    Its rows are the units. They are always in memory, so it may hold the panel.
    """

    label = "DidGMM"
    title = "Difference in Differences Results"
    clustered = True
    ways = 1  # that are found unasked
    # Set for each fit.
    cells: Cells
    regrouped: dict[
        Any, Cells
    ]  # by the names of the groups and clusters that are found
    correction: str | None  # of the clusters' residuals: "CR2" or "CR3"

    def __init__(self, control: str, notes: Sequence[Note], gathered: bool) -> None:
        self.control = control
        self.notes, self.gathered = notes, gathered  # how the frame was read

    def bind(self, encoder: Encoder) -> Self:
        """Refuse what the comparison of cohorts cannot use."""
        names = encoder.names
        if names.absorbed:
            raise OrthoregError(
                "did does not take absorb(): it removes the effects of units and "
                "periods itself. For trends by group, put the group in nuisance()."
            )
        if len(names.treatments) > 1 or names.varying:
            raise OrthoregError(
                f"did takes one treatment of 0 and 1, not {listing(names.treatments)}. "
                "For effects by group, fit each group with subset=. For a group from "
                "some date on, write treat(group:post)."
            )
        return super().bind(encoder)

    def cross_fit(self, fit: CrossFit) -> CrossFit:
        """Learn nothing yet, as each cohort asks for its own; see `FirstStage`."""
        return fit

    def sample(self, fit: CrossFit, findings: Findings) -> Any:
        """Estimate the cells, and give their `Aggregates` and `Diagnostics`."""
        first = FirstStage(fit, self._cells(fit))
        diagnostics = Diagnostics(np.zeros((3, fit.data.nobs)))
        aggregates = Aggregates.of(first, diagnostics.watch(first), self.correction)
        return aggregates, diagnostics

    def residuals(self, repeat: Repeat) -> tuple[Blocks[Floats], Floats]:
        """Give each unit's residuals of adoption and of its changes, and the effect."""
        aggregates, diagnostics = split_of(repeat)
        signed, left, size = diagnostics.totals
        counts = aggregates.first_stage.cohorts.counts
        columns = np.column_stack([signed / counts, left / np.maximum(size, 1), counts])
        return InMemory(columns), aggregates.sums.values(aggregates.overall)

    def _cells(self, fit: CrossFit) -> Cells:
        """Give the cells with the groups and the coarser clusters that a fit has."""
        cohorts, units = self.cells.cohorts, rows_of(fit)
        clusters = coarsened(cohorts, units.clusters)
        key = units.names.absorbed, tuple(way.name for way in clusters)
        if key == ((), tuple(way.name for way in cohorts.units.clusters)):
            return self.cells
        if key not in self.regrouped:
            cohorts = cohorts.grouped(units.absorbed, clusters)
            self.regrouped[key] = Cells.of(clustered_if_set_per_level(cohorts))
        return self.regrouped[key]


def split_of(repeat: Repeat) -> tuple[Aggregates, Diagnostics]:
    """Give what `Staggered.sample` found."""
    found: Any = repeat.sample
    return found
