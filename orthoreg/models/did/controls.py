"""Controls that a panel cannot use as they come: with gaps, or that fix adoption."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
from patsy import EvalEnvironment

from orthoreg.crossfit.groups import is_nested
from orthoreg.design import Factor
from orthoreg.errors import IdentificationError
from orthoreg.formula import build_design
from orthoreg.formula.build import ModelNeeds, resolve
from orthoreg.formula.columns import check_frame, distinct, read_columns
from orthoreg.formula.panel import Panel
from orthoreg.formula.rows import BoundFormula
from orthoreg.models.did.cohorts import Cohorts, LeftOut, Rules
from orthoreg.models.did.regression import labels_of, without
from orthoreg.models.did.survey import as_panel
from orthoreg.notes import Note, listing

NEEDS = ModelNeeds(repeats=True)
_CHANCE = 1e-5  # that a control would group the adopters by cohort, were it unrelated


def repaired(
    formula: str, data: pd.DataFrame, env: EvalEnvironment, options: dict[str, Any]
) -> tuple[pd.DataFrame, list[Note]]:
    """Fill the gaps in units' controls, and take adoption's own dates from ``...``.

    This comes before rows are dropped, as those who never adopt may have no date.
    """
    check_frame(data)
    bound = resolve(formula, data, env, panel=options["panel"])
    roles, panel = bound.roles, cast(Panel, bound.panel)
    others = [
        *bound.reads([(roles.outcome,)], roles.treatments),
        *panel.unit,
        panel.time,
    ]
    others += option_columns(options)
    names = [x for x in bound.reads(roles.controls) if x in data and x not in others]
    if len(roles.treatments) > 1 or data.empty:
        return data, []
    columns = read_columns(data, [panel.time, *names])
    times = distinct(columns.pop(panel.time), panel.time).codes
    # In one period, a column that restates adoption has about a value per cohort.
    one, most = np.flatnonzero(times == times[0]), 2 * times.max() + 4
    few = [x for x in names if len(distinct(columns[x].take(one), x).levels) <= most]
    if not few and all(column.missing is None for column in columns.values()):
        return data, []
    bare = f"{roles.outcome} ~ treat({':'.join(roles.treatments[0])})"
    complete: dict[str, Any] = options | {"missing": "drop"}
    complete |= {"repeat_rows": False, "model": NEEDS}
    design = build_design(bare, data, env=env, **complete)[0]
    if len(design.names.treatments) > 1:
        return data, []
    cohorts = Cohorts.of(panel_rows := as_panel(design), Rules())
    notes: list[Note] = []
    # In a survey, another period's row is of another person.
    if options["missing"] not in ("drop", "raise") and panel_rows is design:
        data, notes = _filled(data, bound, names, cohorts, options["missing"] is None)
    if not (found := [x for x in few if _restates_adoption(data[x], cohorts)]):
        return data, notes
    fact = "the same for all the units of a cohort, and so only restates adoption"
    for name in (name for name in found if name not in bound.dots):
        raise IdentificationError(
            f"The control {name} is {fact}. Remove it from nuisance()."
        )
    text = f"`...` left out {listing(found)}: each is {fact}."
    return data.drop(columns=found), [*notes, Note(text)]


def option_columns(options: dict[str, Any]) -> list[Any]:
    """List the names that the clusters and the weights may have as columns."""
    ways = options["cluster"]
    ways = ways if isinstance(ways, list | tuple) and len(ways) <= 2 else [ways]
    given = [*ways, options["weights"], options["freq_weights"]]
    names = [x for x in given if isinstance(x, str | int)]
    crossed = (x.split(":") for x in names if isinstance(x, str))
    return [*names, *(part.strip() for parts in crossed for part in parts)]


def _filled(
    data: pd.DataFrame,
    bound: BoundFormula,
    names: list[Any],
    cohorts: Cohorts,
    carry: bool,
) -> tuple[pd.DataFrame, list[Note]]:
    """Repeat a unit's value of a fixed control; with `carry`, any control's last."""
    own = {x for e in bound.expressions.values() if not e.needed for x in e.variables}
    place, data = cohorts.rows.positions[cohorts.at], data.copy(deep=False)
    period, counts = np.arange(len(place))[:, None], {}
    for name, column in read_columns(data, [x for x in names if x not in own]).items():
        if column.missing is None:
            continue
        known = cohorts.seen & ~column.missing[place]
        codes, first = pd.factorize(data[name])[0][place], known.argmax(axis=0)
        origin = np.maximum.accumulate(np.where(known, period, -1))
        if (codes == np.take_along_axis(codes, first[None], 0))[known].all():
            # A value first seen after adoption may have been moved by it, unless
            # other units show that theirs was not.
            early = known.any(axis=0) & (first < cohorts.adopts)
            steady = (known & early & (period >= cohorts.adopts)).any()
            origin = np.where(known.any(axis=0) if steady else early, first, origin)
        elif not carry:
            continue
        t, unit = np.nonzero(cohorts.seen & ~known & (origin >= 0))
        source = np.arange(len(data))
        source[place[t, unit]] = place[origin[t, unit], unit]
        data[name] = data[name].take(source).set_axis(data.index)
        counts[name] = len(t)
    filled = listing([f"{name} ({count:,})" for name, count in counts.items() if count])
    text = (
        f"Gaps in {filled} were filled with the unit's own value from another period."
    )
    return data, [Note(text)] if filled else []


def _restates_adoption(column: pd.Series, cohorts: Cohorts) -> bool:
    """Tell whether a column differs between cohorts, and in no period within one.

    The date of adoption does so even if those who never adopt have dates of their own.
    """
    n, never = len(cohorts.periods), cohorts.last_untreated == len(cohorts.periods) - 1
    sure = np.flatnonzero(never | (cohorts.adopts == cohorts.last_untreated + 1))
    t, unit = np.nonzero(cohorts.seen[:, sure])
    cohort = cohorts.adopts[sure[unit]]
    codes, values = pd.factorize(column)
    codes = codes[cohorts.rows.positions[cohorts.at[t, sure[unit]]]]
    dates = np.append(cohorts.periods.astype(object).get_indexer(values), -1)[codes]
    if (dates == cohort)[cohort < n].all() and (dates[cohort == n] < 0).all():
        return bool((cohort < n).any())
    if (
        2 * len(np.unique(cohort)) > cohorts.counts[sure].sum()
    ):  # too few share a cohort to tell
        return False
    return is_nested(t * (n + 1) + cohort, codes) and not is_nested(t, codes)


def coarsened(cohorts: Cohorts, groups: Iterable[Factor]) -> tuple[Factor, ...]:
    """Give the units' clusters, each way replaced by any group that joins its own."""
    ways = list(cohorts.units.clusters)
    for group in groups:
        for j, way in enumerate(ways):
            if _joins(group, way, cohorts):
                ways[j] = group
    return tuple({way.name: way for way in ways}.values())


