"""The members of results that model the outcome: predictions and what rests on them."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from orthoreg.notes import warn
from orthoreg.results import curves, plots, prediction, prices, scenarios
from orthoreg.results.base import EffectResults
from orthoreg.results.mean import Mean, PartiallyLinearMean
from orthoreg.results.price_plan import PricePlan


class PredictiveResults(EffectResults):
    """Results that can predict the outcome under other treatments."""

    @property
    def _mean(self) -> Mean:
        return PartiallyLinearMean(self._fit)

    @property
    def _mean_of_totals(self) -> Mean:
        return self._mean

    def predict(
        self, exog: Any = None, *, controls: Any = None, levels: bool = False
    ) -> pd.Series:
        """Predict the outcome's mean, averaged over the fold models.

        For `plr` it is q̂(x) + θ′(t − ĝ(x)), through a family's inverse link. For `irm`
        it is the learnt mean of the row's arm.

        Parameters
        ----------
        exog : DataFrame or dict, optional
            New rows, with the treatments, controls and absorbed effects; for a model
            built from arrays, the treatments. By default, `fittedvalues` are given.
        controls : array, optional
            For a model built from arrays, the new rows' controls.
        levels : bool
            Undo the log of the outcome, with the retransformation correction. An
            outcome that is a plain column is taken to hold natural logs. It is
            for `plr` without a family. With an instrument, use `scenario`.

        Returns
        -------
        Series
            On the new rows' index; NaN where a value that it needs is missing. A
            treatment well outside the range seen raises a warning.
        """
        if exog is None and controls is None:
            self._need_rows("predict() without new rows")
            values = self.fittedvalues
        else:
            values, notes = prediction.predict(self._mean, exog, controls)
            warn(notes)
        return prediction.in_levels(self._fit, values) if levels else values

    def effect(
        self, before: Any, after: Any, *, average: bool = False, alpha: float = 0.05
    ) -> pd.DataFrame:
        """Estimate the effect of a change in treatment, with its interval.

        Parameters
        ----------
        before, after : DataFrame or dict
            The same rows under the two treatments. They need the treatments' columns
            and any modifiers, not the other controls.
        average : bool
            Give the plain mean over the rows, not each row's effect.
        alpha : float
            One less the confidence level.

        Returns
        -------
        DataFrame
            ``effect``, ``std_err``, ``ci_lower`` and ``ci_upper``, in the outcome's
            units: for a log, ``np.expm1`` turns them into relative changes.
        """
        table, notes = prediction.effect(self._fit, before, after, average, alpha)
        warn(notes)
        return table

    def scenario(
        self,
        before: Any,
        after: Any,
        *,
        controls: Any = None,
        by: Any = None,
        price: Any = None,
        cost: Any = None,
        levels: bool | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Total the outcome, revenue and profit under two settings of the treatments.

        The interval is for the change in the expected total, by the delta method. It
        allows for the sampling error of the effects and, approximately, of each row's
        share of the total. It does not allow for chance in future outcomes, for omitted
        confounders, or for a formula of the wrong shape. The totals of `irm` are doubly
        robust, and let the effect differ between rows.

        Parameters
        ----------
        before, after : DataFrame or dict
            The same rows under the two treatments. An absorbed level that the fit has
            not seen, such as next week, is taken to be an average one, with a warning.
            With an instrument, `before` has the rows as they occurred, outcome and all.
        controls : array, optional
            For a model built from arrays, the rows' controls.
        by : str or list of str, optional
            Columns of `before` to group the totals by.
        price : str, optional
            The column to multiply the outcome by, for revenue.
        cost : float or str, optional
            The cost of one unit, or its column, for profit. It needs `price`.
        levels : bool, optional
            Whether to undo the outcome's log, as `predict` does. By default, if the
            formula takes one. Pass True for a column that holds natural logs.
        alpha : float
            One less the confidence level.

        Returns
        -------
        DataFrame
            The rows ``outcome``, ``revenue`` and ``profit``, within any groups. The
            columns are the totals ``before`` and ``after``, their relative ``change``,
            and its ``ci_lower`` and ``ci_upper``. ``attrs["notes"]`` says what was
            assumed.
        """
        mean, options = self._mean_of_totals, {"controls": controls, "by": by}
        options |= {"price": price, "cost": cost, "levels": levels}
        found = scenarios.compare(mean, self._detail, before, after, **options)
        table = found.table(alpha)
        warn(found.notes)
        table.attrs["notes"] = [note.text for note in found.notes]
        return table

    def optimize(
        self,
        rows: Any,
        *,
        price: Any,
        cost: Any,
        bounds: tuple[float, float] = (0.8, 1.2),
        levels: bool | None = None,
        alpha: float = 0.05,
    ) -> PricePlan:
        """Choose each row's price for the greatest profit.

        Effects by level are shrunk first, as by `shrink`. No price is moved beyond
        those that the fit saw: for effects by level, those of the row's own level.

        Parameters
        ----------
        rows : DataFrame
            The products to price, as for `scenario`, at their present prices.
        price : str
            The column of prices, which ``treat()`` must read.
        cost : float or str
            The cost of one unit, or its column.
        bounds : tuple of float
            The lowest and the highest new price, as multiples of the present one.
        levels : bool, optional
            As for `scenario`.
        alpha : float
            One less the confidence level.

        Returns
        -------
        PricePlan
            With the new ``prices``, and the change in ``profit`` with its interval.
        """
        mean, options = self._mean_of_totals, (price, cost, bounds, levels, alpha)
        plan = prices.optimize(mean, self._detail, rows, *options)
        warn(plan.remarks)
        return plan

    def effect_curve(
        self,
        over: str,
        values: Any = None,
        *,
        treatment: str | None = None,
        at: Mapping[str, Any] | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Trace the effect along a modifier, or the slope along the treatment.

        For a treatment that enters through its log, the slope is in that log. With a
        log outcome or link, it is then the elasticity.

        Parameters
        ----------
        over : str
            A column that the treatment terms read.
        values : array_like, optional
            Its values. By default, 50 from its 1st to its 99th percentile, or its
            levels.
        treatment : str, optional
            The treatment's column, if several vary with `over`.
        at : dict, optional
            Values for the other columns that the effect depends on. By default, a
            number is held at its mean, and a category at its reference level.
        alpha : float
            The chance that the band misses the curve anywhere.

        Returns
        -------
        DataFrame
            By value of `over`: ``effect``, its ``std_err``, and the uniform (sup-t)
            band ``ci_lower`` and ``ci_upper``. The columns' name says what the effect
            is, and what was held.
        """
        table, notes = curves.trace(self._fit, over, values, treatment, at, alpha)
        warn(notes)
        return table

    def plot_effect(
        self, over: str, values: Any = None, *, alpha: float = 0.05, **options: Any
    ) -> Any:
        """Plot `effect_curve`, whose arguments it takes.

        Returns
        -------
        matplotlib.figure.Figure
        """
        curve = self.effect_curve(over, values, alpha=alpha, **options)
        return plots.curve(curve, alpha)
