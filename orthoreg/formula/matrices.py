"""Each term's columns: their number, their names and their values.

patsy decides which factors of a term have full rank. The columns are multiplied here,
since ``build_design_matrices`` looks up labels row by row, and its dummies are dense.
"""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import patsy
from scipy import sparse

from orthoreg._typing import Floats, Ints
from orthoreg.errors import DataError, FormulaError, IdentificationError
from orthoreg.formula import diagnose
from orthoreg.formula.coding import Levels, Numeric
from orthoreg.formula.columns import row_blocks
from orthoreg.formula.roles import Roles, Term, factors_of, unique
from orthoreg.formula.rows import GAP, KeptRows
from orthoreg.notes import listing

SPARSE_ABOVE = 200  # columns in a categorical control term
MAX_CATEGORICAL_FACTORS = 8  # in one term
MAX_COLUMNS = 1_000_000  # of controls
MAX_TARGETS = 2_000  # columns of treatments, and of instruments

Codings = Mapping[str, Numeric | Levels]
# Factors whose columns are multiplied, each with whether its coding has full rank.
Product = tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class CodedTerm:
    """The columns of one term."""

    term: Term
    products: tuple[Product, ...]
    width: int
    categorical: Term  # its categorical factors

    @property
    def name(self) -> str:
        """The term as patsy writes it."""
        return ":".join(self.term)


@dataclass(frozen=True)
class CodedTerms:
    """The terms of a design, in the order of its columns."""

    treatments: tuple[CodedTerm, ...]
    instruments: tuple[CodedTerm, ...]
    dense: tuple[CodedTerm, ...]
    sparse: tuple[CodedTerm, ...]


def lay_out(roles: Roles, codings: Codings) -> CodedTerms:
    """Code the terms as patsy would beside an intercept, in the order written."""
    treatments, instruments = (
        _code_terms(terms, _beside(terms, roles, codings), codings)
        for terms in (roles.treatments, roles.instruments)
    )
    controls = _code_terms(roles.controls, (), codings)
    for role, terms in (("treatment", treatments), ("instrument", instruments)):
        for name in factors_of(coded.term for coded in terms if not coded.width):
            coding = codings[name]
            if isinstance(coding, Levels) and len(coding.levels) == 1:
                raise IdentificationError(
                    f"The {role} {name} is constant: it is "
                    f"{diagnose.some(coding.levels)} in every row kept."
                )
    check_width(controls, "control", MAX_COLUMNS, "Move it to absorb().")
    check_width(treatments, "treatment", MAX_COLUMNS, "Use coarser categories.")
    if not width(treatments):
        raise FormulaError("The terms in treat() give no column.")
    if instruments and width(instruments) < width(treatments):
        raise IdentificationError(
            "There are fewer instruments "
            f"({listing(column_names(instruments, codings))}) than treatments "
            f"({listing(column_names(treatments, codings))}): "
            f"{width(instruments)} for {width(treatments)}. Add instruments; an effect "
            "that varies needs instrument(z):modifier, and an exogenous treatment is "
            "its own instrument."
        )
    wide = {b.term: b for b in controls if b.categorical and b.width > SPARSE_ABOVE}
    dense = tuple(coded for coded in controls if coded.term not in wide)
    return CodedTerms(treatments, instruments, dense, tuple(wide.values()))


def width(terms: Sequence[CodedTerm]) -> int:
    """Count the columns of some terms."""
    return sum(coded.width for coded in terms)


def factor_width(coding: Numeric | Levels, full: bool) -> int:
    """Count a factor's columns."""
    if isinstance(coding, Levels):
        return coding.width(full)
    return coding.width + coding.indicator


def column_names(terms: Sequence[CodedTerm], codings: Codings) -> tuple[str, ...]:
    """Name the columns as patsy does: the leftmost factor varies fastest."""
    names = []
    for product in (product for coded in terms for product in coded.products):
        pieces = []
        for name, full in reversed(product):
            coding = codings[name]
            if isinstance(coding, Levels):
                pieces.append([name + suffix for suffix in coding.suffixes(full)])
                continue
            own = [f"{name}[{i}]" for i in range(coding.width)]
            own = [name] if coding.width == 1 else own
            pieces.append([*own, f"{name}[{GAP}]"] if coding.indicator else own)
        names += [":".join(parts[::-1]) for parts in itertools.product(*pieces)]
    return tuple(names)


