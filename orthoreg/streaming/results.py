"""The results of a stream."""

from typing import Any

import pandas as pd

from orthoreg import saved
from orthoreg.results import plots
from orthoreg.results.predictive import PredictiveResults


@saved.record("results", "stream")
class StreamResults(PredictiveResults):
    """Results of `OrthoSGD`: the effects, their path so far, and predictions."""

    _lacking = (
        "A stream keeps no rows, and so no residuals, folds or moments. For those, fit "
        "orthoreg.plr to a sample."
    )

    @property
    def first_stage(self) -> pd.DataFrame:
        """A row per target: its ``learner``, and ``r2`` and ``rmse`` on new rows."""
        return self._fit.sections["first_stage"].frame.copy()

    @property
    def control_names(self) -> list[str]:
        """The names of the columns that the controls were coded as."""
        return list(self._fit.names.controls)

    def test_normality(self) -> pd.DataFrame:
        """Test whether each treatment's residual, and the structural one, is Gaussian.

        Returns
        -------
        DataFrame
            ``statistic`` and ``pvalue``, indexed by ``residual`` and ``test``.
        """
        why = "A stream's tests of Gaussianity need independent rows, without clusters"
        return self._fit.table("gaussianity", why)

    def plot_convergence(self) -> Any:
        """Plot the estimates and their intervals against the rows seen.

        Returns
        -------
        matplotlib.figure.Figure
        """
        trace = self._fit.sections["trace"].frame
        return plots.convergence(trace, self._fit.effects.critical(0.05))
