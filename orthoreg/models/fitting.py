"""One fit of any model: from its rows to the record that results are made of."""

from dataclasses import replace

import numpy as np
import pandas as pd

from orthoreg.blocks import InMemory
from orthoreg.crossfit.dataset import Source
from orthoreg.crossfit.prepare import Options, Prepared
from orthoreg.inference.gmm import find
from orthoreg.models import facts, panel_errors, short_panel
from orthoreg.models.adoption import adoption_notes
from orthoreg.models.correction import describe
from orthoreg.models.estimand import Estimand, Repeat, Solution
from orthoreg.models.first_stage import cross_fit, smooth_notes
from orthoreg.models.standard_errors import StandardErrors
from orthoreg.notes import Note, uncorrected
from orthoreg.results import Detail, Fit, sections, support


def fit(estimand: Estimand, source: Source, options: Options) -> tuple[Fit, Detail]:
    """Cross-fit the nuisances, solve the score, and record the answer."""
    source, options, by_panel = panel_errors.choose(estimand, source, options)
    prepared, repeats = cross_fit(estimand, source, options)
    repeats = [estimand.corrected(repeat) for repeat in repeats]
    errors = StandardErrors.choose(estimand, prepared, repeats[0], by_panel)
    misfit = _misfit(estimand, prepared, repeats)
    nickell = short_panel.correction(
        estimand, prepared.options, repeats[0], errors.covariance
    )
    samples = [nickell.of_sample(errors.of(repeat.sample)) for repeat in repeats]
    solution = nickell.of_solution(estimand.solve(samples, bool(misfit)))
    solution = replace(solution, notes=(*misfit, *solution.notes))

    sample = replace(samples[solution.repeat], diagnostic_subsample=None)
    used = replace(repeats[solution.repeat], sample=sample)
    solution = _allowing_for_bias(estimand, solution, used, prepared.bias_in_bands)
    record = _record(estimand, prepared, errors, solution, used)
    record = support.recorded(estimand.report(record, solution, used), used.seen)
    return record, _detail(solution, used)


def _allowing_for_bias(
    estimand: Estimand, solution: Solution, used: Repeat, in_bands: float
) -> Solution:
    """Widen a corrected estimate's error by the bias that may remain, and say so.

    See `Prepared` for the part `in_bands`.
    """
    sample, std_err = used.sample, np.nan_to_num(solution.effects.std_err)
    # The effects of one treatment share its bias, and each has a part of the rows.
    of_bands = in_bands * std_err / np.sqrt(len(std_err) if sample.names.varying else 1)
    exact = solution.effects.std_err < 1e-8 * np.abs(solution.effects.params)
    if solution.name != "first" or exact.all():
        return solution
    if (correction := used.correction) is None:
        solution = solution.allowing_for(of_bands) if in_bands else solution
        return replace(solution, notes=(*_uncorrected(used), *solution.notes))
    plain, functions = sample.uncorrected, correction.functions
    before = find("first", estimand.moment.bind(plain), plain)
    bias = correction.remaining_bias(sample, solution.estimate, before)
    if in_bands:
        bias = of_bands if bias is None else np.copysign(np.hypot(bias, of_bands), bias)
    if bias is not None:
        solution = solution.allowing_for(np.nan_to_num(bias))
    moved = solution.estimate.params - before.params
    # Those warnings are of the bias that has now been removed.
    notes = [x for x in solution.notes if not (functions and x.kind == "underfitted")]
    curved = not correction.unfitted  # or else the learner's note gives the cause
    note = describe(solution.effects, moved, bias, functions, curved)
    return replace(solution, notes=(note, *notes))


def _uncorrected(used: Repeat) -> list[Note]:
    """Say so, if the default learner went beyond lines and nothing was corrected."""
    fitted = used.fit.fitted.values()
    linear = all(label == "lasso" for one in fitted for label in one.labels)
    said = any(note.kind == "uncorrected" for one in fitted for note in one.notes)
    default = [one.traits.repeated for one in used.fit.learners.values()]
    if linear or said or not any(default):
        return []
    remedy = "" if all(default) else " That takes the default learner in every role."
    return [uncorrected(f".{remedy}")]


def _misfit(
    estimand: Estimand, prepared: Prepared, repeats: list[Repeat]
) -> list[Note]:
    """Tell of nuisances that the median repeat predicts worse than their mean."""
    each = [facts.first_stage_table(repeat.fit.fitted)["r2"] for repeat in repeats]
    counts = [len(way.levels) for way in prepared.data.template.clusters]
    r2 = pd.concat(each, axis=1).median(axis=1) if each[1:] else each[0]
    return estimand.misfit(r2, min(counts, default=prepared.data.nobs))


def _record(
    estimand: Estimand,
    prepared: Prepared,
    errors: StandardErrors,
    solution: Solution,
    used: Repeat,
) -> Fit:
    """Gather what every model reports. `used` is the repeat nearest the median."""
    names, fitted = used.sample.names, used.fit.fitted
    effects, use_t, too_narrow = errors.t_distribution(used.sample, solution.effects)
    keywords = errors.keywords(effects.df if use_t else None)
    return Fit(
        names,
        effects,
        used.sample.nobs,
        errors.df_resid,
        solution.name,
        *facts.header(estimand, prepared, solution, used),
        title=estimand.title,
        cov_type=errors.covariance.label,
        cov_kwds=keywords,
        use_t=use_t,
        j_statistic=solution.estimate.j_statistic,
        j_df=solution.estimate.j_df,
        encoder=estimand.encoder,
        predictors={key: one.predictor for key, one in fitted.items()},
    ).extended(
        Note(f"{keywords['description']}."),
        *facts.sampling_notes(estimand, prepared),
        *prepared.data.notes,
        *smooth_notes(prepared, effects),
        *used.findings.notes,
        *dict.fromkeys(note for one in fitted.values() for note in one.notes),
        *(adoption_notes(used.seen) if "absorb" in estimand.markers else ()),
        *solution.notes,
        *too_narrow,
        splits=facts.between_splits(solution.each, names.treatments),
        **solution.sections,
        first_stage=sections.first_stage(facts.first_stage_table(fitted)),
    )


def _detail(solution: Solution, used: Repeat) -> Detail:
    estimate, blocks = solution.estimate, used.fit.data.blocks
    first = solution.first_order or solution.effects
    detail = Detail(
        used.sample,
        estimate.conditions,
        estimate.weight_matrix,
        first.params,
        first.cov,
        solution.repeat,
    )
    if not isinstance(blocks, InMemory):
        return detail
    design = blocks.rows
    folds = used.fit.split.layout.fold_of[design.subfolds]
    # statsmodels' exog has a column per effect, which not every model's rows have.
    alike = design.names.targets == used.sample.names.targets
    targets = design.targets if alike else None
    detail = replace(detail, index=design.index, positions=design.positions)
    return replace(detail, targets=targets, folds=folds)
