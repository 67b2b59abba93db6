"""From a formula and a frame, or from arrays, to a design and its encoder.

The steps are apart so that they can also run over partitions:

1. `resolve` ties the formula to the columns, and needs no rows.
2. `select_rows` masks the rows. It learns the transforms' states from them, unless
   they were filled in (`pending_arguments`, `Expression.with_state`).
3. `summarize` gives a `Summary`, which merges; `learn_encoder` fixes the coding.
4. `Encoder.cells_of` and `few_values` give the cells of crossed factors and the
   two-valued treatments, which merge too.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy import sparse

from orthoreg.design import Design
from orthoreg.errors import DataError, FormulaError, OrthoregError
from orthoreg.formula import checks, diagnose, ordering
from orthoreg.formula.arrays import first_table
from orthoreg.formula.coding import learn_coding
from orthoreg.formula.columns import (
    Column,
    as_frame,
    check_frame,
    clean,
    distinct,
    read_columns,
)
from orthoreg.formula.encoder import Encoder
from orthoreg.formula.evaluate import Table, reads_neighbours
from orthoreg.formula.expressions import Expression, bind
from orthoreg.formula.per_row import column_for, subset_rows
from orthoreg.formula.roles import Roles, check_clashes, factors_of, parse
from orthoreg.formula.rows import Rows, frequencies, select_rows
from orthoreg.formula.summary import Summary, few_values, summarize
from orthoreg.formula.terms import DOTS, Term, unquoted
from orthoreg.notes import Note, listing

MAX_REPEATED = 5e7  # numbers in a design whose rows frequency weights repeat


@dataclass(frozen=True)
class Plan:
    """A formula tied to a frame's columns, before any row is read."""

    formula: str | None
    roles: Roles
    expressions: dict[str, Expression]
    clusters: tuple[Any, ...] = ()
    weights: Any = None
    missing: str = "drop"
    dots: tuple[Any, ...] = ()  # the columns that ``...`` took
    notes: tuple[Note, ...] = ()
    freq_weights: Any = None
    rows_per_copy: int = 1

    @property
    def variables(self) -> list[Any]:
        """The columns that a fit uses."""
        used = [name for e in self.expressions.values() for name in e.variables]
        used += [*self.clusters, self.weights, self.freq_weights]
        return [name for name in dict.fromkeys(used) if name is not None]

    def reads(self, *groups: Iterable[Term]) -> list[Any]:
        """List the columns that some terms read."""
        reads = (self.expressions[name].variables for name in factors_of(*groups))
        return list(dict.fromkeys(name for names in reads for name in names))

    def select(self, table: Table, learn: bool = False) -> Rows:
        """Mask a table's rows, and evaluate the factors on them."""
        return select_rows(
            table,
            self.expressions,
            clusters=self.clusters,
            weights=self.weights,
            missing=self.missing,
            learn=learn,
            freq_weights=self.freq_weights,
            rows_per_copy=self.rows_per_copy,
        )

    def counters(self, table: Table) -> dict[Any, pd.DataFrame]:
        """Sample the columns of ``...`` that may number the rows."""
        roles = self.roles
        targets = self.reads([(roles.outcome,)], roles.treatments, roles.instruments)
        return ordering.counter_samples(table.columns, self.dots, targets)

    def without_counters(self, samples: dict[Any, pd.DataFrame]) -> "Plan":
        """Leave out the row counters that give the outcome or a treatment away."""
        found, notes = ordering.sorted_counters(samples)
        if not found:
            return replace(self, notes=(*self.notes, *notes))
        kept = [
            t for t in self.roles.controls if set(found).isdisjoint(self.reads([t]))
        ]
        roles = replace(self.roles, controls=tuple(kept))
        dots = tuple(name for name in self.dots if name not in found)
        return replace(
            self,
            roles=roles,
            expressions={name: self.expressions[name] for name in roles.factors},
            dots=dots,
            notes=(_dots_note(dots), *self.notes[1:], *notes),
        )

    def uncollapsed_size(self, table: Table) -> tuple[float, int]:
        """Count the rows that frequency weights stand for, and roughly the columns."""
        widths = {}
        for name, expression in self.expressions.items():
            column = table.column(expression.variables[0])
            widths[name] = 8 if expression.calls else 1
            if column.kind in ("text", "category") or "C" in expression.words:
                widths[name] = len(distinct(column, name).levels)
        terms = self.roles.treatments + self.roles.instruments + self.roles.controls
        width = sum(min(math.prod(widths[f] for f in term), 200) for term in terms)
        return frequencies(table, self.freq_weights).sum(), width

    def with_size(self, rows: float, width: int) -> "Plan":
        """Let each copy of a row stand for several, if all would take too much room."""
        share = math.ceil(rows * (width + 8) / MAX_REPEATED)
        if share <= 1:
            return self
        text = (
            f"The frequency weights add up to {rows:,.0f} rows, so folds and "
            f"transforms such as center() see up to {share:,} equal rows as one."
        )
        treatments = map(self.expressions.get, factors_of(self.roles.treatments))
        note = Note(text, warning=any(e and e.calls for e in treatments))
        return replace(self, rows_per_copy=share, notes=(*self.notes, note))


