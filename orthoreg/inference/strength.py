"""Whether there is enough information for the usual intervals to hold."""

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg._typing import Floats
from orthoreg.inference.covariance import Covariance, meat
from orthoreg.inference.residuals import Residuals
from orthoreg.inference.sample import Sample
from orthoreg.linalg import inverse
from orthoreg.notes import Note, listing

WEAK_F = 10.0
FEW_CLUSTERS = 30
# An estimate that rests on fewer independent units than this has no usable error.
FEW_EFFECTIVE = 6.0


def cross_products(sample: Sample) -> Floats:
    """Give the mean products of the residuals: outcome, treatments, instruments."""

    def gram(rows: Residuals) -> Floats:
        columns = np.vstack([rows.outcome, rows.treatment.T, rows.instrument.T]).T
        return rows.weighted(columns).T @ columns

    return sample.total(gram) / sample.weight


def instrument_strength(sample: Sample, products: Floats) -> pd.DataFrame:
    """Give each treatment's effective F and partial R².

    The F is that of Montiel Olea and Pflueger (2013), under the fit's covariance.
    With several treatments, it is for the part of each that the others' fitted
    values leave, as in Sanderson and Windmeijer (2016).
    """
    k = len(sample.names.treatments)
    u, z = slice(1, 1 + k), slice(1 + k, None)
    zz_inverse, rank = inverse(products[z, z])
    slopes = zz_inverse @ products[z, u]
    conditional = inverse(products[u, z] @ slopes)[0]
    table = []
    for mix in (conditional / np.diag(conditional)).T:
        slope = slopes @ mix

        def scores(rows: Residuals, mix: Floats = mix, slope: Floats = slope) -> Floats:
            left = rows.treatment.dot(mix) - rows.instrument.dot(slope)
            return rows.instrument * left[:, None]

        explained = slope @ products[z, z] @ slope
        noise = np.trace(zz_inverse @ sample.cov(scores)) * (rank - k + 1) / rank
        f = explained / max(noise, explained * np.finfo(float).eps)
        table.append([f, explained / (mix @ products[u, u] @ mix)])
    return pd.DataFrame(
        table, list(sample.names.treatments), ["effective_f", "partial_r2"]
    )


def weak_instruments(strength: pd.DataFrame) -> tuple[Note, ...]:
    """Warn about treatments whose instruments are weak."""
    weak = strength["effective_f"][strength["effective_f"] < WEAK_F]
    if weak.empty:
        return ()
    text = (
        f"The instruments are weak for {listing(weak.index)} (effective F "
        f"{weak.min():.1f}, below {WEAK_F:.0f}), so the estimate may be biased and "
        "its interval too narrow. Report robust_conf_int()."
    )
    return (Note(text, warning=True),)


def invalid_instruments(statistic: float, df: int) -> tuple[Note, ...]:
    """Warn if the J test rejects at the 1% level."""
    if not df or (pvalue := stats.chi2.sf(statistic, df)) >= 0.01:
        return ()
    text = (
        f"The J test rejects (p = {pvalue:.2g}): the instruments imply different "
        "effects. Some may be invalid, or the effect may vary. Try them one at a time."
    )
    return (Note(text, warning=True),)


def thin_support(sample: Sample, products: Floats) -> tuple[Note, ...]:
    """Warn about few clusters, or an effect that a few clusters or rows decide.

    The sandwich is then far too small: zero, if one cluster decides.
    """
    counts = sample.covariance.n_clusters
    k = len(sample.names.treatments)
    u = slice(1, 1 + k)
    z = slice(1 + k, None) if sample.names.instruments else u
    slopes = inverse(products[z, z])[0] @ products[z, u]
    mix = slopes @ inverse(products[u, z] @ slopes)[0]

    def leverage(rows: Residuals) -> Floats:
        source = rows.instrument if rows.instrument.shape[1] else rows.treatment
        return source.dot(mix) ** 2

    total = np.diag(mix.T @ products[z, z] @ mix) * sample.weight
    if counts:
        ways = sample.cluster_sums(leverage)[: len(counts)]
        squares = np.max([(sums**2).sum(axis=0) for sums in ways], axis=0)
    else:
        shares = lambda rows: rows.weighted(leverage(rows))  # noqa: E731
        squares = np.diag(meat(sample.blocks, shares, Covariance()))
    effective = total**2 / squares
    unit = "clusters" if counts else "rows"
    limit = min(FEW_EFFECTIVE, min(counts, default=sample.nobs) / 3)
    thin = [
        n for n, e in zip(sample.names.treatments, effective, strict=True) if e < limit
    ]
    texts = []
    if counts and min(counts) < FEW_CLUSTERS:
        texts.append(
            f"There are only {min(counts)} clusters. With fewer than about "
            f"{FEW_CLUSTERS}, clustered intervals are unreliable and often too narrow."
        )
    if thin:
        texts.append(
            f"The effect of {listing(thin)} rests on very few {unit} (in effect "
            f"{effective.min():.1f}), so its standard error is unreliable and may be "
            "far too small. Look for outliers, or for a rare level or treatment."
        )
    return tuple(Note(text, warning=True) for text in texts)
