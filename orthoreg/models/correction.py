"""Remove the bias that the first stage leaves, and allow for what cannot be removed.

A first-order estimate is a weighted sum of outcomes, Σ γ·y. Its bias is what γ leaves
unbalanced of the error in the outcome's fit. The fit that predicts best is too smooth
to make that small (Newey and Robins 2018), so the corrected score differs in two ways:

- It takes the predictions of all the folds' models together. The folds then hardly
  move it. Its errors still come from out-of-fold residuals, which are not too small.
- γ is moved to balance the functions in which the outcome was learnt; see `Span`.

What bias remains is judged three times, and the largest counts: as a share of the bias
that was removed, by how far a row's γ goes with its neighbours' residuals, and by how
the estimate differs from that of the rows where the fit is flat.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.inference.effects import Effects
from orthoreg.inference.gmm import Estimate, Root
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.inference.score import Score
from orthoreg.learners.base import Refit
from orthoreg.linalg import inverse
from orthoreg.models.varying_slope import slope_gaps
from orthoreg.notes import Note, amount

_LEFT_AT_EDGES = 0.25  # at most, of the bias that lines would leave
_TELLING = 0.1  # the share of an interval from which the note says why


class Misfit(NamedTuple):
    """What tells of the bias left in equations Σ w·γ·(b − a·θ) = 0.

    The last axis of an array has b, and then as many columns of a as are not zero.
    """

    removed: Floats  # (equations, sides): the bias that lines alone would leave
    shortfall: Callable[[Floats], tuple[float, float]]  # see `Refit.shortfall`
    # (n, equations), before any strata, which hide more from neighbours than they mend
    gamma: Blocks[Floats]
    witnesses: Blocks[Floats] | None  # (n, 2, sides); see `neighbours.witnesses`


@dataclass(frozen=True)
class Correction:
    """What is kept of one repeat's correction. Its scores are in the sample's rows."""

    functions: int  # that were balanced
    misfit: Misfit | None  # None after a linear fit
    unfitted: float  # see `LineBalancer`

    def remaining_bias(
        self, sample: Sample, estimate: Estimate, plain: Root
    ) -> Floats | None:
        """Give the bias that may be left in each effect.

        `plain` solves the equations as they were before the correction.
        """
        found = self._of_curves(sample, estimate, plain)
        if not self.unfitted:
            return found
        # As if those lines were the same in the outcome and in the treatment.
        variance = np.diag(sample.uncorrected.cov(plain.influence))
        of_lines = self.unfitted * np.sqrt(sample.nobs * variance)
        return of_lines if found is None else np.hypot(found, of_lines)

    def _of_curves(
        self, sample: Sample, estimate: Estimate, plain: Root
    ) -> Floats | None:
        if self.misfit is None:
            return None
        removed, shortfall, gamma, witnesses = self.misfit
        sides, bread = np.r_[1.0, -estimate.params][: removed.shape[1]], estimate.bread
        share, of_noise = shortfall(sides)
        of_lines = plain.bread @ removed @ sides / sample.weight
        # The treatment's own fit misses no more, beside its noise, than the outcome's.
        most = of_noise * np.sqrt(sample.nobs * np.diag(estimate.cov))
        expected = np.clip(share * of_lines, -most, most)
        if witnesses is None:
            return expected

        def seen_in(some: Callable[[Floats], Floats]) -> tuple[Floats, Floats]:
            """Give the effects' sums of `some` witnesses, and their variances."""

            def with_products(rows: Any, gamma: Floats, witnesses: Floats) -> Any:
                products = gamma.dot(bread.T)[:, None] * some(witnesses)
                flat = products.reshape(len(gamma), products.shape[1] * len(bread))
                return replace(rows, columns={"products": flat})

            def products(rows: Any) -> Floats:
                return rows.columns["products"]

            blocks = sample.blocks.map(with_products, gamma, witnesses)
            rows = replace(sample, blocks=blocks)
            both = rows.mean(products), np.diag(rows.cov(products))
            return tuple(np.reshape(both, (2, -1, len(bread))))

        seen, noise = seen_in(lambda x: x.dot(sides)[..., None])
        shown: Floats | float = 1.0
        if len(sides) > 1:
            # What is missed at edges shows in the treatment too; a varying slope not.
            own, variance = seen_in(lambda x: x[:, 1:, 1:])
            whole = np.diag(plain.bread @ removed[:, 1:]) / sample.weight
            shown = (abs(own) + np.sqrt(variance))[0] / (abs(whole) + 1e-300)
        return largest_bias(
            expected, of_lines, seen, noise, np.diag(estimate.cov), shown
        )


def largest_bias(
    expected: Floats,
    of_lines: Floats,
    seen: Floats,
    noise: Floats,
    variance: Floats,
    shown: Floats | float = 1.0,
) -> Floats:
    """Raise the `expected` bias to what the two witnesses have `seen`, (2, effects).

    Their variances are `noise`, and the effects' own are `variance`. Lines alone would
    leave the bias `of_lines`, of which the treatment has `shown` a share at edges.
    """
    # Chance is taken off. It passes 3 variances, on one side, in 4% of fits; and a
    # subsample's noisier products pass so much less often as they would cost more.
    ratio = noise / np.maximum(variance, 1e-300)
    clear = seen**2 - (3 + 2 * np.log(np.maximum(2 * ratio, 1))) * noise
    clear *= seen * expected > 0
    # An effect that varies also differs where the fit is flat, and is no bias.
    clear[1] = np.minimum(clear[1], (np.minimum(shown, _LEFT_AT_EDGES) * of_lines) ** 2)
    size = np.sqrt(np.maximum(expected**2, clear.max(axis=0)))
    return np.sign(expected) * size


