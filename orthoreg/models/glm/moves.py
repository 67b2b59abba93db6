"""What a marginal effect moves: one treatment, in every term that reads it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.blocks import Blocks
from orthoreg.design import Design
from orthoreg.errors import OrthoregError
from orthoreg.formula import Encoder
from orthoreg.formula.coding import Levels
from orthoreg.formula.columns import CleanFrame, clean
from orthoreg.formula.evaluate import evaluate
from orthoreg.formula.matrices import factor_width
from orthoreg.formula.roles import Term, factors_of
from orthoreg.results.curves import either_side


@dataclass(frozen=True)
class Move:
    """A factor, a level of one, or a product of factors, with its two `ends`."""

    name: str
    encoder: Encoder
    factors: tuple[str, ...]  # those that change with it
    ends: tuple[int, int] = (0, 1)  # values, or the codes of levels
    dummy: bool = True  # it takes no other values

    @property
    def columns(self) -> list[int]:
        """The treatment columns that change."""
        return [j for _, at in self._terms() for j in at]

    def value(self, block: Design) -> Floats:
        """Give each row's own value."""
        each = (_factor(self.encoder, block, name) for name in self.factors)
        parts = [x[:, 0] if x.ndim > 1 else x == self.ends[1] for x in each]
        return np.prod(parts, axis=0)

    def slope(self, block: Design) -> Floats:
        """Give the derivatives of its `columns`; one row, if all are alike."""
        return self.at(block, self.ends[1]) - self.at(block, self.ends[0])

    def at(self, block: Design, value: Any) -> Floats:
        """Give its `columns` with the treatment set to a value."""
        changed, parts = self._factors(block, value), []
        for term, _ in self._terms():
            for product in term.products:
                part = np.ones((1, 1))
                for name, full in product:  # the leftmost varies fastest
                    x = changed.get(name)
                    x = _factor(self.encoder, block, name) if x is None else x
                    if isinstance(coding := self.encoder.codings[name], Levels):
                        x = coding.matrix(full)[x]
                    part = x[:, :, None] * part[:, None, :]
                    part = part.reshape(len(part), part.shape[1] * part.shape[2])
                parts.append(part)
        (n,) = np.broadcast_shapes(*((len(x),) for x in parts))
        return np.hstack([np.broadcast_to(x, (n, x.shape[1])) for x in parts])

    def _factors(self, block: Design, value: Any) -> dict[str, Any]:
        codings = self.encoder.codings
        return {
            name: np.array([value] if isinstance(codings[name], Levels) else [[value]])
            for name in self.factors
        }

    def _terms(self) -> Iterator[tuple[Any, range]]:
        start, terms = 0, self.encoder.layout.treatments
        if self.encoder.by_level and (by_level := self.encoder.level_term):
            terms = (by_level.treatment, *by_level.pooled)  # the design's columns
        for term in terms:
            at = range(start, start := start + term.width)
            if not set(term.term).isdisjoint(self.factors):
                yield term, at


@dataclass(frozen=True, kw_only=True)
class ColumnMove(Move):
    """A column that a spline or several factors read, so their code is run again."""

    column: Any
    extent: Floats  # its least and largest value

    def value(self, block: Design) -> Floats:
        """Give each row's own value."""
        return block.variables[self.column]

    def slope(self, block: Design) -> Floats:
        """Give the derivatives of its `columns`, by central differences."""
        if not block.nobs:
            return np.empty((0, len(self.columns)))
        low, high = either_side(self.value(block), self.extent)
        return (self.at(block, high) - self.at(block, low)) / (high - low)[:, None]

    def changes(self, block: Design) -> Floats:
        """Sum each factor's change over a small step, and over a tenth of it."""
        if not block.nobs:
            return np.zeros((2, len(self.factors)))
        x, found = self.value(block), []
        for share in (1.0, 0.1):
            ends = (x + share * (end - x) for end in either_side(x, self.extent))
            low, high = (self._factors(block, end) for end in ends)
            found.append([abs(high[name] - low[name]).sum() for name in self.factors])
        return np.array(found)

    def _factors(self, block: Design, value: Any) -> dict[str, Any]:
        values = block.variables | {self.column: np.full(block.nobs, value)}
        found, encoder = {}, self.encoder
        for name in self.factors if block.nobs else ():
            expression, coding = encoder.expressions[name], encoder.codings[name]
            columns = {x: clean(values[x], x) for x in expression.variables}
            table = CleanFrame(columns, pd.RangeIndex(block.nobs))
            plain = expression.code is None
            result = columns[self.column] if plain else evaluate(expression, table)
            found[name] = coding.columns(result, name)  # type: ignore[union-attr]
        return found


