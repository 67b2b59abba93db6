"""Cross-fit the nuisances that a model declares, in memory or on Dask."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.genmod.families import Family

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.crossfit import categories, contrasts, level_columns
from orthoreg.crossfit.absorb import Absorber
from orthoreg.crossfit.beside import beside_effects, label_dummies
from orthoreg.crossfit.cautions import caution
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.fixed_effects import FixedEffects
from orthoreg.crossfit.folds import Split
from orthoreg.crossfit.groups import cells
from orthoreg.crossfit.level_columns import LevelColumns
from orthoreg.crossfit.picked import picked_treatments
from orthoreg.crossfit.predictor import Part, Predictor, View, in_raw_terms
from orthoreg.design import Design, Names
from orthoreg.errors import DataError
from orthoreg.learners import joint_traits
from orthoreg.learners.base import Block, Learner, Refit, Task
from orthoreg.learners.least_squares import least_squares_slopes
from orthoreg.notes import Note, listing

_DENSE_BYTES = 1e9
VARIABLES = "variables"


@dataclass(frozen=True)
class Nuisance:
    """Conditional means given the controls, which a model's score needs.

    The functions take a block of rows, whose `columns` hold the out-of-fold predictions
    of the nuisances before this one. Its own arrive there under `key`, with a column
    per target or, with arms, per target and arm.
    """

    key: str
    names: tuple[str, ...]  # of the columns of the predictions
    roles: tuple[str, ...]  # per target: "outcome", "treatment" or "instrument"
    target: Callable[[Design], Floats] | None = None  # by default, Design.targets
    family: Family | None = None  # by default, least squares
    # Multiplies the rows' own weights. Rows of weight zero are not trained on.
    weight: Callable[[Design], Floats] | None = None
    arm: Callable[[Design], Ints] | None = None  # to fit each arm's mean
    extra: Callable[[Design], Floats] | None = None  # see Block.extra
    learner: Learner | None = None  # in place of the user's, as for a pilot fit
    partially_linear: bool = False  # the targets are y, treatments and instruments
    # Dummies of absorbed levels, which the learners see for their products.
    shown: tuple[int, ...] = ()
    refits: bool = True  # see `Task`, for both
    balances_lines: bool = True

    @classmethod
    def variables(cls, names: Names, **changes: Any) -> "Nuisance":
        """Declare the means of the outcome, the treatments and the instruments."""
        roles = ("outcome", *["treatment"] * len(names.treatments))
        roles += ("instrument",) * len(names.instruments)
        return replace(
            cls(VARIABLES, names.targets, roles, partially_linear=True), **changes
        )


@dataclass(frozen=True)
class Problem:
    """A nuisance as a learner's task, and the way back to the rows' own terms."""

    task: Task
    view: View
    targets: Blocks[Floats]  # before any effects are projected out
    absorber: Absorber | None = None
    effects: FixedEffects | None = None  # of the targets
    total_variance: Floats | None = None  # of the targets, before that

    @property
    def columns(self) -> Ints:
        """The positions of the task's controls among the design's."""
        columns = self.view.columns
        return np.arange(len(self.task.controls)) if columns is None else columns


@dataclass(frozen=True)
class FittedNuisance:
    """What is kept of a cross-fitted nuisance."""

    predictor: Predictor
    labels: tuple[str, ...]  # per column, the learner
    sums: Blocks[Any]  # see error_sums
    notes: tuple[Note, ...]
    refit: Refit | None = field(default=None, kw_only=True)

    @cached_property
    def table(self) -> pd.DataFrame:
        """Each column's ``learner``, and out-of-fold ``r2`` and ``rmse``."""
        weight, mean, spread, error = np.swapaxes(self.sums.reduce(lambda x: [x]), 0, 1)
        total = np.maximum(weight.sum(axis=0), 1e-300)
        between = weight * (mean - (weight * mean).sum(axis=0) / total) ** 2
        spread, error = (spread + between).sum(axis=0), error.sum(axis=0)
        r2 = 1 - error / np.where(spread > 0, spread, np.nan)
        columns = {"learner": self.labels, "r2": r2, "rmse": np.sqrt(error / total)}
        return pd.DataFrame(columns, list(self.predictor.names))


