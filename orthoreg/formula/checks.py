"""What the first rows show about how the table was read: errors and notes."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from orthoreg._typing import Floats
from orthoreg.errors import DataError, FormulaError
from orthoreg.formula import diagnose
from orthoreg.formula.columns import distinct
from orthoreg.formula.evaluate import counts
from orthoreg.formula.expressions import Expression
from orthoreg.formula.roles import Roles, factors_of
from orthoreg.formula.rows import Rows, by_column
from orthoreg.formula.summary import Seen, Summary
from orthoreg.notes import Note, listing

_HANDLES_TEXT = {"C", "str", "map", "replace", "isin", "to_numeric", "to_datetime"}
_FIRST = 2_000  # rows looked at for signs of misread numbers
_CODES = (-99, -999, -9999, -99999)


def check_some_rows(
    nobs: int,
    n_missing: int,
    lacking: Mapping[Any, int],
    n_weightless: int,
    dots: Collection[Any],
) -> None:
    """Say why no row is left, or which column of ``...`` leaves next to none."""
    given = nobs + n_missing + n_weightless
    for name, count in lacking.items():
        if 0.9 * given <= count < given and name in dots:
            raise DataError(
                f"{name}, which `...` took, is missing in {count:,} of "
                f"{diagnose.rows(given)}. Leave it out with nuisance(... - "
                f"{diagnose.quoted(name)}), or name it to fit on the rows that have it."
            )
    if nobs:
        return
    if not given:
        raise DataError("The data are empty: they have 0 rows.")
    if empty := [name for name, count in lacking.items() if count == given]:
        left_out = "".join(f" - {diagnose.quoted(x)}" for x in empty[:8] if x in dots)
        remedy = f"nuisance(...{left_out})" if left_out else "another formula"
        raise DataError(
            f"{listing(empty)} is missing in all {diagnose.rows(given)}, so 0 are "
            f"left. Check how the data were read, or leave it out with {remedy}."
        )
    causes = [f"values are missing in {by_column(lacking)}"] * bool(lacking)
    causes += [f"{n_weightless:,} have zero weight"] * bool(n_weightless)
    raise DataError(f"0 of {diagnose.rows(given)} are left: {', and '.join(causes)}.")


def check_summary(
    summary: Summary, roles: Roles, expressions: Mapping[str, Expression]
) -> list[Note]:
    """Refuse text that was not meant as categories, and warn of doubtful labels."""
    _check_outcome(roles.outcome, summary.factors[roles.outcome], expressions)
    for name, text in roles.nests:
        if name in summary.factors and summary.factors[name].levels is None:
            raise FormulaError(
                f"In a formula, / nests one term within another, and {name} is not "
                f"categorical. For a ratio write I({text}); to nest, write a + a:b."
            )
    notes = []
    for key, seen in summary.factors.items():
        if seen.levels is None or seen.counts is None:
            continue
        if key in expressions and not seen.marked:
            name = _column(expressions[key])
            if seen.kind == "text":
                diagnose.check_text(name, seen.levels, seen.counts)
            if seen.order is not None:
                control = key not in factors_of(roles.treatments, roles.instruments)
                refuse = not control or len(seen.levels) > 15
                notes += diagnose.check_value_labels(name, seen.order, refuse)
            if len(seen.levels) > max(0.9 * summary.nobs, 15):
                raise DataError(
                    f"{name} has {len(seen.levels):,} different labels in "
                    f"{diagnose.rows(summary.nobs)}, such as "
                    f"{diagnose.show(seen.levels[0])}, so it looks like an identifier. "
                    f"Leave it out, as in nuisance(... - {diagnose.quoted(name)})."
                )
        notes += diagnose.label_notes(key, seen.levels)
    return notes + _uncontrolled(summary, roles, expressions)


def _column(expression: Expression) -> Any:
    return (
        expression.variables[0] if len(expression.variables) == 1 else expression.name
    )


def _check_outcome(
    name: str, seen: Seen, expressions: Mapping[str, Expression]
) -> None:
    if seen.width != 1:
        raise DataError(
            f"There must be one outcome, and {name} has {seen.width} columns."
        )
    if seen.kind == "boolean" or (seen.kind == "number" and not seen.marked):
        return
    allowed = f"The outcome must be numbers or booleans, and {name} holds"
    if seen.levels is None or seen.counts is None:
        raise DataError(
            f"{allowed} dates or durations. Convert it, as with (x - x.min()).dt.days."
        )
    column = _column(expressions[name])
    if seen.kind == "text":
        diagnose.check_text(column, seen.levels, seen.counts, labels_allowed=False)
    if seen.order is not None:
        diagnose.check_value_labels(column, seen.order, refuse=True)
    last = diagnose.show(max(seen.levels, key=str))
    raise DataError(
        f"{allowed} the {'text' if seen.kind == 'text' else 'categories'} "
        f"{diagnose.some(seen.levels)}. Convert it, or model one label as in "
        f"I({diagnose.quoted(column)} == {last})."
    )


def _uncontrolled(
    summary: Summary, roles: Roles, expressions: Mapping[str, Expression]
) -> list[Note]:
    """Warn of treat(price:C(brand)) where nothing allows for the brands' levels."""
    modifiers = set(factors_of(roles.modifiers))
    own = [tuple(f for f in term if f not in modifiers) for term in roles.treatments]
    crossed = [term for term in own if len(term) > 1]
    if not crossed:
        return []
    alone = [term for term in roles.treatments if len(term) == 1]
    present = factors_of(roles.controls, roles.absorbed, alone)
    covered = {column for name in present for column in expressions[name].variables}
    notes = []
    for term in crossed:
        groups = [name for name in term if summary.factors[name].levels is not None]
        for name in groups if len(groups) < len(term) else ():
            if covered.isdisjoint(expressions[name].variables):
                rest = ":".join(other for other in term if other != name)
                text = (
                    f"{name} multiplies a treatment but is not a control, so "
                    "differences between its levels are put down to the treatment. "
                    f"For an effect that varies, write treat({rest}):{name}."
                )
                notes.append(Note(text, warning=True))
    return notes


