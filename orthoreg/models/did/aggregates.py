"""Means of the cells' effects (Callaway and Sant'Anna 2021), and the pre-trend test.

Each is θ = Σ w(g, t)·ATT(g, t) over some cells, with weights by their treated rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.errors import OrthoregError
from orthoreg.inference.covariance import two_way, with_unknown
from orthoreg.inference.effects import Effects
from orthoreg.linalg import inverse
from orthoreg.models.did.clusters import UnitClusters
from orthoreg.models.did.cohorts import MAX_NUMBERS
from orthoreg.models.did.comparisons import Cells
from orthoreg.models.did.estimates import estimates
from orthoreg.models.did.nuisances import FirstStage
from orthoreg.models.did.score import Estimated
from orthoreg.models.did.sums import Backing, CountSums, InfluenceSums
from orthoreg.models.did.windows import Window, throughout

_DF_PER_LEAD = 6  # that the test of pre-trends asks for


class CellMeans(NamedTuple):
    """Some means of cells, as a linear map."""

    names: tuple[str, ...]
    keys: Ints  # such as the event time, in rising order
    matrix: sparse.csr_array  # (means, cells)


def means_by(by: str, cells: Cells, window: Window | None = None) -> CellMeans:
    """Average the cells of each event time, cohort or period, or all from adoption.

    With a `window`, they are those of the cohorts that are seen throughout it.
    """
    g, t, labels = cells.cohort, cells.period, cells.cohorts.labels
    n, clock, every = len(labels), cells.cohorts.clock, np.ones(len(g), dtype=bool)
    ways: dict[str, tuple[Ints, Bools, Callable[[int], str]]] = {
        "overall": (0 * g, t >= g, str),
        "event": (clock[t] - clock[g], every, str),
        "cohort": (g, t >= g, labels.__getitem__),
        "period": (t, t >= g, labels.__getitem__),
        "cell": (g * n + t, every, lambda k: f"{labels[k // n]}, {labels[k % n]}"),
    }
    keys, used, label = ways[by]
    used = used if window is None else used & throughout(cells, window)
    keys, matrix = _averaging(keys, used, cells.mass.sum(axis=1))
    return CellMeans(tuple(f"{by}[{label(key)}]" for key in keys), keys, matrix)


def _averaging(
    keys: np.ndarray, used: Bools, weights: Floats
) -> tuple[Ints, sparse.csr_array]:
    """Give the keys of the `used` values, and the map to each key's weighted mean."""
    found, rows = np.unique(keys[used], return_inverse=True)
    shares = weights[used] / np.bincount(rows, weights[used])[rows]
    shape = len(found), len(used)
    return found, sparse.csr_array((shares, (rows, np.flatnonzero(used))), shape)


