"""Let networks compete with the terms in the leading controls, and with a surface."""

from typing import NamedTuple

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.evidence import FIXED
from orthoreg.learners.network import Network
from orthoreg.learners.network_target import NetworkTarget
from orthoreg.learners.network_training import Trained, train
from orthoreg.learners.surface_search import FoundSurface, beyond_doubt
from orthoreg.learners.terms import TermFit, descending
from orthoreg.linalg import inverse

_LEADING, _HANDFUL = 10, 5  # controls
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
    fit: TermFit, surface: FoundSurface | None, detail: bool, equation: Floats | None
) -> FoundNetwork | None:
    """Give a network, if it beats the terms and any `surface` by more than it costs.

    None is trained unless the terms leave `detail`, or may stand in for a border. A
    treatment comes with its `equation`, the outcome and then all treatments. Those
    terms must then show in the outcome too, but less clearly.
    """
    ridge = fit.ridge
    if ridge.exact:
        return None
    columns = list(map(fit.table.basis.columns, fit.terms))
    holds = np.array([[j in x for x in columns] for j in range(fit.n_features)])
    plain = np.array([all((atom,) in fit.lines for atom in x) for x in fit.terms])
    # A border can slant only among controls that have more than two values.
    graded = [j for j in range(fit.n_columns) if fit.table.basis.splines[j]]
    joint = (holds[graded].sum(axis=0) > 1) & ~plain
    terms, rival = fit.raw(), max(surface.gain, 0.0) if surface else 0.0
    suspects = _suspects(fit, joint, surface)
    stake = _sizes(fit, terms, suspects[None])[0] + rival
    if equation is not None:
        if (shared := _in_outcome(fit, terms, suspects, equation)) > stake:
            return None
        stake = np.sqrt(stake * shared)
    # A logit's few surprising rows can pass for detail, and a network would fit them.
    if stake < _CHANCE and (ridge.logit or not detail):
        return None

    free, arms = ridge.group != FIXED, _varying_arms(fit, holds, terms)

    def in_place_of_terms(features: Ints) -> tuple[NetworkTarget, Bools]:
        own = ~np.delete(holds, np.r_[features, arms], axis=0).any(axis=0) & free
        return NetworkTarget.of(fit, features, arms, (ridge.coef * own) @ terms), own

    features = _leading(fit, holds, terms, surface)
    if np.isin(features, graded).sum() < 2:
        return None
    features = features[
        _needed(fit, holds[features], terms, *in_place_of_terms(features)[0].parts())
    ]
    if np.isin(features, graded).sum() < 2:
        return None
    target, own = in_place_of_terms(features)
    if not (best := next(others := train(target.examples, target.promising), None)):
        return None
    gain = target.gain(best)
    if gain is None or gain + ridge.cost[own & joint].sum() - rival <= _CLEAR:
        return None
    # Each puts the borders a little elsewhere, so together they span the true ones.
    layers, places, penalty, df = Trained.joined([best, *others])
    network = Network(
        np.r_[features, arms], target.centre, target.scale, layers, places
    )
    moved = target.left(layers)[1][: fit.n_given]
    return FoundNetwork(network, penalty * ridge.curvature.mean(), moved, df)


def _suspects(fit: TermFit, joint: Bools, surface: FoundSurface | None) -> Bools:
    """Mark the terms that may stand in for a border, however little they fit of it."""
    if len(fit.ridge.target) < _FEW:
        return fit.ridge.group != FIXED
    if surface or _has_long_tails(fit):
        return joint
    return joint & ~beyond_doubt(fit)  # many faint products converge slowly


def _varying_arms(fit: TermFit, holds: Bools, terms: Floats) -> Ints:
    """List the arms whose effect varies, in the terms or in the residuals' size.

    An arm tells on which side of an edge a row lies, so no other gets its own output.
    """
    ridge, arms = fit.ridge, np.arange(fit.n_controls, fit.n_features)
    members, sizes = fit.table.z[arms], abs(ridge.residual) / np.sqrt(ridge.curvature)
    parts = (members - members.mean(axis=1, keepdims=True)) * (sizes - sizes.mean())
    noisier = parts.sum(axis=1) ** 2 / (np.square(parts).sum(axis=1) + 1e-300)
    fitted = _sizes(fit, terms, holds[arms] & (ridge.group != FIXED))
    return arms[fitted + noisier > _CHANCE]


def _in_outcome(fit: TermFit, terms: Floats, some: Bools, equation: Floats) -> float:
    """Give the χ² that `some` terms have in the outcome, net of the treatments."""
    coef, gram = fit.ridge.beyond(equation)
    net = np.r_[1, -inverse(gram[1:, 1:])[0] @ gram[1:, 0]]
    noise = max(net @ gram @ net / terms.shape[1], 1e-300)
    return float(_squares(fit, terms, some[None] * (coef @ net))[0] / noise)


def _has_long_tails(fit: TermFit) -> bool:
    """Test the residuals' kurtosis, which rows on a border's wrong side would raise."""
    squares = fit.ridge.residual**2 / fit.ridge.curvature
    kurtosis = np.mean(squares**2) / np.mean(squares) ** 2 - 3
    return bool(kurtosis > 2 * np.sqrt(24 / len(squares)))


def _sizes(fit: TermFit, terms: Floats, sets: Bools) -> Floats:
    """Give the χ² of the sum of each of some `sets` of the terms."""
    return _squares(fit, terms, sets * fit.ridge.coef) / fit.ridge.noise


def _squares(fit: TermFit, terms: Floats, coef: Floats) -> Floats:
    """Give the weighted squares about its mean, of each row of `coef` times terms."""
    sums, weights = coef @ terms, fit.ridge.curvature
    sums -= np.average(sums, 1, weights)[:, None]
    return sums**2 @ weights


def _leading(
    fit: TermFit, holds: Bools, terms: Floats, surface: FoundSurface | None
) -> Ints:
    """Take the controls with most part in a surface, in curves, and then in lines."""
    bent = np.array([term not in fit.lines for term in fit.terms])
    sizes = _sizes(fit, terms, holds & bent) + 0.05 * _sizes(fit, terms, holds)
    if surface:
        reach = np.linalg.norm(surface.surface.scales, axis=0)
        some = surface.surface.features[reach > 0.3 * reach.max()]
        sizes[some[some < fit.n_columns]] += sizes.max()
    ranked = descending(sizes[: fit.n_columns])
    usable = (np.ptp(fit.table.z[ranked], axis=1) > 0) & ~np.isin(
        ranked, list(fit.table.barred)
    )
    return ranked[usable][:_LEADING]


def _needed(
    fit: TermFit, holds: Bools, terms: Floats, whole: Floats, bent: Floats
) -> Ints:
    """Rank the controls that a network needs. It would fit noise along any others.

    They have a `bent` part in rough networks, or in the terms. A faint border can pass
    for lines, so if only a handful have a clear part, the `whole` counts.
    """
    curved = [
        x not in fit.lines and max(x, default=(0,))[0] < fit.n_features
        for x in fit.terms
    ]
    known = _sizes(fit, terms, holds & curved) / (2 * np.sqrt(terms.shape[1]))
    needed = (bent := np.maximum(bent, known)) > _MATTERS
    if np.sum(needed | (whole > 1.5 * _MATTERS)) <= _HANDFUL:
        leading = descending(10 * whole)[:_HANDFUL]
        needed[leading] |= whole[leading] > _MATTERS
    ranked = descending(10 * bent)
    return ranked[needed[ranked]]
