"""What rows in memory and rows on Dask have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.design import Design, Names
from orthoreg.errors import DataError
from orthoreg.formula import Encoder, align, factor
from orthoreg.inference.conditions import Request
from orthoreg.inference.covariance_options import CovarianceOptions
from orthoreg.inference.residuals import Residuals
from orthoreg.inference.sample import Sample
from orthoreg.models.plr.estimation import Plan
from orthoreg.notes import Note, listing
from orthoreg.results.fit import Predictor

# The test of dependence needs no more rows than this to size up what matters.
PROBE_ROWS = 20_000
_PROBE_FULL_WIDTH = 20  # with more controls, it takes fewer rows
_PROBE_CONTROLS = 50
_PROBE_RUN = 50


@dataclass(frozen=True)
class Options:
    """The arguments of ``fit``. The first stage checks its own."""

    learner: Any
    plan: Plan
    folds: Any
    n_rep: int
    seed: int
    covariance: CovarianceOptions
    n_jobs: int | None
    progress: bool | None


@dataclass(frozen=True)
class CrossFitted:
    """The residuals of every repeat, and how they came about."""

    samples: tuple[Sample, ...]
    predictors: tuple[Predictor, ...]
    learners: tuple[str, ...]  # per target
    variance: Floats  # per target
    folds: str
    n_missing: int
    absorbed_df: int
    cluster_names: tuple[str, ...]
    notes: tuple[Note, ...]
    # Rows in memory only.
    design: Design | None = None
    labels: tuple[Ints, ...] = ()


class Source(Protocol):
    """The rows of a model."""

    @property
    def encoder(self) -> Encoder:
        """How a frame becomes numbers."""

    @property
    def clustered(self) -> bool:
        """Whether the model has clusters."""

    @property
    def nobs(self) -> int:
        """The number of rows kept."""

    def labelled(self) -> tuple[Names, Floats | None, pd.Index | None]:
        """Give the names and, if they are in memory, the targets and their index."""

    def cross_fit(self, options: Options) -> CrossFitted:
        """Run the first stage."""

    def without(self, controls: list[str]) -> "Source":
        """Leave out the control terms with these names or columns."""


def request_values(
    request: Request, data: pd.DataFrame | None, design: Design
) -> Floats:
    """Give the kept rows' values of what a moment asked for."""
    values = align(request.source, data, design, request.key)
    if request.categorical:
        return factor(values, request.key).codes
    numbers = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(float)
    if bad := np.count_nonzero(~np.isfinite(numbers)):
        raise DataError(f"{request.key} is not a finite number in {bad:,} rows.")
    return numbers


def ignored_clusters(names: Sequence[str], options: CovarianceOptions) -> list[Note]:
    """Say so if the model has clusters and the covariance does not use them."""
    text = (
        f"With cov_type={options.kind!r}, the clusters ({listing(names)}) shape only "
        "the folds. The standard errors take rows to be independent."
    )
    return [Note(text)] if names and options.kind != "cluster" else []


def residual_rows(
    design: Design, residuals: Floats, columns: dict[str, Floats]
) -> Residuals:
    """Split a block's residuals by role."""
    stop = 1 + len(design.names.treatments)
    return Residuals(
        residuals[:, 0],
        residuals[:, 1:stop],
        residuals[:, stop:],
        design.weights,
        tuple(factor.codes for factor in design.clusters),
        columns,
    )


def in_probe(ranks: Ints, nobs: int, names: Names) -> Bools:
    """Pick up to `PROBE_ROWS` rows by rank, in runs that keep serial dependence."""
    golden = (np.sqrt(5) - 1) / 2  # spreads the runs evenly, with no period
    width = np.clip(len(names.controls), _PROBE_FULL_WIDTH, _PROBE_CONTROLS)
    share = PROBE_ROWS * _PROBE_FULL_WIDTH / width / nobs
    turns = ranks // _PROBE_RUN * golden
    return turns - np.floor(turns) < share


def probe_columns(strongest: Ints, nobs: int) -> Ints:
    """Pick the controls that the treatment's noise is tested against."""
    return np.sort(strongest[: min(_PROBE_CONTROLS, max(nobs // 20, 1))])


def probe_controls(design: Design, picked: Ints, columns: Ints) -> Floats:
    """Give some rows of some controls, dense and column-major."""
    n_dense = design.dense.shape[1]
    values = np.empty((len(picked), len(columns)), order="F")
    dense = columns[columns < n_dense]
    for position, column in enumerate(dense):
        values[:, position] = design.dense[:, column][picked]
    if design.sparse is not None:
        rest = columns[len(dense) :] - n_dense
        values[:, len(dense) :] = design.sparse[picked][:, rest].toarray()
    return values


def probe_rows(
    rows: Residuals, design: Design, picked: Ints, controls: Floats
) -> Residuals:
    """Give the rows of a probe."""
    return Residuals(
        rows.outcome[picked],
        rows.treatment[picked],
        rows.instrument[picked],
        None if rows.weights is None else rows.weights[picked],
        tuple(codes[picked] for codes in rows.clusters),
        {key: values[picked] for key, values in rows.columns.items()},
        controls,
        tuple(factor.codes[picked] for factor in design.absorbed),
    )
