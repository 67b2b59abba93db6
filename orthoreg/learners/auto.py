"""The default learner: the lasso, then splines, products and trees where they gain.

1. Score tests on a subsample ask whether the lasso has missed anything (`screening`).
2. If so, each target gets a basis grown for it, and trees on the rest (`adaptive`).
3. That fit and the lasso's are mixed in the shares of least out-of-fold error.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from statsmodels.genmod.families import Binomial

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks, add_each
from orthoreg.errors import IdentificationError
from orthoreg.learners.adaptive import Adaptive, Fitter, Subsample, own_arm
from orthoreg.learners.base import Block, FoldModels, Learned, Task, Traits
from orthoreg.learners.basis import LINE
from orthoreg.learners.linear import Linear, in_order
from orthoreg.learners.screening import screen
from orthoreg.notes import Note, listing
from orthoreg.saved import record

_LASSO = Linear("lasso")
KEPT_APART = "Those products stay out"
_MIN_ROWS = 50
_NARROW = 160  # with more controls, the basis takes the leading ones
_LEADING = 50


@record("auto_member")
@dataclass(frozen=True)
class Member:
    """One target's flexible fit, which with many controls builds on a lasso."""

    adaptive: Adaptive
    base: FoldModels | None

    def predict(self, block: Block, fold: int | None) -> Floats:
        """Predict by one fold or by all, with a column per arm."""
        n_arms = self.adaptive.basis.features.n_arms
        scores = self.adaptive.scores(block)
        offset = None if self.base is None else _linear(self.base, n_arms, block, fold)
        score = scores.mean(axis=2) if fold is None else scores[..., fold]
        return self.adaptive.mean(score, offset)


def _linear(models: FoldModels, width: int, block: Block, fold: int | None) -> Floats:
    if fold is None:
        return models.predict(block)
    fits = (models.by_fold(j)[fold] for j in range(width))
    return np.column_stack([fit.predict(block.dense) for fit in fits])


@record("auto_blend")
@dataclass(frozen=True)
class Blend:
    """How the lasso's predictions and the flexible ones are put together."""

    shares: Floats  # (targets, arms), of the flexible fit
    # The first target is learnt net of `slopes` times the others. Learnt whole, its
    # error would not cancel the treatments' in y − θd, and leave a bias growing with θ.
    slopes: Floats
    limits: Floats  # (2, targets)

    def __call__(self, lasso: Floats, *flexible: Floats) -> Floats:
        """Mix columns per target and arm; `flexible` are those with a share."""
        mixed = lasso.reshape(len(lasso), *self.shares.shape).copy()
        mixed[:, 0] -= self.slopes @ mixed
        for j, values in zip(
            np.flatnonzero(self.shares.any(axis=1)), flexible, strict=True
        ):
            mixed[:, j] = (1 - self.shares[j]) * mixed[:, j] + self.shares[j] * values
        mixed = np.clip(mixed, *self.limits[..., None])
        mixed[:, 0] += self.slopes @ mixed
        return np.asfortranarray(mixed.reshape(lasso.shape))


@record("auto_folds")
@dataclass(frozen=True)
class AutoFolds:
    """The fold models of every target."""

    lasso: FoldModels
    members: tuple[Member, ...]
    blend: Blend
    width: int

    def predict(self, block: Block, fold: int | None = None) -> Floats:
        """Predict new rows, by the mean over folds unless one is named."""
        lasso = _linear(self.lasso, self.width, block, fold)
        return self.blend(lasso, *(one.predict(block, fold) for one in self.members))

    def by_fold(self, column: int) -> list[Any]:
        """Give each fold's model of one column."""
        n_folds = len(self.lasso.by_fold(column))
        return [AutoFit(self, column, fold) for fold in range(n_folds)]


@dataclass(frozen=True, repr=False)
class AutoFit:
    """One fold's fit of one target."""

    models: AutoFolds
    column: int
    fold: int
    columns: tuple[str, ...] = ()

    def predict(self, controls: Any) -> Floats:
        """Predict from an array or a frame with a column per control."""
        dense = in_order(controls, self.columns)
        ranks = np.arange(len(dense))
        block = Block(dense, None, dense[:, :0], None, 0 * ranks, ranks)
        return self.models.predict(block, self.fold)[:, self.column]


