"""New rows in absorbed levels that have no fitted effect, such as next week."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.design import Design
from orthoreg.errors import DataError
from orthoreg.formula import Encoder, diagnose
from orthoreg.formula.coding import absorbed_key
from orthoreg.formula.roles import factors_of
from orthoreg.notes import Note
from orthoreg.results.mean import Mean
from orthoreg.results.new_rows import left_out


def encode(mean: Mean, frame: pd.DataFrame) -> tuple[Design, Floats, list[Note]]:
    """Encode rows, with a fitted level standing in for each new one.

    Also give what to add to each row's index to make that level an average one. For a
    crossed effect such as store:week, the average is over the same store's weeks. Rows
    in a level that the fit dropped are left out.
    """
    encoder, shift = mean.encoder, np.zeros(len(frame))
    try:
        design = _widened(encoder, frame).encode_new(frame)
    except DataError as error:
        hint = " A scenario takes new levels only in absorb()."
        raise DataError(f"{error}{hint * ('unseen level' in str(error))}") from None
    notes: list[Note] = []
    effects = getattr(mean.predictor, "effects", None)
    if effects is None:
        return design, shift, notes
    fitted = encoder.encode_new(frame[:0])
    known = {f.name: f.levels for f in (*fitted.categories, *fitted.absorbed)}
    given = {f.name: f for f in (*design.categories, *design.absorbed)}
    found = {group.name: levels for group, levels in effects.groups}
    known |= found
    ends = np.cumsum([len(known[name]) for name in effects.names])
    kept, probes = np.ones(design.nobs, bool), []
    for name, seen in zip(effects.names, np.split(effects.seen, ends), strict=False):
        if name in found:  # a new value of a number or a date needs no guess
            continue
        factor, size = given[name], len(seen)
        strata = _strata(factor.levels, known[name])
        present = np.flatnonzero(seen)
        first = np.full(strata.max() + 1, -1)
        first[strata[present]] = present
        own = np.append(np.where(seen, np.arange(size), -1), first[strata[size:]])
        codes = own[factor.codes]
        why = f"the fit has no effect for their {name}"
        notes += left_out(int((codes[kept] < 0).sum()), len(frame), why, "totals")
        kept &= codes >= 0
        design = _recoded(design, name, codes, known[name])
        probes.append((factor, factor.codes >= size, strata, present))

    for factor, new, strata, present in probes:
        if len(rows := np.flatnonzero(new & kept)):
            shift[design.positions[rows]] += _to_average(
                mean, design.take(rows), factor.name, strata, present
            )
            labels = diagnose.some(factor.levels[np.unique(factor.codes[rows])], 3)
            text = (
                f"The fit has not seen {factor.name} {labels}. For those "
                f"{diagnose.rows(len(rows))} the totals assume an average "
                f"{factor.name}, and the interval does not allow for that guess."
            )
            notes.append(Note(text, warning=True))
    return design if kept.all() else design.take(np.flatnonzero(kept)), shift, notes


def _widened(encoder: Encoder, frame: pd.DataFrame) -> Encoder:
    """Append the new levels of absorbed effects, unless they have slopes."""
    roles, codings = encoder.roles, dict[str, Any](encoder.codings)
    rows = encoder.only(factors_of(roles.controls, roles.absorbed)).select(frame)
    if not roles.absorbed or not len(rows.table):
        return encoder
    sloped = factors_of(term for term, _ in roles.slopes)
    for name in set(factors_of(roles.absorbed)).difference(sloped):
        key = absorbed_key(name)
        codings[key] = codings[key].extended(rows.labels(name), None)
    encoder = replace(encoder, codings=codings)
    return encoder.with_cells(encoder.cells_of(rows))


def _strata(levels: pd.Index, fitted: pd.Index) -> Ints:
    """Number the groups of levels that differ only in the factors with new labels."""
    if not isinstance(levels, pd.MultiIndex) or not isinstance(fitted, pd.MultiIndex):
        return np.zeros(len(levels), int)
    pairs = zip(levels.codes, levels.levshape, fitted.levshape, strict=True)
    same = np.array([codes * (size == old) for codes, size, old in pairs])
    return np.unique(same, axis=1, return_inverse=True)[1].ravel()


def _recoded(design: Design, name: str, codes: Ints, levels: Any = None) -> Design:
    changes: Any = {"codes": codes} | ({} if levels is None else {"levels": levels})
    absorbed = (replace(f, **changes) if f.name == name else f for f in design.absorbed)
    return replace(design, absorbed=tuple(absorbed))


def _to_average(
    mean: Mean, rows: Design, name: str, strata: Ints, present: Ints
) -> Floats:
    """Predict a row in each level of its stratum; give the mean less its own."""
    codes = next(f.codes for f in rows.absorbed if f.name == name)
    own = mean.index(rows)
    # One row of each stratum gives the gaps between its levels.
    speaker, usable = np.full(strata.max() + 1, -1), np.flatnonzero(~np.isnan(own))
    speaker[strata[codes[usable]]] = usable
    present = present[speaker[strata[present]] >= 0]
    at = speaker[strata[present]]
    gaps = mean.index(_recoded(rows.take(at), name, present)) - own[at]
    return (
        pd.Series(gaps)
        .groupby(strata[present])
        .mean()
        .reindex(strata[codes])
        .to_numpy()
    )
