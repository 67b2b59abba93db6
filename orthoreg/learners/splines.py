"""Additive splines with a few interactions, each smoothed as the evidence asks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, special
from scipy.interpolate import CubicSpline, PPoly

from orthoreg._typing import Floats, Ints
from orthoreg.saved import record

_CHUNK = 10_000
_PAIRS_PER_ROUND = 8


@record("curve")
@dataclass(frozen=True)
class Curve:
    """One control's basis: a line, then natural splines from smooth to rough."""

    column: int
    mean: float
    scale: float
    spline: tuple[Floats, Floats] | None  # the pieces' coefficients, and the knots
    sizes: Floats  # the basis functions' prior sizes

    def basis(self, features: Floats) -> Floats:
        """Evaluate the functions, which have unit variance and go on as lines."""
        z = (features[:, self.column] - self.mean) / self.scale
        if self.spline is None:
            return z[:, None]
        spline = PPoly.construct_fast(*self.spline)
        inside = np.clip(z, spline.x[0], spline.x[-1])
        values, beyond = spline(inside), np.flatnonzero(z != inside)
        # A slope fitted to the last few rows is not to be trusted far.
        reach = np.clip((z - inside)[beyond, None], -1.0, 1.0)
        values[beyond] += reach * spline(inside[beyond], 1)
        return np.column_stack([z, values])


def _curve(features: Floats, column: int, n_knots: int) -> Curve:
    x = features[:, column]
    mean, scale = float(x.mean()), float(x.std())
    z = (x - mean) / scale
    some = np.sort(z)[np.linspace(0, len(z) - 1, min(len(z), 2000)).astype(int)]
    # Knots follow the rows, and reach into the tails, where errors are largest.
    reach = -special.ndtri(1 / len(some))
    shares = special.ndtr(np.linspace(-reach, reach, n_knots))
    shares = (shares + np.linspace(0, 1, n_knots)) / 2
    shares = np.r_[0, 0.008, shares[1:-1], 0.992, 1]
    knots = some[np.round(shares * (len(some) - 1)).astype(int)]
    knots = knots[np.r_[True, np.diff(knots) > 1e-3]]
    if len(knots) < 3:
        return Curve(column, mean, scale, None, np.ones(1))
    # The prior is independent changes of slope at the knots.
    spacing = np.sqrt(knots[2:] - knots[:-2])
    bends = np.maximum(knots[:, None] - knots[1:-1], 0) * spacing
    values = CubicSpline(knots, bends, bc_type="natural")(
        np.clip(some, *knots[[0, -1]])
    )
    line = np.column_stack([np.ones(len(some)), some])
    trend = np.linalg.lstsq(line, values, rcond=None)[0]
    _, sizes, turn = np.linalg.svd(values - line @ trend, full_matrices=False)
    keep = sizes > 1e-6 * sizes[0]
    at_knots = (bends - trend[0] - knots[:, None] * trend[1]) @ turn[keep].T
    spline = CubicSpline(
        knots, at_knots * np.sqrt(len(some)) / sizes[keep], bc_type="natural"
    )
    prior = np.r_[1.0, sizes[keep] / sizes[0]]
    return Curve(column, mean, scale, (spline.c, spline.x), prior)


