"""Nickell bias: an earlier outcome beside the fixed effect of its own level.

Demeaning ties the outcome l periods back to the error. If the errors are uncorrelated
over time, then in a level that spans S periods

    E Σ u·e = −E Σ e² · Σₖ (S − k)·ψ(k − l) / (S·(S − 1)),

where u is that lag's residual, and ψ(j) is what is left of a shock after j periods.
Subtracting this from the first-order moment removes the bias however short the panel
(Breitung, Kripfganz and Hayakawa 2021). It needs treatments that do not respond to
earlier errors, which is tested by whether their later changes predict the residual.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import optimize, signal, stats

from orthoreg._typing import Floats, Ints
from orthoreg.blocks import Blocks, InMemory
from orthoreg.crossfit.absorb import Absorber
from orthoreg.crossfit.dataset import Dataset, ReadSource
from orthoreg.crossfit.dynamics import (
    find_lags,
    nickell_bias,
    possible_times,
    regressor_names,
    regressors,
)
from orthoreg.crossfit.folds import is_count
from orthoreg.crossfit.prepare import Options
from orthoreg.design import Design, Factor
from orthoreg.errors import DataError
from orthoreg.formula.past import Lag
from orthoreg.inference.covariance import Covariance, Scores
from orthoreg.inference.gmm import solve
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.models.estimand import Estimand, Repeat, Solution
from orthoreg.models.first_stage import cross_fit
from orthoreg.models.plr.model import PartiallyLinear
from orthoreg.models.plr.moments import First
from orthoreg.newton import NewtonStep, newton
from orthoreg.notes import Note

Level = Callable[[Design], Factor]
_SMALL = 0.3  # a bias, in standard errors, that costs an interval 1% of its coverage
# A response that lasts a few periods leaves a bias of so many t / periods errors.
_RESPONSE = 6
_MAX_STEPS = 1000
_LEVEL = 0.005  # of the test for feedback
_TESTED = 200_000  # about as many rows are gathered for it, in whole levels
_DIFFERENCES = (
    "Leave the units' effects out, take differences, and instrument them by earlier "
    "values (Anderson and Hsiao). Keep any effects of time. For an outcome y and a "
    "treatment d, with panel=(unit, time), "
    "that is: I(y - lag(y, 1)) ~ treat(I(d - lag(d, 1)), "
    "I(lag(y, 1) - lag(y, 2))) + instrument(lag(d, 1), lag(y, 2))"
)


@dataclass(frozen=True)
class NickellCorrection:
    """The effects' biases, and the factors by which their errors grow, if known."""

    notes: tuple[Note, ...] = ()
    bias: Floats | None = None
    wider: Floats | None = None

    def of_sample(self, sample: Sample) -> Sample:
        """Take the bias out of the outcome, so that every moment and test loses it."""
        if self.bias is None:
            return sample
        blocks = sample.blocks.map(partial(_moved, self.bias))
        return replace(sample, blocks=blocks.keep())

    def of_solution(self, solution: Solution) -> Solution:
        """Add the notes, and widen the errors, in the comparison of moments too."""
        solution = replace(solution, notes=(*solution.notes, *self.notes))
        return solution if self.wider is None else solution.widened(self.wider)