@dataclass(frozen=True)
class CrossFit:
    """One split of the rows, with the nuisances that have been fitted on it."""

    split: Split
    learners: Mapping[str, Learner]  # by role
    seed: int
    n_jobs: int | None
    track: Callable[[Iterable[Any], int], Iterable[Any]]
    net_outcome: bool = False  # see `contrasts.choose`
    sloped: tuple[str, ...] = ()  # see `Options`
    # The controls that are fitted on all rows, and the range to which raw values are
    # clipped; see `safeguard`.
    projected: Ints = field(default_factory=lambda: np.empty(0, dtype=int))
    bounds: Floats | None = None
    fitted: Mapping[str, FittedNuisance] = field(default_factory=dict)

    @property
    def data(self) -> Dataset:
        """The rows. Their `columns` hold the predictions so far."""
        return self.split.data

    def with_data(self, data: Dataset) -> "CrossFit":
        """Go on with changed columns, or with fewer rows in the same folds."""
        return replace(self, split=replace(self.split, data=data))

    @cached_property
    def variables(self) -> Problem:
        """The problem of `Nuisance.variables`, whose Gram matrices the checks share."""
        return self._pose(Nuisance.variables(self.data.names))

    def learn(self, nuisance: Nuisance) -> "CrossFit":
        """Fit a nuisance, and add its out-of-fold predictions to the rows."""
        plain = nuisance == Nuisance.variables(self.data.names)
        problem = self.variables if plain else self._pose(nuisance)
        learners = [nuisance.learner or self.learners[role] for role in nuisance.roles]
        task, mixing = problem.task, None
        whole = nuisance.partially_linear and nuisance.names == self.data.names.targets
        linear = joint_traits(learners).linear
        if whole and not linear and (levels := level_columns.find(self.data)):
            return self._learn_pooled(nuisance, problem, levels)
        if nuisance.partially_linear:
            mixing = contrasts.choose(
                task, self.data.names, problem.columns, learners, self.net_outcome
            )
        if mixing is not None:
            task = replace(task, blocks=task.blocks.map(mixing.apply))
        width = len(nuisance.names)
        unmix = np.eye(width) if mixing is None else mixing.unmix.T
        predictions, parts = [], []
        labels: dict[int, str] = {}  # by column, in the order of fitting
        notes: list[Note] = []
        effects = problem.effects
        for learner in {id(one): one for one in learners}.values():
            wanted = [j for j, one in enumerate(learners) if one is learner]
            own = [j * task.n_arms + a for j in wanted for a in range(task.n_arms)]
            classes = problem.absorber and learner.traits.classifier
            learned = learner.fit(_undemeaned(problem) if classes else task, wanted)
            fitted = learned.predictions
            if problem.absorber and effects and not learned.linear:
                # A nonlinear function of the controls is not itself demeaned.
                found = problem.absorber.fit(fitted := fitted.keep())[0]
                fitted = problem.absorber.residuals(fitted, found)
                effects += found.combine(-unmix[own].T)
            predictions.append(fitted)
            parts.append(Part(learned.models, unmix[own], problem.view))
            labels |= dict(zip(own, learned.labels, strict=True))
            notes += learned.notes
        if mixing is not None:
            parts.append(Part(mixing.common, np.eye(width), problem.view))
        for j, part in enumerate(parts):
            parts[j], own_effects = in_raw_terms(part, len(self.data.names.controls))
            effects = effects + own_effects if effects and own_effects else effects
        common = None if mixing is None else parts.pop()
        place = np.argsort(list(labels))
        finish = partial(_finish, place, mixing, bool(self.data.template.absorbed))
        done = problem.task.blocks.map(finish, problem.targets, *predictions).keep()
        result = FittedNuisance(
            Predictor(tuple(parts), effects, common, nuisance.names),
            tuple(labels[j] for j in range(width)),
            done.map(lambda both: both[1]),
            tuple(notes),
            refit=None
            if predictions[1:]
            else learned.refit and learned.refit.mixed(unmix),
        )
        return self._adding(nuisance.key, result, done)

    def _learn_pooled(
        self, nuisance: Nuisance, problem: Problem, levels: LevelColumns
    ) -> "CrossFit":
        """Learn few targets in place of a column per level; see `level_columns`."""
        first = levels.pooling.argmax(axis=0)  # each learnt target is named for one
        levels = levels.netting(least_squares_slopes(problem.task))
        fewer = replace(
            nuisance,
            names=tuple(nuisance.names[j] for j in first),
            roles=tuple(nuisance.roles[j] for j in first),
            target=lambda x: _for_nuisance(nuisance, x).targets @ levels.pooling,
        )
        fit, key = self.learn(fewer), nuisance.key
        found = fit.fitted[key]
        pooled = found.predictor.effects

        def own(block: Design) -> Floats:
            # The pooled effects hold each row's own noise, so the columns get others.
            fixed = pooled.predict(block) if pooled else 0.0
            return levels.own(block, block.columns[key] - fixed)

        rows = _all_for_nuisance(nuisance, fit.data)
        if levels.factor not in rows.names.absorbed:
            rows = rows.map(partial(categories.absorbing, [levels.factor]))
        absorber = Absorber.of(rows, self.projected)
        left = fit.data.blocks.map(
            lambda block, targets: targets[:, levels.columns] - own(block),
            problem.targets,
        )
        effects = absorber.fit(left)[0]

        def finish(design: Design, block: Block, targets: Floats) -> Any:
            raw = design.columns[key] @ levels.spreading
            raw += (own(design) + effects.predict(design)) @ levels.placing
            return raw, error_sums(block, block.targets - targets + raw)

        done = fit.data.blocks.map(finish, problem.task.blocks, problem.targets).keep()
        places = levels.spreading.argmax(axis=0)
        places[levels.columns] = levels.bases
        result = FittedNuisance(
            levels.predictor(found.predictor, effects, nuisance.names),
            tuple(found.labels[j] for j in places),
            done.map(lambda both: both[1]),
            found.notes,
            refit=found.refit
            and Refit(None, False, found.refit.span, lines=found.refit.lines),
        )
        return self._adding(key, result, done)

    def _adding(
        self, key: str, result: FittedNuisance, done: Blocks[Any]
    ) -> "CrossFit":
        blocks = self.data.blocks.map(
            lambda block, both: replace(block, columns=block.columns | {key: both[0]}),
            done,
        )
        changed = self.with_data(replace(self.data, blocks=blocks))
        return replace(changed, fitted={**self.fitted, key: result})

    def _pose(self, nuisance: Nuisance) -> Problem:
        data, t = _all_for_nuisance(nuisance, self.data), len(nuisance.roles)
        n_arms = len(nuisance.names) // t
        view = View(bounds=self.bounds)
        targets = data.blocks.map(lambda block: block.targets)
        least_squares = nuisance.family is None and nuisance.arm is None
        absorbs = least_squares and bool(data.template.absorbed or len(self.projected))
        controls, dummies = data.names.controls, label_dummies(data, self.sloped)
        if data.template.absorbed and not absorbs:  # the model fits the effects itself
            beside = beside_effects(data, dummies * (n_arms > 1))
            view = replace(view, columns=beside)
            controls = tuple(controls[j] for j in beside)

        def marked(block: Block, design: Design) -> Block:
            arms = None if nuisance.arm is None else nuisance.arm(design)
            extra = None if nuisance.extra is None else nuisance.extra(design)
            clusters = design.clusters[-1].codes if design.clusters else None
            block = replace(block, clusters=clusters, cells=cells(design))
            return replace(block, arms=arms, extra=extra)

        problem = Problem(
            Task(
                data.blocks if absorbs else data.blocks.map(view.block),  # type: ignore[arg-type]
                self.split.layout,
                data.nobs,
                nuisance.names[::n_arms],
                controls,
                self.seed,
                nuisance.family,
                n_arms,
                nuisance.roles.count("treatment") * nuisance.partially_linear,
                clustered=bool(data.template.clusters),
                caution=partial(caution, self.data),
                picked=partial(picked_treatments, self.data),
                refits=nuisance.refits,
                balances_lines=nuisance.balances_lines,
                n_jobs=self.n_jobs,
                track=self.track,
            ),
            view,
            targets,
        )
        if absorbs:
            linear = joint_traits(self.learners.values()).linear
            columns = beside_effects(data, nuisance.shown + dummies)
            problem = _demeaned(problem, data, columns, self.projected, not linear)
            problem = _keeping_apart(problem, dummies)
        blocks = problem.task.blocks.map(marked, self.data.blocks)
        return replace(problem, task=replace(problem.task, blocks=blocks))


