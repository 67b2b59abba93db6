"""One split of `did`, in the terms of the first stage that all models share."""

from collections.abc import Sequence
from typing import Any, Self

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks, InMemory
from orthoreg.crossfit.checks import Findings
from orthoreg.crossfit.engine import CrossFit
from orthoreg.design import Design
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.formula.build import ModelNeeds
from orthoreg.models.did.aggregates import Aggregates
from orthoreg.models.did.cohorts import Rules
from orthoreg.models.did.comparisons import Cells
from orthoreg.models.did.controls import NEEDS, clustered_if_set_per_level, coarsened
from orthoreg.models.did.diagnostics import ControlChecks
from orthoreg.models.did.estimates import estimates
from orthoreg.models.did.nuisances import FirstStage, rows_of
from orthoreg.models.did.survey_nuisances import SurveyStage
from orthoreg.models.estimand import Estimand, Repeat
from orthoreg.notes import Note, listing


class Staggered(Estimand):
    """ATT(g, t) = E[Y_t − Y_t(0) | adoption in g], and its means.

    Its rows are the units. They are always in memory, so it may hold the panel.
    """

    label = "DidGMM"
    title = "Difference in Differences Results"
    clustered = True
    ways = 1  # that are found unasked
    slopes = False
    # Set for each fit.
    cells: Cells
    correction: str | None  # of the clusters' residuals: "CR2" or "CR3"
    people: Design | None  # of repeated cross sections
    textbook: bool

    def __init__(
        self, rules: Rules, notes: Sequence[Note], gathered: bool, subset: Any
    ) -> None:
        self.rules = rules
        # How the frame was read.
        self.notes, self.gathered, self.subset = notes, gathered, subset

    @property
    def needs(self) -> ModelNeeds:
        """Several rows to a unit and period may be a survey's."""
        return NEEDS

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
        """Estimate the cells, and give their `Aggregates` and `ControlChecks`."""
        first = FirstStage(fit, cells := self._cells(fit))
        if self.people is not None:
            first = SurveyStage(fit, cells, rows=self.people, textbook=self.textbook)
        kinds = "overall", "event", "cohort", "period"
        aggregates = Aggregates(first, self.correction, kinds)
        checks = ControlChecks(first.cells)
        for found in estimates(first):
            aggregates.add(found)
            if first.given.names.controls:
                checks.add(found)
        return aggregates, checks

    def residuals(
        self, repeat: Repeat, only: int | None = None
    ) -> tuple[Blocks[Floats], Floats]:
        """Give each unit's residuals of adoption and of its changes, and the effect."""
        aggregates, checks = split_of(repeat)
        return InMemory(checks.residuals), aggregates.values(aggregates.rows("overall"))

    def _cells(self, fit: CrossFit) -> Cells:
        """Give the cells with the groups and the coarser clusters that a fit has."""
        cohorts, units = self.cells.cohorts, rows_of(fit)
        clusters = coarsened(cohorts, units.clusters)
        named = [[way.name for way in x] for x in (clusters, cohorts.units.clusters)]
        if not units.absorbed and named[0] == named[1]:
            return self.cells
        cohorts = cohorts.grouped(units.absorbed, clusters)
        return Cells.of(clustered_if_set_per_level(cohorts))


def split_of(repeat: Repeat) -> tuple[Aggregates, ControlChecks]:
    """Give what `Staggered.sample` found."""
    found: Any = repeat.sample
    return found
