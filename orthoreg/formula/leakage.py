"""Refuse a control that is computed from the outcome or from a treatment.

A share of variance cannot tell such a control from a very good predictor. Noise can,
and there are two tests for its absence:

- `_keeps_order`: noise swaps close rows; a monotone function does not.
- `_is_smooth`: noise scatters rows about a smooth surface by more than rounding does.

Times, lags (`_is_earlier`) and the running variable of a kink (`_moves_alone`) can be
free of noise too, and are exempt. `_suspects` spares most controls both tests.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from orthoreg._typing import Bools, Floats, Ints
from orthoreg.design import ControlTerm, Design, Factor
from orthoreg.errors import DataError, IdentificationError
from orthoreg.formula.encoder import Encoder
from orthoreg.formula.past import lags_in_order
from orthoreg.formula.roles import factors_of
from orthoreg.formula.rows import GAP

_SCREENED = 80  # rows on which every control is tried; few go on to a full test
_ROWS = 4_000  # in a full test
_PATCH = 40  # the fewest distinct rows that a quartic surface is fitted to
_MISFIT = 0.01  # the largest error of that surface, in a patch's typical deviations
_STRAY = 0.02  # the share of rows that may break an identity, as refunds do
_MOST_TREATMENTS = 8


def tested_rows(nobs: int) -> Ints:
    """Pick rows from all over the data, in runs that keep neighbours together."""
    if nobs <= _ROWS:
        return np.arange(nobs)
    starts = np.linspace(0, nobs - 100, _ROWS // 100).astype(int)
    return (starts[:, None] + np.arange(100)).ravel()


def check_leakage(design: Design, encoder: Encoder) -> None:
    """Refuse a control that gives the outcome away, or that restates a treatment."""
    exempt = {name for name, e in encoder.expressions.items() if e.lagged}
    # A time is not computed from other columns, however steadily they rise with it.
    times = {(x,) for x in encoder.formats}
    times |= {(encoder.panel.time,)} if encoder.panel else set()
    controls = design.names.control_terms
    exempt |= {term.name for term in controls if term.zone or term.variables in times}
    labels = [f for f in design.labels if f.name not in exempt]
    exempt |= {factor.name for factor in design.categories}
    dense = (term for term in controls if term.stop <= design.dense.shape[1])
    terms = {term.name: term for term in dense if term.name not in exempt}
    rows = tested_rows(design.nobs)
    marks = {x: terms.pop(f"{x}[{GAP}]") for x in list(terms) if f"{x}[{GAP}]" in terms}
    for name, mark in marks.items():
        _check_filled_lag(design, terms[name], mark)
        present = rows[design.dense[rows, mark.start] == 0]
        _check(design, encoder, present, [terms.pop(name)])
    _check(design, encoder, rows, list(terms.values()), labels)


def _check_filled_lag(design: Design, term: ControlTerm, mark: ControlTerm) -> None:
    """Refuse to fill in a lagged outcome where a unit's first period lacks it.

    The value exists and was not recorded. It stays in that row's error, and so reaches
    all the unit's rows through their fixed effect, which no correction allows for.
    """
    for unit in design.panel[:1] or (*design.absorbed, *design.labels):
        rows = np.flatnonzero(unit.codes % (design.nobs // _ROWS + 1) == 0)
        time = design.panel[1].codes[rows] if design.panel else rows
        rows = rows[np.lexsort((time, unit.codes[rows]))]
        level, gaps = unit.codes[rows], design.dense[rows, mark.start] > 0
        first = np.diff(level, prepend=-1) > 0
        if gaps[first].sum() <= first.sum() / 2:
            continue
        x = np.where(gaps[:, None], np.nan, design.dense[rows, term.start : term.stop])
        if lags_in_order(level, np.arange(len(rows)), design.outcome[rows], x):
            raise DataError(
                f"{term.name} is an earlier outcome, which the first rows of each "
                f'{unit.name} lack. missing="indicate" would bias the effect. Pass '
                'missing="drop", or drop those rows first.'
            )


def _check(
    design: Design,
    encoder: Encoder,
    rows: Ints,
    terms: list[ControlTerm],
    labels: Sequence[Factor] = (),
) -> None:
    owners = {j: term.name for term in terms for j in range(term.start, term.stop)}
    if len(rows) < _PATCH or not (owners or labels):
        return
    dense, y, outcome = design.dense, design.outcome[rows], design.names.outcome
    suspects = partial(_suspects, dense, rows, np.array(list(owners), int))
    given = [] if design.offset is None else [("the offset", design.offset[rows])]
    for role, name, x, own in islice(_treatments(design, encoder), _MOST_TREATMENTS):
        given += [(name, x[rows])] if role == "treatment" else []
        for j in () if own is None else suspects(own := own[rows]):
            if _restates(dense[rows, j], own):
                raise IdentificationError(
                    f"The control {owners[j]} is a function of the {role} {name}, "
                    "such as its log or its rank, so holding it fixed leaves nothing "
                    f"to compare. {_remedy(owners[j], name)}"
                )
    level = np.exp(y) if encoder.outcome_transform == "log" else y
    for name, x in given:
        combined = _combinations(level, x)
        found: list[tuple[str, Floats, Bools | slice]] = [
            (owners[j], dense[rows, j], slice(None)) for j in suspects(y, x, combined)
        ]
        found += _bands(labels, rows, x, [y, *combined])
        for control, c, at in found:
            if _gives_away(c, y[at], level[at], x[at], [z[at] for z in combined]):
                also = "" if _keeps_order(y[at], c, _STRAY) else f" and {name}"
                raise DataError(
                    f"The control {control} gives away the outcome {outcome}, "
                    f"which is a function of it{also}, up to rounding. That leaves no "
                    f"effect to find. {_remedy(control, outcome)}"
                )


def _bands(
    labels: Sequence[Factor], rows: Ints, x: Floats, targets: list[Floats]
) -> Iterator[tuple[str, Floats, Bools]]:
    """Number a label's levels by a target in which they do not overlap, if any.

    Also give the rows for which that is evidence: not gaps, nor levels of one row.
    """
    for label in labels:
        codes = label.codes[rows]
        counts = np.bincount(codes, minlength=len(label.levels))
        counts[-1] *= str(label.levels[-1]) != GAP
        if (at := counts[codes] > 1).sum() < _PATCH:
            continue
        order = np.flatnonzero(at)[np.argsort(codes[at])]
        starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
        with np.errstate(over="ignore"):  # single precision restores ties
            values = np.array([x, *targets], np.float32).take(order, axis=1)
        low, high = (f.reduceat(values, starts, 1) for f in (np.minimum, np.maximum))
        apart = (np.sort(high)[:, :-1] > np.sort(low)[:, 1:]).sum(axis=1) == 0
        # Bands of the treatment also cut whatever it dominates.
        for j in 1 + np.flatnonzero(apart[1 : 2 if apart[0] else None]):
            places = np.zeros(len(counts))
            places[counts > 1] = np.lexsort((high[j], low[j])).argsort()
            yield label.name, places[codes[at]], at


def _restates(control: Floats, x: Floats) -> bool:
    """Tell whether a control is a function of a treatment, in every row."""
    if len(np.unique(x)) <= 2:  # any function of two values is a line, and so a copy
        return False
    follows = _keeps_order(x, control, 0.0) or _is_smooth(control, x)
    return follows and not (_is_earlier(control, x) or _moves_alone(control, x))


def _moves_alone(control: Floats, x: Floats) -> bool:
    """Tell whether a control moves while x rests, as a time does before a kink.

    If x were only rounded, the control would move further over the next five values.
    """
    _, place, counts = np.unique(x, return_inverse=True, return_counts=True)
    place -= counts.argmax()
    resting = np.unique(control[place == 0])
    sides = (control[(side > 0) & (side <= 5)] for side in (place, -place))
    beside = max((np.ptp(side) for side in sides if len(side)), default=0.0)
    return len(resting) > 2 and bool(np.ptp(resting) > beside)


def _gives_away(
    c: Floats, y: Floats, level: Floats, x: Floats, combined: list[Floats]
) -> bool:
    """Tell whether the outcome y, or its `level`, follows from a control and x."""
    if len(values := np.unique(x)) <= _MOST_TREATMENTS:
        arms = [arm for value in values if np.ptp(c[arm := x == value])]
        if arms and all(_keeps_order(y[arm], c[arm], 0.0) for arm in arms):
            return True
    # Single precision restores the ties that arithmetic has broken.
    orders = y, *(z.astype(np.float32).astype(float) for z in combined)
    terms = combined + ([np.log(x), level / x**2] if x.min() > 1e-38 else [])
    if any(_keeps_order(z, c, _STRAY) for z in orders) or _is_smooth(c, y, x, *terms):
        return not (_is_earlier(c, y) or _is_earlier(c, level))
    return False


def _combinations(y: Floats, x: Floats) -> list[Floats]:
    """Give the product, ratios, sum and difference, as far as they are finite."""
    with np.errstate(all="ignore"):
        found = y * x, y / x, x / y, y + x, y - x
        return [z for z in found if np.abs(z).max() < 1e38]


def _is_earlier(control: Floats, x: Floats) -> bool:
    """Tell whether a control mostly equals x in the same row or in an adjacent one."""

    def share(a: Floats, b: Floats) -> float:
        return np.isclose(a, b, 1e-9, 0)[a != 0].sum() / max(np.count_nonzero(a), 1)

    if np.allclose(control, x, 1e-9, 0):
        return False
    shares = [share(control, x)]
    for order in (slice(None), np.lexsort((x, control))):
        c, z = control[order], x[order]
        shares += [share(c[1:], z[:-1]), share(c[:-1], z[1:])]
    return max(shares) > 0.5


def _remedy(control: str, target: str) -> str:
    return (
        f"If it is computed from {target}, or numbers rows that were sorted by it, "
        f"remove it from nuisance(), as in nuisance(... - {control}). If it is the "
        "time, give it as a date."
    )


def _treatments(
    design: Design, encoder: Encoder
) -> Iterator[tuple[str, str, Any, Any]]:
    """Give each factor of a treatment or instrument, before its transform and after.

    The latter is None for a factor of a product, which may well be a control too.
    """
    roles, targets = encoder.roles, design.names.targets
    for role in ("treatment", "instrument"):
        terms = roles.unmodified(getattr(roles, f"{role}s"))
        for name in factors_of(terms):
            reads = encoder.expressions[name].variables
            term = design.factors.get(name)
            if name in targets:
                term = design.targets[:, targets.index(name)]
            # Codes of labels, else the column before its transform, else the term.
            x = design.variables.get(name)
            if x is None and len(reads) == 1:
                x = design.variables.get(reads[0])
            if x is None or not np.isfinite(x).all():
                x = term
            if x is not None:
                x = np.asarray(x, float).reshape(design.nobs, -1)[:, 0]
                own = term if term is not None and term.size == len(x) else x
                yield role, name, x, own.ravel() * 1.0 if (name,) in terms else None


def _suspects(
    dense: Floats,
    tested: Ints,
    columns: Ints,
    x: Floats,
    given: Floats | None = None,
    combined: Sequence[Floats] = (),
) -> list[int]:
    """Pick the controls that follow x, or a `combined` target, closely in a few rows.

    Sorted by such a control, x mostly rises; or a threshold separates its values; or a
    regression on it, in levels or in ranks, leaves little unexplained.
    """
    if not len(columns):
        return []
    rows = np.linspace(0, len(x) - 1, min(len(x), _SCREENED)).astype(int)
    # With the extremes, a rare event is among them.
    ends = np.argpartition(x, [8, -8])
    rows = np.unique(np.concatenate([rows, ends[:8], ends[-8:]]))
    c = dense[tested[rows]][:, columns]
    rises = np.sign(np.diff(x[rows][np.argsort(c, axis=0)], axis=0))
    found = np.abs(rises.sum(axis=0)) > 0.6 * len(rows)  # sorted within groups
    order = np.argsort(x[rows])
    if len(cuts := np.flatnonzero(np.diff(x[rows][order]))):
        for values in (c[order], -c[order]):
            below = np.maximum.accumulate(values)[cuts]
            above = np.minimum.accumulate(values[::-1])[::-1][cuts + 1]
            found |= (below <= above).all(axis=0)
    both = np.column_stack([x[rows], (x if given is None else given)[rows], c])
    levels, ranks = _standardized(both), _ranks(both)
    for values in (levels, ranks):
        found |= _follows(values, given is not None)
    if combined:
        others = np.column_stack([z[rows] for z in combined])
        found |= np.abs(_ranks(others).T @ ranks[:, 2:]).max(axis=0) > 0.92 * len(rows)
        span = np.linalg.qr(_standardized(np.column_stack([others, both[:, 1]])))[0]
        found |= ((span.T @ levels[:, 2:]) ** 2).sum(axis=0) > 0.99 * len(rows)
    return columns[found & (np.ptp(c, axis=0) > 0)].tolist()


def _follows(values: Floats, given: bool) -> Bools:
    """Tell which later columns a quadratic in the first explains, given the second."""
    u, v, c = values[:, 0], values[:, 1] * given, values[:, 2:]
    basis = np.array([u**0, v, v * v, u, u * u, u * v])
    root = np.linalg.cholesky(basis @ basis.T + 1e-6 * np.eye(6))
    squares = np.linalg.solve(root, basis @ c) ** 2
    return squares[3:].sum(axis=0) > 0.88 * (len(c) - squares[:3].sum(axis=0))


def _ranks(values: Floats) -> Floats:
    n = len(values)
    return (values.argsort(axis=0).argsort(axis=0) - (n - 1) / 2) * 12**0.5 / n


def _standardized(values: Floats) -> Floats:
    values = values - values.mean(axis=0)
    values /= np.maximum(np.abs(values).max(axis=0), 1e-300)
    return values / np.maximum(np.sqrt((values * values).mean(axis=0)), 1e-300)


def _keeps_order(x: Floats, control: Floats, stray: float) -> bool:
    """Tell whether a control orders the rows as x does, even those that are close.

    A steep trend also keeps its order, but it has no close rows for noise to swap.
    With no `stray` rows allowed, coarse bands and thresholds do not count either.
    """
    if len(x) < _PATCH:
        return False
    order = np.argsort(control)
    moves = np.diff(control[order]) > 0
    count = int(moves.sum())  # of the boundaries between the control's values
    signs = np.sign(np.diff(x[order]))
    if moves.all() and abs(signs.sum()) < np.abs(signs).sum() / 2:
        return False
    for signed in (x, -x):
        if count < len(moves):
            order = np.lexsort((signed, control))
        steps = np.diff(signed[order])
        size, across, within = np.abs(steps), steps[moves], steps[~moves]
        tied = (across == 0).sum() > count / 10
        beside = np.convolve(size, [0.5, 0, 0.5], "same")[moves]
        close = across[(across != 0) & (tied | (np.abs(across) < beside / 4))]
        enough = 30 if tied else np.clip(count / 8, 10, 100)
        rounding = -steps.min() <= 1.01 * size.min(where=size > 0, initial=np.inf)
        if len(close) >= enough and (close < 0).mean() < _STRAY and (stray or rounding):
            return True
        if steps.min() < 0 or not across.any():
            continue
        if within.any():  # the control cuts x into bands, with no gaps between them
            edges, gaps = moves[steps > 0], steps[steps > 0]
            near = (np.convolve(gaps, np.ones(11))[5:-5] - gaps) / 10
            ratio = np.median(gaps[edges] / near[edges])
            joined = ratio < 2 + 5 / count**0.5 and edges.mean() < 0.2
            return bool(joined) and count >= (3 if stray else 20)
        if across.all():  # the same repeated values under other names
            return 2 <= count < 0.75 * len(x)
        # A threshold may assign a treatment, but no outcome follows one without fail.
        runs = np.diff(np.flatnonzero(np.r_[1, steps, 1]))
        return stray > 0 and count >= 20 and len(x) - runs.max() >= 10
    return False


def _is_smooth(control: Floats, x: Floats, *given: Floats) -> bool:
    """Tell whether a control is a smooth function of x and `given`, up to rounding.

    In a small patch, a polynomial stands in for any such function, in logs or levels.
    Of `given`, the first is a variable, and the others are further terms of the two.
    """
    points = np.array([control, x, *(given or [0 * x])])
    # Repeated rows are no evidence.
    key = np.sqrt([1, 2, 3]) @ _standardized(points[:3].T).T
    points = points[:, np.unique(key, return_index=True)[1]]
    if (k := min(int(np.sqrt(points.shape[1] / _PATCH)), 4)) < 1:
        return False
    # A count of time may be the rounded image of a steep trend, and is no leak.
    ordered = _standardized(np.column_stack([np.sort(control), np.arange(len(x))]))
    even = ordered.prod(axis=1).mean() > 0.99
    # Coarse rounding needs wide patches, and sharp curves narrow ones.
    return any(_fits_patches(points, size, even) for size in sorted({1, k}))


def _fits_patches(points: Floats, k: int, exactly: bool) -> bool:
    """Tell whether a quartic fits most of k × k patches."""
    given = bool(points[2].any())
    passed = failed = 0
    for slab in np.array_split(np.argsort(points[1 + given]), k):
        for rows in np.array_split(slab[np.argsort(points[1, slab])], k):
            rows = rows[:: len(rows) // 300 + 1]
            if np.ptp(points[1, rows]):
                fits = _fits_patch(points[:, rows], exactly, _STRAY * given)
                passed, failed = passed + fits, failed + (not fits)
            if failed > passed + 2:
                return False
    return passed > 2 * failed


def _fits_patch(points: Floats, exactly: bool, stray: float) -> bool:
    """Tell whether what x adds to the control is a quartic, up to rounding."""
    if not np.ptp(points[0]):
        return False
    scaled = _standardized(points.T)
    c, (u, v) = scaled[:, 0], (np.vander(z, 5, True) for z in scaled.T[1:3])
    powers = [u[:, i : i + 1] * v[:, : 5 - i] for i in range(5)]
    basis = np.column_stack([*powers, scaled[:, 3:]])
    coef, kept = np.linalg.lstsq(basis, c, rcond=1e-9)[0], np.arange(len(c))
    if strays := int(stray * len(c)):
        kept = np.argsort(np.abs(c - basis @ coef))[:-strays]
        coef = np.linalg.lstsq(basis[kept], c[kept], rcond=1e-9)[0]
    errors = (c - basis @ coef)[kept]
    largest = np.abs(errors).max()
    own = c - v @ np.linalg.lstsq(v[kept], c[kept], rcond=1e-9)[0]
    spread = np.median(np.abs(own))
    if spread < 1e-6 or largest < 1e-6 * spread or exactly:
        return bool(spread >= 1e-6 and largest < 1e-6 * spread)
    if largest > spread / 2:
        return False
    # Each of the three may have been rounded.
    slopes = np.linalg.lstsq(scaled[:, 1:3], c, rcond=None)[0]
    grain = np.abs([1, *slopes]) * [_grain(z) for z in points[:3]]
    if largest < _MISFIT * spread:
        # Neighbours share the quartic's own error. What they do not share is noise.
        places = scaled[kept, 1:3]
        nearest = KDTree(places).query(places, 2)[1]
        noise = np.median(np.abs(np.diff(errors[nearest])))
        if noise < np.median(np.abs(errors)) / 2:
            return True
        if ((grain / 10 < noise) & (noise < grain)).any():
            return True
    # Rounding fills half a step on either side evenly, and never goes beyond it.
    fills = (0.4 * grain < largest) & (largest < 0.7 * grain) & (grain < 0.7 * spread)
    flat = (errors**4).mean() < 2.15 * errors.var() ** 2  # 1.8 if even, 3 if normal
    return bool(fills.any() and flat and len(c) >= 100)


def _grain(values: Floats) -> float:
    """Give the least step between values that look rounded, in standard deviations."""
    steps = np.diff(np.unique(values))
    rounded = len(steps) < len(values) - 1 or (values.round(6) == values).all()
    return steps.min() / values.std() if rounded and len(steps) >= 10 else 0.0
