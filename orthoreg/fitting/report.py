"""From cross-fitted residuals to the record that results are made of."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.fitting.source import CrossFitted, Options
from orthoreg.formula import Encoder
from orthoreg.inference import normality, strength
from orthoreg.inference.covariance import Covariance
from orthoreg.models.plr.estimation import estimate
from orthoreg.notes import Note, listing
from orthoreg.results import Detail, Fit
from orthoreg.results.prediction import retransformation


def second_stage(
    crossed: CrossFitted, options: Options, encoder: Encoder
) -> tuple[Fit, Detail]:
    """Solve the moment, run the diagnostics, and record them."""
    solution = estimate(options.plan, crossed.samples)
    sample = replace(crossed.samples[solution.repeat], probe=None)
    names, covariance, params = sample.names, sample.covariance, solution.params
    products = strength.cross_products(sample)
    shapes = normality.test_residuals(sample, params)
    instruments = None
    notes = [*crossed.notes, *solution.notes, normality.explain(shapes)]
    notes += strength.thin_support(sample, products)
    if names.instruments:
        instruments = strength.instrument_strength(sample, products)
        notes += strength.weak_instruments(instruments)
        solved = solution.estimate
        notes += strength.invalid_instruments(solved.j_statistic, solved.j_df)
    df_resid = float(sample.nobs - len(params) - crossed.absorbed_df)
    df_inference = df_resid
    if covariance.n_clusters and options.covariance.df_correction:
        df_inference = min(covariance.n_clusters) - 1.0
    described = _describe(covariance, crossed.cluster_names)
    if options.covariance.use_t:
        described += f", with t on {df_inference:.0f} degrees of freedom"
    fit = Fit(
        names,
        params,
        solution.cov,
        sample.nobs,
        df_resid,
        solution.name,
        *_facts(crossed, solution.name),
        shapes,
        _first_stage(crossed, np.diag(products)),
        _ordered([Note(f"{described}."), *notes]),
        cov_type=covariance.kind,
        cov_kwds=_keywords(covariance, described),
        use_t=bool(options.covariance.use_t),
        df_inference=df_inference,
        j_statistic=solution.estimate.j_statistic,
        j_df=solution.estimate.j_df,
        comparison=solution.comparison,
        alternative=solution.alternative,
        dependence=solution.dependence,
        instrument_strength=instruments,
        encoder=encoder,
        predictor=crossed.predictors[solution.repeat],
        retransformation=retransformation(sample, params, encoder),
    )
    detail = Detail(
        sample,
        solution.estimate.conditions,
        solution.estimate.weight_matrix,
        solution.first_params,
        solution.first_cov,
        solution.repeat,
    )
    if (design := crossed.design) is not None:
        folds = crossed.labels[solution.repeat]
        detail = replace(
            detail, index=design.index, targets=design.targets, folds=folds
        )
    return fit, detail


def _ordered(notes: list[Note]) -> tuple[Note, ...]:
    """Put warnings first, where they are read."""
    return tuple(sorted(dict.fromkeys(notes), key=lambda note: not note.warning))


def _first_stage(crossed: CrossFitted, mean_squares: Floats) -> pd.DataFrame:
    columns = {
        "learner": crossed.learners,
        "r2": 1 - mean_squares / crossed.variance,
        "rmse": np.sqrt(mean_squares),
    }
    table = pd.DataFrame(columns, list(crossed.samples[0].names.targets))
    return table[~table.index.duplicated()]  # a treatment may be its own instrument


def _describe(covariance: Covariance, cluster_names: tuple[str, ...]) -> str:
    if covariance.kind == "cluster":
        return f"Standard errors are clustered by {' and '.join(cluster_names)}"
    if covariance.kind == "HAC":
        return (
            "Standard errors are heteroscedasticity and autocorrelation robust (HAC, "
            f"{covariance.kernel} kernel, {covariance.maxlags} lags), with the rows "
            "taken to be in time order"
        )
    return f"Standard errors are heteroscedasticity robust ({covariance.kind})"


def _keywords(covariance: Covariance, described: str) -> dict[str, Any]:
    keywords = {"description": described, "use_correction": covariance.correction != 1}
    if covariance.kind == "HAC":
        keywords |= {"maxlags": covariance.maxlags, "kernel": covariance.kernel}
    return keywords


def _facts(
    crossed: CrossFitted, moment: str
) -> tuple[tuple[tuple[str, str], ...], tuple[tuple[str, str], ...]]:
    sample = crossed.samples[0]
    names, covariance = sample.names, sample.covariance
    left = {
        "Model": "OrthoGMM",
        "Moment": moment,
        "Learner": ", ".join(dict.fromkeys(crossed.learners)),
        "Covariance Type": covariance.kind,
        "Weights": names.weights,
        "Absorbed": listing(names.absorbed),
    }
    right = {
        "Rows Dropped (missing)": str(crossed.n_missing),
        "No. Controls": str(len(names.controls)),
        "Folds": crossed.folds,
        "Repeats": str(len(crossed.samples)),
        "No. Clusters": ", ".join(map(str, covariance.n_clusters)),
    }
    return (
        tuple((label, value) for label, value in left.items() if value),
        tuple((label, value) for label, value in right.items() if value),
    )