def build_design(
    formula: str,
    data: pd.DataFrame,
    *,
    cluster: Any = None,
    weights: Any = None,
    freq_weights: Any = None,
    subset: Any = None,
    missing: str = "drop",
    env: patsy.EvalEnvironment,
) -> tuple[Design, Encoder]:
    """Build the design of a formula, and the encoder that repeats its coding.

    Parameters
    ----------
    formula : str
        Such as ``"demand ~ treat(price) + nuisance(season, ...)"``.
    data : DataFrame
        Of pandas or polars, or an Arrow table.
    cluster : str, per-row values, or a list of two of them, optional
    weights : str or per-row values, optional
        Rows with zero weight are dropped.
    freq_weights : str or per-row values, optional
        How many times each row occurs. The design repeats the rows.
    subset : boolean mask or index labels, optional
    missing : {"drop", "raise"}
    env : patsy.EvalEnvironment
        Where the formula's functions and constants are looked up.
    """
    if isinstance(formula, pd.DataFrame):
        raise FormulaError("The formula comes first, and then the data.")
    check_frame(data := as_frame(data))
    extra: dict[Any, Column] = {}
    clusters = tuple(
        _named(x, "cluster", data, extra) for x in _clusters(cluster, data)
    )
    if len(set(clusters)) < len(clusters):
        raise OrthoregError(f"cluster names {clusters[0]!r} twice.")
    weights = None if weights is None else _named(weights, "weights", data, extra)
    if freq_weights is not None:
        freq_weights = _named(freq_weights, "freq_weights", data, extra)
    skip = row_labels(data)
    plan = resolve(formula, data, env, clusters, weights, missing, skip, freq_weights)
    columns = read_columns(data, [x for x in plan.variables if x not in extra]) | extra
    table = Table(columns, data.index, subset_rows(subset, data.index))
    plan = plan.without_counters(plan.counters(table))
    if freq_weights is not None:
        plan = plan.with_size(*plan.uncollapsed_size(table))
    return _build(plan, table, data, None, detached=bool(extra))


def design_from_arrays(
    endog: Any,
    exog: Any,
    controls: Any,
    instrument: Any = None,
    *,
    missing: str = "drop",
) -> tuple[Design, Encoder]:
    """Build a design from arrays, lists, Series or frames.

    Parameters
    ----------
    endog : array_like
        The outcome.
    exog : array_like
        The treatments.
    controls : array_like, sparse matrix or None
    instrument : array_like, optional
    missing : {"drop", "raise"}
    """
    _check_missing(missing)
    table, matrix, names = first_table(
        endog=endog, exog=exog, controls=controls, instrument=instrument
    )
    roles = Roles(
        outcome=names.endog[0],
        treatments=tuple((name,) for name in names.exog),
        instruments=tuple((name,) for name in names.instrument),
        controls=() if names.sparse else tuple((name,) for name in names.controls),
    )
    expressions = {name: Expression(name, (name,)) for name in roles.factors}
    plan = Plan(None, roles, expressions, missing=missing)
    return _build(plan, table, None, matrix, arrays=names)


def resolve(
    formula: str,
    frame: pd.DataFrame,
    env: patsy.EvalEnvironment,
    clusters: tuple[Any, ...] = (),
    weights: Any = None,
    missing: str = "drop",
    skip: Collection[Any] = (),
    freq_weights: Any = None,
) -> Plan:
    """Parse a formula against a frame's columns; ``...`` passes over `skip`."""
    _check_missing(missing)
    if not isinstance(formula, str):
        raise FormulaError(f"The formula must be text, not {type(formula).__name__}.")
    try:
        roles, mentioned = parse(formula)
        known = {code: bind(code, frame, env) for code in mentioned if code != DOTS}
    except FormulaError as error:
        if (name := unquoted(formula, frame.columns)) is None:
            raise
        hint = f"Write the column {name} as {diagnose.quoted(name)}."
        raise FormulaError(f"{hint} As it stands: {error}") from None
    dots, notes = [], []
    if DOTS in mentioned:
        taken = {name for expression in known.values() for name in expression.variables}
        taken |= {*clusters, weights, freq_weights}
        rest = [name for name in dict.fromkeys(frame.columns) if name not in taken]
        dots = [name for name in rest if name not in skip]
        factors = [
            x if str(x).isidentifier() and isinstance(x, str) else diagnose.quoted(x)
            for x in dots
        ]
        known |= {f: Expression(f, (x,)) for f, x in zip(factors, dots, strict=True)}
        roles, _ = parse(formula, factors)
        notes.append(_dots_note(dots))
        if skipped := listing([name for name in rest if name in skip]):
            notes.append(
                Note(f"`...` left out {skipped}: nameless, and empty or row numbers.")
            )
        notes += _within_terms(roles, known)
    known |= {code: bind(code, frame, env, True) for code in _full_bases(roles)}
    expressions = {name: known[name] for name in roles.factors}
    reads = {n: (n,) if e.lagged else e.variables for n, e in expressions.items()}
    check_clashes(roles, reads)
    return Plan(
        formula,
        roles,
        expressions,
        clusters,
        weights,
        missing,
        tuple(dots),
        tuple(notes),
        freq_weights,
    )


