"""The numbers that a formula and a frame, or plain arrays, come down to."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.notes import Note
from orthoreg.saved import record


@dataclass(frozen=True)
class Factor:
    """A categorical variable: each row's position among the sorted `levels`."""

    name: str
    codes: Ints
    levels: pd.Index
    # If given, an absorbed level has a slope on these values, in place of a constant.
    slope: Floats | None = None

    def take(self, rows: Ints | slice) -> "Factor":
        """Keep some rows, and every level."""
        return replace(self, codes=self.codes[rows], slope=_take(self.slope, rows))


@record("control_term")
@dataclass(frozen=True)
class ControlTerm:
    """Where one term of ``nuisance()`` lies among the controls' columns."""

    name: str
    variables: tuple[str, ...]  # the frame's columns that it reads
    start: int
    stop: int
    modifier: bool = False  # a treatment or instrument reads all its columns
    zone: str | None = None  # of a term that is one column of dates, in days since 1970


@record("names")
@dataclass(frozen=True)
class Names:
    """What the columns of a design are called, and what kind they are."""

    outcome: str
    treatments: tuple[str, ...]
    instruments: tuple[str, ...] = ()
    controls: tuple[str, ...] = ()  # the dense columns, then the sparse ones
    control_terms: tuple[ControlTerm, ...] = ()
    absorbed: tuple[str, ...] = ()
    weights: str | None = None
    # Per treatment: it takes two values only, as a dummy does.
    discrete: tuple[bool, ...] = ()
    # Some treatment is a product with a modifier, as in treat(price):C(brand).
    varying: bool = False

    @property
    def targets(self) -> tuple[str, ...]:
        """What the first stage predicts: outcome, treatments, instruments."""
        return (self.outcome, *self.treatments, *self.instruments)


