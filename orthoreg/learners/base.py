"""What every learner is given, and what it gives back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from scipy import sparse
from statsmodels.genmod.families import Family

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks, concatenate
from orthoreg.errors import DataError
from orthoreg.learners.layout import Layout
from orthoreg.notes import Note, listing

_GOLDEN = (np.sqrt(5) - 1) / 2  # its multiples spread evenly, with no period


@dataclass(frozen=True)
class Block:
    """Some rows, as a learner sees them. Nothing writes to the arrays."""

    dense: Floats  # controls, column-major; net of any fixed effects
    sparse: sparse.csr_array | None  # further controls
    targets: Floats  # (n, t); net of any fixed effects
    weights: Floats | None  # a row of weight zero is predicted, but not trained on
    subfolds: Ints  # see Layout
    ranks: Ints  # each row's place among all the rows
    raw: Floats | None = None  # with fixed effects, the controls before absorbing
    arms: Ints | None = None  # each row's arm, if the task has several
    # Out-of-fold predictions of earlier nuisances, such as the propensity. A learner
    # may use them as further controls.
    extra: Floats | None = None
    clusters: Ints | None = None  # each row's cluster, of the last way
    # (n, ways): the rows that may share a shock. They are a cluster's or, if its mean
    # is absorbed, those of its rows that share their other effects too.
    cells: Ints | None = None

    @classmethod
    def of(cls, controls: Floats, targets: Floats | None = None) -> "Block":
        """Make a block of arrays, with no copy, no weights and one subfold."""
        ranks = np.arange(len(controls))
        targets = controls[:, :0] if targets is None else targets
        return cls(controls, None, targets, None, np.zeros_like(ranks), ranks)

    @property
    def row_weights(self) -> Floats:
        """The weights, or ones."""
        return np.ones(self.nobs) if self.weights is None else self.weights

    @property
    def nobs(self) -> int:
        """The number of rows."""
        return len(self.targets)

    @property
    def n_controls(self) -> int:
        """The number of controls, dense and sparse."""
        return self.dense.shape[1] + (
            0 if self.sparse is None else self.sparse.shape[1]
        )

    def take(self, rows: Ints) -> "Block":
        """Keep the rows at the given positions."""
        parts = {f.name: getattr(self, f.name) for f in fields(self)}
        dense = np.take(parts.pop("dense").T, rows, axis=1).T
        taken: Any = {key: None if x is None else x[rows] for key, x in parts.items()}
        return Block(dense, **taken)

    def view(self, rows: slice) -> "Block":
        """Give a run of rows without copying them."""
        parts: Any = {k: None if x is None else x[rows] for k, x in vars(self).items()}
        return Block(**parts)


def in_order(controls: Any, names: tuple[str, ...]) -> Floats:
    """Give an array of the controls. A frame's columns are picked by name."""
    if names and isinstance(controls, pd.DataFrame):
        if absent := [name for name in names if name not in controls]:
            raise DataError(
                f"The frame lacks {listing(absent)}. Pass the columns of "
                "control_names, as a frame or an array."
            )
        controls = controls[list(names)]
    return np.asarray(controls, dtype=float)


def in_subsample(ranks: Ints, share: float | Floats) -> Bools:
    """Pick about a `share` of the rows, the same ones however they are partitioned."""
    turns = ranks * _GOLDEN
    return turns - np.floor(turns) < share


@dataclass(frozen=True)
class Picked:
    """A treatment that is one of some controls, by a row's group. All are names."""

    treatment: str
    sources: tuple[str, ...]  # the controls
    labels: tuple[str, ...]  # of the groups
    marks: tuple[str, ...]  # every control that is constant within them


@dataclass(frozen=True)
class Task:
    """Conditional means to estimate, for all folds of one split at once."""

    blocks: Blocks[Block]
    layout: Layout
    nobs: int
    targets: tuple[str, ...]  # the names of the targets
    controls: tuple[str, ...]  # the names of the dense, then the sparse columns
    seed: int = 0
    # None asks for least squares. With a family, predictions are means in its range.
    family: Family | None = None
    # With several arms, each target is predicted under each arm, for every row.
    n_arms: int = 1
    # If positive, the targets are an outcome, then so many treatments, then any
    # instruments, of a partially linear model.
    n_treatments: int = 0
    # Projects the fixed effects out of (n, c) columns; None if there are none.
    demean: Callable[[Blocks[Floats]], Blocks[Floats]] | None = None
    n_levels: int = 0  # of all the fixed effects
    clustered: bool = False  # whether the blocks have `cells`
    apart: tuple[int, ...] = ()  # controls of which no product may hold two
    # Says why rows that are near each other must not be fitted closely, if so.
    caution: Callable[[], str] = str
    picked: Callable[[], list[Picked]] = list
    # Whether a flexible fit is to be corrected; see `Refit`. Only then may it hold a
    # network, which has seen every fold.
    refits: bool = True
    balances_lines: bool = True  # whether that extends to many controls' own lines
    n_jobs: int | None = None
    # Wrap a slow loop of known length in it, to show progress.
    track: Callable[[Iterable[Any], int], Iterable[Any]] = lambda items, total: items

    def subsample(self, size: int) -> Block:
        """Gather about `size` rows, or all if there are no more."""
        share = size / self.nobs

        def pick(block: Block) -> Block:
            if share >= 1:
                return block
            return block.take(np.flatnonzero(in_subsample(block.ranks, share)))

        return self.blocks.reduce(pick, concatenate)

    @cached_property
    def shared(self) -> dict[str, Any]:
        """Work that the checks and the learners would otherwise repeat."""
        return {}