def correction(
    estimand: Estimand, options: Options, repeat: Repeat, covariance: Covariance
) -> NickellCorrection:
    """Measure the bias of a fit, or refuse if it is large and cannot be measured."""
    data, treatments = repeat.fit.data, repeat.sample.names.treatments
    effects = data.template.fixed_effects if "absorb" in estimand.markers else []
    for j in np.argsort([-len(f.levels) for f in effects], kind="stable").tolist():
        if lags := find_lags(data, level := partial(_effect, j)):
            break
    else:
        return NickellCorrection()
    count = int(np.count_nonzero(data.level_counts(lambda block: [level(block)])[0]))
    # With a slope by level, each is of a part of the rows, and has a larger error.
    parts = len(treatments) / len(data.names.treatments)
    if (own := nickell_bias(count, data.nobs * parts)) < _SMALL:
        return NickellCorrection()
    expected = own * _correlation(data, lags)  # the part that reaches a treatment
    periods = data.nobs / count
    cause = (
        f"{regressor_names(data.template)[lags[0].column]} is an earlier outcome, and "
        f"{effects[j].name} has a fixed effect for every {periods:.0f} rows. That "
        "biases the estimates (Nickell bias)"
    )
    remedy = _obstacle(estimand, options, data.template, effects[j], lags)
    found = None
    if not remedy:
        found = _measure(estimand, options, repeat, covariance, level, lags)
    if found is None:
        text = f"{cause}. {remedy or f'It is too large to correct. {_DIFFERENCES}'}"
        return NickellCorrection(_by_size(text, expected, refuse=not options.textbook))

    text = (
        f"{cause}. The correction for it fails, because "
        f"{treatments[found.feedback.argmax()]} seems to respond to earlier outcomes: "
        f"its later changes predict the residual (t = {found.feedback.max():.1f}). "
        f"{_DIFFERENCES}"
    )
    notes = _by_size(text, _RESPONSE * found.feedback.max() / periods)
    if expected < _SMALL:
        return NickellCorrection(notes)
    at = int(np.argmax(np.abs(found.bias) / found.std_err))
    text = (
        f"{cause}. Correcting it has moved {treatments[at]} by {-found.bias[at]:.3g}. "
        "The correction takes errors to be uncorrelated over time, and the controls "
        "not to respond to them."
    )
    return NickellCorrection((Note(text), *notes), found.bias, found.wider)


def _by_size(text: str, bias: float, refuse: bool = True) -> tuple[Note, ...]:
    """Pass a `_SMALL` bias, refuse one of a standard error, and warn of the rest."""
    if bias >= 1 and refuse:
        raise DataError(text)
    return (Note(text, warning=True),) if bias >= _SMALL else ()


def _effect(j: int, block: Design) -> Factor:
    return block.fixed_effects[j]


def _correlation(data: Dataset, lags: list[Lag]) -> float:
    """Give a lag's largest correlation with a treatment, net of the fixed effects."""
    k, columns = len(data.names.treatments), [lag.column for lag in lags]
    if min(columns) < k:
        return 1.0
    fixed = data.map(lambda block: replace(block, absorbed=tuple(block.fixed_effects)))
    both = data.blocks.map(lambda b: regressors(b)[:, [*range(k), *columns]])
    net = Absorber.of(fixed, np.empty(0, dtype=int)).demean(both)
    gram = net.reduce(lambda x: x.T @ x)
    size = np.sqrt(np.maximum(np.diag(gram), np.finfo(float).tiny))
    return float(np.abs(gram[:k, k:] / size[:k, None] / size[k:]).max())


def _obstacle(
    estimand: Estimand, options: Options, block: Design, level: Factor, lags: list[Lag]
) -> str:
    """Say what keeps the bias from being corrected, with a remedy; or say nothing."""
    names, k = block.names, len(block.names.treatments)
    if lags[0].periods is None:
        return "To correct it, pass panel=(unit, time)."
    if not any(f.name == level.name for f in block.absorbed):
        return f"To correct it, move {level.name} into absorb()."
    terms = [term for term in names.control_terms if not term.modifier]
    alone = {k + term.start for term in terms if term.stop - term.start == 1}
    plain = all(x.slope and (x.column < k or x.column in alone) for x in lags)
    trends = any(f.slope is not None for f in block.absorbed)
    linear = isinstance(estimand, PartiallyLinear) and not names.instruments
    if trends or not (plain and linear):
        return (
            "It can be corrected only where the lag is a plain term on the outcome's "
            "own scale, with no family, instruments, absorbed slopes or effects by "
            "level. Fit such a model, or leave out the lag or the fixed effect."
        )
    if options.textbook:
        return "folds=1 is least squares as it is. Leave it out to correct the bias."
    return ""


