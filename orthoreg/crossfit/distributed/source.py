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
from orthoreg.crossfit.distributed.tasks import Partitions, each, unsupported
from orthoreg.crossfit.folds import is_count
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError
from orthoreg.formula import Encoder, align, diagnose, factor
from orthoreg.formula.build import resolve, row_labels
from orthoreg.formula.columns import locate, read_columns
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
    missing: str = "drop",
    has_level_path: bool = False,
    env: EvalEnvironment,
) -> "DaskSource":
    """Tie a formula to a Dask frame, in one pass over it."""
    if panel is not None:
        raise unsupported("panel=", "Compute lags as columns, or use a pandas frame.")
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
    skip = ()
    if unnamed := [c for c in data.columns if diagnose.UNNAMED.fullmatch(str(c))]:
        skip = each(row_labels, data[unnamed].to_delayed()[:1])[0].compute()
    clusters = tuple(way for way in ways if way is not None)
    frame = _no_rows(data)
    plan = resolve(formula, frame, env, clusters, weights, missing, skip, freq_weights)
    used = [name for e in plan.expressions.values() for name in e.variables]
    used += [name for _, name in named if name is not None]
    partitions = _partitions(data, used)
    found = scan(plan, partitions, has_level_path)
    return DaskSource(data.copy(), tuple(used), partitions, found)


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
        ways = [*encoder.clusters[1:], *(r.source for r in requests if r.categorical)]
        levels = dict(zip(encoder.clusters, [self.scan.clusters], strict=False))
        if ways:
            found = frames.reduce(
                partial(_levels, encoder, ways), lambda a, b: list(map(union, a, b))
            )
            levels |= dict(zip(ways, found, strict=True))
        designs = frames.map(partial(_design, encoder, levels, requests))
        numbers = frames.beside(list(enumerate(sizes)))
        blocks = designs.map(_unchanged, numbers, designs.map(_checksum).keep())
        template = _design(encoder, levels, requests, make_meta(self.data))
        template = replace(template, n_missing=self.scan.n_missing)
        return Dataset(blocks, sizes, template, self.scan.notes).ranked(), options.folds


def _levels(encoder: Encoder, names: list[Any], frame: pd.DataFrame) -> list[Any]:
    design = encoder.encode(frame)
    return [
        factor(align(name, frame, design, name), name).levels if design.nobs else None
        for name in names
    ]


def _design(
    encoder: Encoder,
    levels: dict[Any, Any],
    requests: Sequence[Request],
    frame: pd.DataFrame,
) -> Design:
    """Encode a partition, with codes that mean the same in every other."""
    design, columns = encoder.encode(frame), {}

    def recoded(own: Factor, name: Any) -> Factor:
        return Factor(
            own.name, locate(own.levels, levels[name])[own.codes], levels[name]
        )

    for request in requests:
        if request.categorical:
            own = factor(align(request.source, frame, design, request.key), request.key)
            columns[request.key] = recoded(own, request.source).codes
        else:
            columns[request.key] = requested(request, frame, design)
    clusters = tuple(map(recoded, design.clusters, encoder.clusters))
    return replace(design, clusters=clusters, columns=columns)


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
        raise unsupported('cov_type="HAC"', "Cluster by period, or use a pandas frame.")
    if options.covariance.groups is not None:
        raise unsupported('cov_kwds["groups"]', "Pass cluster= to the model.")
    if options.n_jobs is not None and not options.flexible:
        raise unsupported("n_jobs=", "Dask's scheduler decides how many tasks run.")
    for request in requests:
        if not isinstance(request.source, str):
            raise unsupported(f"{request.key} as values", "Give it as a column name.")
