"""The nuisances of Y = θⱼ·T + g(X) + effects + ε, where j is the row's level.

1. A pilot regression with linear controls gives the slopes roughly.
2. With their differences taken out of Y, the learners fit Y and T once for all levels.
   A flexible learner sees the dummies of some levels; see `own_shapes`.
3. Y less the learnt g is regressed on T by level, on the effects, and on m = Ê[T | X].
   That makes the score orthogonal.
4. The controls may matter more in one level than in another. Under a flexible learner,
   those levels get their own coefficient on m, and all do if an F test calls for it.

For Poisson, each regression is iteratively reweighted; see also `few_events`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks
from orthoreg.crossfit.absorb import Absorber, are_nested
from orthoreg.crossfit.engine import VARIABLES, CrossFit, Nuisance
from orthoreg.crossfit.fixed_effects import FixedEffects
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError
from orthoreg.formula.by_level import LevelTerm
from orthoreg.learners import joint_traits
from orthoreg.learners.least_squares import least_squares_fit
from orthoreg.linalg import inverse
from orthoreg.models.by_level import own_shapes
from orthoreg.models.by_level.few_events import Anchors
from orthoreg.models.by_level.regression import LevelRegression, LevelRows, level_totals
from orthoreg.newton import NewtonStep, newton

_OWN_ROWS = 10  # from which a level can spare one for its own coefficient on m
_MAX_STEPS, _MAX_ROUNDS = 100, 3

# What a regression adds for a block: dense columns, own slopes, and a known part.
Further = Callable[[Design], tuple[Floats, list[Floats], Floats | float]]


@dataclass(frozen=True)
class Solved:
    """A regression, and each row's fitted index less its offset."""

    regression: LevelRegression
    index: Blocks[Floats]
    identified: Bools
    steps: Floats  # the slopes less those in the index; see `Anchors`

    @property
    def anchors(self) -> Floats:
        """The slopes that the index has."""
        return self.regression.slopes - self.steps

    @property
    def size(self) -> Floats:
        """The length of each level's net treatment, or 0 if it has no slope."""
        scale = self.regression.scale
        return self.identified / np.where(scale > 0, scale, 1.0)


