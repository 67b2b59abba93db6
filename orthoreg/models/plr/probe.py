"""Regressions of residuals on the controls, in the sample's probe.

There may be more regressors than clusters, so no statistic here is a Wald form.
Each adds up products of scores from different clusters only, which have mean zero
under the null whatever happens within a cluster.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
from scipy import linalg

from orthoreg._typing import Floats
from orthoreg.blocks import InMemory
from orthoreg.inference.covariance import Covariance, cluster_sums
from orthoreg.inference.residuals import Residuals
from orthoreg.inference.sample import Sample

T = TypeVar("T")
_CLIP = 3.0  # a control's outliers, in standard deviations, must not rule the fit
_RIDGE = 1e-6  # a dummy and its square are collinear
_MIN_CLUSTERS = 5
MAX_PAIRED = 15  # controls whose products are all taken


@dataclass(frozen=True)
class Probe:
    """A probe's rows in one block, with functions of their controls."""

    rows: Residuals
    share: Floats  # each row's share of the weight
    # Uncorrelated, of variance one, and times the shares: y @ regressors is a fit.
    regressors: Floats

    @cached_property
    def lengths(self) -> Floats:
        """Each row's sum of squared regressors."""
        return np.einsum("np,np->n", self.regressors, self.regressors)

    def own_products(self, first: Floats, second: Floats) -> float:
        """Add up the products of two regressions' scores within clusters, or rows."""
        if not self.rows.clusters:
            return float(self.lengths @ (first * second))
        pairs = zip(self.sums(first), self.sums(second), strict=True)
        return sum(sign * np.einsum("gp,gp->", a, b) for (sign, a), (_, b) in pairs)

    def sums(self, values: Floats) -> list[tuple[int, Floats]]:
        """Sum scores by cluster, with signs that count each dependent pair once."""
        scores = self.regressors * values[:, None]
        if not self.rows.clusters:
            return [(1, scores)]
        sums = cluster_sums(InMemory(self.rows), lambda _: scores)
        return list(zip((1, 1, -1), sums, strict=False))


@dataclass(frozen=True)
class Leak:
    """The bias of a moment e·φ that comes from e and φ both being predictable.

    It sees only what the probe's regressors can predict. The fields are (k,).
    """

    size: Floats
    std_err: Floats


def examine(
    sample: Sample, function: Callable[[Probe], T], flexible: bool = False
) -> T | None:
    """Apply `function` to the probe, where its rows are; None if it is too small.

    The regressors are the controls and their squares. `flexible` adds third and
    fourth powers and, for a few controls, their products.
    """
    if sample.probe is None:
        return None
    covariance = sample.covariance

    def of_block(rows: Residuals) -> list[T | None]:
        probe = _prepare(_with_units(rows, covariance), flexible)
        return [None if probe is None else function(probe)]

    (found,) = sample.probe.blocks.reduce(of_block, operator.add)
    return found


