"""What a fit leaves behind: a record without rows, and the rows' detail."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd
from statsmodels.base.model import Model

from orthoreg._typing import Floats, Ints
from orthoreg.design import Design, Names
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference.effects import Effects
from orthoreg.inference.gmm import Conditions
from orthoreg.inference.sample import Sample
from orthoreg.notes import Note
from orthoreg.saved import record


class Predictor(Protocol):
    """A fitted first stage."""

    def predict(self, design: Design) -> Floats:
        """Give a column per target."""


@record("fit")
@dataclass(frozen=True)
class Fit:
    """All that the summary and predictions need, from memory, Dask or a stream."""

    names: Names
    params: Floats
    cov: Any  # an array or, with a slope per level, `Factored`
    nobs: int
    df_resid: float
    moment: str
    # The summary's first table, as (label, value), after the outcome and the rows.
    left: tuple[tuple[str, str], ...]
    right: tuple[tuple[str, str], ...]
    # The model's own tables, in the summary's order; see `sections`.
    sections: dict[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    title: str = "Orthogonal Regression Results"
    cov_type: str = "HC0"
    cov_kwds: dict[str, Any] = field(default_factory=dict)
    use_t: bool = False
    df_inference: float | None = None  # of t and F, if not df_resid
    j_statistic: float = 0.0
    j_df: int = 0
    encoder: Encoder | None = None
    predictors: dict[str, Predictor] = field(default_factory=dict)  # by nuisance
    link: str = "identity"  # or "log", "logit": from the outcome's mean to the index
    retransformation: float | None = None  # for predictions of a logged outcome
    df: Floats | None = None  # of each effect; by default, df_inference

    @property
    def effects(self) -> Effects:
        """The estimates, with the degrees of freedom that their intervals use."""
        most, k = self.df_inference or self.df_resid, len(self.params)
        df = self.df if self.df is not None and len(self.df) == k else np.full(k, most)
        if not self.use_t:
            df, most = np.full(k, np.inf), np.inf
        names, encoder = self.names.treatments, self.encoder
        apart = bool(encoder and encoder.by_level and encoder.names.treatments == names)
        return Effects(names, self.params, self.cov, df, most, separate=apart)

    @property
    def joint_effects(self) -> Effects:
        """The effects for inference on all at once, which reaches far into the tails.

        There the few rows of each level matter, even where single intervals use z.
        """
        if self.cov_type != "HC3" or self.df is None:
            return self.effects
        return replace(self.effects, df=self.df)

    def with_effects(self, effects: Effects) -> "Fit":
        """Report other effects, such as a map of the fit's own."""
        names = self.names
        if effects.names != names.treatments:
            names = replace(names, treatments=effects.names, discrete=(), varying=False)
        numbers = {"params": effects.params, "cov": effects.cov, "df": effects.df}
        return replace(self, names=names, df_inference=effects.max_df, **numbers)

    def table(self, name: str, why_not: str) -> pd.DataFrame:
        """Give a copy of a section's table, or say why there is none."""
        if name not in self.sections or self.sections[name].frame.empty:
            raise OrthoregError(f"{why_not}.")
        return self.sections[name].frame.copy()

    @property
    def comparison(self) -> pd.DataFrame:
        """The moments on this fit's residuals."""
        return self.table(
            "moments", "Only plr in batch, and not a stream, has moments to compare"
        )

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
