"""The default learner: the lasso, then splines, products and trees where they gain.

1. Score tests on a subsample ask whether the lasso has missed anything (`screening`),
   in the controls or in the gaps between those that move together (`departures`).
2. If so, each target gets a basis grown for it, a surface and a network if they
   gain, and trees on the rest (`adaptive`).
3. That fit and the lasso's are mixed in the shares of least out-of-fold error.
4. The same is offered in sample, to correct an estimate (`lines`, `refits`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from statsmodels.genmod.families import Binomial

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.learners.adaptive import Fitted, Fitter, Subsample
from orthoreg.learners.base import (
    Block,
    FoldModels,
    Learned,
    LineBalancer,
    Task,
    Traits,
)
from orthoreg.learners.basis import LINE, Features
from orthoreg.learners.basis_regression import BasisRegression
from orthoreg.learners.blend import Blend, best_share
from orthoreg.learners.departures import Departures
from orthoreg.learners.errors import (
    error_products,
    first_of_own_arm,
    own_arm,
    residual_products,
)
from orthoreg.learners.least_squares import first_effects
from orthoreg.learners.lines import NARROW, fit_lines, fit_many
from orthoreg.learners.refits import flexible_refit, with_span
from orthoreg.learners.reproduced import REPRODUCED, keep_found_apart, keep_known_apart
from orthoreg.learners.screening import screen
from orthoreg.learners.surface_search import Budget
from orthoreg.linalg import one_thread
from orthoreg.notes import Note, listing, uncorrected

_MIN_ROWS = 25
_LEADING = 50  # the controls that the basis takes, if they are many
_GAPS, _RELATIVE = 20, 3  # departures from other controls and from effects, at most
_FEW_CENTRES, _MOST_CENTRES = 128, 1200


@dataclass(frozen=True)
class Auto:
    """The learner "auto"."""

    name: str = "auto"
    traits = Traits(repeated=True)

    def fit(self, task: Task, wanted: Sequence[int]) -> Learned:
        """Cross-fit the `wanted` targets."""
        lasso, wanted = fit_lines(task, wanted), list(wanted)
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
        wide = sample.n_controls > min(NARROW, sample.nobs // 4)
        fitted = own_arm(sample, pick.columns(task, _baseline(lasso, wide)))
        most = min(_LEADING, sample.nobs // 10) if wide else None
        missed, leading = screen(sample, fitted, k, most)
        in_gaps, gaps = _screen_departures(task, sample, leading, fitted)
        limits = _limits(task, sample)
        out_of_range = _out_of_range(task, lasso.predictions, limits)
        if not len(leading) or not (missed or in_gaps or out_of_range):
            return lasso
        with one_thread():
            features = Features.of(sample, np.sort(leading), task.n_arms, gaps)
            fitter = Fitter(task, pick, sample, features)
            notes = keep_known_apart(fitter, alone=any(inputs))
            found = _fit_flexibly(fitter, lasso, limits, wide, inputs, out_of_range)
        return replace(found, notes=(*found.notes, *notes))


def _screen_departures(
    task: Task, sample: Block, leading: Ints, fitted: Floats
) -> tuple[bool, Departures | None]:
    """Tell whether a fit missed something in any departures, and give the best."""

    def best(some: Departures | None, most: int) -> tuple[bool, Departures | None]:
        if some is None:
            return False, None
        most = min(most, len(some.columns) + 2, sample.nobs // 15)
        missed, first = screen(some.alone(sample), fitted, task.n_treatments, most)
        return missed, some.take(np.sort(first))

    missed, gaps = best(Departures.of(sample, leading), _GAPS)
    if task.demean is None:
        return missed, gaps
    # Net of the effects, a treatment's sources would be its residual, and an earlier
    # outcome would hold a row's own noise.
    sources = [name for one in task.picked() for name in one.sources]
    leading = leading[~np.isin(np.array(task.controls)[leading], sources)]
    in_levels, relative = best(Departures.from_effects(sample, leading), _RELATIVE)
    if relative is None or not in_levels or task.caution():
        return missed, gaps
    return True, relative if gaps is None else gaps.followed_by(relative)


def _baseline(lasso: Learned, wide: bool) -> Blocks[Floats]:
    """Give the lines in sample, unless they are so many that they would overfit."""
    change = None if wide else lasso.refit and lasso.refit.change
    return lasso.predictions.map(np.add, change) if change else lasso.predictions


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


def _out_of_range(task: Task, predictions: Blocks[Floats], limits: Floats) -> bool:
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


class _Member(NamedTuple):
    """One target's flexible fit, and its predictions."""

    fitted: Fitted
    held_out: Blocks[Floats]
    in_sample: Blocks[Floats]  # but for any lasso beneath it
    whole: Blocks[Floats]  # with that in sample too
    lines: LineBalancer | None = None  # for the first target


