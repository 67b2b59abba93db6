"""The public face of the partially linear model: `plr` and `OrthoGMM`."""

from dataclasses import replace
from typing import Any

from patsy import EvalEnvironment

from orthoreg.crossfit.dataset import MemorySource, Source
from orthoreg.crossfit.prepare import Options
from orthoreg.formula import design_from_arrays
from orthoreg.models.base import CrossFitGMM, refuse_unknown
from orthoreg.models.by_level.model import ByLevel, LevelSample, has_slopes
from orthoreg.models.estimand import Estimand
from orthoreg.models.glm.model import estimand_for
from orthoreg.results import Detail, Fit
from orthoreg.saved import record


@record("model", "plr")
class OrthoGMM(CrossFitGMM):
    """The partially linear model Y = θ′T + f(X) + ε, by orthogonal moments.

    `plr` builds one from a formula.

    Parameters
    ----------
    endog : array_like
        The outcome.
    exog : array_like
        The treatments, whose effects θ are estimated. Add no constant.
    controls : array_like, sparse matrix or None
        The controls X.
    instrument : array_like, optional
        Instruments for the treatments.
    family : str or statsmodels family
        As in `plr`.
    missing : {"drop", "indicate", "raise"}, optional
        As in `plr`.

    Examples
    --------
    >>> import numpy as np
    >>> x, noise, error = np.random.default_rng(0).normal(size=(3, 2000))
    >>> price = x + noise
    >>> results = OrthoGMM(-2 * price + 3 * x + error, price, x).fit()
    >>> results.params.round(1).tolist()
    [-2.0]
    """

    def __init__(
        self,
        endog: Any,
        exog: Any,
        controls: Any,
        instrument: Any = None,
        *,
        family: Any = "gaussian",
        missing: str | None = None,
        **unknown: Any,
    ) -> None:
        refuse_unknown(unknown, OrthoGMM.__init__, "OrthoGMM")
        built = design_from_arrays(endog, exog, controls, instrument, missing=missing)
        self._start(estimand_for(family), MemorySource(*built, None))

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        family: Any = "gaussian",
        cluster: Any = None,
        weights: Any = None,
        freq_weights: Any = None,
        panel: Any = None,
        subset: Any = None,
        missing: str | None = None,
        eval_env: int | EvalEnvironment = 0,
        **unknown: Any,
    ) -> "OrthoGMM":
        """Build a partially linear model from a formula. This is ``orthoreg.plr``.

        Parameters
        ----------
        formula : str
            Such as ``"demand ~ treat(price) + nuisance(season, ...)"``. It may also
            have ``instrument()``, ``absorb()`` and ``offset()``. It is Python code:
            trust its source.
        data : DataFrame
            A pandas, Dask or polars frame, or an Arrow table. It is never changed.
        family : str or statsmodels family
            ``"gaussian"``; ``"poisson"`` for counts and amounts, zeros included;
            ``"binomial"`` for yes/no outcomes and shares; or a family such as
            ``sm.families.Gamma(sm.families.links.Log())``. The model is then for the
            link of the outcome's mean.
        cluster : str or list of two str, optional
            The columns to cluster by; ``"a:b"`` crosses two. Folds keep clusters whole.
        weights : str, optional
            The column of analytic weights.
        freq_weights : str, optional
            The column of counts, for rows that each stand for several observations.
        panel : (str, str), optional
            The unit, such as ``"store:brand"``, and the time. They serve ``lag()``,
            and errors are clustered by the unit unless `cluster` says otherwise.
        subset : array_like, optional
            The rows to use, as a boolean mask or as index labels.
        missing : {"drop", "indicate", "raise"}, optional
            What to do with rows that have a missing value in a column that is used.
            ``"indicate"`` makes a control's gap a value of its own, and keeps the row.
            By default rows are dropped, but an error asks you to choose if gaps in
            the controls alone would cost over a fifth of them.
        eval_env : int or patsy.EvalEnvironment
            Where the formula's functions are looked up; 0 is the caller.

        Returns
        -------
        OrthoGMM

        Examples
        --------
        >>> import orthoreg.simulation
        >>> sales = orthoreg.simulation.pricing_data()
        >>> model = orthoreg.plr("demand ~ treat(price) + nuisance(season, ...)", sales)
        >>> model.fit().params.round(1).to_dict()
        {'price': -2.0}
        """
        refuse_unknown(unknown, cls.from_formula, "plr")
        estimand = estimand_for(family)
        return cls.build(
            estimand,
            formula,
            data,
            eval_env,
            cluster=cluster,
            weights=weights,
            freq_weights=freq_weights,
            panel=panel,
            subset=subset,
            missing=missing,
            has_level_path=has_slopes(estimand),
        )

    def _start(self, estimand: Estimand, source: Source) -> None:
        super()._start(estimand, source)
        if source.encoder.by_level:
            self._estimand = ByLevel(self._estimand)

    def _estimate(self, options: Options, moment: Any) -> tuple[Fit, Detail, Any]:
        fit, detail, kind = super()._estimate(options, moment)
        if isinstance(detail.sample, LevelSample):
            detail = replace(detail, sample=detail.sample.plain())
        return fit, detail, kind
