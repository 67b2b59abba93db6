"""What statsmodels expects of results, from a record instead of a live model."""

from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy import stats
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.sandbox.regression.gmm import GMMResults

from orthoreg import saved
from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.errors import OrthoregError
from orthoreg.inference.residuals import Residuals
from orthoreg.notes import listing
from orthoreg.results.fit import Detail, Fit
from orthoreg.results.summary import summarise
from orthoreg.results.tables import FrameSummary, Summary

# What to use in place of the members of statsmodels' OLS results.
_INSTEAD = {
    "get_robustcov_results": "Fit again with cov_type=, which also shapes the folds.",
    "get_prediction": "Use predict(), and effect() for a change with its interval.",
    "rsquared": "See first_stage for how well the controls predict.",
}


class NoRowsError(OrthoregError, AttributeError):
    """Also an AttributeError, because table packages probe with ``hasattr``."""


class RecordedResults(GMMResults):
    """GMM results whose numbers were all fixed when the model was fitted."""

    model: Any

    def __init__(
        self, model: Any, fit: Fit, detail: Detail | None, removed: bool = False
    ) -> None:
        # GMMResults' own constructor would differentiate the model's rows.
        LikelihoodModelResults.__init__(self, model, fit.params.copy())
        self._fit, self._detail, self._removed = fit, detail, removed
        self._cache: dict[str, Any] = {}
        self.cov_params_default = self._cov_params()
        self.nobs, self.df_model, self.df_resid = (
            fit.nobs,
            len(fit.params),
            fit.df_resid,
        )
        self.df_resid_inference = fit.df_inference or fit.df_resid
        self.k_constant, self.use_t = 0, fit.use_t
        self.cov_type, self.cov_kwds = fit.cov_type, dict(fit.cov_kwds)
        self.weights = None if detail is None else detail.weight_matrix.copy()
        self.wargs = ()

    def _cov_params(self, **kwds: Any) -> Floats:
        return self._fit.cov.copy()

    def __getattr__(self, name: str) -> Any:
        hint = f" {_INSTEAD[name]}" if name in _INSTEAD else ""
        # A property's own error, such as NoRowsError, must come through.
        if hasattr(type(self), name):
            return object.__getattribute__(self, name)
        raise AttributeError(f"orthoreg's results have no attribute {name!r}.{hint}")

    def t_test_pairwise(self, *args: Any, **kwargs: Any) -> Any:
        """Not supported: use `t_test` with the effects' names."""
        raise OrthoregError(
            't_test_pairwise is not supported. Use t_test("a = b") with the names of '
            "two effects."
        )

    def _need_detail(self, what: str) -> Detail:
        if self._detail is None:
            raise NoRowsError(
                f"{what} needs the rows' residuals. They are not kept by a stream, by "
                "a saved Dask fit, or after remove_data()."
            )
        return self._detail

    def _need_rows(self, what: str) -> tuple[Detail, Residuals]:
        detail = self._need_detail(what)
        if not isinstance(detail.sample.blocks, InMemory):
            raise NoRowsError(
                f"{what} is not supported for Dask frames, whose rows stay on the "
                "workers. Fit a pandas sample of the rows to look at residuals."
            )
        return detail, detail.sample.blocks.rows

    @property
    def resid(self) -> pd.Series | None:
        """The cross-fitted structural residual, v − θ′u."""
        if self._removed:
            return None
        detail, rows = self._need_rows("resid")
        return pd.Series(rows.error(self._fit.params), detail.index)

    @property
    def fittedvalues(self) -> pd.Series | None:
        """The outcome less `resid`."""
        if self._removed:
            return None
        detail, rows = self._need_rows("fittedvalues")
        outcome = np.asarray(detail.targets)[:, 0]
        return pd.Series(outcome - rows.error(self._fit.params), detail.index)

    @property
    def jval(self) -> float:
        """Hansen's J statistic."""
        return self._fit.j_statistic

    @property
    def q(self) -> float:
        """The GMM objective at the estimate."""
        return self.jval / self.nobs

    def jtest(self) -> tuple[float, float, int]:
        """Test the overidentifying restrictions.

        Returns
        -------
        tuple
            Hansen's J, its p-value and its degrees of freedom. With as many equations
            as effects there is nothing to test, and it is ``(0.0, 1.0, 0)``.
        """
        df = self._fit.j_df
        return self.jval, float(stats.chi2.sf(self.jval, df)) if df else 1.0, df

    def conf_int(self, alpha: float = 0.05) -> Any:
        """Give a confidence interval for each effect.

        Parameters
        ----------
        alpha : float
            One less the confidence level.

        Returns
        -------
        DataFrame
            The lower ends in column 0, and the upper ends in column 1.
        """
        half = self._critical_value(alpha) * self.bse
        return np.column_stack([self.params - half, self.params + half])

    @property
    def _df(self) -> float | None:
        return self.df_resid_inference if self.use_t else None

    def _critical_value(self, alpha: float) -> float:
        if self._df is None:
            return stats.norm.isf(check_alpha(alpha) / 2)
        return stats.t.isf(check_alpha(alpha) / 2, self._df)

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: Any = None) -> Any:
        """Test linear hypotheses one by one, as statsmodels does.

        Parameters
        ----------
        r_matrix : str, array or tuple
            The hypotheses, such as ``"np.log(price) = -1"``.
        cov_p : array, optional
            Another covariance of the effects.
        use_t : bool, optional
            Whether to use t in place of the normal distribution.

        Returns
        -------
        statsmodels.stats.contrast.ContrastResults
        """
        return super().t_test(self._constraints(r_matrix), cov_p=cov_p, use_t=use_t)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: Any = None,
        df_constraints: Any = None,
        scalar: bool = True,
    ) -> Any:
        """Test linear hypotheses jointly. The arguments are statsmodels' own.

        Returns
        -------
        statsmodels.stats.contrast.ContrastResults
        """
        matrix, values = self._constraints(r_matrix)
        if invcov is None:
            # statsmodels' rank test would drop a hypothesis that is in small units.
            size = np.sqrt(np.diag(self.cov_params(r_matrix=matrix, cov_p=cov_p)))
            size[size == 0] = 1.0
            matrix, values = matrix / size[:, None], values / size
        options = {"use_f": use_f, "df_constraints": df_constraints, "scalar": scalar}
        return super().wald_test((matrix, values), cov_p, invcov, **options)

    def _constraints(self, r_matrix: Any) -> tuple[Floats, Floats]:
        # The names are patsy's, whichever formula engine statsmodels is set to.
        names = list(self._fit.names.treatments)
        try:
            parsed = patsy.DesignInfo(names).linear_constraint(r_matrix)
        except patsy.PatsyError as error:
            raise OrthoregError(
                f"The hypothesis {r_matrix!r} cannot be read: {error.message}. The "
                f"effects are called {listing(names)}."
            ) from None
        return parsed.coefs, parsed.constants.ravel()

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Give the table of effects.

        Parameters
        ----------
        alpha : float
            One less the confidence level.

        Returns
        -------
        DataFrame
            A row per effect: ``coef``, ``std_err``, ``z`` or ``t``, ``pvalue``,
            ``ci_lower`` and ``ci_upper``.
        """
        numbers = [self.params, self.bse, self.tvalues, self.pvalues]
        letter = "t" if self.use_t else "z"
        return pd.DataFrame(
            np.column_stack([*numbers, self.conf_int(alpha)]),
            list(self._fit.names.treatments),
            ["coef", "std_err", letter, "pvalue", "ci_lower", "ci_upper"],
        )

    def summary(
        self,
        yname: str | None = None,
        xname: list[str] | None = None,
        title: str | None = None,
        alpha: float = 0.05,
    ) -> Summary:
        """Summarise the fit.

        Parameters
        ----------
        yname : str, optional
            A name to show for the outcome.
        xname : list of str, optional
            Names to show for the effects.
        title : str, optional
            A title for the table.
        alpha : float
            One less the confidence level.

        Returns
        -------
        statsmodels.iolib.summary.Summary
            Print it, or call its ``as_html``, ``as_latex`` or ``as_csv``.
        """
        frame = self.summary_frame(alpha)
        return summarise(self._fit, frame, yname, xname, title, alpha)

    def summary2(
        self,
        yname: str | None = None,
        xname: list[str] | None = None,
        title: str | None = None,
        alpha: float = 0.05,
    ) -> FrameSummary:
        """Summarise the fit, with DataFrames as tables. See `summary`.

        Returns
        -------
        statsmodels.iolib.summary2.Summary
        """
        printed = self.summary(yname, xname, title, alpha)
        facts, (header, *rows) = (table.data for table in printed.tables[:2])
        effects = self.summary_frame(alpha).set_axis([row[0] for row in rows])
        effects.columns = ["Coef.", "Std.Err.", *header[3:]]
        return FrameSummary(printed, [pd.DataFrame(facts), effects])

    def remove_data(self) -> None:
        """Drop all that has a row per observation.

        The summary, tests of the effects and `predict` go on working. Residuals
        become None.
        """
        self.model = self.model._without_rows()
        self._detail, self._removed = None, True

    def _to_state(self) -> dict[str, Any]:
        detail = self._detail
        if detail is not None and not isinstance(detail.sample.blocks, InMemory):
            detail = None
        model = self.model._without_rows()
        return {
            "model": model,
            "fit": self._fit,
            "detail": detail,
            "removed": self._removed,
        }

    @classmethod
    def _from_state(cls, model: Any, fit: Fit, detail: Any, removed: bool) -> Any:
        return cls(model._with(detail) if detail else model, fit, detail, removed)

    def __reduce__(self) -> Any:
        return saved.reduce(self)


def check_alpha(alpha: Any) -> float:
    """Refuse a significance level outside (0, 1)."""
    if not isinstance(alpha, float | np.floating) or not 0 < alpha < 1:
        raise OrthoregError(
            f"alpha must lie between 0 and 1, such as 0.05 for 95%, not {alpha!r}."
        )
    return float(alpha)
