"""The interactive model's first stage: its arms, nuisances and score rows."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from statsmodels.genmod.families import Binomial

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.crossfit.checks import Findings
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import CrossFit, Nuisance
from orthoreg.crossfit.partial import learn_on
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference.gmm import find
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import ScoreRows
from orthoreg.learners.base import in_subsample
from orthoreg.models.doubly_robust import Calibration, tail_floor
from orthoreg.models.estimand import Estimand, sample_of, sampling
from orthoreg.models.irm import arms, blocks, overlap, ratio
from orthoreg.models.irm.arms import Arms, arm_of
from orthoreg.models.irm.assignment import DESIGNED, Assignment
from orthoreg.models.irm.levels import MeanLayout
from orthoreg.models.irm.mean import OUTCOME, PROPENSITY, UPTAKE
from orthoreg.models.irm.score import DoublyRobust, differences
from orthoreg.notes import listing

_MIN_ARM = 5  # rows
# Rows of an experiment's arm. Each term learnt on them adds 0.001% to the variance.
_ENOUGH = 200_000
_STEADY = "propensity in sample"
# The arms whose propensity an estimand divides by, if not all.
DIVISORS = {"att": slice(1), "atu": slice(1, None)}


@dataclass
class ArmNuisances(Estimand):
    """The options of `irm`, and its steps up to the out-of-fold score."""

    estimand: str
    option: Assignment | None  # an experiment's propensities, as they were given
    clip: float | None
    trim: float
    calibrate: bool
    normalize: bool

    markers = frozenset({"instrument", "ratio"})
    weighting: DoublyRobust = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.design = self.option  # in the order of the arms, once they are known
        self.requests = self.option.requests if self.option else ()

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
        if self.estimand != "ate" and bool(names.instruments) != (
            self.estimand == "late"
        ):
            raise OrthoregError(
                'With instrument() irm gives the local average effect, "late", and '
                f'without it the others. Leave out estimand="{self.estimand}".'
            )
        bound = super().bind(encoder)
        arms.check_formula(encoder)
        bound.estimand = "late" if names.instruments else self.estimand
        effects, known = differences(arms.effect_arms(encoder)), bool(self.design)
        bound.weighting = DoublyRobust(effects, bound.estimand, self.normalize, known)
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
        self.yes_no = not (others.any() or self.encoder.roles.ratio)
        if self.counts.min() < _MIN_ARM:
            raise DataError(
                f"The arm {self.assignment.labels[self.counts.argmin()]} is too small "
                f"for the folds: it has {self.counts.min():.0f} of the rows, and irm "
                f"needs {_MIN_ARM}. Merge it with another arm, leave it out with "
                "subset=, or use plr."
            )
        labels = self.assignment.labels
        self.design = self.option and self.option.by_arm(labels, data)
        self.layout = MeanLayout.of(self.encoder, data, labels, self.estimand)
        if self.encoder.roles.ratio:
            ratio.check(self.encoder, data, self.layout)
        return data

    def informative(self, data: Dataset) -> Dataset:
        """Keep every row of an experiment in a block that has all the arms."""
        if not (self.design and data.template.absorbed):
            return data
        return blocks.pooled(data, self._arm, self.size)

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
        self._check_learners(fit)
        if not (self.design or fit.data.template.absorbed):
            fit = fit.learn(self._propensity)
            # Out of fold, it would make the outcome's terms depend on the folds.
            refit = fit.fitted[PROPENSITY].refit
            none = fit.data.blocks.map(lambda _: np.zeros(1))
            change = (refit and refit.change) or none
            rows = fit.data.blocks.map(partial(moved, PROPENSITY, to=_STEADY), change)
            fit = fit.with_data(replace(fit.data, blocks=rows))
        if self.encoder.roles.ratio:
            fit = ratio.linearised(fit, self.encoder, self.layout, self._pilot)
        return self._with_uptake(self._with_outcome(fit), _yes_no(fit, "treatment"))

    @property
    def _propensity(self) -> Nuisance:
        modelled = np.arange(self.size == 2, self.size)  # two arms need one model
        return Nuisance(
            PROPENSITY,
            tuple(self.assignment.labels[arm] for arm in modelled),
            (self.assignment.role,) * len(modelled),
            lambda block: self._arm(block)[:, None] == modelled,
            Binomial(),
        )

    def _with_outcome(self, fit: CrossFit) -> CrossFit:
        """Fit each arm's mean outcome and, within blocks, the propensities too."""
        outcome = Nuisance(
            OUTCOME,
            tuple(f"{self.names.outcome} | {x}" for x in self.assignment.labels),
            ("outcome",),
            lambda block: block.outcome,
            _yes_no(fit, "outcome") if self.yes_no else None,
            arm=self._arm,
            refits=not self.design,
        )
        if fit.data.template.absorbed:
            extra = None if self.design else _learnt_propensity
            fit = blocks.cross_fit(fit, self._propensity, replace(outcome, extra=extra))
            own = {OUTCOME: fit.fitted[OUTCOME]} if self.design else fit.fitted
            return replace(fit, fitted=own)
        if not self.design:
            return fit.learn(replace(outcome, extra=lambda x: x.columns[_STEADY]))
        # In an experiment the outcome's model only lowers the variance.
        shares = _ENOUGH * self.counts.sum() / self.counts / fit.data.nobs
        if shares.min() >= 1 or fit.split.layout.k == 1:
            return fit.learn(outcome)
        return learn_on(
            fit, outcome, lambda x: in_subsample(x.ranks, shares[self._arm(x)])
        )

    def _pilot(self, fit: CrossFit) -> Floats:
        """Give the coefficients of the arms' means, out of fold."""
        sample = self._of_means(self._sample(self._with_outcome(fit)))
        return find("first", self.moment.bind(sample), sample).params

    def _check_learners(self, fit: CrossFit) -> None:
        unused, used = fit.learners[self.assignment.role], fit.learners["outcome"]
        if self.design and unused.name not in (used.name, "auto"):
            raise OrthoregError(
                "With propensity= there is no propensity to learn, so the learner for "
                f"{self.assignment.role!r} would be ignored. Give one learner."
            )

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
        return self._sample(fit)

    def _sample(self, fit: CrossFit) -> Sample:
        (m,), floors = self._propensities(fit, [fit.data.blocks])
        rows = fit.data.blocks.map(partial(self._score_rows, floors), m).keep()
        return sample_of(rows, self.names, fit.data.sizes)

    def _propensities(
        self, fit: CrossFit, each: list[Blocks[Design]]
    ) -> tuple[list[Blocks[Floats]], Floats]:
        """Give some rows' propensities, calibrated as the first's need; and floors."""
        designs, blocked = fit.data.blocks, bool(fit.data.template.absorbed)
        # Without folds the propensities are a logit's own, and so already calibrated.
        calibrate = self.calibrate and fit.split.layout.k > 1 and not self.design
        read = self.design.propensities if self.design else _learnt_propensity
        learnt, asked = [x.map(read) for x in each], max(self.clip or 0, 1e-12)
        if self.design and not blocked:
            return learnt, np.full(self.size, asked if self.clip else 0.0)

        def beside_arm(m: Blocks[Floats], arm: int) -> Blocks[Any]:
            return designs.map(partial(self._with_membership, arm), m)

        if blocked:
            modelled = np.s_[:, (self.size == 2) - self.size :]
            how = self.weights / self.weights.sum(), calibrate, bool(self.design)
            learnt = [m.map(lambda x: x[modelled]) for m in learnt]
            learnt = [blocks.propensities(fit.data, m, *how) for m in learnt]
        calibrations = [
            Calibration.fit(beside_arm(learnt[0], arm), self.counts.sum())
            for arm in range(self.size == 2, self.size)
            if calibrate and not blocked
        ]
        learnt = [m.map(partial(_of_every_arm, calibrations)).keep() for m in learnt]
        floors = overlap.floors(self.estimand, self.counts, self.weights)
        if self.clip is not None or self.estimand == "overlap":
            floors = np.full(self.size, asked)
        elif blocked:  # a block's own share is borne out by its rows
            floors = floors / 4
        elif calibrate:
            for arm in np.flatnonzero(floors).tolist():
                floors[arm] = max(floors[arm], tail_floor(beside_arm(learnt[0], arm)))
        return learnt, floors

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
        # (n, outcome and uptake, arms)
        by_arm = np.stack(means, axis=1) if means[1:] else means[0][:, None]
        if kept is None:
            divisors = m[:, DIVISORS.get(self.estimand, slice(None))]
            kept = np.logical_and.reduce([x >= self.trim for x in divisors.T])
        ceilings = 1 - floors.sum() + floors
        columns = {
            "arm": arm,
            "means": by_arm,
            "residuals": np.transpose(observed) - by_arm[np.arange(len(arm)), :, arm],
            "unclipped": m,
            "propensity": np.clip(m, floors, ceilings) if floors.any() else m,
            "kept": kept,
            "basis": arms.basis(self.encoder, block),
        }
        if self.design:
            columns[DESIGNED] = self.design.propensities(block) if block.absorbed else m
        if block.absorbed:
            columns[blocks.COMPARED] = block.columns[blocks.COMPARED]
        scores = tuple(self.weighting.scores(columns))
        return ScoreRows(columns, scores=scores, **sampling(block))

    @property
    def _means_weighting(self) -> DoublyRobust:
        return replace(self.weighting, targets=self.layout.targets)

    def _scored_for_means(self, rows: ScoreRows) -> ScoreRows:
        scores = tuple(self._means_weighting.scores(rows.columns))
        return replace(rows, scores=scores, corrected=())

    def _of_means(self, sample: Sample) -> Sample:
        """Give the same rows the scores of the arms' means."""
        names = replace(sample.names, treatments=self.layout.coefficients)
        rows = sample.blocks.map(self._scored_for_means).keep()
        return replace(sample, blocks=rows, names=names)


def _yes_no(fit: CrossFit, role: str) -> Binomial | None:
    # A caller's own regressor is left as it is, to predict outside 0 and 1.
    return Binomial() if fit.learners[role].traits.built_in else None


def _learnt_propensity(block: Design) -> Floats:
    return block.columns[PROPENSITY]


def moved(key: str, block: Design, change: Floats, to: str = "") -> Design:
    """Add a change to a column, or store their sum under another key."""
    return block.with_columns(**{to or key: block.columns[key] + change})


def _of_every_arm(calibrations: list[Calibration], m: Floats) -> Floats:
    """Give propensities that add up to one, from those that were modelled."""
    if calibrations:
        m = np.column_stack([f(x) for f, x in zip(calibrations, m.T, strict=True)])
    if m.shape[1] == 1:
        return np.hstack([1 - m, m])
    return (m + 1e-12) / (m + 1e-12).sum(axis=1, keepdims=True)
