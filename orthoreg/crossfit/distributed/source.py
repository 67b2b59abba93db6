"""A formula tied to a Dask frame: its partitions as blocks of designs."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
from dask.dataframe.utils import make_meta
from patsy import EvalEnvironment

from orthoreg.crossfit.dataset import Dataset, requested
from orthoreg.crossfit.distributed.scan import Scan, scan, union
from orthoreg.crossfit.distributed.tasks import Partitions, each, merged, unsupported
from orthoreg.crossfit.folds import is_count
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError
from orthoreg.formula import Encoder, align, diagnose, factor
from orthoreg.formula.build import PLAIN, ModelNeeds, resolve, row_labels
from orthoreg.formula.columns import locate, read_columns
from orthoreg.formula.dates import merge_readings
from orthoreg.formula.rows import BoundFormula
from orthoreg.inference.gmm import Request

_REPEATABLE = (
    "A fit reads the data several times: after shuffling, merging or sampling, call "
    "data.persist() or write the frame to Parquet."
)


def open_frame(
    formula: str,
    data: Any,
    *,
    cluster: Any = None,
    weights: Any = None,
    freq_weights: Any = None,
    panel: Any = None,
    subset: Any = None,
    missing: str | None = None,
    has_level_path: bool = False,
    model: ModelNeeds = PLAIN,
    env: EvalEnvironment,
) -> "DaskSource":
    """Tie a formula to a Dask frame, in one pass over it."""
    ways = check_columns_named(subset, cluster, weights, freq_weights)
    skip = ()
    if unnamed := [c for c in data.columns if diagnose.UNNAMED.fullmatch(str(c))]:
        skip = each(row_labels, data[unnamed].to_delayed()[:1])[0].compute()
    clusters = tuple(way for way in ways if way is not None)
    frame = _no_rows(data)
    options = clusters, weights, missing, skip, freq_weights, panel
    plan = resolve(formula, frame, env, *options, (), model)
    if plan.lags:
        raise unsupported("lag()", "Compute lags as columns, or use panel= in memory.")
    used = list(plan.variables)
    partitions = _partitions(data, used)
    plan = _with_dates(plan, data)
    found = scan(plan, partitions, has_level_path)
    return DaskSource(data.copy(), tuple(used), partitions, found)


def check_columns_named(
    subset: Any, cluster: Any, weights: Any, freq_weights: Any
) -> list[Any]:
    """Refuse options that have a value per row, and list the ways of clustering."""
    if subset is not None:
        raise unsupported("subset=", "Filter the frame first, as in data[data.x > 0].")
    ways = list(cluster) if isinstance(cluster, list | tuple) else [cluster]
    named = [("cluster", way) for way in ways]
    named += [("weights", weights), ("freq_weights", freq_weights)]
    for what, name in named:
        if (
            not isinstance(name, str | None)
            or len(set(ways)) < len(ways)
            or len(ways) not in (1, 2)
        ):
            remedy = "Give a column name, or for cluster= two different ones."
            raise unsupported(f"{what}= as values", remedy)
    return ways


def _with_dates(plan: BoundFormula, data: Any) -> BoundFormula:
    """Find the columns that have one reading as dates, in all partitions together."""
    found = plan.date_readings(make_meta(data))
    text = [x for x in plan.variables if x not in found and _is_text(data.dtypes[x])]
    if text:
        # One partition shows that most text is no date, which spares a pass.
        first = each(plan.date_readings, _partitions(data, text)[:1])[0].compute()
        text = [name for name in text if first.get(name, True)]
    if text:
        readings = each(plan.date_readings, _partitions(data, text))
        found |= merged(readings, merge_readings).compute()
    return plan.with_dates(found)


def _is_text(dtype: Any) -> bool:
    return dtype.kind in "OU" and not isinstance(dtype, pd.CategoricalDtype)


def _no_rows(data: Any) -> pd.DataFrame:
    return pd.DataFrame(columns=data.columns, index=pd.Index([], name=data.index.name))


def _partitions(data: Any, columns: list[Any]) -> list[Any]:
    columns = list(dict.fromkeys(columns))
    read_columns(_no_rows(data), columns)  # names a column that is absent or repeated
    return list(data[columns].to_delayed())


@dataclass(frozen=True)
class DaskSource:
    """A Dask frame, and what its first pass found."""

    data: Any
    columns: tuple[Any, ...]
    partitions: list[Any]  # of those columns
    scan: Scan
    design: None = None

    @property
    def encoder(self) -> Encoder:
        """How a partition becomes numbers."""
        return self.scan.encoder

    @property
    def nobs(self) -> int:
        """The number of rows kept."""
        return sum(self.scan.sizes)

    def read(self, requests: Sequence[Request], options: Any) -> tuple[Dataset, Any]:
        """Give the rows with the requested columns, and the `folds` for them."""
        _refuse_options(requests, options)
        encoder, frames = self.encoder, Partitions(self.partitions)
        sizes = self.scan.sizes
        if requests:
            # Dask may partition a filtered frame in another way for other columns.
            columns = [*self.columns, *(request.source for request in requests)]
            frames = Partitions(_partitions(self.data, columns))
            sizes = frames.reduce(lambda frame: (len(encoder.select(frame).table),))
        # The first pass has found the labels of the first way of clusters.
        levels = [self.scan.clusters] if encoder.clusters else []
        if (
            encoder.clusters[1:]
            or encoder.panel
            or any(r.categorical for r in requests)
        ):
            levels = frames.reduce(
                partial(_levels, encoder, requests), lambda a, b: list(map(union, a, b))
            )
        designs = frames.map(partial(_design, encoder, levels, requests))
        numbers = frames.beside(list(enumerate(sizes)))
        blocks = designs.map(_unchanged, numbers, designs.map(_checksum).keep())
        template = _design(encoder, levels, requests, make_meta(self.data))
        template = replace(template, n_missing=self.scan.n_missing)
        return Dataset(blocks, sizes, template, self.scan.notes).ranked(), options.folds


def _factors(
    design: Design, requests: Sequence[Request], frame: pd.DataFrame
) -> list[Factor]:
    """List what a partition codes by its own labels: clusters, panel and requests."""
    asked = (r for r in requests if r.categorical)
    found = (factor(align(r.source, frame, design, r.key), r.key) for r in asked)
    return [*design.clusters, *design.panel, *found]


def _levels(
    encoder: Encoder, requests: Sequence[Request], frame: pd.DataFrame
) -> list[Any]:
    design = encoder.encode(frame)
    own = _factors(design, requests, frame)
    return [one.levels if design.nobs else None for one in own]


def _design(
    encoder: Encoder,
    levels: list[Any],
    requests: Sequence[Request],
    frame: pd.DataFrame,
) -> Design:
    """Encode a partition, with codes that mean the same in every other."""
    design = encoder.encode(frame)
    coded = (
        Factor(own.name, locate(own.levels, shared)[own.codes], shared)
        for own, shared in zip(_factors(design, requests, frame), levels, strict=True)
    )
    clusters = tuple(next(coded) for _ in design.clusters)
    panel = tuple(next(coded) for _ in design.panel)
    columns = {
        r.key: next(coded).codes if r.categorical else requested(r, frame, design)
        for r in requests
    }
    return replace(design, clusters=clusters, panel=panel, columns=columns)


def _checksum(design: Design) -> int:
    return zlib.crc32(design.targets.tobytes())


def _unchanged(design: Design, place: tuple[int, int], checksum: int) -> Design:
    number, counted = place
    if design.nobs != counted:
        raise DataError(
            f"Partition {number} had {counted:,} usable rows when the model was "
            f"built, and now has {design.nobs:,}. {_REPEATABLE}"
        )
    # Rows that move change folds, and would be predicted by a model that saw them.
    if _checksum(design) != checksum:
        raise DataError(
            f"The rows of partition {number} changed, or changed order, between "
            f"two passes. {_REPEATABLE}"
        )
    return design


def _refuse_options(requests: Sequence[Request], options: Any) -> None:
    if not is_count(options.folds):
        raise unsupported("folds= as labels or a splitter", "Give a count.")
    if options.covariance.kind == "HAC":
        raise unsupported(
            "HAC in a column's or the rows' order",
            "Pass panel=(unit, time), and no time in cov_kwds.",
        )
    if options.covariance.groups is not None:
        raise unsupported('cov_kwds["groups"]', "Pass cluster= to the model.")
    if options.n_jobs is not None and not options.flexible:
        raise unsupported("n_jobs=", "Dask's scheduler decides how many tasks run.")
    for request in requests:
        if not isinstance(request.source, str):
            raise unsupported(f"{request.key} as values", "Give it as a column name.")
