"""The interactive model: its nuisances, its score rows and its notes."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from statsmodels.genmod.families import Binomial

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.crossfit.checks import Findings, misfit_notes
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import CrossFit, Nuisance
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference import strength
from orthoreg.inference.gmm import Estimate, find
from orthoreg.inference.projection import ScoreConditions
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import ScoreRows
from orthoreg.models.doubly_robust import Calibration, propensity_floors, tail_floor
from orthoreg.models.estimand import (
    Estimand,
    Repeat,
    Solution,
    sample_of,
    sampling,
)
from orthoreg.models.irm import arms, blocks, overlap
from orthoreg.models.irm.arms import Arms, arm_of
from orthoreg.models.irm.balance import balanced
from orthoreg.models.irm.mean import OUTCOME, PROPENSITY, UPTAKE, residual_fits
from orthoreg.models.irm.results import AverageEffectResults
from orthoreg.models.irm.score import DoublyRobust
from orthoreg.notes import Note, listing
from orthoreg.results import Fit, sections

_MIN_ARM = 5  # rows
_STEADY = "propensity in sample"


@dataclass
class Interactive(Estimand):
    """Y = μ_A(X) + ε, where the arm A is as good as random given X; see `score`."""

    estimand: str
    clip: float | None
    trim: float
    calibrate: bool
    normalize: bool

    label = "IRM"
    title = "Doubly Robust Average Effects"
    markers = frozenset({"instrument"})
    results = AverageEffectResults
    weighting: DoublyRobust = field(init=False, repr=False)

    def bind(self, encoder: Encoder) -> Self:
        """Refuse a formula that has no arms to compare."""
        names = encoder.names
        if names.absorbed:
            raise OrthoregError(
                f"irm cannot absorb {listing(names.absorbed)}: a propensity is not "
                "additive in fixed effects. If its levels have rows of every arm, "
                "make it a control, as in nuisance(C(state)). Otherwise use plr, or "
                "did for a treatment that starts at some date."
            )
        if self.estimand == ("att" if names.instruments else "late"):
            raise OrthoregError(
                'With instrument() irm gives the local average effect, "late", and '
                f'without it "ate" or "att". Leave out estimand="{self.estimand}".'
            )
        bound = super().bind(encoder)
        arms.check_formula(encoder)
        on_treated = self.estimand == "att"
        bound.weighting = DoublyRobust(
            arms.effect_arms(encoder), on_treated, self.normalize
        )
        return bound

    def prepare(self, data: Dataset) -> Dataset:
        """Find the arms, and make their dummies the treatments and the instrument."""
        roles = ["treatment", "instrument"][: 1 + bool(self.names.instruments)]
        found = [Arms.read(self.encoder, role, data) for role in roles]
        self.treatment, self.assignment = found[0], found[-1]
        self.size = len(self.assignment.labels)
        for name, value in (("clip", self.clip), ("trim", self.trim)):
            if (value or 0) >= 1 / self.size:
                raise OrthoregError(
                    f"With {self.size} arms, {name} must be below 1/{self.size}."
                )
        columns = {f"{x}s": arms.column_names(self.encoder, x) for x in roles}
        discrete = (True,) * len(columns["treatments"])
        names = replace(data.names, discrete=discrete, varying=False, **columns)  # type: ignore[arg-type]

        def coded(block: Design) -> Design:
            dummies = [one.dummies(self.encoder, block) for one in found]
            targets = np.asfortranarray(np.column_stack([block.outcome, *dummies]))
            return replace(block, names=names, targets=targets)

        data = data.map(coded)
        self.counts, self.takers, others, self.weights = data.blocks.reduce(
            self._census
        )
        self.yes_no = not others.any()
        if self.counts.min() < _MIN_ARM:
            raise DataError(
                f"The arm {self.assignment.labels[self.counts.argmin()]} is too small "
                f"for the folds: it has {self.counts.min():.0f} of the rows, and irm "
                f"needs {_MIN_ARM}. Merge it with another arm, leave it out with "
                "subset=, or use plr."
            )
        return data

    def _dummies(self, block: Design) -> Floats:
        return block.instrument if self.names.instruments else block.treatment

    def _arm(self, block: Design) -> Ints:
        return arm_of(self._dummies(block))

    def _census(self, block: Design) -> Floats:
        """Count by arm the rows, the treated, and the outcomes that are not 0 or 1.

        The last row is the arms' weights.
        """
        counts = 1.0 if block.frequencies is None else block.frequencies
        each = (
            np.ones(block.nobs),
            block.treatment[:, 0],
            ~np.isin(block.outcome, (0, 1)),
        )
        sums = [*(counts * x for x in each), block.weights]
        return np.array([np.bincount(self._arm(block), x, self.size) for x in sums])

    def cross_fit(self, fit: CrossFit) -> CrossFit:
        """Fit the propensities, then each arm's mean outcome and share of treated."""
        self._check_folds(fit)
        labels, names = self.assignment.labels, fit.data.names

        def yes_no(role: str) -> Binomial | None:
            # A caller's own regressor is left as it is, to predict outside 0 and 1.
            return Binomial() if fit.learners[role].traits.built_in else None

        modelled = np.arange(self.size == 2, self.size)  # two arms need one model
        propensity = Nuisance(
            PROPENSITY,
            tuple(labels[arm] for arm in modelled),
            (self.assignment.role,) * len(modelled),
            lambda block: self._arm(block)[:, None] == modelled,
            Binomial(),
        )
        outcome = Nuisance(
            OUTCOME,
            tuple(f"{names.outcome} | {label}" for label in labels),
            ("outcome",),
            lambda block: block.outcome,
            yes_no("outcome") if self.yes_no else None,
            arm=self._arm,
            extra=_learnt_propensity,
        )
        if fit.data.template.absorbed:
            fit = blocks.cross_fit(fit, propensity, outcome)
        else:
            fit = fit.learn(propensity)
            # Out of fold, it would make the outcome's terms depend on the folds.
            if (refit := fit.fitted[PROPENSITY].refit) and refit.change:
                steady = partial(_moved, PROPENSITY, to=_STEADY)
                rows = fit.data.blocks.map(steady, refit.change)
                fit = fit.with_data(replace(fit.data, blocks=rows))
                outcome = replace(outcome, extra=lambda block: block.columns[_STEADY])
            fit = fit.learn(outcome)
        return self._with_uptake(fit, yes_no("treatment"))

    def _with_uptake(self, fit: CrossFit, family: Binomial | None) -> CrossFit:
        """Fit the share of treated rows in each arm of an instrument."""
        labels, names = self.assignment.labels, fit.data.names
        for arm in np.flatnonzero(self._mixed):
            uptake = Nuisance(
                f"{UPTAKE} {arm}",
                (f"{names.treatments[0]} | {labels[arm]}",),
                ("treatment",),
                lambda block: block.treatment,
                family,
                partial(lambda arm, block: 1.0 * (self._arm(block) == arm), arm),
            )
            fit = fit.learn(uptake)
        return fit

    @property
    def _mixed(self) -> Bools:
        """The arms with treated and untreated rows. The others' uptake is known."""
        return (self.takers > 0) & (self.takers < self.counts)

    def _check_folds(self, fit: CrossFit) -> None:
        layout = fit.split.layout
        shape = layout.n_subfolds, self.size
        by_subfold = fit.data.blocks.reduce(
            lambda b: np.bincount(
                b.subfolds * self.size + self._arm(b), minlength=np.prod(shape)
            )
        ).reshape(shape)
        used = layout.fold_of[by_subfold.any(axis=1)]
        least = (layout.training @ by_subfold)[used].min(axis=0)
        if least.min() < 2:
            raise DataError(
                f"The arm {self.assignment.labels[least.argmin()]} is too small for "
                f"the folds: one of them has {least.min()} of its rows to train on. "
                "Its rows must lie in several folds, and so in several clusters. Use "
                "more folds or finer clusters, or merge the arm with another."
            )

    def sample(self, fit: CrossFit, findings: Findings) -> Sample:
        """Collect the score rows."""
        designs = fit.data.blocks
        (m,), floors = self._propensities(fit, [designs.map(_learnt_propensity)])
        rows = designs.map(partial(self._score_rows, floors), m).keep()
        return sample_of(rows, self.names, fit.data.sizes)

    def corrected(self, repeat: Repeat) -> Repeat:
        """Take the nuisances in sample, and balance each arm to the population."""
        fit, refit = repeat.fit, repeat.fit.fitted[OUTCOME].refit
        if refit is None:
            return repeat
        designs = fit.data.blocks
        for key, one in fit.fitted.items():
            if one.refit is not None and one.refit.change is not None:
                designs = designs.map(partial(_moved, key), one.refit.change)
        both = [x.map(_learnt_propensity) for x in (fit.data.blocks, designs)]
        (_, m), floors = self._propensities(fit, both)
        kept = repeat.sample.blocks.map(lambda rows: rows.columns["kept"])
        rows = designs.map(partial(self._score_rows, floors), m, kept).keep()
        sample, found = balanced(self.weighting, repeat.sample, rows, refit)
        return replace(repeat, sample=sample, correction=found)

    def is_steady(self, fit: CrossFit) -> bool:
        """Ask every learner."""
        return all(one.refit and one.refit.steady for one in fit.fitted.values())

    def _propensities(
        self, fit: CrossFit, learnt: list[Blocks[Floats]]
    ) -> tuple[list[Blocks[Floats]], Floats]:
        """Calibrate some propensities as the first, out of fold, need; give floors."""
        designs, blocked = fit.data.blocks, bool(fit.data.template.absorbed)
        # Without folds the propensities are a logit's own, and so already calibrated.
        calibrate = self.calibrate and fit.split.layout.k > 1

        def beside_arm(m: Blocks[Floats], arm: int) -> Blocks[Any]:
            return designs.map(partial(self._with_membership, arm), m)

        if blocked:
            shares = self._shares
            learnt = [
                blocks.propensities(fit.data, m, shares, calibrate) for m in learnt
            ]
        calibrations = [
            Calibration.fit(beside_arm(learnt[0], arm), self.counts.sum())
            for arm in range(self.size == 2, self.size)
            if calibrate and not blocked
        ]
        learnt = [m.map(partial(_of_every_arm, calibrations)).keep() for m in learnt]
        floors = propensity_floors(self.counts, self.weighting.on_treated, self.weights)
        if self.clip is not None:
            floors = np.full(self.size, max(self.clip, 1e-12))
        elif blocked:  # a block's own share is borne out by its rows
            floors = floors / 4
        elif calibrate:
            for arm in np.flatnonzero(floors).tolist():
                floors[arm] = max(floors[arm], tail_floor(beside_arm(learnt[0], arm)))
        return learnt, floors

    @property
    def _shares(self) -> Floats:
        return self.weights / self.weights.sum()

    def residuals(self, repeat: Repeat) -> tuple[Blocks[Floats], Floats]:
        """Give the arms less their propensities, and the outcome's residual."""
        sample = repeat.sample
        params = find("first", self.moment.bind(sample), sample).params

        def columns(rows: ScoreRows) -> Floats:
            arm, m, e = (rows.columns[x] for x in ("arm", "unclipped", "residuals"))
            u = (arm - m @ np.arange(m.shape[1])) * rows.columns.get("compared", 1.0)
            if e.shape[1] > 1:  # net of the uptake's own residual
                e = e[:, :1] - e[:, 1:] * (rows.columns["basis"] @ params)[:, None]
            return np.c_[
                u, e, np.ones(len(u)) if rows.weights is None else rows.weights
            ]

        return sample.blocks.map(columns), params

    def _with_membership(self, arm: int, block: Design, m: Floats) -> Any:
        return m[:, arm - self.size], 1.0 * (self._arm(block) == arm), block.row_weights

    def _score_rows(
        self, floors: Floats, block: Design, m: Floats, kept: Bools | None = None
    ) -> ScoreRows:
        arm, columns = self._arm(block), block.columns
        means, observed = [columns[OUTCOME]], [block.outcome]
        if self.names.instruments:
            known = np.ones((2, block.nobs, 1)) * (self.takers > 0)[:, None, None]
            uptake = [columns.get(f"{UPTAKE} {a}", known[a]) for a in (0, 1)]
            means.append(np.hstack(uptake))
            observed.append(block.treatment[:, 0])
        by_arm = np.stack(means, axis=1)  # (n, outcome and uptake, arms)
        divisors = m[:, :1] if self.weighting.on_treated else m
        columns = {
            "arm": arm,
            "means": by_arm,
            "residuals": np.transpose(observed) - by_arm[np.arange(len(arm)), :, arm],
            "unclipped": m,
            "propensity": np.clip(m, floors, 1 - floors.sum() + floors),
            "kept": divisors.min(axis=1) >= self.trim if kept is None else kept,
            "basis": arms.basis(self.encoder, block),
        }
        if block.absorbed:
            columns[blocks.COMPARED] = block.columns[blocks.COMPARED]
        scores = tuple(self.weighting.scores(columns))
        return ScoreRows(columns, scores=scores, **sampling(block))

    def misfit(self, r2: pd.Series, units: int) -> list[Note]:
        """Judge only the outcome models that the score uses, each by its own rows."""
        used = range(1 if self.estimand == "att" else self.size)
        names = [f"{self.names.outcome} | {self.assignment.labels[a]}" for a in used]
        judged = dict(zip(names, np.minimum(self.counts, units), strict=False))
        if not self.calibrate:
            judged |= {x: units for x in self.assignment.labels if x in r2}
        return [
            n for x, count in judged.items() for n in misfit_notes({x: r2[x]}, count)
        ]

    def report(self, fit: Fit, solution: Solution, repeat: Repeat) -> Fit:
        """Add the estimand in words, the overlap and the instrument's strength."""
        sample, labels, moment = repeat.sample, self.assignment.labels, self.weighting
        by_arm, histogram = overlap.by_arm(sample, moment, labels)
        table = by_arm.frame
        balance = overlap.balance(repeat.fit.data, sample, moment, labels)
        own = {
            "overlap": by_arm,
            "histogram": histogram,
            "balance": sections.Section(balance),
            "arms": vars(self.treatment),
        }
        kind = "LATE" if self.names.instruments else self.estimand.upper()
        fact = "Estimand", kind + ", trimmed" * bool(table["trimmed"].any())
        texts = self._in_words() + overlap.changes(table, self.trim)
        fit = replace(
            fit,
            left=tuple(fact if old[0] == "Moment" else old for old in fit.left),
            sections=own | fit.sections,
            notes=(*map(Note, texts), *fit.notes),
        )
        shares = overlap.unmatched(sample, self.counts, self.weights)
        if (data := repeat.fit.data).template.absorbed:
            drawn = self.counts / self.counts.sum()
            fit = fit.extended(*blocks.one_arm_notes(data, drawn, moment.on_treated))
        fit = fit.extended(
            *overlap.warning(shares, self.assignment, moment.on_treated),
            *arms.reference_notes(self.encoder, moment.on_treated),
        )
        if self.names.instruments:
            return _with_compliance(fit, solution.estimate, sample)
        floors = propensity_floors(self.counts, False, self.weights)
        totals = residual_fits(fit, repeat, floors, moment.on_treated)
        return fit.extended(correction=totals)

    def _in_words(self) -> list[str]:
        """Say what was estimated, and on whom."""
        reference, *others = self.treatment.labels
        arm, labels = (
            others[0] if len(others) == 1 else "each arm",
            self.assignment.labels,
        )
        name, whom = "average treatment effect (ATE)", "all rows"
        whom += " that trim keeps" * bool(self.trim)
        if self.names.instruments:
            name = "local average treatment effect (LATE)"
            whom = "the compliers, whose treatment the instrument changes"
        elif self.estimand == "att":
            name = "average effect on the treated (ATT)"
            whom = f"the rows with {arm}" if len(others) == 1 else "that arm's own rows"
        texts = [
            f"The estimand is the {name} of {arm} against {reference}, over {whom}."
        ]
        if self.names.varying:
            texts[0] += " The coefficients are its least-squares fit on the modifiers."
        if self.names.instruments and self._mixed.sum() == 1:
            known = self._mixed.argmin()
            taken = self.treatment.labels[int(self.takers[known] > 0)]
            texts += [
                f"Compliance is one-sided: all rows with {labels[known]} have {taken}."
            ]
        return texts


