"""The model: a statsmodels GMM whose moments are orthogonal and cross-fitted."""

import copy
import difflib
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from patsy import EvalEnvironment
from statsmodels.base.model import Model
from statsmodels.sandbox.regression.gmm import GMM

from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.design import Names
from orthoreg.errors import OrthoregError
from orthoreg.fitting.memory import MemorySource
from orthoreg.fitting.report import second_stage
from orthoreg.fitting.source import Options, Source
from orthoreg.formula import build_design, design_from_arrays
from orthoreg.inference.covariance_options import read_options
from orthoreg.inference.sample import Sample
from orthoreg.models.plr.estimation import resolve
from orthoreg.notes import listing, warn
from orthoreg.results import Detail, OrthoResultsWrapper, make_results
from orthoreg.results.fit import labelled
from orthoreg.saved import record


@record("model")
class OrthoGMM(GMM):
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
    missing : {"drop", "raise"}
        What to do with rows that have a missing value.

    Examples
    --------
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
        missing: str = "drop",
        **unknown: Any,
    ) -> None:
        _refuse(unknown, OrthoGMM.__init__, "OrthoGMM")
        built = design_from_arrays(endog, exog, controls, instrument, missing=missing)
        self._start(MemorySource(*built, None))

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        cluster: Any = None,
        weights: Any = None,
        subset: Any = None,
        missing: str = "drop",
        eval_env: int | EvalEnvironment = 0,
        **unknown: Any,
    ) -> "OrthoGMM":
        """Build a partially linear model from a formula. This is ``orthoreg.plr``.

        Parameters
        ----------
        formula : str
            Such as ``"demand ~ treat(price) + nuisance(season, ...)"``. It may also
            have ``instrument()`` and ``absorb()``. It is Python code: trust its source.
        data : DataFrame
            A pandas or Dask frame. It is never changed.
        cluster : str or list of two str, optional
            The columns to cluster by. Folds keep clusters whole.
        weights : str, optional
            The column of analytic weights.
        subset : array_like, optional
            The rows to use, as a boolean mask or as index labels.
        missing : {"drop", "raise"}
            What to do with rows that have a missing value in a column that is used.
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
        _refuse(unknown, cls.from_formula, "plr")
        if not isinstance(eval_env, int | EvalEnvironment):
            raise OrthoregError("eval_env must be a depth or a patsy.EvalEnvironment.")
        env = EvalEnvironment.capture(eval_env, reference=1)
        options = {"cluster": cluster, "weights": weights, "subset": subset}
        model = cls.__new__(cls)
        if hasattr(data, "__dask_graph__") and hasattr(data, "columns"):
            from orthoreg.distributed import open_frame

            model._start(open_frame(formula, data, missing=missing, env=env, **options))
        else:
            built = build_design(formula, data, missing=missing, env=env, **options)
            # A shallow copy keeps its rows if the caller sorts or drops some.
            model._start(MemorySource(*built, data.copy(deep=False)))
        return model

    def fit(
        self,
        *,
        learner: Any = "lasso",
        moment: Any = "auto",
        folds: Any = 5,
        n_rep: int = 1,
        seed: int = 0,
        cov_type: str | None = None,
        cov_kwds: dict[str, Any] | None = None,
        use_t: bool | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        **unknown: Any,
    ) -> OrthoResultsWrapper:
        """Cross-fit the first stage and solve the moment.

        Parameters
        ----------
        learner : str, estimator or dict
            ``"lasso"``, ``"ols"``, ``"ridge"``, ``"forest"``, ``"boosting"``,
            ``"stack"``, a scikit-learn estimator, or a dict of these with the keys
            ``"outcome"``, ``"treatment"`` and ``"instrument"``.
        moment : str, moment or list
            ``"auto"``, ``"first"``, ``"skewness"``, ``"kurtosis"``, ``"stein"``, an
            object from `orthoreg.moments`, or a list to combine by efficient GMM.
        folds : int, array_like or splitter
            A count, a label per row of the data, or a scikit-learn splitter.
        n_rep : int
            Repeats of cross-fitting. The estimate is their median.
        seed : int
            Drives the folds and every unseeded learner.
        cov_type : {"HC0", "HC1", "cluster", "HAC"}, optional
            By default HC1, or clustered if the model has ``cluster``.
        cov_kwds : dict, optional
            For ``"cluster"``: ``groups``, ``use_correction`` and ``df_correction``.
            For ``"HAC"``: ``maxlags``, ``kernel`` and ``use_correction``.
        use_t : bool, optional
            Whether to use t in place of z. By default, only with clustered errors.
        n_jobs : int, optional
            The number of joblib workers. The numbers do not depend on it.
        progress : bool, optional
            Show a progress bar. By default it shows on long work in a terminal or
            notebook.

        Returns
        -------
        OrthoResults
        """
        _refuse(unknown, self.fit, "fit")
        source = self._need_source("Fitting")
        options = Options(
            learner,
            resolve(moment, source.encoder.names),
            folds,
            n_rep,
            seed,
            read_options(cov_type, cov_kwds, use_t, source.clustered),
            n_jobs,
            progress,
        )
        fit, detail = second_stage(source.cross_fit(options), options, source.encoder)
        # The caller may go on to change a learner or the fold labels.
        fitted = self._with(detail, copy.deepcopy(options))
        results = make_results(fit, fitted, detail)
        warn(fit.notes)
        return results

    def momcond(self, params: Any) -> Floats:
        """Give the rows of the moment that was solved. Call it on ``results.model``.

        Parameters
        ----------
        params : array_like
            A value of θ.

        Returns
        -------
        ndarray
            A row per observation and a column per equation, with the weights applied.
        """
        detail = self._detail
        if detail is None or not isinstance(detail.sample.blocks, InMemory):
            raise OrthoregError(
                "momcond needs a fit's residuals in memory. Call it on results.model, "
                "before remove_data() and not for a Dask frame."
            )
        rows, sample = detail.sample.blocks.rows, detail.sample
        values = detail.conditions.values(rows, np.ravel(params).astype(float))
        return rows.weighted(values) * (sample.nobs / sample.weight)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Not supported: the first stage belongs to the results."""
        raise OrthoregError("A model cannot predict. Use results.predict(new_rows).")

    def fitstart(self) -> Floats:
        """Give a start for the inherited optimisers."""
        return np.zeros(self.k_params)

    def score(self, params: Any, weights: Any, **options: Any) -> Floats:
        """Give the GMM objective's gradient, as a vector even for one effect."""
        return np.ravel(super().score(params, weights, **options))

    def _start(self, source: Source) -> None:
        self._source: Source | None = source
        self._options: Options | None = None
        self._detail: Detail | None = None
        self._label(source.encoder.formula, source.nobs, *source.labelled())

    def _label(
        self,
        formula: str | None,
        nobs: int,
        names: Names,
        targets: Floats | None = None,
        index: pd.Index | None = None,
    ) -> None:
        instrument = None
        if names.instruments and targets is not None:
            instrument = targets[:, -len(names.instruments) :].copy()
        # GMM's own constructor would search the treatments for a constant, by SVD.
        data = labelled(names, targets, index)
        Model.__init__(self, *data, hasconst=False, instrument=instrument)
        self.formula, self.nobs, self._names = formula, nobs, names
        self.k_params = len(names.treatments)
        self.nmoms = len(names.instruments) or self.k_params
        self.epsilon_iter = 1e-6

    def _with(self, detail: Detail, options: Options | None = None) -> "OrthoGMM":
        """Give a fit its own copy of the model."""
        model, sample = copy.copy(self), detail.sample
        model._label(
            self.formula, sample.nobs, sample.names, detail.targets, detail.index
        )
        model._detail, model._options = detail, options
        model.nmoms, model.nobs_moms = len(detail.weight_matrix), sample.nobs
        return model

    def _without_rows(self) -> "OrthoGMM":
        return self._from_state(**self._to_state())

    def _to_state(self) -> dict[str, Any]:
        sizes = {"nobs": self.nobs, "nmoms": self.nmoms}
        return {"formula": self.formula, "names": self._names, **sizes}

    @classmethod
    def _from_state(
        cls, formula: str | None, names: Names, nobs: int, nmoms: int
    ) -> "OrthoGMM":
        model = cls.__new__(cls)
        model._source = model._options = model._detail = None
        model._label(formula, nobs, names)
        model.nmoms = nmoms
        return model

    def _need_source(self, what: str) -> Source:
        if self._source is None:
            raise OrthoregError(
                f"{what} needs the controls, which saved results do not keep and "
                "remove_data() drops. Build the model from the data again."
            )
        return self._source

    def _refit_without(self, controls: list[str], repeat: int) -> Sample:
        """Cross-fit again on the same folds, less some controls."""
        source = self._need_source("A benchmark").without(controls)
        assert self._options is not None
        options = replace(self._options, plan=resolve("first", self._names))
        return source.cross_fit(options).samples[repeat]


def _refuse(unknown: dict[str, Any], function: Callable[..., Any], name: str) -> None:
    if not unknown:
        return
    allowed = [
        p
        for p in inspect.signature(function).parameters
        if p not in ("self", "unknown")
    ]
    near = difflib.get_close_matches(next(iter(unknown)), allowed, 1)
    raise OrthoregError(
        f"{name}() has no keyword {listing(list(unknown))}. "
        + (f"Did you mean {near[0]}? " if near else "")
        + f"It takes {', '.join(allowed)}."
    )
