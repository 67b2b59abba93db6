"""Totals of the outcome under two settings of the treatments.

A total is Σ m·μ(index), with a multiplier m for each row: 1 for the outcome, the
price for revenue, and the margin for profit. Its log is a smooth function of the
effects, so the interval of a relative change is the delta method's.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats

from orthoreg._typing import Bools, Floats
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula.columns import CleanFrame, read_columns
from orthoreg.formula.rows import frequencies
from orthoreg.inference.simultaneous import check_alpha
from orthoreg.notes import Note
from orthoreg.results import unseen
from orthoreg.results.fit import Detail, Fit
from orthoreg.results.mean import Mean, Settings
from orthoreg.results.new_rows import (
    costs,
    encode,
    frame_of,
    left_out,
    numbers_in,
    paired,
)
from orthoreg.results.prediction import UNKNOWN, Antilog
from orthoreg.results.scenario_checks import check_price, is_logged, outcome_of
from orthoreg.results.support import beyond_range, level_in

_COLUMNS = ["before", "after", "change", "ci_lower", "ci_upper"]
_INTERVAL = (
    "The interval allows for the sampling error of the effects and, approximately, of "
    "each row's share of the total. It does not allow for chance in future outcomes, "
    "for omitted confounders, or for a formula of the wrong shape."
)
_OBSERVED = Note(
    "With an instrument, each row starts from its outcome in before, which is taken to "
    "have occurred at the treatments in before, unless the fit has kept that row."
)
_MIXED = Note(
    "The rows' expected outcomes have both signs. Where they nearly cancel, a relative "
    "change means little: read after less before."
)


@dataclass(frozen=True)
class Scenario:
    """Rows under two settings, ready to be totalled. A pair is for before and after."""

    mean: Mean
    settings: Settings
    link: Any  # the mean's own, or an `Antilog`

    @property
    def rate(self) -> float:
        """c, if the rows' means are in proportion to exp(c·index); or else 0."""
        return getattr(self.link, "rate", float(self.mean.fit.link == "log"))

    @cached_property
    def exponents(self) -> tuple[Any, ...]:
        """The rows' gradients, less the part of each effect that enters linearly.

        An effect's step from its anchor is added to the total, and not to an exponent.
        """
        gradients, pull = self.settings.gradients, self.mean.fit.anchors.pull
        if not pull.any():
            return gradients
        return tuple(x @ sparse.diags_array(np.sqrt(1 - pull**2)) for x in gradients)

    @cached_property
    def variances(self) -> Floats:
        """The variances that the effects give the rows' indexes, shape (2, n)."""
        return np.array([self.settings.effects.variances_of(x) for x in self.exponents])

    @cached_property
    def means(self) -> tuple[Floats, Floats]:
        """The rows' means and their derivatives in the index, each of shape (2, n)."""
        index = self.settings.index
        with np.errstate(over="ignore"):
            return self.link.inverse(index), self.link.inverse_deriv(index)

    def known(self) -> Bools:
        """Tell which rows have effects that are known well enough to total."""
        known = ~np.isnan(self.settings.index + self.variances).any(axis=0)
        before, after = self.means[0]
        # In an exponent, one effect that is barely known can swamp all the others.
        wild = known & (self.rate**2 * self.variances[1] > 1)
        swamps = np.abs(after - before)[wild].sum() > 0.01 * before[known].sum()
        return known & ~wild if swamps and 2 * wild.sum() < known.sum() else known

    def totals(self, members: Any, multipliers: Floats, alpha: float) -> Floats:
        """Give `_COLUMNS` for each group, from its `members`' counts, (groups, n)."""
        means, rates = (multipliers * x for x in self.means)
        before, after = totals = np.array([members @ x for x in means])
        # The derivatives of each log total in the rows' indexes, and in the effects.
        old, new = shares = tuple(
            sparse.diags_array(np.nan_to_num(1 / total)) @ members.multiply(x).tocsr()
            for total, x in zip(totals, rates, strict=True)
        )
        effects, (from_old, from_new) = self.settings.effects, self.settings.gradients
        gradient = new @ from_new - old @ from_old
        learnt = self.mean.first_stage_variance(
            self.settings, shares, members, self.means[1][0]
        )
        error = np.sqrt(effects.variances_of(gradient) + learnt)
        critical = stats.t.isf(check_alpha(alpha) / 2, effects.df_of(gradient))
        ratio, ends = after / before, critical * error * [[0], [-1], [1]]
        changes = (after - before) / np.abs(before) + ends * np.abs(ratio)
        if self.mean.fit.link != "identity" or self.rate:
            # A total of profits and losses that nearly cancel has no useful log.
            sizes = np.array([members @ np.abs(x) for x in means])
            linear = (2 * totals < sizes).any(axis=0), np.array([*totals, *changes])
            bias = self._jensen_bias(new, 1) - self._jensen_bias(old, 0)
            if "anchors" in (fit := self.mean.fit).sections:
                bias = bias + gradient @ fit.anchors.bias
            ratio = ratio * np.exp(np.where(np.abs(bias) > error / 4, -bias, 0.0))
            if (steps := self.settings.steps) is not None:
                # Over a level or two the steps are mostly noise, and are damped.
                moves = np.array([old @ steps[0], new @ steps[1]]) / (1 + error**2)
                first, second = np.maximum(1 + moves, 0.25)
                before, ratio = before * first, ratio * second / first
            logged = [before, before * ratio, *(ratio * np.exp(ends) - 1)]
            before, after, *changes = np.where(*linear, logged)
        return np.where(members.sum(axis=1) > 0, [before, after, *changes], np.nan).T

    def _jensen_bias(self, shares: Any, side: int) -> Any:
        """Give the bias of a log total.

        Noise in an effect raises the mean of its exp. Over thousands of effects the
        noise averages out, and this does not.
        """
        if not (rate := self.rate):
            return 0.0
        each = np.minimum(rate * self.variances[side], 1 / rate)
        gradient = shares @ self.exponents[side]
        return (shares @ each - self.settings.effects.variances_of(gradient)) / 2