@dataclass(frozen=True)
class LevelFit:
    """The steps above, on one split of the rows."""

    fit: CrossFit
    term: LevelTerm
    poisson: bool
    own: tuple[int, ...]  # positions among the absorbed effects; see `slopes`
    shared: tuple[int, ...]
    counts: Floats  # per level: its rows, and for Poisson those above zero
    means: Floats  # of the treatment
    spread: Floats
    controls: Ints  # those that are not the levels' own dummies
    absorber: Absorber | None  # of the effects, under the rows' own weights
    rows: float
    shown: Bools  # the levels whose dummies the learners see
    differ: Bools  # those that have their own coefficient on m
    anchors: Anchors | None

    @classmethod
    def start(cls, fit: CrossFit, term: LevelTerm, poisson: bool) -> "LevelFit":
        """Sort the absorbed effects, and describe the levels."""
        data, absorbed = fit.data, fit.data.template.absorbed
        level = [factor.name for factor in absorbed].index(term.constants)

        def nested(a: int, b: int) -> bool:
            sizes = len(absorbed[a].levels), len(absorbed[b].levels)
            pairs = lambda block: [(block.absorbed[a], block.absorbed[b])]  # noqa: E731
            return a == b or (sizes[0] >= sizes[1] and are_nested(data, pairs)[0])

        plain = [factor.slope is None for factor in absorbed]
        order = sorted(range(len(absorbed)), key=lambda a: -len(absorbed[a].levels))
        own = [next(a for a in order if plain[a] and nested(a, level))]
        for a in order:
            if not plain[a] and nested(a, level) and nested(own[-1], a):
                own.append(a)
        rest = [a for a in order if a not in own]
        shared = [a for a in rest if not (plain[a] and nested(own[0], a))]

        def sums(block: Design) -> Floats:
            rows, t = block.counts, block.treatment[:, 0]
            each = rows * ((block.outcome > 0) | (not poisson)), rows, rows * t
            return level_totals(term.codes(block), k, *each, rows * t**2)

        k = term.block.width
        counts, rows, *totals = data.blocks.reduce(sums)
        means, squares = totals / np.maximum(rows, 1)
        spread = np.sqrt(np.maximum(squares - means**2, 0))
        levels = tuple(own), tuple(shared), counts, means, spread
        pooled = fit.variables.columns, fit.variables.absorber, float(rows.sum())
        flexible = not joint_traits(fit.learners.values()).linear
        shown = own_shapes.largest(counts) & flexible
        anchored = poisson and fit.split.layout.k > 1  # folds=1 is the textbook's
        anchors = Anchors.of(data, term, means, spread) if anchored else None
        learnt = shown, np.zeros(k, bool)
        return cls(fit, term, poisson, *levels, *pooled, *learnt, anchors)

    def run(self) -> tuple["LevelFit", Solved]:
        """Give the fit with its learners, and the last regression."""
        problem = self.fit.variables
        used = least_squares_fit(problem.task, problem.task.n_levels)[2]
        columns = problem.columns[used]
        if self.fit.split.layout.k == 1:
            columns = problem.columns
        columns = np.union1d(columns, self.fit.projected)
        state, pilot = self._pilot(columns)
        solved = pilot
        for _ in range(_MAX_ROUNDS if self.poisson else 1):
            state, earlier = state._learn(solved), solved
            if self.fit.split.layout.k == 1 or not len(self.controls):
                return state, pilot  # which is the textbook estimator
            if self._flexible and earlier is pilot:
                state = state._singling_out(solved)
            solved = state._solve(state._orthogonal, solved.index)
            moved, _, weight = _distance(earlier, solved)
            if moved < 0.01 * weight:
                break
        every = replace(state, differ=state._may_differ())
        if added := np.count_nonzero(every.differ & ~state.differ):
            wider = every._solve(every._orthogonal, solved.index)
            gain, error, _ = _distance(solved, wider)
            spare = max(self.rows - sum(wider.regression.equations.cross.shape), 1)
            if gain / added > stats.f.isf(0.01, added, spare) * error / spare:
                state, solved = every, wider
        return state, replace(solved, identified=solved.identified & pilot.identified)

    def _pilot(self, columns: Ints) -> tuple["LevelFit", Solved]:
        """Regress on these controls, and learn how far the slopes differ."""

        def linear(block: Design) -> tuple[Floats, list[Floats], float]:
            return block.control_columns(columns), [], 0.0

        pilot = self._solve(linear)
        if self.anchors is None or not self.anchors.pull.any():
            return self, pilot
        anchors = self.anchors.loosened(pilot.regression.slopes, pilot.size**2)
        if anchors is self.anchors:
            return self, pilot
        state = replace(self, anchors=anchors)
        return state, state._solve(linear, pilot.index)

    def _singling_out(self, solved: Solved) -> "LevelFit":
        """Show the learners any levels that they misfit; let shown levels differ."""
        state = self
        if not self.shown.all():
            more = own_shapes.misfitted(self.fit.data, self.term, self.controls)
            if (more & ~self.shown).any():
                state = replace(self, shown=self.shown | more)._learn(solved)
        return replace(state, differ=state.shown & state._may_differ())

    def working(self, block: Design, index: Floats | None) -> tuple[Floats, Floats]:
        """Give the working outcome less the offset, and the working weights."""
        y, weights, offset = block.outcome, block.row_weights, block.row_offsets
        if not self.poisson or index is None:
            return y - offset, weights
        mean = np.exp(index + offset)
        return index + (y - mean) / mean, weights * mean

    def _solve(self, further: Further, index: Blocks[Floats] | None = None) -> Solved:
        blocks, k = self.fit.data.blocks, len(self.means)
        levels = pd.RangeIndex(k)

        def terms(
            block: Design, added: tuple, index: Floats | None = None
        ) -> LevelRows:
            dense, slopes, known = added
            outcome, weights = self.working(block, index)
            codes = self.term.codes(block)
            slopes = [*slopes, block.treatment[:, 0]]
            own = [block.absorbed[a] for a in self.own]
            return LevelRows(
                (*own, *(Factor("", codes, levels, x) for x in slopes)),
                tuple(block.absorbed[a] for a in self.shared),
                np.hstack([block.treatment[:, 1:], dense]),
                outcome - known,
                weights,
            )

        def fitted(
            block: Design, left: LevelRows, index: Floats | None = None
        ) -> Floats:
            return self.working(block, index)[0] - left.outcome

        added = blocks.map(further).keep()
        if not self.poisson:
            found = LevelRegression.of(
                blocks.map(terms, added), self.fit.data.n_leading
            )
            index = blocks.map(fitted, found.rows)
            return Solved(found, index, found.identified, np.zeros(k))
        index = self._first_index() if index is None else index
        largest = np.log(blocks.reduce(lambda b: b.outcome.max(initial=0.0), max))

        def bounded(block: Design, left: LevelRows, index: Floats) -> Floats:
            # Newton's method overshoots from below, and comes down by 1 a step.
            new = np.minimum(fitted(block, left, index), index + 3.0)
            return np.maximum(new, largest - 40 - block.row_offsets)

        def change(left: LevelRows, old: Floats, new: Floats) -> Floats:
            pearson = left.weights @ np.minimum(left.outcome**2, 1)
            return np.array([left.weights @ (new - old) ** 2, pearson])

        def step(last: Solved) -> NewtonStep[Solved]:
            rows = blocks.map(terms, added, last.index)
            found = LevelRegression.of(rows, self.fit.data.n_leading)
            solved, held = (
                Solved(found, last.index, found.identified, np.zeros(k)),
                found,
            )
            if self.anchors is not None:
                steps = self.anchors.steps(found.slopes, solved.size**2)
                solved = replace(solved, steps=steps)
            if solved.steps.any():  # fit the other terms, given the anchors
                rows = rows.map(partial(LevelRows.given, slopes=solved.anchors))
                held = LevelRegression.of(rows, self.fit.data.n_leading)
            index = blocks.map(bounded, held.rows, last.index).keep()
            solved = replace(solved, index=index)
            if last.regression is None:
                return NewtonStep(lambda _: solved)
            moved, size = found.rows.map(change, last.index, index).total()
            # Under separation a slope goes on growing, on rows of no weight.
            finite = np.abs(solved.anchors - last.anchors) * self.spread < 0.02
            solved = replace(solved, identified=found.identified & finite)
            return NewtonStep(lambda _: solved, last=moved <= 1e-9 * size)

        none: Any = None
        solved, converged = newton(Solved(none, index, none, none), step, _MAX_STEPS)
        if not converged:
            raise DataError(
                f"The fit did not converge in {_MAX_STEPS} steps. Look for extreme "
                "values of the treatment and the controls. If few outcomes are above "
                "zero, use coarser levels or absorb fewer effects."
            )
        return solved

    def _first_index(self) -> Blocks[Floats]:
        """Start from means halfway between each outcome and its level's average."""
        blocks, k, codes = self.fit.data.blocks, len(self.means), self.term.codes
        total, rows = blocks.reduce(
            lambda b: level_totals(codes(b), k, b.outcome, None)
        )
        usual = total / np.maximum(rows, 1)
        return blocks.map(
            lambda b: np.log((b.outcome + usual[codes(b)]) / 2) - b.row_offsets
        )

    def _learn(self, solved: Solved) -> "LevelFit":
        slopes, data = solved.anchors, self.fit.data
        information = solved.size**2
        gaps = slopes - information @ slopes / (information.sum() or 1.0)

        def pooled(block: Design, index: Floats) -> Design:
            codes, targets = self.term.codes(block), block.targets.copy("F")
            outcome, weights = self.working(block, index)
            targets[:, 0] = outcome - gaps[codes] * (targets[:, 1] - self.means[codes])
            added = {"pooled": targets, "weight": weights}
            return replace(block, columns=block.columns | added)

        def weight(block: Design) -> Floats:
            return block.columns["weight"] / block.row_weights

        nuisance = Nuisance.variables(
            data.names,
            target=lambda block: block.columns["pooled"],
            weight=weight if self.poisson else None,
            shown=own_shapes.dummies(data, self.term, self.shown),
        )
        seen = data = replace(data, blocks=data.blocks.map(pooled, solved.index))
        traits = joint_traits(self.fit.learners.values())
        if traits.classifier or (self.shown.all() and not traits.built_in):
            seen = data.map(partial(_with_dummies, self.term.constants))
        fit = self.fit.with_data(seen).learn(nuisance)
        blocks = data.blocks.map(
            lambda block, learnt: replace(block, columns=learnt.columns),
            fit.data.blocks,
        )
        return replace(self, fit=fit.with_data(replace(data, blocks=blocks)))

    def loadings(self) -> Floats:
        """Give the combination of the learners' predictions that estimates g."""

        def gram(block: Design) -> Floats:
            left = block.columns["pooled"] - block.columns[VARIABLES]
            return left.T * block.columns["weight"] @ left

        total = self.fit.data.blocks.reduce(gram)
        return np.append(1.0, -inverse(total[1:, 1:])[0] @ total[1:, 0])

    @property
    def _flexible(self) -> bool:
        return not joint_traits(self.fit.learners.values()).linear

    def _may_differ(self) -> Bools:
        """Mark the levels that can have a coefficient on m, if that varies at all."""
        explained = self.fit.fitted[VARIABLES].table["r2"].iloc[1]
        return (self.counts >= _OWN_ROWS) & (self._flexible and explained > 0.001)

    @cached_property
    def fixed_part(self) -> FixedEffects | None:
        """The fixed effects in m. Controls fitted on all rows are no part of them."""
        learnt = self.fit.fitted[VARIABLES].predictor
        if (effects := learnt.effects) is None:
            return None
        effects = replace(effects, slopes=0 * effects.slopes)
        return effects.combine(np.eye(len(learnt.names))[[1]])

    @property
    def own_slope(self) -> Callable[[Design], Floats]:
        """What gives m less its fixed effects, in the levels that `differ`."""
        effects, differ, codes = self.fixed_part, self.differ, self.term.codes

        def slope(block: Design) -> Floats:
            fixed = effects.predict(block)[:, 0] if effects else 0.0
            return (block.columns[VARIABLES][:, 1] - fixed) * differ[codes(block)]

        return slope

    @property
    def _orthogonal(self) -> Further:
        loadings, projected = self.loadings(), self.fit.projected
        own = [self.own_slope] if self.differ.any() else []

        def further(block: Design) -> tuple[Floats, list[Floats], Floats]:
            means = block.columns[VARIABLES]
            dense = np.hstack([means[:, 1:], block.control_columns(projected)])
            return dense, [slope(block) for slope in own], means @ loadings

        return further


def _distance(old: Solved, new: Solved) -> Floats:
    """Sum the squared change in the index, the squared residuals, and the weights."""

    def sums(left: LevelRows, a: Floats, b: Floats) -> Floats:
        squares = (a - b) ** 2, left.outcome**2, np.ones(len(a))
        return np.array([left.weights @ x for x in squares])

    return new.regression.rows.map(sums, old.index, new.index).total()


def _with_dummies(name: str, block: Design) -> Design:
    """Make the levels a control again, for an estimator that gets them as they are."""
    kept = tuple(f for f in block.absorbed if f.name not in block.absorbable & {name})
    names = replace(block.names, absorbed=tuple(f.name for f in kept))
    return replace(block, absorbed=kept, names=names)
