"""Average marginal effects, debiased for the error in the learned index.

The mean of m(η, θ) is estimated by that of m + (∂m/∂η)·(y − μ) / μ′. The second term
makes it orthogonal to errors in η (Chernozhukov, Newey and Singh 2022).
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from statsmodels.genmod.families import Binomial, Family, links

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import VARIABLES, CrossFit, Nuisance
from orthoreg.design import Design
from orthoreg.inference.covariance import with_unknown
from orthoreg.linalg import inverse
from orthoreg.models.estimand import (
    Repeat,
    ScoreColumns,
    Solution,
    sampling,
)
from orthoreg.models.glm.irls import (
    NET,
    RESIDUAL,
    WEIGHT,
    prior,
    second_derivative,
    weights,
    with_columns,
)
from orthoreg.saved import record

METHODS = ("dydx", "eyex", "dyex", "eydx")
_LEVEL = "level"  # in Design.columns; see `_level`


@record("margins")
@dataclass(frozen=True)
class Margins:
    """By method, the effects in the first row and their covariance below."""

    found: dict[str, Floats]

    def table(self) -> None:
        """Stay out of the summary."""


def _level(data: Dataset, family: Family) -> float:
    """Give what an average effect is proportional to, when levels are dropped.

    Those that are always 0 or 1 add nothing to the sum over rows. With the log link,
    each row adds its outcome times the effect.
    """
    weight, total = data.blocks.reduce(
        lambda block: np.array([prior(block).sum(), prior(block) @ block.outcome])
    )
    if isinstance(family.link, links.Log):
        return total / weight
    return 1 / weight if isinstance(family, Binomial) else 1.0


def remembering_level(data: Dataset, family: Family) -> Dataset:
    """Let the averages be over these rows, even if the fit drops some."""
    level = _level(data, family)
    return data.map(lambda b: with_columns(b, {_LEVEL: np.broadcast_to(level, b.nobs)}))


def _slopes(
    link: Any, method: str, block: Design, params: Floats
) -> tuple[Floats, Floats, Floats]:
    """Give each row's m and ∂m/∂η, and the weighted sum of ∂m/∂θ."""
    eta, mean = block.columns["eta"], block.columns["mean"]
    first, second = link.inverse_deriv(eta), second_derivative(link, eta)
    if method.startswith("ey"):
        first, second = first / mean, second / mean - (first / mean) ** 2
    times = block.treatment if method.endswith("ex") else np.ones(len(params))
    first, second = first[:, None] * times, second[:, None] * times
    return first * params, second * params, np.diag(prior(block) @ first)


def _differences(
    link: Any, groups: list[list[int]], method: str, block: Design, params: Floats
) -> tuple[Floats, Floats, Floats]:
    """Do as `_slopes`, but take each dummy from its term's reference level to 1."""
    value, slope, gradient = _slopes(link, method, block, params)

    def at(eta: Floats) -> tuple[Floats, Floats]:
        mean, slope = link.inverse(eta), link.inverse_deriv(eta)
        return (np.log(mean), slope / mean) if method == "eydx" else (mean, slope)

    for group in groups:
        dummies = block.treatment[:, group]
        reference = block.columns["eta"] - dummies @ params[group]
        off = at(reference)
        for j in group:
            on = at(reference + params[j])
            value[:, j], slope[:, j] = on[0] - off[0], on[1] - off[1]
            gradient[j, group] = -(prior(block) * slope[:, j]) @ dummies
            gradient[j, j] += prior(block) @ on[1]
    return value, slope, gradient


def _dummy_groups(model: Any, repeat: Repeat) -> list[list[int]]:
    """Find the treatments that are 0 or 1, and join those of one categorical term."""
    widths = [term.width for term in model.encoder.layout.treatments]
    terms = np.split(np.arange(len(model.names.treatments)), np.cumsum(widths)[:-1])

    def faults(block: Design) -> Floats:
        t = block.treatment
        shared = [np.sum(t[:, term].sum(axis=1) > 1) for term in terms]
        return np.r_[((t != 0) & (t != 1)).sum(axis=0), shared]

    other, shared = np.split(repeat.fit.data.blocks.reduce(faults), [-len(terms)])
    groups: list[list[int]] = []
    for term, overlap in zip(terms, shared, strict=True):
        dummies = term[other[term] == 0].tolist()
        groups += [[j] for j in dummies] if overlap else [dummies] * bool(dummies)
    return groups


