"""Totals of the outcome under two settings of the treatments."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg._typing import Floats
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula.columns import Table, read_columns, refuse_misread
from orthoreg.formula.rows import frequencies
from orthoreg.notes import Note
from orthoreg.results import prediction, unseen
from orthoreg.results.fit import Fit
from orthoreg.results.prediction import LARGEST_LOG, LOGS, UNKNOWN, left_out
from orthoreg.results.support import beyond_range

_NAMED_AS_LOG = re.compile(r"^(log|ln)|[\W_](log|ln)($|[\W_])", re.IGNORECASE)
_COLUMNS = ["before", "after", "change", "ci_lower", "ci_upper"]
_INTERVAL = (
    "The interval allows for the sampling error of the effects. It does not allow for "
    "chance in future outcomes, for error in the part that the controls predict, or "
    "for a formula of the wrong shape."
)

# From the index to the outcome's mean, and that function's derivative.
Mean = Callable[[Floats], tuple[Floats, Floats]]


def compare(
    fit: Fit, before: Any, after: Any, by: Any, price: Any, levels: Any, critical: float
) -> tuple[pd.DataFrame, list[Note]]:
    """Give the table of ``scenario``, and what it assumed."""
    encoder = prediction._encoder(fit)
    if VARIABLES not in fit.predictors or encoder.formula is None:
        raise OrthoregError(
            "scenario needs a formula, and a model with a known link: plr or OrthoSGD. "
            "effect() gives the change in each row."
        )
    frames = before, after = prediction._frame(before), prediction._frame(after)
    groups, labels = _groups(before, by)
    old, shift, notes = unseen.encode(fit, before)
    fitted = old.nobs
    old, new = prediction.paired(fit, old, before.index, before, after)
    if not old.nobs:
        raise DataError("There is no complete row with fitted effects to total over.")
    notes += beyond_range(fit, old, new)
    notes += left_out(fitted - old.nobs, len(before), "after lacks a value", "totals")

    change = encoder.treatment_matrix(new) - encoder.treatment_matrix(old)
    if not abs(change).sum():
        text = "No treatment differs between before and after, so the outcome stays."
        notes.append(Note(text, warning=True))
    start = fit.linear_predictor(old) + shift[old.positions]
    index = np.array([start, start + fit.effect_of(change)])
    mean, rate, remarks = _mean(fit, levels, start)
    surprise = _surprise(fit, old)
    slopes = surprise, surprise + change  # of each index in the effects
    noise = np.array([fit.variance_of(matrix) for matrix in slopes])
    known = ~np.isnan(index + noise).any(axis=0)
    # One wild effect, in an exponent, would swamp the total of all the others.
    wild = rate**2 * noise[1] > 1
    known &= ~wild if 2 * wild.sum() < known.sum() else True
    notes += remarks + left_out(int((~known).sum()), len(before), UNKNOWN, "totals")
    if not known.any():
        raise DataError(f"There is no row to total over: {UNKNOWN}.")

    factors = {"outcome": np.ones((2, old.nobs))}
    if price is not None:
        factors["revenue"] = np.array(
            [_prices(x, price)[old.positions] for x in frames]
        )
        lacking = known & np.isnan(factors["revenue"]).any(axis=0)
        notes += left_out(
            int(lacking.sum()), len(before), f"{price} is missing", "totals"
        )
        known &= ~lacking
    counts = np.ones(len(before))
    if (name := encoder.freq_weights) in before.columns:
        counts = frequencies(Table(read_columns(before, [name]), before.index), name)
    rows = np.flatnonzero(known)
    at = old.positions[rows]
    summing = sparse.csr_array(
        (counts[at], (groups[at], rows)), (len(labels), old.nobs)
    )
    with np.errstate(all="ignore"):
        means, rates = mean(index)
        tables = [
            _totals(fit, summing, x * means, x * rates, slopes, rate * noise, critical)
            for x in factors.values()
        ]
    values = np.stack(tables, axis=1).reshape(-1, len(_COLUMNS))
    names = labels.loc[labels.index.repeat(len(factors))]
    keys = [*(column for _, column in names.items()), [*factors] * len(labels)]
    table = pd.DataFrame(values, keys if by is not None else keys[0], _COLUMNS)
    return table, [*notes, Note(_INTERVAL)]


def _totals(
    fit: Fit,
    summing: Any,
    means: Floats,
    rates: Floats,
    slopes: tuple[Any, Any],
    bends: Floats,
    critical: float,
) -> Floats:
    """Sum by group. Each argument but `summing` is a pair, for before and after.

    `rates` are the means' derivatives in the index. `bends` is the variance of the
    index, times the ratio of the second derivative to the first; zero unless that is
    constant, as it is for exp.
    """
    before, after = totals = np.array([summing @ x for x in means])
    gradients = [
        sparse.diags_array(np.nan_to_num(1 / total)) @ (summing * np.nan_to_num(x)) @ u
        for total, x, u in zip(totals, rates, slopes, strict=True)
    ]
    ratio, error = after / before, np.sqrt(fit.variance_of(gradients[1] - gradients[0]))
    if fit.link == "identity" and not bends.any():
        change = (after - before) / np.abs(before)
        half = critical * error * np.abs(ratio)
        values = np.array([before, after, change, change - half, change + half])
    else:
        # By Jensen's inequality, noise in an effect raises the mean of its exp. Over
        # thousands of effects the noise averages out, and that bias does not.
        old, new = (
            (summing @ (x * bend) / total - fit.variance_of(gradient)) / 2
            for total, x, bend, gradient in zip(
                totals, rates, bends, gradients, strict=True
            )
        )
        matters = bends.any() & (np.abs(new - old) > error / 4)
        ratio = ratio * np.exp(np.where(matters, old - new, 0.0))
        ends = ratio * np.exp(critical * error * [[0], [-1], [1]]) - 1
        values = np.array([before, before * ratio, *ends])
    return np.where(summing.sum(axis=1) > 0, values, np.nan).T


def _mean(fit: Fit, levels: Any, index: Floats) -> tuple[Mean, float, list[Note]]:
    """Choose the outcome's units. Also give c if its mean is exp(c·index), or 0."""
    encoder, name, notes = prediction._encoder(fit), fit.names.outcome, []
    transform, outcome = encoder.outcome_transform, encoder.expressions[name]
    if levels is None and transform == "identity":
        small = not (np.abs(index) > LARGEST_LOG / 4).any()
        levels = small and fit.link == "identity"
        if levels := levels and bool(_NAMED_AS_LOG.search(str(outcome.variables[0]))):
            text = (
                f"From its name, {name} is taken to hold natural logs, and the totals "
                "undo them. Confirm that with levels=True, or pass levels=False."
            )
            notes.append(Note(text, warning=True))
    elif levels is None:
        levels = transform is not None
        if not levels and (set(outcome.words) - {"I", "<"} or "**" in name):
            raise OrthoregError(
                f"scenario cannot undo {name}. Fit the outcome itself, its np.log, or "
                'family="poisson"; or pass levels=False to total it as it is written.'
            )
    if not levels:
        link = prediction.link_of(fit.link)
        rate = float(fit.link == "log")
        return lambda x: (link.inverse(x), link.inverse_deriv(x)), rate, notes
    if fit.link != "identity":
        raise OrthoregError(
            "levels=True is for a logged outcome. With family=, scenario already "
            "totals the outcome's mean."
        )
    prediction.in_levels(fit, pd.Series(index))  # refuses what is no log
    scale, added = LOGS[str(transform)]

    def mean(x: Floats) -> tuple[Floats, Floats]:
        level = np.exp(scale * x) * fit.retransformation
        return level - added, scale * level

    return mean, scale, notes


