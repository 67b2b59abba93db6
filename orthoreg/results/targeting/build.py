"""From a fit to its learnt effects."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.stats.weightstats import DescrStatsW

from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.errors import OrthoregError
from orthoreg.learners.base import Block
from orthoreg.learners.shuffle import permute
from orthoreg.notes import Note, listing
from orthoreg.results.fit import Detail, Fit
from orthoreg.results.new_rows import encoder_of
from orthoreg.results.targeting import learning
from orthoreg.results.targeting.controls import Controls
from orthoreg.results.targeting.heterogeneity import (
    Heterogeneity,
    sorted_groups,
)
from orthoreg.results.targeting.holdout import Holdout, ordered
from orthoreg.results.targeting.rows import FitRows
from orthoreg.results.targeting.signals import Signals, solve

# The χ² of a variation that the search would often miss. Its variance is in every
# row's error, so that an effect that only seems constant is covered too.
_UNSEEN = 5.0
_SAMPLED, _LEADING, _BINS = 5000, 3, 10


def check(fit: Fit, detail: Detail | None, source: Any) -> None:
    """Refuse a fit whose rows cannot tell how its effect varies."""
    if fit.names.instruments:
        raise OrthoregError(
            "With an instrument, heterogeneity() is not supported: the effect is known "
            "only for those whom it moves. Name a modifier, as in treat(d):C(group) "
            "with instrument(z):C(group)."
        )
    if fit.names.varying:
        raise OrthoregError(
            "heterogeneity() finds the modifiers itself. Move those of treat() to "
            "nuisance() and fit again, or use effect_curve() on this fit."
        )
    if detail is not None and not isinstance(detail.sample.blocks, InMemory):
        raise OrthoregError(
            "heterogeneity() is not supported for a fit of a Dask frame. Fit a pandas "
            "sample of the rows. Its effects and rules can then score the Dask frame."
        )
    if detail is None or source is None:
        raise OrthoregError(
            "heterogeneity() needs the controls, which saved results do not keep and "
            "remove_data() drops. Fit again, and save what heterogeneity() gives."
        )
    if source.data is None:
        raise OrthoregError("heterogeneity() needs a formula and a frame, not arrays.")


def learn_effects(
    fit: Fit, detail: Detail, model: Any, signals: Signals, over: Any
) -> Heterogeneity:
    """Learn the effects of a fit that has passed `check`."""
    source, seed, sample = model._source, model._options.seed, detail.sample
    controls, notes = Controls.choose(encoder_of(fit), source.data, over)
    design, positions = source.design, np.asarray(detail.positions)
    if not np.array_equal(design.positions, positions):
        design = design.take(design.positions.searchsorted(positions))
    rows = replace(
        Block.of(controls.of_design(design), design.targets[:, :1]),
        weights=sample.blocks.gather().weights,
        # Along some controls only, the arms' means would be confounded by the others.
        arms=signals.arms if over is None else None,
    )
    rows, places = ordered(sample, rows, seed)
    signals = signals.centred(fit.params, rows.row_weights)
    scores = signals.precise if over is None else signals.marginal
    training = learning.Training.of(rows, scores, signals, seed)
    holdout = Holdout.of(sample, signals, training, places, seed)
    final, own, evidence = learning.learn(training, seed)
    tests = holdout.test(training)
    final = learning.confirmed(final, evidence, tests["statistic"].to_numpy())

    kept = FitRows(fit, holdout, rows.dense, own, source.data, design.positions)
    some = permute(np.arange(min(rows.nobs, _SAMPLED)), rows.nobs, 0)
    x = rows.dense[some]
    # A model of a share s of the rows differs from that of all by (1 − s) / s of the
    # latter's variance, the choice of terms included: a jackknife.
    shares = np.array([len(stage.learnt) / rows.nobs for stage in holdout.stages])
    found = Heterogeneity(
        controls,
        final,
        tuple(stage.model for stage in holdout.stages),
        shares / (1 - shares) / len(shares),
        np.zeros(len(scores)),
        tests,
        sorted_groups(fit, holdout, 5),
        {"gains": holdout.gains()},
        (*notes, *_constant_notes(signals, final)),
        kept,
    )
    pattern = final.pattern(x)
    each = (solve(sample, [score], ["mean"]).std_err[0] for score in scores)
    unseen = _UNSEEN * np.square(list(each))
    floor = fit.effects.std_err**2 + unseen + found.spread(x, pattern).mean(axis=0) / 2
    effects, weights = final.effects(pattern), rows.row_weights[some]
    importance = learning.importance(final, x, controls.columns)
    tables = found.tables | {
        "importance": importance.to_frame(),
        "effects": _quantiles(effects, weights, signals.labels),
        "along": _along(controls, importance, kept, some, effects, weights),
    }
    return replace(found, floor=floor, tables=tables)


def _constant_notes(signals: Signals, model: learning.EffectModel) -> list[Note]:
    flat = [x for x, y in zip(signals.labels, model.share, strict=True) if not y]
    text = (
        f"The effect of {listing(flat)} was not found to vary, so every row gets the "
        "average effect. A row's interval also allows for variation too faint to find."
    )
    return [Note(text)] if flat else []


def _quantiles(effects: Floats, weights: Floats, labels: Any) -> pd.DataFrame:
    shares = [0.05, 0.25, 0.5, 0.75, 0.95]
    found = DescrStatsW(effects, weights).quantile(shares, return_pandas=False)
    return pd.DataFrame(found.T, list(labels), ["5%", "25%", "median", "75%", "95%"])


def _along(
    controls: Controls,
    importance: pd.Series,
    kept: FitRows,
    some: Any,
    effects: Floats,
    weights: Floats,
) -> pd.DataFrame:
    """Give the mean effect of each arm in bins of the leading columns."""
    factors = controls.factors(list(importance.index[importance > 0]))[:_LEADING]
    tables = {}
    for name, values in zip(factors, kept.values(controls, factors, some), strict=True):
        ranks = pd.Series(values).rank(method="max", pct=True)
        labelled = controls.levels(name) is not None or ranks.nunique() <= _BINS
        bins = values if labelled else np.ceil(ranks * _BINS)
        sums = (
            pd.DataFrame(np.c_[effects, values] * weights[:, None]).groupby(bins).sum()
        )
        means = sums.div(pd.Series(weights).groupby(bins).sum(), axis=0)
        at = means.pop(effects.shape[1])
        if labelled or controls.kind(name) == "time":
            at = [
                controls.show(name, x) for x in (at.index if labelled else at.round())
            ]
        tables[controls.label(name)] = means.assign(at=at).reset_index(drop=True)
    return pd.concat(tables) if tables else pd.DataFrame()
