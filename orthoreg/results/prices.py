"""The prices of greatest profit, and their gain less what choosing on noise adds to it.

A price that follows the error in an estimate looks better, by that estimate, than it
is. By Stein's lemma that optimism is the variance of the profit's slope in the price,
over its curvature, at an interior optimum. At a bound it is zero.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats

from orthoreg._typing import Floats
from orthoreg.design import Design
from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula.roles import factors_of
from orthoreg.inference.effects import Effects
from orthoreg.notes import Note, listing
from orthoreg.results import scenarios, support
from orthoreg.results.fit import Detail, Fit
from orthoreg.results.mean import Mean, PartiallyLinearMean
from orthoreg.results.new_rows import costs, frame_of, numbers_in
from orthoreg.results.price_plan import LIMITS, PricePlan
from orthoreg.results.shrink import shrink, slack

_GRID, _HALVINGS = 13, 9
_STEP = 1e-3  # of a price, for its derivatives


@dataclass(frozen=True)
class _Demand:
    """Each row's expected outcome as a function of its price."""

    fit: Fit
    effects: Effects  # by which prices are chosen
    rows: pd.DataFrame  # the columns that the treatments read
    price: Any
    present: Any  # the treatments' matrix
    index: Floats  # at the present prices
    link: Any

    def at(self, prices: Floats) -> tuple[Floats, Any]:
        """Give the index at these prices, and its gradient in the effects."""
        rows, encoder = self.rows.copy(deep=False), self.fit.encoder
        assert encoder is not None
        rows[self.price] = prices
        design = encoder.encode_new(rows, controls=False)
        if design.nobs < len(rows):
            raise DataError(f"treat() is undefined at some {self.price} within bounds.")
        change = encoder.treatment_matrix(design) - self.present
        return self.index + self.effects.values_of(change), change

    def units(self, prices: Floats) -> Floats:
        """Give the outcome's mean, which a straight line could take below zero."""
        with np.errstate(over="ignore"):
            return np.maximum(self.link.inverse(self.at(prices)[0]), 0.0)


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
    design = start.rows.take(counted)
    at = design.positions
    effects, kept, notes = _shrunk(fit)
    demand = _Demand(
        fit,
        effects,
        frame[list(encoder.reads(encoder.roles.treatments))].iloc[at],
        price,
        encoder.treatment_matrix(design),
        start.scenario.settings.index[0, counted],
        start.scenario.link,
    )
    was, each = present[at], unit_costs[at]
    allowed, ends = _limits(demand, design, was, bounds)
    best = _search(demand, each, was, ends)

    prices = present.copy()
    prices[at] = best
    after = frame.copy(deep=False)
    after[price] = prices
    plan = scenarios.compare(mean, detail, frame, after, **options)
    totals = plan.table(alpha)
    if not totals.loc["profit", "before"] > 0:
        raise DataError(
            f"At the present {price} the rows make no profit in all, so a gain is no "
            "share of it. Check the cost, or price only the rows that cover theirs."
        )
    counts = np.bincount(plan.rows.positions, plan.members.sum(axis=0), len(frame))[at]
    interior = (best > ends[0]) & (best < ends[1])
    elasticity, optimism = _derivatives(demand, kept, each, best, ends, interior)
    optimism *= counts / totals.loc["profit", "before"]
    term = encoder.level_term
    by_effect = np.bincount(term.codes(design), optimism) if term else optimism.sum()
    profit = _less_optimism(totals.loc["profit"], np.ravel(by_effect), alpha)

    side = 1 * (best == ends[1])
    limit = np.where(ends == allowed, [[1], [2]], [[3], [4]])[side, np.arange(len(at))]
    limit = np.where(interior, 0, np.where(ends[0] < ends[1], limit, 5))
    limit[(ends[0] == ends[1]) & (ends == allowed).all(axis=0)] = 2
    table = pd.DataFrame({"present": present, "price": prices, "cost": unit_costs})
    table["elasticity"] = pd.Series(elasticity, at)
    table["limit"] = np.take(
        LIMITS, np.bincount(at, limit - 5, len(frame)).astype(int) + 5
    )
    table["inelastic"] = (table["elasticity"] >= -1) & table.index.isin(at[side > 0])
    labels = np.array(frame.index.to_flat_index(), dtype=object)
    if term:
        labels[at] = support.labels(encoder, design)
    notes += [note for note in plan.notes if note.kind != "unmoved"]
    notes += [note for note in fit.notes if note.warning]
    return PricePlan(
        table.set_axis(frame.index),
        profit,
        totals,
        labels,
        (price, fit.names.outcome),
        bounds,
        alpha,
        tuple(notes),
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
            note = Note("The prices were chosen by the shrunk effects; see shrink().")
            kept /= 1 + slack(fit, ~np.isnan(fit.effects.std_err))
            return replace(fit.effects, params=params), kept, [note]
    return fit.effects, np.ones(len(fit.params)), []


def _limits(
    demand: _Demand, design: Design, present: Floats, bounds: Any
) -> tuple[Floats, Floats]:
    """Give the ends that the bounds allow, and those of them that the fit has seen.

    Both of the latter are the present price, if the row's effect is not known.
    """
    allowed = np.outer(list(bounds), present)
    seen = support.seen(demand.fit, design, demand.price)
    ends = np.array([np.maximum(allowed[0], seen[0]), np.minimum(allowed[1], seen[1])])
    ends = np.where(ends[0] <= ends[1], ends, present)
    effects = demand.fit.effects
    known = [~np.isnan(effects.variances_of(demand.at(x)[1])) for x in ends]
    return allowed, np.where(np.all(known, axis=0), ends, present)


def _search(demand: _Demand, cost: Floats, present: Floats, ends: Floats) -> Floats:
    """Find each row's best price on a grid, and then in ever smaller steps from it."""
    best, step = np.clip(present, *ends), np.ptp(ends, axis=0) / (_GRID - 1)
    most = (best - cost) * demand.units(best)

    def offer(prices: Floats) -> None:
        profit = (prices - cost) * demand.units(prices)
        better = profit > most
        best[better], most[better] = prices[better], profit[better]

    for prices in np.linspace(ends[0], ends[1], _GRID):
        offer(prices)
    for halving in range(1, 1 + _HALVINGS):
        for prices in best + np.outer([-1, 1], step / 2**halving):
            offer(np.clip(prices, *ends))
    return best


def _derivatives(
    demand: _Demand,
    kept: Floats,
    cost: Floats,
    best: Floats,
    ends: Floats,
    interior: Any,
) -> tuple[Floats, Floats]:
    """Give each row's elasticity at its `best` price, and its profit's optimism."""
    step = np.minimum(_STEP * best, np.ptp(ends, axis=0) / 2)
    prices = np.clip(
        np.clip(best, ends[0] + step, ends[1] - step) + np.c_[[-1, 0, 1]] * step, *ends
    )
    (low, below), (middle, _), (high, above) = map(demand.at, prices)
    units, margins = demand.link.inverse(np.array([low, middle, high])), prices - cost
    rates = margins[::2] * demand.link.inverse_deriv(np.array([low, high]))
    # The step's square cancels between the slope's variance and the curvature.
    slopes = (
        sparse.diags_array(rates[1] / 2) @ above
        - sparse.diags_array(rates[0] / 2) @ below
    )
    variances = demand.fit.effects.variances_of(
        slopes @ sparse.diags_array(np.sqrt(kept))
    )
    curvature = np.array([-1, 2, -1]) @ (margins * units)
    with np.errstate(divide="ignore", invalid="ignore"):
        elasticity = (units[2] - units[0]) / (2 * step) * prices[1] / units[1]
        return elasticity, np.where(
            interior & (curvature > 0), variances / curvature, 0.0
        )


def _less_optimism(total: pd.Series, optimism: Floats, alpha: float) -> pd.Series:
    """Correct a scenario's change. Each effect's `optimism` is also its own error."""
    change, lower, upper = total[["change", "ci_lower", "ci_upper"]]
    error = stats.norm.isf(alpha / 2) * np.hypot(
        np.linalg.norm(optimism), 0.1 * optimism.sum()
    )
    halves = np.hypot([change - lower, upper - change], error) * [-1, 1]
    change -= optimism.sum()
    return pd.Series(
        [change, *(change + halves)], ["change", "ci_lower", "ci_upper"], name="profit"
    )
