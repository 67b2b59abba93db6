"""Where the rows and the units go that no comparison uses."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg.crossfit.dataset import MemorySource
from orthoreg.formula.arrays import subset_rows
from orthoreg.models.did.cohorts import LeftOut
from orthoreg.models.did.comparisons import Cells
from orthoreg.results.sections import Section


def missing_values(source: MemorySource, subset: Any) -> tuple[LeftOut, ...]:
    """Count the rows with missing values, and the units that have no others."""
    rows, data, panel = source.design, source.data, source.encoder.panel
    if not rows.n_missing or data is None or panel is None:
        return ()
    bare = replace(source.encoder, clusters=(), weights=None, freq_weights=None)
    table = replace(bare.read(data), rows=subset_rows(subset, data.index))
    table = table.without(table.any_gaps((*panel.unit, panel.time)))
    given, kept = (
        len(np.unique(x[0].codes)) for x in (panel.factors(table), rows.panel)
    )
    text = f"Rows with missing values were dropped ({rows.n_missing:,})."
    return (LeftOut(text, "missing values", rows.n_missing, given - kept),)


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
