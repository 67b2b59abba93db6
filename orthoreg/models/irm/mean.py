"""Each arm's mean outcome for new rows, and a correction that gives totals an interval.

A learner's μ̂_a(x) has no standard error, and its bias does not average out of a total.
So in each arm the out-of-fold residual is regressed on a few terms b(x), with inverse
propensity weights: a constant, the modifiers, the propensity and the learnt means. A
total of μ̂_a(x) + b(x)′γ_a is then doubly robust for rows that those terms select, such
as everyone, the treated, a modifier's group, or those predicted to gain most.
"""

from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
from scipy import sparse

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import add_each
from orthoreg.design import Design
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference.effects import Effects
from orthoreg.inference.gmm import solve
from orthoreg.inference.projection import Projection
from orthoreg.inference.score import Score, ScoreRows
from orthoreg.linalg import inverse_root
from orthoreg.models.estimand import Repeat
from orthoreg.models.irm import arms
from orthoreg.models.irm.overlap import UNMATCHED
from orthoreg.notes import Note
from orthoreg.results import Fit
from orthoreg.results.mean import Mean, Settings
from orthoreg.results.new_rows import encoder_of

PROPENSITY, OUTCOME, UPTAKE = "propensity", "outcome", "uptake"  # the nuisances
_CORRECTED = Note(
    "The totals are doubly robust: each arm's predictions are corrected by its "
    "weighted residuals. So they differ a little from the sums of predict()."
)


class Correction(TypedDict):
    """The regressions of the arms' residuals."""

    effects: Effects  # the γ of one arm after another
    loadings: list[Floats]  # by arm, from its terms to b(x), which is orthonormal
    floors: Floats  # by arm, the least propensity that is divided by


class ArmMeans(Mean):
    """The mean μ_a(x) of each row's arm a, averaged over the fold models."""

    def __init__(self, fit: Fit) -> None:
        if fit.names.instruments:
            raise OrthoregError(
                "With an instrument, irm knows the mean under each treatment only for "
                "compliers, and no row can be told to be one. So it cannot predict. "
                "effect() gives their effect."
            )
        super().__init__(fit, fit.predictors[OUTCOME])

    def arm(self, rows: Design) -> Ints:
        """Number each row's arm."""
        treatment = arms.Arms(**self.fit.sections["arms"])
        return arms.arm_of(treatment.dummies(self.encoder, rows))

    def index(self, rows: Design) -> Floats:
        """Give the learnt mean of each row's arm."""
        return self._learnt(rows)[1][np.arange(rows.nobs), self.arm(rows)]

    def settings(self, before: Design, after: Design) -> Settings:
        """Give μ̂_a(x) + b(x)′γ_a, for each row's arm before and after."""
        propensity, means = self._learnt(before)
        modifiers, correction = arms.basis(self.encoder, before), self._correction
        bases = [
            _terms(self.encoder, arm, propensity, means, modifiers) @ loadings
            for arm, loadings in enumerate(correction["loadings"])
        ]
        effects, index, gradients = correction["effects"], [], []
        for own in (was := self.arm(before), now := self.arm(after)):
            gradient = np.hstack([b * (own == a)[:, None] for a, b in enumerate(bases)])
            index.append(means[np.arange(len(own)), own] + gradient @ effects.params)
            gradients.append(gradient)
        if propensity.shape[1] == 1:
            propensity = np.c_[1 - propensity, propensity]
        unlike = propensity[np.arange(len(now)), now] < correction["floors"][now]
        notes = _CORRECTED, *_without_overlap(unlike[was != now])
        return Settings(effects, np.array(index), (gradients[0], gradients[1]), notes)

    def first_stage_variance(
        self, settings: Settings, shares: tuple[Any, Any], members: Any, rates: Floats
    ) -> Floats:
        """Allow for rows that b(x) does not single out, such as another segment.

        Their effect is given the variance that it would have if it were estimated on
        so many rows alone, less the part that γ has.
        """
        counts, nobs = members.sum(axis=0), self.fit.nobs
        per_row = max(nobs, counts.sum()) / np.where(counts > 0, counts, np.inf)
        total, start = 0.0, 0
        for loadings in self._correction["loadings"]:
            own = slice(start, start := start + loadings.shape[1])
            old, new = (gradient[:, own] for gradient in settings.gradients)
            was, now = (sparse.diags_array(1.0 * x.any(axis=1)) for x in (old, new))
            whole = (shares[1] @ now - shares[0] @ was) ** 2 @ per_row
            followed = ((shares[1] @ new - shares[0] @ old) ** 2).sum(axis=1)
            variance = np.mean(settings.effects.std_err[own] ** 2)
            total += variance * np.maximum(whole - followed, 0.0)
        return np.asarray(total)

    @property
    def _correction(self) -> Correction:
        older = "This file is too old for irm's totals. Fit again, or add up predict()."
        if isinstance(found := self.fit.sections.get("correction", older), str):
            raise OrthoregError(found)
        return found

    def _learnt(self, rows: Design) -> tuple[Floats, Floats]:
        propensity = self.fit.predictors[PROPENSITY].predict(rows)
        return propensity, self.predictor.predict(rows, propensity)


