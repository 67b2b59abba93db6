"""The statsmodels GMM subclass that every model is."""

import copy
import difflib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from patsy import EvalEnvironment
from statsmodels.base.model import Model
from statsmodels.sandbox.regression.gmm import GMM

from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.crossfit.dataset import MemorySource, Source
from orthoreg.crossfit.folds import labels_of_pairs
from orthoreg.crossfit.prepare import Options
from orthoreg.design import Names
from orthoreg.errors import OrthoregError
from orthoreg.formula import as_frame, build_design
from orthoreg.inference.omitted import Exposure
from orthoreg.learners import read_learners
from orthoreg.models import fitting, panel_errors, short_panel
from orthoreg.models.estimand import Estimand
from orthoreg.models.first_stage import cross_fit
from orthoreg.notes import listing, warn
from orthoreg.results import Detail, Fit, OrthoResultsWrapper, make_results
from orthoreg.results.fit import labelled
from orthoreg.saved import record


@record("model", "cross_fit")
class CrossFitGMM(GMM):
    """An estimand on some rows, to be estimated from cross-fitted orthogonal scores."""

    @classmethod
    def build(
        cls,
        estimand: Estimand,
        formula: str,
        data: Any,
        eval_env: int | EvalEnvironment = 0,
        **options: Any,
    ) -> Self:
        """Tie an estimand to a formula and a frame, with `plr`'s other `options`.

        A depth in `eval_env` counts from the caller of the function that calls this.
        """
        if not isinstance(eval_env, int | EvalEnvironment):
            raise OrthoregError("eval_env must be a depth or a patsy.EvalEnvironment.")
        env, data = EvalEnvironment.capture(eval_env, reference=2), as_frame(data)
        source: Source
        options["model"] = estimand.needs
        if hasattr(data, "__dask_graph__") and hasattr(data, "columns"):
            from orthoreg.crossfit.distributed import open_frame

            source = open_frame(formula, data, env=env, **options)
        else:
            built = build_design(formula, data, env=env, **options)
            # A shallow copy keeps its rows if the caller sorts or drops some.
            source = MemorySource(*built, data.copy(deep=False))
        model = cls.__new__(cls)
        model._start(estimand, source)
        return model

    def fit(
        self,
        *,
        learner: Any = "auto",
        moment: Any = "first",
        folds: Any = 5,
        n_rep: int | None = None,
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
            ``"auto"``, ``"lasso"``, ``"ols"``, ``"ridge"``, ``"forest"``,
            ``"boosting"``, ``"stack"``, a scikit-learn estimator, or a dict of these
            with the keys ``"outcome"``, ``"treatment"`` and ``"instrument"``.
        moment : str, moment or list
            ``"first"``, ``"skewness"``, ``"kurtosis"``, ``"stein"``, an object from
            `orthoreg.moments`, or a list to combine by efficient GMM. ``"auto"``
            chooses between the first and Stein's. Those beyond first order are for the
            partially linear model with a constant effect.
        folds : int, array_like or splitter
            A count, a label per row of the data, a scikit-learn splitter, or its
            (train, test) pairs. With ``"ols"``, 1 gives the textbook estimator.
        n_rep : int, optional
            Repeats of cross-fitting. The estimate is their median. By default one; or
            about 1,400 / rows, up to 25, if ``learner="auto"`` depends on the folds.
        seed : int
            Drives the folds and every unseeded learner.
        cov_type : {"HC0", "HC1", "cluster", "CR3", "HAC"}, optional
            By default HC1, or clustered if the model has ``cluster`` or ``panel``; a
            panel of few units gets HAC. ``"CR3"`` is the cluster jackknife. With
            several folds it is the default for a family with one way of clusters, and
            for effects by level.
        cov_kwds : dict, optional
            For ``"cluster"``: ``groups``, ``use_correction`` and ``df_correction``.
            For ``"HAC"``: ``maxlags``, ``kernel``, ``use_correction`` and ``time``,
            which is a column, a list of columns or a value per row. Without it, the
            order is that of ``panel``, a date index, the column of dates, or the rows.
        use_t : bool, optional
            Whether to use t in place of z. By default, with clusters or a panel, or
            where few rows decide an effect.
        n_jobs : int, optional
            The number of joblib workers. The numbers do not depend on it.
        progress : bool, optional
            Show a progress bar. By default it shows on long work in a terminal or
            notebook.

        Returns
        -------
        OrthoResults
        """
        refuse_unknown(unknown, self.fit, "fit")
        cov = cov_type, cov_kwds, use_t
        options = self._read(
            learner, labels_of_pairs(folds), n_rep, seed, cov, n_jobs, progress
        )
        results = self._fit(options, moment)
        warn(results._fit.notes)
        return results

    def compare_learners(self, learners: Any, **fit_options: Any) -> pd.DataFrame:
        """Fit with each of several learners, on the same folds.

        Choose among them by the first stage's error, never by the effect.

        Parameters
        ----------
        learners : list or dict
            Values of `fit`'s ``learner``; in a dict, by the labels to show.
        **fit_options
            The other options of `fit`.

        Returns
        -------
        DataFrame
            A row per learner, or per learner and effect: ``coef``, ``std_err``, each
            target's out-of-fold error as ``rmse_<target>``, and the number of
            ``warnings`` that the fit would raise.
        """
        given = inspect.signature(self.fit).bind(**fit_options)
        given.apply_defaults()
        a = given.arguments
        refuse_unknown(a["unknown"], self.fit, "compare_learners")
        listed = list(learners.values()) if isinstance(learners, Mapping) else learners
        if "learner" in fit_options or not (
            isinstance(listed, list | tuple) and listed
        ):
            raise OrthoregError(
                'compare_learners takes a list of learners, such as ["lasso", "auto"], '
                "or a dict of them by label, and no learner=."
            )
        folds = labels_of_pairs(a["folds"])
        cov = a["cov_type"], a["cov_kwds"], a["use_t"]
        shared = folds, a["n_rep"], a["seed"], cov, a["n_jobs"], a["progress"]
        each = [self._read(learner, *shared) for learner in listed]
        rivals = tuple(one for options in each for one in options.learners.values())
        tables = []
        for options in each:
            results = self._fit(replace(options, rivals=rivals), a["moment"])
            errors = results.first_stage["rmse"].add_prefix("rmse_")
            table = results.summary_frame()[["coef", "std_err"]]
            tables.append(table.assign(**errors, warnings=len(results.warnings)))
        keys = [options.label for options in each]
        keys = [f"{x} ({i})" if keys.count(x) > 1 else x for i, x in enumerate(keys, 1)]
        keys = list(learners) if isinstance(learners, Mapping) else keys
        table = pd.concat(tables, keys=keys, names=["learner", "effect"])
        return table.droplevel("effect") if len(table) == len(keys) else table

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
        return rows.weighted(values) * (len(values) / sample.weight)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Not supported: the first stage belongs to the results."""
        raise OrthoregError("A model cannot predict. Use results.predict(new_rows).")

    def fitstart(self) -> Floats:
        """Give a start for the inherited optimisers."""
        return np.zeros(self.k_params)

    def score(self, params: Any, weights: Any, **options: Any) -> Floats:
        """Give the GMM objective's gradient, as a vector even for one effect."""
        return np.ravel(super().score(params, weights, **options))

    def _read(
        self, learner: Any, folds: Any, n_rep: Any, seed: Any, cov: Any, *rest: Any
    ) -> Options:
        encoder = self._need_source("Fitting").encoder
        roles = ["outcome", "treatment"] + ["instrument"] * bool(
            encoder.names.instruments
        )
        learners = read_learners(learner, roles)
        clustered = self._estimand.clustered or panel_errors.applies(encoder, cov[0])
        clustered |= str(cov[0]).upper() in ("CLUSTER", "CR3")  # the fit may find some
        return Options(learners, folds, n_rep, seed, cov, clustered, *rest)

    def _estimate(self, options: Options, moment: Any) -> tuple[Fit, Detail, Any]:
        """Give a fit's records, and the class of its results."""
        estimand = self._estimand.with_moment(moment)
        source = self._need_source("Fitting")
        return *fitting.fit(estimand, source, options), estimand.results

    def _fit(self, options: Options, moment: Any) -> OrthoResultsWrapper:
        fit, detail, kind = self._estimate(options, moment)
        # The caller may go on to change a learner or the fold labels.
        model = self._with(detail, copy.deepcopy(options))
        return make_results(fit, model, detail, kind)

    def _start(self, estimand: Estimand, source: Source) -> None:
        self._estimand = estimand.bind(source.encoder)
        self._source: Source | None = source
        self._options: Options | None = None
        self._detail: Detail | None = None
        design, encoder = source.design, source.encoder
        # With a slope per level, the design has no column per effect to be `exog`.
        bare = design is None or encoder.by_level
        rows = () if bare else (design.targets, design.index)  # type: ignore[union-attr]
        self._label(encoder.formula, source.nobs, encoder.names, *rows)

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

    def _with(self, detail: Detail, options: Options | None = None) -> Self:
        """Give a fit its own copy of the model."""
        model, sample = copy.copy(self), detail.sample
        rows = () if detail.targets is None else (detail.targets, detail.index)
        design = self._source and self._source.design
        same = design and design.names.targets == sample.names.targets
        if not rows and design and same and design.nobs == sample.nobs:
            rows = design.targets, design.index
        model._label(self.formula, sample.nobs, sample.names, *rows)
        model._detail, model._options = detail, options
        model.nmoms, model.nobs_moms = len(detail.weight_matrix), sample.nobs
        return model

    def _without_rows(self) -> Self:
        return self._from_state(**self._to_state())

    def _to_state(self) -> dict[str, Any]:
        sizes = {"nobs": self.nobs, "nmoms": self.nmoms}
        return {"formula": self.formula, "names": self._names, **sizes}

    @classmethod
    def _from_state(
        cls, formula: str | None, names: Names, nobs: int, nmoms: int
    ) -> Self:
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

    def _refit_without(self, controls: list[str], repeat: int) -> Exposure:
        """Cross-fit one repeat again, less the terms with these names or columns."""
        source, terms = self._need_source("A benchmark"), self._names.control_terms
        if not isinstance(source, MemorySource) or self._options is None:
            raise OrthoregError(
                "A benchmark is not supported for Dask frames. Fit again without the "
                "control, and compare."
            )
        for name in controls:
            if not any(name in (term.name, *term.variables) for term in terms):
                raise OrthoregError(
                    f"The benchmark {name!r} is not among the controls, which are "
                    f"{listing([term.name for term in terms]) or 'none'}."
                )
        kept = [t for t in terms if not set(controls) & {t.name, *t.variables}]
        if source.encoder.by_level and (level := source.encoder.level_term):
            for term in (t for t in terms if t.name in level.dummies and t not in kept):
                raise OrthoregError(
                    f"{term.name} cannot be a benchmark: a level that has its own "
                    "slope keeps its own constant. Choose another control."
                )
        source = replace(source, design=source.design.with_terms(kept))
        rows, options, _ = panel_errors.choose(self._estimand, source, self._options)
        estimand = self._estimand.with_moment("first")
        (one,) = cross_fit(estimand, rows, options, repeat)[1]
        nickell = short_panel.correction(estimand, options, one, one.sample.covariance)
        return estimand.exposure(nickell.of_sample(one.sample))


def refuse_unknown(
    unknown: dict[str, Any], function: Callable[..., Any], name: str
) -> None:
    """Refuse keywords that `function` does not take, and suggest the nearest."""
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