@dataclass(frozen=True)
class _CorrectedMoment:
    """The corrected moment's sum, from the cross-products of v and u in each span."""

    lags: list[Lag]
    spans: Ints
    grams: Floats

    def shares(self, params: Floats) -> Floats:
        """Give E Σ u·e over E Σ e², for each span and each treatment."""
        impulse = np.arange(self.spans.max()) == 0
        # Each lag's change, as a polynomial in the lag operator times the outcome.
        changes = np.zeros((len(params), 2 + max(x.periods or 0 for x in self.lags)))
        for lag in self.lags:
            at = (lag.periods or 0) + np.arange(2)
            changes[lag.column, at] = np.multiply(lag.slope or 0, [1, lag.summed - 1])
        feedback = -params @ changes
        feedback[:2] += 1, -1
        found = np.zeros((len(self.spans), len(params)))
        for lag in self.lags:
            left = signal.lfilter(changes[lag.column], feedback, impulse)
            total = left.cumsum().cumsum()[self.spans - 1]  # Σₖ (S − k)·ψ(k − l)
            found[:, lag.column] = -total / (self.spans * (self.spans - 1))
        return found

    def __call__(self, params: Floats) -> Floats:
        contrast = np.r_[1.0, -params]
        products = self.grams @ contrast
        return products.sum(axis=0)[1:] - products @ contrast @ self.shares(params)

    def root(self, params: Floats, std_err: Floats) -> Floats | None:
        """Go from least squares to the nearest root; a further one is spurious."""
        bread = np.linalg.inv(self.grams.sum(axis=0)[1:, 1:])

        def propose(at: Floats) -> NewtonStep[Floats] | None:
            step = bread @ self(at)  # least squares' own slope keeps it short
            if not np.isfinite(step).all():
                return None
            last = bool((np.abs(step) <= 1e-8 * std_err).all())
            return NewtonStep(lambda length: at + length * step, last)

        with np.errstate(all="ignore"):
            params, converged = newton(params, propose, _MAX_STEPS)
            return params if converged and np.isfinite(self(params)).all() else None


class _Measured(NamedTuple):
    """What the corrected moment says of each effect."""

    bias: Floats
    std_err: Floats
    wider: Floats  # that error over the uncorrected one
    feedback: Floats  # see `_feedback`


def _measure(
    estimand: Estimand,
    options: Options,
    repeat: Repeat,
    covariance: Covariance,
    level: Level,
    lags: list[Lag],
) -> _Measured | None:
    """Solve the corrected moment, if it has a root."""
    k = len(repeat.sample.names.treatments)
    if controls := [lag.column - k for lag in lags if lag.column >= k]:
        # The lags' own coefficients are needed, so they are fitted as treatments.
        data = repeat.fit.data.map(partial(_as_treatments, controls))
        wider = copy.copy(estimand)
        wider.names, folds = data.names, options.folds if is_count(options.folds) else 5
        options = replace(options, folds=folds, n_rep=1, progress=False)
        source = ReadSource(data, folds, estimand.encoder)
        (repeat,) = cross_fit(wider.with_moment("first"), source, options)[1]
        places = {k + column: k + at for at, column in enumerate(controls)}
        lags = [x._replace(column=places.get(x.column, x.column)) for x in lags]
    spans, span_of = np.unique(_spans(repeat.seen, level), return_inverse=True)
    rows = repeat.sample.blocks.map(partial(_with_level, level), repeat.seen.blocks)
    grams = rows.reduce(partial(_grams, span_of, len(spans)))
    sample = replace(repeat.sample, covariance=replace(covariance, jackknife=False))
    moment, plain = _CorrectedMoment(lags, spans, grams), solve(First(), sample)
    std_err = np.sqrt(np.diag(plain.cov))
    if (params := moment.root(plain.params, std_err)) is None:
        return None
    slope = optimize.approx_fprime(params, moment, 1e-4 * std_err)
    bread = np.linalg.inv(np.atleast_2d(slope)) * sample.weight
    shares = moment.shares(params)[span_of]

    def influence(rows: Residuals) -> Floats:
        e = rows.error(params)[:, None]
        return (rows.treatment - shares[rows.absorbed[0]] * e) * e @ bread.T

    after = np.sqrt(np.diag(_by_level(sample, rows, len(span_of)).cov(influence)))
    feedback = _feedback(sample, repeat.seen, level, lags, params, influence)
    found = plain.params - params, after, after / std_err, feedback
    return _Measured(*(each[:k] for each in found))


