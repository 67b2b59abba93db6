"""Means of the cells' effects (Callaway and Sant'Anna 2021), and the pre-trend test."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.errors import OrthoregError
from orthoreg.inference.covariance import two_way
from orthoreg.inference.effects import Effects
from orthoreg.linalg import inverse
from orthoreg.models.did.clusters import Clusters
from orthoreg.models.did.cohorts import MAX_NUMBERS
from orthoreg.models.did.comparisons import Cells
from orthoreg.models.did.estimates import Estimated, estimates
from orthoreg.models.did.nuisances import FirstStage
from orthoreg.models.did.sums import ClusterSums, Support

_DF_PER_LEAD = 6  # that the test of pre-trends asks for


class Means(NamedTuple):
    """Some means of cells, as a linear map."""

    names: tuple[str, ...]
    keys: Ints  # such as the event time, in rising order
    matrix: sparse.csr_array  # (means, cells)


def means_by(by: str, cells: Cells) -> Means:
    """Average the cells of each event time, cohort or period, by their treated rows."""
    g, t, labels = cells.cohort, cells.period, cells.cohorts.labels
    n, clock, every = len(labels), cells.cohorts.clock, np.ones(len(g), dtype=bool)
    ways: dict[str, tuple[Ints, np.ndarray, Callable[[int], str]]] = {
        "event": (clock[t] - clock[g], every, str),
        "cohort": (g, t >= g, labels.__getitem__),
        "period": (t, t >= g, labels.__getitem__),
        "cell": (g * n + t, every, lambda x: f"{labels[x // n]}, {labels[x % n]}"),
    }
    keys, used, label = ways[by]
    keys, rows = np.unique(keys[used], return_inverse=True)
    matrix = _averaging(
        rows, np.flatnonzero(used), cells.mass.sum(axis=1)[used], len(g)
    )
    return Means(tuple(f"{by}[{label(key)}]" for key in keys), keys, matrix)


def _averaging(rows: Ints, columns: Ints, weights: Floats, n: int) -> sparse.csr_array:
    """Give the map of `n` values whose `rows` are weighted means of some `columns`."""
    shares = weights / np.bincount(rows, weights)[rows]
    return sparse.csr_array((shares, (rows, columns)), (rows.max() + 1, n))


@dataclass(frozen=True)
class CellEffects:
    """One split's cells, with the sums that give the errors of some means of them."""

    att: Floats
    ways: list[ClusterSums]  # see `Clusters.each_way`

    @classmethod
    def of(
        cls,
        cells: Cells,
        each: Iterable[Estimated],
        means: sparse.csr_array,
        correction: str | None,
    ) -> "CellEffects":
        """Go once through the comparisons' estimates, and keep none of them."""
        clusters, att = Clusters.each_way(cells.cohorts), []
        ways = [ClusterSums(cells, way, means, correction) for way in clusters]
        for found in each:
            att.append(found.score.att)
            for way in ways:
                way.add(found.comparison, way.clusters.arms(found, correction))
        return cls(np.concatenate(att), ways)

    def values(self, matrix: sparse.csr_array) -> Floats:
        """Give ``matrix @ means``."""
        return matrix @ (self.ways[0].means @ self.att)

    def support(self, matrix: sparse.csr_array) -> Support:
        """Say what each row of ``matrix @ means`` rests on, in the weaker way."""
        count, borrowed, df = zip(
            *(x.support(matrix) for x in self.ways[:2]), strict=True
        )
        return Support(np.min(count, 0), np.max(borrowed, 0), np.min(df, 0))

    def effects(self, matrix: sparse.csr_array, names: Sequence[str]) -> Effects:
        """Give `values` with their errors. They must be means that share no cell."""
        supports = [way.support(matrix) for way in self.ways]
        covs = [
            way.cov(matrix, self.att, support.borrowed)
            for way, support in zip(self.ways, supports, strict=True)
        ]
        return Effects(
            tuple(names),
            self.values(matrix),
            covs[0] if len(covs) == 1 else two_way(*covs),
            np.min([support.df for support in supports[:2]], axis=0),
            min(way.clusters.copies.sum() for way in self.ways) - 1,
        )


