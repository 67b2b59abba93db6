"""Totals of the outcome under two settings of the treatments."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula.columns import CleanFrame, read_columns, refuse_misread
from orthoreg.formula.rows import frequencies
from orthoreg.notes import Note, listing
from orthoreg.results import prediction, unseen
from orthoreg.results.fit import Detail, Fit
from orthoreg.results.prediction import LARGEST_LOG, LOGS, UNKNOWN, left_out
from orthoreg.results.support import (
    beyond_range,
    level_in,
    logarithm_of,
    treatment_columns,
)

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
_CHOICES = (
    "Pass levels=True if it holds natural logs that the totals should undo, or "
    "levels=False to total it as it is."
)

# From the index to the outcome's mean, and that function's derivative.
Mean = Callable[[Floats], tuple[Floats, Floats]]


def compare(
    fit: Fit,
    detail: Detail | None,
    before: Any,
    after: Any,
    by: Any,
    price: Any,
    levels: Any,
    critical: float,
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
    if price is not None:
        prices = np.array([_prices(x, price)[old.positions] for x in frames])
        moved = abs(change).sum(axis=1) > 0
        notes += _check_price(fit, price, prices, before, old, new, moved)
    if not abs(change).sum():
        text = "No treatment differs between before and after, so the outcome stays."
        notes.append(Note(text, warning=True))
    start = fit.linear_predictor(old) + shift[old.positions]
    outcome = _outcome(fit, before)[old.positions]
    if levels is None:
        levels, doubts = _is_logged(fit, detail, before, start, price is not None)
        notes += doubts
    smearing, lacking = fit.retransformation, np.zeros(old.nobs, bool)
    if fit.names.instruments and (levels or not np.isnan(outcome).all()):
        # A treatment that needs an instrument tells of the row's own error, which
        # stays as it is. So each row starts from its outcome, and needs no smearing.
        surprise = _since_observed(fit, detail, old, outcome)
        start, smearing = outcome + fit.effect_of(surprise), 1.0
        lacking = np.isnan(outcome)
        why = f"{fit.names.outcome} is missing"
        notes += [*left_out(int(lacking.sum()), len(before), why, "totals"), _OBSERVED]
    else:
        surprise = _surprise(fit, old)
    index = np.array([start, start + fit.effect_of(change)])
    mean, rate = _mean(fit, levels, start, smearing)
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
    notes += left_out(int((~known & ~lacking).sum()), len(before), why, "totals")

    factors = {"outcome": np.ones((2, old.nobs))}
    if price is not None:
        factors["revenue"] = prices
        lacking = known & np.isnan(factors["revenue"]).any(axis=0)
        notes += left_out(
            int(lacking.sum()), len(before), f"{price} is missing", "totals"
        )
        known &= ~lacking
    counts = np.ones(len(before))
    if (name := encoder.freq_weights) in before.columns:
        counts = frequencies(
            CleanFrame(read_columns(before, [name]), before.index), name
        )
    rows = np.flatnonzero(known)
    at = old.positions[rows]
    summing = sparse.csr_array(
        (counts[at], (groups[at], rows)), (len(labels), old.nobs)
    )
    weights = np.ones(old.nobs) if fit.link == "identity" else rates[0]
    totals = _Totals(fit, summing, slopes, noise, weights, rate)
    if (means[0, known] < 0).any() and (means[0, known] > 0).any():
        notes.append(_MIXED)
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


def _outcome(fit: Fit, frame: pd.DataFrame) -> Floats:
    """Give the rows' outcome as the formula writes it; NaN where they have none."""
    encoder, name = prediction._encoder(fit), fit.names.outcome
    values, expression = np.full(len(frame), np.nan), encoder.expressions[name]
    if all(x in frame for x in expression.variables):
        with suppress(OrthoregError):  # a plan may hold placeholders there
            rows = encoder._only([name]).select(frame)
            values[rows.table.positions] = encoder._numbers(rows, name)
    return values


