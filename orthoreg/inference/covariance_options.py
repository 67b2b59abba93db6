"""These names live in `orthoreg.inference.covariance`."""

from orthoreg.inference.covariance import (  # noqa: F401
    CovarianceOptions,
    automatic_lags,
    read_options,
    small_sample_correction,
)
