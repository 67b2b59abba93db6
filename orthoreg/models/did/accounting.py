"""Where the rows and the units go that no comparison uses."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.crossfit.dataset import MemorySource
from orthoreg.design import Factor
from orthoreg.formula.arrays import subset_rows
from orthoreg.formula.columns import CleanFrame
from orthoreg.formula.rows import frequencies
from orthoreg.models.did.cohorts import LeftOut
from orthoreg.models.did.comparisons import Cells
from orthoreg.results.sections import Section


def unusable(source: MemorySource, subset: Any, survey: bool) -> tuple[LeftOut, ...]:
    """Count the rows that the design dropped, and the units that have no others."""
    rows, data, encoder = source.design, source.data, source.encoder
    if rows.nobs == rows.n_given or data is None or (panel := encoder.panel) is None:
        return ()
    counted = encoder.freq_weights if encoder.freq_weights in data else None
    bare = replace(encoder, clusters=(), weights=None, freq_weights=counted)
    table = replace(bare.read(data), rows=subset_rows(subset, data.index))
    known = table.without(table.any_gaps((*panel.unit, panel.time)))

    def counts(some: CleanFrame) -> Floats:
        return np.ones(len(some)) if counted is None else frequencies(some, counted)

    def units(unit: Factor, each: Floats) -> float:
        copies = pd.Series(each).groupby(unit.codes).max()
        return len(copies) if survey else copies.sum()

    kept = rows.counts if counted else np.ones(rows.nobs)
    lost = int(counts(table).sum() - kept.sum())
    gone = units(panel.factors(known)[0], counts(known)) - units(rows.panel[0], kept)
    reason = "missing values"
    if len(table) - rows.nobs > rows.n_missing:
        reason = "missing values, or no weight" if rows.n_missing else "no weight"
    text = f"Rows with {reason} were dropped ({lost:,})."
    return (LeftOut(text, reason, lost, int(gone)),) if lost else ()


def left_out(cells: Cells) -> Section | None:
    """Tabulate the reasons. A unit counts if none of its rows is used."""
    cohorts = cells.cohorts
    used, unmatched = np.zeros((2, *cohorts.at.shape), dtype=bool)
    for one in cells.comparisons:
        periods = np.r_[one.base, one.periods]
        used[np.ix_(periods, np.r_[one.treated, cells.untreated(one)])] = True
        unmatched[np.ix_(periods, one.unmatched)] = True
    treated = np.arange(len(used))[:, None] >= cohorts.adopts
    reasons = {
        "a gap hides the date of adoption": cohorts.ever & ~cohorts.dated,
        "no row in the base period": cells.lack_base,
        "no untreated unit in the group": unmatched,
        "treated, with too few untreated units": treated,
        "in no pair of periods that is compared": cohorts.seen,
    }
    rows, units = cohorts.seen & ~used, ~used.any(axis=0)
    counts = [(x.reason, x.rows, x.units) for x in cohorts.left_out if x.reason]
    for reason, marked in reasons.items():
        whole = units & (rows & marked).any(axis=0)
        counts.append((reason, cohorts.count(rows & marked), cohorts.count(whole)))
        rows, units = rows & ~marked, units & ~whole
    table = pd.DataFrame(counts, columns=["reason", "rows", "units"])
    table = table.groupby("reason", sort=False).sum().rename_axis(None)
    if (table := table[table["rows"] > 0]).empty:
        return None
    kept = cohorts.count(used), cohorts.count(used.any(axis=0))
    table = table.rename(index="Left out: {}".format)
    table.loc["Compared"], table.loc["In all"] = kept, table.sum() + np.array(kept)
    return Section(table, "Rows and units")
