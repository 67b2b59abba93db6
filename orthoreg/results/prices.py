"""From the arguments of ``optimize`` to its plan."""

from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg._typing import Floats
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula.roles import factors_of
from orthoreg.inference.effects import Effects
from orthoreg.notes import Note, listing
from orthoreg.results import scenarios, support
from orthoreg.results.demand import Demand
from orthoreg.results.fit import Detail, Fit
from orthoreg.results.mean import Mean, PartiallyLinearMean
from orthoreg.results.new_rows import costs, frame_of, numbers_in
from orthoreg.results.price_plan import PricePlan
from orthoreg.results.shrink import shrink

_DOUBT = 0.15  # the error of the optimism, as a share of it


def optimize(
    mean: Mean,
    detail: Detail | None,
    rows: Any,
    price: Any,
    cost: Any,
    bounds: Any,
    levels: bool | None,
    alpha: float,
) -> PricePlan:
    """Give the plan of ``optimize``."""
    _check(mean, price, bounds)
    fit, frame, encoder = mean.fit, frame_of(rows), mean.encoder
    present, unit_costs = numbers_in(frame, price, "price"), costs(frame, cost)
    if (present <= 0).any():
        raise DataError(f"Bounds are multiples of {price}, so it must be above 0.")
    options = {"price": price, "cost": cost, "levels": levels}
    start = scenarios.compare(mean, detail, frame, frame, **options)
    counted = np.flatnonzero(start.members.sum(axis=0))
    design, settings = start.rows.take(counted), start.scenario.settings
    (effects, kept, notes), at = _shrunk(fit), design.positions
    demand = Demand(
        fit,
        effects,
        frame[list(encoder.reads(encoder.roles.treatments))].iloc[at],
        price,
        unit_costs[at],
        encoder.treatment_matrix(design),
        settings.index[0, counted],
        start.scenario.link,
    )
    allowed = np.outer(list(bounds), present[at])
    ends = _ends(demand, design, settings.gradients[0][counted], present[at], allowed)
    best = demand.best(np.clip(present[at], *ends), ends)

    after, prices = frame.copy(deep=False), present.copy()
    prices[at] = best
    after[price] = prices
    plan = scenarios.compare(mean, detail, frame, after, **options)
    totals, term = plan.table(alpha), encoder.level_term
    some, optimism = demand.optimism(kept, ends)
    counts = np.bincount(plan.rows.positions, plan.members.sum(axis=0), len(frame))
    optimism *= counts[at[some]] / abs(totals.loc["profit", "before"])
    by_effect = np.bincount(term.codes(design)[some] if term else 0 * some, optimism)

    table = pd.DataFrame({"present": present, "price": prices, "cost": unit_costs})
    table["elasticity"] = pd.Series(demand.elasticity(best, ends), at)
    limits = pd.Series(_limits(best, ends, allowed), at)
    table["limit"] = limits.reindex(table.index, fill_value="kept")
    highest = table["limit"].isin(["upper bound", "highest seen"])
    table["inelastic"] = highest & (table["elasticity"] >= -1)
    labels = np.array(frame.index.to_flat_index(), dtype=object)
    if term:
        labels[at] = support.labels(encoder, design)
    if outside := np.count_nonzero(best != np.clip(best, *allowed)):
        text = (
            f"{outside:,} rows keep a price outside the bounds, as the data cannot "
            "speak for any within them. Bounds are multiples of the present price."
        )
        notes.append(Note(text, warning=True))
    notes += [note for note in plan.notes if note.kind != "unmoved"]
    return PricePlan(
        table.set_axis(frame.index),
        _less_optimism(totals.loc["profit"], by_effect, kept, alpha),
        totals,
        labels,
        (price, fit.names.outcome),
        bounds,
        alpha,
        (*notes, *(note for note in fit.notes if note.warning)),
    )


