"""Read a treatment's columns as arms, and its modifiers as a basis for the effects."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.dataset import Dataset
from orthoreg.design import Design
from orthoreg.errors import DataError, FormulaError, IdentificationError
from orthoreg.formula import Encoder
from orthoreg.formula.coding import Levels
from orthoreg.formula.diagnose import quoted, some
from orthoreg.formula.encoder import few_values
from orthoreg.formula.matrices import CodedTerm, factor_width
from orthoreg.formula.roles import factors_of
from orthoreg.notes import Note, listing

MAX_EFFECTS = 200
# One column of a factor: its name, whether its coding has full rank, and which column.
Column = tuple[str, bool, int]


@dataclass(frozen=True)
class Arms:
    """The arms of a treatment or an instrument. Arm 0 is the reference.

    Each other arm has a column, which is at its `high` value in that arm's rows.
    """

    role: str  # "treatment" or "instrument"
    labels: tuple[str, ...]
    low: Floats
    high: Floats

    @classmethod
    def read(cls, encoder: Encoder, role: str, data: Dataset) -> "Arms":
        """Find the arms in the rows, or say why the columns are none."""
        found = data.blocks.reduce(
            lambda block: few_values(_unmodified(encoder, role, block)),
            lambda *both: [np.union1d(*pair)[:3] for pair in zip(*both, strict=True)],
        )
        references, labels = {}, []
        for column, values in zip(_own_columns(encoder, role), found, strict=True):
            factor, coding = column[0], encoder.codings[column[0]]
            if len(values) > 2:
                raise DataError(_not_binary(role, factor))
            levels = [f"{value:.10g}" for value in values]
            if isinstance(coding, Levels):
                others = coding.levels.delete(coding.reference)
                levels = [coding.levels[coding.reference], others[column[2]]]
                factor = shown_name(encoder, factor)
            if len(values) < 2:
                which = "every" if len(levels) < 2 or values[0] else "no"
                raise IdentificationError(
                    f"The {role} {factor} is {levels[-1]} in {which} row kept, so "
                    "there is nothing to compare."
                )
            references[factor] = f"{factor} = {levels[0]}"
            labels.append(f"{factor} = {levels[1]}")
        low, high = np.transpose(found)
        return cls(role, (", ".join(references.values()), *labels), low, high)

    def dummies(self, encoder: Encoder, block: Design) -> Floats:
        """Give a 0/1 column for each arm but the reference."""
        values = _unmodified(encoder, self.role, block)
        on = values == self.high
        if (other := ~on & (values != self.low)).any():
            raise DataError(
                f"The {self.role} is {values[other][0]:.10g} in some rows, which is "
                f"none of the arms: {listing(self.labels)}."
            )
        if (twice := on.sum(axis=1) > 1).any():
            both = [self.labels[1 + j] for j in np.flatnonzero(on[twice][0])]
            raise DataError(
                f"Some rows have both {both[0]} and {both[1]}, and irm puts each row "
                "in one arm. Make one column with a label for each combination and "
                "write treat(C(arm)), or move one of them to nuisance()."
            )
        return 1.0 * on


def shown_name(encoder: Encoder, factor: str) -> str:
    """Give a factor's name without its C()."""
    variables = encoder.expressions[factor].variables
    return listing(variables) if factor.startswith("C(") else factor


def arm_of(dummies: Floats) -> Ints:
    """Number each row's arm."""
    if dummies.shape[1] == 1:  # many times faster than the product
        return dummies[:, 0].astype(np.intp)
    return (dummies @ np.arange(1, 1 + dummies.shape[1])).astype(np.intp)


def check_formula(encoder: Encoder) -> None:
    """Refuse treatments and instruments that cannot be read as arms."""
    roles, layout = encoder.roles, encoder.layout
    if (count := len(encoder.names.treatments)) > MAX_EFFECTS:
        raise FormulaError(
            f"The formula has {count:,} effects, and irm's limit is {MAX_EFFECTS}. Is "
            "a number being read as a category? Use fewer arms or groups, or plr."
        )
    for term in roles.unmodified(roles.treatments + roles.instruments):
        if len(term) > 1:
            raise FormulaError(
                f"irm compares arms, and {':'.join(term)} is a product. For an effect "
                f"that varies, write treat({term[0]}):{term[1]}. For combinations of "
                "treatments, make one column of labels."
            )
        if getattr(encoder.codings[term[0]], "contrasts", ()):
            raise FormulaError(
                f"irm compares each arm with a reference, so {term[0]} can have no "
                "contrast but Treatment. t_test() gives other comparisons."
            )
    if not roles.instruments:
        return
    if any(len(_own_columns(encoder, x)) > 1 for x in ("treatment", "instrument")):
        raise FormulaError(
            "The local average effect is for one yes/no treatment and one yes/no "
            "instrument. Compare two arms at a time with subset=, or use plr."
        )
    treatments, instruments = (
        {frozenset(rest) for _, rest in _split(encoder, terms)}
        for terms in (layout.treatments, layout.instruments)
    )
    if treatments != instruments:
        raise FormulaError(
            "The treatment and the instrument need the same modifiers, as in "
            "treat(d):C(g) + instrument(z):C(g)."
        )


