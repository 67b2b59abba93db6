"""Text to terms: patsy's operators, at any length and within limits.

patsy recurses once per ``+`` and expands without bound. So sums are split here,
and patsy is handed one product at a time, once its size is known to be sane.
"""

import ast
import math
import re
import warnings
from collections.abc import Collection, Iterable, Sequence

import patsy

from orthoreg.errors import FormulaError

MAX_LENGTH = 1_000_000  # characters in a formula
MAX_NESTING = 30  # brackets within brackets
MAX_FACTOR_LENGTH = 10_000  # characters in one Python expression
MAX_OPERANDS = 50  # in one product
MAX_TERMS = 300_000  # formed while multiplying out, repeats included

DOTS = "..."
Term = tuple[str, ...]  # the names of its factors

_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_NUMBER = r"(?<![\w.])(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_TOKEN = re.compile(rf"""{_STRING}|{_NUMBER}|\*\*|//|[-+*/:,~|()\[\]{{}}"'#]""", re.S)
_CLOSING = {"(": ")", "[": "]", "{": "}"}


def tidy(formula: str) -> str:
    """Put a formula on one line, and check its length, quotes and brackets."""
    if len(formula) > MAX_LENGTH:
        raise FormulaError(
            f"The formula has {len(formula):,} characters, and the limit is "
            f"{MAX_LENGTH:,}. Use nuisance(...) to take the remaining columns."
        )
    text = re.sub(
        rf"({_STRING})|\s+",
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


def split(text: str, operators: Collection[str]) -> list[tuple[str, str]]:
    """Cut at the operators outside all brackets, into (operator before, piece)."""
    pieces, before, start, depth = [], "", 0, 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        depth += (token in _CLOSING) - (token in (")", "]", "}"))
        if depth == 0 and token in operators:
            pieces.append((before, text[start : match.start()].strip()))
            before, start = token, match.end()
    return [*pieces, (before, text[start:].strip())]


def inside(text: str) -> str | None:
    """Give what lies within a pair of parentheses that spans the whole text."""
    if not text.startswith("("):
        return None
    depth = 0
    for match in _TOKEN.finditer(text):
        depth += (match[0] == "(") - (match[0] == ")")
        if depth == 0:
            return text[1:-1].strip() if match.end() == len(text) else None
    return None


def call(text: str, names: Collection[str]) -> tuple[str, str] | None:
    """Give the name and the arguments, if the text is one call to one of `names`."""
    name, bracket, rest = text.partition("(")
    arguments = inside(bracket + rest) if name.strip() in names else None
    return None if arguments is None else (name.strip(), arguments)


def unquoted(formula: str, columns: Iterable[object]) -> str | None:
    """Find a column that the formula names without the Q() that it needs."""
    bare = re.sub(_STRING, '""', formula[:MAX_LENGTH])
    names = [x for x in columns if isinstance(x, str) and not x.strip().isidentifier()]
    for name in sorted(names, key=len, reverse=True):
        if len(name.strip()) > 1 and name in bare:
            pattern = rf"(?<![\w.=]){re.escape(name)}(?![\w.])"
            if re.search(pattern, bare):
                return name
    return None


def brief(text: str, limit: int = 60) -> str:
    """Shorten text for a message."""
    return text if len(text) <= limit else text[:limit] + " [...]"


def unique(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Drop repeats; a:b is b:a."""
    first: dict[frozenset[str], Term] = {}
    for term in terms:
        first.setdefault(frozenset(term), term)
    return tuple(first.values())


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


class Expander:
    """Expands sub-formulas, and remembers every factor that they mention.

    Parameters
    ----------
    markers : collection of str
        Calls to these names are left as they are written.
    dots : sequence of str
        The factors that ``...`` stands for.
    """

    def __init__(self, markers: Collection[str], dots: Sequence[str] = ()) -> None:
        self.markers, self.dots = markers, dots
        self.mentioned: dict[str, None] = {}
        self.nests: dict[str, str] = {}  # each factor before a /, and its product
        self._formed = 0

    def expand(self, text: str) -> tuple[Term, ...]:
        """Give the terms of a sum, in patsy's order and without the intercept."""
        terms: dict[frozenset[str], Term] = {}
        has_dots = False
        for sign, piece in summands(text):
            has_dots = has_dots or DOTS in piece
            for term in self._product(piece):
                if sign != "-":
                    terms.setdefault(frozenset(term), term)
                elif terms.pop(frozenset(term), None) is None and not (
                    has_dots and len(term) == 1
                ):
                    raise FormulaError(
                        f"In `{brief(text)}`, the minus leaves out a term, and "
                        f"{':'.join(term)} is not among those before it. For a "
                        f"difference write I({brief(text)}); to leave out a column, "
                        f"nuisance(... - {brief(piece)})."
                    )
        return tuple(terms.values())

    def _product(self, text: str) -> Sequence[Term]:
        pieces = split(text, ("*", "/", ":", "**"))
        if len(pieces) == 1:
            return self._operand(text, text)
        if len(pieces) > MAX_OPERANDS:
            raise FormulaError(
                f"`{brief(text)}` has more than {MAX_OPERANDS} factors in a product."
            )
        aliases: dict[str, str] = {}
        code, done, size, last = "", 0, 1, 1
        # `done` terms come from before the last * or /, and `size` times `last`
        # from the chain of : since then.
        for operator, piece in pieces:
            if operator == "**":
                power = _power(piece, last, text)
                code, last = f"{code}**{power}", self._raise(last, power, text)
                continue
            terms = self._operand(piece, text)
            if not terms:
                raise _arithmetic(text)
            if operator == "/":
                self.nests |= dict.fromkeys(aliases, text)
            size, last = size * last, len(terms)
            if operator in ("*", "/"):
                done, size = (done + 1) * (size + 1) - 1, 1
            names = [
                ":".join(aliases.setdefault(f, f"f{len(aliases)}") for f in term)
                for term in terms
            ]
            code += operator + _balanced(names)
        self.spend((done + 1) * (size * last + 1) - 1, text)
        factors = {alias: factor for factor, alias in aliases.items()}
        return [
            tuple(factors[factor.name()] for factor in term.factors)
            for term in patsy.ModelDesc.from_formula(f"0 + {code}").rhs_termlist
        ]

    def _raise(self, size: int, power: int, text: str) -> int:
        """Count the terms of a sum of `size` terms to a power."""
        count = size
        for order in range(2, min(size, power) + 1):
            self.spend(size * count, text)
            count += math.comb(size, order)
        return count

    def spend(self, count: int, text: str) -> None:
        """Count terms against the limit."""
        self._formed += count
        if self._formed > MAX_TERMS:
            raise FormulaError(
                f"Multiplying out `{brief(text)}` takes the formula beyond "
                f"{MAX_TERMS:,} terms. Lower the order, or let a learner such as "
                '"boosting" find the interactions.'
            )

    def _operand(self, text: str, context: str) -> Sequence[Term]:
        if not text:
            raise FormulaError(f"An operator in `{brief(context)}` lacks a term.")
        if (group := inside(text)) is not None:
            return self.expand(group)
        if text == "1":
            return []
        if re.fullmatch(_NUMBER, text):
            raise _arithmetic(context)
        if text == DOTS and self.dots:
            self.spend(len(self.dots), context)
            return [(name,) for name in self.dots]
        if call(text, self.markers):
            return [(text,)]
        if text != DOTS and not text.isidentifier():
            parse_python(text)
            try:
                text = patsy.EvalFactor(text).name()
            except (patsy.PatsyError, AssertionError):
                raise FormulaError(f"Cannot read `{brief(text)}`.") from None
        self.mentioned[text] = None
        return [(text,)]


def summands(text: str) -> list[tuple[str, str]]:
    """Cut a sum into (sign, product)."""
    pieces = split(text, ("+", "-"))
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


def _power(piece: str, size: int, text: str) -> int:
    # patsy reads x**2 as x, which nobody means.
    if not re.fullmatch(r"[1-9][0-9]{0,5}", piece) or (size < 2 and DOTS not in text):
        raise _arithmetic(text)
    return int(piece)


def _arithmetic(text: str) -> FormulaError:
    return FormulaError(
        f"In a formula, + - * / : and ** combine terms, and `{brief(text)}` is not "
        f"a combination of terms. For arithmetic write I({brief(text)}), and for a "
        f'column of that name Q("{brief(text)}").'
    )


def _balanced(names: Sequence[str]) -> str:
    """Write a sum as a shallow tree, which patsy can walk at any length."""
    if len(names) <= 16:
        return f"({'+'.join(names)})"
    half = len(names) // 2
    return f"({_balanced(names[:half])}+{_balanced(names[half:])})"
