"""One fit of any model: from its rows to the record that results are made of."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.crossfit.dataset import Source
from orthoreg.crossfit.engine import FittedNuisance
from orthoreg.crossfit.folds import n_periods
from orthoreg.crossfit.prepare import Options, Prepared
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference.covariance import (
    Covariance,
    bartlett_lags,
    fixed_bandwidth,
    period_sums,
    read_options,
    small_sample_correction,
)
from orthoreg.inference.leverage import coverage, describe_df, needs_t
from orthoreg.inference.sample import Sample
from orthoreg.models import panel_errors, short_panel
from orthoreg.models.did.adoption import adoption_notes
from orthoreg.models.estimand import Estimand, Repeat, Solution
from orthoreg.models.first_stage import cross_fit, smooth_notes
from orthoreg.notes import Note, listing
from orthoreg.results import Detail, Fit, sections, support

_TOO_LOW = 0.90  # what a 95% interval covers


def fit(estimand: Estimand, source: Source, options: Options) -> tuple[Fit, Detail]:
    """Cross-fit the nuisances, solve the score, and record the answer."""
    source, options, by_panel = panel_errors.choose(estimand, source, options)
    prepared, repeats = cross_fit(estimand, source, options)
    if not prepared.data.template.clusters:  # refuse errors that need some
        read_options(*prepared.options.cov_arguments, clustered=False)
    options, template = prepared.options, prepared.data.template
    covariance = _covariance(estimand, prepared, repeats[0])
    df_periods = None
    if by_panel and covariance.kind == "HAC":
        covariance, df_periods = fixed_bandwidth(covariance, n_periods(prepared.data))
    samples = [_with_covariance(repeat.sample, covariance) for repeat in repeats]
    tables = [first_stage_table(repeat.fit.fitted) for repeat in repeats]
    r2 = pd.concat([table["r2"] for table in tables], axis=1).median(axis=1)
    units = min(
        [len(way.levels) for way in template.clusters], default=prepared.data.nobs
    )
    misfit = estimand.misfit(r2, units)
    nickell = short_panel.correction(estimand, options, repeats[0], covariance)
    samples = [nickell.of_sample(sample) for sample in samples]
    solution = nickell.of_solution(estimand.solve(samples, bool(misfit)))

    sample = replace(samples[solution.repeat], diagnostic_subsample=None)
    used = replace(repeats[solution.repeat], sample=sample)
    names, fitted = sample.names, used.fit.fitted
    df_resid = df_inference = float(sample.nobs - _n_fitted(prepared, used, False))
    if covariance.n_clusters and options.covariance.df_correction:
        df_inference = min(covariance.n_clusters) - 1.0
    df_inference = df_periods or df_inference
    described = _describe(covariance, [way.name for way in template.clusters])
    given = options
    if df_periods:  # the panel chose HAC, and no option did
        given = replace(options, cov_arguments=(None, *options.cov_arguments[1:]))
    use_t, df, too_narrow = t_distribution(given, sample, solution.df, df_inference)
    if use_t:
        described += f", {describe_df(df)}"
    left = {
        "Model": estimand.label or type(estimand).__name__,
        "Moment": solution.name,
        "Learner": options.label,
        "Covariance Type": covariance.label,
        "Weights": names.weights,
        "Absorbed": with_reasons(
            template.names.absorbed, source.encoder.names.absorbed
        ),
        "Clustered By": _clustered_by(source.encoder, prepared),
    }
    right = {
        "Rows Dropped (missing)": str(template.n_missing),
        "No. Controls": str(len(names.controls)),
        "Folds": used.fit.split.description,
        "Repeats": str(len(samples)),
        "No. Clusters": ", ".join(map(str, covariance.n_clusters)),
    }
    notes = [
        Note(f"{described}."),
        *_sampling_notes(estimand, prepared),
        *prepared.data.notes,
        *smooth_notes(prepared, solution, names),
    ]
    notes += [*used.findings.notes, *(n for one in fitted.values() for n in one.notes)]
    if "absorb" in estimand.markers:
        notes += adoption_notes(used.seen)
    record = Fit(
        names,
        solution.params,
        solution.cov,
        sample.nobs,
        df_resid,
        solution.name,
        tuple((label, value) for label, value in left.items() if value),
        tuple((label, value) for label, value in right.items() if value),
        title=estimand.title,
        cov_type=covariance.label,
        cov_kwds=_keywords(covariance, described),
        use_t=use_t,
        df_inference=df_inference,
        df=df,
        j_statistic=solution.estimate.j_statistic,
        j_df=solution.estimate.j_df,
        encoder=source.encoder,
        predictors={key: one.predictor for key, one in fitted.items()},
    ).extended(
        *notes,
        *misfit,
        *solution.notes,
        *too_narrow,
        splits=between_splits(solution.each, names.treatments),
        **solution.sections,
        first_stage=sections.first_stage(tables[solution.repeat]),
    )
    record = support.recorded(estimand.report(record, solution, used), used.seen)
    return record, _detail(solution, used)


def t_distribution(
    options: Options, sample: Sample, df: Floats | None, most: float
) -> tuple[bool, Floats, list[Note]]:
    """Say whether intervals use t, and on what; warn if they are then too narrow.

    `df` are Bell and McCaffrey's, and `most` is the usual count. Independent rows get z
    as long as its interval covers within a point of t's.
    """
    errors, asked = options.covariance, options.cov_arguments[2]
    usual = np.full(len(sample.names.treatments), most)
    df = usual if df is None else np.minimum(df, most)
    used, use_t = usual, bool(errors.use_t)
    if not _as_statsmodels(options):
        used = df
        use_t |= asked is None and needs_t(df)
    covers = coverage(used if use_t else np.inf, df)
    if not (short := covers < _TOO_LOW).any():
        return use_t, used, []
    units = "clusters" if sample.covariance.n_clusters else "rows"
    remedy = "Leave out cov_type=, cov_kwds= and use_t="
    if options.textbook:
        remedy = "Use several folds"
    text = (
        f"The effect of {sample.named(short)} rests on very few {units} (in effect "
        f"{df.min() + 1:.1f}), so its 95% interval may cover only {covers.min():.0%}. "
        f"{remedy}, for an interval that allows for this."
    )
    return use_t, used, [Note(text, warning=True)]


def _as_statsmodels(options: Options) -> bool:
    """Tell whether the options ask for the intervals that other software gives.

    ``cov_type="cluster"`` alone does not, as it is another way to write ``cluster=``.
    """
    errors, (cov_type, _, use_t) = options.covariance, options.cov_arguments
    named = cov_type is not None and (errors.kind != "cluster" or use_t is not None)
    named = named and not errors.jackknife
    return named or options.textbook or not errors.df_correction


def _covariance(estimand: Estimand, prepared: Prepared, first: Repeat) -> Covariance:
    options, sample = prepared.options.covariance, first.sample
    maxlags = _lags(estimand, prepared, sample) if options.kind == "HAC" else 0
    n_fitted = _n_fitted(prepared, first, options.kind == "cluster")
    counts = tuple(len(way.levels) for way in first.fit.data.template.clusters)
    found = small_sample_correction(options, sample.nobs, n_fitted, counts, maxlags)
    cov_type, cov_kwds, _ = prepared.options.cov_arguments
    named = cov_type is not None or "use_correction" in (cov_kwds or {})
    if estimand.jackknifed and first.fit.split.layout.k > 1 and not named:
        return replace(found, jackknife=True)
    return found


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


def _clustered_by(encoder: Encoder, prepared: Prepared) -> str:
    options, ways = prepared.options.covariance, prepared.data.template.clusters
    names = [way.name for way in ways if options.kind == "cluster"]
    asked = names if options.groups is not None else list(map(str, encoder.clusters))
    panel = [":".join(map(str, encoder.panel.unit))] if encoder.panel else []
    return with_reasons(names, asked, panel)


def with_reasons(
    names: Sequence[str], asked: Sequence[str], panel: Sequence[str] = ()
) -> str:
    """List what was absorbed or clustered by, and why."""
    found: dict[str, list[str]] = {}
    for name in names:
        why = "from panel=" if name in panel else "see notes"
        found.setdefault("as asked" if name in asked else why, []).append(name)
    return "; ".join(f"{', '.join(some)} ({why})" for why, some in found.items())


def _n_fitted(prepared: Prepared, repeat: Repeat, clustered: bool) -> int:
    """Count what was fitted on all rows. Cross-fitted controls cost nothing."""
    unsplit = repeat.fit.split.layout.k == 1
    controls = repeat.findings.rank if unsplit else len(repeat.fit.projected)
    absorbed = prepared.absorbed_df(clustered) or bool(
        unsplit or controls
    )  # a constant
    return len(repeat.sample.names.treatments) + absorbed + controls


def _with_covariance(sample: Sample, covariance: Covariance) -> Sample:
    subsample = sample.diagnostic_subsample and _with_covariance(
        sample.diagnostic_subsample, covariance
    )
    return replace(sample, covariance=covariance, diagnostic_subsample=subsample)


def first_stage_table(fitted: Mapping[str, FittedNuisance]) -> pd.DataFrame:
    """Give each target's learner and its out-of-fold error."""
    tables = [one.table for one in fitted.values()]
    if not tables:  # as in a difference in differences without controls
        return pd.DataFrame(columns=["learner", "r2", "rmse"])
    table = pd.concat(tables)
    return table[~table.index.duplicated()]  # a treatment may be its own instrument


