"""Analyses of variance of one fit's residuals, by each candidate group."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import combinations

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks, concatenate
from orthoreg.crossfit.dataset import Dataset, in_runs
from orthoreg.crossfit.group_search import anova
from orthoreg.crossfit.group_search.anova import Anova, SlopeAnova
from orthoreg.crossfit.group_search.candidates import Candidate, crossed
from orthoreg.crossfit.group_search.movers import masking_effect, movers_score
from orthoreg.crossfit.groups import Group, GroupingVariable, is_nested, level_values
from orthoreg.crossfit.picked import picked_treatments
from orthoreg.design import Design, Factor
from orthoreg.inference.covariance import pair, sum_by, sums_by

RESIDUALS = "residuals"  # the key in Design.columns of u, e and their weight
MANY_CLUSTERS = 30  # of two ways to cluster, one that has as many is preferred
_ROWS, _WIDER, _LEAST_SHARE = 20_000, 250_000, 0.05  # of the samples
_PROMISING = 2.3  # a normal score
_PAIRED = 5  # candidates, of which every pair is tried
SHORT_RUN = 4  # periods
_WITHIN_DF = 20  # the fewest degrees of freedom that show a variance within groups
# The share of its variance within groups below which a treatment is set for them.
_AMOUNT_LEFT, _TWO_VALUED_LEFT = 1e-4, 0.02


def with_residuals(block: Design, residuals: Floats | None = None) -> Design:
    """Give a block its `RESIDUALS`; by default zeros, and the rows' own weights."""
    values = np.zeros((block.nobs, 2)) if residuals is None else residuals
    if values.shape[1] == 2:
        values = np.array([*values.T, block.row_weights]).T
    return replace(block, columns={RESIDUALS: values})


def least_within_share(data: Dataset) -> Floats:
    """Give per target the share within groups below which it is set for them.

    A two-valued one may differ in a few rows, unless they can show an effect within.
    """
    two_valued = np.zeros(len(data.names.targets), dtype=bool)
    two_valued[1 : 1 + len(data.names.discrete)] = data.names.discrete
    few = min(_TWO_VALUED_LEFT, _WITHIN_DF / data.nobs)
    return np.where(two_valued, few, _AMOUNT_LEFT)


def sampled_share(data: Dataset, rows: int = _ROWS) -> float:
    """Give the share of the rows that an analysis reads.

    Counted rows are all read. A sample of them is far noisier than their counts say.
    """
    if data.template.frequencies is not None:
        return 1.0
    return min(max(rows / data.nobs, _LEAST_SHARE), 1.0)


