"""What one split's comparisons say of the controls: overlap, and what they leave."""

import numpy as np

from orthoreg._typing import Floats
from orthoreg.models.did.comparisons import Cells
from orthoreg.models.did.score import Estimated
from orthoreg.notes import Note, listing

_RARE = 50  # odds so many times the cohort's own mark a unit with no counterpart


class ControlChecks:
    """Gathered comparison by comparison, if there are controls."""

    def __init__(self, cells: Cells) -> None:
        self.cells, self._totals = cells, np.zeros((3, len(cells.cohorts.counts)))
        self._no_propensity: dict[str, None] = {}  # the cohorts' labels, in order
        self._no_overlap: dict[str, None] = {}

    def add(self, found: Estimated) -> None:
        """Take the next comparison."""
        one, score = found.comparison, found.score
        if found.odds is None:
            self._no_propensity[self.cells.cohorts.labels[one.cohort]] = None
        if not _overlaps(found):
            self._no_overlap[self.cells.cohorts.labels[one.cohort]] = None
        if rows := self.cells.rows_after(one):
            signed, left, size = self._totals
            signed[found.units] += rows * (score.w1 - score.balanced)
            left[found.units] += rows * score.residuals[one.after].mean(axis=0)
            size[found.units] += rows

    @property
    def residuals(self) -> Floats:
        """Each unit's residual of adoption, that of its later changes, and its count.

        The first is its weight in the effect, or (D − p) / (1 − p) up to a factor.
        """
        (signed, left, size), counts = self._totals, self.cells.cohorts.counts
        return np.column_stack([signed / counts, left / np.maximum(size, 1), counts])

    def notes(self) -> list[Note]:
        """Tell of the cohorts without a propensity, and warn of poor overlap."""
        notes = []
        if small := listing(list(self._no_propensity)):
            text = (
                "There are too few units or clusters for a propensity of adopting in "
                f"{small}. The untreated units are weighted to match the means of the "
                "controls instead."
            )
            notes.append(Note(text))
        if apart := listing(list(self._no_overlap)):
            text = (
                f"The units that adopt in {apart} have few counterparts with like "
                "controls, so their effects rest on extrapolation. Remove the controls "
                "that set them apart, or use fewer."
            )
            notes.append(Note(text, warning=True))
        return notes


def _overlaps(found: Estimated) -> bool:
    """Tell whether the untreated units can be made to resemble the treated."""
    score, x = found.score, found.x
    if found.odds is not None:
        return bool(score.w1 @ (found.odds > _RARE) < 0.1)
    gap = x @ (score.w1 - score.balanced)
    return bool((np.abs(gap) <= 0.25 * x.std(axis=1) + 1e-9 * np.abs(x[:, 0])).all())
