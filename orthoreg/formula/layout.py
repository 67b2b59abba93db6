"""Which columns each term has, what they are called, and where they lie."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import patsy

from orthoreg.errors import DataError, FormulaError, IdentificationError
from orthoreg.formula import diagnose
from orthoreg.formula.coding import Levels, Numeric
from orthoreg.formula.roles import Roles, factors_of
from orthoreg.formula.terms import Term, unique
from orthoreg.notes import listing

SPARSE_ABOVE = 200  # columns in a categorical control term
MAX_CATEGORICAL_FACTORS = 8  # in one term
MAX_COLUMNS = 1_000_000  # of controls
MAX_TARGETS = 2_000  # columns of treatments, and of instruments

Codings = Mapping[str, Numeric | Levels]
# Factors whose columns are multiplied, each with whether its coding has full rank.
Product = tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class Block:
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
class Layout:
    """The blocks of a design, in the order of its columns."""

    treatments: tuple[Block, ...]
    instruments: tuple[Block, ...]
    dense: tuple[Block, ...]
    sparse: tuple[Block, ...]


def lay_out(roles: Roles, codings: Codings) -> Layout:
    """Code the terms as patsy would beside an intercept, in the order written."""
    treatments, instruments = (
        _blocks(terms, _beside(terms, roles, codings), codings)
        for terms in (roles.treatments, roles.instruments)
    )
    controls = _blocks(roles.controls, (), codings)
    for role, blocks in (("treatment", treatments), ("instrument", instruments)):
        _check_width(blocks, role, MAX_TARGETS, "Is a number being read as a category?")
        for name in (
            name for block in blocks if not block.width for name in block.term
        ):
            coding = codings[name]
            if isinstance(coding, Levels) and len(coding.levels) == 1:
                raise IdentificationError(
                    f"The {role} {name} is constant: it is "
                    f"{diagnose.some(coding.levels)} in every row kept."
                )
    _check_width(controls, "control", MAX_COLUMNS, "Move it to absorb().")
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
    wide = [bool(b.categorical) and b.width > SPARSE_ABOVE for b in controls]
    dense = tuple(b for b, sparse in zip(controls, wide, strict=True) if not sparse)
    return Layout(
        treatments, instruments, dense, tuple(itertools.compress(controls, wide))
    )


def width(blocks: Sequence[Block]) -> int:
    """Count the columns of some blocks."""
    return sum(block.width for block in blocks)


def factor_width(coding: Numeric | Levels, full: bool) -> int:
    """Count a factor's columns."""
    return coding.width(full) if isinstance(coding, Levels) else coding.width


def column_names(blocks: Sequence[Block], codings: Codings) -> tuple[str, ...]:
    """Name the columns as patsy does: the leftmost factor varies fastest."""
    names = []
    for product in (product for block in blocks for product in block.products):
        pieces = []
        for name, full in reversed(product):
            coding = codings[name]
            if isinstance(coding, Levels):
                pieces.append([name + suffix for suffix in coding.suffixes(full)])
            elif coding.width == 1:
                pieces.append([name])
            else:
                pieces.append([f"{name}[{i}]" for i in range(coding.width)])
        names += [":".join(parts[::-1]) for parts in itertools.product(*pieces)]
    return tuple(names)


def check_size(n: int, columns: int, widest: Block | None) -> None:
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


def _check_width(blocks: Sequence[Block], role: str, limit: int, remedy: str) -> None:
    if width(blocks) > limit:
        widest = max(blocks, key=lambda block: block.width)
        raise DataError(
            f"The {role}s have {width(blocks):,} columns, and the limit is {limit:,}. "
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


def _blocks(
    terms: Sequence[Term], beside: Sequence[Term], codings: Codings
) -> tuple[Block, ...]:
    """Code `terms` in a model that also has the terms `beside`."""
    categorical = {
        term: tuple(name for name in term if isinstance(codings[name], Levels))
        for term in (unique([*beside, *terms]) if beside else terms)
    }
    # patsy codes the terms that share their numeric factors together.
    groups: dict[frozenset[str], list[Term]] = {}
    blocks: dict[Term, Block] = {}
    factored = set(factors_of(t for t in categorical if len(t) > 1))
    for term, names in categorical.items():
        if len(term) == 1 and not names and term[0] not in factored:
            # There may be thousands of plain columns, and they need no coding.
            count = factor_width(codings[term[0]], True)
            blocks[term] = Block(term, (((term[0], True),),), count, ())
            continue
        if len(names) > MAX_CATEGORICAL_FACTORS:
            raise FormulaError(
                f"{':'.join(term)} crosses {len(names)} categorical factors, and the "
                f"limit is {MAX_CATEGORICAL_FACTORS}."
            )
        groups.setdefault(frozenset(term).difference(names), []).append(term)
    for numeric, group in groups.items():
        crossed = tuple(categorical[term] for term in group)
        ranks = _ranks(crossed, not numeric) if any(crossed) else [[{}]] * len(group)
        for term, choices in zip(group, ranks, strict=True):
            products = tuple(
                tuple((f, full.get(f, True)) for f in term if f in numeric or f in full)
                for full in choices
            )
            count = sum(
                math.prod(factor_width(codings[name], full) for name, full in product)
                for product in products
            )
            blocks[term] = Block(term, products, count, categorical[term])
    return tuple(blocks[term] for term in terms)


@lru_cache(maxsize=256)
def _ranks(terms: tuple[Term, ...], intercept: bool) -> Any:
    """Ask patsy which factors get full-rank coding, using two-level stand-ins."""
    factors = {name: patsy.LookupFactor(name) for term in terms for name in term}
    stand_ins = [patsy.Term([factors[name] for name in term]) for term in terms]
    data = dict.fromkeys(factors, ("a", "b"))
    (info,) = patsy.design_matrix_builders(
        [[patsy.INTERCEPT] * intercept + stand_ins],
        lambda: iter([data]),
        patsy.EvalEnvironment([]),
    )
    return [
        [
            {
                f.name(): c.matrix.shape[1] == 2
                for f, c in part.contrast_matrices.items()
            }
            for part in info.term_codings[term]
        ]
        for term in stand_ins
    ]
