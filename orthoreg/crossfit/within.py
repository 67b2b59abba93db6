"""The design that the learners see when effects are absorbed, and the way back."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.crossfit.absorb import Absorber, make_absorber, spread
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError
from orthoreg.learners.grams import n_controls, typical
from orthoreg.notes import listing
from orthoreg.saved import record

_DENSE_BYTES = 1e9


@dataclass(frozen=True)
class Within:
    """Demeaned targets and controls. Those that the effects explain are zero."""

    design: Design  # with dense controls only
    columns: Ints  # their positions among the original controls
    absorber: Absorber
    centre: Floats  # of [controls, targets]
    effects: Floats  # (controls + targets, levels), about the centre
    total_variance: Floats  # of the targets, before absorbing


def dense_columns(design: Design, columns: Ints, out: Floats | None = None) -> Floats:
    """Copy some ascending columns of the controls into a column-major array."""
    if out is None:
        out = np.empty((design.nobs, len(columns)), order="F")
    d = design.dense.shape[1]
    plain = columns[columns < d]
    for j, column in enumerate(plain):
        out[:, j] = design.dense[:, column]
    if design.sparse is not None and len(plain) < len(columns):
        out[:, len(plain) :] = design.sparse[:, columns[len(plain) :] - d].toarray()
    return out


def demean(design: Design) -> Within:
    """Remove the absorbed effects from the targets and the other controls."""
    names, keep = design.names, np.ones(n_controls(design), dtype=bool)
    for term in names.control_terms:
        if term.name in names.absorbed and term.name in design.absorbable:
            keep[term.start : term.stop] = False
    columns = np.flatnonzero(keep)
    p, t = len(columns), design.targets.shape[1]
    scattered = int(keep[design.dense.shape[1] :].sum())
    if 8 * scattered * design.nobs > _DENSE_BYTES:
        raise DataError(
            f"Absorbing {listing(names.absorbed)} would turn {scattered:,} sparse "
            f"controls into {8e-9 * scattered * design.nobs:.1f} GB of dense ones. "
            "Move the categorical controls to absorb() too, or use fewer."
        )
    z = np.empty((design.nobs, p + t), order="F")
    dense_columns(design, columns, z[:, :p])
    z[:, p:] = design.targets
    centre = typical(z)
    z -= centre
    absorber = make_absorber(design.absorbed, design.weights)
    effects, before = absorber.remove(z)
    for j, column in enumerate(z.T):
        left = np.average(column**2, weights=design.weights)
        # Standardising would blow rounding noise up into a control.
        if left <= 1e-14 * before[j] + (1e-15 * centre[j]) ** 2:
            column[:] = 0.0
    kept = tuple(names.controls[j] for j in columns)
    inner = replace(
        design,
        names=replace(names, controls=kept, control_terms=()),
        targets=z[:, p:],
        dense=z[:, :p],
        sparse=None,
    )
    varied = before > (1e-15 * centre) ** 2
    return Within(inner, columns, absorber, centre, effects, (before * varied)[p:])


@record("absorbed_effects")
@dataclass(frozen=True)
class Effects:
    """Fitted effects of some columns, for new rows."""

    names: tuple[str, ...]
    seen: Bools  # (levels,)
    values: Floats  # (columns, levels)

    def of(self, design: Design) -> Floats:
        """Give each row's effects, shape (n, columns)."""
        known: dict[str, Factor] = {
            factor.name: factor for factor in (*design.categories, *design.absorbed)
        }
        factors, start = [known[name] for name in self.names], 0
        for factor in factors:
            lost = (factor.codes < 0) | ~self.seen[start + factor.codes]
            if lost.any():
                codes = np.unique(factor.codes[lost])
                levels: Any = [factor.levels[c] if c >= 0 else "new" for c in codes]
                raise DataError(
                    f"{int(lost.sum()):,} rows have a level of {factor.name} with no "
                    f"fitted effect ({listing(levels)}): it was absent from the fit, "
                    "or dropped as a singleton. Leave those rows out."
                )
            start += len(factor.levels)
        return spread(factors, self.values).T
