"""How controls that move together depart from each other.

Rivals' prices, or one outcome in several years, differ little. Yet it is often the gaps
that confound, and a curve in a gap shows in no function of any one control.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Block

_OWN = 0.25  # at most, the share of a control's variance that the others leave
_AMONG = 400  # controls
_GLANCE = 1500  # rows
_ROUNDING = 1e-8  # an eigenvalue
_ALIKE = 0.95  # a correlation


class Departures(NamedTuple):
    """Sums of some dense controls."""

    columns: Ints
    scale: Floats  # their standard deviations
    weights: Floats  # (departures, columns), of the standardised controls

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
        columns = columns[[_is_graded(x[:, j]) for j in columns]]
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

    @property
    def owners(self) -> Ints:
        """The control that has the largest part in each."""
        return self.columns[abs(self.weights).round(6).argmax(axis=1)]

    def sources(self, some: list[int]) -> Ints:
        """Give the controls that have a large part in any of `some` departures."""
        parts = abs(self.weights[some])
        return self.columns[(3 * parts > parts.max(axis=1, keepdims=True)).any(axis=0)]

    def take(self, some: Ints) -> "Departures":
        """Keep some of them."""
        return self._replace(weights=self.weights[some])

    def values(self, block: Block) -> Floats:
        """Give a row per departure, as it was before any absorbing."""
        x = block.dense if block.raw is None else block.raw
        return self.weights / self.scale @ x.T[self.columns]

    def alone(self, block: Block) -> Block:
        """Give the same rows with these for their only controls."""
        dense = self.values(replace(block, raw=None)).T
        raw = None if block.raw is None else self.values(block).T
        return replace(block, dense=dense, sparse=None, raw=raw)


def _correlations(x: Floats) -> tuple[Floats, Floats, Floats]:
    """Give those of some rows, the share that the others leave of each, and scales."""
    cov = np.cov(x)
    scale = np.sqrt(np.where(cov.diagonal() > 0, cov.diagonal(), np.inf))
    alike = cov / np.outer(scale, scale)
    np.fill_diagonal(alike, 1 + _ROUNDING)
    return alike, 1 / np.linalg.inv(alike).diagonal(), scale


def _is_graded(x: Floats) -> bool:
    return bool(((x.min() < x) & (x < x.max())).any())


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