def _check(mean: Mean, price: Any, bounds: Any) -> None:
    encoder, roles = mean.encoder, mean.encoder.roles
    if not isinstance(mean, PartiallyLinearMean) or not encoder.formula:
        raise OrthoregError(
            "optimize() needs a formula for plr in which the price is an amount, as in "
            "treat(np.log(price)). For arms, use heterogeneity().policy()."
        )
    numeric = [
        x for x in factors_of(roles.treatments) if hasattr(encoder.codings[x], "time")
    ]
    read = encoder.reads((x,) for x in numeric)
    if pd.api.types.is_list_like(price) or price not in read:
        raise OrthoregError(
            "price must name a column of numbers that treat() reads, and it reads "
            f"{listing(read) or 'none'}. If that holds logs, fit treat(np.log(price))."
        )
    held = encoder.reads(roles.controls, roles.absorbed)
    if price in held or any(encoder.expressions[x].lagged for x in numeric):
        raise OrthoregError(
            f"optimize() prices each row on its own, so {price} can be neither a "
            "control nor beside a lag in treat(). Compare plans with scenario()."
        )
    pair = list(bounds) if pd.api.types.is_list_like(bounds) else []
    numbers = len(pair) == 2 and all(isinstance(x, Real) for x in pair)
    if not (numbers and 0 < pair[0] <= pair[1] < np.inf):
        raise OrthoregError(
            "bounds must be two rising multiples of the present price, above 0 and "
            f"finite, such as (0.8, 1.2), not {bounds!r}."
        )


def _shrunk(fit: Fit) -> tuple[Effects, Floats, list[Note]]:
    """Give the effects to choose by, and the share of its noise that each has."""
    if fit.encoder and fit.encoder.level_term:
        with suppress(OrthoregError):  # the levels are too few
            params, _, kept = shrink(fit)
            # Their mean and their spread follow the noise too, as two more effects.
            kept += (1 - kept) * 2 / max(np.count_nonzero(kept < 1), 2)
            note = Note("The prices were chosen by the shrunk effects; see shrink().")
            return replace(fit.effects, params=params), kept, [note]
    return fit.effects, np.ones(len(fit.params)), []


def _ends(
    demand: Demand, design: Design, residuals: Any, present: Floats, allowed: Floats
) -> Floats:
    """Narrow the `allowed` ends to those that the data can speak for.

    Both are the present price if there are none, or if the row's effect is not known.
    """
    seen = support.seen(demand.fit, design, demand.price)
    ends = np.array([np.maximum(allowed[0], seen[0]), np.minimum(allowed[1], seen[1])])
    ends = np.where(ends[0] <= ends[1], ends, present)
    # The bounds may leave the present price out, so its own range comes first.
    wider = np.array([np.minimum(ends[0], present), np.maximum(ends[1], present)])
    usual = demand.usual(residuals, present, wider)
    ends = np.array([np.maximum(ends[0], usual[0]), np.minimum(ends[1], usual[1])])
    ends = np.where(ends[0] <= ends[1], ends, present)
    known = [~np.isnan(demand.fit.effects.variances_of(demand.at(x)[1])) for x in ends]
    return np.where(np.all(known, axis=0), ends, present)


def _limits(best: Floats, ends: Floats, allowed: Floats) -> Any:
    """Name what stopped each price."""
    stops = {
        "upper bound": best == allowed[1],
        "lower bound": best == allowed[0],
        "kept": ends[0] == ends[1],
        "highest seen": best == ends[1],
        "lowest seen": best == ends[0],
    }
    return np.select(list(stops.values()), list(stops), "none")


def _less_optimism(
    total: pd.Series, optimism: Floats, kept: Floats, alpha: float
) -> pd.Series:
    """Correct a scenario's change. Each effect's `optimism` is also its own error."""
    change, lower, upper = total[names := ["change", "ci_lower", "ci_upper"]]
    # Where little is kept, that share is mostly chance, and so is the optimism.
    doubt = np.hypot(_DOUBT, (1 / kept.mean() - 1) / np.sqrt(len(kept)))
    error = np.hypot(np.linalg.norm(optimism), doubt * optimism.sum())
    halves = np.hypot(
        [change - lower, upper - change], stats.norm.isf(alpha / 2) * error
    )
    change -= optimism.sum()
    return pd.Series(change + np.r_[0, -halves[0], halves[1]], names, name="profit")
