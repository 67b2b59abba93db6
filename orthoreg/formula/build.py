"""From a formula and a frame, or from arrays, to a design and its encoder.

The steps are apart so that they can also run over partitions and chunks:

1. `resolve` ties the formula to the columns, and needs no rows.
2. `BoundFormula.select` drops unusable rows and evaluates the factors.
3. `observe` finds their levels, and `learn_encoder` fixes the coding.
4. `Encoder.assemble` fills the design.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy
from scipy import sparse

from orthoreg.design import Design
from orthoreg.errors import DataError, FormulaError, OrthoregError
from orthoreg.formula import dates, diagnose, influence, ordering
from orthoreg.formula.arrays import column_for, first_table, subset_rows
from orthoreg.formula.coding import observe
from orthoreg.formula.columns import (
    CleanFrame,
    Column,
    as_frame,
    check_frame,
    clean,
    crossed_names,
    distinct,
    read_columns,
)
from orthoreg.formula.encoder import Encoder, few_values, learn_encoder
from orthoreg.formula.expressions import Expression, bind
from orthoreg.formula.leakage import check_leakage
from orthoreg.formula.panel import Panel
from orthoreg.formula.roles import DOTS, MAX_LENGTH, STRING, Roles, Term, parse
from orthoreg.formula.rows import (
    MAX_FREQUENCY,
    BoundFormula,
    check_dropped,
    dropped_notes,
    frequencies,
    source_notes,
)
from orthoreg.notes import Note, listing

# Limits on the copies of rows with frequency weights; see `limit_copies`.
SPARE_COPIES, COPIES_PER_ROW = 50_000, 10
MAX_REPEATED = 2e7  # numbers in their design


class ModelNeeds(NamedTuple):
    """What a model asks of its formula."""

    columns: tuple[str, ...] = ()  # that its options name, and ``...`` leaves out
    ratio: bool = False  # whether its outcome may be ``ratio(a, b)``
    repeats: bool = False  # whether a panel's unit may have several rows in a period
    running: str | None = None  # a column that is to arrive as the design's offset


PLAIN = ModelNeeds()


def build_design(
    formula: str,
    data: Any,
    *,
    cluster: Any = None,
    weights: Any = None,
    freq_weights: Any = None,
    panel: Any = None,
    subset: Any = None,
    missing: str | None = None,
    has_level_path: bool = False,
    repeat_rows: bool = True,
    model: ModelNeeds = PLAIN,
    env: patsy.EvalEnvironment,
) -> tuple[Design, Encoder]:
    """Build the design of a formula, given the arguments of ``orthoreg.plr``.

    Without `repeat_rows`, a row stays one row whatever its frequency weight.
    """
    if isinstance(formula, pd.DataFrame):
        raise FormulaError("The formula comes first, and then the data.")
    check_frame(data := as_frame(data))
    extra: dict[Any, Column] = {}
    ways = _clusters(cluster, data)
    clusters = tuple(_named(way, "cluster", data, extra) for way in ways)
    if len(set(clusters)) < len(clusters):
        raise OrthoregError(f"cluster names {clusters[0]!r} twice.")
    weights, freq_weights = (
        None if values is None else _named(values, what, data, extra)
        for values, what in ((weights, "weights"), (freq_weights, "freq_weights"))
    )
    skip = row_labels(data)
    options = clusters, weights, missing, skip, freq_weights, panel, extra
    bound = resolve(formula, data, env, *options, model)
    bound = bound.with_dates(bound.date_readings(data))
    if bound.panel and bound.lags:
        table = CleanFrame(read_columns(data, [bound.panel.time]), data.index)
        (times,) = bound.dated(table).columns.values()
        bound = replace(bound, panel=bound.panel.with_spacing(times))
    table = replace(bound.read(data, extra), rows=subset_rows(subset, data.index))
    if bound.panel and not (bound.lags or model.repeats):
        bound.panel.check(table)
    if len(data) and not len(table):
        raise DataError(f"subset keeps 0 of the {diagnose.rows(len(data))}.")
    if freq_weights is not None and not repeat_rows:
        bound = replace(bound, rows_per_copy=MAX_FREQUENCY)
    elif freq_weights is not None:
        bound = limit_copies(bound, *uncollapsed_size(bound, table))
    return build_from_table(bound, table, data, has_level_path=has_level_path)


def design_from_arrays(
    endog: Any,
    exog: Any,
    controls: Any,
    instrument: Any = None,
    *,
    missing: str | None = None,
) -> tuple[Design, Encoder]:
    """Build the design of arrays, given the arguments of ``orthoreg.OrthoGMM``."""
    table, matrix, names = first_table(
        missing, endog=endog, exog=exog, controls=controls, instrument=instrument
    )
    groups = names.exog, names.instrument, () if names.sparse else names.controls
    treatments, instruments, dense = (tuple(zip(group)) for group in groups)
    roles = Roles(names.endog[0], treatments, instruments, dense)
    plain = {name: Expression(name, (name,)) for name in roles.factors}
    bound = BoundFormula(formula=None, roles=roles, expressions=plain, missing=missing)
    bound = bound.with_dates(dates.readings(table.columns))
    return build_from_table(bound, bound.dated(table), None, matrix, arrays=names)


def build_from_table(
    bound: BoundFormula,
    table: CleanFrame,
    frame: pd.DataFrame | None = None,
    matrix: sparse.csr_array | None = None,
    **fields: Any,
) -> tuple[Design, Encoder]:
    """Learn the coding from a table and apply it; `matrix` holds sparse controls."""
    rows = bound.select(table, learn=True)
    check_dropped(bound, len(rows.table), rows.dropped)
    bound = replace(bound, expressions=rows.expressions)
    encoder, label_notes = learn_encoder(bound, observe(rows, bound), **fields)
    encoder = encoder.with_cells(encoder.cells_of(rows))
    design = encoder.assemble(rows, given=matrix)
    encoder = encoder.with_discrete(few_values(design.treatment))
    check_leakage(design, encoder)
    notes = [*bound.notes, *dropped_notes(len(rows.table), rows.dropped)]
    for cluster in rows.clusters:
        notes += diagnose.label_notes(cluster.name, cluster.levels)
    notes += label_notes + source_notes(rows)
    notes += influence.influence_notes(influence.tails_of(rows, bound, design), bound)
    if frame is not None:
        notes += ordering.neighbour_notes(bound, rows.table, frame)
    names = encoder.design_names
    design = replace(design, names=names, notes=tuple(dict.fromkeys(notes)))
    return design, encoder


def resolve(
    formula: str,
    frame: pd.DataFrame,
    env: patsy.EvalEnvironment,
    clusters: tuple[Any, ...] = (),
    weights: Any = None,
    missing: str | None = None,
    skip: Collection[Any] = (),
    freq_weights: Any = None,
    panel: Any = None,
    given: Collection[Any] = (),
    model: ModelNeeds = PLAIN,
) -> BoundFormula:
    """Parse a formula against a frame's columns, and those `given` beside it.

    ``...`` passes over `skip`.
    """
    if not isinstance(formula, str):
        raise FormulaError(f"The formula must be text, not {type(formula).__name__}.")
    panel = None if panel is None else Panel.from_option(panel, frame.columns)
    ways = [crossed_names(way, [*frame.columns, *given]) for way in clusters]
    crossed = {way: x for way, x in zip(clusters, ways, strict=True) if len(x) > 1}
    read = partial(bind, frame=frame, env=env, panel=panel is not None)
    ratio = not callable(env.namespace.get("ratio"))
    try:
        roles, mentioned = parse(formula, (), frame.columns, ratio)
        known = {code: read(code) for code in mentioned if code != DOTS}
    except FormulaError as error:
        if (name := _unquoted(formula, frame.columns)) is None:
            raise
        hint = f"Write the column {name} as {diagnose.quoted(name)}."
        raise FormulaError(f"{hint} As it stands: {error}") from None
    if roles.ratio and not model.ratio:
        above, below = roles.outcome, roles.offsets[0][0]
        raise FormulaError(
            f"{roles.outcome_name}, a ratio of two means, is an outcome for irm alone. "
            f"For each row's own ratio, write I({above} / {below})."
        )
    dots, notes, passed = {}, [], []
    if DOTS in mentioned:
        taken = {e.lags.get(x, (x,))[0] for e in known.values() for x in e.variables}
        ways += [panel.unit, (panel.time,)] if panel else []
        own = (x for x in ways if taken.isdisjoint(x) and set(x) <= set(frame.columns))
        passed = [":".join(map(str, way)) for way in own]
        taken |= {*clusters, weights, freq_weights, *model.columns}
        taken = taken.union(*crossed.values())
        taken |= {*panel.unit, panel.time} if panel else set()
        rest = [name for name in dict.fromkeys(frame.columns) if name not in taken]
        dots = {x: diagnose.quoted(x, in_code=False) for x in rest if x not in skip}
        known |= {factor: Expression(factor, (x,)) for x, factor in dots.items()}
        roles, _ = parse(formula, list(dots.values()), frame.columns, ratio)
        notes.append(_dots_note(list(dots)))
        if skipped := listing([name for name in rest if name in skip]):
            notes.append(Note(f"`...` left out {skipped}: empty, or row numbers."))
    if model.running is not None:
        if model.running not in frame.columns:
            raise diagnose.no_such_column(model.running, frame)
        if (factor := diagnose.quoted(model.running, in_code=False)) == roles.outcome:
            raise FormulaError(
                f"{factor} is both the outcome and the running variable."
            )
        known[factor] = Expression(factor, (model.running,))
        roles = replace(roles, offsets=((factor,), *roles.offsets), running=True)
    known |= {code: read(code, centred=True) for code in _full_bases(roles)}
    bound = BoundFormula(
        formula=formula,
        roles=roles,
        expressions={name: known[name] for name in roles.factors},
        clusters=clusters,
        weights=weights,
        missing=missing,
        dots=tuple(dots),
        passed_over=tuple(dict.fromkeys(passed)),
        freq_weights=freq_weights,
        panel=panel,
        crossed=crossed,
    )
    _check_roles(bound)
    return replace(bound, notes=(*notes, *(_within_terms(bound) if notes else ())))


def row_labels(data: pd.DataFrame) -> set[Any]:
    """Find the nameless columns that are empty, or that number the rows."""
    found = set()
    for i, name in enumerate(data.columns.tolist()):
        if isinstance(name, str) and diagnose.UNNAMED.fullmatch(name):
            values = data.iloc[:, i].dropna()
            whole = clean(values, name).kind == "number" and (values % 1 == 0).all()
            if values.empty or (whole and values.is_unique):
                found.add(name)
    return found


def uncollapsed_size(bound: BoundFormula, table: CleanFrame) -> tuple[int, float, int]:
    """Count the rows, those that their frequencies stand for, and about the columns."""
    widths, roles = {}, bound.roles
    for name, expression in bound.expressions.items():
        column = table.column(expression.variables[0])
        widths[name] = 8 if expression.calls else 1
        if column.kind in ("text", "category") or "C" in expression.words:
            widths[name] = len(distinct(column.present(), name).levels)
    terms = roles.treatments + roles.instruments + roles.controls
    width = sum(min(math.prod(widths[f] for f in term), 200) for term in terms)
    return len(table), frequencies(table, bound.freq_weights).sum(), width


def limit_copies(
    bound: BoundFormula, given: int, rows: float, width: int
) -> BoundFormula:
    """Let each copy of a row stand for several, so that memory follows the rows given.

    The observations of one row belong in different folds, so it needs a few copies.
    Their number does not grow with the frequencies.
    """
    most = min(SPARE_COPIES + COPIES_PER_ROW * given, MAX_REPEATED / (width + 8))
    if (share := math.ceil(rows / most)) <= 1:
        return bound
    text = (
        f"The frequency weights add up to {rows:,.0f} rows. The folds, and any lags "
        f"over the rows' order, take about {share:,} equal rows as one."
    )
    # Our own transforms read the counts.
    functions = (call[0] for e in bound.expressions.values() for call in e.calls)
    if foreign := any(not isinstance(function, str) for function in functions):
        text += " So does a stateful transform of your own."
    notes = *bound.notes, Note(text, warning=foreign)
    return replace(bound, rows_per_copy=share, notes=notes)


def _clusters(cluster: Any, data: pd.DataFrame) -> list[Any]:
    """List the clustering dimensions."""
    if cluster is None:
        return []
    if isinstance(cluster, pd.DataFrame):
        ways = [column for _, column in cluster.items()]
    elif isinstance(cluster, np.ndarray) and cluster.ndim == 2:
        ways = list(cluster.T)
    elif isinstance(cluster, list | tuple) and not 2 < len(cluster) == len(data):
        ways = list(cluster)
    else:
        ways = [cluster]
    if len(ways) not in (1, 2):
        raise OrthoregError(
            "cluster must be a column name, a list of two, or one label for each of "
            f"the {diagnose.rows(len(data))}; it has {len(ways):,} entries."
        )
    return ways


def _named(values: Any, what: str, data: pd.DataFrame, extra: dict[Any, Column]) -> Any:
    """Give the name of a column, after adding per-row values to `extra`."""
    if not pd.api.types.is_list_like(values):
        if not isinstance(values, str | int) or isinstance(values, bool):
            raise OrthoregError(f"{what} must be a column name, not {values!r}.")
        return values
    name = getattr(values, "name", None)
    name = name if isinstance(name, str) else what
    column = column_for(values, data.index, what)
    # cluster=data["week"] is cluster="week", also for `...`.
    if list(data.columns).count(name) == 1 and isinstance(values, pd.Series):
        same_order = values.index.equals(data.index)
        if data[name].equals(values if same_order else values.reindex(data.index)):
            return name
    while name in data.columns or name in extra:
        name += "'"
    extra[name] = column
    return name


def _unquoted(formula: str, columns: Iterable[object]) -> str | None:
    """Find a column that the formula names without the Q() that it needs."""
    bare = re.sub(STRING, '""', formula[:MAX_LENGTH])
    names = [x for x in columns if isinstance(x, str) and not x.strip().isidentifier()]
    for name in sorted(names, key=len, reverse=True):
        pattern = rf"(?<![\w.=]){re.escape(name)}(?![\w.])"
        if len(name.strip()) > 1 and name in bare and re.search(pattern, bare):
            return name
    return None


def _full_bases(roles: Roles) -> Iterable[str]:
    """Find splines whose columns add up to the intercept, or to another term."""
    for terms in (roles.treatments, roles.instruments):
        others = set(map(frozenset, [(), *terms, *roles.modifiers]))
        for term, name in ((t, f) for t in terms for f in t):
            if name[:3] in ("cr(", "cc(", "te(") and frozenset(term) - {name} in others:
                yield name


def _dots_note(dots: Sequence[Any]) -> Note:
    count = f"{len(dots):,} column{'s' * (len(dots) > 1)}: {listing(dots)}"
    return Note(f"`...` took {count if dots else 'no column'}.")


def _within_terms(bound: BoundFormula) -> list[Note]:
    """Name the columns that ``...`` left out and that no control holds on its own."""
    roles, dots = bound.roles, set(bound.dots)
    others = [(roles.outcome,)], roles.treatments, roles.instruments, roles.absorbed
    alone = set(bound.reads(*others))
    for term in roles.controls:
        if len(term) == 1 and term[0] in dots:
            alone.add(term[0])
        elif len(columns := bound.reads([term])) == 1 and not term[0].startswith("I("):
            alone.update(columns)
    lags = bound.lags
    within = (lags[x][0] if x in lags else x for x in bound.reads(roles.controls))
    left = listing([name for name in dict.fromkeys(within) if name not in alone])
    text = (
        f"`...` did not take {left}, which the formula mentions only within a product, "
        "I() or lag(). Name a column in nuisance() to control for it directly."
    )
    return [Note(text)] if left else []


def _check_roles(bound: BoundFormula) -> None:
    """Refuse a term that reads all the columns of a term with an opposed role.

    Sharing only some is fine, as in ``I(sales / pop) ~ ... + nuisance(pop)``.
    """
    roles = bound.roles
    reads = {x: (x,) if e.lagged else e.variables for x, e in bound.expressions.items()}

    def columns(term: Term) -> frozenset[str]:
        return frozenset(column for factor in term for column in reads[factor])

    def compares(term: Term) -> bool:
        return any("<" in bound.expressions[factor].words for factor in term)

    outcome = [("the outcome", (roles.outcome,))]
    treatments = [("a treatment", x) for x in roles.unmodified(roles.treatments)]
    instruments = [("an instrument", x) for x in roles.unmodified(roles.instruments)]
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
        if alike and not any(x in roles.treatments or x == term for _, x in alike):
            raise _clash(role, term, *alike[0])
    absorbed = (*roles.absorbed, *((name,) for _, name in roles.slopes))
    for other, terms in (("a control", roles.controls), ("absorbed", absorbed)):
        for control in terms:
            used = columns(control)
            for role, term in (pair for c in used for pair in guarded.get(c, ())):
                # I(x > 0) may be a treatment beside x, if the learner is linear.
                cutoff = compares(term) and not compares(control)
                allowed = cutoff and other == "a control" and role != "the outcome"
                if columns(term) <= used and not allowed:
                    label = "a modifier" if control in roles.modifiers else other
                    raise _clash(role, term, label, control)


def _clash(role: str, term: Term, other: str, other_term: Term) -> FormulaError:
    name, other_name = ":".join(term), ":".join(other_term)
    cause = f"{name} is both {role} and {other}."
    if name != other_name:
        cause = f"{name} is {role}, and {other_name}, of the same column, is {other}."
    remedy = "Give it one role."
    if role == "a treatment" and len(other_term) > 1:
        remedy = "For an effect that varies, write as in treat(price) * income."
    return FormulaError(f"{cause} {remedy}")
