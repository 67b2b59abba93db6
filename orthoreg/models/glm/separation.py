"""Separation: rows whose outcome a term predicts perfectly, at an end of its range.

The term's coefficient is then infinite (Correia, Guimarães and Zylkin 2021). That does
no harm for a level or a control, whose rows merely say nothing of the effects.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from statsmodels.genmod.families import Binomial, Family, Gaussian

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.blocks import add_each
from orthoreg.crossfit.dataset import Dataset
from orthoreg.crossfit.engine import CrossFit
from orthoreg.crossfit.groups import is_crossing
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError, IdentificationError
from orthoreg.linalg import inverse
from orthoreg.models.glm.irls import (
    RESIDUAL,
    WEIGHT,
    IndexFit,
    U,
    weights,
)
from orthoreg.notes import Note, listing

_BY_CHANCE = 12.0  # more events than this do not fail to occur by chance
_FEW_EVENTS = 10
_REMEDY = (
    "Merge a level that has one outcome with another, leave its rows out with "
    "subset=, or remove a term that is computed from the outcome."
)


def _inside(family: Family, y: Floats) -> tuple[Bools, Bools]:
    """Tell which outcomes are above the lower end of the range, and below the upper."""
    every = np.ones(len(y), dtype=bool)
    above = every if isinstance(family, Gaussian) else y > 0
    return above, y < 1 if isinstance(family, Binomial) else every


def _constant_levels(
    data: Dataset, family: Family, factors: Callable[[Design], list[Factor]]
) -> list[Ints]:
    """Count the rows of each level whose outcomes are all 0 or all 1; 0 for others."""

    def counts(block: Design) -> list[Floats]:
        sides = _inside(family, block.outcome)
        return [
            np.array([np.bincount(f.codes, side, len(f.levels)) for side in sides])
            for f in factors(block)
        ]

    found = data.blocks.reduce(counts, add_each)
    return [(n.max(axis=0) * ~n.all(axis=0)).astype(int) for n in found]


def _effects(block: Design) -> list[Factor]:
    return [factor for factor in block.absorbed if factor.slope is None]


def _varies(constant: list[Ints], block: Design) -> Bools:
    pairs = zip(constant, _effects(block), strict=True)
    return ~np.any([counts[factor.codes] for counts, factor in pairs], axis=0)


def without_constant_levels(data: Dataset, family: Family) -> Dataset:
    """Drop absorbed levels whose outcomes are all 0, or all 1, until none is left."""
    given, factors = data, _effects(data.template)
    lost: list[list[object]] = [[] for _ in factors]
    while any(map(np.any, constant := _constant_levels(data, family, _effects))):
        for levels, factor, counts in zip(lost, factors, constant, strict=True):
            levels += list(factor.levels[counts > 0])
        data = data.where(partial(_varies, constant))
    if data is given:
        return data
    always = "always 0" + " or always 1" * isinstance(family, Binomial)
    where = f"{data.names.outcome} is {always} in " + " and ".join(
        f"{len(x):,} level{'s' * (len(x) > 1)} of {factor.name}"
        + ("" if is_crossing(factor) else f" ({listing(x, 4)})")
        for x, factor in zip(lost, factors, strict=True)
        if x
    )
    if not data.nobs:
        raise DataError(f"{where}, which leaves no rows. Absorb coarser effects.")
    low, high = _widest(data, lambda block: _range(block.treatment))
    if (flat := -low == high).any():
        raise IdentificationError(
            f"{where}. Without those separated rows, "
            f"{listing(np.array(data.names.treatments)[flat])} is constant, and its "
            "effect cannot be estimated. Leave those levels out with subset=."
        )
    text = (
        f"{where}. Their {given.nobs - data.nobs:,} rows are separated: they say "
        "nothing of the effects, and were dropped."
    )
    return data.noting(Note(text))


def _widest(data: Dataset, ranges: Callable[[Design], Floats]) -> Floats:
    return data.blocks.reduce(ranges, lambda a, b: np.maximum(a, b))


def _range(columns: Floats, rows: Bools | bool = True) -> Floats:
    """Give each column's −min and max over some rows."""
    low = [-x.min(where=rows, initial=np.inf) for x in columns.T]
    return np.array([low, [x.max(where=rows, initial=-np.inf) for x in columns.T]])


def check_columns(data: Dataset, family: Family) -> tuple[Note, ...]:
    """Refuse a treatment that separates by itself, and name such controls.

    A column does so if all the outcomes above 0 lie on one side of some value of it,
    and all those below the upper end on the other.
    """
    names, k = data.names, len(data.names.treatments)

    def ranges(block: Design) -> Floats:
        found = []
        for side in _inside(family, block.outcome):
            rows = True if side.all() else side
            parts = [_range(block.treatment, rows), _range(block.dense, rows)]
            if block.sparse is not None:
                kept = block.sparse[side]
                ends = np.full((2, kept.shape[1]), -np.inf)
                if side.any():
                    ends[:] = [
                        (s * kept).max(axis=0).toarray().ravel() for s in (-1, 1)
                    ]
                parts.append(ends)
            found.append(np.hstack(parts))
        return np.array(found)

    above, below = _widest(data, ranges)
    # Either the first kind's least value is the second kind's largest, or the reverse.
    apart = (above + below[::-1] <= 0).any(axis=0)
    apart &= np.maximum(above, below).sum(axis=0) > 0
    if apart[:k].any():
        raise IdentificationError(
            f"The treatment {listing(np.array(names.treatments)[apart[:k]])} separates "
            f"the outcome: it predicts {names.outcome} perfectly in some rows, so its "
            f"effect is infinite. {_REMEDY}"
        )
    columns = np.flatnonzero(apart[k:])
    low, high = np.minimum(above, below)[:, k + columns] * [[-1], [1]]

    def beyond(block: Design) -> Ints:
        each = (block.control_columns(j) for j in columns[:, None])
        ends = zip(each, low, high, strict=True)
        return np.array([np.sum((x < a) | (x > b)) for x, a, b in ends])

    controls = [names.controls[j] for j in columns]
    rows = dict(zip(controls, data.blocks.reduce(beyond), strict=True))
    # A reference level has no column of its own.
    counts = _constant_levels(data, family, lambda block: block.labels)
    for factor, n in zip(data.template.labels, counts, strict=True):
        if len(constant := np.flatnonzero(n)):
            term = next(t for t in names.control_terms if t.name == factor.name)
            own = set(names.controls[term.start : term.stop])
            rows = {name: x for name, x in rows.items() if name not in own}
            rows |= {f"{term.name}[{factor.levels[j]}]": n[j] for j in constant}
    return _about_controls(data, family, rows)


