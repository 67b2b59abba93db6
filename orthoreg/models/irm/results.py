"""The results of `irm`."""

from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.models.irm import contrasts, overlap
from orthoreg.models.irm.arms import Arms, effect_arms
from orthoreg.models.irm.mean import ArmMeans, refuse_ratio
from orthoreg.models.irm.signals import signals_of
from orthoreg.notes import warn
from orthoreg.results import Detail, OrthoResultsWrapper, prediction
from orthoreg.results.cross_fitted import ScoreResults
from orthoreg.results.new_rows import encode, encoder_of, frame_of
from orthoreg.results.predictive import PredictiveResults
from orthoreg.results.targeting.results import VaryingResults
from orthoreg.results.targeting.signals import Signals
from orthoreg.saved import record


@record("results", "irm")
class AverageEffectResults(PredictiveResults, ScoreResults, VaryingResults):
    """Results of `irm`, with the propensities and their diagnostics."""

    _lacking = "See resid, propensity, balance() and plot_overlap()."

    @property
    def _mean(self) -> ArmMeans:
        return ArmMeans(self._fit)

    def _signals(self, detail: Detail) -> Signals:
        refuse_ratio(self._fit, "heterogeneity()")
        return signals_of(self._fit, detail)

    def means(self) -> OrthoResultsWrapper:
        """Give the mean outcome that the estimand's rows would have in each arm.

        Their differences are the fit's effects. Modifiers that sort the rows into
        groups give the means in each group, and others give coefficients.

        Returns
        -------
        results
            With ``params``, ``conf_int``, ``t_test``, ``summary`` and ``plot``.
        """
        return contrasts.means(self._fit)

    def contrast(self, kind: str) -> OrthoResultsWrapper:
        """Compare each arm's mean with the reference's, in any groups of the modifiers.

        Parameters
        ----------
        kind : {"ratio", "lift", "odds", "difference"}
            ``"ratio"`` is the risk ratio of a yes/no outcome, and ``"lift"`` is the
            ratio less 1. Both are refused if the reference's mean may be zero.

        Returns
        -------
        results
            As from `means`. A ratio's intervals are made on the log scale, and its
            p-values test for no effect.
        """
        found = contrasts.contrast(self._fit, kind)
        warn(note for note in found._fit.notes if note not in self._fit.notes)
        return found

    @property
    def propensity(self) -> pd.Series | pd.DataFrame | None:
        """Each row's out-of-fold chance of treatment, as calibrated and clipped.

        With an instrument it is the instrument's. Several arms have a column each.
        """
        if self._removed:
            return None
        detail, rows = self._need_rows("propensity")
        values, index = rows.columns["propensity"].copy(), detail.index
        if values.shape[1] == 2:
            return pd.Series(values[:, 1], index, name="propensity")
        return pd.DataFrame(values, index, self.overlap.index)

    @property
    def overlap(self) -> pd.DataFrame:
        """The summary's table of overlap, with a row per arm."""
        return self._fit.sections["overlap"].frame.copy()

    def balance(self) -> pd.DataFrame:
        """Compare the arms' controls, before and after weighting.

        Returns
        -------
        DataFrame
            A row per control, or per arm and control. ``before`` and ``after`` are the
            arm's mean less the reference's, over their pooled standard deviation
            before weighting. With an instrument, the arms are the instrument's.
        """
        return self._fit.sections["balance"].frame.copy()

    def plot_overlap(self) -> Any:
        """Plot each arm's propensities, and the balance of the controls.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return overlap.plot(self._fit.sections["histogram"].frame, self.balance())

    @property
    def resid(self) -> pd.Series | None:
        """The outcome less its out-of-fold prediction in the row's own arm."""
        return self._by_row("resid", lambda rows: rows.columns["residuals"][:, 0])

    @property
    def fittedvalues(self) -> pd.Series | None:
        """The outcome less `resid`. With an instrument, the arms are its values."""

        def own_arm(rows: Any) -> Floats:
            means, arm = rows.columns["means"], rows.columns["arm"]
            return means[np.arange(len(arm)), 0, arm]

        return self._by_row("fittedvalues", own_arm)

    def effect(
        self, before: Any, after: Any, *, average: bool = False, alpha: float = 0.05
    ) -> pd.DataFrame:
        """Estimate the effect of a move between arms; see `OrthoResults.effect`.

        It is the estimand's average, and depends on a row only through the modifiers in
        the formula. So a part of the data, whose own effect may differ, is refused.
        """
        fit, encoder = self._fit, encoder_of(self._fit)
        arms = Arms(**fit.sections["arms"])
        old, new = (
            arms.dummies(encoder, encode(fit, rows, with_controls=False)[0])
            for rows in (before, after)
        )
        self._refuse_segment(frame_of(before), (old, new), average)
        # The effects are of a whole step between two values, not of one unit.
        step = (arms.high - arms.low)[effect_arms(encoder) - 1]
        fit = fit.with_effects(fit.effects.map(np.diag(1 / step), fit.effects.names))
        table, notes = prediction.effect(fit, before, after, average, alpha)
        warn(notes)
        return table

    def _refuse_segment(
        self, rows: pd.DataFrame, arms: tuple[Floats, Floats], average: bool
    ) -> None:
        """Refuse rows that stand for other units than those that the effect is for."""
        encoder, facts = encoder_of(self._fit), dict(self._fit.left)
        read = list(encoder.reads(encoder.roles.treatments))
        if rows.columns.isin(read).all():
            return
        missing = int(dict(self._fit.right).get("Rows Dropped (missing)", 0))
        counted = encoder.freq_weights in rows.columns
        count = rows[encoder.freq_weights].sum() if counted else len(rows)
        whole = count in (self.nobs, self.nobs + missing)
        # Rows that move only from one arm are a segment too.
        alike = all((x == x[:1]).all() for x in arms)
        if whole and (not average or (alike and facts.get("Estimand") == "ATE")):
            return
        raise OrthoregError(
            "The fit has the average effect over its estimand's rows, and that of "
            "these may differ. For a segment, put it in a column and fit "
            f"treat({read[0]}):C(segment). For the average itself, pass only the "
            f"columns {read}."
        )
