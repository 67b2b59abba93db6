"""Totals of the outcome under two settings of the treatments."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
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
from orthoreg.results.support import (
    beyond_range,
    level_in,
    logarithm_of,
    treatment_columns,
)

_NAMED_AS_LOG = re.compile(r"^(log|ln)|[\W_](log|ln)($|[\W_])", re.IGNORECASE)
_COLUMNS = ["before", "after", "change", "ci_lower", "ci_upper"]
_INTERVAL = (
    "The interval allows for the sampling error of the effects and, approximately, of "
    "each row's share of the total. It does not allow for chance in future outcomes, "
    "for omitted confounders, or for a formula of the wrong shape."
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
            "scenario is for plr and OrthoSGD, with a formula and a known link. Here, "
            "use effect() for the change in each row."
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
    slopes = surprise, surprise + change
    noise = np.array([fit.variance_of(matrix) for matrix in slopes])
    known = ~np.isnan(index + noise).any(axis=0)
    with np.errstate(over="ignore"):
        means, rates = mean(index)
    # In an exponent, one effect that is barely known can swamp all the others.
    wild = known & (rate**2 * noise[1] > 1)
    swamps = np.abs(means[1] - means[0])[wild].sum() > 0.01 * means[0, known].sum()
    if swamps and 2 * wild.sum() < known.sum():
        known &= ~wild
    if not known.any():
        raise DataError(f"There is no row to total over: {UNKNOWN}.")
    why = UNKNOWN + level_in(encoder, old, int(known.argmin()), ", as for ")
    notes += remarks + left_out(int((~known).sum()), len(before), why, "totals")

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
    weights = np.ones(old.nobs) if fit.link == "identity" else rates[0]
    totals = _Totals(fit, summing, slopes, noise, weights, rate)
    with np.errstate(all="ignore"):
        tables = [totals.of(x * means, x * rates, critical) for x in factors.values()]
    values = np.stack(tables, axis=1).reshape(-1, len(_COLUMNS))
    names = labels.loc[labels.index.repeat(len(factors))]
    keys = [*(column for _, column in names.items()), [*factors] * len(labels)]
    table = pd.DataFrame(values, keys if by is not None else keys[0], _COLUMNS)
    return table, [*notes, Note(_INTERVAL)]


@dataclass(frozen=True)
class _Totals:
    """Sums by group, and their errors. A pair is for before and for after."""

    fit: Fit
    summing: Any  # (groups, rows)
    slopes: tuple[Any, Any]  # of the rows' indexes in the effects
    noise: Floats  # a pair of the variances that the effects give those indexes
    weights: Floats  # each row's precision, up to a constant
    rate: float  # c if the mean is exp(c·index), or else 0

    def of(self, means: Floats, rates: Floats, critical: float) -> Floats:
        """Give the table, from pairs of the rows' means and their derivatives."""
        summing, variance_of = self.summing, self.fit.variance_of
        before, after = totals = np.array([summing @ x for x in means])
        # The derivatives of each log total in the rows' indexes, and in the effects.
        shares = [
            sparse.diags_array(np.nan_to_num(1 / total)) @ summing.multiply(x).tocsr()
            for total, x in zip(totals, rates, strict=True)
        ]
        gradients = [x @ slope for x, slope in zip(shares, self.slopes, strict=True)]
        variance = variance_of(gradients[1] - gradients[0])
        error = np.sqrt(variance + self._baseline_variance(shares[1] - shares[0]))
        ratio, ends = after / before, critical * error * [[0], [-1], [1]]
        if self.fit.link == "identity" and not self.rate:
            changes = (after - before) / np.abs(before) + ends * np.abs(ratio)
        else:
            bias = self._bias(shares[1], 1) - self._bias(shares[0], 0)
            ratio = ratio * np.exp(np.where(np.abs(bias) > error / 4, -bias, 0.0))
            after, changes = before * ratio, ratio * np.exp(ends) - 1
        return np.where(summing.sum(axis=1) > 0, [before, after, *changes], np.nan).T

    def _bias(self, shares: Any, side: int) -> Any:
        """Give the bias of a log total, by Jensen's inequality.

        Noise in an effect raises the mean of its exp. Over thousands of effects the
        noise averages out, and this does not.
        """
        if not self.rate:
            return 0.0
        each = np.minimum(self.rate * self.noise[side], 1 / self.rate)
        return (shares @ each - self.fit.variance_of(shares @ self.slopes[side])) / 2

    def _baseline_variance(self, shift: Any) -> Floats:
        """Approximate what error in q̂(x) adds, where `shift` moves the rows' shares.

        In least squares with k effects, θ̂′u has k times the variance of the mean index.
        The part of the shift that follows u is no function of x, and is left out.
        """
        counts, surprise = self.summing.sum(axis=0), self.slopes[0]
        mass = counts * self.weights
        used = mass > 0
        mass = np.where(used, mass / mass[used].sum(), 0.0)
        k = max(np.count_nonzero(abs(surprise).T @ mass), 1)
        unit = mass[used] @ self.noise[0, used] / k
        along = surprise @ np.nan_to_num(self.fit.params)
        spread = (self.summing > 0) @ (mass * along**2)
        followed = np.nan_to_num((shift @ along) ** 2 / spread)
        whole = shift**2 @ np.where(used, 1 / mass, 0.0)
        return unit * np.maximum(whole - followed, 0.0)


def _mean(fit: Fit, levels: Any, index: Floats) -> tuple[Mean, float, list[Note]]:
    """Choose the outcome's units. Also give c if its mean is exp(c·index), or 0."""
    encoder, name, notes = prediction._encoder(fit), fit.names.outcome, []
    transform, outcome = encoder.outcome_transform, encoder.expressions[name]
    if levels is None and transform == "identity":
        small = fit.link == "identity" and not (np.abs(index) > LARGEST_LOG / 4).any()
        levels = small and bool(_NAMED_AS_LOG.search(str(outcome.variables[0])))
        logged = any(logarithm_of(encoder, x) for x in treatment_columns(encoder))
        if levels or (small and logged):
            reading = "natural logs, from its name" if levels else "amounts, not logs"
            text = (
                f"{name} is taken to hold {reading}. Pass levels=True if it holds logs "
                "that the totals should undo, or levels=False to total it as it is."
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
    if fit.retransformation is None or (np.abs(index) > LARGEST_LOG).any():
        raise OrthoregError(
            f"scenario cannot undo a log in {name}: that needs a real log, and the "
            "smearing factor, which a stream does not keep. Fit the outcome itself by "
            "Poisson, or pass levels=False to total it as it is written."
        )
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