def _full_bases(roles: Roles) -> Iterable[str]:
    """Find splines whose columns add up to the intercept, or to another term."""
    for terms in (roles.treatments, roles.instruments):
        others = set(map(frozenset, [(), *terms, *roles.modifiers]))
        for term in terms:
            for name in term:
                if (
                    name[:3] in ("cr(", "cc(", "te(")
                    and frozenset(term) - {name} in others
                ):
                    yield name


def learn_encoder(plan: Plan, summary: Summary) -> tuple[Encoder, list[Note]]:
    """Fix the coding, given the summary of all rows and the transforms' states."""
    notes = checks.check_summary(summary, plan.roles, plan.expressions)
    codings = {
        name: learn_coding(name, seen)
        for name, seen in summary.factors.items()
        if name != plan.roles.outcome
        and (name in plan.expressions or seen.levels is not None)
    }
    exponent = math.frexp(summary.largest_weight)[1]
    encoder = Encoder(
        formula=plan.formula,
        roles=plan.roles,
        expressions=plan.expressions,
        codings=codings,
        clusters=plan.clusters,
        weights=plan.weights,
        missing=plan.missing,
        freq_weights=plan.freq_weights,
        rows_per_copy=plan.rows_per_copy,
        weight_exponent=exponent if abs(exponent) > 40 else 0,
    )
    return encoder, notes


def _build(
    plan: Plan,
    table: Table,
    frame: pd.DataFrame | None,
    matrix: sparse.csr_array | None,
    **fields: Any,
) -> tuple[Design, Encoder]:
    rows = plan.select(table, learn=True)
    if len(table.index) and not len(table):
        raise DataError(f"subset keeps 0 of the {diagnose.rows(len(table.index))}.")
    checks.check_some_rows(
        len(rows.table), rows.n_missing, rows.missing, rows.n_weightless, plan.dots
    )
    plan = replace(plan, expressions=dict(rows.expressions))
    encoder, label_notes = learn_encoder(plan, summarize(rows, plan.roles))
    encoder = replace(encoder, **fields) if fields else encoder
    encoder = encoder.with_cells(encoder.cells_of(rows))
    design = encoder.assemble(rows, given=matrix)
    encoder = encoder.with_discrete(few_values(design.treatment))
    notes = [*plan.notes, *checks.row_notes(rows), *label_notes]
    notes += checks.source_notes(rows)
    notes += checks.total_notes(rows, plan.roles.outcome)
    units = {*plan.clusters, *plan.reads(plan.roles.absorbed)}
    neighbours = [
        name
        for name, e in plan.expressions.items()
        if not (
            e.rowwise or "groupby" in e.words or units.intersection(e.variables[1:])
        )
        and reads_neighbours(e, rows.table)
    ]
    if neighbours and frame is not None:
        notes += ordering.across_units(neighbours, frame, table.positions, bool(units))
    design = replace(design, names=encoder.names, notes=tuple(dict.fromkeys(notes)))
    return design, encoder


def _check_missing(missing: Any) -> None:
    if not isinstance(missing, str) or missing not in ("drop", "raise"):
        raise OrthoregError(f'missing must be "drop" or "raise", not {missing!r}.')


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


def row_labels(data: pd.DataFrame) -> set[Any]:
    """Find the nameless columns that are empty, or that number the rows."""
    found = set()
    for i, name in enumerate(data.columns.tolist()):
        if isinstance(name, str) and diagnose.UNNAMED.fullmatch(name):
            values = data.iloc[:, i].dropna()
            numeric = clean(values, name).kind == "number"
            if values.empty or (
                numeric and values.is_unique and (values % 1 == 0).all()
            ):
                found.add(name)
    return found


def _dots_note(dots: Sequence[Any]) -> Note:
    count = f"{len(dots):,} column{'s' * (len(dots) > 1)}: {listing(dots)}"
    return Note(f"`...` took {count if dots else 'no column'}.")


def _within_terms(roles: Roles, known: dict[str, Expression]) -> list[Note]:
    """Name the columns that ``...`` left out and that no control holds on its own."""
    alone: set[Any] = set()
    within = []
    others = [(roles.outcome,), *roles.treatments, *roles.instruments, *roles.absorbed]
    for name in factors_of(others):
        alone.update(known[name].variables)
    for term in roles.controls:
        columns = [column for name in term for column in known[name].variables]
        if len(set(columns)) == 1 and not term[0].startswith("I("):
            alone.update(columns)
        within += columns
    if not (left := [name for name in dict.fromkeys(within) if name not in alone]):
        return []
    text = (
        f"`...` did not take {listing(left)}, which the formula mentions only within "
        "a product or I(). Name a column in nuisance() to control for it directly."
    )
    return [Note(text)]
