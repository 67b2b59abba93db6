"""Do the rows of a group share their residuals? A one-way analysis of variance.

With Sₖ a group's sum of the k-th powers of m residuals, the statistic is the sum over
groups of (S₁² − S₂) / m. That is a sum of products of different rows, so it has mean
zero whatever their variances, and a variance of 2 Σ (S₂² − S₄) / m². All it needs are
sums by group, which add across blocks. Its tail is that of a chi-square with the same
skewness (Hall 1983).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from orthoreg._typing import Floats

# The columns of `powers`. Those in pairs are for u, the treatment's residual, and e,
# the structural one.
_ROWS, _S1, _S2, _S4, _CROSS = 0, slice(1, 3), slice(3, 5), slice(5, 7), 7
LEVEL = 0.01  # the chance of a false alarm, in each family of tests
# In variances. One value that the learner misses must not make groups of thousands.
_LARGEST_TERM = 100.0
_ROUGH_ROWS = 3  # in a group, from which four groups can show their own variance
_OVERLAP = 2.31  # third differences are correlated, and so many count as one


def powers(residuals: Floats, counts: Floats | None = None) -> Floats:
    """Give what is summed of (n, 2) residuals, each the sum of `counts` alike rows."""
    u, e = np.array(residuals.T, order="C")
    rows = np.ones(len(u)) if counts is None else counts
    uu, ee = u * u / rows, e * e / rows
    return np.array(
        [rows, u, e, uu, ee, uu * uu / rows, ee * ee / rows, u * e / rows]
    ).T


class Hausman(NamedTuple):
    """How far absorbing would move an estimate. The groups are the errors' clusters."""

    gap: float
    error: float  # of the gap
    within: float  # the error of the estimate after absorbing

    @property
    def errors(self) -> float:
        """The gap in units of the latter."""
        return self.gap / (self.within + 1e-300)


@dataclass(frozen=True)
class Anova:
    """The analysis of u and of e, from each group's sums of their `powers`."""

    sums: Floats
    # The F ratio of independent rows, which absorbing changes; of all, or by group.
    null: Floats | float = 1.0

    @property
    def n_groups(self) -> int:
        """The number of groups."""
        return len(self.sums)

    @property
    def largest(self) -> float:
        """The rows of the largest group."""
        return float(self.sums[:, _ROWS].max())

    @cached_property
    def has_mass_point(self) -> bool:
        """Whether one group dwarfs the rest, as zero earnings do.

        It must have r > 3 times the rows of the next, and be an outlier. Among G sizes
        that are exponential, a ratio over r has the chance G·r·B(G, r).
        """
        rows, count = self.sums[:, _ROWS], self.n_groups
        ratio = self.largest / np.partition(rows, -2)[-2] if count > 1 else 1.0
        return bool(ratio > 3 and count * ratio * special.beta(count, ratio) < LEVEL)

    @cached_property
    def _rows(self) -> Floats:
        """Each group's rows. A mass point speaks for no others, so it has none."""
        rows = self.sums[:, _ROWS]
        return rows * (rows < self.largest) if self.has_mass_point else rows

    @cached_property
    def size(self) -> float:
        """The mean over rows of their group's size."""
        return float(self._rows @ self._rows / self._rows.sum())

    @property
    def effective_groups(self) -> float:
        """Kish's count of the groups."""
        rows = self.sums[:, _ROWS]
        return float(rows.sum() ** 2 / (rows @ rows))

    @property
    def informative_groups(self) -> float:
        """Kish's count of the groups, by their shares of u²."""
        squares = self.sums[:, _S2.start]
        return float(squares.sum() ** 2 / max(squares @ squares, 1e-300))

    @cached_property
    def _test(self) -> tuple[Floats, Floats]:
        """The normal scores and the intraclass correlations, of u and of e."""
        shared = self.sums[self._rows > 1]
        rows = shared[:, [_ROWS]]
        variance = self.sums[:, _S2].sum(axis=0) / self.sums[:, _ROWS].sum() + 1e-300
        own = shared[:, _S2] / rows / variance
        null = np.broadcast_to(self.null, self.n_groups)[self._rows > 1, None]
        terms = shared[:, _S1] ** 2 / rows / variance - null * own
        spread = np.maximum(own**2 - shared[:, _S4] / rows**2 / variance / variance, 0)
        total = spread.sum(axis=0) + 1e-9
        z = np.minimum(terms, _LARGEST_TERM).sum(axis=0) / np.sqrt(2 * total)
        df = np.maximum(total**3 / ((spread**1.5).sum(axis=0) + 1e-13) ** 2, 1.0)
        chi2 = np.maximum(df + z * np.sqrt(2 * df), 0.0)
        score = _normal_score(chi2 / df, df)
        return score, terms.sum(axis=0) / max(float((rows - 1).sum()), 1.0)

    @property
    def score(self) -> Floats:
        """The evidence that u and e are shared, as normal scores."""
        return self._test[0]

    @property
    def correlation(self) -> Floats:
        """The correlations of u and of e between two rows of a group."""
        return self._test[1]

    @property
    def design_effect(self) -> float:
        """The factor by which sharing both raises an estimate's variance (Moulton)."""
        return float(1 + (self.size - 1) * np.clip(self.correlation, 0, 1).prod())

    @property
    def clustered_variance(self) -> float:
        """The variance of the sum of u·e, with the groups as clusters."""
        return float(self.sums[:, _CROSS] @ self.sums[:, _CROSS])

    @property
    def _products(self) -> Floats:
        """Each group's sums of u² and of u·e."""
        return self.sums[:, [_S2.start, _CROSS]].T

    @cached_property
    def hausman(self) -> "Hausman":
        """The comparison of e's slopes on u, within the groups and overall."""
        rows, (u, e) = self.sums[:, _ROWS], self.sums[:, _S1].T
        squares, cross = self._products
        slopes, influence = [], []
        for uu, ue in (
            (squares - u * u / rows, cross - u * e / rows),
            (squares, cross),
        ):
            total = max(uu.sum(), 1e-12 * squares.sum(), 1e-300)
            slopes.append(ue.sum() / total)
            influence.append((ue - slopes[-1] * uu) / total)
        errors = np.linalg.norm([influence[0] - influence[1], influence[0]], axis=1)
        return Hausman(abs(slopes[0] - slopes[1]), *errors)