class Comparison(NamedTuple):
    """What a scenario totals: its complete rows, by group."""

    scenario: Scenario
    rows: Design  # before
    members: Any  # their counts, (groups, n); zero for a row that is left out
    multipliers: dict[str, Floats]  # by total, (2, n)
    labels: pd.DataFrame  # of the groups
    notes: list[Note]

    def table(self, alpha: float) -> pd.DataFrame:
        """Give a row to each total, within each group."""
        with np.errstate(all="ignore"):
            each = self.multipliers.values()
            totals = [self.scenario.totals(self.members, x, alpha) for x in each]
        values = np.stack(totals, axis=1).reshape(-1, len(_COLUMNS))
        repeated = self.labels.loc[self.labels.index.repeat(len(totals))]
        names = [*self.multipliers] * len(self.labels)
        keys = [*(column for _, column in repeated.items()), names]
        return pd.DataFrame(values, keys if len(keys) > 1 else keys[0], _COLUMNS)


def compare(
    mean: Mean,
    detail: Detail | None,
    before: Any,
    after: Any,
    *,
    controls: Any = None,
    by: Any = None,
    price: Any = None,
    cost: Any = None,
    levels: bool | None = None,
) -> Comparison:
    """Read the arguments of ``scenario``."""
    if cost is not None and price is None:
        raise OrthoregError(
            "Profit is the price less the cost. Pass price= with cost=."
        )
    fit = mean.fit
    old, new, shift, notes = _complete_rows(mean, before, after, controls)
    framed = frame_of if mean.encoder.formula else pd.DataFrame
    before, after = framed(before), framed(after)
    groups, labels = _groups(before, by)
    at = old.positions
    multipliers = {"outcome": np.tile(mean.population(before)[at], (2, 1))}
    if price is not None:
        prices = np.array([numbers_in(x, price, "price")[at] for x in (before, after)])
        notes += check_price(fit, price, prices, before, old, new)
        multipliers["revenue"] = prices * multipliers["outcome"]
    if cost is not None:
        margins = prices - [costs(frame, cost)[at] for frame in (before, after)]
        if (margins <= 0).any() and not (margins > 0).any():
            raise DataError(
                f"The cost is at or above {price} in every row, so there is no profit. "
                "Give the cost of one unit, in the price's own units and not in logs."
            )
        multipliers["profit"] = margins * multipliers["outcome"]

    settings = mean.settings(old, new)
    settings = replace(settings, index=settings.index + shift[at])
    notes += settings.notes
    if levels is None:
        priced = price is not None
        levels, doubts = is_logged(fit, detail, before, settings.index[0], priced)
        notes += doubts
    smearing, lacking = fit.retransformation, {}
    outcome = outcome_of(fit, before)[at]
    if fit.names.instruments and (levels or not np.isnan(outcome).all()):
        settings, smearing = _from_outcomes(fit, detail, old, new, outcome), 1.0
        lacking[f"{fit.names.outcome} is missing"] = np.isnan(outcome)
        notes.append(_OBSERVED)
    link = Antilog.of(fit, settings.index[0], smearing) if levels else mean.link
    comparison = Scenario(mean, settings, link)

    if not (known := comparison.known()).any():
        raise DataError(f"There is no row to total over: {UNKNOWN}.")
    example = level_in(mean.encoder, old, int(known.argmin()), ", as for ")
    lacking[UNKNOWN + example] = ~known
    if price is not None:
        lacking[f"{price} is missing"] = np.isnan(prices).any(axis=0)
    if cost is not None:
        lacking[f"{cost} is missing"] = np.isnan(margins).any(axis=0)
    kept = np.ones(old.nobs, bool)
    for why, rows in lacking.items():
        notes += left_out(int((kept & rows).sum()), len(before), why, "totals")
        kept &= ~rows
    if {-1, 1} <= set(np.unique(np.sign(comparison.means[0][0, kept]))):
        notes.append(_MIXED)

    places = groups[at[kept]], np.flatnonzero(kept)
    counts = _counts(mean, before)[at[kept]]
    members = sparse.csr_array((counts, places), (len(labels), old.nobs))
    notes += mean.doubts(settings, members, list(labels.columns))
    notes.append(Note(_INTERVAL))
    return Comparison(comparison, old, members, multipliers, labels, notes)


