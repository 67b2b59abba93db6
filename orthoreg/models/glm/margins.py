"""Average marginal effects, debiased for the error in the learnt index.

The mean of m(η, θ) is estimated by that of m + (∂m/∂η)·(y − μ) / μ′. The second term
makes it orthogonal to errors in η (Chernozhukov, Newey and Singh 2022).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from statsmodels.genmod.families import Binomial, Family, links

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks, add_each
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.design import Design
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.inference.effects import Effects, Influence
from orthoreg.inference.gmm import solve
from orthoreg.inference.score import ScoreRows
from orthoreg.models.estimand import Repeat, Solution, sampling
from orthoreg.models.glm import moves, observed
from orthoreg.models.glm.family import second_derivative
from orthoreg.models.glm.irls import ETA, RESIDUAL
from orthoreg.models.glm.moves import Move
from orthoreg.models.plr.moments import First
from orthoreg.results.mean import with_treatment

METHODS = ("dydx", "eyex", "dyex", "eydx")
_NO_LOG = (
    "Some absorbed levels have one outcome only, so the log of their chance is "
    'unknown. Use method="dydx" or "dyex", or family="poisson".'
)


class Margins(TypedDict):
    """What ``get_margeff`` reads. Results need not keep the rows that it is from."""

    methods: dict[str, Effects | str]  # the effects, or why there are none
    shortfall: float  # the share by which small levels may understate them
    inflated: NotRequired[Effects | None]  # the θ in the index, if it is inflated


class RowEffects(NamedTuple):
    """A block's marginal effects m(η, θ), with a column for each treatment."""

    values: Floats
    slopes: Floats  # ∂m/∂η
    gradient: Floats  # the weighted sum of ∂m/∂θ, shape (treatments, effects)

    def debiased(self, block: Design) -> Floats:
        """Give m + (∂m/∂η)·(y − μ) / μ′."""
        return self.values + self.slopes * block.columns[RESIDUAL][:, None]


# Gives the weighted mean of the debiased rows, under these names.
Average = Callable[[Blocks[RowEffects], tuple[str, ...]], Effects]


def dilution(data: Dataset, family: Family) -> float:
    """Give what an average effect is proportional to, when levels are dropped.

    Those that are always 0 or 1 add nothing to the sum over rows. With the log link,
    each row adds its outcome times the effect.
    """
    weight, total = data.blocks.reduce(
        lambda b: np.array([b.row_weights.sum(), b.row_weights @ b.outcome])
    )
    if isinstance(family.link, links.Log):
        return total / weight
    return 1 / weight if isinstance(family, Binomial) else 1.0


def average_effects(
    encoder: Encoder,
    family: Family,
    data: Dataset,
    given: float,
    params: Floats,
    average: Average,
    index_params: Floats | None = None,
) -> Margins:
    """Work out every method, on rows that have the columns `ETA` and `RESIDUAL`.

    `given` is the `dilution` before any rows were dropped. Levels with few rows inflate
    the `index_params` and deflate μ′, and the two cancel in a slope of the mean.
    """
    try:
        each = moves.find(encoder, data.blocks)
    except OrthoregError as error:
        return Margins(methods=dict.fromkeys(METHODS, str(error)), shortfall=0.0)
    share, names = given / dilution(data, family), tuple(move.name for move in each)
    dropped = isinstance(family, Binomial) and share < 1 - 1e-9
    dummies = any(move.dummy for move in each)
    found: dict[str, Effects | str] = {}
    for method in METHODS:
        of_mean = method.startswith("dy")
        if dropped and not of_mean and not isinstance(family.link, links.Log):
            found[method] = _NO_LOG
            continue
        theta = index_params if of_mean and index_params is not None else params
        for dummy in (False, True) if dummies and method.endswith("dx") else (False,):
            function = partial(_row_effects, family.link, each, method, dummy, theta)
            effects = average(data.blocks.map(function).keep(), names)
            scale = np.eye(len(names)) * (share if of_mean else 1.0)
            found[f"{method}, dummy" if dummy else method] = effects.map(scale, names)
    return Margins(methods=found, shortfall=_shortfall(data) if dropped else 0.0)


def _row_effects(
    link: Any, each: list[Move], method: str, dummy: bool, params: Floats, block: Design
) -> RowEffects:
    eta, weights = block.columns[ETA], block.row_weights
    first, second = link.inverse_deriv(eta), second_derivative(link, eta)
    if method.startswith("ey"):
        mean = link.inverse(eta)
        first, second = first / mean, second / mean - (first / mean) ** 2
    values, slopes = np.zeros((2, len(each), block.nobs))
    gradient = np.zeros((len(each), len(params)))
    for j, move in enumerate(each):
        if not (dummy and move.dummy):
            at, x = _by_effect(move, block, move.slope(block))
            times = move.value(block) if method.endswith("ex") else 1.0
            change = times * (x @ params[at])
            values[j], slopes[j] = first * change, second * change
            gradient[j, at] = _total(weights * first * times, x)
            continue
        at, own = _by_effect(move, block, block.treatment[:, move.columns])
        rest = eta - own @ params[at]
        for sign, end in zip((-1, 1), move.ends, strict=True):
            x = _by_effect(move, block, move.at(block, end))[1]
            index = rest + x @ params[at]
            level, rise = link.inverse(index), link.inverse_deriv(index)
            if method == "eydx":
                level, rise = np.log(level), rise / level
            values[j] += sign * level
            slopes[j] += sign * rise
            gradient[j, at] += sign * (_total(weights * rise, x) - weights * rise @ own)
    return RowEffects(values.T, slopes.T, gradient)


