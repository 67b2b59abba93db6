"""The best grid of cuts in a few features, by optimal partitioning (Fisher 1958).

Once a curve stands in for several steps, no one step gains much beside it. So the
steps are sought all together, in the curve's place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.learners.basis import first_argmax
from orthoreg.learners.search_rows import SortedFeature

# What it costs in χ² to fit a cell's mean, and to place a cut.
_PER_CELL, PER_CUT = 4.0, 7.0
_PLACES, _MOST_CUTS, _MOST_CELLS = 96, 11, 64


class Grid(NamedTuple):
    """Each feature's cuts, and the χ² that the cells' means leave, with their cost."""

    cuts: list[Floats]
    loss: float


def best_grid(
    features: Sequence[SortedFeature], values: Floats, weights: Floats
) -> Grid:
    """Cut each feature in turn, given the cuts of the others.

    The `weights` are the inverse variances of the `values`.
    """
    places = [one.quantiles(_PLACES * (1 + (len(features) == 1))) for one in features]
    bins = [one.bins(some) for one, some in zip(features, places, strict=True)]
    # At first the others are cut evenly, so that a pattern with no margins shows.
    count = 6 if len(features) < 3 else 4
    cuts = [np.unique(np.arange(1, count) * len(some) // count) for some in places]
    gain, k = 0.0, len(features)
    for j in [*range(k), *range(k - 1)]:
        cells, n_cells = np.zeros(len(values), dtype=int), 1
        for i in set(range(k)) - {j}:
            parts = cuts[i].searchsorted(np.arange(len(places[i]) + 1))
            cells += n_cells * parts[bins[i]]
            n_cells *= len(cuts[i]) + 1
        cells += n_cells * bins[j]
        size = n_cells * (len(places[j]) + 1)
        sums, totals = (
            np.bincount(cells, x, size).reshape(-1, n_cells)
            for x in (weights * values, weights)
        )
        cuts[j], gain = _partition(sums, totals)
    others = PER_CUT * (sum(map(len, cuts)) - len(cuts[j]))
    found = [
        x.cuts[some[at]] for x, some, at in zip(features, places, cuts, strict=True)
    ]
    return Grid(found, float(weights @ values**2 - gain + others))


def _partition(sums: Floats, totals: Floats) -> tuple[Ints, float]:
    """Cut ordered bins into runs, given their (bins, cells) sums and weights.

    Gives the bins that a cut follows, and the χ² that the runs gain, less their cost.
    """
    n_bins, n_cells = sums.shape
    gains = np.zeros((n_bins + 1, n_bins + 1))  # of the run from one end to another
    for total, weight in (
        np.pad([sums.T, totals.T], [(0, 0), (0, 0), (1, 0)])
        .cumsum(axis=2)
        .swapaxes(0, 1)
    ):
        gains += (total - total[:, None]) ** 2 / (abs(weight - weight[:, None]) + 1e-6)
    gains -= _PER_CELL * n_cells + PER_CUT
    gains[np.tri(n_bins + 1, dtype=bool)] = -np.inf
    best = [gains[0] + PER_CUT]  # by the number of cuts, and the last run's end
    while len(best) <= min(_MOST_CUTS, _MOST_CELLS // n_cells - 1, n_bins - 1):
        more = (best[-1][:, None] + gains).max(axis=0)
        if len(best) > 1 and more[-1] < best[-1][-1] < best[-2][-1]:
            break
        best.append(more)
    count = first_argmax(np.array([one[-1] for one in best]))
    ends = [n_bins]
    for earlier in reversed(best[:count]):
        ends.append(first_argmax(earlier + gains[:, ends[-1]]))
    return np.array(ends[:0:-1], dtype=int) - 1, float(best[count][-1])