class SlopeAnova(Anova):
    """The analysis of u·x and e·x. Its last columns sum u² and u·e themselves."""

    @property
    def _products(self) -> Floats:
        return self.sums[:, -2:].T


def roughness(sums: Floats) -> Floats:
    """Give the evidence that the means of u and of e jump about, as normal scores.

    The groups come in the order of their values. Third differences of their means
    vanish for a smooth curve, and each counts for little, so a few steps do not tell.
    """
    rows, scores = sums[:, _ROWS], np.zeros(2)
    if len(large := sums[rows >= _ROUGH_ROWS]) >= 8:
        jumps, squares, df = _third_differences(large)
        t = np.sqrt(jumps / np.maximum(squares / df, 1e-12))
        z = np.minimum(-special.ndtri(special.stdtr(df, -t)), 3.0)
        scores = _normal_score((z**2).mean(axis=0), len(z) / _OVERLAP)
    if len(small := sums[(rows > 1) & (rows <= _ROUGH_ROWS)]) >= 8:
        # These cannot show their own variance. Heavy tails would upset a small F ratio.
        jumps, squares, df = (x.mean(axis=0) for x in _third_differences(small))
        ratio = jumps / np.maximum(squares / df, 1e-12)
        chance = special.fdtrc(len(small) / _OVERLAP, len(small) * df / 4, ratio)
        clear = np.where(ratio > 3, -special.ndtri(chance + 1e-300), 0.0)
        scores = np.maximum(scores, clear)
    return scores


def _third_differences(sums: Floats) -> tuple[Floats, Floats, Floats]:
    """Give for each four groups their scaled square, and the squares and df within."""

    def window(values: Floats, weights: tuple[int, ...] = (1, 1, 1, 1)) -> Floats:
        return sliding_window_view(values, 4, axis=0) @ np.array(weights)

    rows = sums[:, [_ROWS]]
    means, squares = sums[:, _S1] / rows, sums[:, _S2] - sums[:, _S1] ** 2 / rows
    jumps = window(means, (1, -3, 3, -1)) ** 2 / window(1 / rows, (1, 9, 9, 1))
    return jumps, window(squares), window(rows - 1)


def _normal_score(ratio: Any, df: Any) -> Any:
    """Turn a chi-square over its `df` into a normal score (Wilson and Hilferty)."""
    return (ratio ** (1 / 3) - 1 + 2 / (9 * df)) * np.sqrt(4.5 * df)


def critical_score(tests: int) -> float:
    """Give Bonferroni's bound for the largest normal score of some `tests`."""
    return float(-special.ndtri(LEVEL / max(tests, 1)))