def _prepare(rows: Residuals, flexible: bool) -> Probe | None:
    n = len(rows.outcome)
    counts = [int(np.count_nonzero(np.bincount(codes))) for codes in rows.clusters]
    if min([n // 4, *counts]) < _MIN_CLUSTERS:
        return None
    share = np.full(n, 1 / n) if rows.weights is None else rows.weights
    share = share / share.sum()
    return Probe(rows, share, _regressors(rows.controls, share, flexible))


def width(rows: Residuals) -> int:
    """Count the controls in a block of a probe."""
    return 0 if rows.controls is None else rows.controls.shape[1]


def leak(probe: Probe, phi: Floats, params: Floats) -> Leak:
    """Estimate the covariance of the fitted values of e and of each row of φ.

    φ is scaled so that the estimate's error is the mean of e·φ.
    """
    error = probe.rows.error(params)
    size, variance = np.zeros((2, len(phi)))
    error_fit, error_left = _split(probe, error)
    for j, values in enumerate(phi):
        phi_fit, phi_left = _split(probe, values)
        size[j] = phi_fit @ error_fit - probe.own_products(error, values)
        # There is no leak if either is unpredictable; take the less favourable case.
        variance[j] = max(
            _variance(probe, error_left * (probe.regressors @ phi_fit)),
            _variance(probe, phi_left * (probe.regressors @ error_fit)),
        )
    return Leak(size, np.sqrt(variance))


def remainder(probe: Probe, slopes: Floats, params: Floats) -> Floats:
    """Predict each mean of e·φ_j from the first-stage errors that the probe can see.

    `slopes` holds the means of φ″ and φ‴, (2, k). They multiply the errors' third and
    fourth cumulants. This is far less noisy than `leak`, but assumes one noise law.
    """
    both = np.column_stack([probe.rows.error(params), probe.rows.treatment])
    fitted = probe.regressors @ (probe.regressors.T @ both) / probe.share[:, None]
    missed, unit = probe.share * fitted[:, 0], np.abs(probe.rows.treatment).max(axis=0)
    delta = fitted[:, 1:] / unit  # so that no power overflows
    square = delta * delta
    fourth = missed @ (delta * square) - 3 * (missed @ delta) * (probe.share @ square)
    return (slopes[0] * (missed @ square) / 2 + slopes[1] * unit * fourth / 6) * unit**2


def _split(probe: Probe, values: Floats) -> tuple[Floats, Floats]:
    """Give a regression's coefficients and its residuals."""
    fit = values @ probe.regressors
    left = values - probe.share @ values - probe.regressors @ fit / probe.share
    # Fitting shrinks the residuals, and with few clusters their sums far more.
    if probe.rows.clusters:
        left = values - probe.share @ values
    return fit, left / np.sqrt(max(1 - len(fit) / len(left), 0.1))


def _variance(probe: Probe, scores: Floats) -> float:
    ways = [np.bincount(codes, scores) for codes in probe.rows.clusters] or [scores]
    return sum(float(sums @ sums) for sums in ways)


def _with_units(rows: Residuals, covariance: Covariance) -> Residuals:
    """Make the clusters those groups of rows that are taken to be independent."""
    if covariance.kind == "HAC":
        # Runs of rows stand in for clusters.
        n = len(rows.outcome)
        length = max(1, min(5 * (covariance.maxlags + 1), n // 20))
        return replace(rows, clusters=(np.arange(n) // length,))
    return rows if covariance.kind == "cluster" else replace(rows, clusters=())


def _regressors(controls: Floats | None, share: Floats, flexible: bool) -> Floats:
    n = len(share)
    if controls is None:
        return np.empty((n, 0))
    centre = share @ controls
    x = controls - centre
    variance = np.einsum("n,np,np->p", share, x, x)
    varies = variance > 1e-20 * centre**2
    if not varies.all():
        x, variance = x[:, varies], variance[varies]
    p, degree = len(variance), 4 if flexible else 2
    if not p:
        return x
    paired = flexible and p <= MAX_PAIRED and 10 * p * p <= n
    left, right = np.triu_indices(p, 1) if paired else (np.empty(0, int),) * 2
    out = np.empty((n, degree * p + len(left)), order="F")
    x /= np.sqrt(variance)
    x = np.clip(x, -_CLIP, _CLIP, out=out[:, :p])
    for start in range(p, degree * p, p):
        np.multiply(out[:, start - p : start], x, out=out[:, start : start + p])
    out[:, degree * p :] = x[:, left] * x[:, right]
    out -= share @ out
    root = np.sqrt(share)[:, None]
    out *= root
    factor = np.linalg.cholesky(out.T @ out + _RIDGE * np.eye(out.shape[1]))
    out *= root
    return linalg.blas.dtrsm(
        1.0, factor, out, side=1, lower=1, trans_a=1, overwrite_b=1
    )