@dataclass(frozen=True)
class Design:
    """The rows kept of a frame, partition or chunk, as finite float64.

    The arrays are never views of the caller's data, and nothing writes to them.
    There is no intercept column.
    """

    names: Names
    # Columns as in names.targets. For rows to predict, the outcome and the
    # instruments are zero.
    targets: Floats
    dense: Floats  # controls, column-major
    sparse: sparse.csr_array | None  # further controls: many dummies, or as given
    index: pd.Index  # of the rows kept
    positions: Ints  # of the rows kept, in the data that were passed
    n_given: int  # rows in the data that were passed, before subset
    n_missing: int = 0  # rows dropped for missing values
    weights: Floats | None = None  # positive
    clusters: tuple[Factor, ...] = ()
    absorbed: tuple[Factor, ...] = ()
    # One per control term with a categorical factor, named as the term is: the
    # cells of its categorical factors.
    categories: tuple[Factor, ...] = ()
    # Names of those terms that have no numeric factor, and so can be absorbed.
    absorbable: frozenset[str] = frozenset()
    notes: tuple[Note, ...] = ()
    # What the treatments read: a column's own numbers (NaN if it has none) before any
    # transform, or a categorical factor's codes.
    variables: dict[str, np.ndarray] = field(default_factory=dict)
    # How many rows of the uncollapsed data each stands for; a factor of `weights`.
    frequencies: Floats | None = None
    offset: Floats | None = None  # the sum of the offset() terms
    panel: tuple[Factor, ...] = ()  # the unit and the time, or nothing
    # With products, the factors of the treatments and instruments before they are
    # multiplied: codes, or columns of numbers.
    factors: dict[str, np.ndarray] = field(default_factory=dict)
    # Set by cross-fitting: each row's place among all rows, its subfold (see
    # `learners.layout`), and further values by name, such as out-of-fold predictions.
    ranks: Ints = field(default_factory=lambda: np.empty(0, dtype=int))
    subfolds: Ints = field(default_factory=lambda: np.empty(0, dtype=int))
    columns: dict[str, Floats] = field(default_factory=dict)

    @property
    def nobs(self) -> int:
        """The number of rows kept."""
        return len(self.targets)

    @property
    def outcome(self) -> Floats:
        """The outcome, shape (n,)."""
        return self.targets[:, 0]

    @property
    def treatment(self) -> Floats:
        """The treatments, shape (n, k)."""
        return self.targets[:, 1 : 1 + len(self.names.treatments)]

    @property
    def instrument(self) -> Floats:
        """The instruments, shape (n, m); m may be 0."""
        return self.targets[:, 1 + len(self.names.treatments) :]

    @property
    def row_weights(self) -> Floats:
        """The weights, or ones if there are none."""
        return np.ones(self.nobs) if self.weights is None else self.weights

    @property
    def row_offsets(self) -> Floats | float:
        """The offset, or zero if there is none."""
        return 0.0 if self.offset is None else self.offset

    @property
    def counts(self) -> Floats:
        """The frequency weights, or ones if there are none."""
        return np.ones(self.nobs) if self.frequencies is None else self.frequencies

    @property
    def labels(self) -> list[Factor]:
        """The categorical controls that have no numeric factor."""
        return [f for f in self.categories if f.name in self.absorbable]

    @property
    def fixed_effects(self) -> list[Factor]:
        """The fixed effects without a slope, whether absorbed or written as C()."""
        return [f for f in (*self.absorbed, *self.labels) if f.slope is None]

    def with_absorbed(self, *factors: Factor) -> "Design":
        """Add fixed effects to those that are absorbed."""
        absorbed = *self.names.absorbed, *(factor.name for factor in factors)
        names = replace(self.names, absorbed=absorbed)
        return replace(self, names=names, absorbed=(*self.absorbed, *factors))

    def with_columns(self, **columns: np.ndarray) -> "Design":
        """Add further values by name, or replace those of the same name."""
        return replace(self, columns=self.columns | columns)

    def with_subfolds(self, subfolds: Ints) -> "Design":
        """Assign each row to a subfold."""
        return replace(self, subfolds=subfolds)

    def take(self, rows: Ints | slice) -> "Design":
        """Keep the rows at the given positions."""
        dense = self.dense.T
        return replace(
            self,
            targets=self.targets[rows],
            dense=(
                dense[:, rows] if isinstance(rows, slice) else dense.take(rows, 1)
            ).T,
            sparse=None if self.sparse is None else self.sparse[rows],
            index=self.index[rows],
            positions=self.positions[rows],
            variables={name: values[rows] for name, values in self.variables.items()},
            weights=_take(self.weights, rows),
            frequencies=_take(self.frequencies, rows),
            offset=_take(self.offset, rows),
            panel=tuple(factor.take(rows) for factor in self.panel),
            factors={name: values[rows] for name, values in self.factors.items()},
            ranks=self.ranks[rows] if len(self.ranks) else self.ranks,
            subfolds=self.subfolds[rows] if len(self.subfolds) else self.subfolds,
            columns={key: values[rows] for key, values in self.columns.items()},
            clusters=tuple(factor.take(rows) for factor in self.clusters),
            absorbed=tuple(factor.take(rows) for factor in self.absorbed),
            categories=tuple(factor.take(rows) for factor in self.categories),
        )

    def control_columns(
        self, columns: Ints, out: Floats | None = None, rows: Ints | slice = slice(None)
    ) -> Floats:
        """Copy some ascending columns of the controls into a column-major array."""
        if out is None:
            out = np.empty((len(self.positions[rows]), len(columns)), order="F")
        d = self.dense.shape[1]
        plain = columns[columns < d]
        for j, column in enumerate(plain):
            out[:, j] = self.dense[:, column][rows]
        if self.sparse is not None and len(plain) < len(columns):
            out[:, len(plain) :] = self.sparse[rows][
                :, columns[len(plain) :] - d
            ].toarray()
        return out

    def with_terms(self, kept: list[ControlTerm]) -> "Design":
        """Keep some terms of the controls."""
        columns = np.array(sorted(j for t in kept for j in range(t.start, t.stop)), int)
        terms = []
        for term in kept:
            start = int(np.searchsorted(columns, term.start))
            terms.append(
                replace(term, start=start, stop=start + term.stop - term.start)
            )
        controls = tuple(self.names.controls[j] for j in columns)
        d, names = self.dense.shape[1], {term.name for term in kept}
        rest = columns[columns >= d] - d
        return replace(
            self,
            names=replace(self.names, controls=controls, control_terms=tuple(terms)),
            dense=self.control_columns(columns[columns < d]),
            sparse=self.sparse[:, rest]
            if self.sparse is not None and len(rest)
            else None,
            categories=tuple(f for f in self.categories if f.name in names),
            absorbable=self.absorbable & names,
        )


def _take(values: Floats | None, rows: Ints | slice) -> Floats | None:
    return None if values is None else values[rows]
