"""Whether there is enough information for the usual intervals to hold."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from orthoreg._typing import Floats
from orthoreg.errors import DataError
from orthoreg.inference.covariance import hac, period_sums, with_unknown
from orthoreg.inference.effects import Effects
from orthoreg.inference.gmm import Estimate
from orthoreg.inference.intervals import MAX_ROBUST_EFFECTS
from orthoreg.inference.projection import effects_of
from orthoreg.inference.sample import Residuals, Sample
from orthoreg.linalg import inverse
from orthoreg.notes import Note, listing

WEAK_F = 10.0  # Staiger and Stock's (1997) rule of thumb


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
        "its interval too narrow."
    )
    if len(strength) <= MAX_ROBUST_EFFECTS:
        text += " Report robust_conf_int()."
    return (Note(text, warning=True),)


def many_instruments(
    strength: pd.DataFrame, products: Floats, std_err: Floats
) -> tuple[Note, ...]:
    """Warn if instruments that are not weak still bias one effect by its error.

    K of them fit a share (K − 2) / (K·F) of noise in the treatment (Nagar 1959). So the
    bias, in errors, grows as the root of K, however large F is.
    """
    f = strength["effective_f"].iloc[0]
    if len(strength) > 1 or f < WEAK_F:
        return ()
    zz_inverse, rank = inverse(products[2:, 2:])
    fitted = products[:2, 2:] @ zz_inverse @ products[2:, 1]  # v and u, times û
    left = products[:2, 1] - fitted
    share = max(rank - 2, 0) / rank / f * fitted[1] / max(left[1], 1e-12 * fitted[1])
    corrected = np.divide(*(fitted - share * left))
    if not abs(corrected - fitted[0] / fitted[1]) > std_err[0]:
        return ()
    text = (
        f"{rank:,} instruments fit so much of the noise in {strength.index[0]} that "
        f"the estimate is biased by over its error. Without that bias it is about "
        f"{corrected:.3g}. Use fewer, such as the treatment's mean in the other rows "
        "of each group."
    )
    return (Note(text, warning=True),)


def invalid_instruments(statistic: float, df: int) -> tuple[Note, ...]:
    """Warn if the J test rejects at the 1% level."""
    if not df or (pvalue := stats.chi2.sf(statistic, df)) >= 0.01:
        return ()
    text = (
        f"The J test rejects (p = {pvalue:.2g}): the instruments imply different "
        "effects. Some may be invalid, or the effect may vary. Try leaving some out."
    )
    return (Note(text, warning=True),)


def check_errors(
    sample: Sample, estimate: Estimate, params: Floats, cov: Floats
) -> tuple[Effects, tuple[Note, ...]]:
    """Give the effects to report, with NaN for an error that estimates nothing.

    `params` and `cov` are the estimate's own, or their aggregate over repeats.
    """
    covariance, variance, texts = sample.covariance, np.diag(estimate.cov), []
    if not np.isfinite(variance).all():
        raise DataError(
            f"The variance of the effect of {sample.named(~np.isfinite(variance))} "
            "overflows. Change the units of the outcome or the treatment."
        )
    own = effects_of(sample, estimate)
    if (unknown := np.isnan(own.std_err)).any():
        unit = covariance.unit
        remedy = (
            "If one unit is treated from some date on, use orthoreg.did with "
            "panel=(unit, time), which takes the error from the untreated units. "
            f"Otherwise pool the effect over more {unit}s."
            if not covariance.independent
            else "Look for an outlier, or merge the rare level with another."
        )
        texts.append(
            f"The effect of {sample.named(unknown)} rests on a single {unit}, so "
            f"its standard error cannot be estimated and is NaN. {remedy}"
        )
    elif is_exact(estimate):
        texts.append(
            "The model fits the outcome exactly, so the standard errors are rounding "
            "error. Check that the outcome is not computed from the other columns."
        )
    notes = tuple(Note(text, warning=True) for text in texts)
    effects = replace(own, params=params, cov=with_unknown(cov, unknown))
    return effects, notes + check_kernel(sample, estimate)


def check_kernel(sample: Sample, estimate: Estimate) -> tuple[Note, ...]:
    """Warn if Bartlett's kernel had to stand in for the one that was asked for."""
    if (asked := sample.covariance).kernel == "bartlett":
        return ()

    sums = period_sums(sample.blocks, lambda b: b.weighted(estimate.influence(b)))
    raw = asked.correction * hac(sums / sample.weight, asked.maxlags, asked.kernel)
    if np.allclose(np.diag(raw), np.diag(estimate.cov), atol=0):
        return ()
    text = (
        f"The {asked.kernel} kernel gives a variance that is negative or near zero, so "
        'Bartlett\'s stands in for it. Use fewer lags, or kernel="bartlett".'
    )
    return (Note(text, warning=True),)


def is_exact(estimate: Estimate) -> bool:
    """Tell whether a standard error is mere rounding error beside its estimate."""
    return bool((np.sqrt(np.diag(estimate.cov)) < 1e-12 * abs(estimate.params)).any())