def _learnt_propensity(block: Design) -> Floats:
    return block.columns[PROPENSITY]


def _moved(key: str, block: Design, change: Floats, to: str = "") -> Design:
    return block.with_columns(**{to or key: block.columns[key] + change})


def _of_every_arm(calibrations: list[Calibration], m: Floats) -> Floats:
    """Give propensities that add up to one, from those that were modelled."""
    if calibrations:
        m = np.column_stack([f(x) for f, x in zip(calibrations, m.T, strict=True)])
    if m.shape[1] == 1:
        return np.hstack([1 - m, m])
    return (m + 1e-12) / (m + 1e-12).sum(axis=1, keepdims=True)


def _with_compliance(fit: Fit, estimate: Estimate, sample: Sample) -> Fit:
    """Add the instrument's effect on the treatment, and its t² as the F."""
    noise = np.diag(sample.cov(lambda rows: estimate.leverage(rows) - 1))
    columns = {"effective_f": 1 / np.maximum(noise, np.finfo(float).eps)}
    slope = cast(ScoreConditions, estimate.conditions).linear()[1]
    if np.count_nonzero(np.abs(slope) > 1e-12) == len(slope):  # one effect, or groups
        columns["compliers"] = np.abs(np.diag(slope))
    table = pd.DataFrame(columns, list(fit.names.treatments))
    headings = {"effective_f": "effective F", "compliers": "share of compliers"}
    section = sections.Section(table, "Instrument strength", headings, tuple(headings))
    return fit.extended(*strength.weak_instruments(table), instruments=section)