class MatrixBuilder:
    """Builds the columns of terms on some rows."""

    def __init__(self, rows: KeptRows, codings: Codings) -> None:
        self.rows, self.codings, self.n = rows, codings, len(rows.table)
        self._codes: dict[str, Ints] = {}

    def codes(self, name: str, key: str) -> Ints:
        """Give each row's level of a factor, under the coding called `key`."""
        coding = self.codings[key]
        if key not in self._codes and isinstance(coding, Levels) and self.n:
            self._codes[key] = coding.codes(self.rows.labels(name))
        return self._codes.get(key, np.empty(0, dtype=np.intp))

    def factor(self, name: str) -> Ints | Floats:
        """Give one factor alone: its levels' codes, or its numeric columns."""
        if isinstance(coding := self.codings[name], Levels):
            return self.codes(name, name)
        return self.dense([CodedTerm((name,), (((name, True),),), coding.width, ())])

    def variables(self, factors: Sequence[str]) -> dict[str, Any]:
        """Give categorical factors' codes, and the numbers that other factors read."""
        labelled = [x for x in factors if isinstance(self.codings[x], Levels)]
        numeric = [x for x in factors if x not in labelled]
        read = (self.rows.expressions[x].variables for x in numeric)
        found = {x: np.full(self.n, np.nan) for x in factors_of(read)}
        for x, values in found.items():
            if (column := self.rows.table.column(x)).kind in ("number", "boolean"):
                known = True if column.missing is None else ~column.missing
                np.copyto(values, column.values, where=known)
        return found | {name: self.codes(name, name) for name in labelled}

    def dense(
        self, terms: Sequence[CodedTerm], before: int = 0, after: int = 0
    ) -> Floats:
        """Build a column-major matrix, with some columns of zeros on either side."""
        columns = before + width(terms) + after
        check_size(self.n, columns, max(terms, key=lambda b: b.width, default=None))
        out = np.zeros((self.n, columns), order="F")
        if not self.n:
            return out
        at, copies = before, {}
        for coded in terms:
            if (source := self._plain(coded)) is not None:
                copies[at] = source
                at += 1
                continue
            for product in coded.products:
                where, values, count = self._entries(product, coded)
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

    def sparse(self, terms: Sequence[CodedTerm]) -> sparse.csr_array:
        """Build a sparse matrix from each row's few entries."""
        if not self.n:
            return sparse.csr_array((0, width(terms)))
        indices, data, at = [], [], 0
        for coded in terms:
            for product in coded.products:
                where, values, count = self._entries(product, coded)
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

    def _plain(self, coded: CodedTerm) -> Floats | None:
        """Give the frame's own column, if the term is just that."""
        coding = self.codings[coded.term[0]]
        plain = isinstance(coding, Numeric) and not (coding.time or coding.indicator)
        plain = plain and len(coded.term) == 1
        return self.rows.plain_numbers(coded.term[0]) if plain else None

    def _entries(
        self, product: Product, coded: CodedTerm
    ) -> tuple[Ints | None, Floats, int]:
        """Multiply factors row by row: (columns, their values, the count of columns).

        The columns are None where they are all of them, in order.
        """
        where, values, count = self._factor(*product[0])
        for name, full in product[1:]:
            at, factor, size = self._factor(name, full)
            check_size(self.n, values.shape[1] * factor.shape[1], coded)
            if where is not None or at is not None:
                where = np.arange(count)[None] if where is None else where
                at = np.arange(size)[None] if at is None else at
                where = (count * at[:, :, None] + where[:, None, :]).reshape(self.n, -1)
            with np.errstate(over="ignore", invalid="ignore"):
                values = (factor[:, :, None] * values[:, None, :]).reshape(self.n, -1)
            count *= size
        if len(product) > 1 and not (finite := np.isfinite(values)).all():
            raise DataError(
                f"{coded.name} is infinite in "
                f"{diagnose.rows(int((~finite).any(axis=1).sum()))}. Rescale it."
            )
        return where, values, count

    def _factor(self, name: str, full: bool) -> tuple[Ints | None, Floats, int]:
        coding = self.codings[name]
        if not isinstance(coding, Levels):
            values = coding.columns(self.rows.values(name), name)
            return None, values, values.shape[1]
        codes, count = self.codes(name, name)[:, None], coding.width(full)
        if coding.contrasts:
            check_size(self.n, count, None)
            return None, coding.matrix(full)[codes[:, 0]], count
        if full:
            return codes, np.ones((self.n, 1)), count
        # The reference level writes a zero into a neighbour's column.
        where = np.maximum(codes - (codes >= coding.reference), 0)
        return where, (codes != coding.reference).astype(float), count


