"""The values that a fit saw its treatments take, and new rows that lie beyond them."""

import math
import re
from functools import partial
from typing import Any, NotRequired, TypedDict

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder, diagnose
from orthoreg.formula.roles import Term, factors_of
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.notes import Note
from orthoreg.results.fit import Fit

_MARGIN = 0.25  # of an end of the range, by which a value may pass it in silence
_TAIL = 0.01  # of the rows, which a curve leaves out at each end
# Places among the rows for the percentiles. A fixed step could fall in with a panel's.
_SPREAD = np.sort(np.arange(10_000) * (math.sqrt(5) - 1) / 2 % 1)


class Support(TypedDict):
    """What a fit keeps of each column that the treatments read."""

    ranges: dict[Any, Floats]  # (2, levels) where effects are by level, or else (2, 1)
    means: dict[Any, float]
    central: dict[Any, Floats]  # the 1st and 99th percentiles
    # With `Encoder.by_level`, each level's mean of the design's treatment columns.
    centres: Floats | None
    # The least and the greatest of each treatment's residual, (2, treatments).
    residuals: NotRequired[Floats]


def support_of(fit: Fit) -> Support:
    """Give the fit's `Support`, or an empty one."""
    empty = Support(ranges={}, means={}, central={}, centres=None)
    return fit.sections.get("support", empty)


def treatment_columns(encoder: Encoder) -> tuple[Any, ...]:
    """List the columns that the treatments read, other than modifiers and controls."""
    roles = encoder.roles
    read = encoder.reads(roles.treatments)
    held = {x for term in encoder.names.control_terms for x in term.variables}
    held.update(encoder.reads(roles.absorbed))
    return tuple(x for x in read if x not in held) or read


def _levels(encoder: Encoder) -> tuple[Term, tuple[int, ...], set[Any]]:
    """Give the factors that effects are by, their sizes, and the columns they cover."""
    block = max(encoder.layout.treatments, key=lambda term: term.width)
    if not (keys := block.categorical):
        return (), (), set()
    columns = set(encoder.reads([block.term])) - set(encoder.reads([keys]))
    shape = tuple(len(encoder.codings[key].levels) for key in keys)  # type: ignore[union-attr]
    return keys, shape, columns & set(treatment_columns(encoder))


def _codes(keys: Term, shape: tuple[int, ...], design: Design) -> Ints:
    return np.ravel_multi_index([design.variables[x] for x in keys], shape, order="F")


def recorded(fit: Fit, data: Dataset) -> Fit:
    """Add the `Support` of the rows, in one pass over them."""
    if (encoder := fit.encoder) is None or not data.template.variables:
        return fit
    keys, shape, by_level = _levels(encoder)
    names = [x for x, found in data.template.variables.items() if found.dtype == float]
    size, count = math.prod(shape), data.nobs
    wanted = (
        np.arange(count) if count <= len(_SPREAD) else (_SPREAD * count).astype(int)
    )

    def summarise(block: Design) -> dict[Any, Any]:
        at = wanted - (block.ranks[0] if block.nobs else 0)
        at, found = at[(at >= 0) & (at < block.nobs)], {}
        for name in names:
            values = block.variables[name]
            known = ~np.isnan(values)
            # The least of the negatives is the largest, so that both ends merge alike.
            ends = np.full((2, size if name in by_level else 1), np.inf)
            codes = _codes(keys, shape, block)[known] if name in by_level else None
            for end, signed in zip(ends, (values[known], -values[known]), strict=True):
                if codes is None:
                    end[0] = signed.min(initial=np.inf)
                else:
                    np.minimum.at(end, codes, signed)
            sums = np.array([values.sum(where=known), np.count_nonzero(known)])
            found[name] = ends, sums, values[at[known[at]]]
        return found

    def merge(a: dict[Any, Any], b: dict[Any, Any]) -> dict[Any, Any]:
        how: Any = np.minimum, np.add, np.append
        return {
            x: [f(*two) for f, *two in zip(how, a[x], b[x], strict=True)] for x in a
        }

    support = support_of(fit)
    for name, (ends, sums, some) in data.blocks.reduce(summarise, merge).items():
        if len(some):
            cut = int(_TAIL * len(some))
            support["ranges"][name] = ends * [[1], [-1]]
            support["means"][name] = float(sums[0] / sums[1])
            support["central"][name] = np.sort(some)[[cut, -1 - cut]]
    if encoder.by_level:
        total = data.blocks.reduce(partial(_level_sums, keys, shape, fit.link == "log"))
        weights = np.where(total[:, :1] > 0, total[:, :1], 1.0)
        support["centres"] = total[:, 1:] / weights
    return fit.extended(support=support)


def with_residuals(fit: Fit, sample: Sample) -> Fit:
    """Add how far the treatments of a partially linear model were from the expected."""

    def ends(rows: Residuals) -> Floats:
        return np.array([(x * rows.treatment).max(0, initial=-np.inf) for x in (-1, 1)])

    support = support_of(fit)
    each = sample.blocks.reduce(lambda rows: [ends(rows)])
    support["residuals"] = np.max(each, axis=0) * [[-1], [1]]
    return fit.extended(support=support)


