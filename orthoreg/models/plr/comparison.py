"""Several moments on the same residuals, with Hausman tests against first order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from orthoreg._typing import Floats
from orthoreg.errors import IdentificationError
from orthoreg.inference.covariance import Covariance
from orthoreg.inference.gmm import Estimate, Moment, Root, find, finish
from orthoreg.inference.repeats import aggregate, median
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.linalg import inverse
from orthoreg.models.plr.basis import SmoothConditions, chunks, products
from orthoreg.models.plr.known import KnownConditions
from orthoreg.models.plr.moments import HigherOrder

_DEGENERATE = 0.05  # a variance with this share of independent rows' is an artefact
_SAME = 1e-10  # a gap with this share of first order's variance is rounding
# A moment is identified if its strength is at least 10, the usual rule for a first
# stage's F, plus allowances for fitting φ and for a variance from few clusters.
# With these, Gaussian noise passes less than once in a hundred fits.
STRONG, _PER_FREEDOM, _FEW_CLUSTERS, _NULL_SCALE = 10.0, 2.0, 30.0, 8.0


@dataclass(frozen=True)
class Trial:
    """One moment on one repeat, set against first order."""

    root: Root
    cov: Floats
    hausman: float  # p-value for all treatments together
    hausman_each: Floats
    gap_variance: Floats  # of its estimate less first order's
    # Per treatment, the squared t ratio of the moment's slope in its effect.
    strength: Floats


@dataclass(frozen=True)
class MomentEstimate:
    """One moment over all repeats: medians of its trials."""

    name: str
    trials: tuple[Trial, ...]
    params: Floats
    cov: Floats
    hausman: float
    hausman_each: Floats
    gap_variance: Floats
    strength: Floats
    needed: float  # the strength below which it is not identified

    @property
    def identified(self) -> bool:
        """Whether it is strong enough for a normal approximation."""
        return bool((self.strength >= self.needed).all())

    @property
    def std_err(self) -> Floats:
        """The standard errors."""
        return np.sqrt(np.diag(self.cov))


def compare(
    moments: Sequence[Moment],
    samples: Sequence[Sample],
    firsts: Sequence[Estimate],
    required: str | None,
) -> dict[str, MomentEstimate]:
    """Give first order, and those moments that have a solution or are required."""
    params, cov = aggregate([f.params for f in firsts], [f.cov for f in firsts])
    one = np.ones(len(params))
    found = {
        "first": MomentEstimate("first", (), params, cov, 1.0, one, 0 * one, one, 0.0)
    }
    repeats = [
        _trials(_roots(moments, sample, required), sample, first)
        for sample, first in zip(samples, firsts, strict=True)
    ]
    for name in repeats[0]:
        if all(name in trials for trials in repeats):
            found[name] = _candidate([each[name] for each in repeats], samples[0])
    return found


def _candidate(trials: Sequence[Trial], sample: Sample) -> MomentEstimate:
    params, cov = aggregate([t.root.params for t in trials], [t.cov for t in trials])
    conditions = trials[0].root.conditions
    freedom = conditions.freedom if isinstance(conditions, SmoothConditions) else 1
    needed = STRONG + _PER_FREEDOM * (freedom - 1)
    if sample.covariance.n_clusters:
        needed *= 1 + _FEW_CLUSTERS / min(sample.covariance.n_clusters)
    return MomentEstimate(
        trials[0].root.name,
        tuple(trials),
        params,
        cov,
        float(median([trial.hausman for trial in trials])),
        median([trial.hausman_each for trial in trials]),
        median([trial.gap_variance for trial in trials]),
        median([trial.strength for trial in trials]),
        needed,
    )


def _tail(statistic: Floats, df: int, sample: Sample) -> Floats:
    """Give a Wald statistic's p-value, allowing for few clusters as Hotelling does."""
    if not sample.covariance.n_clusters:
        return special.chdtrc(df, statistic)
    count = min(sample.covariance.n_clusters)
    left = max(count - df, 1)
    return special.fdtrc(df, left, statistic * left / (df * max(count - 1, 1)))


def _strength(root: Root, joint: Floats, sample: Sample, first: Estimate) -> Floats:
    """Give the squared t ratio of the slope, whose mean is small for Gaussian noise."""
    k, conditions = len(root.params), root.conditions
    variance = np.diag(joint)[2 * k :]
    if isinstance(conditions, KnownConditions):
        # First-stage error adds to the residual's variance, and so gives known moments
        # a slope even under Gaussian noise. Estimating φ's level and tilt removes it.
        try:
            net = find(root.name, conditions.fitted(sample, True, True), sample)
        except IdentificationError:
            return np.zeros(k)
        variance = np.maximum(
            variance, np.diag(_joint([net], sample, first)[0])[2 * k :]
        )
    strength = 1 / np.maximum(variance, 1e-12)
    plain = sample.covariance.independent and not (
        sample.names.weights or sample.names.absorbed
    )
    if plain and isinstance(conditions, SmoothConditions) and conditions.freedom > 1:
        # The t ratio understates a fitted φ that is steep between the noise's modes.
        # Its precision beside first order's, scaled to the Gaussian null, does not.
        own, base = np.diag(joint)[:k], np.diag(first.cov)
        precision = np.divide(base, own, out=np.ones(k), where=own > base)
        strength = np.maximum(strength, sample.nobs * precision / _NULL_SCALE)
    return strength


