"""Let networks compete with the terms in the leading controls, and with a surface."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.network import Network
from orthoreg.learners.network_indices import first_indices
from orthoreg.learners.network_target import NetworkTarget
from orthoreg.learners.network_training import Trained, train
from orthoreg.learners.surface_search import FoundSurface, beyond_doubt
from orthoreg.learners.term_parts import TermParts
from orthoreg.learners.terms import TermFit, descending
from orthoreg.linalg import inverse

_LEADING, _HANDFUL, _IN_INDICES = 10, 5, 40  # controls
_MATTERS = 0.55  # a control's χ², over the root of the rows' number
_FEW = 1500  # rows, in which the signs of a missed border are too faint to wait for
_CHANCE = 20.0  # the χ² that a search can fit to noise
_CLEAR = 10.0  # what a network must gain in χ², beyond its cost


class FoundNetwork(NamedTuple):
    """Networks, their functions' penalties, and how far they move the given slopes."""

    network: Network
    penalty: Floats
    moved: Floats
    df: float


def find_network(
    fit: TermFit,
    surface: FoundSurface | None,
    faint: float,
    detail: bool,
    equation: Floats | None,
    n_controls: int,
) -> FoundNetwork | None:
    """Give a network, if it beats the terms and any `surface` by more than it costs.

    The surface was fitted beside terms that gain a χ² of `faint`, which counts too.
    Networks are tried if the terms leave `detail`, or may stand in for a border; those
    in indices, also if the terms have found nothing. A treatment comes with its
    `equation`, the outcome and then all treatments. Those terms must then show in the
    outcome too, but less clearly. The fit's controls were picked among `n_controls`.
    """
    if fit.ridge.exact:
        return None
    parts = TermParts.of(fit)
    rival = faint + (max(surface.gain, 0.0) if surface else 0.0)
    suspects = _suspects(parts, surface)
    stake = parts.sizes(suspects[None])[0] + rival
    if equation is not None:
        if (shared := _in_outcome(parts, suspects, equation)) > stake:
            return None
        stake = np.sqrt(stake * shared)
    # A logit's few surprising rows can pass for detail, and a network would fit them.
    signs = stake >= _CHANCE or (detail and not fit.ridge.logit)
    # A bend along a direction that mixes many controls may show in no term at all.
    if not signs and (fit.ridge.logit or equation is not None or _has_curves(parts)):
        return None
    if not parts.can_slant(ranked := _ranked(parts, surface)):
        return None

    arms, found = _varying_arms(parts), list[_Winner]()
    if not fit.ridge.logit:
        found += _along_indices(parts, ranked, arms, rival, n_controls)
    if signs:
        found += _along_controls(parts, ranked[:_LEADING], arms, rival)
    if not found:
        return None
    _, target, each = max(found, key=lambda x: x.merit)
    # Each puts the borders a little elsewhere, so together they span the true ones.
    layers, places, penalty, df = Trained.joined(list(each))
    network = Network(target.features, target.centre, target.scale, layers, places)
    moved = target.left(layers)[1][: fit.n_given]
    return FoundNetwork(network, penalty * fit.ridge.curvature.mean(), moved, df)


class _Winner(NamedTuple):
    merit: float
    target: NetworkTarget
    networks: Iterator[Trained]  # all but the first are polished only if they are used


def _along_controls(
    parts: TermParts, leading: Ints, arms: Ints, rival: float
) -> list[_Winner]:
    """Try networks in those of the `leading` controls that act as more than lines."""
    if parts.can_slant(leading) and parts.can_slant(
        some := _needed(parts, leading, arms)
    ):
        return _winner(NetworkTarget.of(parts, some, arms), rival)
    return []


