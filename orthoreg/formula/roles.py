"""Which terms of a formula are the outcome, treatments, instruments and controls."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from orthoreg.errors import FormulaError
from orthoreg.formula import terms as syntax
from orthoreg.formula.terms import DOTS, Expander, Term, brief, unique
from orthoreg.saved import record

MARKERS = ("treat", "instrument", "nuisance", "absorb")
_EXAMPLE = '"demand ~ treat(price) + nuisance(season, ...)"'


@record("roles")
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

    @property
    def factors(self) -> tuple[str, ...]:
        """Every factor in use."""
        groups = (self.treatments, self.instruments, self.controls, self.absorbed)
        return factors_of([(self.outcome,)], *groups)


def factors_of(*groups: Iterable[Term]) -> tuple[str, ...]:
    """List the factors of some terms, each once."""
    return tuple(dict.fromkeys(f for terms in groups for term in terms for f in term))


def parse(formula: str, dots: Sequence[str] = ()) -> tuple[Roles, tuple[str, ...]]:
    """Give the roles, and all that is mentioned: ``...`` and removed factors too."""
    sides = [side for _, side in syntax.split(syntax.tidy(formula), ("~",))]
    if len(sides) != 2 or not all(sides):
        raise FormulaError(
            f"A formula has an outcome, one ~ and the terms, as in {_EXAMPLE}; "
            f"got `{brief(formula)}`."
        )
    left, right = sides
    expander = Expander(MARKERS, dots)
    outcome = _plain(expander, left, "the outcome")
    if len(outcome) != 1 or len(outcome[0]) != 1:
        raise FormulaError(
            f"There must be one outcome, and `{brief(left)}` is not one term. For "
            f"arithmetic write I({brief(left)}); otherwise fit each outcome apart."
        )
    found: dict[str, list[Term]] = {name: [] for name in (*MARKERS, "modifiers")}
    marked, loose = [], []
    for sign, piece in syntax.summands(right):
        if sign == "-":
            raise FormulaError(
                f"`- {brief(piece)}` is outside every marker. To leave out a column, "
                f"write nuisance(... - {brief(piece)})."
            )
        terms = _expand_summand(expander, piece)
        rest = [term for term in terms if not _place(expander, term, found)]
        if len(rest) < len(terms):
            marked.append(piece)
            loose += [(":".join(term), [term]) for term in rest]
        else:
            loose.append((piece, rest))
    # A modifier may also stand alone, as it does in treat(price) * income.
    modifiers = set(map(frozenset, found["modifiers"]))
    stray = [text for text, rest in loose if not modifiers >= set(map(frozenset, rest))]
    if stray or not found["treat"]:
        raise _suggest(left, marked, stray, bool(found["treat"]))
    roles = Roles(
        outcome=outcome[0][0],
        treatments=unique(found["treat"]),
        instruments=unique(found["instrument"]),
        controls=unique(found["nuisance"] + found["modifiers"]),
        absorbed=unique(found["absorb"]),
        modifiers=unique(found["modifiers"]),
        nests=tuple(expander.nests.items()),
    )
    return roles, tuple(expander.mentioned)


def _expand_summand(expander: Expander, piece: str) -> tuple[Term, ...]:
    if len(syntax.split(piece, (",", "|"))) > 1:
        raise FormulaError(
            f"Cannot read `{brief(piece)}`. Join the markers with +, as in {_EXAMPLE}, "
            "and write fixed effects as absorb(store)."
        )
    return expander.expand(piece)


def _place(expander: Expander, term: Term, found: dict[str, list[Term]]) -> bool:
    """File what a term's marker holds, and tell whether it has one."""
    calls = [
        (at, call) for at, f in enumerate(term) if (call := syntax.call(f, MARKERS))
    ]
    if not calls:
        return False
    at, (marker, arguments) = calls[0]
    modifier, text = term[:at] + term[at + 1 :], brief(":".join(term))
    if len(calls) > 1 or (modifier and marker in ("nuisance", "absorb")):
        raise FormulaError(
            f"`{text}` multiplies a marker that cannot be multiplied. Only treat() and "
            "instrument() take a modifier, as in treat(price):C(brand); other products "
            "go inside, as in treat(a:b) or nuisance(a:b)."
        )
    if DOTS in modifier:
        raise FormulaError("`...` belongs in nuisance(), and not in a modifier.")
    inner_terms = _arguments(expander, marker, arguments)
    expander.spend(len(inner_terms), text)
    for inner in inner_terms:
        if not set(inner).isdisjoint(modifier):
            raise FormulaError(
                f"In `{text}`, {':'.join(inner)} modifies its own effect. Put powers "
                "inside the marker, as in treat(x, I(x**2))."
            )
        found[marker].append(term[:at] + inner + term[at + 1 :])
    if modifier:
        found["modifiers"] += [*((factor,) for factor in modifier), modifier]
    return True