def _complete_rows(
    mean: Mean, before: Any, after: Any, controls: Any
) -> tuple[Design, Design, Floats, list[Note]]:
    """Give both designs, and the shift in the index of rows in new absorbed levels."""
    if mean.encoder.formula and controls is None:
        index = (frame := frame_of(before)).index
        old, shift, notes = unseen.encode(mean, frame)
    else:
        old, index = encode(mean.fit, before, controls)
        shift, notes = np.zeros(len(index)), []
    missing, fitted = old.n_missing, old.nobs
    old, new = paired(mean.fit, old, index, before, after)
    if not old.nobs:
        raise DataError("There is no complete row with fitted effects to total over.")
    notes += beyond_range(mean.fit, old, new)
    notes += left_out(missing, len(index), "a value is missing", "totals")
    notes += left_out(fitted - old.nobs, len(index), "after lacks a value", "totals")
    matrix = mean.encoder.treatment_matrix
    if not abs(matrix(new) - matrix(old)).sum():
        text = "No treatment differs between before and after, so the outcome stays."
        notes.append(Note(text, warning=True, kind="unmoved"))
    return old, new, shift, notes


def _from_outcomes(
    fit: Fit, detail: Detail | None, old: Design, new: Design, outcome: Floats
) -> Settings:
    """Start each row from its outcome, and move it by θ′(t − the t observed).

    A treatment that needs an instrument tells of the row's own error, which stays as it
    is. A row that the fit has not kept is taken to have been observed at `old`.
    """
    if np.isnan(outcome).all():
        raise DataError(
            f"With an instrument, scenario needs each row's {fit.names.outcome} in "
            "before: the treatment moves with the row's error, so the controls cannot "
            "predict it. Pass the rows as they occurred, or use effect()."
        )
    observed = old.treatment
    if detail is not None and detail.index is not None and detail.targets is not None:
        pairs = (detail.index, detail.targets[:, 0]), (old.index, outcome)
        own, given = (
            pd.MultiIndex.from_arrays([index.to_flat_index(), y.astype(np.float32)])
            for index, y in pairs
        )
        alone = np.flatnonzero(~own.duplicated(keep=False))
        at = np.append(alone, -1)[own[alone].get_indexer(given)]
        kept = detail.targets[at, 1 : 1 + observed.shape[1]]
        observed = np.where(at[:, None] >= 0, kept, observed)
    gradients = old.treatment - observed, new.treatment - observed
    index = np.array([outcome + fit.effects.values_of(x) for x in gradients])
    return Settings(fit.effects, index, gradients)


def _counts(mean: Mean, frame: pd.DataFrame) -> Floats:
    """Give the frequency weights, if the rows have them."""
    if (name := mean.encoder.freq_weights) not in frame.columns:
        return np.ones(len(frame))
    return frequencies(CleanFrame(read_columns(frame, [name]), frame.index), name)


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
