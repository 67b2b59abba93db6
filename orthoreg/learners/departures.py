"""How controls depart from others that move with them, or from their fixed effects.

Rivals' prices, or one outcome in several years, differ little. Yet it is often the gaps
that confound, and a curve in a gap shows in no function of any one control. The same
holds for a score's distance from its school's mean.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.sparse import csgraph

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Block

_OWN = 0.25  # at most, the share of a control's variance that the others leave
_WITHIN = 0.8  # and the same, for what fixed effects leave
_AMONG = 400  # controls
_GLANCE = 1500  # rows
_ROUNDING = 1e-8  # an eigenvalue
_ALIKE = 0.95  # a correlation


class Departures(NamedTuple):
    """Sums of some dense controls."""

    columns: Ints
    scale: Floats  # their standard deviations
    weights: Floats  # (departures, columns), of the standardised controls
    # The last columns are set against their fixed effects: as a ratio, or a difference.
    ratios: tuple[bool, ...] = ()

    @classmethod
    def of(cls, block: Block, leading: Ints) -> "Departures | None":
        """Find those of the controls that the others all but fix.

        If there are too many controls to tell, only the `leading` ones are tried.
        """
        x = block.dense if block.raw is None else block.raw
        most, columns = min(_AMONG, block.nobs // 2), np.arange(x.shape[1])
        if len(columns) > most:
            columns = np.sort(leading[leading < len(columns)][:most])
        glance = x[:: block.nobs // _GLANCE + 1].T[columns]  # most data need no more
        if len(columns) < 2 or _correlations(glance)[1].min() > 1.5 * _OWN:
            return None
        columns = columns[[inner_share(x[:, j]) > 0 for j in columns]]
        if len(columns) < 2:
            return None
        alike, own, scale = _correlations(x.T[columns])
        some = np.flatnonzero(own < _OWN)
        if len(some) < 2:
            return None
        columns, alike = columns[some], alike[np.ix_(some, some)]
        weights = np.vstack([_gaps(alike, scale[some]), _whitened(alike)])
        weights = weights[_distinct(weights @ alike @ weights.T)]
        return cls(columns, scale[some], weights) if len(weights) else None

    @classmethod
    def from_effects(cls, block: Block, leading: Ints) -> "Departures | None":
        """Find those of the `leading` controls that differ much by absorbed level."""
        if block.raw is None or not len(leading):
            return None
        # Less its effects, a mostly two-valued control would only name the levels.
        columns = np.sort(leading)
        columns = columns[[inner_share(block.raw[:, j]) > 0.5 for j in columns]]
        within, whole = (x.T[columns].var(axis=1) for x in (block.dense, block.raw))
        some = (within > _ROUNDING * whole) & (within < _WITHIN * whole)
        # Nor does one that is mostly constant within them depart from anything.
        some &= np.median(block.dense.T[columns] ** 2, axis=1) > _ROUNDING * within
        positive = some & (block.raw.T[columns].min(axis=1) >= 0)
        ratios = (False,) * int(some.sum()) + (True,) * int(positive.sum())
        columns, count = np.r_[columns[some], columns[positive]], len(ratios)
        return cls(columns, np.ones(count), np.eye(count), ratios) if count else None

    def followed_by(self, other: "Departures") -> "Departures":
        """Join them. Only the `other` ones may be from fixed effects."""
        columns, scale = (
            np.r_[self.columns, other.columns],
            np.r_[self.scale, other.scale],
        )
        weights = linalg.block_diag(self.weights, other.weights)
        return Departures(columns, scale, weights, other.ratios)

    @property
    def owners(self) -> Ints:
        """The control that has the largest part in each."""
        return self.columns[abs(self.weights).round(6).argmax(axis=1)]

    def sources(self, some: list[int]) -> Ints:
        """Give the controls that have a large part in any of `some` departures."""
        parts = abs(self.weights[some])
        return self.columns[(3 * parts > parts.max(axis=1, keepdims=True)).any(axis=0)]

    def take(self, some: Ints) -> "Departures":
        """Keep some of them. Those from fixed effects keep a column each."""
        if self.ratios:
            ratios = tuple(self.ratios[j] for j in some)
            return Departures(
                self.columns[some], self.scale[some], np.eye(len(some)), ratios
            )
        return self._replace(weights=self.weights[some])

    def values(self, block: Block) -> Floats:
        """Give a row per departure."""
        x = (block.dense if block.raw is None else block.raw).T[self.columns]
        for i, ratio in enumerate(self.ratios, len(x) - len(self.ratios)):
            within = block.dense[:, self.columns[i]]
            # Over the sum of the control and its effects, a ratio stays within bounds.
            x[i] = within / (abs(x[i]) + abs(x[i] - within) + 1e-300 if ratio else 1)
        return self.weights / self.scale @ x

    def alone(self, block: Block) -> Block:
        """Give the same rows with these for their only controls."""
        raw = None if block.raw is None else self.values(block).T
        dense = self.values(block if self.ratios else replace(block, raw=None)).T
        return replace(block, dense=dense, sparse=None, raw=raw)


def _correlations(x: Floats) -> tuple[Floats, Floats, Floats]:
    """Give those of some rows, the share that the others leave of each, and scales."""
    cov = np.cov(x)
    scale = np.sqrt(np.where(cov.diagonal() > 0, cov.diagonal(), np.inf))
    alike = cov / np.outer(scale, scale)
    np.fill_diagonal(alike, 1 + _ROUNDING)
    return alike, 1 / np.linalg.inv(alike).diagonal(), scale


def inner_share(x: Floats) -> float:
    """Give the share of some values that lie strictly between their extremes."""
    return float(np.mean((x.min() < x) & (x < x.max())))


def _gaps(alike: Floats, scale: Floats) -> Floats:
    """Give the differences along a tree of the closest pairs, as from year to year.

    Two whose scales differ by less than they do themselves share a unit. People act on
    their plain difference, and one of standard scores would blur its cutoff.
    """
    apart = np.triu(2 - abs(alike), 1) * (alike**2 > 1 - _OWN)
    first, second = csgraph.minimum_spanning_tree(apart).nonzero()
    r, each = alike[first, second, None], np.eye(len(alike))
    ratio = (scale[second] / scale[first])[:, None]
    ratio[np.log(ratio) ** 2 > 2 * (1 - abs(r))] = 1.0
    gaps = (each[first] - np.sign(r) * ratio * each[second]) * (1 - abs(r) > _ROUNDING)
    return gaps / np.sqrt((1 + ratio**2 - 2 * ratio * abs(r)).clip(_ROUNDING))


def _whitened(alike: Floats) -> Floats:
    """Give the symmetric whitening of correlations, less what the controls share."""
    values, vectors = np.linalg.eigh(alike)
    sizes = np.where(values > 2 * _ROUNDING, (1 - values).clip(0), 0.0)
    return vectors * sizes / np.sqrt(values.clip(_ROUNDING)) @ vectors.T


def _distinct(cov: Floats) -> Ints:
    """List the variables that vary, but for any that repeats an earlier one."""
    variances = cov.diagonal()
    repeats = np.triu(cov**2 > _ALIKE**2 * np.outer(variances, variances), 1)
    varies = variances > _OWN**2
    return np.flatnonzero(varies & ~repeats[varies].any(axis=0))