def _arguments(expander: Expander, marker: str, arguments: str) -> list[Term]:
    pieces = [piece for _, piece in syntax.split(arguments, (",",))]
    if not pieces[-1]:
        pieces.pop()
    terms: list[Term] = []
    for piece in pieces:
        if not piece:
            raise FormulaError(f"An argument is empty in {marker}({brief(arguments)}).")
        terms += _plain(expander, piece, f"{marker}()", dots=marker == "nuisance")
    if not terms and marker != "nuisance":
        raise FormulaError(f"{marker}() needs at least one term.")
    return terms


def _plain(expander: Expander, text: str, where: str, dots: bool = False) -> list[Term]:
    """Expand text that may hold no marker."""
    terms = expander.expand(text)
    if not dots and any(sign != "-" and p == "1" for sign, p in syntax.summands(text)):
        raise FormulaError(
            f"The 1 in `{brief(text)}` means an intercept, which cannot be in "
            f"{where}. For arithmetic write I({brief(text)})."
        )
    for factor in factors_of(terms):
        if syntax.call(factor, MARKERS):
            raise FormulaError(
                f"`{brief(factor)}` cannot be in {where}. Markers stand side by side "
                f"on the right of ~, as in {_EXAMPLE}."
            )
        if factor == DOTS and not dots:
            raise FormulaError(f"`...` belongs in nuisance(), and not in {where}.")
    return [term for term in terms if DOTS not in term]


def _suggest(
    left: str, marked: list[str], stray: list[str], has_treatment: bool
) -> FormulaError:
    """Show the formula that was probably meant."""
    cause = "The formula has no treat()."
    if stray:
        cause = f"`{brief(' + '.join(stray))}` is outside every marker."
    marked, controls = list(marked), []
    for piece in stray:
        name, bracket, rest = piece.partition("(")
        names = [*MARKERS, "control", "iv", "fe"] if bracket else []
        if near := difflib.get_close_matches(name.lower()[:20], names, 1, 0.7):
            synonyms = {"control": "nuisance", "iv": "instrument", "fe": "absorb"}
            marked.append(f"{synonyms.get(near[0], near[0])}({rest}")
            has_treatment = has_treatment or near[0] == "treat"
        else:
            controls.append(piece)
    if not has_treatment:
        first = controls.pop(0) if controls and controls[0] != DOTS else "<treatment>"
        marked.insert(0, f"treat({first})")
    for i, piece in enumerate(marked):
        if controls and (call := syntax.call(piece, ("nuisance",))):
            marked[i] = f"nuisance({', '.join(filter(None, [call[1], *controls]))})"
            controls = []
    if controls:
        marked.append(f"nuisance({', '.join(controls)})")
    return FormulaError(
        f"{cause} Treatments go in treat() and controls in nuisance(). Did you mean\n"
        f"    {brief(left + ' ~ ' + ' + '.join(marked), 300)}"
    )


def check_clashes(roles: Roles, reads: Mapping[str, Sequence[str]]) -> None:
    """Refuse a term that reads all the columns of a term with an opposed role.

    Sharing only some is fine, as in ``I(sales / pop) ~ ... + nuisance(pop)``.
    """

    def columns(term: Term) -> frozenset[str]:
        return frozenset(column for factor in term for column in reads[factor])

    modifiers = set(factors_of(roles.modifiers))

    def own(terms: Sequence[Term]) -> Sequence[Term]:
        return unique(tuple(f for f in t if f not in modifiers) or t for t in terms)

    outcome = [("the outcome", (roles.outcome,))]
    treatments = [("a treatment", term) for term in own(roles.treatments)]
    instruments = [("an instrument", term) for term in own(roles.instruments)]
    guarded: dict[str, list[tuple[str, Term]]] = {}
    for role, term in outcome + treatments + instruments:
        for column in sorted(columns(term), key=str)[:1]:
            guarded.setdefault(column, []).append((role, term))
    for role, term in treatments + instruments:
        parts = [term, *((factor,) for factor in term)]
        if columns((roles.outcome,)) in map(columns, parts):
            raise _clash(*outcome[0], role, term)
    for role, term in treatments:
        alike = [pair for pair in instruments if columns(pair[1]) == columns(term)]
        # An exogenous treatment is its own instrument.
        if alike and not any(
            pair[1] in roles.treatments or pair[1] == term for pair in alike
        ):
            raise _clash(role, term, *alike[0])
    for other, terms in (("a control", roles.controls), ("absorbed", roles.absorbed)):
        for control in terms:
            used = columns(control)
            for role, term in (pair for c in used for pair in guarded.get(c, ())):
                if columns(term) <= used:
                    label = "a modifier" if control in roles.modifiers else other
                    raise _clash(role, term, label, control)


def _clash(role: str, term: Term, other_role: str, other: Term) -> FormulaError:
    name, other_name = ":".join(term), ":".join(other)
    if name == other_name:
        cause = f"{name} is both {role} and {other_role}."
    else:
        cause = (
            f"{name} is {role}, and {other_name}, which is made from the same column, "
            f"is {other_role}."
        )
    remedy = "Give it one role."
    if role == "a treatment" and len(other) > 1:
        remedy = "For an effect that varies, write as in treat(price) * income."
    return FormulaError(f"{cause} {remedy}")
