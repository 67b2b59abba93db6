"""A model's rows as blocks of designs, and where they come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import Blocks, InMemory, add_each, concatenate
from orthoreg.design import Design, Factor, Names
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import Encoder, align, factor, time_order
from orthoreg.formula.ordering import disorder_notes
from orthoreg.inference.gmm import Request
from orthoreg.learners.base import in_subsample
from orthoreg.notes import Note, listing

_HEAD_ROWS, _RUN = 20_000, 100


@dataclass(frozen=True)
class Dataset:
    """Designs whose factors have the same levels, and whose rows know their ranks."""

    blocks: Blocks[Design]
    sizes: tuple[int, ...]  # rows per block
    template: Design  # no rows, but the names and levels
    notes: tuple[Note, ...] = ()

    @classmethod
    def of(cls, design: Design) -> "Dataset":
        """Wrap a design in memory."""
        template = design.take(np.arange(0))
        return cls(InMemory(design), (design.nobs,), template, design.notes).ranked()

    @property
    def names(self) -> Names:
        """What the columns are called."""
        return self.template.names

    @property
    def nobs(self) -> int:
        """The number of rows."""
        return sum(self.sizes)

    @property
    def n_leading(self) -> int:
        """The number of blocks that `head` reads."""
        return int(np.searchsorted(np.cumsum(self.sizes), _HEAD_ROWS)) + 1

    @cached_property
    def head(self) -> Design:
        """The first rows, for checks that need rows side by side."""

        def some(block: Design) -> Design:
            return block.take(slice(int(np.searchsorted(block.ranks, _HEAD_ROWS))))

        return self.blocks.first(self.n_leading).reduce(some, concatenate)

    def runs(self) -> Design:
        """Gather as many rows as `head`, in runs from all over the data."""
        return self.blocks.reduce(partial(in_runs, _HEAD_ROWS / self.nobs), concatenate)

    def map(self, function: Callable[[Design], Design]) -> "Dataset":
        """Change every block in a way that keeps its rows."""
        blocks, template = self.blocks.map(function), function(self.template)
        return replace(self, blocks=blocks, template=template)

    def keeping(self, part: Callable[[Design], Design]) -> tuple["Dataset", "Dataset"]:
        """Give the rows, and a small `part` of them that their next pass will keep."""
        kept = self.map(part)
        kept = replace(kept, blocks=kept.blocks.keep())
        blocks = self.blocks.map(lambda block, _: block, kept.blocks)
        return replace(self, blocks=blocks), kept

    def noting(self, *notes: Note) -> "Dataset":
        """Add notes."""
        return replace(self, notes=(*self.notes, *notes)) if notes else self

    def ranked(self) -> "Dataset":
        """Number the rows across the blocks."""
        starts = self.blocks.beside(np.cumsum([0, *self.sizes[:-1]]).tolist())
        blocks = self.blocks.map(
            lambda block, at: replace(block, ranks=np.arange(at, at + block.nobs)),
            starts,
        )
        return replace(self, blocks=blocks)

    def where(self, keep: Callable[[Design], Bools]) -> "Dataset":
        """Keep some rows, and the clusters that still have any."""
        blocks = self.blocks.map(lambda block: block.take(np.flatnonzero(keep(block))))
        sizes = blocks.reduce(lambda block: (block.nobs,))
        kept = replace(self, blocks=blocks, sizes=sizes).ranked()
        used = [counts > 0 for counts in kept.level_counts(lambda b: b.clusters)]
        return kept.map(
            lambda b: replace(b, clusters=tuple(map(_compact, b.clusters, used)))
        )

    def level_counts(self, factors: Callable[[Design], Sequence[Factor]]) -> list[Ints]:
        """Count the rows in each level of some factors."""
        if not factors(self.template):
            return []
        return self.blocks.reduce(
            lambda b: [
                np.bincount(f.codes, minlength=len(f.levels)) for f in factors(b)
            ],
            add_each,
        )

    def without_singletons(self) -> "Dataset":
        """Drop the rows that are alone in an absorbed level, until none is left."""
        data = self
        while data.template.absorbed:
            counts = data.blocks.reduce(_observations_by_level, add_each)
            alone = [count == 1 for count in counts]
            if not any(map(np.any, alone)):
                break
            data = data.where(partial(_shares_levels, alone))
        return data


def in_runs(share: float, block: Any) -> Any:
    """Keep a `share` of a block's rows, in runs that keep neighbours together."""
    if share >= 1 or not block.nobs:
        return block
    runs = block.ranks // _RUN
    kept = in_subsample(np.arange(runs[0], runs[-1] + 1), share)[runs - runs[0]]
    return block if kept.all() else block.take(np.flatnonzero(kept))