def _trials(roots: list[Root], sample: Sample, first: Estimate) -> dict[str, Trial]:
    k, trials = len(first.params), {}
    for root, joint in zip(roots, _joint(roots, sample, first), strict=True):
        cov, gap_cov = joint[:k, :k], joint[k : 2 * k, k : 2 * k]
        if not sample.covariance.additive:
            cov = finish(root, sample).cov
        informative = not _degenerate(root, cov, sample)
        variance = np.diag(gap_cov)
        distinct = (variance > _SAME * np.diag(first.cov)) & informative
        gap, hausman = (root.params - first.params) * distinct, 1.0
        if distinct.any():
            weights, rank = inverse(gap_cov * np.outer(distinct, distinct))
            hausman = float(_tail(gap @ weights @ gap, rank, sample))
        each = _tail(gap**2 / np.where(distinct, variance, 1.0), 1, sample)
        strength = _strength(root, joint, sample, first) * informative
        trials[root.name] = Trial(root, cov, hausman, each, variance, strength)
    return trials


def _degenerate(root: Root, cov: Floats, sample: Sample) -> bool:
    """Tell whether a moment's rows cancel within the levels of an absorbed effect.

    Two periods leave residuals u and −u, so an even φ gives 0 = 0 but for the first
    stage's error.
    """
    if not sample.names.absorbed or sample.covariance.independent:
        return False
    independent = replace(sample, covariance=Covariance()).cov(root.influence)
    return bool((np.diag(cov) < _DEGENERATE * np.diag(independent)).any())


def _roots(
    moments: Sequence[Moment], sample: Sample, required: str | None
) -> list[Root]:
    """Solve each moment; those with the same groups share one pass over the rows."""
    smooth = [m for m in moments if isinstance(m, HigherOrder) and not m.noise_moments]
    shared = {
        key: products(sample, max(m.degree for m in smooth if m.key == key), key)
        for key in dict.fromkeys(moment.key for moment in smooth)
    }
    roots = []
    for moment in moments:
        try:
            bound = (m.bind_on(shared[m.key]) for m in smooth if m is moment)
            conditions = next(bound, None) or moment.bind(sample)
            roots.append(find(moment.name, conditions, sample))
        except IdentificationError:
            if moment.name == required:
                raise
    return roots


def _joint(roots: Sequence[Root], sample: Sample, first: Estimate) -> list[Floats]:
    """Give per root the covariance of its estimate, its gap and its slope."""
    k = len(first.params)

    def scores(rows: Residuals) -> Floats:
        out = np.empty((len(roots), 3, k, len(rows.outcome)))
        for span, part in chunks(rows):
            terms: dict[int, Floats] = {}
            start = first.influence(part).T
            for root, block in zip(roots, out[..., span], strict=True):
                block[0], block[1], block[2] = _influences(
                    root, first.params, part, terms
                )
                block[1] -= start
        return out.reshape(len(roots) * 3 * k, len(rows.outcome)).T

    cov = sample.cov(scores) if roots else np.empty((0, 0))
    return [cov[i : i + 3 * k, i : i + 3 * k] for i in range(0, len(cov), 3 * k)]


def _influences(
    root: Root, null: Floats, rows: Residuals, terms: dict[int, Floats]
) -> tuple[Floats, Floats, Floats]:
    """Give each row's influence on θ, the same at θ = `null`, and on the slope.

    The Hausman test takes it at first order's estimate: at its own, a weak moment
    or one that leans on a few rows understates the variance. The slope's is
    relative to the slope.
    """
    conditions, gap = root.conditions, (root.params - null)[:, None]
    if isinstance(conditions, SmoothConditions):
        key = id(conditions.basis)
        if key not in terms:
            terms[key] = conditions.basis.terms(rows)
        parts = conditions.parts(rows, terms[key])
        contrasts = np.array([[1.0, *-root.params], [1.0, *-null]])
        own, at_null = (root.bread.dot(x) for x in (contrasts @ parts).swapaxes(0, 1))
        return own, at_null - gap, np.einsum("jl,ljn->jn", root.bread, parts[:, 1:]) - 1
    on_slope = root.leverage(rows).T - 1
    own = root.influence(rows).T
    if conditions.linear() is None:
        return own, own, on_slope  # its parameters need not mean what first order's do
    return own, root.bread @ conditions.scores(rows, null).T - gap, on_slope
