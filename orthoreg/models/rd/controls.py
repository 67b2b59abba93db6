"""Controls that must not be adjusted for: the running variable, and those that jump."""

from dataclasses import replace

import numpy as np
from scipy import stats

from orthoreg._typing import Floats
from orthoreg.design import Design
from orthoreg.errors import IdentificationError
from orthoreg.inference.covariance import sum_by
from orthoreg.learners.base import in_subsample
from orthoreg.notes import Note, listing

_ROWS = 2000  # on which a control is compared with the running variable
_LEVEL = 0.001  # of the test that no control jumps
_SLIGHT = 0.1  # standard deviations, as may be left of a control's own curve


def without_running(rows: Design, x: Floats, running: str, written: set[str]) -> Design:
    """Refuse controls that restate the running variable, or take them from ``...``."""
    at = np.flatnonzero(in_subsample(np.arange(len(x)), _ROWS / len(x)))
    order, found = stats.rankdata(x[at]), []
    for term in rows.names.control_terms:
        own = rows.control_columns(np.array([term.start]), rows=at)[:, 0]
        ranks = (stats.rankdata(sign * own) for sign in (1, -1))
        if running in term.variables or any((r == order).all() for r in ranks):
            if term.name in written:
                raise IdentificationError(
                    f"The control {term.name} restates {running}, the running "
                    "variable, whose own effect the local fit removes. Remove it from "
                    "nuisance()."
                )
            found.append(term)
    if not found:
        return rows
    text = (
        f"`...` left out {listing([x.name for x in found])}, which restates {running}."
    )
    rows = rows.with_terms([x for x in rows.names.control_terms if x not in found])
    return replace(rows, notes=(*rows.notes, Note(text)))


def jumping(rows: Design, x: Floats, near: Floats) -> list[Note]:
    """Warn of controls that jump, by a line on each side with the weights `near`."""
    at, count = np.flatnonzero(near), len(rows.names.controls)
    root, powers = np.sqrt(near[at]), np.vander(x[at] / np.abs(x[at]).max(), 2)
    terms = np.hstack([powers, powers * (x[at] >= 0)[:, None]])
    inverse, found = np.linalg.pinv(terms * root[:, None]) * root, []
    for j, name in enumerate(rows.names.controls):
        values = rows.control_columns(np.array([j]), rows=at)[:, 0]
        coef = inverse @ values
        left = values - terms @ coef
        parts = (inverse[-1] * left)[:, None]
        parts = sum_by(rows.clusters[0].codes[at], parts)[1] if rows.clusters else parts
        # The sandwich alone is too small for a rare label.
        variance = max(np.sum(parts**2), inverse[-1] @ inverse[-1] * np.var(left))
        bar = stats.t.isf(_LEVEL / count / 2, len(parts) / 4) * np.sqrt(variance)
        if np.ptp(values) and abs(coef[-1]) > max(bar, _SLIGHT * values.std()):
            found.append(name)
    text = (
        f"The control {listing(found, 4)} jumps at the cutoff too. Either the "
        "treatment changes it, and it must be left out; or the rows sort themselves "
        "around the cutoff, and the design does not hold."
    )
    return [Note(text, warning=True)] if found else []
