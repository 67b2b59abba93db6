"""Warn of a few rows that can decide the estimate, such as a code for missing values.

Their values stand apart from a column's others by a gap that its own tail does not
explain, and hold much of its variation. A long tail alone is no such sign. Codes such
as -999, and totals, are known by their values as well.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.design import Design
from orthoreg.formula import diagnose
from orthoreg.formula.rows import BoundFormula, KeptRows
from orthoreg.notes import Note

_ENDS = 60  # distinct values kept at each end of a column
_APART = 10  # the most distinct values that can stand apart
_SURPRISE = 9.0  # minus the log of the chance of such a gap
# Codes as they are typed: 9, 98, 997, 77, 888, 99.99 or 999.9.
_TYPED = re.compile(r"9|9+[78]|([5-9])\1+(\.\1+)?")


@dataclass(frozen=True)
class Tails:
    """A factor's most extreme values, in a form that merges across partitions."""

    values: Floats  # distinct and ascending
    counts: Floats
    sources: Floats  # what its column holds there, before any transform
    blocks: Floats  # a row per block: count, mean, variance, median, source's sum

    @classmethod
    def of(cls, x: Floats, source: Floats, total: float) -> "Tails":
        """Describe one block of rows; `total` also counts the rows not kept."""
        ordered = np.sort(x)
        new = np.ones(len(x) + 1, bool)
        np.not_equal(ordered[1:], ordered[:-1], out=new[1:-1])
        starts = np.flatnonzero(new)
        kept = _ends(len(starts) - 1)
        values = sources = ordered[starts[kept]]
        if source is not x:
            rows = np.flatnonzero(np.isin(x, values))
            sources = source[rows[np.unique(x[rows], return_index=True)[1]]]
        with np.errstate(over="ignore", invalid="ignore"):
            block = [len(x), x.mean(), x.var(), ordered[len(x) // 2], total]
        return cls(values, starts[kept + 1] - starts[kept], sources, np.array([block]))

    def merge(self, other: "Tails") -> "Tails":
        """Describe the rows of both."""
        values, first, at = np.unique(np.r_[self.values, other.values], True, True)
        counts = np.bincount(at, np.r_[self.counts, other.counts])
        sources, kept = np.r_[self.sources, other.sources][first], _ends(len(values))
        blocks = np.vstack([self.blocks, other.blocks])
        return Tails(values[kept], counts[kept], sources[kept], blocks)

    def apart(self, surprise: float, least_share: float) -> Ints:
        """Give the positions of the values that stand apart, if any do.

        In a tail of index γ, the log ratio of the k-th largest distance to the next is
        exponential with mean γ / k (Rényi 1953), and Hill (1975) estimates γ.
        """
        sizes, means, variances, medians, _ = self.blocks.T
        n, centre = sizes.sum(), np.sort(medians)[len(medians) // 2]
        distance = np.abs(self.values - centre)
        order = np.argsort(-distance, kind="stable")[: np.count_nonzero(distance)]
        distance, counts = distance[order], self.counts[order]
        if len(order) < 2 or n < 30:
            return order[:0]
        ratios = distance[:-1][:_APART] / distance[1:][:_APART]
        for k in np.flatnonzero(ratios > 1.5)[::-1] + 1:
            with np.errstate(over="ignore", invalid="ignore"):
                total = sizes @ (variances + (means - centre) ** 2)
                minor = counts[:k] @ distance[:k] ** 2 < least_share * total
            # More rows than a few are a level of their own, such as a dose of zero.
            remote = ratios[k - 1] > 100 and self.sources[order[:k]].all()
            most = n / 4 if remote else max(2, n / 50)
            if minor or counts[:k].sum() > most:
                continue
            rest = slice(k, k + 1 + np.searchsorted(np.cumsum(counts[k:]), n / 10))
            logs = np.log(distance[rest] / distance[rest][-1])
            gamma = np.clip(np.average(logs, weights=counts[rest]), 0.2, 1.0)
            # Rows of one store lie together, so only unusual ties count as several.
            ties = max(counts[:k].max() / counts[k : k + 5].max(), 1)
            if ties * np.log(ratios[k - 1]) > surprise * gamma:
                return order[:k]
        return order[:0]

    def codes(self) -> Ints:
        """Give the positions of codes such as -1 or 999, however many rows hold them.

        They are round numbers at an end, beyond a gap wider than the values next to it.
        """
        rising = np.argsort(self.sources)
        found = [
            at[: _count_codes(self.sources[at], self.counts[at], at is rising)]
            for at in (rising, rising[::-1])
        ]
        return np.unique(np.concatenate(found))

    def total(self) -> Ints:
        """Give the position of a value that is the sum of the others, if one is."""
        top = np.argsort(np.abs(self.sources))[-1:]
        with np.errstate(all="ignore"):
            times = self.blocks[:, -1].sum() / self.sources[top[0]]
        # Subtotals add it once more.
        found = min(abs(times - 2), abs(times - 3)) < 1e-5
        return top if found and len(self.values) >= 10 else top[:0]


def _count_codes(x: Floats, counts: Floats, lowest: bool) -> int:
    """Count the codes at the start of some distinct values, sorted from one end."""
    if len(x) < 3 or not x[0] or float(f"{x[0]:.7g}") != round(float(x[0]), 2):
        return 0
    ends, near = x[:_APART], x[:_ENDS]

    def apart(k: int, width: float) -> bool:
        return 0 < k < len(near) - 1 and (
            abs(x[k] - x[k - 1]) > width * abs(near[-1] - x[k])
        )

    k = int(np.argmin((ends < 0) & (ends % 1 == 0)))
    if lowest and x[k] >= 0 and apart(k, 1):
        return k
    texts = [f"{size:.7g}" if size % 1 else f"{size:.0f}" for size in np.abs(ends)]
    # 7 and 8 are codes only beside a 9.
    typed = [_TYPED.fullmatch(t) or (t in "78" and texts[0] == "9") for t in texts]
    k = int(np.argmin([bool(found) for found in typed]))
    # A few values that are not the points of a scale are planned, as prices are.
    planned = len(x) - k < 10 and np.abs(np.diff(x[k:])).min(initial=np.inf) > 1
    if apart(k, 20 if planned else 4):
        return k
    # Any round value is one, if many rows share it and it dwarfs a continuous column.
    shared = len(x) > 10 and counts[0] >= 5 * counts[1:_APART].max()
    return int(shared and abs(x[0]) / 4 > np.abs(x[1:]).max())


def _ends(count: int) -> Ints:
    kept = np.arange(min(count, 2 * _ENDS))
    kept[_ENDS:] += count - len(kept)
    return kept


def tails_of(
    rows: KeptRows, bound: BoundFormula, design: Design | None = None
) -> dict[str, Tails]:
    """Describe the numeric factors; given their `design`, not the plainly tame ones."""
    found, tame = {}, set() if design is None else set(_tame_columns(design))
    roles = bound.roles
    absorbed = {name for term in roles.absorbed for name in term}
    for name, expression in rows.expressions.items():
        if name in absorbed or (
            name in tame and (name in bound.fillable or not expression.code)
        ):
            continue
        column = rows.values(name)
        source = rows.table.column(expression.variables[0])
        single = len(expression.variables) == 1 and source.kind == "number"
        if column.values.ndim > 1 and single:  # a spline
            column = source
        if column.kind != "number" or column.marked or column.values.ndim > 1:
            continue
        present = slice(None) if column.missing is None else ~column.missing
        x = raw = np.asarray(column.values[present], float)
        if single and expression.code:
            raw = np.asarray(source.values[present], float)
        if len(x):
            whole = rows.table.columns[expression.variables[0]]
            with np.errstate(all="ignore"):
                total = whole.present().values.sum(dtype=float) if single else np.nan
            found[name] = Tails.of(x, raw, total)
    return found


def _tame_columns(design: Design) -> Iterable[str]:
    """Name the columns whose ends are near their bulk, which spares sorting them."""
    tame = _are_tame(design.dense)
    for term in design.names.control_terms:
        if term.stop == term.start + 1 <= len(tame) and tame[term.start]:
            yield term.name
    yield from compress(design.names.targets, _are_tame(design.targets))


def _are_tame(dense: Floats) -> Bools:
    some = np.sort(dense[:: max(len(dense) // 512, min(len(dense) // 64, 30)) + 1], 0)
    low, high = some[len(some) * 3 // 10], some[len(some) * 7 // 10]
    least, most = dense.min(axis=0), dense.max(axis=0)
    reach = np.maximum(most - high, low - least)
    # A common code lies within the bulk's range, but leaves a gap in it.
    gap = np.diff(some, axis=0).max(axis=0, initial=0.0)
    tame = (reach < 5 * (high - low)) & (gap < (most - least) / 2)
    tame &= (least >= 0) | (least % 1 != 0)
    tame |= (least == 0) & (most == 1) & (some % 1 == 0).all(axis=0)  # dummies
    return tame


def merge_tails(a: Mapping[str, Tails], b: Mapping[str, Tails]) -> dict[str, Tails]:
    """Give the `tails_of` two sets of rows together."""
    return {**a, **b} | {name: a[name].merge(b[name]) for name in a if name in b}


def influence_notes(
    tails: Mapping[str, Tails], bound: BoundFormula, codes_only: bool = False
) -> list[Note]:
    """Name each column whose few extreme rows can decide the estimate."""
    notes = {}
    for name, own in tails.items():
        # Controls are many, and matter only where the rows take the column over.
        control = name in bound.fillable
        surprise = _SURPRISE + (np.log(len(bound.fillable)) if control else 0)
        apart = own.codes()
        if not codes_only:
            far = own.apart(surprise, 0.5 if control else 0.1)
            apart = np.unique(np.concatenate([apart, far, own.total()]))
        if not 0 < len(apart) < len(own.values):
            continue
        column = bound.expressions[name].source
        rest = np.delete(own.sources, apart)
        fact = f"{column} is {diagnose.some(own.sources[apart].tolist(), 3)}"
        text = (
            f"{fact} in "
            f"{diagnose.rows(int(own.counts[apart].sum()))}, and from {rest.min():.6g} "
            f"to {rest.max():.6g} in the others. Those rows can decide the estimate. "
            "If they hold a code for missing values, replace it by NaN or read the "
            "file with na_values=; if they are totals or errors, drop them."
        )
        notes[column] = Note(text, warning=True, kind=fact)
    return list(notes.values())