def _feedback(
    sample: Sample,
    data: Dataset,
    level: Level,
    lags: list[Lag],
    params: Floats,
    influence: Scores,
) -> Floats:
    """Give each treatment's |t| if its later changes predict the residual, or 0.

    Strict exogeneity makes Σ e(t)·Δu(t + j) zero for every j. Any weights on j give a
    valid test; falling ones give it power against a response that fades.
    """
    found, stride = np.zeros(len(params)), max(data.nobs // _TESTED, 1)
    tested = np.setdiff1d(np.arange(len(params)), [lag.column for lag in lags])
    if not len(tested):
        return found
    gather = partial(_in_time, level, lags[0].time, stride)
    rows = sample.blocks.map(gather, data.blocks).gather()
    (codes, time), u = rows.absorbed, rows.treatment[:, tested]
    order, z = np.lexsort((time, codes)), np.zeros_like(u)
    for ahead in range(1, 6):
        now = np.flatnonzero(codes[order[:-ahead]] == codes[order[ahead:]])
        z[order[now]] += 0.6**ahead * (
            u[order[now + ahead]] - u[order[now + ahead - 1]]
        )
    weight = rows.weighted(np.ones((len(codes), 1)))
    sample = replace(sample, blocks=InMemory(rows), weight=weight.sum())
    # The second term allows for the error in the estimates.
    slopes = rows.treatment.T @ (weight * z) / sample.weight
    scores = z * rows.error(params)[:, None] + influence(rows) @ slopes
    mean, count = sample.mean(lambda _: scores), len(np.unique(codes))
    # Shocks may be shared beyond a level, so the larger variance counts.
    by_level = _by_level(replace(sample, covariance=Covariance()), sample.blocks, count)
    ways = [by_level] if sample.covariance.independent else [by_level, sample]
    variance = np.max([np.diag(x.cov(lambda _: scores - mean)) for x in ways], axis=0)
    t = np.abs(mean) / np.sqrt(np.where(variance > 0, variance, np.inf))
    critical = stats.t.isf(_LEVEL / 2 / len(t), min(way.max_df for way in ways))
    found[tested] = np.where(t > critical, t, 0.0)
    return found


def _in_time(
    level: Level, time: int, stride: int, rows: Residuals, block: Design
) -> Residuals:
    """Keep every `stride`-th level, with each row's level and time."""
    codes = level(block).codes
    at = np.flatnonzero(codes % stride == 0)
    return replace(rows, absorbed=(codes, possible_times(block)[time])).take(at)


def _as_treatments(columns: list[int], block: Design) -> Design:
    names, terms = block.names, block.names.control_terms
    rest = block.with_terms([term for term in terms if term.start not in columns])
    treatments = (*names.treatments, *(names.controls[j] for j in columns))
    discrete = (*names.discrete, *[False] * len(columns))
    return replace(
        rest,
        names=replace(rest.names, treatments=treatments, discrete=discrete),
        targets=np.asfortranarray(np.c_[block.targets, block.dense[:, columns]]),
        columns={},
    )


def _spans(data: Dataset, level: Level) -> Ints:
    """Count the periods from each level's first row to its last."""
    (counts,) = data.level_counts(lambda block: [level(block)])
    if not data.template.panel:
        return np.maximum(counts, 2)

    def ends(block: Design) -> Floats:
        found, time = np.full((len(counts), 2), -np.inf), block.panel[1].codes
        np.maximum.at(found, level(block).codes, np.c_[time, -1.0 * time])
        return found

    lengths = data.blocks.reduce(ends, lambda a, b: np.maximum(a, b)).sum(axis=1) + 1
    return np.maximum(lengths, 2).astype(int)


def _with_level(level: Level, rows: Residuals, block: Design) -> Residuals:
    return replace(rows, absorbed=(level(block).codes,))


def _grams(span_of: Ints, count: int, rows: Residuals) -> Floats:
    span, both = span_of[rows.absorbed[0]], np.c_[rows.outcome, rows.treatment]
    weighted, ends = rows.weighted(both), np.bincount(span, minlength=count).cumsum()
    groups = np.split(np.argsort(span, kind="stable"), ends[:-1])
    return np.array([weighted[at].T @ both[at] for at in groups])


def _by_level(sample: Sample, rows: Blocks[Residuals], count: int) -> Sample:
    """Cluster independent rows by level, over which the moment has a mean of zero."""
    if not sample.covariance.independent:
        return replace(sample, blocks=rows)
    blocks = rows.map(lambda some: replace(some, clusters=some.absorbed[:1]))
    covariance = Covariance("cluster", count / (count - 1), (count,))
    return replace(sample, blocks=blocks, covariance=covariance)


def _moved(bias: Floats, rows: Residuals) -> Residuals:
    scores = tuple(replace(x, b=x.error(bias)) for x in rows.corrected)
    return replace(rows, outcome=rows.error(bias), corrected=scores)
