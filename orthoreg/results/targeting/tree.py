"""The shallow tree of greatest gain (Athey and Wager 2021), on binned columns.

A tree is an arm, or a tuple of a column, a question, and the trees for yes and no. The
question is a number that the value is at most, or the codes of levels that it is among.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from orthoreg._typing import Bools, Floats, Ints

Tree: TypeAlias = Any
Path: TypeAlias = tuple[tuple[int, Any, bool], ...]  # columns, questions and answers
_BINS, _TRIED_ON = 64, 4000
_PER_SPLIT = 0.005  # of the gain of the best rule of any kind


def says_yes(values: Floats, question: Any) -> Bools:
    """Answer a question. A missing number is below all others, as is −∞."""
    return (
        np.isin(values, question)
        if isinstance(question, tuple)
        else ~(values > question)
    )


def leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, int]]:
    """Yield the way to each leaf, and its arm."""
    if not isinstance(tree, tuple):
        yield path, tree
        return
    column, question, yes, no = tree
    yield from leaves(yes, (*path, (column, question, True)))
    yield from leaves(no, (*path, (column, question, False)))


def asked(tree: Tree) -> set[int]:
    """Give the columns that a tree asks about."""
    return {column for path, _ in leaves(tree) for column, *_ in path}


def members(path: Path, values: Floats) -> Bools:
    """Mark the rows that reach a leaf. `values` has a row per column."""
    found = np.ones(values.shape[1], dtype=bool)
    for column, question, answer in path:
        found &= says_yes(values[column], question) == answer
    return found


def arms_of(tree: Tree, values: Floats) -> Ints:
    """Give each row's arm."""
    found = np.zeros(values.shape[1], dtype=int)
    for path, arm in leaves(tree):
        found[members(path, values)] = arm
    return found


def renumbered(tree: Tree, columns: list[int]) -> Tree:
    """Restate a tree for values of just these `columns`."""
    if not isinstance(tree, tuple):
        return tree
    branches = (renumbered(branch, columns) for branch in tree[2:])
    return columns.index(tree[0]), tree[1], *branches


