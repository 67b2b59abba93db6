"""Which effects `shrink` pools, and the category of each."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg._typing import Floats, Ints
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula.coding import Levels
from orthoreg.formula.columns import locate
from orthoreg.inference import shrinkage
from orthoreg.inference.factored import Factored
from orthoreg.notes import listing
from orthoreg.results.fit import Fit

_FEWEST = 3  # effects beyond their categories' means


def shrunk_table(
    fit: Fit, table: pd.DataFrame, by: Any, source: Any, alpha: float
) -> pd.DataFrame:
    """Add ``shrunk`` to ``summary_frame``'s `table`, and replace its intervals."""
    shrunk, half, _ = shrink(fit, by, source, alpha)
    ends = {"shrunk": shrunk, "ci_lower": shrunk - half, "ci_upper": shrunk + half}
    return table[["coef", "std_err"]].assign(**ends)


def shrink(
    fit: Fit, by: Any = None, source: Any = None, alpha: float = 0.05
) -> tuple[Floats, Floats, Floats]:
    """Give what `shrinkage.shrink` does, for all of a fit's effects."""
    effects, z = fit.effects, stats.norm.isf(alpha / 2)
    coef, std_err, kept = effects.params, effects.std_err, np.ones(len(fit.params))
    shrunk, half = coef.copy(), effects.critical(alpha) * std_err
    for name, at, labels in _kinds(fit):
        categories = np.zeros(len(at), dtype=int)
        if by is not None:
            categories = _categories(fit, by, source, at, labels)
        known = std_err[at] > 0
        shrunk[at[np.isnan(std_err[at])]] = np.nan
        if (lacking := known & (categories < 0)).any():
            names = [effects.names[j] for j in at[lacking]]
            raise DataError(
                f"by= gives no category for {listing(names, 3)}. "
                "Give one for every level."
            )
        at, categories = at[known], pd.factorize(categories[known])[0]
        if len(at) - len(set(categories)) < _FEWEST - 1:
            grouped = f" in {len(set(categories)):,} categories" * (by is not None)
            raise OrthoregError(
                f"{name} has {len(at):,} effects with a standard error{grouped}, too "
                "few to learn how they differ."
                + " The fit's warnings say why."
                * (not known.all())
            )

        def cov_times(columns: Floats, at: Ints = at) -> Floats:
            if not isinstance(fit.cov, Factored):
                return fit.cov[np.ix_(at, at)] @ columns
            whole = np.zeros((len(coef), columns.shape[1]))
            whole[at] = columns
            return fit.cov.times(whole)[at]

        # Errors that allow for leverage are large by about this share.
        slack = 1.5 / np.median(fit.estimates.df[at]) if effects.separate else 0
        numbers = coef[at], std_err[at] ** 2, categories
        found = shrinkage.shrink(*numbers, cov_times, alpha, slack)
        # An interval owes this share to the effect's own error, and so to its noise.
        share = np.minimum(found[1] / (z * std_err[at]), 1.0) ** 2
        df = np.minimum(effects.df[at] / share**2, effects.max_df)
        shrunk[at], half[at] = found[0], found[1] * stats.t.isf(alpha / 2, df) / z
        kept[at] = found[2]
    return shrunk, half, kept


