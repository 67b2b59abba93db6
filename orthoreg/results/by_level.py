"""Results with a slope per level, whose covariance is not held as a matrix."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.stats.multitest import multipletests

from orthoreg import saved
from orthoreg._typing import Floats
from orthoreg.crossfit.predictor import Predictor
from orthoreg.design import Design
from orthoreg.errors import OrthoregError
from orthoreg.formula.by_level import DENSE_LEVELS
from orthoreg.results.base import check_alpha
from orthoreg.results.results import OrthoResults


@saved.record("level_predictor")
@dataclass(frozen=True)
class LevelPredictor(Predictor):
    """Predicts one column: the index where the treatments are zero."""

    loadings: Floats = field(default_factory=lambda: np.empty(0))  # on the targets
    # Per level, the one value that its treatment ever had, or else NaN.
    held: Floats = field(default_factory=lambda: np.empty(0))

    def predict(self, design: Design, extra: Floats | None = None) -> Floats:
        """Predict for new rows."""
        return super().predict(design, extra) @ self.loadings[:, None]


def _needs_columns(name: str) -> Any:
    def refuse(self: Any, *args: Any, **kwargs: Any) -> Any:
        raise OrthoregError(
            f"{name} needs a column for each effect, and this fit has none. It has "
            f'them with learner="lasso", if there are at most {DENSE_LEVELS} levels '
            "and the data show the effect of each."
        )

    refuse.__doc__ = "Not supported without a column for each effect."
    return refuse


@saved.record("level_results")
class LevelResults(OrthoResults):
    """Results of a treatment with an effect for each of many levels."""

    calc_cov_params = _needs_columns("calc_cov_params")
    compare_moments = _needs_columns("compare_moments")
    get_margeff = _needs_columns("get_margeff")
    plot_diagnostics = _needs_columns("plot_diagnostics")
    robust_conf_int = _needs_columns("robust_conf_int")
    sensitivity = _needs_columns("sensitivity")
    test_normality = _needs_columns("test_normality")
    weights = None

    @property
    def fittedvalues(self) -> pd.Series | None:
        """The cross-fitted means."""
        return self._column("fittedvalues")

    @property
    def resid(self) -> pd.Series | None:
        """The outcome less `fittedvalues`."""
        return self._column("resid")

    def _column(self, name: str) -> pd.Series | None:
        if self._removed:
            return None
        detail, rows = self._need_rows(name)
        return pd.Series(rows.columns[name], detail.index, copy=True)

    @property
    def resid_treatment(self) -> pd.DataFrame | None:
        """The treatments' residuals, u, in sparse columns."""
        if self._removed:
            return None
        detail, rows = self._need_rows("resid_treatment")
        names = list(self._fit.names.treatments)
        columns = pd.DataFrame.sparse.from_spmatrix(rows.treatment, detail.index, names)
        return columns.fillna(0.0)

    def simultaneous_conf_int(
        self, alpha: float = 0.05, *, draws: int = 20_000, seed: int = 0
    ) -> pd.DataFrame:
        """Give intervals that cover all the effects at once, by Šidák's inequality.

        So far in the tails, the noise in each standard error matters: each effect has
        a t distribution on its own effective number of rows or clusters. Nothing is
        drawn at random. The arguments are those of `OrthoResults`.
        """
        count = max(np.count_nonzero(~np.isnan(self.bse)), 1)
        each = -np.expm1(np.log1p(-check_alpha(alpha)) / count)
        half = stats.t.isf(each / 2, self._fit.cov.df) * self.bse
        half = np.maximum(half, self._critical_value(alpha) * self.bse)
        ends = {"lower": self.params - half, "upper": self.params + half}
        return pd.DataFrame(ends, list(self._fit.names.treatments))

    def _step_down(self, known: Any, draws: int, seed: int) -> Floats:
        df = np.minimum(self._fit.cov.df[known], self._df or np.inf)
        pvalues = 2 * stats.t.sf(np.abs(self.tvalues[known]), df)
        return multipletests(pvalues, method="holm-sidak")[1]

    def _to_state(self) -> dict[str, Any]:
        """Leave the rows of a large catalogue out of its file."""
        large = len(self.params) > DENSE_LEVELS
        return super()._to_state() | ({"detail": None} if large else {})
