"""The results of a model with a family, and its marginal effects."""

from dataclasses import replace
from typing import Any

import pandas as pd

from orthoreg import saved
from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.models.glm.margins import METHODS, Margins
from orthoreg.notes import Note, warn
from orthoreg.results.base import EffectResults, make_results
from orthoreg.results.cross_fitted import MomentResults
from orthoreg.results.mean import Mean, PartiallyLinearMean
from orthoreg.results.results import ResidualResults
from orthoreg.results.tables import Summary


class MarginalEffects:
    """Average marginal effects, with the members that statsmodels gives its own.

    Attributes
    ----------
    margeff, margeff_se, tvalues, pvalues : ndarray
        One value per treatment, or per level of a categorical one.
    margeff_cov : ndarray
        Their covariance.
    """

    def __init__(self, results: Any, method: str) -> None:
        self._results, self._method = results, method
        self.margeff, self.margeff_se = results.params, results.bse
        self.margeff_cov: Floats = results.cov_params()
        self.tvalues, self.pvalues = results.tvalues, results.pvalues

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Give the intervals' lower and upper ends, a row per effect."""
        return self._results.conf_int(alpha)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Give the table of marginal effects, with statsmodels' headings."""
        frame = self._results.summary_frame(alpha)
        z = frame.columns[2]
        ends = "Conf. Int. Low", "Cont. Int. Hi."  # sic, so that code carries over
        headings = [_HEADINGS[self._method], "Std. Err.", z, f"Pr(>|{z}|)", *ends]
        return frame.set_axis(headings, axis=1)

    def summary(self, alpha: float = 0.05) -> Summary:
        """Summarise the marginal effects."""
        summary = self._results.summary(alpha=alpha)
        summary.tables[1][0][1].data = _HEADINGS[self._method]
        return summary


_HEADINGS = dict(
    zip(METHODS, ["dy/dx", "d(lny)/d(lnx)", "dy/d(lnx)", "d(lny)/dx"], strict=True)
)


class MarginResults(EffectResults):
    """Results whose fit has worked out its `Margins`."""

    def get_margeff(
        self,
        at: str = "overall",
        method: str = "dydx",
        atexog: Any = None,
        dummy: bool = False,
        count: bool = False,
    ) -> MarginalEffects:
        """Estimate each treatment's average effect on the outcome's mean.

        A treatment moves in all its terms, so ``treat(d) * age`` and
        ``treat(bs(d, df=4))`` each have one average effect, that of ``d``.

        Parameters
        ----------
        at : {"overall"}
            The average is over the rows.
        method : {"dydx", "eyex", "dyex", "eydx"}
            The derivative, the elasticity, or a semi-elasticity.
        atexog, count
            Not supported.
        dummy : bool
            For a treatment that is 0 or 1, give the change from 0 to 1; for a level of
            a categorical one, the change from the reference level.

        Returns
        -------
        MarginalEffects
        """
        if not (isinstance(at, str) and at == "overall") or atexog is not None:
            raise OrthoregError(
                'get_margeff takes only at="overall", and no atexog: a learned '
                "function of the controls has no standard error at a single point. "
                "Use predict() for the means of particular rows."
            )
        if count:
            raise OrthoregError("count=True is not supported. Use the derivative.")
        if method not in METHODS:
            raise OrthoregError(f"method must be one of {METHODS}, not {method!r}.")
        if dummy and method.endswith("ex"):
            raise OrthoregError('dummy=True needs method="dydx" or "eydx".')
        fit = self._fit
        margins: Margins = fit.sections["margins"]
        methods, shortfall = margins["methods"], margins["shortfall"]
        effects = methods.get(f"{method}, dummy" if dummy else method, methods[method])
        if isinstance(effects, str):
            raise OrthoregError(effects)
        notes = []
        if (shortfall * abs(effects.params) > effects.std_err / 2).any():
            text = (
                "With so few rows to an absorbed level, the data do not pin down the "
                "average effect on the chance: it may be understated by about "
                f"{min(shortfall, 0.5):.0%}. The coefficients are not affected."
            )
            notes.append(Note(text, warning=True))
            warn(notes)
        options = ("Method", method), ("At", at), ("Dummy", str(bool(dummy)))
        table = replace(
            fit.with_effects(effects),
            title="Average Marginal Effects",
            left=(*fit.left, ("Reported", "marginal effect")),
            right=(*fit.right, *options),
            sections={},
            notes=(*notes, *(note for note in fit.notes if note.warning)),
        )
        return MarginalEffects(make_results(table)._results, method)


@saved.record("results", "family")
class FamilyResults(ResidualResults, MomentResults, MarginResults):
    """Results of `plr` with a family.

    ``params`` and `effect` are on the link's scale: for the log link, ``np.expm1``
    turns them into relative changes in the mean. ``resid_outcome`` and
    ``resid_treatment`` are those of the last weighted least squares.
    """

    _lacking = (
        "With family=, there is none of what rests on the linear model's residuals: "
        "sensitivity, higher-order moments and their tests and plots."
    )

    @property
    def _mean_of_totals(self) -> Mean:
        # Small absorbed levels flatten the fitted means, which only their own θ undoes.
        fit, own = self._fit, self._fit.sections["margins"].get("inflated")
        return PartiallyLinearMean(fit if own is None else fit.with_effects(own))

    def _means(self, rows: Any) -> Floats:
        return rows.columns["mean"]

    def _errors(self, rows: Any) -> Floats:
        return self._outcome - rows.columns["mean"]
