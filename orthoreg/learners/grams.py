"""Reduce rows to cross-products that add across blocks of rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.learners.base import Block

_PIECE = 2**19  # numbers; about what the cache holds


@dataclass(frozen=True)
class Grams:
    """Each subfold's weighted sums of z = [dense, sparse, targets] - centre."""

    centre: Floats  # (q,)
    count: Floats  # (subfolds,) rows
    weight: Floats  # (subfolds,)
    sums: Floats  # (subfolds, q)
    products: Floats  # (subfolds, q, q)

    def __add__(self, other: "Grams") -> "Grams":
        if self.count.sum() < other.count.sum():
            return other + self
        # Each block has a centre of its own. The larger block's is kept.
        shift = other.centre - self.centre
        sums = other.sums + other.weight[:, None] * shift
        moved = other.sums[:, :, None] * shift + shift[:, None] * sums[:, None, :]
        return Grams(
            self.centre,
            self.count + other.count,
            self.weight + other.weight,
            self.sums + sums,
            self.products + other.products + moved,
        )


def typical(columns: Floats) -> Floats:
    """Give a middling value of each column, from a few of its rows."""
    if not len(some := _few(columns)):
        return np.zeros(columns.shape[1])
    return np.sort(some, axis=0)[len(some) // 2]


def _few(columns: Floats) -> Floats:
    return columns[:: max(len(columns) // 32, 1)]


def find_centre(block: Block) -> Floats:
    """Choose the point about which to accumulate, so that large means cancel.

    The answers do not depend on it beyond rounding. A sparse column is centred only
    if it stores every row.
    """
    middle, dense = np.empty(0), typical(block.dense)
    # A centre within a column's spread is not worth subtracting.
    dense *= np.abs(dense) > typical(np.abs(_few(block.dense) - dense))
    if block.sparse is not None:
        stored = np.bincount(block.sparse.indices, minlength=block.sparse.shape[1])
        middle = np.where(stored == block.nobs, typical(block.sparse[:1].toarray()), 0)
    return np.concatenate([dense, middle, typical(block.targets)])


def centre_sparse(matrix: sparse.csr_array, centre: Floats) -> sparse.csr_array:
    """Subtract `centre` from the columns for which it is not zero."""
    if not centre.any():
        return matrix
    ones = sparse.csr_array(np.ones((matrix.shape[0], 1)))
    return sparse.csr_array(matrix - ones @ sparse.csr_array(centre[None]))


def accumulate(block: Block, n_subfolds: int, centre: Floats | None = None) -> Grams:
    """Make one pass over a block of rows, a cache-sized piece at a time."""
    centre, subfolds = find_centre(block) if centre is None else centre, block.subfolds
    q, t = len(centre), block.targets.shape[1]
    d, p = block.dense.shape[1], q - t
    plain, scattered = np.r_[:d, p:q], slice(d, p)
    weights = block.weights
    if weights is not None and not weights.all():
        # Rows of no weight go to a further subfold, which is passed over.
        subfolds = np.where(weights > 0, subfolds, n_subfolds)
    count = np.bincount(subfolds, minlength=n_subfolds)[:n_subfolds].astype(float)
    weight = (
        count if weights is None else np.bincount(block.subfolds, weights, n_subfolds)
    )
    sums, products = np.zeros((n_subfolds, q)), np.zeros((n_subfolds, q, q))
    extra = None if p == d else centre_sparse(block.sparse, centre[scattered])
    filled = np.zeros(n_subfolds, dtype=bool)
    for subfold, rows, z in _by_subfold(block, subfolds, n_subfolds, centre[plain]):
        root = np.ones(len(rows))
        if weights is not None:
            root = np.sqrt(weights[rows])
            z *= root
        sums[subfold, plain] += z @ root
        if extra is not None:
            s = sparse.csr_array(extra[rows].multiply(root[:, None]))
            mixed = s.T @ z.T
            sums[subfold, scattered] += s.T @ root
            products[subfold][np.ix_(plain, plain)] += z @ z.T
            products[subfold][scattered, plain] += mixed
            products[subfold][plain, scattered] += mixed.T
            products[subfold][scattered, scattered] += (s.T @ s).toarray()
        elif filled[subfold]:
            products[subfold] += z @ z.T
        else:
            np.matmul(z, z.T, out=products[subfold])
            filled[subfold] = True
    return Grams(centre, count, weight, sums, products)


def _by_subfold(
    block: Block, subfolds: Ints, n_subfolds: int, centre: Floats
) -> Iterator[tuple[int, Ints, Floats]]:
    """Yield some rows of one subfold, and their centred [dense, targets], transposed.

    The next yield may overwrite them, as reused memory is faster than new.
    """
    dense, targets = (np.ascontiguousarray(a.T) for a in (block.dense, block.targets))
    width, shifted = len(centre), np.flatnonzero(centre)
    which = shifted if 4 * len(shifted) < width else slice(None)
    # Each product needs enough rows to outweigh adding a q x q matrix.
    q = block.n_controls + len(targets)
    step = max(_PIECE // width, min(4 * q, 2048) * min(n_subfolds, 25))
    room = np.empty(width * min(step, block.nobs))

    def gather(rows: Ints) -> Floats:
        z = room[: width * len(rows)].reshape(width, -1)
        # Any mode but "raise" writes straight into the output.
        np.take(dense, rows, axis=1, out=z[: len(dense)], mode="clip")
        np.take(targets, rows, axis=1, out=z[len(dense) :], mode="clip")
        z[which] -= centre[which, None]
        return z

    for start in range(0, block.nobs, step):
        piece = subfolds[start : start + step].astype(np.min_scalar_type(n_subfolds))
        order, sizes = start + np.argsort(piece, kind="stable"), np.bincount(piece)
        ends = np.cumsum(sizes)
        # One gather reads the piece once, but a large piece is not worth a copy.
        whole = gather(order) if width * len(order) <= 2 * _PIECE else None
        for subfold in np.flatnonzero(sizes[:n_subfolds]).tolist():
            span = slice(ends[subfold] - sizes[subfold], ends[subfold])
            rows = order[span]
            yield subfold, rows, gather(rows) if whole is None else whole[:, span]