def _level_sums(keys: Term, shape: Any, by_outcome: bool, block: Design) -> Floats:
    """Sum 1 and the treatments by level, with the weights of the fit's last step."""
    weights = block.outcome if by_outcome else np.ones(block.nobs)
    weights = weights if block.weights is None else weights * block.weights
    codes, columns = _codes(keys, shape, block), (1.0, *block.treatment.T)
    sums = [np.bincount(codes, weights * x, math.prod(shape)) for x in columns]
    return np.column_stack(sums)


def beyond_range(fit: Fit, *designs: Design) -> list[Note]:
    """Warn of rows that lie well outside the range seen, in any of `designs`."""
    if not (ranges := support_of(fit)["ranges"]) or fit.encoder is None:
        return []
    encoder, notes = fit.encoder, []
    keys, shape, by_level = _levels(encoder)
    for name, ends in ranges.items():
        limits = _limits(ends, bool(logarithm_of(encoder, name)))
        values = np.concatenate([design.variables[name] for design in designs])
        codes = np.zeros(len(values), int)
        if name in by_level:
            codes = np.concatenate([_codes(keys, shape, design) for design in designs])
        excess = np.maximum(limits[0, codes] - values, values - limits[1, codes])
        if not (outside := excess > 0).any():
            continue
        worst = int(np.nanargmax(excess))
        which, row = divmod(worst, designs[0].nobs)
        where = level_in(encoder, designs[which], row, " for ") * (name in by_level)
        count = int(outside.reshape(len(designs), -1).any(axis=0).sum())
        low, high = ends[:, codes[worst]]
        text = (
            f"In {count:,} of {diagnose.rows(designs[0].nobs)}, {name} is well outside "
            f"the range seen. It reaches {values[worst]:.5g}{where}, where the fit saw "
            f"{low:.5g} to {high:.5g}. So far out, the answer is an extrapolation that "
            "the data cannot vouch for."
        )
        notes.append(Note(text, warning=True))
    return notes


def seen(fit: Fit, design: Design, name: Any) -> Floats:
    """Give a column's least and greatest value for each row, (2, n): in its level."""
    if (ends := support_of(fit)["ranges"].get(name)) is None or fit.encoder is None:
        raise OrthoregError(
            f"This fit does not keep the range of {name} that it saw, as a stream or "
            "an old file does not. Fit the rows with plr."
        )
    keys, shape, by_level = _levels(fit.encoder)
    codes = (
        _codes(keys, shape, design) if name in by_level else np.zeros(design.nobs, int)
    )
    return ends[:, codes]


def _limits(ends: Floats, logged: bool) -> Floats:
    """Widen ranges, so that an ordinary change to the fit's own rows passes."""
    ends = np.where(np.isfinite(ends), ends, np.nan)  # a level may have no rows
    margin = _MARGIN * np.abs(ends)
    if not logged:  # an end may be near zero, as for a dose, or far, as for a year
        whole = np.nanmax(ends) - np.nanmin(ends)
        margin = np.clip(margin, _MARGIN / 2 * (ends[1] - ends[0]), whole)
    return ends + margin * [[-1], [1]]


def logarithm_of(encoder: Encoder, column: Any) -> str | None:
    """Name the logarithm through which alone the treatments read a column, if any."""
    found: set[str | None] = set()
    for name in factors_of(encoder.roles.treatments):
        if column in (e := encoder.expressions[name]).variables:
            word, code = f"_column{e.variables.index(column)}", e.code or ""
            logs = re.findall(rf"\b(log|log2|log10)\({word}\)", code)
            alone = logs and len(logs) == len(re.findall(rf"{word}\b", code))
            found.update(logs if alone else [None])
    return found.pop() if len(found) == 1 else None


def label_of(encoder: Encoder, factor: str) -> Any:
    """Call ``C(brand)`` by its column's name, and any other factor by its own."""
    e = encoder.expressions[factor]
    return e.variables[0] if re.match(r"$|C\(_column0[,)]", e.code or "") else factor


def labels(encoder: Encoder, design: Design) -> list[str]:
    """Write each row's level, if effects are by level."""
    codings: Any = encoder.codings
    each = [codings[x].levels[design.variables[x]] for x in _levels(encoder)[0]]
    return [":".join(map(str, row)) for row in zip(*each, strict=True)]


def level_in(encoder: Encoder, design: Design, row: int, lead: str) -> str:
    """Write a row's level after `lead`, or nothing if effects are not by level."""
    codings: Any = encoder.codings
    found = {
        x: codings[x].levels[design.variables[x][row]] for x in _levels(encoder)[0]
    }
    text = ", ".join(
        f"{label_of(encoder, x)} {diagnose.show(v)}" for x, v in found.items()
    )
    return text and lead + text
