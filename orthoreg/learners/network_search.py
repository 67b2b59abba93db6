"""Let a network compete with the terms in the leading controls, and with a surface."""

from typing import NamedTuple

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.evidence import FIXED, WILD
from orthoreg.learners.network import Network, Pass, inputs
from orthoreg.learners.network_training import Examples, train
from orthoreg.learners.surface_search import FoundSurface, beyond_doubt, fair_order
from orthoreg.learners.terms import TermFit, descending

_FEATURES = 8
_MATTERS = 12.0  # the χ² of a control's terms
_FEW = 1500  # rows, in which the signs of a missed border are too faint to wait for
_STAKE = 6.0  # terms that miss a border leave up to about a sixth of what they fit
_PER_DF, _CLEAR = 1.5, 10.0  # what a network must gain in χ²


class FoundNetwork(NamedTuple):
    """A network, its functions' penalties, and how far it moves the given slopes."""

    network: Network
    penalty: Floats
    moved: Floats
    df: float


def find_network(
    fit: TermFit, surface: FoundSurface | None, enough: float, detail: bool
) -> FoundNetwork | None:
    """Give a network, if it beats the terms and any `surface` by more than it costs.

    None is trained unless the terms leave `detail`, or may have missed `enough` χ².
    """
    ridge, few = fit.ridge, len(fit.ridge.target) < _FEW
    if ridge.exact:
        return None
    columns = list(map(fit.table.basis.columns, fit.terms))
    holds = np.array([[j in x for x in columns] for j in range(fit.n_features)])
    plain = np.array([all((atom,) in fit.lines for atom in x) for x in fit.terms])
    # A border can slant only among controls that have more than two values.
    graded = [j for j in range(fit.n_columns) if fit.table.basis.splines[j]]
    joint = (holds[graded].sum(axis=0) > 1) & ~plain
    terms, rival = fit.raw(), max(surface.gain, 0.0) if surface else 0.0
    if few:
        suspects = ridge.group != FIXED
    elif surface or _has_long_tails(fit):
        suspects = joint
    else:  # many faint products are a series that converges slowly
        suspects = joint & ~beyond_doubt(fit)
    stake = _sizes(fit, terms, suspects[None])[0] + rival
    # A logit's few surprising rows can pass for detail, and a network would fit them.
    if stake < _STAKE * enough and (ridge.logit or not detail):
        return None
    features = _leading(fit, holds, terms, surface)
    if np.isin(features, graded).sum() < 2:
        return None
    own = ~np.delete(holds, features, axis=0).any(axis=0) & (ridge.group != FIXED)
    found, gains = _in_place_of(fit, features, (ridge.coef * own) @ terms)
    # Less its standard error, a gain cannot come from a few wild rows.
    gain = gains.sum() - np.linalg.norm(gains) + ridge.cost[own & joint].sum() - rival
    return found if gains.sum() > 0 and gain > _PER_DF * found.df + _CLEAR else None


def _has_long_tails(fit: TermFit) -> bool:
    """Test the residuals' kurtosis, which rows on a border's wrong side would raise."""
    squares = fit.ridge.residual**2 / fit.ridge.curvature
    kurtosis = np.mean(squares**2) / np.mean(squares) ** 2 - 3
    return bool(kurtosis > 2 * np.sqrt(24 / len(squares)))


def _sizes(fit: TermFit, terms: Floats, sets: Bools) -> Floats:
    """Give the χ² of the sum of each of some `sets` of the terms."""
    ridge = fit.ridge
    sums = (sets * ridge.coef) @ terms
    sums -= np.average(sums, 1, ridge.curvature)[:, None]
    return sums**2 @ ridge.curvature / ridge.noise


def _leading(
    fit: TermFit, holds: Bools, terms: Floats, surface: FoundSurface | None
) -> Ints:
    """Rank the controls that matter, by their part in curves and products above all."""
    bent = np.array([term not in fit.lines for term in fit.terms])
    curves, sizes = (_sizes(fit, terms, x) for x in (holds & bent, holds))
    matters = sizes > _MATTERS
    if surface:
        reach = np.linalg.norm(surface.surface.scales, axis=0)
        some = surface.surface.features[reach > 0.3 * reach.max()]
        matters[some[some < fit.n_columns]] = True
    matters[fit.n_columns :] = matters[list(fit.table.barred)] = False
    ranked = descending(curves + 0.05 * sizes)
    return ranked[matters[ranked]][:_FEATURES]


def _in_place_of(
    fit: TermFit, features: Ints, fitted: Floats
) -> tuple[FoundNetwork, Floats]:
    """Train a network to replace a `fitted` part. Also give each row's gain in χ².

    The slopes of the treatments and the arms are fitted again beside it, since they
    have taken up some of what the terms missed.
    """
    ridge, table, weights = fit.ridge, fit.table, fit.ridge.curvature
    root, unit = np.sqrt(weights), weights.mean()
    wild = WILD * np.abs(ridge.residual / root).mean() / root
    target = fitted + ridge.residual / weights
    target = target.clip(fitted.min() - wild, fitted.max() + wild)
    before = root * (target - fitted)
    target -= np.average(target, weights=weights)
    size = np.sqrt(np.average(target**2, weights=weights))

    z = table.basis.coordinates(features, table.z)
    centre, scale = z.mean(axis=1), z.std(axis=1)
    x = inputs((z - centre[:, None]) / scale[:, None])
    beside, shared = ridge.values[ridge.group == FIXED] * root, fit.shared(features)
    parts = x, target / size, root / np.sqrt(unit), beside, shared
    layers, places, penalty, df = train(Examples.of(*parts, fair_order(z, target)))

    after = root * (target - size * Pass(layers, x).output[0, 0])
    moved = np.linalg.lstsq(beside.T, after, rcond=None)[0]
    after -= moved @ beside
    network = Network(features, centre, scale, layers, places)
    found = FoundNetwork(network, penalty * unit, moved[: fit.n_given], df)
    return found, (before**2 - after**2) / (shared * np.mean(before**2 + after**2) / 2)