def _along_indices(
    parts: TermParts, ranked: Ints, arms: Ints, rival: float, n_controls: int
) -> list[_Winner]:
    """Try networks in indices of the first controls, if any indices promise a gain."""
    many = ranked[: min(_IN_INDICES, max(parts.nobs // 20, 2))]
    # A few indices could not also bear each control's own curve.
    mixed = parts.lines | (parts.holds.sum(axis=0) > 1)
    target = NetworkTarget.of(parts, many, arms, mixed)
    luck = math.log(math.comb(n_controls, len(many)))  # about the χ² of ranking first
    indices = first_indices(*target.first(), luck)
    return [] if indices is None else _winner(target, rival + luck, indices)


def _winner(
    target: NetworkTarget, rival: float, indices: Floats | None = None
) -> list[_Winner]:
    """Train networks, and give them if the best clearly gains more than a `rival`."""
    others = train(target.examples, target.promising, indices)
    if (best := next(others, None)) is None:
        return []
    if (gain := target.gain(best)) - rival <= _CLEAR:
        return []
    # What a network misses grows with its size too, and would widen the interval.
    return [_Winner(gain - best.df, target, chain([best], others))]


def _suspects(parts: TermParts, surface: FoundSurface | None) -> Bools:
    """Mark the terms that may stand in for a border, however little they fit of it."""
    if parts.nobs < _FEW:
        return parts.free
    if surface or _has_long_tails(parts.fit):
        return parts.joint
    return parts.joint & ~beyond_doubt(parts.fit)  # many faint products converge slowly


def _varying_arms(parts: TermParts) -> Ints:
    """List the arms whose effect varies, in the terms or in the residuals' size.

    An arm tells on which side of an edge a row lies, so no other gets its own output.
    """
    fit, ridge = parts.fit, parts.fit.ridge
    arms = np.arange(fit.n_controls, fit.n_features)
    members, sizes = fit.table.z[arms], abs(ridge.residual) / np.sqrt(ridge.curvature)
    both = (members - members.mean(axis=1, keepdims=True)) * (sizes - sizes.mean())
    noisier = both.sum(axis=1) ** 2 / (np.square(both).sum(axis=1) + 1e-300)
    return arms[parts.sizes(parts.holds[arms] & parts.free) + noisier > _CHANCE]


def _in_outcome(parts: TermParts, some: Bools, equation: Floats) -> float:
    """Give the χ² that `some` terms have in the outcome, net of the treatments."""
    coef, gram = parts.fit.ridge.beyond(equation)
    net = np.r_[1, -inverse(gram[1:, 1:])[0] @ gram[1:, 0]]
    noise = max(net @ gram @ net / parts.nobs, 1e-300)
    return float(parts.squares(some[None] * (coef @ net))[0] / noise)


def _has_curves(parts: TermParts) -> bool:
    """Tell whether the terms have found more beyond lines than chance would."""
    return bool(parts.sizes((parts.free & ~parts.lines)[None])[0] >= 2 * _CHANCE)


def _has_long_tails(fit: TermFit) -> bool:
    """Test the residuals' kurtosis, which rows on a border's wrong side would raise."""
    squares = fit.ridge.residual**2 / fit.ridge.curvature
    kurtosis = np.mean(squares**2) / np.mean(squares) ** 2 - 3
    return bool(kurtosis > 2 * np.sqrt(24 / len(squares)))


def _ranked(parts: TermParts, surface: FoundSurface | None) -> Ints:
    """Rank the controls by their part in a surface, in curves, and then in lines."""
    fit, holds = parts.fit, parts.holds
    sizes = parts.sizes(holds & ~parts.lines) + 0.05 * parts.sizes(holds)
    if surface:
        reach = np.linalg.norm(surface.surface.scales, axis=0)
        some = surface.surface.features[reach > 0.3 * reach.max()]
        sizes[some[some < fit.n_columns]] += sizes.max()
    ranked = descending(sizes[: fit.n_columns])
    varies = np.ptp(fit.table.z[ranked], axis=1) > 0
    return fit.alike(ranked[varies & ~np.isin(ranked, list(fit.table.barred))], sizes)


def _needed(parts: TermParts, leading: Ints, arms: Ints) -> Ints:
    """Rank the controls that a network needs. It would fit noise along any others.

    They have a bent part in rough networks, or in the terms. A faint border can pass
    for lines, so if only a handful have a clear part, the whole of it counts.
    """
    fit = parts.fit
    whole, bent = NetworkTarget.of(parts, leading, arms).parts()
    direct = [max(x, default=(0,))[0] < fit.n_features for x in fit.terms]
    known = parts.sizes(parts.holds[leading] & direct & ~parts.lines)
    needed = (bent := np.maximum(bent, known / (2 * np.sqrt(parts.nobs)))) > _MATTERS
    if np.sum(needed | (whole > 1.5 * _MATTERS)) <= _HANDFUL:
        first = descending(10 * whole)[:_HANDFUL]
        needed[first] |= whole[first] > _MATTERS
    ranked = descending(10 * bent)
    return leading[ranked[needed[ranked]]]
