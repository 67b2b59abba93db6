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
import pandas as pd
from scipy import linalg, sparse

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import add_each
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference.effects import Effects
from orthoreg.inference.gmm import solve
from orthoreg.inference.projection import Projection
from orthoreg.inference.score import Score, ScoreRows
from orthoreg.linalg import inverse_root
from orthoreg.models.estimand import Repeat
from orthoreg.models.irm import arms
from orthoreg.models.irm.overlap import UNMATCHED
from orthoreg.models.irm.score import population
from orthoreg.notes import Note
from orthoreg.results import Fit
from orthoreg.results.mean import Mean, Settings
from orthoreg.results.new_rows import encoder_of

PROPENSITY, OUTCOME, UPTAKE = "propensity", "outcome", "uptake"  # the nuisances
_FIRST_MODIFIER = 4  # among `_terms`
_FOLLOWED = 2 / 3  # the R² of b(x), in a selection of rows that it describes
_CORRECTED = Note(
    "The totals are doubly robust: each arm's predictions are corrected by its "
    "weighted residuals. So they differ a little from the sums of predict()."
)


class ResidualFits(TypedDict):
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
        refuse_ratio(fit, "Predicting")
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
        variances = [np.mean(x**2) for x in self._by_arm(settings.effects.std_err)]
        whole, followed = self._sums_of_squares(settings, shares, members)
        return variances @ np.maximum(whole - followed, 0.0)

    def population(self, rows: pd.DataFrame) -> Floats:
        """Give the weights, which say what population the averages are over."""
        if (name := self.encoder.weights) is None or name not in rows.columns:
            return np.ones(len(rows))
        weights = pd.to_numeric(rows[name], errors="coerce").to_numpy(
            float, na_value=-1
        )
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise DataError(f"The weights ({name}) must be numbers of 0 or more.")
        return weights

    def doubts(self, settings: Settings, members: Any, by: list[Any]) -> list[Note]:
        """Refuse groups that are no modifiers, and warn of any other segment."""
        read = self.encoder.reads(self.encoder.roles.treatments)
        if other := [name for name in by if name not in read]:
            raise OrthoregError(
                f"The effect may differ by {other[0]} in ways that this fit has not "
                f"estimated. For totals by it, fit treat({read[0]}):C({other[0]})."
            )
        sums = self._sums_of_squares(settings, (members, members), members)
        whole, followed = sums.sum(axis=1)
        if (followed >= _FOLLOWED * whole).all():
            return []
        text = (
            "The rows that change arms are a segment, whose effect is the learner's "
            "prediction. The interval does not allow for what that has missed. Put the "
            f"segment in a column, and fit treat({read[0]}):C(segment)."
        )
        return [Note(text, warning=True)]

    def _sums_of_squares(
        self, settings: Settings, shares: tuple[Any, Any], members: Any
    ) -> Floats:
        """Give those of the shares' change, and of its regression on b(x).

        They are over as many rows as the fit had. The shape is (2, arms, groups).
        """
        counts, found = members.sum(axis=0), []
        per_row = max(self.fit.nobs, counts.sum()) / np.where(
            counts > 0, counts, np.inf
        )
        for old, new in zip(*map(self._by_arm, settings.gradients), strict=True):
            was, now = (sparse.diags_array(1.0 * x.any(axis=1)) for x in (old, new))
            whole = (shares[1] @ now - shares[0] @ was) ** 2 @ per_row
            found.append(
                [whole, ((shares[1] @ new - shares[0] @ old) ** 2).sum(axis=1)]
            )
        return np.swapaxes(found, 0, 1)

    def _by_arm(self, values: Floats) -> list[Floats]:
        """Cut the last axis, which has an entry for each γ, into the arms' parts."""
        widths = [loadings.shape[1] for loadings in self._correction["loadings"]]
        return np.split(values, np.cumsum(widths)[:-1], axis=-1)

    @property
    def _correction(self) -> ResidualFits:
        older = "This file is too old for irm's totals. Fit again, or add up predict()."
        if isinstance(found := self.fit.sections.get("correction", older), str):
            raise OrthoregError(found)
        return found

    def _learnt(self, rows: Design) -> tuple[Floats, Floats]:
        if PROPENSITY not in self.fit.predictors:
            return _even(means := self.predictor.predict(rows)), means
        propensity = self.fit.predictors[PROPENSITY].predict(rows)
        return propensity, self.predictor.predict(rows, propensity)


