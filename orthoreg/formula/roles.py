"""A formula's text, read as terms with roles: outcome, treatments and so on.

patsy multiplies out the products and names the factors. Markers, sums and ``...`` are
read here: ``ModelDesc`` takes time that is quadratic in the length of a sum, overflows
the stack before 1,000 terms, and reads ``price - cost`` and ``x**2`` without complaint.
"""

import ast
import difflib
import math
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import patsy

from orthoreg.errors import FormulaError

MAX_LENGTH = 1_000_000  # characters in a formula
MAX_NESTING = 30  # brackets within brackets
MAX_FACTOR_LENGTH = 10_000  # characters in one Python expression
MAX_OPERANDS = 50  # in one product
MAX_TERMS = 300_000  # formed while multiplying out, repeats included

MARKERS = ("treat", "instrument", "nuisance", "absorb", "offset")
DOTS = "..."
Term = tuple[str, ...]  # the names of its factors

STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_NUMBER = r"(?<![\w.])(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_TOKEN = re.compile(rf"""{STRING}|{_NUMBER}|\*\*|//|[-+*/:,~|()\[\]{{}}"'#]""", re.S)
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_EXAMPLE = '"demand ~ treat(price) + nuisance(season, ...)"'
_SYNONYMS = {"control": "nuisance", "iv": "instrument", "fe": "absorb"}


@dataclass(frozen=True)
class Roles:
    """The terms of a formula, by role."""

    outcome: str
    treatments: tuple[Term, ...]
    instruments: tuple[Term, ...] = ()
    controls: tuple[Term, ...] = ()
    absorbed: tuple[Term, ...] = ()
    modifiers: tuple[Term, ...] = ()  # also among the controls
    nests: tuple[tuple[str, str], ...] = ()  # a factor before a /, and its product
    offsets: tuple[Term, ...] = ()
    slopes: tuple[tuple[Term, str], ...] = ()  # an absorbed term, and a slope's factor
    ratio: bool = False  # the outcome's mean is divided by that of the one offset
    running: bool = False  # the offset is what a cutoff applies to

    @property
    def factors(self) -> tuple[str, ...]:
        """Every factor in use."""
        groups = (self.treatments, self.instruments, self.controls, self.absorbed)
        return factors_of([(self.outcome,)], *groups, self.numeric)

    @property
    def outcome_name(self) -> str:
        """The left of the formula."""
        if self.ratio:
            return f"ratio({self.outcome}, {self.offsets[0][0]})"
        return self.outcome

    @property
    def offset_role(self) -> str:
        """What the offsets are, for a message."""
        if self.running:
            return "the running variable"
        return "a denominator" if self.ratio else "an offset"

    @property
    def numeric(self) -> tuple[Term, ...]:
        """The offsets and the slopes' factors, which are one column of numbers each."""
        return (*self.offsets, *((name,) for _, name in self.slopes))

    def unmodified(self, terms: Iterable[Term]) -> tuple[Term, ...]:
        """Give treatments or instruments as they stand inside their marker."""
        modifiers = set(factors_of(self.modifiers))
        return unique(tuple(f for f in t if f not in modifiers) or t for t in terms)


def factors_of(*groups: Iterable[Term]) -> tuple[str, ...]:
    """List the factors of some terms, each once."""
    return tuple(dict.fromkeys(f for terms in groups for term in terms for f in term))