def out_of_fold(
    sample: Sample, gamma: Blocks[Floats], held_out: Blocks[Floats], change: Any
) -> Blocks[Floats]:
    """Move out-of-fold residuals along γ, until it weighs them as those in sample.

    The latter are the former less `change`. So the estimate is that of the in-sample
    residuals, and its error that of the out-of-fold ones.
    """
    if change is None:
        return held_out
    total = sample.blocks.map(
        lambda rows, g, x: np.hstack([(w := rows.weighted(g).T) @ g, w @ x]),
        gamma,
        change,
    ).total()
    slopes = inverse(total[:, : len(total)])[0] @ total[:, len(total) :]
    return held_out.map(lambda x, g: x - g.dot(slopes), gamma)


def with_balance(rows: Any, gamma: Floats, added: Floats) -> Floats:
    """Add to γ what `Span.balance` gave, which includes the rows' weights."""
    if rows.weights is not None:
        added = added / np.maximum(rows.weights, 1e-300)[:, None]
    return gamma + added


def partially_linear(sample: Sample, refit: Refit) -> tuple[Sample, Correction]:
    """Correct the score z·(v − θ′u), in which γ is z."""
    k, change, span = len(sample.names.treatments), refit.change, refit.span
    z, sides = slice(1 + k if sample.names.instruments else 1, None), slice(1 + k)
    held_out = sample.blocks.map(
        lambda rows: np.vstack([rows.outcome, rows.treatment.T, rows.instrument.T]).T
    )
    left = held_out if change is None else held_out.map(np.subtract, change)
    gamma = left.map(lambda x: x[:, z]).keep()
    misfit = None
    if refit.gain is not None:  # with it, γ is the residual of a linear fit
        removed = sample.blocks.map(
            lambda rows, g, x: rows.weighted(g + x[:, z]).T @ x[:, sides],
            gamma,
            refit.gain,
        ).total()
        witnesses = refit.witnesses and refit.witnesses.map(lambda x: x[..., sides])
        misfit = Misfit(removed, refit.shortfall, gamma, witnesses)
    # The treatment's own fit leaves so little of a few functions, among many rows, that
    # balancing them could move the estimate by at most width / √n of its error.
    if span and span.width < 0.3 * np.sqrt(sample.nobs):
        refit = replace(refit, span=None, strata=None)
    spans, watched = refit.balancers, gamma
    for one in spans:
        loads = sample.blocks.map(lambda rows, g: -rows.weighted(g)[:, None], gamma)
        squares = loads.map(lambda x, g: -(x[:, 0] * g).sum(axis=0), gamma).total()
        added = one.balance(loads, squares)
        gamma = sample.blocks.map(with_balance, gamma, added).keep()
        watched = watched if one is refit.strata else gamma
    if change and misfit:
        # What a varying slope adds is no misfit, and must keep the estimand's weights.
        gaps = slope_gaps(sample, refit, left, gamma)
        change = change.map(lambda x, u, gap: x + _along(gap, u), held_out, gaps)
        seen = misfit.witnesses and misfit.witnesses.map(
            lambda x, gap: x - _along(gap[:, None], x), gaps
        )
        misfit = misfit._replace(witnesses=seen)

    def corrected(rows: Residuals, gamma: Floats, x: Floats) -> Residuals:
        score = Score(a=x[:, 1 : 1 + k], b=x[:, 0], h=gamma, riesz=1.0)
        return replace(rows, corrected=(score,))

    restated = out_of_fold(sample, gamma, held_out, change)
    blocks = sample.blocks.map(corrected, gamma, restated).keep()
    found = Correction(
        sum(x.width for x in spans),
        misfit and misfit._replace(gamma=watched),
        refit.unfitted,
    )
    return replace(sample, blocks=blocks), found


def _along(slopes: Floats, targets: Floats) -> Floats:
    """Give zeros but for the outcome, which is some `slopes` times the treatments."""
    part = np.zeros(targets.shape)
    part[..., 0] = (slopes * targets[..., 1 : 1 + slopes.shape[-1]]).sum(axis=-1)
    return part


def describe(
    effects: Effects,
    moved: Floats,
    bias: Floats | None,
    functions: int,
    curved: bool = True,
) -> Note:
    """Say how far the effects `moved`, and how much of their errors is for `bias`.

    It names the effect for which that is most. So many `functions` were balanced.
    `bias` is None if a linear fit has left none; else that fit may be `curved`.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.nan_to_num((0 if bias is None else bias) / effects.std_err)
        sizes = np.nan_to_num(abs(moved) / effects.std_err)
    shares = 1 - np.sqrt(1 - np.minimum(ratios**2, 1))
    j = np.lexsort((sizes.round(6), shares.round(2)))[-1]
    change = f"moved {effects.names[j]} by {amount(moved[j], 2)}"
    how = "fitting it on all rows"
    if functions:
        how = f"balancing {functions:,} functions of the controls"
    if bias is None:
        text = (
            "The outcome showed nothing but lines in the controls. Correcting the "
            f"first stage, by {how}, {change}; none of the interval is for bias."
        )
        return Note(text, kind="correction")
    most = ", the most of any effect," if len(moved) > 1 else ""
    text = (
        f"Correcting the first stage, by {how}, {change}; {shares[j]:.0%} of its "
        f"interval{most} is for bias that may remain."
    )
    if curved and shares[j] >= _TELLING:
        text += (
            " The confounding may have finer detail than these rows can show. If you "
            "know its shape, add that as a control."
        )
    return Note(text, kind="correction")