def _surprise(fit: Fit, design: Design) -> Any:
    """Give t − ĝ(x), with a column per effect, and zero for an effect that is NaN."""
    encoder, targets = prediction._encoder(fit), design.targets.copy()
    columns = slice(1, 1 + design.treatment.shape[1])
    if encoder.by_level and encoder.level_term:
        centres = fit.sections["support"].centres
        targets[:, columns] -= centres[encoder.level_term.codes(design)]
    else:
        targets[:, columns] -= fit.predictors[VARIABLES].predict(design)[:, columns]
    known = ~np.isnan(fit.params + fit.variance_of(sparse.eye_array(len(fit.params))))
    matrix = encoder.treatment_matrix(replace(design, targets=targets))
    return matrix @ sparse.diags_array(1.0 * known, format="csr")


def _groups(frame: pd.DataFrame, by: Any) -> tuple[Any, pd.DataFrame]:
    """Number each row's group, and give a row of labels for each group."""
    if by is None:
        return np.zeros(len(frame), int), pd.DataFrame(index=[0])
    names = list(by) if isinstance(by, list | tuple) else [by]
    if not names or any(map(pd.api.types.is_list_like, names)):
        raise OrthoregError("by must be the name of a column, or a list of names.")
    read_columns(frame, names)  # names a column that is absent or repeated
    columns = frame[list(dict.fromkeys(names))].reset_index(drop=True)
    groups = columns.groupby(list(columns), dropna=False, observed=True).ngroup()
    _, first, groups = np.unique(groups, return_index=True, return_inverse=True)
    return groups, columns.iloc[first]


def _prices(frame: pd.DataFrame, name: Any) -> Floats:
    if pd.api.types.is_list_like(name):
        raise OrthoregError("price must be the name of a column of before and after.")
    column = read_columns(frame, [name])[name]
    if column.kind != "number":
        if column.kind in ("text", "category"):
            refuse_misread(column, name)
        raise DataError(f"price must name a column of numbers, and {name} is not one.")
    values = column.values.astype(float)
    return (
        values if column.missing is None else np.where(column.missing, np.nan, values)
    )
