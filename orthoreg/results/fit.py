"""What a fit leaves behind: a record without rows, and the rows' detail."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from statsmodels.base.model import Model

from orthoreg._typing import Floats, Ints
from orthoreg.design import Names
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference.effects import Effects
from orthoreg.inference.gmm import Conditions
from orthoreg.inference.sample import Sample
from orthoreg.notes import Note
from orthoreg.saved import record

Column = tuple[tuple[str, str], ...]  # of the summary's first table: labels and values


def column_of(facts: dict[str, Any]) -> Column:
    """Write facts as text, and leave out those that are empty."""
    return tuple((label, str(x)) for label, x in facts.items() if x not in (None, ""))


class Anchored(NamedTuple):
    """Zeros, but for Poisson slopes by level; see `models.by_level.few_events`."""

    steps: Floats  # each effect, less the one in the fitted means
    pull: Floats  # the share of its noise that the latter lacks
    bias: Floats  # from few events; too small to matter but in a sum over levels
    pivots: Floats  # the treatment at which a step leaves the level's mean as it is


@record("fit")
@dataclass(frozen=True)
class Fit:
    """All that the summary and predictions need, from memory, Dask or a stream."""

    names: Names
    estimates: Effects  # with their degrees of freedom, whether or not `use_t`
    nobs: int
    df_resid: float
    moment: str
    # The summary's first table, after the outcome and the rows.
    left: Column
    right: Column
    # The model's own tables, in the summary's order; see `sections`.
    sections: dict[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    title: str = "Orthogonal Regression Results"
    cov_type: str = "HC0"
    cov_kwds: dict[str, Any] = field(default_factory=dict)
    use_t: bool = False
    j_statistic: float = 0.0
    j_df: int = 0
    encoder: Encoder | None = None
    predictors: dict[str, Any] = field(default_factory=dict)  # fitted, by nuisance
    link: str = "identity"  # or "log", "logit": from the outcome's mean to the index
    retransformation: float | None = None  # for predictions of a logged outcome

    @property
    def params(self) -> Floats:
        """The estimates."""
        return self.estimates.params

    @property
    def cov(self) -> Any:
        """Their covariance."""
        return self.estimates.cov

    @property
    def effects(self) -> Effects:
        """The estimates, with the degrees of freedom that their intervals use."""
        return self.estimates if self.use_t else self.estimates.with_z

    @property
    def joint_effects(self) -> Effects:
        """The effects for inference on all at once, which reaches far into the tails.

        There the few rows of each level matter, even where single intervals use z.
        """
        return self.estimates if self.cov_type == "HC3" else self.effects

    def with_effects(self, effects: Effects) -> "Fit":
        """Report other effects, such as a map of the fit's own."""
        names = self.names
        if effects.names != names.treatments:
            names = replace(names, treatments=effects.names, discrete=(), varying=False)
        return replace(self, names=names, estimates=effects)

    def table(self, name: str, why_not: str) -> pd.DataFrame:
        """Give a copy of a section's table, or say why there is none."""
        if name not in self.sections or self.sections[name].frame.empty:
            raise OrthoregError(f"{why_not}.")
        return self.sections[name].frame.copy()

    @property
    def anchors(self) -> Anchored:
        """How the effects stand to those in the fitted means."""
        return Anchored(*self.sections.get("anchors", np.zeros((4, len(self.params)))))

    def extended(self, *notes: Note, **sections: Any) -> "Fit":
        """Add notes and sections."""
        sections = {name: x for name, x in sections.items() if x is not None}
        return replace(
            self, notes=(*self.notes, *notes), sections=self.sections | sections
        )


@record("detail")
@dataclass(frozen=True)
class Detail:
    """The residuals and the moment of the repeat nearest the median."""

    sample: Sample
    conditions: Conditions
    weight_matrix: Floats
    first_params: Floats  # first order, over all repeats
    first_cov: Floats
    repeat: int
    # Rows in memory only.
    index: pd.Index | None = None
    targets: Floats | None = None
    folds: Ints | None = None
    # The rows' places in the frame, which is not saved either.
    positions: Ints | None = field(default=None, compare=False)

    def _to_state(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key != "positions"}


@record("model", "names")
class NamesOnly(Model):
    """The model of results that have no rows. statsmodels reads names from it."""

    def __init__(self, names: Names, formula: str | None = None) -> None:
        super().__init__(*labelled(names), hasconst=False)
        self._names, self.formula = names, formula

    def _without_rows(self) -> "NamesOnly":
        return self

    def _to_state(self) -> dict[str, Any]:
        return {"names": self._names, "formula": self.formula}


def labelled(
    names: Names, targets: Floats | None = None, index: pd.Index | None = None
) -> tuple[pd.Series, pd.DataFrame]:
    """Give statsmodels' ``endog`` and ``exog``; without `targets`, empty ones."""
    if targets is None:
        targets = np.empty((0, len(names.targets)))
    treatments = list(names.treatments)
    return (
        pd.Series(targets[:, 0], index, name=names.outcome, copy=True),
        pd.DataFrame(targets[:, 1 : 1 + len(treatments)], index, treatments, copy=True),
    )
