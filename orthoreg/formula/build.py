"""From a formula and a frame, or from arrays, to a design and its encoder.

The steps are apart so that they can also run over partitions:

1. `resolve` ties the formula to the columns, and needs no rows.
2. `select_rows` masks the rows. It learns the transforms' states from them, unless
   they were filled in (`pending_arguments`, `Expression.with_state`).
3. `summarize` gives a `Summary`, which merges; `learn_encoder` fixes the coding.
4. `Encoder.cells_of` and `few_values` give the cells of crossed factors and the
   two-valued treatments, which merge too.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import patsy
from scipy import sparse

from orthoreg.design import Design
from orthoreg.errors import DataError, FormulaError, OrthoregError
from orthoreg.formula import checks, diagnose
from orthoreg.formula.arrays import first_table
from orthoreg.formula.coding import learn_coding
from orthoreg.formula.columns import Column, check_frame, clean, read_columns
from orthoreg.formula.encoder import Encoder
from orthoreg.formula.evaluate import Table
from orthoreg.formula.expressions import Expression, bind
from orthoreg.formula.per_row import column_for, subset_rows
from orthoreg.formula.roles import Roles, check_clashes, factors_of, parse
from orthoreg.formula.rows import select_rows
from orthoreg.formula.summary import Summary, few_values, summarize
from orthoreg.formula.terms import DOTS, unquoted
from orthoreg.notes import Note, listing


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


def build_design(
    formula: str,
    data: pd.DataFrame,
    *,
    cluster: Any = None,
    weights: Any = None,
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
    cluster : str, per-row values, or a list of two of them, optional
    weights : str or per-row values, optional
        Rows with zero weight are dropped.
    subset : boolean mask or index labels, optional
    missing : {"drop", "raise"}
    env : patsy.EvalEnvironment
        Where the formula's functions and constants are looked up.
    """
    if isinstance(formula, pd.DataFrame):
        raise FormulaError("The formula comes first, and then the data.")
    check_frame(data)
    extra: dict[Any, Column] = {}
    clusters = tuple(
        _named(x, "cluster", data, extra) for x in _clusters(cluster, data)
    )
    if len(set(clusters)) < len(clusters):
        raise OrthoregError(f"cluster names {clusters[0]!r} twice.")
    weights = None if weights is None else _named(weights, "weights", data, extra)
    plan = resolve(formula, data, env, clusters, weights, missing, row_labels(data))
    used = [name for e in plan.expressions.values() for name in e.variables]
    used += [x for x in (*clusters, weights) if x is not None and x not in extra]
    columns = read_columns(data, list(dict.fromkeys(used))) | extra
    table = Table(columns, data.index, subset_rows(subset, data.index))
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
        taken |= {*clusters, weights}
        rest = [name for name in dict.fromkeys(frame.columns) if name not in taken]
        dots = [name for name in rest if name not in skip]
        factors = [diagnose.quoted(name) for name in dots]
        known |= {f: Expression(f, (x,)) for f, x in zip(factors, dots, strict=True)}
        roles, _ = parse(formula, factors)
        notes.append(Note(_dots_note(dots, [name for name in rest if name in skip])))
        notes += _within_terms(roles, known)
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
    )


def learn_encoder(plan: Plan, summary: Summary) -> tuple[Encoder, list[Note]]:
    """Fix the coding, given the summary of all rows and the transforms' states."""
    notes = checks.check_summary(summary, plan.roles, plan.expressions)
    codings = {
        name: learn_coding(name, seen)
        for name, seen in summary.factors.items()
        if name != plan.roles.outcome
    }
    encoder = Encoder(
        formula=plan.formula,
        roles=plan.roles,
        expressions=plan.expressions,
        codings=codings,
        clusters=plan.clusters,
        weights=plan.weights,
        missing=plan.missing,
    )
    return encoder, notes


def _build(
    plan: Plan,
    table: Table,
    frame: pd.DataFrame | None,
    matrix: sparse.csr_array | None,
    **fields: Any,
) -> tuple[Design, Encoder]:
    rows = select_rows(
        table,
        plan.expressions,
        clusters=plan.clusters,
        weights=plan.weights,
        missing=plan.missing,
        learn=True,
    )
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
    notes += checks.total_notes(rows, plan.roles.outcome, frame)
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


def _dots_note(dots: list[Any], skipped: list[Any]) -> str:
    text = "`...` took no column."
    if dots:
        count = f"{len(dots):,} column{'s' * (len(dots) > 1)}"
        text = f"`...` took {count}: {listing(dots)}."
    if skipped:
        text += f" It left out {listing(skipped)}: nameless, and empty or row numbers."
    return text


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