def _terms(
    encoder: Encoder, arm: int, propensity: Floats, means: Floats, modifiers: Floats
) -> Floats:
    """Give one arm's terms. Two arms share the one column of propensities."""
    own = (arms.effect_arms(encoder) == arm) | (arm == 0)
    chance = propensity[:, min(arm, propensity.shape[1] - 1)]
    columns = np.ones(len(means)), chance, means[:, arm], means.mean(axis=1)
    return np.vstack([*columns, modifiers[:, own].T]).T


def _without_overlap(unlike: Bools) -> list[Note]:
    if unlike.sum() <= UNMATCHED * len(unlike):
        return []
    text = (
        f"Of the {len(unlike):,} rows that change arms, {unlike.sum():,} are of a kind "
        "that the fit has hardly seen in the new arm. Their outcome there is an "
        "extrapolation, which the interval does not allow for."
    )
    return [Note(text, warning=True)]


def correction(fit: Fit, repeat: Repeat, floors: Floats) -> Correction | str:
    """Solve E[1{A = a} / m_a · b(x) (r − b(x)′γ_a)] = 0 for each a, or say why not."""
    encoder, sample, total = encoder_of(fit), repeat.sample, repeat.sample.weight

    def terms(block: Design, rows: ScoreRows) -> list[Floats]:
        """Give each arm's terms, which are zero in the other arms' rows."""
        given = block.columns[PROPENSITY], block.columns[OUTCOME], rows.columns["basis"]
        members = rows.columns["arm"] == np.c_[: len(floors)]
        return [_terms(encoder, a, *given) * x[:, None] for a, x in enumerate(members)]

    def inverse_chance(rows: ScoreRows) -> Floats:
        own, chances = rows.columns["arm"], rows.columns["propensity"]
        return 1 / np.maximum(chances[np.arange(len(own)), own], floors[own])

    def grams(rows: ScoreRows, each: list[Floats]) -> list[Floats]:
        share = rows.weighted(inverse_chance(rows)[:, None]) / total
        return [(x * share).T @ x for x in each]

    def scored(rows: ScoreRows, each: list[Floats]) -> ScoreRows:
        h = np.vstack([y.T @ x.T for x, y in zip(each, loadings, strict=True)]).T
        weight, residual = inverse_chance(rows), rows.columns["residuals"][:, 0]
        score = Score(a=weight, b=weight * residual, h=h)
        return replace(rows, columns={}, scores=(score,))

    each = repeat.fit.data.blocks.map(terms, sample.blocks).keep()
    totals = sample.blocks.map(grams, each).reduce(list, add_each)
    loadings = [inverse_root(gram, 1e-10) for gram in totals]
    count = sum(x.shape[1] for x in loadings)
    names = replace(sample.names, treatments=tuple(map(str, range(count))))
    blocks = sample.blocks.map(scored, each).keep()
    try:
        found = solve(Projection(), replace(sample, blocks=blocks, names=names))
    except OrthoregError as error:  # there are too many terms for a jackknife
        return f"The totals have no interval: {error}"
    df, most = np.full(count, fit.effects.df.min()), fit.effects.max_df
    effects = Effects(names.treatments, found.params, found.cov, df, most)
    return Correction(effects=effects, loadings=loadings, floors=floors)
