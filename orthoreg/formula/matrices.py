"""Filling dense and sparse matrices from factor values."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.errors import DataError
from orthoreg.formula import diagnose
from orthoreg.formula.coding import Levels
from orthoreg.formula.columns import row_blocks
from orthoreg.formula.layout import Block, Codings, Product, check_size, width
from orthoreg.formula.rows import Rows
from orthoreg.formula.summary import labels


class Filler:
    """Builds the columns of blocks on some rows."""

    def __init__(self, rows: Rows, codings: Codings) -> None:
        self.rows, self.codings, self.n = rows, codings, len(rows.table)
        self._codes: dict[str, Ints] = {}

    def codes(self, name: str, key: str | None = None) -> Ints:
        """Give each row's level of a factor, under the coding called `key`."""
        key = key or name
        if key not in self._codes:
            coding = self.codings[key]
            assert isinstance(coding, Levels)
            empty = np.empty(0, dtype=np.intp)
            self._codes[key] = (
                coding.codes(labels(self.rows, name)) if self.n else empty
            )
        return self._codes[key]

    def numbers(self, name: str) -> Floats:
        """Give a numeric factor's values."""
        coding = self.codings[name]
        assert not isinstance(coding, Levels)
        return coding.numbers(self.rows.values(name).column, name)

    def dense(self, blocks: Sequence[Block], before: int = 0, after: int = 0) -> Floats:
        """Build a column-major matrix, with some columns of zeros on either side."""
        columns = before + width(blocks) + after
        check_size(self.n, columns, max(blocks, key=lambda b: b.width, default=None))
        out = np.zeros((self.n, columns), order="F")
        if not self.n:
            return out
        at, copies = before, {}
        for block in blocks:
            if (source := self._plain(block)) is not None:
                copies[at] = source
                at += 1
                continue
            for product in block.products:
                where, values, count = self._entries(product, block)
                if where is None:
                    out[:, at : at + count] = values
                elif count:
                    out[np.arange(self.n)[:, None], at + where] = values
                at += count
        kept = self.rows.table.rows
        for part in row_blocks(list(copies.values())):
            for at, source in copies.items():
                out[part, at] = source[part] if kept is None else source[kept[part]]
        return out

    def sparse(self, blocks: Sequence[Block]) -> sparse.csr_array:
        """Build a sparse matrix from each row's few entries."""
        if not self.n:
            return sparse.csr_array((0, width(blocks)))
        indices, data, at = [], [], 0
        for block in blocks:
            for product in block.products:
                where, values, count = self._entries(product, block)
                if count:
                    where = np.arange(count) if where is None else where
                    indices.append(np.broadcast_to(at + where, values.shape))
                    data.append(values)
                at += count
        entries = np.hstack(data)
        # scikit-learn's trees take 32-bit indices only.
        index = np.int32 if entries.size < 2**31 else np.int64
        starts = np.arange(self.n + 1, dtype=index) * entries.shape[1]
        parts = (entries.ravel(), np.hstack(indices).astype(index).ravel(), starts)
        matrix = sparse.csr_array(parts, shape=(self.n, at))
        matrix.eliminate_zeros()
        matrix.sort_indices()
        return matrix

    def _plain(self, block: Block) -> Floats | None:
        """Give the frame's own column, if the block is just that."""
        if len(block.term) == 1 and not block.categorical:
            source = self.rows.source(block.term[0])
            dated = getattr(self.codings[block.term[0]], "time", False)
            if source is not None and source.kind == "number" and not dated:
                return source.values
        return None

    def _entries(
        self, product: Product, block: Block
    ) -> tuple[Ints | None, Floats, int]:
        """Multiply factors row by row: (columns, their values, the count of columns).

        The columns are None where they are all of them, in order.
        """
        where, values, count = self._factor(*product[0])
        for name, full in product[1:]:
            at, factor, size = self._factor(name, full)
            check_size(self.n, values.shape[1] * factor.shape[1], block)
            if where is not None or at is not None:
                where = np.arange(count)[None] if where is None else where
                at = np.arange(size)[None] if at is None else at
                where = (count * at[:, :, None] + where[:, None, :]).reshape(self.n, -1)
            with np.errstate(over="ignore", invalid="ignore"):
                values = (factor[:, :, None] * values[:, None, :]).reshape(self.n, -1)
            count *= size
        if len(product) > 1 and not (finite := np.isfinite(values)).all():
            raise DataError(
                f"{block.name} is infinite in "
                f"{diagnose.rows(int((~finite).any(axis=1).sum()))}. Rescale it."
            )
        return where, values, count

    def _factor(self, name: str, full: bool) -> tuple[Ints | None, Floats, int]:
        coding = self.codings[name]
        if not isinstance(coding, Levels):
            values = np.asarray(self.numbers(name), dtype=float)
            return None, values.reshape(self.n, -1), coding.width
        codes, count = self.codes(name)[:, None], coding.width(full)
        if coding.contrasts:
            check_size(self.n, count, None)
            return None, coding.contrasts[full].matrix[codes[:, 0]], count
        if full:
            return codes, np.ones((self.n, 1)), count
        # The reference level writes a zero into a neighbour's column.
        where = np.maximum(codes - (codes >= coding.reference), 0)
        return where, (codes != coding.reference).astype(float), count