def _kinds(fit: Fit) -> list[tuple[str, Ints, dict[str, pd.Index]]]:
    """List the terms with an effect per level: name, positions, labels by factor."""
    encoder, k = fit.encoder, len(fit.params)
    kinds: list[tuple[str, Ints, dict[str, pd.Index]]] = []
    own = encoder is not None and encoder.names.treatments == fit.names.treatments
    blocks = encoder.layout.treatments if encoder and own else ()
    starts = itertools.accumulate((block.width for block in blocks), initial=0)
    for block, start in zip(blocks, starts, strict=False):
        assert encoder is not None
        if block.width < _FEWEST or not block.categorical or len(block.products) > 1:
            continue
        labels, size = {}, 1
        for name, full in block.products[0]:
            coding = encoder.codings[name]
            if isinstance(coding, Levels) and not coding.contrasts:
                levels = (
                    coding.levels if full else coding.levels.delete(coding.reference)
                )
                if len(levels) > 1:
                    labels[name] = levels[np.arange(block.width) // size % len(levels)]
                size *= len(levels)
        if size == block.width:
            kinds.append((block.name, start + np.arange(size), labels))
    if not kinds and k >= _FEWEST and all(block.width == 1 for block in blocks):
        kinds.append(("This fit", np.arange(k), {}))
    if not kinds:
        raise OrthoregError(
            f"shrink() needs at least {_FEWEST} effects of one kind, as from "
            f"treat(price):C(product). This fit has {listing(fit.names.treatments, 4)}."
        )
    return kinds


def _categories(
    fit: Fit, by: Any, source: Any, at: Ints, labels: dict[str, pd.Index]
) -> Ints:
    """Code each effect's category; -1 where it has none."""
    data = getattr(source, "data", None)
    columns = [x for name in labels for x in (name, *_reads(fit, name))]
    if isinstance(by, Mapping):
        given = pd.Series(by)
    elif isinstance(by, pd.Series) and by.index.name in columns:
        given = by
    elif isinstance(by, pd.Series) and (data is None or not _same_rows(by, data)):
        given = by
        _check_index(by.index, labels, columns)
    elif isinstance(by, str | pd.Series):
        given = _from_column(fit, by, source, labels)
    else:
        raise OrthoregError(
            "by must be a column's name, or a dict or Series of categories by level, "
            f"not {type(by).__name__}."
        )
    codes = pd.Series(pd.factorize(given)[0], given.index)
    depth = list(range(given.index.nlevels))
    groups = codes[codes >= 0].groupby(level=depth if depth[1:] else 0, observed=True)
    if len(mixed := groups.nunique().loc[lambda counts: counts > 1]):
        raise DataError(
            f"{by if isinstance(by, str) else 'by='} has several values within the "
            f"level {listing(mixed.index, 3)}. Each level must have one category."
        )
    codes, each = groups.first(), list(labels.values())
    keys = [*each, pd.Index(fit.names.treatments)[at]]
    if depth[1:]:
        keys = [pd.MultiIndex.from_arrays(each)] if len(each) == len(depth) else keys
    named = [
        x for name, x in labels.items() if _reads(fit, name) == (given.index.name,)
    ]
    finder = pd.Index.get_indexer if depth[1:] else lambda known, x: locate(x, known)
    found = [finder(codes.index, x) for x in named or keys]
    found = [x for x in found if (x >= 0).any()] or found[:1]
    if sum((x >= 0).all() for x in found) > 1:
        raise OrthoregError(
            f"by= fits the levels of each of {listing(list(labels))}. Pass a Series "
            "whose index is named after one of those columns."
        )
    best = max(found, key=lambda x: np.count_nonzero(x >= 0))
    return np.append(codes.to_numpy(), -1)[best]


def _same_rows(by: pd.Series, data: pd.DataFrame) -> bool:
    """Tell whether a Series is a column of the frame, perhaps in another order."""
    return by.index.equals(data.index) or (
        len(by) == len(data)
        and by.index.is_unique
        and data.index.is_unique
        and bool(by.index.isin(data.index).all())
    )


def _check_index(
    index: pd.Index, labels: dict[str, pd.Index], columns: list[Any]
) -> None:
    """Refuse whole numbers that may count rows, where they would be read as levels."""
    if index.dtype.kind not in "iu":
        return
    only_levels = any((locate(index, x.unique()) >= 0).all() for x in labels.values())
    if isinstance(index, pd.RangeIndex) or index.name is not None or not only_levels:
        column = columns[-1] if columns else "name"
        raise OrthoregError(
            f"The index of by= may number rows, and not the levels of {column}. Index "
            f"it by that column, as in data.set_index({column!r}), or pass a dict."
        )


def _reads(fit: Fit, factor: str) -> tuple[str, ...]:
    assert fit.encoder is not None
    return fit.encoder.expressions[factor].variables


def _from_column(
    fit: Fit, by: str | pd.Series, source: Any, labels: dict[str, pd.Index]
) -> pd.Series:
    """Give a column of the fit's rows, indexed by their levels."""
    data, design = getattr(source, "data", None), getattr(source, "design", None)
    if data is None or design is None or fit.encoder is None or not labels:
        raise OrthoregError(
            "A column's name in by= needs the pandas frame and a term with levels; "
            "saved and Dask fits do not keep the frame. Pass a dict or Series of "
            'categories by level, such as data.groupby("sku")["category"].first().'
        )
    if isinstance(by, str) and by not in data.columns:
        raise DataError(f"There is no column {by!r}, only {listing(data.columns)}.")
    column = data[by] if isinstance(by, str) else by.reindex(data.index)
    rows = fit.encoder.only(list(labels)).select(data.iloc[np.unique(design.positions)])
    found = [rows.labels(factor) for factor in labels]
    index = pd.MultiIndex([f.levels for f in found], [f.codes for f in found])
    values = column.iloc[np.unique(design.positions)[rows.table.positions]]
    return values.set_axis(index if len(found) > 1 else index.get_level_values(0))