def _fit_flexibly(
    fitter: Fitter,
    lasso: Learned,
    limits: Floats,
    wide: bool,
    inputs: list[bool],
    out_of_range: bool,
) -> Learned:
    """Fit every target flexibly, and keep what lowers its out-of-fold error.

    `inputs` marks treatments and instruments, which must keep some variation.
    """
    task, t = fitter.task, len(fitter.task.targets)
    shares, slopes = np.zeros((t, task.n_arms)), np.zeros(t)
    kept: dict[int, _Member] = {}
    alone, offset = fitter.table.alone, lasso if wide else None
    caution, order = task.caution(), list(range(t - 1, -1, -1))
    # Post times a proxy of the group costs the treatment most of its variation, so the
    # treatment gets only those of such products that the outcome has kept.
    for j in task.track(sorted(order, key=inputs.__getitem__) if alone else order, t):
        if alone:
            fitter.allow_products(not inputs[j])
        two = bool(np.isfinite(limits[:, j]).all())
        given = list(range(1, 1 + task.n_treatments)) if j == 0 and not two else []
        ends = (float(limits[0, j]), float(limits[1, j])) if two else None
        budget = None if caution else _budget(fitter, j, inputs[j], two)
        if given and t > 1 + len(given):
            slopes[given], given = _instrumented(task, lasso, kept), []
        net = np.eye(t)[j] - slopes * (j == 0)
        sums = np.column_stack([net, np.eye(t)[:, given]])
        member = _fit_target(fitter, j, sums, ends, offset, budget)
        slopes[given] = member.fitted.slopes
        net[given] = -slopes[given]
        errors, counts = error_products(task, net, lasso.predictions, member.held_out)
        left = errors[:, 1, 1].sum() / max(errors[:, 0, 0].sum(), 1e-300)
        # In a few rows the classes can be separated by chance.
        separated = fitter.separated > (20 if left < 0.7 else 100)
        if inputs[j] and (separated or left < REPRODUCED):
            note = keep_found_apart(fitter, member.fitted.model, task.targets[j], left)
            # A logit, or clipping to the target's two values, would multiply them too.
            free = np.where(inputs, [[-np.inf], [np.inf]], limits)
            again = _fit_flexibly(fitter, lasso, free, wide, inputs, out_of_range=False)
            return replace(again, notes=(*again.notes, *note))
        shares[j] = list(map(_share, errors, counts))
        if member.fitted.model.basis.network:  # it has passed a test of its own
            shares[j] = 1.0
        if shares[j].any():
            kept[j] = member
    labels = tuple(
        _label(kept[j].fitted.model, share) if share else "lasso"
        for (j, _), share in np.ndenumerate(shares)
    )
    # One linear fit is no better than another, unless the lasso's runs wild.
    if set(labels) <= {"lasso", "ridge", "lasso+ridge"} and not out_of_range:
        return lasso
    order = sorted(kept)
    members = [kept[j] for j in order]
    each = lasso.models, *(one.fitted.model for one in members)
    net_blend, models = _blends(each, shares, slopes, limits)

    def mixed(lines: Blocks[Floats], others: list[Blocks[Floats]]) -> Blocks[Floats]:
        return lines.map(lambda *x: models.mix(net_blend.mix(*x)), *others).keep()

    held_out = mixed(lasso.predictions, [one.held_out for one in members])
    notes = *lasso.notes, *_gains(task, order, lasso.predictions, held_out)
    if caution:
        notes += (uncorrected(f", because {caution}."),)
    if caution or not task.refits:
        return Learned(held_out, models, labels, notes)
    lines = _baseline(lasso, wide)
    in_sample = mixed(lines, [one.in_sample for one in members])
    net, first = np.eye(t)[0] - slopes, kept.get(0)
    searched, unseen = len(fitter.weights), first.fitted.unseen if first else 0.0
    refit = flexible_refit(task, searched, unseen, net, lines, held_out, in_sample)
    if first is not None:
        refit = with_span(refit, fitter, first.fitted, first.in_sample, in_sample, net)
    refit = replace(refit, steady=not wide)
    if wide and lasso.refit:
        whole = mixed(_baseline(lasso, wide=False), [one.whole for one in members])
        change = whole.map(np.subtract, held_out).keep()
        balanced = first.lines if first else lasso.refit.lines
        refit = replace(refit, change=change, lines=balanced)
    return Learned(held_out, models, labels, notes, refit=refit)


