"""Results for any `Effects`: tables, intervals, notes and saving.

A model's results start from these, and add the members that it can give.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.base.model import LikelihoodModelResults, LikelihoodResultsWrapper
from statsmodels.base.wrapper import populate_wrapper
from statsmodels.stats import multitest

from orthoreg import saved
from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.errors import OrthoregError
from orthoreg.inference.simultaneous import step_down
from orthoreg.notes import listing
from orthoreg.results.fit import Detail, Fit, NamesOnly
from orthoreg.results.hypotheses import HypothesisTests
from orthoreg.results.shrink import shrunk_table
from orthoreg.results.summary import summarise
from orthoreg.results.tables import FrameSummary, Summary

# What to use in place of members that other results have.
_INSTEAD = {
    "get_robustcov_results": "Fit again with cov_type=, which also shapes the folds.",
    "get_prediction": "Use predict(), and effect() for a change with its interval.",
    "heterogeneity": (
        "It is for irm, and for plr with one effect and no family. Name a modifier, as "
        "in treat(d):C(group), and see shrink()."
    ),
    "rsquared": "See first_stage for how well the controls predict.",
    "t_test_pairwise": 'Use t_test("a = b") with the names of two effects.',
}


class NoRowsError(OrthoregError, AttributeError):
    """Also an AttributeError, because table packages probe with ``hasattr``."""


class Absent:
    """Hides a member that statsmodels' classes have, until a subclass defines it."""

    def __get__(self, instance: Any, owner: type) -> Any:
        raise AttributeError


