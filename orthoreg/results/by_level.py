"""Results with a slope per level, whose covariance is not held as a matrix."""

from dataclasses import dataclass, field, replace
from functools import wraps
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
from orthoreg.inference.gmm import Conditions
from orthoreg.inference.normality import test_residuals as shapes_of
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.results.base import check_alpha
from orthoreg.results.fit import Detail
from orthoreg.results.results import OrthoResults
from orthoreg.results.sections import Section, gaussianity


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


class _Partialled(Conditions):
    def values(self, rows: Residuals, params: Floats) -> Floats:
        return rows.error(params)[:, None] * rows.treatment


def dense(sample: Sample) -> Sample:
    """Give the sparse treatments of a fit by level a column each."""
    blocks = sample.blocks.map(lambda x: replace(x, treatment=x.treatment.toarray()))
    return replace(sample, blocks=blocks)


def with_columns(detail: Detail, what: str) -> Detail:
    """Restate a fit by level with a column for each effect, if they are few."""
    k = len(detail.first_params)
    if (
        k > DENSE_LEVELS
        or k * detail.sample.nobs > 1e8
        or np.isnan(detail.first_params).any()
    ):
        raise _no_columns(what)
    changes: Any = {
        "conditions": _Partialled(),
        "first_cov": np.array(detail.first_cov),
    }
    return replace(detail, sample=dense(detail.sample), **changes)


def _no_columns(what: str) -> OrthoregError:
    return OrthoregError(
        f"{what} needs a column for each effect. That takes a fit without a family, of "
        f"at most {DENSE_LEVELS} levels and 100 million rows times levels, in which "
        "the data show the effect of each. Use subset=."
    )


def _on_columns(name: str) -> Any:
    """Run a method that needs a column for each effect, on such a copy of the fit."""

    @wraps(getattr(OrthoResults, name))
    def method(self: "LevelResults", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._with_columns(name), name)(*args, **kwargs)

    return method


@saved.record("level_results")
class LevelResults(OrthoResults):
    """Results of a treatment with an effect for each of many levels."""

    compare_moments = _on_columns("compare_moments")
    plot_diagnostics = _on_columns("plot_diagnostics")
    sensitivity = _on_columns("sensitivity")
    test_normality = _on_columns("test_normality")
    weights = None

    def calc_cov_params(self, *args: Any, **kwargs: Any) -> Any:
        """Not supported: use `cov_params`."""
        raise OrthoregError("With an effect for each of many levels, use cov_params().")

    def robust_conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Not supported: use `conf_int`."""
        raise OrthoregError("With an effect for each of many levels, use conf_int().")

    def get_margeff(self, *args: Any, **kwargs: Any) -> Any:
        """Not supported: use `scenario`."""
        raise OrthoregError("With an effect for each of many levels, use scenario().")

    def _with_columns(self, what: str) -> OrthoResults:
        fit, params = self._fit, self._fit.params
        if len(params) > DENSE_LEVELS or fit.link != "identity":
            raise _no_columns(what)
        detail = with_columns(self._need_detail(what), what)
        levels = [["first"], fit.names.treatments]
        index = pd.MultiIndex.from_product(levels, names=["moment", "parameter"])
        table = pd.DataFrame({"coef": params, "std_err": self.bse}, index)
        table = table.assign(se_ratio=1.0, hausman_pvalue=1.0, identified=True)
        fit = replace(fit, cov=detail.first_cov).extended(
            moments=Section(table),
            gaussianity=gaussianity(shapes_of(detail.sample, params)),
        )
        return OrthoResults(self.model, fit, detail)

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
