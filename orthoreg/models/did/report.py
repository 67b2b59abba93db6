"""The record of a fit of `did`: its facts, tables and notes, and its rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg.blocks import InMemory
from orthoreg.crossfit.prepare import Prepared
from orthoreg.design import Design
from orthoreg.errors import DataError
from orthoreg.inference.covariance import Covariance
from orthoreg.inference.effects import Effects
from orthoreg.inference.projection import Projection
from orthoreg.inference.repeats import nearest_repeat
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import Score, ScoreRows
from orthoreg.models.correction import describe
from orthoreg.models.did.accounting import left_out
from orthoreg.models.did.aggregates import Aggregates, hotelling, pretrends
from orthoreg.models.did.cohorts import Cohorts
from orthoreg.models.did.comparisons import Cells
from orthoreg.models.did.drift import Bounds, Drift, drift_of
from orthoreg.models.did.estimand import Staggered, split_of
from orthoreg.models.did.folds import Dealer
from orthoreg.models.did.nuisances import rows_of
from orthoreg.models.did.results import OnDemand, described
from orthoreg.models.estimand import Repeat
from orthoreg.models.facts import between_splits, first_stage_table, with_reasons
from orthoreg.models.first_stage import smooth_notes
from orthoreg.notes import Note, listing
from orthoreg.results import Detail, Fit, sections
from orthoreg.results.fit import column_of
from orthoreg.results.tables import statistic

CONTROLS = {"not_yet": "not yet treated", "never": "never treated"}
_MAX_SHOWN = 15  # rows of a table in the summary


def report(
    estimand: Staggered,
    prepared: Prepared,
    repeats: Sequence[Repeat],
    asked: Sequence[str],
    given: Design,
) -> tuple[Fit, Detail]:
    """Take the median over the repeats, and describe the one nearest to it.

    `asked` names the clusters that the caller chose, and `given` has the rows kept.
    """
    splits, names = [split_of(repeat)[0] for repeat in repeats], estimand.names
    each = [one.map(one.rows("overall"), names.treatments) for one in splits]
    overall, params = Effects.median(each), np.array([one.params for one in each])
    if np.isnan(overall.params).any():
        raise DataError(
            f"The treated units have no {names.outcome} at all after adoption, or none "
            "in their base periods, so the log of a ratio has no finite value. Leave "
            "out family=, for the difference."
        )
    number = nearest_repeat(params, overall.params, overall.cov.diagonal())
    used, checks = split_of(repeats[number])
    first, errors = used.first_stage, prepared.options.covariance
    cells, cohorts, fitted = first.cells, first.cohorts, first.fit.fitted

    by_cohort = Effects.median([one.by("cohort") for one in splits])
    leads = pretrends(splits)
    pvalue = None if leads is None else float(stats.f.sf(*hotelling(leads)))
    ways, rules, own = cohorts.units.clusters, cohorts.rules, first.given.names
    drift = drift_of(splits, overall) if leads is not None else None
    clusters = [way.name for way in ways]
    cov_type = "CR3" if errors.jackknife else "cluster"
    left = {
        "Model": estimand.label,
        "Family": "Poisson" if rules.poisson else None,
        "Learner": prepared.options.label if own.controls else "none",
        "Covariance Type": cov_type,
        "Weights": names.weights,
        "Absorbed": with_reasons(cohorts.rows.names.absorbed, ()),
        "Clustered By": with_reasons(clusters, asked, [cohorts.rows.panel[0].name]),
        "Comparison": CONTROLS[rules.control],
        "Anticipation": rules.anticipation or None,
        "Prob (pre-trends)": None if pvalue is None else statistic(pvalue),
    }
    folds = first.fit.split.description
    if isinstance(prepared.options.folds, Dealer):
        folds = f"{prepared.options.folds.n_splits}, by cluster"
    right = {
        "No. Units": f"{cohorts.counts.sum():.0f}",
        "No. Periods": str(len(cohorts.periods)),
        "Rows Dropped (missing)": str(cohorts.rows.n_missing),
        "No. Controls": str(len(own.controls)),
        "Folds": folds,
        "Repeats": str(len(repeats)),
        "No. Clusters": ", ".join(f"{cohorts.copies(x).sum():.0f}" for x in ways),
    }
    stage = sections.first_stage(first_stage_table(fitted))
    if not first.splits or len(stage.frame) > _MAX_SHOWN:
        stage = replace(stage, title="")
    fit = Fit(
        replace(
            first.fit.data.names, controls=own.controls, control_terms=own.control_terms
        ),
        overall,
        cohorts.count(cohorts.seen),
        cohorts.counts.sum() - 1.0,
        "first",
        column_of(left),
        column_of(right),
        title=estimand.title,
        cov_type=cov_type,
        cov_kwds={
            "groups": " and ".join(clusters),
            "use_correction": bool(estimand.correction),
        },
        use_t=bool(errors.use_t),
        encoder=estimand.encoder,
        predictors={key: one.predictor for key, one in fitted.items()},
    ).extended(
        *_borrowing(used),
        *_corrected(used, each[number]),
        *prepared.data.notes,
        *smooth_notes(prepared, overall),
        *repeats[number].findings.notes,
        *cohorts.rows.notes,
        *cohorts.notes(),
        *_control_notes(estimand, cohorts),
        *cells.notes(),
        *_zero_notes(used),
        *checks.notes(),
        *_pretrend_notes(pvalue),
        *_drift_notes(drift, bool(errors.use_t)),
        cohorts=_cohort_table(cells, by_cohort),
        left_out=left_out(cells),
        drift=drift,
        base=int(np.max(cohorts.clock[cells.base] - cohorts.clock[cells.cohort])),
        splits=between_splits(params, names.treatments),
        first_stage=stage,
        aggregates=OnDemand(splits, {"pretrends": leads, "cohort": by_cohort}),
    )
    meaning = (
        f"{names.treatments[0]} is the mean effect over the treated units and periods. "
    )
    if rules.poisson:
        meaning = (
            f"{names.treatments[0]} is the log of the treated rows' total over what it "
            f"would have been: a change of {np.expm1(overall.params[0]):+.1%}. "
        )
    meaning += "See aggregate() for it by event time, cohort or period."
    return described(fit, overall, meaning), _detail(used, fit, number, given)


def _detail(used: Aggregates, fit: Fit, repeat: int, given: Design) -> Detail:
    """Give each unit the score θ̂ + nψ of the overall effect, and each row its fold.

    A cluster's units share its influence ψ equally.
    """
    first, sums = used.first_stage, used.ways[-1]
    counts, codes = first.cohorts.counts, sums.clusters.codes
    overall = used.rows("overall")
    (influence,) = sums.influence(overall, np.zeros(1))
    influence, n = (influence / np.bincount(codes, counts))[codes], counts.sum()
    score = used.values(overall) + n * influence - counts @ influence
    units = first.cohorts.units
    rows = ScoreRows(
        {}, units.frequencies, (codes,), units.frequencies, (Score(1.0, score),)
    )
    sample = Sample(InMemory(rows), fit.names, int(n), n, Covariance())
    folds = first.fit.split.layout.fold_of[rows_of(first.fit).subfolds]
    panel, unit = first.cohorts.rows, given.panel[0].codes
    if panel.frequencies is not None:  # the pieces of a unit repeat its rows
        unit = panel.panel[0].codes[np.unique(panel.positions, return_index=True)[1]]
    return Detail(
        sample,
        Projection().bind(sample),
        np.eye(1),
        fit.params,
        fit.cov,
        repeat,
        given.index,
        given.targets,
        folds[unit],
    )


def _cohort_table(cells: Cells, effects: Effects) -> sections.Section:
    cohorts = cells.cohorts
    table = {
        "units": [cohorts.count(cohorts.members(g)) for g in cells.estimated],
        "coef": effects.params,
        "std err": effects.std_err,
    }
    frame = pd.DataFrame(table, [cohorts.labels[g] for g in cells.estimated])
    return sections.Section(frame, "Cohort" if 1 < len(frame) <= _MAX_SHOWN else "")


def _control_notes(estimand: Staggered, cohorts: Cohorts) -> list[Note]:
    survey = estimand.people is not None
    if not cohorts.varying or (survey and estimand.textbook):
        return []
    which = "The controls that a unit's people share" if survey else "Controls"
    text = f"{which} are taken from each cohort's base period"
    return [Note(f"{text}, so their later changes are not controlled for.")]


def _zero_notes(used: Aggregates) -> list[Note]:
    """Warn of counts that are set against an expected total of zero."""
    cells, labels = used.first_stage.cells, used.first_stage.cohorts.labels
    none = (used.ways[0].att <= 0) & (cells.period >= cells.cohort)
    if not (cells.cohorts.rules.poisson and none.any()):
        return []
    pairs = zip(cells.cohort[none], cells.period[none], strict=True)
    where = listing([f"cell[{labels[g]}, {labels[t]}]" for g, t in pairs], 3)
    text = (
        f"No events are expected in {where}, as the cohort had none in its base "
        "period, or the untreated have none then. Any events there count wholly as the "
        "effect. Longer periods would be steadier."
    )
    return [Note(text, warning=True)]


def _corrected(used: Aggregates, overall: Effects) -> list[Note]:
    moved, bias = used.biases(used.rows("overall"))
    text = (
        "The controls are too many to balance them all in some comparisons, so the "
        "intervals hold only if most of them matter little."
    )
    notes = [Note(text)] * used.first_stage.crowded
    if moved.any() or bias.any():
        notes.append(describe(overall, moved, bias, used.first_stage.balanced))
    return notes


def _borrowing(used: Aggregates) -> list[Note]:
    """Say how much of the overall effect's error comes from the untreated."""
    (count,), (borrowed,), _ = used.backing(used.rows("overall"))
    clusters = (
        "one treated cluster" if count < 1.05 else f"{count:.3g} treated clusters"
    )
    text = (
        f"The effect rests on {clusters}, in effect. So {borrowed:.0%} of the treated "
        "units' noise is estimated from the untreated ones."
    )
    return [Note(text)] if round(borrowed, 2) else []


def _pretrend_notes(pvalue: float | None) -> list[Note]:
    if pvalue is None or pvalue >= 0.001:
        return []
    text = (
        f"Trends differ before adoption (p = {pvalue:.2g}), so they may after it too. "
        "See plot_event_study(). Add the controls that explain it or, if units "
        "anticipate, pass anticipation=."
    )
    return [Note(text, warning=True)]


def _drift_notes(drift: Drift | None, use_t: bool) -> list[Note]:
    least = 0.0 if drift is None else Bounds(drift, use_t, 0.05, None).breakdown(0.0)
    text = (
        f"The 95% interval would reach 0 if trends drifted apart by {least:.2g} times "
        "their largest drift before adoption. See sensitivity()."
    )
    return [Note(text)] if 0 < least < np.inf else []