def _instrumented(task: Task, lasso: Learned, kept: dict[int, _Member]) -> Floats:
    """Give the `first_effects`, by the residuals of the instruments' flexible fits."""
    some = [j for j in kept if j > task.n_treatments]

    def replaced(lines: Floats, *flexible: Floats) -> Floats:
        lines = lines.copy()
        for j, column in zip(some, flexible, strict=True):
            lines[:, [j]] = column
        return lines

    fitted = lasso.predictions.map(replaced, *(kept[j].held_out for j in some))
    return first_effects(task, residual_products(task, fitted))


def _budget(fitter: Fitter, j: int, is_input: bool, two_valued: bool) -> Budget:
    """Spend most on the outcome's surface, in which an estimate is corrected.

    With fixed effects each centre's function must be demeaned, which is slow.
    """
    task, k = fitter.task, fitter.task.n_treatments
    if j == 0 and not is_input and (task.family is None or task.n_arms > 1):
        most = _MOST_CENTRES if task.demean is None else 2 * _FEW_CENTRES
        return Budget(min(500 + task.nobs // 30, most), 5.0, networks=task.refits)
    # A treatment that is all but reproduced is fitted anew, or refused.
    budget = Budget(_FEW_CENTRES, 25.0, REPRODUCED / 4)
    # Only the residual that weighs the outcomes matters: an instrument's, if any. A
    # two-valued one says too little of a border.
    weighs = k and j > (k if len(task.targets) > 1 + k else 0)
    if two_valued or not (weighs and task.refits):
        return budget
    return budget._replace(networks=True, equation=fitter.sample.targets.T[: 1 + k])


def _blends(
    members: tuple[FoldModels, ...], shares: Floats, slopes: Floats, limits: Floats
) -> tuple[Blend, Blend]:
    """Mix the lasso with the flexible fits, which have (targets, arms) `shares`.

    The first target was learnt net of `slopes` times the others. Learnt whole, its
    error would not cancel the treatments' in y − θd, and leave a bias growing with θ.
    Gives the blend of the net targets, and then that of the targets themselves.
    """
    (t, n_arms), every = shares.shape, np.eye(shares.size)
    others = np.kron(np.outer(slopes, np.eye(t)[0]), np.eye(n_arms))
    flexible = np.diag(shares.ravel())[np.repeat(shares.any(axis=1), n_arms)]
    weights = np.vstack([(every - others) * (1 - shares.ravel()), flexible])
    net = Blend(members, weights, np.repeat(limits, n_arms, axis=1))
    return net, Blend((net,), every + others)


def _fit_target(
    fitter: Fitter,
    j: int,
    sums: Floats,
    ends: tuple[float, float] | None,
    lasso: Learned | None,
    budget: Budget | None,
) -> _Member:
    """Fit target j as the first of some `sums` of the targets, net of the others.

    With a `lasso`, there are too many controls for the basis to hold their lines. A
    lasso then does, and the two are fitted in turn.
    """
    task = fitter.task
    target = task.blocks.map(lambda block: block.targets.dot(sums))
    if lasso is None:
        found = fitter.fit(target, ends, False, budget)
        held_out, in_sample = fitter.predict(found.model)
        return _Member(found, held_out, in_sample, in_sample)
    family, slopes = None, np.empty(0)
    if ends is not None:
        family, rest = Binomial(), target.map(lambda y: (y - ends[0]) / np.ptp(ends))
    else:
        linear = task.blocks.map(own_arm, lasso.predictions)
        linear = linear.map(lambda x: x.dot(sums))
        left = target.map(np.subtract, linear)
        model, slopes, *_ = fitter.fit(left, None, False, None)
        curved = task.blocks.map(first_of_own_arm, fitter.predict(model)[0])
        target = target.map(lambda y: y @ np.r_[1, -slopes][:, None])
        rest = target.map(np.subtract, curved)
        rest = rest if task.demean is None else task.demean(rest)
    blocks = task.blocks.map(lambda block, y: replace(block, targets=y), rest)
    alone = replace(task, blocks=blocks, targets=(task.targets[j],), n_treatments=0)
    lines = lasso.refit.lines if lasso.refit and j == 0 else None
    base = fit_many(replace(alone, family=family), balanced=lines is not None)
    if lines and base.refit and base.refit.lines:  # which no curves obscure
        lines = lines.widened(base.refit.lines.prior)
    # Out of fold, the lasso's own errors would pass for curves.
    offset = _baseline(base, wide=False)
    columns = target.map(
        lambda *x: np.hstack(x), task.blocks.map(first_of_own_arm, offset)
    )
    found = fitter.fit(columns, ends, True, budget)
    held_out, in_sample, _, whole = fitter.predict(
        found.model, base.predictions, offset
    )
    model = replace(found.model, offset=base.models)
    found = found._replace(model=model, slopes=slopes)
    return _Member(found, held_out, in_sample, whole, lines)


def _share(errors: Floats, nobs: int) -> float:
    """Give the flexible fit's `best_share`, less a part that gains only by chance."""
    share = best_share(errors)
    least = np.array([1 - share, share]) @ errors @ [1 - share, share]
    if errors[0, 0] - least <= 6 * least / max(nobs, 1):
        return 0.0
    return 1.0 if errors[1, 1] - least <= 2 * least / nobs else share


def _label(model: BasisRegression, share: float) -> str:
    atoms = [term[0][1] for term in model.basis.terms if len(term) == 1]
    parts = {
        "lasso": share < 0.9,
        "splines": any(kind != LINE for kind in atoms),
        "products": any(len(term) > 1 for term in model.basis.terms),
        "surface": model.basis.surface is not None,
        "network": model.basis.network is not None,
        "trees": bool(model.trees),
    }
    if not any(list(parts.values())[1:]):
        parts["logit" if model.logit else "ridge"] = True
    label = "+".join(name for name, present in parts.items() if present)
    return label.replace("splines+products", "terms") if parts["network"] else label


def _gains(
    task: Task, improved: list[int], lasso: Blocks[Floats], final: Blocks[Floats]
) -> list[Note]:
    """Say how much lower the error is than the lasso's."""
    n_arms, gains = task.n_arms, []
    for j in improved:
        # With arms, the target has its first arm's name, and the gain is of them all.
        name = task.targets[j].partition(" | ")[0] if n_arms > 1 else task.targets[j]
        own = final.map(
            partial(np.take, indices=range(j * n_arms, (j + 1) * n_arms), axis=1)
        )
        errors = error_products(task, np.eye(len(task.targets))[j], lasso, own)[0].sum(
            axis=0
        )
        gain = 1 - errors[1, 1] / errors[0, 0]
        if gain >= 0.0005:  # the outcome may gain only net of the treatments
            gains.append(f"{gain:.{0 if gain > 0.1 else 1}%} for {name}")
    text = f"Beyond the lasso, out-of-fold squared error fell by {listing(gains)}."
    return [Note(text)] if gains else []
