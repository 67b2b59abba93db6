"""Repeated cross sections: other people in each unit and period.

The units and periods make a panel of means, which decides the cohorts, the comparisons
and the clusters. Only the score reads the people; see `cross_sections`.
"""

from dataclasses import replace

import numpy as np

from orthoreg._typing import Ints
from orthoreg.design import ControlTerm, Design
from orthoreg.errors import DataError
from orthoreg.formula.diagnose import show
from orthoreg.formula.panel import repeats_error
from orthoreg.models.did.cohorts import ROWS, Cohorts
from orthoreg.notes import Note


def as_panel(rows: Design) -> Design:
    """Give a row per unit and period. Of a survey, that is their mean."""
    unit, time = rows.panel
    cells = unit.codes.astype(np.int64) * len(time.levels) + time.codes
    _, first, cell, sizes = np.unique(cells, True, True, True)
    if len(first) == rows.nobs:
        return rows

    def differ(values: np.ndarray) -> np.ndarray:
        return values != values[first][cell]

    if np.mean(sizes > 1) <= 0.5 or not differ(rows.outcome).any():
        why = "only some periods repeat, and in repeated cross sections most do"
        if not differ(rows.outcome).any():
            why = f"they are copies, with the same {rows.names.outcome}"
        raise repeats_error(unit, time, f" These are no survey's rows: {why}.")
    if (mixed := differ(rows.treatment[:, 0])).any():
        at = [show(x.levels[x.codes[mixed.argmax()]]) for x in rows.panel]
        raise DataError(
            "In repeated cross sections, all the rows of a unit and period share their "
            f"treatment, and {rows.names.treatments[0]} differs where {unit.name} is "
            f"{at[0]} and {time.name} is {at[1]}. Use finer periods, or finer units, "
            f'as in panel=("{unit.name}:eligible", "{time.name}") with '
            f'cluster="{unit.name}".'
        )
    for way in (way for way in rows.clusters if differ(way.codes).any()):
        raise DataError(
            f"The treatment is set for each {unit.name}, whose rows share shocks, "
            f"so errors that are clustered by {way.name} would be too small. Leave out "
            "cluster=, or name something coarser."
        )
    weight = np.bincount(cell, rows.row_weights)
    means = np.bincount(cell, rows.row_weights * rows.outcome) / weight
    shared = [x for x in rows.names.control_terms if _is_shared(rows, x, first[cell])]
    panel, codes = rows.take(first).with_terms(shared), unit.codes[first]
    text = (
        f"The rows are taken as repeated cross sections, with a median of "
        f"{np.median(sizes):,.0f} to each {unit.name} and {time.name}."
    )
    return replace(
        panel,
        targets=np.array([means, panel.treatment[:, 0]]).T,
        weights=np.bincount(codes, weight)[codes] / np.bincount(codes)[codes],
        frequencies=None,
        columns={ROWS: np.bincount(cell, rows.counts)},
        notes=(*rows.notes, Note(text)),
    )


def _is_shared(rows: Design, term: ControlTerm, first: Ints) -> bool:
    """Tell whether a control is the same for all of a unit and period."""
    columns = (
        rows.control_columns(np.array([j])) for j in range(term.start, term.stop)
    )
    return all((x == x[first]).all() for x in columns)


def people(rows: Design, panel: Design, cohorts: Cohorts) -> Design:
    """Give the rows of the `cohorts`, which were made from this `panel` of them."""
    factors = [
        replace(own, codes=own.levels.get_indexer(given.levels)[given.codes])
        for own, given in zip(cohorts.rows.panel, rows.panel, strict=True)
    ]
    rows = replace(rows, panel=tuple(factors))
    if not (kept := (factors[0].codes >= 0) & (factors[1].codes >= 0)).all():
        rows = rows.take(np.flatnonzero(kept))
    # Such as the unit's own label, which became a cluster.
    gone = {x.name for x in panel.names.control_terms}
    gone -= {x.name for x in cohorts.rows.names.control_terms}
    terms = [x for x in rows.names.control_terms if x.name not in gone]
    return rows.with_terms(terms) if gone else rows