def check_size(n: int, columns: int, widest: CodedTerm | None) -> None:
    """Refuse, before allocating it, a matrix that this machine cannot hold."""
    size = 8 * n * columns
    if size > memory():
        largest = f" Its widest term is {widest.name}." if widest else ""
        raise DataError(
            f"The design of {n:,} rows and {columns:,} columns needs "
            f"{size / 1e9:,.1f} GB, and this machine has {memory() / 1e9:,.1f} GB."
            f"{largest} Move categories to absorb(), use fewer terms, or pass a Dask "
            "frame."
        )


@lru_cache
def memory() -> int:
    """Give the machine's memory in bytes, or a generous guess."""
    size = 256 * 10**9
    with suppress(AttributeError, ValueError, OSError):
        size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        # A container may have less.
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size


def check_width(terms: Sequence[CodedTerm], role: str, limit: int, remedy: str) -> None:
    """Refuse more than `limit` columns."""
    if width(terms) > limit:
        widest = max(terms, key=lambda coded: coded.width)
        raise DataError(
            f"The {role}s have {width(terms):,} columns, and the limit is {limit:,}. "
            f"{widest.name} has {widest.width:,}. {remedy}"
        )


def _beside(terms: Sequence[Term], roles: Roles, codings: Codings) -> list[Term]:
    """List the lower-order terms whose columns a product must not repeat."""
    beside, modifiers = list(roles.modifiers), set(factors_of(roles.modifiers))
    controls = set(map(frozenset, roles.controls))
    for term in terms:
        if not 1 < len(term) <= MAX_CATEGORICAL_FACTORS:
            continue
        # Booleans multiply as 0 and 1 do, into one column.
        flags = modifiers.isdisjoint(term) and all(_is_flag(codings[f]) for f in term)
        for size in range(1, len(term)):
            parts = itertools.combinations(term, size)
            beside += [part for part in parts if flags or frozenset(part) in controls]
    own = set(map(frozenset, terms))
    return [term for term in beside if frozenset(term) not in own]


def _is_flag(coding: Numeric | Levels) -> bool:
    return isinstance(coding, Levels) and coding.levels.inferred_type == "boolean"


def _code_terms(
    terms: Sequence[Term], beside: Sequence[Term], codings: Codings
) -> tuple[CodedTerm, ...]:
    """Code `terms` in a model that also has an intercept and the terms `beside`."""
    categorical = {
        term: tuple(name for name in term if isinstance(codings[name], Levels))
        for term in (unique([*beside, *terms]) if beside else terms)
    }
    mixed = {term: names for term, names in categorical.items() if names}
    for term, names in mixed.items():
        if len(names) > MAX_CATEGORICAL_FACTORS:
            raise FormulaError(
                f"{':'.join(term)} crosses {len(names)} categorical factors, and the "
                f"limit is {MAX_CATEGORICAL_FACTORS}."
            )
    # Numeric terms may be thousands, and bear on the coding only as x does on x:g.
    parts = {frozenset(term).difference(names) for term, names in mixed.items()}
    asked = tuple(t for t in categorical if t in mixed or frozenset(t) in parts)
    subterms = _subterms(asked, frozenset(factors_of(mixed.values()))) if mixed else {}
    coded = []
    for term in terms:
        products = subterms.get(term, (tuple((name, True) for name in term),))
        count = sum(
            math.prod(factor_width(codings[name], full) for name, full in product)
            for product in products
        )
        coded.append(CodedTerm(term, products, count, categorical[term]))
    return tuple(coded)


@lru_cache(maxsize=256)
def _subterms(
    terms: tuple[Term, ...], categorical: frozenset[str]
) -> dict[Term, tuple[Product, ...]]:
    """Ask patsy for each term's products, and which factors have full rank in them.

    It sees two levels of each factor, since its contrasts are dense even for thousands.
    """
    data = {x: ("a", "b") if x in categorical else (0, 1) for x in factors_of(terms)}
    asked = {term: patsy.Term(map(patsy.LookupFactor, term)) for term in terms}
    (info,) = patsy.design_matrix_builders(
        [[patsy.INTERCEPT, *asked.values()]],
        lambda: iter([data]),
        patsy.EvalEnvironment([]),
    )

    def product(part: patsy.SubtermInfo) -> Product:
        contrasts = part.contrast_matrices.items()
        reduced = {f for f, contrast in contrasts if contrast.matrix.shape[1] < 2}
        return tuple((f.name(), f not in reduced) for f in part.factors)

    return {
        term: tuple(map(product, info.term_codings[x])) for term, x in asked.items()
    }
