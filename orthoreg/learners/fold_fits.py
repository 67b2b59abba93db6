"""Each fold's coefficients on a basis, from Gram matrices that add across blocks.

A Gram matrix here is of the basis and, last, the working residual at some coefficients.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import linalg

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.learners.base import Block
from orthoreg.learners.basis import TermBasis
from orthoreg.learners.basis_regression import chunks
from orthoreg.learners.evidence import (
    FIXED,
    LINEAR,
    evidence_penalty,
    inverted,
    working,
)
from orthoreg.learners.grams import accumulate
from orthoreg.learners.layout import Layout
from orthoreg.learners.network_search import FoundNetwork
from orthoreg.learners.surface_search import FoundSurface
from orthoreg.learners.terms import TermFit
from orthoreg.linalg import cholesky, solve_factored

# Splits rows of values into a target, an offset and regressors, free of units.
Scaled: TypeAlias = Callable[[Floats], tuple[Floats, Floats, Floats]]


def newton_grams(
    n_subfolds: int, subfolds: Ints, terms: Floats, residual: Floats, weights: Floats
) -> Floats:
    """Give each subfold's weighted Gram matrix of the terms and working residual."""
    last = np.divide(residual, weights, out=np.zeros(len(weights)), where=weights > 0)
    rows = replace(Block.of(terms.T, last[:, None]), weights=weights, subfolds=subfolds)
    return accumulate(rows, n_subfolds, np.zeros(len(terms) + 1)).products


def block_grams(
    n_subfolds: int,
    basis: TermBasis,
    coef: Floats,
    scaled: Scaled,
    logit: bool,
    block: Block,
    columns: Floats,
) -> Floats:
    """Sum `newton_grams` at `coef` over all the rows of a block."""
    grams = np.zeros((n_subfolds, basis.width + 1, basis.width + 1))
    for subfold in range(n_subfolds):
        own = np.flatnonzero(block.subfolds == subfold)
        for rows in np.array_split(own, len(own) // 30_000 + 1):
            some, values = block.take(rows), columns[rows]
            for part, piece in chunks(some, basis):
                z = np.empty((basis.width + 1, piece.nobs))
                terms = basis.at(basis.read(piece), z[:-1])
                target, start, given = scaled(values[part].T)
                score = start + coef[: len(given)] @ given + coef[len(given) :] @ terms
                residual, weights = working(target, score, piece.row_weights, logit)
                z[-1] = residual / np.where(weights > 0, weights, 1.0)
                if logit or piece.weights is not None:
                    z *= np.sqrt(weights)
                grams[subfold] += z @ z.T
    return grams


class Prior(NamedTuple):
    """The penalties of a basis's terms and network, in groups; then any surface."""

    penalty: Floats
    group: Ints
    size: Floats
    shared: Floats  # see `GroupRidge`
    surface: FoundSurface | None

    @classmethod
    def of(
        cls,
        fit: TermFit,
        network: FoundNetwork | None,
        surface: FoundSurface | None,
        share: float,
    ) -> "Prior":
        """Take them from the searches, which read a `share` of each cluster's rows.

        A network was trained on every fold, so no later test could judge its penalties.
        """
        ridge, own = fit.ridge, slice(fit.n_given, None)
        fixed = network.penalty if network else np.empty(0)
        shared = 1 + (ridge.shared[own] - 1) / share
        penalty = surface.penalty if surface else ridge.penalty[own]
        if surface:
            surface = surface._replace(shared=1 + (surface.shared - 1) / share)
        return cls(
            np.r_[penalty * shared / ridge.shared[own], fixed],
            np.r_[ridge.group[own], np.full(len(fixed), FIXED)],
            np.r_[ridge.size[own], np.ones(len(fixed))],
            np.r_[shared, np.ones(len(fixed))],
            surface,
        )

    @property
    def searched(self) -> Bools:
        """Mark the functions that a search has found, and whose penalties may rise."""
        centres = len(self.surface.surface) if self.surface else 0
        return np.r_[self.group > LINEAR, np.full(centres, True)]

    def tuned(self, gram: Floats, coef: Floats, nobs: float | None) -> Floats:
        """Tune the terms' penalties and a surface's variance together, on all the rows.

        `nobs` is None for a logit, whose noise is known.
        """
        penalty, group, size, shared, found = self
        precision = found.surface.precision() if found else np.empty((0, 0))
        variance, alike = (found.variance, found.shared) if found else (1.0, 1.0)
        q = len(penalty)
        inner, gradient, free = gram[:-1, :-1], gram[-1, :-1], group != FIXED
        for _ in range(3):
            prior = linalg.block_diag(np.diag(penalty), precision / variance)
            inverse = inverted(inner, prior)[0]
            step = inverse @ (gradient - prior @ coef)
            left, new = gram[-1, -1] - step @ (2 * gradient - inner @ step), coef + step
            df = len(precision) - np.vdot(inverse[q:, q:], prior[q:, q:])
            used = df * alike + shared.sum() / 2
            noise = 1.0 if nobs is None else max(left / max(nobs - used, 1), 1e-10)
            wanted = evidence_penalty(
                new[:q], inverse.diagonal()[:q], penalty, group, size, noise * shared
            )
            penalty = np.where(free, wanted.clip(penalty / 1e3, penalty * 1e3), penalty)
            wanted = new[q:] @ precision @ new[q:] / (noise * alike * max(df, 1e-6))
            variance = float(np.clip(wanted, variance / 30, variance * 30))
        return linalg.block_diag(np.diag(penalty), precision / variance)


def solve_folds(
    layout: Layout, grams: Floats, coef: Floats, penalty: Floats, found: Bools
) -> tuple[Floats, Floats]:
    """Take a Newton step from `coef` to each fold's fit; exact for least squares.

    Clusters make the marginal likelihood too bold, so the penalties of the functions
    that were `found` rise for as long as that lowers the out-of-fold error. Also gives
    the penalty that was used.
    """
    training = np.tensordot(layout.training.astype(float), grams, 1)
    best, least = (np.empty(0), penalty), np.inf
    for factor in (1, 5, 25, 125, 3000):
        ridge = np.where(found, factor, 1) * penalty
        pull = ridge @ coef
        steps = np.array(
            [
                solve_factored(cholesky(gram[:-1, :-1], ridge), gram[-1, :-1] - pull)
                for gram in training
            ]
        )
        errors = np.column_stack([-steps, np.ones(len(steps))])[layout.fold_of]
        error = (errors[:, None] @ grams @ errors[..., None]).sum()
        if error > least * (1 - 1e-3):
            break
        best, least = (coef + steps, ridge), error
    return best