def refuse_ratio(fit: Fit, what: str) -> None:
    """Refuse what needs each row's own outcome, if that is a ratio of means."""
    if encoder_of(fit).roles.ratio:
        raise OrthoregError(
            f"{what} is not supported for {fit.names.outcome}, which is a ratio of "
            "means and has no value for one row. Fit each of its columns, or see "
            "means() and treat(d):C(group)."
        )


def _even(means: Floats) -> Floats:
    """Stand in for a design's propensities, which new rows do not have."""
    return np.broadcast_to(1 / means.shape[1], means.shape)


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


def residual_fits(
    fit: Fit, repeat: Repeat, floors: Floats, estimand: str
) -> ResidualFits | str:
    """Solve E[1{A = a} q / m_a · b(x) (r − b(x)′γ_a)] = 0 for each a, or say why not.

    q weights the rows as the estimand does; see `score`.
    """
    encoder, sample, total = encoder_of(fit), repeat.sample, repeat.sample.weight
    learnt = PROPENSITY in fit.predictors

    def terms(block: Design, rows: ScoreRows) -> list[Floats]:
        """Give each arm's terms, which are zero in the other arms' rows."""
        means = block.columns[OUTCOME]
        propensity = block.columns[PROPENSITY] if learnt else _even(means)
        given = propensity, means, rows.columns["basis"]
        members = rows.columns["arm"] == np.c_[: len(floors)]
        return [_terms(encoder, a, *given) * x[:, None] for a, x in enumerate(members)]

    def inverse_chance(rows: ScoreRows) -> Floats:
        own, chances = rows.columns["arm"], rows.columns["propensity"]
        chance = chances[np.arange(len(own)), own]
        if estimand != "ate":
            return population(estimand, chances) / np.maximum(chance, 1e-12)
        return 1 / np.maximum(chance, floors[own])

    def grams(rows: ScoreRows, each: list[Floats]) -> list[Floats]:
        share = rows.weighted(inverse_chance(rows)[:, None]) / total
        return [(x * share).T @ x for x in each]

    def scored(rows: ScoreRows, each: list[Floats]) -> ScoreRows:
        h = np.vstack([y.T @ x.T for x, y in zip(each, loadings, strict=True)]).T
        weight, residual = inverse_chance(rows), rows.columns["residuals"][:, 0]
        score = Score(a=weight, b=weight * residual, h=h)
        return replace(rows, columns={}, scores=(score,), corrected=())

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
    params, cov = found.params, found.cov
    if repeat.correction is not None:
        # Each arm's mean moves along its modifiers, as its effects were moved.
        own = np.eye(len(fit.params))[arms.effect_arms(encoder).argsort(kind="stable")]
        each_arm = [
            (x.T @ gram)[:, _FIRST_MODIFIER:]
            for x, gram in zip(loadings, totals, strict=True)
        ]
        slopes = linalg.block_diag(each_arm[0][:, :0], *each_arm[1:]) @ own
        plain = solve(Projection(), sample.uncorrected)
        more = np.nan_to_num(np.diag(fit.effects.cov - plain.cov)).clip(0)
        params = params + slopes @ (fit.params - plain.params)
        cov = cov + slopes * more @ slopes.T
    effects = Effects(names.treatments, params, cov, df, most)
    return ResidualFits(effects=effects, loadings=loadings, floors=floors)