def _is_logged(
    fit: Fit, detail: Detail | None, before: pd.DataFrame, index: Floats, priced: bool
) -> tuple[bool, list[Note]]:
    """Tell from the formula and the values if totals undo a log, or else refuse."""
    encoder, name = prediction._encoder(fit), fit.names.outcome
    transform, written = encoder.outcome_transform, encoder.expressions[name]
    if transform is None and (
        set(written.words) - {"I", "<"} or "**" in (written.code or "")
    ):
        raise OrthoregError(
            f"scenario cannot undo {name}. Fit the outcome itself, its np.log, or "
            'family="poisson"; or pass levels=False to total it as it is written.'
        )
    if transform != "identity" or fit.link != "identity":
        return transform not in (None, "identity"), []
    seen = _outcome(fit, before)
    if detail is not None and detail.targets is not None:
        seen = detail.targets[:, 0]  # a plan's own may be placeholders
    seen = index[~np.isnan(index)] if np.isnan(seen).all() else seen[~np.isnan(seen)]
    if not (seen % 1).any() or (np.abs(index) > LARGEST_LOG / 4).any():
        return False, []  # whole or large numbers are no logs
    treatments = treatment_columns(encoder)
    if any(_is_whole(np.exp(scale * seen)) for scale, _ in LOGS.values()):
        sign = "its values are the logs of whole numbers"
    elif pair := _log_among(before, [*written.variables, *treatments]):
        sign = "{} is the log of {}".format(*pair)
    elif priced or any(logarithm_of(encoder, x) for x in treatments):
        sign = "demand is often fitted in logs"
    elif _is_whole(100 * seen):  # as amounts are recorded, and logs are not
        return False, []
    else:
        text = f"{name} is totalled as it is, which is wrong if it holds logs."
        return False, [Note(f"{text} {_CHOICES}", warning=True)]
    raise OrthoregError(f"{name} may hold amounts or their logs: {sign}. {_CHOICES}")


def _is_whole(x: Floats) -> bool:
    """Tell whether the values are whole, to the precision of float32."""
    x = x[np.abs(x) < 1e4]
    return bool(len(x) and (np.abs(x - x.round()) <= 1e-6 * np.abs(x)).all())


def _log_among(frame: pd.DataFrame, names: list[Any]) -> tuple[Any, Any] | None:
    """Find one of `names` that is the log of another column; give both."""
    columns = [
        (name, column.to_numpy(float, na_value=np.nan))
        for name, column in frame.iloc[:1000].select_dtypes("number").items()
        if column.dtype.kind in "iuf"
    ]
    for name, x in (pair for pair in columns if pair[0] in names):
        for other, y in columns:
            known = np.isfinite(x + y) & (y > 0)
            if _on_a_line(x[known], np.log(y[known])) and not _on_a_line(
                x[known], y[known]
            ):
                return name, other
    return None


def _mean(
    fit: Fit, levels: bool, index: Floats, smearing: float | None
) -> tuple[Mean, float]:
    """Choose the outcome's units. Also give c if its mean is exp(c·index), or 0."""
    if not levels:
        link = prediction.link_of(fit.link)
        rate = float(fit.link == "log")
        return lambda x: (link.inverse(x), link.inverse_deriv(x)), rate
    if fit.link != "identity":
        raise OrthoregError(
            "levels=True is for a logged outcome. With family=, scenario already "
            "totals the outcome's mean."
        )
    transform = prediction._encoder(fit).outcome_transform
    if smearing is None or transform is None or (np.abs(index) > LARGEST_LOG).any():
        raise OrthoregError(
            f"scenario cannot undo a log in {fit.names.outcome}: that needs a real "
            "log, and the smearing factor, which a stream does not keep. Fit the "
            "outcome itself by Poisson, or pass levels=False to total it as it is "
            "written."
        )
    scale, added = LOGS[transform]

    def mean(x: Floats) -> tuple[Floats, Floats]:
        level = np.exp(scale * x) * smearing
        return level - added, scale * level

    return mean, scale


