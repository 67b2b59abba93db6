"""A fit's rows, as evidence on each row's own effect.

For a `Score` (a, b), E[b − a·τ(x) | x] = 0. So τ is the regression of b / a with the
weights a, and its mean over any rows is a projection of the score.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import InMemory
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.formula.coding import Levels
from orthoreg.formula.roles import factors_of
from orthoreg.inference.effects import Effects
from orthoreg.inference.projection import project
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import Score, ScoreRows
from orthoreg.notes import listing
from orthoreg.results.fit import Detail, Fit
from orthoreg.results.new_rows import encoder_of

_UNMATCHED = 0.05  # the share of rows whose chance of treatment may be clipped


class Choices(NamedTuple):
    """The arms that a rule can give."""

    values: tuple[Any, ...]  # of the treatment, the reference's first
    gains: tuple[Score, ...]  # by arm: b has the mean step·τ(x), and a is 1
    step: float = 1.0  # between two values, if the effect is per unit


@dataclass(frozen=True)
class Signals:
    """A score for each arm but the reference. An amount counts as one arm."""

    labels: tuple[str, ...]  # of those arms
    # Scores whose ratio Σ b / Σ a, over any rows, is the estimand's average for them.
    averages: tuple[Score, ...]
    # Scores with the same effect at each x, and the least noise (Nie and Wager 2021).
    precise: tuple[Score, ...]
    # Scores that weigh each x as the averages do, and have a > 0 in every arm.
    marginal: tuple[Score, ...]
    noise: Floats  # the outcome's residual
    choices: Choices | str  # or else why there can be no rule
    arms: Ints | None = None  # each row's, in `irm`

    def centred(self, params: Floats, weights: Floats) -> "Signals":
        """Move the averages to the fit's estimates, which may have been corrected."""

        def moved(score: Score, value: float) -> Score:
            gap = value - weights @ score.b / (weights @ np.asarray(score.a))
            return replace(score, b=score.b + gap * score.a)

        averages, choices = tuple(map(moved, self.averages, params)), self.choices
        if isinstance(choices, Choices) and choices.gains is self.averages:
            choices = choices._replace(gains=averages)
        return replace(self, averages=averages, choices=choices)


def partially_linear(fit: Fit, detail: Detail) -> Signals:
    """Read the score (u², u·v) of one treatment."""
    names, rows = fit.names, detail.sample.blocks.gather()
    if len(names.treatments) > 1:
        raise OrthoregError(
            "In plr, heterogeneity() is for one effect, and this fit has "
            f"{listing(names.treatments, 4)}. For several arms use irm. Otherwise keep "
            "one term in treat(), and move any others to nuisance()."
        )
    u, d = rows.treatment[:, 0], np.asarray(detail.targets)[:, 1]
    scores = (Score(a=u * u, b=u * rows.outcome, riesz=u),)
    noise = rows.error(fit.params)
    choices: Choices | str = (
        f"policy() chooses between arms, and {names.treatments[0]} is an amount. For "
        "prices, use results.optimize()."
    )
    step, least = np.ptp(d), 1 / np.sqrt(len(d))
    chance = np.clip(learnt := (d - u - d.min()) / step, least, 1 - least)
    if names.discrete[0] and (names.absorbed or np.mean(chance != learnt) > _UNMATCHED):
        choices = (
            "A rule's value needs each row's chance of treatment. plr does not give it "
            "with fixed effects, or where it is near 0 or 1. Fit irm, with any groups "
            "in nuisance()."
        )
    elif names.discrete[0]:
        # Each row must count alike, so u is divided by its variance given the controls.
        riesz = u / (step * chance * (1 - chance))
        b = step * fit.params[0] + riesz * noise
        values = arm_values(encoder_of(fit), d.min(keepdims=True), d.max(keepdims=True))
        gains = (Score(a=np.ones(len(b)), b=b, riesz=riesz),)
        choices = Choices(values or ("none", names.treatments[0]), gains, step)
    return Signals(names.treatments, scores, scores, scores, noise, choices)


def arm_values(encoder: Encoder, low: Floats, high: Floats) -> tuple[Any, ...]:
    """Give the values of a treatment that is one factor, the reference's first."""
    name, *others = factors_of(encoder.roles.treatments)
    if others:
        return ()
    if isinstance(coding := encoder.codings[name], Levels):
        return coding.levels[coding.reference], *coding.levels.delete(coding.reference)
    return tuple(int(x) if x % 1 == 0 else x for x in np.r_[low, high].tolist())


def solve(sample: Sample, scores: Sequence[Score], names: Sequence[str]) -> Effects:
    """Project each score on a fit's rows, with the fit's weights and covariance."""
    rows, found, left = sample.blocks.gather(), [], tuple(names)
    for score in scores:
        own = ScoreRows({}, rows.weights, rows.clusters, rows.frequencies, (score,))
        width = score.basis.shape[1]
        named, left = replace(sample.names, treatments=left[:width]), left[width:]
        found.append(project(replace(sample, blocks=InMemory(own), names=named)))
    return replace(Effects.stack(*found) if found[1:] else found[0], influence=None)
