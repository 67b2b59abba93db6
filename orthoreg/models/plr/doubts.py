"""Reasons not to trust a moment. Each function gives one as a clause, or None."""

import numpy as np

from orthoreg._typing import Bools, Floats
from orthoreg.models.plr.checks import Evidence
from orthoreg.models.plr.comparison import Candidate
from orthoreg.models.plr.probe import Leak
from orthoreg.notes import listing

CLEAR = 0.001  # the level of tests whose rejection rules a moment out
# First-stage error alone makes u² vary with the controls by up to about 0.2 while
# higher order still repairs it; by 0.35, higher order can be badly biased.
_LARGE_EFFECT = 0.25
_MIN_ROWS, _MIN_CLUSTERS = 200, 20


def p_text(pvalue: float) -> str:
    """Write a p-value for a note."""
    return "p < 0.001" if pvalue < 0.001 else f"p = {pvalue:.2g}"


def number(value: float, digits: int = 4) -> str:
    """Write a number for a note, with no exponent at everyday sizes."""
    text = f"{value:.{digits}g}"
    return f"{float(text):,.0f}" if 10**digits <= abs(float(text)) < 1e9 else text


def named(evidence: Evidence, which: Bools) -> str:
    """List the treatments for which `which` holds."""
    names = evidence.samples[0].names.treatments
    return listing([name for name, hit in zip(names, which, strict=True) if hit], 3)


def discrete(evidence: Evidence) -> str | None:
    """Doubt a treatment with two values."""
    flags = np.array(evidence.samples[0].names.discrete)
    if not flags.any():
        return None
    return (
        f"{named(evidence, flags)} takes two values, so its noise changes with the "
        "chance of treatment, and higher-order moments assume that it does not"
    )


def dependent(evidence: Evidence) -> str | None:
    """Doubt noise whose shape clearly, and by much, depends on the controls."""
    if (test := evidence.dependence) is None:
        return None
    # One standard error is taken off the squared effect size.
    lower = test.effect_size**2 - test.error
    large = lower > np.maximum(2 * test.error, _LARGE_EFFECT**2)
    if (hit := (test.pvalue < CLEAR) & large).any():
        return (
            f"the noise in {named(evidence, hit)} depends on the controls (its "
            f"variance or skew varies by about {test.effect_size[hit].max():.0%}, "
            f"p < {CLEAR}), and higher-order moments assume that it does not"
        )
    # Demeaning a level's T rows ties their squares together by up to about 4 / T.
    tied = 4 * test.n_levels / evidence.samples[0].nobs
    if (hit := _differs_by_level(evidence, np.hypot(_LARGE_EFFECT, tied))).any():
        return (
            f"the noise in {named(evidence, hit)} differs between the levels of the "
            f"absorbed effects (its variance varies by about "
            f"{test.level_effect_size[hit].max():.0%}), and higher-order moments "
            "assume that it does not"
        )
    return None


def _differs_by_level(evidence: Evidence, size: Floats | float) -> Bools:
    if (test := evidence.dependence) is None:
        return np.array([False])
    return (test.level_statistic > 4) & (test.level_effect_size > size)


def short_panel(evidence: Evidence) -> str | None:
    """Doubt levels too short to tell whether the noise differs between them."""
    if not _differs_by_level(evidence, _LARGE_EFFECT).any():
        return None
    return (
        "the absorbed levels have too few rows each to check that they share one law "
        "of the treatment's noise, as higher-order moments assume"
    )


def leaky(evidence: Evidence, moment: Candidate, leak: Leak | None) -> str | None:
    """Doubt a higher-order moment whose own bias shows against the controls."""
    if leak is None or not (hit := shows(leak, 3.3, 1.5 * moment.std_err)).any():
        return None
    return (
        f"the noise in {named(evidence, hit)} depends on the controls enough to bias "
        f"the {moment.name} estimate by about {number(abs(leak.size[hit][0]), 2)}"
    )


def shows(leak: Leak, z: float, size: Floats) -> Bools:
    """Tell where a leak is beyond both `z` of its standard errors and `size`."""
    return np.abs(leak.size) > np.maximum(z * leak.std_err, size)


def small(evidence: Evidence) -> str | None:
    """Doubt a sample too small for the tests that guard the choice."""
    sample = evidence.samples[0]
    clusters = min(sample.covariance.n_clusters, default=_MIN_CLUSTERS)
    if sample.nobs < _MIN_ROWS:
        return f"{sample.nobs} rows are too few to rely on a higher-order moment"
    if clusters < _MIN_CLUSTERS:
        return f"{clusters} clusters are too few to rely on a higher-order moment"
    if evidence.dependence is None:
        return "there are no controls to test the treatment's noise against"
    return None


def curved(evidence: Evidence) -> str | None:
    """Doubt a gap to first order that a curved response would explain."""
    if (curvature := evidence.curvature) is None:
        return None
    first, stein = evidence.candidates["first"], evidence.candidates["stein"]
    gap, shift = np.abs(first.params - stein.params), np.abs(curvature.shift)
    square, weaker = shift > np.maximum(3.3 * curvature.std_err, [gap / 4, gap / 2])
    # Where nothing else points at the first stage, less evidence will do. Only there
    # does a cubic response count, as skewed first-stage errors look like one too.
    test, leak = evidence.dependence, evidence.flexible.first
    if test is not None and leak is not None:
        closed = curvature.shift[0] * np.sign(first.params - stein.params)
        weaker |= closed > np.maximum(2 * curvature.std_err[0], gap / 2)
        weaker &= (test.pvalue > 0.01) & ~shows(leak, 3.0, 0 * gap)
    if not (hit := square | weaker).any():
        return None
    return (
        f"the outcome does not look linear in {named(evidence, hit)}, so each moment "
        "averages its slope differently"
    )