@saved.record("results", "effects")
class EffectResults(HypothesisTests):
    """Some estimated effects, as statsmodels' GMM results.

    ``params``, ``bse``, ``tvalues``, ``pvalues``, ``nobs``, ``cov_params`` and
    ``f_test`` are as usual, and carry names. With t, each effect has its own degrees of
    freedom, `df`.
    """

    model: Any
    # For the error on a member that these results lack: why, or what they have instead.
    _lacking: ClassVar[str] = ""
    predict = calc_cov_params = t_test_pairwise = llf = Absent()

    def __init__(
        self, model: Any, fit: Fit, detail: Detail | None, removed: bool = False
    ) -> None:
        # GMMResults' own constructor would differentiate the model's rows.
        LikelihoodModelResults.__init__(self, model, fit.params.copy())
        self._fit, self._detail, self._removed = fit, detail, removed
        self._cache: dict[str, Any] = {}
        self._std_err = np.sqrt(fit.cov.diagonal())
        # statsmodels asks whether there is one; a factored one is formed on demand.
        dense = isinstance(fit.cov, np.ndarray)
        self.cov_params_default = self._cov_params() if dense else fit.cov
        self.nobs, self.df_resid = fit.nobs, fit.df_resid
        self.df_model = len(fit.params)
        self.df_resid_inference = min(fit.effects.df.min(), fit.estimates.max_df)
        self.k_constant, self.use_t = 0, fit.use_t
        self.cov_type, self.cov_kwds = fit.cov_type, dict(fit.cov_kwds)
        self.wargs = ()

    def _cov_params(self, **kwds: Any) -> Floats:
        return np.array(self._fit.cov)

    def __getattr__(self, name: str) -> Any:
        # A property's own error, such as NoRowsError, must come through.
        if hasattr(type(self), name):
            return object.__getattribute__(self, name)
        text = f"{name} is not supported: these results have no such attribute."
        raise NoRowsError(f"{text} {_INSTEAD.get(name, self._lacking)}".strip())

    def __dir__(self) -> list[str]:
        names = super().__dir__()
        return [x for x in names if x in vars(self) or hasattr(type(self), x)]

    @property
    def bse(self) -> Floats:
        """The effects' standard errors."""
        return self._std_err.copy()

    @property
    def df(self) -> Floats:
        """Each effect's degrees of freedom; infinite where intervals use z."""
        return self._fit.effects.df.copy()

    @property
    def pvalues(self) -> Floats:
        """The two-sided p-values."""
        return self._fit.effects.pvalues

    @property
    def moment(self) -> str:
        """The name of the moment that was used."""
        return self._fit.moment

    @property
    def notes(self) -> list[str]:
        """The sentences under the summary's tables, warnings included."""
        return [note.text for note in self._fit.notes]

    @property
    def warnings(self) -> list[str]:
        """Those of `notes` that are evidence against the estimate."""
        return [note.text for note in self._fit.notes if note.warning]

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
        return self._conf_int(alpha)

    def _conf_int(self, alpha: float) -> Floats:
        # statsmodels' wrapper would pass over a subclass's own conf_int.
        return self._fit.effects.conf_int(alpha)

    def simultaneous_conf_int(
        self, alpha: float = 0.05, *, draws: int = 20_000, seed: int = 0
    ) -> pd.DataFrame:
        """Give intervals that cover all the effects at once, by multiplier bootstrap.

        Parameters
        ----------
        alpha : float
            The chance that any of the intervals misses.
        draws : int
            The number of bootstrap draws.
        seed : int
            Their seed.

        Returns
        -------
        DataFrame
            ``lower`` and ``upper``, indexed by effect.
        """
        ends = self._fit.joint_effects.simultaneous_conf_int(alpha, draws, seed)
        return pd.DataFrame(ends, list(self._fit.names.treatments), ["lower", "upper"])

    def p_adjust(
        self, method: str = "romano-wolf", *, draws: int = 20_000, seed: int = 0
    ) -> pd.Series:
        """Adjust the effects' p-values for testing them all.

        Parameters
        ----------
        method : str
            ``"romano-wolf"``, a step-down test that uses the effects' correlations, or
            a method of statsmodels' ``multipletests``, such as ``"holm"``.
        draws, seed : int
            For Romano-Wolf, as in ``simultaneous_conf_int``.

        Returns
        -------
        Series
            By effect. One that has no p-value gets NaN, and is not counted.
        """
        adjusted = np.array(self.pvalues)
        known = ~np.isnan(adjusted)
        raw, name = adjusted[known], str(method).lower()
        stepwise = name.replace("_", "-") in ("romano-wolf", "rw")
        if not stepwise and name not in multitest.multitest_alias:
            raise OrthoregError(
                f'method={method!r} is unknown. Use "romano-wolf", or one of '
                f"{listing(list(multitest.multitest_methods_names), 20)}."
            )
        if len(raw) > 1 and stepwise:
            pvalues = self._fit.joint_effects.pvalues
            adjusted[known] = step_down(pvalues, self._fit.cov, draws, seed)
        elif len(raw) > 1:
            adjusted[known] = multitest.multipletests(raw, method=name)[1]
        return pd.Series(adjusted, list(self._fit.names.treatments), name="pvalue")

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

    def shrink(self, by: Any = None, *, alpha: float = 0.05) -> pd.DataFrame:
        """Shrink the effects of one kind toward their mean, by empirical Bayes.

        The noisier an estimate, the further it moves. Each term with an effect per
        level is shrunk on its own, and other effects stay as they are. If there is no
        such term, all the effects are taken to be of one kind.

        Parameters
        ----------
        by : str, dict or Series, optional
            Each level's category, to shrink toward that category's mean: a column of
            the data, or categories indexed by level or by the effect's name.
        alpha : float
            The share of the intervals that may miss.

        Returns
        -------
        DataFrame
            A row per effect: ``coef``, ``std_err``, ``shrunk``, ``ci_lower`` and
            ``ci_upper``. The intervals cover on average over the effects, and so less
            often for an unusual one. Without a standard error, ``shrunk`` is NaN.
        """
        table, source = self.summary_frame(alpha), getattr(self.model, "_source", None)
        return shrunk_table(self._fit, table, by, source, alpha)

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
        return summarise(self._fit, frame, self._terms(), yname, xname, title, alpha)

    def _repr_html_(self) -> str:
        return self.summary().as_html()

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
        facts = printed.tables[0].data
        header = next(x.data[0] for x in printed.tables if x.data[0][1] == "coef")
        effects = self.summary_frame(alpha)
        effects.index = [str(name) for name in xname or effects.index]
        effects.columns = ["Coef.", "Std.Err.", *header[3:]]
        return FrameSummary(printed, [pd.DataFrame(facts), effects])

    def _need_detail(self, what: str) -> Detail:
        if self._detail is None:
            raise NoRowsError(
                f"{what} needs the rows' residuals. They are not kept by a stream, by "
                "a saved Dask fit or large catalogue, or after remove_data()."
            )
        return self._detail

    def _need_rows(self, what: str) -> tuple[Detail, Any]:
        detail = self._need_detail(what)
        if not isinstance(detail.sample.blocks, InMemory):
            raise NoRowsError(
                f"{what} is not supported for Dask frames, whose rows stay on the "
                "workers. Fit a pandas sample of the rows to look at residuals."
            )
        return detail, detail.sample.blocks.rows

    def _by_row(
        self, what: str, values: Callable[[Any], Any], name: str | None = None
    ) -> pd.Series | None:
        """Give a function of the score's rows, on their index; None without data."""
        if self._removed:
            return None
        detail, rows = self._need_rows(what)
        return pd.Series(values(rows), detail.index, name=name, copy=True)

    @property
    def _outcome(self) -> Floats:
        return np.asarray(self._need_detail("The outcome").targets)[:, 0]

    def remove_data(self) -> None:
        """Drop all that has a row per observation.

        The summary, tests of the effects and `predict` go on working. Residuals
        become None. A function or a learner that holds rows stays in use here, but is
        left out of any pickle.
        """
        self.__dict__ = self.__dict__ | self._without_rows().__dict__

    def _without_rows(self) -> Self:
        return type(self)(self.model._without_rows(), self._fit, None, True)

    def _to_state(self) -> dict[str, Any]:
        detail = self._detail
        if detail is not None and not isinstance(detail.sample.blocks, InMemory):
            detail = None
        fit = self._fit
        return {
            "model": self.model._without_rows(),
            "fit": saved.WithoutRows(fit, fit.nobs) if self._removed else fit,
            "detail": detail,
            "removed": self._removed,
        }

    @classmethod
    def _from_state(cls, model: Any, fit: Fit, detail: Any, removed: bool) -> Any:
        return cls(model._with(detail) if detail else model, fit, detail, removed)

    def __reduce__(self) -> Any:
        return saved.reduce(self)