def _since_observed(
    fit: Fit, detail: Detail | None, rows: Design, outcome: Floats
) -> Floats:
    """Give the treatments less those observed, in rows that the fit has; or else 0."""
    if np.isnan(outcome).all():
        raise DataError(
            f"With an instrument, scenario needs each row's {fit.names.outcome} in "
            "before: the treatment moves with the row's error, so the controls cannot "
            "predict it. Pass the rows as they occurred, or use effect()."
        )
    if detail is None or detail.index is None or detail.targets is None:
        return np.zeros_like(rows.treatment)
    own, given = (
        pd.MultiIndex.from_arrays([index.to_flat_index(), y.astype(np.float32)])
        for index, y in ((detail.index, detail.targets[:, 0]), (rows.index, outcome))
    )
    alone = np.flatnonzero(~own.duplicated(keep=False))
    at = np.append(alone, -1)[own[alone].get_indexer(given)]
    gaps = rows.treatment - detail.targets[at, 1 : 1 + len(fit.params)]
    return gaps * (at >= 0)[:, None]


def _check_price(
    fit: Fit,
    name: Any,
    prices: Floats,
    before: pd.DataFrame,
    old: Design,
    new: Design,
    moved: Bools,
) -> list[Note]:
    """Refuse a price that the formula does not read, if it parts from the treatment."""
    encoder = prediction._encoder(fit)
    if name in encoder.reads(encoder.roles.treatments, encoder.roles.controls):
        return []
    known = ~np.isnan(prices).any(axis=0)
    (was, now), moved = prices[:, known], moved[known]
    apart, stays = bool((~moved & (was != now)).any()), (moved & (was == now)).any()
    for start, end in zip(old.treatment[known].T, new.treatment[known].T, strict=True):
        if (start == end).all():
            continue
        if not np.ptp(start) and not np.ptp(was):  # nothing shows whether they are tied
            apart |= stays and not np.isin([start, end], [0, 1]).all()
        elif stays and not apart:
            apart = _is_made_from(start, was, before.iloc[old.positions[known]])
        for scaled in (np.r_[was, now], np.log(np.maximum(np.r_[was, now], 1e-300))):
            apart |= _on_a_line(start, scaled[: len(was)]) and not _on_a_line(
                np.r_[start, end], scaled
            )
    if apart:
        raise DataError(
            f"{name} and the treatment {listing(treatment_columns(encoder))} do not "
            f"change together between before and after, and the formula does not read "
            f"{name}. If one is made from the other, change both, or fit with "
            f"treat(np.log({name})). If they are apart, put {name} in nuisance()."
        )
    text = f"Revenue is at the same {name} in some rows whose treatment changes."
    return [Note(text)] if stays else []


def _is_made_from(x: Floats, price: Floats, frame: pd.DataFrame) -> bool:
    """Tell whether the price orders x, in all rows or within groups such as products.

    A discount or a relative price does so. What is only correlated does not.
    """

    def groupings() -> Iterator[Ints]:
        yield np.zeros(len(x), int)
        yield pd.factorize((x - np.log(np.maximum(price, 1e-300))).round(6))[0]
        for _, column in frame.items():
            with suppress(TypeError):  # lists are no labels
                yield pd.factorize(column)[0]

    for groups in groupings():
        fewest = 10 if groups.any() else 1  # one of many groupings may agree by chance
        for signed in (x, -x) if groups.max() < len(x) - fewest else ():
            order = np.lexsort((signed, price, groups))
            dearer = (np.diff(groups[order]) == 0) & (np.diff(price[order]) > 0)
            steps = np.diff(signed[order])[dearer]
            if (steps > 0).sum() >= fewest + 50 * (steps < 0).sum():
                return True
    return False


def _on_a_line(x: Floats, y: Floats) -> bool:
    varied = len(np.unique(x)) > 2 and np.ptp(y) > 0
    return bool(varied and abs(np.corrcoef(x, y)[0, 1]) > 1 - 1e-6)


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
