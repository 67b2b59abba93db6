"""What a worker does with one partition: sum its Grams, and take its residuals."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit import checks
from orthoreg.crossfit.folds import random_cells, strata
from orthoreg.design import Design, Factor
from orthoreg.distributed.scan import Scan, union
from orthoreg.errors import DataError
from orthoreg.fitting import source
from orthoreg.formula import align, factor
from orthoreg.formula.columns import locate
from orthoreg.inference.conditions import Request
from orthoreg.inference.residuals import Residuals
from orthoreg.learners.grams import Grams, accumulate
from orthoreg.learners.layout import Layout
from orthoreg.learners.linear import LinearFolds
from orthoreg.notes import Note

_REPEATABLE = (
    "A fit reads the data several times: after shuffling, merging or sampling, call "
    "data.persist() or write the frame to Parquet."
)


@dataclass(frozen=True)
class Sums:
    """The second pass's result, which merges across partitions."""

    grams: list[Grams]  # per repeat
    by_fold: list[dict[str, Ints]]  # per repeat and categorical term: levels x folds
    absorbable: frozenset[str]
    labels: dict[str, Any]  # of each categorical request
    probe: Floats  # its rows and their weight
    checksums: tuple[int, ...]  # per partition

    def merge(self, other: "Sums") -> "Sums":
        """Give the sums of both."""
        return Sums(
            [a + b for a, b in zip(self.grams, other.grams, strict=True)],
            [
                {name: a[name] + b[name] for name in a}
                for a, b in zip(self.by_fold, other.by_fold, strict=True)
            ],
            self.absorbable,
            {key: union(self.labels[key], other.labels[key]) for key in self.labels},
            self.probe + other.probe,
            self.checksums + other.checksums,
        )


@dataclass(frozen=True)
class Worker:
    """The two passes of one fit. Each takes a partition and its number."""

    scan: Scan
    layout: Layout
    n_rep: int
    seed: int
    requests: tuple[Request, ...]

    def sums(self, frame: pd.DataFrame, number: int) -> Sums:
        """Reduce a partition to Gram matrices and counts."""
        design, layout = self._design(frame, number), self.layout
        grams, by_fold = [], []
        for repeat in range(self.n_rep):
            cells = self._cells(design, number, repeat)
            grams.append(accumulate(design, cells, layout.n_cells, self.scan.centre))
            folds = layout.fold_of_cell[cells]
            by_fold.append(
                {f.name: _table(f, folds, layout.k) for f in design.categories}
            )
        labels = {
            r.key: _labels(r, frame, design).levels if design.nobs else None
            for r in self.requests
            if r.categorical
        }
        picked = self._picked(design, number)
        weight = len(picked) if design.weights is None else design.weights[picked].sum()
        probe, checksums = np.array([len(picked), weight]), (_checksum(design),)
        return Sums(grams, by_fold, design.absorbable, labels, probe, checksums)

    def residuals(
        self,
        models: list[LinearFolds],
        labels: dict[str, Any],
        probed: Ints | None,
        frame: pd.DataFrame,
        number: int,
        checksum: int,
    ) -> list[tuple[Residuals, Residuals | None]]:
        """Give each repeat's residuals, and those of its probe."""
        design = self._design(frame, number)
        # Rows that move change folds, and would be predicted by a model that saw them.
        if _checksum(design) != checksum:
            raise DataError(
                f"The rows of partition {number} changed, or changed order, between "
                f"two passes. {_REPEATABLE}"
            )
        columns = {}
        for request in self.requests:
            if request.categorical:
                own = _labels(request, frame, design)
                columns[request.key] = locate(own.levels, labels[request.key])[
                    own.codes
                ]
            else:
                columns[request.key] = source.request_values(request, frame, design)
        picked = self._picked(design, number)
        controls = (
            None if probed is None else source.probe_controls(design, picked, probed)
        )
        blocks = []
        for repeat, model in enumerate(models):
            folds = self.layout.fold_of_cell[self._cells(design, number, repeat)]
            rows = source.residual_rows(design, model.residuals(design, folds), columns)
            probe = (
                None
                if controls is None
                else source.probe_rows(rows, design, picked, controls)
            )
            blocks.append((rows, probe))
        return blocks

    def leakage(
        self, correlation: Floats, frame: pd.DataFrame, number: int
    ) -> list[Note]:
        """Look in one partition for a control that restates a target."""
        design = self._design(frame, number)
        return checks.leakage_notes(
            design, correlation, np.arange(correlation.shape[1])
        )

    def _design(self, frame: pd.DataFrame, number: int) -> Design:
        design = self.scan.encoder.encode(frame)
        if design.nobs != (counted := self.scan.counts[number].sum()):
            raise DataError(
                f"Partition {number} had {counted:,} usable rows when the model was "
                f"built, and now has {design.nobs:,}. {_REPEATABLE}"
            )
        if (levels := self.scan.clusters) is None:
            return design
        own = design.clusters[0]
        codes = locate(own.levels, levels)[own.codes]
        return replace(design, clusters=(Factor(own.name, codes, levels),))

    def _cells(self, design: Design, number: int, repeat: int) -> Ints:
        k, counts = self.layout.k, self.scan.counts
        if design.clusters:
            (way,) = design.clusters
            return random_cells(k, self.seed, repeat, way.codes, [len(way.levels)])
        stratum = np.zeros(design.nobs, dtype=np.int64)
        if len(self.scan.highest):
            discrete = design.treatment[:, np.flatnonzero(design.names.discrete)]
            stratum = strata(discrete, self.scan.highest)
        cells, totals = np.empty_like(stratum), counts.sum(axis=0).tolist()
        for level, before in enumerate(counts[:number].sum(axis=0)):
            ranks = before + np.arange(counts[number, level])
            cells[stratum == level] = random_cells(
                k, self.seed, repeat, ranks, totals, level
            )
        return cells

    def _picked(self, design: Design, number: int) -> Ints:
        counts = self.scan.counts
        ranks = counts[:number].sum() + np.arange(design.nobs)
        return np.flatnonzero(source.in_probe(ranks, int(counts.sum()), design.names))


def _checksum(design: Design) -> int:
    return zlib.crc32(design.targets.tobytes())


def _labels(request: Request, frame: pd.DataFrame, design: Design) -> Factor:
    return factor(align(request.source, frame, design, request.key), request.key)


def _table(category: Factor, folds: Ints, k: int) -> Ints:
    size = len(category.levels) * k
    return np.bincount(category.codes * k + folds, minlength=size).reshape(-1, k)


def joined(first: Residuals, second: Residuals) -> Residuals:
    """Put two blocks of a probe together."""

    def join(a: Any, b: Any) -> Any:
        return None if a is None else np.concatenate([a, b])

    return Residuals(
        join(first.outcome, second.outcome),
        join(first.treatment, second.treatment),
        join(first.instrument, second.instrument),
        join(first.weights, second.weights),
        tuple(map(join, first.clusters, second.clusters)),
        {key: join(first.columns[key], second.columns[key]) for key in first.columns},
        join(first.controls, second.controls),
    )
