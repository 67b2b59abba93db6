"""The results of the partially linear model."""

from typing import Any

import pandas as pd
from scipy import sparse

from orthoreg import saved
from orthoreg._typing import Floats
from orthoreg.results import plots
from orthoreg.results.cross_fitted import ScoreResults
from orthoreg.results.predictive import PredictiveResults
from orthoreg.results.targeting.results import VaryingResults


class ResidualResults(PredictiveResults):
    """Results of a regression of the outcome's residual on the treatments'."""

    def _means(self, rows: Any) -> Floats:
        """Give the rows' cross-fitted means."""
        return self._outcome - rows.error(self._fit.params)

    def _errors(self, rows: Any) -> Floats:
        """Give the outcome less `_means`."""
        return rows.error(self._fit.params)

    @property
    def resid(self) -> pd.Series | None:
        """The cross-fitted structural residual: the outcome less `fittedvalues`."""
        return self._by_row("resid", self._errors)

    @property
    def fittedvalues(self) -> pd.Series | None:
        """The cross-fitted means."""
        return self._by_row("fittedvalues", self._means)

    @property
    def resid_outcome(self) -> pd.Series | None:
        """The outcome's cross-fitted residual, v."""
        name = self._fit.names.outcome
        return self._by_row("resid_outcome", lambda rows: rows.outcome, name)

    @property
    def resid_treatment(self) -> pd.DataFrame | None:
        """The treatments' cross-fitted residuals, u; sparse for effects by level."""
        if self._removed:
            return None
        detail, rows = self._need_rows("resid_treatment")
        u, names = rows.treatment, list(self._fit.names.treatments)
        if sparse.issparse(u):
            return pd.DataFrame.sparse.from_spmatrix(u, detail.index, names).fillna(0.0)
        return pd.DataFrame(u, detail.index, names, copy=True)


@saved.record("results", "plr")
class OrthoResults(ResidualResults, ScoreResults, VaryingResults):
    """Results of `OrthoGMM.fit`.

    They are statsmodels GMM results, so ``params``, ``bse``, ``tvalues``, ``pvalues``,
    ``nobs``, ``cov_params`` and ``f_test`` are as usual, and carry names. With
    ``n_rep > 1``, residuals and diagnostics are those of the repeat nearest the median.
    """

    def test_normality(self) -> pd.DataFrame:
        """Test whether each treatment's residual, and the structural one, is Gaussian.

        Returns
        -------
        DataFrame
            ``statistic`` and ``pvalue``, indexed by ``residual`` and ``test``. With
            clusters or HAC, robust tests take the place of the classical ones.
        """
        return self._fit.table("gaussianity", "This model has no residuals to test")

    def test_dependence(self) -> pd.DataFrame:
        """Test whether each treatment's noise depends on the controls.

        Returns
        -------
        DataFrame
            A row per treatment: the statistic, its p-value and the dependence's size.
        """
        why = "is made only where higher-order moments apply"
        return self._fit.table("dependence", f"The test of dependence {why}")

    def compare_moments(self) -> pd.DataFrame:
        """Compare the moments on this fit's residuals.

        Returns
        -------
        DataFrame
            A row per moment, or per moment and effect: ``coef``, ``std_err``, its
            ``se_ratio`` to first order's, the ``hausman_pvalue`` against first order,
            and whether the moment is ``identified``.
        """
        return self._fit.sections["moments"].frame.copy()

    def plot_diagnostics(self, treatment: str | None = None) -> Any:
        """Plot the treatment's residual, the fitted slope and the estimates by moment.

        Parameters
        ----------
        treatment : str, optional
            The effect to show; by default the first.

        Returns
        -------
        matplotlib.figure.Figure
        """
        _, rows = self._need_rows("plot_diagnostics")
        return plots.diagnostics(self._fit, rows, treatment)
