"""The results of a treatment with a slope for each level."""

from typing import Any

import numpy as np
import pandas as pd

from orthoreg import saved
from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.inference.sample import Residuals
from orthoreg.models.by_level.conditions import gaussianity
from orthoreg.models.by_level.errors import has_matrix
from orthoreg.models.glm.results import MarginResults
from orthoreg.results import plots, sections
from orthoreg.results.cross_fitted import FirstStageResults, SensitivityResults
from orthoreg.results.new_rows import encoder_of
from orthoreg.results.results import ResidualResults


class LevelResults(ResidualResults, FirstStageResults):
    """What the linear and the Poisson model both give, at any number of levels."""

    def _means(self, rows: Any) -> Floats:
        return rows.columns["fittedvalues"]

    def _errors(self, rows: Any) -> Floats:
        return rows.columns["resid"]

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
        fit = self._fit
        if (found := fit.sections.get("gaussianity")) is None:  # a file of format 2
            sample = self._need_detail("test_normality").sample
            found = gaussianity(sample, encoder_of(fit), fit.params)
        return found.frame.copy()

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