@dataclass(frozen=True)
class Aggregates:
    """One split's aggregates. Each covariance is formed when it is asked for."""

    first_stage: FirstStage
    correction: str | None  # "CR2" or "CR3"
    means: dict[str, Means]  # by event, cohort and period, as stacked in `sums`
    sums: CellEffects

    @classmethod
    def of(
        cls, first: FirstStage, each: Iterable[Estimated], correction: str | None
    ) -> "Aggregates":
        """Sum the estimates of a first stage's comparisons."""
        means = {by: means_by(by, first.cells) for by in ("event", "cohort", "period")}
        matrix = sparse.csr_array(sparse.vstack([x.matrix for x in means.values()]))
        sums = CellEffects.of(first.cells, each, matrix, correction)
        return cls(first, correction, means, sums)

    def by(self, by: str) -> Effects:
        """Give the effects by event, cohort, period or cell."""
        if by != "cell":
            return self.sums.effects(self._rows(by), self.means[by].names)
        cells = self.first_stage.cells
        count = len(cells.period)
        if not self.holds_cells:
            raise OrthoregError(
                f"The covariance of {count:,} cells is too large to form. Aggregate by "
                '"event", "cohort" or "period", or use longer periods.'
            )
        # The sums hold no single cell, so the comparisons are gone through again.
        names, _, matrix = means_by(by, cells)
        sums = CellEffects.of(
            cells, estimates(self.first_stage), matrix, self.correction
        )
        return sums.effects(sparse.csr_array(sparse.identity(count)), names)

    @property
    def holds_cells(self) -> bool:
        """Whether there is room for the cells' influence by cluster, and covariance."""
        count, width = len(self.sums.att), len(self.sums.ways[-1].clusters.copies)
        return count * (count + width) <= MAX_NUMBERS

    @property
    def overall(self) -> sparse.csr_array:
        """The map to the mean effect over all treated rows."""
        cells = self.first_stage.cells
        mass = cells.mass.sum(axis=1) * (cells.period >= cells.cohort)
        mass = np.bincount(cells.cohort, mass)[cells.estimated]
        return sparse.csr_array(mass[None] / mass.sum()) @ self._rows("cohort")

    def leads(self) -> tuple[sparse.csr_array, float] | None:
        """Give the map to the effects that should be zero, and their freedom.

        Few clusters cannot estimate the covariance of many leads, so neighbouring ones
        are then averaged, in runs that have about as many treated clusters each.
        """
        if not len(leads := np.flatnonzero(self.means["event"].keys < 0)):
            return None
        rows = self._rows("event")[leads]
        size, _, df = self.sums.support(rows)
        df, runs = np.average(df, weights=size), np.arange(len(leads))
        if (most := max(df // _DF_PER_LEAD, 1)) < len(leads):
            middle = (size.cumsum() - size / 2) / size.sum()
            runs = np.unique(middle * most // 1, return_inverse=True)[1]
        return _averaging(runs, np.arange(len(leads)), size, len(leads)) @ rows, df

    def _rows(self, by: str) -> sparse.csr_array:
        """Give the map that picks one kind of mean out of `sums`."""
        kinds = np.repeat(list(self.means), [len(x.keys) for x in self.means.values()])
        at = np.flatnonzero(kinds == by)
        return _averaging(np.arange(len(at)), at, np.ones(len(at)), len(kinds))


def pretrends(repeats: Sequence[Aggregates]) -> Effects | None:
    """Give the effects before adoption that are tested, if there are any with noise."""
    if (leads := repeats[0].leads()) is None:
        return None
    matrix, df = leads
    names = [f"leads {j}" for j in range(matrix.shape[0])]
    found = Effects.median([one.sums.effects(matrix, names) for one in repeats])
    # An outcome without noise leaves leads that are rounding error.
    if not (found.std_err > 1e-10 * np.abs(repeats[0].sums.att).max()).any():
        return None
    return replace(found, df=np.full(len(names), df))


def hotelling(effects: Effects) -> tuple[float, int, float]:
    """Give Hotelling's test that the effects are zero, as F and its two freedoms."""
    precision, rank = inverse(effects.cov)
    wald, df = effects.params @ precision @ effects.params, effects.df.min()
    return float(wald * (df - rank + 1) / (df * rank)), rank, float(df - rank + 1)
