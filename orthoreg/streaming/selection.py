"""Choose a basis of bounded size from a sample of rows.

Candidates are ranked by how well they predict the treatments. A confounder must predict
them, and a choice that ignores the outcome cannot overfit it.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg

from orthoreg._typing import Floats, Ints
from orthoreg.streaming.basis import PRODUCTS, Basis, linear_basis

_SAMPLE = 8192
_CANDIDATES = 3  # waves drawn for each one kept
_SHARP = 1e-5  # the width of a jump, in standard deviations


def choose_basis(
    controls: Floats, treatment: Floats, nobs: int, rng: np.random.Generator
) -> Basis:
    """Choose features from these rows, for a stream that has had `nobs` rows."""
    basis = linear_basis(controls)
    if not len(basis.linear):
        return basis
    if len(controls) > _SAMPLE:
        rows = rng.permutation(len(controls))[:_SAMPLE]
        controls, treatment = controls[rows], treatment[rows]
    growth = min(nobs / 4096, 4096) ** (1 / 6)
    room = min(nobs // 10, round(360 * growth))
    knots = max(round(10 * growth), 6)
    curved = _strongest(basis, controls, treatment, max(3 * room // (5 * knots), 1))
    basis = _with_steps(basis, controls, curved, knots)
    room = min(room - len(basis.knots), round(120 * growth))
    if room > 0 and len(curved) > 1:
        basis = _with_products(basis, controls, treatment, room // 2)
        room -= basis.products.shape[1]
        basis = _with_waves(basis, controls, treatment, room, growth, rng)
    return _with_jumps(basis, controls, treatment, round(6 * growth))


def _strongest(basis: Basis, controls: Floats, treatment: Floats, count: int) -> Ints:
    """Give the `count` numeric controls, and dummies, that best predict treatments."""
    z = basis.standardise(controls, basis.linear)
    dummy = ((z == 0) | (z == 1)).all(axis=1)
    if max(dummy.sum(), (~dummy).sum()) <= count:
        return basis.linear
    strength = _relevance(z.clip(-10, 10), treatment)
    rest = _unexplained(basis.expand(controls), treatment)
    z = np.clip(z, -3, 3).astype(np.float32)
    for shape in (np.square(z), np.sin(2 * z), np.cos(2 * z)):
        strength += _relevance(shape, rest)
    # Add each control's strongest interaction, less the largest expected by chance.
    for column in _unit(rest).T:
        evidence = ((z * column) @ z.T) ** 2 / (z**2 @ z.T**2 / len(rest) + 1e-12)
        strength += (evidence.max(axis=1) - 4 * np.log(len(z))).clip(0) / len(rest)
    order = _ranked(strength)
    kept = [order[dummy[order] == kind][:count] for kind in (False, True)]
    return basis.linear[np.sort(np.concatenate(kept))]


def _with_steps(basis: Basis, controls: Floats, curved: Ints, count: int) -> Basis:
    # Quantiles at Chebyshev's points put more knots in the tails than equal shares.
    shares = (1 - np.cos(np.pi * (np.arange(count) + 0.5) / count)) / 2
    stepped: list[int] = []
    knots: list[float] = []
    widths: list[float] = []
    for position, z in enumerate(basis.standardise(controls, curved)):
        values = np.unique(z)
        if len(values) <= 2:
            continue
        if len(values) <= 3 * count:  # sharp steps give each value its own mean
            at, width = (values[1:] + values[:-1]) / 2, np.diff(values) / 4
        else:
            at = np.quantile(values, shares)
            width = 1.5 * np.gradient(at)
        stepped += [position] * len(at)
        knots += list(at)
        widths += list(np.maximum(width, 1e-6))
    basis = replace(
        basis,
        curved=curved,
        stepped=np.array(stepped, dtype=int),
        knots=np.array(knots, dtype=np.float32),
        widths=np.array(widths, dtype=np.float32),
        frequencies=np.zeros((0, len(curved)), dtype=np.float32),
    )
    fourth = (basis.curves(controls)[0] ** 2) ** 2
    member = np.arange(len(curved))[:, None] == basis.stepped
    member &= fourth.mean(axis=1, keepdims=True) > 6
    warp = np.hstack([np.diag(~member.any(axis=1)), member]).astype(np.float32)
    spread = (warp @ np.vstack(basis.curves(controls))).std(axis=1)
    return replace(basis, warp=warp / np.maximum(spread, 0.5)[:, None])


def _with_products(
    basis: Basis, controls: Floats, treatment: Floats, count: int
) -> Basis:
    """Add every pair that there is room for, and the triples that clearly matter."""
    z = basis.curves(controls)[0]
    first, second = np.triu_indices(len(z), 1)
    if len(first) > count:
        rest = _unexplained(basis.expand(controls), treatment)
        strength = [_relevance(z[j] * z[j + 1 :], rest) for j in range(len(z) - 1)]
        kept = _ranked(np.concatenate(strength))[:count]
        first, second = first[kept], second[kept]
    pairs = np.array([first, second, np.full(len(first), -1)])

    rest = _unexplained(replace(basis, products=pairs).expand(controls), treatment)
    rest = _unit(rest)
    evidence = np.zeros((len(z),) * 3)  # squared z statistics
    for j in range(len(z)):
        size = (z * z[j]) ** 2 @ (z**2).T / len(rest) + 1e-12
        for column in rest.T:
            found = ((z * (z[j] * column)) @ z.T) ** 2 / size
            evidence[j] = np.maximum(evidence[j], found)
    triples = np.array(np.nonzero(evidence > 12))
    i, j, k = triples
    triples = triples[:, (i <= j) & (j <= k) & (i < k)]
    triples = triples[:, _ranked(evidence[tuple(triples)].round(1))[: count // 3]]
    return replace(basis, products=np.hstack([pairs, triples]))


def _with_waves(
    basis: Basis,
    controls: Floats,
    treatment: Floats,
    count: int,
    growth: float,
    rng: np.random.Generator,
) -> Basis:
    """Draw candidates, mostly in controls that interact, and keep the best."""
    v = basis.warp @ np.vstack(basis.curves(controls))
    size, features = len(v), basis.expand(controls).astype(float)
    count = min(count, round(20 * growth) * size * (size - 1))
    draws = np.arange(_CANDIDATES * count)
    chances = _interplay(v, _unexplained(features[basis.groups != PRODUCTS], treatment))
    drawn = rng.choice(len(chances), len(draws), p=chances)
    frequencies = np.zeros((len(draws), size))
    # Two controls each, and a third in some: few functions need more at once.
    third = 0.7 * rng.normal(size=len(draws)) * (rng.random(len(draws)) < 0.3)
    frequencies[draws, rng.integers(size, size=len(draws))] = third
    for member in np.triu_indices(size, 1):
        frequencies[draws, member[drawn]] = rng.normal(size=len(draws))
    frequencies *= 0.9 * np.sqrt(growth)

    # Some waves follow a treatment's linear index, as in a single-index model.
    centred = (v.T - v.mean(axis=1)).astype(float)
    index = np.linalg.lstsq(centred, treatment, rcond=1e-6)[0]
    index = (index / np.maximum((centred @ index).std(axis=0), 1e-12)).T
    along = draws[: len(draws) // 8]
    near = index[along % len(index)] * rng.normal(1, 0.1, (len(along), size))
    frequencies[along] = near * rng.uniform(0.3, 2.5, (len(along), 1))

    frequencies = frequencies.astype(np.float32)
    phases = rng.uniform(0, 2 * np.pi, len(draws)).astype(np.float32)
    candidates = np.cos(frequencies @ v + phases[:, None])
    kept = _forward(features, candidates, treatment, count)
    return replace(basis, frequencies=frequencies[kept], phases=phases[kept])


def _with_jumps(basis: Basis, controls: Floats, treatment: Floats, count: int) -> Basis:
    """Add the sharp steps, alone or times a control, that smooth features miss most."""
    z, features = basis.curves(controls)[0], basis.expand(controls).astype(float)
    factors = np.vstack([z, np.ones_like(z[:1])])
    rest = _unit(_unexplained(features, treatment))
    found = []  # control, knot, factor
    for j in np.unique(basis.stepped):
        order = np.argsort(z[j], kind="stable")
        ranked, values = factors[:, order], z[j, order]
        # The residuals' cumulative sum (CUSUM) peaks at a jump.
        peaks = sum(np.cumsum(ranked * u[order], axis=1) ** 2 for u in rest.T)
        cuts = np.flatnonzero(np.diff(values) > 10 * _SHARP)
        for some in filter(len, np.array_split(cuts, 4)):
            local = np.take(peaks, some, axis=1)
            for k in sorted({len(z), local.max(axis=1).argmax()}):
                at = some[local[k].argmax()]
                found.append((j, values[at : at + 2].mean(), k))
    if not found:
        return basis
    stepped, knots, times = map(np.array, zip(*found, strict=True))
    candidates = (z[stepped] > knots[:, None]) * factors[times]
    kept = _forward(features, candidates, treatment, count)
    steps = len(z) + len(basis.knots) + np.arange(len(kept))
    products = np.array([steps, times[kept], np.full(len(kept), -1)])
    return replace(
        basis,
        stepped=np.append(basis.stepped, stepped[kept]),
        knots=np.append(basis.knots, knots[kept]),
        widths=np.append(basis.widths, np.full(len(kept), _SHARP, np.float32)),
        products=np.hstack([basis.products, products[:, times[kept] < len(z)]]),
        warp=np.pad(basis.warp, ((0, 0), (0, len(kept)))),
    )


def _interplay(v: Floats, rest: Floats) -> Floats:
    """Give each pair of controls a chance, by the evidence that it interacts."""
    shapes = np.concatenate([np.sin(0.8 * v), np.cos(1.2 * v), np.sin(2 * v)])
    shapes -= shapes.mean(axis=1, keepdims=True)
    shapes /= np.maximum(shapes.std(axis=1, keepdims=True), 1e-3)
    evidence = np.zeros((len(v), len(v)))
    for column in _unit(rest).T:
        z = (shapes * column) @ shapes.T
        evidence += (z**2).reshape(3, len(v), 3, len(v)).mean(axis=(0, 2))
    excess = (evidence[np.triu_indices(len(v), 1)] / rest.shape[1] - 2.5).clip(0)
    chances = np.log1p(excess).round(3) + 0.5 / len(excess)
    return chances / chances.sum()


def _forward(features: Floats, candidates: Floats, targets: Floats, count: int) -> Ints:
    """Choose `count` candidates by forward selection, given the features."""
    both = np.vstack([candidates, targets.T])
    solved = linalg.solve_triangular(_root(features), features @ both.T, lower=True)
    left = both @ both.T - solved.T @ solved
    size, nobs = candidates.shape
    noise = np.maximum(np.diag(left)[size:], 1e-9 * nobs) / nobs
    variance, shared = np.diag(left)[:size].copy(), left[:size, size:].copy()
    factors = np.zeros((count, size))
    kept = []
    for step in range(count):
        fresh = np.flatnonzero(variance > 0.1)  # the rest are spanned already
        if not len(fresh):
            break
        gain = (shared[fresh] ** 2 / noise).sum(axis=1) / (variance[fresh] + 0.1)
        best = fresh[np.argmax(gain)]
        kept.append(best)
        root = np.sqrt(variance[best])
        factors[step] = (left[best, :size] - factors[:, best] @ factors) / root
        shared -= np.outer(factors[step], shared[best] / root)
        variance -= factors[step] ** 2
    return np.array(kept, dtype=int)


def whitened(basis: Basis, controls: Floats) -> Floats:
    """Give orthonormal combinations of the features, with a row per row."""
    features = basis.expand(controls).astype(float)
    return linalg.solve_triangular(_root(features), features, lower=True).T


def _root(features: Floats) -> Floats:
    gram = features @ features.T
    return np.linalg.cholesky(gram + np.diag(1e-2 + 1e-12 * np.diag(gram)))


def _unexplained(features: Floats, targets: Floats) -> Floats:
    features = features.astype(float, copy=False)
    solution = linalg.cho_solve((_root(features), True), features @ targets)
    return targets - features.T @ solution


def _unit(columns: Floats) -> Floats:
    sizes = np.maximum(np.linalg.norm(columns, axis=0), 1e-30)
    return (columns / sizes).astype(np.float32)


def _relevance(features: Floats, targets: Floats) -> Floats:
    """Sum each feature's squared correlations with the targets."""
    targets = targets - targets.mean(axis=0)
    targets = targets / np.maximum(np.linalg.norm(targets, axis=0), 1e-300)
    squares = np.einsum("ij,ij->i", features, features, dtype=float)
    spread = squares - features.sum(axis=1, dtype=float) ** 2 / len(targets)
    return ((features @ targets) ** 2).sum(axis=1) / np.maximum(spread, 1e-6)


def _ranked(strength: Floats) -> Ints:
    # Rounded, so that a change of units cannot break a tie another way.
    return np.argsort(-strength.round(7), kind="stable")
