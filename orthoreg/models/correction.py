"""Remove the bias that the first stage leaves, and allow for what cannot be removed.

A first-order estimate is a weighted sum of outcomes, Σ γ·y. Its bias is what γ leaves
unbalanced of the error in the outcome's fit. The fit that predicts best is too smooth
to make that small (Newey and Robins 2018), so the corrected score differs in two ways:

- It takes the predictions of all the folds' models together. The folds then hardly
  move it. Its errors still come from out-of-fold residuals, which are not too small.
- γ is moved to balance the functions in which the outcome was learnt; see `Span`.

What finer functions would still remove is judged by what the finest ones did.
"""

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
from orthoreg.notes import Note, amount

_TELLING = 0.1  # the share of an interval from which the note says why


class Weighed(NamedTuple):
    """A block's part in corrected equations, Σ w·γ·(b − a·θ) = 0."""

    gamma: Floats  # (n, equations)
    finest: Floats  # the part of γ that balances the finest functions
    sides: Floats  # (n, 1 + effects): b and a, in sample
    # (equations, 1 + effects): the bias that linear fits would leave in those sums
    removed: Floats | float = 0.0


@dataclass(frozen=True)
class Correction:
    """What is kept of one repeat's correction. Its scores are in the sample's rows."""

    functions: int  # that were balanced
    # The bias that was removed from each side's mean, (2, equations, 1 + effects): by
    # going beyond lines, and by the finest functions. These shares of it may remain.
    sides: Floats
    shares: tuple[float, float]
    squares: Floats  # (2, equations, equations): of γ, and of its finest part

    @classmethod
    def of(cls, sample: Sample, weighed: Blocks[Weighed], refit: Refit) -> "Correction":
        """Add up the blocks."""

        def sums(rows: Any, own: Weighed) -> Floats:
            gamma, finest = rows.weighted(own.gamma), rows.weighted(own.finest)
            last = finest.T @ own.sides
            return np.hstack(
                [gamma.T @ gamma, finest.T @ finest, 0 * last + own.removed, last]
            )

        total = sample.blocks.map(sums, weighed).total()
        *squares, sides = np.split(total, [len(total), 2 * len(total)], axis=1)
        span, sides = refit.span, np.array(np.split(sides / sample.weight, 2, axis=1))
        shares = refit.shortfall, span.beyond if span else 0.0
        return cls(span.basis.width if span else 0, sides, shares, np.array(squares))

    def remaining_bias(self, estimate: Estimate, plain: Root) -> Floats:
        """Give the size of the bias that may be left in each effect.

        `plain` solves the equations as they were before the correction.
        """
        rough, fine = plain.bread @ self.sides @ np.r_[1.0, -estimate.params]
        whole, finest = (
            (root.bread @ squares * root.bread).sum(axis=1)
            for root, squares in zip((estimate, plain), self.squares, strict=True)
        )
        noise = finest / np.maximum(whole, 1e-300) * np.diag(estimate.cov)
        both = np.array([rough**2, np.maximum(fine**2 - noise, 0.0)])
        return np.sqrt(np.square(self.shares) @ both)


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


def partially_linear(sample: Sample, refit: Refit) -> tuple[Sample, Correction]:
    """Correct the score z·(v − θ′u), in which γ is z."""
    k, change = len(sample.names.treatments), refit.in_sample
    z = slice(1 + k if sample.names.instruments else 1, None)
    held_out = sample.blocks.map(
        lambda rows: np.vstack([rows.outcome, rows.treatment.T, rows.instrument.T]).T
    )
    left = (held_out if change is None else held_out.map(np.subtract, change)).keep()

    def weighed(rows: Residuals, x: Floats, added: Floats | None = None) -> Weighed:
        if added is None:
            return Weighed(x[:, z], np.zeros_like(x[:, z]), x[:, : 1 + k])
        return with_balance(rows, x[:, z], added, x[:, : 1 + k])

    added = []
    # The treatment's own fit leaves so little of a few functions, among many rows, that
    # balancing them could move the estimate by at most width / √n of its error.
    if refit.span is not None and refit.span.basis.width < 0.3 * np.sqrt(sample.nobs):
        refit = replace(refit, span=None)
    if refit.span is not None:
        loads = sample.blocks.map(
            lambda rows, x: -rows.weighted(x[:, z])[:, None], left
        )
        added.append(refit.span.balance(loads))
    own = sample.blocks.map(weighed, left, *added).keep()

    def with_removed(own: Weighed, rows: Residuals, x: Floats, gain: Floats) -> Weighed:
        linear = rows.weighted(x[:, z] + gain[:, z])
        return own._replace(removed=linear.T @ gain[:, : 1 + k])

    if refit.gain is not None:
        own = own.map(with_removed, sample.blocks, left, refit.gain).keep()
    sides = out_of_fold(sample, own.map(lambda x: x.gamma), held_out, change)

    def corrected(rows: Residuals, own: Weighed, x: Floats) -> Residuals:
        score = Score(a=x[:, 1 : 1 + k], b=x[:, 0], h=own.gamma, riesz=1.0)
        return replace(rows, corrected=(score,))

    blocks = sample.blocks.map(corrected, own, sides).keep()
    return replace(sample, blocks=blocks), Correction.of(sample, own, refit)


def with_balance(rows: Any, gamma: Floats, added: Floats, sides: Floats) -> Weighed:
    """Add to γ what `Span.balance` gave, which includes the rows' weights."""
    if rows.weights is not None:
        added = added / np.maximum(rows.weights, 1e-300)[:, None, None]
    return Weighed(gamma + added[:, 0], added[:, 0] - added[:, 1], sides)


def describe(effects: Effects, moved: Floats, bias: Floats, functions: int) -> Note:
    """Say how far the effects `moved`, and how much of their errors is for `bias`.

    It names the effect for which those are largest. So many `functions` were balanced.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = np.nan_to_num(1 - np.sqrt(1 - (bias / effects.std_err) ** 2))
        j = int(
            np.argmax(np.nan_to_num(abs(moved) / effects.std_err + shares).round(6))
        )
    how = "fitting it on all rows"
    if functions:
        how = f"balancing {functions:,} functions of the controls"
    text = (
        f"Correcting the first stage, by {how}, moved {effects.names[j]} by "
        f"{amount(moved[j], 2)}; {shares[j]:.0%} of its interval is for bias that may "
        "remain."
    )
    if shares[j] >= _TELLING:
        text += (
            " The confounding has finer detail than these rows can show. If you know "
            "its shape, add that as a control."
        )
    return Note(text, kind="correction")
