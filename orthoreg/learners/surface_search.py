"""Choose a surface's features, scales and centres, beside the terms that were found.

Each feature has a scale of its own (automatic relevance determination; Neal 1996), and
one more dimension runs along a direction. They maximise the marginal likelihood.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.spatial import distance

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.basis import LINE
from orthoreg.learners.evidence import WILD
from orthoreg.learners.neighbours import Neighbours
from orthoreg.learners.surface import Surface, matern, with_jitter
from orthoreg.learners.surface_evidence import SurfaceEvidence, scales_of
from orthoreg.learners.terms import TermFit, descending
from orthoreg.linalg import cholesky

_FEATURES = 10
_ROWS, _CENTRES, _STEPS = 2000, 96, 14  # with which the scales are chosen
_BEYOND_DOUBT = 25.0  # a squared t statistic
_CLEAR, _HINT = 5.0, 0.5  # a gain in χ² that is asked, and the least that leads to it
_ALIKE = 2.5  # a t statistic
_GAP = 0.2  # the variance beyond the centres, in the noise's over √n


class Budget(NamedTuple):
    """How much a target's fit, and its surface above all, may cost."""

    centres: int  # at most
    bar: float  # the gain in χ² at the first scales, for which others are tried
    least: float = 0.0  # the share of the lines' error, below which no fit need go
    networks: bool = False  # whether all detail is sought, for a corrected estimate
    # For a treatment or an instrument: the searched rows' outcome, then treatments.
    equation: Floats | None = None


class FoundSurface(NamedTuple):
    """A surface, its variance over the noise's, and the terms' penalties beside it."""

    surface: Surface
    variance: float
    penalty: Floats
    gain: float  # in χ², on its first centres
    shared: float  # so many rows tell as much of it as an independent one