def _joins(group: Factor, way: Factor, cohorts: Cohorts) -> bool:
    """Tell whether a group joins whole clusters."""
    fewer = len(np.unique(group.codes)) < cohorts.copies(way).sum()
    return fewer and is_nested(way.codes, group.codes)


def _adopt_together(group: Factor, cohorts: Cohorts) -> bool:
    """Tell whether no unit is still untreated once another of its level adopts."""
    first = np.full(len(group.levels), len(cohorts.periods))
    np.minimum.at(first, group.codes, cohorts.adopts)
    return bool((cohorts.last_untreated < first[group.codes]).all())


def _shared_values(cohorts: Cohorts) -> Iterator[Factor]:
    """Yield the numeric controls whose values so many adopters share as to tell."""
    units, adopts, ever = cohorts.units, cohorts.adopts, cohorts.ever
    shares = np.bincount(adopts, cohorts.counts) / cohorts.counts.sum()
    for name, x in zip(units.names.controls, units.dense.T, strict=False):
        repeats = cohorts.counts[ever] - ~pd.Index(x[ever]).duplicated()
        if repeats @ np.log(shares[adopts[ever]]) < np.log(_CHANCE):
            codes, values = pd.factorize(x, sort=True)
            yield Factor(name, codes, pd.Index(values))


def clustered_if_set_per_level(cohorts: Cohorts, numbers: bool = False) -> Cohorts:
    """Cluster by the labels whose levels adopt whole, in place of holding them fixed.

    With `numbers`, do so for numeric controls too. They may be measurements, and stay.
    """
    units = cohorts.units
    labels = [x for x in labels_of(units) if _adopt_together(x, cohorts)]
    found = list(labels)
    for one in _shared_values(cohorts) if numbers else ():
        joins = (_joins(one, way, cohorts) for way in units.clusters)
        if _adopt_together(one, cohorts) and any(joins):
            found.append(one)
    if not found:
        return cohorts
    clusters = coarsened(cohorts, found)
    text = (
        f"Adoption is set for whole levels of {listing([x.name for x in found])}, "
        "whose own trends therefore cannot be removed. They count as noise: errors are "
        f"clustered by {' and '.join(way.name for way in clusters)}."
    )
    rows = without(cohorts.grouped(units.absorbed, clusters).rows, labels)
    rows = replace(rows, notes=(*rows.notes, Note(text)))
    return Cohorts.of(rows, cohorts.rules, (*cohorts.left_out, LeftOut(text)))
