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
from orthoreg.notes import Note, listing

_ALIKE = 0.1  # times as often, at which a period's rows are copies
_SHARED = 0.001  # of a control's variance that lies within the units' periods


def as_panel(rows: Design) -> Design:
    """Give a row per unit and period. Of a survey, that is their mean."""
    unit, time = rows.panel
    cells = unit.codes.astype(np.int64) * len(time.levels) + time.codes
    _, first, cell, sizes = np.unique(cells, True, True, True)
    if len(first) == rows.nobs:
        return rows
    lead = first[cell]  # for each row, the first of its unit and period

    def differ(values: np.ndarray) -> np.ndarray:
        return values != values[lead]

    # People differ about as often within a period as from one period to the next.
    within = differ(rows.outcome).sum() / (rows.nobs - len(first))
    copies = within <= _ALIKE * np.mean(np.diff(rows.outcome[first]) != 0)
    if copies or np.mean(sizes > 1) <= 0.5:
        why = "only some periods repeat, and in repeated cross sections most do"
        if copies:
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
    shared = [x for x in rows.names.control_terms if _is_shared(rows, x, lead)]
    panel, codes = rows.take(first).with_terms(shared), unit.codes[first]
    text = (
        f"The rows are taken as repeated cross sections, with a median of "
        f"{np.median(sizes):,.0f} to each {unit.name} and {time.name}."
    )
    if shared:
        text += f" They are taken to share {listing([term.name for term in shared])}."
    return replace(
        panel,
        targets=np.array([means, panel.treatment[:, 0]]).T,
        weights=np.bincount(codes, weight)[codes] / np.bincount(codes)[codes],
        frequencies=None,
        columns={ROWS: np.bincount(cell, rows.counts)},
        notes=(*rows.notes, Note(text)),
    )


def _is_shared(rows: Design, term: ControlTerm, first: Ints) -> bool:
    """Tell whether a control is the same, or all but, for all of a unit and period."""
    spans = (np.array([j]) for j in range(term.start, term.stop))
    columns = map(rows.control_columns, spans)
    return all(np.mean((x - x[first]) ** 2) <= _SHARED * x.var() for x in columns)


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