@dataclass(frozen=True)
class Search:
    """Each column's bins, and the question that follows each bin but the last."""

    values: Floats  # a row per column
    bins: list[Ints]
    questions: list[list[Any]]

    @classmethod
    def of(cls, values: Floats, kinds: list[str], benefit: Floats) -> "Search":
        """Cut numbers at round quantiles, and sort labels by their mean `benefit`.

        A column's kind is "label", "time" or "number".
        """
        bins, questions = [], []
        for column, kind in zip(values, kinds, strict=True):
            if kind == "label":
                levels, codes = np.unique(column.astype(int), return_inverse=True)
                order = np.argsort(np.bincount(codes, benefit) / np.bincount(codes))
                bins.append(order.argsort()[codes])
                firsts = (levels[order[:i]] for i in range(1, len(levels)))
                questions.append([tuple(sorted(x.tolist())) for x in firsts])
            else:
                gaps = np.isnan(column)
                cuts = _cuts(column[~gaps], rounded=kind == "number")
                cuts = np.r_[[-np.inf] * bool(gaps.any()), cuts]
                bins.append(cuts.searchsorted(np.where(gaps, -np.inf, column)))
                questions.append(cuts.tolist())
        return cls(values, bins, questions)

    def best(self, gains: Floats, depth: int) -> Tree:
        """Give the best tree for (n, arms) gains: exactly, to a depth of two."""
        cost = _PER_SPLIT * gains.max(axis=1).sum() + 1e-12 * np.abs(gains).sum()
        return self._grow(np.arange(len(gains)), gains, depth, cost)

    def within(
        self,
        net: Floats,
        weights: Floats,
        depth: int,
        affordable: Callable[[Tree], bool],
    ) -> Tree:
        """Give an affordable tree, for the `net` effect of each arm but the first.

        The price of treating rises until the best tree is (a Lagrange multiplier). That
        can drop a whole segment at once, so the last tree before it is also trimmed.
        """

        def gains(price: float) -> Floats:
            return np.c_[np.zeros(len(net)), net - price] * weights[:, None]

        if affordable(dear := self.best(gains(0.0), depth)):
            return dear
        prices, cheap = np.unique(net.max(axis=1).clip(0)), 0
        while len(prices):
            middle = len(prices) // 2
            if affordable(tried := self.best(gains(prices[middle]), depth)):
                cheap, prices = tried, prices[:middle]
            else:
                dear, prices = tried, prices[middle + 1 :]
        values, own = self.values[:, :_TRIED_ON], gains(0.0)[:_TRIED_ON]
        each = sorted(
            [cheap, *self._variants(dear, depth)],
            key=lambda x: -own[np.arange(len(own)), arms_of(x, values)].sum(),
        )
        return next(filter(affordable, each))

    def _variants(self, tree: Tree, depth: int) -> Iterator[Tree]:
        """Yield the trees that differ in one question, or treat less of one leaf."""
        if isinstance(tree, tuple):
            j, question, yes, no = tree
            yield from ((j, other, yes, no) for other in self.questions[j])
            for less in self._variants(yes, depth - 1):
                yield less if less == no else (j, question, less, no)
            for less in self._variants(no, depth - 1):
                yield less if less == yes else (j, question, yes, less)
        elif tree:
            yield 0
            for j, questions in enumerate(self.questions if depth else ()):
                for question in questions[:: len(questions) // 16 + 1]:
                    yield from ((j, question, tree, 0), (j, question, 0, tree))

    def _grow(self, rows: Ints, gains: Floats, depth: int, cost: float) -> Tree:
        own = gains[rows]
        best, most = None, own.sum(axis=0).max()
        for j, questions in enumerate(self.questions if depth else ()):
            if questions:
                worth = self._worth(j, rows, own, depth > 1, cost) - cost
                if worth.max() > most:
                    best, most = (j, int(worth.argmax())), worth.max()
        if best is None:
            return int(own.sum(axis=0).argmax())
        j, at = best
        low = self.bins[j][rows] <= at
        yes, no = (self._grow(rows[x], gains, depth - 1, cost) for x in (low, ~low))
        return j, self.questions[j][at], yes, no

    def _worth(
        self, j: int, rows: Ints, gains: Floats, more: bool, cost: float
    ) -> Floats:
        """Give the gain after each question on column j, and after one `more`."""
        first, size = self.bins[j][rows], len(self.questions[j]) + 1
        sides = _sides(np.array([np.bincount(first, x, size) for x in gains.T]))
        found = sides.max(axis=1)
        for bins, questions in zip(self.bins, self.questions, strict=True):
            if more and questions:
                cells = bins[rows] * size + first
                sums = [
                    np.bincount(cells, x, size * (len(questions) + 1)) for x in gains.T
                ]
                both = _sides(np.reshape(sums, (len(sums), -1, size)))
                split = _sides(both.swapaxes(2, 3)).max(axis=2).sum(axis=0).max(axis=2)
                found = np.maximum(found, split - cost)
        return found.sum(axis=0)


def _sides(sums: Floats) -> Floats:
    """Add up the bins of the last axis, before and after each cut; a new first axis."""
    before = sums.cumsum(axis=-1)
    return np.array([before[..., :-1], before[..., -1:] - before[..., :-1]])


def _cuts(values: Floats, rounded: bool) -> Floats:
    """Give quantiles that are short to print, since the rule is what is printed."""
    cuts = distinct = np.unique(values)
    if len(distinct) > _BINS:
        cuts = np.unique(
            np.quantile(values, np.arange(1, 1 + _BINS) / _BINS, method="lower")
        )
    found = []
    for low, high in pairwise(cuts.tolist()):
        near = low + (high - low) * (0.5 if cuts is distinct else 0.25)
        digits = -int(np.floor(np.log10(near - low))) if near > low else 17
        found.append(round(near, digits) + 0.0 if rounded and low % 1 else low)
    return np.array(found, float)