class Aggregates:
    """Some kinds of means of one split's cells. Every comparison must be added."""

    def __init__(
        self,
        first: FirstStage,
        correction: str | None,
        kinds: Sequence[str],
        window: Window | None = None,
    ) -> None:
        self.first_stage, self.correction = first, correction
        self.means = {by: means_by(by, first.cells, window) for by in kinds}
        matrix = sparse.vstack([x.matrix for x in self.means.values()], "csc")
        self._biases: list[Floats] = []
        sums = CountSums if first.cohorts.rules.poisson else InfluenceSums
        self.ways = [
            sums(first.cells, clusters, matrix, correction)
            for clusters in UnitClusters.each_way(first.cohorts)
        ]

    def add(self, found: Estimated) -> None:
        """Take the next comparison."""
        self._biases.append(found.biases)
        for way in self.ways:
            way.add(found)

    def biases(self, matrix: sparse.csr_array) -> Floats:
        """Give how far the correction moved `values`, and the bias that may remain."""
        return (matrix @ (self.ways[0].means @ np.hstack(self._biases).T)).T

    def by(self, by: str, window: Window | None = None) -> Effects:
        """Give one kind of mean. One that is not at hand takes another pass."""
        if by in self.means and window is None:
            return self.map(self.rows(by), self.means[by].names)
        if by == "cell" and not self.holds_cells:
            raise OrthoregError(
                f"The covariance of {len(self.ways[0].att):,} cells is too large to "
                'form. Aggregate by "event", "cohort" or "period", or use longer '
                "periods."
            )
        again = Aggregates(self.first_stage, self.correction, [by], window)
        for found in estimates(self.first_stage):
            again.add(found)
        return again.by(by)

    @property
    def holds_cells(self) -> bool:
        """Whether there is room for the cells' sums by cluster, and covariance."""
        count, width = len(self.ways[0].att), len(self.ways[-1].clusters.copies)
        return count * (count + 4 * width) <= MAX_NUMBERS

    @property
    def leads(self) -> Ints:
        """The event times before any reaction that have an effect, by position."""
        early = self.means["event"].keys < -self.first_stage.cohorts.rules.anticipation
        return np.flatnonzero(early & np.isfinite(self.values(self.rows("event"))))

    def rows(self, by: str) -> sparse.csr_array:
        """Give the map that picks one kind out of the means."""
        kinds = np.repeat(list(self.means), [len(x.keys) for x in self.means.values()])
        return _averaging(np.arange(len(kinds)), kinds == by, np.ones(len(kinds)))[1]

    def values(self, matrix: sparse.csr_array) -> Floats:
        """Give ``matrix @ means``."""
        return matrix @ self.ways[0].values

    def map(self, matrix: sparse.csr_array, names: Sequence[str]) -> Effects:
        """Give `values` with their errors. Each row must be a weighted mean."""
        backings = [way.backing(matrix) for way in self.ways]
        pairs = zip(self.ways, backings, strict=True)
        covs = [way.cov(matrix, backing.borrowed) for way, backing in pairs]
        bias, values = self.biases(matrix)[1], self.values(matrix)
        cov = (covs[0] if len(covs) == 1 else two_way(*covs)) + np.outer(bias, bias)
        return Effects(
            tuple(names),
            values,
            with_unknown(cov, np.isnan(values)),
            np.min([backing.df for backing in backings], axis=0),
            min(way.clusters.copies.sum() for way in self.ways) - 1,
        )

    def backing(self, matrix: sparse.csr_array) -> Backing:
        """Say what each row of ``matrix @ means`` rests on, in the weakest way."""
        each = np.array([way.backing(matrix) for way in self.ways])
        return Backing(each[:, 0].min(0), each[:, 1].max(0), each[:, 2].min(0))


def pretrends(repeats: Sequence[Aggregates]) -> Effects | None:
    """Give the effects before adoption that are tested, if there are any with noise.

    Few clusters cannot estimate the covariance of many leads, so neighbouring ones are
    then averaged, in runs that have about as many treated clusters each.
    """
    first = repeats[0]
    if not len(leads := first.leads):
        return None
    rows = first.rows("event")[leads]
    size, _, df = first.backing(rows)
    df, runs = np.average(df, weights=size), np.arange(len(leads))
    if (most := max(df // _DF_PER_LEAD, 1)) < len(leads):
        runs = (size.cumsum() - size / 2) / size.sum() * most // 1
    runs, averages = _averaging(runs, size > 0, size)
    names = [f"leads {j}" for j in range(len(runs))]
    found = Effects.median([one.map(averages @ rows, names) for one in repeats])
    # An outcome without noise leaves leads that are rounding error.
    if not (found.std_err > 1e-10 * np.abs(first.ways[0].att).max()).any():
        return None
    return replace(found, df=np.full(len(names), df))


def hotelling(effects: Effects) -> tuple[float, int, float]:
    """Give Hotelling's test that the effects are zero, as F and its two freedoms."""
    precision, rank = inverse(effects.cov)
    wald, df = effects.params @ precision @ effects.params, effects.df.min()
    return float(wald * (df - rank + 1) / (df * rank)), rank, float(df - rank + 1)
