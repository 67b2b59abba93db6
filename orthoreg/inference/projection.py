"""Solve rows of `Score` for their `Effects`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import InMemory
from orthoreg.errors import IdentificationError, OrthoregError
from orthoreg.inference.covariance import period_sums, with_unknown
from orthoreg.inference.effects import Effects, Influence
from orthoreg.inference.gmm import Conditions, Estimate, Moment, solve
from orthoreg.inference.level_sums import LevelSums, over_time
from orthoreg.inference.leverage import Concentration
from orthoreg.inference.sample import Sample
from orthoreg.inference.score import Score
from orthoreg.linalg import inverse
from orthoreg.saved import record


def project(sample: Sample) -> Effects:
    """Solve the scores of a sample, whose treatments name the effects."""
    return effects_of(sample, solve(Projection(), sample))


def effects_of(sample: Sample, estimate: Estimate) -> Effects:
    """Give a solved score's effects. Those that one unit decides have no variance."""
    df, alone = _degrees_of_freedom(sample, estimate)
    return Effects(
        sample.names.treatments,
        estimate.params,
        with_unknown(estimate.cov, alone),
        df,
        sample.max_df,
        Influence(sample, estimate.influence),
    )


class Projection(Moment):
    """The moment of blocks that have `scores`."""

    name = "first"

    def bind(self, sample: Sample) -> "ScoreConditions":
        """Take the means of each score's two sides."""
        every, parts = np.arange(len(sample.names.treatments)), []
        for effects, *totals in sample.blocks.reduce(_cross_products, _add):
            level, slope, gram = (total / sample.weight for total in totals)
            at = every if effects is None else effects
            if slope.shape[1] != len(at):
                raise OrthoregError(
                    f"The formula has {len(at)} effects, and this model's score "
                    f"{slope.shape[1]}. Use a formula with as many."
                )
            if not gram.size:
                parts.append(Equations(at, level, slope))
                continue
            scale = inverse(gram)[0]
            if (lost := np.abs(np.diag(scale @ gram) - 1) > 1e-3).any():
                raise IdentificationError(
                    f"The effect of {sample.named(np.isin(every, at[lost]))} cannot be "
                    "estimated: one of the arms has no rows there, or its modifiers do "
                    "not vary in it. Merge that group with another, or leave it out "
                    "with subset=."
                )
            parts.append(Equations(at, scale @ level, scale @ slope, scale))
        return ScoreConditions(tuple(parts))


def solved(rows: Any) -> tuple[Score, ...]:
    """Give the scores of a block that its effects solve."""
    return rows.corrected or rows.scores


def _cross_products(rows: Any) -> list[tuple[Any, ...]]:
    """Give each score's effects, and its sums of h·b, h·a·h′ and norm·h h′."""
    found = []
    for score in solved(rows):
        left = rows.weighted(h := score.basis).T
        gram = np.empty(0) if score.norm is None else left * score.norm @ h
        found.append((score.effects, left @ score.b, left @ score.regressors, gram))
    return found


