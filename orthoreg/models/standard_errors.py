"""A fit's standard errors and t distribution, from its options and its rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.crossfit.folds import n_periods
from orthoreg.crossfit.prepare import Options, Prepared
from orthoreg.errors import OrthoregError
from orthoreg.inference.covariance import (
    Covariance,
    bartlett_df,
    bartlett_lags,
    fixed_bandwidth,
    period_sums,
)
from orthoreg.inference.effects import Effects
from orthoreg.inference.leverage import coverage, describe_df, needs_t
from orthoreg.inference.options import read_options, small_sample_correction
from orthoreg.inference.sample import Sample
from orthoreg.models.estimand import Estimand, Repeat
from orthoreg.notes import Note

_TOO_LOW = 0.90  # what a 95% interval covers


@dataclass(frozen=True)
class StandardErrors:
    """The covariance of every repeat, and how intervals are made from it."""

    covariance: Covariance
    options: Options
    ways: tuple[str, ...]  # the names of the clusters, or of HAC's periods
    df_resid: float
    max_df: float  # the usual count: the clusters less one, or else `df_resid`
    conventional: bool  # intervals use that count, as other software's do

    @classmethod
    def choose(
        cls, estimand: Estimand, prepared: Prepared, first: Repeat, by_panel: bool
    ) -> "StandardErrors":
        """Read the options. `by_panel` says that they are a panel's, not the user's."""
        options, clusters = prepared.options, prepared.data.template.clusters
        if not clusters:  # refuse errors that need some
            read_options(*options.cov_arguments, clustered=False)
        covariance = _covariance(estimand, prepared, first)
        df_resid = most = float(first.sample.nobs - _n_fitted(prepared, first, False))
        if covariance.n_clusters and options.covariance.df_correction:
            most = min(covariance.n_clusters) - 1.0
        if over_time := by_panel and covariance.kind == "HAC":
            covariance, most = fixed_bandwidth(covariance, n_periods(prepared.data))
        conventional = options.textbook or (not over_time and _are_named(options))
        if covariance.kind == "HAC" and not conventional:
            most = min(most, bartlett_df(covariance.maxlags, n_periods(prepared.data)))
            covariance = replace(covariance, jackknife=_jackknifed(estimand, first))
        ways = tuple(way.name for way in clusters)
        return cls(covariance, options, ways, df_resid, most, conventional)

    def of(self, sample: Sample) -> Sample:
        """Give a sample this covariance."""
        some = sample.diagnostic_subsample and self.of(sample.diagnostic_subsample)
        return replace(sample, covariance=self.covariance, diagnostic_subsample=some)

    def t_distribution(
        self, sample: Sample, effects: Effects
    ) -> tuple[Effects, bool, list[Note]]:
        """Set the effects' degrees of freedom, and tell whether intervals use t.

        `effects` come with Bell and McCaffrey's. Independent rows get z as long as its
        interval covers within a point of t's. One that is too narrow gets a warning.
        """
        df, use_t = np.minimum(effects.df, self.max_df), self.options.covariance.use_t
        used = np.full(len(df), self.max_df) if self.conventional else df
        if not self.conventional and self.options.cov_arguments[2] is None:
            use_t = use_t or needs_t(df)
        effects = replace(effects, df=used, max_df=self.max_df, influence=None)
        covers = coverage(used if use_t else np.inf, df)
        if not (short := covers < _TOO_LOW).any():
            return effects, bool(use_t), []
        units = f"{self.covariance.unit}s"
        remedy = "Leave out cov_type=, cov_kwds= and use_t="
        if self.covariance.kind == "HAC":
            units, remedy = "runs of periods", "Leave out maxlags, kernel and use_t="
        if self.options.textbook:
            remedy = "Use several folds"
        text = (
            f"The effect of {sample.named(short)} rests on very few {units} (in effect "
            f"{df.min() + 1:.1f}), so its 95% interval may cover only "
            f"{covers.min():.0%}. {remedy}, for an interval that allows for this."
        )
        return effects, bool(use_t), [Note(text, warning=True)]

    def keywords(self, df: Floats | None) -> dict[str, Any]:
        """Give statsmodels' ``cov_kwds``. `df` are those of t, if intervals use it."""
        errors, ways = self.covariance, self.ways
        found: dict[str, Any] = {"use_correction": errors.correction != 1}
        text = f"heteroscedasticity robust ({errors.label})"
        if errors.kind == "cluster":
            text = f"clustered by {' and '.join(ways)}"
            text += " (CR3 jackknife)" if errors.jackknife else ""
        elif errors.kind == "HAC":
            found |= {"maxlags": errors.maxlags, "kernel": errors.kernel}
            order = "with the rows taken to be in time order"
            if ways:
                order = f"on the rows' sums in each period of {ways[0]}"
            text = (
                "heteroscedasticity and autocorrelation robust (HAC, "
                f"{errors.kernel} kernel, {errors.maxlags} lags), {order}"
            )
        if df is not None:
            text += f", {describe_df(df)}"
        return {"description": f"Standard errors are {text}", **found}


def _are_named(options: Options) -> bool:
    """Tell whether the options name errors that other software gives.

    ``cov_type="cluster"`` alone does not, as it is another way to write ``cluster=``.
    Nor does ``"HAC"`` alone, which leaves the lags to us.
    """
    errors, (cov_type, _, use_t) = options.covariance, options.cov_arguments
    bare = errors.kind in ("cluster", "HAC") and errors.maxlags is None
    named = cov_type is not None and not (bare and use_t is None)
    return (named and not errors.jackknife) or not errors.df_correction


def _covariance(estimand: Estimand, prepared: Prepared, first: Repeat) -> Covariance:
    options, sample = prepared.options.covariance, first.sample
    maxlags = _lags(estimand, prepared, sample) if options.kind == "HAC" else 0
    n_fitted = _n_fitted(prepared, first, options.kind == "cluster")
    counts = tuple(len(way.levels) for way in first.fit.data.template.clusters)
    found = small_sample_correction(options, sample.nobs, n_fitted, counts, maxlags)
    cov_type, cov_kwds, _ = prepared.options.cov_arguments
    named = cov_type is not None or "use_correction" in (cov_kwds or {})
    if _jackknifed(estimand, first) and not named:
        return replace(found, jackknife=True)
    return found


def _jackknifed(estimand: Estimand, first: Repeat) -> bool:
    return estimand.jackknifed and first.fit.split.layout.k > 1


def _lags(estimand: Estimand, prepared: Prepared, sample: Sample) -> int:
    """Check the lags of HAC errors, or choose them."""
    count, maxlags = n_periods(prepared.data), prepared.options.covariance.maxlags
    if maxlags is None:
        scores = estimand.persistence(sample)
        return bartlett_lags(
            period_sums(sample.blocks, lambda rows: rows.weighted(scores(rows)))
        )
    if maxlags > count / 2:
        raise OrthoregError(
            f"maxlags={maxlags} is more than half of the {count:,} periods, where HAC "
            "errors shrink towards zero. Use fewer lags."
        )
    return maxlags


def _n_fitted(prepared: Prepared, repeat: Repeat, clustered: bool) -> int:
    """Count what was fitted on all rows. Cross-fitted controls cost nothing."""
    unsplit = repeat.fit.split.layout.k == 1
    controls = repeat.findings.rank if unsplit else len(repeat.fit.projected)
    constant = bool(unsplit or controls)
    absorbed = prepared.absorbed_df(clustered) or constant
    return len(repeat.sample.names.treatments) + absorbed + controls
