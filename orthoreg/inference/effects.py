"""Estimates with their covariance and degrees of freedom, and maps of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.inference.covariance import combination_cov
from orthoreg.inference.repeats import aggregate
from orthoreg.inference.sample import Sample
from orthoreg.inference.simultaneous import check_alpha, familywise_level
from orthoreg.saved import record


@dataclass(frozen=True)
class Influence:
    """The error of some estimates, as the weighted mean of a function of the rows."""

    sample: Sample
    rows: Callable[[Any], Floats]  # from a block to (n, k)


@record("effects")
@dataclass(frozen=True)
class Effects:
    """Estimates θ̂, where (θ̂ − θ) / std_err has a t distribution on `df`.

    An aggregate or a contrast is a `map` of them, a risk ratio a `ratio`, and any other
    smooth function a `transform`. NaN marks an effect, or a variance, that the data do
    not give; it spreads only to the combinations that read it. Here a `matrix` is dense
    or sparse, with a column per effect.
    """

    names: tuple[str, ...]
    params: Floats
    cov: Any  # an array or, for many effects, `Factored`
    df: Floats  # infinite for the normal distribution
    max_df: float = np.inf  # that any combination can have, such as clusters less one
    # Whether each rests on rows of its own, as the effects of levels do.
    separate: bool = field(default=False, kw_only=True)
    # For `stack`. It needs the rows, and is not saved.
    influence: Influence | None = field(default=None, repr=False, compare=False)

    @property
    def std_err(self) -> Floats:
        """The standard errors."""
        return np.sqrt(self.cov.diagonal())

    @property
    def pvalues(self) -> Floats:
        """The two-sided p-values against zero."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return 2 * stats.t.sf(np.abs(self.params / self.std_err), self.df)

    @property
    def with_z(self) -> "Effects":
        """The same effects, with the normal distribution in place of t."""
        return replace(self, df=np.full(len(self.params), np.inf), max_df=np.inf)

    def critical(self, alpha: float) -> Floats:
        """Give the half width of each effect's interval, in standard errors."""
        return stats.t.isf(check_alpha(alpha) / 2, self.df)

    def conf_int(self, alpha: float) -> Floats:
        """Give the lower and upper ends, as two columns."""
        half = self.critical(alpha) * self.std_err
        return np.column_stack([self.params - half, self.params + half])

    def simultaneous_conf_int(
        self, alpha: float, draws: int = 20_000, seed: int = 0
    ) -> Floats:
        """Give intervals that all cover at once, each with the same chance to miss."""
        return self.conf_int(familywise_level(self.cov, alpha, draws, seed))

    def map(self, matrix: Any, names: Sequence[str] | None = None) -> "Effects":
        """Give the effects ``matrix @ params``."""
        return self.transform(self.values_of(matrix), matrix, names)

    def transform(
        self, values: Floats, jacobian: Any, names: Sequence[str] | None = None
    ) -> "Effects":
        """Give a smooth function of the effects, by the delta method."""
        names = [f"c{j}" for j in range(len(values))] if names is None else names
        if (influence := self.influence) is not None:
            own = influence.rows
            influence = replace(influence, rows=lambda rows: own(rows) @ jacobian.T)
        cov, df = self.cov_of(jacobian), self.df_of(jacobian)
        return Effects(tuple(names), values, cov, df, self.max_df, influence)

    def ratio(
        self, above: Floats, below: Floats, names: Sequence[str] | None = None
    ) -> "Effects":
        """Give ``above @ params`` over ``below @ params``, row by row."""
        divisor = self.values_of(below)
        values = self.values_of(above) / divisor
        jacobian = (above - values[:, None] * below) / divisor[:, None]
        return self.transform(values, jacobian, names)

    def table(self, matrix: Any, alpha: float) -> pd.DataFrame:
        """Give each row's combination with its own interval, however many rows."""
        effect, std_err = self.values_of(matrix), np.sqrt(self.variances_of(matrix))
        df, at = np.unique(self.df_of(matrix), return_inverse=True)
        half = stats.t.isf(check_alpha(alpha) / 2, df)[at] * std_err
        columns = {"effect": effect, "std_err": std_err}
        return pd.DataFrame(columns).assign(
            ci_lower=effect - half, ci_upper=effect + half
        )

    def values_of(self, matrix: Any) -> Floats:
        """Give ``matrix @ params``."""
        unknown = np.isnan(self.params)
        values = matrix @ np.where(unknown, 0.0, self.params)
        return np.where(abs(matrix) @ unknown > 0, np.nan, values)

    def variances_of(self, matrix: Any) -> Floats:
        """Give the variance of each row of ``matrix @ params``."""
        if not isinstance(self.cov, np.ndarray):
            return self.cov.variances(matrix)
        unknown = np.isnan(np.diag(self.cov))
        cov = np.where(np.isnan(self.cov), 0.0, self.cov)
        variance = np.maximum(((matrix @ cov) * matrix).sum(axis=1), 0.0)
        return np.where(abs(matrix) @ unknown > 0, np.nan, variance)

    def cov_of(self, matrix: Any) -> Floats:
        """Give the covariance between the rows of ``matrix @ params``."""
        if not isinstance(self.cov, np.ndarray):
            return self.cov.between(matrix)
        dense = matrix.toarray() if sparse.issparse(matrix) else matrix
        return combination_cov(dense, self.cov)

    def df_of(self, matrix: Any) -> Floats:
        """Give the degrees of freedom of each row of ``matrix @ params``.

        Each effect has a share of the row's variance. If the effects rest on separate
        units, the noise in those shares averages out (Satterthwaite 1946). Otherwise it
        is taken to add up, which is the worst case.
        """
        if np.isinf(self.df).all():
            return np.full(matrix.shape[0], np.inf)
        parts = matrix**2 * np.nan_to_num(self.cov.diagonal())
        total = np.maximum(parts.sum(axis=1), np.finfo(float).tiny)
        shares = parts * (1 / total)[:, None]
        if self.separate:
            noise = (shares**2 * (1 / self.df)).sum(axis=1)
        else:
            noise = (shares * self.df**-0.5).sum(axis=1) ** 2
        return np.minimum(1 / np.maximum(noise, 1e-12), self.max_df)

    @classmethod
    def stack(cls, *several: "Effects") -> "Effects":
        """Join effects that were estimated on the same rows."""
        found = [one.influence for one in several if one.influence is not None]
        if len(found) < len(several):
            raise OrthoregError("Joining effects needs the rows that they are from.")

        def joined(*blocks: Any) -> Any:
            each = [one.rows(x) for one, x in zip(found, blocks, strict=True)]
            return replace(blocks[0], columns={"influence": np.hstack(each)})

        first, *others = (one.sample for one in found)
        blocks = first.blocks.map(joined, *(sample.blocks for sample in others))
        influence = Influence(
            replace(first, blocks=blocks), lambda rows: rows.columns["influence"]
        )
        cov = influence.sample.cov(influence.rows)
        # Each keeps its own error, which may be a jackknife or a median over repeats.
        own = np.concatenate([one.std_err for one in several])
        scale = own / np.sqrt(np.maximum(np.diag(cov), np.finfo(float).tiny))
        return cls(
            tuple(name for one in several for name in one.names),
            np.concatenate([one.params for one in several]),
            cov * np.outer(scale, scale),
            np.concatenate([one.df for one in several]),
            min(one.max_df for one in several),
            influence,
        )

    @classmethod
    def median(cls, repeats: Sequence["Effects"]) -> "Effects":
        """Combine repeats of cross-fitting, with their spread in the covariance."""
        if len(repeats) == 1:
            return repeats[0]
        params, cov = aggregate([x.params for x in repeats], [x.cov for x in repeats])
        df = np.median([one.df for one in repeats], axis=0)
        return cls(repeats[0].names, params, cov, df, repeats[0].max_df)

    def _to_state(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key != "influence"}
