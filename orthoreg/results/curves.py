"""An effect along a modifier, or the slope along the treatment, with a uniform band."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg.errors import DataError, OrthoregError
from orthoreg.formula import Encoder, diagnose
from orthoreg.formula.coding import Levels
from orthoreg.formula.columns import CleanFrame, clean
from orthoreg.formula.expressions import Expression
from orthoreg.formula.roles import factors_of
from orthoreg.inference.effects import Effects
from orthoreg.inference.simultaneous import check_alpha, familywise_level
from orthoreg.notes import Note, listing
from orthoreg.results import support
from orthoreg.results.fit import Fit
from orthoreg.results.new_rows import encoder_of

_POINTS, _MAX_DRAWN, _DRAWS = 50, 300, 20_000
_UNIT = ("unit",)  # names a column that stands in for a whole factor
_NO_RANGE = "The fit has no range for {}: dates, streams and older files keep none."


def trace(
    fit: Fit, over: Any, values: Any, treatment: Any, at: Any, alpha: float
) -> tuple[pd.DataFrame, list[Note]]:
    """Give the curve with its uniform band. Each point is a map of the effects."""
    encoder = _with_plain_categories(original := encoder_of(fit))
    seen = support.support_of(fit)
    levels = {
        encoder.expressions[name].variables[0]: coding
        for name in factors_of(encoder.roles.treatments)
        if isinstance(coding := encoder.codings[name], Levels)
    }
    over = _column(original, encoder, over, "over")
    moved = _treatment(original, encoder, over, treatment, over in levels)
    terms = [t for t in encoder.roles.treatments if moved in encoder.reads([t])]
    needed, grid = encoder.reads(terms), _grid(over, values, levels, seen)
    if not isinstance(at, Mapping | None):
        raise OrthoregError(
            'at takes a dict, such as {"age": 40}. For points, use values=.'
        )
    given = {_column(original, encoder, x, "at"): v for x, v in (at or {}).items()}
    if idle := [x for x in given if x == over or x not in needed]:
        raise OrthoregError(
            f"at cannot hold {listing(idle)}: it is the curve's own axis, or the "
            f"effect of {moved} does not depend on it."
        )
    if over not in needed:
        raise OrthoregError(f"In this formula, {moved} does not vary with {over}.")

    # A treatment of one column goes from 0 to 1, which gives its coefficient's scale.
    own = [x for x in factors_of(terms) if moved in encoder.expressions[x].variables]
    e = encoder.expressions[own[0]]
    single = len(own) == 1 and getattr(encoder.codings[own[0]], "width", 0) == 1
    single &= over not in e.variables or not e.code or bool(e.logarithm)
    if single:
        plain = {e.name: Expression(e.name, (_UNIT,))}
        encoder = replace(encoder, expressions=encoder.expressions | plain)
    others = [
        x for x in encoder.reads(encoder.roles.treatments) if x not in (over, _UNIT)
    ]
    fixed = {x: given[x] if x in given else _usual(x, levels, seen) for x in others}
    held = {x: value for x, value in fixed.items() if x in needed}
    for name in (x for x in held if held[x] is None):
        remedy = f"Give it a value, as in at={{{name!r}: ...}}."
        raise OrthoregError(f"{_NO_RANGE.format(name)} {remedy}")

    def constant(value: Any) -> pd.Index:
        return pd.Index([1.0 if value is None else value]).repeat(len(grid))

    columns = {over: grid} | {x: constant(value) for x, value in fixed.items()}
    logarithm, step = support.logarithm_of(original, moved), 1.0
    if single:
        what, logarithm = f"Effect of {e.name}", e.logarithm
        ends: Any = [{_UNIT: constant(x)} for x in (0.0, 1.0)]
    elif moved in levels:
        names, reference = levels[moved].levels, levels[moved].reference
        level = given.get(moved, names[int(reference == 0)])
        what = f"Effect of {moved} = {level} against {names[reference]}"
        ends = [{moved: constant(x)} for x in (names[reference], level)]
        del held[moved]
    else:
        what = f"Slope in {logarithm}({moved})" if logarithm else f"Slope in {moved}"
        low, high = either_side(
            columns[moved].to_numpy(float), seen["ranges"].get(moved)
        )
        scale = getattr(np, logarithm or "asarray")
        ends, step = [{moved: low}, {moved: high}], (scale(high) - scale(low))[:, None]
    old, new = (_design(encoder, columns | end) for end in ends)
    matrix = (encoder.treatment_matrix(new) - encoder.treatment_matrix(old)) / step
    if not abs(matrix).sum():
        raise OrthoregError(f"{moved} has no slope here. For a step, use effect().")

    outcome = "log" if fit.link == "log" else original.outcome_transform
    if logarithm == outcome and outcome in ("log", "log2", "log10"):
        what = f"Elasticity to {moved}"
    if held:
        what += ", at " + ", ".join(f"{x} = {_show(v)}" for x, v in held.items())
    effects = fit.joint_effects
    table = effects.table(matrix, _pointwise_level(effects, matrix, alpha))
    # The default values lie inside the range, if not inside that of every level.
    asked = [*given] if values is None else [*given, over]
    ranges = {x: ends for x, ends in seen["ranges"].items() if x in asked}
    chosen = {x: np.asarray(columns[x], float) for x in ranges}
    points = replace(old, variables={**old.variables, **chosen})
    notes = support.beyond_range(fit.extended(support={"ranges": ranges}), points)
    return table.set_axis(grid).rename_axis(columns=what), notes


def _pointwise_level(effects: Effects, matrix: Any, alpha: float) -> float:
    """Give the level of intervals that miss the curve anywhere with the chance `alpha`.

    It is drawn where the points' covariance can be formed. Elsewhere it is the better
    of two bounds: Šidák's suits a point per level, and Scheffé's a fine grid.
    """
    count, rank = matrix.shape[0], np.count_nonzero(abs(matrix).sum(axis=0))
    draws = max(_DRAWS, int(np.ceil(10 / check_alpha(alpha))))
    if count <= _MAX_DRAWN and (isinstance(effects.cov, np.ndarray) or rank < count):
        return familywise_level(effects.cov_of(matrix), alpha, draws, 0)
    scheffe = stats.chi2.sf(stats.chi2.isf(alpha, rank), 1)
    return max(-np.expm1(np.log1p(-alpha) / count), scheffe)


def _with_plain_categories(encoder: Encoder) -> Encoder:
    """Make each categorical factor of the treatments a column that holds its levels."""
    plain = {
        name: Expression(name, (support.label_of(encoder, name),))
        for name in factors_of(encoder.roles.treatments)
        if isinstance(encoder.codings[name], Levels)
    }
    return replace(encoder, expressions=encoder.expressions | plain)


def _column(original: Encoder, encoder: Encoder, name: Any, argument: str) -> Any:
    """Find a column that the treatments read, also from a factor's name."""
    columns = encoder.reads(encoder.roles.treatments)
    if any(name is x or (np.isscalar(name) and name == x) for x in columns):
        return name
    for factor in factors_of(encoder.roles.treatments) if np.isscalar(name) else ():
        reads = encoder.expressions[factor].variables
        if (
            name in (factor, *original.expressions[factor].variables)
            and len(reads) == 1
        ):
            return reads[0]
    raise OrthoregError(
        f"{argument} must name a column that the treatment terms read "
        f"({listing(columns)}), not {diagnose.show(name)}. For an effect that varies "
        "with a column, fit as in treat(price) * income, or * bs(income, df=4)."
    )