def _all_for_nuisance(nuisance: Nuisance, data: Dataset) -> Dataset:
    """Leave the template as it is, since it lacks the rows' `columns`."""
    return replace(data, blocks=data.blocks.map(partial(_for_nuisance, nuisance)))


def _for_nuisance(nuisance: Nuisance, block: Design) -> Design:
    targets, weights = block.targets, block.weights
    if nuisance.target is not None:
        shape = block.nobs, len(nuisance.roles)
        targets = np.asfortranarray(
            np.reshape(nuisance.target(block), shape), dtype=float
        )
    if nuisance.weight is not None:
        weights = nuisance.weight(block) * (1.0 if weights is None else weights)
    return replace(block, targets=targets, weights=weights)


def _demeaned(
    problem: Problem, data: Dataset, columns: Ints, projected: Ints, with_raw: bool
) -> Problem:
    """Project the effects out of the targets and these `columns` of the controls."""
    names = data.names
    scattered = int(np.sum(columns >= data.template.dense.shape[1]))
    if (size := 8 * scattered * max(data.sizes)) > _DENSE_BYTES:
        raise DataError(
            f"Absorbing {listing(names.absorbed) or 'some controls'} would turn "
            f"{scattered:,} sparse controls into {size / 1e9:.1f} GB of dense ones. "
            "Move the categorical controls to absorb() too, or use fewer."
        )
    p, t = len(columns), len(problem.task.targets)

    def joined(block: Design) -> Floats:
        z = np.empty((block.nobs, p + t), order="F")
        block.control_columns(columns, z[:, :p])
        z[:, p:] = block.targets
        return z

    absorber, z = Absorber.of(data, projected), data.blocks.map(joined)
    effects, before = absorber.fit(z)
    z = z.map(effects.remove, absorber.regressors)
    left = z.map(
        lambda x, r: np.array([r.weighted(c) @ c for c in x.T]), absorber.regressors
    ).total()
    # Standardising would blow rounding noise up into a control.
    explained = effects.explains(left / absorber.weight, before)
    explained[:p] |= np.isin(columns, projected)
    varying, rows = np.flatnonzero(~explained[:p]), np.eye(p + t)
    view = View(columns, varying, effects.combine(rows[varying]), problem.view.bounds)

    def block(values: Floats, design: Design) -> Block:
        values[:, explained] = 0.0
        rest = design.weights, design.subfolds, design.ranks
        raw = view.raw(design) if with_raw else None
        return Block(values[:, :p], None, values[:, p:], *rest, raw)

    keys = [x for group, _ in absorber.groups for x in group.variables if not x.part]
    codes = [
        x.source for x in keys if isinstance(x.source, int) and any(names.discrete)
    ]
    task = replace(
        problem.task,
        blocks=z.map(block, data.blocks),
        controls=tuple(names.controls[j] for j in columns),
        demean=absorber.demean,
        n_levels=absorber.n_levels,
        # Unit times period would reproduce a treatment that units adopt.
        apart=tuple(np.flatnonzero(np.isin(columns, codes)).tolist()),
    )
    variance = np.where(effects.explains(before, 0 * before), 0.0, before)[p:]
    return Problem(
        task, view, problem.targets, absorber, effects.combine(rows[p:]), variance
    )


