"""Average marginal effects, debiased for the error in the learned index.

The mean of m(η, θ) is estimated by that of m + (∂m/∂η)·(y − μ) / μ′. The second term
makes it orthogonal to errors in η (Chernozhukov, Newey and Singh 2022).
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from statsmodels.genmod.families import Binomial, Family, links

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks, add_each
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import VARIABLES
from orthoreg.design import Design
from orthoreg.errors import OrthoregError
from orthoreg.inference.covariance import with_unknown
from orthoreg.models.estimand import Repeat, ScoreColumns, Solution, sampling
from orthoreg.models.glm import moves, observed
from orthoreg.models.glm.family import second_derivative
from orthoreg.models.glm.irls import ETA, RESIDUAL
from orthoreg.models.glm.moves import Move
from orthoreg.saved import record

METHODS = ("dydx", "eyex", "dyex", "eydx")
_LEVEL = "level"  # in Design.columns; see `_level`


@record("margins")
@dataclass(frozen=True)
class Margins:
    """By method, the effects in the first row and their covariance below."""

    found: dict[str, Floats]
    names: tuple[str, ...] = ()  # older files have an effect for each column
    refused: dict[str, str] = field(default_factory=dict)  # by method, the reason
    shortfall: float = 0.0  # the share by which small levels may understate them
    # Likewise the θ in the fitted index, if absorbing has inflated it.
    inflated: Floats | None = None

    def table(self) -> None:
        """Stay out of the summary."""


def _level(data: Dataset, family: Family) -> float:
    """Give what an average effect is proportional to, when levels are dropped.

    Those that are always 0 or 1 add nothing to the sum over rows. With the log link,
    each row adds its outcome times the effect.
    """
    weight, total = data.blocks.reduce(
        lambda block: np.array(
            [block.row_weights.sum(), block.row_weights @ block.outcome]
        )
    )
    if isinstance(family.link, links.Log):
        return total / weight
    return 1 / weight if isinstance(family, Binomial) else 1.0


def remembering_level(data: Dataset, family: Family) -> Dataset:
    """Let the averages be over these rows, even if the fit drops some."""
    level = _level(data, family)
    return data.map(
        lambda b: b.with_columns(**{_LEVEL: np.broadcast_to(level, b.nobs)})
    )


def _parts(
    link: Any, each: list[Move], method: str, dummy: bool, params: Floats, block: Design
) -> tuple[Floats, Floats, Floats]:
    """Give each row's m and ∂m/∂η by treatment, and the weighted sum of ∂m/∂θ."""
    eta, mean, weights = block.columns[ETA], block.columns["mean"], block.row_weights
    first, second = link.inverse_deriv(eta), second_derivative(link, eta)
    if method.startswith("ey"):
        first, second = first / mean, second / mean - (first / mean) ** 2
    value, slope = np.zeros((2, block.nobs, len(each)))
    gradient = np.zeros((len(each), len(params)))

    def total(weights: Floats, x: Floats) -> Floats:
        return weights @ x if len(x) == len(weights) else weights.sum() * x[0]

    for j, move in enumerate(each):
        at = move.columns
        if not (dummy and move.dummy):
            times = move.value(block) if method.endswith("ex") else 1.0
            change = times * ((x := move.slope(block)) @ params[at])
            value[:, j], slope[:, j] = first * change, second * change
            gradient[j, at] = total(weights * first * times, x)
            continue
        own = block.treatment[:, at]
        for sign, end in zip((-1, 1), move.ends, strict=True):
            index = eta + (x := move.at(block, end)) @ params[at] - own @ params[at]
            level, rise = link.inverse(index), link.inverse_deriv(index)
            if method == "eydx":
                level, rise = np.log(level), rise / level
            value[:, j] += sign * level
            slope[:, j] += sign * rise
            gradient[j, at] += sign * (total(weights * rise, x) - weights * rise @ own)
    return value, slope, gradient