def between_splits(each: Floats, effects: Sequence[str]) -> sections.Section | None:
    """Tabulate the estimates of the repeats, of which `each` has a row apiece."""
    if len(each) == 1:
        return None
    spread = {"min": each.min(0), "max": each.max(0), "std": each.std(0, ddof=1)}
    title = f"Estimates over {len(each)} splits" if len(effects) <= 10 else ""
    return sections.Section(
        pd.DataFrame(spread, list(effects)), title, {"std": "std dev"}
    )


def _detail(solution: Solution, used: Repeat) -> Detail:
    estimate, blocks = solution.estimate, used.fit.data.blocks
    first = solution.first_order or (solution.params, solution.cov)
    detail = Detail(
        used.sample,
        estimate.conditions,
        estimate.weight_matrix,
        *first,
        solution.repeat,
    )
    if not isinstance(blocks, InMemory):
        return detail
    design = blocks.rows
    folds = used.fit.split.layout.fold_of[design.subfolds]
    # statsmodels' exog has a column per effect, which not every model's rows have.
    targets = (
        design.targets if design.names.targets == used.sample.names.targets else None
    )
    return replace(detail, index=design.index, targets=targets, folds=folds)


def _describe(covariance: Covariance, cluster_names: Sequence[str]) -> str:
    if covariance.kind == "cluster":
        how = " (CR3 jackknife)" * covariance.jackknife
        return f"Standard errors are clustered by {' and '.join(cluster_names)}{how}"
    if covariance.kind == "HAC":
        order = "with the rows taken to be in time order"
        if cluster_names:
            order = f"on the rows' sums in each period of {cluster_names[0]}"
        return (
            "Standard errors are heteroscedasticity and autocorrelation robust (HAC, "
            f"{covariance.kernel} kernel, {covariance.maxlags} lags), {order}"
        )
    return f"Standard errors are heteroscedasticity robust ({covariance.label})"


def _keywords(covariance: Covariance, described: str) -> dict[str, Any]:
    keywords = {"description": described, "use_correction": covariance.correction != 1}
    if covariance.kind == "HAC":
        keywords |= {"maxlags": covariance.maxlags, "kernel": covariance.kernel}
    return keywords


def _sampling_notes(estimand: Estimand, prepared: Prepared) -> list[Note]:
    texts, options = [], prepared.options
    if options.clustered and options.covariance.kind != "cluster":
        ways = listing([way.name for way in prepared.data.template.clusters])
        texts.append(
            f"With cov_type={options.covariance.kind!r}, the clusters ({ways}) shape "
            "only the folds. The standard errors take rows to be independent."
        )
    if (weights := estimand.encoder.weights) is not None:
        texts.append(
            f"The weights ({weights}) are analytic: each row counts as one "
            "observation. For rows collapsed to counts, use freq_weights=."
        )
    return [Note(text) for text in texts]
