"""All that a stream remembers of its rows, once it has an estimate."""

from dataclasses import dataclass

import numpy as np

from orthoreg._typing import Floats
from orthoreg.streaming.batch import Batch
from orthoreg.streaming.clusters import ClusterSums
from orthoreg.streaming.learner import Learners
from orthoreg.streaming.monitor import Drift, Extremes
from orthoreg.streaming.sieve import Sieve


@dataclass(frozen=True)
class Totals:
    """Sums over the rows seen, with u = x − γ, s = u·ℓ′ and c = ℓ″."""

    hessian: Floats  # Σcuu′
    meat: Floats  # Σss′
    # A row's information on an effect is q = cu², with u net of the other treatments.
    information: Floats  # Σq and Σq²
    largest: Floats  # the largest q
    spread: Floats  # Σc, Σcx and Σcx², a column per treatment
    powers: Floats  # weighted, of u, of ℓ′, and of ℓ′ at the profile
    weight: float  # the sum of the rows' weights in the gradient
    neighbours: Floats | float  # see monitor.neighbour_sums
    by_cluster: tuple[ClusterSums, ...]  # for each way of clustering

    def plus(self, other: "Totals") -> "Totals":
        """Add other rows."""
        ours, theirs = vars(self), vars(other)
        summed = {name: ours[name] + theirs[name] for name in ours}
        summed["largest"] = np.maximum(self.largest, other.largest)
        ways = map(ClusterSums.plus, self.by_cluster, other.by_cluster)
        summed["by_cluster"] = tuple(ways)
        return Totals(**summed)

    @property
    def n_clusters(self) -> tuple[int, ...]:
        """The number of clusters in each way."""
        return tuple(len(way.hessians) for way in self.by_cluster)


@dataclass(frozen=True)
class State:
    """The estimate, nuisances and sums. Treatments and θ are in standard units."""

    center: Floats
    scale: Floats
    unit_weight: float  # the warm-up's mean weight
    variance_share: Floats  # of each treatment, that its modifiers leave unexplained
    theta: Floats
    nuisance: Sieve | Learners
    totals: Totals
    columns: Drift  # outcome, treatments, controls
    extremes: Extremes  # outcome, treatments
    scores: Drift
    trace: Floats  # rows seen, estimates, standard errors
    cap: float  # on the weight of a count
    warm_up: int
    grow_at: int
    # How many standard errors a user's learner moves the warm-up's estimate.
    learner_gap: float
    window: tuple[Batch, ...] = ()
    between_df: tuple[float, ...] = ()  # of the basis, for each way of clustering

    @property
    def nobs(self) -> int:
        """The number of rows seen."""
        return self.columns.nobs

    @property
    def params(self) -> Floats:
        """θ in the treatments' own units."""
        return self.theta / self.scale
