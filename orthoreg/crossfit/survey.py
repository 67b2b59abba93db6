"""Measure what the rows of each group share, after a fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks, concatenate
from orthoreg.crossfit import anova
from orthoreg.crossfit.anova import Anova, SlopeAnova, sums_by
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.groups import SHORT_RUN, Candidate, Group, Key, candidates
from orthoreg.design import Design, Factor
from orthoreg.inference.strength import FEW_CLUSTERS
from orthoreg.learners.base import in_subsample
from orthoreg.learners.shuffle import permute

RESIDUALS = "residuals"  # the key in Design.columns of u, e and their weight
_ROWS, _LEAST_SHARE, _RUN = 20_000, 0.05, 100  # of the sample
_HINT = 2.3  # a normal score
_PAIRED = 5  # keys, of which every pair is tried


def at_random(nobs: int, block: Design) -> Design:
    """Keep about 5√n of all rows: enough to hold a dozen pairs, if all are in pairs."""
    count = min(max(5 * int(nobs**0.5), 200), nobs)
    ranks = np.sort(permute(np.arange(count), nobs, 0)) if block.nobs else block.ranks
    ranks = ranks - block.ranks[:1].sum()
    return block.take(ranks[(ranks >= 0) & (ranks < block.nobs)])


def keys_of(drawn: Dataset, passed: Sequence[str]) -> list[Candidate]:
    """List the keys of a dataset that holds only its rows `at_random`."""
    return candidates(drawn.blocks.reduce(lambda b: b, concatenate), drawn.nobs, passed)


def _share(nobs: int) -> float:
    return min(max(_ROWS / nobs, _LEAST_SHARE), 1.0)


def sampled(nobs: int, block: Any) -> Any:
    """Keep the runs of a block that a survey of `nobs` rows reads."""
    if _share(nobs) == 1 or not block.nobs:
        return block
    runs = block.ranks // _RUN
    kept = in_subsample(np.arange(runs[0], runs[-1] + 1), _share(nobs))[runs - runs[0]]
    return block if kept.all() else block.take(np.flatnonzero(kept))


def _scores(block: Design) -> Floats:
    u, e, weights = block.columns[RESIDUALS].T
    return np.array([u * weights, e * weights]).T  # by column, for fast sums


@dataclass
class Survey:
    """Analyses of variance of the `RESIDUALS` of some rows.

    Small groups are analysed on all rows. A sample is enough for the rest.
    """

    data: Dataset
    keys: Sequence[Candidate]
    # The keys that have shown a hint of sharing, in this survey or an earlier one.
    hinted: set[Key] = field(default_factory=set)
    # Residuals of the `sampled` rows alone, in place of the blocks' own.
    residuals: Blocks[Floats] | None = None

    def __post_init__(self) -> None:
        self.share = _share(self.data.nobs)
        some = self.data.blocks.map(partial(sampled, self.data.nobs))
        if self.residuals is not None:
            some = some.map(with_residuals, self.residuals)
        self.rows = some.reduce(lambda block: block, concatenate)
        scores = _scores(self.rows)
        self.centre, scale = scores.mean(axis=0), scores.std(axis=0)
        self.scale = np.where(scale > 0, scale, np.inf)
        self.scores = (scores - self.centre) / self.scale
        self._codes: dict[tuple[Key, ...], Ints] = {}
        self._plain: dict[Group, Anova] = {}
        self._sums: dict[tuple[Key, ...], Floats] = {}
        self.keys = [x for x in self.keys if not x.within or self.hints(x.within)]

    def codes(self, group: Group) -> Ints:
        """Number the sample's groups."""
        if group.keys not in self._codes:
            first, *rest = group.keys
            if rest:
                values = _cross(*(self.codes(Group((key,))) for key in group.keys))
            else:
                values = pd.factorize(first.values(self.rows))[0]
            self._codes[group.keys] = values
        return self._codes[group.keys]

    @cached_property
    def _targets(self) -> Floats:
        """The outcome and the first and last treatments or instruments, scaled."""
        t = self.rows.targets.shape[1]
        values = self.rows.targets.T[
            list(dict.fromkeys([0, 1, min(2, t - 1), t - 1]))
        ].T
        values = values - values[0]
        values -= values.mean(axis=0)
        return values / np.where(values.any(axis=0), values.std(axis=0), np.inf)

    @cached_property
    def _powers(self) -> Floats:
        return np.ascontiguousarray(anova.powers(self.scores))

    def _table(self, group: Group) -> Floats:
        if group.keys not in self._sums:
            self._sums[group.keys] = sums_by(self.codes(group), self._powers)
        return self._sums[group.keys]

    @cached_property
    def has_ties(self) -> bool:
        """Whether some treatment or instrument repeats its values."""
        ordered = np.sort(self.rows.targets.T[1:].astype(np.float32))
        return bool((np.diff(ordered) == 0).mean(axis=1).max() > 0.1)

    @cached_property
    def _unlike(self) -> Floats:
        """Per target, the chance that two rows differ in it."""
        ordered, n = np.sort(self._targets.T), self.rows.nobs
        runs = (np.diff(np.flatnonzero(np.r_[1, np.diff(x), 1])) for x in ordered)
        return np.array([1 - x @ x / n**2 for x in runs])

    def within(self, group: Group) -> Floats:
        """Give the share of each of `_targets`' variance that lies within the groups.

        It is NaN where too few rows share a group to tell.
        """
        return self._within(self.codes(group))

    def _within(self, codes: Ints) -> Floats:
        counts, n = np.bincount(codes), len(codes)
        sums = np.array([np.bincount(codes, x) for x in self._targets.T])
        left = (n - sums**2 @ (1 / counts)) / max(n - len(counts), 1)
        return np.where((n - len(counts)) * self._unlike >= 20, left, np.nan)

    @cached_property
    def assigned_by(self) -> Ints | None:
        """The clusters within which a treatment is constant, if there are any."""
        ways = (pd.factorize(way.codes)[0] for way in self.rows.clusters)
        return next((x for x in ways if (self._within(x)[1:] < 1e-9).any()), None)

    def analyse(self, group: Group, across: Ints | None = None) -> Anova:
        """Analyse the sample; with `across`, only pairs from different clusters."""
        codes = self.codes(group)
        if across is None:
            if group not in self._plain:
                sums = self._table(group)
                self._plain[group] = Anova(sums, self._null(codes, sums, self.share))
            return self._plain[group]
        cells = _cross(codes, across)
        powers = anova.powers(sums_by(cells, self.scores))
        sums = sums_by(_one_each(cells, codes), powers)
        return Anova(sums, self._null(codes, sums, self.share))

    def hints(self, one: Candidate) -> bool:
        """Tell whether a key is worth crossing with others.

        Groups that share residuals leave a trace in any coarser key, unless dummies or
        effects have fitted it.
        """
        key = one.key
        if not isinstance(key.source, int) or key.name in self.rows.names.absorbed:
            return True
        if key not in self.hinted and self.analyse(Group((key,))).score.max() > _HINT:
            self.hinted.add(key)
        return key in self.hinted

    def roughness(self, key: Key) -> Floats:
        """Give the evidence that neighbouring values of a number are unrelated."""
        group = Group((key,))
        order = np.argsort(_one_each(self.codes(group), key.values(self.rows)))
        return anova.roughness(self._table(group)[order])

    def analyse_all(self, groups: Sequence[Group]) -> list[Anova]:
        """Analyse groups, on all rows where the sample could miss a bias.

        A score of z on a share f of the rows allows a bias of about (z + 2) / (f √size)
        standard errors.
        """
        found = [self.analyse(group, self.assigned_by) for group in groups]
        if self.share == 1 or self.assigned_by is not None:
            return found
        room = [(max(x.score.max(), 0) + 2) ** 2 / x.size / self.share for x in found]
        small = np.flatnonzero(np.array(room) > 1).tolist()
        centre, scale, chosen = self.centre, self.scale, [groups[j] for j in small]

        def tables(block: Design) -> list[tuple[Floats, Floats]]:
            powers = anova.powers((_scores(block) - centre) / scale, block.frequencies)
            return [anova.tabulate(group.values(block), powers) for group in chosen]

        if small:
            each = self.data.blocks.reduce(
                tables, lambda *both: list(map(anova.merge, *both))
            )
            for j, (_, sums) in zip(small, each, strict=True):
                found[j] = Anova(sums, self._null(self.codes(groups[j]), sums, 1.0))
        return found

    def _null(self, codes: Ints, sums: Floats, share: float) -> float:
        """Allow for absorbed levels that are unions of the groups: they sum to zero."""
        coarser = (f for f in self.effects if is_nested(codes, f.codes))
        lost = share * max((len(f.levels) for f in coarser), default=0)
        if lost >= len(sums):
            return 1.0
        return (1 - lost / len(sums)) / (1 - lost / sums[:, 0].sum())

    @property
    def effects(self) -> list[Factor]:
        """The sample's absorbed constants."""
        return [factor for factor in self.rows.absorbed if factor.slope is None]

    @cached_property
    def leading(self) -> list[Candidate]:
        """The keys to cross: those set apart, then those that most fix a treatment."""

        def evidence(one: Candidate) -> float:
            group = Group((one.key,))
            count, n = len(self._table(group)), self.rows.nobs
            left = np.nan_to_num(self.within(group)[1:], nan=1.0).min()
            ratio = (n - (n - count) * left) / max(count - 1, 1) / max(left, 1e-9)
            return float((ratio - 1) * np.sqrt(count / 2 * (1 - count / n)))

        if not any(list(map(self.hints, self.keys))):
            return []
        absorbed = self.rows.names.absorbed
        score = {
            one: np.inf
            if not one.control or one.key.name in absorbed
            else evidence(one)
            for one in self.keys
            if one.nominal and (not one.key.part or one.key.name in absorbed)
        }
        ranked = sorted(score, key=lambda one: -score[one])
        return [one for one in ranked if score[one] > 3][:_PAIRED]

    @cached_property
    def largest_error(self) -> float:
        """The standard error of e's slope on u, under the widest clustering."""
        tables = (self.analyse(Group((one.key,))) for one in self.leading)
        variances = [x.clustered_variance for x in tables if x.n_groups >= FEW_CLUSTERS]
        u, e = self.scores.T
        return float(np.sqrt(max([u**2 @ e**2, *variances])) / max(u @ u, 1e-300))

    def pairs(self) -> Iterator[tuple[Candidate, Candidate]]:
        """Yield the pairs of leading keys, unless one lies within the other."""
        for a, b in combinations(self.leading, 2):
            if not (self.hints(a) or self.hints(b)):
                continue
            count = len(self._table(Group((a.key, b.key))))
            if all(count > len(self._table(Group((x.key,)))) for x in (a, b)):
                yield a, b

    def neighbours(self) -> Iterator[tuple[Candidate | None, Candidate, Group]]:
        """Yield short runs of each possible time: of all rows, and of each unit."""
        for time in (one for one in self.keys if one.periods >= 2 * SHORT_RUN):
            run, leads = time.runs(SHORT_RUN), time in self.leading
            if time.periods > max(self.data.nobs**0.5, 60):
                yield None, time, Group((run,))
            for unit in self.leading[:2] if leads or time.key.zone else ():
                if unit != time and (self.hints(unit) or self.hints(time)):
                    yield unit, time, Group((unit.key, run))

    def slopes(self, factor: Factor, columns: Ints) -> Iterator[tuple[int, Anova]]:
        """Analyse the residuals times some controls, within a factor's levels.

        A plain F test first passes over the controls that show nothing.
        """
        codes = pd.factorize(factor.codes)[0]
        counts = np.bincount(codes)[:, None]
        size, x = len(codes) / len(counts), self.rows.dense[:, columns]
        x = np.subtract(x, x[0], order="C")
        x -= (sums_by(codes, x) / counts)[codes]
        squares = sums_by(codes, x * x)
        varies = squares > 1e-18 * squares.max(axis=0) + 1e-300
        squares[~varies], df = np.inf, np.maximum(varies.sum(axis=0), 1)
        promising: Bools = np.zeros(len(columns), dtype=bool)
        for r in self.scores.T:
            statistic = (sums_by(codes, x * r[:, None]) ** 2 / squares).sum(axis=0)
            promising |= statistic > df + 2 * np.sqrt(2 * df)
        plain = sums_by(codes, self.scores * self.scores[:, :1])
        for j in np.flatnonzero(promising & (df > 1)).tolist():
            scaled = x[:, j] * np.sqrt(counts[:, 0] / squares[:, j])[codes]
            sums = sums_by(codes, anova.powers(self.scores * scaled[:, None]))
            sums = np.hstack([sums, plain])
            # Taking out a level's mean moves its rows' products by up to this much.
            yield int(columns[j]), SlopeAnova(sums[varies[:, j]], 1 + 3 / size)


def with_residuals(block: Design, residuals: Floats | None = None) -> Design:
    """Give a block its `RESIDUALS`; by default zeros, and the rows' own weights."""
    values = np.zeros((block.nobs, 2)) if residuals is None else residuals
    if values.shape[1] == 2:
        weights = block.row_weights
        values = np.array([*values.T, weights]).T
    return replace(block, columns={RESIDUALS: values})


def _cross(first: Ints, second: Ints) -> Ints:
    return pd.factorize(first * (np.int64(second.max()) + 1) + second)[0]


def _one_each(codes: Ints, values: Any) -> Any:
    """Give for each code the value of one of its rows."""
    found = np.zeros(codes.max() + 1, dtype=values.dtype)
    found[codes] = values
    return found


def is_nested(inner: Ints, outer: Ints) -> bool:
    """Tell whether the rows with one `inner` code all have one `outer` code."""
    return bool((_one_each(inner, outer)[inner] == outer).all())