def _observations_by_level(block: Design) -> list[Floats]:
    weights = block.frequencies
    return [np.bincount(f.codes, weights, len(f.levels)) for f in block.absorbed]


def _shares_levels(alone: list[Bools], block: Design) -> Bools:
    pairs = zip(block.absorbed, alone, strict=True)
    return ~np.logical_or.reduce([single[f.codes] for f, single in pairs])


def _compact(way: Factor, used: Bools) -> Factor:
    """Drop empty levels, so that a code is a rank among the rows kept."""
    return Factor(way.name, (np.cumsum(used) - 1)[way.codes], way.levels[used])


class Source(Protocol):
    """A formula tied to a pandas or Dask frame."""

    @property
    def encoder(self) -> Encoder:
        """How a frame becomes numbers."""

    @property
    def nobs(self) -> int:
        """The number of rows kept."""

    @property
    def design(self) -> Design | None:
        """The rows, if they are in memory."""

    def read(self, requests: Sequence[Request], options: Any) -> tuple[Dataset, Any]:
        """Give the rows with the requested columns, and the `folds` for them."""


@dataclass(frozen=True)
class MemorySource:
    """A design, and the frame in which fit's options can name further columns."""

    design: Design
    encoder: Encoder
    data: pd.DataFrame | None

    @property
    def nobs(self) -> int:
        """The number of rows kept."""
        return self.design.nobs

    def read(self, requests: Sequence[Request], options: Any) -> tuple[Dataset, Any]:
        """Give the rows with the requested columns, and the `folds` for them."""
        design, folds, notes = self.design, options.folds, []
        columns = {r.key: requested(r, self.data, design) for r in requests}
        design = replace(design, columns=columns)
        if (groups := options.covariance.groups) is not None:
            # They shape the folds too, as the model's own clusters do.
            if own := listing([way.name for way in design.clusters]):
                text = f'cov_kwds["groups"] replaces the model\'s clusters ({own}).'
                notes.append(Note(text))
            clusters = tuple(
                factor(align(values, self.data, design, "groups"), name)
                for name, values in _ways(groups)
            )
            design = replace(design, clusters=clusters)
        named = isinstance(folds, str) and self.data is not None and folds in self.data
        if named or (pd.api.types.is_list_like(folds) and not hasattr(folds, "split")):
            folds = align(folds, self.data, design, "folds")
        if options.covariance.kind == "HAC":
            # Rows that are not one series in order get their periods as clusters.
            time = time_order(self.data, design, options.covariance.time)
            if options.covariance.time is None:
                notes += disorder_notes(self.data, design, time)
            if time is not None and (time.codes != np.arange(design.nobs)).any():
                design = replace(design, clusters=(time,))
        return Dataset.of(design).noting(*notes), folds


@dataclass(frozen=True)
class ReadSource:
    """Rows that have been read, and then changed."""

    data: Dataset
    folds: Any
    encoder: Encoder
    design: None = None

    @property
    def nobs(self) -> int:
        """The number of rows kept."""
        return self.data.nobs

    def read(self, requests: Sequence[Request], options: Any) -> tuple[Dataset, Any]:
        """Give the rows and their folds."""
        return self.data, self.folds


def requested(request: Request, data: pd.DataFrame | None, design: Design) -> Floats:
    """Give the kept rows' values of what a model or a moment asked for."""
    values = align(request.source, data, design, request.key)
    if request.categorical:
        return factor(values, request.key).codes
    numbers = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(float)
    if bad := np.count_nonzero(~np.isfinite(numbers)):
        raise DataError(f"{request.key} is not a finite number in {bad:,} rows.")
    return numbers


def _ways(groups: Any) -> list[tuple[str, Any]]:
    """Split statsmodels' `groups` into one or two named sets of labels."""
    if isinstance(groups, pd.DataFrame):
        ways = [column for _, column in groups.items()]
    elif isinstance(groups, list | tuple) and len(groups) <= 2:
        ways = list(groups)
    else:
        ways = list(np.transpose(groups)) if np.ndim(groups) == 2 else [groups]
    if len(ways) not in (1, 2):
        raise OrthoregError(f"groups must have one or two columns, not {len(ways)}.")
    names = [
        way if isinstance(way, str) else getattr(way, "name", None) for way in ways
    ]
    labels = [str(name or "groups") for name in names]
    if len(set(labels)) < len(labels):  # a way is known by its name
        labels[1] += "'"
    return list(zip(labels, ways, strict=True))
