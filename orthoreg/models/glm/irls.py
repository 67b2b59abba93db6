"""Cross-fitted iteratively reweighted least squares.

The index is η = θ′T + g(X) + effects + offset, and the mean μ(η). About a given index,
the model is partially linear in the working response η + (y − μ) / μ′, with the working
weights w = μ′² / Var(μ). Every index here is out of fold.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from statsmodels.genmod.families import Family, Poisson, links

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.crossfit.absorb import Absorber
from orthoreg.crossfit.engine import VARIABLES, CrossFit, FittedNuisance, Nuisance
from orthoreg.crossfit.predictor import Predictor
from orthoreg.design import Design
from orthoreg.errors import DataError
from orthoreg.learners.base import Learner
from orthoreg.linalg import inverse
from orthoreg.models.glm.family import IndexRange
from orthoreg.newton import NewtonStep, linearise, newton

# Keys of Design.columns
INDEX = "index"  # without the offset
ETA = "eta"  # with the offset, and within its limits
RESIDUAL = "residual"  # r = (y − μ) / μ′
WEIGHT = "weight"  # w
U = "u"  # T − E[wT | X] / E[w | X], net of the absorbed effects under the latest w
_LEARNT_U = "learnt u"  # the same under the weights that the learners had
_UNLEARNT = "unlearnt"  # the constant and the absorbed effects in the index
_STEP = "step"  # a proposed change in the index


@dataclass(frozen=True)
class FittedIndex(FittedNuisance):
    """The first stage of a family."""

    params: Floats  # the θ in the index, before any correction of its bias


@dataclass(frozen=True)
class IndexFit:
    """A point of the iteration. The rows' part of it is in their `columns`."""

    fit: CrossFit
    bounds: IndexRange
    params: Floats
    deviance: float = np.inf
    # g(X) is the sum over the steps of their predictions times their loadings.
    steps: tuple[tuple[Predictor, Floats], ...] = ()
    labels: tuple[str, ...] = ()  # of the outcome's learner in each of those steps
    # The last change in the index, as a weighted root mean square, and the largest
    # that it made through θ. Under separation only the first shrinks.
    moved: float = np.inf
    moved_by_params: float = np.inf

    @classmethod
    def start(cls, fit: CrossFit, family: Family) -> Self:
        """Begin with a constant index."""
        blocks = fit.data.blocks
        weight, total, offsets = blocks.reduce(
            lambda b: np.array(
                [np.sum(b.row_weights * x) for x in (1, b.outcome, b.row_offsets)]
            )
        )
        if not total > 0:
            raise DataError(
                f"With this link, the mean of {fit.data.names.outcome} must be above 0."
            )
        largest = blocks.reduce(lambda b: b.outcome.max(initial=0.0), max)
        bounds = IndexRange.of(family, total / weight, largest)
        constant = float(family.link(bounds.average)) - offsets / weight

        def begun(block: Design) -> Design:
            # Newton's first step is from means near the outcomes, as is usual.
            near = family.link((np.maximum(block.outcome, 0) + bounds.average) / 2)
            block = _linearised(bounds, block, near - block.row_offsets)
            index = np.full(block.nobs, constant)
            return block.with_columns(
                index=index,
                unlearnt=index,
                eta=bounds.eta(block, index),
                residual=block.columns[RESIDUAL] + block.columns[INDEX] - index,
            )

        state = cls(fit, bounds, np.zeros(len(fit.data.names.treatments)))
        state = state._with(blocks.map(begun))
        deviance = state.blocks.reduce(lambda b: bounds.deviance(b, b.columns[ETA]))
        return replace(state, deviance=deviance)

    @property
    def blocks(self) -> Blocks[Design]:
        """The rows."""
        return self.fit.data.blocks

    @property
    def family(self) -> Family:
        """The family whose equations are solved."""
        return self.bounds.family

    @property
    def inflated(self) -> bool:
        """Whether absorbed effects may inflate the index; see `incidental`.

        A closer fit of the controls would then only hasten it towards separation.
        """
        exact = isinstance(self.family, Poisson) and type(self.family.link) is links.Log
        return bool(self.fit.data.template.absorbed) and not exact

    def learn(self, learner: Learner | None = None) -> Self:
        """Take a Newton step in θ and g, by default with the user's learner."""
        nuisance = Nuisance.variables(
            self.fit.data.names,
            target=_working_targets,
            weight=lambda block: block.columns[WEIGHT],
            learner=learner,
            balances_lines=not self.inflated,
        )
        state = replace(self, fit=self.fit.learn(nuisance))
        left = state.blocks.map(lambda b: _working_targets(b) - b.columns[VARIABLES])
        params = state.regress(left)
        # A held-out row with an extreme control can be given any mean at all.
        ends = self.bounds.plausible if self.fit.split.layout.k > 1 else (None, np.inf)

        def proposed(block: Design, left: Floats) -> Design:
            u = left[:, 1:]
            eta = block.columns[VARIABLES][:, 0] + u @ params + block.row_offsets
            step = np.clip(eta, *ends) - block.row_offsets - block.columns[INDEX]
            return block.with_columns(u=u, step=step, **{_LEARNT_U: u})

        state = state._with(state.blocks.map(proposed, left))
        length = state._best_length()
        state = state._stepped(
            length, params - self.params, lambda block: -block.columns[_UNLEARNT]
        )
        last, kept = state.fit.fitted[VARIABLES], len(self.steps) * (length < 1)
        steps = [(step, (1 - length) * x) for step, x in self.steps[:kept]]
        steps.append((last.predictor, length * np.append(1.0, -params)))
        labels = (*self.labels[:kept], last.labels[0])
        return replace(state, steps=tuple(steps), labels=labels)

    def solve(self, tolerance: float, limit: int) -> tuple["IndexFit", bool]:
        """Solve the scores of θ and the absorbed effects, holding the learners' part.

        The index moves along u, not T, which is what makes the estimate orthogonal.
        """

        def propose(state: IndexFit) -> NewtonStep[IndexFit] | None:
            solved = state is not self and not state.moved > tolerance
            return None if solved else state._scoring_step()

        return newton(self, propose, limit, loss=lambda state: state.deviance)

    def regress(self, left: Blocks[Floats]) -> Floats:
        """Regress the first column on the others, with the working weights."""
        gram = self.blocks.map(lambda b, x: x.T * weights(b) @ x, left).total()
        return inverse(gram[1:, 1:])[0] @ gram[1:, 0]

    def in_sample(self, change: Blocks[Floats]) -> Blocks[Floats]:
        """Restate the last step's `Refit.change` for the score's own v and u.

        The index mixes several steps, and so keeps noise from the folds of all of them.
        An inflated index must stay, as it does if v changes by θ times the change in u.
        """
        if self.inflated:
            both = np.c_[self.params, np.eye(len(self.params))]
            return change.map(lambda x: x[:, 1:] @ both)

        def whole(block: Design, change: Floats) -> Floats:
            columns = block.columns
            last = columns[VARIABLES][:, 0] + columns[_LEARNT_U] @ self.params
            return np.c_[change[:, 0] + last - columns[INDEX], change[:, 1:]]

        return self._absorber().demean(self.blocks.map(whole, change)).keep()

    @property
    def label(self) -> str:
        """The learners that have a fair share in the index."""
        shares = (loadings[0] for _, loadings in self.steps)
        used = [x for x, share in zip(self.labels, shares, strict=True) if share > 0.2]
        return "+".join(dict.fromkeys("+".join(used or self.labels[-1:]).split("+")))

    def predictor(self) -> Predictor:
        """Predict the index where u = 0, and after it the treatments."""
        *earlier, (last, own) = self.steps
        first = np.eye(len(own))[0]
        loadings = np.eye(len(own))
        loadings[:, 0] = own + np.append(0.0, self.params)
        summands = (last, loadings), *((x, np.outer(y, first)) for x, y in earlier)
        unlearnt = self.blocks.map(lambda block: block.columns[_UNLEARNT][:, None])
        effects = self._absorber().fit(unlearnt)[0].combine(first[:, None])
        return Predictor((), effects, names=last.names, summands=summands)

    def _scoring_step(self) -> NewtonStep["IndexFit"]:
        """Regress the working residual on u and the absorbed effects."""
        both = self.blocks.map(
            lambda b: np.vstack([b.columns[RESIDUAL], b.columns[_LEARNT_U].T]).T
        )
        left = self._absorber().demean(both).keep()
        change = self.regress(left)

        def proposed(block: Design, left: Floats) -> Design:
            step = block.columns[RESIDUAL] - left @ np.append(1.0, -change)
            return block.with_columns(u=left[:, 1:], step=step)

        def unlearnt(block: Design) -> Floats:
            return block.columns[_STEP] - block.columns[_LEARNT_U] @ change

        state = self._with(self.blocks.map(proposed, left))
        *earlier, (last, loadings) = self.steps

        def to(length: float) -> IndexFit:
            steps = (*earlier, (last, loadings - np.append(0.0, length * change)))
            return replace(state._stepped(length, change, unlearnt), steps=steps)

        return NewtonStep(to)

    def _best_length(self) -> float:
        """Halve a learner's step while that lowers the deviance.

        Out of fold, a whole step may gain less than a part of it, or gain nothing.
        """
        length, least = 0.0, self.deviance * (1 + 1e-12)
        for trial in 0.5 ** np.arange(8):
            deviance = self.blocks.reduce(partial(_deviance_at, self.bounds, trial))
            if deviance <= least:
                length, least = float(trial), deviance
            elif length:
                break
        return length

    def _stepped(
        self, length: float, change: Floats, unlearnt: Callable[[Design], Floats]
    ) -> Self:
        """Take a part of the proposed step. The whole changes θ and `unlearnt`."""
        bounds = self.bounds

        def taken(block: Design) -> Design:
            columns = block.columns
            rest = columns[_UNLEARNT] + length * unlearnt(block)
            index = columns[INDEX] + length * columns[_STEP]
            return _linearised(bounds, block.with_columns(unlearnt=rest), index)

        def sums(old: Design, new: Design) -> Floats:
            w, eta = weights(new), new.columns[ETA]
            squares = w @ (eta - old.columns[ETA]) ** 2
            return np.array([squares, w.sum(), bounds.deviance(new, eta)])

        state = self._with(self.blocks.map(taken))
        squares, weight, deviance = self.blocks.map(sums, state.blocks).total()
        largest = self.blocks.reduce(
            lambda b: np.abs(b.columns[_LEARNT_U] @ change).max(initial=0.0), max
        )
        return replace(
            state,
            params=self.params + length * change,
            deviance=deviance,
            moved=np.sqrt(squares / weight) / bounds.unit,
            moved_by_params=length * largest / bounds.unit,
        )

    def _absorber(self) -> Absorber:
        blocks = self.blocks.map(lambda block: replace(block, weights=weights(block)))
        return Absorber.of(replace(self.fit.data, blocks=blocks), self.fit.projected)

    def _with(self, blocks: Blocks[Design]) -> Self:
        data = replace(self.fit.data, blocks=blocks.keep())
        return replace(self, fit=self.fit.with_data(data))


def weights(block: Design) -> Floats:
    """Multiply the working weights by the rows' own."""
    return block.columns[WEIGHT] * (1.0 if block.weights is None else block.weights)


def sampling_weights(block: Design) -> Floats:
    """Give the weights without the frequencies."""
    return block.row_weights / block.counts


def _linearised(bounds: IndexRange, block: Design, index: Floats) -> Design:
    """Give the rows this index, and its working residuals and weights."""
    eta = bounds.eta(block, index)
    residual, weight = linearise(bounds.family, block.outcome, eta)
    return block.with_columns(index=index, eta=eta, residual=residual, weight=weight)


def _deviance_at(bounds: IndexRange, length: float, block: Design) -> float:
    index = block.columns[INDEX] + length * block.columns[_STEP]
    return bounds.deviance(block, bounds.eta(block, index))


def _working_targets(block: Design) -> Floats:
    targets = block.targets.copy("F")
    targets[:, 0] = block.columns[INDEX] + block.columns[RESIDUAL]
    return targets