def _total(weights: Floats, x: Any) -> Floats:
    """Sum the weighted rows of x, of which one may stand for all."""
    return weights @ x if x.shape[0] == len(weights) else weights.sum() * x[0]


def _by_effect(move: Move, block: Design, values: Floats) -> tuple[Any, Any]:
    """Give the effects that a move's columns belong to, and a column for each."""
    if not move.encoder.by_level:
        return move.columns, values
    treatment = np.zeros(block.treatment.shape)
    treatment[:, move.columns] = values
    return slice(None), move.encoder.treatment_matrix(with_treatment(block, treatment))


def _shortfall(data: Dataset) -> float:
    """Gauge the share of a chance's average slope that small levels do not show.

    In simulations it is near s² / T³, with T rows to a level, within which the index
    has the variance s².
    """

    def sums(block: Design) -> list[Floats]:
        counts = block.counts
        powers = counts * block.columns[ETA] ** np.c_[:3]
        return [
            np.array([np.bincount(f.codes, x, len(f.levels)) for x in powers])
            for f in block.absorbed
        ]

    found = (x[:, x[0] > 0] for x in data.blocks.reduce(sums, add_each))
    count, total, squares = max(found, key=np.size)
    rows, within = count.mean(), np.sum(squares - total**2 / count) / count.sum()
    # The fitted index is T / (T − 1) times too steep, and demeaning costs a row.
    return float(within * (rows - 1) / rows**4)


class IndexErrors:
    """The θ in the fitted index as `effects`, and the averages that depend on it.

    Absorbed levels with few rows inflate that θ beyond the reported one.
    """

    def __init__(self, repeat: Repeat, solution: Solution, reported: Effects) -> None:
        self.fit, self.blocks, sample = (
            repeat.fit,
            repeat.fit.data.blocks,
            repeat.sample,
        )
        self.textbook = self.fit.split.layout.k == 1
        weight = self.blocks.reduce(lambda block: block.row_weights.sum())
        self.sample = replace(sample, weight=weight)
        index: Any = self.fit.fitted[VARIABLES]
        estimate, sample = solution.estimate, sample.uncorrected
        if repeat.correction is not None:
            estimate = solve(First(), sample)
        params = index.params + reported.params - estimate.params
        influence = observed.influence(self.blocks).map(lambda x: x * weight)
        own = self._effects(reported, params, influence)
        # The reported errors may be a jackknife's, or span several repeats.
        plain = np.sqrt(np.diag(sample.cov(estimate.influence)))
        widened = reported.std_err / plain
        self.effects = replace(own, cov=own.cov * np.outer(widened, widened))

    def average(self, rows: Blocks[RowEffects], names: tuple[str, ...]) -> Effects:
        """Give the mean of the debiased rows, which is a function of θ too."""
        textbook, weight = self.textbook, self.sample.weight
        if textbook:  # the delta method, in which only a linear fit of ∂m/∂η counts
            slopes = observed.projected(self.fit, rows.map(lambda x: x.slopes))
            rows = rows.map(lambda x, y: x._replace(slopes=y), slopes)
        debiased = rows.map(RowEffects.debiased, self.blocks).keep()
        sums = self.blocks.map(lambda block, x: block.row_weights @ x, debiased)
        values = sums.total() / weight
        gradient = rows.reduce(lambda x: x.gradient) / weight
        # statsmodels holds the rows fixed, where we average over draws.
        errors = debiased.map(lambda x, m: x - (m.values if textbook else values), rows)
        like = replace(self.effects, names=names, df=self.effects.df_of(gradient))
        both = Effects.stack(self._effects(like, values, errors), self.effects)
        jacobian = np.c_[np.eye(len(names)), gradient]
        return replace(both, influence=None).transform(values, jacobian, names)

    def _effects(self, like: Effects, params: Floats, rows: Blocks[Floats]) -> Effects:
        """Give estimates with these influence rows, and the names and df of `like`."""
        blocks = self.blocks.map(
            lambda block, x: ScoreRows({"influence": x}, **sampling(block)), rows
        )
        sample = replace(self.sample, blocks=blocks.keep())
        influence = Influence(sample, lambda rows: rows.columns["influence"])
        cov = sample.cov(influence.rows)
        return replace(like, params=params, cov=cov, influence=influence)