def reference_notes(encoder: Encoder, estimand: str) -> list[Note]:
    """Name a reference arm that only the labels' spelling chose, or refuse it.

    Another reference would only negate the average effect. That on the treated, or on
    the untreated, would be about other rows.
    """
    notes = []
    for factor in factors_of(encoder.roles.unmodified(encoder.roles.treatments)):
        coding, expression = encoder.codings[factor], encoder.expressions[factor]
        if not isinstance(coding, Levels) or coding.chosen:
            continue
        if not isinstance(first := coding.levels[0], str):  # 0 and False are untreated
            continue
        plain = expression.words in ((), ("C",))
        name = quoted(expression.variables[0]) if plain else factor
        choices = [f"treat(C({name}, Treatment({x!r})))" for x in coding.levels[:2]]
        if whom := {"att": "treated", "atu": "untreated"}.get(estimand):
            raise FormulaError(
                f"The effect on the {whom} depends on who is untreated, and the labels "
                f"of {name} ({some(coding.levels)}) do not say. Name the untreated, "
                f"as in {' or '.join(choices)}."
            )
        text = f"The reference is {first!r}, the first label. For another, write"
        notes.append(Note(f"{text} {choices[-1]}.", kind="reference"))
    return notes


def effect_arms(encoder: Encoder) -> Ints:
    """Give the arm that each effect compares with the reference."""
    own = _own_columns(encoder, "treatment")
    columns = _split(encoder, encoder.layout.treatments)
    return np.array([1 + own.index(column) for column, _ in columns])


def basis(encoder: Encoder, block: Design) -> Floats:
    """Give h(x): for each effect, the modifiers' column that multiplies its arm."""
    shape = block.nobs, len(encoder.names.treatments)
    if not encoder.names.varying:
        return np.broadcast_to(1.0, shape)
    values = np.ones(shape, order="F")
    for j, (_, modifiers) in enumerate(_split(encoder, encoder.layout.treatments)):
        for column in modifiers:
            values[:, j] *= _values(encoder, block, column)
    return values


def column_names(encoder: Encoder, role: str) -> tuple[str, ...]:
    """Name the arms' columns as they would be without modifiers."""
    return tuple(_name(encoder, column) for column in _own_columns(encoder, role))


def modifier_names(encoder: Encoder) -> tuple[str, ...]:
    """Name the columns of `basis`. A constant has no name."""
    return tuple(
        ":".join(_name(encoder, column) for column in reversed(modifiers))
        for _, modifiers in _split(encoder, encoder.layout.treatments)
    )


def _name(encoder: Encoder, column: Column) -> str:
    factor, full, j = column
    if isinstance(coding := encoder.codings[factor], Levels):
        return factor + coding.suffixes(full)[j]
    wide = factor in factors_of(encoder.roles.modifiers) and coding.width > 1
    return factor + f"[{j}]" * wide


def _split(
    encoder: Encoder, terms: Sequence[CodedTerm]
) -> Iterator[tuple[Column, list[Column]]]:
    """Split each column of some terms into its arm's column and its modifiers'."""
    modifiers = set(factors_of(encoder.roles.modifiers))
    for product in (product for term in terms for product in term.products):
        each = [
            [(name, full, j) for j in range(factor_width(encoder.codings[name], full))]
            for name, full in reversed(product)  # the leftmost factor varies fastest
        ]
        for columns in itertools.product(*each):
            (own,) = ((f, False, j) for f, _, j in columns if f not in modifiers)
            yield own, [column for column in columns if column[0] in modifiers]


def _own_columns(encoder: Encoder, role: str) -> list[Column]:
    terms = getattr(encoder.layout, f"{role}s")
    return list(dict.fromkeys(own for own, _ in _split(encoder, terms)))


def _unmodified(encoder: Encoder, role: str, block: Design) -> Floats:
    if not encoder.names.varying:
        return getattr(block, role)
    columns = _own_columns(encoder, role)
    return np.column_stack(list(map(partial(_values, encoder, block), columns)))


def _values(encoder: Encoder, block: Design, column: Column) -> Floats:
    name, full, j = column
    coding, values = encoder.codings[name], block.factors[name]
    if isinstance(coding, Levels):
        return coding.matrix(full)[values, j]
    return values[:, j]


def _not_binary(role: str, name: str) -> str:
    remedy = f"If its values are a few arms, write treat(C({name})). " * (
        role == "treatment"
    )
    return (
        f"irm needs a yes/no {role}, and {name} takes more than two values. {remedy}"
        f"For a continuous {role} use orthoreg.plr, or cut it as in I({name} > 0)."
    )