class ResidualAnalysis:
    """Analyses of variance of the `RESIDUALS` of some rows.

    Small groups are analysed on all rows. A sample `in_runs` is enough for the rest,
    and `of_sample` may give its residuals in place of the blocks' own. `promising`
    collects the variables that have shown some sharing, here or in an earlier fit.
    """

    def __init__(
        self,
        data: Dataset,
        candidates: Sequence[Candidate],
        promising: set[GroupingVariable],
        of_sample: Blocks[Floats] | None = None,
        rows: int = _ROWS,
    ) -> None:
        self.data, self._promising = data, promising
        self._share = sampled_share(data, rows)
        some = data.blocks.map(partial(in_runs, self._share))
        if of_sample is not None:
            some = some.map(with_residuals, of_sample)
        self.rows = some.reduce(lambda block: block, concatenate)
        self._moments = _mean_and_spread(self.rows)
        self.scores = _scores(*self._moments, self.rows)
        self._codes: dict[Group, Ints] = {}
        self._anovas: dict[Group, Anova] = {}
        self._slopes: dict[tuple[str, bytes], list[tuple[int, Anova]]] = {}
        self.all_candidates = candidates
        self.candidates = [
            one for one in candidates if not one.within or self._promises(one.within)
        ]

    @cached_property
    def wider(self) -> "ResidualAnalysis":
        """The analysis of far more rows, as small cells and slopes need."""
        if sampled_share(self.data, _WIDER) <= self._share:
            return self
        return type(self)(self.data, self.all_candidates, self._promising, rows=_WIDER)

    def codes(self, group: Group) -> Ints:
        """Number the sample's groups from 0 on."""
        if group not in self._codes:
            if len(group.variables) == 1:
                values = group.values(self.rows)
            else:
                parts = group.variables[:-1], group.variables[-1:]
                values = pair(*(self.codes(Group(x)) for x in parts))
            self._codes[group] = pd.factorize(values)[0]
        return self._codes[group]

    def n_groups(self, group: Group) -> int:
        """Count the sample's groups."""
        return int(self.codes(group).max()) + 1

    def holds_clusters(self, group: Group) -> bool:
        """Tell whether every cluster lies within one of the groups."""
        codes = self.codes(group)
        return all(is_nested(way.codes, codes) for way in self.rows.clusters)

    def lies_in_clusters(self, group: Group) -> bool:
        """Tell whether each of the groups lies within one cluster, of some way."""
        codes = self.codes(group)
        return any(is_nested(codes, way.codes) for way in self.rows.clusters)

    def is_absorbed(self, group: Group) -> bool:
        """Tell whether the groups are unions of levels that are absorbed already."""
        codes = self.codes(group)
        return any(is_nested(factor.codes, codes) for factor in self.effects)

    @property
    def effects(self) -> list[Factor]:
        """The sample's absorbed constants."""
        return [factor for factor in self.rows.absorbed if factor.slope is None]

    @property
    def times(self) -> list[Candidate]:
        """The candidates that may be times."""
        return [one for one in self.candidates if one.periods]

    @cached_property
    def numbers(self) -> dict[int, str]:
        """The controls in which each level could have a slope or curve, by column."""
        rows = self.rows
        barred = {label.name for label in rows.categories}
        # Those would reproduce a treatment that a label picks, or that units adopt.
        barred |= {x for one in picked_treatments(self.data) for x in one.sources}
        if any(rows.names.discrete):
            barred |= {one.name for one in self.times}
        return {
            term.start: term.name
            for term in rows.names.control_terms
            if term.stop - term.start == 1
            and term.start < rows.dense.shape[1]
            and term.name not in barred
        }

    # Whether a treatment is set for whole groups, which needs no residuals.

    @cached_property
    def has_ties(self) -> bool:
        """Whether some treatment or instrument repeats its values."""
        ordered = np.sort(self.rows.targets.T[1:].astype(np.float32))
        return bool((np.diff(ordered) == 0).mean(axis=1).max() > 0.1)

    @cached_property
    def _targets(self) -> Floats:
        """The outcome and the first and last treatments or instruments, scaled."""
        last = self.rows.targets.shape[1] - 1
        values = self.rows.targets.T[sorted({0, 1, min(2, last), last})].T
        values = values - values[0]
        values -= values.mean(axis=0)
        return values / np.where(values.any(axis=0), values.std(axis=0), np.inf)

    @cached_property
    def _chance_to_differ(self) -> Floats:
        """Per target, the chance that two rows differ in it."""
        ordered, n = np.sort(self._targets.T), self.rows.nobs
        runs = (np.diff(np.flatnonzero(np.r_[1, np.diff(x), 1])) for x in ordered)
        return np.array([1 - x @ x / n**2 for x in runs])

    def within_share(self, codes: Ints) -> Floats:
        """Give the share of each of `_targets`' variance that lies within some groups.

        It is NaN where too few rows share a group to tell.
        """
        counts, n = np.bincount(codes), len(codes)
        sums = np.array([np.bincount(codes, x) for x in self._targets.T])
        df = n - len(counts)
        left = (n - sums**2 @ (1 / counts)) / max(df, 1)
        return np.where(df * self._chance_to_differ >= _WITHIN_DF, left, np.nan)

    @cached_property
    def assigned_by(self) -> Ints | None:
        """The clusters within which a treatment is constant, if there are any."""
        ways = (pd.factorize(way.codes)[0] for way in self.rows.clusters)
        return next((x for x in ways if (self.within_share(x)[1:] < 1e-9).any()), None)

    # Whether the rows of a group share their residuals.

    @cached_property
    def _powers(self) -> Floats:
        return anova.powers(self.scores, self.rows.frequencies)

    def analyse(self, group: Group, across: Ints | None = None) -> Anova:
        """Analyse the sample; with `across`, only pairs from different clusters."""
        codes = self.codes(group)
        if across is not None:
            both, sums = sum_by(pair(codes, across), self.scores)
            return self._anova(codes, sum_by(both // 2**32, anova.powers(sums))[1])
        if group not in self._anovas:
            sums = sum_by(codes, self._powers)[1]
            self._anovas[group] = Anova(sums, self._nulls(codes))
        return self._anovas[group]

    def _analyse_all(self, groups: Sequence[Group]) -> list[Anova]:
        """Analyse groups, on all rows where the sample could miss a bias.

        A score of z on a share f of the rows allows a bias of about (z + 2) / (f √size)
        standard errors.
        """
        found = {group: self.analyse(group, self.assigned_by) for group in groups}
        if self._share < 1 and self.assigned_by is None:
            small = [
                group
                for group, x in found.items()
                if (max(x.score.max(), 0) + 2) ** 2 > x.size * self._share
            ]
            powers, keys = partial(_powers, *self._moments), partial(_keys, small)
            tables = sums_by(self.data.blocks, powers, keys) if small else []
            for group, (_, sums) in zip(small, tables, strict=True):
                found[group] = self._anova(self.codes(group), sums, share=1.0)
        return [found[group] for group in groups]

    def among_movers(self, group: Group) -> Floats:
        """Give the movers' evidence for a group, if an absorbed effect hides it."""
        effect = masking_effect(self.codes(group), self.rows)
        if effect is None or self.assigned_by is not None:
            return np.zeros(2)
        scores = partial(_scores, *self._moments)
        return movers_score(group, effect, self.data, scores)

    def sharing(self, groups: Sequence[Group]) -> list[Floats]:
        """Give each group's evidence that u and e are shared, by rows or by movers."""
        tables = zip(groups, self._analyse_all(groups), strict=True)
        return [np.maximum(x.score, self.among_movers(group)) for group, x in tables]

    def _parent(self, codes: Ints) -> Factor | None:
        """Find the finest absorbed effect whose levels are unions of some groups."""
        coarser = (f for f in self.effects if is_nested(codes, f.codes))
        return max(coarser, key=lambda f: len(f.levels), default=None)

    def _nulls(self, codes: Ints) -> Floats | float:
        """Give each group's `Anova.null`. An absorbed level's rows sum to zero."""
        if (parent := self._parent(codes)) is None:
            return 1.0
        outer, counts = parent.codes, self.rows.counts
        whole = np.bincount(outer, counts)[level_values(codes, outer)] / self._share
        return (whole - np.bincount(codes, counts)) / np.maximum(whole - 1, 1)

    def _anova(self, codes: Ints, sums: Floats, share: float | None = None) -> Anova:
        """Analyse `sums` that are not of the sample's rows, under their mean null."""
        parent = self._parent(codes)
        lost = (share or self._share) * len(parent.levels) if parent else 0
        if lost >= len(sums):
            return Anova(sums)
        return Anova(sums, (1 - lost / len(sums)) / (1 - lost / sums[:, 0].sum()))

    def roughness(self, number: Candidate) -> Floats:
        """Give the evidence that neighbouring values of a number are unrelated."""
        group = number.group
        order = np.argsort(level_values(self.codes(group), group.values(self.rows)))
        return anova.roughness(self.analyse(group).sums[order])

    def slopes(self, factor: Factor, columns: Ints) -> list[tuple[int, Anova]]:
        """Analyse the residuals times some controls, within a factor's levels."""
        if (key := (factor.name, columns.tobytes())) not in self._slopes:
            self._slopes[key] = list(self._promising_slopes(factor, columns))
        return self._slopes[key]

    def _promising_slopes(
        self, factor: Factor, columns: Ints
    ) -> Iterator[tuple[int, Anova]]:
        """Pass over the controls that show nothing in a plain F test."""
        codes, frequencies = pd.factorize(factor.codes)[0], self.rows.frequencies

        def sums(values: Floats) -> Floats:
            return sum_by(codes, values)[1]

        def times_counts(values: Floats) -> Floats:
            return values if frequencies is None else values * frequencies[:, None]

        counts, x = np.bincount(codes, frequencies), self.rows.dense[:, columns]
        x = np.subtract(x, x[0], order="C")
        x -= (sums(times_counts(x)) / counts[:, None])[codes]
        squares = sums(times_counts(x * x))
        varies = squares > 1e-18 * squares.max(axis=0) + 1e-300
        squares[~varies], df = np.inf, np.maximum(varies.sum(axis=0), 1)
        promising: Bools = np.zeros(len(columns), dtype=bool)
        for r in self.scores.T:
            statistic = (sums(x * r[:, None]) ** 2 / squares).sum(axis=0)
            promising |= statistic > df + 2 * np.sqrt(2 * df)
        plain = sums(self.scores * self.scores[:, :1] / self.rows.counts[:, None])
        for j in np.flatnonzero(promising & (df > 1)).tolist():
            scaled = x[:, j] * np.sqrt(counts / squares[:, j])[codes]
            powers = anova.powers(self.scores * scaled[:, None], frequencies)
            table = np.hstack([sums(powers), plain])[varies[:, j]]
            # Taking out a level's mean moves its rows' products by up to this much.
            yield int(columns[j]), SlopeAnova(table, 1 + 3 / counts.mean())

    def all_slopes(self, factor: Factor, columns: Ints) -> Floats:
        """Test all the controls' slopes by level together; z statistics for u and e."""
        codes, counts = pd.factorize(factor.codes)[0], self.rows.counts[:, None]
        x = self.rows.dense[:, columns]
        x = x - (sum_by(codes, x * counts)[1] / sum_by(codes, counts)[1])[codes]
        x /= np.linalg.norm(x, axis=0) + 1e-300
        # Correlated controls repeat each other's evidence.
        overlap, found = max(np.sum((x.T @ x) ** 2) / len(columns), 1.0), []
        for parts in (x * r[:, None] for r in self.scores.T):
            variances = sum_by(codes, parts**2 / counts)[1]
            varies = variances > 1e-12 * variances.max()
            squares = sum_by(codes, parts)[1] ** 2
            # Slopes that are already absorbed leave no score, and tell nothing.
            varies &= squares.sum(axis=0) > 0.05 * variances.sum(axis=0)
            each = squares[varies] / variances[varies]
            found.append(np.sum(each - 1) / np.sqrt(2 * max(len(each), 1) * overlap))
        return np.array(found)

    @cached_property
    def largest_error(self) -> float:
        """The standard error of e's slope on u, under the widest clustering."""
        tables = (self.analyse(one.group) for one in self._leading)
        widest = [x.clustered_variance for x in tables if x.n_groups >= MANY_CLUSTERS]
        return self._error(widest)

    @cached_property
    def clustered_error(self) -> float:
        """That error under the fit's own clusters, if it has any."""
        each = (sum_by(way.codes, self._powers)[1] for way in self.rows.clusters)
        return self._error([Anova(sums).clustered_variance for sums in each])

    def _error(self, variances: Sequence[float]) -> float:
        counts = self.rows.counts
        u, e = self.scores.T / counts
        variance = max([counts * u**2 @ e**2, *variances])
        return float(np.sqrt(variance) / max(counts @ u**2, 1e-300))

    # Which pairs of candidates are worth a test.

    def _promises(self, one: Candidate) -> bool:
        """Tell whether a candidate is worth crossing with others.

        Groups that share residuals leave a trace in any coarser groups, unless dummies
        or effects have fitted those.
        """
        variable = one.variable
        if not isinstance(variable.source, int) or one.name in self.rows.names.absorbed:
            return True
        if variable in self._promising:
            return True
        if self.analyse(one.group).score.max() > _PROMISING:
            self._promising.add(variable)
        return variable in self._promising

    @cached_property
    def _leading(self) -> list[Candidate]:
        """The candidates to cross: fixed effects, then by how they fix a treatment."""
        absorbed = self.rows.names.absorbed

        def evidence(one: Candidate) -> float:
            """Standardise the F ratio of the treatment that varies least within."""
            if not one.control or one.name in absorbed:
                return np.inf
            count, n = self.n_groups(one.group), self.rows.nobs
            shares = self.within_share(self.codes(one.group))[1:]
            left = np.nan_to_num(shares, nan=1.0).min()
            ratio = (n - (n - count) * left) / max(count - 1, 1) / max(left, 1e-9)
            return float((ratio - 1) * np.sqrt(count / 2 * (1 - count / n)))

        if not [one for one in self.candidates if self._promises(one)]:
            return []
        score = {
            one: evidence(one)
            for one in self.candidates
            if one.nominal and (not one.variable.part or one.name in absorbed)
        }
        ranked = sorted(score, key=lambda one: -score[one])
        return [one for one in ranked if score[one] > 3][:_PAIRED]

    def pairs(self) -> Iterator[tuple[Candidate, ...]]:
        """Yield the pairs of leading candidates, unless one lies within the other."""
        for both in combinations(self._leading, 2):
            if any(map(self._promises, both)):
                finest = max(self.n_groups(one.group) for one in both)
                if self.n_groups(crossed(both)) > finest:
                    yield both

    def singles_and_pairs(self) -> list[tuple[Candidate, ...]]:
        """List each candidate alone, and then the `pairs`."""
        return [*((one,) for one in self.candidates), *self.pairs()]

    def neighbours(self) -> Iterator[tuple[Candidate | None, Candidate, Group]]:
        """Yield short runs of each possible time: of all rows, and of each unit."""
        for time in (one for one in self.candidates if one.periods >= 2 * SHORT_RUN):
            run, leads = time.runs(SHORT_RUN), time in self._leading
            if time.periods > max(self.data.nobs**0.5, 60):
                yield None, time, Group((run,))
            for unit in self._leading[:2]:
                if unit == time or not (self._promises(unit) or self._promises(time)):
                    continue
                if leads or time.variable.zone or unit.name in self.rows.names.absorbed:
                    yield unit, time, Group((unit.variable, run))


def _weighted(block: Design) -> Floats:
    u, e, weights = block.columns[RESIDUALS].T
    return np.array([u * weights, e * weights])


def _mean_and_spread(rows: Design) -> tuple[Floats, Floats]:
    """Give the mean and standard deviation of one observation's weighted residuals."""
    each, shares = _weighted(rows) / rows.counts, rows.counts / rows.counts.sum()
    mean = each @ shares
    spread = np.sqrt((each - mean[:, None]) ** 2 @ shares)
    return mean, np.where(spread > 0, spread, np.inf)


def _scores(mean: Floats, spread: Floats, block: Design) -> Floats:
    """Standardise the weighted residuals. A row's are the sum over its frequency."""
    return (_weighted(block) - np.outer(mean, block.counts)).T / spread


def _powers(mean: Floats, spread: Floats, block: Design) -> Floats:
    powers = anova.powers(_scores(mean, spread, block), block.frequencies)
    return np.ascontiguousarray(powers)


def _keys(groups: Sequence[Group], block: Design) -> list[Ints]:
    """Code groups by the bits of their values, which all blocks agree on."""
    return [group.values(block).view(np.int64) for group in groups]