@record("splines")
@dataclass(frozen=True)
class Splines:
    """Curves, products of their first three functions, and coefficients."""

    curves: tuple[Curve, ...]
    pairs: tuple[tuple[int, int], ...]
    coef: Floats

    def pieces(self, features: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield the basis, for one run of rows after another."""
        for start in range(0, len(features), _CHUNK):
            rows = slice(start, start + _CHUNK)
            bases = [curve.basis(features[rows]) for curve in self.curves]
            size = len(features[rows])
            products = [
                (bases[a][:, :3, None] * bases[b][:, None, :3]).reshape(size, -1)
                for a, b in self.pairs
            ]
            yield rows, np.hstack([np.ones((size, 1)), *bases, *products])

    def prior(self) -> tuple[Ints, Floats]:
        """Give each basis column's group and its prior size within the group."""
        blocks = [curve.sizes for curve in self.curves]
        blocks += [
            np.outer(np.sqrt(blocks[a][:3]), np.sqrt(blocks[b][:3])).ravel()
            for a, b in self.pairs
        ]
        # A line or a plain product is a group apart from the curvature beside it.
        groups = [2 * i + 1 + (np.arange(len(b)) > 0) for i, b in enumerate(blocks)]
        group = np.unique(np.concatenate([[0], *groups]), return_inverse=True)[1]
        return group, np.concatenate([[1.0], *blocks])

    def predict(self, features: Floats) -> Floats:
        """Predict the target."""
        return np.concatenate([basis @ self.coef for _, basis in self.pieces(features)])


def fit_splines(
    features: Floats, target: Floats, weights: Floats, inner: Ints
) -> tuple[Splines, Floats]:
    """Fit a standardised target; also give its predictions out of `inner` folds."""
    varies = features.std(axis=0) > 1e-14 * np.abs(features).max(axis=0)
    n_knots = int(np.clip(len(target) ** (1 / 3), 3, 20))
    curves = tuple(_curve(features, int(j), n_knots) for j in np.flatnonzero(varies))
    model = Splines(curves, (), np.empty(0))
    for rounds_left in (2, 1, 0):
        model, predicted = _fit(model, features, target, weights, inner)
        residual = weights * (target - predicted)
        if not rounds_left or not (
            pairs := _promising_pairs(model, features, residual)
        ):
            break
        model = replace(model, pairs=model.pairs + pairs)
    return model, predicted


def _fit(
    model: Splines, features: Floats, target: Floats, weights: Floats, inner: Ints
) -> tuple[Splines, Floats]:
    group, sizes = model.prior()
    k, width = int(inner.max()) + 1, len(group)
    grams, crosses = np.zeros((k, width, width)), np.zeros((k, width))
    pieces = list(model.pieces(features)) if len(target) <= _CHUNK else None
    for rows, basis in pieces or model.pieces(features):
        root = np.sqrt(weights[rows])
        for fold in range(k):
            mine = inner[rows] == fold
            z = basis[mine] * root[mine, None] * sizes
            grams[fold] += z.T @ z
            crosses[fold] += (target[rows] * root)[mine] @ z
    gram, cross = grams.sum(axis=0), crosses.sum(axis=0)
    penalty = np.diag(_penalties(gram, cross, weights @ target**2, len(target), group))
    held = np.linalg.solve(gram - grams + penalty, (cross - crosses)[..., None])[..., 0]
    predicted = np.empty(len(target))
    for rows, basis in pieces or model.pieces(features):
        predicted[rows] = np.einsum("ij,ij->i", basis, (held * sizes)[inner[rows]])
    return replace(
        model, coef=np.linalg.solve(gram + penalty, cross) * sizes
    ), predicted


def _penalties(
    gram: Floats, cross: Floats, total: float, nobs: int, group: Ints
) -> Floats:
    """Choose a ridge for each group of columns by MacKay's evidence updates."""
    penalty = np.ones(group.max() + 1)
    for _ in range(10):
        factor = linalg.cholesky(gram + np.diag(penalty[group]), lower=True)
        root = linalg.lapack.dtrtri(factor, lower=1)[0]
        coef = root.T @ (root @ cross)
        used = np.bincount(group, 1 - penalty[group] * (root**2).sum(axis=0))
        error = max(total - 2 * coef @ cross + coef @ gram @ coef, 1e-12 * total)
        noise = error / max(nobs - used.sum(), 1.0)
        penalty = noise * used / np.maximum(np.bincount(group, coef**2), 1e-30)
        penalty = np.clip(penalty, 1e-11 * gram.diagonal().max(), 1e4 * nobs)
    return penalty[group]


def _promising_pairs(
    model: Splines, features: Floats, residual: Floats
) -> tuple[tuple[int, int], ...]:
    """Find the pairs whose products explain more of the residual than chance does."""
    step, m = max(len(residual) // 20_000, 1), len(model.curves)
    if m < 2:
        return ()
    features, residual = features[::step], residual[::step]
    z: Floats = np.zeros((len(residual), m, 3))
    for i, curve in enumerate(model.curves):
        basis = curve.basis(features)[:, :3]
        z[:, i, : basis.shape[1]] = basis
    z = z.reshape(len(residual), -1)
    spread = np.maximum((z**2).T @ z**2 * np.mean(residual**2), 1e-12)
    score = ((z.T @ (z * residual[:, None])) ** 2 / spread).reshape(m, 3, m, 3)
    # A score that assumes a constant variance mistakes outliers for interactions.
    robust = np.maximum((z**2).T @ (z * residual[:, None]) ** 2, 1e-12)
    score *= np.minimum(spread / robust, 1.0).reshape(m, 3, m, 3)
    chance = np.minimum(
        special.chdtrc(1, score[:, 0, :, 0]), special.chdtrc(9, score.sum(axis=(1, 3)))
    )
    found = sorted(
        (chance[a, b], a, b)
        for a in range(m)
        for b in range(a)
        if chance[a, b] < 0.2 / m**2 and (a, b) not in model.pairs
    )
    return tuple((a, b) for _, a, b in found[:_PAIRS_PER_ROUND])