def _treatment(
    original: Encoder, encoder: Encoder, over: Any, given: Any, is_category: bool
) -> Any:
    """Find the column whose effect is traced."""
    columns = support.treatment_columns(original)
    own = [_column(original, encoder, x, "treatment") for x in columns]
    if given is not None:
        own = [x for x in own if x == _column(original, encoder, given, "treatment")]
    elif over in own and not is_category:
        own = [over]
    else:
        beside = encoder.reads(
            t for t in encoder.roles.treatments if over in encoder.reads([t])
        )
        own = [x for x in own if x in beside and x != over]
    if len(set(own)) != 1:
        raise OrthoregError(
            f"Name one treatment that varies with {over}, by treatment=. The "
            f"treatments read {listing(columns)}."
        )
    return own[0]


def _grid(over: Any, values: Any, levels: dict[Any, Levels], seen: Any) -> pd.Index:
    if values is not None:
        if np.ndim(values) > 1 or not np.size(values):
            raise OrthoregError(f"values must be a list of values of {over}.")
        grid = pd.Index(values if np.ndim(values) else [values])
    elif over in levels:
        grid = levels[over].levels
    elif over in seen["central"]:
        low, high = seen["central"][over]
        if low == high:
            low, high = seen["ranges"][over][0].min(), seen["ranges"][over][1].max()
        grid = pd.Index(np.linspace(low, high, _POINTS))
    else:
        remedy = f"Give the points, as in effect_curve({over!r}, values=[...])."
        raise OrthoregError(f"{_NO_RANGE.format(over)} {remedy}")
    if grid.hasnans:
        raise DataError("values has a missing value.")
    return (
        pd.CategoricalIndex(grid, grid.unique()) if over in levels else grid
    ).rename(over)


def _usual(name: Any, levels: dict[Any, Levels], seen: Any) -> Any:
    coding = levels.get(name)
    return coding.levels[coding.reference] if coding else seen["means"].get(name)


def either_side(x: Any, ends: Any) -> tuple[Any, Any]:
    """Step a little each way, but not over an end of the range, where bs() stops."""
    low, high = (x.min(), x.max()) if ends is None else (ends[0].min(), ends[1].max())
    width = high - low or abs(high) or 1.0
    step = 1e-5 * (np.minimum(np.abs(x), width) if low > 0 else width)
    if low == high:
        return x - step, x + step
    below = np.where(x >= low, np.maximum(x - step, low), x - step)
    return below, np.where(x <= high, np.minimum(x + step, high), x + step)


def _design(encoder: Encoder, columns: dict[Any, Any]) -> Any:
    # A table, unlike a frame, can set a lag apart from its own column.
    names = encoder.reads(encoder.roles.treatments)
    index = pd.RangeIndex(len(columns[names[0]]))
    table: Any = CleanFrame({x: clean(columns[x], x) for x in names}, index)
    if (design := encoder.encode_new(table, controls=False)).nobs < len(index):
        raise DataError("at has a missing value, or a term is missing at some values.")
    return design


def _show(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