def find(encoder: Encoder, blocks: Blocks[Design]) -> list[Move]:
    """List the treatments, or refuse one that cannot be moved."""
    roles, expressions = encoder.roles, encoder.expressions
    every, terms = factors_of(roles.treatments), roles.unmodified(roles.treatments)
    held = set(encoder.reads(roles.controls, roles.absorbed))

    def readers(column: Any) -> tuple[str, ...]:
        direct = (x for x in every if not expressions[x].lagged)
        return tuple(x for x in direct if column in expressions[x].variables)

    def free(name: str) -> tuple[Any, ...]:
        return tuple(x for x in expressions[name].variables if x not in held)

    def alone(name: str) -> bool:
        return expressions[name].lagged or all(len(readers(x)) == 1 for x in free(name))

    def of_factors(term: Term) -> Move:
        move = Move(":".join(term), encoder, term)
        return replace(move, dummy=_is_dummy(blocks, move.value))

    moves: dict[str, Move] = {}
    for term in terms:
        apart = set(term).isdisjoint(factors_of(t for t in terms if t != term))
        if len(term) > 1 and apart and all(map(alone, term)) and _is_one(encoder, term):
            moves[":".join(term)] = of_factors(term)
            continue
        if not (own := [name for name in term if free(name) or (name,) in terms]):
            raise _refusal(f"{':'.join(term)} cannot move while the controls stay")
        for name in (x for x in own if x not in moves):
            coding = encoder.codings[name]
            if alone(name) and isinstance(coding, Levels):
                start, labels = coding.reference, Levels(coding.levels).suffixes(True)
                for j in (j for j in range(len(labels)) if j != start):
                    label = f"{name}[T.{labels[j][1:]}"
                    moves[label] = Move(label, encoder, (name,), (start, j))
            elif alone(name) and _is_one(encoder, (name,)):
                moves[name] = of_factors((name,))
            else:
                read = free(name) or expressions[name].variables
                for x in (x for x in read if str(x) not in moves):
                    factors = (name,) if alone(name) else readers(x)
                    moves[str(x)] = _of_column(encoder, blocks, x, factors)
    return list(moves.values())


def _is_one(encoder: Encoder, term: Term) -> bool:
    """Tell whether each factor is one column: a number, or a dummy for level 1."""
    codings: Any = encoder.codings
    return all(
        factor_width(codings[name], full) == 1
        and not any(getattr(codings[name], x, 0) for x in ("reference", "contrasts"))
        for coded in encoder.layout.treatments
        for product in coded.products
        for name, full in product
        if name in term
    )


def _refusal(reason: str) -> OrthoregError:
    return OrthoregError(
        f"There is no average marginal effect: {reason}. Use scenario() for the change "
        "in the mean between two settings."
    )


def _of_column(
    encoder: Encoder, blocks: Blocks[Design], column: Any, factors: tuple[str, ...]
) -> Move:
    read = encoder.reads((name,) for name in factors)
    smooth = all(
        encoder.expressions[x].rowwise and not isinstance(encoder.codings[x], Levels)
        for x in factors
    ) and blocks.reduce(
        lambda b: all(
            b.variables[x].dtype == float and np.isfinite(b.variables[x]).all()
            for x in read
        ),
        min,
    )
    if smooth:
        extent = np.array([-1, 1]) * blocks.reduce(
            lambda b: np.outer([-1, 1], b.variables[column]).max(1, initial=-np.inf),
            lambda a, b: np.maximum(a, b),
        )
        dummy = _is_dummy(blocks, lambda block: block.variables[column])
        move = ColumnMove(
            str(column), encoder, factors, dummy=dummy, column=column, extent=extent
        )
        try:
            whole, tenth = blocks.reduce(move.changes)
        except OrthoregError:  # the code may take only the values that occur
            whole = tenth = np.zeros(1)
        if (whole > 5 * tenth).all():
            return move
    raise _refusal(
        f"the terms in {column} ({', '.join(factors)}) have no derivative, as one is a "
        "step or reads labels or other rows"
    )


def _is_dummy(blocks: Blocks[Design], values: Any) -> bool:
    return blocks.reduce(lambda block: bool(np.isin(values(block), (0, 1)).all()), min)


def _factor(encoder: Encoder, block: Design, name: str) -> Any:
    """Give a factor's codes, or its columns of numbers."""
    if name in block.factors:
        return block.factors[name]
    if isinstance(encoder.codings[name], Levels):
        return block.variables[name]
    return block.treatment[:, Move(name, encoder, (name,)).columns]
