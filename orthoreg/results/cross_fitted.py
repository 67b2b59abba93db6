"""Results of a cross-fitted model: its first stage, and the rows of its score."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.sandbox.regression.gmm import GMMResults

from orthoreg import saved
from orthoreg._typing import Floats
from orthoreg.inference.covariance import meat, with_unknown
from orthoreg.inference.gmm import jackknife
from orthoreg.inference.intervals import anderson_rubin
from orthoreg.inference.simultaneous import check_alpha
from orthoreg.learners import with_names
from orthoreg.linalg import inverse
from orthoreg.results.base import EffectResults
from orthoreg.results.sensitivity import Sensitivity, analyse


class FirstStageResults(EffectResults):
    """Effects that were estimated with learnt nuisances.

    With ``n_rep > 1``, residuals and diagnostics are those of the repeat nearest the
    median.
    """

    @property
    def first_stage(self) -> pd.DataFrame:
        """A row per target: its ``learner``, and out-of-fold ``r2`` and ``rmse``."""
        return self._fit.sections["first_stage"].frame.copy()

    @property
    def first_stage_models(self) -> dict[str, list[Any]]:
        """The fitted learners: for each row of `first_stage`, a list by fold.

        A scikit-learn estimator is the fitted clone. A linear learner has ``coef_``,
        ``intercept_`` and ``predict``, on the columns that `control_names` lists.
        """
        predictors = self._fit.predictors.values()
        found = {name: x for p in predictors for name, x in p.by_fold().items()}
        columns = self._fit.names.controls
        return {name: with_names(models, columns) for name, models in found.items()}

    @property
    def control_names(self) -> list[str]:
        """The names of the columns that the controls were coded as."""
        return list(self._fit.names.controls)

    @property
    def folds(self) -> pd.Series | None:
        """The fold in which each row was held out."""
        return self._by_row("folds", lambda _: self._need_detail("folds").folds, "fold")


class MomentResults(FirstStageResults):
    """Effects that solve moment conditions, which have a row per observation."""

    @property
    def weights(self) -> Floats | None:
        """The GMM weights: the inverse covariance of √n times the mean moment."""
        if (detail := self._detail) is None:
            return None
        if len(detail.weight_matrix) > len(self.params):
            return detail.weight_matrix / self.nobs
        # With as many equations as effects, the fit had no need of them.
        conditions, params = detail.conditions, self._fit.params
        cov = detail.sample.cov(lambda rows: conditions.scores(rows, params))
        return inverse(cov * self.nobs)[0]

    def calc_cov_params(
        self,
        moms: Floats,
        gradmoms: Floats,
        weights: Floats | None = None,
        use_weights: bool = False,
        has_optimal_weights: bool = False,
        weights_method: str | None = None,
        wargs: Any = (),
    ) -> Floats:
        """Give the sandwich from the model's ``momcond`` and ``gradient_momcond``.

        The arguments are statsmodels' own. Without `weights_method`, `wargs` or
        `use_weights`, it uses the fit's covariance type and gives one repeat's
        ``cov_params()``.

        Returns
        -------
        ndarray
        """
        if use_weights or weights_method or wargs:
            options = has_optimal_weights, weights_method or "cov", wargs
            return GMMResults.calc_cov_params(
                self, moms, gradmoms, weights, use_weights, *options
            )
        detail, rows = self._need_rows("calc_cov_params")
        sample, conditions, params = detail.sample, detail.conditions, self._fit.params
        # momcond leaves out the rows' effect on what the moment estimated.
        rest = conditions.scores(rows, params) - conditions.values(rows, params)
        scores = np.asarray(moms) / len(moms) + rows.weighted(rest) / sample.weight
        slope = np.reshape(gradmoms, (-1, len(params)))
        if has_optimal_weights:
            weights = inverse(meat(sample.blocks, lambda _: scores, sample.covariance))[
                0
            ]
        left = slope.T @ (self.weights if weights is None else weights)
        bread = -np.linalg.solve(left @ slope, left)
        if sample.covariance.jackknife:
            cov = jackknife(sample, conditions, params, bread)
        else:
            cov = meat(sample.blocks, lambda _: scores @ bread.T, sample.covariance)
        return with_unknown(cov, np.isnan(self.bse))

    def robust_conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Give Anderson-Rubin sets, which hold with weak instruments or moments.

        Parameters
        ----------
        alpha : float
            One less the confidence level.

        Returns
        -------
        DataFrame
            ``lower`` and ``upper``, indexed by effect. An end may be infinite. A set
            in several pieces has a row for each. An empty set, which rejects the
            model, has none.
        """
        detail = self._need_detail("robust_conf_int")
        return anderson_rubin(
            detail.sample,
            detail.conditions,
            self._fit.params,
            self.bse,
            check_alpha(alpha),
            self.df_resid_inference if self.use_t else None,
        )


class SensitivityResults(EffectResults):
    """Effects whose Riesz representer bounds their bias."""

    def sensitivity(
        self,
        cf_y: float = 0.03,
        cf_d: float = 0.03,
        *,
        rho: float = 1.0,
        null: float = 0.0,
        alpha: float = 0.05,
        benchmark: str | Sequence[str | Sequence[str]] = (),
    ) -> Sensitivity:
        """Bound the first-order estimate under an omitted confounder.

        Parameters
        ----------
        cf_y, cf_d : float
            The shares of the outcome's and the treatment's residual variance that the
            confounder explains.
        rho : float
            The correlation of the two parts that it explains; 1 is the worst case.
        null : float
            The effect that the robustness value is measured against.
        alpha : float
            The level of each one-sided confidence bound.
        benchmark : str or list, optional
            Controls to compare the confounder with, by column or term. Each is left
            out in turn, and the model is fitted again; an inner list goes together.

        Returns
        -------
        Sensitivity
        """
        detail = self._need_detail("sensitivity")
        groups = [benchmark] if isinstance(benchmark, str) else list(benchmark)
        return analyse(
            self._fit,
            detail,
            (cf_y, cf_d, rho),
            null,
            check_alpha(alpha),
            [[group] if isinstance(group, str) else list(group) for group in groups],
            self.model._refit_without,
        )


@saved.record("results", "score")
class ScoreResults(SensitivityResults, MomentResults):
    """Effects that solve a `Score`."""

    def test_instruments(self) -> pd.DataFrame:
        """Measure the instruments' strength.

        Returns
        -------
        DataFrame
            A row per treatment: ``effective_f``, which is weak below 10 by Staiger and
            Stock's rule, and ``partial_r2``. Both are net of the other treatments.
        """
        return self._fit.table("instruments", "This fit has no instruments")