def _undemeaned(problem: Problem) -> Task:
    """Give a classifier its classes. The effects then come out of its predictions."""
    task, targets = problem.task, problem.targets
    blocks = task.blocks.map(lambda block, y: replace(block, targets=y), targets)
    return replace(task, blocks=blocks, demean=None)


def _keeping_apart(problem: Problem, dummies: tuple[int, ...]) -> Problem:
    """Let no product hold two absorbed groups, as it could reproduce a treatment."""
    places = np.flatnonzero(np.isin(problem.columns, dummies)).tolist()
    task = replace(problem.task, apart=(*problem.task.apart, *places))
    return replace(problem, task=task)


def _finish(
    place: Ints,
    mixing: contrasts.Contrasts | None,
    absorbed: bool,
    block: Block,
    targets: Floats,
    *parts: Floats,
) -> tuple[Floats, Floats]:
    """Give a block's predictions of the targets themselves, and its `error_sums`."""
    fitted = parts[0] if len(parts) == 1 else np.hstack(parts)[:, place]
    if mixing is not None:
        fitted = fitted @ mixing.unmix.T + mixing.common.predict(block)
    raw = fitted if block.targets is targets else targets - block.targets + fitted
    if absorbed:  # R² is then within the fixed effects
        return raw, error_sums(block, fitted)
    return raw, error_sums(replace(block, targets=targets), raw)


def error_sums(block: Block, fitted: Floats) -> Floats:
    """Give per column its rows' weight, mean, sum of squares and squared error."""
    n_arms, sums = fitted.shape[1] // block.targets.shape[1], []
    weights = np.ones(block.nobs) if block.weights is None else block.weights
    for j, column in enumerate(fitted.T):
        target = block.targets[:, j // n_arms]
        own = weights if block.arms is None else weights * (block.arms == j % n_arms)
        weight = own.sum()
        mean = own @ target / weight if weight else 0.0
        sums.append(
            [weight, mean, own @ (target - mean) ** 2, own @ (target - column) ** 2]
        )
    return np.array(sums).T