def find_surface(
    fit: TermFit, nobs: int, budget: Budget, enough: float
) -> tuple[FoundSurface | None, bool]:
    """Give a surface for `nobs` rows, if the terms lack nearly `enough` χ² of one.

    Also tell whether the terms leave detail, which a few centres may not show.
    """
    ridge, table = fit.ridge, fit.table
    products = np.array(
        [len(x) > 1 or len(table.basis.parts(x)) > 1 for x in fit.terms]
    )
    curves = np.array([len(x) == 1 and x[0][1] != LINE for x in fit.terms]) & ~products
    features, first = _first_scales(fit, products | curves)
    if not len(features) or ridge.exact:
        return None, False
    x = table.basis.coordinates(features, table.z)
    x /= (spread := x.std(axis=1))[:, None]
    order, shared = fair_order(x, ridge.target), fit.shared(features)
    detail = budget.networks and _has_detail(fit, first, x, order[:_ROWS])

    # Products that are not beyond doubt may be standing in for the surface, and as they
    # were fitted to these very rows they would hide it. So they are left out.
    own = np.arange(len(fit.terms)) >= fit.n_given
    kept = own & (~products | beyond_doubt(fit))
    # The scales are those of the features as they are, so fixed effects are put back.
    terms = fit.raw()
    root, left = np.sqrt(ridge.curvature), ridge.residual / np.sqrt(ridge.curvature)
    wild = np.inf if ridge.logit else WILD * np.abs(left).mean()
    target = left.clip(-wild, wild) / root + (ridge.coef * own) @ terms

    def evidence(rows: Ints | slice, some: Bools) -> SurfaceEvidence:
        weighted = root[rows] * target[rows], terms[:, rows][some] * root[rows]
        prior = ridge.penalty[some], curves[some]
        count = len(root[rows]) / (1 + (shared - 1) * len(root[rows]) / len(root))
        return SurfaceEvidence(x[:, rows], root[rows], *weighted, *prior, count)

    every, starts = evidence(slice(None), kept), _starts(first, x, target, root)
    tried = [every.gain(start, order[: _CENTRES // 2]) for start in starts]
    gain, variance = tried[at := int(np.argmax(np.array(tried)[:, 0].round(3)))]
    if gain < budget.bar:
        return None, detail
    # In few rows those products can hide all of it, and next to nothing is asked.
    # A curve along a bent index was fitted twice over, and hides it in many rows too.
    linked = [table.basis.parts(x) != {atom[0] for atom in x} for x in fit.terms]
    beside, least = (
        evidence(slice(None), own & (ridge.alone | ~np.array(linked))),
        min(enough / 3 - 5, 8),
    )
    gains = (beside.gain(start, order[:_CENTRES])[0] for start in starts)
    if least > _CLEAR and not detail and all(gain < _HINT for gain in gains):
        return None, detail
    start = np.r_[np.log(variance), 0.0, starts[at]]
    best = _minimise(evidence(order[:_ROWS], kept), start)
    if every.gain(best[2:], order[:_CENTRES])[0] < len(features):  # as by chance
        return None, detail
    gain = beside.gain(best[2:], order[:_CENTRES])[0]
    if gain < least and not detail:
        return None, detail
    # The more that shows at this coarse scale, and the more rows, the finer it is made.
    most = _CENTRES * (2 + max(gain, 0) / 10) * max(len(target) / 4000, 1) ** 0.5
    variance, scales = float(np.exp(best[0])), scales_of(best[2:])
    points = _blurred(scales @ x[:, order[: min(round(most), budget.centres)]])
    centres = points[:, _enough_centres(points, _GAP / (variance * np.sqrt(nobs)))]
    # A product that holds any other control is no stand-in.
    others = set(range(fit.n_columns)).difference(features.tolist())
    kept |= [not others.isdisjoint(atom[0] for atom in x) for x in fit.terms]
    raised = np.where(kept, np.exp(max(best[1], 0) * curves), 100.0)
    surface = Surface(features, scales / spread, centres)
    penalty = (ridge.penalty * raised)[own]
    return FoundSurface(surface, variance, penalty, gain, shared), detail


def _has_detail(fit: TermFit, scales: Floats, x: Floats, rows: Ints) -> bool:
    """Test whether some rows' residuals follow their neighbours', in all or an arm."""
    points, ridge = (scales[:, None] * x)[descending(100 * scales)[:4]], fit.ridge
    arms = fit.table.z[fit.n_controls : fit.n_features, rows] > 0
    each = [rows[own] for own in (*arms, ~arms.any(axis=0)) if own.any() > own.all()]
    return any(
        Neighbours.of(points[:, own]).likeness(
            ridge.residual[own], ridge.curvature[own]
        )
        > _ALIKE
        for own in (rows, *each)
    )


def beyond_doubt(fit: TermFit) -> Bools:
    """Mark the terms that have a penalty of their own, and are plainly needed."""
    return fit.ridge.alone & (fit.ridge.strength > _BEYOND_DOUBT)


def _first_scales(fit: TermFit, bent: Bools) -> tuple[Ints, Floats]:
    """Pick the leading features, and scale them by their part in the `bent` terms."""
    ridge, table = fit.ridge, fit.table
    holds = np.zeros((len(table.z), len(fit.terms)), dtype=bool)
    for i, term in enumerate(fit.terms):
        holds[list(table.basis.parts(term)), i] = True
    parts = np.array([holds & bent, holds]) * ridge.coef / np.sqrt(ridge.shared)
    sizes = (parts @ ridge.gram * parts).sum(axis=2) / ridge.noise  # in χ²
    shares = sizes / (sizes + 15 + 0.03 * sizes.max(axis=1, keepdims=True))
    shares = shares[0] + 0.05 * shares[1] + 0.002
    varies = np.ptp(table.z, axis=1) > 0
    # Earlier predictions would vary with the folds. An arm tells on which side of an
    # edge a row lies, so the surface would take the confounding there for an effect.
    varies[fit.n_columns : fit.n_features] = False
    varies[[fit.n_features + i for i, *_ in table.basis.bends]] = False
    usable = [
        j for j in descending(100 * shares) if varies[j] and j not in table.barred
    ]
    features = np.sort(fit.alike(np.array(usable[:_FEATURES], dtype=int), shares))
    shares = shares[features]
    # The more features matter, the less detail can be seen in each.
    return features, 1.3 * np.sqrt(shares) / max(1, shares.sum()) ** 0.7


def _starts(scales: Floats, x: Floats, target: Floats, root: Floats) -> list[Floats]:
    """List a broad surface, a fine one, and one along the direction of a linear fit."""
    centred = (x - np.average(x, 1, root**2)[:, None]) * root
    gram = centred @ centred.T + np.eye(len(x))
    direction = np.linalg.solve(gram, centred @ (root * target))
    direction /= max(np.std(direction @ x), 1e-12)
    sizes = (1, 0.3), (2.5, 0.1), (0.5, 1.5)
    return [np.r_[np.log(a * scales), b * direction] for a, b in sizes]


def _minimise(evidence: SurfaceEvidence, start: Floats) -> Floats:
    """Take a few steps from `start`, under a weak prior that is centred on it."""

    def loss(logs: Floats) -> tuple[float, Floats]:
        gap = logs - start
        value, gradient = evidence.loss(start + gap.clip(-6, 6), _CENTRES)
        return value + gap @ gap / 6, gradient + gap / 3

    options = {"maxfun": _STEPS, "maxiter": _STEPS, "ftol": 3e-5}
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options)
    return start + (found.x - start).clip(-6, 6)


def fair_order(x: Floats, target: Floats) -> Ints:
    """Order the rows so that the first ones are a fair sample, however they came."""
    along = np.sqrt(np.arange(len(x)) + np.pi) @ x
    ranked = np.lexsort((target, along.round(9)))
    return ranked[np.argsort(np.arange(len(ranked)) * (np.sqrt(5) - 1) / 2 % 1)]


def _blurred(points: Floats) -> Floats:
    """Round points about as coarsely as they are spaced. A saved fit holds no rows."""
    gaps = distance.squareform(distance.pdist(points.T))
    step = 0.7 * np.median(np.where(gaps > 1e-9, gaps, gaps.max() + 1e-9).min(axis=0))
    return (np.floor(points / step + 0.4987) + 0.0013) * step


def _enough_centres(points: Floats, gap: float) -> Ints:
    """Take centres in turn, until they leave a point no more variance than `gap`.

    Those that the earlier ones all but span are passed over.
    """
    left = cholesky(with_jitter(matern(points, points)[0])).diagonal() ** 2
    ahead = np.convolve(left, np.ones(_CENTRES) / _CENTRES)[_CENTRES - 1 :]
    count = max(int(np.count_nonzero(ahead > gap)), _CENTRES)
    return np.flatnonzero(left[:count] > min(gap / 2, 1e-3) + 1e-6)