@saved.record("wrapper")
class OrthoResultsWrapper(LikelihoodResultsWrapper):
    """Attaches names, and is what table packages recognise."""

    # Residuals carry their own index.
    _wrap_attrs = {  # noqa: RUF012
        name: "columns" for name in ("params", "bse", "tvalues", "pvalues", "df")
    }

    def save(
        self, fname: str | os.PathLike[str] | IO[bytes], remove_data: bool = False
    ) -> None:
        """Save the results for ``statsmodels.api.load``. They stay as they are here."""
        results = self._results._without_rows() if remove_data else self._results
        saved.write(OrthoResultsWrapper(results), fname)

    def _to_state(self) -> dict[str, Any]:
        return {"results": self._results}

    def __reduce__(self) -> Any:
        return saved.reduce(self)


populate_wrapper(OrthoResultsWrapper, EffectResults)


def make_results(
    fit: Fit,
    model: Any = None,
    detail: Detail | None = None,
    kind: type[EffectResults] = EffectResults,
) -> OrthoResultsWrapper:
    """Build wrapped results. Those that have no rows need no `model` or `detail`."""
    # Warnings come first, where they are read.
    notes = sorted(dict.fromkeys(fit.notes), key=lambda note: not note.warning)
    fit = replace(fit, notes=tuple(notes))
    if model is None:
        model = NamesOnly(fit.names, fit.encoder.formula if fit.encoder else None)
    return OrthoResultsWrapper(kind(model, fit, detail))
