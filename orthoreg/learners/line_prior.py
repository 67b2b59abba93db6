"""How large each control's slope may be, and what too few rows leave of the lines.

The lasso misses lines that are faint one by one, however much they add up to. Their sum
still shows in the residuals, and the prior spreads it over all of them.
"""

from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.learners.covariances import FoldCovariances, regress
from orthoreg.learners.span import COSTLIEST
from orthoreg.linalg import inverse_root

_FLAT = 1e6  # a prior's variance, over the noise's
_LEAST_SQUARES = 0.8  # lines for each row, up to which it tells the noise
_MOST_READ = 2200  # lines, whose correlations are held at once
_MOST_EXPLAINED = 0.9
_CHANCE = 1.5  # standard errors


class LinePrior(NamedTuple):
    """The fields of a `LineSpan` that say how far to balance."""

    variances: Floats
    costliest: float
    reach: float
    unfitted: float


class _Faint(NamedTuple):
    """What some lines hold beside others."""

    share: Floats  # of the variance that those others leave, by target
    error: float
    spread: float  # the sum of the lines' own variances, net of the others


def line_prior(
    whole: FoldCovariances, found: Floats, groups: Ints, rows: float
) -> LinePrior:
    """Judge the variance of each standardised slope, over the noise's.

    The lasso has `found` such squares, (targets, lines); the largest counts. The
    `groups` of lines each get one more variance, beside the groups before them. The
    first group is the controls themselves. Lines in none are always fitted.
    """
    t, p = found.shape
    prior, varies = found.max(axis=0), whole.scale[0, :p] > 0
    prior[np.setdiff1d(np.arange(p), groups)] = _FLAT
    given = np.flatnonzero(varies & (rows * prior > 2 * np.log(p + 1)))
    each = []
    for group in groups:
        new = np.setdiff1d(group[varies[group]], given)
        each.append(_faint(whole, given, new, t, rows))
        given = np.union1d(given, new)
    clear = _shared((each[0].share - _CHANCE * each[0].error).clip(0, _MOST_EXPLAINED))
    # Least squares on m lines raises the variance by the factor n / (n − m).
    costliest = COSTLIEST / (1 - clear)
    reach = min(rows * (1 - 1 / costliest) / max(varies[groups[0]].sum(), 1), 1.0)
    for group, (share, error, spread) in zip(groups, each, strict=True):
        # A sum that is too small to show can still bias an effect.
        share = share.clip(0, _MOST_EXPLAINED)
        most = np.minimum(share + error, (1 + share) / 2)
        # Where the rows cannot reach all lines, to try costs much and gains little.
        prior[group] += reach**2 * _shared(most / (1 - most)) / spread
    return LinePrior(prior.clip(max=_FLAT), costliest, reach, (1 - reach) * clear)


def _shared(sizes: Floats) -> float:
    """Give the most that the outcome, which is first, can share with another target."""
    others = sizes[1:] if len(sizes) > 1 else sizes
    return float(np.sqrt(sizes[0] * others.max()))


def _faint(
    whole: FoldCovariances, given: Ints, new: Ints, t: int, rows: float
) -> _Faint:
    """Estimate what the `new` lines explain, beside the `given` ones."""
    both, left = np.union1d(given, new), rows - 1 - len(given)
    if not len(new) or len(given) > _LEAST_SQUARES * rows:
        return _Faint(np.zeros(t), 0.0, 1.0)
    if len(both) > _MOST_READ:
        return _Faint(np.zeros(t), np.sqrt(2 * len(new)) / left, len(new))
    columns = np.r_[both, whole.mean.shape[1] - t + np.arange(t)]
    matrix, known = whole.correlation(0, columns), np.isin(columns, given)
    partial = matrix[np.ix_(~known, ~known)]
    if known.any():
        half = inverse_root(matrix[np.ix_(known, known)]).T @ matrix[known][:, ~known]
        partial -= half.T @ half
    lines, before = partial[:-t, :-t], np.maximum(partial.diagonal()[-t:], 1e-12)
    spread = max(float(lines.trace()), 1e-9)
    if len(both) <= _LEAST_SQUARES * rows:  # the adjusted R²
        after, coef = regress(whole, both, t)
        added = max(int(coef.any(axis=0).sum()) - len(given), 1)
        share = 1 - after.diagonal() / before * left / (left - added)
        return _Faint(share, np.sqrt(2 * added / left / (left - added)), spread)
    # Residuals that are made of the lines go with them more than noise does, as far as
    # the rows' inner products differ (Haseman and Elston 1972).
    excess = left * np.sum(partial[:-t, -t:] ** 2, axis=0) / before / spread - 1
    unlike = max(left * np.vdot(lines, lines) / spread**2 - 1, 1e-9)
    return _Faint(excess / unlike, np.sqrt(2 / (left * unlike)), spread)