def average_effects(model: Any, solution: Solution, repeat: Repeat) -> Margins:
    """Work every method out now, as results need not keep their rows."""
    link, data, found = model.family.link, repeat.fit.data, {}
    # Levels with few rows inflate the fitted θ and deflate μ′, and the two cancel.
    index: Any = repeat.fit.fitted[VARIABLES]
    fitted = index.params + solution.params - solution.estimate.params
    average, inflated = _Average(solution, repeat), None
    if not np.allclose(fitted, solution.params, rtol=1e-4, atol=0):
        inflated = np.vstack([fitted, average.cov_of_index()])
    try:
        each = moves.find(model.encoder, data.blocks)
    except OrthoregError as error:
        refused = dict.fromkeys(METHODS, str(error))
        return Margins({}, refused=refused, inflated=inflated)
    given = data.blocks.reduce(lambda b: b.columns[_LEVEL][:1].max(initial=0.0), max)
    share = given / _level(data, model.family)
    refused, shortfall = {}, 0.0
    if isinstance(model.family, Binomial) and share < 1 - 1e-9:  # levels were dropped
        shortfall = _shortfall(data)
        text = (
            "Some absorbed levels have one outcome only, so the log of their chance is "
            'unknown. Use method="dydx" or "dyex", or family="poisson".'
        )
        refused = {} if model.link == "log" else {"eyex": text, "eydx": text}
    dummies = any(move.dummy for move in each)
    for method in (x for x in METHODS if x not in refused):
        params, scale = (fitted, share) if method[0] == "d" else (solution.params, 1.0)
        for dummy in (False, True)[: 1 + (dummies and method.endswith("dx"))]:
            effects, cov = average.of(
                partial(_parts, link, each, method, dummy, params)
            )
            table = np.vstack([scale * effects, scale**2 * cov])
            found[method + ", dummy" * dummy] = table
    return Margins(
        found, tuple(move.name for move in each), refused, shortfall, inflated
    )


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


class _Average:
    """Debiased means over the rows of one repeat."""

    def __init__(self, solution: Solution, repeat: Repeat) -> None:
        self.fit, sample = repeat.fit, repeat.sample
        blocks = self.fit.data.blocks
        self.sample = replace(
            sample, weight=blocks.reduce(lambda b: b.row_weights.sum())
        )
        self.errors = observed.influence(blocks).keep()
        # The effects' own errors may be a jackknife's, or span several repeats.
        plain = observed.cov(sample, sample.cov(solution.estimate.influence))
        self.ratio = np.diag(solution.cov) / np.diag(plain)

    def cov_of_index(self) -> Floats:
        """Give the covariance of the θ that is in the fitted index."""
        scale = self.sample.weight * np.sqrt(self.ratio)
        return self._cov(self.errors) * np.outer(scale, scale)

    def _cov(self, values: Blocks[Floats]) -> Floats:
        rows = self.fit.data.blocks.map(
            lambda block, x: ScoreColumns({"rows": x}, **sampling(block)), values
        )
        return replace(self.sample, blocks=rows).cov(lambda x: x.columns["rows"])

    def of(self, function: Any) -> tuple[Floats, Floats]:
        """Give the means of a function like `_parts`, and their covariance."""
        blocks, textbook = self.fit.data.blocks, self.fit.split.layout.k == 1
        parts = blocks.map(function).keep()
        slopes = parts.map(lambda part: part[1])
        if textbook:
            # The delta method: only a linear fit of ∂m/∂η counts.
            slopes = observed.projected(self.fit, slopes)

        def debiased(block: Design, part: Any, slope: Floats) -> Floats:
            return part[0] + slope * block.columns[RESIDUAL][:, None]

        values = blocks.map(debiased, parts, slopes).keep()
        total = blocks.map(lambda block, x: block.row_weights @ x, values).reduce(
            np.copy
        )
        effects, gradient = total / self.sample.weight, parts.reduce(lambda x: x[2])
        unknown = (gradient[:, np.isnan(self.ratio)] != 0).any(axis=1)
        gradient = gradient * np.sqrt(np.nan_to_num(self.ratio))

        def influence(error: Floats, part: Any, value: Floats) -> Floats:
            # statsmodels holds the rows fixed, where we average over draws.
            return value - (part[0] if textbook else effects) + error @ gradient.T

        cov = self._cov(self.errors.map(influence, parts, values))
        return effects, with_unknown(cov, unknown)