@runtime_checkable
class FoldModels(Protocol):
    """Fitted models, one per fold. They hold no rows, and are saved with the fit."""

    def predict(self, block: Block, fold: int | None = None) -> Floats:
        """Predict from rows' controls, by one fold's model or the mean over folds."""

    def by_fold(self, column: int) -> list[Any]:
        """Give each fold's model of one column, for ``first_stage_models``."""


@dataclass(frozen=True)
class Learned:
    """A learner's answer. With arms, each target has a column per arm, in turn."""

    predictions: Blocks[Floats]  # out of fold
    models: FoldModels
    labels: tuple[str, ...]  # per column, what was fitted
    notes: tuple[Note, ...] = ()
    # The models are linear, so of demeaned controls they give demeaned predictions.
    linear: bool = False
    refit: "Refit | None" = None


class Balancer(Protocol):
    """Moves an estimate's weights until they balance some functions; see `span`."""

    @property
    def width(self) -> int:
        """The number of functions."""

    def balance(
        self,
        loads: Blocks[Floats],
        squares: Floats | None = None,
        most: Floats | float = np.inf,
    ) -> Blocks[Floats]:
        """Give what to add to those weights."""


class LineBalancer(Balancer, Protocol):
    """Balances the controls' own lines; see `line_span`."""

    @property
    def unfitted(self) -> float:
        """The share of the residuals' variance in lines that too few rows leave."""

    @property
    def prior(self) -> Floats:
        """The variance of each standardised slope, over the noise's."""

    def widened(self, prior: Floats) -> "LineBalancer":
        """Give the same lines, each with at least this `prior`."""


class BasisBalancer(Balancer, Protocol):
    """Balances the functions of a flexible fit."""

    def functions(
        self, loads: Blocks[Floats], *, most: float = np.inf
    ) -> tuple[Blocks[Floats], Floats]:
        """Give the function along which each estimate's weights are to move."""

    def reweighted(self, weights: Blocks[Floats]) -> "BasisBalancer":
        """Give the same functions, for other rows to balance."""


@dataclass(frozen=True)
class Refit:
    """What a learner offers so that an estimate can be corrected on all the rows."""

    # What all the folds' models together add to the out-of-fold predictions.
    change: Blocks[Floats] | None
    steady: bool  # no part of them is out of fold, so the folds hardly move them
    span: BasisBalancer | None = None  # what the first target was learnt in
    # What the flexible fit adds to a linear one, in sample.
    gain: Blocks[Floats] | None = None
    # Sums of products, (3, targets, targets): of what even an overfitted fit may still
    # miss, of that gain, and of the residuals.
    squares: Floats | None = None
    # Stand-ins for the errors in some rows, over those rows' share; see `neighbours`.
    witnesses: Blocks[Floats] | None = None
    # Gives every row's place among those neighbours, whatever its weight.
    points: Callable[[], Blocks[Floats]] | None = None
    lines: LineBalancer | None = None  # if they are too many for the span
    strata: Balancer | None = None  # curves in the first target's fit
    fitted: Blocks[Floats] | None = None  # the flexible fit itself, in sample

    @property
    def balancers(self) -> list[Balancer]:
        """What is to be balanced, in turn."""
        return [x for x in (self.lines, self.span, self.strata) if x]

    @property
    def unfitted(self) -> float:
        """See `LineBalancer`."""
        return self.lines.unfitted if self.lines else 0.0

    def mixed(self, matrix: Floats) -> "Refit":
        """Restate it for the targets times a matrix."""
        if (matrix == np.eye(len(matrix))).all():
            return self
        change, gain, witnesses, fitted = (
            x and x.map(lambda columns: columns.dot(matrix))
            for x in (self.change, self.gain, self.witnesses, self.fitted)
        )
        squares = None if self.squares is None else matrix.T @ self.squares @ matrix
        return replace(
            self,
            change=change,
            gain=gain,
            squares=squares,
            witnesses=witnesses,
            fitted=fitted,
        )

    def shortfall(self, net: Floats) -> tuple[float, float]:
        """Give what is unfitted in a sum of targets, over the gain and the noise."""
        assert self.squares is not None
        missed, *wholes = self.squares[:, : len(net), : len(net)] @ net @ net
        gain, noise = np.clip(missed / (np.array(wholes) + 1e-300), 0, 1)
        return float(gain), float(noise)


@dataclass(frozen=True)
class Traits:
    """What a learner is like. Code outside this package reads nothing else of it."""

    # It fits the terms as they are written, and no curve or product of them.
    linear: bool = False
    # It is least squares or maximum likelihood. So the fit of a sum is the sum of the
    # fits, it needs no folds, and it overfits when controls are many.
    unpenalised: bool = False
    # It takes weights and families, and may be given clipped or projected controls. A
    # caller's own estimator gets every control as it is.
    built_in: bool = True
    # It predicts a probability, so its target must have two values.
    classifier: bool = False
    # Beyond the range of its training rows it is constant, as trees are.
    piecewise_constant: bool = False
    # It can tell a small group by its controls, and learn the group's noise.
    memorises: bool = False
    # In a small sample, it is fitted on several splits unless `n_rep` says otherwise.
    repeated: bool = False


class Learner(Protocol):
    """A way to estimate conditional means."""

    @property
    def name(self) -> str:
        """The name in the summary and in messages."""

    @property
    def traits(self) -> Traits:
        """What it is like."""

    def fit(self, task: Task, wanted: Sequence[int]) -> Learned:
        """Cross-fit the `wanted` targets.

        With fixed effects, predictions need only be right up to those effects.
        """