def _add(left: Sequence[Any], right: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [
        (x[0], *map(np.add, x[1:], y[1:])) for x, y in zip(left, right, strict=True)
    ]


@dataclass(frozen=True)
class Equations:
    """One score's mean, level − slope θ, which is a regression's if it has a norm."""

    effects: Ints
    level: Floats
    slope: Floats
    scale: Floats | None = None  # the inverse of E[norm·h h′]

    def mean(self, params: Floats) -> Floats:
        """Give the mean at the model's `params`."""
        return self.level - self.slope @ params[self.effects]

    def unscaled(self, score: Score, params: Floats) -> Floats:
        """Give h times the error or, with a norm, times the regression's residual."""
        error = score.error(params[self.effects])
        if score.norm is not None:
            error = error - score.norm * score.basis.dot(self.mean(params))
        return score.basis * error[:, None]

    def directions(self, score: Score, bread: Floats) -> Floats:
        """Give how each row's b moves the model's effects, shape (n, k)."""
        if self.scale is None:
            return score.basis.dot(bread.T)
        return score.basis.dot(self.scale @ bread[:, self.effects].T)


@record("conditions", "score")
@dataclass(frozen=True)
class ScoreConditions(Conditions):
    """The sum of the equations of each of the rows' `scores`."""

    parts: tuple[Equations, ...]

    def each(self, rows: Any) -> Iterator[tuple[Equations, Score]]:
        """Pair the equations with a block's scores."""
        return zip(self.parts, solved(rows), strict=True)

    @property
    def _normed(self) -> bool:
        return self.parts[0].scale is not None

    def linear(self) -> tuple[Floats, Floats]:
        """Add up the equations."""
        if not self._normed:
            return self.parts[0].level, self.parts[0].slope
        k = 1 + max(part.effects.max() for part in self.parts)
        level, slope = np.zeros(k), np.zeros((k, k))
        for part in self.parts:
            level[part.effects] += part.level
            slope[np.ix_(part.effects, part.effects)] += part.slope
        return level, slope

    def values(self, rows: Any, params: Floats) -> Floats:
        """Give h·(b − a·h′θ) or, with norms, the mean plus each row's influence."""
        if not self._normed:
            return self.parts[0].unscaled(solved(rows)[0], params)
        found = np.zeros((len(rows.scores[0].b), len(params)))
        for part, score in self.each(rows):
            own = part.unscaled(score, params)
            if part.scale is not None:
                own = own.dot(part.scale) + part.mean(params)
            found[:, part.effects] += own
        return found

    def leverage(
        self, rows: Any, params: Floats, bread: Floats, steps: Floats
    ) -> Floats:
        """Give the slope of each row's influence on an effect, in that effect."""
        found = np.full((len(rows.scores[0].b), len(params)), float(self._normed))
        for part, score in self.each(rows):
            moved = score.regressors
            if score.norm is not None:
                moved = moved - score.norm[:, None] * score.basis.dot(part.slope)
            at = part.effects
            found[:, at] += part.directions(score, bread)[:, at] * moved
        return found

    def cluster_losses(self, sample: Sample) -> Callable[[Floats], Floats]:
        """With norms, fit each regression again without each cluster."""
        if not self._normed:
            return super().cluster_losses(sample)
        normed = [p for p, part in enumerate(self.parts) if part.scale is not None]
        without = {p: _without_each(sample, p) for p in normed}

        def residuals(p: int, params: Floats, rows: Any) -> Floats:
            return self.parts[p].unscaled(solved(rows)[p], params)

        def losses(params: Floats) -> Floats:
            found = np.zeros((len(without[0]), len(params)))
            for p, part in enumerate(self.parts):
                (own,) = sample.cluster_sums(partial(residuals, p, params))
                if p in without:
                    own = np.einsum("gij,gj->gi", without[p], own)
                found[:, part.effects] += own
            return found

        return losses

    def variance_terms(self, bread: Floats, rows: Any) -> Floats:
        """Give each row's α², and then its leverage, for each score of the outcome.

        α is the Riesz representer: θ̂ − θ is about the mean of α times the noise.
        """
        squares, leverages = [], []
        for part, score in self.each(rows):
            if score.riesz is None and self._normed:
                continue
            direction = part.directions(score, bread)
            size = np.abs(np.reshape(score.scale, (-1, 1)))
            moved = direction * size if self._normed else score.regressors
            leverages.append(direction * moved)
            known = score.riesz is not None  # or else the rows count as their slopes do
            squares.append((direction * size) ** 2 if known else abs(leverages[-1]))
        return np.vstack([x.T for x in (*squares, *leverages)]).T  # column-major

    def _to_state(self) -> dict[str, Any]:
        return {"parts": [tuple(vars(part).values()) for part in self.parts]}

    @classmethod
    def _from_state(cls, parts: Sequence[Any]) -> "ScoreConditions":
        return cls(tuple(Equations(*part) for part in parts))


def _without_each(sample: Sample, p: int) -> Floats:
    """Give the inverse of score p's E[norm·h h′] without each cluster, (G, q, q)."""

    def row(j: int, rows: Any) -> Floats:
        score = solved(rows)[p]
        return score.basis * (score.norm * score.basis[:, j])[:, None]

    width = sample.blocks.reduce(lambda rows: rows.scores[p].basis.shape[1], max)
    sums = [sample.cluster_sums(partial(row, j))[0] for j in range(width)]
    grams = np.stack(sums, axis=-1) / sample.weight
    whole = grams.sum(axis=0)
    scale = np.sqrt(np.outer(np.diag(whole), np.diag(whole)))
    return np.linalg.pinv((whole - grams) / scale, 1e-12, True) / scale


def _degrees_of_freedom(sample: Sample, estimate: Estimate) -> tuple[Floats, Any]:
    """Give each effect's degrees of freedom, and whether one unit decides it alone."""
    conditions, k = estimate.conditions, len(estimate.params)
    assert isinstance(conditions, ScoreConditions)
    terms = partial(conditions.variance_terms, _unit_rows(estimate.bread))

    def totals_of(sums: Floats) -> Floats:
        ones = np.ones(len(sums))
        return np.array([ones @ sums, ones @ np.abs(sums)])

    def of_units(sums: Floats, totals: Floats, counts: Floats | None) -> Concentration:
        shape = len(sums), 2, totals.shape[1] // (2 * k), k
        variances, leverages = np.moveaxis(sums.reshape(shape), 0, 2)
        # A weak instrument gives many large leverages, of both signs.
        totals = np.maximum(np.maximum(totals[0], totals[1] / 2), 1e-300)
        variance, leverage = totals.reshape(2, -1, 1, k)
        leverages = np.minimum(np.abs(leverages) / leverage, 1.0)
        return Concentration.of(variances / variance.sum(axis=0), leverages, counts)

    def of_rows(totals: Floats, rows: Any) -> Concentration:
        sums, counts = rows.weighted(terms(rows)), rows.frequencies
        return of_units(
            sums if counts is None else sums / counts[:, None], totals, counts
        )

    covariance = sample.covariance
    if ways := len(covariance.n_clusters):
        found = [
            of_units(x, totals_of(x), None) for x in sample.cluster_sums(terms)[:ways]
        ]
    else:
        totals = sample.total(lambda rows: totals_of(rows.weighted(terms(rows))))
        found = [sample.blocks.reduce(partial(of_rows, totals))]
    if covariance.kind == "HAC":
        sums = period_sums(sample.blocks, lambda rows: rows.weighted(terms(rows)))
        shares = sums.reshape(len(sums), 2, -1, k)[:, 0].sum(axis=1).reshape(-1, 1)
        periods, effects = np.divmod(np.arange(len(shares)), k)
        rows = InMemory(LevelSums(effects, shares, (periods,)))
        found.append(over_time(rows, k, covariance))
    correction = None if covariance.jackknife else covariance.correction
    df = np.min([one.df(correction) for one in found], axis=0)
    return np.minimum(df, sample.max_df), np.any([one.alone for one in found], axis=0)


def _unit_rows(matrix: Floats) -> Floats:
    """Scale each row to a largest entry of one, so that squares cannot overflow."""
    return matrix / np.abs(matrix).max(axis=1, keepdims=True)
