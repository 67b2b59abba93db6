"""The results of a treatment with a slope for each level."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg import saved
from orthoreg.errors import OrthoregError
from orthoreg.inference import normality
from orthoreg.inference.sample import Residuals
from orthoreg.models.by_level.errors import has_matrix
from orthoreg.models.glm.results import MarginResults
from orthoreg.results import plots, sections
from orthoreg.results.cross_fitted import FirstStageResults, SensitivityResults
from orthoreg.results.predictive import PredictiveResults


class LevelResults(PredictiveResults, FirstStageResults):
    """What the linear and the Poisson model both give, at any number of levels."""

    @property
    def fittedvalues(self) -> pd.Series | None:
        """The cross-fitted means."""
        return self._column("fittedvalues")

    @property
    def resid(self) -> pd.Series | None:
        """The outcome less `fittedvalues`."""
        return self._column("resid")

    @property
    def resid_outcome(self) -> pd.Series | None:
        """The outcome's residual, v: the structural one plus θ′u."""
        if self._removed:
            return None
        detail, rows = self._need_rows("resid_outcome")
        name = self._fit.names.outcome
        return pd.Series(rows.outcome, detail.index, name=name, copy=True)

    @property
    def resid_treatment(self) -> pd.DataFrame | None:
        """The treatments net of each level's own terms, u, in sparse columns."""
        if self._removed:
            return None
        detail, rows = self._need_rows("resid_treatment")
        names = list(self._fit.names.treatments)
        columns = pd.DataFrame.sparse.from_spmatrix(rows.treatment, detail.index, names)
        return columns.fillna(0.0)

    def robust_conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Give Anderson-Rubin sets. With no instrument, they are those of `conf_int`.

        Parameters
        ----------
        alpha : float
            One less the confidence level.

        Returns
        -------
        DataFrame
            ``lower`` and ``upper``, indexed by effect.
        """
        names = list(self._fit.names.treatments)
        return pd.DataFrame(self.conf_int(alpha), names, ["lower", "upper"])

    def _column(self, name: str) -> pd.Series | None:
        if self._removed:
            return None
        detail, rows = self._need_rows(name)
        return pd.Series(rows.columns[name], detail.index, copy=True)

    def _to_state(self) -> dict[str, Any]:
        """Leave the rows out of the file of a fit that is too large for a matrix."""
        large = not has_matrix(self.nobs, len(self.params))
        return super()._to_state() | ({"detail": None} if large else {})


@saved.record("results", "levels")
class LinearLevelResults(LevelResults, SensitivityResults):
    """Results of `plr` with a slope for each level."""

    def test_normality(self) -> pd.DataFrame:
        """Test whether each treatment's residual, and the structural one, is Gaussian.

        The treatment that has a slope for each level is tested once, on all the rows.

        Returns
        -------
        DataFrame
            ``statistic`` and ``pvalue``, indexed by ``residual`` and ``test``. With
            clusters or HAC, robust tests take the place of the classical ones.
        """
        sample, encoder = self._need_detail("test_normality").sample, self._fit.encoder
        assert encoder is not None and encoder.level_term is not None
        slopes, params = encoder.level_term.effects, np.nan_to_num(self._fit.params)
        pooled = np.delete(np.arange(len(params)), slopes)

        def one_column(rows: Residuals) -> Residuals:
            u: Any = rows.treatment
            columns = np.c_[u[:, slopes].sum(axis=1), u[:, pooled].toarray()]
            return replace(rows, outcome=rows.error(params), treatment=columns)

        blocks, names = sample.blocks.map(one_column), encoder.design_names
        sample = replace(sample, blocks=blocks, names=names)
        zeros = np.zeros(1 + len(pooled))
        return normality.table(normality.test_residuals(sample, zeros))

    def compare_moments(self) -> pd.DataFrame:
        """Give the table of `OrthoResults.compare_moments`, for the one moment.

        Returns
        -------
        DataFrame
        """
        levels = [["first"], self._fit.names.treatments]
        index = pd.MultiIndex.from_product(levels, names=["moment", "parameter"])
        table = pd.DataFrame({"coef": self.params, "std_err": self.bse}, index)
        known = ~np.isnan(self.params)
        return table.assign(se_ratio=1.0, hausman_pvalue=1.0, identified=known)

    def plot_diagnostics(self, treatment: str | None = None) -> Any:
        """Plot an effect's treatment residual and fitted slope, on its level's rows.

        Parameters
        ----------
        treatment : str, optional
            The effect to show; by default the first that has an estimate.

        Returns
        -------
        matplotlib.figure.Figure
        """
        fit, (_, rows) = self._fit, self._need_rows("plot_diagnostics")
        known, names = ~np.isnan(fit.params), fit.names.treatments
        j = plots.position(names, treatment or names[known.argmax()])
        if not known[j]:
            raise OrthoregError(f"{names[j]} has no estimate, and so nothing to plot.")
        u, params = rows.treatment[:, [j]].toarray(), np.nan_to_num(fit.params)
        v = rows.error(params) + u[:, 0] * params[j]
        own = Residuals(v, u, u[:, :0]).take(np.flatnonzero(u))
        one = fit.effects.map(np.eye(1, len(names), j), [names[j]])
        table = self.compare_moments().iloc[[j]]
        fit = fit.with_effects(one).extended(moments=sections.Section(table))
        return plots.diagnostics(fit, own, None)


@saved.record("results", "poisson_levels")
class PoissonLevelResults(LevelResults, MarginResults):
    """Results of `plr` with the Poisson family and a slope for each level."""
