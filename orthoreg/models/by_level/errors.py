"""The covariance of a regression with a slope per level, and each effect's freedom.

It is the sandwich of least squares with all the dummies. For HC3 and CR3, each effect's
error grows as its own scores do when a unit's is divided by one less its leverage.
Errors over time grow instead by what the kernel loses in that level.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from orthoreg._typing import Bools, Floats
from orthoreg.blocks import Blocks, add_each
from orthoreg.design import Design
from orthoreg.inference import level_sums
from orthoreg.inference.covariance import Covariance, meat, two_way
from orthoreg.inference.factored import Factored
from orthoreg.inference.level_sums import LevelSums, Way
from orthoreg.inference.leverage import ALONE, inflation
from orthoreg.inference.score import ScoreRows
from orthoreg.models.by_level.regression import LevelRegression, LevelRows
from orthoreg.models.by_level.sketch import Sketch

# The matrix takes rows × effects² steps. Beyond these, `Sketch` approximates it.
_EXACT_EFFECTS, _EXACT_STEPS = 32, 1e9
_PIECE = 250_000  # numbers of the rows' influence that are held at once


def has_matrix(nobs: int, effects: int) -> bool:
    """Tell whether the covariance is quick to form in full."""
    return effects <= _EXACT_EFFECTS or nobs * effects**2 <= _EXACT_STEPS


class LevelErrors(NamedTuple):
    """An entry per effect: the slopes, and then the pooled treatments."""

    cov: Floats | Factored
    df: Floats  # Bell and McCaffrey's
    alone: Bools  # a single unit decides the effect
    vif: Floats  # the factor by which the shared regressors raise its variance


class _OwnPart(NamedTuple):
    """Sums over one kind of unit, of the scores with the shared regressors fixed."""

    variance: Floats
    jackknifed: Floats
    df: Floats
    alone: Bools
    apart: bool  # no unit has rows of two levels


@dataclass(frozen=True)
class LevelSandwich:
    """The errors of the slopes, and of the first `n_pooled` dense columns."""

    regression: LevelRegression
    identified: Bools  # of the slopes
    n_pooled: int
    designs: Blocks[Design]
    covariance: Covariance
    nobs: int

    def errors(self) -> LevelErrors:
        """Give the covariance, as a matrix if that is quick."""
        covariance, k = self.covariance, len(self.identified) + self.n_pooled
        parts = [self._own_part(way) for way in level_sums.ways_of(covariance)]
        exact = has_matrix(self.nobs, k)
        cov, vif = self._exact() if exact else self._sketched(parts)
        main = parts[:2]  # not the crossing of two ways
        if covariance.jackknife:
            both = np.sum([(x.jackknifed, x.variance) for x in main], axis=0)
            cov = scaled(cov, np.sqrt(_ratio(*both)))
        df = np.min([x.df for x in main], axis=0)
        return LevelErrors(cov, df, np.any([x.alone for x in main], axis=0), vif)

    @cached_property
    def _own_scores(self) -> list[tuple[Blocks[LevelSums], int]]:
        """The rows of the slopes and of each pooled effect, with the effects' count."""
        fit, counts = self.regression, [len(self.identified)] + [1] * self.n_pooled
        scores = partial(_scores, fit.gram_inverse, fit.scale)
        return [
            (fit.rows.map(partial(scores, j), self.designs), count)
            for j, count in enumerate(counts)
        ]

    def _own_part(self, way: Way) -> _OwnPart:
        covariance, found = self.covariance, []
        correction = None if covariance.jackknife else covariance.correction
        for rows, count in self._own_scores:
            units = level_sums.by_cluster(rows, count, covariance, way)
            plain, grown, sums = units.reduce(partial(_sums, count), add_each)
            apart = not way or units.reduce(lambda x: np.diff(x.clusters[0]).all())
            df, alone = sums.df(correction), sums.alone
            if covariance.kind == "HAC":
                shares = rows.map(lambda x: replace(x, values=x.values[:, 1:2]))
                kernel = level_sums.over_time(shares, count, covariance)
                grown = _ratio(plain, covariance.correction * (1 - kernel.shrinkage))
                df, alone = np.minimum(df, kernel.df(correction)), alone | kernel.alone
            found.append((plain, grown, df, alone, apart))
        *columns, apart = zip(*found, strict=True)
        plain, grown, df, alone = map(np.concatenate, columns)
        return _OwnPart(plain, grown, df, alone, bool(apart[0]))

    def _exact(self) -> tuple[Floats, Floats]:
        fit, covariance = self.regression, self.covariance
        known = np.append(self.identified, np.ones(self.n_pooled))
        representer, inverse = fit.representer(np.diag(known))
        in_time = covariance.kind == "HAC"

        def sandwich(way: Way) -> Floats:
            def influence(block: LevelRows, design: Design, at: slice) -> ScoreRows:
                clusters = tuple(x.codes[at] for x in design.clusters)
                if way:
                    clusters = (level_sums.unit_codes(clusters, covariance, way),)
                elif in_time and not clusters:
                    clusters = (np.arange(at.start, at.stop),)
                scores = block.weights[at] * block.outcome[at]
                counts = None if design.frequencies is None else design.frequencies[at]
                columns = {"influence": representer(block, at) * scores[:, None]}
                return ScoreRows(columns, None, clusters, counts)

            both = fit.rows.map(lambda *both: both, self.designs)
            pieces: Any = _Pieces(both, influence, max(_PIECE // len(known), 1))
            return meat(pieces, lambda x: x.columns["influence"], covariance)

        cov, *others = each = list(map(sandwich, level_sums.ways_of(covariance)))
        if others:  # whose repair of the matrix must not grow with the levels
            cov, wanted = two_way(*each), level_sums.combined(*map(np.diag, each))
            cov = scaled(cov, np.sqrt(_ratio(wanted, np.diag(cov))))
        own = np.append(fit.scale**2, np.diag(fit.gram_inverse)[: self.n_pooled])
        return cov, _ratio(np.diag(inverse), own)

    def _sketched(self, parts: list[_OwnPart]) -> tuple[Factored, Floats]:
        covariance = self.covariance
        sketch = Sketch(self.regression, self.designs, covariance, self.nobs)
        if covariance.kind == "HAC":
            scores = [
                (rows.map(lambda x: replace(x, values=x.values[:, :1])), count)
                for rows, count in self._own_scores
            ]
            each = [level_sums.variances(*x, covariance)[0] for x in scores]
            own = np.concatenate(each)
            cov = sketch.over_time(own)
            return cov, np.maximum(_ratio(cov.diagonal(), own), 1.0)
        variances = [covariance.correction * x.variance for x in parts]
        ways = level_sums.ways_of(covariance)
        cov, *others = map(sketch.one_way, ways, variances, (x.apart for x in parts))
        vif = np.maximum(_ratio(cov.diagonal(), variances[0]), 1.0)
        return cov.two_way(*others) if others else cov, vif


def scaled(cov: Any, by: Floats) -> Any:
    """Multiply each effect's standard error by a number, which may be NaN."""
    return cov.scaled(by) if isinstance(cov, Factored) else cov * np.outer(by, by)


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.where(below > 0, above / np.where(below > 0, below, 1.0), 1.0)


def _scores(
    gram_inverse: Floats, scale: Floats, j: int, block: LevelRows, design: Design
) -> LevelSums:
    """Give each row's score for its slope or, from j = 1, for a pooled effect.

    Beside it are the row's share of the information on the effect, and that share times
    the row's leverage from its level's other regressors.
    """
    if j:
        levels, direction = 0 * block.levels, block.dense @ gram_inverse[:, j - 1]
        share = block.weights * direction**2 / gram_inverse[j - 1, j - 1]
    else:
        levels, direction = block.levels, block.treatment * scale[block.levels]
        share = block.weights * block.treatment**2
    others = (np.asarray(factor.slope) for factor in block.own[:-1])
    other = block.weights * reduce(np.add, map(np.square, others))
    if design.frequencies is not None:
        other /= design.frequencies
    values = np.array([direction * block.weights * block.outcome, share, share * other])
    clusters = tuple(way.codes for way in design.clusters)
    return LevelSums(levels, values.T, clusters, design.frequencies)


def _sums(count: int, units: LevelSums) -> tuple[Any, ...]:
    """Give the scores' squares, plain and jackknifed, and their `Concentration`."""
    score, share, other = units.values.T
    other = other / np.maximum(share, 1e-300)
    share = share if units.frequencies is None else share / units.frequencies
    # A unit that the level's regressors fit exactly leaves no residual to go by.
    leverage = np.where((share + other > 1 - 1e-6) & (share > 0.01), 1.0, share)
    # The other regressors' own leverage is in the sandwich's correction.
    net = share / np.maximum(1 - other, 1 - ALONE)
    return (
        units.squares(score, count),
        units.squares(score * inflation(net, "CR3"), count),
        units.concentration(share, leverage, count),
    )


@dataclass(frozen=True)
class _Pieces:
    """Blocks whose score rows are made a few at a time, for `meat` to reduce."""

    blocks: Blocks[tuple[LevelRows, Design]]
    rows: Callable[[LevelRows, Design, slice], ScoreRows]
    size: int

    def reduce(self, function: Callable[[ScoreRows], Any], merge: Any) -> Any:
        rows, size = self.rows, self.size

        def between(both: tuple[LevelRows, Design], start: int, stop: int) -> Any:
            if stop - start <= size:
                return function(rows(*both, slice(start, stop)))
            middle = (start + stop) // 2
            return merge(between(both, start, middle), between(both, middle, stop))

        return self.blocks.reduce(lambda both: between(both, 0, both[1].nobs), merge)
