"""Columns of a scenario that may not mean what its totals assume.

The outcome may hold logs, and the price may have parted from a treatment made of it.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.notes import Note, listing
from orthoreg.results.fit import Detail, Fit
from orthoreg.results.new_rows import encoder_of
from orthoreg.results.prediction import LARGEST_LOG, LOGS
from orthoreg.results.support import logarithm_of, treatment_columns

_CHOICES = (
    "Pass levels=True if it holds natural logs that the totals should undo, or "
    "levels=False to total it as it is."
)
_AS_IT_IS = "Pass levels=False to total it as it is or, for logs, fit their exp."


def outcome_of(fit: Fit, frame: pd.DataFrame) -> Floats:
    """Give the rows' outcome as the formula writes it; NaN where they have none."""
    encoder, name = encoder_of(fit), fit.names.outcome
    values, expression = np.full(len(frame), np.nan), encoder.expressions[name]
    if all(x in frame for x in expression.variables):
        with suppress(OrthoregError):  # a plan may hold placeholders there
            rows = encoder.only([name]).select(frame)
            values[rows.table.positions] = encoder.numbers(rows, name)
    return values


def is_logged(
    fit: Fit, detail: Detail | None, before: pd.DataFrame, index: Floats, priced: bool
) -> tuple[bool, list[Note]]:
    """Tell from the formula and the values if totals undo a log, or else refuse."""
    encoder, name = encoder_of(fit), fit.names.outcome
    transform, written = encoder.outcome_transform, encoder.expressions[name]
    if transform is None and (
        set(written.words) - {"I", "<"} or "**" in (written.code or "")
    ):
        raise OrthoregError(
            f"A total cannot undo {name}. Fit the outcome itself, its np.log, or "
            'family="poisson"; or pass levels=False to total it as it is written.'
        )
    if transform != "identity" or fit.link != "identity":
        return transform not in (None, "identity"), []
    seen = outcome_of(fit, before)
    if detail is not None and detail.targets is not None:
        seen = detail.targets[:, 0]  # a plan's own may be placeholders
    seen = index[~np.isnan(index)] if np.isnan(seen).all() else seen[~np.isnan(seen)]
    if not (seen % 1).any() or (np.abs(index) > LARGEST_LOG / 4).any():
        return False, []  # whole or large numbers are no logs
    treatments = treatment_columns(encoder)
    choices = _AS_IT_IS if fit.retransformation is None else _CHOICES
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
        return False, [Note(f"{text} {choices}", warning=True)]
    raise OrthoregError(f"{name} may hold amounts or their logs: {sign}. {choices}")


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


def check_price(
    fit: Fit, name: Any, prices: Floats, before: pd.DataFrame, old: Design, new: Design
) -> list[Note]:
    """Refuse a price that the formula does not read, if it parts from the treatment."""
    encoder = encoder_of(fit)
    if name in encoder.reads(encoder.roles.treatments, encoder.roles.controls):
        return []
    known = ~np.isnan(prices).any(axis=0)
    change = encoder.treatment_matrix(new) - encoder.treatment_matrix(old)
    (was, now), moved = prices[:, known], abs(change).sum(axis=1)[known] > 0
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