@dataclass(frozen=True)
class Auto:
    """The learner "auto"."""

    name: str = "auto"
    traits = Traits(repeated=True)

    def fit(self, task: Task, wanted: Sequence[int]) -> Learned:
        """Cross-fit the `wanted` targets."""
        lasso, wanted = _LASSO.fit(task, wanted), list(wanted)
        lasso = replace(lasso, predictions=lasso.predictions.keep())
        k = task.n_treatments
        k *= wanted[: 1 + k] == list(range(1 + k))
        blocks = task.blocks.map(lambda x: replace(x, targets=x.targets[:, wanted]))
        names = tuple(task.targets[j] for j in wanted)
        inputs = [bool(task.n_treatments and j) for j in wanted]
        task = replace(task, blocks=blocks, targets=names, n_treatments=k)
        pick = Subsample.of(task)
        sample = pick.gather(blocks)
        if sample.nobs < _MIN_ROWS or not task.controls:
            return lasso
        fitted = own_arm(sample, pick.columns(task, lasso.predictions))
        missed, ranked = screen(sample, fitted, k)
        limits = _limits(task, sample)
        strays = _strays(task, lasso.predictions, limits)
        if not len(ranked) or not (missed or strays):
            return lasso
        wide = sample.n_controls > min(_NARROW, sample.nobs // 4)
        leading = ranked[: min(_LEADING, sample.nobs // 10)] if wide else ranked
        fitter = Fitter(task, pick, sample, np.sort(leading))
        return _climb(fitter, lasso, limits, wide, inputs, strays)


def _limits(task: Task, sample: Block) -> Floats:
    """Give the values of each two-valued target, and infinities for the others."""
    limits = np.outer([-np.inf, np.inf], np.ones(len(task.targets)))
    if isinstance(task.family, Binomial):
        return np.outer([0.0, 1.0], np.ones(len(task.targets)))
    if task.family is not None:
        limits[0] = np.where(sample.targets.min(axis=0) >= 0, 1e-9, -np.inf)
        return limits
    ends = np.array([sample.targets.min(axis=0), sample.targets.max(axis=0)])

    def others(block: Block) -> Ints:
        rows = slice(None) if block.weights is None else block.weights > 0
        return (block.targets[rows, None] != ends).all(axis=1).sum(axis=0)

    two = (others(sample) == 0) & (ends[0] < ends[1]) & (task.demean is None)
    return np.where(two.any() and two & (task.blocks.reduce(others) == 0), ends, limits)


def _strays(task: Task, predictions: Blocks[Floats], limits: Floats) -> bool:
    """Tell whether a prediction is past its limits, or far past all of its target."""

    def extremes(block: Block, fitted: Floats) -> Floats:
        both = block.targets, own_arm(block, fitted)
        return np.array(
            [[(s * x).max(0, initial=-np.inf) for s in (-1, 1)] for x in both]
        )

    each = task.blocks.map(extremes, predictions)
    ends, fitted = each.reduce(np.copy, lambda a, b: np.maximum(a, b))
    far = ends + ends.sum(axis=0) / 4
    return bool((fitted > np.minimum(far, limits * [[-1], [1]])).any())


def _climb(
    fitter: Fitter,
    lasso: Learned,
    limits: Floats,
    wide: bool,
    inputs: list[bool],
    strays: bool,
) -> Learned:
    """Fit every target flexibly, and keep what lowers its out-of-fold error.

    `inputs` marks treatments and instruments, which must keep some variation.
    """
    task, t = fitter.task, len(fitter.task.targets)
    shares, slopes, kept = np.zeros((t, task.n_arms)), np.zeros(t), {}
    alone = fitter.table.alone
    for j in task.track(range(t - 1, -1, -1), t):
        if alone and not inputs[j]:
            fitter.allow_products()
        two = np.isfinite(limits[:, j]).all()
        given = list(range(1, 1 + task.n_treatments)) if j == 0 and not two else []
        ends = (float(limits[0, j]), float(limits[1, j])) if two else None
        member, predicted, slopes[given] = _fit_target(
            fitter, j, given, ends, lasso.predictions if wide else None
        )
        # Post times a proxy of the group costs the treatment most of its variation, so
        # the treatment gets such products only if the outcome has shown some.
        if alone and not inputs[j] and fitter.uses_products():
            fitter.keep_apart([])
            return _climb(fitter, lasso, limits, wide, inputs, strays)
        net = np.eye(t)[j] - slopes
        errors, counts = _error_products(task, net, lasso.predictions, predicted)
        left = errors[:, 1, 1].sum() / max(errors[:, 0, 0].sum(), 1e-300)
        # In a few rows the classes can be separated by chance.
        separated = fitter.separated > (20 if left < 0.7 else 100)
        if inputs[j] and (separated or left < 1e-3):
            note = _keep_apart(fitter, member.adaptive, task.targets[j], left)
            # A logit, or clipping to the target's two values, would multiply them too.
            free = np.where(inputs, [[-np.inf], [np.inf]], limits)
            again = _climb(fitter, lasso, free, wide, inputs, strays=False)
            return replace(again, notes=(*again.notes, *note))
        shares[j] = list(map(_share, errors, counts))
        if shares[j].any():
            kept[j] = member, predicted
    labels = tuple(
        _label(kept[j][0], share) if share else "lasso"
        for (j, _), share in np.ndenumerate(shares)
    )
    # One linear fit is no better than another, unless the lasso's runs wild.
    if set(labels) <= {"lasso", "ridge", "lasso+ridge"} and not strays:
        return lasso
    blend, order = Blend(shares, slopes, limits), sorted(kept)
    predictions = lasso.predictions.map(blend, *(kept[j][1] for j in order)).keep()
    models = AutoFolds(
        lasso.models, tuple(kept[j][0] for j in order), blend, shares.size
    )
    notes = *lasso.notes, *_gains(task, order, lasso.predictions, predictions)
    return Learned(predictions, models, labels, notes)


def _keep_apart(fitter: Fitter, model: Adaptive, name: str, left: float) -> list[Note]:
    """Keep out the products that reproduce a treatment, or refuse if that cannot do.

    The `model` leaves that share of the lasso's error.
    """
    table, features = fitter.table, fitter.curved(model)
    columns = table.basis.features.columns[features]
    shown = listing([fitter.task.controls[j] for j in columns], 4)
    distinct = [len(table.sorted[j].ends) / table.z.shape[1] for j in features]
    # Measurements alone leave no groups that could be compared with each other.
    hopeless = len(features) < 2 or min(distinct) > 0.1
    if (hopeless and left < 0.1) or (left < 1e-3 and table.apart >= set(features)):
        raise IdentificationError(
            f"{name} is a function of {shown or 'the controls'}, so no rows that are "
            "alike in the controls differ in it, and a flexible learner cannot tell "
            "its effect from theirs. Remove the controls that it is computed from or, "
            'if they act linearly, use learner="lasso".'
        )
    fitter.keep_apart(features, alone=True)
    text = (
        f"Products of {shown} would reproduce {name}, as in a difference in "
        f"differences. {KEPT_APART}, so the estimate takes the effects of "
        "these controls to add up."
    )
    return [] if hopeless else [Note(text)]


def _fit_target(
    fitter: Fitter,
    j: int,
    given: list[int],
    ends: tuple[float, float] | None,
    lasso: Blocks[Floats] | None,
) -> tuple[Member, Blocks[Floats], Floats]:
    """Fit target j net of the `given` ones.

    With the `lasso`'s predictions there are too many controls for the basis to hold
    their lines. A lasso then does, and the two are fitted in turn.
    """
    task = fitter.task
    target = task.blocks.map(lambda block: block.targets[:, [j, *given]])
    if lasso is None:
        model, slopes = fitter.fit(target, ends, offset=False)
        return Member(model, None), fitter.held_out(model, None), slopes
    family, slopes = None, np.empty(0)
    if ends is not None:
        family, rest = Binomial(), target.map(lambda y: (y - ends[0]) / np.ptp(ends))
    else:
        linear = task.blocks.map(lambda x, fit: own_arm(x, fit)[:, [j, *given]], lasso)
        left = target.map(np.subtract, linear)
        model, slopes = fitter.fit(left, None, offset=False)
        curved = task.blocks.map(_own, fitter.held_out(model, None))
        target = target.map(lambda y: y @ np.r_[1, -slopes][:, None])
        rest = target.map(np.subtract, curved)
        rest = rest if task.demean is None else task.demean(rest)
    blocks = task.blocks.map(lambda block, y: replace(block, targets=y), rest)
    alone = replace(task, blocks=blocks, targets=(task.targets[j],), n_treatments=0)
    base = _LASSO.fit(replace(alone, family=family), [0])
    offset = base.predictions.keep()
    columns = target.map(lambda *x: np.hstack(x), task.blocks.map(_own, offset))
    model = fitter.fit(columns, ends, offset=True)[0]
    return Member(model, base.models), fitter.held_out(model, offset), slopes


def _own(block: Block, values: Floats) -> Floats:
    return own_arm(replace(block, targets=block.targets[:, :1]), values)


def _error_products(
    task: Task, net: Floats, lasso: Blocks[Floats], other: Blocks[Floats]
) -> tuple[Floats, Ints]:
    """Sum the products of two fits' errors in the combination `net` of targets.

    Gives them for each arm, (arms, 2, 2), with its number of rows.
    """

    def errors(block: Block, lasso: Floats, other: Floats) -> Floats:
        both = own_arm(block, lasso) @ net, _own(block, other)[:, 0]
        return np.array(block.targets @ net - both).T

    def products(block: Block, errors: Floats) -> tuple[Floats, Ints]:
        weights = np.ones((1, block.nobs)) * (
            1 if block.weights is None else block.weights
        )
        if block.arms is not None:
            weights = weights * (np.arange(n_arms)[:, None] == block.arms)
        return errors.T * weights[:, None] @ errors, np.count_nonzero(weights, axis=1)

    both, n_arms = task.blocks.map(errors, lasso, other), task.n_arms
    both = both if task.demean is None else task.demean(both)
    return task.blocks.map(products, both).reduce(tuple, add_each)


def _share(errors: Floats, nobs: int) -> float:
    """Give the flexible fit's share in the mixture of least error.

    A part that gains no more than chance would is left out.
    """
    (lasso, both), (_, flexible) = errors
    share = np.clip((lasso - both) / max(lasso - 2 * both + flexible, 1e-300), 0, 1)
    least = np.array([1 - share, share]) @ errors @ [1 - share, share]
    if lasso - least <= 6 * least / max(nobs, 1):
        return 0.0
    return 1.0 if flexible - least <= 2 * least / nobs else float(share)


def _label(member: Member, share: float) -> str:
    model = member.adaptive
    atoms = [term[0][1] for term in model.basis.terms if len(term) == 1]
    parts = {
        "lasso": share < 0.9,
        "splines": any(kind != LINE for kind in atoms),
        "products": any(len(term) > 1 for term in model.basis.terms),
        "trees": bool(model.trees),
    }
    if not any(list(parts.values())[1:]):
        parts["logit" if model.logit else "ridge"] = True
    return "+".join(name for name, present in parts.items() if present)


def _gains(
    task: Task, climbed: list[int], lasso: Blocks[Floats], final: Blocks[Floats]
) -> list[Note]:
    """Say how much lower the error is than the lasso's."""
    n_arms, gains = task.n_arms, []
    for j in climbed:
        own = final.map(
            partial(np.take, indices=range(j * n_arms, (j + 1) * n_arms), axis=1)
        )
        errors = _error_products(task, np.eye(len(task.targets))[j], lasso, own)[0].sum(
            axis=0
        )
        gain = 1 - errors[1, 1] / errors[0, 0]
        if gain >= 0.0005:  # the outcome may gain only net of the treatments
            gains.append(f"{gain:.{0 if gain > 0.1 else 1}%} for {task.targets[j]}")
    text = f"Beyond the lasso, out-of-fold squared error fell by {listing(gains)}."
    return [Note(text)] if gains else []