def row_notes(rows: Rows) -> list[Note]:
    """Say which rows were dropped, and warn of doubtful cluster labels."""
    notes = dropped_notes(
        len(rows.table), rows.n_missing, rows.missing, rows.n_weightless
    )
    for cluster in rows.clusters:
        notes += diagnose.label_notes(cluster.name, cluster.levels)
    return notes


def dropped_notes(
    nobs: int, n_missing: int, lacking: Mapping[Any, int], n_weightless: int
) -> list[Note]:
    """Count the rows dropped, and warn if most were."""
    notes = []
    if n_missing:
        most = n_missing > nobs
        share = f", {n_missing / (n_missing + nobs):.0%} of all," * most
        text = (
            f"Dropped {diagnose.rows(n_missing)}{share} with missing values in "
            f"{by_column(lacking)}."
        )
        notes.append(Note(text, warning=most))
    if n_weightless:
        notes.append(Note(f"Dropped {diagnose.rows(n_weightless)} with zero weight."))
    return notes


def source_notes(rows: Rows) -> list[Note]:
    """Look at the columns behind the factors, which code such as x == 1 can hide."""
    notes = []
    for expression in rows.expressions.values():
        if expression.code is None or not _HANDLES_TEXT.isdisjoint(expression.words):
            continue
        for name in expression.variables:
            column = rows.table.columns[name]
            if column.kind == "category" and "'" not in expression.code:
                levels = column.values.categories
                notes += diagnose.check_value_labels(name, levels, refuse=False)
            if (
                column.kind == "text"
                and (column := column.take(rows.table.rows)).missing is None
            ):
                found = distinct(column, name)
                if expression.needs_numbers:
                    diagnose.check_text(name, found.levels, counts(found), False)
                if not expression.objects:
                    notes += diagnose.label_notes(name, found.levels)
    return notes + _number_notes(rows)


def _number_notes(rows: Rows) -> list[Note]:
    table, texts = rows.table, []
    first = slice(_FIRST) if table.rows is None else table.rows[:_FIRST]
    as_numbers = {
        name: None
        for expression in rows.expressions.values()
        if expression.elementwise and not {"C", "<"}.intersection(expression.words)
        for name in expression.variables
    }
    for name in as_numbers:
        if table.columns[name].kind != "number":
            continue
        values = table.columns[name].values[first]
        if (low := float(values.min())) in _CODES and values[values > low].min(
            initial=0
        ) > low / 10:
            texts.append(
                f"{name} has the value {low:g}, far below all its others. If that is "
                "a code for missing, replace it by NaN or read it with na_values=."
            )
        if _has_thousands_dots(values):
            texts.append(
                f"{name} mixes whole numbers in the hundreds with small ones that have "
                "three decimals. If 1.234 was written for 1234, read the file with "
                'thousands="." and decimal=",".'
            )
    return [Note(text, warning=True) for text in texts]


def _has_thousands_dots(values: Floats) -> bool:
    if (
        values.dtype != float
        or not len(values)
        or round(first := float(values[0]), 3) != first
    ):
        return False
    values = np.abs(values[np.isfinite(values)])
    whole = values % 1 == 0
    if min(whole.sum(), (~whole).sum()) < 3 or values.max() >= 1000:
        return False
    large, small = values[whole], values[~whole]
    return bool(
        (small.round(3) == small).all()
        and (small.round(2) != small).mean() > 0.5
        and small.min() > 1
        and np.median(large) > max(100, 20 * np.median(small))
    )


def total_notes(rows: Rows, outcome: str, frame: Any = None) -> list[Note]:
    """Warn of a spreadsheet's row of totals, which would dominate the fit."""
    table, name = rows.table, rows.expressions[outcome].variables[0]
    column = table.column(name)
    if column.kind != "number" or column.missing is not None:
        return []
    values = column.values.astype(float, copy=False)
    if np.count_nonzero(values) < 10:
        return []
    top = int(np.abs(values).argmax())
    with np.errstate(all="ignore"):
        # A total also counts the rows that are not kept. Subtotals add it once more.
        times = np.nansum(table.columns[name].values, dtype=float) / values[top]
    if not min(abs(times - 2), abs(times - 3)) <= 1e-5:
        return []
    text = (
        f"The row labelled {diagnose.show(table.labels[top])} looks like a row of "
        f"totals: its {name} is the sum of the others. If so, drop it and any like it."
    )
    return [Note(text, warning=True)]