def unique(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Drop repeats; a:b is b:a."""
    first: dict[frozenset[str], Term] = {}
    for term in terms:
        first.setdefault(frozenset(term), term)
    return tuple(first.values())


def brief(text: str, limit: int = 60) -> str:
    """Shorten text for a message."""
    return text if len(text) <= limit else text[:limit] + " [...]"


def parse(
    formula: str,
    dots: Sequence[str] = (),
    columns: Collection[Any] = (),
    ratio: bool = True,
) -> tuple[Roles, tuple[str, ...]]:
    """Give the roles, and every factor mentioned, with ``...`` standing for `dots`.

    Without `ratio`, an outcome ``ratio(a, b)`` calls the caller's own function.
    """
    sides = [side for _, side in _split(_tidy(formula), "~")]
    if len(sides) != 2 or not all(sides):
        raise FormulaError(
            f"A formula has an outcome, one ~ and the terms, as in {_EXAMPLE}; "
            f"got `{brief(formula)}`."
        )
    (left, right), parser = sides, _Parser(dots, columns)
    below = parser.ratio(left) if ratio else []
    outcome = [below.pop(0)] if below else parser.unmarked(left, "the outcome")
    if len(outcome) != 1 or len(outcome[0]) != 1:
        raise FormulaError(
            f"There must be one outcome, and `{brief(left)}` is not one term. For "
            f"arithmetic write I({brief(left)}); otherwise fit each outcome apart."
        )
    marked, loose = [], []
    for sign, piece in _summands(right):
        if sign == "-":
            raise FormulaError(
                f"`- {brief(piece)}` is outside every marker. To leave out a column, "
                f"write nuisance(... - {brief(piece)})."
            )
        if len(_split(piece, ",", "|")) > 1:
            raise FormulaError(
                f"Cannot read `{brief(piece)}`. Join the markers with +, as in "
                f"{_EXAMPLE}, and write fixed effects as absorb(store)."
            )
        terms = parser.expand(piece)
        rest = [term for term in terms if not parser.assign(term)]
        if len(rest) < len(terms):
            marked.append(piece)
            loose += [(":".join(term), [term]) for term in rest]
        else:
            loose.append((piece, rest))
    found = parser.found
    # A modifier may also stand alone, as it does in treat(price) * income.
    modifiers = set(map(frozenset, found["modifiers"]))
    stray = [text for text, rest in loose if not modifiers >= set(map(frozenset, rest))]
    if stray or not found["treat"]:
        raise _suggestion(left, marked, stray)
    if below and found["offset"]:
        raise FormulaError("An outcome that is a ratio() takes no offset().")
    roles = Roles(
        outcome=outcome[0][0],
        treatments=unique(found["treat"]),
        instruments=unique(found["instrument"]),
        controls=unique(found["nuisance"] + found["modifiers"]),
        absorbed=unique(found["absorb"]),
        modifiers=unique(found["modifiers"]),
        nests=tuple(parser.nests.items()),
        offsets=unique(found["offset"] + below),
        slopes=tuple(parser.slopes),
        ratio=bool(below),
    )
    return roles, tuple(parser.mentioned)


def parse_python(code: str) -> ast.Expression:
    """Parse one factor's Python code."""
    if len(code) > MAX_FACTOR_LENGTH:
        raise FormulaError(
            f"`{brief(code)}` is longer than {MAX_FACTOR_LENGTH:,} characters. "
            "Compute it as a column first."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise FormulaError(
            f"Cannot read `{brief(code)}`. Separate terms with + or a comma, and "
            'write a name with spaces or signs as in Q("unit price").'
        ) from None


class _Parser:
    """Multiplies out terms, and collects them by marker."""

    def __init__(self, dots: Sequence[str], columns: Collection[Any]) -> None:
        self.dots, self.columns = dots, columns
        self.slopes: dict[tuple[Term, str], None] = {}
        self.found: dict[str, list[Term]] = {x: [] for x in (*MARKERS, "modifiers")}
        self.mentioned: dict[str, None] = {}
        self.nests: dict[str, str] = {}  # each factor before a /, and its product
        self.n_formed = 0

    def assign(self, term: Term) -> bool:
        """Collect what a term's marker holds, and tell whether it has one."""
        calls = [(at, call) for at, f in enumerate(term) if (call := _marker(f))]
        if not calls:
            return False
        at, (marker, arguments) = calls[0]
        modifier, text = term[:at] + term[at + 1 :], brief(":".join(term))
        if len(calls) > 1 or (modifier and marker not in ("treat", "instrument")):
            raise FormulaError(
                f"`{text}` multiplies a marker that cannot be multiplied. Only treat() "
                "and instrument() take a modifier, as in treat(price):C(brand); other "
                "products go inside, as in treat(a:b) or nuisance(a:b)."
            )
        if DOTS in modifier:
            raise FormulaError("`...` belongs in nuisance(), and not in a modifier.")
        pieces = _split(arguments.removesuffix(","), ",") if arguments else []
        if not all(piece for _, piece in pieces):
            raise FormulaError(f"An argument is empty in `{text}`.")
        if marker == "offset":  # its arguments are arithmetic
            terms: list[Term] = [(self._factor(piece),) for _, piece in pieces]
        else:
            terms = [t for _, x in pieces for t in self.unmarked(x, f"{marker}()")]
        if marker == "absorb":
            terms = [self._without_slopes(term) for term in terms]
        if not terms and marker != "nuisance":
            raise FormulaError(f"{marker}() needs at least one term.")
        self._count(len(terms), text)
        for inner in terms:
            if not set(inner).isdisjoint(modifier):
                raise FormulaError(
                    f"In `{text}`, {':'.join(inner)} modifies its own effect. Put "
                    "powers inside the marker, as in treat(x, I(x**2))."
                )
            self.found[marker].append(term[:at] + inner + term[at + 1 :])
        if modifier:
            self.found["modifiers"] += [*((factor,) for factor in modifier), modifier]
        return True

    def ratio(self, text: str) -> list[Term]:
        """Give the two sides of an outcome that is ``ratio(a, b)``, or else nothing."""
        call = re.fullmatch(r"ratio\s*\((.*)\)", text, re.S)
        if not call or len(_split(text, "+", "-", "*", "/", ":", "**")) > 1:
            return []
        sides = [side for _, side in _split(call[1], ",")]
        if len(sides) != 2 or not all(sides):
            raise FormulaError(
                f"`{brief(text)}` needs a numerator and a denominator, as in "
                "ratio(orders, visits)."
            )
        return [(self._factor(side),) for side in sides]

    def unmarked(self, text: str, where: str) -> list[Term]:
        """Expand text that may hold no marker."""
        terms, controls = self.expand(text), where == "nuisance()"
        if not controls and any(piece == "1" for _, piece in _summands(text)):
            raise _arithmetic(text)
        for factor in factors_of(terms):
            if (call := _marker(factor)) and call[0] == "offset":
                self._factor(factor)  # the caller may have a function of that name
            elif call:
                raise FormulaError(
                    f"`{brief(factor)}` cannot be in {where}. Markers stand side by "
                    f"side on the right of ~, as in {_EXAMPLE}."
                )
            if factor == DOTS and not controls:
                raise FormulaError(f"`...` belongs in nuisance(), and not in {where}.")
        return [term for term in terms if DOTS not in term]

    def expand(self, text: str) -> tuple[Term, ...]:
        """Give the terms of a sum, in patsy's order and without the intercept."""
        terms: dict[frozenset[str], Term] = {}
        has_dots = False
        for sign, piece in _summands(text):
            has_dots = has_dots or DOTS in piece
            for term in self._product(piece):
                if sign != "-":
                    terms.setdefault(frozenset(term), term)
                elif not terms.pop(frozenset(term), has_dots and len(term) == 1):
                    raise FormulaError(
                        f"In `{brief(text)}`, the minus leaves out a term, and "
                        f"{':'.join(term)} is not among those before it. For a "
                        f"difference write I({brief(text)}); to leave out a column, "
                        f"nuisance(... - {brief(piece)})."
                    )
        return tuple(terms.values())

    def _without_slopes(self, term: Term) -> Term:
        """Read ``state[year]`` as the term state, and record its slope in year."""
        names, slopes = [], []
        for factor in term:
            match = re.fullmatch(r"(\w+|[CQ]\(.*\))\[(.+)\]", factor)
            if match and (match[1] in self.columns or not match[1].isidentifier()):
                self.mentioned.pop(factor, None)
                factor = self._factor(match[1])
                slopes += [code for _, code in _split(match[2], ",")]
            names.append(factor)
        for code in slopes:
            if code.startswith("["):
                raise FormulaError(
                    "A slope in absorb() has its level: write state[year]."
                )
            self.slopes[tuple(names), self._factor(code)] = None
        return tuple(names)

    def _product(self, text: str) -> Sequence[Term]:
        """Check a product and count its terms, and then have patsy multiply it out."""
        operands = _split(text, "*", "/", ":", "**")
        if len(operands) == 1:
            return self._operand(text, text)
        if len(operands) > MAX_OPERANDS:
            raise FormulaError(f"`{brief(text)}` has more than {MAX_OPERANDS} factors.")
        # patsy reads short stand-ins for the factors, which may be `...` or markers.
        stand_ins: dict[str, str] = {}
        code, size = "0 + ", 0
        for operator, piece in _split(text, "*", "/"):
            if operator == "/":
                self.nests |= dict.fromkeys(stand_ins, text)
            powers = [self._power(x, text, stand_ins) for _, x in _split(piece, ":")]
            sums, sizes = zip(*powers, strict=True)
            code += operator + ":".join(sums)
            size += math.prod(sizes) * (1 + size if operator == "*" else 1)
            self._count(size, text)
        names = {stand_in: name for name, stand_in in stand_ins.items()}
        terms = patsy.ModelDesc.from_formula(code).rhs_termlist
        return [tuple(names[f.name()] for f in term.factors) for term in terms]

    def _power(
        self, text: str, context: str, stand_ins: dict[str, str]
    ) -> tuple[str, int]:
        """Write an operand and its powers for patsy, and count their terms at most."""
        (_, operand), *powers = _split(text, "**")
        if not (terms := self._operand(operand, context)):
            raise _arithmetic(context)
        for name in factors_of(terms):
            stand_ins.setdefault(name, f"f{len(stand_ins)}")
        code = _balanced_sum([":".join(map(stand_ins.__getitem__, t)) for t in terms])
        size = len(terms)
        for _, order in powers:
            # patsy reads x**2 as x, which nobody means.
            alone = size < 2 and DOTS not in context
            if alone or not re.fullmatch(r"[1-9][0-9]{0,5}", order):
                raise _arithmetic(context)
            code, base = f"{code}**{order}", size
            for degree in range(2, min(int(order), base) + 1):
                self._count(base * size, context)
                size += math.comb(base, degree)
        return code, size

    def _operand(self, text: str, context: str) -> Sequence[Term]:
        if not text:
            raise FormulaError(f"An operator in `{brief(context)}` lacks a term.")
        if (group := _inside(text)) is not None:
            return self.expand(group)
        if text == "1":
            return []
        if re.fullmatch(_NUMBER, text):
            raise _arithmetic(context)
        if text == DOTS and self.dots:
            self._count(len(self.dots), context)
            return [(name,) for name in self.dots]
        return [(text if _marker(text) else self._factor(text),)]

    def _factor(self, code: str) -> str:
        """Record a factor under the name that patsy gives it."""
        if code != DOTS and not code.isidentifier():
            parse_python(code)
            try:
                code = patsy.EvalFactor(code).name()
            except (patsy.PatsyError, AssertionError):
                raise FormulaError(f"Cannot read `{brief(code)}`.") from None
        self.mentioned[code] = None
        return code

    def _count(self, terms: int, text: str) -> None:
        self.n_formed += terms
        if self.n_formed > MAX_TERMS:
            raise FormulaError(
                f"Multiplying out `{brief(text)}` takes the formula beyond "
                f"{MAX_TERMS:,} terms. Lower the order, or let a learner such as "
                '"boosting" find the interactions.'
            )


def _balanced_sum(terms: Sequence[str]) -> str:
    """Bracket a sum by halves, since patsy recurses once for each + in a row."""
    if not (half := len(terms) // 2):
        return f"({terms[0]})"
    return f"({_balanced_sum(terms[:half])} + {_balanced_sum(terms[half:])})"


def _tidy(formula: str) -> str:
    """Put a formula on one line, and check its length, quotes and brackets."""
    if len(formula) > MAX_LENGTH:
        raise FormulaError(
            f"The formula has {len(formula):,} characters, and the limit is "
            f"{MAX_LENGTH:,}. Use nuisance(...) to take the remaining columns."
        )
    text = re.sub(
        rf"({STRING})|\s+",
        lambda match: (match[1] or " ").replace("\n", r"\n").replace("\r", r"\r"),
        formula,
        flags=re.S,
    ).strip()
    opened: list[re.Match[str]] = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in _CLOSING:
            opened.append(match)
            if len(opened) > MAX_NESTING:
                raise FormulaError(
                    f"The formula nests brackets more than {MAX_NESTING} deep."
                )
        elif token in ('"', "'", "#") or (
            token in _CLOSING.values()
            and (not opened or _CLOSING[opened.pop()[0]] != token)
        ):
            raise FormulaError(
                f"The formula has a stray {token} at `{brief(text[match.start() :])}`. "
                'Write a column with such a name as Q("its name").'
            )
    if opened:
        raise FormulaError(
            f"The bracket at `{brief(text[opened[-1].start() :])}` is never closed."
        )
    return text


def _split(text: str, *operators: str) -> list[tuple[str, str]]:
    """Cut at the operators outside all brackets, into (operator before, piece)."""
    pieces, before, start, depth = [], "", 0, 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        depth += (token in _CLOSING) - (token in (")", "]", "}"))
        if depth == 0 and token in operators:
            pieces.append((before, text[start : match.start()].strip()))
            before, start = token, match.end()
    return [*pieces, (before, text[start:].strip())]


def _inside(text: str) -> str | None:
    """Give what lies within a pair of parentheses that spans the whole text."""
    if not text.startswith("("):
        return None
    (_, first), *rest = _split(text, ")")
    return first[1:].strip() if rest == [(")", "")] else None


def _summands(text: str) -> list[tuple[str, str]]:
    """Cut a sum into (sign, product)."""
    pieces = _split(text, "+", "-")
    if len(pieces) > 1 and not pieces[0][1]:
        del pieces[0]
    for sign, piece in pieces:
        if not piece:
            raise FormulaError(f"A term is missing in `{brief(text)}`.")
        if piece == "0" or (sign, piece) == ("-", "1"):
            raise FormulaError(
                f"`{brief(text)}` removes the intercept, but the first stage always "
                f"fits one. Delete `{sign} {piece}`, or put arithmetic inside I()."
            )
    return pieces


def _arithmetic(text: str) -> FormulaError:
    return FormulaError(
        f"In a formula, + - * / : and ** combine terms, and `{brief(text)}` is not "
        f"a combination of terms. For arithmetic write I({brief(text)}), and for a "
        f'column of that name Q("{brief(text)}").'
    )


def _marker(text: str) -> tuple[str, str] | None:
    """Give the name and the arguments, if the text is one call to a marker."""
    name, bracket, rest = text.partition("(")
    arguments = _inside(bracket + rest) if name.strip() in MARKERS else None
    return None if arguments is None else (name.strip(), arguments)


def _suggestion(left: str, marked: list[str], stray: list[str]) -> FormulaError:
    """Show the formula that was probably meant."""
    cause = f"`{brief(' + '.join(stray))}` is outside every marker."
    controls = []
    for piece in stray:
        name, bracket, rest = piece.partition("(")
        names = [*MARKERS, *_SYNONYMS] if bracket else []
        if near := difflib.get_close_matches(name.lower()[:20], names, 1, 0.7):
            marked.append(f"{_SYNONYMS.get(near[0], near[0])}({rest}")
        else:
            controls.append(piece)
    if not any(re.search(r"\btreat ?\(", piece) for piece in marked):
        first = controls.pop(0) if controls and controls[0] != DOTS else "<treatment>"
        marked.insert(0, f"treat({first})")
    for piece in list(marked):
        if (call := _marker(piece)) and call[0] == "nuisance":
            marked.remove(piece)
            controls[:0] = filter(None, call[1:])
    if controls:
        marked.append(f"nuisance({', '.join(controls)})")
    return FormulaError(
        f"{cause if stray else 'The formula has no treat().'} Treatments go in treat() "
        "and controls in nuisance(). Did you mean\n"
        f"    {brief(left + ' ~ ' + ' + '.join(marked), 300)}"
    )
