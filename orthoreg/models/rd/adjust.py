"""A function of the controls to subtract from the outcome (Noack, Olma and Rothe 2021).

It is the same on both sides, and each row's comes from other rows. So it leaves the
jump as it is, however well it fits, as long as the controls do not jump themselves.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from orthoreg._typing import Floats
from orthoreg.crossfit.engine import CrossFit, FittedNuisance, Nuisance
from orthoreg.crossfit.folds import Split
from orthoreg.crossfit.prepare import Options, Progress
from orthoreg.design import Design
from orthoreg.learners.shuffle import derive

_FAR = 0.02  # the weight of a row far from the cutoff, where one at it has 1


class Adjustment(NamedTuple):
    """What to subtract from the outcome and, in a fuzzy design, from the treatment."""

    values: Floats  # (rows, 1 or 2)
    fitted: dict[str, FittedNuisance]  # of the last repeat


def adjustment(
    splits: tuple[Split, ...],
    options: Options,
    x: Floats,
    reach: float,
    fuzzy: bool,
    progress: Progress,
) -> Adjustment:
    """Learn it on every split, most from the rows within a `reach`, and average."""
    rows = splits[0].data.blocks.gather()
    near = np.maximum(1 - np.abs(x) / reach, 0)
    weights, found = near + _FAR, []
    fitted: dict[str, FittedNuisance] = {}
    # Each side's own curve is taken off first, or the controls could stand in for it.
    powers = np.vander(np.tanh(x / reach), 4)
    curves = np.hstack([powers * (x < 0)[:, None], powers * (x >= 0)[:, None]])
    for j, role in enumerate(("outcome", "treatment")[: 1 + fuzzy]):
        target, name = rows.targets[:, j], rows.names.targets[j]
        if j and not any(np.ptp(target[(near > 0) & s]) for s in (x < 0, x >= 0)):
            found.append(0 * target)  # rdrobust must see that all near it comply
            continue
        left = _residuals(curves, target, weights * rows.row_weights)
        nuisance = Nuisance(
            name, (name,), (role,), _given(left), weight=_given(weights), refits=False
        )
        each = []
        for repeat, split in enumerate(splits):
            seed = derive(options.seed, repeat)
            fit = CrossFit(
                split, options.learners, seed, options.n_jobs, progress.track
            )
            fit = fit.learn(nuisance)
            each.append(fit.data.blocks.gather().columns[name][:, 0])
            fitted |= fit.fitted
        found.append(_scaled(np.mean(each, axis=0), target, x, near * rows.row_weights))
    return Adjustment(np.transpose(found), fitted)


def linear_part(controls: Floats, targets: Floats, x: Floats, near: Floats) -> Floats:
    """Give what a local regression on the controls subtracts."""
    root, scaled = np.sqrt(near)[:, None], controls - controls.mean(axis=0)
    scaled /= scaled.std(axis=0).clip(1e-300)
    coef = np.linalg.lstsq(np.c_[scaled, _lines(x)] * root, targets * root, None)[0]
    return scaled @ coef[: controls.shape[1]]


def _lines(x: Floats) -> Floats:
    """Give a line for each side."""
    x = x / np.abs(x).max()
    return np.array([x < 0, x >= 0, x.clip(max=0), x.clip(min=0)]).T


def _given(values: Floats) -> Callable[[Design], Floats]:
    return lambda _: values


def _residuals(terms: Floats, values: Floats, weights: Floats) -> Floats:
    root = np.sqrt(weights)
    return (
        values - terms @ np.linalg.lstsq(terms * root[:, None], values * root, None)[0]
    )


def _scaled(learnt: Floats, target: Floats, x: Floats, near: Floats) -> Floats:
    """Keep as much of a prediction as holds near the cutoff."""
    own = _residuals(_lines(x), learnt, near)
    slope = (near * own) @ target / max((near * own) @ own, 1e-300)
    return np.clip(slope, 0, 2) * (learnt - np.average(learnt, weights=near))
