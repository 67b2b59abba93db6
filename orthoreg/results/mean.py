"""The outcome's mean for new rows, on which predictions and scenarios rest."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from statsmodels.genmod.families import links

from orthoreg._typing import Floats
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.design import Design
from orthoreg.errors import OrthoregError
from orthoreg.inference.effects import Effects
from orthoreg.notes import Note, listing
from orthoreg.results.fit import Fit
from orthoreg.results.new_rows import encoder_of
from orthoreg.results.support import support_of

_PLAIN = "Identity Log Logit Probit Cauchy CLogLog LogLog LogC"
LINKS = {name.lower(): getattr(links, name) for name in _PLAIN.split()}
_WITH_NUMBER = {"power": links.Power, "nbinom": links.NegativeBinomial}


def link_name(link: Any) -> str:
    """Name a link, so that saved results need not hold the object."""
    if type(link).__module__ == links.__name__:
        if (name := type(link).__name__.lower()) in LINKS:
            return name
        if isinstance(link, links.Power):
            return f"power({link.power:g})"
        if isinstance(link, links.NegativeBinomial):
            return f"nbinom({link.alpha:g})"
    plain = [kind.__name__ for kind in LINKS.values()]
    raise OrthoregError(
        f"The link {type(link).__name__} is not supported. Use one of statsmodels' "
        f"{listing([*plain, 'Power', 'NegativeBinomial'], 10)}."
    )


def link_of(name: str) -> Any:
    """Give statsmodels' link, from its name in `Fit.link`."""
    kind, _, number = name.rstrip(")").partition("(")
    return _WITH_NUMBER[kind](float(number)) if number else LINKS[kind]()


@dataclass(frozen=True)
class Settings:
    """The same rows under two settings of the treatments; pairs are before, after."""

    effects: Effects
    index: Floats  # (2, n)
    gradients: tuple[Any, Any]  # of the index in the effects, (n, k), dense or sparse
    notes: tuple[Note, ...] = ()
    steps: Floats | None = None  # (2, n), what `Anchored.steps` would add to the index


class Mean(ABC):
    """E[Y | T, X] = μ(index). A model says what its index is."""

    def __init__(self, fit: Fit, predictor: Any) -> None:
        self.fit, self.encoder, self.link = fit, encoder_of(fit), link_of(fit.link)
        self.predictor = predictor  # the one that has the absorbed effects

    def __call__(self, rows: Design) -> Floats:
        """Give each row's mean."""
        with np.errstate(over="ignore"):
            return self.link.inverse(self.index(rows))

    def population(self, rows: pd.DataFrame) -> Floats:
        """Give the number of units in the population that each row stands for."""
        return np.ones(len(rows))

    def doubts(self, settings: Settings, members: Any, by: list[Any]) -> list[Note]:
        """Warn of totals, or refuse groups `by`, that the fit cannot speak for."""
        return []

    @abstractmethod
    def index(self, rows: Design) -> Floats:
        """Give each row's mean on the scale of the link."""

    @abstractmethod
    def settings(self, before: Design, after: Design) -> Settings:
        """Give the index under two settings. `after` has only the treatments."""

    @abstractmethod
    def first_stage_variance(
        self, settings: Settings, shares: tuple[Any, Any], members: Any, rates: Floats
    ) -> Floats:
        """Give what the learners' error adds to the variance of each group's change.

        The change is Σ shares[1]·index[1] − Σ shares[0]·index[0]. The shares, and the
        counts of the `members`, are sparse, of shape (groups, n). `rates` is μ′ before.
        """


class PartiallyLinearMean(Mean):
    """The index q(x) + θ′(t − g(x)) + offset, of `plr`, its families and streams."""

    def __init__(self, fit: Fit) -> None:
        if VARIABLES not in fit.predictors:
            raise OrthoregError(
                "This fit cannot predict. For a stream with a loss of your own, the "
                "link is not known. effect() gives changes in the index."
            )
        super().__init__(fit, fit.predictors[VARIABLES])
        self.effects = fit.effects
        self.fitted = replace(fit.effects, params=fit.params - fit.anchors.steps)

    def index(self, rows: Design) -> Floats:
        """Give the index, by the mean of the fold models."""
        return self._expansion(rows)[0]

    def settings(self, before: Design, after: Design) -> Settings:
        """Move the index by θ′ times the change in the treatments."""
        start, residuals = self._expansion(before)
        matrix, effects = self.encoder.treatment_matrix, self.effects
        # An effect that is not known spoils only the rows whose treatment moves.
        known = sparse.diags_array(1.0 * ~np.isnan(effects.params + effects.std_err))
        gradient = matrix(with_treatment(before, residuals)) @ known.tocsr()
        change = matrix(after) - matrix(before)
        index = np.array([start, start + self.fitted.values_of(change)])
        steps, anchors = None, self.fit.anchors
        if anchors.steps.any() and (term := self.encoder.level_term):
            at = term.effects.start + term.codes(before).astype(np.intp)
            values = np.array([before.treatment[:, 0], after.treatment[:, 0]])
            steps = anchors.steps[at] * (values - anchors.pivots[at])
        return Settings(effects, index, (gradient, gradient + change), steps=steps)

    def first_stage_variance(
        self, settings: Settings, shares: tuple[Any, Any], members: Any, rates: Floats
    ) -> Floats:
        """Approximate the part of q̂(x), as if it were fitted to each row apart.

        In least squares with k effects, θ̂′u has k times the variance of the mean index.
        The part of the shares' change that follows u is no function of x, and is left
        out.
        """
        u, shift = settings.gradients[0], shares[1] - shares[0]
        precision = members.sum(axis=0) * (1 if self.fit.link == "identity" else rates)
        used = precision > 0
        precision = np.where(used, precision / precision[used].sum(), 0.0)
        k = max(np.count_nonzero(abs(u).T @ precision), 1)
        of_mean = precision[used] @ self.effects.variances_of(u)[used] / k
        along = u @ np.nan_to_num(self.fitted.params)
        spread = (members > 0) @ (precision * along**2)
        followed = np.nan_to_num((shift @ along) ** 2 / spread)
        whole = shift**2 @ np.where(used, 1 / precision, 0.0)
        return of_mean * np.maximum(whole - followed, 0.0)

    def _expansion(self, rows: Design) -> tuple[Floats, Floats]:
        """Give the index, and the residuals t − g(x) of the design's treatments."""
        fitted, params = self.predictor.predict(rows), self.fitted.params
        if self.encoder.by_level and (term := self.encoder.level_term):
            # The first column is the index at t = 0, and g(x) is the level's mean.
            codes = term.codes(rows)
            kept = support_of(self.fit)["centres"]  # the first files had none
            centres = np.nan * rows.treatment if kept is None else kept[codes]
            linear = self.encoder.treatment_matrix(rows) @ np.nan_to_num(params)
            # A level with no effect is known only at the one value that it had.
            moved = ~np.isclose(rows.treatment[:, 0], centres[:, 0], 1e-6, 1e-12)
            if (own := self.fit.sections.get("own_coefficients")) is not None:
                linear += own[codes] * fitted[:, 1]
            linear[moved & np.isnan(params[term.effects])[codes]] = np.nan
        else:
            centres = fitted[:, 1 : 1 + len(params)]
            linear = (rows.treatment - centres) @ params
        offset = rows.row_offsets
        return fitted[:, 0] + linear + offset, rows.treatment - centres


def with_treatment(rows: Design, treatment: Floats) -> Design:
    """Put other values in the place of the treatments."""
    return replace(rows, targets=np.c_[rows.outcome, treatment, rows.instrument])