def _about_controls(
    data: Dataset, family: Family, rows: dict[str, int]
) -> tuple[Note, ...]:
    """Name the controls that predict so many `rows` perfectly."""
    if not rows:
        return ()
    controls, outcome = sorted(rows, key=lambda x: -rows[x]), data.names.outcome
    if (most := rows[controls[0]]) == data.nobs:
        raise DataError(
            f"The control {controls[0]} separates the outcome: it predicts {outcome} "
            "perfectly in every row. Remove it from nuisance()."
        )
    text = (
        f"The control {listing(controls, 4)} separates the outcome: it predicts "
        f"{outcome} perfectly in {'up to ' * (len(rows) > 1)}{most:,} rows, which say "
        "nothing of the effects."
    )
    # A rare level may well have no events.
    suspect = bool(most * events(data, family) / data.nobs > _BY_CHANCE)
    remedy = " If it is computed from the outcome, the estimate is wrong: remove it."
    return (Note(text + remedy * suspect, warning=suspect),)


def events(data: Dataset, family: Family) -> float:
    """Count the rows with the rarer kind of outcome."""

    def counts(block: Design) -> Floats:
        sides = np.array(_inside(family, block.outcome))
        return sides @ block.counts

    return data.blocks.reduce(counts).min()


def few_events(fit: CrossFit, family: Family) -> tuple[Note, ...]:
    """Warn if the rarer outcome is too rare for the sandwich, or for no penalty."""
    data, count = fit.data, events(fit.data, family)
    text, p = (
        f"{data.names.outcome} has only {count:,.0f} events",
        len(data.names.controls),
    )
    unpenalised = fit.learners["outcome"].traits.unpenalised and fit.split.layout.k > 1
    if count < min(_FEW_EVENTS, data.nobs):
        text += (
            ", so the estimate is unreliable and its interval may be far too narrow."
        )
    elif unpenalised and count < 3 * p:
        text += f' for {p:,} controls, so "ols" overfits. Use learner="lasso".'
    else:
        return ()
    return (Note(text, warning=True),)


def dispersion(state: IndexFit) -> float:
    """Give the ratio of the scores' variance to the information, over all rows."""

    def sums(block: Design) -> Floats:
        squares = (weights(block) * block.columns[RESIDUAL]) ** 2
        return np.array([np.sum(squares / block.counts), weights(block).sum()])

    return float(np.divide(*state.blocks.reduce(sums)))


def check_fit(state: IndexFit) -> tuple[Note, ...]:
    """Look for separation by a treatment together with other terms.

    The working weights then vanish in the rows that would measure its effect, and the
    information with them, while the sandwich can stay small.
    """
    family, bounds, names = state.family, state.bounds, state.fit.data.names
    usual = family.weights(np.array([bounds.average]))[0]

    # In rows that a control separates, the treatment's weighted fit can be anything.
    width = _widest(state.fit.data, lambda block: _range(block.treatment)).sum(axis=0)

    def grams(block: Design) -> Floats:
        u = np.clip(block.columns[U], -width, width)
        return np.array([u.T * weights(block) @ u, usual * u.T * block.row_weights @ u])

    information, flat = state.blocks.reduce(grams)
    # Each direction's information, as a share of what equal weights would give it.
    variance = inverse(information + 1e-12 * flat, 1e-15)[0]
    share = np.diag(inverse(flat, 1e-15)[0]) / np.diag(variance)
    if share.min() > 0.02:
        return ()

    def spread(block: Design) -> Floats:
        u = np.clip(block.columns[U], -width, width)
        each = (u @ variance * u).sum(axis=1) / bounds.unit**2
        above, below = _inside(family, block.outcome)
        faint = ~(above & below) & (block.columns[WEIGHT] < usual)
        return np.array([each @ each, each @ faint, each.sum()])

    squares, at_ends, total = state.blocks.reduce(spread)
    if at_ends < 0.95 * total:  # small amounts have little weight, too
        return ()
    who = (
        f"{listing(np.array(names.treatments)[share <= min(100 * share.min(), 0.02)])}"
        f" and the other terms together predict {names.outcome}"
    )
    if share.min() < 1e-6:
        raise IdentificationError(
            f"The outcome is separated: {who} perfectly in some rows, so the effect is "
            f"infinite. {_REMEDY}"
        )
    # Either θ′u is very uncertain in the rows that carry the effect, or all the rows
    # are predicted.
    left, given = state.blocks.reduce(
        lambda block: np.array([weights(block).sum(), usual * block.row_weights.sum()])
    )
    if dispersion(state) * squares / total < 2 and left > 0.05 * given:
        return ()
    text = (
        f"The outcome is nearly separated: {who} almost perfectly in some rows, so the "
        f"estimate and its interval are unreliable. {_REMEDY}"
    )
    return (Note(text, warning=True),)
