"""statsmodels' tests of hypotheses, on each effect's own degrees of freedom."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import patsy
from statsmodels.sandbox.regression.gmm import GMMResults
from statsmodels.stats.contrast import ContrastResults, WaldTestResults
from statsmodels.tools.sm_exceptions import ValueWarning

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.inference.covariance import combination_cov
from orthoreg.inference.effects import Effects
from orthoreg.linalg import inverse
from orthoreg.notes import listing
from orthoreg.results.fit import Fit


class HypothesisTests(GMMResults):
    """The part of the results that tests linear combinations of the effects."""

    _fit: Fit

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
        tested, values = self._tested(r_matrix, cov_p, use_t)
        # statsmodels gives one hypothesis's error as a matrix.
        std_err = np.sqrt(tested.cov) if len(values) == 1 else tested.std_err
        found = {"effect": tested.params, "sd": std_err, "df_denom": tested.df.min()}
        t = (tested.params - values) / np.where(std_err == 0, np.nan, std_err)
        if not (self.use_t if use_t is None else use_t):
            return ContrastResults(statistic=t, distribution="norm", **found)
        test = ContrastResults(t=t, **found)
        if np.ptp(tested.df):
            test.dist_args = (tested.df,)
            test.pvalue = replace(tested, params=tested.params - values).pvalues
        return test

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
        if cov_p is None and not isinstance(self._fit.cov, np.ndarray):
            self._fit.cov.check_joint(len(self._constraints(r_matrix)[1]))
        tested, values = self._tested(r_matrix, cov_p, use_f)
        gap, rank = tested.params - values, len(values)
        if invcov is None and np.isnan(tested.cov).any():
            invcov = tested.cov
        elif invcov is None:
            invcov, rank = inverse(tested.cov)
            if rank < len(values) and df_constraints is None:
                text = f"Only {rank} of the {len(values)} hypotheses can be told apart."
                warnings.warn(text, ValueWarning, stacklevel=2)
        rank = rank if df_constraints is None else df_constraints
        wald = gap @ invcov @ gap if rank else np.nan
        wald = float(wald) if scalar else np.full((1, 1), wald)
        if self.use_t if use_f is None else use_f:
            return ContrastResults(
                F=wald / max(rank, 1), df_num=rank, df_denom=tested.df.min()
            )
        return ContrastResults(
            statistic=wald, df_denom=rank, distribution="chi2", dist_args=(rank,)
        )

    def _tested(self, r_matrix: Any, cov_p: Any, use_t: Any) -> tuple[Effects, Floats]:
        """Give the combinations that the hypotheses are about, and their values."""
        effects, (matrix, values) = self._fit.effects, self._constraints(r_matrix)
        if cov_p is not None:
            effects = replace(effects, cov=np.asarray(cov_p))
        tested = effects.map(matrix)
        if use_t and not self.use_t:
            tested = replace(tested, df=np.full(len(values), self.df_resid_inference))
        return tested, values

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Any = None,
        combine_terms: Any = None,
        scalar: bool = True,
    ) -> WaldTestResults:
        """Test each term of ``treat()``, with all its columns together.

        The arguments are statsmodels' own. With arrays, each column is a term.

        Returns
        -------
        statsmodels.stats.contrast.WaldTestResults
        """
        if not isinstance(self._fit.cov, np.ndarray):
            self._fit.cov.check_joint(len(self.params))
        terms, identity = self._terms(), np.eye(len(self.params))
        tests = [(name, identity[at]) for name, at in terms.items()]
        tests = [test for test in tests if len(test[1]) > 1 or not skip_single]
        for part in combine_terms or ():
            if not (at := [j for name in terms if part in name for j in terms[name]]):
                raise OrthoregError(
                    f"No term has {part!r}. They are {listing([*terms])}."
                )
            tests.append((part, identity[at]))
        tests += extra_constraints or []
        rows = []
        for _, constraint in tests:
            test = self.wald_test(constraint, scalar=scalar)
            df = [test.df_num, test.df_denom] if self.use_t else [test.df_denom]
            rows.append([test.statistic, test.pvalue, int(df[0]), *df[1:]])
        columns = ["statistic", "pvalue", "df_constraint"] + ["df_denom"] * self.use_t
        table = pd.DataFrame(rows, [name for name, _ in tests], columns)
        return WaldTestResults(None, "F" if self.use_t else "chi2", None, table=table)

    def _terms(self) -> dict[str, list[int]]:
        """Give the positions of each term's effects."""
        names, encoder = self._fit.names.treatments, self._fit.encoder
        owners = list(names)
        if encoder is not None and encoder.names.treatments == names:
            owners = [b.name for b in encoder.layout.treatments for _ in range(b.width)]
        terms: dict[str, list[int]] = {}
        for j, owner in enumerate(owners):
            terms.setdefault(owner, []).append(j)
        return terms

    def cov_params(
        self,
        r_matrix: Any = None,
        column: Any = None,
        scale: Any = None,
        cov_p: Any = None,
        other: Any = None,
    ) -> Any:
        """Give the effects' covariance, or that of ``r_matrix @ params``.

        The arguments are statsmodels' own. It is NaN only where it reads an effect
        that has no standard error.
        """
        r_matrix = _by_name(r_matrix, list(self._fit.names.treatments))
        if r_matrix is None or any(x is not None for x in (column, scale, other)):
            cov_p = np.array(self._fit.cov) if cov_p is None else cov_p
            return super().cov_params(r_matrix, column, scale, cov_p, other)
        if cov_p is None:
            result = self._fit.effects.cov_of(np.atleast_2d(r_matrix))
        else:
            result = combination_cov(np.atleast_2d(r_matrix), np.asarray(cov_p))
        return result if np.ndim(r_matrix) == 2 else result[0, 0]

    def _constraints(self, r_matrix: Any) -> tuple[Floats, Floats]:
        # The names are patsy's, whichever formula engine statsmodels is set to.
        names = list(self._fit.names.treatments)
        r_matrix = _by_name(r_matrix, names)
        try:
            parsed = patsy.DesignInfo(names).linear_constraint(r_matrix)
        except patsy.PatsyError as error:
            raise OrthoregError(
                f"The hypothesis {r_matrix!r} cannot be read: {error.message}. The "
                f"effects are called {listing(names)}."
            ) from None
        return parsed.coefs, parsed.constants.ravel()


def _by_name(weights: Any, names: list[str]) -> Any:
    """Put a Series, or a frame's columns, that names effects into their order."""
    if isinstance(weights, tuple) and len(weights) == 2:
        return _by_name(weights[0], names), weights[1]
    if not isinstance(weights, pd.Series | pd.DataFrame):
        return weights
    if (labels := weights.axes[-1]).dtype.kind in "iu":
        return weights.to_numpy()
    if unknown := [x for x in labels if x not in names]:
        raise OrthoregError(
            f"{listing(unknown)} is not an effect. They are {listing(names)}."
        )
    return weights.T.reindex(names, fill_value=0.0).T.to_numpy()