def average_effects(model: Any, solution: Solution, repeat: Repeat) -> Margins:
    """Work every method out now, as results need not keep their rows."""
    link, data, found = model.family.link, repeat.fit.data, {}
    given = data.blocks.reduce(lambda b: b.columns[_LEVEL][:1].max(initial=0.0), max)
    groups = _dummy_groups(model, repeat)
    functions = {method: partial(_slopes, link, method) for method in METHODS}
    for method in ("dydx", "eydx") if groups else ():
        functions[f"{method}, dummy"] = partial(_differences, link, groups, method)
    for name, function in functions.items():
        effects, cov = _average(function, solution, repeat)
        share = given / _level(data, model.family) if name.startswith("dy") else 1.0
        found[name] = np.vstack([share * effects, share**2 * cov])
    return Margins(found)


def _average(
    function: Any, solution: Solution, repeat: Repeat
) -> tuple[Floats, Floats]:
    """Give the debiased means of `function`, and their covariance."""
    fit, sample, estimate = repeat.fit, repeat.sample, solution.estimate
    data, k, textbook = fit.data, len(solution.params), fit.split.layout.k == 1
    # Levels with few rows inflate the fitted θ and deflate μ′, and the two cancel.
    fitted: Any = fit.fitted[VARIABLES].predictor
    params = fitted.params + solution.params - estimate.params
    parts = data.blocks.map(lambda block: function(block, params)).keep()
    slopes = parts.map(lambda part: part[1])
    if textbook:
        # The delta method: the index is linear, so only a linear fit of ∂m/∂η counts.
        slopes = _projected(fit, slopes)

    def debiased(block: Design, part: Any, slope: Floats) -> Floats:
        return part[0] + slope * block.columns[RESIDUAL][:, None]

    values = data.blocks.map(debiased, parts, slopes).keep()
    total, weight = data.blocks.map(
        lambda b, x: np.array([prior(b) @ x, np.full(k, prior(b).sum())]), values
    ).reduce(np.copy)
    gradient = parts.reduce(lambda part: part[2]) / weight[0]
    effects = total / weight
    # The effects' own errors may be a jackknife's, or span several repeats.
    ratio = np.diag(solution.cov) / np.diag(sample.cov(estimate.influence))
    unknown = (gradient[:, np.isnan(ratio)] != 0).any(axis=1)
    gradient = gradient * np.sqrt(np.nan_to_num(ratio)) * weight[0] / sample.weight

    def influence(block: Design, rows: Any, part: Any, value: Floats) -> ScoreColumns:
        # statsmodels holds the rows fixed, where a learned model averages over draws.
        own = value - (part[0] if textbook else effects)
        own += block.columns[WEIGHT][:, None] * estimate.influence(rows) @ gradient.T
        return ScoreColumns({"rows": own}, **sampling(block))

    blocks = data.blocks.map(influence, sample.blocks, parts, values)
    scores = replace(sample, blocks=blocks, weight=weight[0])
    cov = with_unknown(scores.cov(lambda rows: rows.columns["rows"]), unknown)
    return effects, cov


def _projected(fit: CrossFit, slopes: Blocks[Floats]) -> Blocks[Floats]:
    """Replace slopes / w by its weighted least-squares fit on the model's terms."""
    names, key = fit.data.names.treatments, "representer"
    blocks = fit.data.blocks.map(
        lambda b, x: with_columns(b, {"ratio": x / b.columns[WEIGHT][:, None]}), slopes
    )
    nuisance = Nuisance(
        key,
        names,
        ("treatment",) * len(names),
        target=lambda block: block.columns["ratio"],
        weight=lambda block: block.columns[WEIGHT],
    )
    blocks = fit.with_data(replace(fit.data, blocks=blocks)).learn(nuisance).data.blocks

    def products(block: Design) -> Floats:
        c = block.columns
        return c[NET].T * weights(block) @ np.array([c[NET], c["ratio"] - c[key]])

    gram, right = blocks.reduce(products)
    coef = inverse(gram)[0] @ right
    return blocks.map(
        lambda b: (b.columns[key] + b.columns[NET] @ coef) * b.columns[WEIGHT][:, None]
    )
